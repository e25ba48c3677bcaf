//! Which work queues of a QP take posts, as `set_qp_operational_state` has it.
//!
//! libmlx5 opens a send queue at RTS and a receive queue at INIT, and closes both at RESET. The
//! padding of a QP in the error state says which it never opened.

use core::sync::atomic::Ordering::Relaxed;

use crate::ibv_compat::libmlx5_layout::qp_padding;
use crate::verbs::sys::*;

const NO_SENDS: u32 = 1;
const NO_RECEIVES: u32 = 2;

/// The work queues to which libmlx5 would refuse to post.
///
/// # Safety
/// The QP is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn closed(qp: *mut ibv_qp) -> u32 {
    // SAFETY: the QP is live. Volatile keeps this load apart from a caller's test for RTS, which then
    // needs no register.
    unsafe {
        match (&raw const (*qp).state).read_volatile() {
            IBV_QPS_RESET => NO_SENDS | NO_RECEIVES,
            IBV_QPS_INIT | IBV_QPS_RTR => NO_SENDS,
            IBV_QPS_ERR => qp_padding(qp).load(Relaxed),
            _ => 0,
        }
    }
}

/// # Safety
/// The QP is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn takes_sends(qp: *mut ibv_qp) -> bool {
    // SAFETY: the QP is live.
    unsafe { (*qp).state == IBV_QPS_RTS || closed(qp) & NO_SENDS == 0 }
}

/// # Safety
/// The QP is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn takes_receives(qp: *mut ibv_qp) -> bool {
    // SAFETY: the QP is live.
    unsafe { closed(qp) & NO_RECEIVES == 0 }
}
