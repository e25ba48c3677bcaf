//! The device's own reading of the EFA formats, which rdma-core gives in `efa_io_defs.h`.

use super::address::Gid;
use super::wqe::{Opcode, Pointer, Rejection};
use super::{MASK_24, Status, array, put};
use crate::Rule;
use std::fmt;

pub(crate) const DESCRIPTOR_BYTES: usize = 16;
pub(crate) const SEND_BUFFERS: u16 = 2;
pub(crate) const SHORT_INLINE: u16 = 32;
pub(crate) const LONG_INLINE: u16 = 80;
/// In a CQE: the receiver has no address handle for the sender.
pub(crate) const NO_AH: u16 = 0xffff;
const META_BYTES: usize = 32;

/// `enum efa_io_comp_status`.
pub(crate) mod status {
    use super::Status;

    pub const OK: Status = Status(0);
    pub const FLUSHED: Status = Status(1);
    pub const INTERNAL_ERROR: Status = Status(2);
    pub const UNSUPPORTED_OP: Status = Status(3);
    pub const INVALID_AH: Status = Status(4);
    pub const INVALID_LKEY: Status = Status(5);
    pub const BAD_LENGTH: Status = Status(6);
    pub const REMOTE_BAD_ADDRESS: Status = Status(7);
    pub const REMOTE_ABORT: Status = Status(8);
    pub const BAD_DEST_QPN: Status = Status(9);
    pub const RNR: Status = Status(10);
    pub const REMOTE_BAD_LENGTH: Status = Status(11);
    pub const BAD_STATUS: Status = Status(12);
    pub const UNRESPONSIVE: Status = Status(13);
    pub const UNKNOWN_PEER: Status = Status(14);
    pub const UNREACHABLE: Status = Status(15);
    pub const FEATURE_MISMATCH: Status = Status(18);

    /// The status behind a verbs name. A number that has no such name stands for itself.
    pub fn of_fault(named: Status) -> Status {
        match named {
            Status::WR_FLUSH_ERR => FLUSHED,
            Status::LOC_QP_OP_ERR | Status::MW_BIND_ERR => INTERNAL_ERROR,
            Status::LOC_PROT_ERR | Status::LOC_ACCESS_ERR => INVALID_LKEY,
            Status::LOC_LEN_ERR => BAD_LENGTH,
            Status::REM_ACCESS_ERR => REMOTE_BAD_ADDRESS,
            Status::REM_ABORT_ERR => REMOTE_ABORT,
            Status::RNR_RETRY_EXC_ERR => RNR,
            Status::REM_INV_REQ_ERR => REMOTE_BAD_LENGTH,
            Status::BAD_RESP_ERR => BAD_STATUS,
            Status::RETRY_EXC_ERR => UNRESPONSIVE,
            Status::REM_OP_ERR => UNKNOWN_PEER,
            number => number,
        }
    }

    /// Whether the fault lies in the request itself.
    pub fn is_local(status: Status) -> bool {
        (INTERNAL_ERROR.0..=BAD_LENGTH.0).contains(&status.0)
    }
}

fn le16(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(array(bytes, at))
}

fn le32(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array(bytes, at))
}

fn le64(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(array(bytes, at))
}

fn buffer(bytes: &[u8], at: usize) -> Pointer {
    Pointer {
        length: le32(bytes, at),
        key: le32(bytes, at + 4),
        address: le64(bytes, at + 8),
    }
}

fn describe(f: &mut fmt::Formatter<'_>, name: &str, key: &str, at: &Pointer) -> fmt::Result {
    let (length, address) = (at.length, at.address);
    write!(
        f,
        " {name}[{length} bytes at {address:#x} {key} {:#x}]",
        at.key
    )
}

fn name(opcode: Opcode) -> &'static str {
    match opcode {
        Opcode::Read => "READ",
        Opcode::Write => "WRITE",
        Opcode::WriteImm => "WRITE_IMM",
        Opcode::SendImm => "SEND_IMM",
        _ => "SEND",
    }
}

/// A send WQE, as far as it could be read.
#[derive(Clone, Debug)]
pub(crate) struct Wqe {
    pub id: u64,
    pub opcode: Opcode,
    pub to_qpn: u16,
    pub ah: u16,
    pub qkey: u32,
    pub immediate: [u8; 4],
    pub remote: Option<Pointer>,
    pub buffers: Vec<Pointer>,
    pub inline: Vec<u8>,
}

macro_rules! insist {
    ($condition:expr, $rule:ident, $($detail:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(Rejection::new(Rule::$rule, status::INTERNAL_ERROR, format!($($detail)+)));
        }
    };
}

impl Wqe {
    pub fn phase(slot: &[u8]) -> u8 {
        slot[3] & 1
    }

    /// Reads a slot of 64 or 128 bytes, and says what is wrong with it.
    pub fn decode(slot: &[u8], long_ids: bool) -> (Self, Result<(), Rejection>) {
        let opcode = match (slot[2] & 0xf, slot[2] & 0x10 != 0) {
            (1, _) => Opcode::Read,
            (2, false) => Opcode::Write,
            (2, true) => Opcode::WriteImm,
            (_, false) => Opcode::Send,
            (_, true) => Opcode::SendImm,
        };
        let mut wqe = Self {
            id: le64(slot, 24) & !0xffff | u64::from(le16(slot, 0)),
            opcode,
            to_qpn: le16(slot, 4),
            ah: le16(slot, 12),
            qkey: le32(slot, 16),
            immediate: array(slot, 8),
            remote: matches!(slot[2] & 0xf, 1 | 2).then(|| buffer(slot, META_BYTES)),
            buffers: Vec::new(),
            inline: Vec::new(),
        };
        let verdict = check_meta(slot, long_ids).and_then(|()| wqe.read_data(slot));
        (wqe, verdict)
    }

    fn read_data(&mut self, slot: &[u8]) -> Result<(), Rejection> {
        let (count, is_long) = (le16(slot, 6), slot.len() > 64);
        let start = META_BYTES + 16 * usize::from(self.remote.is_some());
        if slot[2] & 0x20 != 0 {
            insist!(
                self.opcode != Opcode::Read,
                DataSegment,
                "a READ has no inline data"
            );
            insist!(
                is_long || self.remote.is_none(),
                DataSegment,
                "an inline WRITE needs a WQE of 128 bytes"
            );
            let most = if is_long { LONG_INLINE } else { SHORT_INLINE };
            insist!(
                count <= most,
                DataSegment,
                "{count} inline bytes are more than {most}"
            );
            self.inline = slot[start..][..count.into()].to_vec();
        } else {
            let most = if self.remote.is_some() {
                1
            } else {
                SEND_BUFFERS
            };
            insist!(
                count <= most,
                DataSegment,
                "{count} buffers are more than {most}"
            );
            insist!(
                count > 0 || self.remote.is_none(),
                DataSegment,
                "a READ or a WRITE needs a buffer, even an empty one"
            );
            self.buffers = (0..count.into())
                .map(|nth: usize| buffer(slot, start + 16 * nth))
                .collect();
            let wide = self.buffers.iter().any(|buffer| buffer.key > MASK_24);
            insist!(!wide, Reserved, "the top byte of an lkey is not zero");
        }
        let local = self.length();
        let remote = self.remote.map_or(local, |remote| remote.length.into());
        insist!(
            local == remote,
            DataSegment,
            "the local length is {local}, and the remote one {remote}"
        );
        Ok(())
    }

    pub fn length(&self) -> u64 {
        let gathered: u64 = self
            .buffers
            .iter()
            .map(|buffer| u64::from(buffer.length))
            .sum();
        gathered + self.inline.len() as u64
    }
}

fn check_meta(slot: &[u8], long_ids: bool) -> Result<(), Rejection> {
    let id_end = if long_ids { 26 } else { META_BYTES };
    let whole_bytes = (20..id_end).map(|at| (at, 0xff));
    for (at, mask) in [(2, 0x40), (3, 0xe2), (14, 0xfc), (15, 0xff)]
        .into_iter()
        .chain(whole_bytes)
    {
        let set = slot[at] & mask;
        insist!(
            set == 0,
            Reserved,
            "byte {at} has the reserved bits {set:#04x}"
        );
    }
    insist!(
        slot[2] & 0x80 != 0 && slot[3] & 0x1c == 0x1c,
        ControlSegment,
        "a WQE must be marked as metadata, as first, as last and as wanting a CQE"
    );
    let operation = slot[2] & 0xf;
    insist!(
        operation <= 2,
        Operation,
        "there is no operation {operation}"
    );
    insist!(slot[2] & 0x1f != 0x11, Operation, "a READ has no immediate");
    Ok(())
}

impl fmt::Display for Wqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            id,
            to_qpn,
            ah,
            qkey,
            ..
        } = self;
        let opcode = name(self.opcode);
        write!(
            f,
            "id {id:#x} {opcode} to ah {ah:#x} qp {to_qpn:#x} qkey {qkey:#x}"
        )?;
        if matches!(self.opcode, Opcode::SendImm | Opcode::WriteImm) {
            write!(f, " imm {:#x}", u32::from_le_bytes(self.immediate))?;
        }
        if !self.inline.is_empty() {
            write!(f, " inline[{} bytes]", self.inline.len())?;
        }
        self.remote
            .iter()
            .try_for_each(|remote| describe(f, "remote", "rkey", remote))?;
        self.buffers
            .iter()
            .try_for_each(|buffer| describe(f, "data", "lkey", buffer))
    }
}

/// One buffer of a receive.
pub(crate) struct Descriptor {
    pub id: u16,
    pub buffer: Pointer,
    pub reserved: u8,
    pub first: bool,
    pub last: bool,
}

impl Descriptor {
    pub fn decode(bytes: &[u8]) -> Self {
        Self {
            id: le16(bytes, 8),
            buffer: Pointer {
                length: le16(bytes, 10).into(),
                key: le32(bytes, 12) & MASK_24,
                address: le64(bytes, 0),
            },
            reserved: bytes[15] & 0x3f,
            first: bytes[15] & 0x40 != 0,
            last: bytes[15] & 0x80 != 0,
        }
    }
}

/// What a receiver learns of a message.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub length: u32,
    pub ah: u16,
    pub from_qpn: u16,
    pub immediate: [u8; 4],
    pub source: Gid,
}

#[derive(Clone, Copy)]
pub(crate) enum Completed {
    /// With the upper 48 bits of its id, if the QP has those.
    Send(Option<u64>),
    /// A flushed one has had no message.
    Receive(Option<Arrival>),
    Unsolicited(Arrival),
}

#[derive(Clone, Copy)]
pub(crate) struct Cqe {
    pub id: u16,
    pub qpn: u16,
    pub status: Status,
    pub opcode: Opcode,
    pub completed: Completed,
}

impl Cqe {
    /// Writes the fields that are defined, but for the phase, over junk.
    pub fn encode(&self, entry: &mut [u8; 32], with_source: bool) {
        let operation = match self.opcode {
            Opcode::Read => 1,
            Opcode::Write | Opcode::WriteImm => 2,
            _ => 0,
        };
        let (flags, arrival) = match self.completed {
            Completed::Send(upper_id) => {
                if let Some(upper_id) = upper_id {
                    put(entry, 6, &upper_id.to_le_bytes()[..6]);
                }
                put(entry, 12, &[0; 4]);
                (0x02, None)
            }
            Completed::Receive(arrival) => (0x04, arrival),
            Completed::Unsolicited(arrival) => (0x84, Some(arrival)),
        };
        if flags & 0x80 == 0 {
            put(entry, 0, &self.id.to_le_bytes());
        }
        put(entry, 2, &[self.status.0, flags | operation << 4]);
        put(entry, 4, &self.qpn.to_le_bytes());
        let Some(arrival) = arrival else { return };
        let length = arrival.length.to_le_bytes();
        put(entry, 6, &length[..2]);
        put(entry, 8, &arrival.ah.to_le_bytes());
        put(entry, 10, &arrival.from_qpn.to_le_bytes());
        if self.opcode != Opcode::Send {
            entry[3] |= 0x08;
            put(entry, 12, &arrival.immediate);
        }
        if self.opcode == Opcode::WriteImm {
            put(entry, 16, &length[2..]);
        } else if with_source && arrival.ah == NO_AH {
            put(entry, 16, &arrival.source);
        }
    }
}

impl fmt::Display for Cqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (opcode, id) = (name(self.opcode), self.id);
        write!(f, "qp {:#x} status {} ", self.qpn, self.status.0)?;
        let arrival = match self.completed {
            Completed::Send(_) => return write!(f, "id {id:#x} completed {opcode}"),
            Completed::Receive(None) => return write!(f, "id {id:#x} received nothing"),
            Completed::Receive(Some(arrival)) => write!(f, "id {id:#x}").map(|()| arrival)?,
            Completed::Unsolicited(arrival) => write!(f, "unsolicited").map(|()| arrival)?,
        };
        let Arrival {
            length, from_qpn, ..
        } = arrival;
        write!(f, " received {opcode} {length} bytes from qp {from_qpn:#x}")
    }
}
