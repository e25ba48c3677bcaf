//! Send requests that may take a buffer. Each is the core's request, under a ticket for its id.

use super::backlog::{Hidden, Place};
use super::pool::{Buffer, Refused};
use super::ticket;
use crate::arch::usually;
use crate::error::PostError;
use crate::mlx5::wqe::flag;
use crate::queue::ledger::{Position, SignalledFor};
use crate::queue::payload::{Inline, Payload, Sink, Source};
use crate::queue::send::batch::Batch;
use crate::queue::send::destination::Destination;
use crate::queue::send::encoder::Work;
use crate::queue::send::op::{self, Message, Op};
use crate::queue::send::poster::Poster;
use crate::queue::send::request::Request;
use crate::queue::transport::{Connected, RC, UD};
use crate::region::local::Slice;
use crate::region::remote::RemoteAddress;

/// A [`Buffer`], or whatever a [`Batch`] takes. It must stay unnameable outside the crate, and have no
/// subtrait there, since `split` makes a slice of a buffer.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not the data of a request",
    note = "move a `Buffer` in, or use `region.slice(..)?` or `Inline(bytes)`"
)]
pub trait Data: Sized {
    type Payload: Payload;
    type Refusal;
    const IS_BUFFER: bool;

    /// Its payload, and itself if it is a buffer.
    fn split(self) -> (Self::Payload, Option<Buffer>);
    fn refusal(error: PostError, buffer: Option<Buffer>) -> Self::Refusal;
}

impl<P: Payload> Data for P {
    type Payload = P;
    type Refusal = PostError;
    const IS_BUFFER: bool = false;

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
    const IS_BUFFER: bool = true;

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

#[inline(always)]
fn is_signalled<O, P>(work: &Work<O, P>) -> bool {
    work.flags & flag::CQ_UPDATE != 0
}

/// The poster's side of a QP's backlog.
pub(super) struct Lender {
    next: Place,
    /// A buffer may wait for a later completion, so each request needs a record.
    is_waiting: bool,
}

impl Lender {
    pub fn new(next: Place) -> Self {
        let is_waiting = false;
        Self { next, is_waiting }
    }

    /// The ticket of a request that needs no record.
    #[inline(always)]
    fn ticket_alone<O, P>(&self, work: &Work<O, P>, buffer: Option<u64>) -> Option<u64> {
        let ticket = match buffer {
            Some(ticket) => is_signalled(work).then_some(ticket),
            None => ticket::of_id(work.id),
        };
        ticket.filter(|_| usually(!self.is_waiting))
    }

    /// Fills the next record, for a request that has been pushed under its ticket.
    #[inline(always)]
    fn record<O, P>(&mut self, work: &Work<O, P>, buffer: Option<u64>) {
        self.next = self.next.fill(work.id, buffer.unwrap_or(0));
        self.is_waiting = !is_signalled(work);
    }

    /// As [`Batch::push_if_usual`]. It also declines the signalled request that ends a wait.
    #[inline(always)]
    fn push_if_usual<T, O: Op, P: Payload>(
        &mut self,
        batch: &mut Batch<'_, T>,
        work: Work<O, P>,
        buffer: Option<u64>,
    ) -> bool {
        if let Some(id) = self.ticket_alone(&work, buffer) {
            return batch.push_if_usual(Work { id, ..work });
        }
        let id = ticket::of_place(self.next);
        let is_pushed = !is_signalled(&work)
            && usually(self.next.is_free())
            && batch.push_if_usual(Work { id, ..work });
        if is_pushed {
            self.record(&work, buffer);
        }
        is_pushed
    }

    #[cold]
    #[inline(never)]
    fn push_slowly<O: Op, P: Payload>(
        &mut self,
        poster: &mut Poster,
        &mut work: &mut Work<O, P>,
        buffer: Option<u64>,
    ) -> Result<(), PostError> {
        if let Some(id) = self.ticket_alone(&work, buffer) {
            return poster.push_slowly(&mut Work { id, ..work });
        }
        let (start, place, id) = (poster.head, self.next, ticket::of_place(self.next));
        if !place.is_free() {
            return Err(PostError::Full);
        }
        poster.push_slowly(&mut Work { id, ..work })?;
        self.record(&work, buffer);
        self.hear_of_own_signal(poster, start, place);
        Ok(())
    }

    /// If the queue signalled the request at `start` for its own sake, has the poll report that to us.
    fn hear_of_own_signal(&mut self, poster: &Poster, start: Position, place: Place) {
        let slot = poster.encoder.ledger.slot(start.index());
        if let Some(sent) = slot.sent(start.index())
            && sent.signalled_for == SignalledFor::Queue
        {
            slot.record_end(sent.end, SignalledFor::Caller);
            place.hide(Hidden::Success);
            self.is_waiting = false;
        }
    }
}

/// A [`Batch`] whose requests may take a [`Buffer`] in place of a slice.
///
/// A request with a buffer is signalled, unless it is [told not to be](OwnedRequest::unsignalled). Any
/// other is as in a `Batch`.
#[must_use = "a batch does nothing until requests are pushed and it is rung"]
pub struct OwnedBatch<'q, T = RC> {
    batch: Batch<'q, T>,
    lender: &'q mut Lender,
}

impl<'q, T> OwnedBatch<'q, T> {
    #[inline(always)]
    pub(super) fn new(batch: Batch<'q, T>, lender: &'q mut Lender) -> Self {
        Self { batch, lender }
    }

    #[inline(always)]
    fn request<'b, O: Op, D: Data>(
        &'b mut self,
        data: D,
        start: impl FnOnce(&'b mut Batch<'q, T>, D::Payload) -> Request<'b, 'q, T, O, D::Payload>,
    ) -> OwnedRequest<'b, 'q, T, O, D> {
        let (payload, buffer) = data.split();
        let request = start(&mut self.batch, payload);
        OwnedRequest {
            request: if D::IS_BUFFER {
                request.signal(0)
            } else {
                request
            },
            lender: self.lender,
            buffer,
        }
    }

    /// See [`Batch::nop`].
    #[inline(always)]
    pub fn nop(&mut self) -> OwnedRequest<'_, 'q, T, op::Nop, Inline<'static>> {
        self.request(Inline(&[]), |batch, _| batch.nop())
    }

    /// Sees that a completion is due for each buffer that waits, and says whether there was room to.
    pub(super) fn end_wait(mut self) -> bool {
        let place = self.lender.next;
        if self.lender.is_waiting {
            if self.nop().signal(0).push().is_err() {
                return false;
            }
            place.hide(Hidden::SuccessOrFlush);
        }
        true
    }

    /// Tells the NIC about the batch: see [`Batch::ring`].
    #[inline(always)]
    pub fn ring(self) {
        self.batch.ring();
    }
}

impl<'q, T: Connected> OwnedBatch<'q, T> {
    /// A SEND: see [`Batch::send`].
    #[inline(always)]
    pub fn send<D: Data<Payload: Source>>(
        &mut self,
        data: D,
    ) -> OwnedRequest<'_, 'q, T, op::Send, D> {
        self.request(data, Batch::send)
    }

    /// A WRITE: see [`Batch::write`].
    #[inline(always)]
    pub fn write<D: Data<Payload: Source>>(
        &mut self,
        data: D,
        to: RemoteAddress,
    ) -> OwnedRequest<'_, 'q, T, op::Write, D> {
        self.request(data, |batch, data| batch.write(data, to))
    }
}

impl<'q> OwnedBatch<'q, RC> {
    /// A READ: see [`Batch::read`]. It fills a buffer's length, so [set](Buffer::set_len) that first.
    #[inline(always)]
    pub fn read<D: Data<Payload: Sink>>(
        &mut self,
        buffer: D,
        from: RemoteAddress,
    ) -> OwnedRequest<'_, 'q, RC, op::Read, D> {
        self.request(buffer, |batch, buffer| batch.read(buffer, from))
    }

    /// See [`Batch::fetch_add`]. `result` is a slice or a buffer of 8 bytes.
    #[inline(always)]
    pub fn fetch_add<'r, D: Data<Payload = Slice<'r>>>(
        &mut self,
        result: D,
        target: RemoteAddress,
        addend: u64,
    ) -> OwnedRequest<'_, 'q, RC, op::Atomic, D> {
        self.request(result, |batch, to| batch.fetch_add(to, target, addend))
    }

    /// See [`Batch::compare_swap`]. `result` is a slice or a buffer of 8 bytes.
    #[inline(always)]
    pub fn compare_swap<'r, D: Data<Payload = Slice<'r>>>(
        &mut self,
        result: D,
        target: RemoteAddress,
        expected: u64,
        new: u64,
    ) -> OwnedRequest<'_, 'q, RC, op::Atomic, D> {
        self.request(result, |batch, to| {
            batch.compare_swap(to, target, expected, new)
        })
    }
}

impl<'q> OwnedBatch<'q, UD> {
    /// A datagram: see [`Batch::send_to`].
    #[inline(always)]
    pub fn send_to<'d, D: Data<Payload: Source>>(
        &mut self,
        data: D,
        to: &'d Destination,
    ) -> OwnedRequest<'_, 'q, UD, op::SendTo<'d>, D> {
        self.request(data, |batch, data| batch.send_to(data, to))
    }
}

/// One request of an [`OwnedBatch`], with its options still open.
#[must_use = "a request is not posted until it is pushed"]
pub struct OwnedRequest<'b, 'q, T, O, D: Data> {
    request: Request<'b, 'q, T, O, D::Payload>,
    lender: &'b mut Lender,
    buffer: Option<Buffer>,
}

impl<T, O: Op, D: Data> OwnedRequest<'_, '_, T, O, D> {
    /// Asks for a completion that carries `id`: see [`Request::signal`].
    #[inline(always)]
    pub fn signal(self, id: u64) -> Self {
        let request = self.request.signal(id);
        Self { request, ..self }
    }

    /// Sets the id of its outcome, which is 0 by default, and leaves it signalled or not.
    #[inline(always)]
    pub fn id(self, id: u64) -> Self {
        let request = self.request.id(id);
        Self { request, ..self }
    }

    /// See [`Request::fence`].
    #[inline(always)]
    pub fn fence(self) -> Self {
        let request = self.request.fence();
        Self { request, ..self }
    }

    /// See [`Request::solicit`].
    #[inline(always)]
    pub fn solicit(self) -> Self {
        let request = self.request.solicit();
        Self { request, ..self }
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
        let Request { batch, work } = self.request;
        let buffer = self.buffer.map(|mut buffer| {
            buffer.set_id(work.id);
            buffer.into_ticket()
        });
        // SAFETY: a refused request changes nothing, so no queue or record has the ticket.
        let refusal =
            |error| D::refusal(error, buffer.map(|it| unsafe { Buffer::from_ticket(it) }));
        if !self.lender.push_if_usual(batch, work, buffer) {
            // A copy made here, as in `Batch::push`.
            let payload = work.payload.slimmed(O::DIRECTION);
            (self.lender)
                .push_slowly(batch.poster, &mut Work { payload, ..work }, buffer)
                .map_err(refusal)?;
            batch.catch_up(batch.head.position);
        }
        Ok(())
    }
}

impl<T, O: Message> OwnedRequest<'_, '_, T, O, Buffer> {
    /// Asks for no completion. If the request fails, its buffer still comes with that outcome.
    /// Otherwise it goes back to its pool, in the poll that finds a later request complete.
    ///
    /// The queue [signals](crate::Signalling) about one request in each half ring. With fewer buffers
    /// than that, signal some yourself, or [`drain`](super::OwnedQueuePair::drain) when they run out.
    #[inline(always)]
    pub fn unsignalled(mut self) -> Self {
        self.request.work.flags &= !flag::CQ_UPDATE;
        self
    }
}
