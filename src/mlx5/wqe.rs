//! The 16-byte segments of which work-queue entries (WQEs) are made.

pub(crate) const SEGMENT_BYTES: usize = 16;
/// The send ring is counted in blocks of four segments.
pub(crate) const BLOCK_BYTES: usize = 64;
pub(crate) const SEGMENTS_PER_BLOCK: u32 = 4;
/// The control segment gives a WQE's size six bits.
pub(crate) const MAX_SEGMENTS: u32 = 63;
pub(crate) const MAX_BLOCKS: u32 = blocks(MAX_SEGMENTS);
/// Indices have 16 bits, and must tell a full ring from an empty one.
pub(crate) const MAX_RING_ENTRIES: u32 = 1 << 15;
pub(crate) const MAX_MESSAGE: u32 = 1 << 30;
pub(crate) const INLINE_HEADER_BYTES: usize = 4;
pub(crate) const ADDRESS_VECTOR_BYTES: usize = 48;

pub(crate) mod opcode {
    pub const NOP: u8 = 0x00;
    pub const SEND_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_IMMEDIATE: u8 = 0x0b;
    #[cfg(feature = "ibv-compat")]
    pub const TSO: u8 = 0x0e;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    /// Never posted. It marks the completion of a UMR that invalidates.
    pub const INVALIDATE: u8 = 0x1b;
    pub const UMR: u8 = 0x25;
}

pub(crate) mod flag {
    pub const SOLICIT: u8 = 0x02;
    pub const SIGNAL: u8 = 0x08;
    /// Bits 7:5 are one value, not three flags. This is the one that libmlx5 uses for a fence.
    pub const FENCE: u8 = 0x80;
    /// Waits for an earlier UMR, as `FENCE` does too.
    const SMALL_FENCE: u8 = 0x20;
    /// Waits for earlier READs and atomics alone. Only a raw request has it.
    const READ_FENCE: u8 = 0x40;

    /// `flags`, with a fence that also waits for an earlier UMR.
    pub const fn after_umr(flags: u8) -> u8 {
        match flags & 0xe0 {
            0 => flags | SMALL_FENCE,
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

/// The part of a control segment that the request decides. The whole is this, [`control_qp`] and
/// [`control_index`] ORed together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Control {
    pub opcode: u8,
    pub segments: u32,
    pub flags: u8,
    pub immediate: u32,
}

impl Control {
    #[inline(always)]
    pub const fn encode(self) -> [u64; 2] {
        [
            (self.opcode as u64) << 24 | (self.segments as u64) << 56,
            (self.flags as u64) << 24 | (self.immediate.to_be() as u64) << 32,
        ]
    }

    pub const fn decode([low, high]: [u64; 2]) -> Self {
        Self {
            opcode: (low >> 24) as u8,
            segments: (low >> 56) as u32 & MAX_SEGMENTS,
            flags: (high >> 24) as u8,
            immediate: u32::from_be((high >> 32) as u32),
        }
    }
}

/// A control segment's first word, for a WQE of another size.
#[cfg(feature = "ibv-compat")]
#[inline(always)]
pub(crate) const fn with_size(low: u64, segments: u32) -> u64 {
    low << 8 >> 8 | (segments as u64) << 56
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

#[inline(always)]
pub(crate) const fn remote_address(address: u64, key: u32) -> [u64; 2] {
    [address.to_be(), key.to_be() as u64]
}

#[inline(always)]
pub(crate) const fn atomic(swap_or_add: u64, compare: u64) -> [u64; 2] {
    [swap_or_add.to_be(), compare.to_be()]
}

/// A pointer to registered memory. The NIC reads a length of 0 as 2 GiB, so none is ever posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Data {
    pub len: u32,
    pub key: u32,
    pub address: u64,
}

impl Data {
    /// Ends a receive's list when that is shorter than the ring's stride.
    pub const TERMINATOR: Self = Self {
        len: 0,
        key: 0x100,
        address: 0,
    };

    #[inline(always)]
    pub const fn encode(self) -> [u64; 2] {
        [
            self.len.to_be() as u64 | (self.key.to_be() as u64) << 32,
            self.address.to_be(),
        ]
    }

    #[inline(always)]
    pub const fn decode([low, high]: [u64; 2]) -> Self {
        Self {
            len: u32::from_be(low as u32),
            key: u32::from_be((low >> 32) as u32),
            address: u64::from_be(high),
        }
    }
}

/// The four bytes before inline data, as a little-endian CPU loads them.
#[inline(always)]
pub(crate) const fn inline_header(len: u32) -> u32 {
    (1 << 31 | len).to_be()
}

#[inline(always)]
pub(crate) const fn inline_segments(len: u32) -> u32 {
    if len == 0 {
        return 0;
    }
    len.wrapping_add((INLINE_HEADER_BYTES + SEGMENT_BYTES - 1) as u32) / SEGMENT_BYTES as u32
}

/// The first segment of a shared receive queue's entry, which names the next entry.
#[inline(always)]
pub(crate) const fn link(next: u16) -> [u64; 2] {
    [(next.to_be() as u64) << 16, 0]
}

/// Completes the first segment of an address handle's vector with the QP that a datagram goes to.
#[inline(always)]
pub(crate) const fn address_datagram(
    [_, path]: [u64; 2],
    qp_number: u32,
    queue_key: u32,
) -> [u64; 2] {
    const LONG_FORM: u32 = 1 << 31;
    let qp = (LONG_FORM | qp_number & super::MASK_24).to_be();
    [queue_key.to_be() as u64, path >> 32 << 32 | qp as u64]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes([low, high]: [u64; 2]) -> u128 {
        (u128::from(low) | u128::from(high) << 64).swap_bytes()
    }

    #[test]
    fn control_fields_land_on_their_bytes() {
        let control = Control {
            opcode: opcode::WRITE_IMMEDIATE,
            segments: 3,
            flags: flag::SIGNAL | flag::FENCE,
            immediate: 0x0102_0304,
        };
        let parts = [
            control.encode(),
            control_qp(0xa1_b2c3),
            control_index(0x7_1234),
        ];
        let whole = parts
            .into_iter()
            .fold([0, 0], |a, b| [a[0] | b[0], a[1] | b[1]]);
        assert_eq!(bytes(whole), 0x00123409_a1b2c303_00000088_01020304);
        assert_eq!(Control::decode(whole), control);
    }

    #[test]
    fn the_fence_after_a_umr_keeps_the_one_that_was_asked_for() {
        let asked = [0x08, 0x28, 0x48, 0x68, 0x88];
        assert_eq!(asked.map(flag::after_umr), [0x28, 0x28, 0x88, 0x68, 0x88]);
    }

    #[test]
    fn pointers_are_big_endian() {
        let data = Data {
            len: 0x0102_0304,
            key: 0x0506_0708,
            address: 0x1112_1314_1516_1718,
        };
        assert_eq!(bytes(data.encode()), 0x01020304_05060708_11121314_15161718);
        assert_eq!(Data::decode(data.encode()), data);
        let remote = remote_address(data.address, data.key);
        assert_eq!(bytes(remote), 0x11121314_15161718_05060708_00000000);
        assert_eq!(bytes(link(0x0102)), 0x00000102_00000000_00000000_00000000);
    }

    #[test]
    fn inline_data_counts_its_header() {
        assert_eq!(
            [0, 1, 12, 13, 28, 29].map(inline_segments),
            [0, 1, 1, 2, 2, 3]
        );
    }
}
