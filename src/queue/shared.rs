//! A receive queue that several QPs share.
//!
//! Its ring is a linked list, because receives complete in any order. The ledger's words are a
//! queue of free entries: word `p` names the entry that post `p` fills, and is tagged with `p`.
//! Pollers append the entries they retire, and the poster links each entry to the next as it posts.
//! The NIC may read a link as soon as its entry is posted, so one entry is always kept back.

use core::fmt;
use core::marker::PhantomData;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::check_ring;
use super::ledger::{Kind, Ledger, Position, Wqes};
use super::receive::{count_segments, scatter_ring, write_list};
use crate::arch::{self, Segment};
use crate::error::geometry;
use crate::mlx5::{producer_record, wqe};
use crate::{AttachError, PostError, Sink, Storage};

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
    pub stride: u32,
    /// The doorbell record (`dbrec`).
    pub record: *mut u32,
    /// The most receives outstanding at once: fewer than `entries`.
    pub depth: u32,
    /// Its QPs may complete on different completion queues. That costs an atomic add a receive.
    pub several_cqs: bool,
    /// The count in the doorbell record: 0 on a new queue.
    pub first_index: u32,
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
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the ring is tied to no thread, and the ledger is shared through atomics.
unsafe impl Send for SharedReceiveQueue<'_> {}

#[inline(always)]
fn free_word(post: u32, entry: u32) -> u64 {
    u64::from(post) << 32 | u64::from(entry)
}

impl<'a> SharedReceiveQueue<'a> {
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
        let wqes = scatter_ring(ring.buffer, ring.entries, ring.stride)?;
        geometry(
            wqes.stride >= 2,
            "a shared receive ring's stride must be at least 32 bytes",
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
            let post = ring.first_index.wrapping_add(entry);
            // SAFETY: the ledger is a shared queue's.
            unsafe { ledger.word(post) }.store(free_word(post, entry), Relaxed);
        }
        Ok(Self {
            ledger,
            wqes,
            record: ring.record,
            posted: start.0,
            first_index: ring.first_index,
            kept_back: ring.entries - ring.depth,
            storage: PhantomData,
        })
    }

    /// Starts a run of receives that the NIC will be told of together.
    #[inline(always)]
    pub fn batch(&mut self) -> SharedReceiveBatch<'_, 'a> {
        SharedReceiveBatch { queue: self }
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
        if !(0..count).all(|ahead| self.replaced_by(ahead).is_some()) {
            return Err(PostError::Full);
        }
        for _ in 0..count {
            let completed = self.entry_of((self.posted as u32).wrapping_add(self.kept_back));
            let id = self.ledger.slot(completed).id.load(Relaxed);
            let from = self.wqes.entry(completed).wrapping_add(1);
            // SAFETY: the check above found room. Both lists are in free entries of the ring.
            unsafe {
                let to = self.link_next(id);
                to.write(from.read());
                if self.max_slices() > 1 {
                    (to.add(1)).copy_from(from.add(1), self.max_slices() as usize - 1);
                }
            }
        }
        self.publish();
        Ok(())
    }

    #[inline(always)]
    fn entry_of(&self, post: u32) -> u32 {
        // SAFETY: the ledger is a shared queue's.
        unsafe { self.ledger.word(post) }.load(Relaxed) as u32
    }

    /// The free entry that makes room for the post `ahead` of the next, if it has been freed.
    #[inline(always)]
    fn replaced_by(&self, ahead: u32) -> Option<u32> {
        let post = (self.posted as u32).wrapping_add(ahead.wrapping_add(self.kept_back));
        // SAFETY: the ledger is a shared queue's.
        let word = unsafe { self.ledger.word(post) }.load(Acquire);
        ((word >> 32) as u32 == post).then_some(word as u32)
    }

    /// Claims the next entry for `id`, links it, and returns its scatter list to be filled.
    ///
    /// # Safety
    /// `replaced_by(0)` has found an entry.
    #[inline(always)]
    unsafe fn link_next(&mut self, id: u64) -> *mut Segment {
        let post = self.posted as u32;
        let (entry, next) = (self.entry_of(post), self.entry_of(post.wrapping_add(1)));
        self.posted += 1;
        let slot = self.ledger.slot(entry);
        slot.id.store(id, Relaxed);
        slot.state.store(self.posted, Relaxed);
        let link = self.wqes.entry(entry);
        // SAFETY: the entry is in the ring, and free since all words up to the caller's are set.
        unsafe { link.write(Segment::new(wqe::link(next as u16))) };
        link.wrapping_add(1)
    }

    #[inline(always)]
    fn publish(&self) {
        self.ledger.publish(Position(self.posted));
        // SAFETY: the record lives as long as the queue.
        unsafe { arch::publish(self.record, producer_record(self.posted as u32)) };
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
}

impl SharedReceiveBatch<'_, '_> {
    /// Adds a receive whose completion will carry `id`. If it is refused, nothing has changed.
    ///
    /// An empty list is a receive for a WRITE with immediate, which needs no buffer.
    #[inline(always)]
    pub fn push(&mut self, buffers: impl Sink, id: u64) -> Result<(), PostError> {
        let room = self.queue.max_slices();
        let segments = count_segments(buffers, room)?;
        if self.queue.replaced_by(0).is_none() {
            arch::rarely();
            return Err(PostError::Full);
        }
        // SAFETY: an entry is free, and the segments were counted for its room.
        unsafe { write_list(self.queue.link_next(id), room, buffers, segments) };
        Ok(())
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
    ledger.slot(entry).state.store(0, Relaxed);
    let post = (ledger.retire_next().index()).wrapping_add(ledger.header().wqes.mask + 1);
    // SAFETY: the caller vouches for the ledger.
    unsafe { ledger.word(post) }.store(free_word(post, entry), Release);
}
