//! A client's first step: from an IP address to a device and a path.

use core::ptr::null_mut;
use core::time::Duration;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::vec::Vec;

use super::connection::{Connection, Stage};
use super::id::{Deadline, Id, RawAddress, look_up};
use crate::verbs::connect_error::ConnectError;
use crate::verbs::error::{Error, ensure_match};
use crate::verbs::path::Path;
use crate::verbs::sys;

/// How long the kernel tries each half. ARP gives up after three seconds.
const RESOLVE_MILLISECONDS: i32 = 5000;

/// Refuses the fields that rdma_cm takes from the route.
pub(super) fn check_path(path: &Path) -> Result<(), Error> {
    let setting = match (path.service_level, path.hop_limit) {
        (1.., _) => "service_level",
        (_, hops) if hops != 0 && hops != Path::default().hop_limit => "hop_limit",
        _ => return path.check_retries(),
    };
    let because = "rdma_cm takes it from the route, so leave it at its default";
    Err(Error::NoEffect { setting, because })
}

impl Connection {
    /// Finds the device and the route to a server, such as `"storage:7471"`. The timeout does not
    /// cover looking up a host name.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve(server: impl ToSocketAddrs, timeout: Duration) -> Result<Self, Error> {
        let mut this = Self::start_resolve(server, None, &Path::default())?;
        match this.wait_route(timeout)? {
            true => Ok(this),
            false => Err(this.time_out()),
        }
    }

    /// Starts looking for a route to each address of `server` in turn, IPv4 first. This blocks only
    /// to look up a host name.
    ///
    /// `source` is the local address, and so the NIC, to use in place of the routing table's. The QP
    /// gets the traffic class, timeout and retries of `path`. The route sets its other fields, which
    /// must be at their defaults.
    pub fn start_resolve(
        server: impl ToSocketAddrs,
        source: Option<IpAddr>,
        path: &Path,
    ) -> Result<Self, Error> {
        check_path(path)?;
        let suits = |to: &SocketAddr| source.is_none_or(|from| from.is_ipv6() == to.is_ipv6());
        let untried: Vec<_> = look_up(server)?.into_iter().rev().filter(suits).collect();
        ensure_match(
            !untried.is_empty(),
            "the server has no address of the source's family, IPv4 or IPv6",
        )?;
        let first = untried[untried.len() - 1];
        let mut this = Self::new(first, Stage::Resolving { source, untried }, *path)?;
        this.resolve_next(0)?;
        Ok(this)
    }

    /// Says whether the route is known, waiting up to `timeout` for it.
    pub fn wait_route(&mut self, timeout: Duration) -> Result<bool, Error> {
        let deadline = Deadline::after(timeout);
        while matches!(self.stage, Stage::Resolving { .. }) {
            let Some(event) = self.channel.next(deadline)? else {
                return Ok(false);
            };
            let id = self.id()?;
            match event.kind {
                sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
                    // SAFETY: the id is live.
                    let started = id.call("rdma_resolve_route", |api, id| unsafe {
                        api.rdma_resolve_route(id, RESOLVE_MILLISECONDS)
                    });
                    started
                        .or_else(|error| self.resolve_next(error.errno().unwrap_or(libc::EIO)))?;
                }
                sys::RDMA_CM_EVENT_ROUTE_RESOLVED => {
                    (self.local, self.attachment) = (Some(id.addresses()[0]), id.attachment());
                    self.stage = Stage::Routed;
                }
                sys::RDMA_CM_EVENT_ADDR_CHANGE => {}
                // librdmacm's own failures are -1, with no `errno`.
                _ if event.status < -1 => self.resolve_next(-event.status)?,
                _ => self.resolve_next(libc::ENODEV)?,
            }
        }
        self.attachment().map(|_| true)
    }

    /// Starts on the next address. With none left it fails with the last one's `errno`.
    fn resolve_next(&mut self, mut errno: i32) -> Result<(), Error> {
        while let Stage::Resolving { source, untried } = &mut self.stage
            && let Some(server) = untried.pop()
        {
            let source = *source;
            (self.peer, self.id) = (server, None);
            match self.resolve_address(source) {
                Ok(id) => {
                    self.id = Some(id);
                    return Ok(());
                }
                Err(error) => errno = error.errno().unwrap_or(libc::EIO),
            }
        }
        Err(self.fail(ConnectError::NoRoute(errno)))
    }

    fn resolve_address(&self, source: Option<IpAddr>) -> Result<Id, Error> {
        let mut id = Id::new(&self.channel)?;
        // Left unset, it is the port's `default_roce_tos`.
        if let mut class @ 1.. = self.path.traffic_class {
            // `RDMA_OPTION_ID` and `RDMA_OPTION_ID_TOS`.
            let (level, option) = (0, 0);
            // SAFETY: the id is live, and the value is as long as stated.
            id.call("rdma_set_option", |api, id| unsafe {
                api.rdma_set_option(id, level, option, (&raw mut class).cast(), 1)
            })?;
        }
        let mut from = source.map(|ip| RawAddress::new((ip, 0).into()));
        let mut to = RawAddress::new(self.peer);
        let from = from.as_mut().map_or(null_mut(), RawAddress::as_raw);
        // SAFETY: the id is live, and each address is null or as long as its family says.
        id.call("rdma_resolve_addr", |api, id| unsafe {
            api.rdma_resolve_addr(id, from, to.as_raw(), RESOLVE_MILLISECONDS)
        })?;
        Ok(id)
    }
}
