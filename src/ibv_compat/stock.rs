//! Calling the stock libmlx5: its own datapath calls, and `mlx5dv_init_obj` for its rings.

use crate::queue::cq::ring::{Capacity, CompletionRing};
use crate::verbs::error::Error;
use crate::verbs::handle::expose;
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

/// # Safety
/// The QP is a live one of libmlx5.
pub(crate) unsafe fn qp_rings(qp: *mut ibv_qp) -> Result<mlx5dv_qp, Error> {
    let (mut request, mut rings) = (mlx5dv_obj::default(), mlx5dv_qp::default());
    (request.qp.in_, request.qp.out) = (qp, &raw mut rings);
    // SAFETY: the QP is live, and the output is zeroed.
    unsafe { expose(request, MLX5DV_OBJ_QP) }.map(|()| rings)
}

/// # Safety
/// The SRQ is a live one of libmlx5.
pub(crate) unsafe fn srq_rings(srq: *mut ibv_srq) -> Result<mlx5dv_srq, Error> {
    let (mut request, mut exposed) = (mlx5dv_obj::default(), mlx5dv_srq::default());
    (request.srq.in_, request.srq.out) = (srq, &raw mut exposed);
    // SAFETY: the queue is live, and the output is zeroed.
    unsafe { expose(request, MLX5DV_OBJ_SRQ) }.map(|()| exposed)
}
