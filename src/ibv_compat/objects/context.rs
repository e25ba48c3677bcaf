//! The state of a context that has been *taken*: one whose table of calls points here.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use std::boxed::Box;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use crate::ibv_compat::environment::BlueFlame;
use crate::ibv_compat::libmlx5_layout::{PrivateIndex, context_spares};
use crate::region::table::RegionTable;
use crate::verbs::domain::AllocParent;
use crate::verbs::error::{Error, status};
use crate::verbs::handle::{api, extended};
use crate::verbs::sys;

/// What attaches an object or leaves it, just before its first post or poll. Each function is given
/// a live object of the context. A QP or an SRQ with none stays with libmlx5 until it is attached.
#[derive(Clone, Copy)]
pub struct FirstUse {
    /// For a CQ that was deferred.
    pub cq: unsafe fn(*mut sys::ibv_cq),
    /// For a QP.
    pub qp: Option<unsafe fn(*mut sys::ibv_qp)>,
    /// For an SRQ.
    pub srq: Option<unsafe fn(*mut sys::ibv_srq)>,
}

pub(crate) struct Context {
    /// The table as it was.
    pub stock: sys::ibv_context_ops,
    pub alloc_parent: AllocParent,
    pub stock_wq: WqCalls,
    pub first_use: FirstUse,
    pub windows: bool,
    pub blueflame: BlueFlame,
    /// The core wants a table. Under verbs nobody has listed the regions.
    pub no_regions: RegionTable<'static>,
    pub probed: OnceLock<Probed>,
}

/// libmlx5's calls for WQs.
pub(crate) struct WqCalls {
    pub create: Option<
        unsafe extern "C" fn(*mut sys::ibv_context, *mut sys::ibv_wq_init_attr) -> *mut sys::ibv_wq,
    >,
    pub modify: Option<unsafe extern "C" fn(*mut sys::ibv_wq, *mut sys::ibv_wq_attr) -> c_int>,
    pub destroy: Option<unsafe extern "C" fn(*mut sys::ibv_wq) -> c_int>,
}

/// What only the kernel and scratch objects can tell. A program that makes no QP is spared them.
pub(crate) struct Probed {
    pub private_index: PrivateIndex,
    /// What the NIC writes under this key goes nowhere.
    pub null_key: Option<u32>,
    pub atomics: bool,
}

impl Context {
    /// # Safety
    /// The context has been [prepared](prepare).
    #[inline(always)]
    pub unsafe fn probed(&self) -> &Probed {
        // SAFETY: `prepare` has filled the cell.
        unsafe { self.probed.get().unwrap_unchecked() }
    }
}

/// Makes sure that the CQs of a context can be attached.
///
/// # Safety
/// The context is open, and has been taken.
pub unsafe fn prepare(context: *mut sys::ibv_context) -> Result<(), Error> {
    // SAFETY: only libmlx5's contexts are taken, and `stock` is its table.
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
    pub(crate) static CONTEXTS: BTreeMap<usize, Box<Context>> = BTreeMap::new();
}

/// # Safety
/// The context has been taken, and is open.
#[inline(always)]
pub(crate) unsafe fn of<'c>(context: *mut sys::ibv_context) -> &'c Context {
    // SAFETY: `take` stores the state before it changes the calls.
    unsafe { &*context_spares::<Context>(context)[1].load(Relaxed) }
}

/// An address that is this copy of ringbell's own.
pub(crate) fn taken_mark() -> *mut Context {
    (&raw const CONTEXTS).cast_mut().cast()
}

/// Whether a context of any device has been taken.
///
/// # Safety
/// The context is open.
pub unsafe fn is_taken(context: *mut sys::ibv_context) -> bool {
    // SAFETY: the context is open.
    (unsafe { context_spares::<Context>(context) })[0].load(Acquire) == taken_mark()
}

/// # Safety
/// The context is an open one of libmlx5.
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
