//! What a work queue's poster and poller share, laid out in the caller's storage.
//!
//! The poster fills a slot for each request and then advances `published`. The poller reads slots
//! below `published` and advances `retired`, which hands them and their ring space back. Each word
//! has one writer and a cache line of its own, so the two sides need no lock.
//!
//! It does the job of `wrid`, `wqe_head`, `head` and `tail` in libmlx5's `mlx5_wq`.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

// By way of the parent, so that a test can swap in loom's.
use super::{AtomicU32, AtomicU64};
use crate::arch::{self, Segment};
use crate::error::AttachError;
use crate::mlx5::wqe::{MAX_BLOCKS, SEGMENTS_PER_BLOCK};
use crate::storage::Storage;

/// A point in a queue's history.
///
/// It is the sum of one for each ring entry, and 2^32 more for each that does not start a request. So
/// the difference of two positions counts both entries and requests, the usual request adds just 1,
/// and the low bits are the index that the NIC sees. After requests of one, one and two blocks it is
/// `0x1_0000_0004`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Position(pub u64);

impl Position {
    /// What each entry of a request adds, after its first.
    const LATER_ENTRY: u64 = 1 << 32 | 1;

    #[inline(always)]
    pub fn first(index: u32) -> Self {
        Self(index.into())
    }

    #[inline(always)]
    pub fn index(self) -> u32 {
        self.0 as u32
    }

    /// Counts requests, from no fixed start. It misses one when the index wraps.
    #[inline(always)]
    pub fn requests(self) -> u32 {
        self.index().wrapping_sub((self.0 >> 32) as u32)
    }

    /// The position after one request of this many entries, which is not 0.
    #[inline(always)]
    pub fn after(self, entries: u32) -> Self {
        let later = u64::from(entries.wrapping_sub(1)) * Self::LATER_ENTRY;
        Self(self.0.wrapping_add(later)).after_each(1)
    }

    /// Undoes [`after`](Self::after).
    #[inline(always)]
    pub fn before(self, entries: u32) -> Self {
        Self(self.0.wrapping_sub(Self(0).after(entries).0))
    }

    /// The position after this many requests of one entry each.
    #[inline(always)]
    pub fn after_each(self, requests: u32) -> Self {
        Self(self.0.wrapping_add(requests.into()))
    }

    #[inline(always)]
    pub fn entries_since(self, earlier: Self) -> u32 {
        self.index().wrapping_sub(earlier.index())
    }

    #[inline(always)]
    pub fn requests_since(self, earlier: Self) -> u32 {
        Self(self.0.wrapping_sub(earlier.0)).requests()
    }
}

/// Who asked for a send request's completion. It is added to the end position in the slot: the low
/// half tells it to [`Slot::sent`], and the high half fails the poller's quick test at no cost.
///
/// `Queue` is `0x4000_0000_4000_0000`. So a request at index 3 that ends at 4 has the
/// state `0x4000_0000_4000_0004`, which is far beyond `published`. Only subtracting `Queue` leaves an
/// end within 16 blocks of index 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum SignalledFor {
    /// The caller did, or nobody did.
    Caller = 0,
    /// ringbell signalled the caller's request. Only a failure is reported.
    Queue = Position::LATER_ENTRY << 30,
    /// The request itself is ringbell's own no-op. Not even its flush is reported.
    Drain = Position::LATER_ENTRY << 31,
    /// As `Caller`, for an invalidation. Its CQE looks like a bind's, so the poller must be told.
    Invalidation = (Position::LATER_ENTRY << 30) * 3,
}

impl SignalledFor {
    /// The state of the slot of a request that ends at `end`.
    #[inline(always)]
    pub fn mark(self, end: Position) -> u64 {
        end.0.wrapping_add(self as u64)
    }
}

#[derive(Default)]
#[repr(C)]
pub(crate) struct Slot {
    pub id: AtomicU64,
    /// Send: the [marked](SignalledFor::mark) end position. Receive: 1 if completed ahead of its turn. Shared
    /// receive: the position after the post that fills it, or will fill it next.
    pub state: AtomicU64,
}

/// A send request as its slot describes it.
#[derive(Clone, Copy)]
pub(crate) struct Sent {
    pub id: u64,
    pub end: Position,
    pub signalled_for: SignalledFor,
}

impl Slot {
    #[inline(always)]
    pub fn record(&self, id: u64, end: Position, signalled_for: SignalledFor) {
        self.id.store(id, Relaxed);
        self.record_end(end, signalled_for);
    }

    #[inline(always)]
    pub fn record_end(&self, end: Position, signalled_for: SignalledFor) {
        self.state.store(signalled_for.mark(end), Relaxed);
    }

    /// A quick form of [`in_window`] and [`sent`](Self::sent) together: the end of the request that
    /// `counter` names, if it is the caller's to hear of. It also declines while positions wrap.
    ///
    /// A request starts 1 to 16 blocks before its end. With a counter of `0xffff` and an end at index
    /// `0x1_0001` the difference is `0xfffe`, or -2. A slot from an earlier lap fails the window.
    #[inline(always)]
    pub fn end_for_caller(
        &self,
        counter: u16,
        retired: impl FnOnce() -> Position,
        published: Position,
    ) -> Option<Position> {
        let end = self.state.load(Relaxed);
        let blocks_before = counter.wrapping_sub(end as u16);
        (arch::usually(blocks_before >= (MAX_BLOCKS as u16).wrapping_neg())
            && arch::usually(end > retired().0)
            && arch::usually(end <= published.0))
        .then_some(Position(end))
    }

    /// Whether its request ends at `end`, whoever asked for its completion.
    #[inline(always)]
    pub fn ends_at(&self, end: Position) -> bool {
        let mark = self.state.load(Relaxed).wrapping_sub(end.0);
        mark == 0 || mark == (mark >> 62) * SignalledFor::Queue as u64
    }

    /// The request that starts at `index`, if one does.
    #[inline]
    pub fn sent(&self, index: u32) -> Option<Sent> {
        self.sent_for(index, SignalledFor::Caller)
            .or_else(|| self.sent_for(index, SignalledFor::Queue))
            .or_else(|| self.sent_for(index, SignalledFor::Drain))
            .or_else(|| self.sent_for(index, SignalledFor::Invalidation))
    }

    #[inline(always)]
    fn sent_for(&self, index: u32, signalled_for: SignalledFor) -> Option<Sent> {
        let end = Position(self.state.load(Relaxed).wrapping_sub(signalled_for as u64));
        // A slot from an earlier lap ends at or before `index`.
        let blocks = end.index().wrapping_sub(index);
        (1..=MAX_BLOCKS).contains(&blocks).then(|| Sent {
            id: self.id.load(Relaxed),
            end,
            signalled_for,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Send,
    Receive,
    Shared { several_cqs: bool },
}

/// A work queue's ring as the NIC sees it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Wqes {
    pub first: *mut Segment,
    /// The number of entries, less one.
    pub mask: u32,
    /// Segments from one entry to the next.
    pub stride: u32,
}

impl Wqes {
    #[inline(always)]
    pub fn entry(self, index: u32) -> *mut Segment {
        self.first
            .wrapping_add((index & self.mask) as usize * self.stride as usize)
    }

    /// The entry of the slot at this byte offset.
    #[inline(always)]
    pub fn at_slot(self, offset: usize) -> *mut Segment {
        const { assert!(size_of::<Slot>() == size_of::<Segment>()) };
        self.first.wrapping_byte_add(offset * self.stride as usize)
    }

    /// A send ring's block.
    #[inline(always)]
    pub fn block(self, index: u32) -> *mut Segment {
        self.first
            .wrapping_add((index & self.mask) as usize * SEGMENTS_PER_BLOCK as usize)
    }

    /// A segment of the send WQE that starts at `index`, following the ring's wrap.
    #[inline(always)]
    pub fn segment(self, index: u32, segment: u32) -> *mut Segment {
        self.block(index.wrapping_add(segment / SEGMENTS_PER_BLOCK))
            .wrapping_add((segment % SEGMENTS_PER_BLOCK) as usize)
    }
}

#[repr(C, align(64))]
pub(crate) struct Header {
    retired: AtomicU64,
    pub wqes: Wqes,
    pub kind: Kind,
    /// The most completions that the queue can have outstanding.
    pub depth: u32,
    /// Receive queues: how many have completed ahead of their turn.
    pub out_of_turn: AtomicU32,
    /// Shared receive queues: how many completion queues deliver for it.
    pub pollers: AtomicU32,
    /// Send queues: the segments between a request's control segment and its remote address.
    pub address_segments: AtomicU32,
    pub storage_lines: usize,
    pub(crate) published: OwnLine,
}

#[repr(align(64))]
pub(crate) struct OwnLine(AtomicU64);

/// A [`Header`], then a [`Slot`] for each ring entry, then for a shared receive queue a word for
/// each entry. Whoever holds one also holds the lifetime of its storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ledger(pub NonNull<Header>);

impl Ledger {
    /// Fills a place that is never read.
    pub const DANGLING: Self = Self(NonNull::dangling());

    pub const fn lines(entries: u32, shared: bool) -> usize {
        let per_entry = size_of::<Slot>() + if shared { size_of::<AtomicU64>() } else { 0 };
        Storage::lines_for_bytes(size_of::<Header>() + entries as usize * per_entry)
    }

    /// # Safety
    /// No copy of the result is used after the borrow of `storage` ends.
    pub unsafe fn create(
        storage: &mut [Storage],
        kind: Kind,
        wqes: Wqes,
        depth: u32,
        start: Position,
    ) -> Result<Self, AttachError> {
        let lines = Self::lines(wqes.mask + 1, matches!(kind, Kind::Shared { .. }));
        Storage::require(storage, lines)?;
        let header = Header {
            retired: AtomicU64::new(start.0),
            wqes,
            kind,
            depth,
            out_of_turn: AtomicU32::new(0),
            pollers: AtomicU32::new(0),
            address_segments: AtomicU32::new(0),
            storage_lines: storage.len(),
            published: OwnLine(AtomicU64::new(start.0)),
        };
        let first = NonNull::from(storage).cast::<Storage>();
        // SAFETY: the storage is exclusive, aligned and long enough. Zero is a valid slot or word.
        unsafe {
            first.write_bytes(0, lines);
            first.cast().write(header);
        }
        let ledger = Self(first.cast());
        ledger.restart(start);
        Ok(ledger)
    }

    /// Forgets every request. Neither side may be at work.
    pub fn restart(self, start: Position) {
        let header = self.header();
        // Zero would read as a live send request just before the index wraps.
        let idle = if header.kind == Kind::Send {
            start.0
        } else {
            0
        };
        for index in 0..=header.wqes.mask {
            self.slot(index).state.store(idle, Relaxed);
        }
        header.out_of_turn.store(0, Relaxed);
        self.retire(start);
        self.publish(start);
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: `create` wrote it, the storage is still borrowed, and only its atomics change.
        unsafe { self.0.as_ref() }
    }

    /// Of a receive queue: whether it is a shared one.
    #[inline(always)]
    pub fn is_shared(self) -> bool {
        self.header().kind != Kind::Receive
    }

    #[inline(always)]
    fn slots(self) -> *mut Slot {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    #[inline(always)]
    pub fn slot(&self, index: u32) -> &Slot {
        // SAFETY: the mask is the ledger's own.
        unsafe { self.slot_masked(index, self.header().wqes.mask) }
    }

    /// [`slot`](Self::slot), for a caller that keeps the mask in a register.
    ///
    /// # Safety
    /// `mask` is this ledger's.
    #[inline(always)]
    pub unsafe fn slot_masked(&self, index: u32, mask: u32) -> &Slot {
        // SAFETY: `create` initialised a slot for each masked index.
        unsafe { &*self.slots().add((index & mask) as usize) }
    }

    /// The slot at a byte offset from the first.
    #[inline(always)]
    pub fn slot_at(self, offset: usize) -> *mut Slot {
        self.slots().wrapping_byte_add(offset)
    }

    /// # Safety
    /// The ledger is a shared receive queue's.
    #[inline(always)]
    pub unsafe fn words(self) -> *const AtomicU64 {
        // SAFETY: such a ledger has an initialised word for each entry, straight after the slots.
        unsafe { (self.slots().add(self.header().wqes.mask as usize + 1)).cast() }
    }

    /// # Safety
    /// As for [`words`](Self::words).
    #[inline(always)]
    pub unsafe fn word(&self, index: u32) -> &AtomicU64 {
        // SAFETY: a shared queue's ledger has a word for each masked index.
        unsafe { &*self.words().add((index & self.header().wqes.mask) as usize) }
    }

    #[inline(always)]
    pub fn publish(self, position: Position) {
        self.header().published.0.store(position.0, Release);
    }

    #[inline(always)]
    pub fn published(self) -> Position {
        Position(self.header().published.0.load(Acquire))
    }

    #[inline(always)]
    pub fn retire(self, position: Position) {
        self.header().retired.store(position.0, Release);
    }

    #[inline(always)]
    pub fn retired(self) -> Position {
        Position(self.header().retired.load(Acquire))
    }

    /// [`retired`](Self::retired) by a plain load, which can be part of a comparison.
    ///
    /// # Safety
    /// No other thread retires meanwhile.
    #[inline(always)]
    pub unsafe fn retired_by_self(self) -> Position {
        // SAFETY: others only read it.
        Position(unsafe { self.header().retired.as_ptr().read() })
    }

    /// Moves `retired` on by one receive, as one of several pollers, and returns where it was.
    #[inline(always)]
    pub fn retire_in_turn(self) -> Position {
        Position(self.header().retired.fetch_add(1, Relaxed))
    }
}

/// The full index that a CQE's 16-bit `counter` means, if it is at or after `retired` and before
/// `published`.
#[inline(always)]
pub(crate) fn in_window(counter: u16, retired: Position, published: Position) -> Option<u32> {
    let distance = counter.wrapping_sub(retired.index() as u16);
    let index = retired.index().wrapping_add(distance.into());
    (index.wrapping_sub(published.index()).cast_signed() < 0).then_some(index)
}
