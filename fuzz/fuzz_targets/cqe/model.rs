//! What each CQE must come to, worked out from its bytes and lists of outstanding requests.

use std::collections::VecDeque;
use std::ops::Range;

use ringbell::{CompletionError, Outcome, Status};

/// The first two have send queues. The first has a receive queue, and the others share one.
pub const QPS: [u32; 3] = [0x11, 0xff_ffff, 0x1_0011];

#[derive(Debug, PartialEq)]
pub enum Fate {
    Done(u64),
    Failed(u64),
    Abandoned(u64),
    Undelivered(u64, Vec<u8>),
    Bad,
}

impl From<Outcome> for Fate {
    fn from(outcome: Outcome) -> Self {
        let error = match outcome {
            Ok(done) => {
                assert!(QPS.contains(&done.qp_number()), "{done:?}");
                return Self::Done(done.id());
            }
            Err(error) => error,
        };
        assert!(!error.to_string().is_empty());
        match error {
            CompletionError::Failed(it) if it.status == Status::Abandoned => Self::Abandoned(it.id),
            CompletionError::Failed(it) => Self::Failed(it.id),
            CompletionError::Undelivered(it) => {
                Self::Undelivered(it.completion().id(), it.payload().to_vec())
            }
            _ => Self::Bad,
        }
    }
}

#[derive(Clone)]
pub struct Buffer {
    pub range: Range<usize>,
    pub on_device: bool,
}

#[derive(Default)]
pub struct Request {
    /// The counter by which a CQE names it.
    pub counter: u16,
    /// `None` for the no-op of a drain.
    pub id: Option<u64>,
    /// ringbell signalled it for its own sake.
    pub quiet: bool,
    pub opcode: u8,
    pub buffers: Vec<Buffer>,
}

/// An entry in its 128-byte form.
pub struct Entry(pub Vec<u8>);

impl Entry {
    fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.0[64 + at..][..4].try_into().unwrap())
    }

    pub fn opcode(&self) -> u8 {
        self.0[127] >> 4
    }

    fn format(&self) -> u8 {
        self.0[127] >> 2 & 3
    }

    /// The list of requests that it is about.
    pub fn queue(&self) -> Option<usize> {
        let qp = (QPS.iter()).position(|&qp| qp == self.word(56) & 0xff_ffff)?;
        match (self.opcode(), qp) {
            _ if self.format() == 3 => None,
            (0 | 13, 0 | 1) => Some(qp),
            (1..=4 | 14, 0) => Some(OWN),
            (1..=4 | 14, _) => Some(SHARED),
            _ => None,
        }
    }
}

pub const OWN: usize = 2;
pub const SHARED: usize = 3;

pub struct Model {
    /// The two send queues, `OWN` and `SHARED`.
    pub queues: [VecDeque<Request>; 4],
    pub memory: Vec<u8>,
    pub entry_bytes: usize,
}

impl Model {
    pub fn settle(&mut self, entry: &Entry) -> Option<Fate> {
        self.try_settle(entry).unwrap_or(Some(Fate::Bad))
    }

    /// `None` if the entry is bad, and then nothing has changed.
    fn try_settle(&mut self, entry: &Entry) -> Option<Option<Fate>> {
        let (queue, counter) = (entry.queue()?, (entry.word(60) >> 16) as u16);
        let nth = (self.queues[queue].iter()).position(|it| it.counter == counter)?;
        let len = match self.queues[queue][nth].opcode {
            opcode if queue >= OWN || opcode == 0x10 => entry.word(44) as usize,
            0x11 | 0x12 => 8,
            _ => 0,
        };
        let failed = entry.opcode() >= 13;
        let payload = match (entry.format(), len, self.entry_bytes) {
            (0, ..) => &[],
            _ if failed => &[],
            (1, ..=32, _) => &entry.0[64..][..len],
            (2, ..=64, 128) => &entry.0[..len],
            _ => return None,
        };
        let request = self.queues[queue].remove(nth).unwrap();
        if queue < OWN {
            self.queues[queue].drain(..nth);
        }
        let flushed = entry.0[64 + 55] == 0x05;
        Some(match request.id {
            None => (failed && !flushed).then_some(Fate::Failed(0)),
            Some(id) if failed => Some(Fate::Failed(id)),
            Some(id) if !self.scatter(payload, &request.buffers) => {
                Some(Fate::Undelivered(id, payload.to_vec()))
            }
            Some(id) => (!request.quiet).then_some(Fate::Done(id)),
        })
    }

    /// Says whether all of the payload found a place.
    fn scatter(&mut self, mut payload: &[u8], buffers: &[Buffer]) -> bool {
        let mut placed = true;
        for Buffer { range, on_device } in buffers {
            let part = payload.split_off(..range.len().min(payload.len())).unwrap();
            match on_device {
                true => placed &= part.is_empty(),
                false => self.memory[range.start..][..part.len()].copy_from_slice(part),
            }
        }
        placed && payload.is_empty()
    }
}
