//! Multicast groups and flows, for which Linux refuses to destroy a QP (`uverbs_free_qp`).
//!
//! ringbell resets a QP before it destroys it, so it must know of that refusal beforehand. A hold is
//! forgotten before the call that ends it, whatever that gives, so that no QP is refused for good.

use ringbell::verbs::sys::*;
use std::ffi::c_int;

use crate::forward::hooks;
use crate::records::Qp;
use crate::watched::with_device;

/// Runs `work` on the record of a QP, if it has one.
///
/// # Safety
/// The QP is live.
unsafe fn with_record<R>(qp: *mut ibv_qp, work: impl FnOnce(&mut Qp) -> R) -> Option<R> {
    // SAFETY: the QP is live.
    let context = unsafe { (*qp).context };
    with_device(context, |device| device.qps.get_mut(&qp).map(work))?
}

/// # Safety
/// The QP is live.
pub unsafe fn is_held(qp: *mut ibv_qp) -> bool {
    // SAFETY: the QP is live.
    unsafe { with_record(qp, |it| it.flows != 0 || !it.groups.is_empty()) }.unwrap_or(false)
}

/// # Safety
/// The QP is live, and `flow` is null or a new one of it.
pub unsafe fn note_flow(qp: *mut ibv_qp, flow: *mut ibv_flow) -> *mut ibv_flow {
    // SAFETY: the QP is live.
    unsafe {
        if !flow.is_null() && with_record(qp, |record| record.flows += 1).is_some() {
            with_device((*qp).context, |device| device.flows.insert(flow, qp));
        }
    }
    flow
}

/// # Safety
/// The flow is live.
pub unsafe fn forget_flow(flow: *mut ibv_flow) {
    // SAFETY: the flow is live, and a QP is not destroyed while it has a listed one.
    unsafe {
        if let Some(qp) =
            with_device((*flow).context, |device| device.flows.remove(&flow)).flatten()
        {
            with_record(qp, |record| record.flows -= 1);
        }
    }
}

hooks! {
    c"IBVERBS_1.1" fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const [u8; 16], lid: u16) -> c_int = |real| {
        let errno = real();
        if errno == 0 {
            with_record(qp, |record| record.groups.insert((*gid, lid)));
        }
        errno
    };

    c"IBVERBS_1.1" fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const [u8; 16], lid: u16) -> c_int = |real| {
        with_record(qp, |record| record.groups.remove(&(*gid, lid)));
        real()
    };
}
