//! Polling that looks at each entry before the hot loop does.
//!
//! Two kinds of CQ need it. On one with raw Ethernet queues, a flow tag may look like the number of a
//! QP of ours. One with *extras* reports what only libmlx5's readers know.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Release;

use crate::ibv_compat::calls::cq_ex::state;
use crate::ibv_compat::errors::errno_of;
use crate::ibv_compat::objects::cq::Cq;
use crate::ibv_compat::objects::wc::describe;
use crate::ibv_compat::stock::call;
use crate::mlx5::cqe::opcode;
use crate::queue::cq::outcome::Outcome;
use crate::verbs::error::Error;
use crate::verbs::sys::*;

/// Whether a CQ with these calls reports tag matching, VLANs, flow tags or wall-clock times.
pub(crate) fn has_extras(calls: &ibv_cq_ex) -> bool {
    calls.read_tm_info.is_some()
        || calls.read_cvlan.is_some()
        || calls.read_flow_tag.is_some()
        || calls.read_completion_wallclock_ns.is_some()
}

enum Found {
    Nothing,
    Ours(Outcome),
    /// It is in the caller's completion.
    Theirs,
}

/// Takes entries until one makes a completion.
///
/// # Safety
/// The caller holds the lock, and `theirs` is writable.
unsafe fn next(state: &Cq, theirs: *mut ibv_wc, extended: bool) -> Result<Found, Error> {
    // SAFETY: the lock is held, and each entry that is handed over is the next one.
    unsafe {
        while let Some(entry) = state.poller().core.peek(0) {
            let made = if state.goes_by_user_index(&entry.fields()) {
                state.hand_over(entry, theirs, extended)?
            } else {
                if extended && has_extras(&state.stock) {
                    // For such an entry libmlx5 frees nothing, and yet its readers turn to it.
                    (state.shadow_cq(&mut state.poller().shadow_cq, entry)?)
                        .read_extended(entry.recast(opcode::RESIZE_CQ));
                }
                // Under verbs each entry of ours has an outcome, so this takes no other.
                let mut ours = None;
                state.poller().core.poll(1, |outcome| ours = Some(outcome));
                if let Some(outcome) = ours {
                    return Ok(Found::Ours(outcome));
                }
                state.meet_foreign_cqe(theirs, extended)?
            };
            if made {
                return Ok(Found::Theirs);
            }
        }
    }
    Ok(Found::Nothing)
}

/// # Safety
/// `out` has room for `max`, and this thread does not hold the lock.
pub(crate) unsafe fn poll(state: &Cq, max: c_int, out: *mut ibv_wc) -> c_int {
    state.lock.hold(|| {
        for filled in 0..max {
            // SAFETY: the lock is held, and the caller has room for `max`.
            unsafe {
                let out = out.add(filled as usize);
                match next(state, out, false) {
                    Ok(Found::Ours(outcome)) => describe(out, outcome),
                    Ok(Found::Theirs) => {}
                    Err(error) if filled == 0 => return -errno_of(&error),
                    Ok(Found::Nothing) | Err(_) => return filled,
                }
            }
        }
        max.max(0)
    })
}

/// # Safety
/// As for `ibv_start_poll`, on an attached CQ.
unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attributes: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the CQ is attached. The lock is held until `end_poll`, or a failure.
    unsafe {
        if (*attributes).comp_mask != 0 {
            return libc::EINVAL;
        }
        let lock = &state::<false>(cq).lock;
        lock.take();
        let errno = next_poll(cq);
        if errno != 0 {
            lock.release();
        }
        errno
    }
}

/// # Safety
/// As for `ibv_next_poll`, on an attached CQ.
unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    let mut theirs = ibv_wc::default();
    // SAFETY: the CQ is attached, and `start_poll` took the lock.
    unsafe {
        let state = state::<false>(cq);
        match next(state, &mut theirs, true) {
            Ok(Found::Ours(outcome)) => state.poller().current.set_outcome(cq, outcome),
            Ok(Found::Theirs) => state.poller().current.set_other(cq, theirs),
            Ok(Found::Nothing) => return libc::ENOENT,
            Err(error) => return errno_of(&error),
        }
    }
    0
}

/// Replaces the extras of a CQ, and the calls that start and advance a poll.
///
/// # Safety
/// The CQ has its state, and its usual readers.
pub(crate) unsafe fn install(cq: *mut ibv_cq_ex) {
    macro_rules! extras {
        ($($name:ident($($argument:ident: $type:ty)?) -> $result:ty;)*) => {$(
            /// # Safety
            /// The CQ is attached, and a poll of it has a current completion.
            unsafe extern "C" fn $name(cq: *mut ibv_cq_ex $(, $argument: $type)?) -> $result {
                // SAFETY: a reader is called during a poll, so the lock is held, and the shadow CQ
                // has seen the current entry. It has the readers that the CQ had.
                unsafe {
                    let shadow_cq = state::<false>(cq).poller().shadow_cq.as_ref();
                    let shadow = shadow_cq.expect("a poll has begun").as_extended();
                    call!((*shadow).$name, shadow $(, $argument)?)
                }
            }
            // SAFETY: the CQ is live. One without this reader may keep its state in that place.
            unsafe {
                if state::<false>(cq).stock.$name.is_some() {
                    (*cq).$name = Some($name);
                }
            }
        )*};
    }
    extras! {
        read_cvlan() -> u16;
        read_flow_tag() -> u32;
        read_tm_info(info: *mut ibv_wc_tm_info) -> ();
        read_completion_wallclock_ns() -> u64;
    }
    // SAFETY: the CQ is live. A thread that sees the first call sees the others.
    unsafe {
        (*cq).next_poll = (*cq).next_poll.and(Some(next_poll));
        core::sync::atomic::fence(Release);
        (*cq).start_poll = (*cq).start_poll.and(Some(start_poll));
    }
}
