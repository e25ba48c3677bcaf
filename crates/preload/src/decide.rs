//! Whose a queue is. That is settled at its first post or poll, so that one which the program drives
//! itself is never touched.

use ringbell::shaped::context::Undecided;
use ringbell::shaped::qp::Settings;
use ringbell::shaped::{Register, all_single_threaded, cq, qp, srq};
use ringbell::verbs::Error;
use ringbell::verbs::sys::*;
use std::ffi::c_int;

use crate::watched::{Fate, Watched, watched};

pub unsafe fn decide(object: Undecided) {
    let mut watched = watched();
    // SAFETY: the program is using the object, so it is live.
    unsafe {
        match object {
            Undecided::Qp(qp) => watched.decide_qp(qp),
            Undecided::Cq(cq) => watched.decide_cq(cq),
            Undecided::Srq(srq) => watched.decide_srq(srq),
        }
    }
}

/// Stands in for `ibv_start_poll` until the decision, which replaces it.
pub unsafe extern "C" fn first_start_poll(
    cq: *mut ibv_cq_ex,
    attributes: *mut ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: the program keeps the rules of the verbs call.
    unsafe {
        decide(Undecided::Cq(cq.cast()));
        (*cq)
            .start_poll
            .map_or(libc::EINVAL, |start| start(cq, attributes))
    }
}

/// Stands in for `ibv_wr_start` until the decision, which replaces it.
pub unsafe extern "C" fn first_wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: the program keeps the rules of the verbs call.
    unsafe {
        decide(Undecided::Qp(qp.cast()));
        (*qp).wr_start.inspect(|start| start(qp));
    }
}

impl Watched {
    pub unsafe fn leave_cq(&mut self, cq: *mut ibv_cq, reason: String) {
        // SAFETY: the CQ is live, and libmlx5's.
        unsafe {
            if let Some(record) = self.cqs.get_mut(&cq) {
                record.fate = Fate::Left(reason);
                (*cq.cast::<ibv_cq_ex>()).start_poll = record.start_poll;
            }
            cq::leave(cq);
        }
    }

    /// Attaches a CQ if it can, and says whether that is ours now.
    pub unsafe fn take_cq(&mut self, cq: *mut ibv_cq) -> bool {
        let Some(record) = self.cqs.get_mut(&cq) else {
            return false;
        };
        if record.fate == Fate::Undecided {
            // SAFETY: the CQ is live, and any other thread that wants it is waiting for us.
            unsafe {
                if let Err(cause) = cq::attach(cq, record.single_threaded) {
                    self.leave_cq(cq, cause.to_string());
                    return false;
                }
                if record.exposed {
                    cq::keep_entries(cq);
                }
            }
            record.fate = Fate::Ours;
        }
        record.fate == Fate::Ours
    }

    /// The program has asked for a CQ's ring, and may be about to poll it by itself.
    pub unsafe fn expose_cq(&mut self, cq: *mut ibv_cq) {
        let Some(record) = self.cqs.get_mut(&cq) else {
            return;
        };
        record.exposed = true;
        // SAFETY: the CQ is live.
        unsafe {
            match record.fate {
                Fate::Ours => cq::keep_entries(cq),
                // Its QPs have registers without libmlx5's locks, so libmlx5 must not post to them.
                Fate::Undecided if record.served != 0 => {}
                Fate::Undecided => self.leave_cq(cq, "the program drives it through mlx5dv".into()),
                Fate::Left(_) => {}
            }
        }
    }

    unsafe fn decide_cq(&mut self, cq: *mut ibv_cq) {
        // A later QP of an SRQ of ours could complete on any CQ.
        let has_srq = self.srqs.values().any(|fate| *fate == Fate::Ours);
        // SAFETY: the CQ is live.
        unsafe {
            match self.cqs.get(&cq) {
                None => cq::leave(cq),
                Some(record) if record.fate != Fate::Undecided => {}
                Some(record) if record.served == 0 && record.unserved != 0 && !has_srq => {
                    self.leave_cq(cq, "all its work queues are libmlx5's".into());
                }
                Some(_) => _ = self.take_cq(cq),
            }
        }
    }

    unsafe fn decide_qp(&mut self, qp: *mut ibv_qp) {
        // SAFETY: the QP is live, and any other thread that wants it is waiting for us.
        unsafe {
            match self.qps.get(&qp).map(|record| &record.fate) {
                Some(Fate::Undecided) => {}
                Some(_) => return,
                None => return qp::leave(qp),
            }
            let [sends, _] = [(*qp).send_cq, (*qp).recv_cq].map(|cq| self.take_cq(cq));
            let Some(record) = self.qps.get_mut(&qp) else {
                return;
            };
            let attach = || {
                if !sends {
                    return Err(Error::Mismatch("its send CQ is libmlx5's"));
                }
                let settings = Settings {
                    single_threaded: record.in_thread_domain || all_single_threaded(),
                    register: match &record.home {
                        Some(home) => home.register(qp)?,
                        None => Register::blueflame(qp, false)?,
                    },
                    created: Some(record.created),
                };
                qp::attach(qp, settings)
            };
            record.fate =
                attach().map_or_else(|cause| Fate::Left(cause.to_string()), |()| Fate::Ours);
            if !qp::sends_through_ringbell(qp) {
                (*qp.cast::<ibv_qp_ex>()).wr_start = record.wr_start;
            }
            if record.fate.is_left() {
                qp::leave(qp);
            }
        }
    }

    unsafe fn decide_srq(&mut self, srq: *mut ibv_srq) {
        // SAFETY: every listed object is live, and any other thread that wants the SRQ is waiting.
        unsafe {
            if self.srqs.get(&srq) == Some(&Fate::Undecided) {
                let users: Vec<_> = (self.qps.keys().copied())
                    .filter(|&qp| (*qp).srq == srq)
                    .collect();
                let is_neighbour = |cq: *mut ibv_cq| (*cq).context == (*srq).context;
                let fate = if users.iter().any(|qp| !self.qps[qp].served) {
                    Fate::Left("one of its QPs is libmlx5's".into())
                } else if self
                    .cqs
                    .iter()
                    .any(|(&cq, record)| is_neighbour(cq) && record.fate.is_left())
                    || !users.iter().all(|&qp| self.take_cq((*qp).recv_cq))
                {
                    Fate::Left("a CQ of its device is libmlx5's".into())
                } else {
                    let sharers: Vec<_> = users
                        .iter()
                        .map(|&qp| ((*qp).recv_cq, (*qp).qp_num))
                        .collect();
                    let attached = srq::attach(srq, all_single_threaded(), &sharers);
                    attached.map_or_else(|cause| Fate::Left(cause.to_string()), |()| Fate::Ours)
                };
                self.srqs.insert(srq, fate);
            }
            if !srq::is_attached(srq) {
                srq::leave(srq);
            }
        }
    }
}
