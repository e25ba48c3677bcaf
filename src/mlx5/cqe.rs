//! Completion-queue entries (CQEs). A 128-byte CQE has these fields in its second half.

use core::mem::offset_of;

use crate::mlx5::syndrome::Syndromes;

/// `MLX5_CQE_*`. A requester is a send queue, and a responder a receive queue.
pub(crate) mod opcode {
    pub const REQ: u8 = 0;
    pub const RESP_WR_IMM: u8 = 1;
    pub const RESP_SEND: u8 = 2;
    pub const RESP_SEND_IMM: u8 = 3;
    pub const RESP_SEND_INV: u8 = 4;
    pub const RESIZE_CQ: u8 = 5;
    /// Of tag matching.
    pub const NO_PACKET: u8 = 6;
    pub const SIG_ERR: u8 = 12;
    pub const REQ_ERR: u8 = 13;
    pub const RESP_ERR: u8 = 14;
    pub const INVALID: u8 = 15;
}

/// Where a CQE's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    /// In the request's buffers.
    Plain,
    /// In the first 32 bytes of the 64 that hold the fields (`MLX5_INLINE_SCATTER_32`).
    Payload32,
    /// In the first half of a 128-byte CQE (`MLX5_INLINE_SCATTER_64`).
    Payload64,
    /// This is the title of a run of CQEs. Its `byte_cnt` counts their [`Mini`]s.
    Compressed,
}

/// `mlx5_cqe64`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Cqe {
    _unused_0: [u8; 17],
    pub ml_path: u8,
    _unused_18: [u8; 4],
    pub slid: [u8; 2],
    pub flags_rqpn: [u8; 4],
    /// For an Ethernet frame, which layers passed the NIC's checks.
    pub hds_ip_ext: u8,
    _unused_29: [u8; 3],
    /// The low 24 bits are the queue's user index, or under CQE version 0 the SRQ's number.
    srqn_uidx: [u8; 4],
    /// The immediate, or the key that was invalidated.
    pub imm_inval_pkey: [u8; 4],
    _unused_40: [u8; 4],
    pub byte_cnt: [u8; 4],
    pub timestamp: [u8; 8],
    pub tail: Tail,
}

impl Cqe {
    #[inline(always)]
    pub fn user_index(&self) -> u32 {
        u32::from_be_bytes(self.srqn_uidx) & super::MASK_24
    }

    /// [`Tail::wqe_counter`], by a load of its own: that is cheaper than keeping the word.
    #[inline(always)]
    pub fn wqe_counter(&self) -> u16 {
        u16::from_be_bytes([self.tail.0.to_le_bytes()[4], self.tail.0.to_le_bytes()[5]])
    }

    /// An `mlx5_err_cqe` has these where a success has the end of its timestamp.
    #[inline]
    pub fn syndromes(&self) -> Syndromes {
        let [.., hardware, hardware_type, vendor, syndrome] = self.timestamp;
        Syndromes {
            syndrome,
            vendor,
            hardware,
            hardware_type,
        }
    }

    pub fn set_syndromes(&mut self, it: Syndromes) {
        self.timestamp[4..].copy_from_slice(&[
            it.hardware,
            it.hardware_type,
            it.vendor,
            it.syndrome,
        ]);
    }
}

pub(crate) const CQE_BYTES: usize = 64;
const _: () = {
    assert!(size_of::<Cqe>() == CQE_BYTES);
    assert!(offset_of!(Cqe, ml_path) == 17 && offset_of!(Cqe, slid) == 22);
    assert!(offset_of!(Cqe, flags_rqpn) == 24 && offset_of!(Cqe, imm_inval_pkey) == 36);
    assert!(offset_of!(Cqe, byte_cnt) == 44 && offset_of!(Cqe, timestamp) == 48);
    assert!(offset_of!(Cqe, srqn_uidx) == 32 && offset_of!(Cqe, tail) == 56);
};

/// `mlx5_mini_cqe8` in DPDK and UCX: what a compressed CQE does not share with its title.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Mini {
    /// A requester's. A responder has a hash or a checksum here.
    pub wqe_counter: [u8; 2],
    _unused_2: [u8; 2],
    pub byte_cnt: [u8; 4],
}

/// The sender of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// Its QP.
    pub qp_number: u32,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The service level on InfiniBand, or the packet type on RoCE.
    pub service_level: u8,
    /// The path bits of the LID that it sent to.
    pub path_bits: u8,
    /// Whether the buffer's first 40 bytes hold a routing header.
    pub has_grh: bool,
}

impl Origin {
    /// As `handle_responder` does in libmlx5's `cq.c`.
    #[inline(always)]
    pub(crate) fn decode(flags_rqpn: [u8; 4], slid: [u8; 2], ml_path: u8) -> Self {
        let flags_rqpn = u32::from_be_bytes(flags_rqpn);
        Self {
            qp_number: flags_rqpn & super::MASK_24,
            lid: u16::from_be_bytes(slid),
            service_level: (flags_rqpn >> 24) as u8 & 0xf,
            path_bits: ml_path & 0x7f,
            has_grh: flags_rqpn >> 28 & 3 != 0,
        }
    }

    #[inline(always)]
    pub(crate) fn encode(self) -> ([u8; 4], [u8; 2], u8) {
        let flags = u32::from(self.has_grh) << 4 | u32::from(self.service_level & 0xf);
        let flags_rqpn = flags << 24 | self.qp_number & super::MASK_24;
        (
            flags_rqpn.to_be_bytes(),
            self.lid.to_be_bytes(),
            self.path_bits,
        )
    }
}

/// A CQE's last word: `sop_drop_qpn` (the WQE's opcode and the QP), `wqe_counter`, `signature`, and
/// `op_own` (the opcode, format, solicited bit and owner bit).
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Tail(pub u64);

impl Tail {
    /// The owner bit. The NIC writes it as 0 on even laps of the ring, and as 1 on odd ones.
    pub const OWNER: u64 = 1 << 56;
    /// Not ready, and in a format that no pattern has.
    pub const UNFETCHED: Self = Self(Self::plain(opcode::INVALID).0 | 3 << 58);
    const SOLICITED: u64 = 2 << 56;
    const KIND_AND_OWNER: u64 = (0xff << 56) & !Self::SOLICITED;
    const QP_NUMBER: u64 = 0xffff_ff00;

    /// The last byte, which the NIC writes last.
    pub const fn op_own(self) -> u8 {
        (self.0 >> 56) as u8
    }

    /// With this opcode, no payload inside, and nothing else.
    pub const fn plain(opcode: u8) -> Self {
        Self((opcode as u64) << 60)
    }

    /// A plain entry's, but for its owner bit.
    #[inline(always)]
    pub const fn of(opcode: u8, qp_number: u32, wqe_counter: u16) -> Self {
        Self(Self::plain(opcode).0 | Pattern::of_qp(qp_number).0).expanded(wqe_counter)
    }

    /// From its bytes as one big-endian number, whose owner bit is clear.
    #[inline(always)]
    pub const fn of_number(number: u64, owner: u64) -> Self {
        Self(number.to_be() | owner)
    }

    /// An entry that the NIC has not written, as seen on the lap whose owner bit is `owner`.
    pub const fn vacant(owner: u64) -> Self {
        Self::plain(opcode::INVALID).with_owner(owner ^ Self::OWNER)
    }

    #[inline(always)]
    pub const fn has_owner(self, owner: u64) -> bool {
        (self.0 ^ owner) & Self::OWNER == 0
    }

    pub const fn with_owner(self, owner: u64) -> Self {
        Self(self.0 & !Self::OWNER | owner)
    }

    /// Whether it was written on the lap that `pattern` is for.
    #[inline(always)]
    pub const fn on_lap_of(self, pattern: Pattern) -> bool {
        self.has_owner(pattern.0)
    }

    #[inline(always)]
    pub const fn pattern(self) -> Pattern {
        Pattern(self.0 & (Self::KIND_AND_OWNER | Self::QP_NUMBER))
    }

    #[inline(always)]
    pub const fn opcode(self) -> u8 {
        (self.0 >> 60) as u8
    }

    #[inline(always)]
    pub const fn format(self) -> Format {
        match self.0 >> 58 & 3 {
            0 => Format::Plain,
            1 => Format::Payload32,
            2 => Format::Payload64,
            _ => Format::Compressed,
        }
    }

    #[inline(always)]
    pub const fn is_solicited(self) -> bool {
        self.0 & Self::SOLICITED != 0
    }

    #[inline(always)]
    pub const fn qp_number(self) -> u32 {
        u32::from_be(self.0 as u32) & super::MASK_24
    }

    /// The index of the completed WQE's first block, or of the receive.
    #[inline(always)]
    pub const fn wqe_counter(self) -> u16 {
        (self.0.swap_bytes() >> 16) as u16
    }

    /// The opcode of the WQE that a send-side success completed.
    #[inline(always)]
    pub const fn wqe_opcode(self) -> u8 {
        self.0 as u8
    }

    pub const fn with_wqe_opcode(self, opcode: u8) -> Self {
        Self(self.0 & !0xff | opcode as u64)
    }

    /// A title's, as that of the plain entry with this counter.
    pub const fn expanded(self, wqe_counter: u16) -> Self {
        Self(self.0 & !(3 << 58 | 0xffff << 32) | (wqe_counter.to_be() as u64) << 32)
    }
}

/// The owner bit, opcode, format and QP of a CQE, which one comparison then tests together.
///
/// The tail `08 00 12 34 | 00 05 | 9c | 01` is a WRITE of QP 0x1234 at index 5, on an odd lap. Its
/// pattern is `00 00 12 34 | 00 00 | 00 | 01`, as is that of every plain send of that QP on that lap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pattern(u64);

impl Pattern {
    /// Equal to no CQE's, on either lap.
    pub const NONE: Self = Self(1);

    /// That of a QP's plain send-side successes on even laps. The number has 24 bits.
    #[inline(always)]
    pub const fn of_qp(qp_number: u32) -> Self {
        Self(qp_number.to_be() as u64)
    }

    #[inline(always)]
    pub const fn owner(self) -> u64 {
        self.0 & Tail::OWNER
    }

    /// What it would be if the lap with `owner` were an even one. That of another lap is no QP's.
    #[inline(always)]
    pub const fn on_even_lap(self, owner: u64) -> Self {
        Self(self.0.wrapping_sub(owner))
    }

    #[inline(always)]
    pub const fn with_owner(self, owner: u64) -> Self {
        Self(Tail(self.0).with_owner(owner).0)
    }

    #[inline(always)]
    pub const fn same_lap(self, other: Self) -> bool {
        Tail(self.0).has_owner(other.0)
    }

    #[inline(always)]
    pub const fn qp_number(self) -> u32 {
        // The byte below the number is clear.
        u32::from_be(self.0 as u32)
    }

    /// If asked, swaps the plain format for [`Format::Payload32`] and back. Neither other becomes plain.
    #[inline(always)]
    pub const fn toggle_payload_32(self, asked: bool) -> Self {
        Self(self.0 ^ (asked as u64) << 58)
    }

    /// With no payload inside, and not compressed.
    #[inline(always)]
    pub const fn is_plain(self) -> bool {
        matches!(Tail(self.0).format(), Format::Plain)
    }

    /// A send-side success with no payload inside.
    #[inline(always)]
    pub const fn is_plain_requester(self) -> bool {
        self.0 >> 58 == 0
    }

    /// A receive-side success with no payload inside.
    #[inline(always)]
    pub const fn is_plain_responder(self) -> bool {
        // The four responder opcodes, less the first, fit in two bits above the format's.
        (self.0 >> 58).wrapping_sub((opcode::RESP_WR_IMM as u64) << 2) & !0b1100 == 0
    }
}
