//! Posting as verbs does: the NIC alone checks keys and bounds, the caller alone signals, and work
//! that has not been rung can be taken back.

use core::mem::ManuallyDrop;

use super::encoder::Work;
use super::op::Operands;
use super::stepwise::Place;
use super::{Batch, Poster, SendRing, Signalling};
use crate::arch::Segment;
use crate::mlx5::wqe::Data;
use crate::queue::completion::verbs_rules::Listing;
use crate::queue::ledger::{Audience, Position};
use crate::queue::payload::{Direction, Payload, PayloadLimits, Size};
use crate::{AttachError, Binding, Doorbell, PostError, RC, RemoteKey, Storage};

/// A request but for its payload: the control segment's opcode, flags and immediate, and the `N`
/// segments that follow it.
#[derive(Clone, Copy)]
pub(crate) struct Head<const N: usize>(pub Segment, pub [Segment; N]);

impl<const N: usize> Operands for Head<N> {
    const SEGMENTS: u32 = N as u32;

    #[inline(always)]
    fn control(&self) -> Segment {
        self.0
    }

    #[inline(always)]
    fn encode(&self, put: impl FnMut(Segment)) {
        self.1.into_iter().for_each(put);
    }
}

/// One data segment that is not empty.
#[derive(Clone, Copy)]
pub(crate) struct Pointer(pub Data);

impl Payload for Pointer {
    #[inline(always)]
    fn measure(self, _: Direction, _: &PayloadLimits) -> Result<Size, PostError> {
        Ok(Size {
            segments: 1,
            bytes: 0,
        })
    }

    #[inline(always)]
    fn encode(self, mut put: impl FnMut(Segment)) {
        put(Segment::new(self.0.encode()));
    }
}

impl crate::Sink for Pointer {}

pub(crate) struct UncheckedQueue {
    pub(super) poster: Poster,
    pub(super) place: Place,
    /// Where the last request starts. It matters only while that has not been rung.
    pub(super) last: Position,
    /// Where it ends, if it came in steps or slowly. Any later one came in steps, and has one block.
    pub(super) last_end: Position,
    /// Where the first request after a ring last found a fence owed.
    fence_owed_at: Option<Position>,
    /// How many requests had been rung at a recent position, and that position.
    tally: (u64, Position),
}

/// Adds requests to an [`UncheckedQueue`].
pub(crate) struct Pusher<'q>(ManuallyDrop<Batch<'q, RC>>);

impl Pusher<'_> {
    /// Pushes a request that needs no look at the credits, and says whether it was one.
    #[inline(always)]
    pub fn push_if_usual<const N: usize>(
        &mut self,
        id: u64,
        head: Head<N>,
        payload: impl Payload,
    ) -> bool {
        let work = Work::new(0, head, payload);
        self.0.push_if_usual(Work { id, ..work })
    }
}

impl UncheckedQueue {
    pub const fn lines(blocks: u32) -> usize {
        Place::SPARE_LINES + SendRing::lines(blocks)
    }

    /// # Safety
    /// As for `CompletionQueue::attach_send`, and the queue does not outlive `storage`'s borrow.
    pub unsafe fn new(ring: &SendRing, storage: &mut [Storage]) -> Result<Self, AttachError> {
        Storage::require(storage, Self::lines(ring.blocks))?;
        let (spare, storage) = storage.split_first_chunk_mut().expect("it has the lines");
        // SAFETY: passed on to the caller. No limit of the transport is used.
        let (mut poster, place) = unsafe { (Poster::new::<RC>(ring, storage)?, Place::new(spare)) };
        poster.set_signalling(Signalling::Manual);
        Ok(Self {
            place,
            last: poster.head,
            last_end: poster.head,
            fence_owed_at: None,
            tally: (0, poster.head),
            poster,
        })
    }

    /// Lets the fast paths have the room that the poller has freed, and says whether they gained.
    pub fn top_up(&mut self) -> bool {
        self.tally = (self.rung(), self.poster.ledger.published());
        let (before, poster) = (self.poster.stop, &mut self.poster);
        if poster.credits.ready {
            poster.credits.catch_up(poster.ledger);
            poster.advance(poster.head);
        }
        poster.stop != before
    }

    #[inline(always)]
    pub(super) fn note_last(&mut self, start: Position) {
        (self.last, self.last_end) = (start, self.poster.head);
    }

    pub fn listing(&self) -> Listing {
        Listing::sender(self.poster.qp_number, self.poster.ledger)
    }

    /// Lets `push` add requests by the fast path. It does not ring.
    #[inline(always)]
    pub fn quickly<R>(&mut self, doorbell: &Doorbell, push: impl FnOnce(&mut Pusher) -> R) -> R {
        self.place.is_stale = true;
        let mut pusher = Pusher(ManuallyDrop::new(Batch::new(&mut self.poster, doorbell)));
        pusher.0.last = self.last;
        let result = push(&mut pusher);
        self.last = pusher.0.last;
        result
    }

    /// Lets `push` add one request by the fast path, when nothing is waiting, and rings if it did.
    #[inline(always)]
    pub fn post_lone(
        &mut self,
        doorbell: &Doorbell,
        push: impl FnOnce(&mut Pusher) -> bool,
    ) -> bool {
        self.place.is_stale = true;
        let mut pusher = Pusher(ManuallyDrop::new(Batch::new(&mut self.poster, doorbell)));
        if !push(&mut pusher) {
            return false;
        }
        pusher.0.ring_lone();
        true
    }

    #[inline(always)]
    fn slowly(
        &mut self,
        doorbell: &Doorbell,
        push: impl FnOnce(&mut Batch<'_>) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        self.tally = (self.rung(), self.poster.ledger.published());
        self.place.is_stale = true;
        let start = self.poster.head;
        if self.poster.fence_owed && start == self.tally.1 {
            self.fence_owed_at = Some(start);
        }
        push(&mut ManuallyDrop::new(Batch::new(
            &mut self.poster,
            doorbell,
        )))?;
        self.note_last(start);
        Ok(())
    }

    /// Pushes any request. It does not ring.
    #[inline(always)]
    pub fn push<const N: usize>(
        &mut self,
        doorbell: &Doorbell,
        id: u64,
        head: Head<N>,
        payload: impl Payload,
    ) -> Result<(), PostError> {
        // The slow path can add its fence only if it sees the one that was asked for.
        let [low, high] = head.0.words();
        let flags = (high >> 24) as u8;
        let head = Head(Segment::new([low, high & !(0xff << 24)]), head.1);
        let work = Work::new(0, head, payload);
        self.slowly(doorbell, |batch| batch.push(Work { id, flags, ..work }))
    }

    /// Pushes a bind, or without a binding an invalidation of `key`. It does not ring.
    pub fn push_key_change(
        &mut self,
        doorbell: &Doorbell,
        (id, flags): (u64, u8),
        change: Result<Binding<'_>, RemoteKey>,
    ) -> Result<(), PostError> {
        self.slowly(doorbell, |batch| match change {
            Ok(binding) => batch.bind(binding).id(id).flags(flags).push(),
            Err(key) => batch.invalidate(key).id(id).flags(flags).push(),
        })
    }

    /// Replaces the segments after the control segment of the last request, if it has not been rung.
    pub fn readdress(&mut self, address: [Segment; 3]) {
        if self.poster.ledger.published() != self.poster.head {
            let block = self.poster.encoder.wqes.block(self.last.index());
            // SAFETY: they fill the request's first block, and the NIC does not know of it yet.
            unsafe { block.add(1).cast::<[Segment; 3]>().write(address) };
        }
    }

    /// Rings for whatever has been pushed.
    #[inline(always)]
    pub fn ring(&self, doorbell: &Doorbell) {
        self.ring_since(self.last, doorbell);
    }

    #[inline(always)]
    pub(super) fn ring_since(&self, last: Position, doorbell: &Doorbell) {
        let poster = &self.poster;
        let start = poster.ledger.published();
        if start != poster.head {
            poster.ring(poster.encoder, doorbell, [start, last, poster.head]);
        }
    }

    /// Forgets every request that has not been rung.
    pub fn take_back(&mut self) {
        let poster = &mut self.poster;
        let rung = poster.ledger.published();
        for ahead in 0..poster.head.entries_since(rung) {
            let slot = poster.ledger.slot(rung.index().wrapping_add(ahead));
            slot.record_end(rung, Audience::Caller);
        }
        if poster.head != rung {
            (poster.head, poster.fence_owed) = (rung, self.fence_owed_at == Some(rung));
        }
        poster.set_ready(true);
        (self.last_end, self.place.is_stale) = (rung, true);
    }

    /// Starts again from index 0, as the NIC does after a reset.
    pub fn restart(&mut self) {
        let rung = self.rung();
        self.poster.restart();
        self.poster.set_ready(true);
        (self.tally, self.fence_owed_at) = ((rung, self.poster.head), None);
        (self.last_end, self.place.is_stale) = (self.poster.head, true);
    }

    /// The requests that have been rung.
    pub fn rung(&self) -> u64 {
        let since = self.poster.ledger.published().requests_since(self.tally.1);
        self.tally.0 + u64::from(since)
    }
}
