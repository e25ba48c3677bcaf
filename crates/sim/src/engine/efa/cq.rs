//! Completion queues. Entries wait until a stretch of work ends, and are then written in any order.

use crate::engine::{Dma, Event, Report, Shared};
use crate::wire::efa::Cqe;
use crate::{Doorbells, Rule};
use std::collections::BTreeMap;

const ARM: u32 = 1 << 31;
const RESERVED: u32 = 0x1fff_0000;

#[derive(Clone, Copy)]
pub(crate) struct CqSetup {
    /// All sub-CQs, end to end.
    pub ring: Dma,
    /// Of each sub-CQ.
    pub entries: u32,
    pub entry_bytes: u32,
    pub doorbell: Option<Dma>,
    pub raises_events: bool,
    pub with_source: bool,
}

pub(super) struct Cq {
    cqn: u32,
    pub setup: CqSetup,
    /// By sub-CQ.
    produced: [u32; 2],
    held: Vec<(usize, [u8; 32])>,
    doorbell: u32,
    armed: bool,
    events: u32,
    /// How many entries there were at the last event.
    announced: u32,
    overrun: bool,
}

#[derive(Default)]
pub(crate) struct Cqs {
    pub(super) all: BTreeMap<u32, Cq>,
    /// In the order in which each began to hold entries.
    holding: Vec<u32>,
}

impl Cq {
    pub fn new(cqn: u32, setup: CqSetup) -> Self {
        Self {
            cqn,
            setup,
            produced: [0; 2],
            held: Vec::new(),
            doorbell: 0,
            armed: false,
            events: 0,
            announced: 0,
            overrun: false,
        }
    }

    fn total(&self) -> u32 {
        self.produced[0].wrapping_add(self.produced[1])
    }

    fn unconsumed(&self) -> u16 {
        (self.total() as u16).wrapping_sub(self.doorbell as u16)
    }

    fn capacity(&self) -> usize {
        self.setup.ring.len() / self.setup.entry_bytes as usize
    }

    /// Takes a store to the doorbell. If stores may have been missed, one that only moves the
    /// index may hide one that armed.
    pub fn ring(&mut self, value: u32, is_exact: bool, report: &mut Report) {
        let cqn = self.cqn;
        if value & RESERVED != 0 {
            let detail = format!("CQ {cqn:#x}: its doorbell has reserved bits: {value:#x}");
            report.violation(Rule::Reserved, detail);
        }
        let waiting = self.unconsumed();
        let consumed = (value as u16).wrapping_sub(self.doorbell as u16);
        if consumed > waiting && self.capacity() < 1 << 16 && !self.overrun {
            let detail =
                format!("CQ {cqn:#x}: its doorbell consumes {consumed} of {waiting} entries");
            report.violation(Rule::CqOverrun, detail);
        }
        self.doorbell = value;
        self.armed |= value >> 29 & 3 == self.events % 4 && (value & ARM != 0 || !is_exact);
        self.announce(report);
    }

    pub fn observe(&mut self, doorbells: Doorbells, report: &mut Report) {
        if let (Some(doorbell), Doorbells::Records) = (self.setup.doorbell, doorbells) {
            let value = doorbell.load_word(0).swap_bytes();
            if value != self.doorbell {
                self.ring(value, false, report);
            }
        }
    }

    fn announce(&mut self, report: &mut Report) {
        let has_news = self.unconsumed() > 0 && self.announced != self.total();
        if self.armed && has_news && self.setup.raises_events {
            (self.armed, self.announced) = (false, self.total());
            self.events = self.events.wrapping_add(1);
            report.event(Event::Completion(self.cqn));
        }
    }

    /// Appends an entry, and sets its phase. Nothing stops it when the ring is full.
    pub fn push(&mut self, sub_cq: usize, entry: &[u8], report: &mut Report) {
        let is_full = usize::from(self.unconsumed()) >= self.capacity();
        if self.setup.doorbell.is_some() && is_full && !std::mem::replace(&mut self.overrun, true) {
            let detail = format!(
                "CQ {:#x}: an entry overwrites one that was not consumed",
                self.cqn
            );
            report.violation(Rule::CqOverrun, detail);
        }
        let (entries, bytes) = (self.setup.entries, self.setup.entry_bytes as usize);
        let nth = self.produced[sub_cq];
        self.produced[sub_cq] = nth.wrapping_add(1);
        let index = sub_cq * entries as usize + (nth % entries) as usize;
        let slot = self.setup.ring.part(index * bytes, bytes);
        slot.write(0, &entry[..3]);
        slot.write(4, &entry[4..bytes]);
        slot.release_byte(
            3,
            entry[3] & !1 | u8::from((nth / entries).is_multiple_of(2)),
        );
        self.announce(report);
    }
}

impl Cqs {
    pub fn has(&self, cqn: u32) -> bool {
        self.all.contains_key(&cqn)
    }

    pub fn is_holding(&self) -> bool {
        !self.holding.is_empty()
    }
}

impl Shared {
    pub(super) fn complete_on_efa(&mut self, cqn: u32, cqe: Cqe) {
        let Some(cq) = self.efa_cqs.all.get_mut(&cqn) else {
            return;
        };
        let mut entry = [0; 32];
        self.random.fill(&mut entry);
        cqe.encode(&mut entry, cq.setup.with_source);
        self.report.log(format_args!("CQE cq {cqn:#x} {cqe}"));
        if cq.held.is_empty() {
            self.efa_cqs.holding.push(cqn);
        }
        let sub_cqs = cq.capacity() / cq.setup.entries as usize;
        cq.held.push((usize::from(cqe.qpn) % sub_cqs, entry));
    }

    pub(in crate::engine) fn write_efa_entries(&mut self) {
        let reorders = self.config.profile.efa.is_some_and(|efa| efa.reorders);
        for cqn in self.efa_cqs.holding.drain(..) {
            let Some(cq) = self.efa_cqs.all.get_mut(&cqn) else {
                continue;
            };
            let mut held = std::mem::take(&mut cq.held);
            if reorders {
                self.random.shuffle(&mut held);
            }
            for (sub_cq, entry) in held {
                cq.observe(self.config.doorbells, &mut self.report);
                cq.push(sub_cq, &entry, &mut self.report);
            }
        }
    }
}
