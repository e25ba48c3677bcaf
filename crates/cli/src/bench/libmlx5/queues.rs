//! Makes a case's queues through libibverbs, with the settings that suit libmlx5 best.
//!
//! Each case has a context of its own, because only a context's first few QPs get a doorbell
//! register without a lock. The objects are not destroyed: the process is short.

use super::variant::Locking;
use crate::bench::cache::HotRing;
use crate::bench::case::{Case, Operation, QUEUE_KEY, ROUND};
use crate::stock::{Library, LocklessDomain, connect, done, initialise, made};
use anyhow::{Context as _, Result};
use ringbell::verbs::sys::*;
use ringbell_sim::{Memory, verbs::Device};
use std::ptr::null_mut;

const PORT: u8 = 1;
const EVERY_RIGHT: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC;

pub struct Cq {
    pub cq: *mut ibv_cq_ex,
    pub ring: HotRing,
}

pub struct Qp {
    pub qp: *mut ibv_qp,
    pub extended: *mut ibv_qp_ex,
    pub number: u32,
    pub send_ring: HotRing,
    pub receive_ring: HotRing,
    pub register: *const u8,
}

/// An open device. Every pointer in it, and in what it makes, stays valid.
pub struct Context {
    api: &'static Api,
    mlx5: &'static Mlx5,
    context: *mut ibv_context,
    /// A parent domain when lockless.
    pd: *mut ibv_pd,
    locking: Locking,
    /// The path to the device's own port.
    path: ibv_ah_attr,
}

impl Context {
    pub fn open(library: &'static Library, device: &Device, locking: Locking) -> Result<Self> {
        let (api, context) = (&library.api, library.open(device, locking)?);
        let mut port = ibv_port_attr::default();
        // SAFETY: the context is open, and so is the new domain.
        let pd = unsafe {
            done(
                "ibv_query_port",
                api.ibv_query_port(context, PORT, (&raw mut port).cast()),
            )?;
            let pd = made("ibv_alloc_pd", api.ibv_alloc_pd(context))?;
            match locking {
                Locking::Lockless => {
                    let domain = LocklessDomain::new(pd)?.context("there are no thread domains")?;
                    std::mem::ManuallyDrop::new(domain).as_raw()
                }
                _ => pd,
            }
        };
        let path = ibv_ah_attr {
            dlid: port.lid,
            port_num: PORT,
            ..Default::default()
        };
        Ok(Self {
            api,
            mlx5: &library.mlx5,
            context,
            pd,
            locking,
            path,
        })
    }

    pub fn register(&self, memory: &Memory) -> Result<ibv_mr> {
        let (start, len) = (memory.as_ptr().cast(), memory.size());
        // SAFETY: the endpoint keeps the memory for as long as it runs the sim.
        unsafe {
            Ok(*made(
                "ibv_reg_mr",
                self.api.ibv_reg_mr(self.pd, start, len, EVERY_RIGHT as _),
            )?)
        }
    }

    pub fn address_handle(&self) -> Result<*mut ibv_ah> {
        // SAFETY: the domain is live.
        made("ibv_create_ah", unsafe {
            self.api.ibv_create_ah(self.pd, &mut { self.path })
        })
    }

    /// Asks where an object's rings are.
    ///
    /// # Safety
    /// The part of `object` that `kind` names has a live object and a place for the answer.
    unsafe fn describe(&self, kind: mlx5dv_obj_type, mut object: mlx5dv_obj) -> Result<()> {
        // SAFETY: the part that `kind` names has a live object and a place for the answer.
        done("mlx5dv_init_obj", unsafe {
            self.mlx5.mlx5dv_init_obj(&mut object, kind.into())
        })
    }

    pub fn create_cq(&self, case: &Case) -> Result<Cq> {
        let lockless = self.locking == Locking::Lockless;
        let mut attributes = ibv_cq_init_attr_ex {
            cqe: case.cq_entries() - 1,
            wc_flags: IBV_WC_EX_WITH_BYTE_LEN.into(),
            comp_mask: IBV_CQ_INIT_ATTR_MASK_FLAGS,
            flags: if lockless {
                IBV_CREATE_CQ_ATTR_SINGLE_THREADED
            } else {
                0
            },
            ..Default::default()
        };
        let (mut object, mut rings) = (mlx5dv_obj::default(), mlx5dv_cq::default());
        // SAFETY: the context is open, an extended CQ starts with a classic one, and it is kept.
        unsafe {
            let cq = self
                .mlx5
                .mlx5dv_create_cq(self.context, &mut attributes, null_mut());
            let cq = made("mlx5dv_create_cq", cq)?;
            (object.cq.in_, object.cq.out) = (cq.cast(), &raw mut rings);
            self.describe(MLX5DV_OBJ_CQ, object)?;
            let ring = HotRing::new(rings.buf.cast(), rings.cqe_cnt, rings.cqe_size);
            let ring = ring.of_completions(case);
            Ok(Cq { cq, ring })
        }
    }

    pub fn create_srq(&self) -> Result<(*mut ibv_srq, HotRing)> {
        let mut attributes = ibv_srq_init_attr::default();
        (attributes.attr.max_wr, attributes.attr.max_sge) = (ROUND as u32, 1);
        let (mut object, mut rings) = (mlx5dv_obj::default(), mlx5dv_srq::default());
        // SAFETY: the domain is live, and the queue is kept.
        unsafe {
            let srq = made(
                "ibv_create_srq",
                self.api.ibv_create_srq(self.pd, &mut attributes),
            )?;
            (object.srq.in_, object.srq.out) = (srq, &raw mut rings);
            self.describe(MLX5DV_OBJ_SRQ, object)?;
            Ok((
                srq,
                HotRing::new(rings.buf.cast(), rings.tail + 1, rings.stride),
            ))
        }
    }

    /// A QP that is connected to itself. `srq` may be null.
    pub fn create_qp(
        &self,
        case: &Case,
        [send, receive]: [&Cq; 2],
        srq: *mut ibv_srq,
    ) -> Result<Qp> {
        let (qp_type, operation) = match case.operation {
            Operation::Write => (IBV_QPT_RC, IBV_QP_EX_WITH_RDMA_WRITE),
            Operation::Read => (IBV_QPT_RC, IBV_QP_EX_WITH_RDMA_READ),
            Operation::FetchAdd => (IBV_QPT_RC, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD),
            Operation::Send => (IBV_QPT_RC, IBV_QP_EX_WITH_SEND),
            Operation::Datagram => (IBV_QPT_UD, IBV_QP_EX_WITH_SEND),
        };
        let mut attributes = ibv_qp_init_attr_ex {
            send_cq: send.cq.cast(),
            recv_cq: receive.cq.cast(),
            srq,
            cap: ibv_qp_cap {
                max_send_wr: case.send_depth(),
                max_recv_wr: if srq.is_null() {
                    case.receive_depth()
                } else {
                    0
                },
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: case.max_inline(),
            },
            qp_type,
            pd: self.pd,
            // Naming the operation keeps the ring small, which helps the classic calls too.
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            send_ops_flags: operation.into(),
            ..Default::default()
        };
        let (mut object, mut rings) = (mlx5dv_obj::default(), mlx5dv_qp::default());
        // SAFETY: the attributes name live objects, and the QP is kept.
        unsafe {
            let qp = self
                .mlx5
                .mlx5dv_create_qp(self.context, &mut attributes, null_mut());
            let qp = made("mlx5dv_create_qp", qp)?;
            self.connect(qp)?;
            (object.qp.in_, object.qp.out) = (qp, &raw mut rings);
            self.describe(MLX5DV_OBJ_QP, object)?;
            Ok(Qp {
                qp,
                extended: made("ibv_qp_to_qp_ex", self.api.ibv_qp_to_qp_ex(qp))?,
                number: (*qp).qp_num,
                send_ring: HotRing::new(rings.sq.buf.cast(), rings.sq.wqe_cnt, rings.sq.stride),
                receive_ring: HotRing::new(rings.rq.buf.cast(), rings.rq.wqe_cnt, rings.rq.stride),
                register: rings.bf.reg.cast(),
            })
        }
    }

    /// # Safety
    /// `qp` is live.
    unsafe fn connect(&self, qp: *mut ibv_qp) -> Result<()> {
        // SAFETY: the QP is live.
        let number = unsafe { (*qp).qp_num };
        let attributes = ibv_qp_attr {
            port_num: PORT,
            qkey: QUEUE_KEY,
            qp_access_flags: EVERY_RIGHT,
            ah_attr: self.path,
            path_mtu: IBV_MTU_1024,
            dest_qp_num: number,
            max_rd_atomic: 16,
            max_dest_rd_atomic: 16,
            timeout: 14,
            ..Default::default()
        };
        // SAFETY: the QP is live.
        unsafe {
            initialise(self.api, qp, attributes)?;
            connect(self.api, qp, attributes)
        }
    }
}
