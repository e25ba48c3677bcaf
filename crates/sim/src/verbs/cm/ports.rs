//! Binding and listening. A port is a socket of the fabric for each address family that it serves.

use super::connection::{Stage, random};
use super::{Id, Manager, address};
use crate::error::{Error, Result};
use crate::fabric::socket::Socket;
use rustix::io::Errno;
use std::net::SocketAddr;

/// The fabric's name for a port. Its engines have the numbers below.
pub(super) fn slot(port_space: u16, ipv6: bool, port: u16) -> u32 {
    1 << 31 | u32::from(ipv6) << 30 | u32::from(port_space & 0x3fff) << 16 | u32::from(port)
}

impl Id {
    /// Whether at `address` it leaves the other family's port to others.
    fn keeps_to_family(&self, address: SocketAddr) -> bool {
        let is_set = |path| std::fs::read(path).is_ok_and(|text| text.starts_with(b"1"));
        let usual = || address.is_ipv4() || is_set("/proc/sys/net/ipv6/bindv6only");
        self.one_family.unwrap_or_else(usual)
    }

    /// The sockets of `address`, its own family's first.
    fn claim(&self, fabric: &str, address: SocketAddr) -> rustix::io::Result<Vec<Socket>> {
        let families = [address.is_ipv6(), !address.is_ipv6()].into_iter();
        let count = if self.keeps_to_family(address) { 1 } else { 2 };
        let bind = |ipv6| Socket::bind(fabric, slot(self.port_space, ipv6, address.port()));
        families.take(count).map(bind).collect()
    }
}

impl Manager {
    pub(super) fn bind(&mut self, number: u32, mut wanted: SocketAddr) -> Result<()> {
        const EPHEMERAL: std::ops::Range<u16> = 32768..61000;
        let fabric = self.fabric.clone();
        let is_local = address::is_local(wanted.ip(), self.port);
        let id = self.at(number, &[Stage::Idle])?;
        if !is_local {
            return Err(Error::new(
                libc::EADDRNOTAVAIL,
                format!("{wanted} is not of this machine"),
            ));
        }
        let any = EPHEMERAL.cycle().skip(random() as usize % EPHEMERAL.len());
        let mut ports: Box<dyn Iterator<Item = u16>> = match wanted.port() {
            0 => Box::new(any.take(EPHEMERAL.len())),
            chosen => Box::new(std::iter::once(chosen)),
        };
        let claim = |port| match id.claim(&fabric, SocketAddr::new(wanted.ip(), port)) {
            Err(Errno::ADDRINUSE) => None,
            sockets => Some((port, sockets)),
        };
        let is_any = address::is_any(wanted.ip());
        // The kernel says "in use" only of two ids with the same definite address.
        let taken = if is_any {
            Errno::ADDRNOTAVAIL
        } else {
            Errno::ADDRINUSE
        };
        let (port, sockets) = ports.find_map(claim).unwrap_or((0, Err(taken)));
        id.ports = sockets.map_err(|error| Error::os(format_args!("bind {wanted}"), error))?;
        wanted.set_port(port);
        (id.source, id.has_device, id.stage) = (Some(wanted), !is_any, Stage::Bound);
        Ok(())
    }

    /// `RDMA_OPTION_ID_AFONLY`, which may still be set once the id is bound.
    pub(super) fn keep_to_family(&mut self, number: u32, wanted: bool) -> Result<()> {
        let fabric = self.fabric.clone();
        let id = self.at(number, &[Stage::Idle, Stage::Bound])?;
        id.one_family = Some(wanted);
        match id.source {
            Some(_) if wanted => id.ports.truncate(1),
            Some(own) if id.ports.len() == 1 => {
                let other = slot(id.port_space, !own.is_ipv6(), own.port());
                id.ports.extend(Socket::bind(&fabric, other));
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn listen(&mut self, number: u32) -> Result<()> {
        if self.id(number)?.stage == Stage::Idle {
            self.bind(number, ([0; 4], 0).into())?;
        }
        let id = self.at(number, &[Stage::Bound])?;
        (id.ports.iter().try_for_each(Socket::take_callers))
            .map_err(|error| Error::os("listen", error))?;
        id.stage = Stage::Listening;
        self.watch(number, true)
    }
}
