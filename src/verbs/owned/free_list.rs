//! How buffers get back to their pool from any thread, and who frees the pool.
//!
//! Any thread pushes, and only the pool takes, always the whole list. So no node leaves from under a
//! push, and a plain compare-and-swap is enough.

use core::ptr::null_mut;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{AtomicPtr, AtomicUsize};

/// A buffer's place in a list.
pub(super) struct Link(AtomicPtr<Link>);

impl Link {
    pub fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    #[inline(always)]
    pub fn next(&self) -> *mut Self {
        self.0.load(Relaxed)
    }
}

/// The head once the pool has been dropped.
const CLOSED: *mut Link = core::ptr::dangling_mut();

pub(super) struct FreeList {
    head: AtomicPtr<Link>,
    /// The buffers that keep the memory alive, and the pool. It counts down only once that has gone.
    keepers: AtomicUsize,
}

impl FreeList {
    pub fn new(buffers: usize) -> Self {
        Self {
            head: AtomicPtr::new(null_mut()),
            keepers: AtomicUsize::new(buffers + 1),
        }
    }

    /// Gives a buffer back, and says whether the caller must free the memory.
    ///
    /// # Safety
    /// `link` is that of one of this list's buffers, which the caller gives up.
    #[inline]
    pub unsafe fn push(&self, link: *mut Link) -> bool {
        let mut head = self.head.load(Relaxed);
        while head != CLOSED {
            // SAFETY: the buffer is still the caller's, and so keeps its link alive.
            unsafe { &*link }.0.store(head, Relaxed);
            match (self.head).compare_exchange_weak(head, link, Release, Relaxed) {
                Ok(_) => return false,
                Err(now) => head = now,
            }
        }
        self.release(1)
    }

    /// All that has been pushed, newest first. Only the pool calls it.
    #[inline]
    pub fn take_all(&self) -> *mut Link {
        match self.head.load(Relaxed).is_null() {
            true => null_mut(),
            false => self.head.swap(null_mut(), Acquire),
        }
    }

    /// Ends the pool, which still has the list at `kept`, and says whether the caller must free the
    /// memory.
    ///
    /// # Safety
    /// It is called once, and `kept` is what is left of a result of [`take_all`](Self::take_all).
    pub unsafe fn close(&self, kept: *mut Link) -> bool {
        let mut home = 0;
        for mut link in [kept, self.head.swap(CLOSED, Acquire)] {
            // SAFETY: the pool keeps every link alive until the release below.
            while let Some(listed) = unsafe { link.as_ref() } {
                (home, link) = (home + 1, listed.next());
            }
        }
        self.release(home + 1)
    }

    #[cold]
    fn release(&self, keepers: usize) -> bool {
        self.keepers.fetch_sub(keepers, AcqRel) == keepers
    }
}
