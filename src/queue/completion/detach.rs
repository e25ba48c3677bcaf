//! Parting with a queue, or starting it afresh, so that each of its requests has one outcome and
//! none of its entries is left to be mistaken for a successor's.

use core::sync::atomic::Ordering::{Relaxed, Release};

use super::entries::EntryRef;
use super::settle::{Side, control_at};
use super::{CompletionError, CompletionQueue, Failure, Outcome};
use crate::queue::ledger::{Audience, Kind, Ledger};
use crate::queue::receive;
use crate::{AttachError, Operation, ReceiveQueue, SendQueue, Storage};

impl<'a> CompletionQueue<'a> {
    /// Parts with a send queue, and gives its storage back.
    ///
    /// `report` gets the queue's completions that have not been polled, and then a failure with
    /// [`Status::Abandoned`](crate::Status::Abandoned) for each request that is left. Other queues'
    /// completions stay as they are.
    ///
    /// Move the QP to RESET first, or its later completions will be bad entries. Destroy it
    /// afterwards, since this reads its ring.
    ///
    /// # Errors
    /// The queue comes back untouched if it is attached to another completion queue.
    #[expect(clippy::result_large_err, reason = "the handle must not be lost")]
    pub fn detach_send<T, D>(
        &mut self,
        queue: SendQueue<'a, T, D>,
        mut report: impl FnMut(Outcome),
    ) -> Result<&'a mut [Storage], SendQueue<'a, T, D>> {
        let (qp_number, ledger) = (queue.qp_number(), queue.poster.ledger);
        if self.senders.find(qp_number) != Some(ledger) {
            return Err(queue);
        }
        ledger.publish(queue.poster.head);
        self.extract(qp_number, Side::Send, &mut report);
        self.detach_sender(qp_number, &mut report);
        // SAFETY: the storage was lent for 'a, the poller has let go, and the poster is consumed.
        Ok(unsafe { ledger.into_storage() })
    }

    /// Parts with a receive queue, just as [`detach_send`](Self::detach_send) does.
    pub fn detach_receive(
        &mut self,
        queue: ReceiveQueue<'a>,
        mut report: impl FnMut(Outcome),
    ) -> Result<&'a mut [Storage], ReceiveQueue<'a>> {
        if self.receivers.find(queue.qp_number()) != Some(queue.ledger) {
            return Err(queue);
        }
        self.extract(queue.qp_number(), Side::Receive, &mut report);
        self.detach_receiver(queue.qp_number(), &mut report);
        // SAFETY: the storage was lent for 'a, the poller has let go, and the poster is consumed.
        Ok(unsafe { queue.ledger.into_storage() })
    }

    /// Parts with a QP that uses a shared receive queue. `report` gets its receive completions that
    /// have not been polled, and their entries go back to the shared queue.
    ///
    /// Move the QP to the error state first, and wait for `IBV_EVENT_QP_LAST_WQE_REACHED`: a
    /// receive that it has taken and not completed would be lost to the shared queue.
    pub fn detach_shared(
        &mut self,
        qp_number: u32,
        mut report: impl FnMut(Outcome),
    ) -> Result<(), AttachError> {
        match self.receivers.find(qp_number) {
            Some(ledger) if ledger.header().kind != Kind::Receive => {
                self.extract(qp_number, Side::Receive, &mut report);
                self.unlist_shared(qp_number, None);
                Ok(())
            }
            _ => Err(AttachError::NotAttached),
        }
    }

    /// Starts a send queue afresh after its QP was reset. `report` gets what it would from
    /// [`detach_send`](Self::detach_send).
    ///
    /// The queue then refuses requests until [`set_ready`](SendQueue::set_ready).
    ///
    /// # Safety
    /// The QP is in the RESET state, so the NIC is not reading the ring.
    pub unsafe fn reset_send<T, D>(
        &mut self,
        queue: &mut SendQueue<'a, T, D>,
        mut report: impl FnMut(Outcome),
    ) -> Result<(), AttachError> {
        let (qp_number, ledger) = (queue.qp_number(), queue.poster.ledger);
        if self.senders.find(qp_number) != Some(ledger) {
            return Err(AttachError::NotAttached);
        }
        ledger.publish(queue.poster.head);
        self.extract(qp_number, Side::Send, &mut report);
        abandon_sends(qp_number, ledger, &mut report);
        queue.poster.restart();
        Ok(())
    }

    /// Starts a receive queue afresh after its QP was reset. `report` gets what it would from
    /// [`detach_receive`](Self::detach_receive).
    ///
    /// # Safety
    /// The QP is in the RESET state, so the NIC is not reading the ring.
    pub unsafe fn reset_receive(
        &mut self,
        queue: &mut ReceiveQueue<'a>,
        mut report: impl FnMut(Outcome),
    ) -> Result<(), AttachError> {
        if self.receivers.find(queue.qp_number()) != Some(queue.ledger) {
            return Err(AttachError::NotAttached);
        }
        self.extract(queue.qp_number(), Side::Receive, &mut report);
        abandon_receives(queue.qp_number(), queue.ledger, &mut report);
        queue.restart();
        Ok(())
    }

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
    /// `is_last` says, if the caller knows, that nothing else here uses the queue.
    pub(crate) fn unlist_shared(&mut self, key: u32, is_last: Option<bool>) {
        let Some(ledger) = self.receivers.find_key(key) else {
            return;
        };
        self.receivers.remove(key);
        if is_last.unwrap_or_else(|| !self.receivers.contains(ledger)) {
            self.unreserve(ledger);
            ledger.header().pollers.fetch_sub(1, Release);
        }
    }

    /// Whether an entry is of a chosen queue.
    ///
    /// # Safety
    /// The entry is ready, and has not been handed back.
    unsafe fn is_of(&self, chosen: Chosen<'_>, entry: EntryRef) -> bool {
        // SAFETY: the caller saw the entry ready, and it is not handed back during this call.
        let fields = unsafe { entry.fields() };
        Side::of(fields.tail).is_ok_and(|side| {
            let named = chosen(fields.tail.qp_number(), side);
            #[cfg(feature = "xrc")]
            let named = named
                || chosen(super::xrc::key_of(fields.user_index()), side)
                    && self.receivers.find(fields.tail.qp_number()).is_none();
            named
        })
    }

    pub(super) fn extract(&mut self, key: u32, side: Side, report: &mut dyn FnMut(Outcome)) {
        let is_shared = |ledger: Ledger| ledger.header().kind != Kind::Receive;
        let shared = side == Side::Receive && self.receivers.find_key(key).is_some_and(is_shared);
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
        self.entries.forget_recent();
        let (first, mut seen) = (self.entries.index, 0);
        // A shared queue may be refilled at once, so its entries are handed back in a poll's bursts.
        let burst = self.entries.len() - if shared { self.reserved } else { 0 };
        let mut settled = 0;
        while seen < self.entries.len()
            && let index = first.wrapping_add(seen)
            && let Some(tail) = self.entries.ready(index)
        {
            seen += 1;
            // SAFETY: the entry is ready.
            if unsafe { self.is_of(chosen, self.entries.at(index)) } {
                // SAFETY: the entry is ready, and only those before it have been handed back.
                let outcome = unsafe { self.settle(self.entries.at(index), tail) };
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
        crate::arch::after_owner_read();
        let (first, mut gap) = (self.entries.index, 0);
        for ahead in (0..end.wrapping_sub(first)).rev() {
            let index = first.wrapping_add(ahead);
            // SAFETY: the entry is ready.
            if unsafe { self.is_of(chosen, self.entries.at(index)) } {
                gap += 1;
            } else if gap != 0 {
                // SAFETY: both are among the ready entries, `gap` apart.
                unsafe { self.entries.move_entry(index, index.wrapping_add(gap)) };
            }
        }
        self.entries.skip(gap);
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

fn abandon_sends(qp_number: u32, ledger: Ledger, report: &mut dyn FnMut(Outcome)) {
    let published = ledger.published();
    while let index = ledger.retired().index()
        && index != published.index()
        && let Some(sent) = ledger.slot(index).sent(index)
    {
        let operation = Operation::of_request(control_at(ledger, index));
        ledger.retire(sent.end);
        if sent.audience != Audience::Drain {
            report(abandoned(sent.id, qp_number, operation));
        }
    }
}

pub(super) fn abandon_receives(qp_number: u32, ledger: Ledger, report: &mut dyn FnMut(Outcome)) {
    let published = ledger.published();
    while let index = ledger.retired().index()
        && index != published.index()
    {
        let id = ledger.slot(index).id.load(Relaxed);
        receive::retire(ledger, index);
        report(abandoned(id, qp_number, Operation::Receive));
    }
}

fn abandoned(id: u64, qp_number: u32, operation: Operation) -> Outcome {
    let failure = Failure::abandoned(id, qp_number, operation);
    Err(CompletionError::Failed(failure))
}
