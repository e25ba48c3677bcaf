//! Attaching shared receive queues, and `ibv_post_srq_recv`.

use core::ffi::c_int;
use core::mem::offset_of;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::collections::VecDeque;
use std::sync::Arc;

use crate::arch::usually;
use crate::ibv_compat::calls::post_recv::{entries_of, post_list};
use crate::ibv_compat::objects::context::{self, Undecided, call};
use crate::ibv_compat::objects::cq::Cq;
use crate::ibv_compat::objects::qp::WorkQueue;
use crate::ibv_compat::objects::request::{self, Checked, errno_of, is_usual};
use crate::ibv_compat::{libmlx5_layout, locked};
use crate::queue::completion::verbs_rules::Listing;
use crate::queue::send::unchecked::Pointer;
use crate::verbs::Error;
use crate::verbs::error::matching;
use crate::verbs::handle::Lines;
use crate::verbs::receive::shared_ring;
use crate::verbs::sys::*;
use crate::{AttachError, SharedReceiveQueue, SharedReceiveRing};

pub(crate) struct Srq {
    side: WorkQueue<SrqRing>,
    listing: Listing,
}

struct SrqRing {
    queue: SharedReceiveQueue<'static>,
    /// libmlx5's note of the next entry, or null.
    head: *mut u32,
    /// Entries that are out of use, oldest first. One that met a page fault waits here, since the
    /// kernel may still be reading it to find the pages.
    waiting: VecDeque<u16>,
}

// SAFETY: `head` is within the SRQ, which is tied to no thread.
unsafe impl Send for SrqRing {}

impl SrqRing {
    #[inline(always)]
    fn tell_libmlx5(&mut self) {
        // SAFETY: it is within the SRQ, which libmlx5 no longer posts to.
        if let Some(head) = unsafe { self.head.as_mut() } {
            *head = self.queue.next_entry();
        }
    }
}

/// Values of the low word. 0 is undecided, and with this bit the two words are the state's address.
const ATTACHED: u32 = 1;
/// The queue is libmlx5's for good.
const LEFT: u32 = 2;

/// The low and the high word of the state. An `ibv_srq` has no spare field, but it has padding after
/// two of them, which libmlx5 allocates as zeros.
///
/// # Safety
/// The SRQ is a live one of libmlx5.
#[inline(always)]
unsafe fn words<'s>(srq: *mut ibv_srq) -> [&'s AtomicU32; 2] {
    const LOW: usize = offset_of!(ibv_srq, handle) + 4;
    const HIGH: usize = offset_of!(ibv_srq, events_completed) + 4;
    const { assert!(LOW + 4 == offset_of!(ibv_srq, mutex) && HIGH + 4 == size_of::<ibv_srq>()) };
    // SAFETY: both are aligned and within the struct, and nothing else uses them.
    [LOW, HIGH].map(|at| unsafe { AtomicU32::from_ptr(srq.byte_add(at).cast()) })
}

/// The pointer of the `Arc` that an attached SRQ holds.
///
/// # Safety
/// The SRQ is a live one of libmlx5.
#[inline(always)]
unsafe fn state(srq: *mut ibv_srq) -> Option<*const Srq> {
    // SAFETY: the SRQ is libmlx5's.
    let [low, high] = unsafe { words(srq) };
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
unsafe fn any_state(srq: *mut ibv_srq) -> Option<*const Srq> {
    // SAFETY: only libmlx5's contexts are taken.
    unsafe { (!srq.is_null() && context::is_taken((*srq).context)).then(|| state(srq))? }
}

/// Keeps the queue, if it is attached, from being detached.
///
/// # Safety
/// The SRQ is null or live.
unsafe fn keep(srq: *mut ibv_srq) -> Option<Arc<Srq>> {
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
        self.side.lock.hold(|| {
            // SAFETY: the lock is held, and an entry that waits is out of use.
            unsafe {
                let poster = self.side.get();
                poster.waiting.push_back(entry as u16);
                let stand_in = poster.waiting.pop_front().map_or(entry, u32::from);
                poster.queue.repost(entry, stand_in);
                poster.tell_libmlx5();
            }
        });
    }

    /// Says that the QP of this number takes its receives from here, and completes them on `cq`.
    fn join(self: Arc<Self>, cq: &Cq, qp_number: u32) {
        let listing = self.listing.for_qp(qp_number);
        // A DC target has no number until it is ready to receive.
        if qp_number != 0 && locked(&cq.sharers).insert(qp_number, self).is_none() {
            // SAFETY: the CQ keeps this queue until it expels the QP.
            unsafe { cq.announce(listing) };
        }
    }
}

/// Takes over posting to a new basic SRQ, unless that has been done. `sharers` has the CQ and the
/// number of each QP that uses it already.
///
/// # Safety
/// The SRQ is live, nothing else uses it during the call, and those CQs are attached.
pub unsafe fn attach(
    srq: *mut ibv_srq,
    single_threaded: bool,
    sharers: &[(*mut ibv_cq, u32)],
) -> Result<(), Error> {
    // SAFETY: the queue is live, and `take` shows that it is libmlx5's. The ring is as libmlx5
    // described it, and the storage is kept with the core.
    unsafe {
        context::take((*srq).context, None)?;
        if is_attached(srq) {
            return Ok(());
        }
        let exposed = libmlx5_layout::srq_rings(srq)?;
        // QPs that are yet to be made may complete anywhere.
        let mut ring = shared_ring(&exposed, u32::MAX, true)?;
        let head = libmlx5_layout::srq_head(srq, exposed.tail);
        let in_use = ring.entries;
        if head.is_some_and(|head| libmlx5_layout::has_wait_queue(head, in_use)) {
            ring.entries = (2 * in_use).min(crate::mlx5::wqe::MAX_RING_ENTRIES.max(in_use));
        }
        let storage = Lines::new(SharedReceiveRing::lines(ring.entries));
        let mut queue = SharedReceiveQueue::attach(&ring, storage.lend())?;
        queue.set_aside(ring.entries - in_use);
        let listing = queue.listing();
        let poster = SrqRing {
            queue,
            head: head.unwrap_or_default(),
            waiting: (in_use..ring.entries).map(|entry| entry as u16).collect(),
        };
        let side = WorkQueue::new(poster, storage, single_threaded);
        let state = Arc::new(Srq { side, listing });
        // First, since another thread may post as soon as the state is there.
        for &(cq, qp_number) in sharers {
            Cq::of(cq).inspect(|cq| state.clone().join(cq, qp_number));
        }
        let (address, [low, high]) = (Arc::into_raw(state).expose_provenance(), words(srq));
        high.store((address >> 32) as u32, Relaxed);
        low.store(address as u32 | ATTACHED, Release);
    }
    Ok(())
}

/// Makes a QP's receives come back to its SRQ, if that and its CQ are attached.
///
/// # Safety
/// The QP is live.
pub unsafe fn join(qp: *mut ibv_qp) {
    // SAFETY: the QP keeps its SRQ and its CQ alive.
    unsafe {
        if let Some((srq, cq)) = keep((*qp).srq).zip(Cq::of_any((*qp).recv_cq)) {
            srq.join(cq, (*qp).qp_num);
        }
    }
}

/// Leaves an SRQ to libmlx5 for good, unless it is attached.
///
/// # Safety
/// The SRQ is a live one of libmlx5.
pub unsafe fn leave(srq: *mut ibv_srq) {
    // SAFETY: the SRQ is libmlx5's.
    let _attached = unsafe { words(srq) }[0].compare_exchange(0, LEFT, Release, Relaxed);
}

/// Whether an SRQ of any device is attached.
///
/// # Safety
/// The SRQ is null or live.
pub unsafe fn is_attached(srq: *mut ibv_srq) -> bool {
    // SAFETY: the SRQ is null or live.
    unsafe { any_state(srq) }.is_some()
}

/// The receives that have been posted to an SRQ through ringbell. It takes no lock.
///
/// # Safety
/// The SRQ is live.
pub unsafe fn count(srq: *mut ibv_srq) -> u64 {
    // SAFETY: the SRQ keeps its state.
    unsafe { any_state(srq).map_or(0, |state| (*state).listing.receives()) }
}

/// Parts with an SRQ, which can then only be destroyed.
///
/// # Safety
/// The SRQ is live, and nothing else uses it during the call.
pub unsafe fn detach(srq: *mut ibv_srq) -> Result<(), Error> {
    // SAFETY: the SRQ gives up the `Arc` of `attach`, and is marked so.
    unsafe {
        let kept = keep(srq).ok_or(AttachError::NotAttached)?;
        matching(
            Arc::strong_count(&kept) == 2,
            "the SRQ still has attached QPs: detach or destroy them first",
        )?;
        Arc::decrement_strong_count(Arc::as_ptr(&kept));
        words(srq)[0].store(0, Release);
    }
    Ok(())
}

/// Destroys any SRQ by `real`. If that fails, nothing has changed.
///
/// # Safety
/// As for `ibv_destroy_srq`.
pub unsafe fn destroy(srq: *mut ibv_srq, real: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the SRQ is live until the call, and once it has gone its `Arc` is ours.
    unsafe {
        let (state, errno) = (any_state(srq), real());
        if let Some(state) = state.filter(|_| errno == 0) {
            Arc::decrement_strong_count(state);
        }
        errno
    }
}

#[inline(never)]
unsafe fn post_any(queue: &mut SharedReceiveQueue<'_>, receive: &ibv_recv_wr) -> c_int {
    // SAFETY: passed on to the caller.
    let buffers = unsafe { entries_of(receive, queue.max_slices()) }.map(Checked::AllEntries);
    let posted = buffers.and_then(|all| queue.batch().push(all, receive.wr_id).map_err(errno_of));
    posted.err().unwrap_or(0)
}

pub(crate) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller vouches for the queue and the list. The queue is used under its lock.
    unsafe {
        let Some(state) = state(srq) else {
            return post_unattached(srq, first, refused);
        };
        let side = &(*state).side;
        side.lock.take();
        let errno = post_list!(&mut side.get().queue, first, refused, post_any);
        side.get().tell_libmlx5();
        side.lock.release();
        errno
    }
}

/// # Safety
/// As for `ibv_post_srq_recv`, on a context that has been taken.
#[inline(never)]
unsafe extern "C" fn post_unattached(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the queue is libmlx5's, and the caller vouches for it and for the list.
    unsafe {
        let context = context::of((*srq).context);
        if let Some(decide) = context.decide.filter(|_| words(srq)[0].load(Acquire) == 0) {
            decide(Undecided::Srq(srq));
        }
        match state(srq) {
            Some(_) => post_srq_recv(srq, first, refused),
            None => call!(context.stock.post_srq_recv, srq, first, refused),
        }
    }
}
