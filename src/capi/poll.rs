//! Polling, and what it reports.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;

use super::cq::ringbell_cq;
use super::request::*;
use super::result::ringbell_result::{self, *};
use crate::mlx5::operation::Operation;
use crate::queue::cq::completion::Completion;
use crate::queue::cq::outcome::{CompletionError, Outcome};

/// In a completion's flags: `immediate` is the peer's value.
pub const RINGBELL_WITH_IMMEDIATE: u32 = 1;
/// In a completion's flags: `immediate` is the key that a SEND with invalidate revoked.
pub const RINGBELL_WITH_INVALIDATE: u32 = 2;
/// In a completion's flags: the sender marked the message as solicited.
pub const RINGBELL_WITH_SOLICIT: u32 = 4;
/// In a completion's flags: `origin` is set. It is meant for datagrams.
pub const RINGBELL_WITH_ORIGIN: u32 = 8;
/// In a completion's flags: a datagram's first 40 bytes hold a routing header.
pub const RINGBELL_WITH_GRH: u32 = 16;

/// The sender of a datagram.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_origin {
    /// Its QP.
    pub qp_number: u32,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The service level on InfiniBand, or the packet type on RoCE.
    pub service_level: u8,
    /// The path bits of the LID that it sent to.
    pub path_bits: u8,
}

/// What the NIC wrote in a CQE that was no success. Its vendor's support will ask for these.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ringbell_fault {
    /// For a failure: the code that the result is decoded from.
    pub syndrome: u8,
    /// For a failure: `ibv_wc::vendor_err`.
    pub vendor_syndrome: u8,
    /// For a failure: the hardware syndrome.
    pub hardware_syndrome: u8,
    /// For a failure: the hardware syndrome's type.
    pub hardware_syndrome_type: u8,
    /// For a bad entry: the WQE that it names.
    pub counter: u16,
    /// For a bad entry: its opcode.
    pub opcode: u8,
    /// 0.
    pub reserved: u8,
}

/// What became of one request. On a send queue, all those before it succeeded or have been
/// reported.
///
/// A QP's first failure is the cause. It then fails every other request, signalled or not, with
/// `RINGBELL_FAILED_FLUSHED`. A `RINGBELL_BAD_ENTRY_` result ends no request, and has an id of 0.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_completion {
    /// The id that the request was posted with.
    pub id: u64,
    /// `RINGBELL_OK`, or a result from 400 up.
    pub result: ringbell_result,
    /// `RINGBELL_WITH_` flags.
    pub flags: u32,
    /// A `RINGBELL_OP_` value, or 0 for a bad entry.
    pub operation: u32,
    /// The local QP.
    pub qp_number: u32,
    /// The bytes that arrived, for a receive, a READ or an atomic; otherwise 0. A datagram's count
    /// includes the 40-byte header area at the start of its buffer.
    pub bytes: u32,
    /// Set only as `flags` says, in the CPU's byte order.
    pub immediate: u32,
    /// Set only with `RINGBELL_WITH_ORIGIN`.
    pub origin: ringbell_origin,
    /// Set only for a `RINGBELL_FAILED_` or `RINGBELL_BAD_ENTRY_` result.
    pub fault: ringbell_fault,
    /// For a success: when the NIC wrote it, for `ringbell_clock_nanoseconds`.
    pub timestamp: u64,
    /// Not set. A later field goes here, with a flag.
    pub reserved: u64,
    /// Set only for `RINGBELL_UNDELIVERED`: the `bytes` that belong in the request's buffers.
    pub payload: [u8; 64],
}

/// The part of a completion that costs nothing to decode.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_brief {
    /// The id that the request was posted with.
    pub id: u64,
    /// The bytes that a receive got; otherwise 0.
    pub bytes: u32,
    /// `RINGBELL_OK`, or a result from 400 up.
    pub result: ringbell_result,
}

/// Gets a completion, which lasts until it returns. It must not use the queues that it is told
/// about. Null discards completions.
pub type ringbell_report_fn =
    Option<unsafe extern "C" fn(completion: *const ringbell_completion, context: *mut c_void)>;

#[inline(always)]
fn code_of(operation: Operation) -> u32 {
    match operation {
        Operation::Nop => RINGBELL_OP_NOP,
        Operation::Send => RINGBELL_OP_SEND,
        Operation::Write => RINGBELL_OP_WRITE,
        Operation::Read => RINGBELL_OP_READ,
        Operation::CompareSwap => RINGBELL_OP_COMPARE_SWAP,
        Operation::FetchAdd => RINGBELL_OP_FETCH_ADD,
        Operation::Receive => RINGBELL_OP_RECEIVE,
        Operation::ReceiveWrite => RINGBELL_OP_RECEIVE_WRITE,
        Operation::Bind => RINGBELL_OP_BIND,
        Operation::Invalidate => RINGBELL_OP_INVALIDATE,
        Operation::Other => RINGBELL_OP_OTHER,
    }
}

/// # Safety
/// `out` is writable. It need not be initialised, and only the fields that apply are written.
#[cfg_attr(not(freestanding), inline(always))]
#[cfg_attr(freestanding, inline(never))]
unsafe fn describe_success(done: &Completion, out: *mut ringbell_completion) {
    // SAFETY: the completion is writable, and no field is read before it is written.
    unsafe {
        let mut flags = u32::from(done.is_solicited()) * RINGBELL_WITH_SOLICIT;
        if done.is_receive() {
            if let Some(immediate) = done.immediate() {
                (*out).immediate = immediate;
                flags |= RINGBELL_WITH_IMMEDIATE;
            } else if let Some(key) = done.invalidated() {
                (*out).immediate = key.0;
                flags |= RINGBELL_WITH_INVALIDATE;
            }
        }
        if let Some(origin) = done.origin() {
            (*out).origin = ringbell_origin {
                qp_number: origin.qp_number,
                lid: origin.lid,
                service_level: origin.service_level,
                path_bits: origin.path_bits,
            };
            flags |= RINGBELL_WITH_ORIGIN | (u32::from(origin.has_grh) * RINGBELL_WITH_GRH);
        }
        (*out).id = done.id();
        (*out).timestamp = done.timestamp();
        (*out).result = RINGBELL_OK;
        (*out).flags = flags;
        (*out).operation = code_of(done.operation());
        (*out).qp_number = done.qp_number();
        (*out).bytes = done.bytes();
    }
}

#[cold]
#[inline(never)]
pub(super) fn describe(outcome: &Outcome) -> ringbell_completion {
    // SAFETY: it is integers, and a result whose 0 is success.
    let mut out: ringbell_completion = unsafe { core::mem::zeroed() };
    match outcome {
        // SAFETY: `out` is ours.
        Ok(done) => unsafe { describe_success(done, &mut out) },
        Err(CompletionError::Undelivered(undelivered)) => {
            // SAFETY: `out` is ours.
            unsafe { describe_success(undelivered.completion(), &mut out) };
            out.result = RINGBELL_UNDELIVERED;
            for (to, from) in out.payload.iter_mut().zip(undelivered.payload()) {
                *to = *from;
            }
        }
        Err(CompletionError::Failed(failure)) => {
            (out.id, out.qp_number) = (failure.id, failure.qp_number);
            (out.result, out.operation) = (failure.status.into(), code_of(failure.operation));
            out.fault = ringbell_fault {
                syndrome: failure.syndromes.syndrome,
                vendor_syndrome: failure.syndromes.vendor,
                hardware_syndrome: failure.syndromes.hardware,
                hardware_syndrome_type: failure.syndromes.hardware_type,
                ..Default::default()
            };
        }
        Err(CompletionError::BadEntry(entry)) => {
            (out.result, out.qp_number) = (entry.defect.into(), entry.qp_number);
            (out.fault.counter, out.fault.opcode) = (entry.counter, entry.opcode);
        }
    }
    out
}

/// # Safety
/// As for [`describe_success`].
#[inline(always)]
pub(super) unsafe fn store(outcome: Outcome, out: *mut ringbell_completion) {
    // SAFETY: the completion is writable, and need not be initialised.
    unsafe {
        match outcome {
            Ok(done) => describe_success(&done, out),
            Err(_) => out.write(describe(&outcome)),
        }
    }
}

pub(super) fn reporter(report: ringbell_report_fn, context: *mut c_void) -> impl FnMut(Outcome) {
    move |outcome| {
        if let Some(report) = report {
            // SAFETY: the caller gave this function for this context.
            unsafe { report(&describe(&outcome), context) };
        }
    }
}

/// What a call that counts returns for a refusal.
#[cold]
#[inline(never)]
pub(super) extern "C" fn negated(result: ringbell_result) -> c_int {
    -(result as c_int)
}

/// Fills in up to `max` completions, in the NIC's order, and returns how many. Fewer than `max`
/// means that the queue was found empty. By then their data is in place, and their queues have
/// the space back.
///
/// A null pointer or a negative `max` gives a `ringbell_result` negated.
///
/// # Safety
/// `completions` has room for `max`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_poll(
    cq: Option<&mut ringbell_cq>,
    completions: *mut ringbell_completion,
    max: c_int,
) -> c_int {
    /// # Safety
    /// The arrays have room for `max`.
    #[inline(never)]
    unsafe extern "C" fn poll_any(
        cq: &mut ringbell_cq,
        mut next: *mut ringbell_completion,
        max: c_int,
    ) -> c_int {
        let Ok(max) = usize::try_from(max) else {
            return negated(RINGBELL_BAD_ARGUMENT);
        };
        cq.core().poll(
            max,
            #[inline(always)]
            // SAFETY: the caller has room for `max`, and the poll delivers no more.
            |outcome| unsafe {
                store(outcome, next);
                next = next.add(1);
            },
        ) as c_int
    }
    let (Some(cq), false) = (cq, completions.is_null()) else {
        return negated(RINGBELL_NULL_POINTER);
    };
    // SAFETY: the caller has room for `max`.
    unsafe {
        quick_poll(
            cq,
            max,
            #[inline(always)]
            |done| describe_success(&done, completions),
        )
        .unwrap_or_else(|| poll_any(cq, completions, max))
    }
}

/// Serves the polls that need no stack frame: an empty one, and one of a single usual entry.
#[inline(always)]
fn quick_poll(cq: &mut ringbell_cq, max: c_int, deliver: impl FnMut(Completion)) -> Option<c_int> {
    if cq.core().seems_empty() {
        return (max >= 0).then_some(0);
    }
    (max == 1 && cq.core().poll_usual(deliver)).then_some(1)
}

#[inline(always)]
fn brief(done: &Completion) -> ringbell_brief {
    ringbell_brief {
        id: done.id(),
        bytes: if done.is_receive() { done.bytes() } else { 0 },
        result: RINGBELL_OK,
    }
}

/// As `ringbell_poll`, but faster for a caller that needs only ids and lengths.
///
/// Where `briefs[i].result` is not `RINGBELL_OK`, `details[i]` is the whole completion. The others
/// are left alone.
///
/// # Safety
/// `briefs` and `details` have room for `max`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_poll_brief(
    cq: Option<&mut ringbell_cq>,
    briefs: *mut ringbell_brief,
    max: c_int,
    details: *mut MaybeUninit<ringbell_completion>,
) -> c_int {
    /// # Safety
    /// The arrays have room for `max`.
    #[inline(never)]
    unsafe extern "C" fn poll_any(
        cq: &mut ringbell_cq,
        briefs: *mut ringbell_brief,
        max: c_int,
        details: *mut MaybeUninit<ringbell_completion>,
    ) -> c_int {
        let Ok(max) = usize::try_from(max) else {
            return negated(RINGBELL_BAD_ARGUMENT);
        };
        let mut next = briefs;
        cq.core().poll(
            max,
            #[inline(always)]
            // SAFETY: the caller has room for `max` in both arrays, and the poll delivers no more.
            |outcome| unsafe {
                next.write(match outcome {
                    Ok(done) => brief(&done),
                    Err(_) => {
                        let &mut ringbell_completion {
                            id, bytes, result, ..
                        } = (*details.offset(next.offset_from(briefs))).write(describe(&outcome));
                        ringbell_brief { id, bytes, result }
                    }
                });
                next = next.add(1);
            },
        ) as c_int
    }
    let (Some(cq), false, false) = (cq, briefs.is_null(), details.is_null()) else {
        return negated(RINGBELL_NULL_POINTER);
    };
    // SAFETY: the caller has room for `max`.
    unsafe {
        quick_poll(
            cq,
            max,
            #[inline(always)]
            |done| briefs.write(brief(&done)),
        )
        .unwrap_or_else(|| poll_any(cq, briefs, max, details))
    }
}
