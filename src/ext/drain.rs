//! Waiting out a send queue whose last request may be unsignalled.

use core::borrow::Borrow;

use crate::mlx5::wqe::{Control, flag, opcode};
use crate::queue::doorbell::Doorbell;
use crate::queue::ledger::SignalledFor;
use crate::queue::payload::Inline;
use crate::queue::send::encoder::Work;
use crate::queue::send::op;
use crate::queue::send::poster::Poster;
use crate::queue::send::queue::SendQueue;
use crate::queue::transport::Transport;

impl<T: Transport, D: Borrow<Doorbell>> SendQueue<'_, T, D> {
    /// Says whether every request has been retired, and if not makes sure that they will be.
    ///
    /// Where the last request is unsignalled this posts a no-op, whose completion is not reported.
    /// It never waits, so call it in a loop with the poll:
    ///
    /// ```
    /// # fn finish(queue: &mut ringbell::SendQueue, cq: &mut ringbell::CompletionQueue) {
    /// while !queue.drain() {
    ///     cq.poll(16, |outcome| println!("{outcome:?}"));
    /// }
    /// # }
    /// ```
    pub fn drain(&mut self) -> bool {
        self.poster.drain(self.doorbell.borrow())
    }
}

impl Poster {
    fn drain(&mut self, doorbell: &Doorbell) -> bool {
        let retired = self.encoder.ledger.retired();
        if retired == self.head {
            return true;
        }
        if self.credits.last_signal != self.head {
            let [control, ..] = self.encoder.read_block(self.last_request().index());
            if Control::decode(control.words()).fm_ce_se & flag::CQ_UPDATE != 0 {
                self.credits.last_signal = self.head;
            } else {
                let nop = Work::new(opcode::NOP, op::Nop(()), Inline(&[]));
                // A full ring holds a signalled request, so a later call will find room.
                let _full = self.push_for(nop, Some(SignalledFor::Drain));
            }
        }
        self.ring_pending(doorbell);
        false
    }
}
