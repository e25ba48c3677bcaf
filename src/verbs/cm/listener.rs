//! Waiting for clients.

use core::fmt;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use super::connection::Connection;
use super::id::{Channel, Deadline, Id, RawAddress, look_up};
use super::route::check_path;
use crate::verbs::error::Error;
use crate::verbs::path::Path;
use crate::verbs::sys;

/// An rdma_cm port that takes connection requests. Its descriptor is readable when one may wait.
///
/// Dropping it rejects the requests that it has not given out, and leaves the others alone.
#[doc(alias = "rdma_listen")]
pub struct Listener {
    id: Id,
    channel: Arc<Channel>,
    path: Path,
    device_is_gone: AtomicBool,
}

impl Listener {
    /// Listens on the first of `address` that can be bound. A wildcard address listens on every
    /// device, and port 0 takes a free port.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self, Error> {
        Self::bind_with(address, &Path::default())
    }

    /// As [`bind`](Self::bind), where accepted QPs get the timeout and retries of `path`. Each
    /// client's route sets its other fields, which must be at their defaults.
    pub fn bind_with(address: impl ToSocketAddrs, path: &Path) -> Result<Self, Error> {
        check_path(path)?;
        if path.traffic_class != 0 {
            return Err(Error::NoEffect {
                setting: "traffic_class",
                because: "each client's request sets it for both sides",
            });
        }
        let (addresses, channel) = (look_up(address)?, Channel::open()?);
        let mut id = listen(&channel, addresses[0]);
        for &address in &addresses[1..] {
            id = id.or_else(|first| listen(&channel, address).map_err(|_| first));
        }
        Ok(Self {
            id: id?,
            channel,
            path: *path,
            device_is_gone: false.into(),
        })
    }

    /// The address and port that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.id.addresses()[0]
    }

    /// The next request, or none if there is none within `timeout`. [Accept](Connection::accept) or
    /// [reject](Connection::reject) it. Dropping it rejects it too.
    #[doc(alias = "rdma_get_request")]
    pub fn wait_request(&self, timeout: Duration) -> Result<Option<Connection>, Error> {
        let deadline = Deadline::after(timeout);
        while !self.device_is_gone.load(Relaxed) {
            // Another thread may take the one event that says that the device has gone.
            let soon = deadline.within(Duration::from_secs(1));
            let Some(mut event) = self.channel.next(soon)? else {
                if deadline.has_passed() {
                    return Ok(None);
                }
                continue;
            };
            if let Some(id) = event.caller.take() {
                return Connection::requested(id, event, self.path).map(Some);
            }
            let is_removal = event.kind == sys::RDMA_CM_EVENT_DEVICE_REMOVAL;
            self.device_is_gone.fetch_or(is_removal, Relaxed);
        }
        Err(Error::Call {
            call: "listening",
            error: io::Error::from_raw_os_error(libc::ENODEV),
        })
    }
}

fn listen(channel: &Arc<Channel>, address: SocketAddr) -> Result<Id, Error> {
    /// Linux takes this for as many as `net.rdma_ucm.max_backlog` allows.
    const BACKLOG: i32 = 0;
    let (mut id, mut raw) = (Id::new(channel)?, RawAddress::new(address));
    let failed = |error| match error {
        Error::Call { error, .. } => Error::Listen { address, error },
        other => other,
    };
    // SAFETY: the id is live, and the address is as long as its family says.
    let bound = id.call("rdma_bind_addr", |api, id| unsafe {
        api.rdma_bind_addr(id, raw.as_raw())
    });
    bound.map_err(failed)?;
    // SAFETY: the id is live.
    let listening = id.call("rdma_listen", |api, id| unsafe {
        api.rdma_listen(id, BACKLOG)
    });
    listening.map_err(failed)?;
    Ok(id)
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_addr()).finish()
    }
}

static_assertions::assert_impl_all!(Listener: Send, Sync);
