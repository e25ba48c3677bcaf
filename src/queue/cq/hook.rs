//! The one way in which the layer that owns a completion queue adds to its slow path.

use core::ptr::NonNull;

use crate::mlx5::cqe::Cqe;
use crate::mlx5::wqe::Data;
use crate::queue::cq::outcome::Outcome;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::ledger::Ledger;
use crate::region::table::RegionTable;

/// Its calls are made on the polling thread. The last two need [`Hook::shares_ring`].
pub(crate) trait Owner {
    /// Comes before the slow path. If it answers, that is whether the poll should look again or end.
    fn catch_up(&self, _queue: &mut CompletionQueue<'_>) -> Option<bool> {
        None
    }

    /// Whether the entry is of a QP that has closed, so that its buffers may be in other use.
    fn has_closed(&self, _entry: &Cqe) -> bool {
        false
    }

    /// An outcome that has left the ring, and that a poll must report before any that is in it.
    fn next_overdue(&self) -> Option<Outcome> {
        None
    }

    /// Puts a payload of the entry in a buffer that the queue's table lacks, and says whether it could.
    fn copy(&self, _buffer: Data, _bytes: &[u8], _entry: &Cqe, _table: &RegionTable<'_>) -> bool {
        false
    }

    /// Whether the poll must stop at this entry, which is of `queue` if that is attached.
    fn claims(&self, _entry: &Cqe, _queue: Option<Ledger>) -> bool {
        false
    }

    /// Hears the index of the next entry, at least once in each lap.
    fn starts_run(&self, _index: u32) {}
}

impl Owner for () {}

#[derive(Clone, Copy)]
pub(crate) struct Hook {
    owner: NonNull<dyn Owner>,
    /// Queues that are not attached complete here too, and no region is in the table.
    pub shares_ring: bool,
    /// The last poll stopped at an entry that the owner [claims](Owner::claims).
    pub has_stopped: bool,
}

impl Hook {
    // SAFETY: any thread may use it, for ever.
    pub const NONE: Self = unsafe { Self::new(&(), false) };

    /// # Safety
    /// `owner` outlives the queue, and may be used on whichever thread has the queue.
    pub const unsafe fn new(owner: &(dyn Owner + 'static), shares_ring: bool) -> Self {
        Self {
            owner: NonNull::from_ref(owner),
            shares_ring,
            has_stopped: false,
        }
    }

    #[inline(always)]
    pub fn owner(&self) -> &dyn Owner {
        // SAFETY: it outlives the queue that has this hook.
        unsafe { self.owner.as_ref() }
    }
}
