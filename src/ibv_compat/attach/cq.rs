//! Whose a completion queue is: deferring that choice, attaching, leaving or detaching the queue,
//! and following a resize or its destruction.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use crate::error::AttachError;
use crate::ibv_compat::calls::{careful, cq_ex};
use crate::ibv_compat::environment::all_single_threaded;
use crate::ibv_compat::libmlx5_layout::{cq_mark, cq_spare};
use crate::ibv_compat::lock::Lock;
use crate::ibv_compat::objects::core_cq::VerbsRules;
use crate::ibv_compat::objects::cq::{
    APART, CAREFUL, CAREFUL_APART, Cq, DEFERRED, DEFERRED_WITH_OTHERS, LEFT, Poller, QUICK,
    deciding, state,
};
use crate::ibv_compat::objects::memory::NullKey;
use crate::ibv_compat::objects::{context, user_index};
use crate::ibv_compat::stock::{call, cq_ring};
use crate::mlx5::{MASK_24, consumer_index, consumer_record};
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::ring::CompletionRing;
use crate::verbs::error::{Error, ensure_match};
use crate::verbs::handle::{Lines, locked};
use crate::verbs::sys;

/// Whether an extended CQ that is created so takes no lock.
pub fn is_single_threaded(request: &sys::ibv_cq_init_attr_ex) -> bool {
    request.comp_mask & sys::IBV_CQ_INIT_ATTR_MASK_FLAGS != 0
        && request.flags & sys::IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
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
pub unsafe fn defer(cq: *mut sys::ibv_cq, single_threaded: bool) {
    let extended = cq.cast::<sys::ibv_cq_ex>();
    // SAFETY: nothing else uses the CQ yet, and its `status` and `wr_id` mean nothing before a poll.
    unsafe {
        (*extended).status = single_threaded.into();
        (*extended).wr_id = core::mem::transmute::<StartPoll, u64>((*extended).start_poll);
        (*extended).start_poll = (*extended).start_poll.and(Some(first_start_poll));
        cq_mark(cq).store(DEFERRED, Release);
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
        match cq_mark(cq).load(Relaxed) {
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
        Cq::decided(cq.cast());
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
        let mark = unsafe { cq_mark(cq) };
        let _decided = mark.compare_exchange(DEFERRED, DEFERRED_WITH_OTHERS, Relaxed, Relaxed);
    }
}

/// Whether a deferred CQ has had [such a queue](note_other_queue).
///
/// # Safety
/// The CQ is a live one of libmlx5.
pub unsafe fn has_other_queues(cq: *mut sys::ibv_cq) -> bool {
    // SAFETY: the CQ is libmlx5's.
    unsafe { cq_mark(cq) }.load(Relaxed) == DEFERRED_WITH_OTHERS
}

/// Attaches a deferred CQ at its first use, unless libmlx5 serves it better.
///
/// # Safety
/// The CQ is a live one of a context that has been taken, and was [deferred](defer).
pub(crate) unsafe fn decide_by_default(cq: *mut sys::ibv_cq) {
    // SAFETY: the CQ is libmlx5's, and libmlx5 is not polling one that is deferred.
    unsafe {
        if has_other_queues(cq) || !attach_unless_left(cq) {
            leave(cq);
        }
    }
}

/// Takes over polling, unless that has been done.
///
/// # Safety
/// The CQ is a live one of a context that has been taken. Unless it is [deferred](defer), nothing
/// else uses it during the call.
pub unsafe fn attach(cq: *mut sys::ibv_cq, single_threaded: bool) -> Result<(), Error> {
    // SAFETY: the CQ keeps its context open, and the lock keeps it from changing hands meanwhile.
    unsafe {
        context::prepare((*cq).context)?;
        let _deciding = deciding();
        attach_now(cq, single_threaded)
    }
}

/// Attaches a CQ unless it is better off with libmlx5, and says whether it is attached now.
///
/// # Safety
/// As for [`attach`].
pub unsafe fn attach_unless_left(cq: *mut sys::ibv_cq) -> bool {
    // SAFETY: the CQ is libmlx5's, and cannot change hands while it is looked at.
    unsafe {
        let (is_prepared, _deciding) = (context::prepare((*cq).context).is_ok(), deciding());
        let mark = cq_mark(cq).load(Relaxed);
        let single_threaded = matches!(mark, DEFERRED | DEFERRED_WITH_OTHERS)
            && (*cq.cast::<sys::ibv_cq_ex>()).status != 0;
        state(cq).is_some()
            || is_prepared
                && mark != LEFT
                && obstacle(cq).is_none()
                && attach_now(cq, single_threaded || all_single_threaded()).is_ok()
    }
}

/// # Safety
/// As for [`attach`]. The context is prepared, and the caller holds [`deciding`].
unsafe fn attach_now(cq: *mut sys::ibv_cq, single_threaded: bool) -> Result<(), Error> {
    // SAFETY: the ring is as libmlx5 described it. The storage and the rules are kept with the core,
    // and the context outlives its CQ.
    unsafe {
        if state(cq).is_some() {
            return Ok(());
        }
        let (context, calls) = (context::of((*cq).context), cq.cast::<sys::ibv_cq_ex>());
        let ring = cq_ring(cq, context.probed().private_index.of(cq).load(Relaxed))?;
        // Arming goes by the record, which libmlx5 leaves behind in a resize. A program that polls the
        // ring by itself has it ahead.
        let recorded = consumer_index(ring.record.read_volatile());
        if ring.first_index.wrapping_sub(recorded) & MASK_24 < 1 << 16 {
            ring.record
                .write_volatile(consumer_record(ring.first_index));
        }
        let (room, first) = (8, u64::from(ring.first_index));
        let rules = Arc::new(VerbsRules {
            device: (*cq).context.expose_provenance(),
            null_key: context.probed().null_key,
            recent_index: first.into(),
        });
        let storage = Lines::new(CompletionRing::lines(room));
        let poller = Poller {
            core: CompletionQueue::resume(&ring, &rules, &context.no_regions, storage.lend())?,
            null_key: NullKey::new(rules.null_key),
            current: Default::default(),
            storage,
            room,
            shadow_cq: None,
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
            rules,
            passed_over: first.into(),
            by_libmlx5: 0.into(),
            stock,
        });
        if kind == CAREFUL_APART {
            APART.write().insert(cq.addr(), state);
            cq_ex::install_readers::<false>(calls);
        } else {
            cq_spare::<Cq>(cq).write(Arc::into_raw(state));
            cq_ex::install_readers::<true>(calls);
        }
        cq_mark(cq).store(kind, Release);
        match kind {
            QUICK => cq_ex::install(calls),
            _ => careful::install(calls),
        }
    }
    Ok(())
}

/// Has an attached CQ polled [with care](careful) from now on.
///
/// # Safety
/// The CQ is attached.
pub(crate) unsafe fn make_careful(cq: *mut sys::ibv_cq) {
    // SAFETY: the CQ is attached, and a poll may go on through either set of calls.
    unsafe {
        let deciding = deciding();
        if (cq_mark(cq).compare_exchange(QUICK, CAREFUL, Release, Relaxed)).is_ok() {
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
            cq_mark(cq).store(LEFT, Release);
        }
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
        ensure_match(
            Arc::strong_count(&kept) == 2 && locked(&kept.sharers).is_empty(),
            "the CQ still has attached QPs: detach or destroy them first",
        )?;
        let private = context::of((*cq).context).probed().private_index.of(cq);
        private.store(kept.poller().core.index(), Relaxed);
        let deciding = deciding();
        user_index::replace(cq, core::mem::take(&mut locked(&kept.user_indices)));
        cq_mark(cq).store(0, Release);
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

/// The completions that a queue has given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Those that ringbell read.
    pub ours: u64,
    /// Those of QPs that libmlx5 drives.
    pub libmlx5: u64,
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
    let recent = state.rules.recent_index.load(Acquire);
    // SAFETY: the record is as much a device's memory as ours, and lives as long as the CQ.
    let index = consumer_index(unsafe { state.record.read_volatile() });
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
        let Some(state) = taken.then(|| Cq::decided(cq)).flatten() else {
            return Ok(real());
        };
        state.lock.hold(|| {
            let (core, _lent) = (&mut state.poller().core, locked(&state.lent));
            let private = context::of((*cq).context).probed().private_index.of(cq);
            private.store(core.index(), Relaxed);
            let errno = real();
            let ring = cq_ring(cq, private.load(Relaxed))?;
            let skipped = ring.first_index.wrapping_sub(core.index());
            core.move_to(&ring)?;
            state.passed_over.fetch_add(skipped.into(), Relaxed);
            Ok(errno)
        })
    }
}
