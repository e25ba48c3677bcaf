//! The state of an attached QP.

use core::mem::offset_of;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU64};
use std::boxed::Box;
use std::sync::Arc;

use crate::ibv_compat::libmlx5_layout::qp_spare;
use crate::ibv_compat::lock::Lock;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::cq::Cq;
use crate::ibv_compat::objects::domain::QpDomain;
use crate::ibv_compat::objects::listing::Listing;
use crate::ibv_compat::objects::sq::Sq;
use crate::ibv_compat::objects::work_queue::WorkQueue;
use crate::queue::rq::ReceiveQueue;
use crate::untyped::verbs_queue::Tally;
use crate::verbs::sys::*;

/// A work queue is absent if it stays with libmlx5, or if the QP has none.
pub(crate) struct Qp {
    pub sq: Option<WorkQueue<Sq>>,
    pub rq: Option<WorkQueue<ReceiveQueue<'static>>>,
    /// For receives that stay with libmlx5, which takes no lock in a thread domain.
    pub stock_receives: Lock,
    /// Of the two work queues. They and the tally can be read without a lock.
    pub listings: [Option<Listing>; 2],
    pub sends: Option<Arc<Tally>>,
    /// Receives before the last reset.
    pub earlier_receives: AtomicU64,
    /// The QP was reset in the middle of a batch, and its send queue has yet to start again.
    pub owes_restart: AtomicBool,
    pub domain: Option<QpDomain>,
    pub _cqs: [Option<Arc<Cq>>; 2],
    /// The extended calls as they were.
    pub stock: [usize; CALLS],
}

/// Older releases of libmlx5 end the extended QP after `wr_abort`.
pub(crate) const FIRST_CALL: usize = offset_of!(ibv_qp_ex, wr_atomic_cmp_swp);
pub(crate) const CALLS: usize =
    (offset_of!(ibv_qp_ex, wr_abort) - FIRST_CALL) / size_of::<usize>() + 1;

/// Smaller values of the state's place are no pointers. This one means libmlx5's for good.
pub(crate) const LEFT: usize = 0x8000;

impl Qp {
    /// # Safety
    /// The QP is a live one of a context that has been taken, and is not detached while the result
    /// is used.
    #[inline(always)]
    pub unsafe fn of<'q>(qp: *mut ibv_qp) -> Option<&'q Self> {
        // SAFETY: `attach` put a box there.
        unsafe {
            let state = qp_spare::<Qp>(qp).load(Acquire);
            (state.addr() > LEFT).then(|| &*state)
        }
    }

    /// # Safety
    /// The QP's send queue is attached, and stays so while the result is used.
    #[inline(always)]
    pub unsafe fn sq_of<'q>(qp: *mut ibv_qp) -> &'q WorkQueue<Sq> {
        // SAFETY: the QP holds its state, whose `sq` is there. Through a slice, no test of the
        // option is left behind.
        unsafe { &*(*qp_spare::<Qp>(qp).as_ptr().read()).sq.as_slice().as_ptr() }
    }

    /// As [`of`](Self::of), once the context's owner has had its say.
    ///
    /// # Safety
    /// As for [`of`](Self::of).
    pub unsafe fn decided<'q>(qp: *mut ibv_qp) -> Option<&'q Self> {
        // SAFETY: the QP is libmlx5's, and its context has its state.
        unsafe {
            if qp_spare::<Qp>(qp).load(Acquire).is_null()
                && let Some(decide) = context::of((*qp).context).first_use.qp
            {
                decide(qp);
            }
            Self::of(qp)
        }
    }

    /// Tells the CQs of the work queues.
    ///
    /// # Safety
    /// This is the state of `qp`, which is expelled from its CQs before this drops.
    pub unsafe fn announce(&self, qp: *mut ibv_qp) {
        // SAFETY: a work queue is attached only if its CQ is, and that is kept.
        unsafe {
            for (cq, listing) in [(*qp).send_cq, (*qp).recv_cq]
                .into_iter()
                .zip(self.listings)
            {
                if let Some((listing, cq)) = listing.and_then(|it| Some((it, Cq::of(cq)?))) {
                    cq.announce(listing);
                }
            }
        }
    }

    /// Starts both work queues from index 0.
    ///
    /// # Safety
    /// The QP is in the RESET state, and its entries have been purged.
    pub unsafe fn restart(&self) {
        if let Some(sq) = &self.sq {
            self.owes_restart.store(true, Relaxed);
            // This thread may be in a batch. That can wait, since no send is rung before RTS.
            if sq.lock.take_patiently() {
                // SAFETY: the lock is held.
                unsafe { self.finish_restart() };
                sq.lock.release();
            }
        }
        if let Some(rq) = &self.rq {
            rq.lock.hold(|| {
                // SAFETY: the lock is held.
                let queue = unsafe { rq.get() };
                let posted = queue.posted();
                queue.restart();
                self.earlier_receives.fetch_add(posted, Relaxed);
            });
        }
    }

    /// Starts the send queue from index 0, if that is owed. A batch goes on from there.
    ///
    /// # Safety
    /// No other thread is using the send queue.
    pub unsafe fn finish_restart(&self) {
        if let Some(sq) = self
            .sq
            .as_ref()
            .filter(|_| self.owes_restart.swap(false, Relaxed))
        {
            // SAFETY: this thread alone uses it.
            let queue = &mut unsafe { sq.get() }.queue;
            queue.restart();
            queue.find_place();
        }
    }

    /// The box of `attach`, for whoever destroys the QP. It is null for any other QP.
    ///
    /// # Safety
    /// The QP is a live one of a context that has been taken.
    pub unsafe fn boxed(qp: *mut ibv_qp) -> *mut Self {
        // SAFETY: the QP is libmlx5's.
        let state = unsafe { qp_spare::<Qp>(qp) }.load(Acquire);
        match state.addr() > LEFT {
            true => state,
            false => core::ptr::null_mut(),
        }
    }

    /// Drops the state, and puts libmlx5's calls back.
    ///
    /// # Safety
    /// The QP is attached, has just been reset and expelled, and nothing else uses it.
    pub unsafe fn give_back(qp: *mut ibv_qp) {
        // SAFETY: the QP gives up the box of `attach`, and the calls are within it.
        unsafe {
            let state = Box::from_raw(qp_spare::<Qp>(qp).swap(core::ptr::null_mut(), Release));
            // The reset has given libmlx5's `wr_complete` back already.
            let refusing = (*qp.cast::<ibv_qp_ex>()).wr_complete;
            (qp.byte_add(FIRST_CALL).cast::<[usize; CALLS]>()).write(state.stock);
            (*qp.cast::<ibv_qp_ex>()).wr_complete = refusing;
        }
    }
}

/// The state of a QP of any device.
///
/// # Safety
/// The QP is live, and is not detached while the result is used.
pub(crate) unsafe fn attached<'q>(qp: *mut ibv_qp) -> Option<&'q Qp> {
    // SAFETY: only libmlx5's contexts are taken.
    unsafe { context::is_taken((*qp).context).then(|| Qp::of(qp))? }
}
