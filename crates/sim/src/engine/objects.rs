//! Creates, finds and destroys the engine's objects.

use super::receive_queue::Owner;
use super::{Cq, CqSetup, Dma, Engine, Keys, Pd, Qp, QpSetup, ReceiveQueue, ReceiveSetup, Region};
use crate::error::{Error, Result, require};
use crate::wire::MASK_24;
use crate::{QpState, Transport};

fn unknown(kind: &str, number: u32) -> Error {
    Error::invalid(format!("there is no {kind} {number:#x}"))
}

impl Engine {
    /// A number that no PD, CQ or SRQ has.
    fn fresh_number(&mut self) -> u32 {
        loop {
            self.last_number = self.last_number % MASK_24 + 1;
            let (number, shared) = (self.last_number, &self.shared);
            if !(shared.pds.contains_key(&Pd(number))
                || shared.cqs.contains_key(&number)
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
        if self.shared.regions.uses(pd)
            || self.qps.values().any(|qp| qp.setup.pd == pd)
            || self.shared.srqs.values().any(|srq| srq.setup.pd == pd)
        {
            return Err(Error::busy(
                "the protection domain still has regions or queues",
            ));
        }
        self.shared.pds.remove(&pd);
        Ok(())
    }

    pub fn register(&mut self, region: Region, distinct_keys: bool) -> Result<Keys> {
        self.device_of(region.pd)?;
        self.shared.regions.insert(region, distinct_keys)
    }

    pub fn create_cq(&mut self, setup: CqSetup) -> Result<u32> {
        if setup.real_time && !self.shared.config.profile.real_time_timestamps {
            return Err(Error::new(
                libc::EOPNOTSUPP,
                "this device has no real-time timestamps",
            ));
        }
        let cqn = self.fresh_number();
        self.shared.cqs.insert(cqn, Cq::new(cqn, setup));
        Ok(cqn)
    }

    pub fn cq(&mut self, cqn: u32) -> Result<&mut Cq> {
        self.shared
            .cqs
            .get_mut(&cqn)
            .ok_or_else(|| unknown("CQ", cqn))
    }

    pub fn inject(&mut self, cqn: u32, entry: &[u8]) -> Result<()> {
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

    pub fn destroy_cq(&mut self, cqn: u32) -> Result<()> {
        self.cq(cqn)?;
        if let Some(qp) = self
            .qps
            .values()
            .find(|qp| qp.setup.send_cq == cqn || qp.setup.receive_cq == cqn)
        {
            return Err(Error::busy(format!(
                "QP {:#x} still uses CQ {cqn:#x}",
                qp.qpn
            )));
        }
        let mut srqs = self.shared.srqs.values().filter_map(|srq| srq.setup.xrc);
        if srqs.any(|srq| srq.cq == cqn) {
            return Err(Error::busy(format!("an XRC SRQ still uses CQ {cqn:#x}")));
        }
        self.shared.cqs.remove(&cqn);
        Ok(())
    }

    pub fn create_srq(&mut self, setup: ReceiveSetup) -> Result<u32> {
        self.device_of(setup.pd)?;
        let srqn = self.fresh_number();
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
        if let Some(qp) = self.qps.values().find(|qp| qp.setup.srq == Some(srqn)) {
            return Err(Error::busy(format!(
                "QP {:#x} still uses SRQ {srqn:#x}",
                qp.qpn
            )));
        }
        self.shared.srqs.remove(&srqn);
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
        self.qps.insert(qpn, Qp::new(qpn, port, setup));
        Ok(qpn)
    }

    pub fn qp(&mut self, qpn: u32) -> Result<&mut Qp> {
        self.qps.get_mut(&qpn).ok_or_else(|| unknown("QP", qpn))
    }

    pub fn set_qp_state(&mut self, qpn: u32, state: QpState) -> Result<()> {
        let qp = self.qps.get_mut(&qpn).ok_or_else(|| unknown("QP", qpn))?;
        // What was posted so far is judged by the state that it was posted in.
        if state != QpState::Reset && qp.state != QpState::Error {
            qp.observe(&mut self.shared);
        }
        qp.enter(state, &mut self.shared);
        Ok(())
    }

    pub fn destroy_qp(&mut self, qpn: u32) -> Result<()> {
        let mut qp = self.qps.remove(&qpn).ok_or_else(|| unknown("QP", qpn))?;
        qp.drop_connections(&mut self.shared);
        Ok(())
    }
}
