//! The calls of an extended CQ: `ibv_start_poll`, `ibv_next_poll`, `ibv_end_poll` and the readers.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Release;

use crate::arch::rarely;
use crate::ibv_compat::errors::errno_of;
use crate::ibv_compat::objects::cq::Cq;
use crate::verbs::sys::*;

/// # Safety
/// As for `ibv_start_poll`. The CQ has its state [in place](Cq::in_place), and `LOCKED` says whether
/// that needs its lock.
unsafe extern "C" fn start_poll<const LOCKED: bool>(
    cq: *mut ibv_cq_ex,
    attributes: *mut ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: only an attached CQ has this call. The lock is held until `end_poll`, or a failure.
    unsafe {
        let state = Cq::in_place(cq.cast());
        if (*attributes).comp_mask != 0 {
            rarely();
            return libc::EINVAL;
        }
        if LOCKED && !state.lock.try_take() {
            return start_contended(cq);
        }
        if state.poller().core.seems_empty() {
            if LOCKED {
                state.lock.release();
            }
            return libc::ENOENT;
        }
        advance::<true>(cq)
    }
}

/// # Safety
/// The CQ has its state [in place](Cq::in_place).
#[cold]
#[inline(never)]
unsafe extern "C" fn start_contended(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the state is in place, and the lock is taken before the poller is used.
    unsafe {
        Cq::in_place(cq.cast()).lock.take();
        advance::<true>(cq)
    }
}

/// Makes the next completion the current one. If there is none, a `FIRST` call releases the lock.
///
/// # Safety
/// The CQ has its state [in place](Cq::in_place), and the caller holds its lock.
#[inline(never)]
unsafe extern "C" fn advance<const FIRST: bool>(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the state is in place, and the lock is held.
    unsafe {
        let poller = Cq::in_place(cq.cast()).poller();
        let found = poller.core.poll_usual(
            #[inline(always)]
            |done| poller.current.set(cq, done),
        );
        if found {
            0
        } else {
            advance_less_usually(cq, FIRST)
        }
    }
}

/// # Safety
/// The CQ has its state [in place](Cq::in_place), and the caller holds its lock.
#[inline(never)]
unsafe extern "C" fn advance_less_usually(cq: *mut ibv_cq_ex, first: bool) -> c_int {
    // SAFETY: the state is in place, and the lock is held.
    unsafe {
        let poller = Cq::in_place(cq.cast()).poller();
        let found = poller.core.poll_less_usual(
            &poller.null_key,
            #[inline(always)]
            |done| poller.current.set(cq, done),
        );
        if found { 0 } else { advance_slowly(cq, first) }
    }
}

/// # Safety
/// The CQ has its state [in place](Cq::in_place), and the caller holds its lock.
#[inline(never)]
unsafe extern "C" fn advance_slowly(cq: *mut ibv_cq_ex, first: bool) -> c_int {
    // SAFETY: the state is in place, the lock is held, and `theirs` is writable.
    unsafe {
        let state = Cq::in_place(cq.cast());
        let refusal = loop {
            let poller = state.poller();
            let current = &mut poller.current;
            let found = poller.core.poll_with(
                1,
                &poller.null_key,
                #[inline(always)]
                |outcome| current.set_outcome(cq, outcome),
            );
            if found == 1 {
                return 0;
            }
            if !poller.core.has_stopped() {
                break libc::ENOENT;
            }
            let mut theirs = ibv_wc::default();
            match state.meet_foreign_cqe(&mut theirs, true) {
                Ok(true) => {
                    state.poller().current.set_other(cq, theirs);
                    return 0;
                }
                Ok(false) => {}
                Err(error) => break errno_of(&error),
            }
        };
        if first {
            state.lock.release();
        }
        refusal
    }
}

/// The state of an attached CQ. `IN_PLACE` says that it is [in place](Cq::in_place).
///
/// # Safety
/// The CQ is attached.
#[inline(always)]
pub(crate) unsafe fn state<'c, const IN_PLACE: bool>(cq: *mut ibv_cq_ex) -> &'c Cq {
    // SAFETY: the CQ is attached.
    unsafe {
        match IN_PLACE {
            true => Cq::in_place(cq.cast()),
            false => Cq::of(cq.cast()).expect("only an attached CQ has this call"),
        }
    }
}

/// # Safety
/// The CQ is attached, and a poll of it has begun.
unsafe extern "C" fn end_poll<const IN_PLACE: bool>(cq: *mut ibv_cq_ex) {
    // SAFETY: the CQ is attached.
    unsafe { state::<IN_PLACE>(cq) }.lock.release();
}

/// Replaces the usual readers that libmlx5 gave a CQ, and `end_poll`.
///
/// # Safety
/// The CQ has its state, and no poll of it is under way.
pub(crate) unsafe fn install_readers<const IN_PLACE: bool>(cq: *mut ibv_cq_ex) {
    macro_rules! readers {
        ($($name:ident -> $type:ty: |$poller:ident| $value:expr,)*) => {$(
            /// # Safety
            /// The CQ is attached, and a poll of it has a current completion.
            unsafe extern "C" fn $name<const IN_PLACE: bool>(cq: *mut ibv_cq_ex) -> $type {
                // SAFETY: a poll holds the lock. A union's members here are all integers.
                unsafe {
                    let $poller = &state::<IN_PLACE>(cq).poller().current;
                    $value
                }
            }
            // SAFETY: the caller gives a live CQ.
            unsafe { (*cq).$name = (*cq).$name.and(Some($name::<IN_PLACE>)) };
        )*};
    }
    readers! {
        read_opcode -> ibv_wc_opcode: |it| it.decode().opcode,
        read_vendor_err -> u32: |it| it.decode().vendor_err,
        read_byte_len -> u32: |it| it.decode().byte_len,
        read_imm_data -> u32: |it| it.decode().__bindgen_anon_1.imm_data,
        read_qp_num -> u32: |it| it.decode().qp_num,
        read_src_qp -> u32: |it| it.decode().src_qp,
        read_wc_flags -> u32: |it| it.flags(),
        read_slid -> u32: |it| it.decode().slid.into(),
        read_sl -> u8: |it| it.decode().sl,
        read_dlid_path_bits -> u8: |it| it.decode().dlid_path_bits,
        read_completion_ts -> u64: |it| it.timestamp(),
    }
    // SAFETY: the caller gives a live CQ.
    unsafe { (*cq).end_poll = (*cq).end_poll.and(Some(end_poll::<IN_PLACE>)) };
}

/// Replaces the calls that start and advance a poll, if the CQ has them.
///
/// # Safety
/// The CQ has its state in place, and its readers.
pub(crate) unsafe fn install(cq: *mut ibv_cq_ex) {
    // SAFETY: the CQ is live. A thread that sees the first call sees the others.
    unsafe {
        (*cq).next_poll = (*cq).next_poll.and(Some(advance::<false>));
        core::sync::atomic::fence(Release);
        (*cq).start_poll =
            (*cq)
                .start_poll
                .and(Some(match Cq::in_place(cq.cast()).lock.is_needed() {
                    true => start_poll::<true>,
                    false => start_poll::<false>,
                }));
    }
}
