//! Completion queues and shared receive queues, from creation to destruction.

use ringbell::shaped::{all_single_threaded, context, cq, srq};
use ringbell::verbs::sys::*;
use std::ffi::{c_int, c_void};

use crate::decide;
use crate::forward::{hooks, refuse};
use crate::watched::{Cq, Fate, watched};

unsafe fn watch_cq(cq: *mut ibv_cq, single_threaded: bool, obstacle: Option<&str>) -> *mut ibv_cq {
    // SAFETY: the CQ is null or new. libmlx5 makes every CQ an extended one.
    unsafe {
        if cq.is_null() || !context::is_taken((*cq).context) {
            return cq;
        }
        let start_poll = &mut (*cq.cast::<ibv_cq_ex>()).start_poll;
        let record = Cq {
            fate: Fate::Undecided,
            single_threaded: single_threaded || all_single_threaded(),
            served: 0,
            unserved: 0,
            exposed: false,
            start_poll: *start_poll,
        };
        *start_poll = start_poll.and(Some(decide::first_start_poll));
        let mut watched = watched();
        watched.cqs.insert(cq, record);
        let obstacle = obstacle.map(String::from);
        if let Some(reason) = obstacle.or(cq::check(cq).err().map(|cause| cause.to_string())) {
            watched.leave_cq(cq, reason);
        }
    }
    cq
}

pub unsafe fn watch_extended_cq(
    cq: *mut ibv_cq_ex,
    request: &ibv_cq_init_attr_ex,
    obstacle: Option<&str>,
) -> *mut ibv_cq_ex {
    let has = |field| request.comp_mask & field != 0;
    let single_threaded =
        has(IBV_CQ_INIT_ATTR_MASK_FLAGS) && request.flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0;
    // SAFETY: passed on to the caller.
    unsafe { watch_cq(cq.cast(), single_threaded, obstacle) }.cast()
}

/// Says that a work queue that ringbell cannot serve completes on `cq`.
pub fn note_unserved(cq: *mut ibv_cq) {
    if let Some(record) = watched().cqs.get_mut(&cq) {
        record.unserved += 1;
    }
}

pub unsafe fn watch_srq(srq: *mut ibv_srq, is_basic: bool) -> *mut ibv_srq {
    // SAFETY: the SRQ is null or new.
    if !srq.is_null() && unsafe { context::is_taken((*srq).context) } {
        let left = || Fate::Left("it is an XRC or tag-matching queue".into());
        watched()
            .srqs
            .insert(srq, if is_basic { Fate::Undecided } else { left() });
    }
    srq
}

hooks! {
    c"IBVERBS_1.1" fn ibv_create_cq(context: *mut ibv_context, entries: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq =
        |real| watch_cq(real(), false, None);

    c"MLX5_1.1" fn mlx5dv_create_cq(context: *mut ibv_context, request: *mut ibv_cq_init_attr_ex, mlx5: *mut mlx5dv_cq_init_attr) -> *mut ibv_cq_ex =
        |real| {
            let compression = u64::from(MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE);
            let compressed = mlx5.as_ref().is_some_and(|mlx5| mlx5.comp_mask & compression != 0);
            watch_extended_cq(real(), &*request, compressed.then_some("its entries are compressed"))
        };

    c"IBVERBS_1.1" fn ibv_resize_cq(cq: *mut ibv_cq, entries: c_int) -> c_int = |real| {
        let watched = watched();
        if !cq::is_attached(cq) {
            // Under the lock, so that no other thread attaches it meanwhile.
            return real();
        }
        drop(watched);
        cq::resize(cq, entries).unwrap_or_else(refuse)
    };

    c"IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int = |real| {
        let mut watched = watched();
        if let Some(record) = watched.cqs.get(&cq) {
            // One that is still in use stays as it is, and the kernel says no.
            let uses_it = |&qp: &*mut ibv_qp| [(*qp).send_cq, (*qp).recv_cq].contains(&cq);
            if record.served + record.unserved != 0 && watched.qps.keys().any(uses_it) {
                return real();
            }
            if let Some(record) = watched.cqs.remove(&cq) {
                watched.totals.add_cq(cq, &record);
                // If it cannot be destroyed after all, libmlx5 goes on with it.
                let _not_ours = cq::detach(cq);
                (*cq.cast::<ibv_cq_ex>()).start_poll = record.start_poll;
                cq::leave(cq);
            }
        }
        // It waits until another thread has acknowledged the CQ's events.
        drop(watched);
        real()
    };

    c"IBVERBS_1.1" fn ibv_create_srq(pd: *mut ibv_pd, request: *mut ibv_srq_init_attr) -> *mut ibv_srq =
        |real| watch_srq(real(), true);

    c"IBVERBS_1.1" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int = |real| {
        let mut watched = watched();
        if watched.qps.keys().any(|&qp| (*qp).srq == srq) {
            return real();
        }
        if let Some(fate) = watched.srqs.remove(&srq) {
            watched.totals.add_srq(srq, &fate);
        }
        let forgotten = srq::forget(srq);
        drop(watched);
        forgotten.map_or(libc::EBUSY, |()| real())
    };

    c"MLX5_1.2" fn mlx5dv_init_obj(objects: *mut mlx5dv_obj, kinds: u64) -> c_int = |real| {
        if kinds & u64::from(MLX5DV_OBJ_CQ) != 0 {
            watched().expose_cq((*objects).cq.in_);
        }
        real()
    };
}
