//! Buffers that a queue still has when it is dropped.
//!
//! While its completion queue lives, they come back with their outcomes. If that goes first, or the
//! queue is a shared one, no outcome ever comes, and they must be found and sent back to their pools.
//!
//! Everything that can make the NIC use a queue holds its [`Lease`]. When that ends, the queue's
//! [`Remains`] wait in the [`Yard`] of each of its completion queues, until no poll can name them.

use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::fence;
use std::boxed::Box;
use std::sync::{Arc, Mutex, Weak};
use std::vec::Vec;

use super::backlog::Backlog;
use super::ticket::buffer_of;
use crate::queue::ledger::{Kind, Ledger};
use crate::queue::{rq, srq};
use crate::verbs::handle::locked;

/// What is left of a queue that the NIC has let go of. Dropping it frees its buffers.
pub(super) trait Remains: Send + Sync {
    /// Whether no poll or reap will use it again.
    fn is_settled(&self) -> bool;
}

/// A send queue's backlog.
pub(super) struct Records(pub Arc<Backlog>);

impl Remains for Records {
    fn is_settled(&self) -> bool {
        self.0.is_empty()
    }
}

impl Drop for Records {
    fn drop(&mut self) {
        // SAFETY: remains drop once they are settled, or their completion queue has gone.
        self.0.clear(|ticket| drop(unsafe { buffer_of(ticket) }));
    }
}

/// A work queue's ledger, whose ids are tickets.
pub(super) struct Tickets<K> {
    ledger: Ledger,
    keeper: Arc<K>,
}

// SAFETY: a ledger is shared through atomics, and this keeps its storage.
unsafe impl<K: Send + Sync> Send for Tickets<K> {}
// SAFETY: as above.
unsafe impl<K: Send + Sync> Sync for Tickets<K> {}

impl<K> Tickets<K> {
    /// # Safety
    /// `keeper` keeps the ledger's storage, and each poller of a shared queue holds a clone of it. Every
    /// id that is posted is a ticket. The result goes into a lease that knows each completion queue.
    pub unsafe fn new(ledger: Ledger, keeper: &Arc<K>) -> Self {
        let keeper = keeper.clone();
        Self { ledger, keeper }
    }

    fn outstanding(&self, mut each: impl FnMut(u64)) {
        let ledger = self.ledger;
        let id = |index| ledger.slot(index).id.load(Relaxed);
        let entries = (0..=ledger.header().wqes.mask).map(|entry| entry as u16);
        let (mut index, end) = (ledger.retired().index(), ledger.published().index());
        match ledger.header().kind {
            Kind::Send => {
                while let Some(sent) = ledger.slot(index).sent(index).filter(|_| index != end) {
                    each(sent.id);
                    index = sent.end.index();
                }
            }
            Kind::Receive => (0..end.wrapping_sub(index))
                .filter_map(|nth| rq::outstanding_index(ledger, index.wrapping_add(nth) as u16))
                .for_each(|index| each(id(index))),
            Kind::Shared { .. } => entries
                .filter_map(|entry| srq::outstanding_index(ledger, entry))
                .for_each(|index| each(id(index))),
        }
    }
}

impl<K: Send + Sync> Remains for Tickets<K> {
    fn is_settled(&self) -> bool {
        match self.ledger.header().kind {
            // Its other receives never complete.
            Kind::Shared { .. } => Arc::strong_count(&self.keeper) == 1,
            _ => self.ledger.retired().index() == self.ledger.published().index(),
        }
    }
}

impl<K> Drop for Tickets<K> {
    fn drop(&mut self) {
        // To follow all that the keeper's other holders did.
        fence(Acquire);
        // SAFETY: the lease has ended, and no poller is left to report these requests.
        self.outstanding(|ticket| drop(unsafe { buffer_of(ticket) }));
    }
}

/// One queue's remains, which several yards may list. The first to find them settled frees them.
struct Lot(Mutex<Option<Box<dyn Remains>>>);

impl Lot {
    /// Says whether the remains have gone.
    fn clear_if_settled(&self) -> bool {
        let mut remains = locked(&self.0);
        remains.take_if(|remains| remains.is_settled());
        remains.is_none()
    }
}

/// The remains that one completion queue may still name. Only that queue and its connectors keep it,
/// and it outlives the poller.
#[derive(Default)]
pub(super) struct Yard(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    lots: Vec<Arc<Lot>>,
    /// How many the last sweep left.
    swept: usize,
}

impl Yard {
    /// It may destroy a shared queue, which takes system calls.
    pub fn sweep(&self) {
        let waiting = &mut *locked(&self.0);
        waiting.lots.retain(|lot| !lot.clear_if_settled());
        waiting.swept = waiting.lots.len();
    }

    fn add(&self, lot: Arc<Lot>) {
        let mut waiting = locked(&self.0);
        waiting.lots.push(lot);
        // For a program that never reaps, and seldom enough that a drop costs the same.
        if waiting.lots.len() > 2 * waiting.swept {
            drop(waiting);
            self.sweep();
        }
    }
}

impl Drop for Yard {
    fn drop(&mut self) {
        // Another yard may list a shared queue that has waited only for this completion queue.
        self.sweep();
    }
}

/// Declare it after the handles that it stands for, so that it drops once they have.
pub(super) struct Lease {
    lot: Arc<Lot>,
    /// Weak, or a queue that lives on would keep the remains of all the others.
    yards: Mutex<Vec<Weak<Yard>>>,
}

impl Lease {
    pub fn new(remains: impl Remains + 'static) -> Self {
        Self {
            lot: Arc::new(Lot(Mutex::new(Some(Box::new(remains))))),
            yards: Mutex::default(),
        }
    }

    pub fn on(remains: impl Remains + 'static, yard: &Arc<Yard>) -> Self {
        let lease = Self::new(remains);
        lease.completes_on(yard);
        lease
    }

    pub fn completes_on(&self, yard: &Arc<Yard>) {
        let (mut yards, yard) = (locked(&self.yards), Arc::downgrade(yard));
        // A shared queue may outlive any number of completion queues.
        yards.retain(|known| known.strong_count() != 0 && !known.ptr_eq(&yard));
        yards.push(yard);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        for yard in locked(&self.yards).iter().filter_map(Weak::upgrade) {
            yard.add(self.lot.clone());
        }
        // To follow all that the pollers of the yards that have gone did.
        fence(Acquire);
        // The last sweep may have come before the lease ended.
        self.lot.clear_if_settled();
    }
}
