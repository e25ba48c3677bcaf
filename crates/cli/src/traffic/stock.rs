//! The same traffic through libmlx5: with no locks, and the `ibv_wr_*` calls that perftest uses.
//! Another device's provider gets `ibv_post_send`, which is all that some have.

use super::driver::{Driver, Id, Notice, POLL_BATCH, Run, Setting};
use super::options::{Connection, Operation};
use crate::stock::{Library, LocklessDomain, call, connect, done, initialise, made};
use anyhow::{Context, Result, ensure};
use ringbell::RemoteRegion;
use ringbell::verbs::sys::*;
use ringbell::verbs::{Address, Device, internal};
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;

const QUEUE_KEY: u32 = 0x1111_1111;

/// A loaded library is never freed, and a client may ask for this driver again and again.
fn library() -> Result<&'static Library> {
    static LOADED: OnceLock<&Library> = OnceLock::new();
    if let Some(library) = LOADED.get() {
        return Ok(library);
    }
    let library = Library::from_file("libmlx5.so.1".as_ref())?;
    Ok(LOADED.get_or_init(|| library))
}

pub fn is_mlx5(device: &Device) -> bool {
    let mlx5 = internal::libraries().ok().and_then(|(_, mlx5)| mlx5);
    // SAFETY: the domain, its context and its device are live.
    mlx5.is_some_and(|it| unsafe { it.mlx5dv_is_supported((*(*device.as_raw()).context).device) })
}

struct Qp {
    qp: *mut ibv_qp,
    /// On UD, the peer's address handle and number.
    peer: (*mut ibv_ah, u32),
}

/// Each pointer is null, or its object is live until the drop.
pub struct Stock<'s> {
    setting: Setting<'s>,
    api: &'static Api,
    /// Only on a ConnectX.
    mlx5: Option<&'static Mlx5>,
    /// Some machines have none.
    domain: Option<LocklessDomain>,
    cq: *mut ibv_cq,
    qps: Vec<Qp>,
    builders: Vec<*mut ibv_qp_ex>,
    target: (u64, u32),
    sends: Vec<(ibv_send_wr, ibv_sge)>,
    receives: Vec<(ibv_recv_wr, ibv_sge)>,
    completions: [ibv_wc; POLL_BATCH],
}

impl Stock<'_> {
    fn pd(&self) -> *mut ibv_pd {
        (self.domain.as_ref()).map_or(self.setting.device.as_raw(), LocklessDomain::as_raw)
    }

    fn add_qp(&mut self) -> Result<()> {
        let (setting, api) = (self.setting, self.api);
        let operation = match setting.test.operation {
            Operation::Write if setting.notice == Notice::Immediate => {
                IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
            }
            Operation::Write => IBV_QP_EX_WITH_RDMA_WRITE,
            Operation::Send if setting.test.immediate => IBV_QP_EX_WITH_SEND_WITH_IMM,
            Operation::Send => IBV_QP_EX_WITH_SEND,
            Operation::Read => IBV_QP_EX_WITH_RDMA_READ,
            Operation::FetchAdd => IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD,
            Operation::CompareSwap => IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP,
        };
        let mut request = ibv_qp_init_attr_ex {
            send_cq: self.cq,
            recv_cq: self.cq,
            cap: ibv_qp_cap {
                max_send_wr: setting.tuning.tx_depth,
                max_recv_wr: setting.receive_depth(),
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: setting.max_inline(),
            },
            qp_type: match setting.test.connection {
                Connection::Rc => IBV_QPT_RC,
                Connection::Uc => IBV_QPT_UC,
                Connection::Ud => IBV_QPT_UD,
                _ => anyhow::bail!("only ringbell drives this transport here"),
            },
            pd: self.pd(),
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            send_ops_flags: operation.into(),
            ..Default::default()
        };
        let mut mlx5 = mlx5dv_qp_init_attr::default();
        if setting.memory.is_gpu() {
            mlx5.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into();
            mlx5.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
        }
        let reads = setting.test.connection == Connection::Rc;
        let attributes = ibv_qp_attr {
            port_num: setting.device.port().number,
            pkey_index: setting.device.port().pkey_index,
            qkey: QUEUE_KEY,
            qp_access_flags: IBV_ACCESS_REMOTE_WRITE
                | (IBV_ACCESS_REMOTE_READ * u32::from(reads))
                | (IBV_ACCESS_REMOTE_ATOMIC * u32::from(setting.test.operation.is_atomic())),
            ..Default::default()
        };
        // SAFETY: the request names live objects, and starts with a classic one. The QP is kept.
        unsafe {
            let qp = match self.mlx5 {
                Some(library) => {
                    library.mlx5dv_create_qp((*self.cq).context, &mut request, &mut mlx5)
                }
                None => api.ibv_create_qp(request.pd, (&raw mut request).cast()),
            };
            let (qp, peer) = (made("creating a QP", qp)?, (null_mut(), 0));
            self.qps.push(Qp { qp, peer });
            if self.mlx5.is_some() && !setting.tuning.old_post_send {
                (self.builders).push(made("ibv_qp_to_qp_ex", api.ibv_qp_to_qp_ex(qp))?);
            }
            initialise(api, qp, attributes)
        }
    }

    /// Posts a run as one list.
    #[inline(never)]
    fn post_list(&mut self, run: Run, local: &ringbell::Registration) -> Result<()> {
        let (setting, (base, rkey)) = (self.setting, self.target);
        let Qp { qp, peer } = self.qps[run.qp];
        let counter = |nth| base.wrapping_add(setting.memory.counter(run.qp, nth) as u64);
        let inline = IBV_SEND_INLINE * u32::from(run.size <= setting.max_inline());
        self.sends.clear();
        let Ok(()) = run.each(|nth, signal| {
            let slot = setting.memory.slot(run.qp, nth) as u64;
            let mut request = ibv_send_wr {
                wr_id: Id::of_send(run.qp, nth),
                num_sge: 1,
                opcode: match setting.test.operation {
                    Operation::Write if setting.notice == Notice::Immediate => {
                        IBV_WR_RDMA_WRITE_WITH_IMM
                    }
                    Operation::Write => IBV_WR_RDMA_WRITE,
                    Operation::Send if setting.test.immediate => IBV_WR_SEND_WITH_IMM,
                    Operation::Send => IBV_WR_SEND,
                    Operation::Read => IBV_WR_RDMA_READ,
                    Operation::FetchAdd => IBV_WR_ATOMIC_FETCH_AND_ADD,
                    Operation::CompareSwap => IBV_WR_ATOMIC_CMP_AND_SWP,
                },
                send_flags: inline | (IBV_SEND_SIGNALED * u32::from(signal)),
                ..Default::default()
            };
            let wr = &mut request.wr;
            match setting.test.operation {
                Operation::Send => {
                    (wr.ud.ah, wr.ud.remote_qpn, wr.ud.remote_qkey) = (peer.0, peer.1, QUEUE_KEY)
                }
                Operation::Write | Operation::Read => {
                    (wr.rdma.remote_addr, wr.rdma.rkey) = (base.wrapping_add(slot), rkey)
                }
                atomic => {
                    (wr.atomic.remote_addr, wr.atomic.rkey, wr.atomic.swap) =
                        (counter(nth), rkey, nth + 1);
                    wr.atomic.compare_add = if atomic == Operation::FetchAdd {
                        1
                    } else {
                        nth
                    };
                }
            }
            let buffer = ibv_sge {
                addr: local.address + slot,
                length: run.size,
                lkey: local.local_key.0,
            };
            self.sends.push((request, buffer));
            Ok::<_, std::convert::Infallible>(())
        });
        let mut list = null_mut();
        for (request, buffer) in self.sends.iter_mut().rev() {
            (request.next, request.sg_list) = (list, buffer);
            list = request;
        }
        // SAFETY: the QP is live, the list is whole, and inline data is in host memory.
        done("ibv_post_send", unsafe {
            call!((*(*qp).context).ops.post_send, qp, list, &mut null_mut())
        })
    }
}

impl<'s> Driver<'s> for Stock<'s> {
    type Address = Address;

    fn open(setting: Setting<'s>) -> Result<Self> {
        let (api, mlx5) = match is_mlx5(setting.device) {
            true => library().map(|it| (&it.api, Some(&it.mlx5)))?,
            false => (internal::libraries()?.0, None),
        };
        let mut stock = Self {
            setting,
            api,
            mlx5,
            domain: match mlx5 {
                // SAFETY: the device outlives the setting.
                Some(_) => unsafe { LocklessDomain::new(setting.device.as_raw()) }?,
                None => None,
            },
            cq: null_mut(),
            qps: Vec::new(),
            builders: Vec::new(),
            target: (0, 0),
            sends: Vec::new(),
            receives: vec![Default::default(); setting.receive_depth() as usize],
            completions: Default::default(),
        };
        let mut request = ibv_cq_init_attr_ex {
            cqe: setting.cq_capacity(),
            comp_mask: IBV_CQ_INIT_ATTR_MASK_FLAGS,
            flags: IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
            ..Default::default()
        };
        // SAFETY: the domain is live, and an extended CQ starts with a classic one.
        let cq = unsafe {
            let context = (*stock.pd()).context;
            match mlx5 {
                Some(mlx5) => mlx5
                    .mlx5dv_create_cq(context, &mut request, null_mut())
                    .cast(),
                None => api.ibv_create_cq(context, request.cqe as _, null_mut(), null_mut(), 0),
            }
        };
        stock.cq = made("creating a CQ", cq)?;
        (0..setting.test.qp).try_for_each(|_| stock.add_qp())?;
        Ok(stock)
    }

    fn addresses(&self) -> Vec<Address> {
        // SAFETY: the QPs are live.
        let qps = self.qps.iter().map(|it| unsafe { it.qp.read() });
        let address = |qp: ibv_qp| {
            let usual = self.setting.device.address_of(qp.qp_num, qp.qp_type);
            Address {
                queue_key: QUEUE_KEY,
                mtu: self.setting.limits.mtu as u16,
                max_reads: (self.setting.lowered_outs()).map_or(usual.max_reads, |it| it as u8),
                ..usual
            }
        };
        qps.map(address).collect()
    }

    fn connect(&mut self, peers: &[Address], target: RemoteRegion) -> Result<()> {
        self.target = (target.address, target.key.0);
        let (own, pd) = (self.addresses(), self.pd());
        for ((qp, own), peer) in self.qps.iter_mut().zip(own).zip(peers) {
            let mut attributes = internal::connection_attributes(
                self.setting.device,
                &own,
                peer,
                &self.setting.tuning.path,
            )?;
            // SAFETY: the QP and the domain are live.
            unsafe {
                connect(self.api, qp.qp, attributes)?;
                if self.setting.test.connection == Connection::Ud {
                    let handle = self.api.ibv_create_ah(pd, &mut attributes.ah_attr);
                    qp.peer = (made("ibv_create_ah", handle)?, peer.qp_number);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, run: Run) -> Result<()> {
        let (setting, (base, key)) = (self.setting, self.target);
        let (memory, operation) = (setting.memory, setting.test.operation);
        let local = match operation.fetches() {
            true => memory.inbox.registration(),
            false => memory.outbox.registration(),
        };
        let Some(&qp) = self.builders.get(run.qp) else {
            return self.post_list(run, local);
        };
        let (handle, peer) = self.qps[run.qp].peer;
        let counter = |nth| base.wrapping_add(memory.counter(run.qp, nth) as u64);
        // SAFETY: the QP is live and has this operation, and inline data is in host memory.
        unsafe {
            call!((*qp).wr_start, qp);
            let Ok(()) = run.each(|nth, signal| {
                let slot = memory.slot(run.qp, nth) as u64;
                let (here, there) = (local.address + slot, base.wrapping_add(slot));
                (*qp).wr_id = Id::of_send(run.qp, nth);
                (*qp).wr_flags = IBV_SEND_SIGNALED * u32::from(signal);
                match operation {
                    Operation::Write if setting.notice == Notice::Immediate => {
                        call!((*qp).wr_rdma_write_imm, qp, key, there, nth as u32);
                    }
                    Operation::Write => call!((*qp).wr_rdma_write, qp, key, there),
                    Operation::Send if setting.test.immediate => {
                        call!((*qp).wr_send_imm, qp, nth as u32);
                    }
                    Operation::Send => call!((*qp).wr_send, qp),
                    Operation::Read => call!((*qp).wr_rdma_read, qp, key, there),
                    Operation::FetchAdd => {
                        call!((*qp).wr_atomic_fetch_add, qp, key, counter(nth), 1)
                    }
                    Operation::CompareSwap => {
                        call!((*qp).wr_atomic_cmp_swp, qp, key, counter(nth), nth, nth + 1);
                    }
                }
                if !handle.is_null() {
                    call!((*qp).wr_set_ud_addr, qp, handle, peer, QUEUE_KEY);
                }
                match run.size <= setting.max_inline() {
                    true => call!((*qp).wr_set_inline_data, qp, here as _, run.size as usize),
                    false => call!((*qp).wr_set_sge, qp, local.local_key.0, here, run.size),
                }
                Ok::<_, std::convert::Infallible>(())
            });
            done("ibv_wr_complete", call!((*qp).wr_complete, qp))
        }
    }

    #[inline(always)]
    fn receive(&mut self, qp: usize, first: u64, count: u64) -> Result<()> {
        let (memory, mut list) = (self.setting.memory, null_mut());
        let inbox = memory.inbox.registration();
        for (index, (request, buffer)) in
            self.receives[..count as usize].iter_mut().enumerate().rev()
        {
            *buffer = ibv_sge {
                addr: inbox.address + memory.receive_slot(qp, first + index as u64) as u64,
                length: memory.stride as u32,
                lkey: inbox.local_key.0,
            };
            *request = ibv_recv_wr {
                wr_id: Id::of_receive(qp),
                next: list,
                sg_list: buffer,
                num_sge: 1,
            };
            list = request;
        }
        let qp = self.qps[qp].qp;
        // SAFETY: the QP is live, and the list is whole.
        done("ibv_post_recv", unsafe {
            call!((*(*qp).context).ops.post_recv, qp, list, &mut null_mut())
        })
    }

    #[inline(always)]
    fn poll(&mut self, mut each: impl FnMut(Id, u32)) -> Result<usize> {
        let (cq, out) = (self.cq, self.completions.as_mut_ptr());
        // SAFETY: the CQ is live, and there is room for a batch.
        let count = unsafe { call!((*(*cq).context).ops.poll_cq, cq, POLL_BATCH as _, out) };
        let count = usize::try_from(count).context("ibv_poll_cq failed")?;
        for completion in &self.completions[..count] {
            ensure!(
                completion.status == IBV_WC_SUCCESS,
                "a request through the stock provider failed: {}",
                // SAFETY: every status has a static name.
                unsafe { CStr::from_ptr(self.api.ibv_wc_status_str(completion.status)) }
                    .to_string_lossy()
            );
            each(Id(completion.wr_id), completion.byte_len);
        }
        Ok(count)
    }
}

impl Drop for Stock<'_> {
    fn drop(&mut self) {
        // SAFETY: each object is live, and goes after those that use it.
        unsafe {
            for Qp { qp, peer } in &self.qps {
                self.api.ibv_destroy_qp(*qp);
                (!peer.0.is_null()).then(|| self.api.ibv_destroy_ah(peer.0));
            }
            (!self.cq.is_null()).then(|| self.api.ibv_destroy_cq(self.cq));
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn libmlx5_is_loaded_once() {
        assert!(std::ptr::eq(
            super::library().unwrap(),
            super::library().unwrap()
        ));
    }
}
