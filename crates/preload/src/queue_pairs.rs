//! QPs, from creation to destruction.

use ringbell::ibv_compat::attach::create::{self, create_for_ringbell};
use ringbell::ibv_compat::attach::{cq, qp, transitions};
use ringbell::ibv_compat::objects::doorbell::Register;
use ringbell::ibv_compat::objects::{context, memory};
use ringbell::verbs::Error;
use ringbell::verbs::sys::*;
use std::ffi::c_int;

use crate::forward::{Failure, hooks, refuse};
use crate::records::{Device, Fate, Qp};
use crate::watched::{WATCHED, with_device};
use crate::{decide, efa, holds};

// `MLX5_CMD_OP_*` in libmlx5's `mlx5_ifc.h`: the first two bytes of a DevX command.
const RST2INIT_QP: u16 = 0x502;
const INIT2RTR_QP: u16 = 0x503;
const RTR2RTS_QP: u16 = 0x504;
const TO_RST_QP: u16 = 0x50a;

impl Device {
    /// Why a QP that is about to be created must stay with libmlx5, and whether it is in a thread
    /// domain of the program's.
    fn plan(
        &mut self,
        request: &ibv_qp_init_attr_ex,
        mlx5: &mlx5dv_qp_init_attr,
    ) -> (Option<&'static str>, bool) {
        let has_pd = request.comp_mask & IBV_QP_INIT_ATTR_PD != 0;
        let parent = self.parents.get(&request.pd).copied().filter(|_| has_pd);
        let can_send = (self.cqs.get(&request.send_cq)).is_some_and(|cq| cq.is_promising());
        let obstacle = create::obstacle(request, mlx5)
            .or((!has_pd || !can_send).then_some("its send CQ is libmlx5's"))
            .or((parent == Some(false)).then_some("its parent domain has no thread domain"));
        // Now, so that its CQs are not left to libmlx5 while it is being made.
        for cq in [request.send_cq, request.recv_cq] {
            if let Some(record) = self.cqs.get_mut(&cq) {
                record.is_needed |= obstacle.is_none() && record.is_promising();
            }
        }
        (obstacle, parent == Some(true))
    }

    /// # Safety
    /// The QP is a live one of this device.
    unsafe fn list(&mut self, qp: *mut ibv_qp, record: Qp) {
        self.qps.insert(qp, record);
        // SAFETY: the QP is live.
        unsafe {
            if let Some(srq) = self.srqs.get_mut(&(*qp).srq) {
                srq.users.insert(qp);
                self.join_srq(qp);
            }
        }
    }

    /// # Safety
    /// The QP is live.
    unsafe fn unlist(&mut self, qp: *mut ibv_qp) -> Option<Qp> {
        // SAFETY: the QP is live.
        if let Some(srq) = self.srqs.get_mut(unsafe { &(*qp).srq }) {
            srq.users.remove(&qp);
        }
        self.qps.remove(&qp)
    }
}

/// Creates a QP by `real`, unless it needs a register of ringbell's or no scatter-to-CQE.
///
/// # Safety
/// As for `mlx5dv_create_qp`, and `real` gives its limits back in `request`.
pub unsafe fn create(
    context: *mut ibv_context,
    request: *mut ibv_qp_init_attr_ex,
    mlx5: mlx5dv_qp_init_attr,
    real: impl Fn() -> *mut ibv_qp,
) -> *mut ibv_qp {
    // SAFETY: the request is writable, and the new QP is ours alone until it is returned.
    unsafe {
        let Some((obstacle, in_thread_domain)) =
            with_device(context, |device| device.plan(&*request, &mlx5))
        else {
            return real();
        };
        if obstacle.is_none() {
            // It asks the kernel, so it must not be left to an attach under the lock.
            let _met_again_by_attach = context::prepare(context);
        }
        let ours = || create::create(context, request, mlx5);
        let created = if obstacle.is_none() && !in_thread_domain {
            create_for_ringbell(request, ours)
        } else {
            let qp = match memory::has_device_memory(context) {
                true => ours().unwrap_or_else(refuse),
                false => real(),
            };
            if qp.is_null() {
                return qp;
            }
            Ok((qp, obstacle.map_or(Ok(None), |it| Err(Error::Mismatch(it)))))
        };
        let (qp, domain) = match created {
            Ok(created) => created,
            Err(cause) => return refuse(cause),
        };
        let mut record = Qp {
            fate: Fate::Undecided,
            domain: None,
            in_thread_domain,
            created: ((*request).cap, (*request).sq_sig_all != 0),
            groups: Default::default(),
            flows: 0,
            _shared_register: None,
        };
        match domain {
            Ok(domain) => {
                record.domain = domain;
                decide::defer_wr_start(qp.cast());
            }
            Err(cause) => {
                record.fate = Fate::Left(cause.to_string());
                qp::leave(qp);
                qp::note_unattached(qp);
                let is_dc_target = mlx5.comp_mask & u64::from(MLX5DV_QP_INIT_ATTR_MASK_DC) != 0
                    && mlx5.dc_init_attr.dc_type == MLX5DV_DCTYPE_DCT;
                let has_register =
                    (*request).cap.max_send_wr != 0 && !(*qp).send_cq.is_null() && !is_dc_target;
                if in_thread_domain && has_register {
                    record._shared_register = Register::share_with_libmlx5(qp).ok();
                }
            }
        }
        with_device(context, |device| device.list(qp, record));
        qp
    }
}

hooks! {
    c"IBVERBS_1.1" fn ibv_create_qp(pd: *mut ibv_pd, request: *mut ibv_qp_init_attr) -> *mut ibv_qp = |real| {
        if efa::is_taken((*pd).context) {
            return efa::watch_qp(real(), &create::extended(pd, &*request), Default::default());
        }
        let mut extended = create::extended(pd, &*request);
        let whole = &raw mut extended;
        let qp = create((*pd).context, whole, Default::default(), || {
            let qp = real();
            (*whole).cap = (*request).cap;
            qp
        });
        if !qp.is_null() {
            (*request).cap = (*whole).cap;
        }
        qp
    };

    c"MLX5_1.3" fn mlx5dv_create_qp(context: *mut ibv_context, request: *mut ibv_qp_init_attr_ex, mlx5: *mut mlx5dv_qp_init_attr) -> *mut ibv_qp =
        |real| create(context, request, mlx5.as_ref().copied().unwrap_or_default(), real);

    c"IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int = |real| {
        let target = transitions::target(attributes, mask);
        if target == Some(IBV_QPS_RESET) {
            with_device((*qp).context, |device| device.decide_cqs_of(qp));
        }
        let errno = transitions::modify(qp, target, real);
        if errno == 0 && target == Some(IBV_QPS_RESET) && efa::is_taken((*qp).context) {
            efa::restart(qp);
        }
        // A DC target gets its number here, perhaps just as its SRQ is being attached.
        if errno == 0 && (*qp).qp_type == IBV_QPT_DRIVER {
            with_device((*qp).context, |device| device.join_srq(qp));
        }
        errno
    };

    c"IBVERBS_1.1" fn ibv_query_qp(qp: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int, created: *mut ibv_qp_init_attr) -> c_int =
        |real| transitions::query(qp, real);

    c"MLX5_1.8" fn mlx5dv_devx_qp_modify(qp: *mut ibv_qp, command: *const [u8; 2], len: usize, out: *mut u8, out_len: usize) -> c_int = |real| {
        if !context::is_taken((*qp).context) {
            return real();
        }
        // `mlx5dv_modify_qp_udp_sport` and its kin come here too, for a QP that is in use.
        let errno = transitions::sparing_batch(qp, real);
        // libmlx5 notes the new state only privately, and posts here go by the public one.
        if errno == 0 {
            (*qp).state = match u16::from_be_bytes(*command) {
                RST2INIT_QP => IBV_QPS_INIT,
                INIT2RTR_QP => IBV_QPS_RTR,
                RTR2RTS_QP => IBV_QPS_RTS,
                TO_RST_QP => IBV_QPS_RESET,
                _ => (*qp).state,
            };
        }
        errno
    };

    c"IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int = |real| {
        if efa::is_taken((*qp).context) {
            return efa::destroy_qp(qp, real);
        }
        if holds::is_held(qp) {
            return c_int::of(libc::EBUSY);
        }
        let (context, number, counts) = ((*qp).context, (*qp).qp_num, qp::counts(qp));
        with_device(context, |device| device.decide_cqs_of(qp));
        // Once it is no user of its SRQ, it must take no receive from there.
        if !(*qp).srq.is_null() && cq::is_attached((*qp).recv_cq) {
            transitions::stop(qp);
        }
        let record = with_device(context, |device| device.unlist(qp)).flatten();
        let errno = transitions::destroy(qp, record.as_ref().and_then(|it| it.domain.as_ref()), real);
        match record {
            Some(record) if errno != 0 => _ = with_device(context, |device| device.list(qp, record)),
            Some(record) => WATCHED.write().totals.add_qp(number, counts, &record.fate),
            None => {}
        }
        errno
    };
}
