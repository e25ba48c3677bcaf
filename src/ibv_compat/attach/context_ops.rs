//! Takes over the calls that verbs.h reaches through a context's table.

use core::ffi::CStr;
use core::sync::atomic::Ordering::{Relaxed, Release};
use std::boxed::Box;
use std::sync::OnceLock;

use crate::ibv_compat::attach::{cq, raw_queues};
use crate::ibv_compat::calls::{poll_cq, post_recv, post_send};
use crate::ibv_compat::environment::BlueFlame;
use crate::ibv_compat::libmlx5_layout::context_spares;
use crate::ibv_compat::objects::context::{
    CONTEXTS, Context, FirstUse, WqCalls, is_taken, taken_mark,
};
use crate::ibv_compat::objects::{domain, doorbell, memory, user_index};
use crate::region::table::RegionTable;
use crate::verbs::adopt::refuse_signatures;
use crate::verbs::error::Error;
use crate::verbs::handle::{extended, mlx5};
use crate::verbs::sys;

/// Points the context's datapath calls here, unless they do already. Its QPs and SRQs stay with
/// libmlx5 until they are attached.
///
/// # Safety
/// The context is open.
pub unsafe fn take(context: *mut sys::ibv_context) -> Result<(), Error> {
    let first_use = FirstUse {
        cq: cq::decide_by_default,
        qp: None,
        srq: None,
    };
    // SAFETY: the context is open.
    unsafe { take_with(context, first_use) }
}

/// As [`take`], and `first_use` decides whose each object is.
///
/// # Safety
/// The context is open.
pub unsafe fn take_with(context: *mut sys::ibv_context, first_use: FirstUse) -> Result<(), Error> {
    // SAFETY: the context is open, and every libmlx5 that loads has these entries. Each pointer is
    // replaced by one store, and either serves.
    unsafe {
        if is_taken(context) {
            return Ok(());
        }
        let (device, table) = ((*context).device, &raw mut (*context).ops);
        if !mlx5()?.mlx5dv_is_supported(device) {
            let name = CStr::from_ptr((*device).name.as_ptr());
            return Err(Error::NotMlx5(name.to_string_lossy().into()));
        }
        refuse_signatures("MLX5_QP_SIGNATURE")?;
        refuse_signatures("MLX5_SRQ_SIGNATURE")?;
        let blueflame = BlueFlame::from_environment();
        let mut contexts = CONTEXTS.write();
        if is_taken(context) {
            return Ok(());
        }
        forget(context);
        let calls = extended(context);
        let taken = Context {
            stock: *table,
            alloc_parent: (*calls).alloc_parent_domain,
            stock_wq: WqCalls {
                create: (*calls).create_wq,
                modify: (*calls).modify_wq,
                destroy: (*calls).destroy_wq,
            },
            first_use,
            windows: (*table).bind_mw.is_some(),
            blueflame,
            no_regions: RegionTable::new(&mut []),
            probed: OnceLock::new(),
        };
        contexts.insert(context.addr(), Box::new(taken));
        let [mark, state] = context_spares(context);
        state.store((&raw const *contexts[&context.addr()]).cast_mut(), Relaxed);
        core::sync::atomic::fence(Release);
        (*table).post_send = Some(post_send::post_send);
        (*table).bind_mw = Some(post_send::bind_mw);
        (*table).post_recv = Some(post_recv::post_recv);
        (*table).post_srq_recv = Some(post_recv::post_srq_recv);
        (*table).poll_cq = Some(poll_cq::poll_cq);
        (*table).req_notify_cq = Some(poll_cq::req_notify_cq);
        raw_queues::install(context);
        mark.store(taken_mark(), Release);
    }
    Ok(())
}

/// Forgets what was left in a context that is closing, or that had this address before.
pub fn forget(context: *mut sys::ibv_context) {
    domain::forget_context(context);
    memory::forget_context(context);
    doorbell::forget_context(context);
    user_index::forget_context(context);
}
