//! What becomes of a work queue's requests once one has failed, or the provider has refused one.
//!
//! Of what is posted after a failure, rxe never flushes a receive, siw flushes nothing, and erdma
//! refuses all. So the first failure is the provider's, and every flush after it is made here.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::vec::Vec;

use super::entries::{Writer, status_of};
use super::qp::RawQp;
use super::siw::Order;
use super::tag::Tag;
use crate::mlx5::syndrome::Status;
use crate::queue::cq::directory::Directory;
use crate::queue::cq::slow_path::Side;
use crate::queue::ledger::{Ledger, in_window};
use crate::queue::rq::outstanding_index;
use crate::verbs::sys::{self, ibv_wc};

/// A QP's number, and which of its work queues.
pub(super) type Key = (u32, Side);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Working,
    /// Its QP has failed. The receives from this index on were not posted, and fail in their turn.
    HeldFrom(u32),
    /// The provider will report no more. The request at the index, or else the oldest, fails with the
    /// status.
    Doomed(Option<u32>, Status),
    /// The requests before this index have their entries. Each later one is flushed.
    Failed(u32),
}

/// Counts a work queue among the failed ones, from its failure until it is unlisted.
#[derive(Default)]
pub(super) struct Mark {
    failed_queues: Weak<()>,
    _counted: Option<Arc<()>>,
}

pub(super) struct WorkQueue {
    pub qp: RawQp,
    pub ledger: Ledger,
    pub base: Tag,
    /// Tells the poster to relay no more.
    pub is_halted: Arc<AtomicBool>,
    /// That of the QP's own receive queue, if this is a send queue whose failure fails it too.
    pub halts_too: Option<Arc<AtomicBool>>,
    pub fate: Fate,
    pub order: Order,
    /// It is in the list of those that may need flushes.
    pub is_due: bool,
    pub mark: Mark,
}

// SAFETY: a ledger is shared through atomics, and its QP unlists it before freeing it.
unsafe impl Send for WorkQueue {}

impl WorkQueue {
    fn after(&self, side: Side, index: u32) -> Option<u32> {
        match side {
            Side::Send => (self.ledger.slot(index).sent(index)).map(|sent| sent.end.index()),
            Side::Receive => Some(index.wrapping_add(1)),
        }
    }

    /// Fails the whole QP. That also makes rxe flush the receives that have come since a failure, and
    /// tells libirdma and liberdma, which would otherwise take later requests and lose them.
    fn fail_qp(&self) {
        self.halts_too.iter().for_each(|it| it.store(true, SeqCst));
        self.qp.fail();
    }

    /// Flushes each request from `index` on, but the one at `except`.
    fn flush(&mut self, key: Key, mut index: u32, except: Option<u32>, writer: &mut Writer) {
        // The poster publishes, and then looks. So one of the two sees the other's store.
        self.is_halted.swap(true, SeqCst);
        let end = self.ledger.published().index();
        while index != end
            && let Some(next) = self.after(key.1, index)
        {
            let waits =
                key.1 == Side::Send || outstanding_index(self.ledger, index as u16).is_some();
            if waits && except != Some(index) {
                writer.failure(key, index as u16, (Status::Flushed, 0));
            }
            index = next;
        }
        self.fate = Fate::Failed(index);
        self.mark._counted = self.mark.failed_queues.upgrade();
    }

    /// Says whether it must be looked at again. `is_settled` says that each completion that the
    /// provider has given has been polled.
    fn attend(&mut self, key: Key, is_settled: bool, writer: &mut Writer) -> bool {
        let (oldest, end) = (
            self.ledger.retired().index(),
            self.ledger.published().index(),
        );
        match self.fate {
            Fate::Working => {}
            Fate::Failed(next) => self.flush(key, next, None, writer),
            Fate::HeldFrom(_) | Fate::Doomed(..) if !is_settled => return true,
            Fate::HeldFrom(first) if first != oldest => return true,
            Fate::HeldFrom(first) => self.flush(key, first, None, writer),
            Fate::Doomed(culprit, status) => {
                if self.halts_too.is_some() {
                    self.fail_qp();
                }
                let culprit = culprit.or((oldest != end).then_some(oldest));
                culprit.inspect(|&index| writer.failure(key, index as u16, (status, 0)));
                self.flush(key, oldest, culprit, writer);
            }
        }
        false
    }
}

#[derive(Default)]
pub(super) struct Failures {
    pub queues: HashMap<Key, WorkQueue>,
    due: Vec<Key>,
    /// Each queue that has failed holds a clone.
    failed_queues: Arc<()>,
    /// Receives that a provider refused for a shared queue: its ledger's address, and their entries.
    pub refused: Vec<(usize, u16)>,
}

impl Failures {
    pub fn list(&mut self, key: Key, mut queue: WorkQueue) {
        queue.mark.failed_queues = Arc::downgrade(&self.failed_queues);
        self.queues.insert(key, queue);
        // So that no post or poll allocates.
        self.due.reserve(self.queues.len());
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.due.len() | self.refused.len() != 0
    }

    #[inline(always)]
    pub fn has_failed_queue(&self) -> bool {
        Arc::strong_count(&self.failed_queues) != 1
    }

    /// Whether the request has had its flush from here. rxe may yet report that it succeeded.
    pub fn has_flushed(&self, wc: &ibv_wc) -> bool {
        let tag = Tag(wc.wr_id);
        let is_failed = |queue: &WorkQueue| matches!(queue.fate, Fate::Failed(_));
        !tag.has(Tag::SHARED) && (self.queues.get(&(wc.qp_num, tag.side()))).is_some_and(is_failed)
    }

    /// Has the next poll look at a queue. `fate` replaces that of one that has not failed yet.
    pub fn make_due(&mut self, key: Key, fate: Fate) {
        let Some(queue) = self.queues.get_mut(&key) else {
            return;
        };
        if let (Fate::Working, _) | (Fate::HeldFrom(_), Fate::Doomed(..)) = (queue.fate, fate) {
            queue.fate = fate;
        }
        if !core::mem::replace(&mut queue.is_due, true) {
            self.due.push(key);
        }
    }

    #[cold]
    pub fn attend(&mut self, is_settled: bool, receivers: &Directory, writer: &mut Writer) {
        self.due.retain(|key| {
            self.queues.get_mut(key).is_some_and(|queue| {
                queue.is_due = queue.is_due && queue.attend(*key, is_settled, writer);
                queue.is_due
            })
        });
        // A CQE must name a QP, and any of the queue's will do.
        self.refused.retain(|&(shared, entry)| {
            let is_it = |ledger: Ledger| core::ptr::from_ref(ledger.header()).addr() == shared;
            let user = receivers.listed().find(|&(_, ledger)| is_it(ledger));
            let why = (Status::LocalQpOperation, 0);
            user.inspect(|user| writer.failure((user.0, Side::Receive), entry, why))
                .is_none()
        });
    }

    /// Takes a completion that is not a request's success, or may be out of order.
    #[cold]
    pub fn take(&mut self, wc: &ibv_wc, writer: &mut Writer) {
        let tag = Tag(wc.wr_id);
        let (key, mut why) = (
            (wc.qp_num, tag.side()),
            (status_of(wc), wc.vendor_err as u8),
        );
        if tag.has(Tag::SHARED) {
            return writer.failure(key, tag.counter(), why);
        }
        let Some(queue) = self
            .queues
            .get_mut(&key)
            .filter(|queue| tag.is_of(queue.base))
        else {
            return;
        };
        if tag.has(Tag::END) {
            self.queues.remove(&key);
            return;
        }
        if let Fate::Failed(next) = queue.fate {
            // It may be of a request that was posted just as the queue failed.
            return queue.flush(key, next, None, writer);
        }
        let is_success = wc.status == sys::IBV_WC_SUCCESS;
        let (was_refused, mut counter) = (is_success && tag.has(Tag::REFUSED), tag.counter());
        if tag.has(Tag::UNORDERED) {
            let has_failed = was_refused || !is_success;
            match queue.order.take(queue.ledger, (wc, has_failed), writer) {
                Some(culprit) => counter = culprit,
                None => return,
            }
        }
        if was_refused {
            why = (Status::LocalQpOperation, 0);
        }
        if was_refused || queue.qp.is_reliable {
            queue.fail_qp();
        }
        writer.failure(key, counter, why);
        // An unreliable QP may fail one receive and go on.
        if key.1 == Side::Send || queue.qp.is_reliable || why.0 == Status::Flushed {
            let window = (queue.ledger.retired(), queue.ledger.published());
            let failed = in_window(counter, window.0, window.1);
            if let Some(next) = failed.and_then(|index| queue.after(key.1, index)) {
                queue.flush(key, next, None, writer);
            }
        }
    }
}
