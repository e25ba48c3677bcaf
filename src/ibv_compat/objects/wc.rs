//! Completions as verbs reports them: in an `ibv_wc`, or as an extended CQ's current one.

use core::mem::offset_of;

use crate::arch::usually;
use crate::ibv_compat::errors::complain;
use crate::mlx5::cqe::{self, Origin, Tail};
use crate::mlx5::syndrome::Status;
use crate::mlx5::wqe::opcode as wqe;
use crate::queue::cq::completion::Completion;
use crate::queue::cq::outcome::{CompletionError, Outcome};
use crate::verbs::sys::*;

/// What an `ibv_wc` has for each WQE opcode. One address reaches both tables.
struct Sent {
    /// So that one store writes both.
    status_and_opcode: [[u32; 2]; 256],
    flags: [u32; 256],
}

static SENT: Sent = {
    let (mut table, mut flags) = ([[IBV_WC_SUCCESS, IBV_WC_SEND]; 256], [0; 256]);
    table[wqe::RDMA_WRITE as usize][1] = IBV_WC_RDMA_WRITE;
    table[wqe::RDMA_WRITE_IMM as usize][1] = IBV_WC_RDMA_WRITE;
    table[wqe::RDMA_READ as usize][1] = IBV_WC_RDMA_READ;
    table[wqe::ATOMIC_CS as usize][1] = IBV_WC_COMP_SWAP;
    table[wqe::ATOMIC_FA as usize][1] = IBV_WC_FETCH_ADD;
    table[wqe::LOCAL_INVAL as usize][1] = IBV_WC_LOCAL_INV;
    table[wqe::UMR as usize][1] = IBV_WC_BIND_MW;
    flags[wqe::SEND_IMM as usize] = IBV_WC_WITH_IMM;
    flags[wqe::RDMA_WRITE_IMM as usize] = IBV_WC_WITH_IMM;
    Sent {
        status_and_opcode: table,
        flags,
    }
};

const _: () = assert!(offset_of!(ibv_wc, opcode) == offset_of!(ibv_wc, status) + 4);

/// Writes the fields that libmlx5 would.
///
/// # Safety
/// `out` is writable. It need not be initialised.
#[inline(always)]
pub(crate) unsafe fn succeed(out: *mut ibv_wc, done: &Completion) {
    let bytes = done.byte_count();
    // SAFETY: `out` is writable, and no field is read before it is written.
    unsafe {
        ((*out).wr_id, (*out).status) = (done.id(), IBV_WC_SUCCESS);
        (*out).qp_num = done.qp_number();
        if !done.is_receive() {
            let opcode = done.tail.wqe_opcode();
            *(&raw mut (*out).status).cast() = SENT.status_and_opcode[usize::from(opcode)];
            (*out).wc_flags = SENT.flags[usize::from(opcode)];
            if !usually(opcode < wqe::RDMA_READ) && opcode <= wqe::ATOMIC_FA {
                (*out).byte_len = if opcode == wqe::RDMA_READ { bytes } else { 8 };
            }
            return;
        }
        // Decoded afresh for each field, so that no register holds one until its store.
        let origin = || Origin::decode(done.flags_rqpn, done.slid, done.ml_path);
        let value = done.imm_inval_pkey;
        (*out).byte_len = bytes;
        (*out).src_qp = origin().qp_number;
        (*out).sl = origin().service_level;
        (*out).slid = origin().lid;
        (*out).dlid_path_bits = origin().path_bits;
        (*out).pkey_index = u32::from_be_bytes(value) as u16;
        (*out).opcode = IBV_WC_RECV;
        (*out).wc_flags = u32::from(origin().has_grh) * IBV_WC_GRH;
        if usually(done.tail.opcode() == cqe::opcode::RESP_SEND) {
            return;
        }
        if done.invalidated().is_some() {
            (*out).__bindgen_anon_1.invalidated_rkey = u32::from_be_bytes(value);
            (*out).wc_flags |= IBV_WC_WITH_INV;
        } else if done.immediate().is_some() {
            (*out).__bindgen_anon_1.imm_data = u32::from_ne_bytes(value);
            (*out).wc_flags |= IBV_WC_WITH_IMM;
            if done.tail.opcode() == cqe::opcode::RESP_WR_IMM {
                (*out).opcode = IBV_WC_RECV_RDMA_WITH_IMM;
            }
        }
    }
}

/// # Safety
/// `out` is writable. It need not be initialised.
unsafe fn fail(out: *mut ibv_wc, id: u64, qp: u32, status: ibv_wc_status, vendor: u8) {
    // SAFETY: `out` is writable, and is not read.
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
///
/// # Safety
/// `out` is writable. It need not be initialised.
#[cold]
#[inline(never)]
unsafe fn report(out: *mut ibv_wc, error: &CompletionError) {
    let (id, qp, status, vendor) = match error {
        CompletionError::Failed(it) => (
            it.id,
            it.qp_number,
            status_of(it.status),
            it.syndromes.vendor,
        ),
        CompletionError::Undelivered(it) if it.too_long => {
            let done = it.completion();
            // SAFETY: `out` is writable. libmlx5 gives the opcode and length here too.
            unsafe { succeed(out, done) };
            (done.id(), done.qp_number(), IBV_WC_LOC_LEN_ERR, 0)
        }
        CompletionError::Undelivered(it) => {
            let done = it.completion();
            complain(format_args!(
                "request {} on QP {:#x} got its data inside the CQE, and its buffer has been \
                 deregistered, or no mapping and no CUDA driver reaches it: register device memory \
                 before creating the QP, or set MLX5_SCATTER_TO_CQE=0",
                done.id(),
                done.qp_number()
            ));
            (done.id(), done.qp_number(), IBV_WC_LOC_PROT_ERR, 0)
        }
        CompletionError::BadEntry(it) => {
            complain(format_args!("{it}"));
            (0, it.qp_number, IBV_WC_GENERAL_ERR, 0)
        }
    };
    // SAFETY: `out` is writable.
    unsafe { fail(out, id, qp, status, vendor) };
}

/// # Safety
/// `out` is writable. It need not be initialised.
#[inline(always)]
pub(crate) unsafe fn describe(out: *mut ibv_wc, outcome: Outcome) {
    // SAFETY: `out` is writable.
    unsafe {
        match outcome {
            Ok(done) => succeed(out, &done),
            Err(error) => report(out, &{ error }),
        }
    }
}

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
    pub fn decode(&self) -> ibv_wc {
        self.success().map_or(self.other, |done| {
            let mut out = ibv_wc {
                byte_len: done.byte_count(),
                ..Default::default()
            };
            // SAFETY: `out` is ours.
            unsafe { succeed(&mut out, &done) };
            out
        })
    }

    /// `ibv_wc_read_wc_flags`. Only `ibv_poll_cq` marks a send that had an immediate.
    #[inline(always)]
    pub fn flags(&self) -> u32 {
        if self.kind == Kind::Sent {
            0
        } else {
            self.decode().wc_flags
        }
    }

    #[inline(always)]
    pub fn timestamp(&self) -> u64 {
        u64::from_be_bytes(
            self.success()
                .map_or(self.other_timestamp, |done| done.timestamp),
        )
    }

    /// # Safety
    /// The CQ is live, and this is its current completion.
    #[inline(always)]
    pub unsafe fn set(&mut self, cq: *mut ibv_cq_ex, done: Completion) {
        let last = &mut self.success;
        if done.is_receive() {
            (*last, self.kind) = (done, Kind::Received);
        } else {
            (last.timestamp, last.tail) = (done.timestamp, done.tail);
            (last.byte_cnt, self.kind) = (done.byte_cnt, Kind::Sent);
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

impl Completion {
    const BLANK: Self = Self {
        id: 0,
        timestamp: [0; 8],
        tail: Tail::vacant(0),
        byte_cnt: [0; 4],
        imm_inval_pkey: [0; 4],
        flags_rqpn: [0; 4],
        slid: [0; 2],
        ml_path: 0,
        received: false,
    };

    #[inline(always)]
    fn of_side(self, received: bool) -> Self {
        Self { received, ..self }
    }
}
