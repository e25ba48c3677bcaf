//! Modifying, resetting, detaching and destroying QPs, attached or not.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;
use std::boxed::Box;

use crate::error::AttachError;
use crate::ibv_compat::attach::{raw_queues, srq};
use crate::ibv_compat::calls::wr;
use crate::ibv_compat::libmlx5_layout::qp_padding;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::cq::Cq;
use crate::ibv_compat::objects::domain::QpDomain;
use crate::ibv_compat::objects::qp::{Qp, attached};
use crate::ibv_compat::objects::qp_state::closed;
use crate::ibv_compat::objects::user_index::QueueId;
use crate::verbs::error::{Error, ensure_match};
use crate::verbs::handle::api;
use crate::verbs::sys::*;

/// Those of a QP's CQs that are attached, each once.
///
/// # Safety
/// The QP is live while the result is used.
unsafe fn attached_cqs<'c>(qp: *mut ibv_qp) -> impl Iterator<Item = &'c Cq> {
    // SAFETY: the QP keeps its CQs alive.
    unsafe {
        let (send, receive) = ((*qp).send_cq, (*qp).recv_cq);
        let other = Cq::of_any(send).filter(|_| send != receive);
        Cq::of_any(receive).into_iter().chain(other)
    }
}

/// Removes the entries of a QP that has stopped, as libmlx5 no longer does.
///
/// # Safety
/// The QP is a live one of libmlx5.
unsafe fn purge(qp: *mut ibv_qp) {
    // SAFETY: the QP keeps its SRQ and its CQs alive.
    unsafe {
        let on_stock_srq = !(*qp).srq.is_null() && !srq::is_attached((*qp).srq);
        attached_cqs(qp).for_each(|cq| cq.purge(QueueId::of_qp(qp), on_stock_srq));
    }
}

/// Runs `change`, during which libmlx5 may put its own `wr_complete` back. That would strand a batch
/// that is being built, so a batch is waited for if `may_wait`.
///
/// # Safety
/// The QP is live.
unsafe fn keeping_calls(qp: *mut ibv_qp, may_wait: bool, change: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the QP is live, and its send queue is attached if it has an `sq`.
    unsafe {
        let Some(sq) = attached(qp).and_then(|state| state.sq.as_ref()) else {
            return change();
        };
        let is_held = may_wait && sq.lock.take_patiently();
        let errno = change();
        wr::restore_complete(qp.cast());
        if is_held {
            sq.lock.release();
        }
        errno
    }
}

/// Runs `change`, which may move any QP to RTS, and spares a batch that is being built.
///
/// # Safety
/// The QP is live.
pub unsafe fn sparing_batch(qp: *mut ibv_qp, change: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the QP is live. The send lock is held for the change, or else a batch has held it since
    // before the reset. Verbs lets no other thread post across a reset: libmlx5 takes no lock for one.
    unsafe {
        keeping_calls(qp, true, || {
            attached(qp).inspect(|state| state.finish_restart());
            change()
        })
    }
}

/// The state that an `ibv_modify_qp` asks for.
///
/// # Safety
/// As for that call.
pub unsafe fn target(attributes: *mut ibv_qp_attr, mask: c_int) -> Option<ibv_qp_state> {
    // SAFETY: the attributes are readable.
    (mask as u32 & IBV_QP_STATE != 0).then(|| unsafe { (*attributes).qp_state })
}

/// Modifies any QP by `real`, which moves it to `target`.
///
/// # Safety
/// As for `ibv_modify_qp`.
pub unsafe fn modify(
    qp: *mut ibv_qp,
    target: Option<ibv_qp_state>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the QP is live, and is libmlx5's if its context has been taken. It is restarted only
    // once it has been reset and purged.
    unsafe {
        if !context::is_taken((*qp).context) {
            return real();
        }
        let errno = match target {
            Some(IBV_QPS_RESET) => {
                // libmlx5 waits for a poll of a CQ of its own, and that thread may be about to post.
                let errno = keeping_calls(qp, Cq::of_any((*qp).recv_cq).is_some(), real);
                if errno == 0 {
                    qp_padding(qp).store(0, Relaxed);
                    purge(qp);
                    attached(qp).inspect(|state| state.restart());
                }
                errno
            }
            Some(IBV_QPS_RTS) => sparing_batch(qp, real),
            Some(IBV_QPS_ERR) => {
                let (before, errno) = (qp_padding(qp).swap(closed(qp), Relaxed), real());
                if errno != 0 {
                    qp_padding(qp).store(before, Relaxed);
                }
                errno
            }
            _ => real(),
        };
        // A DC target gets its number here.
        if errno == 0 && (*qp).qp_type == IBV_QPT_DRIVER {
            srq::join(qp);
        }
        errno
    }
}

/// Runs `ibv_query_qp`, which changes the public state if the device has failed the QP.
///
/// # Safety
/// The QP is live.
pub unsafe fn query(qp: *mut ibv_qp, real: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the QP is live, and is libmlx5's if its context has been taken.
    unsafe {
        if context::is_taken((*qp).context) && (*qp).state != IBV_QPS_ERR {
            qp_padding(qp).store(closed(qp), Relaxed);
        }
    }
    real()
}

/// Resets a QP that is about to go, so that it makes no more entries.
///
/// # Safety
/// The QP is a live one of libmlx5, and nothing else uses it.
pub unsafe fn stop(qp: *mut ibv_qp) {
    let mut reset = ibv_qp_attr {
        qp_state: IBV_QPS_RESET,
        ..Default::default()
    };
    // SAFETY: the QP is live, and the attributes are writable.
    unsafe {
        // A DC target cannot be reset, and any other QP refuses only if the device has stopped.
        let is_target = (*qp).qp_type == IBV_QPT_DRIVER && (*qp).state <= IBV_QPS_RTR;
        if let Some(api) = (api().ok()).filter(|_| !is_target && (*qp).state != IBV_QPS_RESET) {
            api.ibv_modify_qp(qp, &mut reset, IBV_QP_STATE as _);
            qp_padding(qp).store(0, Relaxed);
        }
    }
}

/// Stops a QP, and removes it and its entries from those of its CQs that are attached.
///
/// # Safety
/// As for [`stop`].
unsafe fn expel(qp: *mut ibv_qp) {
    // SAFETY: the QP is live, and keeps its CQs alive.
    unsafe {
        if attached_cqs(qp).next().is_some() {
            stop(qp);
            purge(qp);
            attached_cqs(qp).for_each(|cq| cq.expel((*qp).qp_num));
        }
    }
}

/// Resets an attached QP, which brings libmlx5's indices and ours together, and gives it back.
///
/// # Safety
/// The QP is live, and nothing else uses it during the call.
pub unsafe fn detach(qp: *mut ibv_qp) -> Result<(), Error> {
    // SAFETY: the QP is attached, so it has an attached CQ, and expelling it resets it.
    unsafe {
        ensure_match(
            attached(qp)
                .ok_or(AttachError::NotAttached)?
                .domain
                .is_none(),
            "libmlx5 cannot go on with a QP that has a register from ringbell: destroy it instead",
        )?;
        expel(qp);
        Qp::give_back(qp);
    }
    Ok(())
}

/// Destroys any QP by `real`. `domain` is from its creation, unless the QP keeps that itself. If the
/// call fails, the QP may have been reset.
///
/// # Safety
/// As for `ibv_destroy_qp`.
pub unsafe fn destroy(
    qp: *mut ibv_qp,
    domain: Option<&QpDomain>,
    real: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the QP is used only before the call, or after one that failed. Once it has gone, its
    // box is ours, and no CQ lists it.
    unsafe {
        if !context::is_taken((*qp).context) {
            return real();
        }
        // Afterwards would be too late: the rings are freed, and the number is given out again.
        expel(qp);
        raw_queues::count_qp(qp, -1);
        let state = Qp::boxed(qp);
        let errno = match domain.or(state.as_ref().and_then(|state| state.domain.as_ref())) {
            Some(domain) => domain.lend(&raw mut (*qp).pd, real, |&errno| errno != 0),
            None => real(),
        };
        if errno != 0 {
            raw_queues::count_qp(qp, 1);
            srq::join(qp);
            if let Some(state) = state.as_ref() {
                state.restart();
                state.announce(qp);
            }
        } else if !state.is_null() {
            drop(Box::from_raw(state));
        }
        errno
    }
}
