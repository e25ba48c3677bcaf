//! Zero-copy in safe code: a [`Buffer`] moves into a request, and comes back with that very request's
//! outcome. As on the other transports, a request's id in the ledger is a ticket that names its buffer.

use core::fmt;
use std::boxed::Box;
use std::io::{Read, Write};
use std::os::fd::BorrowedFd;

use super::{
    Address, CompletionQueue, Destination, Device, QueuePair, QueuePairBuilder, ReceiveQueue,
};
use crate::arch::usually;
use crate::efa::ledger::Ledger;
use crate::efa::payload::Payload;
use crate::efa::{self, Batch, NO_RECEIVE, ReceiveBatch, Request, Sink, Source};
use crate::error::PostError;
use crate::mlx5::operation::Operation;
use crate::queue::cq::outcome::{CompletionError, Outcome};
use crate::queue::send::op::{self, Message};
use crate::region::local::Slice;
use crate::region::remote::RemoteAddress;
use crate::verbs::error::ensure_match;
use crate::verbs::owned::ticket::{buffer_of, lend_to_receive, of_id};
use crate::verbs::{Buffer, CompletionOptions, Error, Refused};

/// The low bits of a ticket that names a box, which holds an id too large to be marked.
const BOXED: u64 = 2;

#[inline(always)]
fn ticket_of(id: u64) -> u64 {
    let boxed = || Box::into_raw(Box::new(id)).expose_provenance() as u64 | BOXED;
    (of_id(id).filter(|&ticket| usually(ticket != NO_RECEIVE))).unwrap_or_else(boxed)
}

/// The caller's id, and the buffer.
///
/// # Safety
/// It is a ticket or `NO_RECEIVE`, is claimed only this once, and its request has ended.
#[inline(always)]
unsafe fn claim(ticket: u64) -> (u64, Option<Buffer>) {
    // SAFETY: the low bits say what the ticket names, and the caller promises the rest.
    unsafe {
        match buffer_of(ticket) {
            Some(buffer) => (buffer.id(), Some(buffer)),
            None if ticket == NO_RECEIVE => (ticket, None),
            None if ticket & 1 != 0 => (ticket >> 1, None),
            None => (
                *Box::from_raw(core::ptr::with_exposed_provenance_mut(
                    (ticket - BOXED) as usize,
                )),
                None,
            ),
        }
    }
}

/// # Safety
/// As for [`claim`], of the outcome's id if it has one.
#[inline(always)]
unsafe fn redeem(mut outcome: Outcome) -> (Outcome, Option<Buffer>) {
    let (id, operation, bytes) = match &mut outcome {
        Ok(done) => {
            let (operation, bytes) = (done.operation(), done.byte_count());
            (&mut done.id, operation, bytes)
        }
        Err(CompletionError::Failed(failure)) => (&mut failure.id, failure.operation, 0),
        Err(_) => return (outcome, None),
    };
    let mut buffer;
    // SAFETY: the caller promises the same.
    (*id, buffer) = unsafe { claim(*id) };
    match (&mut buffer, operation) {
        // A length from the device is not trusted.
        (Some(it), Operation::Receive) => _ = it.set_len(it.capacity().min(bytes as usize)),
        (Some(it), Operation::ReceiveWrite) => it.clear(),
        _ => {}
    }
    (outcome, buffer)
}

/// The ledgers of an owned QP, for buffers that no outcome will bring back.
pub(super) struct Tickets([Ledger; 2]);

// SAFETY: a ledger is shared through atomics.
unsafe impl Send for Tickets {}
// SAFETY: only `release` reaches them.
unsafe impl Sync for Tickets {}

impl Tickets {
    /// # Safety
    /// The QP has been destroyed, no poller is left, and the ledgers' storage is live.
    pub unsafe fn release(self) {
        for ids in self.0.map(Ledger::ids) {
            for record in ids.outstanding().filter_map(|req_id| ids.retire(req_id)) {
                // SAFETY: the request has ended with its QP, and has just left its ledger.
                drop(unsafe { claim(record.id) });
            }
        }
    }
}

/// A [`CompletionQueue`] for [owned](QueuePairBuilder::create_owned) QPs. Each outcome comes with the
/// [`Buffer`] of its request, if that had one.
// The queue is never given out, since any other QP on it could post a ticket.
pub struct OwnedCompletionQueue(CompletionQueue);

impl Device {
    /// As [`completion_queue`](Self::completion_queue), for QPs that take [`Buffer`]s.
    pub fn owned_completion_queue(&self, capacity: u32) -> Result<OwnedCompletionQueue, Error> {
        self.completion_queue(capacity).map(OwnedCompletionQueue)
    }

    /// As [`completion_queue_with`](Self::completion_queue_with), for QPs that take [`Buffer`]s.
    pub fn owned_completion_queue_with(
        &self,
        capacity: u32,
        options: &CompletionOptions,
    ) -> Result<OwnedCompletionQueue, Error> {
        (self.completion_queue_with(capacity, options)).map(OwnedCompletionQueue)
    }
}

impl OwnedCompletionQueue {
    /// As [`CompletionQueue::poll`]. A receive's buffer holds its message, and is empty if it failed or
    /// a WRITE with immediate took it. Any other keeps its length.
    #[inline(always)]
    pub fn poll(&mut self, max: usize, deliver: impl FnMut(Outcome, Option<Buffer>)) -> usize {
        self.0.poll(max, redeeming(deliver))
    }

    /// The next outcome, if there is one.
    #[inline]
    pub fn poll_one(&mut self) -> Option<(Outcome, Option<Buffer>)> {
        let mut next = None;
        self.poll(1, |outcome, buffer| next = Some((outcome, buffer)));
        next
    }

    /// As [`CompletionQueue::reap`]. A dropped QP's buffers stay out of their pools until then.
    pub fn reap(&mut self, report: impl FnMut(Outcome, Option<Buffer>)) {
        self.0.reap(redeeming(report));
    }

    /// See [`CompletionQueue::arm`].
    pub fn arm(&mut self) -> Result<bool, Error> {
        self.0.arm()
    }

    /// See [`CompletionQueue::event_fd`].
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        self.0.event_fd()
    }
}

/// Only for the outcomes of an [`OwnedCompletionQueue`].
#[inline(always)]
fn redeeming(mut deliver: impl FnMut(Outcome, Option<Buffer>)) -> impl FnMut(Outcome) {
    #[inline(always)]
    move |outcome| {
        // SAFETY: only owned queues complete there, and each request has one outcome.
        let (outcome, buffer) = unsafe { redeem(outcome) };
        deliver(outcome, buffer);
    }
}

impl Drop for OwnedCompletionQueue {
    fn drop(&mut self) {
        // Outcomes that have left their ledgers would otherwise be discarded with their buffers.
        self.reap(|_, _| {});
    }
}

impl QueuePairBuilder<'_> {
    /// As [`create`](Self::create), for requests that take [`Buffer`]s. With `receive_cq`, receives
    /// complete there.
    pub fn create_owned(
        self,
        cq: &mut OwnedCompletionQueue,
        receive_cq: Option<&mut OwnedCompletionQueue>,
    ) -> Result<(OwnedQueuePair, OwnedReceiveQueue), Error> {
        ensure_match(
            self.receive_cq.is_none(),
            "an owned QP's receives complete on an owned queue: give that to `create_owned`",
        )?;
        let (qp, receives) = match receive_cq {
            Some(apart) => self.receive_cq(&mut apart.0).create(&mut cq.0),
            None => self.create(&mut cq.0),
        }?;
        let ledgers = [qp.core.poster.ledger(), receives.core.ledger()];
        qp.parts.books.tickets.get_or_init(|| Tickets(ledgers));
        Ok((OwnedQueuePair(qp), OwnedReceiveQueue(receives)))
    }
}

/// A [`QueuePair`] whose requests may take a [`Buffer`] in place of a slice.
#[derive(Debug)]
pub struct OwnedQueuePair(QueuePair);

impl OwnedQueuePair {
    /// Starts a run of requests that share doorbells. They may run in any order.
    #[inline(always)]
    pub fn batch(&mut self) -> OwnedBatch<'_> {
        OwnedBatch(self.0.batch())
    }

    /// See [`QueuePair::address`].
    pub fn address(&self) -> Address {
        self.0.address()
    }

    /// See [`QueuePair::connect_over`].
    pub fn connect_over(&self, stream: &mut (impl Read + Write)) -> Result<Destination, Error> {
        self.0.connect_over(stream)
    }

    /// Requests that have been pushed and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        self.0.outstanding()
    }
}

/// A [`Buffer`], or whatever a [`Batch`] takes. It must stay unnameable outside the crate, since
/// `split` makes a slice of a buffer.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the data of a request",
    note = "move a `Buffer` in, or use `region.slice(..)?` or `Inline(bytes)`"
)]
pub trait Data: Sized {
    type Payload: Payload;
    type Refusal;

    /// Its payload, and itself if it is a buffer.
    fn split(self) -> (Self::Payload, Option<Buffer>);
    fn refusal(error: PostError, buffer: Option<Buffer>) -> Self::Refusal;
}

impl<P: Payload> Data for P {
    type Payload = P;
    type Refusal = PostError;

    #[inline(always)]
    fn split(self) -> (P, Option<Buffer>) {
        (self, None)
    }

    #[inline(always)]
    fn refusal(error: PostError, _: Option<Buffer>) -> PostError {
        error
    }
}

impl Data for Buffer {
    type Payload = Slice<'static>;
    type Refusal = Refused;

    #[inline(always)]
    fn split(self) -> (Slice<'static>, Option<Buffer>) {
        (self.held(), Some(self))
    }

    #[inline(always)]
    fn refusal(error: PostError, buffer: Option<Buffer>) -> Refused {
        let buffer = buffer.expect("`split` gave one");
        Refused { error, buffer }
    }
}

/// A [`Batch`] whose requests may take a [`Buffer`] in place of a slice.
#[derive(Debug)]
#[must_use = "a batch does nothing until requests are pushed and it is rung"]
pub struct OwnedBatch<'q>(Batch<'q>);

impl<'q> OwnedBatch<'q> {
    /// A SEND: see [`Batch::send`].
    #[inline(always)]
    pub fn send<'b, D: Data<Payload: Source>>(
        &'b mut self,
        data: D,
        to: &'b efa::Destination,
    ) -> OwnedRequest<'b, 'q, op::Send, D> {
        OwnedRequest::new(data, |data| self.0.send(data, to))
    }

    /// A WRITE: see [`Batch::write`].
    #[inline(always)]
    pub fn write<'b, D: Data<Payload: Source>>(
        &'b mut self,
        data: D,
        to: &'b efa::Destination,
        at: RemoteAddress,
    ) -> OwnedRequest<'b, 'q, op::Write, D> {
        OwnedRequest::new(data, |data| self.0.write(data, to, at))
    }

    /// A READ: see [`Batch::read`]. It fills a buffer's length, so [set](Buffer::set_len) that first.
    #[inline(always)]
    pub fn read<'b, D: Data<Payload: Sink>>(
        &'b mut self,
        buffer: D,
        from: &'b efa::Destination,
        at: RemoteAddress,
    ) -> OwnedRequest<'b, 'q, op::Read, D> {
        OwnedRequest::new(buffer, |buffer| self.0.read(buffer, from, at))
    }

    /// Tells the device about the batch: see [`Batch::ring`].
    #[inline(always)]
    pub fn ring(self) {}
}

/// One request of an [`OwnedBatch`], with its options still open.
#[must_use = "a request is not posted until it is pushed"]
pub struct OwnedRequest<'b, 'q, O, D: Data> {
    request: Request<'b, 'q, O, D::Payload>,
    buffer: Option<Buffer>,
    id: u64,
}

impl<'b, 'q, O, D: Data> OwnedRequest<'b, 'q, O, D> {
    #[inline(always)]
    fn new(data: D, start: impl FnOnce(D::Payload) -> Request<'b, 'q, O, D::Payload>) -> Self {
        let (payload, buffer) = data.split();
        let request = start(payload);
        Self {
            request,
            buffer,
            id: 0,
        }
    }

    /// See [`Request::id`].
    #[inline(always)]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// See [`Request::immediate`].
    #[inline(always)]
    pub fn immediate(self, value: u32) -> Self
    where
        O: Message,
    {
        let request = self.request.immediate(value);
        Self { request, ..self }
    }

    /// Writes the request into the ring. If it is refused, nothing has changed, and the error is a
    /// [`Refused`] with the buffer, or where there is none a [`PostError`].
    #[inline(always)]
    pub fn push(self) -> Result<(), D::Refusal> {
        let ticket = match self.buffer {
            Some(mut buffer) => {
                buffer.set_id(self.id);
                buffer.into_ticket()
            }
            None => ticket_of(self.id),
        };
        // SAFETY: a refused request changes nothing, so no queue has the ticket.
        (self.request.id(ticket).push())
            .map_err(|error| D::refusal(error, unsafe { claim(ticket) }.1))
    }
}

/// The [`ReceiveQueue`] of an [`OwnedQueuePair`].
#[derive(Debug)]
pub struct OwnedReceiveQueue(ReceiveQueue);

impl OwnedReceiveQueue {
    /// Starts a run of receives that will share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> OwnedReceiveBatch<'_> {
        OwnedReceiveBatch(self.0.batch())
    }

    /// Receives that have been pushed and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        self.0.outstanding()
    }
}

/// A run of receives that share one doorbell. A batch that is dropped rings too.
#[derive(Debug)]
#[must_use = "a batch does nothing until receives are pushed and it is rung"]
pub struct OwnedReceiveBatch<'q>(ReceiveBatch<'q>);

impl OwnedReceiveBatch<'_> {
    /// Adds a receive into the whole capacity of `buffer`, whose outcome will carry `id`.
    #[inline(always)]
    pub fn push(&mut self, buffer: Buffer, id: u64) -> Result<(), Refused> {
        lend_to_receive(
            buffer,
            id,
            #[inline(always)]
            |whole, ticket| self.0.push(whole, ticket),
        )
    }

    /// Tells the device about the batch.
    #[inline(always)]
    pub fn ring(self) {}
}

impl fmt::Debug for OwnedCompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
