//! Whose a queue is. That is settled at its first post or poll, so that one which the program drives
//! itself is never touched.

use ringbell::ibv_compat::attach::qp::{self, Settings};
use ringbell::ibv_compat::attach::{cq, create, srq};
use ringbell::ibv_compat::environment::all_single_threaded;
use ringbell::ibv_compat::objects::context::{self, FirstUse};
use ringbell::verbs::Error;
use ringbell::verbs::sys::*;
use std::ffi::c_void;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use crate::records::{Device, Fate};
use crate::watched::with_device;

/// As [`with_device`], for work that may attach a CQ.
///
/// # Safety
/// The context is open, and has been taken.
unsafe fn deciding<R>(context: *mut ibv_context, work: impl FnOnce(&mut Device) -> R) -> Option<R> {
    // SAFETY: the context has been taken. This asks the kernel, so it comes before the lock.
    let _met_again_by_attach = unsafe { context::prepare(context) };
    with_device(context, work)
}

/// An object that is not watched stays with libmlx5.
pub const FIRST_USE: FirstUse = FirstUse {
    cq: first_poll,
    qp: Some(first_post),
    srq: Some(first_shared_post),
};

/// # Safety
/// The QP is a live one of a context that has been taken.
unsafe fn first_post(qp: *mut ibv_qp) {
    // SAFETY: the QP is live, and any other thread that wants it waits for the lock.
    unsafe {
        deciding((*qp).context, |device| device.decide_qp(qp));
        if !qp::sends_through_ringbell(qp) {
            restore_wr_start(qp.cast());
        }
        if !qp::is_attached(qp) {
            qp::leave(qp);
        }
    }
}

/// # Safety
/// The CQ is a live one of a context that has been taken.
unsafe fn first_poll(cq: *mut ibv_cq) {
    // SAFETY: the CQ is live, and any other thread that wants it waits for the lock.
    unsafe {
        deciding((*cq).context, |device| device.decide_cq(cq));
        cq::leave(cq);
    }
}

/// # Safety
/// The SRQ is a live one of a context that has been taken.
unsafe fn first_shared_post(srq: *mut ibv_srq) {
    // SAFETY: the SRQ is live, and any other thread that wants it waits for the lock.
    unsafe {
        deciding((*srq).context, |device| device.decide_srq(srq));
        srq::leave(srq);
    }
}

type WrStart = Option<unsafe extern "C" fn(*mut ibv_qp_ex)>;

/// libmlx5's `wr_start`, which is the same for all QPs that have one.
static STOCK_WR_START: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

/// Has a QP's first `ibv_wr_start` decide, as its first post would.
///
/// # Safety
/// The QP is a new one of a context that has been taken.
pub unsafe fn defer_wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: libmlx5 makes every QP an extended one, and nothing else uses this yet.
    if let Some(call) = unsafe { &mut (*qp).wr_start } {
        STOCK_WR_START.store(std::mem::replace(call, first_wr_start) as _, Relaxed);
    }
}

/// # Safety
/// The QP is a live one of libmlx5, which drives its send queue.
unsafe fn restore_wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: the pointer is null or such a function, and libmlx5 makes every QP an extended one.
    unsafe {
        let stock = std::mem::transmute::<*mut c_void, WrStart>(STOCK_WR_START.load(Relaxed));
        (*qp).wr_start = (*qp).wr_start.and(stock.or((*qp).wr_start));
    }
}

/// # Safety
/// As for `ibv_wr_start`.
unsafe extern "C" fn first_wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is live, and the decision replaces this call.
    unsafe {
        first_post(qp.cast());
        (*qp).wr_start.inspect(|start| start(qp));
    }
}

impl Device {
    /// Attaches a CQ or leaves it, unless that has been done, and says whether it is ours.
    ///
    /// # Safety
    /// The CQ is null, or a live one of this device.
    pub unsafe fn decide_cq(&mut self, cq: *mut ibv_cq) -> bool {
        let Some(record) = self.cqs.get_mut(&cq) else {
            return false;
        };
        if record.fate == Fate::Undecided {
            // SAFETY: the CQ is live, and deferred.
            unsafe {
                let others =
                    cq::has_other_queues(cq).then_some("all its work queues are libmlx5's");
                let attached = match record.obstacle.or(others) {
                    Some(reason) if !record.is_needed && self.srqs_taken == 0 => Err(reason.into()),
                    _ => cq::attach(cq, record.single_threaded).map_err(|cause| cause.to_string()),
                };
                record.fate = attached.map_or_else(Fate::Left, |()| Fate::Ours);
                if record.fate.is_left() {
                    self.cqs_left += 1;
                    cq::leave(cq);
                } else if record.exposed {
                    cq::keep_entries(cq);
                }
            }
        }
        record.fate == Fate::Ours
    }

    /// The program has asked for a CQ's ring, and may be about to poll it by itself.
    ///
    /// # Safety
    /// The CQ is a live one of this device.
    pub unsafe fn expose_cq(&mut self, cq: *mut ibv_cq) {
        if let Some(record) = self.cqs.get_mut(&cq) {
            record.exposed = true;
            if record.fate == Fate::Undecided && !record.is_needed {
                record.obstacle = Some("the program drives it through mlx5dv");
            }
            // SAFETY: the CQ is live.
            unsafe { cq::keep_entries(cq) };
        }
    }

    /// Settles who purges a QP's entries before it is reset or destroyed: a CQ that changed hands in
    /// the middle of that would lose its place. Nobody purges one that the program has exposed.
    ///
    /// # Safety
    /// The QP is a live one of this device.
    pub unsafe fn decide_cqs_of(&mut self, qp: *mut ibv_qp) {
        let is_unused = (self.qps.get(&qp)).is_some_and(|it| it.fate == Fate::Undecided);
        // SAFETY: the QP keeps its CQs alive.
        unsafe {
            if is_unused && (*qp).srq.is_null() {
                return;
            }
            for cq in [(*qp).send_cq, (*qp).recv_cq] {
                if self.cqs.get(&cq).is_some_and(|record| !record.exposed) {
                    self.decide_cq(cq);
                }
            }
        }
    }

    /// # Safety
    /// The QP is a live one of this device.
    unsafe fn decide_qp(&mut self, qp: *mut ibv_qp) {
        if (self.qps.get(&qp)).is_none_or(|record| record.fate != Fate::Undecided) {
            return;
        }
        // SAFETY: the QP keeps its CQs alive. Nothing has been posted to it, and it was created on a
        // register that ringbell may ring.
        unsafe {
            let [sends, _] = [(*qp).send_cq, (*qp).recv_cq].map(|cq| self.decide_cq(cq));
            let Some(record) = self.qps.get_mut(&qp) else {
                return;
            };
            let attach = || {
                if !sends {
                    return Err(Error::Mismatch("its send CQ is libmlx5's"));
                }
                let settings = Settings {
                    single_threaded: record.in_thread_domain || all_single_threaded(),
                    register: create::register(qp, record.domain.as_ref())?,
                    created: Some(record.created),
                };
                qp::attach(qp, settings)
            };
            record.fate =
                attach().map_or_else(|cause| Fate::Left(cause.to_string()), |()| Fate::Ours);
        }
    }

    /// Makes a QP's receives come back to its SRQ, if that is ours.
    ///
    /// # Safety
    /// The QP is a live one of this device.
    pub unsafe fn join_srq(&mut self, qp: *mut ibv_qp) {
        // SAFETY: the QP keeps its SRQ and its CQ alive.
        unsafe {
            if srq::is_attached((*qp).srq) && self.decide_cq((*qp).recv_cq) {
                srq::join(qp);
            }
        }
    }

    /// # Safety
    /// The SRQ is a live one of this device.
    unsafe fn decide_srq(&mut self, srq: *mut ibv_srq) {
        let Some(record) = (self.srqs.get(&srq)).filter(|it| it.fate == Fate::Undecided) else {
            return;
        };
        let is_served = |qp| self.qps.get(qp).is_some_and(|it| !it.fate.is_left());
        // SAFETY: a QP stops being a user before it goes.
        let sharer = |&qp: &*mut ibv_qp| unsafe { ((*qp).recv_cq, (*qp).qp_num) };
        let sharers: Vec<_> = record.users.iter().map(sharer).collect();
        let is_promising = |(cq, _): &(_, _)| self.cqs.get(cq).is_some_and(|it| it.is_promising());
        let fate = if !record.users.iter().all(is_served) {
            Fate::Left("one of its QPs is libmlx5's".into())
        } else if self.cqs_left != 0
            || !sharers.iter().all(is_promising)
            // SAFETY: each user keeps its CQ alive.
            || !sharers.iter().all(|&(cq, _)| unsafe { self.decide_cq(cq) })
        {
            Fate::Left("a CQ of its device is libmlx5's".into())
        } else {
            // SAFETY: nothing has been posted to the SRQ, and those CQs have just been attached.
            let attached = unsafe { srq::attach(srq, all_single_threaded(), &sharers) };
            attached.map_or_else(|cause| Fate::Left(cause.to_string()), |()| Fate::Ours)
        };
        self.srqs_taken += usize::from(fate == Fate::Ours);
        if let Some(record) = self.srqs.get_mut(&srq) {
            record.fate = fate;
        }
    }
}
