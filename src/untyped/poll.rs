//! Short cuts for a poll that is a call of its own, and so should not need a stack frame.

use crate::queue::cq::completion::Completion;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::retire::{Own, ReceiveKind, Sends};

impl CompletionQueue<'_> {
    /// Whether the next entry is not ready. Some that are not fail this quick test.
    #[inline(always)]
    pub(crate) fn seems_empty(&self) -> bool {
        !(self.reader.next.tail()).on_lap_of(self.reader.sender.pattern)
    }

    /// Takes the next entry if it is a plain success of the send or receive queue that completed
    /// last, and says whether it was one. It calls nothing, so its caller needs no stack frame.
    #[inline(always)]
    pub(crate) fn poll_usual(&mut self, mut deliver: impl FnMut(Completion)) -> bool {
        let reader = &mut self.reader;
        let (entry, pattern) = (reader.next, reader.next.tail().pattern());
        let later = reader.index.wrapping_add(1);
        if reader.ends_run(later) {
            return false;
        }
        // SAFETY: a pattern that matches shows the entry ready, and that its ledger is set. The
        // entry is not the last of its run.
        unsafe {
            if pattern == reader.sender.pattern {
                let (mut queue, fields) = (Sends::new(reader.sender.ledger()), entry.fields());
                let Some(id) = queue.retire(fields.wqe_counter()) else {
                    return false;
                };
                deliver(Completion::new(id, false, fields));
            } else if pattern == reader.receiver.pattern {
                let (mut queue, fields) = (Own::new(reader.receiver.ledger()), entry.fields());
                let Some(id) = queue.retire_if(fields.wqe_counter(), |_| true) else {
                    return false;
                };
                deliver(Completion::new(id, true, fields));
            } else {
                return false;
            }
            reader.move_within_run(entry.following(reader.ring.stride), later);
        }
        true
    }
}
