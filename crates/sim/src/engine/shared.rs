//! The state that all QPs of an engine share.

use super::{Adapter, Clock, Cq, Pd, ReceiveQueue, Regions, Report};
use crate::Config;
use crate::fault::Schedule;
use crate::wire::address::Port;
use crate::wire::cqe::Cqe;
use std::collections::BTreeMap;

pub(crate) struct Shared {
    pub config: Config,
    /// The device of each protection domain.
    pub pds: BTreeMap<Pd, u8>,
    pub regions: Regions,
    pub cqs: BTreeMap<u32, Cq>,
    pub efa_cqs: super::efa::Cqs,
    pub srqs: BTreeMap<u32, ReceiveQueue>,
    pub report: Report,
    pub clock: Clock,
    pub faults: Schedule,
    pub random: fastrand::Rng,
    pub tickets: u64,
    /// Scratch space for the data of a READ.
    pub fetched: Vec<u8>,
    pub(super) adapters: Vec<Adapter>,
    /// A fault has asked for this device's reset, in the middle of a QP's turn.
    pub(super) resetting: Option<u8>,
    /// A CQ has died since the QPs were last looked at.
    pub(super) overrun: bool,
    /// The CQs that may be holding entries back, to compress them.
    holding: Vec<u32>,
}

impl Shared {
    pub fn new(config: Config) -> Self {
        let link_layer = config.profile.link_layer;
        Self {
            pds: BTreeMap::new(),
            regions: Regions::default(),
            cqs: BTreeMap::new(),
            efa_cqs: Default::default(),
            srqs: BTreeMap::new(),
            report: Report::new(&config),
            clock: Clock::new(),
            faults: Schedule::new(&config.faults, config.seed),
            random: fastrand::Rng::with_seed(!config.seed),
            tickets: 0,
            fetched: Vec::new(),
            adapters: (0..config.profile.devices.max(1))
                .map(|device| Adapter::new(Port { link_layer, device }))
                .collect(),
            resetting: None,
            overrun: false,
            holding: Vec::new(),
            config,
        }
    }

    pub fn port(&self, device: u8) -> Port {
        Port {
            link_layer: self.config.profile.link_layer,
            device,
        }
    }

    /// The largest payload that fits inside an entry of this CQ.
    pub fn cqe_payload_limit(&self, cqn: u32) -> usize {
        self.cqs.get(&cqn).map_or(0, |cq| cq.setup.entry_bytes / 2)
    }

    pub fn complete(&mut self, cqn: u32, cqe: Cqe<'_>) {
        let Some(cq) = self.cqs.get_mut(&cqn) else {
            return;
        };
        let entry = &mut [0; 128][..cq.setup.entry_bytes];
        self.random.fill(entry);
        cqe.encode(entry, self.clock.stamp(cq.setup.real_time));
        self.report.log(format_args!("CQE cq {cqn:#x} {cqe}"));
        if !cq.hold(&cqe, entry, &mut self.random, &mut self.report) {
            cq.push(entry, cqe.is_urgent(), &mut self.report);
        } else if !self.holding.contains(&cqn) {
            self.holding.push(cqn);
        }
        self.overrun |= cq.dead;
    }

    pub fn is_holding(&self) -> bool {
        !self.holding.is_empty() || self.efa_cqs.is_holding()
    }

    /// Writes all entries that are held back. It ends each stretch of work that can succeed.
    pub fn end_runs(&mut self) {
        self.write_efa_entries();
        for cqn in self.holding.drain(..) {
            if let Some(cq) = self.cqs.get_mut(&cqn) {
                cq.end_run(&mut self.report);
            }
        }
    }
}
