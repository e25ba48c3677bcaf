//! Port identities, address vectors and global route headers.

use super::{MASK_24, array, be16, be32, be64, put};
use crate::LinkLayer;

pub(crate) type Gid = [u8; 16];

pub(crate) const GID_SLOTS: u8 = 8;
pub(crate) type GidTable = [Option<GidEntry>; GID_SLOTS as usize];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct GidEntry {
    pub gid: Gid,
    pub roce_v2: bool,
}

/// The space that every UD receive sets aside for a global route header.
pub(crate) const GRH_BYTES: usize = 40;
const LONG_FORM: u32 = 1 << 31;
const HAS_GRH: u32 = 1 << 30;

/// The addresses of a device's one port. They depend on its index alone, so all processes agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Port {
    pub link_layer: LinkLayer,
    pub device: u8,
}

impl Port {
    pub fn lid(self) -> u16 {
        match self.link_layer {
            LinkLayer::InfiniBand => u16::from(self.device) + 1,
            LinkLayer::Roce => 0,
        }
    }

    pub fn guid(self) -> u64 {
        0x0002_c9ff_fe51_0001 + u64::from(self.device)
    }

    fn link_local(self) -> Gid {
        (0xfe80 << 112 | u128::from(self.guid())).to_be_bytes()
    }

    /// An InfiniBand port's GID once its subnet has another prefix.
    fn site_local(self) -> Gid {
        (0xfec0 << 112 | u128::from(self.guid())).to_be_bytes()
    }

    pub fn ipv4(self) -> Gid {
        (0xffff_c000_0201 + u128::from(self.device)).to_be_bytes()
    }

    /// On RoCE the table is laid out as Linux does: a link-local and an IPv4 address, each first
    /// as RoCE v1 and then as v2. Once they have `moved`, slot 3 holds the other version of its
    /// address, and the slots below it are empty.
    pub fn gids(self, moved: bool) -> GidTable {
        let mut table = GidTable::default();
        let slots: &[usize] = match (self.link_layer, moved) {
            (LinkLayer::InfiniBand, _) => &[0],
            (LinkLayer::Roce, false) => &[0, 1, 2, 3],
            (LinkLayer::Roce, true) => &[4, 5, 3, 6],
        };
        let first = match (self.link_layer, moved) {
            (LinkLayer::InfiniBand, true) => self.site_local(),
            _ => self.link_local(),
        };
        for (nth, &slot) in slots.iter().enumerate() {
            table[slot] = Some(GidEntry {
                gid: [first, self.ipv4()][nth / 2],
                roce_v2: nth % 2 == 1,
            });
        }
        table
    }

    /// Whether a packet sent along `path` arrives at this port.
    pub fn is_end_of(self, path: &Path) -> bool {
        let is_link_local = path.gid == self.link_local();
        match self.link_layer {
            LinkLayer::InfiniBand => {
                path.lid == self.lid()
                    && (!path.global || is_link_local || path.gid == self.site_local())
            }
            LinkLayer::Roce => is_link_local || path.gid == self.ipv4(),
        }
    }

    /// The usual path to this port.
    pub fn path(self) -> Path {
        let global = self.link_layer == LinkLayer::Roce;
        let gid = if global {
            self.link_local()
        } else {
            Gid::default()
        };
        Path {
            lid: self.lid(),
            global,
            gid,
            hop_limit: u8::from(global),
            ..Path::default()
        }
    }
}

/// The route to a port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Path {
    pub gid: Gid,
    pub flow_label: u32,
    pub lid: u16,
    pub global: bool,
    pub source_gid_index: u8,
    pub service_level: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

impl Path {
    /// The 48-byte address vector as an address handle holds it: no key, QP or long-form bit.
    pub fn address_vector(&self, link_layer: LinkLayer) -> [u8; 48] {
        let mut vector = [0; 48];
        let grh = self.global && link_layer == LinkLayer::InfiniBand;
        let route = u32::from(self.source_gid_index) << 20 | self.flow_label;
        put(&mut vector, 14, &self.lid.to_be_bytes());
        put(&mut vector, 26, &[self.traffic_class, self.hop_limit]);
        put(
            &mut vector,
            28,
            &(route | if grh { HAS_GRH } else { 0 }).to_be_bytes(),
        );
        put(&mut vector, 32, &self.gid);
        vector
    }

    /// What a UD receiver finds ahead of a payload of `length` bytes.
    pub fn route_header(&self, source: GidEntry, length: u32) -> [u8; GRH_BYTES] {
        const TRANSPORT_HEADERS_AND_CRC: u32 = 24;
        const UDP: u8 = 17;
        const IB_TRANSPORT: u8 = 0x1b;
        let (source_gid, over_udp) = (source.gid, source.roce_v2);
        let length =
            length.next_multiple_of(4) + TRANSPORT_HEADERS_AND_CRC + 8 * u32::from(over_udp);
        let mut header = [0; GRH_BYTES];
        if over_udp && self.is_ipv4() {
            // An IPv4 header takes the last 20 bytes. libibverbs recognises it by its checksum.
            let ip = &mut header[20..];
            put(ip, 0, &[0x45, self.traffic_class]);
            put(ip, 2, &(length as u16 + 20).to_be_bytes());
            put(ip, 6, &[0x40, 0, self.hop_limit, UDP]);
            put(ip, 12, &source_gid[12..]);
            put(ip, 16, &self.gid[12..]);
            let sum: u32 = (0..10).map(|word| u32::from(be16(ip, 2 * word))).sum();
            let sum = (sum & 0xffff) + (sum >> 16);
            put(ip, 10, &(!((sum + (sum >> 16)) as u16)).to_be_bytes());
        } else {
            let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label;
            put(&mut header, 0, &first.to_be_bytes());
            put(&mut header, 4, &(length as u16).to_be_bytes());
            put(
                &mut header,
                6,
                &[if over_udp { UDP } else { IB_TRANSPORT }, self.hop_limit],
            );
            put(&mut header, 8, &source_gid);
            put(&mut header, 24, &self.gid);
        }
        header
    }

    pub fn is_ipv4(&self) -> bool {
        u128::from_be_bytes(self.gid) >> 32 == 0xffff
    }
}

/// The destination named in a UD or DC WQE.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Datagram {
    pub path: Path,
    pub qpn: u32,
    pub qkey: u32,
    /// It takes the place of the Q_Key.
    pub dc_key: u64,
}

impl Datagram {
    /// The size of the address vector that starts with these 16 bytes.
    pub fn vector_bytes(first: &[u8]) -> usize {
        if be32(first, 8) & LONG_FORM == 0 {
            16
        } else {
            48
        }
    }

    pub fn decode(vector: &[u8], link_layer: LinkLayer) -> Self {
        let mut path = match link_layer {
            LinkLayer::InfiniBand => Path {
                lid: be16(vector, 14),
                service_level: vector[12] & 0xf,
                ..Path::default()
            },
            LinkLayer::Roce => Path {
                global: true,
                ..Path::default()
            },
        };
        if vector.len() == 48 {
            let route = be32(vector, 28);
            path.global |= route & HAS_GRH != 0;
            path.source_gid_index = (route >> 20) as u8;
            path.flow_label = route & 0xf_ffff;
            path.traffic_class = vector[26];
            path.hop_limit = vector[27];
            path.gid = array(vector, 32);
        }
        Self {
            path,
            qpn: be32(vector, 8) & MASK_24,
            qkey: be32(vector, 0),
            dc_key: be64(vector, 0),
        }
    }
}
