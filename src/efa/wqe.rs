//! Send WQEs and receive descriptors, as in rdma-core's `efa_io_defs.h`. All are little-endian.

use crate::mlx5::wqe::Data;
use crate::region::local::Slice;

/// Doorbells count modulo 2^16, and an id needs a spare bit for its generation.
pub(crate) const MAX_RING_ENTRIES: u32 = 1 << 15;
/// `efa_io_tx_wqe` and `efa_io_tx_wqe_128`.
pub(crate) const NARROW_BYTES: u32 = 64;
pub(crate) const WIDE_BYTES: u32 = 128;
/// `EFA_IO_TX_DESC_INLINE_MAX_SIZE` and its `_128`.
pub(crate) const NARROW_INLINE: u32 = 32;
pub(crate) const WIDE_INLINE: u32 = 80;
/// `EFA_IO_TX_DESC_NUM_BUFS`. A READ or WRITE has one.
pub(crate) const SEND_BUFFERS: u32 = 2;
/// `efa_io_rx_desc`.
pub(crate) const DESCRIPTOR_BYTES: usize = 16;
const LKEY_MASK: u32 = 0xff_ffff;

/// `efa_io_send_op_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OpType {
    Send = 0,
    Read = 1,
    Write = 2,
}

/// The bits of a WQE's first word, which has `req_id`, `ctrl1`, `ctrl2`, `dest_qp_num` and `length`.
pub(crate) mod control {
    pub const OP_TYPE_AT: u32 = 16;
    pub const HAS_IMM: u64 = 0x10 << 16;
    pub const INLINE_MSG: u64 = 0x20 << 16;
    /// `meta_desc`, `first`, `last` and `comp_req`, which every driver sets in every WQE.
    pub const ALWAYS: u64 = 0x80 << 16 | 0x1c << 24;
    /// Clear on the first lap of the ring.
    pub const PHASE: u64 = 1 << 24;
    pub const DEST_QP_AT: u32 = 32;
    pub const LENGTH_AT: u32 = 48;
}

impl OpType {
    /// That of the WQE that starts with these four bytes.
    #[inline(always)]
    pub const fn of_control(control: u32) -> Self {
        match control >> control::OP_TYPE_AT & 3 {
            0 => Self::Send,
            1 => Self::Read,
            _ => Self::Write,
        }
    }
}

/// `efa_io_tx_buf_desc`, or with a remote key `efa_io_remote_mem_addr`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Buffer {
    pub length: u32,
    pub key: u32,
    pub address: u64,
}

impl Buffer {
    /// A slice keeps its fields in mlx5's order.
    #[inline(always)]
    pub fn of(slice: Slice<'_>) -> Self {
        let Data { lkey, addr, .. } = Data::decode(slice.segment.words());
        Self {
            length: slice.len() as u32,
            key: lkey,
            address: addr,
        }
    }

    #[inline(always)]
    const fn remote(self) -> [u64; 2] {
        [self.length as u64 | (self.key as u64) << 32, self.address]
    }

    #[inline(always)]
    const fn local(mut self) -> [u64; 2] {
        self.key &= LKEY_MASK;
        self.remote()
    }

    /// An `efa_io_rx_desc`. Only a receive's first has its `req_id`.
    #[inline(always)]
    pub fn descriptor(self, req_id: Option<u16>, is_last: bool) -> [u64; 2] {
        // No message is longer, and a length that wrapped would refuse short ones.
        let length = self.length.min(u16::MAX.into());
        let lkey_ctrl =
            self.key & LKEY_MASK | u32::from(req_id.is_some()) << 30 | u32::from(is_last) << 31;
        let low = u32::from(req_id.unwrap_or(0)) | length << 16;
        [self.address, u64::from(low) | u64::from(lkey_ctrl) << 32]
    }

    const fn of_words([low, address]: [u64; 2]) -> Self {
        Self {
            length: low as u32,
            key: (low >> 32) as u32,
            address,
        }
    }

    /// Undoes [`descriptor`](Self::descriptor).
    pub fn of_descriptor([address, rest]: [u64; 2]) -> (Self, Option<u16>, bool) {
        let (length, key) = (rest as u32 >> 16, (rest >> 32) as u32 & LKEY_MASK);
        let req_id = (rest >> 62 & 1 != 0).then_some(rest as u16);
        (
            Self {
                length,
                key,
                address,
            },
            req_id,
            rest >> 63 != 0,
        )
    }
}

/// The words of `efa_io_tx_meta_desc` that name a peer: `dest_qp_num`, `ah` and `qkey`.
pub(crate) const fn addressing(ah: u16, qp_number: u16, qkey: u32) -> [u64; 3] {
    [
        control::ALWAYS | (qp_number as u64) << control::DEST_QP_AT,
        (ah as u64) << 32,
        qkey as u64,
    ]
}

/// A whole WQE but for its `req_id` and phase. A narrow one is the first eight words.
///
/// The send ring is device memory, which is never read or patched. So a WQE is built here, and
/// stored once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wqe(pub [u64; 16]);

impl Wqe {
    /// Where a SEND's payload, or the remote buffer of a READ or WRITE, starts.
    const DATA: usize = 4;
    const RDMA_DATA: usize = 6;

    #[inline(always)]
    pub fn new(op_type: OpType, addressing: &[u64; 3], immediate: Option<u32>) -> Self {
        let has_imm = immediate.map_or(0, |_| control::HAS_IMM);
        let mut words = [0; 16];
        words[0] = addressing[0].wrapping_add((op_type as u64) << control::OP_TYPE_AT | has_imm);
        words[1] = addressing[1] | u64::from(immediate.unwrap_or(0));
        words[2] = addressing[2];
        Self(words)
    }

    #[inline(always)]
    const fn payload_at(op_type: OpType) -> usize {
        match op_type {
            OpType::Send => Self::DATA,
            OpType::Read | OpType::Write => Self::RDMA_DATA,
        }
    }

    #[inline(always)]
    pub fn set_remote(&mut self, remote: Buffer) {
        [self.0[Self::DATA], self.0[Self::DATA + 1]] = remote.remote();
    }

    /// Sets the first local buffer.
    #[inline(always)]
    pub fn set_buffer(&mut self, op_type: OpType, buffer: Buffer) {
        let at = Self::payload_at(op_type);
        [self.0[at], self.0[at + 1]] = buffer.local();
        self.0[0] += 1 << control::LENGTH_AT;
    }

    /// [`set_buffer`](Self::set_buffer) and [`set_remote`](Self::set_remote), straight from the
    /// big-endian words of mlx5's segments.
    #[inline(always)]
    pub fn set_segments(&mut self, op_type: OpType, local: [u64; 2], remote: Option<[u64; 2]>) {
        // The key's top byte comes round to the bottom, and is shifted out.
        let length_and_key = local[0].swap_bytes().rotate_right(24) >> 8;
        let at = Self::payload_at(op_type);
        [self.0[at], self.0[at + 1]] = [length_and_key, local[1].swap_bytes()];
        self.0[0] = self.0[0].wrapping_add(1 << control::LENGTH_AT);
        if let Some([address, key]) = remote {
            let length_and_key = key.swap_bytes() | u64::from(length_and_key as u32);
            [self.0[Self::DATA], self.0[Self::DATA + 1]] = [length_and_key, address.swap_bytes()];
        }
    }

    /// Only a SEND has room for it.
    #[inline(always)]
    pub fn set_second_buffer(&mut self, buffer: Buffer) {
        // It lies where a READ or WRITE has its only one.
        self.set_buffer(OpType::Write, buffer);
    }

    /// Copies the pieces in end to end. The caller has checked that they fit.
    #[inline(always)]
    pub fn set_inline(&mut self, op_type: OpType, pieces: &[&[u8]]) {
        // SAFETY: any bytes are words, and the array has 128.
        let bytes = unsafe { &mut *(&raw mut self.0).cast::<[u8; WIDE_BYTES as usize]>() };
        let (mut room, mut length) = (&mut bytes[8 * Self::payload_at(op_type)..], 0);
        for piece in pieces {
            let Some((to, rest)) = room.split_at_mut_checked(piece.len()) else {
                break;
            };
            to.copy_from_slice(piece);
            (room, length) = (rest, length + piece.len() as u64);
        }
        self.0[0] |= control::INLINE_MSG | length << control::LENGTH_AT;
    }

    /// The bytes that a READ or WRITE moves.
    #[inline(always)]
    pub const fn remote_length(&self) -> u32 {
        self.0[Self::DATA] as u32
    }
}

/// Reading one back, where software stands in for the device.
impl Wqe {
    pub const fn op_type(&self) -> OpType {
        OpType::of_control(self.0[0] as u32)
    }

    /// The arguments of [`addressing`].
    pub const fn destination(&self) -> (u16, u16, u32) {
        let qp_number = (self.0[0] >> control::DEST_QP_AT) as u16;
        ((self.0[1] >> 32) as u16, qp_number, self.0[2] as u32)
    }

    pub fn immediate(&self) -> Option<u32> {
        (self.0[0] & control::HAS_IMM != 0).then_some(self.0[1] as u32)
    }

    /// Of a READ or WRITE.
    pub const fn remote(&self) -> Buffer {
        Buffer::of_words([self.0[Self::DATA], self.0[Self::DATA + 1]])
    }

    /// The local buffers and their number, unless the data is inline.
    pub fn buffers(&self) -> ([Buffer; 2], usize) {
        let buffer = |at: usize| Buffer::of_words([self.0[at], self.0[at + 1]]);
        let places = [Self::payload_at(self.op_type()), Self::RDMA_DATA];
        (
            places.map(buffer),
            (self.0[0] >> control::LENGTH_AT) as usize,
        )
    }

    pub fn inline(&self) -> Option<&[u8]> {
        // SAFETY: words are bytes, and the array has 128.
        let bytes = unsafe { &*(&raw const self.0).cast::<[u8; WIDE_BYTES as usize]>() };
        let data = &bytes[8 * Self::payload_at(self.op_type())..];
        (data.get(..(self.0[0] >> control::LENGTH_AT) as usize))
            .filter(|_| self.0[0] & control::INLINE_MSG != 0)
    }
}
