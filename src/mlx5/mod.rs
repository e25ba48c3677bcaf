//! The mlx5 wire formats: fields to bytes and back, and nothing else.
//!
//! Names are those of rdma-core's `providers/mlx5/mlx5dv.h`, less their prefix. Fields are
//! big-endian. A "word" here is eight bytes as a little-endian CPU loads them.

pub(crate) mod cqe;
pub(crate) mod ethernet;
pub(crate) mod operation;
pub(crate) mod syndrome;
pub(crate) mod umr;
pub(crate) mod wqe;

/// QP numbers and the CQ consumer index have 24 bits.
pub(crate) const MASK_24: u32 = 0x00ff_ffff;

/// The doorbell record of a send, receive or shared receive queue: a 16-bit count.
#[inline(always)]
pub(crate) const fn producer_record(index: u32) -> u32 {
    (index & 0xffff).to_be()
}

/// The doorbell record of a completion queue.
#[inline(always)]
pub(crate) const fn consumer_record(index: u32) -> u32 {
    (index & MASK_24).to_be()
}

/// Undoes [`consumer_record`].
pub(crate) const fn consumer_index(record: u32) -> u32 {
    u32::from_be(record)
}

/// The word of a QP's doorbell record that is its send queue's (`MLX5_SND_DBR`).
pub(crate) const SND_DBR: usize = 1;

/// Where a UAR page has the register that arms completion queues (`MLX5_CQ_DOORBELL`).
pub(crate) const ARM_REGISTER: usize = 0x20;

/// The second word of a completion queue's record: a request for an event. The NIC honours it only
/// if `events` is its own count, modulo 4 (`mlx5_arm_cq`).
pub(crate) const fn arm_record(events: u32, solicited_only: bool, index: u32) -> u32 {
    ((events & 3) << 28 | (solicited_only as u32) << 24 | index & MASK_24).to_be()
}

/// The doorbell that follows an [`arm_record`].
pub(crate) const fn arm_doorbell(record: u32, cq_number: u32) -> u64 {
    record as u64 | (cq_number.to_be() as u64) << 32
}
