//! The state of an attached completion queue.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::Acquire;
use core::sync::atomic::{AtomicBool, AtomicU64};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use crate::ibv_compat::libmlx5_layout::{cq_mark, cq_spare};
use crate::ibv_compat::lock::Lock;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::core_cq::VerbsRules;
use crate::ibv_compat::objects::listing::Listing;
use crate::ibv_compat::objects::memory::NullKey;
use crate::ibv_compat::objects::shadow_cq::ShadowCq;
use crate::ibv_compat::objects::srq::Srq;
use crate::ibv_compat::objects::user_index::Indices;
use crate::ibv_compat::objects::wc::Current;
use crate::queue::cq::queue::CompletionQueue;
use crate::verbs::handle::Lines;
use crate::verbs::sys;

// The values of a CQ's mark. With 0, libmlx5 polls it until it is attached.
/// It is attached, and the hot loop polls it.
pub(crate) const QUICK: u32 = 0x5242_0001;
/// It is attached, and is polled with care.
pub(crate) const CAREFUL: u32 = 0x5242_0002;
/// As `CAREFUL`, and its state is in [`APART`].
pub(crate) const CAREFUL_APART: u32 = 0x5242_0003;
/// It is libmlx5's for good.
pub(crate) const LEFT: u32 = 0x5242_0004;
/// Nothing has polled it, and its first poll decides.
pub(crate) const DEFERRED: u32 = 0x5242_0005;
/// As `DEFERRED`, and it has a work queue that libmlx5 drives.
pub(crate) const DEFERRED_WITH_OTHERS: u32 = 0x5242_0006;

crate::fork_safe_table! {
    /// The states of CQs with tag matching, which have no spare place for one.
    pub(crate) static APART: BTreeMap<usize, Arc<Cq>> = BTreeMap::new();
}

/// Held while a CQ changes hands, since threads may race to its first use.
pub(crate) fn deciding() -> impl Drop {
    crate::fork_safe_table!(
        static DECIDING: () = ();
    );
    DECIDING.write()
}

pub(crate) struct Cq {
    pub lock: Lock,
    pub(crate) poller: UnsafeCell<Poller>,
    /// Queues join from any thread, and even in the middle of a poll. The poller lists them when it
    /// meets their first entry.
    pub arrivals: Mutex<Vec<Listing>>,
    /// The shared queue of each QP that has an attached one.
    pub sharers: Mutex<HashMap<u32, Arc<Srq>>>,
    pub user_indices: Mutex<Indices>,
    /// Held while libmlx5 uses its private index.
    pub lent: Mutex<()>,
    /// The program may be polling the ring by itself, so no entry is removed.
    pub keeps_entries: AtomicBool,
    pub record: *mut u32,
    /// The core points to them.
    pub(crate) rules: Arc<VerbsRules>,
    /// How many of the indices so far were no completion of ringbell's.
    pub passed_over: AtomicU64,
    pub by_libmlx5: AtomicU64,
    /// The extended calls as they were.
    pub stock: sys::ibv_cq_ex,
}

// SAFETY: the poller is behind the lock, or is used by one thread at a time.
unsafe impl Sync for Cq {}
// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for Cq {}

pub(crate) struct Poller {
    pub core: CompletionQueue<'static>,
    pub null_key: NullKey,
    pub current: Current,
    pub storage: Lines,
    /// How many QPs `storage` has room for.
    pub room: usize,
    pub shadow_cq: Option<ShadowCq>,
}

/// The pointer of the `Arc` that an attached CQ holds.
///
/// # Safety
/// The CQ is a live one of libmlx5.
pub(crate) unsafe fn state(cq: *mut sys::ibv_cq) -> Option<*const Cq> {
    // SAFETY: the mark says where the state is.
    unsafe {
        match cq_mark(cq).load(Acquire) {
            QUICK | CAREFUL => Some(cq_spare::<Cq>(cq).read()),
            CAREFUL_APART => APART.read().get(&cq.addr()).map(Arc::as_ptr),
            _ => None,
        }
    }
}

impl Cq {
    /// # Safety
    /// The CQ is a live one of libmlx5, and is not detached while the result is used.
    pub unsafe fn of<'c>(cq: *mut sys::ibv_cq) -> Option<&'c Self> {
        // SAFETY: the CQ holds its state.
        unsafe { state(cq).map(|state| &*state) }
    }

    /// # Safety
    /// As for [`of`](Self::of), but the CQ may be null, or of any device.
    pub unsafe fn of_any<'c>(cq: *mut sys::ibv_cq) -> Option<&'c Self> {
        // SAFETY: only libmlx5's contexts are taken.
        unsafe { (!cq.is_null() && context::is_taken((*cq).context)).then(|| Self::of(cq))? }
    }

    /// Whether the hot loop may poll the CQ. Its state is then [in place](Self::in_place).
    ///
    /// # Safety
    /// The CQ is a live one of libmlx5.
    #[inline(always)]
    pub unsafe fn is_quick(cq: *mut sys::ibv_cq) -> bool {
        // SAFETY: the CQ is libmlx5's.
        unsafe { cq_mark(cq) }.load(Acquire) == QUICK
    }

    /// # Safety
    /// The CQ is attached, and has no tag matching.
    #[inline(always)]
    pub unsafe fn in_place<'c>(cq: *mut sys::ibv_cq) -> &'c Self {
        // SAFETY: such a CQ holds its state there.
        unsafe { &**cq_spare::<Cq>(cq) }
    }

    /// As [`of`](Self::of), once the owner of a CQ that is about to be used is settled.
    ///
    /// # Safety
    /// The CQ is a live one of a context that has been taken, and is not detached while the result
    /// is used.
    pub unsafe fn decided<'c>(cq: *mut sys::ibv_cq) -> Option<&'c Self> {
        // SAFETY: the CQ is libmlx5's, and libmlx5 is not polling one that is deferred.
        unsafe {
            if matches!(cq_mark(cq).load(Acquire), DEFERRED | DEFERRED_WITH_OTHERS) {
                (context::of((*cq).context).first_use.cq)(cq);
            }
            Self::of(cq)
        }
    }

    /// Keeps the queue, if it is attached, from being detached.
    ///
    /// # Safety
    /// The CQ is null, or a live one of libmlx5.
    pub unsafe fn keep(cq: *mut sys::ibv_cq) -> Option<Arc<Self>> {
        // SAFETY: `attach` made the pointer from an `Arc`, which the CQ still holds.
        unsafe {
            let state = (!cq.is_null()).then(|| state(cq))??;
            Arc::increment_strong_count(state);
            Some(Arc::from_raw(state))
        }
    }

    /// # Safety
    /// The caller holds the lock, and uses no earlier result.
    #[inline(always)]
    pub unsafe fn poller<'c>(&self) -> &'c mut Poller {
        // SAFETY: the lock keeps all others out.
        unsafe { &mut *self.poller.get() }
    }

    /// Drops the `Arc` that `cq` held.
    ///
    /// # Safety
    /// `cq` has been detached or destroyed, and this was its state.
    pub(crate) unsafe fn release(self: Arc<Self>, cq: *mut sys::ibv_cq) {
        if self.stock.read_tm_info.is_none() {
            // SAFETY: the CQ's place held a count, and nothing reads it again.
            return unsafe { Arc::decrement_strong_count(Arc::as_ptr(&self)) };
        }
        let mut apart = APART.write();
        // Another CQ may have the address already.
        if (apart.get(&cq.addr())).is_some_and(|listed| Arc::ptr_eq(listed, &self)) {
            apart.remove(&cq.addr());
        }
    }
}
