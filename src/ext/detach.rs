//! Parting with a queue that its user attached.

use crate::error::AttachError;
use crate::queue::cq::outcome::Outcome;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::slow_path::Side;
use crate::queue::ledger::Ledger;
use crate::queue::rq::ReceiveQueue;
use crate::queue::send::queue::SendQueue;
use crate::storage::Storage;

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
        let (qp_number, ledger) = (queue.qp_number(), queue.poster.encoder.ledger);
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
            Some(ledger) if ledger.is_shared() => {
                self.extract(qp_number, Side::Receive, &mut report);
                self.unlist_shared(qp_number);
                Ok(())
            }
            _ => Err(AttachError::NotAttached),
        }
    }
}

impl Ledger {
    /// # Safety
    /// `'a` is within the borrow that this was made from, and no copy of it is used again.
    unsafe fn into_storage<'a>(self) -> &'a mut [Storage] {
        let lines = self.header().storage_lines;
        // SAFETY: this is the slice that `create` was given, and its last user is gone.
        unsafe { core::slice::from_raw_parts_mut(self.0.as_ptr().cast(), lines) }
    }
}
