//! Where the `ibv_wr_*` writer puts its next request.

use crate::arch::usually;
use crate::mlx5::wqe::{BLOCK_BYTES, SEGMENT_BYTES};
use crate::queue::ledger::Slot;
use crate::storage::Storage;

/// A segment, as the words that its encoder gives.
pub(crate) type Words = [u64; 2];

/// Where the next request goes, in forms that each move on by one addition.
pub(super) struct NextBlock {
    /// A free block at the poster's head, or the spare one.
    pub block: *mut Words,
    /// The furthest that `block` may move if each block is a request. That block is free too.
    pub limit: *mut Words,
    /// The furthest that it may move however few requests take it there.
    pub last_free: *mut Words,
    pub slot: *const Slot,
    /// The QP and the index, as the control segment's first word has them.
    pub control: u64,
    /// Where the data of the request that has been begun goes, in bytes from `block`.
    pub data_at: usize,
    /// The poster has moved by other means, or had no room.
    pub needs_finding: bool,
    pub spare: *mut Storage,
}

// SAFETY: its pointers are into the ring and the storage, which are tied to no thread.
unsafe impl Send for NextBlock {}

impl NextBlock {
    /// A block and a slot.
    pub const SPARE_LINES: usize = 2;

    /// # Safety
    /// It does not outlive the borrow of `spare`.
    pub unsafe fn new(spare: &mut [Storage; Self::SPARE_LINES]) -> Self {
        let spare = spare.as_mut_ptr();
        // SAFETY: the lines are ours, and zero is a valid block and slot.
        unsafe { spare.write_bytes(0, Self::SPARE_LINES) };
        Self {
            block: spare.cast(),
            limit: spare.cast(),
            last_free: spare.cast(),
            slot: spare.wrapping_add(1).cast(),
            control: 0,
            data_at: SEGMENT_BYTES,
            needs_finding: true,
            spare,
        }
    }

    /// Says whether `block` may move past a request of `blocks`. If so it must, for the limit has
    /// moved on by those that start no request.
    #[inline(always)]
    pub fn take(&mut self, blocks: u32) -> bool {
        if blocks == 1 {
            return usually(self.block != self.limit);
        }
        let bytes = blocks as usize * BLOCK_BYTES;
        let limit = (self.limit.wrapping_byte_add(bytes - BLOCK_BYTES)).min(self.last_free);
        let fits = usually(self.block.wrapping_byte_add(bytes) <= limit);
        if fits {
            self.limit = limit;
        }
        fits
    }
}
