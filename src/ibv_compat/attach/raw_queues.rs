//! Raw Ethernet QPs and WQs, which stay with libmlx5: their CQs must know their user indices.

use core::ffi::c_int;

use crate::ibv_compat::attach::cq;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::cq::{Cq, deciding};
use crate::ibv_compat::objects::user_index::{Indices, QueueId, replace};
use crate::ibv_compat::stock::call;
use crate::verbs::handle::{extended, locked};
use crate::verbs::sys::*;

/// Counts a queue in or out of a CQ.
///
/// # Safety
/// The CQ is null, or a live one of a context that has been taken.
unsafe fn count(cq: *mut ibv_cq, id: QueueId, change: isize) {
    let (QueueId::UserIndex(index), false) = (id, cq.is_null()) else {
        return;
    };
    let apply = |indices: &mut Indices| {
        let count = indices.remove(&index).unwrap_or(0);
        let count = count.saturating_add_signed(change);
        indices.extend((count != 0).then_some((index, count)));
    };
    let deciding = deciding();
    // SAFETY: the CQ is live, and cannot be attached meanwhile.
    unsafe {
        let Some(state) = Cq::of(cq) else {
            let mut indices = replace(cq, Indices::new());
            apply(&mut indices);
            replace(cq, indices);
            return;
        };
        apply(&mut locked(&state.user_indices));
        drop(deciding);
        if change > 0 {
            cq::make_careful(cq);
        }
    }
}

/// Tells its CQs that a QP has come (1) or is going (-1), if it is a raw Ethernet one.
///
/// # Safety
/// The QP is a live one of a context that has been taken.
pub(crate) unsafe fn count_qp(qp: *mut ibv_qp, change: isize) {
    // SAFETY: the QP keeps its CQs alive.
    unsafe {
        for cq in [(*qp).send_cq, (*qp).recv_cq] {
            count(cq, QueueId::of_qp(qp), change);
        }
    }
}

/// # Safety
/// The context has its state.
pub(crate) unsafe fn install(context: *mut ibv_context) {
    let table = extended(context).cast_mut();
    // SAFETY: every libmlx5 that loads has these entries, and either call serves.
    unsafe {
        (*table).create_wq = (*table).create_wq.and(Some(create_wq));
        (*table).modify_wq = (*table).modify_wq.and(Some(modify_wq));
        (*table).destroy_wq = (*table).destroy_wq.and(Some(destroy_wq));
    }
}

/// # Safety
/// As for `ibv_create_wq`, on a context that has been taken.
unsafe extern "C" fn create_wq(
    context: *mut ibv_context,
    request: *mut ibv_wq_init_attr,
) -> *mut ibv_wq {
    // SAFETY: this hook replaced a call that libmlx5 has, and a new WQ keeps its CQ alive.
    unsafe {
        let wq = call!(context::of(context).stock_wq.create, context, request);
        if !wq.is_null() {
            note_wq(wq);
        }
        wq
    }
}

/// Tells its CQ of a new WQ.
///
/// # Safety
/// The WQ is a live one of a context that has been taken.
pub unsafe fn note_wq(wq: *mut ibv_wq) {
    // SAFETY: the WQ keeps its CQ alive.
    unsafe {
        cq::note_other_queue((*wq).cq);
        count(
            (*wq).cq,
            QueueId::of_raw((*wq).context, wq, (*wq).wq_num),
            1,
        );
    }
}

/// # Safety
/// As for `ibv_modify_wq`, on a context that has been taken.
unsafe extern "C" fn modify_wq(wq: *mut ibv_wq, attributes: *mut ibv_wq_attr) -> c_int {
    // SAFETY: the WQ is live and keeps its CQ alive, and the attributes are readable.
    unsafe {
        let context = (*wq).context;
        // libmlx5 starts a WQ afresh when it leaves RESET.
        let restarts = (*attributes).attr_mask & IBV_WQ_ATTR_STATE != 0
            && ((*wq).state, (*attributes).wq_state) == (IBV_WQS_RESET, IBV_WQS_RDY);
        if let Some(state) = restarts.then(|| Cq::of((*wq).cq)).flatten() {
            state.purge(QueueId::of_raw(context, wq, (*wq).wq_num), false);
        }
        call!(context::of(context).stock_wq.modify, wq, attributes)
    }
}

/// # Safety
/// As for `ibv_destroy_wq`, on a context that has been taken.
unsafe extern "C" fn destroy_wq(wq: *mut ibv_wq) -> c_int {
    // SAFETY: the WQ is read only before it goes, and the program destroys the CQ after this returns.
    unsafe {
        let (context, cq) = ((*wq).context, (*wq).cq);
        let id = QueueId::of_raw(context, wq, (*wq).wq_num);
        let errno = call!(context::of(context).stock_wq.destroy, wq);
        if errno == 0 {
            Cq::of(cq).inspect(|state| state.purge(id, false));
            count(cq, id, -1);
        }
        errno
    }
}
