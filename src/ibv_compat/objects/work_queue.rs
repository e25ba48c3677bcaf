//! A send or receive queue behind its lock, as `mlx5_wq` is.

use core::cell::UnsafeCell;

use crate::ibv_compat::lock::Lock;
use crate::verbs::handle::Lines;

pub(crate) struct WorkQueue<Q> {
    queue: UnsafeCell<Q>,
    pub lock: Lock,
    _storage: Lines,
}

// SAFETY: the queue is behind the lock, or is used by one thread at a time.
unsafe impl<Q> Sync for WorkQueue<Q> {}

impl<Q> WorkQueue<Q> {
    pub fn new(queue: Q, storage: Lines, single_threaded: bool) -> Self {
        Self {
            queue: UnsafeCell::new(queue),
            lock: Lock::new(!single_threaded),
            _storage: storage,
        }
    }

    /// # Safety
    /// The caller holds the lock, and uses no earlier result.
    #[inline(always)]
    pub unsafe fn get<'q>(&self) -> &'q mut Q {
        // SAFETY: the lock keeps all others out.
        unsafe { &mut *self.queue.get() }
    }
}
