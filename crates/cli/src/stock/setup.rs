//! Steps of setting up QPs through libibverbs.

use super::library::done;
use anyhow::Result;
use ringbell::verbs::internal::Masks;
use ringbell::verbs::sys::*;

/// # Safety
/// `qp` is live.
unsafe fn enter(
    api: &Api,
    qp: *mut ibv_qp,
    state: ibv_qp_state,
    mut attributes: ibv_qp_attr,
    mask: u32,
) -> Result<()> {
    attributes.qp_state = state;
    // SAFETY: the QP is live, and the attributes outlive the call.
    done("ibv_modify_qp", unsafe {
        api.ibv_modify_qp(qp, &mut attributes, (mask | IBV_QP_STATE) as _)
    })
}

/// Takes a new QP to INIT, with those of `attributes` that its transport has.
///
/// # Safety
/// `qp` is live.
pub unsafe fn initialise(api: &Api, qp: *mut ibv_qp, attributes: ibv_qp_attr) -> Result<()> {
    // SAFETY: the QP is live.
    unsafe {
        let mask = Masks::of((*qp).qp_type).to_init;
        enter(api, qp, IBV_QPS_INIT, attributes, mask)
    }
}

/// Takes a QP from INIT to RTS, with those of `attributes` that its transport has.
///
/// # Safety
/// `qp` is live.
pub unsafe fn connect(api: &Api, qp: *mut ibv_qp, attributes: ibv_qp_attr) -> Result<()> {
    // SAFETY: the QP is live.
    unsafe {
        let masks = Masks::of((*qp).qp_type);
        enter(api, qp, IBV_QPS_RTR, attributes, masks.to_receive)?;
        enter(api, qp, IBV_QPS_RTS, attributes, masks.to_send)
    }
}
