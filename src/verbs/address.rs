//! What two QPs must tell each other.

use std::net::Ipv6Addr;

use super::error::{ensure_match, in_range};
use super::{Device, Error, LinkLayer, RoceVersion};
use crate::mlx5::MASK_24;

/// "ringbell address, format 1".
const MAGIC: [u8; 4] = *b"RBA1";

/// What `lid` holds on Ethernet, which has no LIDs. A peer that leaves it 0 says none of this.
mod roce {
    /// A multicast LID, which no port has.
    pub const MARK: u16 = 0xfe00;
    pub const V1: u16 = 1;
    pub const V2: u16 = 2;
    /// `queue_key`, which a connection does not need, holds the QP's ECE options.
    pub const ECE: u16 = 4;
}

/// All that a peer needs in order to connect to a QP, or to send it datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The QP's number.
    pub qp_number: u32,
    /// The sequence number of the first packet that it will send.
    pub first_psn: u32,
    /// The key that datagrams to it must carry. RC on Ethernet may have its ECE options here.
    pub queue_key: u32,
    /// Its transport, as an `ibv_qp_type`.
    pub transport: u8,
    /// How many READs and atomics it can answer at once.
    pub max_reads: u8,
    /// Its port's network.
    pub link_layer: LinkLayer,
    /// Whether its port needs a routing header on every packet.
    pub global: bool,
    /// Its port's LID, on InfiniBand. On Ethernet it is 0, or holds the
    /// [RoCE version](Self::roce_version).
    pub lid: u16,
    /// Its port's MTU in bytes.
    pub mtu: u16,
    /// Its port's GID.
    pub gid: Ipv6Addr,
}

impl Address {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 40;

    /// `RBA1`, then the fields in their order, big-endian. `link_layer` is 1 for Ethernet.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let ethernet = self.link_layer == LinkLayer::Ethernet;
        let mut bytes = [0; Self::BYTES];
        bytes[0..4].copy_from_slice(&MAGIC);
        bytes[4..8].copy_from_slice(&self.qp_number.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.first_psn.to_be_bytes());
        bytes[12..16].copy_from_slice(&self.queue_key.to_be_bytes());
        bytes[16..20].copy_from_slice(&[
            self.transport,
            self.max_reads,
            ethernet.into(),
            self.global.into(),
        ]);
        bytes[20..22].copy_from_slice(&self.lid.to_be_bytes());
        bytes[22..24].copy_from_slice(&self.mtu.to_be_bytes());
        bytes[24..40].copy_from_slice(&self.gid.octets());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Result<Self, Error> {
        fn field<const N: usize>(bytes: &[u8; Address::BYTES], at: usize) -> [u8; N] {
            core::array::from_fn(|index| bytes[at + index])
        }
        ensure_match(
            field(bytes, 0) == MAGIC,
            "the peer sent something other than a ringbell address: check the host and port",
        )?;
        let [transport, max_reads, ethernet, global] = field(bytes, 16);
        Ok(Self {
            qp_number: u32::from_be_bytes(field(bytes, 4)),
            first_psn: u32::from_be_bytes(field(bytes, 8)),
            queue_key: u32::from_be_bytes(field(bytes, 12)),
            transport,
            max_reads,
            link_layer: if ethernet != 0 {
                LinkLayer::Ethernet
            } else {
                LinkLayer::InfiniBand
            },
            global: global != 0,
            lid: u16::from_be_bytes(field(bytes, 20)),
            mtu: u16::from_be_bytes(field(bytes, 22)),
            gid: field::<16>(bytes, 24).into(),
        })
    }

    fn says(&self, flag: u16) -> bool {
        self.link_layer == LinkLayer::Ethernet
            && self.lid & 0xff00 == roce::MARK
            && self.lid & flag != 0
    }

    /// The RoCE version of its GID, if it is on Ethernet and says.
    pub fn roce_version(&self) -> Option<RoceVersion> {
        let versions = [(roce::V1, RoceVersion::V1), (roce::V2, RoceVersion::V2)];
        (versions.into_iter()).find_map(|(flag, version)| self.says(flag).then_some(version))
    }

    /// The options that it offers for enhanced connection establishment.
    pub(super) fn ece(&self) -> Option<u32> {
        self.says(roce::ECE).then_some(self.queue_key)
    }

    /// For an RC QP on Ethernet.
    pub(super) fn offer_ece(&mut self, options: u32) {
        (self.lid, self.queue_key) = (self.lid | roce::ECE, options);
    }

    pub(super) fn lower_mtu(&mut self, bytes: u32) -> Result<(), Error> {
        in_range("mtu", bytes, 256, self.mtu.into())?;
        ensure_match(bytes.is_power_of_two(), "`mtu` must be a power of two")?;
        self.mtu = bytes as u16;
        Ok(())
    }

    /// Checks that a QP at `self` can talk to one at `peer`.
    pub(super) fn check_peer(&self, peer: &Self) -> Result<(), Error> {
        ensure_match(
            peer.qp_number <= MASK_24 && peer.first_psn <= MASK_24,
            "the peer's QP number and first sequence number must each fit in 24 bits",
        )?;
        ensure_match(
            peer.mtu.is_power_of_two() && (256..=4096).contains(&peer.mtu),
            "the peer's MTU must be a power of two from 256 to 4096",
        )?;
        ensure_match(
            self.transport == peer.transport,
            "the peer's QP has another transport: both must have the same",
        )?;
        ensure_match(
            self.link_layer == peer.link_layer,
            "one port is InfiniBand and the other Ethernet: open devices on the same network",
        )?;
        let versions = self.roce_version().zip(peer.roce_version());
        ensure_match(
            versions.is_none_or(|(own, peer)| own == peer),
            "one GID is RoCE v1 and the other RoCE v2: set `gid_index` to one of the same version",
        )?;
        ensure_match(
            self.gid.to_ipv4_mapped().is_some() == peer.gid.to_ipv4_mapped().is_some(),
            "one GID is IPv4 and the other IPv6: set `gid_index` to an address of the same family",
        )
    }
}

impl Device {
    /// The address of a QP of this device that was made with verbs calls, and has the `ibv_qp_type`
    /// `transport`. Its first sequence number and its queue key are 0: set them if the QP's are not.
    pub fn address_of(&self, qp_number: u32, transport: u32) -> Address {
        let port = self.0.current_port();
        Address {
            qp_number,
            first_psn: 0,
            queue_key: 0,
            transport: transport as u8,
            max_reads: self.0.limits.max_qp_rd_atom.clamp(0, 128) as u8,
            link_layer: port.link_layer,
            global: port.global,
            lid: match port.roce_version {
                None => port.lid,
                Some(RoceVersion::V1) => roce::MARK | roce::V1,
                Some(RoceVersion::V2) => roce::MARK | roce::V2,
            },
            mtu: port.mtu as u16,
            gid: port.gid,
        }
    }
}
