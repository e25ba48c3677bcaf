//! A run of requests that share one doorbell.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use crate::arch::{self, Segment};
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
    /// The block at `start`, while all requests have gone by the fast path and so none wraps.
    pub(crate) first: Option<NonNull<Segment>>,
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
            // SAFETY: the block is within the ring, which is not null.
            first: Some(unsafe { NonNull::new_unchecked(poster.encoder.block(head)) }),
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
        (self.last, self.head) = (last, self.poster.encoder.cursor(self.poster.head));
        self.first = None;
    }

    /// Pushes a valid request that needs no look at the credits, and says whether it was one.
    #[inline(always)]
    pub(crate) fn push_if_usual<O: Operands, P: Payload>(&mut self, work: Work<O, P>) -> bool {
        let (start, poster, limits) = (self.head, &*self.poster, &self.poster.limits);
        let size = work.payload.estimate(O::DIRECTION, &limits.payload);
        let blocks = Work::<O, P>::blocks(size.segments);
        let usual = arch::usually(work.operands.admits(size, limits))
            && arch::usually(poster.is_before_stop(start.position, blocks, work.flags))
            && arch::usually(!work.needs_unasked_cqe(limits));
        if usual {
            let (encoder, segments) = (self.encoder, size.segments);
            // Before the WQE, so that a lone request's copy of that can come from registers.
            (self.last, self.poster.head) = (start.position, start.position.after(blocks));
            // SAFETY: blocks before a stop are free and in the cursor's run, and an estimate
            // that is admitted is exact.
            self.head =
                unsafe { encoder.write(start, Wrap::Never, work, segments, SignalledFor::Caller) };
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
            _ if batch.last != start => {
                poster.ring_plainly(poster.encoder, doorbell, batch.last, head)
            }
            Some(first) if head != start => {
                // Among many QPs these are out of the cache, and the next post's fence waits for them.
                arch::prefetch(encoder.block(batch.head));
                arch::prefetch(encoder.slot(batch.head));
                poster.ring_lone(encoder, doorbell, first, [start, head]);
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
