//! What a forked child must put right. The sim's locks are not among it: a child makes its own.

use std::sync::atomic::{AtomicBool, Ordering};

/// A function for each forked child to run. A `Once` would hang a child that was forked while
/// another thread was inside it.
pub(crate) struct InChild {
    handler: unsafe extern "C" fn(),
    registered: AtomicBool,
}

impl InChild {
    /// # Safety
    /// `handler` may run in the child of a process with threads.
    pub const unsafe fn new(handler: unsafe extern "C" fn()) -> Self {
        Self {
            handler,
            registered: AtomicBool::new(false),
        }
    }

    pub fn register(&self) {
        if !self.registered.swap(true, Ordering::Relaxed) {
            // SAFETY: the handler may run in the child of a process with threads, as `new`
            // requires.
            unsafe { libc::pthread_atfork(None, None, Some(self.handler)) };
        }
    }
}
