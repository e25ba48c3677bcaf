//! Raw Ethernet QPs and WQs. Their CQEs hold a flow tag where others name a QP, so only the user
//! index tells whose they are.

use core::ffi::c_int;
use std::collections::{BTreeMap, HashMap};

use crate::ibv_compat::objects::context::{self, call};
use crate::ibv_compat::objects::cq::{self, Cq};
use crate::ibv_compat::objects::foreign_cqe::QueueId;
use crate::ibv_compat::{libmlx5_layout, locked};
use crate::verbs::handle::{api, extended};
use crate::verbs::sys::*;

/// How many queues have each index. An index is given out again just before its note goes.
pub(crate) type Indices = HashMap<u32, usize>;

crate::fork_safe_table! {
    /// Those of the CQs that are not attached, by context and CQ.
    static UNATTACHED: BTreeMap<usize, HashMap<usize, Indices>> = BTreeMap::new();
}

pub(crate) fn forget_context(context: *mut ibv_context) {
    UNATTACHED.write().remove(&context.addr());
}

/// Replaces the indices that are kept for a CQ while it is not attached.
///
/// # Safety
/// The CQ is live, and the caller holds [`cq::deciding`].
pub(crate) unsafe fn replace(cq: *mut ibv_cq, indices: Indices) -> Indices {
    let mut unattached = UNATTACHED.write();
    // SAFETY: the CQ is live.
    let of_context = (unattached.entry(unsafe { (*cq).context }.addr())).or_default();
    match indices.is_empty() {
        true => of_context.remove(&cq.addr()),
        false => of_context.insert(cq.addr(), indices),
    }
    .unwrap_or_default()
}

/// Counts a queue in or out of a CQ.
///
/// # Safety
/// The CQ is null, or a live one of a context that has been taken.
unsafe fn count(cq: *mut ibv_cq, owner: QueueId, change: isize) {
    let (QueueId::UserIndex(index), false) = (owner, cq.is_null()) else {
        return;
    };
    let apply = |indices: &mut Indices| {
        let count = indices.remove(&index).unwrap_or(0);
        let count = count.saturating_add_signed(change);
        indices.extend((count != 0).then_some((index, count)));
    };
    let deciding = cq::deciding();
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

/// How the entries of a raw Ethernet queue with this number name it.
///
/// # Safety
/// `queue` is a live QP or WQ of `context`, which is libmlx5's.
unsafe fn raw_owner<T>(context: *mut ibv_context, queue: *mut T, number: u32) -> QueueId {
    let mut device = mlx5dv_context::default();
    // SAFETY: the context is open, the output is zeroed, and the queue is live.
    unsafe {
        let is_known = api().is_ok_and(|api| api.mlx5dv_query_device(context, &mut device) == 0);
        match is_known && device.flags & u64::from(MLX5DV_CONTEXT_FLAGS_CQE_V1) != 0 {
            true => QueueId::UserIndex(libmlx5_layout::user_index(queue)),
            false => QueueId::Number(number),
        }
    }
}

/// How its entries name a QP.
///
/// # Safety
/// The QP is a live one of libmlx5.
pub(crate) unsafe fn owner(qp: *mut ibv_qp) -> QueueId {
    // SAFETY: the QP is live.
    unsafe {
        match (*qp).qp_type {
            IBV_QPT_RAW_PACKET => raw_owner((*qp).context, qp, (*qp).qp_num),
            _ => QueueId::Number((*qp).qp_num),
        }
    }
}

/// Tells its CQs that a QP has come (1) or is going (-1), if it is a raw Ethernet one.
///
/// # Safety
/// The QP is a live one of a context that has been taken.
pub unsafe fn count_qp(qp: *mut ibv_qp, change: isize) {
    // SAFETY: the QP keeps its CQs alive.
    unsafe {
        for cq in [(*qp).send_cq, (*qp).recv_cq] {
            count(cq, owner(qp), change);
        }
    }
}

/// libmlx5's calls for WQs.
pub(crate) struct WqCalls {
    create: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_wq_init_attr) -> *mut ibv_wq>,
    modify: Option<unsafe extern "C" fn(*mut ibv_wq, *mut ibv_wq_attr) -> c_int>,
    destroy: Option<unsafe extern "C" fn(*mut ibv_wq) -> c_int>,
}

impl WqCalls {
    /// # Safety
    /// The context is an open one of libmlx5, and has not been taken.
    pub unsafe fn of(context: *mut ibv_context) -> Self {
        let table = extended(context);
        // SAFETY: every libmlx5 that loads has these entries.
        unsafe {
            Self {
                create: (*table).create_wq,
                modify: (*table).modify_wq,
                destroy: (*table).destroy_wq,
            }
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
    // SAFETY: the caller vouches for the request, and a new WQ keeps its CQ alive.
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
        count((*wq).cq, raw_owner((*wq).context, wq, (*wq).wq_num), 1);
    }
}

/// # Safety
/// As for `ibv_modify_wq`, on a context that has been taken.
unsafe extern "C" fn modify_wq(wq: *mut ibv_wq, attributes: *mut ibv_wq_attr) -> c_int {
    // SAFETY: the caller vouches for both, and the WQ keeps its CQ alive.
    unsafe {
        let context = (*wq).context;
        // libmlx5 starts a WQ afresh when it leaves RESET.
        let restarts = (*attributes).attr_mask & IBV_WQ_ATTR_STATE != 0
            && ((*wq).state, (*attributes).wq_state) == (IBV_WQS_RESET, IBV_WQS_RDY);
        if let Some(state) = restarts.then(|| Cq::of((*wq).cq)).flatten() {
            state.purge(raw_owner(context, wq, (*wq).wq_num), false);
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
        let owner = raw_owner(context, wq, (*wq).wq_num);
        let errno = call!(context::of(context).stock_wq.destroy, wq);
        if errno == 0 {
            Cq::of(cq).inspect(|state| state.purge(owner, false));
            count(cq, owner, -1);
        }
        errno
    }
}
