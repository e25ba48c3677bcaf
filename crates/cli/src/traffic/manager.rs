//! Connecting a test's QPs through rdma_cm: with `-R`, and always on iWARP.

use super::driver::Setting;
use super::link::{Link, NAP, OUT_OF_TURN};
use super::message::Message;
use anyhow::{Context, Result, bail, ensure};
use ringbell::verbs::cm::{Connection, Listener};
use ringbell::verbs::{Device, Doorbell, Path, QueuePair, RC};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(20);

pub type Qp = QueuePair<RC, Rc<Doorbell>>;

/// Every address of this machine but IPv6's link-local ones, which need a scope.
fn interface_addresses() -> Result<Vec<IpAddr>> {
    let mut first = std::ptr::null_mut();
    // SAFETY: the list is read before it is freed, and each address is as long as its family says.
    unsafe {
        let listed = libc::getifaddrs(&mut first) == 0;
        ensure!(listed, "getifaddrs: {}", std::io::Error::last_os_error());
        let ip = |raw: *mut libc::sockaddr| match i32::from(raw.as_ref()?.sa_family) {
            libc::AF_INET => {
                let bytes = (*raw.cast::<libc::sockaddr_in>()).sin_addr.s_addr;
                Some(bytes.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                let ip = Ipv6Addr::from((*raw.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr);
                (!ip.is_unicast_link_local()).then_some(ip.into())
            }
            _ => None,
        };
        let entries = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let all = entries.filter_map(|entry| ip(entry.ifa_addr)).collect();
        libc::freeifaddrs(first);
        Ok(all)
    }
}

/// An IP address of the device's port, which may be on another network than the link is.
fn own_address(device: &Device) -> Result<IpAddr> {
    let mut candidates = interface_addresses()?;
    candidates.sort_by_key(|ip| (ip.is_loopback(), ip.is_ipv6()));
    let mut first_failure = None;
    for ip in candidates {
        let route = Connection::start_resolve((ip, 0), Some(ip), &Path::default())
            .and_then(|mut route| route.wait_route(PATIENCE).and(route.device_options()));
        match route {
            Ok(it)
                if it.name.as_deref() == Some(device.name()) && it.port == device.port().number =>
            {
                return Ok(ip);
            }
            other => first_failure = first_failure.or(other.err()),
        }
    }
    let name = device.name();
    let text = format!("rdma_cm finds no IP address on {name}, whose network interface needs one");
    first_failure
        .map_or(Ok(None), Err)
        .context(text.clone())?
        .context(text)
}

/// Repeats a wait until it has something, and looks for Ctrl-C and the peer's failure meanwhile.
fn until<T>(link: &Link, mut wait: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = wait()? {
            return Ok(value);
        }
        ensure!(link.within(Duration::ZERO)?.is_none(), OUT_OF_TURN);
        ensure!(
            start.elapsed() < PATIENCE,
            "rdma_cm made no connection in {PATIENCE:?}"
        );
    }
}

fn establish(link: &Link, connection: &mut Connection, qp: &mut Qp) -> Result<()> {
    until(link, || {
        Ok(connection.wait_established(qp, NAP)?.then_some(()))
    })
}

/// The server's side. It rejects any caller that lacks the ticket, which only the link carries.
pub fn accept(setting: Setting, link: &Link, qps: &mut [Qp]) -> Result<Vec<Connection>> {
    // The client's route gives both directions their traffic class.
    let path = Path {
        traffic_class: 0,
        ..setting.tuning.path
    };
    let listener = Listener::bind_with((own_address(setting.device)?, 0), &path)?;
    let (address, ticket) = (listener.local_addr(), RandomState::new().hash_one(0));
    link.send(&Message::Listening { address, ticket })?;
    let is_ours = |caller: &Connection| caller.private_data().starts_with(&ticket.to_be_bytes());
    let one = |qp: &mut Qp| {
        let mut client = until(link, || Ok(listener.wait_request(NAP)?.filter(is_ours)))?;
        client.start_accept(qp, &[])?;
        establish(link, &mut client, qp).map(|()| client)
    };
    let connections = qps.iter_mut().map(one).collect::<Result<_>>()?;
    link.send(&Message::Ready).map(|()| connections)
}

/// The client's side, which connects the QPs in order.
pub fn connect(setting: Setting, link: &Link, qps: &mut [Qp]) -> Result<Vec<Connection>> {
    let source = Some(own_address(setting.device)?);
    let Message::Listening { address, ticket } = link.receive()? else {
        bail!(OUT_OF_TURN)
    };
    let one = |qp: &mut Qp| {
        let mut server = Connection::start_resolve(address, source, &setting.tuning.path)?;
        until(link, || Ok(server.wait_route(NAP)?.then_some(())))?;
        server.connect(qp, &ticket.to_be_bytes(), PATIENCE)?;
        Ok(server)
    };
    let connections = qps.iter_mut().map(one).collect::<Result<_>>();
    let connections = connections.context("cannot connect through rdma_cm")?;
    // Only now may either side speak again.
    link.expect(&Message::Ready).map(|()| connections)
}
