//! Parting with a queue, or starting it afresh, so that each of its requests has one outcome and
//! none of its entries is left to be mistaken for a successor's.

use core::sync::atomic::Ordering::{Relaxed, Release};

use crate::mlx5::cqe::Cqe;
use crate::mlx5::operation::Operation;
use crate::mlx5::syndrome::{Status, Syndromes};
use crate::queue::cq::directory::key_of_user_index;
use crate::queue::cq::outcome::{CompletionError, Failure, Outcome};
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::reader::Reader;
use crate::queue::cq::ring::Entries;
use crate::queue::cq::slow_path::{Side, control_at};
use crate::queue::ledger::{Ledger, SignalledFor};
use crate::queue::rq;

impl CompletionQueue<'_> {
    /// Lets go of a QP's send queue, if one is attached. Its poster must have stopped, and its
    /// entries been [extracted](Self::extract_all).
    pub(crate) fn detach_sender(&mut self, qp_number: u32, report: &mut dyn FnMut(Outcome)) {
        if let Some(ledger) = self.senders.find(qp_number) {
            abandon_sends(qp_number, ledger, report);
            self.senders.remove(qp_number);
            self.unreserve(ledger);
        }
    }

    /// As [`detach_sender`](Self::detach_sender), for a QP's own receive queue.
    pub(crate) fn detach_receiver(&mut self, qp_number: u32, report: &mut dyn FnMut(Outcome)) {
        if let Some(ledger) = self.receivers.find(qp_number) {
            abandon_receives(qp_number, ledger, report);
            self.receivers.remove(qp_number);
            self.unreserve(ledger);
        }
    }

    /// Undoes [`list_shared`](Self::list_shared), once the key's entries have been extracted.
    pub(crate) fn unlist_shared(&mut self, key: u32) {
        let Some(ledger) = self.receivers.find_key(key) else {
            return;
        };
        self.receivers.remove(key);
        if !self.receivers.contains(ledger) {
            self.unreserve(ledger);
            ledger.header().pollers.fetch_sub(1, Release);
        }
    }

    /// Whether an entry is of a chosen queue.
    fn is_of(&self, chosen: Chosen<'_>, entry: &Cqe) -> bool {
        let (qp_number, other_key) = (
            entry.tail.qp_number(),
            key_of_user_index(entry.user_index()),
        );
        Side::of(entry.tail).is_ok_and(|side| {
            chosen(qp_number, side)
                || chosen(other_key, side) && self.receivers.find(qp_number).is_none()
        })
    }

    pub(crate) fn extract(&mut self, key: u32, side: Side, report: &mut dyn FnMut(Outcome)) {
        let shared =
            side == Side::Receive && self.receivers.find_key(key).is_some_and(Ledger::is_shared);
        self.extract_all(&|its, of| (its, of) == (key, side), shared, report);
    }

    /// Reports the chosen queues' ready entries, and closes the gaps that they leave among the
    /// others. `shared` says whether any is a shared receive queue.
    pub(crate) fn extract_all(
        &mut self,
        chosen: Chosen<'_>,
        shared: bool,
        report: &mut dyn FnMut(Outcome),
    ) {
        // The queues are about to go, and their ledgers with them.
        self.reader.forget_recent();
        let (first, mut seen) = (self.reader.index, 0);
        // A shared queue may be refilled at once, so its entries are handed back in a poll's bursts.
        let burst = self.reader.ring.len - if shared { self.reserved } else { 0 };
        let mut settled = 0;
        while seen < self.reader.ring.len
            && let index = first.wrapping_add(seen)
            && let Some(tail) = self.ready_and_expanded(index)
        {
            seen += 1;
            // SAFETY: the entry is ready.
            if self.is_of(chosen, unsafe { self.reader.ring.at(index).fields() }) {
                // SAFETY: the entry is ready, and only those before it have been handed back.
                let outcome = unsafe { self.settle(self.reader.ring.at(index), tail) };
                let on_panic = Remove(self, first.wrapping_add(seen), chosen);
                outcome.into_iter().for_each(&mut *report);
                core::mem::forget(on_panic);
                settled += 1;
                if settled == burst {
                    self.remove_before(first.wrapping_add(seen), chosen);
                    settled = 0;
                }
            }
        }
        self.remove_before(first.wrapping_add(seen), chosen);
    }

    /// Hands back the chosen entries among those before `end`, which are all ready.
    fn remove_before(&mut self, end: u32, chosen: Chosen<'_>) {
        let (ring, first) = (&self.reader.ring, self.reader.index);
        // SAFETY: `extract_all` saw them ready, and has handed back only those before the first.
        let gone = unsafe { ring.close_gaps([first, end], |entry| self.is_of(chosen, entry)) };
        self.reader.skip(gone);
    }
}

/// Picks queues, by the key that each is listed under.
type Chosen<'c> = &'c dyn Fn(u32, Side) -> bool;

/// Removes the entries that have been settled.
struct Remove<'q, 'a>(&'q mut CompletionQueue<'a>, u32, Chosen<'q>);

impl Drop for Remove<'_, '_> {
    fn drop(&mut self) {
        self.0.remove_before(self.1, self.2);
    }
}

pub(crate) fn abandon_sends(qp_number: u32, ledger: Ledger, report: &mut dyn FnMut(Outcome)) {
    let published = ledger.published();
    while let index = ledger.retired().index()
        && index != published.index()
        && let Some(sent) = ledger.slot(index).sent(index)
    {
        let operation = Operation::of_request(control_at(ledger, index));
        ledger.retire(sent.end);
        if sent.signalled_for != SignalledFor::Drain {
            report(abandoned(sent.id, qp_number, operation));
        }
    }
}

pub(crate) fn abandon_receives(qp_number: u32, ledger: Ledger, report: &mut dyn FnMut(Outcome)) {
    let published = ledger.published();
    while let index = ledger.retired().index()
        && index != published.index()
    {
        let id = ledger.slot(index).id.load(Relaxed);
        rq::retire(ledger, index);
        report(abandoned(id, qp_number, Operation::Receive));
    }
}

fn abandoned(id: u64, qp_number: u32, operation: Operation) -> Outcome {
    let failure = Failure::abandoned(id, qp_number, operation);
    Err(CompletionError::Failed(failure))
}

impl Entries {
    /// Moves the entries that stay over those that are gone, towards `end`, as `__mlx5_cq_clean`
    /// does. Returns how many are gone, and so are to be handed back from `first`.
    ///
    /// # Safety
    /// All from `first` until `end` were seen ready, and have not been handed back.
    pub unsafe fn close_gaps(&self, [first, end]: [u32; 2], is_gone: impl Fn(&Cqe) -> bool) -> u32 {
        let start = |index| {
            self.at(index)
                .tail_pointer()
                .wrapping_add(1)
                .cast::<u8>()
                .wrapping_sub(self.stride)
        };
        let mut gap = 0;
        for from in (0..end.wrapping_sub(first))
            .rev()
            .map(|ahead| first.wrapping_add(ahead))
        {
            // SAFETY: the entry is ready.
            if is_gone(unsafe { self.at(from).fields() }) {
                gap += 1;
            } else if gap != 0 {
                let to = from.wrapping_add(gap);
                let tail = self.at(from).tail().with_owner(self.owner_at(to));
                // SAFETY: the NIC leaves ready entries alone, and two entries do not overlap.
                unsafe {
                    start(to).copy_from_nonoverlapping(start(from), self.stride);
                    self.at(to).tail_pointer().write_volatile(tail);
                }
            }
        }
        gap
    }
}

impl Failure {
    pub(crate) fn abandoned(id: u64, qp_number: u32, operation: Operation) -> Self {
        Self {
            id,
            qp_number,
            operation,
            status: Status::Abandoned,
            syndromes: Syndromes::default(),
        }
    }
}

impl Reader {
    /// Hands back `count` entries, which may reach past the end of a run.
    pub fn skip(&mut self, count: u32) {
        self.index = self.index.wrapping_add(count);
        self.ring.hand_back(self.index);
        self.plan_run();
    }
}
