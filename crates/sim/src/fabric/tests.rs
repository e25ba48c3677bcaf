//! Races between two engines, with each step taken by hand.

use super::*;
use crate::engine::{Attributes, Dma, MAX_MTU};
use crate::{Access, Cq, CqConfig, Qp, QpConfig, QpState, Sim, Transport};

#[test]
fn a_peer_that_dies_while_it_is_reached_is_only_unreachable() {
    let name = format!("dying-{}", std::process::id());
    let [mut survivor, peer] = [(); 2].map(|()| Fabric::join(&name, SLOTS).unwrap());
    let slot = peer.slot;
    let socket = Socket::connect(&name, slot, survivor.user).unwrap();
    drop(peer);
    let route = survivor.open_link(slot, socket).unwrap();
    assert!(matches!(route, Route::Unreachable));
}

fn member_of(name: &str) -> (Sim, Cq, Qp) {
    let (sim, fabric) = (Sim::default(), Fabric::join(name, SLOTS).unwrap());
    (sim.lock().engine).connect_to(qpns_of(fabric.slot), Box::new(fabric));
    let cq = sim.create_cq(CqConfig::default()).unwrap();
    let config = QpConfig::new(Transport::Rc, sim.alloc_pd(), cq.cqn);
    let qp = sim.create_qp(config).unwrap();
    (sim, cq, qp)
}

fn connect(sim: &Sim, qpn: u32, peer_qpn: u32) {
    let engine = &mut sim.lock().engine;
    let qp = engine.qp(qpn).unwrap();
    qp.attributes = Attributes {
        access: Access::all(),
        path: qp.port.path(),
        mtu: MAX_MTU,
        peer_qpn,
        ..Attributes::default()
    };
    engine.set_qp_state(qpn, QpState::ReadyToSend).unwrap();
}

fn post_empty_write(qp: &Qp) {
    const WRITE: u32 = 8;
    const SIGNAL: u32 = 8;
    let words = [WRITE, qp.qpn << 8 | 2, SIGNAL, 0, 0, 0, 0, 0];
    // SAFETY: the ring and the record live as long as the QP.
    let (wqe, record) = unsafe { (Dma::new(qp.sq.address, 32), Dma::new(qp.record, 8)) };
    wqe.write(0, words.map(u32::to_be_bytes).as_flattened());
    record.write(4, &1_u32.to_be_bytes());
}

/// `rdma_disconnect` moves a QP to the error state, perhaps before the engine has had its turn.
#[test]
fn an_acknowledged_request_is_not_flushed_by_a_later_command() {
    const SUCCEEDED: u8 = 0;
    let name = format!("acknowledged-{}", std::process::id());
    let [(sender, cq, qp), (peer, _, peer_qp)] = [(); 2].map(|()| member_of(&name));
    connect(&sender, qp.qpn, peer_qp.qpn);
    connect(&peer, peer_qp.qpn, qp.qpn);
    post_empty_write(&qp);
    sender.lock().engine.turn();
    // The first turn accepts the link, and the second serves the packet.
    assert_eq!([(); 2].map(|()| peer.lock().engine.turn().0), [false, true]);

    sender.lock().engine.catch_up(Some(qp.qpn));
    sender.error_qp(qp.qpn).unwrap();
    sender.run();
    // SAFETY: the ring lives as long as the CQ.
    let cqe = unsafe { Dma::new(cq.ring.address, 64) }.to_vec();
    assert_eq!(cqe[63] >> 4, SUCCEEDED);
}
