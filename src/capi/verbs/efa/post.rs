//! Posting to an SRD QP.

use core::ffi::c_void;

use super::device::ringbell_srd_destination;
use super::queues::{ringbell_srd_rq, ringbell_srd_sq};
use crate::capi::boundary::{array, call, non_null};
use crate::capi::post::{RINGBELL_HAS_IMMEDIATE, RINGBELL_MORE, RINGBELL_SIGNAL};
use crate::capi::region::{ringbell_remote_address, ringbell_slice};
use crate::capi::result::ringbell_result::{self, *};
use crate::efa::request::Work;
use crate::efa::wqe::OpType;
use crate::efa::{Batch, ReceiveBatch, Source};
use crate::queue::payload::Inline;
use crate::region::local::Slice;

/// More than any EFA takes in a request.
const MOST_SLICES: usize = 16;

/// # Safety
/// `list` is null, or has `count` slices.
#[inline(always)]
unsafe fn filled(
    list: *const ringbell_slice,
    count: usize,
) -> Result<heapless::Vec<Slice<'static>, MOST_SLICES>, ringbell_result> {
    let mut slices = heapless::Vec::new();
    // SAFETY: the caller promises the same.
    for slice in unsafe { array(list, count) }?
        .iter()
        .map(ringbell_slice::get)
    {
        if !slice.is_empty() {
            slices.push(slice).map_err(|_| RINGBELL_TOO_MANY_SLICES)?;
        }
    }
    Ok(slices)
}

/// Runs `push` on the queue's open batch, and rings unless it worked and more requests follow.
#[inline(always)]
pub(super) fn posting(
    sq: Option<&mut ringbell_srd_sq>,
    (op_type, flags): (OpType, u64),
    push: impl FnOnce(&mut Batch<'_>, Option<u32>) -> Result<(), ringbell_result>,
) -> ringbell_result {
    call(|| {
        let mut batch = non_null(sq)?.0.core.resume();
        let immediate = match (
            flags as u32 as u64 & !(RINGBELL_MORE | RINGBELL_SIGNAL),
            flags >> 32,
        ) {
            (0, 0) => None,
            (RINGBELL_HAS_IMMEDIATE, value) if op_type != OpType::Read => Some(value as u32),
            _ => return Err(RINGBELL_BAD_ARGUMENT),
        };
        push(&mut batch, immediate)?;
        if flags & RINGBELL_MORE != 0 {
            batch.suspend();
        }
        Ok(())
    })
}

#[inline(always)]
fn post(
    sq: Option<&mut ringbell_srd_sq>,
    op_type: OpType,
    data: Result<impl Source, ringbell_result>,
    (to, at): (
        Option<&ringbell_srd_destination>,
        Option<&ringbell_remote_address>,
    ),
    (id, flags): (u64, u64),
) -> ringbell_result {
    posting(
        sq,
        (op_type, flags),
        #[inline(always)]
        |batch, immediate| {
            let remote = match op_type {
                OpType::Send => None,
                OpType::Read | OpType::Write => Some(non_null(at)?.get()),
            };
            let to = &non_null(to)?.0;
            Ok(batch.push(
                Work {
                    op_type,
                    to,
                    remote,
                    immediate,
                    id,
                },
                data?,
            )?)
        },
    )
}

#[inline(always)]
fn slice(data: Option<&ringbell_slice>) -> Result<Slice<'static>, ringbell_result> {
    non_null(data).map(ringbell_slice::get)
}

/// A SEND of one packet, which fills one of the peer's receives from its first byte.
///
/// The `flags` of an SRD request may have `RINGBELL_MORE`, and but for a READ
/// `RINGBELL_IMMEDIATE(value)`. Every request has a completion, with or without `RINGBELL_SIGNAL`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_send(
    sq: Option<&mut ringbell_srd_sq>,
    data: Option<&ringbell_slice>,
    to: Option<&ringbell_srd_destination>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    post(sq, OpType::Send, slice(data), (to, None), (id, flags))
}

/// A SEND of `count` slices, end to end.
///
/// # Safety
/// `list` has `count` slices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_send_list(
    sq: Option<&mut ringbell_srd_sq>,
    list: *const ringbell_slice,
    count: usize,
    to: Option<&ringbell_srd_destination>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    // SAFETY: `list` is null or has `count` slices.
    let slices = unsafe { filled(list, count) };
    let data = slices.as_deref().map_err(|&refusal| refusal);
    post(sq, OpType::Send, data, (to, None), (id, flags))
}

/// A SEND of bytes that are copied before the call returns, and need no region.
///
/// # Safety
/// `data` has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_send_inline(
    sq: Option<&mut ringbell_srd_sq>,
    data: *const c_void,
    length: usize,
    to: Option<&ringbell_srd_destination>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    // SAFETY: `data` is null or has `length` bytes.
    let data = unsafe { array(data.cast(), length) }.map(Inline);
    post(sq, OpType::Send, data, (to, None), (id, flags))
}

/// A WRITE into the peer's memory. Its immediate says that these bytes have landed, and nothing of any
/// other request's. That takes a receive, unless both QPs have `unsolicited_writes`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_write(
    sq: Option<&mut ringbell_srd_sq>,
    data: Option<&ringbell_slice>,
    to: Option<&ringbell_srd_destination>,
    at: Option<&ringbell_remote_address>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    post(sq, OpType::Write, slice(data), (to, at), (id, flags))
}

/// A WRITE of bytes that are copied before the call returns. It needs `RINGBELL_SRD_INLINE_WRITES`.
///
/// # Safety
/// `data` has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_write_inline(
    sq: Option<&mut ringbell_srd_sq>,
    data: *const c_void,
    length: usize,
    to: Option<&ringbell_srd_destination>,
    at: Option<&ringbell_remote_address>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    // SAFETY: `data` is null or has `length` bytes.
    let data = unsafe { array(data.cast(), length) }.map(Inline);
    post(sq, OpType::Write, data, (to, at), (id, flags))
}

/// A READ of the peer's memory that fills `buffer`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_read(
    sq: Option<&mut ringbell_srd_sq>,
    buffer: Option<&ringbell_slice>,
    from: Option<&ringbell_srd_destination>,
    at: Option<&ringbell_remote_address>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    post(sq, OpType::Read, slice(buffer), (from, at), (id, flags))
}

/// Tells the device about the requests that were posted with `RINGBELL_MORE`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_ring(sq: Option<&mut ringbell_srd_sq>) -> ringbell_result {
    call(|| non_null(sq).map(|sq| sq.0.core.resume().ring()))
}

#[inline(always)]
fn receiving(
    rq: Option<&mut ringbell_srd_rq>,
    flags: u64,
    push: impl FnOnce(&mut ReceiveBatch<'_>) -> Result<(), ringbell_result>,
) -> ringbell_result {
    call(|| {
        let mut batch = non_null(rq)?.0.batch();
        if flags & !RINGBELL_MORE != 0 {
            return Err(RINGBELL_BAD_ARGUMENT);
        }
        push(&mut batch)?;
        if flags != 0 {
            batch.suspend();
        }
        Ok(())
    })
}

/// A receive, which any peer's next message may fill. It needs a buffer, even for the immediate of a
/// WRITE. `flags` is `RINGBELL_MORE` or 0.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_receive(
    rq: Option<&mut ringbell_srd_rq>,
    buffer: Option<&ringbell_slice>,
    id: u64,
    flags: u64,
) -> ringbell_result {
    receiving(rq, flags, |batch| Ok(batch.push(slice(buffer)?, id)?))
}

/// A receive into `count` slices, end to end.
///
/// # Safety
/// `list` has `count` slices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srd_receive_list(
    rq: Option<&mut ringbell_srd_rq>,
    list: *const ringbell_slice,
    count: usize,
    id: u64,
    flags: u64,
) -> ringbell_result {
    receiving(rq, flags, |batch| {
        // SAFETY: `list` is null or has `count` slices.
        let slices = unsafe { filled(list, count) }?;
        Ok(batch.push(&slices[..], id)?)
    })
}

/// Tells the device about the receives that were posted with `RINGBELL_MORE`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srd_ring_receives(rq: Option<&mut ringbell_srd_rq>) -> ringbell_result {
    receiving(rq, 0, |_| Ok(()))
}
