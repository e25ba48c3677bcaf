//! How packets reach a peer, and which of that each transport can honour.

use super::error::{ensure_match, in_range};
use super::{Address, Device, Error, LinkLayer, sys};

/// How packets reach a peer, and how long a reliable connection keeps trying. Fill it in with
/// `..Default::default()`.
///
/// UC and UD never retry, and refuse the last four fields unless they are 0 or the default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// The InfiniBand service level, or the Ethernet priority. 0 by default.
    pub service_level: u8,
    /// The routing header's traffic class: on RoCE v2, the DSCP and ECN bits. 0 by default. On
    /// InfiniBand, setting this or `hop_limit` puts a routing header on every packet.
    pub traffic_class: u8,
    /// The routing header's hop limit, 64 by default.
    pub hop_limit: u8,
    /// An acknowledgement is awaited for 4.096 us times 2 to this power, or for ever if it is 0.
    /// The default is 18, which is 1.07 s, so with its retries a QP outlasts an outage of 7 s.
    pub timeout: u8,
    /// Retries after a timeout, at most and by default 7.
    pub retries: u8,
    /// Retries while the peer has no receive posted. 7, the default, means for ever.
    pub receiver_retries: u8,
    /// The `min_rnr_timer` code for how long the peer waits before such a retry. The default is
    /// 12, which is 0.64 ms.
    pub receiver_delay: u8,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl Default for Path {
    fn default() -> Self {
        Self {
            service_level: 0,
            traffic_class: 0,
            hop_limit: 64,
            timeout: 18,
            retries: 7,
            receiver_retries: 7,
            receiver_delay: 12,
            _more: crate::non_exhaustive::NonExhaustive,
        }
    }
}

impl Path {
    /// The name, value and highest value of each field that is about retries.
    fn retry_fields(&self) -> [(&'static str, u8, u8); 4] {
        [
            ("timeout", self.timeout, 31),
            ("retries", self.retries, 7),
            ("receiver_retries", self.receiver_retries, 7),
            ("receiver_delay", self.receiver_delay, 31),
        ]
    }

    pub(super) fn check_retries(&self) -> Result<(), Error> {
        (self.retry_fields().into_iter())
            .try_for_each(|(name, value, most)| in_range(name, value, 0, most.into()))
    }

    /// Refuses the first field about retries that is neither the default nor as in `fixed`.
    pub(super) fn require_retries(&self, fixed: &Self, because: &'static str) -> Result<(), Error> {
        let others = (Self::default().retry_fields().into_iter()).zip(fixed.retry_fields());
        for ((setting, asked, _), (usual, fixed)) in self.retry_fields().into_iter().zip(others) {
            if asked != usual.1 && asked != fixed.1 {
                return Err(Error::NoEffect { setting, because });
            }
        }
        Ok(())
    }

    pub(super) fn require_no_retries(&self) -> Result<(), Error> {
        let none = Self {
            timeout: 0,
            retries: 0,
            receiver_retries: 0,
            receiver_delay: 0,
            ..*self
        };
        self.require_retries(&none, "UC and UD never retry, so leave it at its default")
    }
}

impl Device {
    /// The route from a QP of this device at `own` to `peer`. It fails if the two cannot talk.
    pub(super) fn route(
        &self,
        own: &Address,
        peer: &Address,
        path: &Path,
    ) -> Result<sys::ibv_ah_attr, Error> {
        own.check_peer(peer)?;
        let ethernet = own.link_layer == LinkLayer::Ethernet;
        let most = if ethernet { 7 } else { 15 };
        in_range("service_level", path.service_level, 0, most)?;
        ensure_match(
            ethernet || peer.lid != 0,
            "the peer's port has no LID: check that a subnet manager is running",
        )?;
        let other_subnet = own.gid.octets()[..8] != peer.gid.octets()[..8];
        // A program that zeroes its path asks for no header either.
        let sets_header =
            path.traffic_class != 0 || ![0, Path::default().hop_limit].contains(&path.hop_limit);
        Ok(sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid {
                    raw: peer.gid.octets(),
                },
                flow_label: 0,
                sgid_index: self.0.gid_index()?,
                hop_limit: path.hop_limit,
                traffic_class: path.traffic_class,
            },
            dlid: if ethernet { 0 } else { peer.lid },
            sl: path.service_level,
            is_global: (own.global || peer.global || other_subnet || sets_header).into(),
            port_num: self.port().number,
            ..Default::default()
        })
    }
}
