//! Handles any one entry: errors, payloads inside it, and whatever a faulty device may write.

use core::sync::atomic::Ordering::Relaxed;

use super::entries::EntryRef;
use super::{
    BadEntry, Completion, CompletionError, CompletionQueue, Defect, Failure, Outcome, Undelivered,
};
use crate::arch::{Segment, usually};
use crate::mlx5::cqe::{CQE_BYTES, Cqe, Format, Tail, opcode};
use crate::mlx5::wqe::{self, Control, Data};
use crate::queue::ledger::{Audience, Kind, Ledger, in_window};
use crate::queue::{receive, shared};
use crate::{Operation, Status};

/// The work queue of a QP that an entry is about.
#[derive(Clone, Copy, PartialEq, Eq)]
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
            opcode::REQUESTER | opcode::REQUESTER_ERROR => Ok(Self::Send),
            opcode::WRITE_IMMEDIATE..=opcode::SEND_INVALIDATE | opcode::RESPONDER_ERROR => {
                Ok(Self::Receive)
            }
            opcode::RESIZE => Err(Defect::Resize),
            opcode::TAG_MATCHING => Err(Defect::TagMatching),
            opcode::SIGNATURE_ERROR => Err(Defect::Signature),
            _ => Err(Defect::UnknownOpcode),
        }
    }
}

/// The control segment of the outstanding send request at `index`.
#[inline]
pub(super) fn control_at(ledger: Ledger, index: u32) -> Control {
    // SAFETY: the block is in the ring, and the poster leaves it alone until it is retired.
    Control::decode(unsafe { ledger.header().wqes.block(index).read() }.words())
}

impl CompletionQueue<'_> {
    /// Takes the next entry, unless it is not ready after all. It may be one with no outcome.
    #[cold]
    #[inline(never)]
    pub(super) fn take_unusual(&mut self, outcome: &mut Option<Outcome>) -> bool {
        // A plain entry of the same queue would have this pattern.
        let pattern = self.entries.next.tail().pattern().as_plain();
        let is_shared = loop {
            if usually(pattern == self.entries.receiver.pattern) {
                break false;
            } else if pattern == self.entries.sharer.pattern {
                break true;
            } else if !self.remember_receiver(pattern) {
                return self.take_any(outcome);
            }
        };
        // SAFETY: the poll saw the entry's owner bit, and it is handed back only afterwards.
        if let Some(completion) = unsafe { self.take_small_message(is_shared) } {
            *outcome = Some(Ok(completion));
            self.entries.hand_back_one();
            return true;
        }
        self.take_any(outcome)
    }

    #[inline(never)]
    fn take_any(&mut self, outcome: &mut Option<Outcome>) -> bool {
        if self.entries.is_diverted() {
            *outcome = self.take_overdue();
            return true;
        }
        let Some(tail) = self.entries.ready(self.entries.index) else {
            return false;
        };
        #[cfg(feature = "ibv-compat")]
        if self.stops_at(tail) {
            return false;
        }
        // SAFETY: the entry is ready, and is handed back only afterwards.
        *outcome = unsafe { self.settle(self.entries.next, tail) };
        if Side::of(tail) == Ok(Side::Receive) {
            // It may have completed ahead of its turn, which the hot loop does not expect.
            self.entries.forget_recent();
        }
        self.entries.hand_back_one();
        true
    }

    /// A short cut for the commonest unusual entry: a message inside the CQE, for the receive whose
    /// turn it is on a recent queue, that fits its first buffer. If it declines, nothing has changed.
    ///
    /// # Safety
    /// The next entry has this lap's owner bit, and is of the recent queue of the kind that
    /// `is_shared` names.
    #[inline(always)]
    unsafe fn take_small_message(&self, is_shared: bool) -> Option<Completion> {
        // SAFETY: passed on to the caller.
        let fields = unsafe { self.entries.next.fields() };
        let (tail, len) = (fields.tail, u32::from_be_bytes(fields.byte_count));
        if !(usually(tail.format() == Format::Payload32) && usually(len <= 32)) {
            return None;
        }
        let recent = &self.entries;
        let (ledger, index) = if !is_shared {
            // SAFETY: its pattern has matched.
            let ledger = unsafe { recent.receiver.ledger() };
            let index = ledger.retired().index();
            let is_due = usually(tail.counter() == index as u16)
                && usually(index != ledger.published().index());
            is_due.then_some((ledger, index))?
        } else {
            // SAFETY: its pattern has matched.
            let ledger = unsafe { recent.sharer.ledger() };
            (ledger, shared::outstanding_index(ledger, tail.counter())?)
        };
        let header = ledger.header();
        // SAFETY: the segment is in an outstanding entry, after the link if that has one. The
        // payload is within the CQE.
        let (buffer, payload) = unsafe {
            let first = header.wqes.entry(index).add(is_shared.into());
            (
                Data::decode(first.read().words()),
                self.entries.next.bytes(0, len as usize),
            )
        };
        let is_open = || self.ownership.is_surely_open(fields);
        if len > buffer.len || !self.copy_to(buffer, payload, is_open) {
            return None;
        }
        let id = ledger.slot(index).id.load(Relaxed);
        if is_shared {
            // SAFETY: the ledger is a shared queue's.
            unsafe { shared::retire(ledger, index) };
        } else {
            ledger.retire(ledger.retired().next_receive());
        }
        Some(Completion::new(id, true, fields))
    }

    #[inline(never)]
    fn copy_part(&self, buffer: Data, bytes: &[u8], entry: &Cqe) -> bool {
        self.copy_to(buffer, bytes, || self.ownership.is_open(entry))
    }

    #[inline(always)]
    fn copy_to(&self, buffer: Data, bytes: &[u8], is_open: impl Fn() -> bool) -> bool {
        #[cfg(feature = "ibv-compat")]
        if let Some(rules) = &self.verbs_rules {
            return rules.null_key == Some(buffer.key)
                || (rules.copy)(rules.device, buffer.key, buffer.address, bytes);
        }
        (self.regions).copy_in(self.lane, (buffer.key, buffer.address), bytes, is_open)
    }

    /// Retires the request that an entry names, unless the entry is bad.
    ///
    /// # Safety
    /// `tail` is the entry's, shows it ready, and the entry has not been handed back.
    #[inline]
    pub(super) unsafe fn settle(&self, entry: EntryRef, tail: Tail) -> Option<Outcome> {
        // SAFETY: passed on to the caller.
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
        let index = in_window(self.tail.counter(), ledger.retired(), ledger.published())
            .ok_or(Defect::NotOutstanding)?;
        let sent = ledger
            .slot(index)
            .sent(index)
            .ok_or(Defect::NotOutstanding)?;
        // An error entry's own copy of the opcode is not to be trusted.
        let control = control_at(ledger, index);

        let outcome = if self.tail.opcode() == opcode::REQUESTER_ERROR {
            let operation = Operation::of_request(control);
            let failure = Failure::new(sent.id, operation, self.tail, self.fields);
            let own_flush = sent.audience == Audience::Drain && failure.status == Status::Flushed;
            (!own_flush).then_some(Err(CompletionError::Failed(failure)))
        } else if sent.audience == Audience::Invalidation {
            let mut fields = *self.fields;
            fields.tail = self.tail.with_wqe_opcode(wqe::opcode::INVALIDATE);
            Some(Ok(Completion::new(sent.id, false, &fields)))
        } else {
            let completion = Completion::new(sent.id, false, self.fields);
            let address = || ledger.header().address_segments.load(Relaxed);
            let (operands, len) = match control.opcode {
                wqe::opcode::READ => (address() + 1, completion.byte_count()),
                wqe::opcode::COMPARE_SWAP | wqe::opcode::FETCH_ADD => (address() + 2, 8),
                _ => (0, 0),
            };
            let wqes = ledger.header().wqes;
            let list = (1 + operands..control.segments).map(|at| wqes.segment(index, at));
            let outcome = self.deliver_payload(completion, len, list)?;
            (sent.audience == Audience::Caller || outcome.is_err()).then_some(outcome)
        };
        ledger.retire(sent.end);
        Ok(outcome)
    }

    #[inline]
    fn settle_receive(&self) -> Result<Outcome, Defect> {
        let ledger = self.cq.receivers.find(self.tail.qp_number());
        #[cfg(feature = "xrc")]
        let ledger = ledger.or_else(|| self.cq.xrc_receiver(self.fields));
        let ledger = ledger.ok_or(Defect::UnknownQp)?;
        let (wqes, is_shared) = (ledger.header().wqes, ledger.header().kind != Kind::Receive);
        let index = if is_shared {
            shared::outstanding_index(ledger, self.tail.counter())
        } else {
            receive::outstanding_index(ledger, self.tail.counter())
        };
        let index = index.ok_or(Defect::NotOutstanding)?;
        let id = ledger.slot(index).id.load(Relaxed);

        let outcome = if self.tail.opcode() == opcode::RESPONDER_ERROR {
            let failure = Failure::new(id, Operation::Receive, self.tail, self.fields);
            Err(CompletionError::Failed(failure))
        } else {
            let completion = Completion::new(id, true, self.fields);
            // A shared queue's entries start with their link.
            let list = (u32::from(is_shared)..wqes.stride)
                .map(|at| wqes.entry(index).wrapping_add(at as usize));
            self.deliver_payload(completion, completion.byte_count(), list)?
        };
        if is_shared {
            // SAFETY: the ledger is a shared queue's.
            unsafe { shared::retire(ledger, index) };
        } else {
            receive::retire(ledger, index);
        }
        Ok(outcome)
    }

    /// Copies a payload of `len` bytes out of the entry, if it is there, into the buffers that
    /// `list` points to. That is the scatter list of a request that is not retired yet.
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
            (Format::Payload64, ..=64) if self.cq.entries.stride > CQE_BYTES => CQE_BYTES,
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
            if buffer.len == 0 {
                continue;
            }
            let (part, later) = rest.split_at(rest.len().min(buffer.len as usize));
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
