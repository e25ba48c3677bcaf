//! Makes a case's queues in the sim, and attaches ringbell to them.
//!
//! Bookkeeping storage is leaked: there is little of it, and the process is short.

use crate::bench::cache::HotRing;
use crate::bench::case::{Case, Operation, QUEUE_KEY, ROUND, Setting};
use anyhow::{Context, Result};
use ringbell::{
    Access, AtomicOrder, Capacity, CompletionQueue, CompletionRing, Doorbell, LocalKey,
    ReceiveQueue, ReceiveRing, Region, RegionTable, Registration, RemoteKey, SendQueue, SendRing,
    SharedReceiveQueue, SharedReceiveRing, Storage, Transport,
};
use ringbell_sim::{self as sim, CqConfig, Memory, Qp, QpConfig, Sim, Srq, SrqConfig};
use std::borrow::Borrow;
use std::ptr::with_exposed_provenance_mut as pointer;

fn storage(lines: usize) -> &'static mut [Storage] {
    vec![Storage::EMPTY; lines].leak()
}

pub fn hot(ring: sim::Ring) -> HotRing {
    // SAFETY: rings stay mapped as long as the sim, which the endpoint holds.
    unsafe { HotRing::of(ring) }
}

pub struct Cq {
    pub queue: CompletionQueue<'static>,
    pub ring: HotRing,
    made: sim::Cq,
}

impl Cq {
    fn new(sim: &Sim, regions: &'static RegionTable, case: &Case) -> Result<Self> {
        let cq = sim.create_cq(CqConfig {
            entries: case.cq_entries(),
            ..CqConfig::default()
        })?;
        let ring = CompletionRing {
            buffer: pointer(cq.ring.address),
            entries: cq.ring.count,
            entry_bytes: cq.ring.stride,
            record: pointer(cq.record),
            // Room for the whole depth of thousands of QPs would make it larger than the peers'.
            capacity: match case.setting {
                Setting::InTurn => Capacity::Unchecked,
                _ => Capacity::Reserved,
            },
            ..Default::default()
        };
        let storage = storage(CompletionRing::lines(case.qps));
        Ok(Self {
            // SAFETY: the ring is new, and is mapped as long as the endpoint's sim.
            queue: unsafe { CompletionQueue::attach(&ring, regions, storage) }?,
            ring: hot(cq.ring).of_completions(case),
            made: cq,
        })
    }
}

pub struct Queues {
    pub sim: Sim,
    pub qps: Vec<Qp>,
    pub send_cq: Cq,
    pub receive_cq: Cq,
    /// The same two, for a path that attaches them afresh.
    pub cqs: [sim::Cq; 2],
    srq: Option<Srq>,
    pd: sim::Pd,
    regions: &'static RegionTable<'static>,
}

impl Queues {
    /// The rings have the sizes that libmlx5 gives them for the same case.
    pub fn new(sim: &Sim, case: &Case) -> Result<Self> {
        let regions = Box::leak(Box::new(RegionTable::new(storage(RegionTable::lines(2)))));
        let (send_cq, receive_cq) = (Cq::new(sim, regions, case)?, Cq::new(sim, regions, case)?);
        let pd = sim.alloc_pd();
        let shared = SrqConfig {
            wqes: 2 * ROUND as u32,
            ..SrqConfig::default()
        };
        let srq = case
            .shared_receives
            .then(|| sim.create_srq(pd, shared))
            .transpose()?;

        let datagram = case.operation == Operation::Datagram;
        let transport = if datagram {
            sim::Transport::Ud
        } else {
            sim::Transport::Rc
        };
        let config = QpConfig {
            recv_cq: receive_cq.made.cqn,
            srq: srq.map(|srq| srq.srqn),
            send_blocks: (case.send_depth() * case.blocks()).next_power_of_two(),
            recv_wqes: case.receive_depth(),
            register: (case.setting == Setting::InTurn)
                .then(|| sim.alloc_register(true))
                .transpose()?,
            recv_stride: 16,
            ..QpConfig::new(transport, pd, send_cq.made.cqn)
        };
        let connected = |_| {
            let qp = sim.create_qp(config)?;
            match datagram {
                true => sim.activate_ud(qp.qpn, QUEUE_KEY)?,
                false => sim.connect(qp.qpn, qp.qpn)?,
            }
            Ok(qp)
        };
        Ok(Self {
            sim: sim.clone(),
            qps: (0..case.qps).map(connected).collect::<Result<_>>()?,
            cqs: [send_cq.made, receive_cq.made],
            send_cq,
            receive_cq,
            srq,
            pd,
            regions,
        })
    }

    pub fn register_keys(&self, memory: &Memory) -> Result<Registration> {
        let keys = self
            .sim
            .register_memory(self.pd, memory, sim::Access::all())?;
        Ok(Registration {
            address: keys.iova,
            len: keys.len,
            local_key: LocalKey(keys.lkey),
            remote_key: RemoteKey(keys.rkey),
            access: Access::all(),
        })
    }

    pub fn register(&self, memory: &Memory) -> Result<Region<'static>> {
        let registration = self.register_keys(memory)?;
        // SAFETY: the sim has just registered this memory, and keeps it while it does.
        Ok(unsafe { Region::host(self.regions, registration, memory.as_ptr()) }?)
    }

    /// Takes charge of a QP's register. Call it once for each register.
    pub fn doorbell(&self, index: usize) -> Result<Doorbell> {
        let register = self.qps[index].register;
        let half = register.blueflame_size as usize;
        // SAFETY: only ringbell drives this sim's QPs.
        let doorbell = unsafe { Doorbell::blueflame(pointer(register.address), half) }?;
        // SAFETY: only this thread posts. UCX is told the same.
        unsafe { doorbell.set_one_thread(true) };
        Ok(doorbell)
    }

    pub fn attach_sender<T: Transport, D: Borrow<Doorbell>>(
        &mut self,
        case: &Case,
        index: usize,
        doorbell: D,
    ) -> Result<SendQueue<'static, T, D>> {
        let qp = self.qps[index];
        let ring = SendRing {
            qp_number: qp.qpn,
            buffer: pointer(qp.sq.address),
            blocks: qp.sq.count,
            record: pointer(qp.record + 4),
            depth: case.send_depth(),
            max_slices: 1,
            max_inline: case.max_inline(),
            mtu: 1024,
            atomics: Some(AtomicOrder::Host),
            ..Default::default()
        };
        let storage = storage(SendRing::lines(ring.blocks));
        // SAFETY: the QP is new, uses that register, and was made for the case's transport.
        Ok(unsafe { self.send_cq.queue.attach_send(&ring, doorbell, storage) }?)
    }

    pub fn attach_senders<T: Transport>(
        &mut self,
        case: &Case,
    ) -> Result<Vec<(SendQueue<'static, T>, HotRing)>> {
        let attach = |index| {
            let queue = self.attach_sender(case, index, self.doorbell(index)?)?;
            Ok((queue, hot(self.qps[index].sq)))
        };
        (0..case.qps).map(attach).collect()
    }

    /// Only the first QP receives.
    pub fn attach_receiver(&mut self) -> Result<(ReceiveQueue<'static>, HotRing)> {
        let qp = self.qps[0];
        let ring = ReceiveRing {
            qp_number: qp.qpn,
            buffer: pointer(qp.rq.address),
            entries: qp.rq.count,
            entry_bytes: qp.rq.stride,
            record: pointer(qp.record),
            depth: ROUND as u32,
            ..Default::default()
        };
        let storage = storage(ReceiveRing::lines(ring.entries));
        // SAFETY: the ring is new, and its receives complete on this queue.
        let queue = unsafe { self.receive_cq.queue.attach_receive(&ring, storage) }?;
        Ok((queue, hot(qp.rq)))
    }

    pub fn attach_shared(&mut self) -> Result<(SharedReceiveQueue<'static>, HotRing)> {
        let srq = self.srq.context("the case has no shared receive queue")?;
        let ring = SharedReceiveRing {
            buffer: pointer(srq.ring.address),
            entries: srq.ring.count,
            entry_bytes: srq.ring.stride,
            record: pointer(srq.record),
            depth: ROUND as u32,
            ..Default::default()
        };
        let storage = storage(SharedReceiveRing::lines(ring.entries));
        // SAFETY: the ring is new.
        let queue = unsafe { SharedReceiveQueue::attach(&ring, storage) }?;
        // SAFETY: the QP was created on it.
        unsafe { self.receive_cq.queue.attach_shared(self.qps[0].qpn, &queue) }?;
        Ok((queue, hot(srq.ring)))
    }
}
