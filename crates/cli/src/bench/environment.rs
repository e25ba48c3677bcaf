//! Keeps the user's environment from changing how the other drivers work.

use std::os::unix::ffi::OsStrExt;

/// Leaves `settings` as the only environment variables that start with `prefix`.
pub fn replace_settings(prefix: &str, settings: &[(&str, &str)]) {
    let names = std::env::vars_os().map(|(name, _)| name);
    for name in names.filter(|name| name.as_bytes().starts_with(prefix.as_bytes())) {
        // SAFETY: no other thread of the benchmark reads the environment.
        unsafe { std::env::remove_var(name) };
    }
    for (name, value) in settings {
        // SAFETY: no other thread of the benchmark reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
}
