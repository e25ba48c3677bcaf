//! What the layer that owns a completion queue adds to its slow path, for QPs that are closed on
//! other threads than the poller's.

use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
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

/// Counts the QPs that have closed and are still attached, so that the others seldom need a look-up.
#[repr(C)]
pub(crate) struct Closed {
    pub all: AtomicU32,
    /// By the low byte of the key.
    pub by_key: [AtomicU32; 256],
}

impl Closed {
    pub const fn none() -> Self {
        Self {
            all: AtomicU32::new(0),
            by_key: [const { AtomicU32::new(0) }; 256],
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Ownership {
    closed: NonNull<Closed>,
    owner: Option<NonNull<dyn Owner>>,
}

impl Ownership {
    pub fn none() -> Self {
        static NONE: Closed = Closed::none();
        Self {
            closed: NonNull::from(&NONE),
            owner: None,
        }
    }

    fn owner(&self) -> Option<&dyn Owner> {
        // SAFETY: `set_owner` requires it to outlive the queue.
        self.owner.map(|owner| unsafe { owner.as_ref() })
    }

    #[inline(always)]
    fn closed(&self) -> &Closed {
        // SAFETY: it is the static, or `set_owner` requires it to outlive the queue.
        unsafe { self.closed.as_ref() }
    }

    /// A quick test for an entry that names its own QP, as XRC's do not. Ask within
    /// [`copy_in`](crate::RegionTable::copy_in), which a closing QP waits for.
    #[inline(always)]
    pub fn is_surely_open(&self, entry: &Cqe) -> bool {
        let closed = self.closed();
        crate::arch::usually(closed.all.load(SeqCst) == 0)
            || closed.by_key[entry.tail.qp_number() as u8 as usize].load(SeqCst) == 0
    }

    /// The exact answer, for any entry.
    pub fn is_open(&self, entry: &Cqe) -> bool {
        self.closed().all.load(SeqCst) == 0
            || !self.owner().is_some_and(|owner| owner.has_closed(entry))
    }
}

/// A receive queue that has been detached, and whose poster may go on.
#[cfg(feature = "verbs")]
#[derive(Clone, Copy)]
pub(crate) struct Leftovers(u32, crate::queue::ledger::Ledger);

#[cfg(feature = "verbs")]
impl Leftovers {
    /// Reports each receive that has been posted since.
    ///
    /// # Safety
    /// The queue's storage is live, and nothing else retires its receives.
    pub unsafe fn abandon(self, report: &mut dyn FnMut(Outcome)) {
        super::detach::abandon_receives(self.0, self.1, report);
    }
}

#[cfg(feature = "verbs")]
impl crate::ReceiveQueue<'_> {
    pub(crate) fn leftovers(&self) -> Leftovers {
        Leftovers(self.qp_number(), self.ledger)
    }
}

impl CompletionQueue<'_> {
    /// A QP that closes makes `owner` say so, adds to `closed`, and then
    /// [waits for copies](crate::RegionTable::wait_for_copies), each in `SeqCst` order.
    ///
    /// # Safety
    /// Both outlive this queue, and the owner may be used on whichever thread has the queue.
    #[cfg(feature = "verbs")]
    pub(crate) unsafe fn set_owner(&mut self, owner: &(dyn Owner + 'static), closed: &Closed) {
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
