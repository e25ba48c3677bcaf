//! The send queue behind the verbs calls: the NIC alone checks keys and bounds, the caller alone
//! signals, and work that has not been rung can be taken back.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::Arc;

use crate::arch::Segment;
use crate::error::{AttachError, PostError};
use crate::ext::window::Binding;
use crate::mlx5::wqe::{self, Control, Data, opcode};
use crate::queue::doorbell::Doorbell;
use crate::queue::ledger::{Ledger, Position, SignalledFor};
use crate::queue::payload::{Direction, Payload, PayloadLimits, Sink, Size};
use crate::queue::send::batch::Batch;
use crate::queue::send::credits::Signalling;
use crate::queue::send::encoder::Work;
use crate::queue::send::op::Operands;
use crate::queue::send::poster::Poster;
use crate::queue::send::ring::SendRing;
use crate::queue::transport::RC;
use crate::region::registration::RemoteKey;
use crate::storage::Storage;
use crate::untyped::wr_place::NextBlock;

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
pub(crate) struct Pointer(pub [u64; 2]);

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
        put(Segment::new(self.0));
    }
}

impl Sink for Pointer {}

pub(crate) struct VerbsQueue {
    pub(super) poster: Poster,
    pub(super) place: NextBlock,
    /// A request that follows a bind takes the fence that is owed. If it is then taken back, and the
    /// bind has been rung, the fence is owed again. This is where the last such request started.
    fence_owed_at: Option<Position>,
    pub tally: Arc<Tally>,
}

/// Counts a queue's requests for any thread, while the queue lives. No post pays for it.
///
/// A position counts requests in only 32 bits. So the poster notes now and then how many in all had
/// been rung at some position, and a reader adds those that have been published since.
pub(crate) struct Tally {
    ledger: Ledger,
    /// A recent position, and how many requests had been rung there.
    position: AtomicU64,
    count: AtomicU64,
}

// SAFETY: a ledger is shared through atomics.
unsafe impl Send for Tally {}
// SAFETY: it only reads the ledger's atomics.
unsafe impl Sync for Tally {}

impl Tally {
    /// The requests that have been rung. A post at the same moment can make it a lap too few.
    pub fn rung(&self) -> u64 {
        let count = self.count.load(Acquire);
        let position = Position(self.position.load(Acquire));
        let since = self.ledger.published().requests_since(position);
        // It is negative only in the middle of a restart.
        count + since.cast_signed().max(0) as u64
    }

    #[inline(always)]
    fn set(&self, position: Position, count: u64) {
        self.position.store(position.0, Release);
        self.count.store(count, Release);
    }

    /// The poster calls it at least once in each lap.
    #[inline(always)]
    fn catch_up(&self, published: Position) {
        let since = published.requests_since(Position(self.position.load(Relaxed)));
        self.set(published, self.count.load(Relaxed) + u64::from(since));
    }
}

/// A request that changes a window's key.
#[derive(Clone, Copy)]
pub(crate) enum KeyChange<'r> {
    Bind(Binding<'r>),
    Invalidate(RemoteKey),
}

/// Adds requests to a [`VerbsQueue`].
pub(crate) struct Pusher<'b, 'q>(&'b mut Batch<'q, RC>);

impl Pusher<'_, '_> {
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

impl VerbsQueue {
    pub const fn lines(blocks: u32) -> usize {
        NextBlock::SPARE_LINES + SendRing::lines(blocks)
    }

    /// # Safety
    /// As for `CompletionQueue::attach_send`, and the queue does not outlive `storage`'s borrow.
    pub unsafe fn new(ring: &SendRing, storage: &mut [Storage]) -> Result<Self, AttachError> {
        Storage::require(storage, Self::lines(ring.blocks))?;
        let (spare, storage) = storage.split_first_chunk_mut().expect("it has the lines");
        // SAFETY: the ring is true, and it and the storage outlive both. No limit of the transport is used.
        let (mut poster, place) = unsafe {
            (
                Poster::new(ring, (false, true, 0), storage)?,
                NextBlock::new(spare),
            )
        };
        poster.set_signalling(Signalling::Manual);
        Ok(Self {
            place,
            fence_owed_at: None,
            tally: Arc::new(Tally {
                ledger: poster.encoder.ledger,
                position: poster.head.0.into(),
                count: 0.into(),
            }),
            poster,
        })
    }

    /// Lets the fast paths have the room that the poller has freed, and says whether the stops moved.
    pub fn top_up(&mut self) -> bool {
        self.tally.catch_up(self.poster.encoder.ledger.published());
        let (before, poster) = (self.poster.stops, &mut self.poster);
        if poster.credits.ready {
            poster.credits.retired = poster.encoder.ledger.retired();
            poster.advance(poster.head);
        }
        poster.stops != before
    }

    pub fn ledger(&self) -> Ledger {
        self.poster.encoder.ledger
    }

    /// Lets `push` add requests by the fast path. It does not ring.
    #[inline(always)]
    pub fn quickly<R>(&mut self, doorbell: &Doorbell, push: impl FnOnce(&mut Pusher) -> R) -> R {
        self.place.needs_finding = true;
        self.poster.push_unrung(
            doorbell,
            #[inline(always)]
            |batch| push(&mut Pusher(batch)),
        )
    }

    /// Lets `push` add one request by the fast path, when nothing is waiting, and rings if it did.
    #[inline(always)]
    pub fn post_lone(
        &mut self,
        doorbell: &Doorbell,
        is_sized: bool,
        push: impl FnOnce(&mut Pusher) -> bool,
    ) -> bool {
        self.place.needs_finding = true;
        self.poster.post_lone::<RC>(
            doorbell,
            is_sized,
            #[inline(always)]
            |batch| push(&mut Pusher(batch)),
        )
    }

    #[inline(always)]
    fn slowly(
        &mut self,
        doorbell: &Doorbell,
        push: impl FnOnce(&mut Batch<'_>) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        let rung = self.poster.encoder.ledger.published();
        self.tally.catch_up(rung);
        self.place.needs_finding = true;
        let start = self.poster.head;
        if self.poster.fence_owed && start == rung {
            self.fence_owed_at = Some(start);
        }
        self.poster.push_unrung(doorbell, push)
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
        let flags = Control::decode(head.0.words()).fm_ce_se;
        let head = Head(Segment::new(wqe::with_fm_ce_se(head.0.words(), 0)), head.1);
        let work = Work::new(0, head, payload);
        self.slowly(doorbell, |batch| batch.push(Work { id, flags, ..work }))
    }

    /// Pushes a bind or an invalidation. It does not ring.
    pub fn push_key_change(
        &mut self,
        doorbell: &Doorbell,
        (id, flags): (u64, u8),
        change: KeyChange<'_>,
    ) -> Result<(), PostError> {
        self.slowly(doorbell, |batch| match change {
            KeyChange::Bind(binding) => batch.bind(binding).id(id).flags(flags).push(),
            KeyChange::Invalidate(key) => batch.invalidate(key).id(id).flags(flags).push(),
        })
    }

    /// Replaces the segments after the control segment of the last request, if it has not been rung.
    pub fn readdress(&mut self, address: [Segment; 3]) {
        if self.poster.encoder.ledger.published() != self.poster.head {
            let block = self
                .poster
                .encoder
                .wqes
                .block(self.poster.last_request().index());
            // SAFETY: they fill the request's first block, and the NIC does not know of it yet.
            unsafe { block.add(1).cast::<[Segment; 3]>().write(address) };
        }
    }

    /// Rings for whatever has been pushed.
    #[inline(always)]
    pub fn ring(&self, doorbell: &Doorbell) {
        self.poster.ring_waiting(doorbell);
    }

    /// As [`ring`](Self::ring), but only inline data goes by BlueFlame.
    pub fn ring_sparingly(&self, doorbell: &Doorbell, is_datagram: bool) {
        let poster = &self.poster;
        if poster.encoder.ledger.published() == poster.head {
            return;
        }
        let last = poster.last_request();
        // SAFETY: the address is masked into the ring, which only this side writes.
        let segment = |at| unsafe { poster.encoder.wqes.segment(last.index(), at).read() }.words();
        let control = Control::decode(segment(0));
        let data_at = match control.opcode {
            _ if is_datagram => 4,
            opcode::SEND | opcode::SEND_IMM | opcode::SEND_INVAL => 1,
            opcode::RDMA_WRITE | opcode::RDMA_WRITE_IMM => 2,
            _ => control.ds,
        };
        if data_at < control.ds && Data::decode(segment(data_at)).byte_count & wqe::INLINE_SEG != 0
        {
            self.ring(doorbell);
        } else {
            poster.ring_plainly(poster.encoder, doorbell, last, poster.head);
        }
    }

    /// Forgets every request that has not been rung.
    pub fn take_back(&mut self) {
        let poster = &mut self.poster;
        let rung = poster.encoder.ledger.published();
        for ahead in 0..poster.head.entries_since(rung) {
            let slot = poster.encoder.ledger.slot(rung.index().wrapping_add(ahead));
            slot.record_end(rung, SignalledFor::Caller);
        }
        if poster.head != rung {
            (poster.head, poster.fence_owed) = (rung, self.fence_owed_at == Some(rung));
        }
        poster.set_ready(true);
        self.place.needs_finding = true;
    }

    /// Starts again from index 0, as the NIC does after a reset.
    pub fn restart(&mut self) {
        let rung = self.tally.rung();
        self.poster.restart();
        self.poster.set_ready(true);
        self.tally.set(self.poster.head, rung);
        self.fence_owed_at = None;
        self.place.needs_finding = true;
    }

    /// Whether it has as many requests as it may, rung or not.
    pub fn is_full(&self) -> bool {
        let ledger = self.poster.encoder.ledger;
        self.poster.head.requests_since(ledger.retired()) >= ledger.header().depth
    }
}
