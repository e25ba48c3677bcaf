//! Opening and closing devices, and their domains.

use ringbell::shaped::{context, cq, memory};
use ringbell::verbs::sys::*;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::offset_of;

use crate::forward::{Failure, hooks};
use crate::watched::watched;
use crate::{decide, queue_pairs, queues, report};

/// Declares the calls that verbs.h reaches through a context, and the hook of each. In a body, the
/// closure between bars calls the real one.
macro_rules! table {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty, of $context:expr => |$real:ident| $body:expr;)*) => {
        #[derive(Clone, Copy)]
        pub struct Calls {
            $($name: Option<unsafe extern "C" fn($($type),*) -> $result>,)*
        }

        $(unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the program keeps the rules of the verbs call.
            unsafe {
                let real = watched().contexts.get(&$context).and_then(|calls| calls.$name);
                let $real = || real.map_or_else(|| Failure::of(libc::EOPNOTSUPP), |real| real($($argument),*));
                $body
            }
        })*

        unsafe fn replace_calls(context: *mut ibv_context) -> Calls {
            // SAFETY: libmlx5 puts each context in such a table, and nothing else uses it yet.
            unsafe {
                let table = context.byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
                let calls = Calls { $($name: (*table).$name,)* };
                $((*table).$name = calls.$name.and(Some($name));)*
                calls
            }
        }
    };
}

table! {
    fn create_qp_ex(context: *mut ibv_context, request: *mut ibv_qp_init_attr_ex) -> *mut ibv_qp, of context =>
        |real| queue_pairs::create(context, request, Default::default(), real);

    fn create_cq_ex(context: *mut ibv_context, request: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex, of context =>
        |real| queues::watch_extended_cq(real(), &*request, None);

    fn create_srq_ex(context: *mut ibv_context, request: *mut ibv_srq_init_attr_ex) -> *mut ibv_srq, of context =>
        |real| {
            let has = |field| (*request).comp_mask & field != 0;
            let is_basic = !has(IBV_SRQ_INIT_ATTR_TYPE) || (*request).srq_type == IBV_SRQT_BASIC;
            let srq = queues::watch_srq(real(), is_basic);
            if !srq.is_null() && !is_basic && has(IBV_SRQ_INIT_ATTR_CQ) {
                queues::note_unserved((*request).cq);
            }
            srq
        };

    fn create_wq(context: *mut ibv_context, request: *mut ibv_wq_init_attr) -> *mut ibv_wq, of context =>
        |real| {
            queues::note_unserved((*request).cq);
            real()
        };

    fn destroy_wq(wq: *mut ibv_wq) -> c_int, of (*wq).context =>
        |real| {
            let (cq, number) = ((*wq).cq, (*wq).wq_num);
            let errno = real();
            if errno == 0 {
                cq::purge(cq, number);
            }
            errno
        };

    fn alloc_parent_domain(context: *mut ibv_context, request: *mut ibv_parent_domain_init_attr) -> *mut ibv_pd, of context =>
        |real| {
            let parent = real();
            if !parent.is_null() {
                watched().parents.insert(parent, !(*request).td.is_null());
            }
            parent
        };

    fn reg_dm_mr(pd: *mut ibv_pd, memory: *mut ibv_dm, offset: u64, len: usize, access: c_uint) -> *mut ibv_mr, of (*pd).context =>
        |real| crate::regions::watch(real(), |region| memory::note_device(region));
}

unsafe fn watch(context: *mut ibv_context) -> *mut ibv_context {
    // SAFETY: the context is null or new, and a device's name is a C string.
    unsafe {
        // One opening may pass through two hooks.
        if context.is_null() || context::is_taken(context) {
            return context;
        }
        report::opened();
        let errno = *libc::__errno_location();
        match context::take(context, Some(decide::decide)) {
            Ok(()) => _ = watched().contexts.insert(context, replace_calls(context)),
            Err(cause) => {
                let name = CStr::from_ptr((*(*context).device).name.as_ptr());
                (watched().totals).note_device(name.to_string_lossy().into(), cause.to_string());
            }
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
        watched().abandon(context);
        real()
    };

    c"IBVERBS_1.1" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int = |real| {
        // Another thread may be given the same address as soon as it is free.
        let was_parent = watched().parents.remove(&pd);
        let errno = real();
        if errno != 0 {
            watched().parents.extend(was_parent.map(|has_thread_domain| (pd, has_thread_domain)));
        }
        errno
    };
}

impl crate::watched::Watched {
    /// Forgets a context that is closing, and the objects that the program has left in it.
    unsafe fn abandon(&mut self, context: *mut ibv_context) {
        if self.contexts.remove(&context).is_none() {
            return;
        }
        // SAFETY: each listed object is live until the context has closed.
        unsafe {
            for (qp, record) in self.qps.extract_if(.., |&qp, _| (*qp).context == context) {
                self.totals.add_qp(qp, &record);
                // Its domains cannot be freed before it is.
                std::mem::forget(record.home);
            }
            for (cq, record) in self.cqs.extract_if(.., |&cq, _| (*cq).context == context) {
                self.totals.add_cq(cq, &record);
            }
            for (srq, fate) in self
                .srqs
                .extract_if(.., |&srq, _| (*srq).context == context)
            {
                self.totals.add_srq(srq, &fate);
            }
            self.parents.retain(|&pd, _| (*pd).context != context);
        }
        ringbell::shaped::create::forget_context(context);
        memory::forget_context(context);
    }
}
