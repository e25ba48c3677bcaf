//! Completion entries: `efa_io_tx_cdesc` and `efa_io_rx_cdesc_ex` in rdma-core's `efa_io_defs.h`.

use crate::efa::wqe::OpType;

/// libefa has asked for no other size since rdma-core 46.
pub(crate) const CQE_BYTES: usize = 32;

/// A CQE's first word: `req_id`, `status`, `flags`, `qp_num`, and the low half of a receive's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Common(pub u64);

impl Common {
    pub const STATUS_AT: u32 = 16;
    /// Set on the first lap of the ring.
    pub const PHASE: u64 = 1 << 24;
    /// The two values of `q_type`.
    pub const SEND_QUEUE: u64 = 1 << 25;
    pub const RECV_QUEUE: u64 = 2 << 25;
    pub const HAS_IMM: u64 = 1 << 27;
    pub const OP_TYPE_AT: u32 = 28;
    pub const UNSOLICITED: u64 = 1 << 31;
    pub const QP_AT: u32 = 32;
    pub const LENGTH_AT: u32 = 48;
    const Q_TYPE: u64 = Self::SEND_QUEUE | Self::RECV_QUEUE;
    const QUEUE: u64 = Self::Q_TYPE | 0xffff << Self::QP_AT;

    /// What the entries of one work queue have in common.
    pub const fn of_queue(q_type: u64, qp_number: u16) -> Self {
        Self(q_type | (qp_number as u64) << Self::QP_AT)
    }

    #[inline(always)]
    pub const fn queue(self) -> Self {
        Self(self.0 & Self::QUEUE)
    }

    /// Entries with equal patterns are of one lap and queue, and are handled alike.
    #[inline(always)]
    pub const fn pattern(self) -> u64 {
        self.0 & (Self::QUEUE | Self::PHASE | Self::UNSOLICITED | 0xff << Self::STATUS_AT)
    }

    #[inline(always)]
    pub const fn req_id(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub const fn status(self) -> u8 {
        (self.0 >> Self::STATUS_AT) as u8
    }

    pub const fn flags(self) -> u8 {
        (self.0 >> 24) as u8
    }

    #[inline(always)]
    pub const fn qp_number(self) -> u16 {
        (self.0 >> Self::QP_AT) as u16
    }

    pub const fn has_known_q_type(self) -> bool {
        matches!(self.0 & Self::Q_TYPE, Self::SEND_QUEUE | Self::RECV_QUEUE)
    }

    #[inline(always)]
    pub const fn is_receive(self) -> bool {
        self.0 & Self::RECV_QUEUE != 0
    }

    /// Of a receive queue: a WRITE with immediate that took no receive. Its `req_id` means nothing.
    #[inline(always)]
    pub const fn is_unsolicited(self) -> bool {
        self.0 & Self::UNSOLICITED != 0
    }

    #[inline(always)]
    pub const fn is_write(self) -> bool {
        self.0 >> Self::OP_TYPE_AT & 7 == OpType::Write as u64
    }
}

/// A whole entry. All but `common` is for receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Cqe {
    pub common: Common,
    /// The sender's address handle here, or `0xffff` if it has none.
    pub ah: u16,
    pub src_qp_num: u16,
    pub imm: u32,
    /// A WRITE has `length_hi` here, and a SEND may have `src_addr`.
    pub rest: [u8; 16],
}

const _: () = assert!(size_of::<Cqe>() == CQE_BYTES);

impl Cqe {
    /// The bytes that were received, as `efa_wc_read_byte_len` gives them.
    #[inline(always)]
    pub const fn length(&self) -> u32 {
        let low = (self.common.0 >> Common::LENGTH_AT) as u32;
        if self.common.is_write() {
            return low | (u16::from_le_bytes([self.rest[0], self.rest[1]]) as u32) << 16;
        }
        low
    }

    #[inline(always)]
    pub const fn has_immediate(&self) -> bool {
        self.common.0 & Common::HAS_IMM != 0
    }
}
