//! What the layer that owns a completion queue adds to its slow path, for QPs that are closed on
//! other threads than the poller's.

use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;

use super::{CompletionQueue, Outcome};
use crate::mlx5::cqe::Cqe;

/// Its calls are made on the polling thread.
pub(crate) trait Owner {
    /// Whether the entry is of a QP that has closed, so that its buffers may be in other use.
    fn has_closed(&self, entry: &Cqe) -> bool;
    /// An outcome that has left the ring, and that a poll must report before any that is in it.
    fn next_overdue(&self) -> Option<Outcome>;
}

#[derive(Clone, Copy)]
pub(super) struct Ownership {
    /// How many QPs have closed and are still attached.
    closed: NonNull<AtomicUsize>,
    owner: Option<NonNull<dyn Owner>>,
}

impl Ownership {
    pub fn none() -> Self {
        static ZERO: AtomicUsize = AtomicUsize::new(0);
        Self {
            closed: NonNull::from(&ZERO),
            owner: None,
        }
    }

    fn owner(&self) -> Option<&dyn Owner> {
        // SAFETY: `set_owner` requires it to outlive the queue.
        self.owner.map(|owner| unsafe { owner.as_ref() })
    }

    /// Ask within [`copy_in`](crate::RegionTable::copy_in), which a closing QP waits for.
    #[inline(always)]
    pub fn all_are_open(&self) -> bool {
        // SAFETY: it is the static, or `set_owner` requires it to outlive the queue.
        unsafe { self.closed.as_ref() }.load(SeqCst) == 0
    }

    /// As [`all_are_open`](Self::all_are_open), for the QP of one entry.
    pub fn is_open(&self, entry: &Cqe) -> bool {
        self.all_are_open() || !self.owner().is_some_and(|owner| owner.has_closed(entry))
    }
}

impl CompletionQueue<'_> {
    /// A QP that closes makes `owner` say so, adds to `closed`, and then
    /// [waits for copies](crate::RegionTable::wait_for_copies), each in `SeqCst` order.
    ///
    /// # Safety
    /// Both outlive this queue, and the owner may be used on whichever thread has the queue.
    #[cfg(feature = "verbs")]
    pub(crate) unsafe fn set_owner(&mut self, owner: &(dyn Owner + 'static), closed: &AtomicUsize) {
        self.ownership = Ownership {
            closed: closed.into(),
            owner: Some(owner.into()),
        };
    }

    /// Makes polls ask the owner for [overdue outcomes](Owner::next_overdue), until it has none.
    #[cfg(feature = "verbs")]
    pub(crate) fn report_overdue(&mut self) {
        self.entries.set_diverted(true);
    }

    #[cold]
    pub(super) fn take_overdue(&mut self) -> Option<Outcome> {
        let overdue = self.ownership.owner().and_then(Owner::next_overdue);
        self.entries.set_diverted(overdue.is_some());
        overdue
    }
}
