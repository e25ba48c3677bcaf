//! Steps of setting up QPs through libibverbs.

use super::{done, made};
use anyhow::{Context, Result};
use ringbell::verbs::sys::*;
use std::mem::offset_of;

/// The table of calls that verbs.h reaches through inline functions.
pub fn extended(context: *mut ibv_context) -> *const verbs_context {
    (context.wrapping_byte_sub(offset_of!(verbs_context, context))).cast()
}

/// A parent domain of `pd` whose QPs take no lock and have a doorbell register to themselves, and
/// the thread domain in it.
///
/// # Safety
/// `pd` is a live domain of an mlx5 device.
pub unsafe fn lockless_domain(pd: *mut ibv_pd) -> Result<(*mut ibv_pd, *mut ibv_td)> {
    // SAFETY: the caller vouches for the domain, and libmlx5 puts each context in such a table.
    unsafe {
        let (context, table) = ((*pd).context, extended((*pd).context));
        let calls = (*table).alloc_td.zip((*table).alloc_parent_domain);
        let (alloc_td, alloc_parent) = calls.context("libmlx5 has no thread domains")?;
        let td = made("ibv_alloc_td", alloc_td(context, &mut Default::default()))?;
        let mut parent = ibv_parent_domain_init_attr {
            pd,
            td,
            ..Default::default()
        };
        let parent = alloc_parent(context, &mut parent);
        Ok((made("ibv_alloc_parent_domain", parent)?, td))
    }
}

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
    // SAFETY: passed on to the caller.
    done("ibv_modify_qp", unsafe {
        api.ibv_modify_qp(qp, &mut attributes, (mask | IBV_QP_STATE) as _)
    })
}

/// Takes a new QP to INIT, with those of `attributes` that its transport has.
///
/// # Safety
/// `qp` is live.
pub unsafe fn initialise(api: &Api, qp: *mut ibv_qp, attributes: ibv_qp_attr) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe {
        let admission = match (*qp).qp_type {
            IBV_QPT_UD => IBV_QP_QKEY,
            _ => IBV_QP_ACCESS_FLAGS,
        };
        let mask = admission | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        enter(api, qp, IBV_QPS_INIT, attributes, mask)
    }
}

/// Takes a QP from INIT to RTS, with those of `attributes` that its transport has.
///
/// # Safety
/// `qp` is live.
pub unsafe fn connect(api: &Api, qp: *mut ibv_qp, attributes: ibv_qp_attr) -> Result<()> {
    let peer = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let requester = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    // SAFETY: passed on to the caller.
    unsafe {
        let [receive, send] = match (*qp).qp_type {
            IBV_QPT_UD => [0, 0],
            IBV_QPT_UC => [peer, 0],
            _ => [peer | responder, requester],
        };
        enter(api, qp, IBV_QPS_RTR, attributes, receive)?;
        enter(api, qp, IBV_QPS_RTS, attributes, send | IBV_QP_SQ_PSN)
    }
}
