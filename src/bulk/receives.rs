//! Posting many receives in one call, with few of their entries written or none.

use core::sync::atomic::Ordering::Relaxed;

use crate::arch::{self, Segment};
use crate::error::PostError;
use crate::queue::rq::{FreeRun, ReceiveQueue, write_list};
use crate::queue::srq::{NO_BUFFERS, SharedReceiveQueue, entry_of};

impl ReceiveQueue<'_> {
    /// Posts again the `count` oldest completed receives, with the same buffers and ids.
    ///
    /// Think of the queue as a circle of [`depth`](Self::depth) receives. Once that many have been
    /// posted, each later post takes the place of the oldest: a push replaces it, and this keeps
    /// it. Where the depth is the ring's size, no entry is even rewritten.
    #[inline(always)]
    pub fn rearm(&mut self, count: u32) -> Result<(), PostError> {
        let (depth, posted) = (self.depth(), self.posted());
        if posted < self.first_filled {
            arch::rarely();
            return Err(PostError::NothingToRearm);
        }
        let end = posted + u64::from(count);
        if end > self.stop && end > self.find_room(posted) {
            arch::rarely();
            return Err(PostError::Full);
        }
        if depth <= self.wqes.mask {
            self.copy_forward(count, depth);
        }
        self.publish(FreeRun::closed(end));
        Ok(())
    }

    /// Copies the next `count` entries from `depth` entries back.
    fn copy_forward(&self, count: u32, depth: u32) {
        for to in (0..count).map(|offset| offset.wrapping_add(self.posted() as u32)) {
            let from = to.wrapping_sub(depth);
            let id = self.ledger.slot(from).id.load(Relaxed);
            self.ledger.slot(to).id.store(id, Relaxed);
            let (list, segments) = (self.wqes.entry(from), self.wqes.stride as usize);
            // SAFETY: both entries are in the ring and free, and `depth` is less than a lap.
            unsafe { self.wqes.entry(to).copy_from_nonoverlapping(list, segments) };
        }
    }
}

impl SharedReceiveQueue<'_> {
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

    /// Claims the next entry for `id`, and returns its scatter list to be filled.
    ///
    /// # Safety
    /// The next post has room.
    #[inline(always)]
    pub(crate) unsafe fn claim_next(&mut self, id: u64) -> *mut Segment {
        self.posted += 1;
        // SAFETY: the caller has found room for this post.
        unsafe {
            if self.several_cqs {
                self.list().link(self.posted - 1);
            }
            self.list().claim(self.posted - 1, id)
        }
    }
}
