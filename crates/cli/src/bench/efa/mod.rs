//! The `srd` rows: ringbell, libefa and libfabric's direct path, on the software EFA.

mod abi;
pub mod libefa;
pub mod libfabric;
pub mod native;

use super::cache::HotRing;
use super::endpoint;
use anyhow::Result;
use ringbell_sim::{Config, Efa, Sim};

/// Receives are matched in order, so that each one's data can be checked.
fn sim_config() -> Config {
    let in_order = Efa {
        reorders: false,
        ..Efa::DEFAULT
    };
    Config {
        profile: Config::from(in_order).profile,
        ..endpoint::sim_config()
    }
}

/// A QP's rings: of its sends and receives, and then of their completions.
fn rings(sim: &Sim, qpn: u32) -> Result<[HotRing; 4]> {
    let (qp, (send_cq, receive_cq)) = (sim.srd(qpn)?, sim.cqs_of(qpn)?);
    let rings = [
        qp.sq,
        qp.rq,
        sim.efa_cq(send_cq)?.ring,
        sim.efa_cq(receive_cq)?.ring,
    ];
    // SAFETY: no queue is destroyed, and the endpoint holds the sim.
    Ok(rings.map(|ring| unsafe { HotRing::of(ring) }))
}
