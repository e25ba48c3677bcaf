//! Failures, in the forms that a verbs program can see.

use core::ffi::c_int;

use crate::error::PostError;
use crate::verbs::error::Error;

/// The nearest `errno` value, for calls that answer as verbs does.
pub fn errno_of(error: &Error) -> i32 {
    match error {
        Error::Call { error, .. } | Error::NoRegister(error) => {
            error.raw_os_error().unwrap_or(libc::EIO)
        }
        Error::MemoryLock { .. } => libc::ENOMEM,
        Error::LibraryMissing(_) | Error::NotMlx5(_) | Error::NoDmaBuf => libc::EOPNOTSUPP,
        _ => libc::EINVAL,
    }
}

/// Writes one line to standard error, which may be closed. `Stderr` has a lock that a fork may copy.
pub(crate) fn complain(text: core::fmt::Arguments<'_>) {
    let line = std::format!("ringbell: {text}\n");
    // SAFETY: the bytes are readable, and a write to a closed descriptor only fails.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// What libmlx5 answers to a post that the core refuses so.
pub(crate) fn errno_of_post(refusal: PostError) -> c_int {
    match refusal {
        PostError::Full => libc::ENOMEM,
        PostError::WindowsUnsupported => libc::EOPNOTSUPP,
        _ => libc::EINVAL,
    }
}
