//! Reports each barrier and doorbell store, so that a device model can check their order.

use core::sync::atomic::{AtomicPtr, Ordering};

/// One step of publishing work, reported on the posting thread just after it is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The barrier between ring contents and the doorbell record.
    StoreBarrier,
    /// The barrier before or after a doorbell-register write.
    Flush,
    /// A store to the doorbell record of a send or receive queue.
    Record {
        /// Where it went.
        address: usize,
        /// The word as it lies in memory, which is big-endian.
        word: u32,
    },
    /// One store to a doorbell register.
    Register {
        /// Where it went.
        address: usize,
        /// What was stored.
        bytes: &'a [u8],
    },
}

static HOOK: AtomicPtr<()> = AtomicPtr::new(core::ptr::null_mut());

/// Sends the events of every thread to `hook`.
pub fn set_hook(hook: fn(Event<'_>)) {
    HOOK.store(hook as *mut (), Ordering::Release);
}

pub(crate) fn emit(event: Event<'_>) {
    let hook = HOOK.load(Ordering::Acquire);
    if !hook.is_null() {
        // SAFETY: only `set_hook` stores a non-null value, and it is a function of this type.
        unsafe { core::mem::transmute::<*mut (), fn(Event<'_>)>(hook)(event) }
    }
}
