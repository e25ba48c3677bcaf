//! Starting a queue afresh after its QP has been reset.

use crate::error::AttachError;
use crate::ext::extract::{abandon_receives, abandon_sends};
use crate::queue::cq::outcome::Outcome;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::slow_path::Side;
use crate::queue::ledger::Position;
use crate::queue::rq::{FreeRun, ReceiveQueue};
use crate::queue::send::poster::Poster;
use crate::queue::send::queue::SendQueue;

impl<'a> CompletionQueue<'a> {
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
        let (qp_number, ledger) = (queue.qp_number(), queue.poster.encoder.ledger);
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
}

impl Poster {
    /// Starts again from index 0, as the NIC does after a reset.
    pub(crate) fn restart(&mut self) {
        self.head = Position::first(0);
        self.close_stops();
        (self.ready, self.fence_owed) = (false, false);
        (self.credits.ready, self.credits.retired) = (false, self.head);
        self.credits.signalled_through(self.head);
        self.encoder.ledger.restart(self.head);
        // SAFETY: the record lives as long as the poster.
        unsafe { self.record.write_volatile(0) };
    }
}

impl ReceiveQueue<'_> {
    /// Starts again from index 0, as the NIC does after a reset.
    pub(crate) fn restart(&mut self) {
        (self.free, self.stop, self.first_filled) = (FreeRun::closed(0), 0, self.depth().into());
        self.ledger.restart(Position::first(0));
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.write_volatile(0) };
    }
}
