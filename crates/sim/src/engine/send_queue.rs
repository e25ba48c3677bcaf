//! The send ring: which WQEs are published, and how far each has got.

use super::regions::Snapshot;
use super::{Dma, Qp, Shared};
use crate::wire::wqe::{Control, Rejection, Wqe};
use crate::wire::{BLOCK, SEGMENT, Status};
use crate::{QpState, Rule};
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Not yet checked.
    Published,
    /// Checked, and on its way out; `sent` bytes have left.
    Sending {
        sent: usize,
    },
    /// Waits for the responder.
    Sent,
    Done,
    Failed(Status),
}

pub(crate) struct Posted {
    pub index: u16,
    pub bytes: Vec<u8>,
    pub wqe: Wqe,
    pub stage: Stage,
    /// Names the current attempt, so that answers to earlier ones are ignored. 0 is none.
    pub ticket: u64,
    pub psn: u32,
    pub buffers: Option<Snapshot>,
    /// A fetched value that will travel in the CQE.
    pub result: Vec<u8>,
}

impl Posted {
    pub fn end(&self) -> u16 {
        self.index.wrapping_add(self.wqe.control.blocks())
    }
}

/// A pause of the send queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub until: u64,
    /// It is one of an unlimited series of retries, so virtual time must not run to meet it.
    pub endless: bool,
}

pub(crate) struct SendQueue {
    ring: Dma,
    pub posted: VecDeque<Posted>,
    /// The position in `posted` of the next WQE to send.
    pub next: usize,
    /// How many of `posted` a doorbell has announced.
    pub rung: usize,
    /// The block after the last published WQE.
    pub published: u16,
    /// The block after the last WQE that had a CQE: the driver cannot know that later ones are free.
    pub reported: u16,
    pub wait: Option<Wait>,
    pub stalled: bool,
    /// A WQE has failed, so later ones are flushed even if they have run, as a WRITE may before a READ.
    pub has_failed: bool,
    pub retries_used: u8,
    pub rnr_retries_used: u8,
    bad_record: Option<u16>,
    after_umr: bool,
}

impl SendQueue {
    pub fn new(ring: Dma, first_index: u16) -> Self {
        Self {
            ring,
            posted: VecDeque::new(),
            next: 0,
            rung: 0,
            published: first_index,
            reported: first_index,
            wait: None,
            stalled: false,
            has_failed: false,
            retries_used: 0,
            rnr_retries_used: 0,
            bad_record: None,
            after_umr: false,
        }
    }

    pub fn reset(&mut self) {
        *self = Self {
            stalled: self.stalled,
            ..Self::new(self.ring, 0)
        };
    }

    fn blocks(&self) -> usize {
        self.ring.len() / BLOCK
    }

    /// `length` bytes from block `index` on, following the ring's wrap.
    pub fn read(&self, index: u16, length: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(length);
        let mut offset = (usize::from(index) & (self.blocks() - 1)) * BLOCK;
        while bytes.len() < length {
            let run = (length - bytes.len()).min(self.ring.len() - offset);
            self.ring.part(offset, run).append_to(&mut bytes);
            offset = 0;
        }
        bytes
    }
}

impl Qp {
    /// Reads the WQEs up to block `end`, which the record has published.
    pub(super) fn publish(&mut self, end: u16, shared: &mut Shared) {
        let sq = &mut self.sq;
        if end == sq.published || sq.bad_record == Some(end) || self.state == QpState::Reset {
            return;
        }
        let (qpn, from, blocks) = (self.qpn, sq.published, sq.blocks());
        let advance = usize::from(end.wrapping_sub(from));
        let in_use = usize::from(from.wrapping_sub(sq.reported)) + advance;
        if in_use > blocks {
            let (rule, detail) = match advance {
                0x8001.. => (
                    Rule::Publication,
                    format!("the record went back from {from} to {end}"),
                ),
                _ => (
                    Rule::Ownership,
                    format!(
                        "the record says {end}, which puts {in_use} blocks in a ring of {blocks}"
                    ),
                ),
            };
            shared
                .report
                .violation(rule, format!("QP {qpn:#x}: {detail}"));
            sq.bad_record = Some(end);
            return self.fail_fatally(shared);
        }
        sq.bad_record = None;
        while self.sq.published != end {
            let posted = self.fetch(end, shared);
            let blocks = posted
                .wqe
                .control
                .blocks()
                .min(end.wrapping_sub(posted.index));
            self.sq.published = posted.index.wrapping_add(blocks);
            self.sq.after_umr = posted.wqe.umr.is_some();
            self.sq.posted.push_back(posted);
        }
    }

    fn fetch(&self, end: u16, shared: &Shared) -> Posted {
        let index = self.sq.published;
        let control = Control::decode(&self.sq.read(index, SEGMENT));
        let bytes = self.sq.read(index, control.bytes());
        let mut wqe = Wqe::decode(&bytes, self.setup.transport, self.port.link_layer);
        let misplaced = if control.index != index {
            Some((
                Rule::ControlSegment,
                format!(
                    "the WQE at index {index} says that it is at {}",
                    control.index
                ),
            ))
        } else if control.qpn != self.qpn {
            Some((
                Rule::ControlSegment,
                format!("the WQE names QP {:#x}", control.qpn),
            ))
        } else if control.blocks() > end.wrapping_sub(index) {
            Some((
                Rule::Publication,
                format!(
                    "the record, {end}, ends inside a WQE of {} blocks",
                    control.blocks()
                ),
            ))
        } else if matches!(self.state, QpState::Init | QpState::ReadyToReceive) {
            Some((
                Rule::Operation,
                format!("a send was posted in state {}, before RTS", self.state),
            ))
        } else if self.sq.after_umr && !control.waits_for_umr() {
            Some((
                Rule::Fence,
                "the WQE after a UMR needs the small fence".to_owned(),
            ))
        } else {
            None
        };
        if let Some((rule, detail)) = misplaced {
            wqe.flaw = Some(Rejection::malformed(rule, detail));
        }
        let watched =
            shared.config.watch_buffers && !wqe.opcode.fetches() && !self.state.flushes_sends();
        let buffers = watched.then(|| shared.regions.snapshot(self.setup.pd, wqe.pointers()));
        Posted {
            index,
            bytes,
            wqe,
            stage: Stage::Published,
            ticket: 0,
            psn: 0,
            buffers,
            result: Vec::new(),
        }
    }
}
