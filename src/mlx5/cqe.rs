//! Completion-queue entries (CQEs). A 128-byte CQE has these fields in its second half.

use core::fmt;
use core::mem::offset_of;

use super::wqe;

pub(crate) mod opcode {
    pub const REQUESTER: u8 = 0;
    pub const WRITE_IMMEDIATE: u8 = 1;
    // A plain SEND is 2.
    pub const SEND_IMMEDIATE: u8 = 3;
    pub const SEND_INVALIDATE: u8 = 4;
    pub const RESIZE: u8 = 5;
    pub const TAG_MATCHING: u8 = 6;
    pub const SIGNATURE_ERROR: u8 = 12;
    pub const REQUESTER_ERROR: u8 = 13;
    pub const RESPONDER_ERROR: u8 = 14;
    pub const INVALID: u8 = 15;
}

/// Where a CQE's payload is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    /// In the request's buffers.
    Plain,
    /// In the first 32 bytes of the 64 that hold the fields.
    Payload32,
    /// In the first half of a 128-byte CQE.
    Payload64,
    /// This is no single CQE.
    Compressed,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Cqe {
    _unused_0: [u8; 17],
    pub path_bits: u8,
    _unused_18: [u8; 4],
    pub source_lid: [u8; 2],
    /// Bits 29:28 say that a GRH is present, 27:24 are the service level, 23:0 the sender's QP.
    pub source: [u8; 4],
    /// For an Ethernet frame, bits 0 to 2 say that layers 2 to 4 passed the NIC's checks.
    #[cfg_attr(not(feature = "ethernet"), allow(dead_code))]
    pub checks: u8,
    _unused_29: [u8; 3],
    /// The low 24 bits are the queue's user index, or under CQE version 0 the SRQ's number.
    #[cfg_attr(not(any(feature = "ibv-compat", feature = "xrc")), allow(dead_code))]
    user_index: [u8; 4],
    /// The immediate, or the key that was invalidated.
    pub immediate: [u8; 4],
    _unused_40: [u8; 4],
    pub byte_count: [u8; 4],
    /// An error has its syndromes in the last four bytes instead.
    pub timestamp: [u8; 8],
    pub tail: Tail,
}

impl Cqe {
    /// An entry that looks ready on the lap whose owner bit is `owner`, and completes nothing.
    pub fn decoy(owner: u64) -> &'static Self {
        const fn on_lap(owner: u64) -> Cqe {
            Cqe {
                _unused_0: [0; 17],
                path_bits: 0,
                _unused_18: [0; 4],
                source_lid: [0; 2],
                source: [0; 4],
                checks: 0,
                _unused_29: [0; 3],
                user_index: [0; 4],
                immediate: [0; 4],
                _unused_40: [0; 4],
                byte_count: [0; 4],
                timestamp: [0; 8],
                tail: Tail::vacant(0).with_owner(owner),
            }
        }
        static DECOYS: [Cqe; 2] = [on_lap(0), on_lap(Tail::OWNER)];
        &DECOYS[usize::from(owner != 0)]
    }

    #[cfg(any(feature = "ibv-compat", feature = "xrc"))]
    #[inline(always)]
    pub fn user_index(&self) -> u32 {
        u32::from_be_bytes(self.user_index) & super::MASK_24
    }

    /// [`Tail::counter`], by a load of its own: that is cheaper than keeping the word.
    #[inline(always)]
    pub fn counter(&self) -> u16 {
        u16::from_be_bytes([self.tail.0.to_le_bytes()[4], self.tail.0.to_le_bytes()[5]])
    }
}

pub(crate) const CQE_BYTES: usize = 64;
const _: () = {
    assert!(size_of::<Cqe>() == CQE_BYTES);
    assert!(offset_of!(Cqe, path_bits) == 17 && offset_of!(Cqe, source_lid) == 22);
    assert!(offset_of!(Cqe, source) == 24 && offset_of!(Cqe, immediate) == 36);
    assert!(offset_of!(Cqe, byte_count) == 44 && offset_of!(Cqe, timestamp) == 48);
    assert!(offset_of!(Cqe, user_index) == 32 && offset_of!(Cqe, tail) == 56);
};

/// A CQE's last word: WQE opcode, QP number, WQE counter, signature, and the byte that holds the
/// opcode, format, solicited bit and owner bit.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Tail(u64);

impl Tail {
    /// The owner bit. The NIC writes it as 0 on even laps of the ring, and as 1 on odd ones.
    pub const OWNER: u64 = 1 << 56;
    const SOLICITED: u64 = 2 << 56;
    const KIND_AND_OWNER: u64 = (0xff << 56) & !Self::SOLICITED;
    const QP_NUMBER: u64 = 0xffff_ff00;

    pub const fn bits(self) -> u64 {
        self.0
    }

    /// An entry that the NIC has not written, as seen on the lap whose owner bit is `owner`.
    pub const fn vacant(owner: u64) -> Self {
        Self((opcode::INVALID as u64) << 60 | (owner ^ Self::OWNER))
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
    pub const fn counter(self) -> u16 {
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
}

/// The owner bit, opcode, format and QP of a CQE, which one comparison then tests together.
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

    /// What it would be if the lap with `owner` were an even one.
    #[inline(always)]
    pub const fn on_even_lap(self, owner: u64) -> Self {
        Self(self.0 ^ owner)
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

    /// What it would be with no payload inside.
    #[inline(always)]
    pub const fn as_plain(self) -> Self {
        Self(self.0 & !(3 << 58))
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
        (self.0 >> 58).wrapping_sub((opcode::WRITE_IMMEDIATE as u64) << 2) & !0b1100 == 0
    }
}

/// What a request did, or was to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A no-op.
    Nop,
    /// A SEND, with or without an immediate.
    Send,
    /// An RDMA WRITE, with or without an immediate.
    Write,
    /// An RDMA READ.
    Read,
    /// An atomic compare-and-swap.
    CompareSwap,
    /// An atomic fetch-and-add.
    FetchAdd,
    /// A receive. If it succeeded, a peer's SEND filled it.
    Receive,
    /// A receive that a peer's WRITE with immediate consumed. Its buffers are untouched.
    ReceiveWrite,
    /// The binding of a memory window.
    Bind,
    /// The invalidation of a local key.
    Invalidate,
    /// A send-side opcode that ringbell does not post.
    Other,
}

impl Operation {
    #[inline(always)]
    pub(crate) const fn of_wqe(opcode: u8) -> Self {
        use wqe::opcode::*;
        match opcode {
            NOP => Self::Nop,
            SEND | SEND_IMMEDIATE | SEND_INVALIDATE => Self::Send,
            WRITE | WRITE_IMMEDIATE => Self::Write,
            READ => Self::Read,
            COMPARE_SWAP => Self::CompareSwap,
            FETCH_ADD => Self::FetchAdd,
            UMR => Self::Bind,
            INVALIDATE => Self::Invalidate,
            _ => Self::Other,
        }
    }

    /// Only its lack of a list tells a UMR that frees a key from one that binds it.
    pub(crate) const fn of_request(control: wqe::Control) -> Self {
        match Self::of_wqe(control.opcode) {
            Self::Bind if control.segments == 1 + super::umr::HEAD_SEGMENTS => Self::Invalidate,
            operation => operation,
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nop => "no-op",
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::CompareSwap => "compare-swap",
            Self::FetchAdd => "fetch-add",
            Self::Receive => "receive",
            Self::ReceiveWrite => "receive of a WRITE's immediate",
            Self::Bind => "bind",
            Self::Invalidate => "invalidate",
            Self::Other => "request",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_captured_from_hardware_decodes() {
        // A READ that failed with a remote access error, from ofiwg/libfabric#4283.
        let tail = Tail(0x1001_2abe_0dd0_c1d3_u64.swap_bytes());
        assert_eq!((tail.qp_number(), tail.counter()), (0x1_2abe, 0xdd0));
        assert_eq!(tail.opcode(), opcode::REQUESTER_ERROR);
        assert_eq!(tail.format(), Format::Plain);
        assert!(tail.has_owner(Tail::OWNER) && !tail.has_owner(0));
    }

    #[test]
    fn the_quick_tests_agree_with_the_fields_for_every_last_byte() {
        for last in 0..=255 {
            let tail = Tail(last << 56 | 0x00ff_ffff_ffff_ffff);
            let (pattern, plain) = (tail.pattern(), tail.format() == Format::Plain);
            assert_eq!(pattern.is_plain_requester(), plain && tail.opcode() == 0);
            let responder = (1..=4).contains(&tail.opcode());
            assert_eq!(pattern.is_plain_responder(), plain && responder);
            assert_eq!(pattern.is_plain(), plain);
            assert_eq!(pattern.qp_number(), tail.qp_number());
        }
    }

    #[test]
    fn a_vacant_entry_is_invalid_and_of_the_other_lap() {
        for owner in [0, Tail::OWNER] {
            let vacant = Tail::vacant(owner);
            assert!(vacant.opcode() == opcode::INVALID && !vacant.has_owner(owner));
        }
    }
}
