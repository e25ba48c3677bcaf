//! Taking a QP through INIT and RTR to RTS, and addressing datagrams.

use core::borrow::Borrow;

use super::error::{in_range, matching};
use super::handle::{Handle, expose};
use super::queue_pair::query;
use super::{Address, Device, Error, LinkLayer, QueuePair, sys};
use crate::{Access, Connected, Destination, Doorbell, Transport, UD};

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

/// How packets reach a peer, and how long a reliable connection keeps trying. Fill it in with
/// `..Default::default()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The InfiniBand service level, or the Ethernet priority. 0 by default.
    pub service_level: u8,
    /// The routing header's traffic class: on RoCE v2, the DSCP and ECN bits. 0 by default.
    pub traffic_class: u8,
    /// The routing header's hop limit, 64 by default.
    pub hop_limit: u8,
    /// An acknowledgement is awaited for 4.096 us times 2 to this power, or for ever if it is 0.
    /// The default is 14, which is 67 ms.
    pub timeout: u8,
    /// Retries after a timeout, at most and by default 7.
    pub retries: u8,
    /// Retries while the peer has no receive posted. 7, the default, means for ever.
    pub receiver_retries: u8,
    /// The `min_rnr_timer` code for how long the peer waits before such a retry. The default is
    /// 12, which is 0.64 ms.
    pub receiver_delay: u8,
    #[doc(hidden)]
    pub _more: crate::more::More,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            service_level: 0,
            traffic_class: 0,
            hop_limit: 64,
            timeout: 14,
            retries: 7,
            receiver_retries: 7,
            receiver_delay: 12,
            _more: crate::more::More,
        }
    }
}

impl<T: Transport, D: Borrow<Doorbell>> QueuePair<T, D> {
    /// Takes a QP in RESET as far as it can go with no peer.
    pub(super) fn start(&mut self) -> Result<(), Error> {
        let device = &self.parts.device;
        let attributes = sys::ibv_qp_attr {
            qkey: self.queue_key,
            sq_psn: self.first_psn,
            ..device.admission(T::RELIABLE)
        };
        let mask = Masks::of(T::QP_TYPE).to_init;
        (self.parts).modify("ibv_modify_qp to INIT", sys::IBV_QPS_INIT, attributes, mask)?;
        match T::QP_TYPE {
            sys::IBV_QPT_RAW_PACKET | sys::IBV_QPT_UD => self.finish(attributes),
            #[cfg(feature = "dc")]
            sys::IBV_QPT_DRIVER => self.finish(device.dc_attributes(&self.address())?),
            _ => Ok(()),
        }
    }

    /// Connects a QP that has one peer.
    pub(super) fn connect_any(&mut self, peer: &Address, path: &Path) -> Result<(), Error> {
        let attributes = (self.parts.device).connection_attributes(&self.address(), peer, path)?;
        match query(&self.parts.device, &self.parts.handle)?.0.qp_state {
            sys::IBV_QPS_RESET => self.start()?,
            state => matching(
                state == sys::IBV_QPS_INIT,
                "the QP has been connected already: create a new one for a new connection",
            )?,
        }
        self.finish(attributes)
    }

    /// Goes from INIT to RTS.
    fn finish(&mut self, attributes: sys::ibv_qp_attr) -> Result<(), Error> {
        let Masks {
            to_receive,
            to_send,
            ..
        } = Masks::of(T::QP_TYPE);
        (self.parts).modify(
            "ibv_modify_qp to RTR",
            sys::IBV_QPS_RTR,
            attributes,
            to_receive,
        )?;
        (self.parts).modify(
            "ibv_modify_qp to RTS",
            sys::IBV_QPS_RTS,
            attributes,
            to_send,
        )?;
        self.core.set_ready(true);
        Ok(())
    }
}

impl Device {
    /// The port, and what peers may do, for a QP's move to INIT.
    fn admission(&self, reliable: bool) -> sys::ibv_qp_attr {
        let mut rights = Access::REMOTE_WRITE;
        rights.set(Access::REMOTE_READ, reliable);
        rights.set(
            Access::REMOTE_ATOMIC,
            reliable && self.0.atomics().is_some(),
        );
        sys::ibv_qp_attr {
            port_num: self.port().number,
            qp_access_flags: rights.bits(),
            ..Default::default()
        }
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
            self.admission(true),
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
        in_range("timeout", path.timeout, 0, 31)?;
        in_range("retries", path.retries, 0, 7)?;
        in_range("receiver_retries", path.receiver_retries, 0, 7)?;
        in_range("receiver_delay", path.receiver_delay, 0, 31)?;
        let reads_at_once = self.0.limits.max_qp_init_rd_atom.clamp(0, 128) as u8;
        Ok(sys::ibv_qp_attr {
            ah_attr: route,
            // 256 bytes is 1, and each doubling adds one.
            path_mtu: own.mtu.min(peer.mtu).ilog2() - 7,
            dest_qp_num: peer.qp_number,
            rq_psn: peer.first_psn,
            sq_psn: own.first_psn,
            max_dest_rd_atomic: own.max_reads,
            max_rd_atomic: reads_at_once.min(peer.max_reads),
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
        let (mut request, mut exposed) = (sys::mlx5dv_obj::default(), sys::mlx5dv_ah::default());
        // SAFETY: the domain is live. The vector is 48 bytes in the handle, and is copied before
        // that is destroyed: the NIC knows nothing of handles.
        unsafe {
            let created = context.api.ibv_create_ah(context.pd.raw(), &mut route);
            let handle = Handle::own(created, context.api.ibv_destroy_ah)
                .ok_or_else(|| Error::last("ibv_create_ah"))?;
            (request.ah.in_, request.ah.out) = (handle.raw(), &raw mut exposed);
            expose(request, sys::MLX5DV_OBJ_AH)?;
            Ok(exposed.av.cast::<[u8; 48]>().read())
        }
    }

    /// The route from a QP of this device at `own` to `peer`. It fails if the two cannot talk.
    pub(super) fn route(
        &self,
        own: &Address,
        peer: &Address,
        path: &Path,
    ) -> Result<sys::ibv_ah_attr, Error> {
        let port = self.port();
        own.check_peer(peer)?;
        let ethernet = port.link_layer == LinkLayer::Ethernet;
        in_range(
            "service_level",
            path.service_level,
            0,
            if ethernet { 7 } else { 15 },
        )?;
        let other_subnet = own.gid.octets()[..8] != peer.gid.octets()[..8];
        Ok(sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid {
                    raw: peer.gid.octets(),
                },
                flow_label: 0,
                sgid_index: port.gid_index,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            },
            dlid: peer.lid,
            sl: path.service_level,
            is_global: (own.global || peer.global || other_subnet).into(),
            port_num: port.number,
            ..Default::default()
        })
    }
}

impl<T: Connected, D: Borrow<Doorbell>> QueuePair<T, D> {
    /// Connects to `peer` on the default path. Send only once the peer has connected too.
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
    pub fn destination(&self, peer: &Address) -> Result<Destination, Error> {
        self.destination_with(peer, &Path::default())
    }

    /// Prepares to send datagrams to `peer` on `path`. The result suits any datagram QP of this
    /// device.
    pub fn destination_with(&self, peer: &Address, path: &Path) -> Result<Destination, Error> {
        let route = self.parts.device.route(&self.address(), peer, path)?;
        self.destination_on(route, peer.qp_number, peer.queue_key)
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
