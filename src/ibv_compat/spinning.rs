//! What the lock is built from. Its test puts loom's in their place.

pub use core::sync::atomic::AtomicBool;
pub use std::thread::yield_now;

pub const SPINS: u32 = 1000;
