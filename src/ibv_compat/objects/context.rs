//! Takes over the calls that verbs.h reaches through a context's table.

use core::ffi::CStr;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::boxed::Box;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use crate::RegionTable;
use crate::ibv_compat::attach::{create, user_index};
use crate::ibv_compat::calls::{poll_cq, post_recv};
use crate::ibv_compat::libmlx5_layout::PrivateIndex;
use crate::ibv_compat::objects::doorbell::{self, BlueFlame};
use crate::ibv_compat::objects::{memory, sq, srq};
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

pub(crate) struct Context {
    /// The table as it was.
    pub stock: sys::ibv_context_ops,
    pub alloc_parent: crate::verbs::domain::AllocParent,
    pub stock_wq: user_index::WqCalls,
    pub decide: Option<Decide>,
    pub windows: bool,
    pub blueflame: BlueFlame,
    /// The core wants a table. Under verbs nobody has listed the regions.
    pub no_regions: RegionTable<'static>,
    probed: OnceLock<Probed>,
}

/// What only the kernel and scratch objects can tell. A program that makes no QP is spared them.
pub(crate) struct Probed {
    pub private_index: PrivateIndex,
    /// What the NIC writes under this key goes nowhere.
    pub null_key: Option<u32>,
    pub atomics: bool,
}

impl Context {
    /// The context has been [prepared](prepare).
    #[inline(always)]
    pub unsafe fn probed(&self) -> &Probed {
        // SAFETY: passed on to the caller.
        unsafe { self.probed.get().unwrap_unchecked() }
    }
}

/// Makes sure that CQs of a context that has been taken can be attached.
pub unsafe fn prepare(context: *mut sys::ibv_context) -> Result<(), Error> {
    // SAFETY: passed on to the caller.
    unsafe {
        let taken = of(context);
        if taken.probed.get().is_none() {
            let mut limits = sys::ibv_device_attr::default();
            let code = api()?.ibv_query_device(context, &mut limits);
            status("ibv_query_device", code)?;
            let _another_thread_was_first = taken.probed.set(Probed {
                private_index: PrivateIndex::find(context, &taken.stock)?,
                null_key: null_key(api()?, context),
                atomics: limits.atomic_cap != sys::IBV_ATOMIC_NONE,
            });
        }
    }
    Ok(())
}

crate::fork_safe_table! {
    /// The owners of what [`of`] finds. A context is closed unseen, so its entry stays until its
    /// address is used again.
    static CONTEXTS: BTreeMap<usize, Box<Context>> = BTreeMap::new();
}

/// Two places in the table that libibverbs no longer calls through: for a mark, and for the state.
///
/// # Safety
/// The context is open.
#[inline(always)]
unsafe fn spare<'c>(context: *mut sys::ibv_context) -> [&'c AtomicPtr<Context>; 2] {
    // SAFETY: both fields are aligned pointers within the context.
    unsafe {
        let table = &raw mut (*context).ops;
        [
            AtomicPtr::from_ptr((&raw mut (*table)._compat_async_event).cast()),
            AtomicPtr::from_ptr((&raw mut (*table)._compat_detach_mcast).cast()),
        ]
    }
}

/// # Safety
/// The context has been [taken](take), and is open.
#[inline(always)]
pub(crate) unsafe fn of<'c>(context: *mut sys::ibv_context) -> &'c Context {
    // SAFETY: `take` stores the state before it changes the calls.
    unsafe { &*spare(context)[1].load(Relaxed) }
}

/// An address that is this copy of ringbell's own.
fn taken_mark() -> *mut Context {
    (&raw const CONTEXTS).cast_mut().cast()
}

/// Whether a context of any device has been [taken](take).
///
/// # Safety
/// The context is open.
pub unsafe fn is_taken(context: *mut sys::ibv_context) -> bool {
    // SAFETY: the context is open.
    (unsafe { spare(context) })[0].load(Acquire) == taken_mark()
}

/// Points the context's datapath calls here, unless they do already. Without `decide`, objects stay
/// with libmlx5 until they are attached.
///
/// # Safety
/// The context is open.
pub unsafe fn take(context: *mut sys::ibv_context, decide: Option<Decide>) -> Result<(), Error> {
    // SAFETY: the context is open. Each pointer is replaced by one store, and either serves.
    unsafe {
        if is_taken(context) {
            return Ok(());
        }
        let (device, table) = ((*context).device, &raw mut (*context).ops);
        if !api()?.mlx5dv_is_supported(device) {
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
        let taken = Context {
            stock: *table,
            alloc_parent: (*extended(context)).alloc_parent_domain,
            stock_wq: user_index::WqCalls::of(context),
            decide,
            windows: (*table).bind_mw.is_some(),
            blueflame,
            no_regions: RegionTable::new(&mut []),
            probed: OnceLock::new(),
        };
        contexts.insert(context.addr(), Box::new(taken));
        let [mark, state] = spare(context);
        state.store((&raw const *contexts[&context.addr()]).cast_mut(), Relaxed);
        core::sync::atomic::fence(Release);
        (*table).post_send = Some(sq::post_send);
        (*table).bind_mw = Some(sq::bind_mw);
        (*table).post_recv = Some(post_recv::post_recv);
        (*table).post_srq_recv = Some(srq::post_srq_recv);
        (*table).poll_cq = Some(poll_cq::poll_cq);
        (*table).req_notify_cq = Some(poll_cq::req_notify_cq);
        user_index::install(context);
        mark.store(taken_mark(), Release);
    }
    Ok(())
}

/// Forgets what was left in a context that is closing, or that had this address before.
pub fn forget(context: *mut sys::ibv_context) {
    create::forget_context(context);
    memory::forget_context(context);
    doorbell::forget_context(context);
    user_index::forget_context(context);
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
pub(crate) use call;
