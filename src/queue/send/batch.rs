//! A run of requests that share one doorbell.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;

use crate::arch;
use crate::error::PostError;
use crate::queue::doorbell::Doorbell;
use crate::queue::ledger::{Position, SignalledFor};
use crate::queue::payload::Payload;
use crate::queue::send::encoder::{Cursor, Encoder, Work, Wrap};
use crate::queue::send::op::Operands;
use crate::queue::send::poster::Poster;
use crate::queue::transport::RC;

/// A run of requests that share one doorbell.
///
/// Each method starts a [`Request`](crate::Request), and its `push` writes it straight into the ring. The NIC hears
/// of them at [`ring`](Self::ring). A batch that is dropped rings too, so an early return strands
/// nothing; the requests of one that is forgotten go with the next.
#[must_use = "a batch does nothing until requests are pushed and it is rung"]
pub struct Batch<'q, T = RC> {
    pub(crate) poster: &'q mut Poster,
    pub(crate) doorbell: &'q Doorbell,
    pub(crate) encoder: Encoder,
    /// Where the batch starts, where its last request starts, and where it ends.
    pub(crate) start: Position,
    pub(crate) last: Position,
    pub(crate) head: Cursor,
    /// The place of `start`, while all requests have gone by the fast path and so none wraps.
    pub(crate) first: Option<Cursor>,
    transport: PhantomData<T>,
}

impl<'q, T> Batch<'q, T> {
    #[inline(always)]
    pub(crate) fn new(poster: &'q mut Poster, doorbell: &'q Doorbell) -> Self {
        let head = poster.encoder.cursor(poster.head);
        Self {
            encoder: poster.encoder,
            start: poster.head,
            last: poster.head,
            head,
            first: Some(head),
            poster,
            doorbell,
            transport: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn push<O: Operands, P: Payload>(
        &mut self,
        work: Work<O, P>,
    ) -> Result<(), PostError> {
        if !self.push_if_usual(work) {
            // A copy made here, or the fast path would build the request in memory too.
            let payload = work.payload.slimmed(O::DIRECTION);
            self.poster.push_slowly(&mut Work { payload, ..work })?;
            self.catch_up(self.head.position);
        }
        Ok(())
    }

    /// Follows the poster past requests that it wrote itself. The last of them starts at `last`.
    #[inline(always)]
    pub(crate) fn catch_up(&mut self, last: Position) {
        (self.last, self.head) = (last, self.encoder.cursor(self.poster.head));
        self.first = None;
    }

    /// Pushes a valid request that needs no look at the credits, and says whether it was one.
    #[inline(always)]
    pub(crate) fn push_if_usual<O: Operands, P: Payload>(&mut self, work: Work<O, P>) -> bool {
        let (start, limits) = (self.head, &self.poster.limits);
        let size = work.payload.estimate(O::DIRECTION, &limits.payload);
        let free = || self.poster.stop.wrapping_sub(start.position.index());
        let usual = arch::usually(work.operands.admits(size, limits))
            && arch::usually(Work::<O, P>::blocks(size.segments) <= free())
            && arch::usually(!work.needs_unasked_cqe(limits));
        if usual {
            let (encoder, segments) = (self.encoder, size.segments);
            // SAFETY: blocks before `stop` are free and in the cursor's run, and an estimate
            // that is admitted is exact.
            self.head =
                unsafe { encoder.write(start, Wrap::Never, work, segments, SignalledFor::Caller) };
            (self.last, self.poster.head) = (start.position, self.head.position);
        }
        usual
    }

    /// Tells the NIC about the batch: by BlueFlame if it is one request that fits the register,
    /// and otherwise by one 8-byte doorbell. It equals `ibv_wr_complete`.
    #[doc(alias = "ibv_wr_complete")]
    #[inline(always)]
    pub fn ring(self) {
        let batch = ManuallyDrop::new(self);
        let (poster, encoder, doorbell) = (&*batch.poster, batch.encoder, batch.doorbell);
        let (start, head) = (batch.start, batch.head.position);
        match batch.first {
            _ if batch.last != start => poster.ring_plainly(encoder, doorbell, batch.last, head),
            Some(first) if head != start => {
                // Among many QPs these are out of the cache, and the next post's fence waits for them.
                crate::arch::prefetch_next_line(encoder.block(first));
                crate::arch::prefetch_next_line(encoder.slot(first));
                poster.ring_lone(encoder, doorbell, first, head);
            }
            _ => poster.ring_pending(doorbell),
        }
    }
}

impl<T> Drop for Batch<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.poster.ring_pending(self.doorbell);
    }
}
