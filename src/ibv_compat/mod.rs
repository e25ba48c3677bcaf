//! The verbs datapath calls, on ringbell's encoder and parser.
//!
//! Attaching an object points its context's calls and its extended calls here. Whatever is not
//! attached goes on to libmlx5. `ringbell_verbs.h` and `ringbell run` are the two users, and neither
//! makes this module part of the crate's stable interface.
//!
//! Every unsafe function needs live verbs objects, under the rules of the verbs call that it serves.
#![allow(clippy::missing_safety_doc)]

pub mod attach;
mod calls;
mod gpu_copy;
mod libmlx5_layout;
mod lock;
pub mod objects;
pub mod table;

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::verbs::Error;

/// No panic leaves these locks' data half changed.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The nearest `errno` value, for calls that answer as verbs does.
pub fn errno_of(error: &Error) -> i32 {
    match error {
        Error::Call { error, .. } | Error::NoRegister(error) => {
            error.raw_os_error().unwrap_or(libc::EIO)
        }
        Error::MemoryLock { .. } => libc::ENOMEM,
        Error::LibraryMissing(_) | Error::NotMlx5(_) => libc::EOPNOTSUPP,
        _ => libc::EINVAL,
    }
}

/// Whether the user has told libmlx5 to drop all its locks.
pub fn all_single_threaded() -> bool {
    std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1")
}

/// Writes one line to standard error, which may be closed. `Stderr` has a lock that a fork may copy.
pub fn complain(text: core::fmt::Arguments<'_>) {
    let line = std::format!("ringbell: {text}\n");
    // SAFETY: the bytes are readable, and a write to a closed descriptor only fails.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// What the lock is built from. Its test puts loom's in their place.
mod spinning {
    pub use core::sync::atomic::AtomicBool;
    pub use std::thread::yield_now;

    pub const SPINS: u32 = 1000;
}
