//! Attaching, leaving, detaching and destroying shared receive queues.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::Arc;

use crate::error::AttachError;
use crate::ibv_compat::libmlx5_layout::{has_wait_queue, srq_head, srq_padding};
use crate::ibv_compat::objects::cq::Cq;
use crate::ibv_compat::objects::listing::Listing;
use crate::ibv_compat::objects::srq::{ATTACHED, LEFT, Receives, Srq, any_state, keep};
use crate::ibv_compat::objects::work_queue::WorkQueue;
use crate::mlx5::wqe::MAX_RING_ENTRIES;
use crate::queue::srq::{SharedReceiveQueue, SharedReceiveRing};
use crate::verbs::error::{Error, ensure_match};
use crate::verbs::exposed;
use crate::verbs::handle::Lines;
use crate::verbs::receive::shared_ring;
use crate::verbs::sys::*;

/// Takes over posting to a new basic SRQ, unless that has been done. `sharers` has the CQ and the
/// number of each QP that uses it already.
///
/// # Safety
/// The SRQ is a live one of a context that has been taken, nothing else uses it during the call,
/// and those CQs are attached.
pub unsafe fn attach(
    srq: *mut ibv_srq,
    single_threaded: bool,
    sharers: &[(*mut ibv_cq, u32)],
) -> Result<(), Error> {
    // SAFETY: the queue is libmlx5's. The ring is as libmlx5 described it, and the storage is kept
    // with the core.
    unsafe {
        if is_attached(srq) {
            return Ok(());
        }
        let exposed = exposed::srq(srq)?;
        // QPs that are yet to be made may complete anywhere.
        let mut ring = shared_ring(&exposed, u32::MAX, true)?;
        let head = srq_head(srq, exposed.tail);
        let in_use = ring.entries;
        if head.is_some_and(|head| has_wait_queue(head, in_use)) {
            ring.entries = (2 * in_use).min(MAX_RING_ENTRIES.max(in_use));
        }
        let storage = Lines::new(SharedReceiveRing::lines(ring.entries));
        let mut queue = SharedReceiveQueue::attach(&ring, storage.lend())?;
        queue.set_aside(ring.entries - in_use);
        // Each QP that uses the queue puts its own number in.
        let listing = Listing::receiver(0, queue.ledger);
        let receives = Receives {
            queue,
            head: head.unwrap_or_default(),
            waiting: (in_use..ring.entries).map(|entry| entry as u16).collect(),
        };
        let rq = WorkQueue::new(receives, storage, single_threaded);
        let state = Arc::new(Srq { rq, listing });
        // First, since another thread may post as soon as the state is there.
        for &(cq, qp_number) in sharers {
            Cq::of(cq).inspect(|cq| cq.add_sharer(state.clone(), qp_number));
        }
        let (address, [low, high]) = (Arc::into_raw(state).expose_provenance(), srq_padding(srq));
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
            cq.add_sharer(srq, (*qp).qp_num);
        }
    }
}

/// Leaves an SRQ to libmlx5 for good, unless it is attached.
///
/// # Safety
/// The SRQ is a live one of libmlx5.
pub unsafe fn leave(srq: *mut ibv_srq) {
    // SAFETY: the SRQ is libmlx5's.
    let _attached = unsafe { srq_padding(srq) }[0].compare_exchange(0, LEFT, Release, Relaxed);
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
        ensure_match(
            Arc::strong_count(&kept) == 2,
            "the SRQ still has attached QPs: detach or destroy them first",
        )?;
        Arc::decrement_strong_count(Arc::as_ptr(&kept));
        srq_padding(srq)[0].store(0, Release);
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
