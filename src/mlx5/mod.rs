//! The mlx5 wire formats: fields to bytes and back, and nothing else.
//!
//! Fields are big-endian. A "word" here is eight bytes as a little-endian CPU loads them.

pub(crate) mod cqe;
pub(crate) mod syndrome;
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
