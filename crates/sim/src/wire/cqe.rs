//! Encodes completion-queue entries.

use super::wqe::Opcode;
use super::{Status, put};
use std::fmt;

/// The last byte of a slot that has never been written.
pub(crate) const EMPTY: u8 = 0xf0;
/// The last byte of the entry that ends a resized CQ's old ring, less its owner bit.
pub(crate) const RESIZED: u8 = 0x50;
/// The most entries that are compressed together.
pub(crate) const LONGEST_RUN: u32 = 64;

/// Who sent a received message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Source {
    pub qpn: u32,
    pub lid: u16,
    /// The service level, or on RoCE the packet type.
    pub level: u8,
    pub has_grh: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Sent {
        opcode: Opcode,
        length: u32,
    },
    SendFailed {
        opcode: u8,
        status: Status,
    },
    Received {
        opcode: Opcode,
        length: u32,
        immediate: [u8; 4],
        source: Source,
        solicited: bool,
    },
    /// An Ethernet frame, or a filler.
    Frame {
        buffer: u16,
        /// `byte_cnt`, which on a striding ring holds the strides and the filler bit too.
        count: u32,
        checked: [bool; 2],
    },
    ReceiveFailed {
        status: Status,
    },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cqe<'a> {
    pub kind: Kind,
    pub qpn: u32,
    pub user_index: u32,
    pub counter: u16,
    /// A payload that travels in the entry: at most half of its size.
    pub payload: &'a [u8],
}

impl Cqe<'_> {
    /// Whether it fires a CQ that is armed for solicited completions only.
    pub fn is_urgent(&self) -> bool {
        !matches!(
            self.kind,
            Kind::Sent { .. }
                | Kind::Frame { .. }
                | Kind::Received {
                    solicited: false,
                    ..
                }
        )
    }

    pub fn is_sent(&self) -> bool {
        matches!(self.kind, Kind::Sent { .. })
    }

    /// A mini has no room for a syndrome or a payload.
    pub fn is_compressible(&self) -> bool {
        let has_failed = matches!(
            self.kind,
            Kind::SendFailed { .. } | Kind::ReceiveFailed { .. }
        );
        !has_failed && self.payload.is_empty()
    }

    /// Whether a driver could rebuild it from its mini, after `last` in a compressed run.
    pub fn follows(&self, last: &Cqe<'_>) -> bool {
        let step = self.counter.wrapping_sub(last.counter);
        let shared = |kind| match kind {
            Kind::Received {
                opcode,
                immediate,
                source,
                solicited,
                ..
            } => {
                let immediate = (opcode != Opcode::Send).then_some(immediate);
                Some((opcode, immediate, source, solicited))
            }
            _ => None,
        };
        let is_alike = match (last.kind, self.kind) {
            (Kind::Sent { .. }, Kind::Sent { .. }) => true,
            (Kind::Received { .. }, _) => step == 1 && shared(last.kind) == shared(self.kind),
            (
                Kind::Frame {
                    buffer,
                    count,
                    checked,
                },
                Kind::Frame {
                    buffer: own,
                    checked: own_checks,
                    ..
                },
            ) => {
                let is_next = match (count >> 16 & 0x3fff) as u16 {
                    0 => step == 1,
                    strides => step == strides && own == buffer,
                };
                is_next && own_checks == checked
            }
            _ => false,
        };
        is_alike && (self.qpn, self.user_index) == (last.qpn, last.user_index)
    }

    /// Writes all but the owner bit into `entry`, 64 or 128 bytes. Undefined fields keep what
    /// `entry` held.
    pub fn encode(&self, entry: &mut [u8], timestamp: u64) {
        let (front, fields) = entry.split_at_mut(entry.len() - 64);
        put(fields, 33, &self.user_index.to_be_bytes()[1..]);
        // libmlx5 looks at the application field of each entry, for tag matching.
        put(fields, 40, &[0; 4]);
        put(fields, 57, &self.qpn.to_be_bytes()[1..]);
        put(fields, 60, &self.counter.to_be_bytes());
        fields[63] = match self.kind {
            Kind::Sent { opcode, length } => {
                if opcode.fetches() {
                    put(fields, 44, &length.to_be_bytes());
                }
                put(fields, 48, &timestamp.to_be_bytes());
                fields[56] = opcode as u8;
                0
            }
            Kind::Received {
                opcode,
                length,
                immediate,
                source,
                solicited,
            } => {
                let flags = u32::from(source.has_grh) << 28 | u32::from(source.level) << 24;
                fields[17] = 0;
                put(fields, 22, &source.lid.to_be_bytes());
                put(fields, 24, &(flags | source.qpn).to_be_bytes());
                // With no immediate the field holds the pkey index.
                put(
                    fields,
                    36,
                    &if opcode == Opcode::Send {
                        [0; 4]
                    } else {
                        immediate
                    },
                );
                put(fields, 44, &length.to_be_bytes());
                put(fields, 48, &timestamp.to_be_bytes());
                let code = match opcode {
                    Opcode::WriteImm => 1,
                    Opcode::SendImm => 3,
                    Opcode::SendInvalidate => 4,
                    _ => 2,
                };
                code << 4 | u8::from(solicited) << 1
            }
            Kind::Frame {
                buffer,
                count,
                checked,
            } => {
                put(fields, 2, &buffer.to_be_bytes());
                fields[28] = 1 | u8::from(checked[0]) << 1 | u8::from(checked[1]) << 2;
                put(fields, 36, &[0; 4]);
                put(fields, 44, &count.to_be_bytes());
                put(fields, 48, &timestamp.to_be_bytes());
                // The flow tag, where other entries name their QP.
                put(fields, 56, &[0; 4]);
                2 << 4
            }
            // Real devices set the solicited bit of errors.
            Kind::SendFailed { opcode, status } => {
                put(fields, 54, &[status.vendor_code(), status.0, opcode]);
                13 << 4 | 2
            }
            Kind::ReceiveFailed { status } => {
                put(fields, 54, &[status.vendor_code(), status.0]);
                14 << 4 | 2
            }
        };
        match self.payload.len() {
            0 => {}
            1..=32 => {
                put(fields, 0, self.payload);
                fields[63] |= 1 << 2;
            }
            _ => {
                put(front, 0, self.payload);
                fields[63] |= 2 << 2;
            }
        }
    }
}

/// What a compressed run keeps of an encoded entry.
pub(crate) fn mini(entry: &[u8]) -> [u8; 8] {
    let fields = &entry[entry.len() - 64..];
    // The RSS hash, which is junk here.
    let mut mini = [12, 13, 14, 15, 44, 45, 46, 47].map(|at| fields[at]);
    if fields[63] >> 4 == 0 {
        // The counter, and the WQE's opcode where UCX reads it.
        put(&mut mini, 0, &[fields[60], fields[61], fields[56]]);
    }
    mini
}

/// Each array of a run's minis, with how many slots after the title it lies.
pub(crate) fn mini_arrays(minis: &[[u8; 8]]) -> impl Iterator<Item = (u32, [u8; 64])> {
    minis.chunks(8).zip(0..).map(|(eight, nth)| {
        // Where there are fewer, the last byte passes for a receive's on an odd lap.
        let mut array = [0x21; 64];
        put(&mut array, 0, eight.as_flattened());
        (if nth == 0 { 1 } else { 8 * nth }, array)
    })
}

/// Turns the first entry of a run into its title.
pub(crate) fn make_title(entry: &mut [u8], count: u32) {
    let (_, fields) = entry.split_at_mut(entry.len() - 64);
    put(fields, 44, &count.to_be_bytes());
    fields[63] |= 3 << 2;
}

impl fmt::Display for Cqe<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "qp {:#x} counter {} ", self.qpn, self.counter)?;
        match self.kind {
            Kind::Sent { opcode, length } => write!(f, "completed {opcode} {length} bytes")?,
            Kind::Frame { count, .. } if count >> 31 != 0 => f.write_str("filler")?,
            Kind::Frame { count, .. } => write!(f, "frame of {} bytes", count & 0xffff)?,
            Kind::SendFailed { status, .. } => write!(f, "request failed: {status}")?,
            Kind::ReceiveFailed { status } => write!(f, "receive failed: {status}")?,
            Kind::Received {
                opcode,
                length,
                immediate,
                source,
                ..
            } => {
                write!(
                    f,
                    "received {opcode} {length} bytes from qp {:#x}",
                    source.qpn
                )?;
                if opcode != Opcode::Send {
                    write!(f, " imm {:#010x}", u32::from_be_bytes(immediate))?;
                }
            }
        }
        if !self.payload.is_empty() {
            f.write_str(", payload in the CQE")?;
        }
        Ok(())
    }
}
