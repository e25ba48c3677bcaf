//! Attaching shared receive queues, and `ibv_post_srq_recv`.

use core::ffi::c_int;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;
use std::sync::Arc;
use std::vec::Vec;

use super::context::{self, Undecided, call};
use super::cq::Cq;
use super::qp::Side;
use super::receive::{entries_of, post_list};
use super::registry::Registry;
use super::request::{self, Checked, errno_of, is_usual};
use super::{locked, private};
use crate::arch::usually;
use crate::mlx5::wqe::Data;
use crate::queue::send::unchecked::Pointer;
use crate::verbs::Error;
use crate::verbs::error::matching;
use crate::verbs::handle::Lines;
use crate::verbs::receive::shared_ring;
use crate::verbs::sys::*;
use crate::{AttachError, SharedReceiveQueue, SharedReceiveRing};

/// The queue, and libmlx5's note of its next entry.
pub(super) struct Srq(Side<SharedReceiveQueue<'static>>, AtomicPtr<u32>);

static SRQS: Registry<Srq> = Registry::new();
/// In the registry: the queue is libmlx5's for good.
const LEFT: *mut Srq = core::ptr::dangling_mut();

impl Srq {
    #[inline(always)]
    unsafe fn of<'s>(srq: *mut ibv_srq) -> Option<&'s Self> {
        let state = SRQS.get(srq);
        // SAFETY: any other pointer is an `Arc` that the registry holds.
        (state > LEFT).then(|| unsafe { &*state })
    }

    /// Keeps the queue, if it is attached, from being detached.
    pub unsafe fn keep(srq: *mut ibv_srq) -> Option<Arc<Self>> {
        // SAFETY: as for `of`.
        unsafe {
            Self::of(srq)?;
            Arc::increment_strong_count(SRQS.get(srq));
            Some(Arc::from_raw(SRQS.get(srq)))
        }
    }

    /// Says whether there was room.
    pub fn repost(&self, id: u64, buffers: &[Data]) -> bool {
        let entry = |data: &Data| ibv_sge {
            addr: data.address,
            length: data.len,
            lkey: data.key,
        };
        let entries: Vec<_> = buffers.iter().map(entry).collect();
        let post = || {
            // SAFETY: the lock is held.
            unsafe { self.0.get() }
                .batch()
                .push(Checked::AllEntries(&entries), id)
        };
        self.0.lock.hold(post).is_ok()
    }

    /// Says that the QP of this number takes its receives from here, and completes them on `cq`.
    pub fn join(self: &Arc<Self>, cq: &Cq, qp_number: u32) {
        if locked(&cq.sharers)
            .insert(qp_number, self.clone())
            .is_none()
        {
            // SAFETY: the lock is held, and the CQ keeps this queue until it expels the QP.
            unsafe { cq.announce(self.0.lock.hold(|| self.0.get().listing(qp_number))) };
        }
    }
}

/// Takes over posting to a new basic SRQ, unless that has been done. `sharers` has the attached CQ
/// and the number of each QP that uses it already.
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
        let exposed = private::srq_rings(srq)?;
        // QPs that are yet to be made may complete anywhere.
        let ring = shared_ring(&exposed, u32::MAX, true)?;
        let storage = Lines::new(SharedReceiveRing::lines(ring.entries));
        let queue = SharedReceiveQueue::attach(&ring, storage.lend())?;
        let head = private::srq_head(srq, exposed.tail);
        let state = Arc::new(Srq(
            Side::new(queue, storage, single_threaded),
            head.unwrap_or_default().into(),
        ));
        // First, since another thread may post as soon as the queue is listed.
        for &(cq, qp_number) in sharers {
            state.join(Cq::of_attached(cq), qp_number);
        }
        SRQS.set(srq, Arc::into_raw(state).cast_mut());
    }
    Ok(())
}

/// Says that a QP takes its receives from an attached SRQ, and completes them on an attached CQ.
pub unsafe fn join(srq: *mut ibv_srq, cq: *mut ibv_cq, qp_number: u32) -> Result<(), Error> {
    // SAFETY: passed on to the caller.
    let (srq, cq) = unsafe { Srq::keep(srq).zip(Cq::of(cq)) }.ok_or(AttachError::NotAttached)?;
    srq.join(cq, qp_number);
    Ok(())
}

/// Leaves an SRQ to libmlx5, until it is [forgotten](forget).
pub fn leave(srq: *mut ibv_srq) {
    SRQS.set(srq, LEFT);
}

/// Whether an SRQ of any device is attached.
pub fn is_attached(srq: *mut ibv_srq) -> bool {
    SRQS.get(srq) > LEFT
}

/// The receives that have been posted to an SRQ through ringbell.
pub unsafe fn count(srq: *mut ibv_srq) -> u64 {
    // SAFETY: only a count is read, and a stale one does no harm.
    unsafe { Srq::of(srq).map_or(0, |state| state.0.peek().posted()) }
}

/// Forgets an SRQ that is about to be destroyed. libmlx5 cannot go on with one that was attached.
pub unsafe fn forget(srq: *mut ibv_srq) -> Result<(), Error> {
    // SAFETY: nothing else uses the queue during the call, and it gives up the `Arc` of `attach`.
    unsafe {
        if let Some(kept) = Srq::keep(srq) {
            matching(
                Arc::strong_count(&kept) == 2,
                "the SRQ still has attached QPs: detach or destroy them first",
            )?;
            Arc::decrement_strong_count(SRQS.get(srq));
        }
    }
    SRQS.set(srq, core::ptr::null_mut());
    Ok(())
}

#[inline(never)]
unsafe fn post_any(queue: &mut SharedReceiveQueue<'_>, receive: &ibv_recv_wr) -> c_int {
    // SAFETY: passed on to the caller.
    let buffers = unsafe { entries_of(receive, queue.max_slices()) }.map(Checked::AllEntries);
    let posted = buffers.and_then(|all| queue.batch().push(all, receive.wr_id).map_err(errno_of));
    posted.err().unwrap_or(0)
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller vouches for the queue and the list. The queue is used under its lock.
    unsafe {
        let Some(Srq(side, head)) = Srq::of(srq) else {
            let context = context::of((*srq).context);
            if let Some(decide) = context.decide.filter(|_| SRQS.get(srq).is_null()) {
                decide(Undecided::Srq(srq));
            }
            return match is_attached(srq) {
                true => post_srq_recv(srq, first, refused),
                false => call!(context.stock.post_srq_recv, srq, first, refused),
            };
        };
        side.lock.take();
        let errno = post_list!(side.get(), first, refused, post_any);
        if let Some(head) = head.load(Relaxed).as_mut() {
            *head = side.get().next_entry();
        }
        side.lock.release();
        errno
    }
}
