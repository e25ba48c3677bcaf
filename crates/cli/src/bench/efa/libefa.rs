//! The libefa paths: the stock library, on queues that it makes on the sim's device. The calls are
//! those of the libmlx5 paths, and so are the loops. No object is destroyed: the process is short.

use crate::bench::case::{Case, Operation, QUEUE_KEY, ROUND};
use crate::bench::endpoint::{self, Endpoint};
use crate::bench::libmlx5::{self, Cq, Interface, Locking, Qp, Queues};
use crate::stock::{LocklessDomain, done, made, real_file};
use anyhow::{Context, Result, anyhow};
use ringbell::verbs::efa::sys::{Efa, efadv_qp_init_attr};
use ringbell::verbs::sys::*;
use ringbell_sim::{Memory, verbs::Device};
use std::ffi::OsStr;

pub struct Library {
    api: Api,
    efa: Efa,
}

impl Library {
    /// The library stays loaded, since libibverbs keeps pointers into it.
    pub fn load(file: &OsStr) -> Result<&'static Self> {
        // SAFETY: the user names a libefa, whose functions have the types of its headers.
        let loaded = unsafe {
            Api::new(file).and_then(|api| {
                Ok(Self {
                    api,
                    efa: Efa::new(file)?,
                })
            })
        };
        let cannot =
            |error| anyhow!("there are no libefa columns, because it cannot be loaded ({error})");
        Ok(Box::leak(Box::new(loaded.map_err(cannot)?)))
    }

    /// The name of the real file, which ends in rdma-core's release.
    pub fn version(&self) -> String {
        let name = real_file(self.efa.query_device as _)
            .and_then(|it| Some(it.file_name()?.display().to_string()));
        name.unwrap_or("unknown version".into())
    }

    /// Thread domains came in rdma-core 59, with the ring queries. WRITE is a little older.
    pub fn has_calls_for(&self, case: &Case, locking: Locking) -> bool {
        self.efa.rings.is_some() || locking == Locking::Locked && case.operation != Operation::Write
    }
}

pub fn open(
    library: &Library,
    case: &Case,
    interface: Interface,
    locking: Locking,
) -> Result<Endpoint> {
    let (api, device) = (&library.api, Device::attach(super::sim_config())?);
    let (sim, context) = (device.sim().clone(), libmlx5::open_device(api, &device)?);
    let (local, remote) = (endpoint::buffer(&sim)?, endpoint::buffer(&sim)?);
    // SAFETY: the context is open, each object is kept, and the endpoint keeps the memory.
    let queues = unsafe {
        let plain = made("ibv_alloc_pd", api.ibv_alloc_pd(context))?;
        let mut cq = ibv_cq_init_attr_ex {
            cqe: case.cq_entries(),
            wc_flags: IBV_WC_EX_WITH_BYTE_LEN.into(),
            ..Default::default()
        };
        let mut pd = plain;
        if locking == Locking::Lockless {
            let domain = LocklessDomain::new(plain)?.context("there are no thread domains")?;
            pd = std::mem::ManuallyDrop::new(domain).as_raw();
            (cq.comp_mask, cq.parent_domain) = (IBV_CQ_INIT_ATTR_MASK_PD, pd);
        }
        let extended = context
            .byte_sub(std::mem::offset_of!(verbs_context, context))
            .cast::<verbs_context>();
        let create = (*extended)
            .create_cq_ex
            .context("there are no extended CQs")?;
        let create_cq = || made("ibv_create_cq_ex", create(context, &mut { cq }));
        let (send_cq, receive_cq) = (create_cq()?, create_cq()?);
        let qp = create_qp(library, case, pd, [send_cq, receive_cq])?;

        let mut path = ibv_ah_attr {
            is_global: 1,
            port_num: 1,
            ..Default::default()
        };
        let mut entry = ibv_gid_entry::default();
        done(
            "ibv_query_gid_ex",
            api._ibv_query_gid_ex(context, 1, 0, &mut entry, 0, size_of::<ibv_gid_entry>()),
        )?;
        path.grh.dgid = entry.gid;
        let register = |memory: &Memory| {
            let rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
            let region = api.ibv_reg_mr(plain, memory.as_ptr().cast(), memory.size(), rights as _);
            made("ibv_reg_mr", region).map(|region| *region)
        };
        let number = (*qp).qp_num;
        let [send_ring, receive_ring, sent, received] = super::rings(&sim, number)?;
        let (extended, register_page) = (api.ibv_qp_to_qp_ex(qp), std::ptr::null());
        Queues {
            qps: vec![Qp {
                qp,
                extended,
                number,
                send_ring,
                receive_ring,
                register: register_page,
            }],
            cqs: [
                Cq {
                    cq: send_cq,
                    ring: sent,
                },
                Cq {
                    cq: receive_cq,
                    ring: received,
                },
            ],
            shared: None,
            keys: [register(&local)?, register(&remote)?],
            address_handle: made("ibv_create_ah", api.ibv_create_ah(plain, &mut path))?,
        }
    };
    Ok(queues.into_endpoint(case, interface, device, [local, remote]))
}

/// # Safety
/// The objects are live.
unsafe fn create_qp(
    library: &Library,
    case: &Case,
    pd: *mut ibv_pd,
    [send_cq, receive_cq]: [*mut ibv_cq_ex; 2],
) -> Result<*mut ibv_qp> {
    let mut request = ibv_qp_init_attr_ex {
        send_cq: send_cq.cast(),
        recv_cq: receive_cq.cast(),
        cap: ibv_qp_cap {
            max_send_wr: ROUND as u32,
            max_recv_wr: ROUND as u32,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: case.max_inline(),
        },
        qp_type: IBV_QPT_DRIVER,
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd,
        send_ops_flags: u64::from(match case.operation {
            Operation::Write => IBV_QP_EX_WITH_RDMA_WRITE,
            Operation::Read => IBV_QP_EX_WITH_RDMA_READ,
            _ => IBV_QP_EX_WITH_SEND,
        }),
        ..Default::default()
    };
    let (mut srd, len) = (
        efadv_qp_init_attr::default(),
        size_of::<efadv_qp_init_attr>() as u32,
    );
    // SAFETY: the objects are live, and the struct is as long as stated.
    let qp = made("efadv_create_qp_ex", unsafe {
        (library.efa.create_qp_ex)((*pd).context, &mut request, &mut srd, len)
    })?;
    for (qp_state, mask) in ringbell::verbs::efa::sys::STEPS_TO_RTS {
        let mut change = ibv_qp_attr {
            qp_state,
            port_num: 1,
            qkey: QUEUE_KEY,
            ..Default::default()
        };
        // SAFETY: the QP is live.
        done("ibv_modify_qp", unsafe {
            library.api.ibv_modify_qp(qp, &mut change, mask as _)
        })?;
    }
    Ok(qp)
}
