//! Takes over the calls that verbs.h reaches through a context's table.

use core::ffi::CStr;
use std::boxed::Box;
use std::sync::{Mutex, OnceLock};

use super::private::PrivateIndex;
use super::registry::Registry;
use super::{locked, poll, receive, send, srq};
use crate::verbs::adopt::refuse_signatures;
use crate::verbs::error::status;
use crate::verbs::handle::{api, extended};
use crate::verbs::{Error, sys};

/// An object that has been neither attached nor left to libmlx5.
#[derive(Clone, Copy)]
pub enum Undecided {
    /// It is being posted to.
    Qp(*mut sys::ibv_qp),
    /// It is being polled.
    Cq(*mut sys::ibv_cq),
    /// It is being posted to.
    Srq(*mut sys::ibv_srq),
}

/// Attaches an object or leaves it, just before its first use.
pub type Decide = unsafe fn(Undecided);

pub(super) struct Context {
    /// The table as it was.
    pub stock: sys::ibv_context_ops,
    pub alloc_parent: crate::verbs::domain::AllocParent,
    pub decide: Option<Decide>,
    pub windows: bool,
    trials: OnceLock<Trials>,
}

/// What only the kernel and scratch objects can tell. A program that makes no QP is spared them.
pub(super) struct Trials {
    pub private_index: PrivateIndex,
    /// What the NIC writes under this key goes nowhere.
    pub null_key: Option<u32>,
    pub atomics: bool,
}

impl Context {
    /// The context has been [prepared](prepare).
    #[inline(always)]
    pub unsafe fn trials(&self) -> &Trials {
        // SAFETY: passed on to the caller.
        unsafe { self.trials.get().unwrap_unchecked() }
    }
}

/// Makes sure that CQs of a context that has been taken can be attached.
pub unsafe fn prepare(context: *mut sys::ibv_context) -> Result<(), Error> {
    // SAFETY: passed on to the caller.
    unsafe {
        let taken = of(context);
        if taken.trials.get().is_none() {
            let mut limits = sys::ibv_device_attr::default();
            let code = api()?.ibv_query_device(context, &mut limits);
            status("ibv_query_device", code)?;
            let _another_thread_was_first = taken.trials.set(Trials {
                private_index: PrivateIndex::find(context, &taken.stock)?,
                null_key: null_key(api()?, context),
                atomics: limits.atomic_cap != sys::IBV_ATOMIC_NONE,
            });
        }
    }
    Ok(())
}

/// A context is closed unseen, so its entry stays until its address is used again.
static CONTEXTS: Registry<Context> = Registry::new();

/// Only a context that has been [taken](take) leads here.
#[inline(always)]
pub(super) unsafe fn of<'c>(context: *mut sys::ibv_context) -> &'c Context {
    // SAFETY: `take` lists a context before it changes the table.
    unsafe { &*CONTEXTS.get(context) }
}

/// Marks a table, in a place that libibverbs no longer calls through.
#[inline(never)]
extern "C" fn taken_mark() -> *mut core::ffi::c_void {
    core::ptr::null_mut()
}

/// Whether a context of any device has been [taken](take).
pub unsafe fn is_taken(context: *mut sys::ibv_context) -> bool {
    // SAFETY: the caller gives an open context.
    let mark = unsafe { (*context).ops._compat_async_event };
    // The list alone may hold a closed context that had the same address.
    !CONTEXTS.get(context).is_null()
        && mark.map(|it| it as *const ()) == Some(taken_mark as *const ())
}

/// Points the context's datapath calls here, unless they do already. Without `decide`, objects stay
/// with libmlx5 until they are attached.
pub unsafe fn take(context: *mut sys::ibv_context, decide: Option<Decide>) -> Result<(), Error> {
    static TAKING: Mutex<()> = Mutex::new(());
    let (api, _one_at_a_time) = (api()?, locked(&TAKING));
    // SAFETY: the context is open. Each pointer is replaced by one store, and either serves.
    unsafe {
        let (device, table) = ((*context).device, &raw mut (*context).ops);
        let earlier = CONTEXTS.get(context);
        if is_taken(context) {
            return Ok(());
        }
        if !api.mlx5dv_is_supported(device) {
            let name = CStr::from_ptr((*device).name.as_ptr());
            return Err(Error::NotMlx5(name.to_string_lossy().into()));
        }
        refuse_signatures("MLX5_QP_SIGNATURE")?;
        refuse_signatures("MLX5_SRQ_SIGNATURE")?;
        let taken = Context {
            stock: *table,
            alloc_parent: (*extended(context)).alloc_parent_domain,
            decide,
            windows: (*table).bind_mw.is_some(),
            trials: OnceLock::new(),
        };
        CONTEXTS.set(context, Box::into_raw(Box::new(taken)));
        if !earlier.is_null() {
            drop(Box::from_raw(earlier));
        }
        core::sync::atomic::fence(core::sync::atomic::Ordering::Release);
        (*table)._compat_async_event = Some(taken_mark);
        (*table).post_send = Some(send::post_send);
        (*table).bind_mw = Some(send::bind_mw);
        (*table).post_recv = Some(receive::post_recv);
        (*table).post_srq_recv = Some(srq::post_srq_recv);
        (*table).poll_cq = Some(poll::poll_cq);
        (*table).req_notify_cq = Some(poll::req_notify_cq);
    }
    Ok(())
}

unsafe fn null_key(api: &sys::Api, context: *mut sys::ibv_context) -> Option<u32> {
    // SAFETY: the context is open, and both objects are destroyed after their last use.
    unsafe {
        let allocate = (*extended(context)).alloc_null_mr?;
        let pd = api.ibv_alloc_pd(context).as_mut()?;
        let key = allocate(pd).as_mut().map(|region| {
            let key = region.lkey;
            api.ibv_dereg_mr(region);
            key
        });
        api.ibv_dealloc_pd(pd);
        key
    }
}

/// Calls a function of libmlx5 that it always provides.
macro_rules! call {
    ($function:expr, $($argument:expr),*) => {
        $function.unwrap_unchecked()($($argument),*)
    };
}
pub(super) use call;
