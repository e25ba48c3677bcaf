//! Follows a driver's barriers and doorbell stores as a write-combining CPU would deliver them.

use super::{Engine, Qp, Shared};
use crate::wire::wqe::Wqe;
use crate::wire::{BLOCK, MASK_24, be16, be32};
use crate::{Doorbells, Rule, Violation};
use std::collections::{BTreeMap, HashMap};
use std::thread::{self, ThreadId};

/// One thing that a driver did, reported by the thread that did it, in program order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceEvent<'a> {
    /// The barrier between writing WQEs and storing a doorbell record.
    BarrierA,
    /// The barrier before or after a register store, which also empties write-combining buffers.
    BarrierBOrC,
    /// A store to a doorbell record.
    RecordStore {
        /// The address of the word.
        address: usize,
        /// The word exactly as stored, so already big-endian.
        value: u32,
    },
    /// One store instruction to a doorbell register.
    RegisterStore {
        /// Where it went.
        address: usize,
        /// What it wrote, in memory order.
        bytes: &'a [u8],
    },
    /// A load from a doorbell page, which no driver may make.
    RegisterLoad {
        /// Where it read.
        address: usize,
    },
}

/// What a word of a doorbell record publishes.
#[derive(Clone, Copy)]
pub(crate) enum RecordWord {
    Sends(u32),
    Receives,
    Arm,
}

struct Register {
    /// The size of each half; 0 if it is not write-combining.
    blueflame: usize,
    last_half: Option<usize>,
}

/// Stores that sit in a write-combining buffer.
struct Burst {
    register: usize,
    start: usize,
    bytes: Vec<u8>,
}

impl Burst {
    fn is_whole_lines(&self) -> bool {
        self.bytes.len().is_multiple_of(BLOCK)
    }

    /// It has all the segments that its WQE counts, so its thread is not in the middle of it.
    fn is_whole_copy(&self) -> bool {
        self.is_whole_lines() && self.bytes.len() >= usize::from(self.bytes[7] & 0x3f) * 16
    }
}

#[derive(Default)]
struct Cpu {
    /// Barrier A came after its last register store.
    ordered: bool,
    stored_since_a: Vec<usize>,
    /// It stored a send or arm record, and no barrier B has followed.
    record_unflushed: bool,
    bursts: Vec<Burst>,
    /// Registers that got a copy from it, with no barrier since.
    unfenced: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct Tracer {
    pub records: BTreeMap<usize, RecordWord>,
    /// The CQ behind each arming register.
    pub arm_registers: BTreeMap<usize, u32>,
    registers: BTreeMap<usize, Register>,
    cpus: HashMap<ThreadId, Cpu>,
}

impl Tracer {
    pub fn add_register(&mut self, address: usize, blueflame: usize) {
        self.registers.insert(
            address,
            Register {
                blueflame,
                last_half: None,
            },
        );
    }

    pub fn has_register(&self, address: usize) -> bool {
        self.registers.contains_key(&address)
    }

    fn cpu(&mut self) -> &mut Cpu {
        self.cpus.entry(thread::current().id()).or_default()
    }

    /// The calling thread's doorbells that no barrier has pushed out. Another thread may simply
    /// not have reached its barrier yet.
    pub fn lingering(&self) -> impl Iterator<Item = Violation> {
        let bursts = self
            .cpus
            .get(&thread::current().id())
            .into_iter()
            .flat_map(|cpu| &cpu.bursts);
        bursts.map(|burst| Violation {
            rule: Rule::WriteCombining,
            detail: format!(
                "{} bytes stored at {:#x} linger, since no barrier C followed",
                burst.bytes.len(),
                burst.start
            ),
            wqe: None,
        })
    }
}

impl Engine {
    pub fn trace(&mut self, event: TraceEvent<'_>) {
        if self.shared.config.doorbells != Doorbells::Traced {
            return;
        }
        if self.is_efa() {
            return self.trace_on_efa(event);
        }
        let cpu = self.tracer.cpu();
        match event {
            TraceEvent::BarrierA => {
                cpu.ordered = true;
                cpu.stored_since_a.clear();
            }
            TraceEvent::BarrierBOrC => {
                cpu.record_unflushed = false;
                cpu.unfenced.clear();
                std::mem::take(&mut cpu.bursts)
                    .into_iter()
                    .for_each(|burst| self.deliver(burst));
            }
            TraceEvent::RecordStore { address, value } => {
                self.store_record(address, u32::from_be(value))
            }
            TraceEvent::RegisterLoad { address } => {
                let detail = format!("the load at {address:#x} reads a write-only doorbell page");
                self.shared.report.violation(Rule::DoorbellStore, detail);
            }
            TraceEvent::RegisterStore { address, bytes } => {
                cpu.ordered = false;
                if std::mem::take(&mut cpu.record_unflushed) {
                    let detail =
                        format!("no barrier B came between a record and the store at {address:#x}");
                    self.shared.report.violation(Rule::Publication, detail);
                }
                if let Err((rule, detail)) = self.store_register(address, bytes) {
                    self.shared.report.violation(
                        rule,
                        format!(
                            "the store of {} bytes at {address:#x} {detail}",
                            bytes.len()
                        ),
                    );
                }
            }
        }
    }

    fn store_record(&mut self, address: usize, value: u32) {
        let Some(&word) = self.tracer.records.get(&address) else {
            return;
        };
        let cpu = self.tracer.cpu();
        cpu.record_unflushed |= !matches!(word, RecordWord::Receives);
        if matches!(word, RecordWord::Arm) {
            return;
        }
        if !cpu.ordered || cpu.stored_since_a.contains(&address) {
            let detail = format!("no barrier A came before the record store at {address:#x}");
            self.shared.report.violation(Rule::Publication, detail);
        } else {
            cpu.stored_since_a.push(address);
        }
        if let RecordWord::Sends(qpn) = word
            && let Some(qp) = self.qps.get_mut(&qpn)
        {
            qp.publish(value as u16, &mut self.shared);
            self.watched_qps.awake.insert(qpn);
        }
    }

    fn store_register(&mut self, address: usize, bytes: &[u8]) -> Result<(), (Rule, &'static str)> {
        if bytes.len() < 8 || !address.is_multiple_of(8) {
            return Err((Rule::DoorbellStore, "is narrow or misaligned"));
        }
        if let Some(&cqn) = self.tracer.arm_registers.get(&address) {
            if bytes.len() != 8 || be32(bytes, 4) & MASK_24 != cqn {
                return Err((
                    Rule::DoorbellStore,
                    "is not an arming doorbell for this register's CQ",
                ));
            }
            self.tracer.cpu().bursts.push(Burst {
                register: address,
                start: address,
                bytes: bytes.to_vec(),
            });
            return Ok(());
        }
        let found = self.tracer.registers.range(..=address).next_back();
        let Some((&register, &Register { blueflame, .. })) =
            found.filter(|(base, _)| address - *base < 512)
        else {
            return Err((Rule::DoorbellStore, "hits no doorbell register"));
        };
        let burst = Burst {
            register,
            start: address,
            bytes: bytes.to_vec(),
        };
        if blueflame == 0 {
            if address != register || bytes.len() != 8 {
                return Err((
                    Rule::BlueFlame,
                    "goes to a register without BlueFlame, which takes 8 bytes at its start",
                ));
            }
            self.deliver(burst);
            return Ok(());
        }
        let half = address - (address - register) % blueflame;
        let me = thread::current().id();
        self.drain(|thread, burst| thread != me && burst.is_whole_copy());
        for (_, other) in self.tracer.cpus.iter_mut().filter(|(id, _)| **id != me) {
            if other.unfenced.extract_if(.., |it| *it == register).count() > 0 {
                let detail = format!(
                    "the store at {address:#x} may overtake another thread's copy, which no barrier C followed"
                );
                self.shared.report.violation(Rule::WriteCombining, detail);
            }
        }
        let mut others = self
            .tracer
            .cpus
            .iter()
            .filter(|(id, _)| **id != me)
            .flat_map(|(_, cpu)| &cpu.bursts);
        let is_copy = address != half || bytes.len() > 8;
        if others.any(|other| other.register == register && (is_copy || other.bytes.len() > 8)) {
            return Err((
                Rule::BlueFlame,
                "is interleaved with another thread's on the same register",
            ));
        }
        if address + bytes.len() > half + blueflame {
            return Err((Rule::BlueFlame, "runs past the end of its half"));
        }
        let bursts = &mut self.tracer.cpu().bursts;
        match bursts.iter_mut().find(|open| open.start == half) {
            None if address == half => bursts.push(burst),
            Some(open) if address == half + open.bytes.len() => open.bytes.extend_from_slice(bytes),
            Some(open) if address == half => {
                *open = burst;
                return Err((
                    Rule::WriteCombining,
                    "replaces an earlier doorbell, since no barrier came between them",
                ));
            }
            _ => {
                return Err((
                    Rule::BlueFlame,
                    "is not the next in ascending order from the start of its half",
                ));
            }
        }
        Ok(())
    }

    /// Whole lines leave a write-combining buffer with no barrier.
    pub fn drain_whole_lines(&mut self) {
        let me = thread::current().id();
        self.drain(|thread, burst| burst.is_whole_copy() || thread == me && burst.is_whole_lines());
    }

    fn drain(&mut self, leaves: impl Fn(ThreadId, &Burst) -> bool) {
        let mut left = Vec::new();
        for (&thread, cpu) in &mut self.tracer.cpus {
            for burst in cpu.bursts.extract_if(.., |burst| leaves(thread, burst)) {
                cpu.unfenced.push(burst.register);
                left.push(burst);
            }
        }
        left.into_iter().for_each(|burst| self.deliver(burst));
    }

    fn deliver(&mut self, burst: Burst) {
        let Burst {
            register: address,
            start,
            bytes,
        } = burst;
        let shared = &mut self.shared;
        let Some(register) = self.tracer.registers.get_mut(&address) else {
            if let Some(cq) = shared.cqs.get_mut(&(be32(&bytes, 4) & MASK_24)) {
                cq.arm(be32(&bytes, 0), &mut shared.report);
            }
            return;
        };
        if register.last_half.replace(start) == Some(start) && bytes.len() > 8 {
            let detail = format!("a copy at {start:#x} uses the same half as the write before it");
            shared.report.violation(Rule::BlueFlame, detail);
        }
        let qpn = be32(&bytes, 3) & MASK_24;
        match self
            .qps
            .get_mut(&qpn)
            .filter(|qp| qp.setup.register == Some(address))
        {
            Some(qp) => qp.ring(&bytes, shared),
            None => {
                let detail = format!(
                    "the doorbell at {start:#x} names QP {qpn:#x}, which does not use this register"
                );
                shared.report.violation(Rule::DoorbellStore, detail);
            }
        }
    }
}

impl Qp {
    /// Takes a plain doorbell or a BlueFlame copy.
    fn ring(&mut self, bytes: &[u8], shared: &mut Shared) {
        let (qpn, index, sq) = (self.qpn, be16(bytes, 1), &mut self.sq);
        // GPU drivers name the next free block, with no opcode or size; others the last WQE.
        let names_end = bytes.len() == 8 && bytes[3] == 0 && bytes[7] == 0;
        if names_end && index == sq.published {
            sq.rung = sq.posted.len();
            return;
        }
        let named = sq.posted.iter().rposition(|posted| {
            index
                == if names_end {
                    posted.end()
                } else {
                    posted.index
                }
        });
        let Some(position) = named.filter(|position| position + 1 >= sq.rung) else {
            let detail = format!(
                "QP {qpn:#x}: the doorbell's index, {index}, is not that of a newly published WQE; the record says {}",
                sq.published
            );
            return shared.report.violation(Rule::Publication, detail);
        };
        let is_new = std::mem::replace(&mut sq.rung, position + 1) <= position;
        let posted = &mut sq.posted[position];
        let (length, whole) = (
            posted.bytes.len(),
            posted.bytes.len().next_multiple_of(BLOCK),
        );
        if bytes.len() == 8 {
            if !names_end && bytes != &posted.bytes[..8] {
                shared.report.bad_wqe(
                    Rule::Publication,
                    qpn,
                    "the doorbell differs from the start of its WQE",
                    &posted.wqe,
                );
            }
        } else if bytes.len() != whole {
            let detail = format_args!(
                "the copy has {} bytes, but the WQE takes {whole}",
                bytes.len()
            );
            shared
                .report
                .bad_wqe(Rule::BlueFlame, qpn, detail, &posted.wqe);
        } else if bytes[..length] != posted.bytes {
            shared.report.bad_wqe(
                Rule::BlueFlame,
                qpn,
                "the copy differs from the ring",
                &posted.wqe,
            );
            // Hardware runs whichever arrives first.
            if is_new && bytes[..8] == posted.bytes[..8] && shared.random.bool() {
                posted.wqe =
                    Wqe::decode(&bytes[..length], self.setup.transport, self.port.link_layer);
            }
        }
    }
}
