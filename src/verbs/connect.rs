//! Taking a QP through INIT and RTR to RTS, and addressing datagrams.

use core::borrow::Borrow;

use super::error::{ensure_match, status};
use super::exposed;
use super::handle::Handle;
use super::qp_type::qp_type;
use super::{Address, Datapath, Device, Error, LinkLayer, Path, QpState, QueuePair, sys};
use crate::queue::doorbell::Doorbell;
use crate::queue::send::destination::Destination;
use crate::queue::transport::{Connected, Transport, UD};
use crate::region::registration::Access;

/// The attributes that a QP must be given at each step, besides its state.
#[derive(Clone, Copy, Debug)]
pub struct Masks {
    /// For INIT.
    pub to_init: u32,
    /// For RTR.
    pub to_receive: u32,
    /// For RTS.
    pub to_send: u32,
}

impl Masks {
    /// `IBV_QPT_DRIVER` stands for a DC initiator.
    pub fn of(qp_type: sys::ibv_qp_type) -> Self {
        use sys::*;
        const ROUTE: u32 = IBV_QP_AV | IBV_QP_PATH_MTU;
        const PEER: u32 = ROUTE | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        const RESPONDER: u32 = PEER | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        const REQUESTER: u32 = IBV_QP_SQ_PSN
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY
            | IBV_QP_MAX_QP_RD_ATOMIC;
        const RIGHTS: u32 = IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS;
        let (to_init, to_receive, to_send) = match qp_type {
            IBV_QPT_RAW_PACKET => (0, 0, 0),
            IBV_QPT_DRIVER => (IBV_QP_PKEY_INDEX, ROUTE, REQUESTER),
            IBV_QPT_UD => (IBV_QP_PKEY_INDEX | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN),
            IBV_QPT_UC => (RIGHTS, PEER, IBV_QP_SQ_PSN),
            IBV_QPT_XRC_SEND => (RIGHTS, PEER, REQUESTER),
            _ => (RIGHTS, RESPONDER, REQUESTER),
        };
        Self {
            to_init: to_init | IBV_QP_PORT,
            to_receive,
            to_send,
        }
    }
}

impl<T: Transport, D: Borrow<Doorbell>> QueuePair<T, D> {
    /// Takes a QP in RESET as far as it can go with no peer.
    pub(super) fn start(&mut self) -> Result<(), Error> {
        let device = &self.parts.device;
        let attributes = sys::ibv_qp_attr {
            qkey: self.address.queue_key,
            sq_psn: self.address.first_psn,
            ..device.admission(T::RELIABLE)?
        };
        let mut mask = Masks::of(qp_type::<T>()).to_init;
        if device.is_iwarp() {
            mask &= !sys::IBV_QP_PKEY_INDEX;
        }
        (self.parts).modify("ibv_modify_qp to INIT", sys::IBV_QPS_INIT, attributes, mask)?;
        match qp_type::<T>() {
            sys::IBV_QPT_RAW_PACKET | sys::IBV_QPT_UD => self.finish(attributes),
            sys::IBV_QPT_DRIVER => {
                // It has no one peer, so it takes its own address for that.
                self.finish(device.connection_attributes(
                    &self.address,
                    &self.address,
                    &self.path,
                )?)
            }
            _ => Ok(()),
        }
    }

    /// Puts the ECE options of a new RC QP on RoCE in its address, if the device has any. They turn
    /// on such features as selective repeat, which both ends must agree on.
    pub(super) fn offer_ece(&mut self) {
        if qp_type::<T>() != sys::IBV_QPT_RC || self.address.link_layer != LinkLayer::Ethernet {
            return;
        }
        let (api, mut offer) = (self.parts.device.0.api, sys::ibv_ece::default());
        // SAFETY: the QP is live, and `offer` is writable.
        if unsafe { api.ibv_query_ece(self.as_raw(), &mut offer) } == 0 && offer.options != 0 {
            self.address.offer_ece(offer.options);
        }
    }

    /// Uses ECE if both ends offer the same. Unequal offers would take a second round to settle.
    fn accept_ece(&self, peer: &Address) -> Result<(), Error> {
        const MELLANOX: u32 = 0x15b3;
        let Some(options) = self.address.ece().filter(|&own| peer.ece() == Some(own)) else {
            return Ok(());
        };
        let mut agreed = sys::ibv_ece {
            vendor_id: MELLANOX,
            options,
            comp_mask: 0,
        };
        // SAFETY: the QP is live, and only its one owner modifies it.
        let code = unsafe { (self.parts.device.0.api).ibv_set_ece(self.as_raw(), &mut agreed) };
        status("ibv_set_ece", code)
    }

    /// Connects a QP that has one peer.
    pub(super) fn connect_any(&mut self, peer: &Address, path: &Path) -> Result<(), Error> {
        (self.parts.device)
            .unless_iwarp("connections by address, being iWARP: connect through rdma_cm")?;
        if !T::RELIABLE {
            path.require_no_retries()?;
        }
        let attributes = (self.parts.device).connection_attributes(&self.address, peer, path)?;
        match self.state()? {
            QpState::Reset => self.start()?,
            state => ensure_match(
                state == QpState::Init,
                "the QP has been connected already, or has failed: reset it, or create a new one, \
                 for a new connection",
            )?,
        }
        self.accept_ece(peer)?;
        self.finish(attributes)
    }

    /// Goes from INIT to RTS.
    fn finish(&mut self, mut attributes: sys::ibv_qp_attr) -> Result<(), Error> {
        let Masks {
            to_receive,
            to_send,
            ..
        } = Masks::of(qp_type::<T>());
        (self.parts).modify(
            "ibv_modify_qp to RTR",
            sys::IBV_QPS_RTR,
            attributes,
            to_receive,
        )?;
        while let Err(error) = (self.parts).modify(
            "ibv_modify_qp to RTS",
            sys::IBV_QPS_RTS,
            attributes,
            to_send,
        ) {
            // Where firmware would not tell DC's own limit on READs, the kernel's refusal does.
            let is_dc = qp_type::<T>() == sys::IBV_QPT_DRIVER;
            if !is_dc || error.errno() != Some(libc::EINVAL) || attributes.max_rd_atomic <= 1 {
                return Err(error);
            }
            ensure_match(
                !self.reads_are_chosen,
                "the device allows a DC initiator fewer READs in flight: lower `max_reads`, or \
                 leave it at its default",
            )?;
            attributes.max_rd_atomic /= 2;
            self.address.max_reads = attributes.max_rd_atomic;
        }
        self.core.set_ready(true);
        Ok(())
    }
}

impl Device {
    /// The port, and what peers may do, for a QP's move to INIT.
    fn admission(&self, reliable: bool) -> Result<sys::ibv_qp_attr, Error> {
        let mut rights = Access::REMOTE_WRITE;
        rights.set(Access::REMOTE_READ, reliable);
        rights.set(
            Access::REMOTE_ATOMIC,
            reliable && self.0.atomics().is_some(),
        );
        Ok(sys::ibv_qp_attr {
            port_num: self.port().number,
            pkey_index: self.0.pkey_index()?,
            qp_access_flags: rights.bits(),
            ..Default::default()
        })
    }

    /// Takes a DC or XRC target to RTR, where it stays.
    #[cfg(any(feature = "dc", feature = "xrc"))]
    pub(super) fn start_target(
        &self,
        target: &Handle<sys::ibv_qp>,
        attributes: sys::ibv_qp_attr,
        to_receive: u32,
    ) -> Result<(), Error> {
        use super::queue_pair::modify;
        let mask = Masks::of(sys::IBV_QPT_XRC_RECV).to_init;
        modify(
            self,
            target,
            "ibv_modify_qp to INIT",
            sys::IBV_QPS_INIT,
            self.admission(true)?,
            mask,
        )?;
        modify(
            self,
            target,
            "ibv_modify_qp to RTR",
            sys::IBV_QPS_RTR,
            attributes,
            to_receive,
        )
    }

    /// All that a connection from `own` to `peer` may need for RTR and RTS.
    pub(super) fn connection_attributes(
        &self,
        own: &Address,
        peer: &Address,
        path: &Path,
    ) -> Result<sys::ibv_qp_attr, Error> {
        let route = self.route(own, peer, path)?;
        path.check_retries()?;
        let own_reads = self.0.limits.max_qp_init_rd_atom.clamp(0, 128) as u8;
        // The NIC keeps a logarithm, which some kernels round up.
        let reads_at_once = own_reads
            .min(peer.max_reads)
            .checked_ilog2()
            .map_or(0, |log| 1 << log);
        Ok(sys::ibv_qp_attr {
            ah_attr: route,
            // 256 bytes is 1, and each doubling adds one.
            path_mtu: own.mtu.min(peer.mtu).ilog2() - 7,
            dest_qp_num: peer.qp_number,
            rq_psn: peer.first_psn,
            sq_psn: own.first_psn,
            max_dest_rd_atomic: own.max_reads,
            max_rd_atomic: reads_at_once,
            min_rnr_timer: path.receiver_delay,
            timeout: path.timeout,
            retry_cnt: path.retries,
            rnr_retry: path.receiver_retries,
            ..Default::default()
        })
    }

    /// A route as requests carry it.
    pub(super) fn address_vector(&self, mut route: sys::ibv_ah_attr) -> Result<[u8; 48], Error> {
        let context = &self.0;
        if self.datapath() == Datapath::Verbs {
            return context.plain_vector(route);
        }
        // SAFETY: the domain is live. The vector is 48 bytes in the handle, and is copied before
        // that is destroyed: the NIC knows nothing of handles.
        unsafe {
            let created = context.api.ibv_create_ah(context.pd.raw(), &mut route);
            let handle = Handle::own(created, context.api.ibv_destroy_ah)
                .ok_or_else(|| Error::last("ibv_create_ah"))?;
            let exposed = exposed::ah(handle.raw())?;
            Ok(exposed.av.cast::<[u8; 48]>().read())
        }
    }
}

impl<T: Connected, D: Borrow<Doorbell>> QueuePair<T, D> {
    /// Connects to `peer` on the default path. Send only once the peer has connected too.
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(&mut self, peer: &Address) -> Result<(), Error> {
        self.connect_with(peer, &Path::default())
    }

    /// Connects to `peer` on `path`, with the smaller of the two ports' MTUs.
    pub fn connect_with(&mut self, peer: &Address, path: &Path) -> Result<(), Error> {
        self.connect_any(peer, path)
    }
}

impl<D: Borrow<Doorbell>> QueuePair<UD, D> {
    /// Prepares to send datagrams to `peer` on the default path.
    #[doc(alias = "ibv_create_ah")]
    pub fn destination(&self, peer: &Address) -> Result<Destination, Error> {
        self.destination_with(peer, &Path::default())
    }

    /// Prepares to send datagrams to `peer` on `path`. The result suits any datagram QP of this
    /// device, and refuses a datagram above the peer's MTU.
    pub fn destination_with(&self, peer: &Address, path: &Path) -> Result<Destination, Error> {
        path.require_no_retries()?;
        let route = self.parts.device.route(&self.address, peer, path)?;
        let destination = self.destination_on(route, peer.qp_number, peer.queue_key)?;
        Ok(destination.with_mtu(peer.mtu.into()))
    }

    pub(super) fn destination_on(
        &self,
        route: sys::ibv_ah_attr,
        qp_number: u32,
        queue_key: u32,
    ) -> Result<Destination, Error> {
        let vector = self.parts.device.address_vector(route)?;
        Ok(Destination::new(vector, qp_number, queue_key))
    }
}
