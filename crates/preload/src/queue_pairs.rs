//! QPs, from creation to destruction.

use ringbell::shaped::create::{self, Home};
use ringbell::shaped::{Register, complain, context, memory, qp, srq};
use ringbell::verbs::sys::*;
use std::ffi::c_int;

use crate::decide;
use crate::forward::{Failure, hooks, refuse};
use crate::watched::{Fate, Qp, Watched, watched};

impl Watched {
    /// Counts a QP in or out of its CQs.
    fn count(&mut self, cqs: [*mut ibv_cq; 2], served: bool, change: isize) {
        for cq in cqs {
            if let Some(cq) = self.cqs.get_mut(&cq) {
                let count = if served {
                    &mut cq.served
                } else {
                    &mut cq.unserved
                };
                *count = count.wrapping_add_signed(change);
            }
        }
    }

    /// What becomes of a QP that is about to be created.
    unsafe fn plan(&mut self, request: &ibv_qp_init_attr_ex, mlx5: &mlx5dv_qp_init_attr) -> Qp {
        let has_pd = request.comp_mask & IBV_QP_INIT_ATTR_PD != 0;
        let parent = self.parents.get(&request.pd).copied().filter(|_| has_pd);
        let can_be_ours = |cq| self.cqs.get(&cq).is_some_and(|cq| !cq.fate.is_left());
        let home = match create::obstacle(request, mlx5) {
            Some(obstacle) => Err(obstacle.into()),
            None if !has_pd || !can_be_ours(request.send_cq) => {
                Err("its send CQ is libmlx5's".into())
            }
            None if parent == Some(false) => Err("its parent domain has no thread domain".into()),
            None if parent == Some(true) => Ok(None),
            // SAFETY: the domain is live, and is no parent domain.
            None => unsafe { Home::new(request.pd) }
                .map(Some)
                .map_err(|cause| cause.to_string()),
        };
        // Now, so that its CQs are not left to libmlx5 while it is being made.
        self.count([request.send_cq, request.recv_cq], home.is_ok(), 1);
        Qp {
            fate: home.as_ref().map_or_else(
                |reason: &String| Fate::Left(reason.clone()),
                |_| Fate::Undecided,
            ),
            served: home.is_ok(),
            home: home.ok().flatten(),
            in_thread_domain: parent == Some(true),
            created: (request.cap, request.sq_sig_all != 0),
            wr_start: None,
            shared_register: None,
        }
    }

    /// Makes sure that a QP's receives from an SRQ of ours come back to it, and says whether they will.
    pub unsafe fn join_srq(&mut self, qp: *mut ibv_qp) -> bool {
        // SAFETY: the QP is live.
        unsafe {
            let (srq, cq, number) = ((*qp).srq, (*qp).recv_cq, (*qp).qp_num);
            // A DC target has no number until it is ready to receive.
            !srq::is_attached(srq)
                || self.take_cq(cq) && (number == 0 || srq::join(srq, cq, number).is_ok())
        }
    }
}

/// Creates a QP by `real`, unless it needs a register of ringbell's or no scatter-to-CQE.
pub unsafe fn create(
    context: *mut ibv_context,
    request: *mut ibv_qp_init_attr_ex,
    mlx5: mlx5dv_qp_init_attr,
    real: impl FnOnce() -> *mut ibv_qp,
) -> *mut ibv_qp {
    // SAFETY: the program vouches for the request, and the new QP is ours alone until it is returned.
    unsafe {
        if !context::is_taken(context) {
            return real();
        }
        let (cqs, mut record) = (
            [(*request).send_cq, (*request).recv_cq],
            watched().plan(&*request, &mlx5),
        );
        let qp = match record.home.is_some() || memory::has_device_memory(context) {
            true => {
                create::create(context, request, mlx5, record.home.as_ref()).unwrap_or_else(refuse)
            }
            false => real(),
        };
        let (errno, mut watched) = (*libc::__errno_location(), watched());
        watched.count(cqs, record.served, -1);
        if qp.is_null() {
            drop(record);
            return Failure::of(errno);
        }
        watched.count([(*qp).send_cq, (*qp).recv_cq], record.served, 1);
        if record.served {
            let wr_start = &mut (*qp.cast::<ibv_qp_ex>()).wr_start;
            record.wr_start =
                std::mem::replace(wr_start, wr_start.and(Some(decide::first_wr_start)));
            record.created.0 = (*request).cap;
        } else {
            qp::leave(qp);
            let is_dc_target = mlx5.comp_mask & u64::from(MLX5DV_QP_INIT_ATTR_MASK_DC) != 0
                && mlx5.dc_init_attr.dc_type == MLX5DV_DCTYPE_DCT;
            let has_register =
                (*request).cap.max_send_wr != 0 && !(*qp).send_cq.is_null() && !is_dc_target;
            if record.in_thread_domain && has_register {
                record.shared_register = Register::share_with_libmlx5(qp).ok();
            }
        }
        watched.qps.insert(qp, record);
        if !watched.join_srq(qp) {
            drop(watched);
            complain(format_args!(
                "cannot create a QP whose SRQ is ringbell's and whose CQ is libmlx5's: run this \
                 program without `ringbell run`"
            ));
            ibv_destroy_qp(qp);
            return Failure::of(libc::EOPNOTSUPP);
        }
        qp
    }
}

hooks! {
    c"IBVERBS_1.1" fn ibv_create_qp(pd: *mut ibv_pd, request: *mut ibv_qp_init_attr) -> *mut ibv_qp = |real| {
        let mut whole = create::extended(pd, &*request);
        let mut by_real = false;
        let qp = create((*pd).context, &mut whole, Default::default(), || {
            by_real = true;
            real()
        });
        if !by_real {
            (*request).cap = whole.cap;
        } else if let Some(record) = watched().qps.get_mut(&qp) {
            record.created.0 = (*request).cap;
        }
        qp
    };

    c"MLX5_1.3" fn mlx5dv_create_qp(context: *mut ibv_context, request: *mut ibv_qp_init_attr_ex, mlx5: *mut mlx5dv_qp_init_attr) -> *mut ibv_qp =
        |real| create(context, request, mlx5.as_ref().copied().unwrap_or_default(), real);

    c"IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int = |real| {
        if !context::is_taken((*qp).context) {
            return real();
        }
        let errno = qp::modify(qp, attributes, mask).unwrap_or_else(refuse);
        if errno == 0 && srq::is_attached((*qp).srq) {
            watched().join_srq(qp);
        }
        errno
    };

    c"MLX5_1.8" fn mlx5dv_devx_qp_modify(qp: *mut ibv_qp, command: *const [u8; 2], len: usize, out: *mut u8, out_len: usize) -> c_int = |real| {
        if !context::is_taken((*qp).context) {
            return real();
        }
        // `mlx5dv_modify_qp_udp_sport` and its kin come here too, for a QP that is in use.
        let errno = qp::sparing_batch(qp, real);
        // libmlx5 notes the new state only privately, and posts here go by the public one.
        if errno == 0 {
            (*qp).state = match u16::from_be_bytes(*command) {
                0x502 => IBV_QPS_INIT,
                0x503 => IBV_QPS_RTR,
                0x504 => IBV_QPS_RTS,
                0x50a => IBV_QPS_RESET,
                _ => (*qp).state,
            };
        }
        errno
    };

    c"IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int = |real| {
        let mut watched = watched();
        let Some(mut record) = watched.qps.remove(&qp) else {
            drop(watched);
            return real();
        };
        watched.totals.add_qp(qp, &record);
        drop(watched);
        let cqs = [(*qp).send_cq, (*qp).recv_cq];
        let errno = qp::destroy(qp, &mut record.home).unwrap_or_else(refuse);
        if errno == 0 {
            crate::watched::watched().count(cqs, record.served, -1);
        } else {
            // It has been reset, and can be attached again.
            if record.fate == Fate::Ours {
                record.fate = Fate::Undecided;
            }
            crate::watched::watched().qps.insert(qp, record);
        }
        errno
    };
}
