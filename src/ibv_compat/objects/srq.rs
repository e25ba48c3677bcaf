//! The state of an attached shared receive queue.

use core::sync::atomic::Ordering::{Acquire, Relaxed};
use std::collections::VecDeque;
use std::sync::Arc;

use crate::SharedReceiveQueue;
use crate::ibv_compat::libmlx5_layout::srq_padding;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::work_queue::WorkQueue;
use crate::queue::completion::verbs_rules::Listing;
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
