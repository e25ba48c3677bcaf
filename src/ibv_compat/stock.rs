//! Calling the stock libmlx5: its own datapath calls, and the ring of a CQ that it keeps.

use crate::queue::cq::ring::{Capacity, CompletionRing};
use crate::verbs::error::Error;
use crate::verbs::sys::*;

/// Calls a function of libmlx5 that it always provides.
macro_rules! call {
    ($function:expr, $($argument:expr),*) => {
        $function.unwrap_unchecked()($($argument),*)
    };
}

pub(crate) use call;

/// The ring from `index` on. Only libmlx5 arms it.
///
/// # Safety
/// The CQ is a live one of libmlx5.
pub(crate) unsafe fn cq_ring(cq: *mut ibv_cq, index: u32) -> Result<CompletionRing, Error> {
    // SAFETY: the CQ is live.
    let mut ring = unsafe { crate::verbs::completion::ring_of(cq, Capacity::Unchecked) }?;
    (ring.first_index, ring.uar) = (index, core::ptr::null_mut());
    Ok(ring)
}
