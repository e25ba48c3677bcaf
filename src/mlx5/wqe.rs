//! The 16-byte segments of which work-queue entries (WQEs) are made.

pub(crate) const SEGMENT_BYTES: usize = 16;
/// The send ring is counted in blocks of four segments: WQEBBs (`MLX5_SEND_WQE_BB`).
pub(crate) const BLOCK_BYTES: usize = 64;
pub(crate) const SEGMENTS_PER_BLOCK: u32 = 4;
/// The control segment's `ds` has six bits.
pub(crate) const MAX_SEGMENTS: u32 = 63;
pub(crate) const MAX_BLOCKS: u32 = blocks(MAX_SEGMENTS);
/// Indices have 16 bits, and must tell a full ring from an empty one.
pub(crate) const MAX_RING_ENTRIES: u32 = 1 << 15;
pub(crate) const MAX_MESSAGE: u32 = 1 << 30;
pub(crate) const INLINE_HEADER_BYTES: usize = 4;
pub(crate) const ADDRESS_VECTOR_BYTES: usize = 48;

/// `MLX5_OPCODE_*`.
pub(crate) mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND_INVAL: u8 = 0x01;
    pub const RDMA_WRITE: u8 = 0x08;
    pub const RDMA_WRITE_IMM: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMM: u8 = 0x0b;
    pub const TSO: u8 = 0x0e;
    pub const RDMA_READ: u8 = 0x10;
    pub const ATOMIC_CS: u8 = 0x11;
    pub const ATOMIC_FA: u8 = 0x12;
    /// Never posted. It marks the completion of a UMR that invalidates.
    pub const LOCAL_INVAL: u8 = 0x1b;
    pub const UMR: u8 = 0x25;

    /// For an opcode that has a result: the segments of operands before its buffers.
    pub const fn fetch_operands(opcode: u8) -> Option<u32> {
        match opcode {
            RDMA_READ => Some(1),
            ATOMIC_CS | ATOMIC_FA => Some(2),
            _ => None,
        }
    }

    /// Turns `SEND` or `RDMA_WRITE` into its form with an immediate.
    pub const WITH_IMM: u8 = 1;
    const _: () = assert!(SEND | WITH_IMM == SEND_IMM && RDMA_WRITE | WITH_IMM == RDMA_WRITE_IMM);
}

/// `MLX5_WQE_CTRL_*`: the bits of `fm_ce_se`.
pub(crate) mod flag {
    pub const SOLICITED: u8 = 0x02;
    /// The request is signalled.
    pub const CQ_UPDATE: u8 = 0x08;
    /// Bits 7:5 are one value, not three flags. This is the one that libmlx5 uses for a fence.
    pub const FENCE: u8 = 0x80;
    /// Waits for an earlier UMR, as `FENCE` does too.
    const INITIATOR_SMALL_FENCE: u8 = 0x20;
    /// Waits for earlier READs and atomics alone. Only a raw request has it.
    pub const READ_FENCE: u8 = 0x40;

    /// `flags`, with a fence that also waits for an earlier UMR (`fm_cache` in libmlx5).
    pub const fn after_umr(flags: u8) -> u8 {
        match flags & 0xe0 {
            0 => flags | INITIATOR_SMALL_FENCE,
            READ_FENCE => flags ^ READ_FENCE | FENCE,
            _ => flags,
        }
    }
}

#[inline(always)]
pub(crate) const fn blocks(segments: u32) -> u32 {
    // No count is near overflow, which `div_ceil` would spend instructions on.
    segments.wrapping_add(SEGMENTS_PER_BLOCK - 1) / SEGMENTS_PER_BLOCK
}

/// The part of an `mlx5_wqe_ctrl_seg` that the request decides. The whole is this, [`control_qp`]
/// and [`control_index`] together, which share no bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Control {
    pub opcode: u8,
    /// The WQE's size in segments, with this one.
    pub ds: u32,
    pub fm_ce_se: u8,
    /// The immediate, or the key that the request invalidates or binds.
    pub imm: u32,
}

impl Control {
    /// The fields that no request of ours sets: `opmod`, `signature` and `dci_stream_channel_id`.
    pub const OTHER_FIELDS: [u64; 2] = [0xff, 0xff_ffff];

    #[inline(always)]
    pub const fn encode(self) -> [u64; 2] {
        [
            (self.opcode as u64) << 24 | (self.ds as u64) << 56,
            (self.fm_ce_se as u64) << 24 | (self.imm.to_be() as u64) << 32,
        ]
    }

    /// [`decode`](Self::decode), by a load for each field.
    #[inline(always)]
    pub const fn read(bytes: &[u8; SEGMENT_BYTES]) -> Self {
        Self {
            opcode: bytes[3],
            ds: bytes[7] as u32 & MAX_SEGMENTS,
            fm_ce_se: bytes[11],
            imm: u32::from_be_bytes([bytes[12], bytes[13], bytes[14], bytes[15]]),
        }
    }

    pub const fn decode([low, high]: [u64; 2]) -> Self {
        Self {
            opcode: (low >> 24) as u8,
            ds: (low >> 56) as u32 & MAX_SEGMENTS,
            fm_ce_se: (high >> 24) as u8,
            imm: u32::from_be((high >> 32) as u32),
        }
    }
}

#[inline(always)]
pub(crate) const fn with_fm_ce_se([low, high]: [u64; 2], fm_ce_se: u8) -> [u64; 2] {
    [low, high & !(0xff << 24) | (fm_ce_se as u64) << 24]
}

pub(crate) const fn control_qp(qp_number: u32) -> [u64; 2] {
    [((qp_number << 8).to_be() as u64) << 32, 0]
}

#[inline(always)]
pub(crate) const fn control_index(index: u32) -> [u64; 2] {
    [((index & 0xffff) << 8).to_be() as u64, 0]
}

/// What adds `blocks` to a control segment's big-endian index, while its low byte does not overflow.
#[inline(always)]
pub(crate) const fn control_step(blocks: u32) -> [u64; 2] {
    [(blocks as u64) << 16, 0]
}

/// `mlx5_wqe_raddr_seg`.
#[inline(always)]
pub(crate) const fn remote_address(raddr: u64, rkey: u32) -> [u64; 2] {
    [raddr.to_be(), rkey.to_be() as u64]
}

#[inline(always)]
pub(crate) const fn decode_remote_address([low, high]: [u64; 2]) -> (u64, u32) {
    (u64::from_be(low), u32::from_be(high as u32))
}

/// `mlx5_wqe_atomic_seg`.
#[inline(always)]
pub(crate) const fn atomic(swap_add: u64, compare: u64) -> [u64; 2] {
    [swap_add.to_be(), compare.to_be()]
}

/// libmlx5's `mlx5_wqe_xrc_seg`.
#[inline(always)]
pub(crate) const fn xrc(xrc_srqn: u32) -> [u64; 2] {
    [(xrc_srqn & super::MASK_24).to_be() as u64, 0]
}

pub(crate) const fn decode_xrc([low, _]: [u64; 2]) -> u32 {
    u32::from_be(low as u32)
}

/// `mlx5_wqe_data_seg`. The NIC reads a count of 0 as 2 GiB, so none is ever posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Data {
    pub byte_count: u32,
    pub lkey: u32,
    pub addr: u64,
}

impl Data {
    /// Ends a receive's list when that is shorter than the ring's stride (`MLX5_INVALID_LKEY`).
    pub const TERMINATOR: Self = Self {
        byte_count: 0,
        lkey: 0x100,
        addr: 0,
    };

    #[inline(always)]
    pub const fn encode(self) -> [u64; 2] {
        [
            self.byte_count.to_be() as u64 | (self.lkey.to_be() as u64) << 32,
            self.addr.to_be(),
        ]
    }

    /// As [`encode`](Self::encode), from the words of an `ibv_sge`: one swap does the length and the key.
    #[inline(always)]
    pub const fn encode_sge([addr, length_and_key]: [u64; 2]) -> [u64; 2] {
        [length_and_key.to_be().rotate_left(32), addr.to_be()]
    }

    #[inline(always)]
    pub const fn decode([low, high]: [u64; 2]) -> Self {
        let (byte_count, lkey) = (low as u32, (low >> 32) as u32);
        Self {
            byte_count,
            lkey,
            addr: high,
        }
        .swap_bytes()
    }

    /// Turns the fields as they lie in a WQE into numbers, each by a load of its own.
    #[inline(always)]
    pub const fn swap_bytes(&self) -> Self {
        Self {
            byte_count: self.byte_count.swap_bytes(),
            lkey: self.lkey.swap_bytes(),
            addr: self.addr.swap_bytes(),
        }
    }
}

/// Set in a `byte_count`, it says that the bytes themselves follow.
pub(crate) const INLINE_SEG: u32 = 1 << 31;

/// `mlx5_wqe_inl_data_seg`, as a little-endian CPU loads it.
#[inline(always)]
pub(crate) const fn inline_header(byte_count: u32) -> u32 {
    (INLINE_SEG | byte_count).to_be()
}

#[inline(always)]
pub(crate) const fn inline_segments(len: u32) -> u32 {
    if len == 0 {
        return 0;
    }
    len.wrapping_add((INLINE_HEADER_BYTES + SEGMENT_BYTES - 1) as u32) / SEGMENT_BYTES as u32
}

/// [`inline_segments`] of a length that is not 0, in a form that is plainly not 0 either.
#[inline(always)]
pub(crate) const fn some_inline_segments(len: u32) -> u32 {
    1 + len.wrapping_add(INLINE_HEADER_BYTES as u32 - 1) / SEGMENT_BYTES as u32
}

/// The most inline bytes that so many segments hold.
pub(crate) const fn inline_room(segments: u32) -> u32 {
    segments * SEGMENT_BYTES as u32 - INLINE_HEADER_BYTES as u32
}

/// `mlx5_wqe_srq_next_seg`, which starts each entry of a shared receive queue.
#[inline(always)]
pub(crate) const fn link(next_wqe_index: u16) -> [u64; 2] {
    [(next_wqe_index.to_be() as u64) << 16, 0]
}

/// The first segment of an `mlx5_wqe_av`. An address handle gives the rest of the vector.
pub(crate) mod av {
    /// The bits of the first word that are `reserved` after a `qkey`.
    pub const RESERVED_AT: u32 = 32;
    pub const RESERVED: u64 = u64::MAX << RESERVED_AT;
    const EXTENDED_UD_AV: u32 = 1 << 31;

    /// Fills in `key`, which is a `dc_key` or a [`qkey`], and `dqp_dct`.
    #[inline(always)]
    pub const fn complete([_, path]: [u64; 2], key: u64, dqp_dct: u32) -> [u64; 2] {
        let dqp_dct = (EXTENDED_UD_AV | dqp_dct & crate::mlx5::MASK_24).to_be();
        [key.to_be(), path >> 32 << 32 | dqp_dct as u64]
    }

    #[inline(always)]
    pub const fn qkey(qkey: u32) -> u64 {
        (qkey as u64) << 32
    }

    pub const fn decode_qkey([low, _]: [u64; 2]) -> u32 {
        u32::from_be(low as u32)
    }

    pub const fn dqp_dct([_, high]: [u64; 2]) -> u32 {
        u32::from_be(high as u32) & crate::mlx5::MASK_24
    }
}
