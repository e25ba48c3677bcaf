//! A spin lock that a queue of one thread does without, as libmlx5's queues do.

use super::spinning::{AtomicBool, SPINS, yield_now};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// It has no guard, since verbs takes a lock in one call and releases it in another.
pub struct Lock {
    needed: bool,
    held: AtomicBool,
}

impl Lock {
    pub fn new(needed: bool) -> Self {
        Self {
            needed,
            held: AtomicBool::new(false),
        }
    }

    pub fn is_needed(&self) -> bool {
        self.needed
    }

    /// Takes the lock if that needs no waiting, and says whether it did.
    #[inline(always)]
    pub fn try_take(&self) -> bool {
        !self.needed
            || self
                .held
                .compare_exchange(false, true, Acquire, Relaxed)
                .is_ok()
    }

    #[inline(always)]
    pub fn take(&self) {
        if !self.try_take() {
            self.wait();
        }
    }

    /// Takes the lock unless it stays held for long, and says whether it did. The holder may be this
    /// thread, in the middle of a batch or a poll, and then it never comes free.
    pub fn take_patiently(&self) -> bool {
        let deadline = std::time::Instant::now() + std::time::Duration::from_millis(50);
        while !self.try_take() {
            if std::time::Instant::now() > deadline {
                return false;
            }
            yield_now();
        }
        true
    }

    #[cold]
    #[inline(never)]
    fn wait(&self) {
        loop {
            for _ in 0..SPINS {
                if !self.held.load(Relaxed) && self.try_take() {
                    return;
                }
                core::hint::spin_loop();
            }
            // The holder may have been preempted.
            yield_now();
        }
    }

    #[inline(always)]
    pub fn release(&self) {
        self.held.store(false, Release);
    }

    #[inline(always)]
    pub fn hold<R>(&self, work: impl FnOnce() -> R) -> R {
        self.take();
        let result = work();
        self.release();
        result
    }
}
