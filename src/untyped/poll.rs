//! Short cuts for a poll that is a call of its own, and so should not need a stack frame.

use crate::queue::cq::completion::Completion;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::retire::{Own, ReceiveKind, retire_send};
#[cfg(feature = "ibv-compat")]
use crate::queue::cq::{
    reader::Recent,
    retire::{AnySender, Retire},
    small::Unpack,
};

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
                let fields = entry.fields();
                let Some(id) = retire_send(reader.sender.ledger(), fields.wqe_counter()) else {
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

    /// As [`poll_usual`](Self::poll_usual), for the next commonest entries: a small message of the
    /// receive queue that completed last, and a plain success of another send queue.
    #[cfg(feature = "ibv-compat")]
    #[inline(always)]
    pub(crate) fn poll_less_usual(
        &mut self,
        unpack: impl Unpack,
        mut deliver: impl FnMut(Completion),
    ) -> bool {
        let reader = &mut self.reader;
        let (entry, pattern) = (reader.next, reader.next.tail().pattern());
        let later = reader.index.wrapping_add(1);
        if reader.ends_run(later) {
            return false;
        }
        // SAFETY: a pattern that matches shows the entry ready, and that its ledger is set. The
        // entry is not the last of its run.
        unsafe {
            if pattern.toggle_payload_32(true) == reader.receiver.pattern
                && unpack.is_open(&self.guards, pattern)
            {
                let (mut queue, fields) = (Own::new(reader.receiver.ledger()), entry.fields());
                let fill = |first: *mut _| unpack.unpack(&self.guards, &*first, fields);
                let Some(id) = queue.retire_if(fields.wqe_counter(), fill) else {
                    return false;
                };
                deliver(Completion::new(id, true, fields));
            } else if pattern.same_lap(reader.sender.pattern)
                && let Some(mut queue) = AnySender::new(&self.senders, pattern)
                && let fields = entry.fields()
                && let Some(id) = queue.retire(fields)
            {
                reader.sender = Recent::new(pattern, queue.ledger);
                deliver(Completion::new(id, false, fields));
            } else {
                return false;
            }
            reader.move_within_run(entry.following(reader.ring.stride), later);
        }
        true
    }
}
