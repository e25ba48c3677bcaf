//! Handles any one entry: errors, payloads inside it, and whatever a faulty device may write.

use core::sync::atomic::Ordering::Relaxed;

use crate::arch::Segment;
use crate::mlx5::cqe::{CQE_BYTES, Cqe, Format, Pattern, Tail, opcode};
use crate::mlx5::operation::Operation;
use crate::mlx5::syndrome::Status;
use crate::mlx5::wqe::{self, Control, Data};
use crate::queue::cq::completion::Completion;
use crate::queue::cq::directory::key_of_user_index;
use crate::queue::cq::outcome::{BadEntry, CompletionError, Defect, Failure, Outcome, Undelivered};
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::reader::Recent;
use crate::queue::cq::retire::{Own, ReceiveKind, Shared, outstanding_receive, retire_receive};
use crate::queue::cq::ring::EntryRef;
use crate::queue::ledger::{Ledger, SignalledFor, in_window};

/// The work queue of a QP that an entry is about.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Side {
    Send,
    Receive,
}

impl Side {
    #[inline]
    pub fn of(tail: Tail) -> Result<Self, Defect> {
        if tail.format() == Format::Compressed {
            return Err(Defect::Compressed);
        }
        match tail.opcode() {
            opcode::REQ | opcode::REQ_ERR => Ok(Self::Send),
            opcode::RESP_WR_IMM..=opcode::RESP_SEND_INV | opcode::RESP_ERR => Ok(Self::Receive),
            opcode::RESIZE_CQ => Err(Defect::Resize),
            opcode::NO_PACKET => Err(Defect::TagMatching),
            opcode::SIG_ERR => Err(Defect::Signature),
            _ => Err(Defect::UnknownOpcode),
        }
    }
}

/// The control segment of the outstanding send request at `index`.
#[inline]
pub(crate) fn control_at(ledger: Ledger, index: u32) -> Control {
    // SAFETY: the block is in the ring, and the poster leaves it alone until it is retired.
    Control::decode(unsafe { ledger.header().wqes.block(index).read() }.words())
}

impl CompletionQueue<'_> {
    /// Makes the queue of a plain receive the recent one of its kind, if the hot loop can serve it.
    #[inline(never)]
    pub(crate) fn remember_receiver(&mut self, pattern: Pattern) -> bool {
        if let Some(ledger) = Own::find(&self.receivers, pattern) {
            self.reader.receiver = Recent::new(pattern, ledger);
        } else if let Some(ledger) = Shared::find(&self.receivers, pattern) {
            self.reader.sharer = Recent::new(pattern, ledger);
        } else {
            return false;
        }
        true
    }

    /// Readies the hot loop for the next entry, if that is a small message of a queue or a region that
    /// was not the recent one.
    #[inline(always)]
    fn expect_small(&mut self) -> bool {
        let (tail, reader) = (self.reader.next.tail(), &self.reader);
        let pattern = tail.pattern().toggle_payload_32(true);
        let Some(recent) = [reader.receiver, reader.sharer]
            .into_iter()
            .find(|it| it.pattern == pattern)
        else {
            return self.remember_receiver(pattern);
        };
        if reader.hook.shares_ring {
            return false;
        }
        // SAFETY: its pattern has matched.
        let ledger = unsafe { recent.ledger() };
        outstanding_receive(ledger, tail.wqe_counter()).is_some_and(|index| {
            let first = (ledger.header().wqes.entry(index)).wrapping_add(ledger.is_shared().into());
            // SAFETY: the poster leaves an outstanding receive alone.
            let buffer = Data::decode(unsafe { first.read() }.words());
            self.guards.copier.remember((buffer.lkey, buffer.addr))
        })
    }

    /// Takes the next entry, unless it is not ready after all. It may be one with no outcome.
    #[cold]
    #[inline(never)]
    pub(crate) fn take_unusual(&mut self, outcome: &mut Option<Outcome>) -> bool {
        let caught_up = { self.reader.hook }.owner().catch_up(self);
        caught_up.unwrap_or_else(|| self.expect_small() || self.take_any(outcome))
    }

    #[inline(never)]
    fn take_any(&mut self, outcome: &mut Option<Outcome>) -> bool {
        if self.reader.is_diverted() {
            *outcome = self.reader.hook.owner().next_overdue();
            self.reader.set_diverted(outcome.is_some());
            return true;
        }
        let Some(tail) = self.ready_and_expanded(self.reader.index) else {
            return false;
        };
        // SAFETY: the entry is ready.
        if self.reader.hook.shares_ring && self.stops_at(unsafe { self.reader.next.fields() }) {
            return false;
        }
        // SAFETY: the entry is ready, and is handed back only afterwards.
        *outcome = unsafe { self.settle(self.reader.next, tail) };
        if Side::of(tail) == Ok(Side::Receive) {
            // It may have completed ahead of its turn, which the hot loop does not expect.
            self.reader.forget_recent();
        }
        self.reader.hand_back_one();
        true
    }

    /// Asks the owner whether the next entry is for it to deal with.
    pub(crate) fn stops_at(&mut self, entry: &Cqe) -> bool {
        let queue = match Side::of(entry.tail) {
            Ok(Side::Send) => self.senders.find(entry.tail.qp_number()),
            Ok(Side::Receive) => self.receiver_of(entry),
            Err(_) => None,
        };
        let hook = &mut self.reader.hook;
        hook.has_stopped = hook.owner().claims(entry, queue);
        hook.has_stopped
    }

    #[inline]
    pub(crate) fn receiver_of(&self, entry: &Cqe) -> Option<Ledger> {
        (self.receivers.find(entry.tail.qp_number())).or_else(|| {
            self.receivers
                .find_key(key_of_user_index(entry.user_index()))
        })
    }

    #[inline(never)]
    fn copy_part(&self, buffer: Data, bytes: &[u8], entry: &Cqe) -> bool {
        let (owner, copier) = (self.reader.hook.owner(), &self.guards.copier);
        let is_open = || !owner.has_closed(entry);
        (!self.reader.hook.shares_ring && copier.copy((buffer.lkey, buffer.addr), bytes, is_open))
            || owner.copy(buffer, bytes, entry, copier.table)
    }

    /// Retires the request that an entry names, unless the entry is bad.
    ///
    /// # Safety
    /// `tail` is the entry's, shows it ready, and the entry has not been handed back.
    #[inline]
    pub(crate) unsafe fn settle(&self, entry: EntryRef, tail: Tail) -> Option<Outcome> {
        // SAFETY: the entry is ready, and is not handed back during this call.
        let fields = unsafe { entry.fields() };
        let ready = Ready {
            cq: self,
            entry,
            tail,
            fields,
        };
        let settled = match Side::of(tail) {
            Ok(Side::Send) => ready.settle_send(),
            Ok(Side::Receive) => ready.settle_receive().map(Some),
            Err(defect) => Err(defect),
        };
        settled.unwrap_or_else(|defect| {
            Some(Err(CompletionError::BadEntry(BadEntry::new(defect, tail))))
        })
    }
}

/// An entry that the NIC has finished writing.
struct Ready<'e> {
    cq: &'e CompletionQueue<'e>,
    entry: EntryRef,
    tail: Tail,
    fields: &'e Cqe,
}

impl Ready<'_> {
    #[inline]
    fn settle_send(&self) -> Result<Option<Outcome>, Defect> {
        let ledger = (self.cq.senders.find(self.tail.qp_number())).ok_or(Defect::UnknownQp)?;
        let index = in_window(
            self.tail.wqe_counter(),
            ledger.retired(),
            ledger.published(),
        )
        .ok_or(Defect::NotOutstanding)?;
        let sent = ledger
            .slot(index)
            .sent(index)
            .ok_or(Defect::NotOutstanding)?;
        // An error entry's own copy of the opcode is not to be trusted.
        let control = control_at(ledger, index);

        let outcome = if self.tail.opcode() == opcode::REQ_ERR {
            let operation = Operation::of_request(control);
            let failure = Failure::new(sent.id, operation, self.tail, self.fields);
            let own_flush =
                sent.signalled_for == SignalledFor::Drain && failure.status == Status::Flushed;
            (!own_flush).then_some(Err(CompletionError::Failed(failure)))
        } else if sent.signalled_for == SignalledFor::Invalidation {
            let mut fields = *self.fields;
            fields.tail = self.tail.with_wqe_opcode(wqe::opcode::LOCAL_INVAL);
            Some(Ok(Completion::new(sent.id, false, &fields)))
        } else {
            let completion = Completion::new(sent.id, false, self.fields);
            let address = || ledger.header().address_segments.load(Relaxed);
            let operands =
                wqe::opcode::fetch_operands(control.opcode).map_or(0, |own| address() + own);
            let len = match control.opcode {
                wqe::opcode::RDMA_READ => completion.byte_count(),
                _ => 8 * u32::from(operands != 0),
            };
            let wqes = ledger.header().wqes;
            let list = (1 + operands..control.ds).map(|at| wqes.segment(index, at));
            let outcome = self.deliver_payload(completion, len, list)?;
            (sent.signalled_for == SignalledFor::Caller || outcome.is_err()).then_some(outcome)
        };
        ledger.retire(sent.end);
        Ok(outcome)
    }

    #[inline]
    fn settle_receive(&self) -> Result<Outcome, Defect> {
        let ledger = self.cq.receiver_of(self.fields).ok_or(Defect::UnknownQp)?;
        let index =
            outstanding_receive(ledger, self.tail.wqe_counter()).ok_or(Defect::NotOutstanding)?;
        let wqes = ledger.header().wqes;
        let id = ledger.slot(index).id.load(Relaxed);

        let outcome = if self.tail.opcode() == opcode::RESP_ERR {
            let failure = Failure::new(id, Operation::Receive, self.tail, self.fields);
            Err(CompletionError::Failed(failure))
        } else {
            let completion = Completion::new(id, true, self.fields);
            // A shared queue's entries start with their link.
            let list = (u32::from(ledger.is_shared())..wqes.stride)
                .map(|at| wqes.entry(index).wrapping_add(at as usize));
            self.deliver_payload(completion, completion.byte_count(), list)?
        };
        retire_receive(ledger, index);
        Ok(outcome)
    }

    /// Copies a payload of `len` bytes out of the entry, if it is there, into the buffers that
    /// `list` points to. That is the scatter list of a request that is not retired yet. libmlx5
    /// does it in `mlx5_copy_to_recv_wqe` and `mlx5_copy_to_send_wqe`.
    #[inline]
    fn deliver_payload(
        &self,
        completion: Completion,
        len: u32,
        list: impl Iterator<Item = *mut Segment>,
    ) -> Result<Outcome, Defect> {
        let before = match (self.tail.format(), len) {
            (Format::Plain, _) => return Ok(Ok(completion)),
            (Format::Payload32, ..=32) => 0,
            (Format::Payload64, ..=64) if self.cq.reader.ring.stride > CQE_BYTES => CQE_BYTES,
            _ => return Err(Defect::PayloadTooLong),
        };
        // SAFETY: the entry is ready, and the match kept the range within it.
        let payload = unsafe { self.entry.bytes(before, len as usize) };

        let (mut rest, mut delivered) = (payload, true);
        for segment in list {
            // SAFETY: the segment is in the ring, and the poster leaves it alone until it is retired.
            let buffer = Data::decode(unsafe { segment.read() }.words());
            if rest.is_empty() || buffer == Data::TERMINATOR {
                break;
            }
            if buffer.byte_count == 0 {
                continue;
            }
            let (part, later) = rest.split_at(rest.len().min(buffer.byte_count as usize));
            delivered &= self.cq.copy_part(buffer, part, self.fields);
            rest = later;
        }
        Ok(if delivered && rest.is_empty() {
            Ok(completion)
        } else {
            let undelivered = Undelivered::new(completion, payload, !rest.is_empty());
            Err(CompletionError::Undelivered(undelivered))
        })
    }
}
