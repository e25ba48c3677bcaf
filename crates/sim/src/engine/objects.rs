//! Creates, finds and destroys the engine's objects.

use super::receive_queue::Owner;
use super::{Cq, CqSetup, Dma, Engine, Keys, Pd, Qp, QpSetup, ReceiveQueue, ReceiveSetup, Region};
use crate::error::{Error, Result, require};
use crate::wire::MASK_24;
use crate::{Compression, QpState, Transport};

fn unknown(kind: &str, number: u32) -> Error {
    Error::invalid(format!("there is no {kind} {number:#x}"))
}

impl Engine {
    /// A number that no PD, CQ or SRQ has.
    pub(super) fn fresh_number(&mut self) -> u32 {
        loop {
            self.last_number = self.last_number % MASK_24 + 1;
            let (number, shared) = (self.last_number, &self.shared);
            if !(shared.pds.contains_key(&Pd(number))
                || shared.cqs.contains_key(&number)
                || shared.efa_cqs.has(number)
                || shared.srqs.contains_key(&number))
            {
                return number;
            }
        }
    }

    pub fn check_device(&self, device: u8) -> Result<()> {
        let devices = self.shared.config.profile.devices;
        require!(
            device < devices,
            "there is no device {device}; the profile has {devices}"
        );
        Ok(())
    }

    pub fn alloc_pd(&mut self, device: u8) -> Pd {
        let pd = Pd(self.fresh_number());
        self.shared.pds.insert(pd, device);
        pd
    }

    pub fn device_of(&self, pd: Pd) -> Result<u8> {
        self.shared
            .pds
            .get(&pd)
            .copied()
            .ok_or_else(|| unknown("protection domain", pd.0))
    }

    pub fn dealloc_pd(&mut self, pd: Pd) -> Result<()> {
        self.device_of(pd)?;
        if self.shared.regions.uses(pd) || self.users.of(pd.0) > 0 {
            return Err(Error::busy(
                "the protection domain still has regions, queues or address handles",
            ));
        }
        self.shared.pds.remove(&pd);
        Ok(())
    }

    pub fn register(&mut self, region: Region, distinct_keys: bool) -> Result<Keys> {
        self.device_of(region.pd)?;
        let keys = self.shared.regions.insert(region, distinct_keys)?;
        if self.is_efa() && keys.local > MASK_24 {
            self.shared.regions.remove(keys.local)?;
            let cause = format!("all {} keys are in use", super::efa::MAX_REGIONS);
            return Err(Error::new(libc::ENOMEM, cause));
        }
        Ok(keys)
    }

    pub fn create_cq(&mut self, setup: CqSetup) -> Result<u32> {
        require!(!self.is_efa(), "an EFA has no mlx5 queues");
        if setup.real_time && !self.shared.config.profile.real_time_timestamps {
            return Err(Error::new(
                libc::EOPNOTSUPP,
                "this device has no real-time timestamps",
            ));
        }
        let compression = self.shared.config.profile.compression;
        if setup.compressed && compression == Compression::Never {
            return Err(Error::new(
                libc::EOPNOTSUPP,
                "this device has no CQE compression",
            ));
        }
        let cqn = self.fresh_number();
        let cq = Cq::new(cqn, setup, compression == Compression::Always);
        self.watched_cqs.add(cqn, cq.setup.record);
        self.watched_cqs.awake.insert(cqn);
        self.shared.cqs.insert(cqn, cq);
        Ok(cqn)
    }

    pub fn cq(&mut self, cqn: u32) -> Result<&mut Cq> {
        self.shared
            .cqs
            .get_mut(&cqn)
            .ok_or_else(|| unknown("CQ", cqn))
    }

    pub fn inject(&mut self, cqn: u32, entry: &[u8]) -> Result<()> {
        if self.is_efa() {
            return self.inject_on_efa(cqn, entry);
        }
        let cq = self
            .shared
            .cqs
            .get_mut(&cqn)
            .ok_or_else(|| unknown("CQ", cqn))?;
        let (size, given) = (cq.setup.entry_bytes, entry.len());
        require!(
            given == 64 || given == size,
            "{given} bytes are no entry for a CQ of {size}-byte entries"
        );
        require!(
            !cq.dead,
            "CQ {cqn:#x} was overrun and takes no more entries"
        );
        let whole = &mut [0; 128][..size];
        whole[size - given..].copy_from_slice(entry);
        let last = whole[size - 1];
        cq.push(
            whole,
            last & 2 != 0 || matches!(last >> 4, 13 | 14),
            &mut self.shared.report,
        );
        self.shared.overrun |= cq.dead;
        Ok(())
    }

    pub fn resize_cq(&mut self, cqn: u32, ring: Dma) -> Result<()> {
        let cq = self
            .shared
            .cqs
            .get_mut(&cqn)
            .ok_or_else(|| unknown("CQ", cqn))?;
        cq.resize(ring, &mut self.shared.report)
    }

    fn still_used(&self, kind: &str, number: u32) -> Error {
        let mut qps = self.qps.values();
        let user = match qps.find(|qp| qp.setup.needs().any(|needed| needed == number)) {
            Some(qp) => format!("QP {:#x}", qp.qpn),
            None => "an XRC SRQ".to_owned(),
        };
        Error::busy(format!("{user} still uses {kind} {number:#x}"))
    }

    pub fn destroy_cq(&mut self, cqn: u32) -> Result<()> {
        if self.is_efa() {
            return self.destroy_efa_cq(cqn);
        }
        self.cq(cqn)?;
        if self.users.of(cqn) > 0 {
            return Err(self.still_used("CQ", cqn));
        }
        self.watched_cqs.remove(cqn);
        self.shared.cqs.remove(&cqn);
        Ok(())
    }

    pub fn create_srq(&mut self, setup: ReceiveSetup) -> Result<u32> {
        self.device_of(setup.pd)?;
        let srqn = self.fresh_number();
        setup.needs().for_each(|number| self.users.add(number));
        self.watched_srqs.add(srqn, setup.record);
        self.watched_srqs.awake.insert(srqn);
        self.shared
            .srqs
            .insert(srqn, ReceiveQueue::new(Owner::Srq(srqn), setup));
        Ok(srqn)
    }

    pub fn srq(&mut self, srqn: u32) -> Result<&mut ReceiveQueue> {
        self.shared
            .srqs
            .get_mut(&srqn)
            .ok_or_else(|| unknown("SRQ", srqn))
    }

    pub fn destroy_srq(&mut self, srqn: u32) -> Result<()> {
        self.srq(srqn)?;
        if self.users.of(srqn) > 0 {
            return Err(self.still_used("SRQ", srqn));
        }
        self.watched_srqs.remove(srqn);
        if let Some(srq) = self.shared.srqs.remove(&srqn) {
            srq.setup
                .needs()
                .for_each(|number| self.users.remove(number));
        }
        Ok(())
    }

    fn fresh_qpn(&mut self) -> Result<u32> {
        let (first, count) = (self.qpns.start, self.qpns.len() as u32);
        for _ in 0..count {
            let qpn = first + self.qpns_issued % count;
            self.qpns_issued = self.qpns_issued.wrapping_add(1);
            if !self.qps.contains_key(&qpn) {
                return Ok(qpn);
            }
        }
        Err(Error::new(
            libc::ENOMEM,
            format!("all {count} QP numbers are in use"),
        ))
    }

    pub fn create_qp(&mut self, setup: QpSetup, chosen_qpn: Option<u32>) -> Result<u32> {
        let port = self.shared.port(self.device_of(setup.pd)?);
        if setup.transport != Transport::XrcTarget {
            self.cq(setup.send_cq)?;
            self.cq(setup.receive_cq)?;
        }
        if let Some(srqn) = setup.srq {
            require!(
                self.srq(srqn)?.setup.xrc.is_none(),
                "an XRC SRQ belongs to its domain, not to a QP"
            );
        }
        let qpn = chosen_qpn.map_or_else(|| self.fresh_qpn(), Ok)?;
        require!(qpn <= MASK_24, "QP number {qpn:#x} does not fit in 24 bits");
        require!(!self.qps.contains_key(&qpn), "QP number {qpn:#x} is in use");
        setup.needs().for_each(|number| self.users.add(number));
        self.watched_qps.add(qpn, setup.record);
        self.qps.insert(qpn, Qp::new(qpn, port, setup));
        Ok(qpn)
    }

    pub fn qp(&mut self, qpn: u32) -> Result<&mut Qp> {
        let qp = self.qps.get_mut(&qpn).ok_or_else(|| unknown("QP", qpn))?;
        // The caller may give it something to do.
        self.watched_qps.awake.insert(qpn);
        Ok(qp)
    }

    pub fn set_qp_state(&mut self, qpn: u32, state: QpState) -> Result<()> {
        if self.is_efa() {
            return self.set_efa_qp_state(qpn, state);
        }
        let qp = self.qps.get_mut(&qpn).ok_or_else(|| unknown("QP", qpn))?;
        // What was posted so far is judged by the state that it was posted in.
        if state != QpState::Reset && qp.state != QpState::Error {
            qp.observe(&mut self.shared);
        }
        qp.enter(state, &mut self.shared);
        self.watched_qps.awake.insert(qpn);
        Ok(())
    }

    pub fn fail_qp(&mut self, qpn: u32) -> Result<()> {
        if self.is_efa() {
            return self.fail_efa_qp(qpn);
        }
        let qp = self.qps.get_mut(&qpn).ok_or_else(|| unknown("QP", qpn))?;
        qp.fail_fatally(&mut self.shared);
        self.watched_qps.awake.insert(qpn);
        Ok(())
    }

    pub fn destroy_qp(&mut self, qpn: u32) -> Result<()> {
        if self.is_efa() {
            return self.destroy_efa_qp(qpn);
        }
        let mut qp = self.qps.remove(&qpn).ok_or_else(|| unknown("QP", qpn))?;
        qp.drop_connections(&mut self.shared);
        qp.setup
            .needs()
            .for_each(|number| self.users.remove(number));
        self.watched_qps.remove(qpn);
        Ok(())
    }
}
