//! Completion queues: writing entries, compression, overrun and arming.

use super::{Dma, Event, Report};
use crate::Rule;
use crate::error::{Result, require};
use crate::wire::MASK_24;
use crate::wire::cqe::{self, Cqe};

/// How the device learns that a CQ is armed.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Arming {
    /// From traced doorbells only, if at all.
    Told,
    /// From the record, once this register holds anything. The first arm of a new CQ stores 0 in
    /// the record, so the record alone cannot show it.
    Register(Dma),
    /// From the record alone, whose arm word the device first sets to a value that no driver stores.
    /// This serves CQs that share one register.
    Record,
}

pub(crate) struct CqSetup {
    pub ring: Dma,
    pub entry_bytes: usize,
    pub record: Dma,
    pub first_index: u32,
    pub arming: Arming,
    pub ignore_overrun: bool,
    pub real_time: bool,
    pub compressed: bool,
}

/// Like entries that have not been written yet.
struct Run {
    first: Vec<u8>,
    last: Cqe<'static>,
    minis: Vec<[u8; 8]>,
    /// It ends at this length, however many more would fit.
    limit: u32,
}

const SOLICITED_ONLY: u32 = 1 << 24;

pub(crate) struct Cq {
    pub cqn: u32,
    pub setup: CqSetup,
    pub dead: bool,
    produced: u32,
    /// Entries before this one have been consumed and destroyed.
    destroyed: u32,
    /// An entry raises one event at most. perftest arms again before it polls, and takes each event
    /// for a new entry.
    has_unreported: bool,
    /// The last solicited or failed entry, until an event reports it.
    last_urgent: Option<u32>,
    events: u32,
    told_arm: Option<u32>,
    bad_index: Option<u32>,
    /// The record as a resize found it. The driver skips the marker, and may publish that later.
    stale_record: Option<u32>,
    skipped_to: u32,
    compresses: bool,
    run: Option<Run>,
}

/// How far `to` is ahead of `from`, both counted in 24 bits; negative if it is behind.
fn ahead(from: u32, to: u32) -> i32 {
    (to.wrapping_sub(from) << 8) as i32 >> 8
}

impl Cq {
    pub fn new(cqn: u32, setup: CqSetup, compresses_unasked: bool) -> Self {
        let first = setup.first_index;
        if let Arming::Record = setup.arming {
            setup.record.store_word(1, u32::MAX);
        }
        Self {
            cqn,
            compresses: setup.compressed || compresses_unasked,
            setup,
            dead: false,
            produced: first,
            destroyed: first,
            has_unreported: false,
            last_urgent: None,
            events: 0,
            told_arm: None,
            bad_index: None,
            stale_record: None,
            skipped_to: 0,
            run: None,
        }
    }

    fn entries(&self) -> u32 {
        (self.setup.ring.len() / self.setup.entry_bytes) as u32
    }

    fn slot(&self, index: u32) -> Dma {
        let size = self.setup.entry_bytes;
        self.setup
            .ring
            .part((index & (self.entries() - 1)) as usize * size, size)
    }

    /// Reads the consumer index, destroys the entries that it has released, and returns how many
    /// are still the driver's to read.
    pub fn unconsumed(&mut self, report: &mut Report) -> u32 {
        let record = self.setup.record.load_word(0) & MASK_24;
        self.stale_record = self.stale_record.filter(|&stale| stale == record);
        let consumed = self.stale_record.map_or(record, |_| self.skipped_to);
        let mut waiting = ahead(consumed, self.produced);
        if waiting < 0 {
            if self.bad_index.replace(consumed) != Some(consumed) {
                let (cqn, produced) = (self.cqn, self.produced & MASK_24);
                report.violation(Rule::CqOverrun, format!("CQ {cqn:#x}: consumer index {consumed} is ahead of the producer's {produced}"));
            }
            waiting = ahead(self.destroyed, self.produced);
        } else {
            while ahead(self.destroyed, consumed) > 0 {
                self.slot(self.destroyed)
                    .write(0, &[0xdd; 128][..self.setup.entry_bytes - 1]);
                self.destroyed = self.destroyed.wrapping_add(1);
            }
        }
        waiting as u32 + self.run.as_ref().map_or(0, |run| run.minis.len() as u32)
    }

    /// Holds `entry`, which encodes `cqe`, back for a compressed run, and says whether it could.
    pub fn hold(
        &mut self,
        cqe: &Cqe<'_>,
        entry: &[u8],
        random: &mut fastrand::Rng,
        report: &mut Report,
    ) -> bool {
        if !(self.compresses && cqe.is_compressible()) || self.dead || self.is_full(report) {
            return false;
        }
        let goes_on = |run: &Run| (run.minis.len() as u32) < run.limit && cqe.follows(&run.last);
        if !self.run.as_ref().is_some_and(goes_on) {
            self.end_run(report);
        }
        let room = match self.setup.compressed {
            true => self.entries(),
            // UCX 1.13 gives each slot of a run the title's owner bit (`uct_ib_mlx5_iface_cqe_unzip`),
            // and so stalls on one that wraps.
            false => self.entries() - self.produced % self.entries(),
        };
        let last = Cqe {
            payload: &[],
            ..*cqe
        };
        let run = self.run.get_or_insert_with(|| Run {
            first: entry.to_vec(),
            last,
            minis: Vec::new(),
            // A NIC compresses when it likes, so a driver must expect plain entries anywhere.
            limit: match random.u8(..4) {
                0 => 1,
                _ => random.u32(1..=cqe::LONGEST_RUN).min(room),
            },
        });
        run.last = last;
        run.minis.push(cqe::mini(entry));
        true
    }

    /// Writes the entries that are held back: compressed, unless there is only one.
    pub fn end_run(&mut self, report: &mut Report) {
        let Some(Run {
            mut first,
            last,
            minis,
            ..
        }) = self.run.take()
        else {
            return;
        };
        let count = minis.len() as u32;
        if count > 1 {
            let (cqn, what) = (
                self.cqn,
                if last.is_sent() {
                    "requests"
                } else {
                    "receives"
                },
            );
            report.log(format_args!("cq {cqn:#x} compresses {count} {what}"));
            for (ahead, array) in cqe::mini_arrays(&minis) {
                let slot = self.slot(self.produced.wrapping_add(ahead));
                slot.write(first.len() - array.len(), &array);
            }
            cqe::make_title(&mut first, count);
        }
        self.append(&first, false);
        self.produced = self.produced.wrapping_add(count - 1);
        if last.is_urgent() {
            self.last_urgent = Some(self.produced.wrapping_sub(1));
        }
        self.has_unreported = true;
        self.fire_if_armed(report);
    }

    fn is_full(&mut self, report: &mut Report) -> bool {
        !self.setup.ignore_overrun && self.unconsumed(report) >= self.entries()
    }

    /// Appends `entry`, setting its owner bit.
    pub fn push(&mut self, entry: &[u8], urgent: bool, report: &mut Report) {
        if self.dead {
            return;
        }
        self.end_run(report);
        if self.is_full(report) {
            let (cqn, entries) = (self.cqn, self.entries());
            report.violation(
                Rule::CqOverrun,
                format!(
                    "CQ {cqn:#x}: a completion arrived while all {entries} entries were unconsumed"
                ),
            );
            report.event(Event::CqError(cqn));
            self.dead = true;
            return;
        }
        self.append(entry, urgent);
        self.has_unreported = true;
        self.fire_if_armed(report);
    }

    fn append(&mut self, entry: &[u8], urgent: bool) {
        let (slot, last) = (self.slot(self.produced), entry.len() - 1);
        slot.write(0, &entry[..last]);
        slot.release_byte(
            last,
            entry[last] & !1 | u8::from(self.produced & self.entries() != 0),
        );
        if urgent {
            self.last_urgent = Some(self.produced);
        }
        self.produced = self.produced.wrapping_add(1);
    }

    /// Ends the ring with a marker and goes on in `ring`. The driver moves the entries before the
    /// marker across.
    pub fn resize(&mut self, ring: Dma, report: &mut Report) -> Result<()> {
        let size = self.setup.entry_bytes;
        let (waiting, room) = (self.unconsumed(report), (ring.len() / size) as u32 - 1);
        require!(
            waiting <= room,
            "CQ {:#x} holds {waiting} completions, more than the new size of {room}",
            self.cqn
        );
        require!(
            !self.dead && waiting < self.entries(),
            "CQ {:#x} is full or overrun",
            self.cqn
        );
        let marker = &mut [0; 128][..size];
        marker[size - 1] = cqe::RESIZED;
        self.append(marker, false);
        // The marker is no completion, and raises no event for those that have been polled.
        self.has_unreported &= waiting != 0;
        self.setup.ring = ring;
        self.destroyed = self.produced;
        self.stale_record = Some(self.setup.record.load_word(0) & MASK_24);
        self.skipped_to = self.produced.wrapping_sub(waiting) & MASK_24;
        Ok(())
    }

    /// Follows the record between completions.
    pub fn observe(&mut self, report: &mut Report) {
        if !self.dead {
            if !self.setup.ignore_overrun {
                self.unconsumed(report);
            }
            self.fire_if_armed(report);
        }
    }

    /// Whether it can become armed with no change to its record.
    pub fn is_armed_by_register(&self) -> bool {
        matches!(self.setup.arming, Arming::Register(_))
    }

    /// Takes the word of a traced arming doorbell.
    pub fn arm(&mut self, word: u32, report: &mut Report) {
        let (sequence, due) = (word >> 28 & 3, self.events & 3);
        if sequence == due {
            self.told_arm = Some(word);
            self.fire_if_armed(report);
        } else {
            report.violation(
                Rule::Arming,
                format!(
                    "CQ {:#x}: armed with sequence number {sequence}, but {due} is due",
                    self.cqn
                ),
            );
        }
    }

    fn fire_if_armed(&mut self, report: &mut Report) {
        let request = match self.setup.arming {
            Arming::Told => self.told_arm,
            Arming::Record => Some(self.setup.record.load_word(1)),
            Arming::Register(register) => {
                (register.load_word(1) != 0).then(|| self.setup.record.load_word(1))
            }
        };
        let Some(word) = request.filter(|word| word >> 28 == self.events & 3) else {
            return;
        };
        let due = match word & SOLICITED_ONLY {
            0 => self.has_unreported && ahead(word, self.produced) > 0,
            _ => self
                .last_urgent
                .is_some_and(|index| (0..ahead(word, self.produced)).contains(&ahead(word, index))),
        };
        if due {
            self.events = self.events.wrapping_add(1);
            (self.told_arm, self.has_unreported, self.last_urgent) = (None, false, None);
            report.event(Event::Completion(self.cqn));
        }
    }
}
