//! The send requests whose buffers wait for a later completion, in the order of their queue.
//!
//! A completion ends all earlier requests too. So from an unsignalled request with a buffer up to the
//! next signalled one, each request fills a record in a circle, and an outcome empties its own record
//! and all before it. The ledger orders a record's filling before that; its `state` orders the reuse.

use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::boxed::Box;
use std::sync::Arc;

use super::{AtomicPtr, AtomicU64};

const FREE: u64 = 0;
const FILLED: u64 = 1;
const FLAGS: u64 = 7;

/// Which outcomes of a request nobody has asked to hear of.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(super) enum Hidden {
    Nothing = 0,
    /// It was signalled only to free buffers.
    Success = 2,
    /// It is a no-op of our own.
    SuccessOrFlush = 4,
}

pub(super) struct Record {
    /// `FILLED` and what is hidden, in the low bits of the buffer's ticket.
    state: AtomicU64,
    id: AtomicU64,
    next: AtomicPtr<Record>,
    backlog: AtomicPtr<Backlog>,
}

/// What a record held.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub id: u64,
    /// The ticket of its buffer, or 0.
    pub buffer: u64,
    pub hidden: Hidden,
}

impl Record {
    #[inline(always)]
    fn empty(&self) -> Entry {
        let (state, id) = (self.state.load(Relaxed), self.id.load(Relaxed));
        self.state.store(FREE, Release);
        Entry {
            id,
            buffer: state & !FLAGS,
            hidden: match state & FLAGS & !FILLED {
                0 => Hidden::Nothing,
                2 => Hidden::Success,
                _ => Hidden::SuccessOrFlush,
            },
        }
    }
}

pub(super) struct Backlog {
    /// The poller's place.
    oldest: AtomicPtr<Record>,
    records: Box<[Record]>,
}

impl Backlog {
    /// A circle of `len` records, at least 1, and the poster's place in it.
    pub fn new(len: u32) -> (Arc<Self>, Place) {
        let record = |_| Record {
            state: AtomicU64::new(FREE),
            id: AtomicU64::new(0),
            next: AtomicPtr::new(null_mut()),
            backlog: AtomicPtr::new(null_mut()),
        };
        let backlog = Arc::new(Self {
            oldest: AtomicPtr::new(null_mut()),
            records: (0..len).map(record).collect(),
        });
        let first = NonNull::from(&backlog.records[0]);
        let mut next = first;
        for record in backlog.records.iter().rev() {
            record.next.store(next.as_ptr(), Relaxed);
            (record.backlog).store(Arc::as_ptr(&backlog).cast_mut(), Relaxed);
            next = record.into();
        }
        backlog.oldest.store(first.as_ptr(), Relaxed);
        (backlog, Place(first))
    }

    /// Empties the record at `place`, whose request has ended, and all before it. `done` gets the
    /// buffers of those.
    ///
    /// # Safety
    /// The record is filled, its backlog is live, and only this thread empties its records.
    #[inline(always)]
    pub unsafe fn settle(place: Place, mut done: impl FnMut(u64)) -> Entry {
        // SAFETY: a filled record keeps the backlog from being freed, and this one is emptied last.
        unsafe {
            let last = place.0.as_ref();
            let oldest = &(*last.backlog.load(Relaxed)).oldest;
            let mut earlier = oldest.load(Relaxed);
            oldest.store(last.next.load(Relaxed), Relaxed);
            while earlier != place.0.as_ptr() {
                done((*earlier).empty().buffer);
                earlier = (*earlier).next.load(Relaxed);
            }
            last.empty()
        }
    }

    /// Whether no outcome names a record. If so, and the poster has gone, it may be freed.
    pub fn is_empty(&self) -> bool {
        (self.records.iter()).all(|record| record.state.load(Acquire) == FREE)
    }

    /// Empties every record, once both the poster and the poller have gone.
    pub fn clear(&self, done: impl FnMut(u64)) {
        (self.records.iter().map(|record| record.empty().buffer)).for_each(done);
    }
}

/// A record of a backlog. Whoever holds one keeps the backlog alive.
#[derive(Clone, Copy)]
pub(super) struct Place(pub NonNull<Record>);

// SAFETY: a record has only atomics.
unsafe impl Send for Place {}

impl Place {
    #[inline(always)]
    fn record(&self) -> &Record {
        // SAFETY: the holder keeps the backlog alive.
        unsafe { self.0.as_ref() }
    }

    /// Whether the poller has emptied the record.
    #[inline(always)]
    pub fn is_free(self) -> bool {
        self.record().state.load(Acquire) == FREE
    }

    /// Fills a free record, and returns the next place.
    #[inline(always)]
    pub fn fill(self, id: u64, buffer: u64) -> Self {
        let record = self.record();
        record.id.store(id, Relaxed);
        record.state.store(buffer | FILLED, Relaxed);
        // SAFETY: `new` linked every record.
        Self(unsafe { NonNull::new_unchecked(record.next.load(Relaxed)) })
    }

    /// Hides outcomes of a request that has not been published yet.
    pub fn hide(self, hidden: Hidden) {
        let state = &self.record().state;
        state.store(state.load(Relaxed) | hidden as u64, Relaxed);
    }
}
