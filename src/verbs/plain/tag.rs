//! The `wr_id` of a relayed request: all that its CQE needs and a work completion may lack.

use crate::mlx5::cqe::opcode;
use crate::mlx5::wqe::opcode::RDMA_READ;
use crate::queue::cq::slow_path::Side;

/// The [number of](crate::mlx5::cqe::Tail::of_number) the tail that its success will have, with flags in the bits that
/// a poll ignores or that are then rebuilt. A READ has its length in place of its opcode and QP.
#[derive(Clone, Copy)]
pub(super) struct Tag(pub u64);

impl Tag {
    /// It is a READ.
    pub const MEASURED: u64 = 1 << 1;
    /// It is a receive.
    pub const RECEIVE: u64 = (opcode::RESP_SEND as u64) << 4;
    /// It may complete ahead of an earlier READ.
    pub const UNORDERED: u64 = 1 << 8;
    /// It stands in for a request that the provider refused, and has that one's counter.
    pub const REFUSED: u64 = 1 << 9;
    /// It is a receive of a shared queue.
    pub const SHARED: u64 = 1 << 10;
    /// No request has it: it marks the last completion of a queue that has closed.
    pub const END: u64 = 1 << 11;
    /// What the next index adds, within a lap of a ring.
    pub const STEP: u64 = 1 << 16;
    const EPOCH_AT: u32 = 12;
    const EPOCHS: u8 = 16;

    /// What all tags of a work queue share. The epoch tells a late flush of an earlier connection, or
    /// of an earlier QP with the same number.
    pub fn base((qp_number, side): (u32, Side), epoch: u8) -> Self {
        let flag = u64::from(side == Side::Receive) * Self::RECEIVE;
        Self(flag | u64::from(epoch % Self::EPOCHS) << Self::EPOCH_AT | u64::from(qp_number) << 32)
    }

    #[inline(always)]
    pub fn of_request(self, opcode: u8, index: u32, len: u32) -> u64 {
        let counter = u64::from(index << 16);
        match opcode {
            RDMA_READ => u64::from(self.0 as u32) | Self::MEASURED | counter | u64::from(len) << 32,
            _ => self.0 | counter | u64::from(opcode) << 56,
        }
    }

    #[inline(always)]
    pub fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    pub fn side(self) -> Side {
        match self.has(Self::RECEIVE) {
            true => Side::Receive,
            false => Side::Send,
        }
    }

    pub fn is_of(self, base: Self) -> bool {
        (self.0 ^ base.0) as u16 >> Self::EPOCH_AT == 0
    }

    #[inline(always)]
    pub fn counter(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// That of a READ.
    #[inline(always)]
    pub fn len(self) -> u32 {
        (self.0 >> 32) as u32
    }
}
