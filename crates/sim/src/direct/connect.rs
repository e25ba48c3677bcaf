//! Takes QPs from state to state.

use crate::engine::{Attributes, Engine, MAX_MTU};
use crate::error::{Result, require};
use crate::{Access, QpState, Retries, Sim, Transport};

fn check_idle(engine: &mut Engine, qpn: u32) -> Result<()> {
    let state = engine.qp(qpn)?.state;
    require!(
        matches!(state, QpState::Reset | QpState::Init),
        "QP {qpn:#x} is in state {state}; reset it first"
    );
    Ok(())
}

fn start(engine: &mut Engine, qpn: u32, attributes: Attributes) -> Result<()> {
    let (profile, device) = (engine.shared.config.profile, engine.qp(qpn)?.port.device);
    let source = engine.shared.gid(device, attributes.path.source_gid_index);
    engine.qp(qpn)?.attributes = Attributes {
        pkey_index: profile.default_pkey_index(),
        source: source.unwrap_or_default(),
        ..attributes
    };
    engine.set_qp_state(qpn, QpState::ReadyToSend)
}

impl Sim {
    /// Connects two RC or two UC QPs, or one to itself, with every right and default [`Retries`].
    pub fn connect(&self, a: u32, b: u32) -> Result<()> {
        self.connect_with(a, b, Retries::default())
    }

    /// Like [`connect`](Self::connect), with a choice of how hard both QPs try.
    pub fn connect_with(&self, a: u32, b: u32, retries: Retries) -> Result<()> {
        let engine = &mut self.lock().engine;
        let (first, second) = (engine.qp(a)?.setup.transport, engine.qp(b)?.setup.transport);
        require!(
            first == second && first != Transport::Ud,
            "a {first} QP cannot be connected to a {second} QP"
        );
        check_idle(engine, a)?;
        check_idle(engine, b)?;
        let profile = engine.shared.config.profile;
        let [ours, theirs] =
            [engine.qp(a)?.port, engine.qp(b)?.port].map(|port| profile.limits(port.device));
        let fetches = ours.fetches.min(theirs.fetches);
        for (qpn, peer_qpn) in [(a, b), (b, a)] {
            let path = engine.qp(peer_qpn)?.port.path();
            let attributes = Attributes {
                access: Access::all(),
                path,
                peer_qpn,
                retries,
                mtu: ours.mtu.min(theirs.mtu),
                max_fetches_out: fetches,
                max_fetches_in: fetches,
                ..Attributes::default()
            };
            start(engine, qpn, attributes)?;
        }
        Ok(())
    }

    /// Makes a UD QP ready to send, and to receive datagrams that carry `qkey`.
    pub fn activate_ud(&self, qpn: u32, qkey: u32) -> Result<()> {
        let engine = &mut self.lock().engine;
        let transport = engine.qp(qpn)?.setup.transport;
        require!(
            transport == Transport::Ud,
            "QP {qpn:#x} is {transport}, not UD"
        );
        check_idle(engine, qpn)?;
        start(
            engine,
            qpn,
            Attributes {
                qkey,
                mtu: MAX_MTU,
                ..Attributes::default()
            },
        )
    }

    /// The address vector that leads to this QP's port, as `mlx5dv_ah` holds it: the poster still
    /// sets the Q_Key, the QP number and the long-form bit.
    pub fn address_vector(&self, qpn: u32) -> Result<[u8; 48]> {
        let port = self.lock().engine.qp(qpn)?.port;
        Ok(port.path().address_vector(port.link_layer))
    }

    /// Moves a QP to the error state. The next run flushes its WQEs.
    pub fn error_qp(&self, qpn: u32) -> Result<()> {
        self.lock().engine.set_qp_state(qpn, QpState::Error)
    }

    /// Resets a QP: its WQEs are forgotten, its record is zeroed and its CQEs stay.
    pub fn reset_qp(&self, qpn: u32) -> Result<()> {
        let engine = &mut self.lock().engine;
        engine.set_qp_state(qpn, QpState::Reset)?;
        if !engine.is_efa() {
            engine.qp(qpn)?.setup.record.write(0, &[0; 8]);
        }
        Ok(())
    }
}
