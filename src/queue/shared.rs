//! A receive queue that several QPs share.
//!
//! Its ring is a linked list, because receives complete in any order. The ledger's words are a
//! queue of free entries: word `p` names the entry that post `p` fills, and is tagged with `p`.
//! A poller appends each entry that it retires, marks its slot with the post that will fill it, and
//! links it in, so that a post need write no more than its buffers. Several pollers may append out
//! of order, and then the poster does the linking.
//!
//! The NIC may read a link as soon as its entry is posted, so one entry is always kept back.

use core::fmt;
use core::marker::PhantomData;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::check_ring;
use super::ledger::{Kind, Ledger, Position, Wqes};
use super::receive::{scatter_ring, with_segments, write_list};
use crate::arch::{self, Segment};
use crate::error::geometry;
use crate::mlx5::{producer_record, wqe};
use crate::{AttachError, PostError, Sink, Slice, Storage};

const NO_BUFFERS: &[Slice<'_>] = &[];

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
    pub _more: crate::more::More,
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
pub struct SharedReceiveQueue<'a> {
    pub(super) ledger: Ledger,
    wqes: Wqes,
    record: *mut u32,
    /// `first_index` plus the receives posted.
    posted: u64,
    first_index: u32,
    /// The entries that are never in use at once: at least one.
    kept_back: u32,
    several_cqs: bool,
    /// Whether any entry may hold anything but a bufferless receive.
    has_had_buffers: bool,
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the ring is tied to no thread, and the ledger is shared through atomics.
unsafe impl Send for SharedReceiveQueue<'_> {}

#[inline(always)]
fn free_word(post: u32, entry: u32) -> u64 {
    u64::from(post) << 32 | u64::from(entry)
}

#[inline(always)]
fn entry_of(ledger: Ledger, post: u32) -> u32 {
    // SAFETY: this module has only the ledgers of shared queues.
    unsafe { ledger.word(post) }.load(Relaxed) as u32
}

/// # Safety
/// `entry` is not outstanding, and nobody else writes its link.
#[inline(always)]
unsafe fn link(wqes: Wqes, entry: u32, next: u32) {
    // SAFETY: the address is masked into the ring. The rest is passed on to the caller.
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
        // SAFETY: the caller vouches for the record.
        unsafe { check_ring(ring.entries, ring.depth, ring.record, ring.first_index) }?;
        let wqes = scatter_ring(ring.buffer, ring.entries, ring.entry_bytes)?;
        geometry(
            wqes.stride >= 2,
            "a shared receive entry must be at least 32 bytes",
        )?;
        geometry(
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
            first_index: ring.first_index,
            kept_back: ring.entries - ring.depth,
            several_cqs: ring.several_cqs,
            has_had_buffers: false,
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
            queue: self,
        }
    }

    /// Posts again the `count` receives that completed first, with the same buffers and ids.
    ///
    /// Once [`depth`](Self::depth) receives have been posted, each later post takes the place of
    /// the earliest completed one: a push replaces it, and this keeps it.
    #[inline]
    pub fn rearm(&mut self, count: u32) -> Result<(), PostError> {
        if self.posted < u64::from(self.first_index) + u64::from(self.depth()) {
            return Err(PostError::NothingToRearm);
        }
        // Several pollers may append out of order, so each word is checked.
        if !(0..count).all(|ahead| self.list().has_room(self.posted + u64::from(ahead))) {
            return Err(PostError::Full);
        }
        for _ in 0..count {
            let completed = entry_of(
                self.ledger,
                (self.posted as u32).wrapping_add(self.kept_back),
            );
            let id = self.ledger.slot(completed).id.load(Relaxed);
            let from = self.wqes.entry(completed).wrapping_add(1);
            // SAFETY: the check above found room. Both lists are in free entries of the ring.
            unsafe {
                let to = self.claim_next(id);
                to.write(from.read());
                // Volatile, or this becomes a call to `memmove`.
                for at in 1..self.max_slices() as usize {
                    to.add(at).write_volatile(from.add(at).read());
                }
            }
        }
        self.publish();
        Ok(())
    }

    /// Fills the queue to its depth with receives that have no buffer, and returns how many.
    ///
    /// They are for WRITEs with immediate, and have the id [`BUFFERLESS`](Self::BUFFERLESS). A SEND
    /// with any data would fail on one. No entry is written, whatever the count, on a queue that
    /// has one completion queue and has never had a [`batch`](Self::batch).
    #[inline(always)]
    pub fn refill(&mut self) -> u32 {
        if !arch::usually(!(self.has_had_buffers | self.several_cqs)) {
            return self.refill_each();
        }
        let count = self.depth() - self.outstanding();
        self.posted += u64::from(count);
        self.publish();
        count
    }

    #[inline(never)]
    fn refill_each(&mut self) -> u32 {
        let (room, mut count) = (self.max_slices(), 0);
        // Nothing is published meanwhile, so this ends within the depth.
        while self.list().has_room(self.posted) {
            // SAFETY: an entry is free, and an empty list has no segments.
            unsafe { write_list(self.claim_next(Self::BUFFERLESS), room, NO_BUFFERS, 0) };
            count += 1;
        }
        self.publish();
        count
    }

    #[inline(always)]
    fn list(&self) -> FreeList {
        FreeList {
            ledger: self.ledger,
            // SAFETY: the ledger is a shared queue's.
            words: unsafe { self.ledger.words() },
            wqes: self.wqes,
            kept_back: self.kept_back,
            several_cqs: self.several_cqs,
        }
    }

    /// Claims the next entry for `id`, and returns its scatter list to be filled.
    ///
    /// # Safety
    /// The next post has room.
    #[inline(always)]
    unsafe fn claim_next(&mut self, id: u64) -> *mut Segment {
        self.posted += 1;
        // SAFETY: passed on to the caller.
        unsafe { self.list().claim(self.posted - 1, id) }
    }

    #[inline(always)]
    fn publish(&self) {
        self.ledger.publish(Position(self.posted));
        // SAFETY: the record lives as long as the queue.
        unsafe { arch::publish(self.record, producer_record(self.posted as u32)) };
    }

    /// The entry that the next post fills.
    #[cfg(feature = "ibv-compat")]
    pub(crate) fn next_entry(&self) -> u32 {
        entry_of(self.ledger, self.posted as u32)
    }

    /// Keeps the last `count` entries of a new ring with `several_cqs` out of use, until
    /// [`repost`](Self::repost) brings them in. The others must exceed the depth.
    #[cfg(feature = "ibv-compat")]
    pub(crate) fn set_aside(&mut self, count: u32) {
        let entries = self.wqes.mask + 1;
        for entry in entries - count..entries {
            self.ledger.slot(entry).state.store(0, Relaxed);
            let lap_before = (self.posted as u32 + entry).wrapping_sub(entries);
            (self.list().word(lap_before)).store(free_word(lap_before, entry), Relaxed);
        }
        // A retired entry then serves a post that is `count` less than a lap ahead.
        (self.ledger).retire(Position(self.posted.wrapping_sub(count.into())));
        self.kept_back -= count;
    }

    /// Posts a copy of the receive in `entry`, which goes out of use. `stand_in` is freed for it.
    ///
    /// # Safety
    /// The caller polled a CQE for `entry`, which has not been retired. `stand_in` is that entry, or
    /// one that is out of use.
    #[cfg(feature = "ibv-compat")]
    pub(crate) unsafe fn repost(&mut self, entry: u32, stand_in: u32) {
        let slot = self.ledger.slot(entry);
        let (id, from) = (slot.id.load(Relaxed), self.wqes.entry(entry));
        slot.state.store(0, Relaxed);
        // SAFETY: the ledger is a shared queue's. Retiring makes room, as soon as pollers that had an
        // earlier turn have finished. The freed entry is the last in line, so the lists differ.
        unsafe {
            retire(self.ledger, stand_in);
            while !self.list().has_room(self.posted) {
                std::thread::yield_now();
            }
            (self.claim_next(id)).copy_from_nonoverlapping(from.add(1), self.max_slices() as usize);
        }
        self.publish();
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn pollers(&self) -> Pollers {
        Pollers(self.ledger)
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

/// Tells the owner of a shared queue's storage whether a completion queue still uses it.
#[cfg(feature = "verbs")]
pub(crate) struct Pollers(Ledger);

// SAFETY: it reads only an atomic of the ledger.
#[cfg(feature = "verbs")]
unsafe impl Send for Pollers {}
// SAFETY: as for `Send`.
#[cfg(feature = "verbs")]
unsafe impl Sync for Pollers {}

#[cfg(feature = "verbs")]
impl Pollers {
    /// # Safety
    /// The queue's storage has not been freed.
    pub unsafe fn any(&self) -> bool {
        self.0.header().pollers.load(Acquire) != 0
    }
}

impl fmt::Debug for SharedReceiveQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue")
            .field("depth", &self.depth())
            .field("outstanding", &self.outstanding())
            .finish_non_exhaustive()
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
}

/// What a post needs in order to find its entry: copies, which stay in registers.
#[derive(Clone, Copy, Debug)]
struct FreeList {
    ledger: Ledger,
    words: *const AtomicU64,
    wqes: Wqes,
    kept_back: u32,
    several_cqs: bool,
}

impl FreeList {
    #[inline(always)]
    fn word(&self, post: u32) -> &AtomicU64 {
        // SAFETY: there is a word for each masked index.
        unsafe { &*self.words.add((post & self.wqes.mask) as usize) }
    }

    /// Whether the entry that makes room for `post` has been freed.
    #[inline(always)]
    fn has_room(self, post: u64) -> bool {
        let replaced = (post as u32).wrapping_add(self.kept_back);
        (self.word(replaced).load(Acquire) >> 32) as u32 == replaced
    }

    /// Gives `id` the entry of `post`, and returns its scatter list to be filled.
    ///
    /// # Safety
    /// `post` and all before it have found room.
    #[inline(always)]
    unsafe fn claim(self, post: u64, id: u64) -> *mut Segment {
        let entry_of = |post| self.word(post).load(Relaxed) as u32;
        let entry = entry_of(post as u32);
        // SAFETY: the entry is free, since all words up to the one that had room are set. The ring
        // and its ledger have one mask.
        unsafe {
            if self.several_cqs {
                link(self.wqes, entry, entry_of((post as u32).wrapping_add(1)));
            }
            (self.ledger.slot_masked(entry, self.wqes.mask).id).store(id, Relaxed);
        }
        self.wqes.entry(entry).wrapping_add(1)
    }
}

impl SharedReceiveBatch<'_, '_> {
    /// Adds a receive whose completion will carry `id`. If it is refused, nothing has changed.
    ///
    /// An empty list is a receive for a WRITE with immediate, which needs no buffer.
    #[inline(always)]
    pub fn push(&mut self, buffers: impl Sink, id: u64) -> Result<(), PostError> {
        let room = self.list.wqes.stride - 1;
        with_segments(
            buffers,
            room,
            #[inline(always)]
            |segments| {
                if !arch::usually(self.list.has_room(self.posted)) {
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
pub(super) fn outstanding_index(ledger: Ledger, counter: u16) -> Option<u32> {
    let (entry, published) = (u32::from(counter), ledger.published());
    let posted_as = ledger.slot(entry).state.load(Relaxed);
    (entry <= ledger.header().wqes.mask && posted_as.wrapping_sub(1) < published.0).then_some(entry)
}

/// Hands an outstanding entry back to the poster.
///
/// # Safety
/// The ledger is a shared queue's.
#[inline(always)]
pub(super) unsafe fn retire(ledger: Ledger, entry: u32) {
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
        ledger.retire(turn.next_receive());
        post
    };
    // SAFETY: the caller vouches for the ledger.
    unsafe { ledger.word(post) }.store(free_word(post, entry), Release);
}
