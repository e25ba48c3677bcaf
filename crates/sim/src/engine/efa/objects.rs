//! Creates, changes and destroys an EFA's objects.

use super::cq::{Cq, CqSetup};
use super::receive_queue::ReceiveQueue;
use super::requester::Work;
use super::send_queue::SendQueue;
use super::{LLQ_BYTES, MAX_CQES, MAX_DESCRIPTORS, MAX_QPS, MIN_SENDS, off_wire};
use crate::engine::{Dma, Engine, Event, Pd, Shared};
use crate::error::{Error, Result, require};
use crate::wire::address::{Gid, Port};
use crate::wire::efa::{DESCRIPTOR_BYTES, status};
use crate::{Efa, QpState, Transport};
use std::collections::{BTreeMap, BTreeSet};

/// What a QP is asked to be.
#[derive(Clone, Copy)]
pub(crate) struct QpShape {
    pub transport: Transport,
    pub pd: Pd,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub sends: u32,
    pub wqe_bytes: u32,
    pub descriptors: u32,
    pub unsolicited: bool,
    pub long_ids: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Rings {
    pub send: Dma,
    pub send_doorbell: Dma,
    pub receive: Dma,
    pub receive_doorbell: Dma,
}

#[derive(Clone, Copy)]
pub(crate) struct QpSetup {
    pub shape: QpShape,
    pub rings: Rings,
}

#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub qkey: u32,
    pub send_psn: u32,
    /// 7 means without end.
    pub rnr_retry: u8,
}

impl Default for Attributes {
    fn default() -> Self {
        Self {
            qkey: 0,
            send_psn: 0,
            rnr_retry: 7,
        }
    }
}

pub(crate) struct Qp {
    pub(super) qpn: u16,
    pub(super) port: Port,
    pub setup: QpSetup,
    pub state: QpState,
    pub attributes: Attributes,
    pub stalled: bool,
    pub(super) sq: SendQueue,
    pub(super) rq: ReceiveQueue,
    /// The requests that have not completed, by ticket.
    pub(super) work: BTreeMap<u64, Work>,
    /// The address handles and QPs that have ever answered.
    pub(super) heard: BTreeSet<(u16, u16)>,
    /// Its send doorbell made no sense, and is ignored until a reset.
    pub(super) is_lost: bool,
}

impl QpShape {
    fn needs(&self) -> [u32; 3] {
        [self.pd.0, self.send_cq, self.receive_cq]
    }

    pub fn send_bytes(&self) -> usize {
        self.sends as usize * self.wqe_bytes as usize
    }

    pub fn receive_bytes(&self) -> usize {
        self.descriptors as usize * DESCRIPTOR_BYTES
    }
}

impl Qp {
    pub fn max_batch(&self) -> u16 {
        self.sq.max_batch
    }

    pub fn resume(&mut self) {
        self.stalled = false;
        self.work.values_mut().for_each(|work| work.not_before = 0);
    }

    fn enter(&mut self, state: QpState, shared: &mut Shared) {
        self.state = state;
        if state == QpState::Reset {
            (self.attributes, self.is_lost) = Default::default();
            self.work.clear();
            self.sq.reset();
            self.rq.reset();
        } else if state == QpState::Error {
            self.flush(|_| true, shared);
            self.flush_receives(shared);
        }
    }

    pub(super) fn fail_fatally(&mut self, shared: &mut Shared) {
        if self.state != QpState::Error {
            self.enter(QpState::Error, shared);
            shared.report.event(Event::QpFatal(self.qpn.into()));
        }
    }

    pub(super) fn flush(&mut self, which: impl Fn(&Work) -> bool, shared: &mut Shared) {
        let flushed: Vec<_> = self.work.extract_if(.., |_, work| which(work)).collect();
        for (_, work) in flushed {
            self.complete(&work.wqe, status::FLUSHED, shared);
        }
    }
}

impl Engine {
    pub fn is_efa(&self) -> bool {
        self.shared.config.profile.efa.is_some()
    }

    pub fn efa(&self) -> Result<Efa> {
        let efa = self.shared.config.profile.efa;
        efa.ok_or_else(|| Error::invalid("the device is no EFA; use Profile::EFA"))
    }

    pub fn create_ah(&mut self, pd: Pd, gid: Gid) -> Result<u16> {
        self.efa()?;
        self.device_of(pd)?;
        require!(
            gid != [0; 16],
            "the destination GID is zero: set is_global and the GID"
        );
        let number = self.efa.addresses.add(pd, gid)?;
        self.users.add(pd.0);
        Ok(number)
    }

    /// The requests that still need the handle are flushed (`SRD.txt` of the kernel driver).
    pub fn destroy_ah(&mut self, number: u16) -> Result<()> {
        let (pd, is_gone) = self.efa.addresses.remove(number)?;
        self.users.remove(pd.0);
        for qp in self.efa.qps.values_mut().filter(|_| is_gone) {
            qp.flush(|work| work.wqe.ah == number, &mut self.shared);
        }
        self.shared.end_runs();
        Ok(())
    }

    /// The size of the ring of such a CQ.
    pub fn efa_cq_bytes(&self, entries: u32, entry_bytes: u32) -> Result<usize> {
        require!(
            entries.is_power_of_two() && entries <= MAX_CQES,
            "a CQ's {entries} entries must be a power of two, up to {MAX_CQES}"
        );
        require!(
            matches!(entry_bytes, 16 | 32),
            "a CQE has 16 or 32 bytes, not {entry_bytes}"
        );
        Ok((entries * entry_bytes) as usize * usize::from(self.efa()?.sub_cqs()))
    }

    pub fn create_efa_cq(&mut self, setup: CqSetup) -> u32 {
        let cqn = self.fresh_number();
        self.shared.efa_cqs.all.insert(cqn, Cq::new(cqn, setup));
        cqn
    }

    pub fn efa_cq(&self, cqn: u32) -> Result<CqSetup> {
        let cq = self.shared.efa_cqs.all.get(&cqn);
        cq.map(|cq| cq.setup)
            .ok_or_else(|| Error::invalid(format!("there is no CQ {cqn:#x}")))
    }

    pub(in crate::engine) fn destroy_efa_cq(&mut self, cqn: u32) -> Result<()> {
        self.efa_cq(cqn)?;
        if let Some(qp) = self
            .efa
            .qps
            .values()
            .find(|qp| qp.setup.shape.needs().contains(&cqn))
        {
            return Err(Error::busy(format!(
                "QP {:#x} still uses CQ {cqn:#x}",
                qp.qpn
            )));
        }
        self.shared.efa_cqs.all.remove(&cqn);
        Ok(())
    }

    pub(in crate::engine) fn inject_on_efa(&mut self, cqn: u32, entry: &[u8]) -> Result<()> {
        let (size, given) = (self.efa_cq(cqn)?.entry_bytes as usize, entry.len());
        require!(
            given == size,
            "{given} bytes are no entry for a CQ of {size}-byte entries"
        );
        let shared = &mut self.shared;
        if let Some(cq) = shared.efa_cqs.all.get_mut(&cqn) {
            cq.observe(shared.config.doorbells, &mut shared.report);
            cq.push(0, entry, &mut shared.report);
        }
        Ok(())
    }

    pub fn check_efa_qp(&self, shape: &QpShape) -> Result<()> {
        let QpShape {
            sends,
            wqe_bytes,
            descriptors,
            ..
        } = *shape;
        let efa = self.efa()?;
        self.device_of(shape.pd)?;
        self.efa_cq(shape.send_cq)?;
        self.efa_cq(shape.receive_cq)?;
        require!(
            wqe_bytes == 64 || wqe_bytes == 128 && efa.long_wqes,
            "this device has no WQEs of {wqe_bytes} bytes"
        );
        let most = LLQ_BYTES / wqe_bytes;
        require!(
            sends.is_power_of_two() && (MIN_SENDS..=most).contains(&sends),
            "a send ring's {sends} entries must be a power of two from {MIN_SENDS} to {most}"
        );
        require!(
            descriptors == 0 || descriptors.is_power_of_two() && descriptors <= MAX_DESCRIPTORS,
            "a receive ring's {descriptors} descriptors must be a power of two, up to {MAX_DESCRIPTORS}"
        );
        if shape.unsolicited && !efa.has_rdma() || shape.long_ids && !efa.long_ids {
            let cause = "this device lacks unsolicited receives or 64-bit request ids";
            return Err(Error::new(libc::EOPNOTSUPP, cause));
        }
        Ok(())
    }

    /// It takes a shape that has been checked, and gives the lowest number that is free.
    pub fn create_efa_qp(&mut self, setup: QpSetup) -> Result<u16> {
        let QpSetup { shape, rings } = setup;
        let first = off_wire(self.qpns.start) & !(MAX_QPS as u16 - 1);
        let mut numbers = (0..MAX_QPS as u16).map(|nth| first + nth);
        let qpn = numbers
            .find(|qpn| !self.efa.qps.contains_key(qpn))
            .ok_or_else(|| {
                Error::new(libc::ENOMEM, format!("all {MAX_QPS} QP numbers are in use"))
            })?;
        // libefa works the limit out in the same way.
        let max_batch = match u32::from(self.efa()?.batch_units) * 64 / shape.wqe_bytes {
            0 => shape.sends - 1,
            limit => limit.min(shape.sends - 1),
        };
        let (wqe_bytes, junk) = (shape.wqe_bytes as usize, self.shared.random.u64(..));
        let qp = Qp {
            qpn,
            port: self.shared.port(self.device_of(shape.pd)?),
            setup,
            state: QpState::Reset,
            attributes: Attributes::default(),
            stalled: false,
            sq: SendQueue::new(
                qpn,
                rings.send,
                rings.send_doorbell,
                wqe_bytes,
                max_batch as u16,
                junk,
            ),
            rq: ReceiveQueue::new(rings.receive, rings.receive_doorbell),
            work: BTreeMap::new(),
            heard: BTreeSet::new(),
            is_lost: false,
        };
        shape
            .needs()
            .into_iter()
            .for_each(|number| self.users.add(number));
        self.efa.qps.insert(qpn, qp);
        Ok(qpn)
    }

    pub fn efa_qp(&mut self, qpn: u32) -> Result<&mut Qp> {
        let found = u16::try_from(qpn)
            .ok()
            .and_then(|qpn| self.efa.qps.get_mut(&qpn));
        found.ok_or_else(|| Error::invalid(format!("there is no QP {qpn:#x}")))
    }

    /// What was posted so far is judged by the state that it was posted in.
    fn change_efa_qp(&mut self, qpn: u32, change: impl FnOnce(&mut Qp, &mut Shared)) -> Result<()> {
        self.efa_qp(qpn)?;
        if let Some(qp) = self.efa.qps.get_mut(&(qpn as u16)) {
            qp.observe(&mut self.shared);
            change(qp, &mut self.shared);
        }
        self.shared.end_runs();
        Ok(())
    }

    pub(in crate::engine) fn set_efa_qp_state(&mut self, qpn: u32, state: QpState) -> Result<()> {
        self.change_efa_qp(qpn, |qp, shared| qp.enter(state, shared))
    }

    pub(in crate::engine) fn fail_efa_qp(&mut self, qpn: u32) -> Result<()> {
        self.change_efa_qp(qpn, Qp::fail_fatally)
    }

    /// Its requests are flushed, and their CQEs outlive it.
    pub(in crate::engine) fn destroy_efa_qp(&mut self, qpn: u32) -> Result<()> {
        self.change_efa_qp(qpn, |qp, shared| qp.flush(|_| true, shared))?;
        if let Some(qp) = self.efa.qps.remove(&(qpn as u16)) {
            qp.setup
                .shape
                .needs()
                .into_iter()
                .for_each(|number| self.users.remove(number));
        }
        Ok(())
    }

    pub(in crate::engine) fn forget_efa_work(&mut self, device: u8) {
        for qp in self
            .efa
            .qps
            .values_mut()
            .filter(|qp| qp.port.device == device)
        {
            qp.enter(QpState::Reset, &mut self.shared);
            qp.is_lost = true;
        }
    }
}
