//! `ibv_poll_cq` and `ibv_req_notify_cq`.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use crate::ibv_compat::calls::careful;
use crate::ibv_compat::errors::errno_of;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::cq::{Cq, Poller};
use crate::ibv_compat::objects::wc::{describe, succeed};
use crate::ibv_compat::stock::call;
use crate::mlx5::consumer_index;
use crate::verbs::handle::locked;
use crate::verbs::sys::*;

/// Fills up to `max` completions, and stops early at an entry that is not ringbell's.
///
/// # Safety
/// `out` has room for `max`.
#[inline(always)]
unsafe fn poll_own(poller: &mut Poller, max: usize, mut out: *mut ibv_wc) -> usize {
    poller.core.poll_with(
        max,
        &poller.null_key,
        #[inline(always)]
        // SAFETY: the caller has room for `max`, and the poll delivers no more.
        |outcome| unsafe {
            describe(out, outcome);
            out = out.add(1);
        },
    )
}

/// # Safety
/// As for `ibv_poll_cq`, on a context that has been taken.
pub(crate) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, max: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the caller gives a live CQ and room for `max`. Each callee releases the lock.
    unsafe {
        if !Cq::is_quick(cq) {
            return poll_otherwise(cq, max, out);
        }
        let state = Cq::in_place(cq);
        if !state.lock.try_take() {
            return poll_contended(state, max, out);
        }
        if state.poller().core.seems_empty() {
            state.lock.release();
            return 0;
        }
        match max {
            1 => poll_one(state, out),
            _ => poll_locked(state, max, out),
        }
    }
}

/// # Safety
/// `out` has room for `max`.
#[cold]
#[inline(never)]
unsafe extern "C" fn poll_contended(state: &Cq, max: c_int, out: *mut ibv_wc) -> c_int {
    state.lock.take();
    // SAFETY: the lock has just been taken, and `out` has room for `max`.
    unsafe { poll_locked(state, max, out) }
}

/// # Safety
/// The caller holds the lock, which this releases, and `out` is writable.
#[inline(never)]
unsafe extern "C" fn poll_one(state: &Cq, out: *mut ibv_wc) -> c_int {
    // SAFETY: the lock is held, and `out` has room for the one completion.
    unsafe {
        if !state.poller().core.poll_usual(
            #[inline(always)]
            |done| succeed(out, &done),
        ) {
            return poll_one_slowly(state, out);
        }
    }
    state.lock.release();
    1
}

/// Apart, so that [`poll_one`] need not move its arguments.
///
/// # Safety
/// The caller holds the lock, which this releases, and `out` is writable.
#[inline(never)]
unsafe extern "C" fn poll_one_slowly(state: &Cq, out: *mut ibv_wc) -> c_int {
    // SAFETY: the lock is held, and `out` has room for the one completion.
    unsafe {
        let poller = state.poller();
        if !poller.core.poll_less_usual(
            &poller.null_key,
            #[inline(always)]
            |done| succeed(out, &done),
        ) {
            return poll_locked(state, 1, out);
        }
    }
    state.lock.release();
    1
}

/// # Safety
/// The caller holds the lock, which this releases, and `out` has room for `max`.
#[inline(never)]
unsafe extern "C" fn poll_locked(state: &Cq, max: c_int, out: *mut ibv_wc) -> c_int {
    let max = max.max(0) as usize;
    // SAFETY: the lock is held, and the caller has room for `max`.
    unsafe {
        let filled = poll_own(state.poller(), max, out);
        if filled != max && state.poller().core.has_stopped() {
            return poll_among_foreign_cqes(state, max, out, filled);
        }
        state.lock.release();
        filled as c_int
    }
}

/// # Safety
/// The caller holds the lock, which this releases, and `out` has room for `max`, of which `filled`
/// are used.
#[cold]
#[inline(never)]
unsafe fn poll_among_foreign_cqes(
    state: &Cq,
    max: usize,
    out: *mut ibv_wc,
    mut filled: usize,
) -> c_int {
    let mut refusal = 0;
    // SAFETY: the lock is held, and no completion past `max` is written.
    unsafe {
        while filled != max && state.poller().core.has_stopped() {
            match state.meet_foreign_cqe(out.add(filled), false) {
                Ok(made) => filled += usize::from(made),
                Err(error) => {
                    refusal = errno_of(&error);
                    break;
                }
            }
            filled += poll_own(state.poller(), max - filled, out.add(filled));
        }
    }
    state.lock.release();
    if filled == 0 {
        -refusal
    } else {
        filled as c_int
    }
}

/// # Safety
/// As for `ibv_poll_cq`, on a context that has been taken.
#[inline(never)]
unsafe extern "C" fn poll_otherwise(cq: *mut ibv_cq, max: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the CQ is libmlx5's, and the caller has room for `max`.
    unsafe {
        match Cq::decided(cq) {
            Some(state) => careful::poll(state, max, out),
            None => call!(context::of((*cq).context).stock.poll_cq, cq, max, out),
        }
    }
}

/// libmlx5 does the arming, since it alone sees the events and so knows their sequence number.
///
/// # Safety
/// The CQ is a live one of a context that has been taken.
pub(crate) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the caller gives a live CQ. Its record holds the index, with no need of the lock.
    unsafe {
        let context = context::of((*cq).context);
        let _lent = Cq::of(cq).map(|state| {
            let lent = locked(&state.lent);
            let index = consumer_index(state.record.read_volatile());
            context.probed().private_index.of(cq).store(index, Relaxed);
            lent
        });
        call!(context.stock.req_notify_cq, cq, solicited_only)
    }
}
