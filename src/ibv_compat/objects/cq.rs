//! The state of an attached completion queue, and resizing and destroying one.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::vec::Vec;

pub use crate::ibv_compat::attach::cq::{
    attach, attach_unless_left, defer, detach, has_other_queues, is_single_threaded, leave,
    note_other_queue, obstacle,
};
pub(crate) use crate::ibv_compat::attach::cq::{decided, make_careful};

use crate::ibv_compat::attach::user_index;
use crate::ibv_compat::calls::cq_ex;
use crate::ibv_compat::lock::Lock;
use crate::ibv_compat::locked;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::shadow_cq::ShadowCq;
use crate::ibv_compat::objects::srq::Srq;
use crate::mlx5::MASK_24;
use crate::queue::completion::verbs_rules::Listing;
use crate::verbs::handle::Lines;
use crate::verbs::{Error, sys};
use crate::{Capacity, CompletionQueue, CompletionRing};

// libmlx5 makes every CQ an extended one. It leaves `comp_mask` at 0, which now holds these.
/// It is attached, and the hot loop polls it.
pub(crate) const QUICK: u32 = 0x5242_0001;
/// It is attached, and is polled [with care](crate::ibv_compat::calls::careful).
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
    pub user_indices: Mutex<user_index::Indices>,
    /// Held while libmlx5 uses its private index.
    pub lent: Mutex<()>,
    /// The program may be polling the ring by itself, so no entry is removed.
    pub keeps_entries: AtomicBool,
    pub record: *mut u32,
    /// An index of this lap in 64 bits, which the core keeps.
    pub(crate) tally: Arc<AtomicU64>,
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
    pub current: cq_ex::Current,
    pub storage: Lines,
    /// How many QPs `storage` has room for.
    pub room: usize,
    pub shadow_cq: Option<ShadowCq>,
}

/// The completions that a queue has given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Those that ringbell read.
    pub ours: u64,
    /// Those of QPs that libmlx5 drives.
    pub libmlx5: u64,
}

/// # Safety
/// The CQ is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn mark<'c>(cq: *mut sys::ibv_cq) -> &'c AtomicU32 {
    // SAFETY: the field is within every CQ of libmlx5.
    unsafe { AtomicU32::from_ptr(&raw mut (*cq.cast::<sys::ibv_cq_ex>()).comp_mask) }
}

/// Where a CQ with no tag matching has its state: in the place of that reader.
#[inline(always)]
pub(crate) fn place(cq: *mut sys::ibv_cq) -> *mut *const Cq {
    (cq.wrapping_byte_add(core::mem::offset_of!(sys::ibv_cq_ex, read_tm_info))).cast()
}

/// The pointer of the `Arc` that an attached CQ holds.
///
/// # Safety
/// The CQ is a live one of libmlx5.
pub(crate) unsafe fn state(cq: *mut sys::ibv_cq) -> Option<*const Cq> {
    // SAFETY: the mark says where the state is.
    unsafe {
        match mark(cq).load(Acquire) {
            QUICK | CAREFUL => Some(place(cq).read()),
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

    /// The state, if the hot loop may poll the CQ.
    ///
    /// # Safety
    /// As for [`of`](Self::of).
    #[inline(always)]
    pub unsafe fn of_quick<'c>(cq: *mut sys::ibv_cq) -> Option<&'c Self> {
        // SAFETY: the mark says that the state is in place.
        unsafe { (mark(cq).load(Acquire) == QUICK).then(|| Self::in_place(cq)) }
    }

    /// # Safety
    /// The CQ is attached, and has no tag matching.
    #[inline(always)]
    pub unsafe fn in_place<'c>(cq: *mut sys::ibv_cq) -> &'c Self {
        // SAFETY: such a CQ holds its state there.
        unsafe { &**place(cq) }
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

/// The ring from `index` on. Only libmlx5 arms it.
///
/// # Safety
/// The CQ is a live one of libmlx5.
pub(crate) unsafe fn ring_of(cq: *mut sys::ibv_cq, index: u32) -> Result<CompletionRing, Error> {
    // SAFETY: the CQ is live.
    let mut ring = unsafe { crate::verbs::completion::ring_of(cq, Capacity::Unchecked) }?;
    (ring.first_index, ring.uar) = (index, core::ptr::null_mut());
    Ok(ring)
}

/// Whether a CQ of any device is attached.
///
/// # Safety
/// The CQ is null or live.
pub unsafe fn is_attached(cq: *mut sys::ibv_cq) -> bool {
    // SAFETY: the CQ is null or live.
    unsafe { Cq::of_any(cq) }.is_some()
}

/// Stops removing the entries of QPs that go, as libmlx5 does once a program has asked for the ring.
///
/// # Safety
/// The CQ is live.
pub unsafe fn keep_entries(cq: *mut sys::ibv_cq) {
    // SAFETY: the CQ is live.
    unsafe { Cq::of_any(cq) }.inspect(|state| state.keeps_entries.store(true, Relaxed));
}

/// What a CQ has given since it was attached. It takes no lock, so that a program can exit in mid-poll.
///
/// # Safety
/// The CQ is live.
pub unsafe fn counts(cq: *mut sys::ibv_cq) -> Counts {
    // SAFETY: the CQ is live.
    let Some(state) = (unsafe { Cq::of_any(cq) }) else {
        return Counts::default();
    };
    let recent = state.tally.load(Acquire);
    // SAFETY: the record is as much a device's memory as ours, and lives as long as the CQ.
    let index = u32::from_be(unsafe { state.record.read_volatile() });
    let all = recent + u64::from(index.wrapping_sub(recent as u32) & MASK_24);
    Counts {
        ours: all.saturating_sub(state.passed_over.load(Relaxed)),
        libmlx5: state.by_libmlx5.load(Relaxed),
    }
}

/// Destroys any CQ by `real`. If that fails, nothing has changed.
///
/// # Safety
/// As for `ibv_destroy_cq`.
pub unsafe fn destroy(cq: *mut sys::ibv_cq, real: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the CQ is live until the call, and its state is released only if it has gone.
    unsafe {
        let (kept, errno) = (is_attached(cq).then(|| Cq::keep(cq)).flatten(), real());
        if let Some(state) = kept.filter(|_| errno == 0) {
            state.release(cq);
        }
        errno
    }
}

/// Resizes any CQ by `real`.
///
/// # Safety
/// As for `ibv_resize_cq`.
pub unsafe fn resize(cq: *mut sys::ibv_cq, real: impl FnOnce() -> c_int) -> Result<c_int, Error> {
    // SAFETY: the CQ is live. libmlx5 moves the waiting entries from the index that it is given.
    unsafe {
        // Once that is settled, no other thread attaches it in the middle of the resize.
        let taken = context::is_taken((*cq).context);
        let Some(state) = taken.then(|| decided(cq)).flatten() else {
            return Ok(real());
        };
        state.lock.hold(|| {
            let (core, _lent) = (&mut state.poller().core, locked(&state.lent));
            let private = context::of((*cq).context).probed().private_index.of(cq);
            private.store(core.index(), Relaxed);
            let errno = real();
            let ring = ring_of(cq, private.load(Relaxed))?;
            let skipped = ring.first_index.wrapping_sub(core.index());
            core.move_to(&ring)?;
            state.passed_over.fetch_add(skipped.into(), Relaxed);
            Ok(errno)
        })
    }
}
