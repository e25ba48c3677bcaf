//! The port that a device's QPs use, with its GID and P_Key, which may move in their tables.

use std::net::Ipv6Addr;
use std::string::String;
use std::vec::Vec;

use super::device::Context;
use super::error::{in_range, status};
use super::handle::{extended, locked};
use super::{DeviceOptions, Error, sys};

/// The bit of a P_Key that makes a full member. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;
const DEFAULT_PKEY: u16 = 0xffff;

/// The kind of network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, which carries RoCE.
    Ethernet,
}

/// How a GID's packets are framed on Ethernet. The two cannot talk to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RoceVersion {
    /// In Ethernet frames of their own type.
    V1,
    /// In UDP.
    V2,
}

/// The port that a [`Device`](super::Device) uses, as it was when opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Its network.
    pub link_layer: LinkLayer,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The GID that it sends from.
    pub gid: Ipv6Addr,
    /// That GID's place in its table. If the GID moves, new connections follow it.
    pub gid_index: u8,
    /// That GID's RoCE version, on Ethernet.
    pub roce_version: Option<RoceVersion>,
    /// Its active MTU in bytes.
    pub mtu: u32,
    /// Whether every packet carries a routing header.
    pub global: bool,
    /// The P_Key of its QPs.
    pub pkey: u16,
    /// That P_Key's place in its table.
    pub pkey_index: u16,
    /// The index of the GID's network interface.
    interface: u32,
}

#[derive(Clone, Copy)]
struct GidEntry {
    index: u8,
    gid: Ipv6Addr,
    roce_version: Option<RoceVersion>,
    interface: u32,
}

impl GidEntry {
    fn is_link_local(&self) -> bool {
        let v4 = self.gid.to_ipv4_mapped();
        v4.map_or(self.gid.is_unicast_link_local(), |it| it.is_link_local())
    }

    /// Lower is better: RoCE v2 can be routed, and of its addresses a link-local one cannot.
    fn rank(&self) -> impl Ord + use<> {
        let is_v6 = self.gid.to_ipv4_mapped().is_none();
        let is_v1 = self.roce_version != Some(RoceVersion::V2);
        (is_v1, self.is_link_local(), is_v6)
    }
}

/// Reads one port of an open device.
struct Tables<'a> {
    api: &'a sys::Api,
    context: *mut sys::ibv_context,
    port: u8,
}

impl Tables<'_> {
    fn attributes(&self) -> Result<sys::ibv_port_attr, Error> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: every library that loads has this entry, and `port` is as long as stated.
        let code = unsafe {
            let query = (*extended(self.context)).query_port;
            query.map_or(libc::EOPNOTSUPP, |query| {
                query(
                    self.context,
                    self.port,
                    &mut port,
                    size_of::<sys::ibv_port_attr>(),
                )
            })
        };
        status("ibv_query_port", code).map(|()| port)
    }

    fn gid(&self, index: u8) -> Option<GidEntry> {
        let mut entry = sys::ibv_gid_entry::default();
        let (port, size) = (self.port.into(), size_of_val(&entry));
        // SAFETY: the context is open, and `entry` is as long as stated. Any bytes are a GID.
        let (code, gid) = unsafe {
            let code =
                (self.api)._ibv_query_gid_ex(self.context, port, index.into(), &mut entry, 0, size);
            (code, Ipv6Addr::from(entry.gid.raw))
        };
        (code == 0 && !gid.is_unspecified()).then_some(GidEntry {
            index,
            gid,
            roce_version: match entry.gid_type {
                sys::IBV_GID_TYPE_ROCE_V1 => Some(RoceVersion::V1),
                sys::IBV_GID_TYPE_ROCE_V2 => Some(RoceVersion::V2),
                _ => None,
            },
            interface: entry.ndev_ifindex,
        })
    }

    fn gids(&self, port: &sys::ibv_port_attr) -> impl Iterator<Item = GidEntry> {
        ((0..=u8::MAX).take(port.gid_tbl_len.max(0) as usize)).filter_map(|index| self.gid(index))
    }

    fn pkey(&self, index: u16) -> Option<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open, and `pkey` is writable.
        let code =
            unsafe { (self.api).ibv_query_pkey(self.context, self.port, index.into(), &mut pkey) };
        Some(u16::from_be(pkey)).filter(|pkey| code == 0 && pkey & !FULL_MEMBER != 0)
    }

    /// The index and value of the P_Key to use: see [`DeviceOptions::pkey`].
    fn choose_pkey(&self, device: &str, wanted: Option<u16>) -> Result<(u16, u16), Error> {
        let suits =
            |pkey| wanted.is_none_or(|wanted| [wanted, wanted | FULL_MEMBER].contains(&pkey));
        // It is nearly always the first, and each entry is a file to read.
        if let Some(first) = self
            .pkey(0)
            .filter(|&pkey| pkey & FULL_MEMBER != 0 && suits(pkey))
        {
            return Ok((0, first));
        }
        let table: Vec<_> = (0..self.attributes()?.pkey_tbl_len)
            .filter_map(|index| Some((index, self.pkey(index)?)))
            .collect();
        let first = table.first().map(|&(_, pkey)| pkey);
        let best = (table.iter().filter(|&&(_, pkey)| suits(pkey)))
            .min_by_key(|&&(_, pkey)| pkey_rank(pkey, first));
        best.copied().ok_or_else(|| Error::NoPkey {
            device: device.into(),
            port: self.port,
            found: table.iter().map(|&(_, pkey)| pkey).collect(),
        })
    }
}

/// Lower is better. The first entry's partition is the one that other programs use.
fn pkey_rank(pkey: u16, first: Option<u16>) -> impl Ord + use<> {
    let is_elsewhere = first.is_none_or(|first| (first ^ pkey) & !FULL_MEMBER != 0);
    (pkey & FULL_MEMBER == 0, is_elsewhere, pkey != DEFAULT_PKEY)
}

fn mtu_of(port: &sys::ibv_port_attr) -> u32 {
    128 << port.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096)
}

impl Port {
    /// # Safety
    /// `context` is an open device with `ports` ports.
    pub(super) unsafe fn query(
        api: &sys::Api,
        context: *mut sys::ibv_context,
        (device, ports): (&str, u8),
        options: &DeviceOptions,
    ) -> Result<Self, Error> {
        let port = options.port;
        in_range("the port number", port, 1, ports.into())?;
        let (tables, name) = (Tables { api, context, port }, || String::from(device));
        let attributes = tables.attributes()?;
        if attributes.state != sys::IBV_PORT_ACTIVE {
            return Err(Error::PortDown {
                device: name(),
                port,
            });
        }
        let ethernet = u32::from(attributes.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        let entry = match options.gid_index {
            None if ethernet => tables.gids(&attributes).min_by_key(GidEntry::rank),
            index => tables.gid(index.unwrap_or(0)),
        };
        let entry = entry.ok_or_else(|| Error::NoGid {
            device: name(),
            port,
        })?;
        let (pkey_index, pkey) = match (attributes.pkey_tbl_len, options.pkey) {
            // iWARP has no partitions.
            (0, None) => (0, DEFAULT_PKEY),
            (_, wanted) => tables.choose_pkey(device, wanted)?,
        };

        let grh_required = u32::from(attributes.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0;
        Ok(Self {
            number: port,
            link_layer: match ethernet {
                true => LinkLayer::Ethernet,
                false => LinkLayer::InfiniBand,
            },
            lid: attributes.lid,
            gid: entry.gid,
            gid_index: entry.index,
            roce_version: entry.roce_version.filter(|_| ethernet),
            mtu: mtu_of(&attributes),
            global: ethernet || grh_required || options.gid_index.is_some(),
            pkey,
            pkey_index,
            interface: entry.interface,
        })
    }
}

impl Context {
    fn tables(&self) -> Tables<'_> {
        Tables {
            api: self.api,
            context: self.handle.raw(),
            port: self.port.number,
        }
    }

    /// The port with its present LID, prefix and MTU, or while it is down the last that it had.
    pub fn current_port(&self) -> Port {
        let tables = self.tables();
        let now = (tables.attributes().ok()).filter(|now| now.state == sys::IBV_PORT_ACTIVE);
        let mut latest = locked(&self.latest_port);
        if let Some(now) = now {
            // A new subnet manager may have given the port another prefix, and the same LID.
            if latest.link_layer == LinkLayer::InfiniBand {
                latest.gid = tables.gid(latest.gid_index).map_or(latest.gid, |it| it.gid);
            }
            (latest.lid, latest.mtu) = (now.lid, mtu_of(&now));
        }
        *latest
    }

    /// Where the port's GID is now. After a link flap Linux may put it in another slot, and give
    /// the old one to another address or RoCE version.
    pub fn gid_index(&self) -> Result<u8, Error> {
        let (tables, own) = (self.tables(), *locked(&self.latest_port));
        if own.link_layer == LinkLayer::InfiniBand {
            return Ok(own.gid_index);
        }
        // Each VLAN has the same link-local address. Any other may return on a new interface.
        let is_ours = |entry: &GidEntry| {
            (entry.gid, entry.roce_version) == (own.gid, own.roce_version)
                && (entry.interface == own.interface || !entry.is_link_local())
        };
        if tables.gid(own.gid_index).is_some_and(|it| is_ours(&it)) {
            return Ok(own.gid_index);
        }
        let moved = (tables.gids(&tables.attributes()?).filter(is_ours))
            .min_by_key(|entry| entry.interface != own.interface)
            .ok_or_else(|| Error::GidGone {
                device: self.name.clone(),
                gid: own.gid.to_canonical(),
            })?;
        locked(&self.latest_port).gid_index = moved.index;
        Ok(moved.index)
    }

    /// Where the port's P_Key is now. A subnet manager may rewrite the table.
    pub fn pkey_index(&self) -> Result<u16, Error> {
        let (tables, own) = (self.tables(), *locked(&self.latest_port));
        if own.link_layer == LinkLayer::Ethernet || tables.pkey(own.pkey_index) == Some(own.pkey) {
            return Ok(own.pkey_index);
        }
        let (index, pkey) = tables.choose_pkey(&self.name, Some(own.pkey))?;
        let mut latest = locked(&self.latest_port);
        (latest.pkey_index, latest.pkey) = (index, pkey);
        Ok(index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_routable_roce_v2_address_is_preferred() {
        use RoceVersion::*;
        let best_first = [
            ("::ffff:192.0.2.1", V2),
            ("2001:db8::1", V2),
            ("fe80::1", V2),
            ("::ffff:192.0.2.1", V1),
        ];
        let ranks = best_first.map(|(gid, version)| {
            let entry = GidEntry {
                index: 0,
                gid: gid.parse().unwrap(),
                roce_version: Some(version),
                interface: 0,
            };
            entry.rank()
        });
        assert!(ranks.is_sorted_by(|a, b| a < b));
    }

    #[test]
    fn a_full_member_of_the_first_partition_is_preferred() {
        let best_first = [0x8002, 0xffff, 0x8001, 0x0002, 0x7fff];
        let ranks = best_first.map(|pkey| pkey_rank(pkey, Some(0x0002)));
        assert!(ranks.is_sorted_by(|a, b| a < b));
    }
}
