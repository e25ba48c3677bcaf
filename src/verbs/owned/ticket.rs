//! The ids that owned queues post with, and how an outcome is traded for its buffer.
//!
//! | Low bits | The rest |
//! |---|---|
//! | `00` | A buffer, which keeps the caller's id. Every receive has one. |
//! | `x1` | The caller's id, below 2^63, for a request with no buffer |
//! | `10` | A record of a [`Backlog`], which keeps both |

use core::ptr::NonNull;

use super::backlog::{Backlog, Hidden, Place};
use super::pool::{Buffer, Refused};
use crate::arch::usually;
use crate::error::PostError;
use crate::mlx5::cqe::opcode;
use crate::mlx5::operation::Operation;
use crate::mlx5::syndrome::Status;
use crate::queue::cq::completion::Completion;
use crate::queue::cq::outcome::{CompletionError, Outcome, Undelivered};
use crate::region::local::Slice;

const BARE: u64 = 1;
const RECORD: u64 = 2;

/// The ticket of a request with no buffer, if its id leaves room for the mark.
#[inline(always)]
pub(crate) fn of_id(id: u64) -> Option<u64> {
    (id >> 63 == 0).then_some(id << 1 | BARE)
}

#[inline(always)]
pub(super) fn of_place(place: Place) -> u64 {
    place.0.as_ptr().expose_provenance() as u64 | RECORD
}

#[inline(always)]
fn place_of(ticket: u64) -> Option<Place> {
    let record = || core::ptr::with_exposed_provenance_mut((ticket - RECORD) as usize);
    (ticket & (BARE | RECORD) == RECORD).then(|| NonNull::new(record()).map(Place))?
}

/// Lets `push` post a receive into the whole of `buffer`, under a ticket.
#[inline(always)]
pub(crate) fn lend_to_receive(
    mut buffer: Buffer,
    id: u64,
    push: impl FnOnce(Slice<'static>, u64) -> Result<(), PostError>,
) -> Result<(), Refused> {
    buffer.set_id(id);
    let (whole, ticket) = (buffer.whole(), buffer.into_ticket());
    push(whole, ticket).map_err(|error| Refused {
        error,
        // SAFETY: a refused request changes nothing, so no queue has the ticket.
        buffer: unsafe { Buffer::from_ticket(ticket) },
    })
}

/// The buffer that a ticket names, if it names one itself.
///
/// # Safety
/// If it does, as for [`Buffer::from_ticket`].
#[inline(always)]
pub(crate) unsafe fn buffer_of(ticket: u64) -> Option<Buffer> {
    // SAFETY: such a ticket is a buffer's, and the caller promises the rest.
    (ticket != 0 && ticket & (BARE | RECORD) == 0).then(|| unsafe { Buffer::from_ticket(ticket) })
}

/// Puts the caller's id back in an outcome, and takes its buffer. It gives `None` for one that
/// nobody asked to hear of.
///
/// # Safety
/// The outcome's id, if it has one, is a ticket, and is redeemed only this once. The outcomes of one
/// backlog come here in their order, on one thread at a time.
#[inline(always)]
pub(crate) unsafe fn redeem(outcome: Outcome) -> Option<(Outcome, Option<Buffer>)> {
    // SAFETY: the request has ended, and the caller promises the rest.
    unsafe {
        match outcome {
            Ok(mut done) if done.received => {
                let mut buffer = Buffer::from_ticket(done.id);
                done.id = buffer.id();
                buffer.set_received(bytes_in_buffer(&done));
                Some((Ok(done), Some(buffer)))
            }
            Ok(done) => {
                let (id, buffer) = claim_success(done.id)?;
                Some((Ok(Completion { id, ..done }), buffer))
            }
            Err(error) => redeem_error(error),
        }
    }
}

/// A WRITE with immediate takes a receive, and puts its bytes elsewhere.
#[inline(always)]
fn bytes_in_buffer(received: &Completion) -> u32 {
    // The SENDs have the higher opcodes, and this test needs no 64-bit constant.
    match usually(received.tail.opcode() > opcode::RESP_WR_IMM) {
        true => received.byte_count(),
        false => 0,
    }
}

/// As [`claim`], in the hot loop.
///
/// # Safety
/// As for [`redeem`].
#[inline(always)]
unsafe fn claim_success(ticket: u64) -> Option<(u64, Option<Buffer>)> {
    // SAFETY: the low bits say what the ticket names, and the caller promises the rest.
    unsafe {
        if usually(ticket & (BARE | RECORD) == 0) {
            let buffer = Buffer::from_ticket(ticket);
            return Some((buffer.id(), Some(buffer)));
        }
        if usually(ticket & BARE != 0) {
            return Some((ticket >> 1, None));
        }
        let Settled { id, buffer } = settle_success(ticket);
        (buffer != HIDDEN).then(|| (id, buffer_of(buffer)))
    }
}

#[repr(C)]
struct Settled {
    id: u64,
    /// Its ticket, 0, or `HIDDEN`.
    buffer: u64,
}

const HIDDEN: u64 = 1;

/// With this ABI it cannot unwind, which spares the hot loop the stores that would prepare for that.
///
/// # Safety
/// As for [`redeem`].
#[cold]
#[inline(never)]
unsafe extern "C" fn settle_success(ticket: u64) -> Settled {
    // SAFETY: the caller promises the same.
    let (id, buffer, hidden) = unsafe { claim(ticket) };
    let buffer = match hidden {
        Hidden::Nothing => buffer.map_or(0, Buffer::into_ticket),
        _ => HIDDEN,
    };
    Settled { id, buffer }
}

/// The caller's id, the buffer, and what is hidden. The buffers of the unsignalled requests before it
/// go back to their pools.
///
/// # Safety
/// As for [`redeem`].
unsafe fn claim(ticket: u64) -> (u64, Option<Buffer>, Hidden) {
    // SAFETY: the low bits say what the ticket names, and the caller promises the rest.
    unsafe {
        if let Some(buffer) = buffer_of(ticket) {
            return (buffer.id(), Some(buffer), Hidden::Nothing);
        }
        let Some(place) = place_of(ticket) else {
            return (ticket >> 1, None, Hidden::Nothing);
        };
        let entry = Backlog::settle(place, |earlier| drop(buffer_of(earlier)));
        (entry.id, buffer_of(entry.buffer), entry.hidden)
    }
}

/// # Safety
/// As for [`redeem`].
#[cold]
#[inline(never)]
unsafe fn redeem_error(error: CompletionError) -> Option<(Outcome, Option<Buffer>)> {
    // SAFETY: the caller promises the same.
    let Some((id, mut buffer, hidden)) = error.id().map(|ticket| unsafe { claim(ticket) }) else {
        return Some((Err(error), None));
    };
    let is_receive = |operation| matches!(operation, Operation::Receive | Operation::ReceiveWrite);
    let outcome = match error {
        CompletionError::Failed(mut failure) => {
            let is_flush = matches!(failure.status, Status::Flushed | Status::Abandoned);
            if is_flush && hidden == Hidden::SuccessOrFlush {
                return None;
            }
            if let Some(buffer) = buffer.as_mut().filter(|_| is_receive(failure.operation)) {
                buffer.clear();
            }
            failure.id = id;
            Err(CompletionError::Failed(failure))
        }
        CompletionError::Undelivered(undelivered) => {
            let done = *undelivered.completion();
            let (done, payload) = (Completion { id, ..done }, undelivered.payload());
            // The poller writes no buffer of a dropped QP, but this one is known to be ours.
            let is_delivered = buffer.as_mut().is_some_and(|buffer| {
                buffer.clear();
                !undelivered.too_long && buffer.extend_from_slice(payload).is_ok()
            });
            let undelivered = Undelivered::new(done, payload, undelivered.too_long);
            (is_delivered.then_some(done)).ok_or(CompletionError::Undelivered(undelivered))
        }
        CompletionError::BadEntry(_) => Err(error),
    };
    Some((outcome, buffer))
}
