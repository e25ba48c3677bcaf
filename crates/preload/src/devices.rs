//! Opening and closing devices, and their domains.

use ringbell::ibv_compat::attach::{context_ops, cq};
use ringbell::ibv_compat::objects::{context, memory};
use ringbell::verbs::sys::*;
use std::ffi::{CStr, c_int, c_uint, c_void};

use crate::forward::hooks;
use crate::watched::{WATCHED, with_device};
use crate::{decide, efa, holds, queue_pairs, queues, report};

/// Declares the calls that verbs.h reaches through a context, and the hook of each. In a body, the
/// closure between bars calls the real one.
macro_rules! table {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$real:ident| $body:expr;)*) => {
        /// # Safety
        /// The context is a new one, of the same provider as each earlier one.
        unsafe fn replace_calls(context: *mut ibv_context) {
            use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
            let table = context.wrapping_byte_sub(std::mem::offset_of!(verbs_context, context)).cast::<verbs_context>();
            $({
                /// A provider gives all its contexts the same.
                static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

                /// # Safety
                /// The rules of the verbs call.
                unsafe extern "C" fn hook($($argument: $type),*) -> $result {
                    type Real = unsafe extern "C" fn($($type),*) -> $result;
                    // SAFETY: the real call was stored before this replaced it, and the program keeps
                    // its rules.
                    unsafe {
                        let $real = || std::mem::transmute::<*mut c_void, Real>(REAL.load(Relaxed))($($argument),*);
                        $body
                    }
                }

                // SAFETY: a provider puts each context in such a table, and nothing else uses it yet.
                if let Some(call) = unsafe { &mut (*table).$name } {
                    REAL.store(std::mem::replace(call, hook) as _, Relaxed);
                }
            })*
        }
    };
}
pub(crate) use table;

table! {
    fn create_qp_ex(context: *mut ibv_context, request: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp =
        |real| queue_pairs::create(context, request, Default::default(), real);

    fn create_cq_ex(context: *mut ibv_context, request: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex =
        |real| queues::watch_extended_cq(real(), &*request, None);

    fn create_srq_ex(context: *mut ibv_context, request: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq =
        |real| {
            let has = |field| (*request).comp_mask & field != 0;
            let is_basic = !has(IBV_SRQ_INIT_ATTR_TYPE) || (*request).srq_type == IBV_SRQT_BASIC;
            let srq = queues::watch_srq(real(), is_basic);
            if !srq.is_null() && !is_basic && has(IBV_SRQ_INIT_ATTR_CQ) {
                cq::note_other_queue((*request).cq);
            }
            srq
        };

    fn alloc_parent_domain(context: *mut ibv_context, request: *mut ibv_parent_domain_init_attr) -> *mut ibv_pd =
        |real| {
            let parent = real();
            if !parent.is_null() {
                with_device(context, |device| device.parents.insert(parent, !(*request).td.is_null()));
            }
            parent
        };

    fn ibv_create_flow(qp: *mut ibv_qp, request: *mut ibv_flow_attr) -> *mut ibv_flow =
        |real| holds::note_flow(qp, real());

    fn ibv_destroy_flow(flow: *mut ibv_flow) -> c_int = |real| {
        holds::forget_flow(flow);
        real()
    };

    fn reg_dm_mr(pd: *mut ibv_pd, memory: *mut ibv_dm, offset: u64, len: usize, access: c_uint) -> *mut ibv_mr =
        |real| crate::regions::watch(real(), |region| memory::note_device(region, 0));
}

/// # Safety
/// The context is null, or has just been opened.
unsafe fn watch(context: *mut ibv_context) -> *mut ibv_context {
    // SAFETY: the context is null or new, and a device's name is a C string.
    unsafe {
        if context.is_null() {
            report::not_opened();
        }
        // One opening may pass through two hooks.
        if context.is_null() || context::is_taken(context) || efa::is_taken(context) {
            return context;
        }
        report::opened();
        WATCHED.write().note_opening();
        let errno = *libc::__errno_location();
        let take_mlx5 = || {
            context_ops::take_with(context, decide::FIRST_USE)
                .map_err(|cause| cause.to_string())?;
            replace_calls(context);
            let earlier = WATCHED.write().devices.insert(context, Default::default());
            // That context was closed unseen, and its domains have gone with it.
            std::mem::forget(earlier);
            Ok(())
        };
        if let Err(cause) =
            efa::take(context).map_or_else(take_mlx5, |taken| taken.map_err(String::from))
        {
            let name = CStr::from_ptr((*(*context).device).name.as_ptr());
            (WATCHED.write().totals).note_device(name.to_string_lossy().into(), cause);
        }
        *libc::__errno_location() = errno;
    }
    context
}

hooks! {
    c"IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context = |real| watch(real());

    c"IBVERBS_1.10" fn ibv_import_device(fd: c_int) -> *mut ibv_context = |real| watch(real());

    c"MLX5_1.7" fn mlx5dv_open_device(device: *mut ibv_device, attributes: *mut c_void) -> *mut ibv_context =
        |real| watch(real());

    c"IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int = |real| {
        abandon(context);
        efa::abandon(context);
        real()
    };

    c"IBVERBS_1.1" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int = |real| {
        let context = (*pd).context;
        if efa::is_taken(context) {
            return efa::dealloc_pd(pd, real);
        }
        // Another thread may be given the same address as soon as it is free.
        let was_parent = with_device(context, |device| device.parents.remove_entry(&pd)).flatten();
        let errno = real();
        if errno != 0 {
            with_device(context, |device| device.parents.extend(was_parent));
        }
        errno
    };
}

/// Forgets a context that is closing, and the objects that the program has left in it.
///
/// # Safety
/// The context is still open.
unsafe fn abandon(context: *mut ibv_context) {
    let mut watched = WATCHED.write();
    let Some(device) = watched.devices.remove(&context) else {
        return;
    };
    // SAFETY: each listed object is live until the context has closed.
    unsafe { watched.totals.add_device(&device) };
    drop(watched);
    // A QP's domains cannot be freed before it is.
    (device.qps.into_values()).for_each(|record| std::mem::forget(record.domain));
    context_ops::forget(context);
}
