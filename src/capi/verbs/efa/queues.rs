//! An EFA's completion queues and QPs.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use std::os::fd::AsRawFd;

use super::device::{RINGBELL_SRD_ADDRESS_BYTES, ringbell_efa, ringbell_srd_destination};
use crate::capi::boundary::{Growable, Refusal, call, known_flags, non_null, read_options, set_up};
use crate::capi::poll::{negated, reporter, ringbell_completion, ringbell_report_fn, store};
use crate::capi::result::ringbell_result::{self, *};
use crate::capi::verbs::queues::RINGBELL_CQ_EVENTS;
use crate::capi::verbs::stream::borrow;
use crate::capi::verbs::{chosen, free, leak};
use crate::verbs::CompletionOptions;
use crate::verbs::efa::{CompletionQueue, NO_RECEIVE, QueuePair, QueuePairBuilder, ReceiveQueue};

/// A flag of an SRD QP: a WRITE may have inline data, which doubles the size of every WQE.
pub const RINGBELL_SRD_INLINE_WRITES: u32 = 1;
/// A flag of an SRD QP: `receiver_retries` is set.
pub const RINGBELL_SRD_RECEIVER_RETRIES: u32 = 2;

/// The id in the completion of an unsolicited WRITE, which took no receive.
pub const RINGBELL_SRD_NO_RECEIVE: u64 = 0xffff_ffff_ffff_ffff;
const _: () = assert!(RINGBELL_SRD_NO_RECEIVE == NO_RECEIVE);

/// A completion queue of SRD QPs.
pub struct ringbell_srd_cq(CompletionQueue);

/// The sending half of an SRD QP, which reaches any number of peers.
pub struct ringbell_srd_sq(pub(super) QueuePair);

/// The receiving half of an SRD QP.
pub struct ringbell_srd_rq(pub(super) ReceiveQueue);

/// The settings of an SRD QP. Null, or 0 in a field, gives the default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_srd_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// Where receives complete, if not with the sends.
    pub receive_cq: *mut ringbell_srd_cq,
    /// The most send requests outstanding at once, 128 by default.
    pub send_depth: u32,
    /// The most receives outstanding at once, 128 by default.
    pub receive_depth: u32,
    /// The most slices in one SEND, 1 by default and at most 2. A READ or WRITE has one.
    pub send_slices: u32,
    /// The most slices in one receive, 1 by default.
    pub receive_slices: u32,
    /// The most inline bytes in one request, 32 by default. More double the size of every WQE.
    pub max_inline: u32,
    /// Above 0, takes WRITEs with immediate without a receive, and reserves so many completions for
    /// them. Both ends must choose alike. If peers send more between two polls, completions are lost.
    pub unsolicited_writes: u32,
    /// The key that requests to this QP must carry, below 2^31. The default is 0x11111111.
    pub queue_key: u32,
    /// With `RINGBELL_SRD_RECEIVER_RETRIES`, how often a request is sent again to a peer that has no
    /// receive. 7, the default, is for ever.
    pub receiver_retries: u32,
    /// `RINGBELL_SRD_INLINE_WRITES` and `RINGBELL_SRD_RECEIVER_RETRIES`.
    pub flags: u64,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_srd_options {
    const FIRST_SIZE: usize = 56;
}

/// Creates a completion queue that holds at least `capacity` completions. Each QP reserves its send
/// and receive depths in it. `flags` is `RINGBELL_CQ_EVENTS` or 0.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_cq_create(
    efa: Option<&ringbell_efa>,
    capacity: u32,
    flags: u32,
    cq: Option<&mut MaybeUninit<*mut ringbell_srd_cq>>,
) -> ringbell_result {
    set_up(|| {
        let (efa, cq) = (&non_null(efa)?.efa, non_null(cq)?);
        let options = CompletionOptions {
            events: known_flags(flags, RINGBELL_CQ_EVENTS)?(RINGBELL_CQ_EVENTS),
            ..Default::default()
        };
        cq.write(
            leak(ringbell_srd_cq(
                efa.completion_queue_with(capacity, &options)?,
            ))
            .as_ptr(),
        );
        Ok(())
    })
}

/// Ends the handle. Its QPs keep the queue alive. Null is ignored.
///
/// # Safety
/// `cq` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_cq_destroy(cq: *mut ringbell_srd_cq) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(cq) }
}

/// As `ringbell_poll`, but each completion ends one request and says nothing of any other. A peer's
/// refusal leaves the QP working. `ringbell_efa_cause` explains a failure. There are no timestamps.
///
/// # Safety
/// `completions` has room for `max`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_poll(
    cq: Option<&mut ringbell_srd_cq>,
    completions: *mut ringbell_completion,
    max: c_int,
) -> c_int {
    let (Some(cq), false) = (cq, completions.is_null()) else {
        return negated(RINGBELL_NULL_POINTER);
    };
    let Ok(max) = usize::try_from(max) else {
        return negated(RINGBELL_BAD_ARGUMENT);
    };
    let mut next = completions;
    cq.0.poll(
        max,
        #[inline(always)]
        // SAFETY: the caller has room for `max`, and the poll delivers no more.
        |outcome| unsafe {
            store(outcome, next);
            next = next.add(1);
        },
    ) as c_int
}

/// Asks for the descriptor of a queue with `RINGBELL_CQ_EVENTS` to become readable at the next
/// completion. If `*may_sleep` is false, completions are waiting. It reads all earlier events itself.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_cq_arm(
    cq: Option<&mut ringbell_srd_cq>,
    may_sleep: Option<&mut MaybeUninit<bool>>,
) -> ringbell_result {
    set_up(|| {
        let (cq, may_sleep) = (non_null(cq)?, non_null(may_sleep)?);
        may_sleep.write(cq.0.arm()?);
        Ok(())
    })
}

/// The descriptor to sleep on after `ringbell_srd_cq_arm`. Never read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_cq_event_fd(
    cq: Option<&mut ringbell_srd_cq>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> ringbell_result {
    set_up(|| {
        let (cq, fd) = (non_null(cq)?, non_null(fd)?);
        fd.write(cq.0.event_fd()?.as_raw_fd());
        Ok(())
    })
}

/// Frees the QPs that have been destroyed. `report` gets their completions that have not been polled,
/// and `RINGBELL_FAILED_ABANDONED` for each request that is left.
///
/// # Safety
/// `report` does not use the queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_cq_reap(
    cq: Option<&mut ringbell_srd_cq>,
    report: ringbell_report_fn,
    context: *mut c_void,
) -> ringbell_result {
    call(|| non_null(cq).map(|cq| cq.0.reap(reporter(report, context))))
}

/// Creates an SRD QP, which can send and receive at once. It is destroyed when both halves are.
///
/// # Safety
/// `options` is null, or as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_create(
    efa: Option<&ringbell_efa>,
    cq: *mut ringbell_srd_cq,
    options: *const ringbell_srd_options,
    sq: Option<&mut MaybeUninit<*mut ringbell_srd_sq>>,
    rq: Option<&mut MaybeUninit<*mut ringbell_srd_rq>>,
) -> ringbell_result {
    set_up(|| {
        let (efa, sq, rq) = (&non_null(efa)?.efa, non_null(sq)?, non_null(rq)?);
        // SAFETY: `options` is null or as long as its `size` says.
        let asked = unsafe { read_options(options) }?;
        let flags = u32::try_from(asked.flags).map_err(|_| RINGBELL_BAD_ARGUMENT)?;
        let has = known_flags(
            flags,
            RINGBELL_SRD_INLINE_WRITES | RINGBELL_SRD_RECEIVER_RETRIES,
        )?;
        let mut builder = efa
            .queue_pair()
            .inline_writes(has(RINGBELL_SRD_INLINE_WRITES));
        if has(RINGBELL_SRD_RECEIVER_RETRIES) {
            builder =
                builder.receiver_retries(asked.receiver_retries.try_into().unwrap_or(u8::MAX));
        } else if asked.receiver_retries != 0 {
            let text = "receiver_retries is set, but flags lacks RINGBELL_SRD_RECEIVER_RETRIES";
            return Err(Refusal::new(RINGBELL_BAD_ARGUMENT, &text));
        }
        type Setter<'q> = fn(QueuePairBuilder<'q>, u32) -> QueuePairBuilder<'q>;
        let settings: [(u32, Setter<'_>); 7] = [
            (asked.send_depth, QueuePairBuilder::send_depth),
            (asked.receive_depth, QueuePairBuilder::receive_depth),
            (asked.send_slices, QueuePairBuilder::send_slices),
            (asked.receive_slices, QueuePairBuilder::receive_slices),
            (asked.max_inline, QueuePairBuilder::max_inline),
            (
                asked.unsolicited_writes,
                QueuePairBuilder::unsolicited_writes,
            ),
            (asked.queue_key, QueuePairBuilder::queue_key),
        ];
        for (value, set) in settings {
            if let Some(value) = chosen(value) {
                builder = set(builder, value);
            }
        }
        // SAFETY: each is null or a live handle, and they differ.
        let (cq, apart) = unsafe {
            let apart = Some(asked.receive_cq).filter(|&it| it != cq);
            (non_null(cq.as_mut())?, apart.and_then(|it| it.as_mut()))
        };
        if let Some(apart) = apart {
            builder = builder.receive_cq(&mut apart.0);
        }
        let (sends, receives) = builder.create(&mut cq.0)?;
        sq.write(leak(ringbell_srd_sq(sends)).as_ptr());
        rq.write(leak(ringbell_srd_rq(receives)).as_ptr());
        Ok(())
    })
}

/// Ends the handles. Either may be null. Once both halves have gone, `ringbell_srd_cq_reap` ends the
/// requests that were left.
///
/// # Safety
/// Neither is used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_destroy(sq: *mut ringbell_srd_sq, rq: *mut ringbell_srd_rq) {
    // SAFETY: the caller gives up the handles.
    unsafe {
        free(sq);
        free(rq);
    }
}

/// Writes what a peer gives to `ringbell_srd_destination_create`.
///
/// # Safety
/// `address` has room for `RINGBELL_SRD_ADDRESS_BYTES`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_address(
    sq: Option<&ringbell_srd_sq>,
    address: *mut c_void,
) -> ringbell_result {
    call(|| {
        // SAFETY: `address` is null or has room for that many bytes.
        let address = unsafe {
            address
                .cast::<MaybeUninit<[u8; RINGBELL_SRD_ADDRESS_BYTES]>>()
                .as_mut()
        };
        non_null(address)?.write(non_null(sq)?.0.address().to_bytes());
        Ok(())
    })
}

/// Exchanges addresses over a blocking stream socket with a peer that does the same, and makes its
/// destination. On return the peer has one for this QP too, so it is safe to READ and WRITE.
///
/// # Safety
/// `socket` stays open during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_connect_over(
    sq: Option<&ringbell_srd_sq>,
    socket: c_int,
    destination: Option<&mut MaybeUninit<*mut ringbell_srd_destination>>,
) -> ringbell_result {
    set_up(|| {
        let (sq, destination) = (non_null(sq)?, non_null(destination)?);
        // SAFETY: the socket stays open during the call.
        let made = sq.0.connect_over(&mut *unsafe { borrow(socket) }?)?;
        destination.write(leak(ringbell_srd_destination(made)).as_ptr());
        Ok(())
    })
}
