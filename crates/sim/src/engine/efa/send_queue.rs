//! The send ring, which is device memory (the LLQ), and the rules on writing it.
//!
//! The device keeps a copy of each WQE, and fills the slot with junk. So it can tell which words a
//! driver has written since, and a driver that reads a slot back gets nothing of use.

use crate::Rule;
use crate::engine::{Dma, Report};
use crate::wire::efa::{Wqe, status};
use crate::wire::wqe::Rejection;
use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

pub(super) struct SendQueue {
    qpn: u16,
    pub ring: Dma,
    pub doorbell: Dma,
    wqe_bytes: usize,
    pub max_batch: u16,
    junk: [u8; 8],
    fetched: u16,
    completed: u16,
    /// The slots beyond the doorbell, as they were first seen whole.
    seen: VecDeque<Vec<u8>>,
    /// Traced: a barrier came after the last doorbell, and before any further WQE.
    opened: bool,
    /// Traced: how many slots beyond the doorbell were whole at the last barrier.
    fenced: u16,
    batch_was_named: bool,
}

impl SendQueue {
    pub fn new(
        qpn: u16,
        ring: Dma,
        doorbell: Dma,
        wqe_bytes: usize,
        max_batch: u16,
        junk: u64,
    ) -> Self {
        let mut queue = Self {
            qpn,
            ring,
            doorbell,
            wqe_bytes,
            max_batch,
            junk: junk.to_ne_bytes(),
            fetched: 0,
            completed: 0,
            seen: VecDeque::new(),
            opened: true,
            fenced: 0,
            batch_was_named: false,
        };
        queue.reset();
        queue
    }

    pub fn reset(&mut self) {
        self.ring.write(0, &self.junk.repeat(self.ring.len() / 8));
        self.doorbell.store_word(0, 0);
        (self.fetched, self.completed, self.fenced, self.opened) = (0, 0, 0, true);
        self.seen.clear();
    }

    fn entries(&self) -> u16 {
        (self.ring.len() / self.wqe_bytes) as u16
    }

    fn slot(&self, nth: u16) -> Dma {
        let index = usize::from(nth % self.entries());
        self.ring.part(index * self.wqe_bytes, self.wqe_bytes)
    }

    /// Whether each 8-byte word of a slot has been written.
    fn written(&self, slot: &[u8]) -> impl Iterator<Item = bool> {
        slot.chunks(8).map(|word| word != self.junk)
    }

    /// The whole WQEs beyond the doorbell, from the `first`.
    fn unrung(&self, first: usize) -> impl Iterator<Item = Vec<u8>> {
        (first as u16..self.entries())
            .map(|nth| self.slot(self.fetched.wrapping_add(nth)).to_vec())
            .take_while(|slot| self.written(slot).all(|written| written))
    }

    fn complain(&self, rule: Rule, detail: impl std::fmt::Display, report: &mut Report) {
        report.violation(rule, format!("QP {:#x}: {detail}", self.qpn));
    }

    fn name_long_batch(&mut self, count: usize, report: &mut Report) {
        if count > self.max_batch.into() && !std::mem::replace(&mut self.batch_was_named, true) {
            let most = self.max_batch;
            let detail = format_args!(
                "{count} WQEs are written between two doorbells, above the limit of {most}"
            );
            self.complain(Rule::BatchLimit, detail, report);
        }
    }

    pub fn rung(&self) -> u32 {
        self.doorbell.load_word(0).swap_bytes()
    }

    /// Remembers what has been written and not rung. Only while the driver stands still is a slot
    /// that looks whole sure to be so.
    pub fn remember_unrung(&mut self) {
        let more: Vec<_> = self.unrung(self.seen.len()).collect();
        self.seen.extend(more);
    }

    /// Names a batch that is too long, if it is caught before its doorbell.
    pub fn check_unrung(&mut self, report: &mut Report) {
        let count = self.unrung(0).count();
        fence(Ordering::Acquire);
        if self.rung() == self.fetched.into() {
            self.name_long_batch(count, report);
        }
    }

    pub fn trace_barrier(&mut self) {
        self.remember_unrung();
        self.fenced = self.seen.len() as u16;
        self.opened |= self.fenced == 0;
    }

    /// Checks what only a driver that reports each barrier and doorbell shows.
    pub fn trace_doorbell(&mut self, value: u32, report: &mut Report) {
        let count = (value as u16).wrapping_sub(self.fetched);
        if count == 0 || count > self.entries() {
            return;
        }
        self.name_long_batch(count.into(), report);
        if !self.opened {
            let detail = "no barrier comes between a doorbell and the WQEs after it";
            self.complain(Rule::WriteCombining, detail, report);
        }
        if self.fenced < count {
            let detail = "no barrier comes between a whole WQE and its doorbell";
            self.complain(Rule::Publication, detail, report);
        }
        (self.opened, self.fenced) = (false, 0);
    }

    /// How many WQEs a doorbell of this value hands over.
    pub fn published(&self, value: u32) -> Result<u16, String> {
        let (count, fetched) = ((value as u16).wrapping_sub(self.fetched), self.fetched);
        if value > 0xffff {
            Err(format!(
                "the send doorbell counts modulo 65,536, and gets {value}"
            ))
        } else if count > self.entries() {
            Err(format!("the send doorbell goes from {fetched} to {value}"))
        } else {
            Ok(count)
        }
    }

    pub fn fetch(&mut self, long_ids: bool) -> (Wqe, Result<(), Rejection>) {
        let (nth, entries) = (self.fetched, self.entries());
        let slot = self.slot(nth).to_vec();
        let mut junk = [0; 128];
        junk.chunks_mut(8)
            .for_each(|word| word.copy_from_slice(&self.junk));
        self.slot(nth).write(0, &junk[..self.wqe_bytes]);
        (self.fetched, self.batch_was_named) = (nth.wrapping_add(1), false);
        let (wqe, verdict) = Wqe::decode(&slot, long_ids);
        let (index, phase) = (nth % entries, (nth / entries % 2) as u8);
        let was_changed = self.seen.pop_front().is_some_and(|before| before != slot);
        let (rule, detail) = if let Some(word) = self.written(&slot).position(|written| !written) {
            let detail = format!("slot {index} is rung with its byte {} unwritten", 8 * word);
            (Rule::WholeSlot, detail)
        } else if was_changed {
            (
                Rule::Ownership,
                format!("slot {index} is written twice before its doorbell"),
            )
        } else if Wqe::phase(&slot) != phase {
            (
                Rule::Phase,
                format!("request {nth} in slot {index} must have phase {phase}"),
            )
        } else if nth.wrapping_sub(self.completed) >= entries {
            (
                Rule::Ownership,
                format!("more than {entries} requests are outstanding"),
            )
        } else {
            return (wqe, verdict);
        };
        (
            wqe,
            Err(Rejection::new(rule, status::INTERNAL_ERROR, detail)),
        )
    }

    /// Counts a completion, of any request. That frees the oldest slot, so none may have written it.
    pub fn complete(&mut self, report: &mut Report) {
        let slot = self.slot(self.completed).to_vec();
        if self.written(&slot).any(|written| written) {
            let index = self.completed % self.entries();
            let detail = format_args!("slot {index} is written again before a completion frees it");
            self.complain(Rule::Ownership, detail, report);
        }
        self.completed = self.completed.wrapping_add(1);
    }
}
