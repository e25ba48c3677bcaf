//! The port that a device's QPs use, and the choice of its GID.

use std::net::Ipv6Addr;

use super::error::{in_range, status};
use super::handle::extended;
use super::{DeviceOptions, Error, sys};

/// The kind of network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand,
    /// Ethernet, which carries RoCE.
    Ethernet,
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
    /// That GID's place in its table.
    pub gid_index: u8,
    /// Its active MTU in bytes.
    pub mtu: u32,
    /// Whether every packet carries a routing header.
    pub global: bool,
}

impl Port {
    /// # Safety
    /// `context` is an open mlx5 device with `ports` ports.
    pub(super) unsafe fn query(
        api: &sys::Api,
        context: *mut sys::ibv_context,
        (device, ports): (&str, u8),
        options: &DeviceOptions,
    ) -> Result<Self, Error> {
        let number = options.port;
        in_range("the port number", number, 1, ports.into())?;
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: every library that loads has this entry, and `port` is as long as stated.
        let code = unsafe {
            let query = (*extended(context)).query_port;
            query.map_or(libc::EOPNOTSUPP, |query| {
                query(context, number, &mut port, size_of::<sys::ibv_port_attr>())
            })
        };
        status("ibv_query_port", code)?;
        if port.state != sys::IBV_PORT_ACTIVE {
            let (device, port) = (device.into(), number);
            return Err(Error::PortDown { device, port });
        }
        let ethernet = u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;

        let entry = |index: u8| {
            let mut entry = sys::ibv_gid_entry::default();
            let size = size_of_val(&entry);
            // SAFETY: the context is open, and `entry` is as long as stated. Any bytes are a GID.
            let (code, gid) = unsafe {
                let code = api._ibv_query_gid_ex(
                    context,
                    number.into(),
                    index.into(),
                    &mut entry,
                    0,
                    size,
                );
                (code, Ipv6Addr::from(entry.gid.raw))
            };
            (code == 0 && !gid.is_unspecified()).then_some((index, gid, entry.gid_type))
        };
        let chosen = match options.gid_index {
            Some(index) => entry(index),
            None if ethernet => (0..=u8::MAX)
                .take(port.gid_tbl_len.max(0) as usize)
                .filter_map(entry)
                .min_by_key(|&(_, gid, kind)| roce_rank(gid, kind)),
            None => entry(0),
        };
        let (gid_index, gid, _) = chosen.ok_or_else(|| Error::NoGid {
            device: device.into(),
            port: number,
        })?;

        let grh_required = u32::from(port.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0;
        Ok(Self {
            number,
            link_layer: if ethernet {
                LinkLayer::Ethernet
            } else {
                LinkLayer::InfiniBand
            },
            lid: port.lid,
            gid,
            gid_index,
            mtu: 128 << port.active_mtu.clamp(sys::IBV_MTU_256, sys::IBV_MTU_4096),
            global: ethernet || grh_required || options.gid_index.is_some(),
        })
    }
}

/// Lower is better: RoCE v2 can be routed, and of its addresses a link-local one cannot.
fn roce_rank(gid: Ipv6Addr, kind: u32) -> impl Ord {
    let link_local = match gid.to_ipv4_mapped() {
        Some(address) => address.is_link_local(),
        None => gid.is_unicast_link_local(),
    };
    let is_v6 = gid.to_ipv4_mapped().is_none();
    (kind != sys::IBV_GID_TYPE_ROCE_V2, link_local, is_v6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_routable_roce_v2_address_is_preferred() {
        let (v1, v2) = (sys::IBV_GID_TYPE_ROCE_V1, sys::IBV_GID_TYPE_ROCE_V2);
        let best_first = [
            ("::ffff:192.0.2.1", v2),
            ("2001:db8::1", v2),
            ("fe80::1", v2),
            ("::ffff:192.0.2.1", v1),
        ];
        let ranks = best_first.map(|(gid, kind)| roce_rank(gid.parse().unwrap(), kind));
        assert!(ranks.is_sorted_by(|a, b| a < b));
    }
}
