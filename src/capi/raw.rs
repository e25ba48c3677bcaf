//! Requests whose segments the caller writes itself.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use super::boundary::non_null;
use super::post::{CONTROL_FLAGS, RINGBELL_MORE};
use super::request::{posting, require};
use super::result::ringbell_result::{self, *};
use super::sq::ringbell_sq;
use crate::untyped::raw::RawError;

/// Reserved 64-byte blocks of a send ring. They may wrap around its end.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_blocks {
    /// The first block, which starts with the control segment.
    pub first: *mut c_void,
    /// Where the blocks go on after the first `contiguous`: the ring's start.
    pub rest: *mut c_void,
    /// How many of the blocks lie at `first`.
    pub contiguous: u32,
    /// The 16-bit index that the request will have.
    pub index: u32,
}

impl From<RawError> for ringbell_result {
    fn from(error: RawError) -> Self {
        match error {
            RawError::Post(error) => error.into(),
            RawError::Size => RINGBELL_BAD_RAW_SIZE,
            RawError::NotReserved => RINGBELL_NOT_RESERVED,
        }
    }
}

/// Finds `count` free blocks for one WQE that the caller writes itself, and clears its control
/// segment. The other bytes are stale.
///
/// Any other post to the queue voids the reservation, and one that is not committed costs nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_reserve(
    sq: Option<&mut ringbell_sq>,
    count: u32,
    blocks: Option<&mut MaybeUninit<ringbell_blocks>>,
) -> ringbell_result {
    posting(sq, |sq| {
        let (blocks, reserved) = (non_null(blocks)?, sq.sender.reserve(count)?);
        blocks.write(ringbell_blocks {
            first: reserved.first.cast(),
            rest: reserved.ring_start.cast(),
            contiguous: reserved.before_wrap,
            index: reserved.index.into(),
        });
        Ok(RINGBELL_MORE)
    })
}

/// Posts the WQE in the reserved blocks. It takes as many of them as its control segment's size
/// says, and then counts, rings and completes like any other request.
///
/// ringbell fills in the index and the QP number, and ORs in the bits of `flags` and any signal
/// that the queue needs. An immediate goes in the control segment, not in `flags`. Nothing else is
/// checked: the WQE must be valid for the QP. Under `RINGBELL_SQ_RESULTS_IN_CQE`, results are
/// delivered only for plain READs and atomics.
///
/// # Safety
/// The reserved blocks hold a request that the NIC may run: ringbell checks none of its keys or
/// addresses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_commit(
    sq: Option<&mut ringbell_sq>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    posting(sq, |sq| {
        let known = flags & !(CONTROL_FLAGS | RINGBELL_MORE) == 0;
        require(known, RINGBELL_BAD_ARGUMENT)?;
        sq.sender.commit(id, (flags & CONTROL_FLAGS) as u8)?;
        Ok(flags)
    })
}
