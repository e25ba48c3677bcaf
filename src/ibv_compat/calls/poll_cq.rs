//! `ibv_poll_cq` and `ibv_req_notify_cq`.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use crate::ibv_compat::calls::careful;
use crate::ibv_compat::objects::context::{self, call};
use crate::ibv_compat::objects::cq::{self, Cq, Poller};
use crate::ibv_compat::{errno_of, locked};
use crate::mlx5::wqe::opcode as wqe;
use crate::mlx5::{MASK_24, cqe};
use crate::verbs::sys::*;
use crate::{Completion, CompletionError, Outcome, Status};

/// The verbs opcode and flags of each WQE opcode.
static SENT: [[u32; 2]; 256] = {
    let mut table = [[IBV_WC_SEND, 0]; 256];
    table[wqe::SEND_IMMEDIATE as usize][1] = IBV_WC_WITH_IMM;
    table[wqe::WRITE as usize][0] = IBV_WC_RDMA_WRITE;
    table[wqe::WRITE_IMMEDIATE as usize] = [IBV_WC_RDMA_WRITE, IBV_WC_WITH_IMM];
    table[wqe::READ as usize][0] = IBV_WC_RDMA_READ;
    table[wqe::COMPARE_SWAP as usize][0] = IBV_WC_COMP_SWAP;
    table[wqe::FETCH_ADD as usize][0] = IBV_WC_FETCH_ADD;
    table[wqe::INVALIDATE as usize][0] = IBV_WC_LOCAL_INV;
    table[wqe::UMR as usize][0] = IBV_WC_BIND_MW;
    table
};

/// Writes the fields that libmlx5 would.
#[inline(always)]
pub(crate) unsafe fn succeed(out: *mut ibv_wc, done: &Completion) {
    let bytes = u32::from_be_bytes(done.byte_count);
    // SAFETY: the caller gives a writable completion, which need not be initialised.
    unsafe {
        ((*out).wr_id, (*out).status) = (done.id(), IBV_WC_SUCCESS);
        (*out).qp_num = done.qp_number();
        if !done.is_receive() {
            let opcode = done.tail.wqe_opcode();
            [(*out).opcode, (*out).wc_flags] = SENT[usize::from(opcode)];
            if !crate::arch::usually(opcode < wqe::READ) && opcode <= wqe::FETCH_ADD {
                (*out).byte_len = if opcode == wqe::READ { bytes } else { 8 };
            }
            return;
        }
        let (source, value) = (u32::from_be_bytes(done.source), done.immediate);
        (*out).byte_len = bytes;
        (*out).src_qp = source & MASK_24;
        (*out).sl = (source >> 24) as u8 & 0xf;
        (*out).slid = u16::from_be_bytes(done.source_lid);
        (*out).dlid_path_bits = done.path_bits & 0x7f;
        (*out).pkey_index = u32::from_be_bytes(value) as u16;
        (*out).opcode = IBV_WC_RECV;
        (*out).wc_flags = u32::from(source >> 28 & 3 != 0) * IBV_WC_GRH;
        if done.invalidated().is_some() {
            (*out).__bindgen_anon_1.invalidated_rkey = u32::from_be_bytes(value);
            (*out).wc_flags |= IBV_WC_WITH_INV;
        } else if done.immediate().is_some() {
            (*out).__bindgen_anon_1.imm_data = u32::from_ne_bytes(value);
            (*out).wc_flags |= IBV_WC_WITH_IMM;
            if done.tail.opcode() == cqe::opcode::WRITE_IMMEDIATE {
                (*out).opcode = IBV_WC_RECV_RDMA_WITH_IMM;
            }
        }
    }
}

unsafe fn fail(out: *mut ibv_wc, id: u64, qp: u32, status: ibv_wc_status, vendor: u8) {
    // SAFETY: as for `succeed`.
    unsafe {
        ((*out).wr_id, (*out).status, (*out).qp_num) = (id, status, qp);
        ((*out).vendor_err, (*out).wc_flags) = (vendor.into(), 0);
    }
}

fn status_of(status: Status) -> ibv_wc_status {
    match status {
        Status::LocalLength => IBV_WC_LOC_LEN_ERR,
        Status::LocalQpOperation => IBV_WC_LOC_QP_OP_ERR,
        Status::LocalProtection => IBV_WC_LOC_PROT_ERR,
        Status::Flushed | Status::Abandoned => IBV_WC_WR_FLUSH_ERR,
        Status::WindowBind => IBV_WC_MW_BIND_ERR,
        Status::BadResponse => IBV_WC_BAD_RESP_ERR,
        Status::LocalAccess => IBV_WC_LOC_ACCESS_ERR,
        Status::RemoteInvalidRequest => IBV_WC_REM_INV_REQ_ERR,
        Status::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
        Status::RemoteOperation => IBV_WC_REM_OP_ERR,
        Status::RetryExceeded => IBV_WC_RETRY_EXC_ERR,
        Status::ReceiverNotReady => IBV_WC_RNR_RETRY_EXC_ERR,
        Status::RemoteAborted => IBV_WC_REM_ABORT_ERR,
        Status::General => IBV_WC_GENERAL_ERR,
    }
}

/// A verbs completion has no room for a cause that is not the NIC's, so that goes to standard error.
#[cold]
#[inline(never)]
pub(crate) unsafe fn report(out: *mut ibv_wc, error: &CompletionError) {
    let (id, qp, status, vendor) = match error {
        CompletionError::Failed(it) => (
            it.id,
            it.qp_number,
            status_of(it.status),
            it.syndromes.vendor,
        ),
        CompletionError::Undelivered(it) if it.too_long => {
            let done = it.completion();
            // SAFETY: passed on to the caller. libmlx5 gives the opcode and length here too.
            unsafe { succeed(out, done) };
            (done.id(), done.qp_number(), IBV_WC_LOC_LEN_ERR, 0)
        }
        CompletionError::Undelivered(it) => {
            let done = it.completion();
            crate::ibv_compat::complain(format_args!(
                "request {} on QP {:#x} got its data inside the CQE, and neither the CPU nor the \
                 CUDA driver can write its buffer: register device memory before creating the QP, \
                 or set MLX5_SCATTER_TO_CQE=0",
                done.id(),
                done.qp_number()
            ));
            (done.id(), done.qp_number(), IBV_WC_LOC_PROT_ERR, 0)
        }
        CompletionError::BadEntry(it) => {
            crate::ibv_compat::complain(format_args!("{it}"));
            (0, it.qp_number, IBV_WC_GENERAL_ERR, 0)
        }
    };
    // SAFETY: passed on to the caller.
    unsafe { fail(out, id, qp, status, vendor) };
}

#[inline(always)]
pub(crate) unsafe fn describe(out: *mut ibv_wc, outcome: Outcome) {
    // SAFETY: passed on to the caller.
    unsafe {
        match outcome {
            Ok(done) => succeed(out, &done),
            Err(error) => report(out, &{ error }),
        }
    }
}

/// Fills up to `max` completions, and stops early at an entry that is not ringbell's.
#[inline(always)]
unsafe fn poll_own(poller: &mut Poller, max: usize, mut out: *mut ibv_wc) -> usize {
    poller.core.poll(
        max,
        #[inline(always)]
        // SAFETY: the caller has room for `max`, and the poll delivers no more.
        |outcome| unsafe {
            describe(out, outcome);
            out = out.add(1);
        },
    )
}

pub(crate) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, max: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the caller gives a live CQ and room for `max`. Each callee releases the lock.
    unsafe {
        let Some(state) = Cq::of_quick(cq) else {
            return poll_otherwise(cq, max, out);
        };
        if !state.lock.try_take() {
            return poll_contended(state, max, out);
        }
        if state.poller().core.seems_empty() {
            state.lock.release();
            return 0;
        }
        match max {
            1 => poll_one(state, max, out),
            _ => poll_locked(state, max, out),
        }
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn poll_contended(state: &Cq, max: c_int, out: *mut ibv_wc) -> c_int {
    state.lock.take();
    // SAFETY: passed on to the caller.
    unsafe { poll_locked(state, max, out) }
}

#[inline(never)]
unsafe extern "C" fn poll_one(state: &Cq, max: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: as for `poll_locked`.
    unsafe {
        if !state.poller().core.poll_usual(
            #[inline(always)]
            |done| succeed(out, &done),
        ) {
            return poll_locked(state, max, out);
        }
    }
    state.lock.release();
    1
}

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

#[cold]
#[inline(never)]
unsafe fn poll_among_foreign_cqes(
    state: &Cq,
    max: usize,
    out: *mut ibv_wc,
    mut filled: usize,
) -> c_int {
    let mut refusal = 0;
    // SAFETY: as for `poll_locked`.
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
        match cq::decided(cq) {
            Some(state) => careful::poll(state, max, out),
            None => call!(context::of((*cq).context).stock.poll_cq, cq, max, out),
        }
    }
}

/// libmlx5 does the arming, since it alone sees the events and so knows their sequence number.
pub(crate) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the caller gives a live CQ. Its record holds the index, with no need of the lock.
    unsafe {
        let context = context::of((*cq).context);
        let _lent = Cq::of(cq).map(|state| {
            let lent = locked(&state.lent);
            let index = u32::from_be(state.record.read_volatile());
            context.probed().private_index.of(cq).store(index, Relaxed);
            lent
        });
        call!(context.stock.req_notify_cq, cq, solicited_only)
    }
}
