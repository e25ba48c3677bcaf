//! The life of an id: binding, listening, and the handshake of request, reply and ready-to-use.

use super::{Event, Happening, Id, Manager, address};
use crate::error::{Error, Result, require};
use crate::fabric::socket::Socket;
use crate::verbs::abi;
use crate::verbs::ioctl::{Plain, bytes_of, from_bytes};
use crate::wire::MASK_24;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use rustix::process::geteuid;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// The reasons for a rejection, as the InfiniBand connection manager numbers them.
const NOBODY_LISTENS: u32 = 8;
pub(super) const BY_THE_PROGRAM: u32 = 28;

const REQUEST: u32 = 1;
const REPLY: u32 = 2;
const READY_TO_USE: u32 = 3;
const REJECTION: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening,
    AddressKnown,
    RouteKnown,
    /// It has sent a request, and then got the reply.
    Asking,
    Answered,
    /// It has got a request, and then sent the reply.
    Asked,
    Accepting,
    Established,
    Ended,
}

/// One message between two ids.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Handshake {
    kind: u32,
    reason: u32,
    pub first_psn: u32,
    from: address::Raw,
    to: address::Raw,
    pub parameters: abi::rdma_ucm_conn_param,
}

// SAFETY: its fields are `Plain`, and their sizes are multiples of their alignment, 4.
unsafe impl Plain for Handshake {}

fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

impl Handshake {
    pub fn new() -> Self {
        Self {
            first_psn: random() as u32 & MASK_24,
            ..Self::default()
        }
    }

    /// The private data that a message has room for. All of that arrives, padded with zeros.
    fn room(&self) -> u8 {
        match self.kind {
            REQUEST => 56,
            REPLY => 196,
            REJECTION => 148,
            _ => 0,
        }
    }

    /// The parameters from the point of view of the side that gets them.
    fn as_received(&self) -> abi::rdma_ucm_conn_param {
        abi::rdma_ucm_conn_param {
            private_data_len: self.room(),
            responder_resources: self.parameters.initiator_depth,
            initiator_depth: self.parameters.responder_resources,
            ..self.parameters
        }
    }

    fn with(mut self, kind: u32, parameters: abi::rdma_ucm_conn_param) -> Result<Self> {
        (self.kind, self.parameters) = (kind, parameters);
        let (length, room) = (parameters.private_data_len, self.room());
        require!(
            length <= room,
            "{length} bytes of private data do not fit in {room}"
        );
        self.parameters.private_data[length.into()..].fill(0);
        Ok(self)
    }

    /// A peer that has gone shows as the end of its socket.
    fn send(&self, socket: Option<&Socket>) {
        let _ = socket.map(|socket| send(socket, bytes_of(self), SendFlags::NOSIGNAL));
    }

    /// At the end of the socket this gives a message of no kind.
    fn receive(socket: &Socket) -> Option<Self> {
        let mut bytes = [0; size_of::<Self>()];
        match rustix::io::read(socket, &mut bytes) {
            Err(Errno::AGAIN | Errno::INTR) => None,
            Ok(length) if length == bytes.len() => Some(from_bytes(&bytes)),
            _ => Some(Self::default()),
        }
    }
}

/// The fabric's name for a port. Its engines have the numbers below.
fn slot(port_space: u16, port: u16) -> u32 {
    1 << 31 | u32::from(port_space) << 16 | u32::from(port)
}

/// Waits a while for a listener. perftest connects as soon as its server is about to listen, and
/// crashes if it is early, which a fabric's delays and a core for each side make rare.
fn call(fabric: &str, port: u32) -> rustix::io::Result<Socket> {
    const PATIENCE: Duration = Duration::from_secs(1);
    let start = Instant::now();
    loop {
        match Socket::connect(fabric, port, geteuid()) {
            Err(Errno::CONNREFUSED) if start.elapsed() < PATIENCE => {
                sleep(Duration::from_millis(2))
            }
            answer => return answer,
        }
    }
}

impl Manager {
    fn at(&mut self, number: u32, stages: &[Stage]) -> Result<&mut Id> {
        let id = self.id(number)?;
        require!(
            stages.contains(&id.stage),
            "the id is {:?}, and this needs {stages:?}",
            id.stage
        );
        Ok(id)
    }

    pub(super) fn bind(&mut self, number: u32, mut wanted: SocketAddr) -> Result<()> {
        const EPHEMERAL: std::ops::Range<u16> = 32768..61000;
        let fabric = self.fabric.clone();
        let id = self.at(number, &[Stage::Idle])?;
        if !address::is_local(wanted.ip()) {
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
        let claim = |port| match Socket::bind(&fabric, slot(id.port_space, port)) {
            Err(Errno::ADDRINUSE) => None,
            socket => Some((port, socket)),
        };
        let (port, socket) = ports.find_map(claim).unwrap_or((0, Err(Errno::ADDRINUSE)));
        id.port = Some(socket.map_err(|error| Error::os(format_args!("bind {wanted}"), error))?);
        wanted.set_port(port);
        (id.source, id.has_device, id.stage) =
            (Some(wanted), !address::is_any(wanted.ip()), Stage::Bound);
        Ok(())
    }

    pub(super) fn listen(&mut self, number: u32) -> Result<()> {
        if self.id(number)?.stage == Stage::Idle {
            self.bind(number, ([0; 4], 0).into())?;
        }
        let id = self.at(number, &[Stage::Bound])?;
        (id.port.iter().try_for_each(Socket::take_callers))
            .map_err(|error| Error::os("listen", error))?;
        id.stage = Stage::Listening;
        self.watch(number, true)
    }

    pub(super) fn resolve_address(
        &mut self,
        number: u32,
        from: Option<SocketAddr>,
        to: SocketAddr,
    ) -> Result<()> {
        let wildcard = match to {
            SocketAddr::V4(_) => ([0_u8; 4], 0).into(),
            SocketAddr::V6(_) => ([0_u16; 8], 0).into(),
        };
        if self.id(number)?.stage == Stage::Idle {
            self.bind(number, from.unwrap_or(wildcard))?;
        }
        let id = self.at(number, &[Stage::Bound])?;
        if !address::is_local(to.ip()) {
            self.tell(
                number,
                Happening::AddressError,
                -libc::EHOSTUNREACH,
                Default::default(),
            );
            return Ok(());
        }
        if let Some(source) = id.source.as_mut().filter(|it| it.ip().is_unspecified()) {
            source.set_ip(to.ip());
        }
        (id.destination, id.has_device, id.stage) = (Some(to), true, Stage::AddressKnown);
        self.tell(number, Happening::AddressResolved, 0, Default::default());
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, number: u32) -> Result<()> {
        self.at(number, &[Stage::AddressKnown])?.stage = Stage::RouteKnown;
        self.tell(number, Happening::RouteResolved, 0, Default::default());
        Ok(())
    }

    pub(super) fn connect(
        &mut self,
        number: u32,
        parameters: abi::rdma_ucm_conn_param,
    ) -> Result<()> {
        let fabric = self.fabric.clone();
        let id = self.at(number, &[Stage::RouteKnown])?;
        if u32::from(id.port_space) != abi::RDMA_PS_TCP {
            return Err(Error::new(
                libc::EOPNOTSUPP,
                "the sim connects only in RDMA_PS_TCP",
            ));
        }
        id.said[0] = Handshake {
            from: address::encode(id.source),
            to: address::encode(id.destination),
            ..id.said[0].with(REQUEST, parameters)?
        };
        let port = slot(id.port_space, id.destination.map_or(0, |it| it.port()));
        match call(&fabric, port) {
            Ok(socket) => (id.connection, id.stage) = (Some(socket), Stage::Asking),
            Err(Errno::CONNREFUSED | Errno::ACCESS) => {
                id.stage = Stage::Ended;
                self.tell(
                    number,
                    Happening::Rejected,
                    NOBODY_LISTENS as i32,
                    Default::default(),
                );
                return Ok(());
            }
            Err(error) => return Err(Error::os("call the listener", error)),
        }
        id.said[0].send(id.connection.as_ref());
        self.watch(number, true)
    }

    /// Sends the reply. With no parameters, it sends the asker's word that it is ready instead.
    pub(super) fn accept(
        &mut self,
        number: u32,
        user_handle: u64,
        parameters: abi::rdma_ucm_conn_param,
    ) -> Result<()> {
        if parameters.valid == 0 {
            let id = self.at(number, &[Stage::Answered, Stage::Ended])?;
            (id.said[0].with(READY_TO_USE, Default::default())?).send(id.connection.as_ref());
            id.stage = if id.stage == Stage::Ended {
                id.stage
            } else {
                Stage::Established
            };
            return Ok(());
        }
        let id = self.at(number, &[Stage::Asked])?;
        id.said[0] = id.said[0].with(REPLY, parameters)?;
        id.said[0].send(id.connection.as_ref());
        (id.user_handle, id.stage) = (user_handle, Stage::Accepting);
        self.watch(number, true)
    }

    pub(super) fn reject(
        &mut self,
        number: u32,
        reason: u32,
        parameters: abi::rdma_ucm_conn_param,
    ) -> Result<()> {
        let id = self.at(number, &[Stage::Asked, Stage::Answered])?;
        let rejection = id.said[0].with(REJECTION, parameters)?;
        Handshake {
            reason,
            ..rejection
        }
        .send(id.connection.as_ref());
        (id.connection, id.stage) = (None, Stage::Ended);
        Ok(())
    }

    pub(super) fn disconnect(&mut self, number: u32) -> Result<()> {
        use Stage::{Accepting, Answered, Ended, Established};
        let id = self.at(number, &[Answered, Accepting, Established, Ended])?;
        id.stage = Ended;
        if id.connection.take().is_some() {
            self.tell(number, Happening::Disconnected, 0, Default::default());
        }
        Ok(())
    }

    /// Turns what has arrived for a channel's ids into events.
    pub(super) fn collect(&mut self, channel: RawFd) {
        let ours = self.ids.iter().filter(|(_, id)| id.channel == channel);
        for number in ours.map(|(number, _)| *number).collect::<Vec<_>>() {
            match self.ids[&number].stage {
                Stage::Listening => self.take_caller(number),
                _ => self.hear(number),
            };
        }
    }

    fn take_caller(&mut self, listener: u32) -> Option<()> {
        let id = &self.ids[&listener];
        let socket = id.port.as_ref()?.accept(geteuid()).ok()?;
        // The request follows the call at once.
        let patience = Timespec {
            tv_sec: 5,
            tv_nsec: 0,
        };
        while poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&patience)) == Err(Errno::INTR)
        {
        }
        let request = Handshake::receive(&socket).filter(|it| it.kind == REQUEST)?;
        let (own, wanted) = (id.source?.ip(), address::decode(&request.to)?);
        if !address::is_any(own) && own != wanted.ip() {
            let (kind, reason) = (REJECTION, NOBODY_LISTENS);
            Handshake {
                kind,
                reason,
                ..Default::default()
            }
            .send(Some(&socket));
            return None;
        }
        let mut said = [Handshake::new(), request];
        said[0].parameters = request.as_received();
        let subject = self.add(Id {
            stage: Stage::Asked,
            has_device: true,
            source: Some(wanted),
            destination: address::decode(&request.from),
            connection: Some(socket),
            said,
            ..Id::new(id.channel, 0, id.port_space)
        });
        self.post(Event {
            what: Happening::ConnectRequest,
            owner: listener,
            subject,
            status: 0,
            parameters: request.as_received(),
        });
        Some(())
    }

    fn hear(&mut self, number: u32) -> Option<()> {
        let id = self.ids.get_mut(&number)?;
        let message = Handshake::receive(id.watched()?)?;
        let (stage, what, status) = match (id.stage, message.kind) {
            (Stage::Asking, REPLY) => {
                id.said[1] = message;
                let (ours, agreed) = (&mut id.said[0].parameters, message.as_received());
                ours.responder_resources = agreed.responder_resources;
                ours.initiator_depth = agreed.initiator_depth;
                (Stage::Answered, Happening::ConnectResponse, 0)
            }
            (Stage::Accepting, READY_TO_USE) => (Stage::Established, Happening::Established, 0),
            (Stage::Established, _) => (Stage::Ended, Happening::Disconnected, 0),
            (_, REJECTION) => (Stage::Ended, Happening::Rejected, message.reason),
            _ => (Stage::Ended, Happening::Rejected, BY_THE_PROGRAM),
        };
        id.stage = stage;
        id.connection.take_if(|_| stage == Stage::Ended);
        self.tell(number, what, status as i32, message.as_received());
        Some(())
    }
}
