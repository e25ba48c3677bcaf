//! Whose a completion queue is, and attaching, resizing, detaching and destroying one.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::context::{self, Undecided, call};
use super::interpreter::Interpreter;
use super::lock::Lock;
use super::srq::Srq;
use super::{all_single_threaded, careful, extended, locked, memory, user_index};
use crate::mlx5::{MASK_24, consumer_record};
use crate::queue::completion::verbs_rules::{Listing, VerbsRules};
use crate::verbs::error::matching;
use crate::verbs::handle::Lines;
use crate::verbs::{Error, sys};
use crate::{AttachError, Capacity, CompletionQueue, CompletionRing};

// libmlx5 makes every CQ an extended one. It leaves `comp_mask` at 0, which now holds these.
/// It is attached, and the hot loop polls it.
const QUICK: u32 = 0x5242_0001;
/// It is attached, and is polled [with care](careful).
const CAREFUL: u32 = 0x5242_0002;
/// As `CAREFUL`, and its state is in [`APART`].
const CAREFUL_APART: u32 = 0x5242_0003;
/// It is libmlx5's for good.
const LEFT: u32 = 0x5242_0004;
/// Nothing has polled it, and its first poll decides.
const DEFERRED: u32 = 0x5242_0005;
/// As `DEFERRED`, and it has a work queue that libmlx5 drives.
const DEFERRED_WITH_OTHERS: u32 = 0x5242_0006;

crate::shaped_table! {
    /// The states of CQs with tag matching, which have no spare place for one.
    static APART: BTreeMap<usize, Arc<Cq>> = BTreeMap::new();
}

/// Held while a CQ changes hands, since threads may race to its first use.
pub(super) fn deciding() -> impl Drop {
    crate::shaped_table!(
        static DECIDING: () = ();
    );
    DECIDING.write()
}

pub(super) struct Cq {
    pub lock: Lock,
    poller: UnsafeCell<Poller>,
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
    tally: Arc<AtomicU64>,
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

pub(super) struct Poller {
    pub core: CompletionQueue<'static>,
    pub current: extended::Current,
    pub storage: Lines,
    /// How many QPs `storage` has room for.
    pub room: usize,
    pub interpreter: Option<Interpreter>,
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
unsafe fn mark<'c>(cq: *mut sys::ibv_cq) -> &'c AtomicU32 {
    // SAFETY: the field is within every CQ of libmlx5.
    unsafe { AtomicU32::from_ptr(&raw mut (*cq.cast::<sys::ibv_cq_ex>()).comp_mask) }
}

/// Where a CQ with no tag matching has its state: in the place of that reader.
#[inline(always)]
fn place(cq: *mut sys::ibv_cq) -> *mut *const Cq {
    (cq.wrapping_byte_add(core::mem::offset_of!(sys::ibv_cq_ex, read_tm_info))).cast()
}

/// The pointer of the `Arc` that an attached CQ holds.
///
/// # Safety
/// The CQ is a live one of libmlx5.
unsafe fn state(cq: *mut sys::ibv_cq) -> Option<*const Cq> {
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
    unsafe fn release(self: Arc<Self>, cq: *mut sys::ibv_cq) {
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
pub(super) unsafe fn ring_of(cq: *mut sys::ibv_cq, index: u32) -> Result<CompletionRing, Error> {
    // SAFETY: the CQ is live.
    let mut ring = unsafe { crate::verbs::completion::ring_of(cq, Capacity::Unchecked) }?;
    (ring.first_index, ring.uar) = (index, core::ptr::null_mut());
    Ok(ring)
}

/// Why libmlx5 polls a CQ faster, if it does.
///
/// # Safety
/// The CQ is a live one of libmlx5, and is not attached.
pub unsafe fn obstacle(cq: *mut sys::ibv_cq) -> Option<&'static str> {
    // SAFETY: libmlx5 makes every CQ an extended one.
    careful::has_extras(unsafe { &*cq.cast() })
        .then_some("it reports tag matching, VLANs, flow tags or wall-clock times")
}

/// Has the first poll of a new CQ decide whose it is. Until then libmlx5 is not polling it, so it can
/// be attached whatever other threads do.
///
/// # Safety
/// The CQ is a new one of a context that has been taken.
pub unsafe fn defer(cq: *mut sys::ibv_cq) {
    let extended = cq.cast::<sys::ibv_cq_ex>();
    // SAFETY: nothing else uses the CQ yet, and its `wr_id` means nothing before a poll.
    unsafe {
        (*extended).wr_id = core::mem::transmute::<StartPoll, u64>((*extended).start_poll);
        (*extended).start_poll = (*extended).start_poll.and(Some(first_start_poll));
        mark(cq).store(DEFERRED, Release);
    }
}

type StartPoll =
    Option<unsafe extern "C" fn(*mut sys::ibv_cq_ex, *mut sys::ibv_poll_cq_attr) -> c_int>;

/// libmlx5's `start_poll`.
///
/// # Safety
/// The CQ is a live one of libmlx5 and is not attached, and the caller holds [`deciding`].
unsafe fn stock_start_poll(cq: *mut sys::ibv_cq) -> StartPoll {
    let extended = cq.cast::<sys::ibv_cq_ex>();
    // SAFETY: the mark says whether `defer` has put the call away.
    unsafe {
        match mark(cq).load(Relaxed) {
            DEFERRED | DEFERRED_WITH_OTHERS => {
                core::mem::transmute::<u64, StartPoll>((*extended).wr_id)
            }
            _ => (*extended).start_poll,
        }
    }
}

/// # Safety
/// As for `ibv_start_poll`, on a CQ that was [deferred](defer).
unsafe extern "C" fn first_start_poll(
    cq: *mut sys::ibv_cq_ex,
    attributes: *mut sys::ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: the CQ is libmlx5's, and has its lasting calls once no thread is deciding.
    unsafe {
        decided(cq.cast());
        drop(deciding());
        call!((*cq).start_poll, cq, attributes)
    }
}

/// Says that a work queue that libmlx5 drives completes on a CQ.
///
/// # Safety
/// The CQ is null, or a live one of libmlx5.
pub unsafe fn note_other_queue(cq: *mut sys::ibv_cq) {
    if !cq.is_null() {
        // SAFETY: the CQ is libmlx5's.
        let mark = unsafe { mark(cq) };
        let _decided = mark.compare_exchange(DEFERRED, DEFERRED_WITH_OTHERS, Relaxed, Relaxed);
    }
}

/// Whether a deferred CQ has had [such a queue](note_other_queue).
///
/// # Safety
/// The CQ is a live one of libmlx5.
pub unsafe fn has_other_queues(cq: *mut sys::ibv_cq) -> bool {
    // SAFETY: the CQ is libmlx5's.
    unsafe { mark(cq) }.load(Relaxed) == DEFERRED_WITH_OTHERS
}

/// The state of a CQ that is about to be used, once its owner is settled.
///
/// # Safety
/// The CQ is a live one of a context that has been taken.
pub(super) unsafe fn decided<'c>(cq: *mut sys::ibv_cq) -> Option<&'c Cq> {
    // SAFETY: the CQ is libmlx5's, and libmlx5 is not polling one that is deferred.
    unsafe {
        let mark = mark(cq).load(Acquire);
        if matches!(mark, DEFERRED | DEFERRED_WITH_OTHERS) {
            match context::of((*cq).context).decide {
                Some(decide) => decide(Undecided::Cq(cq)),
                None if mark == DEFERRED && attach_unless_left(cq) => {}
                None => leave(cq),
            }
        }
        Cq::of(cq)
    }
}

/// Takes over polling, unless that has been done.
///
/// # Safety
/// The CQ is live. Unless it is [deferred](defer), nothing else uses it during the call.
pub unsafe fn attach(cq: *mut sys::ibv_cq, single_threaded: bool) -> Result<(), Error> {
    // SAFETY: the CQ keeps its context open, and `take` shows that both are libmlx5's.
    unsafe {
        context::take((*cq).context, None)?;
        context::prepare((*cq).context)?;
        let _deciding = deciding();
        attach_now(cq, single_threaded)
    }
}

/// Attaches a CQ unless it is better off with libmlx5, and says whether it is attached now.
///
/// # Safety
/// As for [`attach`], and the context has been taken.
pub unsafe fn attach_unless_left(cq: *mut sys::ibv_cq) -> bool {
    // SAFETY: the CQ is libmlx5's, and cannot change hands while it is looked at.
    unsafe {
        let (is_prepared, _deciding) = (context::prepare((*cq).context).is_ok(), deciding());
        state(cq).is_some()
            || is_prepared
                && mark(cq).load(Relaxed) != LEFT
                && obstacle(cq).is_none()
                && attach_now(cq, all_single_threaded()).is_ok()
    }
}

/// # Safety
/// As for [`attach`]. The context is prepared, and the caller holds [`deciding`].
unsafe fn attach_now(cq: *mut sys::ibv_cq, single_threaded: bool) -> Result<(), Error> {
    // SAFETY: the ring is as libmlx5 described it. The storage and the tally are kept with the core,
    // and the context outlives its CQ.
    unsafe {
        if state(cq).is_some() {
            return Ok(());
        }
        let (context, calls) = (context::of((*cq).context), cq.cast::<sys::ibv_cq_ex>());
        let ring = ring_of(cq, context.trials().private_index.of(cq).load(Relaxed))?;
        // Arming goes by the record, which libmlx5 leaves behind in a resize. A program that polls the
        // ring by itself has it ahead.
        let recorded = u32::from_be(ring.record.read_volatile());
        if ring.first_index.wrapping_sub(recorded) & MASK_24 < 1 << 16 {
            ring.record
                .write_volatile(consumer_record(ring.first_index));
        }
        let rules = VerbsRules {
            copy: memory::deliver,
            device: (*cq).context.expose_provenance(),
            null_key: context.trials().null_key,
            stopped: false,
        };
        let (room, first) = (8, u64::from(ring.first_index));
        let (storage, tally) = (
            Lines::new(CompletionRing::lines(room)),
            Arc::new(first.into()),
        );
        let regions = &context.no_regions;
        let poller = Poller {
            core: CompletionQueue::resume(
                &ring,
                rules,
                Arc::as_ptr(&tally),
                regions,
                storage.lend(),
            )?,
            current: Default::default(),
            storage,
            room,
            interpreter: None,
        };
        let (stock, user_indices) = (
            sys::ibv_cq_ex {
                start_poll: stock_start_poll(cq),
                ..calls.read()
            },
            user_index::replace(cq, Default::default()),
        );
        let kind = match careful::has_extras(&stock) || !user_indices.is_empty() {
            _ if stock.read_tm_info.is_some() => CAREFUL_APART,
            true => CAREFUL,
            false => QUICK,
        };
        let state = Arc::new(Cq {
            lock: Lock::new(!single_threaded),
            poller: UnsafeCell::new(poller),
            arrivals: Mutex::default(),
            sharers: Mutex::default(),
            user_indices: user_indices.into(),
            lent: Mutex::default(),
            keeps_entries: false.into(),
            record: ring.record,
            tally,
            passed_over: first.into(),
            by_libmlx5: 0.into(),
            stock,
        });
        if kind == CAREFUL_APART {
            APART.write().insert(cq.addr(), state);
            extended::install_readers::<false>(calls);
        } else {
            place(cq).write(Arc::into_raw(state));
            extended::install_readers::<true>(calls);
        }
        mark(cq).store(kind, Release);
        match kind {
            QUICK => extended::install(calls),
            _ => careful::install(calls),
        }
    }
    Ok(())
}

/// Has an attached CQ polled [with care](careful) from now on.
///
/// # Safety
/// The CQ is attached.
pub(super) unsafe fn make_careful(cq: *mut sys::ibv_cq) {
    // SAFETY: the CQ is attached, and a poll may go on through either set of calls.
    unsafe {
        let deciding = deciding();
        if (mark(cq).compare_exchange(QUICK, CAREFUL, Release, Relaxed)).is_ok() {
            careful::install(cq.cast());
            drop(deciding);
            // Another thread may be in the hot loop.
            let lock = &Cq::in_place(cq).lock;
            if lock.is_needed() && lock.take_patiently() {
                lock.release();
            }
        }
    }
}

/// Leaves a CQ to libmlx5 for good, unless it is attached.
///
/// # Safety
/// The CQ is a live one of a context that has been taken.
pub unsafe fn leave(cq: *mut sys::ibv_cq) {
    let _deciding = deciding();
    // SAFETY: the CQ is libmlx5's, and cannot change hands meanwhile.
    unsafe {
        if state(cq).is_none() {
            (*cq.cast::<sys::ibv_cq_ex>()).start_poll = stock_start_poll(cq);
            mark(cq).store(LEFT, Release);
        }
    }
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

/// Gives an attached CQ back to libmlx5, with the entries that have not been polled.
///
/// # Safety
/// The CQ is live, and nothing else uses it during the call.
pub unsafe fn detach(cq: *mut sys::ibv_cq) -> Result<(), Error> {
    // SAFETY: nothing else uses the CQ, which gets its calls back and gives up its state.
    unsafe {
        let kept = is_attached(cq).then(|| Cq::keep(cq)).flatten();
        let kept = kept.ok_or(AttachError::NotAttached)?;
        matching(
            Arc::strong_count(&kept) == 2 && locked(&kept.sharers).is_empty(),
            "the CQ still has attached QPs: detach or destroy them first",
        )?;
        let private = context::of((*cq).context).trials().private_index.of(cq);
        private.store(kept.poller().core.index(), Relaxed);
        let deciding = deciding();
        user_index::replace(cq, core::mem::take(&mut locked(&kept.user_indices)));
        mark(cq).store(0, Release);
        let (first, all) = (
            core::mem::offset_of!(sys::ibv_cq_ex, start_poll),
            size_of_val(&kept.stock),
        );
        let stock = (&raw const kept.stock).cast::<u8>();
        (cq.cast::<u8>().add(first)).copy_from_nonoverlapping(stock.add(first), all - first);
        drop(deciding);
        kept.release(cq);
    }
    Ok(())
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
            let private = context::of((*cq).context).trials().private_index.of(cq);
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
