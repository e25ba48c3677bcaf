//! The calls of an extended CQ.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Release;

use crate::arch::rarely;
use crate::ibv_compat::calls::poll_cq::{report, succeed};
use crate::ibv_compat::errno_of;
use crate::ibv_compat::objects::cq::Cq;
use crate::verbs::sys::*;
use crate::{Completion, Outcome};

/// What the extended calls report. A success is decoded only as far as they ask.
pub(crate) struct Current {
    kind: Kind,
    success: Completion,
    other: ibv_wc,
    pub other_timestamp: [u8; 8],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// `success` has only the fields that a send has.
    Sent,
    Received,
    Other,
}

impl Default for Current {
    fn default() -> Self {
        Self {
            kind: Kind::Other,
            success: Completion::BLANK,
            other: ibv_wc::default(),
            other_timestamp: [0; 8],
        }
    }
}

impl Current {
    #[inline(always)]
    fn success(&self) -> Option<Completion> {
        (self.kind != Kind::Other).then(|| self.success.of_side(self.kind == Kind::Received))
    }

    #[inline(always)]
    fn decode(&self) -> ibv_wc {
        self.success().map_or(self.other, |done| {
            let mut out = ibv_wc {
                byte_len: u32::from_be_bytes(done.byte_count),
                ..Default::default()
            };
            // SAFETY: `out` is ours.
            unsafe { succeed(&mut out, &done) };
            out
        })
    }

    #[inline(always)]
    unsafe fn set(&mut self, cq: *mut ibv_cq_ex, done: Completion) {
        let last = &mut self.success;
        if done.is_receive() {
            (*last, self.kind) = (done, Kind::Received);
        } else {
            (last.timestamp, last.tail) = (done.timestamp, done.tail);
            (last.byte_count, self.kind) = (done.byte_count, Kind::Sent);
        }
        // SAFETY: the caller gives a live CQ.
        unsafe { ((*cq).wr_id, (*cq).status) = (done.id(), IBV_WC_SUCCESS) };
    }

    /// # Safety
    /// The CQ is live, and this is its current completion.
    #[inline(always)]
    pub unsafe fn set_outcome(&mut self, cq: *mut ibv_cq_ex, outcome: Outcome) {
        // SAFETY: the CQ is live, and `other` is writable.
        unsafe {
            match outcome {
                Ok(done) => self.set(cq, done),
                Err(error) => {
                    self.kind = Kind::Other;
                    report(&mut self.other, &{ error });
                    ((*cq).wr_id, (*cq).status) = (self.other.wr_id, self.other.status);
                }
            }
        }
    }

    /// Makes a completion that libmlx5 read the current one.
    ///
    /// # Safety
    /// The CQ is live, and this is its current completion.
    pub unsafe fn set_other(&mut self, cq: *mut ibv_cq_ex, theirs: ibv_wc) {
        (self.kind, self.other) = (Kind::Other, theirs);
        // SAFETY: the CQ is live.
        unsafe { ((*cq).wr_id, (*cq).status) = (theirs.wr_id, theirs.status) };
    }
}

unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attributes: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: only an attached CQ has this call. The lock is held until `end_poll`, or a failure.
    unsafe {
        let state = Cq::in_place(cq.cast());
        if (*attributes).comp_mask != 0 {
            rarely();
            return libc::EINVAL;
        }
        if !state.lock.try_take() {
            return start_contended(cq);
        }
        if state.poller().core.seems_empty() {
            state.lock.release();
            return libc::ENOENT;
        }
        advance::<true>(cq)
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn start_contended(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: as for `start_poll`.
    unsafe {
        Cq::in_place(cq.cast()).lock.take();
        advance::<true>(cq)
    }
}

/// Makes the next completion the current one. The lock is held.
#[inline(never)]
unsafe extern "C" fn advance<const FIRST: bool>(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: as for `start_poll`.
    unsafe {
        let poller = Cq::in_place(cq.cast()).poller();
        let found = poller.core.poll_usual(
            #[inline(always)]
            |done| poller.current.set(cq, done),
        );
        if found { 0 } else { advance_slowly(cq, FIRST) }
    }
}

#[inline(never)]
unsafe extern "C" fn advance_slowly(cq: *mut ibv_cq_ex, first: bool) -> c_int {
    // SAFETY: as for `start_poll`.
    unsafe {
        let state = Cq::in_place(cq.cast());
        let refusal = loop {
            let poller = state.poller();
            let current = &mut poller.current;
            let found = poller.core.poll(
                1,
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

unsafe extern "C" fn end_poll<const IN_PLACE: bool>(cq: *mut ibv_cq_ex) {
    // SAFETY: as for `start_poll`.
    unsafe { state::<IN_PLACE>(cq) }.lock.release();
}

/// Replaces the usual readers that libmlx5 gave a CQ, and `end_poll`.
///
/// # Safety
/// The CQ has its state, and no poll of it is under way.
pub(crate) unsafe fn install_readers<const IN_PLACE: bool>(cq: *mut ibv_cq_ex) {
    macro_rules! readers {
        ($($name:ident -> $type:ty: |$poller:ident| $value:expr,)*) => {$(
            unsafe extern "C" fn $name<const IN_PLACE: bool>(cq: *mut ibv_cq_ex) -> $type {
                // SAFETY: as for `start_poll`. A union's members here are all integers.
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
        // Only `ibv_poll_cq` marks a send that had an immediate.
        read_wc_flags -> u32: |it| if it.kind == Kind::Sent { 0 } else { it.decode().wc_flags },
        read_slid -> u32: |it| it.decode().slid.into(),
        read_sl -> u8: |it| it.decode().sl,
        read_dlid_path_bits -> u8: |it| it.decode().dlid_path_bits,
        read_completion_ts -> u64: |it| u64::from_be_bytes(it.success().map_or(it.other_timestamp, |done| done.timestamp)),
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
        (*cq).start_poll = (*cq).start_poll.and(Some(start_poll));
    }
}
