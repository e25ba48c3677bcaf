//! Owners of librdmacm, its event channels and its ids.

use core::ffi::{CStr, c_int};
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::AtomicPtr;
use core::time::Duration;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::string::{String, ToString};
use std::sync::Arc;
use std::time::Instant;
use std::vec::Vec;

use crate::verbs::error::{Error, status};
use crate::verbs::{handle, sys};

/// librdmacm.
fn api() -> Result<&'static sys::Cm, Error> {
    static CM: AtomicPtr<sys::Cm> = AtomicPtr::new(null_mut());
    // Loaded first, libmlx5 is a provider by the time that librdmacm lists the devices.
    handle::api()?;
    // SAFETY: the bindings were generated from this library's headers, and its ABI is stable.
    let loaded = handle::load_once(&CM, || unsafe { sys::Cm::new("librdmacm.so.1") });
    loaded.map_err(|error| match error {
        Error::LibraryMissing(cause) => Error::NoConnectionManager(cause),
        other => other,
    })
}

/// The addresses of a host, IPv4 first: that is what a wildcard listener usually has.
pub(super) fn look_up(host: impl ToSocketAddrs) -> Result<Vec<SocketAddr>, Error> {
    let failed = |error| Error::Call {
        call: "looking up the host",
        error,
    };
    let mut addresses: Vec<_> = host.to_socket_addrs().map_err(failed)?.collect();
    if addresses.is_empty() {
        return Err(failed(io::ErrorKind::NotFound.into()));
    }
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}

/// An IP address as C has it.
#[repr(C)]
pub(super) union RawAddress {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl RawAddress {
    pub fn new(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(address) => Self {
                v4: libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr {
                        s_addr: address.ip().to_bits().to_be(),
                    },
                    sin_zero: [0; 8],
                },
            },
            SocketAddr::V6(address) => Self {
                v6: libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: address.flowinfo(),
                    sin6_addr: libc::in6_addr {
                        s6_addr: address.ip().octets(),
                    },
                    sin6_scope_id: address.scope_id(),
                },
            },
        }
    }

    pub fn as_raw(&mut self) -> *mut sys::sockaddr {
        core::ptr::from_mut(self).cast()
    }
}

fn decode(raw: libc::sockaddr_in6) -> SocketAddr {
    let port = u16::from_be(raw.sin6_port);
    if c_int::from(raw.sin6_family) == libc::AF_INET6 {
        return SocketAddrV6::new(raw.sin6_addr.s6_addr.into(), port, 0, raw.sin6_scope_id).into();
    }
    // A `sockaddr_in` has its address where this has its flow label.
    (Ipv4Addr::from(raw.sin6_flowinfo.to_ne_bytes()), port).into()
}

/// When a wait ends. One too far off to count never does.
#[derive(Clone, Copy)]
pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    /// This, or `most` from now if that is sooner.
    pub fn within(self, most: Duration) -> Self {
        let soon = Instant::now() + most;
        Self(Some(self.0.map_or(soon, |end| end.min(soon))))
    }

    pub fn has_passed(self) -> bool {
        self.milliseconds() == 0
    }

    /// What is left, as `poll` takes it.
    fn milliseconds(self) -> c_int {
        self.0.map_or(-1, |end| {
            let left = end.saturating_duration_since(Instant::now());
            (left.as_nanos().div_ceil(1_000_000).try_into()).unwrap_or(c_int::MAX)
        })
    }
}

/// A copy of an `rdma_cm_event`, which has been acknowledged.
pub(super) struct Event {
    pub kind: sys::rdma_cm_event_type,
    pub status: c_int,
    pub private_data: Vec<u8>,
    /// How many READs the peer has in flight at once.
    pub responder_resources: u8,
    /// How many READs the peer answers at once.
    pub initiator_depth: u8,
    /// The new id of a connection request.
    pub caller: Option<Id>,
}

/// An `rdma_event_channel` whose reads never block.
pub(super) struct Channel {
    api: &'static sys::Cm,
    raw: NonNull<sys::rdma_event_channel>,
}

// SAFETY: a channel is only a descriptor.
unsafe impl Send for Channel {}
// SAFETY: librdmacm lets any number of threads read events.
unsafe impl Sync for Channel {}

impl Channel {
    pub fn open() -> Result<Arc<Self>, Error> {
        let api = api()?;
        // SAFETY: it takes no arguments.
        let raw = NonNull::new(unsafe { api.rdma_create_event_channel() }).ok_or_else(|| {
            let error = Error::last("rdma_create_event_channel");
            match error.errno() {
                Some(libc::ENODEV | libc::ENOENT | libc::ENOSYS | libc::EACCES) => {
                    Error::NoConnectionManager(error.to_string())
                }
                _ => error,
            }
        })?;
        let channel = Self { api, raw };
        // SAFETY: the call takes only numbers.
        let code = unsafe { libc::fcntl(channel.fd(), libc::F_SETFL, libc::O_NONBLOCK) };
        status("fcntl", code).map(|()| Arc::new(channel))
    }

    fn fd(&self) -> c_int {
        // SAFETY: the channel is live, and its descriptor never changes.
        unsafe { self.raw.as_ref() }.fd
    }

    /// The next event, or none if the channel is still empty at `deadline`.
    pub fn next(self: &Arc<Self>, deadline: Deadline) -> Result<Option<Event>, Error> {
        loop {
            let mut event = null_mut();
            // SAFETY: the channel is live, and `event` is writable.
            if unsafe { self.api.rdma_get_cm_event(self.raw.as_ptr(), &mut event) } == 0 {
                // SAFETY: this channel has just given it.
                return Ok(Some(unsafe { self.acknowledge(event) }));
            }
            let error = Error::last("rdma_get_cm_event");
            if !matches!(error.errno(), Some(libc::EAGAIN | libc::EINTR)) {
                return Err(error);
            }
            let mut readable = libc::pollfd {
                fd: self.fd(),
                events: libc::POLLIN,
                revents: 0,
            };
            match deadline.milliseconds() {
                0 => return Ok(None),
                // SAFETY: the entry is writable. After a signal the loop goes round again.
                left => unsafe { libc::poll(&mut readable, 1, left) },
            };
        }
    }

    /// # Safety
    /// `raw` is an event of this channel, and is not used again.
    unsafe fn acknowledge(self: &Arc<Self>, raw: *mut sys::rdma_cm_event) -> Event {
        // SAFETY: an event and its private data last until it is acknowledged. Every id here is in
        // RDMA_PS_TCP, whose events have `conn`. The id of a request is new, and ours to destroy.
        unsafe {
            let (event, said) = (&*raw, &(*raw).param.conn);
            let is_request = event.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST;
            let copy = Event {
                kind: event.event,
                status: event.status,
                private_data: match said.private_data.cast::<u8>() {
                    data if data.is_null() => Vec::new(),
                    data => core::slice::from_raw_parts(data, said.private_data_len.into()).into(),
                },
                responder_resources: said.responder_resources,
                initiator_depth: said.initiator_depth,
                caller: is_request.then(|| Id {
                    raw: event.id,
                    channel: self.clone(),
                }),
            };
            self.api.rdma_ack_cm_event(raw);
            copy
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until this drops.
        unsafe { BorrowedFd::borrow_raw(self.fd()) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: each id holds its channel, so none is left.
        unsafe { self.api.rdma_destroy_event_channel(self.raw.as_ptr()) }
    }
}

/// The port that an id is bound to.
#[derive(Clone, Debug)]
pub(super) struct Attachment {
    pub device: String,
    pub port: u8,
    pub is_iwarp: bool,
    /// The path's MTU in bytes. iWARP has no path.
    pub mtu: Option<u32>,
}

/// An `rdma_cm_id` in `RDMA_PS_TCP`, with no QP of librdmacm's.
pub(super) struct Id {
    raw: *mut sys::rdma_cm_id,
    channel: Arc<Channel>,
}

// SAFETY: an id is tied to no thread.
unsafe impl Send for Id {}
// SAFETY: a shared id is only read. Reading an event writes to an id only while it resolves, and
// its one owner does both.
unsafe impl Sync for Id {}

impl Id {
    pub fn new(channel: &Arc<Channel>) -> Result<Self, Error> {
        let (mut raw, channel) = (null_mut(), channel.clone());
        // SAFETY: the channel is live, and `raw` is writable.
        let code = unsafe {
            let space = sys::RDMA_PS_TCP;
            (channel.api).rdma_create_id(channel.raw.as_ptr(), &mut raw, null_mut(), space)
        };
        status("rdma_create_id", code).map(|()| Self { raw, channel })
    }

    /// Checks `call`, which is given the library and the live id.
    pub fn call(
        &mut self,
        name: &'static str,
        call: impl FnOnce(&sys::Cm, *mut sys::rdma_cm_id) -> c_int,
    ) -> Result<(), Error> {
        status(name, call(self.channel.api, self.raw))
    }

    /// Has its events come from `channel`.
    pub fn migrate(&mut self, channel: &Arc<Channel>) -> Result<(), Error> {
        // SAFETY: both are live, and every event that has been read is acknowledged.
        self.call("rdma_migrate_id", |api, id| unsafe {
            api.rdma_migrate_id(id, channel.raw.as_ptr())
        })?;
        self.channel = channel.clone();
        Ok(())
    }

    /// Its own address, and its peer's.
    pub fn addresses(&self) -> [SocketAddr; 2] {
        // SAFETY: the id is live. librdmacm zeroes it, and any bytes are a `sockaddr_in6`.
        unsafe {
            let both = &(*self.raw).route.addr;
            let own = &raw const both.__bindgen_anon_1.src_sin6;
            let peer = &raw const both.__bindgen_anon_2.dst_sin6;
            [own, peer].map(|raw| decode(raw.cast::<libc::sockaddr_in6>().read()))
        }
    }

    /// None until an address has been resolved.
    pub fn attachment(&self) -> Option<Attachment> {
        // SAFETY: the id is live, and keeps its path and its device, whose name is terminated.
        unsafe {
            let id = &*self.raw;
            let device = id.verbs.as_ref()?.device.as_ref()?;
            let name = CStr::from_ptr(device.name.as_ptr());
            Some(Attachment {
                device: name.to_string_lossy().into(),
                port: id.port_num,
                is_iwarp: device.transport_type == sys::IBV_TRANSPORT_IWARP,
                mtu: (id.route.path_rec.as_ref()).map(|path| 128 << path.mtu.clamp(1, 5)),
            })
        }
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: the id is ours. Its events are all acknowledged, so this waits for none.
        unsafe { self.channel.api.rdma_destroy_id(self.raw) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_of_either_family_survives_its_c_form() {
        for text in ["192.0.2.7:7471", "[fe80::1:2%3]:258"] {
            let address: SocketAddr = text.parse().unwrap();
            // SAFETY: zeros are a `sockaddr_in6`, and the copy takes only what the family has.
            let raw = unsafe {
                let mut raw: libc::sockaddr_in6 = core::mem::zeroed();
                let mut from = RawAddress::new(address);
                let length = if address.is_ipv4() { 16 } else { 28 };
                (core::ptr::from_mut(&mut raw).cast::<u8>())
                    .copy_from(from.as_raw().cast(), length);
                raw
            };
            assert_eq!(decode(raw), address);
        }
    }
}
