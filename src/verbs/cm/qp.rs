//! Moving a QP as the connection manager says, and failing it when its connection ends.

use core::borrow::Borrow;
use std::sync::{Arc, Mutex, Weak};

use super::id::{Attachment, Id};
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::RC;
use crate::verbs::error::{Error, ensure_match};
use crate::verbs::handle::locked;
use crate::verbs::path::Path;
use crate::verbs::queue_pair::{QpParts, QpState, QueuePair};
use crate::verbs::sys;

/// A connection's hold on its QP, which lapses when that is reset or dropped.
pub(super) struct Tie {
    parts: Weak<QpParts>,
    resets: Arc<Mutex<u64>>,
    resets_then: u64,
    /// The QP has left INIT for this connection, or the kernel may take it from there.
    pub has_moved: bool,
}

impl Tie {
    pub fn new(parts: &Arc<QpParts>, has_moved: bool) -> Self {
        Self {
            parts: Arc::downgrade(parts),
            resets: parts.resets.clone(),
            resets_then: *locked(&parts.resets),
            has_moved,
        }
    }

    pub fn holds(&self, parts: &QpParts) -> bool {
        Arc::ptr_eq(&self.resets, &parts.resets) && self.resets_then == *locked(&self.resets)
    }

    pub fn fail_qp(self) {
        // While this is held, its owner can neither reset it for another connection nor drop it.
        let resets = locked(&self.resets);
        if self.has_moved
            && *resets == self.resets_then
            && let Some(parts) = self.parts.upgrade()
        {
            // Whoever closes it next will find it failed, and so will not wait for this.
            if parts.shared.is_some() {
                parts.return_shared_receives(&resets);
            }
            // This fails only if the QP or the device has failed already.
            let _ = parts.fail();
        }
    }
}

/// The attributes of one `ibv_modify_qp`, and their mask.
type Step = (sys::ibv_qp_attr, u32);

/// The steps to INIT, RTR and RTS.
pub(super) struct Steps([Step; 3]);

impl Steps {
    /// This fails if the peer has given up.
    pub fn of(id: &mut Id) -> Result<Self, Error> {
        let mut ask = |qp_state| {
            let mut attributes = sys::ibv_qp_attr {
                qp_state,
                ..Default::default()
            };
            let mut mask = 0;
            // SAFETY: the id is live, and both outputs are writable.
            id.call("rdma_init_qp_attr", |api, id| unsafe {
                api.rdma_init_qp_attr(id, &mut attributes, &mut mask)
            })
            .map(|()| (attributes, mask as u32))
        };
        Ok(Self([
            ask(sys::IBV_QPS_INIT)?,
            ask(sys::IBV_QPS_RTR)?,
            ask(sys::IBV_QPS_RTS)?,
        ]))
    }
}

impl<D: Borrow<Doorbell>> QueuePair<RC, D> {
    /// Checks that the QP is new and suits the route, and has it in INIT.
    pub(super) fn admit(&mut self, route: &Attachment, path: &Path) -> Result<(), Error> {
        let device = &self.parts.device;
        if device.name() != route.device || device.port().number != route.port {
            return Err(Error::OffRoute {
                device: route.device.clone(),
                port: route.port,
            });
        }
        if u32::from(self.address.mtu) < route.mtu.unwrap_or(device.port().mtu) {
            return Err(Error::NoEffect {
                setting: "mtu",
                because: "rdma_cm gives both sides the route's MTU, which is larger",
            });
        }
        if route.is_iwarp {
            let because = "iWARP leaves retries to TCP, so leave it at its default";
            path.require_retries(&Path::default(), because)?;
        }
        match self.state()? {
            QpState::Reset => self.start(),
            state => ensure_match(
                state == QpState::Init,
                "the QP has been connected already, or has failed: use a new or reset one",
            ),
        }
    }

    /// How many READs it may have in flight to a peer that answers `answered` at once.
    pub(super) fn initiator_depth(&self, answered: u8) -> u8 {
        let own = (self.parts.device.0.limits.max_qp_init_rd_atom).clamp(0, 128) as u8;
        // A ConnectX keeps a logarithm, which some kernels round up.
        (own.min(answered).checked_ilog2()).map_or(0, |log| 1 << log)
    }

    /// Takes the QP to RTS on InfiniBand or RoCE.
    pub(super) fn take_steps(
        &mut self,
        Steps([init, mut receive, mut send]): Steps,
        path: &Path,
        tie: &mut Tie,
    ) -> Result<(), Error> {
        // The route may be in another partition. The rights stay those that every QP here has.
        let mask = init.1 & !sys::IBV_QP_ACCESS_FLAGS;
        (self.parts).modify("ibv_modify_qp to INIT", sys::IBV_QPS_INIT, init.0, mask)?;

        // No fewer than the peer was told, and what `address` says.
        receive.0.max_dest_rd_atomic = self.address.max_reads;
        // The kernel's 0 means 655 ms.
        receive.0.min_rnr_timer = path.receiver_delay;
        let call = "ibv_modify_qp to RTR";
        (self.parts).modify(call, sys::IBV_QPS_RTR, receive.0, receive.1)?;
        tie.has_moved = true;

        send.0.max_rd_atomic = self.initiator_depth(send.0.max_rd_atomic);
        (send.0.timeout, send.0.retry_cnt) = (path.timeout, path.retries);
        send.0.rnr_retry = path.receiver_retries;
        (self.parts).modify("ibv_modify_qp to RTS", sys::IBV_QPS_RTS, send.0, send.1)?;
        self.address.first_psn = send.0.sq_psn;
        Ok(())
    }

    /// Takes an iWARP server's QP to RTR, as librdmacm does. The driver takes it to RTS.
    pub(super) fn take_iwarp_steps(
        &mut self,
        Steps([init, receive, _]): Steps,
    ) -> Result<(), Error> {
        (self.parts).modify("ibv_modify_qp to INIT", sys::IBV_QPS_INIT, init.0, init.1)?;
        let call = "ibv_modify_qp to RTR";
        (self.parts).modify(call, sys::IBV_QPS_RTR, receive.0, receive.1)
    }
}
