//! How CQEs name a queue. Those of raw Ethernet QPs and WQs hold a flow tag where others have a QP
//! number, so only the user index tells whose they are.

use std::collections::{BTreeMap, HashMap};

use crate::ibv_compat::libmlx5_layout;
use crate::verbs::handle::mlx5;
use crate::verbs::sys::*;

/// A QP or a WQ, as its entries name it.
#[derive(Clone, Copy)]
pub(crate) enum QueueId {
    Number(u32),
    UserIndex(u32),
}

impl QueueId {
    /// How its entries name a QP.
    ///
    /// # Safety
    /// The QP is a live one of libmlx5.
    pub unsafe fn of_qp(qp: *mut ibv_qp) -> Self {
        // SAFETY: the QP is live.
        unsafe {
            match (*qp).qp_type {
                IBV_QPT_RAW_PACKET => Self::of_raw((*qp).context, qp, (*qp).qp_num),
                _ => Self::Number((*qp).qp_num),
            }
        }
    }

    /// How the entries of a raw Ethernet queue with this number name it.
    ///
    /// # Safety
    /// `queue` is a live QP or WQ of `context`, which is libmlx5's.
    pub unsafe fn of_raw<T>(context: *mut ibv_context, queue: *mut T, number: u32) -> Self {
        let mut device = mlx5dv_context::default();
        // SAFETY: the context is open, the output is zeroed, and the queue is live.
        unsafe {
            let is_known =
                mlx5().is_ok_and(|mlx5| mlx5.mlx5dv_query_device(context, &mut device) == 0);
            match is_known && device.flags & u64::from(MLX5DV_CONTEXT_FLAGS_CQE_V1) != 0 {
                true => Self::UserIndex(libmlx5_layout::user_index(queue)),
                false => Self::Number(number),
            }
        }
    }
}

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
/// The CQ is live, and the caller holds `cq::deciding`.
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
