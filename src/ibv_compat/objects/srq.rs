//! The state of an attached shared receive queue.

use core::sync::atomic::Ordering::{Acquire, Relaxed};
use std::collections::VecDeque;
use std::sync::Arc;

use crate::arch::{Segment, usually};
use crate::ibv_compat::libmlx5_layout::srq_padding;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::listing::Listing;
use crate::ibv_compat::objects::request::{self, is_usual};
use crate::ibv_compat::objects::work_queue::WorkQueue;
use crate::mlx5::wqe::{self, Data};
use crate::queue::ledger::{Position, Slot};
use crate::queue::srq::{SharedReceiveQueue, entry_of, free_word, retire};
use crate::verbs::sys::*;

pub(crate) struct Srq {
    pub rq: WorkQueue<Receives>,
    pub listing: Listing,
}

pub(crate) struct Receives {
    pub queue: SharedReceiveQueue<'static>,
    /// libmlx5's note of the next entry, or null.
    pub head: *mut u32,
    /// Entries that are out of use, oldest first. One that met a page fault waits here, since the
    /// kernel may still be reading it to find the pages.
    pub waiting: VecDeque<u16>,
}

// SAFETY: `head` is within the SRQ, which is tied to no thread.
unsafe impl Send for Receives {}

impl Receives {
    #[inline(always)]
    pub fn tell_libmlx5(&mut self) {
        // SAFETY: it is within the SRQ, which libmlx5 no longer posts to.
        if let Some(head) = unsafe { self.head.as_mut() } {
            *head = self.queue.next_entry();
        }
    }
}

/// Values of the low word of an SRQ's padding. 0 is undecided, and with this bit the two words
/// are the state's address.
pub(crate) const ATTACHED: u32 = 1;
/// The queue is libmlx5's for good.
pub(crate) const LEFT: u32 = 2;

/// The pointer of the `Arc` that an attached SRQ holds.
///
/// # Safety
/// The SRQ is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn state(srq: *mut ibv_srq) -> Option<*const Srq> {
    // SAFETY: the SRQ is libmlx5's.
    let [low, high] = unsafe { srq_padding(srq) };
    let low = low.load(Acquire);
    (low & ATTACHED != 0).then(|| {
        let address = (high.load(Relaxed) as usize) << 32 | low as usize;
        core::ptr::with_exposed_provenance(address - ATTACHED as usize)
    })
}

/// As [`state`], for any device.
///
/// # Safety
/// The SRQ is null or live.
pub(crate) unsafe fn any_state(srq: *mut ibv_srq) -> Option<*const Srq> {
    // SAFETY: only libmlx5's contexts are taken.
    unsafe { (!srq.is_null() && context::is_taken((*srq).context)).then(|| state(srq))? }
}

/// Keeps the queue, if it is attached, from being detached.
///
/// # Safety
/// The SRQ is null or live.
pub(crate) unsafe fn keep(srq: *mut ibv_srq) -> Option<Arc<Srq>> {
    // SAFETY: `attach` made the pointer from an `Arc`, which the SRQ still holds.
    unsafe {
        let state = any_state(srq)?;
        Arc::increment_strong_count(state);
        Some(Arc::from_raw(state))
    }
}

impl Srq {
    /// Posts a receive that met a page fault again, as `mlx5_complete_odp_fault` does.
    ///
    /// # Safety
    /// The caller polled that CQE for `entry`, which has not been retired.
    pub unsafe fn repost(&self, entry: u32) {
        self.rq.lock.hold(|| {
            // SAFETY: the lock is held, and an entry that waits is out of use.
            unsafe {
                let receives = self.rq.get();
                receives.waiting.push_back(entry as u16);
                let stand_in = receives.waiting.pop_front().map_or(entry, u32::from);
                receives.queue.repost(entry, stand_in);
                receives.tell_libmlx5();
            }
        });
    }
}

impl SharedReceiveQueue<'_> {
    /// Posts receives of one entry each while there is room, and gives the next, or null. It is a batch
    /// for a queue with `several_cqs` alone, which finds each entry once for both its link and its post.
    ///
    /// # Safety
    /// `next` is a list that `ibv_post_srq_recv` may be given.
    #[inline(always)]
    pub(crate) unsafe fn post_usual(&mut self, mut next: *mut ibv_recv_wr) -> *mut ibv_recv_wr {
        let (list, wqes, ledger, mut posted) = (self.list(), self.wqes, self.ledger, self.posted);
        let mut entry = list.word(posted as u32).load(Relaxed) as u32;
        // A list of one has its terminator next, or if it fills the entry then overwrites that.
        let terminator_at = (wqes.stride as usize - 1).min(2);
        // SAFETY: each receive is readable, with its entries. An entry that has found room is free, and
        // the word of the one that follows it is set.
        unsafe {
            while let Some(receive) = next.as_ref()
                && usually(receive.num_sge == 1)
                && usually(is_usual((*receive.sg_list).length))
                && usually(list.has_room(posted))
            {
                posted += 1;
                let offset = entry.wrapping_mul(size_of::<Slot>() as u32) as usize;
                let wqe = wqes.at_slot(offset);
                (*ledger.slot_at(offset)).id.store(receive.wr_id, Relaxed);
                entry = list.word(posted as u32).load(Relaxed) as u32;
                wqe.cast::<u32>().write(wqe::link(entry as u16)[0] as u32);
                wqe.add(terminator_at)
                    .write(Segment::new(Data::TERMINATOR.encode()));
                (wqe.add(1).cast::<Data>()).write(request::data(&*receive.sg_list).swap_bytes());
                next = receive.next;
            }
        }
        (self.posted, self.has_had_buffers) = (posted, true);
        self.publish();
        next
    }

    /// The entry that the next post fills.
    pub(crate) fn next_entry(&self) -> u32 {
        entry_of(self.ledger, self.posted as u32)
    }

    /// Keeps the last `count` entries of a new ring with `several_cqs` out of use, until
    /// [`repost`](Self::repost) brings them in. The others must exceed the depth.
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
}
