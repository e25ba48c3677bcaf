//! IP addresses: their form in commands, and which are this machine's.

use crate::LinkLayer;
use crate::verbs::abi;
use crate::verbs::ioctl::{bytes_of, from_bytes};
use crate::wire::address::Port;
use crate::wire::{array, be16};
use std::net::{IpAddr, SocketAddr};

/// The kernel keeps a `sockaddr_in` in this type too.
pub(super) type Raw = abi::sockaddr_in6;

fn parse(bytes: &[u8]) -> Option<SocketAddr> {
    let address = match i32::from(u16::from_ne_bytes(array(bytes, 0))) {
        libc::AF_INET => IpAddr::from(array::<4>(bytes, 4)),
        libc::AF_INET6 => IpAddr::from(array::<16>(bytes, 8)),
        _ => return None,
    };
    Some(SocketAddr::new(address, be16(bytes, 2)))
}

pub(super) fn decode(raw: &Raw) -> Option<SocketAddr> {
    parse(bytes_of(raw))
}

pub(super) fn encode(address: Option<SocketAddr>) -> Raw {
    let Some(address) = address else {
        return Raw::default();
    };
    let (family, rest) = match address.ip() {
        IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
        IpAddr::V6(ip) => (libc::AF_INET6, [&[0; 4][..], &ip.octets()].concat()),
    };
    from_bytes(
        &[
            &(family as u16).to_ne_bytes()[..],
            &address.port().to_be_bytes(),
            &rest,
        ]
        .concat(),
    )
}

pub(super) fn is_any(address: IpAddr) -> bool {
    address.is_unspecified() || address.is_loopback()
}

/// A fabric lies within one network namespace, so every peer has one of its addresses. A RoCE
/// port's own counts too, since programs take it from the GID table.
pub(super) fn is_local(address: IpAddr, port: Port) -> bool {
    if port.link_layer == LinkLayer::Roce
        && address.to_canonical() == IpAddr::from(port.ipv4()).to_canonical()
    {
        return true;
    }
    let (mut first, mut found) = (std::ptr::null_mut(), is_any(address));
    // SAFETY: the list is read before it is freed, and each address is as long as its family says.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return found;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let length = match entry.ifa_addr.as_ref().map(|it| i32::from(it.sa_family)) {
                Some(libc::AF_INET) => size_of::<libc::sockaddr_in>(),
                Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>(),
                _ => continue,
            };
            let bytes = std::slice::from_raw_parts(entry.ifa_addr.cast(), length);
            found |= parse(bytes).is_some_and(|it| it.ip() == address);
        }
        libc::freeifaddrs(first);
    }
    found
}
