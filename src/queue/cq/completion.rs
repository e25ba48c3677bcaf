//! A request that succeeded, as a poll reports it.

use crate::mlx5::cqe::{Cqe, Format, Origin, Tail, opcode};
use crate::mlx5::operation::Operation;

/// A request that succeeded. On an mlx5 send queue, so did all those before it.
// The fields stay raw, so that an inlined poll loads and decodes only those that are asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[doc(alias("ibv_wc", "wc", "cqe"))]
#[repr(C)]
pub struct Completion {
    pub(crate) id: u64,
    // In the CQE's order, so that one move copies both.
    pub(crate) timestamp: [u8; 8],
    pub(crate) tail: Tail,
    pub(crate) byte_cnt: [u8; 4],
    pub(crate) imm_inval_pkey: [u8; 4],
    pub(crate) flags_rqpn: [u8; 4],
    pub(crate) slid: [u8; 2],
    pub(crate) ml_path: u8,
    /// The opcode says this too, but here the compiler knows it.
    pub(crate) received: bool,
}

impl Completion {
    #[inline(always)]
    pub(crate) fn new(id: u64, received: bool, fields: &Cqe) -> Self {
        Self {
            id,
            received,
            tail: fields.tail,
            byte_cnt: fields.byte_cnt,
            imm_inval_pkey: fields.imm_inval_pkey,
            flags_rqpn: fields.flags_rqpn,
            slid: fields.slid,
            ml_path: fields.ml_path,
            timestamp: fields.timestamp,
        }
    }

    #[inline(always)]
    pub(crate) fn byte_count(&self) -> u32 {
        u32::from_be_bytes(self.byte_cnt)
    }

    /// Whether it is a receive, and not a request of the send queue.
    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        self.received
    }

    /// The id that the request was posted with.
    #[doc(alias = "wr_id")]
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The local QP that did the work.
    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.tail.qp_number()
    }

    /// What was done.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        match (self.received, self.tail.opcode()) {
            (false, _) => Operation::of_wqe(self.tail.wqe_opcode()),
            (true, opcode::RESP_WR_IMM) => Operation::ReceiveWrite,
            (true, _) => Operation::Receive,
        }
    }

    /// The bytes that arrived, for a receive, a READ or an atomic; otherwise 0.
    ///
    /// A datagram's count includes the 40-byte header area at the start of its buffer.
    #[doc(alias = "byte_len")]
    #[inline(always)]
    pub fn bytes(&self) -> u32 {
        match self.operation() {
            Operation::Receive | Operation::ReceiveWrite | Operation::Read => self.byte_count(),
            Operation::CompareSwap | Operation::FetchAdd => 8,
            _ => 0,
        }
    }

    /// The immediate that came with a received message.
    #[doc(alias = "imm_data")]
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        matches!(
            self.tail.opcode(),
            opcode::RESP_WR_IMM | opcode::RESP_SEND_IMM
        )
        .then(|| u32::from_be_bytes(self.imm_inval_pkey))
    }

    /// When the NIC wrote it, for [`Clock::nanoseconds`](crate::Clock::nanoseconds).
    #[inline(always)]
    pub fn timestamp(&self) -> u64 {
        u64::from_be_bytes(self.timestamp)
    }

    /// Whether the sender marked a received message as solicited.
    #[inline(always)]
    pub fn is_solicited(&self) -> bool {
        self.received && self.tail.is_solicited()
    }

    /// Who sent a received message. It is meant for datagrams, and is absent where the payload came
    /// inside the CQE in its place.
    #[doc(alias("src_qp", "slid"))]
    #[inline(always)]
    pub fn origin(&self) -> Option<Origin> {
        if !self.received || self.tail.format() == Format::Payload32 {
            return None;
        }
        Some(Origin::decode(self.flags_rqpn, self.slid, self.ml_path))
    }
}
