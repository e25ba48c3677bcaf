//! Process-wide tables that a forked child can go on using.

use core::cell::UnsafeCell;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, TryLockError};

/// A value behind a lock, which a child never inherits locked.
/// [`fork_safe_table`](crate::fork_safe_table) declares one.
///
/// A fork does not wait for it, since that could deadlock with another library's fork handler. A
/// table that was being changed starts empty in the child: all that it knew is the parent's.
pub struct Table<T> {
    lock: UnsafeCell<RwLock<T>>,
    in_child: unsafe extern "C" fn(),
    is_registered: AtomicBool,
}

// SAFETY: the lock is replaced only in a child that has one thread.
unsafe impl<T: Send + Sync> Sync for Table<T> {}

impl<T: Default> Table<T> {
    /// `in_child` calls [`recover`](Self::recover) on the result.
    pub const fn new(empty: T, in_child: unsafe extern "C" fn()) -> Self {
        Self {
            lock: UnsafeCell::new(RwLock::new(empty)),
            in_child,
            is_registered: AtomicBool::new(false),
        }
    }

    fn lock(&self) -> &RwLock<T> {
        // Threads that race register it twice, which is harmless. A `Once` could be inherited running.
        if !self.is_registered.load(Acquire) {
            // SAFETY: the handler is fit for a new child, and glibc forgets it if we are unloaded.
            let failed = unsafe { libc::pthread_atfork(None, None, Some(self.in_child)) };
            self.is_registered.store(failed == 0, Release);
        }
        // SAFETY: `recover` alone writes the cell, when no other thread exists.
        unsafe { &*self.lock.get() }
    }

    /// Waits for any writer.
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.lock().read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for all others. No call that waits for the program may be made meanwhile.
    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.lock().write().unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`read`](Self::read), unless that would wait.
    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, T>> {
        self.lock().try_read().ok()
    }

    /// Frees the lock from threads that a fork left behind.
    ///
    /// # Safety
    /// This is the only thread, and it holds no guard.
    pub unsafe fn recover(&self) {
        // SAFETY: the threads that borrowed it do not exist in this process.
        let lock = unsafe { &mut *self.lock.get() };
        let was_changing = matches!(lock.try_read(), Err(TryLockError::WouldBlock));
        let value = match was_changing {
            true => T::default(),
            false => core::mem::take(lock.get_mut().unwrap_or_else(PoisonError::into_inner)),
        };
        // A value that is half changed cannot be dropped.
        core::mem::forget(core::mem::replace(lock, RwLock::new(value)));
    }
}

/// Declares a [`Table`].
#[doc(hidden)]
#[macro_export]
macro_rules! fork_safe_table {
    ($(#[$doc:meta])* $visibility:vis static $name:ident: $type:ty = $empty:expr;) => {
        $(#[$doc])*
        $visibility static $name: $crate::ibv_compat::table::Table<$type> = {
            extern "C" fn in_child() {
                // SAFETY: a new child has one thread, and no guard is held across a call of ours
                // that forks.
                unsafe { $name.recover() }
            }
            $crate::ibv_compat::table::Table::new($empty, in_child)
        };
    };
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    crate::fork_safe_table!(
        static NUMBER: u32 = 0;
    );

    /// What a child finds, if it is forked while another thread holds what `take` gives.
    fn in_child_during<G>(take: impl Fn() -> G + Sync) -> i32 {
        let (turn, mut status) = (Barrier::new(2), 0);
        std::thread::scope(|scope| {
            scope.spawn(|| (take(), turn.wait(), turn.wait()).1);
            turn.wait();
            // SAFETY: the child only takes the lock and exits, and `status` is writable.
            unsafe {
                match libc::fork() {
                    0 => {
                        libc::alarm(60);
                        libc::_exit(*NUMBER.write() as i32)
                    }
                    child => libc::waitpid(child, &mut status, 0),
                }
            };
            turn.wait();
        });
        assert!(libc::WIFEXITED(status));
        libc::WEXITSTATUS(status)
    }

    #[test]
    fn a_child_gets_the_lock_and_keeps_all_that_was_not_being_changed() {
        *NUMBER.write() = 7;
        assert_eq!(in_child_during(|| ()), 7);
        assert_eq!(in_child_during(|| NUMBER.read()), 7);
        assert_eq!(in_child_during(|| NUMBER.write()), 0);
        assert_eq!(*NUMBER.read(), 7);
    }
}
