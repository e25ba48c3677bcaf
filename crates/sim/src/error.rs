//! The error of every control-path call.

use std::{fmt, io};

/// A refused request: the cause in words, and the `errno` that the kernel would give.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    errno: i32,
    cause: String,
    /// Libraries ask for this only to find out whether it works.
    is_probe: bool,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(errno: i32, cause: impl Into<String>) -> Self {
        Self {
            errno,
            cause: cause.into(),
            is_probe: matches!(errno, libc::EOPNOTSUPP | libc::EBADF),
        }
    }

    /// A feature that a program asks for because it needs it.
    pub(crate) fn lacking(feature: &str) -> Self {
        let cause = format!("the sim has no {feature}");
        Self {
            is_probe: false,
            ..Self::new(libc::EOPNOTSUPP, cause)
        }
    }

    pub(crate) fn is_probe(&self) -> bool {
        self.is_probe
    }

    pub(crate) fn invalid(cause: impl Into<String>) -> Self {
        Self::new(libc::EINVAL, cause)
    }

    pub(crate) fn busy(cause: impl Into<String>) -> Self {
        Self::new(libc::EBUSY, cause)
    }

    pub(crate) fn os(action: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        Self::new(
            error.raw_os_error().unwrap_or(libc::EIO),
            format!("cannot {action}: {error}"),
        )
    }

    /// The matching `errno` value.
    pub fn errno(&self) -> i32 {
        self.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Error {}

/// Returns `EINVAL` with a formatted cause unless the condition holds.
macro_rules! require {
    ($condition:expr, $($cause:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid(format!($($cause)+)));
        }
    };
}
pub(crate) use require;
