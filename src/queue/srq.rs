//! A receive queue that several QPs share.
//!
//! Its ring is a linked list, because receives complete in any order. The ledger's words are a
//! queue of free entries: word `p` names the entry that post `p` fills, and is tagged with `p`.
//! A poller appends each entry that it retires, marks its slot with the post that will fill it, and
//! links it in, so that a post need write no more than its buffers. Several pollers may append out
//! of order, and then the poster does the linking.
//!
//! The NIC may read a link as soon as its entry is posted, so one entry is always kept back.

use core::marker::PhantomData;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use static_assertions::assert_not_impl_any;

use crate::arch::{self, Segment};
use crate::error::{AttachError, PostError, ensure_geometry};
use crate::mlx5::{producer_record, wqe};
use crate::queue::geometry::{check_ring, scatter_ring};
use crate::queue::ledger::{Kind, Ledger, Position, Slot, Wqes};
use crate::queue::payload::Sink;
use crate::queue::relay::{self, Relayed};
use crate::queue::rq::{with_segments, write_list};
use crate::region::local::Slice;
use crate::storage::Storage;

pub(crate) const NO_BUFFERS: &[Slice<'_>] = &[];

/// A shared receive ring of the linked-list kind, in plain addresses and sizes.
///
/// Fill it in with `..Default::default()`, so that later fields can be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedReceiveRing {
    /// The ring (`mlx5dv_srq::buf`), aligned to 16 bytes. The NIC starts at its first entry.
    pub buffer: *mut u8,
    /// Its size in entries (`tail + 1` on a new queue): a power of two, at most 32768.
    pub entries: u32,
    /// The bytes in an entry (`stride`): a power of two from 32 to 512, at 16 for the link and 16
    /// for each slice.
    pub entry_bytes: u32,
    /// The doorbell record (`dbrec`).
    pub record: *mut u32,
    /// The most receives outstanding at once: fewer than `entries`.
    pub depth: u32,
    /// Its QPs may complete on different completion queues. That costs an atomic add a receive.
    pub several_cqs: bool,
    /// The count in the doorbell record: 0 on a new queue.
    pub first_index: u32,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl SharedReceiveRing {
    /// The lines of [`Storage`] that a ring of this many entries needs.
    pub const fn lines(entries: u32) -> usize {
        Ledger::lines(entries, true)
    }
}

/// The posting side of a shared receive ring.
///
/// Each QP that uses it is named to its completion queue with
/// [`attach_shared`](crate::CompletionQueue::attach_shared).
#[doc(alias("ibv_srq", "srq"))]
#[repr(C)]
pub struct SharedReceiveQueue<'a> {
    pub(crate) ledger: Ledger,
    pub(crate) wqes: Wqes,
    pub(crate) record: *mut u32,
    /// `first_index` plus the receives posted.
    pub(crate) posted: u64,
    /// Posts before this have room. It stays 0 with several pollers, where each post must look.
    pub(crate) stop: u64,
    pub(crate) first_index: u32,
    /// The entries that are never in use at once: at least one.
    pub(crate) kept_back: u32,
    pub(crate) several_cqs: bool,
    /// Whether any entry may hold anything but a bufferless receive.
    pub(crate) has_had_buffers: bool,
    pub(crate) relay: Relayed,
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the ring is tied to no thread, and the ledger is shared through atomics.
unsafe impl Send for SharedReceiveQueue<'_> {}
assert_not_impl_any!(SharedReceiveQueue<'static>: Sync);

#[inline(always)]
pub(crate) fn free_word(post: u32, entry: u32) -> u64 {
    u64::from(post) << 32 | u64::from(entry)
}

#[inline(always)]
pub(crate) fn entry_of(ledger: Ledger, post: u32) -> u32 {
    // SAFETY: this module has only the ledgers of shared queues.
    unsafe { ledger.word(post) }.load(Relaxed) as u32
}

/// # Safety
/// `entry` is not outstanding, and nobody else writes its link.
#[inline(always)]
unsafe fn link(wqes: Wqes, entry: u32, next: u32) {
    // SAFETY: the address is masked into the ring. The NIC reads only the links of
    // outstanding entries, and no other thread writes this one.
    unsafe { (wqes.entry(entry)).write(Segment::new(wqe::link(next as u16))) };
}

impl<'a> SharedReceiveQueue<'a> {
    /// The id of each receive that [`refill`](Self::refill) posts.
    pub const BUFFERLESS: u64 = u64::MAX;

    /// Takes over a new shared receive ring.
    ///
    /// # Safety
    /// `ring` is true, and nothing else posts to it. Its memory stays valid while this handle is
    /// used, and until each QP that uses it has been detached.
    pub unsafe fn attach(
        ring: &SharedReceiveRing,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        // SAFETY: a true ring has a readable record.
        unsafe { check_ring(ring.entries, ring.depth, ring.record, ring.first_index) }?;
        let wqes = scatter_ring(ring.buffer, ring.entries, ring.entry_bytes)?;
        ensure_geometry(
            wqes.stride >= 2,
            "a shared receive entry must be at least 32 bytes",
        )?;
        ensure_geometry(
            ring.depth < ring.entries,
            "a shared receive queue's depth must be less than its ring's size",
        )?;
        let kind = Kind::Shared {
            several_cqs: ring.several_cqs,
        };
        let start = Position::first(ring.first_index);
        // SAFETY: this queue and its completion queues all carry the storage's lifetime.
        let ledger = unsafe { Ledger::create(storage, kind, wqes, ring.depth, start) }?;
        for entry in 0..ring.entries {
            let (post, slot) = (start.0 + u64::from(entry), ledger.slot(entry));
            slot.id.store(Self::BUFFERLESS, Relaxed);
            slot.state.store(post + 1, Relaxed);
            // SAFETY: the ledger is a shared queue's, and no entry has been posted.
            unsafe {
                (ledger.word(post as u32)).store(free_word(post as u32, entry), Relaxed);
                link(wqes, entry, (entry + 1) & wqes.mask);
                write_list(wqes.entry(entry).add(1), wqes.stride - 1, NO_BUFFERS, 0);
            }
        }
        Ok(Self {
            ledger,
            wqes,
            record: ring.record,
            posted: start.0,
            stop: 0,
            first_index: ring.first_index,
            kept_back: ring.entries - ring.depth,
            several_cqs: ring.several_cqs,
            has_had_buffers: false,
            relay: None,
            storage: PhantomData,
        })
    }

    /// Starts a run of receives that the NIC will be told of together.
    #[inline(always)]
    pub fn batch(&mut self) -> SharedReceiveBatch<'_, 'a> {
        self.has_had_buffers = true;
        SharedReceiveBatch {
            list: self.list(),
            posted: self.posted,
            stop: self.stop,
            queue: self,
        }
    }

    #[inline(always)]
    pub(crate) fn list(&self) -> FreeList {
        FreeList {
            ledger: self.ledger,
            // SAFETY: the ledger is a shared queue's.
            words: unsafe { self.ledger.words() },
            wqes: self.wqes,
            kept_back: self.kept_back,
            several_cqs: self.several_cqs,
        }
    }

    #[inline(always)]
    pub(crate) fn publish(&self) {
        self.ledger.publish(Position(self.posted));
        // SAFETY: the record lives as long as the queue.
        unsafe { arch::publish(self.record, producer_record(self.posted as u32)) };
        relay::tell(&self.relay, &self.ledger);
    }

    /// The most receives outstanding at once.
    #[inline(always)]
    pub fn depth(&self) -> u32 {
        self.ledger.header().depth
    }

    /// Receives that have been posted and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        Position(self.posted).entries_since(self.ledger.retired())
    }

    /// The most slices in one receive.
    #[inline(always)]
    pub fn max_slices(&self) -> u32 {
        self.wqes.stride - 1
    }
}

/// A run of shared receives that the NIC is told of together, at [`ring`](Self::ring) or on drop.
///
/// If it is forgotten instead, its receives go with the next batch.
#[derive(Debug)]
#[must_use = "a batch does nothing until receives are pushed and it is rung"]
pub struct SharedReceiveBatch<'q, 'a> {
    queue: &'q mut SharedReceiveQueue<'a>,
    list: FreeList,
    posted: u64,
    stop: u64,
}

/// What a post needs in order to find its entry: copies, which stay in registers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FreeList {
    ledger: Ledger,
    words: *const AtomicU64,
    wqes: Wqes,
    kept_back: u32,
    several_cqs: bool,
}

impl FreeList {
    #[inline(always)]
    pub fn word(&self, post: u32) -> &AtomicU64 {
        // SAFETY: there is a word for each masked index.
        unsafe { &*self.words.add((post & self.wqes.mask) as usize) }
    }

    /// Whether the entry that makes room for `post` has been freed.
    #[inline(always)]
    pub fn has_room(self, post: u64) -> bool {
        let replaced = (post as u32).wrapping_add(self.kept_back);
        (self.word(replaced).load(Acquire) >> 32) as u32 == replaced
    }

    #[inline(always)]
    fn entry_of(self, post: u64) -> u32 {
        self.word(post as u32).load(Relaxed) as u32
    }

    /// Does the linking that several pollers leave to the poster.
    ///
    /// # Safety
    /// `post` and all before it have found room.
    #[inline(always)]
    pub unsafe fn link(self, post: u64) {
        // SAFETY: the entry is free, since all words up to the one that had room are set.
        unsafe { link(self.wqes, self.entry_of(post), self.entry_of(post + 1)) };
    }

    /// Gives `id` the entry of `post`, and returns its scatter list to be filled.
    ///
    /// # Safety
    /// `post` has room, and its entry is linked.
    #[inline(always)]
    pub unsafe fn claim(self, post: u64, id: u64) -> *mut Segment {
        let offset = arch::opaque_number(
            self.entry_of(post).wrapping_mul(size_of::<Slot>() as u32) as usize,
        );
        // SAFETY: a word names an entry of the ring, which has a slot.
        unsafe { &*self.ledger.slot_at(offset) }
            .id
            .store(id, Relaxed);
        self.wqes.at_slot(offset).wrapping_add(1)
    }
}

impl SharedReceiveBatch<'_, '_> {
    /// Adds a receive, just as [`ReceiveBatch::push`](crate::ReceiveBatch::push) does, but in place
    /// of `ibv_post_srq_recv`.
    #[doc(alias("ibv_post_srq_recv", "post_srq_recv"))]
    #[inline(always)]
    pub fn push(&mut self, buffers: impl Sink, id: u64) -> Result<(), PostError> {
        let room = self.list.wqes.stride - 1;
        with_segments(
            buffers,
            room,
            #[inline(always)]
            |segments| {
                if !arch::usually(self.posted < self.stop) && !self.find_room() {
                    return Err(PostError::Full);
                }
                // SAFETY: an entry is free, and the segments were counted for its room.
                unsafe { write_list(self.list.claim(self.posted, id), room, buffers, segments) };
                self.posted += 1;
                self.queue.posted = self.posted;
                Ok(())
            },
        )
    }

    /// Says whether the next post has room, and if so sees that its entry is linked.
    #[inline(always)]
    fn find_room(&mut self) -> bool {
        if self.list.several_cqs {
            let has_room = self.list.has_room(self.posted);
            if has_room {
                // SAFETY: it has found room, as each earlier post did.
                unsafe { self.list.link(self.posted) };
            }
            return has_room;
        }
        let outstanding = Position(self.posted).entries_since(self.list.ledger.retired());
        self.stop = self.posted + u64::from(self.queue.depth() - outstanding);
        self.queue.stop = self.stop;
        self.posted < self.stop
    }

    /// Tells the NIC about the batch, with one store to memory.
    #[inline(always)]
    pub fn ring(self) {}
}

impl Drop for SharedReceiveBatch<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.queue.publish();
    }
}

/// The entry that a CQE's counter names, if it holds an outstanding receive.
#[inline(always)]
pub(crate) fn outstanding_index(ledger: Ledger, counter: u16) -> Option<u32> {
    let (entry, published) = (u32::from(counter), ledger.published());
    let posted_as = ledger.slot(entry).state.load(Relaxed);
    (entry <= ledger.header().wqes.mask && posted_as.wrapping_sub(1) < published.0).then_some(entry)
}

/// Hands an outstanding entry back to the poster (`mlx5_free_srq_wqe`).
///
/// # Safety
/// The ledger is a shared queue's.
#[inline(always)]
pub(crate) unsafe fn retire(ledger: Ledger, entry: u32) {
    let header = ledger.header();
    let mark = |turn: Position| {
        let post = turn.0.wrapping_add(u64::from(header.wqes.mask) + 1);
        ledger.slot(entry).state.store(post + 1, Relaxed);
        post as u32
    };
    let post = if header.kind == (Kind::Shared { several_cqs: true }) {
        mark(ledger.retire_in_turn())
    } else {
        let turn = ledger.retired();
        let tail = entry_of(ledger, turn.index().wrapping_sub(1));
        // SAFETY: the last free entry is kept back until this one follows it.
        unsafe { link(header.wqes, tail, entry) };
        let post = mark(turn);
        // A refill goes by this alone. It comes before the word, so that no post gets ahead of it.
        ledger.retire(turn.after(1));
        post
    };
    // SAFETY: the ledger is a shared queue's, so it has words.
    unsafe { ledger.word(post) }.store(free_word(post, entry), Release);
}
