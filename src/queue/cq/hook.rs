//! The one way in which the layer that owns a completion queue adds to its slow path.

use core::ptr::NonNull;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use crate::mlx5::cqe::Cqe;
use crate::mlx5::wqe::Data;
use crate::queue::cq::outcome::Outcome;
use crate::queue::ledger::Ledger;

/// Its calls are made on the polling thread. The last three need [`Hook::shares_ring`].
pub(crate) trait Owner {
    /// Whether the entry is of a QP that has closed, so that its buffers may be in other use.
    fn has_closed(&self, _entry: &Cqe) -> bool {
        false
    }

    /// An outcome that has left the ring, and that a poll must report before any that is in it.
    fn next_overdue(&self) -> Option<Outcome> {
        None
    }

    /// Whether the poll must stop at this entry, which is of `queue` if that is attached.
    fn claims(&self, _entry: &Cqe, _queue: Option<Ledger>) -> bool {
        false
    }

    /// Puts a payload from a CQE in its buffer, and says whether it could.
    fn copy(&self, _buffer: Data, _bytes: &[u8]) -> bool {
        false
    }

    /// Hears the index of the next entry, at least once in each lap.
    fn starts_run(&self, _index: u32) {}
}

impl Owner for () {}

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
pub(crate) struct Hook {
    owner: NonNull<dyn Owner>,
    closed: NonNull<Closed>,
    /// Queues that are not attached complete here too, and no region is in the table.
    pub shares_ring: bool,
    /// The last poll stopped at an entry that the owner [claims](Owner::claims).
    pub has_stopped: bool,
}

pub(crate) static NONE_CLOSED: Closed = Closed::none();

impl Hook {
    // SAFETY: both are statics that any thread may use.
    pub const NONE: Self = unsafe { Self::new(&(), &NONE_CLOSED, false) };

    /// A QP that closes makes `owner` say so, adds to `closed`, and then
    /// [waits for copies](crate::RegionTable::wait_for_copies), each in `SeqCst` order.
    ///
    /// # Safety
    /// Both outlive the queue, and the owner may be used on whichever thread has the queue.
    pub const unsafe fn new(
        owner: &(dyn Owner + 'static),
        closed: &Closed,
        shares_ring: bool,
    ) -> Self {
        Self {
            owner: NonNull::from_ref(owner),
            closed: NonNull::from_ref(closed),
            shares_ring,
            has_stopped: false,
        }
    }

    #[inline(always)]
    pub fn owner(&self) -> &dyn Owner {
        // SAFETY: it outlives the queue that has this hook.
        unsafe { self.owner.as_ref() }
    }

    /// A quick test that implies the owner's answer, for an entry that names its own QP. Ask within
    /// [`copy_in`](crate::RegionTable::copy_in), which a closing QP waits for.
    #[inline(always)]
    pub fn is_surely_open(&self, entry: &Cqe) -> bool {
        // SAFETY: it outlives the queue that has this hook.
        let closed = unsafe { self.closed.as_ref() };
        crate::arch::usually(closed.all.load(SeqCst) == 0)
            || closed.by_key[entry.tail.qp_number() as u8 as usize].load(SeqCst) == 0
    }
}
