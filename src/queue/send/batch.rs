//! A run of requests that share one doorbell.

use core::fmt;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;

use super::Destination;
use super::encoder::{Cursor, Encoder, Work, Wrap};
use super::op::{self, Operands};
use super::poster::Poster;
use super::request::Request;
use crate::arch;
use crate::mlx5::wqe::opcode;
use crate::queue::ledger::{Audience, Position};
use crate::queue::payload::Payload;
use crate::{Connected, Doorbell, Inline, PostError, RC, RemoteAddress, Sink, Slice, Source, UD};

/// A run of requests that share one doorbell.
///
/// Each method starts a [`Request`], and its `push` writes it straight into the ring. The NIC hears
/// of them at [`ring`](Self::ring). A batch that is dropped rings too, so an early return strands
/// nothing; the requests of one that is forgotten go with the next.
#[must_use = "a batch does nothing until requests are pushed and it is rung"]
pub struct Batch<'q, T = RC> {
    pub(super) poster: &'q mut Poster,
    pub(super) doorbell: &'q Doorbell,
    pub(super) encoder: Encoder,
    /// Where the batch starts, where its last request starts, and where it ends.
    pub(super) start: Position,
    pub(super) last: Position,
    pub(super) head: Cursor,
    transport: PhantomData<T>,
}

impl<'q, T> Batch<'q, T> {
    #[inline(always)]
    pub(super) fn new(poster: &'q mut Poster, doorbell: &'q Doorbell) -> Self {
        Self {
            encoder: poster.encoder,
            start: poster.head,
            last: poster.head,
            head: poster.encoder.cursor(poster.head),
            poster,
            doorbell,
            transport: PhantomData,
        }
    }

    #[inline(always)]
    pub(super) fn push<O: Operands, P: Payload>(
        &mut self,
        work: Work<O, P>,
    ) -> Result<(), PostError> {
        if !self.push_if_usual(work) {
            // A copy made here, or the fast path would build the request in memory too.
            self.poster.push_slowly(&mut { work })?;
            self.catch_up(self.head.position);
        }
        Ok(())
    }

    /// Follows the poster past requests that it wrote itself. The last of them starts at `last`.
    #[inline(always)]
    pub(super) fn catch_up(&mut self, last: Position) {
        (self.last, self.head) = (last, self.encoder.cursor(self.poster.head));
    }

    /// Pushes a valid request that needs no look at the credits, and says whether it was one.
    #[inline(always)]
    pub(super) fn push_if_usual<O: Operands, P: Payload>(&mut self, work: Work<O, P>) -> bool {
        let (start, limits) = (self.head, &self.poster.limits);
        let size = work.payload.estimate(O::DIRECTION, &limits.payload);
        let free = || self.poster.stop.wrapping_sub(start.position.index());
        let usual = arch::usually(work.operands.admits(size, limits))
            && arch::usually(Work::<O, P>::blocks(size.segments) <= free())
            && arch::usually(!work.needs_unasked_cqe(limits));
        if usual {
            let (encoder, segments) = (self.encoder, size.segments);
            // SAFETY: blocks before `stop` are free and in the cursor's stretch, and an estimate
            // that is admitted is exact.
            self.head =
                unsafe { encoder.write(start, Wrap::Never, work, segments, Audience::Caller) };
            (self.last, self.poster.head) = (start.position, self.head.position);
        }
        usual
    }

    /// Tells the NIC about the batch: by BlueFlame if it is one request that fits the register,
    /// and otherwise by one 8-byte doorbell.
    #[inline(always)]
    pub fn ring(self) {
        let batch = ManuallyDrop::new(self);
        if batch.head.position == batch.start {
            return batch.poster.ring_pending(batch.doorbell);
        }
        let positions = [batch.start, batch.last, batch.head.position];
        batch.poster.ring(batch.encoder, batch.doorbell, positions);
    }

    /// Rings for the one request that has been pushed, with nothing before it waiting.
    #[cfg(any(feature = "capi", feature = "ibv-compat"))]
    #[inline(always)]
    pub(super) fn ring_lone(&self) {
        let (start, head) = (self.start, self.head.position);
        if head == start.after(1) && arch::usually(self.doorbell.holds(1)) {
            self.poster
                .ring(self.encoder, self.doorbell, [start, start, head]);
        } else {
            self.poster.ring_from(start, self.doorbell);
        }
    }

    /// A request that does nothing. Signalled, it reports that all before it have completed.
    #[inline(always)]
    pub fn nop(&mut self) -> Request<'_, 'q, T, op::Nop, Inline<'static>> {
        Request::new(self, opcode::NOP, op::Nop(()), Inline(&[]))
    }
}

impl<'q, T: Connected> Batch<'q, T> {
    /// A SEND, which fills the peer's next receive.
    #[inline(always)]
    pub fn send<P: Source>(&mut self, data: P) -> Request<'_, 'q, T, op::Send, P> {
        Request::new(self, opcode::SEND, op::Send(()), data)
    }

    /// A WRITE of `data` into the peer's memory.
    #[inline(always)]
    pub fn write<P: Source>(
        &mut self,
        data: P,
        to: RemoteAddress,
    ) -> Request<'_, 'q, T, op::Write, P> {
        Request::new(self, opcode::WRITE, op::Write(to), data)
    }
}

impl<'q> Batch<'q, RC> {
    /// A READ of the peer's memory that fills `buffers`.
    ///
    /// A later request that sends those bytes needs [`fence`](Request::fence).
    #[inline(always)]
    pub fn read<P: Sink>(
        &mut self,
        buffers: P,
        from: RemoteAddress,
    ) -> Request<'_, 'q, RC, op::Read, P> {
        Request::new(self, opcode::READ, op::Read(from), buffers)
    }

    /// Atomically adds to the peer's 8-byte word.
    ///
    /// `result` gets the old value: see [`AtomicOrder::decode`](crate::AtomicOrder::decode).
    #[inline(always)]
    pub fn fetch_add<'r>(
        &mut self,
        result: Slice<'r>,
        target: RemoteAddress,
        addend: u64,
    ) -> Request<'_, 'q, RC, op::Atomic, Slice<'r>> {
        let operands = op::Atomic::fetch_add(target, addend);
        Request::new(self, opcode::FETCH_ADD, operands, result)
    }

    /// Atomically sets the peer's 8-byte word to `new` if it equals `expected`.
    ///
    /// `result` gets the old value: see [`AtomicOrder::decode`](crate::AtomicOrder::decode).
    #[inline(always)]
    pub fn compare_swap<'r>(
        &mut self,
        result: Slice<'r>,
        target: RemoteAddress,
        expected: u64,
        new: u64,
    ) -> Request<'_, 'q, RC, op::Atomic, Slice<'r>> {
        let operands = op::Atomic::compare_swap(target, expected, new);
        Request::new(self, opcode::COMPARE_SWAP, operands, result)
    }
}

impl<'q> Batch<'q, UD> {
    /// A datagram, which fills the destination's next receive after a 40-byte header area.
    #[inline(always)]
    pub fn send_to<'d, P: Source>(
        &mut self,
        data: P,
        to: &'d Destination,
    ) -> Request<'_, 'q, UD, op::SendTo<'d>, P> {
        Request::new(self, opcode::SEND, op::SendTo(to), data)
    }

    /// Pushes each datagram to its destination, and returns how many it took.
    ///
    /// It stops short when the ring fills or at a datagram that is not valid, and fails only if it
    /// took none. So to resume, call it again with the rest.
    ///
    /// Datagram `i` has the id `first_id + i`. The last one taken is signalled.
    #[inline(always)]
    pub fn send_burst<'d, P: Source>(
        &mut self,
        datagrams: impl IntoIterator<Item = (P, &'d Destination)>,
        first_id: u64,
    ) -> Result<usize, PostError> {
        let mut taken = 0;
        for (data, to) in datagrams {
            let id = first_id.wrapping_add(taken as u64);
            match self.send_to(data, to).id(id).push() {
                Ok(()) => taken += 1,
                Err(refusal) if taken == 0 => return Err(refusal),
                Err(_) => break,
            }
        }
        if taken != 0 {
            self.signal_last(Audience::Caller);
        }
        Ok(taken)
    }
}

impl<T> Drop for Batch<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.poster.ring_pending(self.doorbell);
    }
}

impl<T> fmt::Debug for Batch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("requests", &self.head.position.requests_since(self.start))
            .finish_non_exhaustive()
    }
}
