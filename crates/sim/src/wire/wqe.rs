//! Decodes work-queue entries.

use super::address::Datagram;
use super::umr::Umr;
use super::{BLOCK, MASK_24, SEGMENT, Status, array, be16, be32, be64};
use crate::{LinkLayer, Rule, Transport};
use std::fmt::{self, Write};

/// The key that ends a short scatter list.
pub(crate) const TERMINATOR_KEY: u32 = 0x100;
const INLINE: u32 = 1 << 31;
const MASKED_ATOMICS: [u8; 2] = [0x14, 0x15];

/// Why the device refuses a WQE, and the status that it completes with.
#[derive(Clone, Debug)]
pub(crate) struct Rejection {
    pub rule: Rule,
    pub status: Status,
    pub detail: String,
}

impl Rejection {
    pub fn new(rule: Rule, status: Status, detail: impl Into<String>) -> Self {
        Self {
            rule,
            status,
            detail: detail.into(),
        }
    }

    pub fn malformed(rule: Rule, detail: impl Into<String>) -> Self {
        Self::new(rule, Status::LOC_QP_OP_ERR, detail)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Opcode {
    Nop = 0x00,
    SendInvalidate = 0x01,
    Write = 0x08,
    WriteImm = 0x09,
    Send = 0x0a,
    SendImm = 0x0b,
    Read = 0x10,
    CompareSwap = 0x11,
    FetchAdd = 0x12,
    /// Reads its data segment, and drops the bytes.
    Dump = 0x23,
    Umr = 0x25,
}

impl Opcode {
    pub fn from_byte(byte: u8) -> Option<Self> {
        use Opcode::*;
        [
            Nop,
            SendInvalidate,
            Write,
            WriteImm,
            Send,
            SendImm,
            Read,
            CompareSwap,
            FetchAdd,
            Dump,
            Umr,
        ]
        .into_iter()
        .find(|&opcode| opcode as u8 == byte)
    }

    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImm | Self::SendInvalidate)
    }

    /// Whether it sends nothing.
    pub fn is_local(self) -> bool {
        matches!(self, Self::Nop | Self::Dump | Self::Umr)
    }

    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CompareSwap | Self::FetchAdd)
    }

    /// Whether data comes back to the requester.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    fn has_remote_address(self) -> bool {
        !self.is_local() && !self.is_send()
    }

    fn exists_on(self, transport: Transport) -> bool {
        match transport {
            Transport::Rc | Transport::DcInitiator | Transport::XrcInitiator => true,
            Transport::Uc => !self.fetches(),
            Transport::Ud => matches!(self, Self::Nop | Self::Send | Self::SendImm),
            Transport::Ethernet => matches!(self, Self::Nop | Self::Send),
            Transport::DcTarget | Transport::XrcTarget | Transport::Srd => false,
        }
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nop => "NOP",
            Self::Write => "WRITE",
            Self::WriteImm => "WRITE_IMM",
            Self::Send => "SEND",
            Self::SendImm => "SEND_IMM",
            Self::SendInvalidate => "SEND_INVALIDATE",
            Self::Dump => "DUMP",
            Self::Umr => "UMR",
            Self::Read => "READ",
            Self::CompareSwap => "COMPARE_SWAP",
            Self::FetchAdd => "FETCH_ADD",
        })
    }
}

/// The first segment of every send WQE.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Control {
    pub modifier: u8,
    pub index: u16,
    pub opcode: u8,
    pub qpn: u32,
    pub segments: u8,
    pub flags: u8,
    pub immediate: [u8; 4],
}

impl Control {
    pub fn decode(bytes: &[u8]) -> Self {
        Self {
            modifier: bytes[0],
            index: be16(bytes, 1),
            opcode: bytes[3],
            qpn: be32(bytes, 3) & MASK_24,
            segments: bytes[7],
            flags: bytes[11],
            immediate: array(bytes, 12),
        }
    }

    /// The WQE's size. A bad `ds` counts as one block, so that the ring can still be flushed.
    pub fn bytes(&self) -> usize {
        match self.segments {
            1..=63 => usize::from(self.segments) * SEGMENT,
            _ => BLOCK,
        }
    }

    pub fn blocks(&self) -> u16 {
        self.bytes().div_ceil(BLOCK) as u16
    }

    pub fn signalled(&self) -> bool {
        self.flags & 0x08 != 0
    }

    pub fn solicited(&self) -> bool {
        self.flags & 0x02 != 0
    }

    pub fn fence(&self) -> u8 {
        self.flags >> 5
    }

    /// The small fence, mode 1, orders only against UMRs.
    pub fn waits_for_fetches(&self) -> bool {
        self.fence() > 1
    }

    /// Mode 2 orders only against READs and atomics.
    pub fn waits_for_umr(&self) -> bool {
        !matches!(self.fence(), 0 | 2)
    }
}

/// A data segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pointer {
    pub length: u32,
    pub key: u32,
    pub address: u64,
}

impl Pointer {
    pub fn decode(segment: &[u8]) -> Self {
        Self {
            length: be32(segment, 0),
            key: be32(segment, 4),
            address: be64(segment, 8),
        }
    }

    /// The entries of a receive WQE, up to its terminator.
    pub fn scatter_list(segments: &[u8]) -> impl Iterator<Item = Self> {
        let entries = segments.chunks_exact(SEGMENT).map(Self::decode);
        entries.take_while(|entry| entry.key != TERMINATOR_KEY)
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "data[{} bytes at {:#x} lkey {:#x}]",
            self.length, self.address, self.key
        )
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Piece {
    Pointer(Pointer),
    Inline(Vec<u8>),
}

impl Piece {
    pub fn len(&self) -> usize {
        match self {
            Self::Pointer(pointer) => pointer.length as usize,
            Self::Inline(bytes) => bytes.len(),
        }
    }
}

/// The remote-address and atomic segments; zero where the opcode has none.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Target {
    pub address: u64,
    pub swap_or_add: u64,
    pub compare: u64,
    pub key: u32,
}

/// A send WQE, as far as it could be read.
#[derive(Clone, Debug)]
pub(crate) struct Wqe {
    pub control: Control,
    pub opcode: Opcode,
    pub datagram: Option<Datagram>,
    /// The SRQ that an XRC request is for.
    pub srqn: Option<u32>,
    /// The checksums that the NIC is to put in an Ethernet frame.
    pub checksums: u8,
    pub umr: Option<Umr>,
    pub target: Option<Target>,
    pub pieces: Vec<Piece>,
    /// The first thing found wrong with it.
    pub flaw: Option<Rejection>,
}

impl Wqe {
    /// `bytes` is the whole WQE, unwrapped.
    pub fn decode(bytes: &[u8], transport: Transport, link_layer: LinkLayer) -> Self {
        let control = Control::decode(bytes);
        let mut wqe = Self {
            control,
            opcode: Opcode::Nop,
            datagram: None,
            srqn: None,
            checksums: 0,
            umr: None,
            target: None,
            pieces: Vec::new(),
            flaw: None,
        };
        wqe.flaw = (wqe.decode_segments(&bytes[SEGMENT..], transport, link_layer))
            .and_then(|()| wqe.check())
            .err();
        wqe
    }

    pub fn length(&self) -> usize {
        self.pieces.iter().map(Piece::len).sum()
    }

    pub fn pointers(&self) -> impl Iterator<Item = Pointer> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Pointer(pointer) => Some(*pointer),
            Piece::Inline(_) => None,
        })
    }

    fn decode_segments(
        &mut self,
        mut rest: &[u8],
        transport: Transport,
        link_layer: LinkLayer,
    ) -> Result<(), Rejection> {
        let Control {
            segments,
            opcode: byte,
            ..
        } = self.control;
        if !(1..=63).contains(&segments) {
            return Err(Rejection::malformed(
                Rule::ControlSegment,
                format!("ds is {segments}, outside 1..=63"),
            ));
        }
        if MASKED_ATOMICS.contains(&byte) {
            return Err(Rejection::malformed(
                Rule::Atomic,
                "the QP has not enabled masked atomics",
            ));
        }
        let opcode = Opcode::from_byte(byte).ok_or_else(|| {
            Rejection::malformed(
                Rule::Operation,
                format!("this device has no opcode {byte:#04x}"),
            )
        })?;
        self.opcode = opcode;
        if !opcode.exists_on(transport) {
            return Err(Rejection::malformed(
                Rule::Operation,
                format!("a {transport} QP has no {opcode}"),
            ));
        }
        if opcode == Opcode::Umr {
            self.umr = Some(Umr::decode(rest)?);
        }
        if opcode == Opcode::Dump {
            if rest.len() != SEGMENT || be32(rest, 0) & INLINE != 0 {
                let detail = "a DUMP has one data segment, which is not inline";
                return Err(Rejection::malformed(Rule::DataSegment, detail));
            }
            self.pieces.push(Piece::Pointer(Pointer::decode(rest)));
        }
        if opcode.is_local() {
            return Ok(());
        }
        let missing = |what| {
            Rejection::malformed(
                Rule::ControlSegment,
                format!("ds {segments} leaves no room for the {what}"),
            )
        };
        if transport == Transport::XrcInitiator {
            let segment = (rest.split_off(..SEGMENT)).ok_or_else(|| missing("XRC segment"))?;
            self.srqn = Some(be32(segment, 0) & MASK_24);
        }
        if transport == Transport::Ethernet {
            let inline = rest
                .get(..SEGMENT)
                .map_or(0, |it| usize::from(be16(it, 12)));
            let segment = (rest.split_off(..(14 + inline).next_multiple_of(SEGMENT)))
                .ok_or_else(|| missing("Ethernet segment"))?;
            self.checksums = segment[4];
            (self.pieces).push(Piece::Inline(segment[14..14 + inline].to_vec()));
        }
        if !transport.is_connected() {
            let size = rest.get(..SEGMENT).map_or(SEGMENT, Datagram::vector_bytes);
            let vector = rest
                .split_off(..size)
                .ok_or_else(|| missing("address vector"))?;
            self.datagram = Some(Datagram::decode(vector, link_layer));
            if size == SEGMENT && link_layer == LinkLayer::Roce {
                return Err(Rejection::malformed(
                    Rule::Operation,
                    "RoCE needs the 48-byte address vector",
                ));
            }
        }
        if opcode.has_remote_address() {
            let segment = rest
                .split_off(..SEGMENT)
                .ok_or_else(|| missing("remote address"))?;
            let target = self.target.insert(Target {
                address: be64(segment, 0),
                key: be32(segment, 8),
                ..Target::default()
            });
            if opcode.is_atomic() {
                let segment = rest
                    .split_off(..SEGMENT)
                    .ok_or_else(|| missing("atomic operands"))?;
                (target.swap_or_add, target.compare) = (be64(segment, 0), be64(segment, 8));
            }
        }
        while !rest.is_empty() {
            let count = be32(rest, 0);
            if count & INLINE == 0 {
                self.pieces.push(Piece::Pointer(Pointer::decode(rest)));
                rest = &rest[SEGMENT..];
                continue;
            }
            let length = (count & !INLINE) as usize;
            let inline = rest
                .split_off(..(4 + length).next_multiple_of(SEGMENT))
                .ok_or_else(|| {
                    Rejection::malformed(
                        Rule::DataSegment,
                        format!("{length} inline bytes do not fit in ds {segments}"),
                    )
                })?;
            self.pieces
                .push(Piece::Inline(inline[4..4 + length].to_vec()));
        }
        Ok(())
    }

    fn check(&self) -> Result<(), Rejection> {
        let Self {
            control, opcode, ..
        } = self;
        if control.modifier != 0 {
            let detail = format!(
                "{opcode} takes no opcode modifier, but has {:#x}",
                control.modifier
            );
            return Err(Rejection::malformed(Rule::ControlSegment, detail));
        }
        if control.fence() > 4 {
            return Err(Rejection::malformed(
                Rule::Fence,
                format!("fence mode {} is undefined", control.fence()),
            ));
        }
        if opcode.fetches() && self.pointers().count() != self.pieces.len() {
            return Err(Rejection::malformed(
                Rule::DataSegment,
                format!("{opcode} cannot have inline data"),
            ));
        }
        if self.pointers().any(|pointer| pointer.length == 0) {
            return Err(Rejection::new(
                Rule::DataSegment,
                Status::LOC_LEN_ERR,
                "a byte count of 0 means 2 GiB",
            ));
        }
        if opcode.is_atomic() && (self.pieces.len() != 1 || self.length() != 8) {
            return Err(Rejection::new(
                Rule::Atomic,
                Status::LOC_LEN_ERR,
                "an atomic needs one data segment of exactly 8 bytes",
            ));
        }
        Ok(())
    }
}

impl fmt::Display for Wqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let control = &self.control;
        write!(f, "WQE qp {:#x} index {} ", control.qpn, control.index)?;
        match Opcode::from_byte(control.opcode) {
            Some(opcode) => write!(f, "{opcode}")?,
            None => write!(f, "opcode {:#04x}", control.opcode)?,
        }
        write!(f, " ds {}", control.segments)?;
        if control.signalled() {
            f.write_str(" signalled")?;
        }
        if control.solicited() {
            f.write_str(" solicited")?;
        }
        if control.fence() != 0 {
            write!(f, " fence {}", control.fence())?;
        }
        if matches!(self.opcode, Opcode::SendImm | Opcode::WriteImm) {
            write!(f, " imm {:#010x}", u32::from_be_bytes(control.immediate))?;
        }
        if matches!(self.opcode, Opcode::SendInvalidate | Opcode::Umr) {
            write!(f, " rkey {:#x}", u32::from_be_bytes(control.immediate))?;
        }
        self.umr.iter().try_for_each(|umr| write!(f, " {umr}"))?;
        (self.srqn.iter()).try_for_each(|srqn| write!(f, " srq {srqn:#x}"))?;
        if let Some(Datagram {
            path, qpn, qkey, ..
        }) = &self.datagram
        {
            write!(f, " to[qp {qpn:#x} qkey {qkey:#x} lid {}", path.lid)?;
            if path.global {
                write!(f, " gid {}", std::net::Ipv6Addr::from(path.gid))?;
            }
            f.write_char(']')?;
        }
        if let Some(target) = &self.target {
            write!(f, " remote[{:#x} rkey {:#x}]", target.address, target.key)?;
            match self.opcode {
                Opcode::FetchAdd => write!(f, " add {:#x}", target.swap_or_add)?,
                Opcode::CompareSwap => write!(
                    f,
                    " compare {:#x} swap {:#x}",
                    target.compare, target.swap_or_add
                )?,
                _ => {}
            }
        }
        self.pieces.iter().try_for_each(|piece| match piece {
            Piece::Pointer(pointer) => write!(f, " {pointer}"),
            Piece::Inline(bytes) => write!(f, " inline[{} bytes]", bytes.len()),
        })
    }
}
