//! The kernel's connection manager, behind `/dev/infiniband/rdma_cm`.
//!
//! A port is an abstract Unix socket of the fabric, and so is a connection. A program's event channel
//! is an epoll descriptor over its sockets, so it can be polled and the sim needs no thread for it.

mod address;
mod commands;
mod connection;
mod ports;

pub(super) use commands::Request;

use super::abi;
use super::host::Node;
use crate::Profile;
use crate::error::{Error, Result};
use crate::fabric::socket::Socket;
use crate::wire::address::Port;
use connection::{Handshake, Stage};
use rustix::event::{EventfdFlags, epoll, eventfd};
use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::thread::{self, ThreadId};
use std::time::Duration;

/// The pause before a destruction that waits for a reader is tried again.
pub(super) const RETRY: Duration = Duration::from_millis(1);

/// `enum rdma_cm_event_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Happening {
    AddressResolved = 0,
    AddressError = 1,
    RouteResolved = 2,
    ConnectRequest = 4,
    ConnectResponse = 5,
    Unreachable = 7,
    Rejected = 8,
    Established = 9,
    Disconnected = 10,
}

struct Event {
    what: Happening,
    /// The id that must acknowledge it.
    owner: u32,
    /// The id that it is about. For a connection request, that is a new one.
    subject: u32,
    status: i32,
    parameters: abi::rdma_ucm_conn_param,
}

struct Channel {
    /// A copy of the program's descriptor.
    epoll: OwnedFd,
    /// Readable while `events` has any.
    pending: OwnedFd,
    events: VecDeque<Event>,
    /// The thread that last asked for an event.
    reader: Option<ThreadId>,
    /// How much longer, in all, destroying an id may wait for the reader.
    patience: Duration,
}

impl Channel {
    fn watch(&self, file: impl AsFd) -> Result<()> {
        let key = epoll::EventData::new_u64(0);
        epoll::add(&self.epoll, file, key, epoll::EventFlags::IN)
            .map_err(|error| Error::os("watch a socket", error))
    }

    fn show_pending(&self) {
        let _ = match self.events.is_empty() {
            true => rustix::io::read(&self.pending, &mut [0; 8]),
            false => rustix::io::write(&self.pending, &1_u64.to_ne_bytes()),
        };
    }
}

/// An `rdma_cm_id`.
struct Id {
    channel: RawFd,
    /// What the program knows it by.
    user_handle: u64,
    port_space: u16,
    stage: Stage,
    /// It has a device, which a wildcard or loopback address alone does not give it.
    has_device: bool,
    source: Option<SocketAddr>,
    destination: Option<SocketAddr>,
    /// `RDMA_OPTION_ID_AFONLY`, if the program has set it.
    one_family: Option<bool>,
    /// These keep its port, and take its callers.
    ports: Vec<Socket>,
    connection: Option<Socket>,
    /// What each side has said, ours first.
    said: [Handshake; 2],
    timeout: u8,
    events_read: u32,
}

impl Id {
    fn new(channel: RawFd, user_handle: u64, port_space: u16) -> Self {
        Self {
            channel,
            user_handle,
            port_space,
            stage: Stage::Idle,
            has_device: false,
            source: None,
            destination: None,
            one_family: None,
            ports: Vec::new(),
            connection: None,
            said: [Handshake::new(port_space), Handshake::default()],
            timeout: 19,
            events_read: 0,
        }
    }

    fn is_datagram(&self) -> bool {
        matches!(
            self.port_space.into(),
            abi::RDMA_PS_UDP | abi::RDMA_PS_IPOIB
        )
    }

    /// The sockets on which it expects to hear something.
    fn watched(&self) -> &[Socket] {
        match self.stage {
            Stage::Listening => &self.ports,
            // Until the program accepts, it has no handle to be told by.
            Stage::Asked => &[],
            _ => self.connection.as_slice(),
        }
    }
}

/// A process's event channels and ids. They all use its first device.
pub(super) struct Manager {
    fabric: String,
    node: Node,
    profile: Profile,
    port: Port,
    channels: BTreeMap<RawFd, Channel>,
    ids: BTreeMap<u32, Id>,
    last_id: u32,
}

impl Manager {
    pub fn new(fabric: String, node: Node) -> Self {
        let profile = node.sim.lock().engine.shared.config.profile;
        let port = Port {
            link_layer: profile.link_layer,
            device: node.device,
        };
        Self {
            fabric,
            node,
            profile,
            port,
            channels: BTreeMap::new(),
            ids: BTreeMap::new(),
            last_id: 0,
        }
    }

    /// Gives the program's descriptor for a new event channel.
    pub fn open(&mut self) -> Result<RawFd> {
        let failed = |error| Error::os("create an event channel", error);
        let theirs = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        let channel = Channel {
            epoll: rustix::io::fcntl_dupfd_cloexec(&theirs, 0).map_err(failed)?,
            pending: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(failed)?,
            events: VecDeque::new(),
            reader: None,
            patience: Duration::from_secs(1),
        };
        channel.watch(&channel.pending)?;
        let fd = theirs.into_raw_fd();
        self.close(fd);
        self.channels.insert(fd, channel);
        Ok(fd)
    }

    pub fn has(&self, fd: RawFd) -> bool {
        self.channels.contains_key(&fd)
    }

    pub fn close(&mut self, fd: RawFd) {
        self.channels.remove(&fd);
        self.ids.retain(|_, id| id.channel != fd);
    }

    fn add(&mut self, id: Id) -> u32 {
        self.last_id += 1;
        self.ids.insert(self.last_id, id);
        self.last_id
    }

    fn id(&mut self, number: u32) -> Result<&mut Id> {
        let missing = || Error::new(libc::ENOENT, format!("there is no rdma_cm id {number}"));
        self.ids.get_mut(&number).ok_or_else(missing)
    }

    /// Starts or stops watching the sockets of an id.
    fn watch(&self, number: u32, wanted: bool) -> Result<()> {
        let id = &self.ids[&number];
        let Some(channel) = self.channels.get(&id.channel) else {
            return Ok(());
        };
        id.watched().iter().try_for_each(|socket| match wanted {
            true => channel.watch(socket),
            false => epoll::delete(&channel.epoll, socket)
                .map_err(|error| Error::os("drop a socket", error)),
        })
    }

    fn post(&mut self, event: Event) {
        if let Some(channel) = self.channels.get_mut(&self.ids[&event.owner].channel) {
            channel.events.push_back(event);
            channel.show_pending();
        }
    }

    fn tell(
        &mut self,
        number: u32,
        what: Happening,
        status: i32,
        parameters: abi::rdma_ucm_conn_param,
    ) {
        self.post(Event {
            what,
            owner: number,
            subject: number,
            status,
            parameters,
        });
    }

    /// Whether to hold back an id's destruction, so that another thread can read its events.
    /// rping polls, then reads, and hangs if the event goes in between, as it can in the kernel.
    fn spares_reader(&mut self, number: u32) -> bool {
        let fd = self.ids[&number].channel;
        self.collect(fd);
        self.channels.get_mut(&fd).is_some_and(|channel| {
            let waits = channel
                .reader
                .is_some_and(|it| it != thread::current().id())
                && channel.events.iter().any(|event| event.owner == number)
                && !channel.patience.is_zero();
            if waits {
                channel.patience = channel.patience.saturating_sub(RETRY);
            }
            waits
        })
    }

    /// Takes the events of an id that the program has not read.
    fn withdraw(&mut self, number: u32) -> VecDeque<Event> {
        let Some(channel) = self.channels.get_mut(&self.ids[&number].channel) else {
            return VecDeque::new();
        };
        let (its, others) = (channel.events.drain(..)).partition(|event| event.owner == number);
        channel.events = others;
        channel.show_pending();
        its
    }
}

/// Waits until a channel may have an event, unless the program has made it non-blocking.
pub(super) fn wait(fd: RawFd) -> std::result::Result<(), i32> {
    // SAFETY: the program is writing to this descriptor, so it is open.
    let flags = rustix::fs::fcntl_getfl(unsafe { BorrowedFd::borrow_raw(fd) });
    if flags.map_or(true, |flags| flags.contains(rustix::fs::OFlags::NONBLOCK)) {
        return Err(libc::EAGAIN);
    }
    let mut readable = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: the entry is writable. This is libc's `poll`, so that the thread can be cancelled.
    // As in the kernel, a signal does not end the wait.
    unsafe { libc::poll(&mut readable, 1, -1) };
    Ok(())
}
