//! libmlx5's environment variables, read as it reads them.

/// Whether the user has told libmlx5 to drop all its locks.
pub fn all_single_threaded() -> bool {
    std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1")
}

/// Which lone requests the user lets libmlx5 send by BlueFlame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BlueFlame {
    All,
    WithInlineData,
    Never,
}

impl BlueFlame {
    pub fn from_environment() -> Self {
        let is_on = |name| std::env::var_os(name).map(|value| value != "0");
        match (is_on("MLX5_SHUT_UP_BF"), is_on("MLX5_POST_SEND_PREFER_BF")) {
            (Some(true), _) => Self::Never,
            (_, Some(false)) => Self::WithInlineData,
            _ => Self::All,
        }
    }
}
