//! The life of an id: resolving an address, and the handshake of request, reply and ready-to-use.
//!
//! In `RDMA_PS_UDP` the reply names a UD QP and ends the exchange.

use super::ports::slot;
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
const STALE_CONNECTION: u32 = 10;
pub(super) const BY_THE_PROGRAM: u32 = 28;
/// The same for a datagram service, which has numbers of its own.
const NO_SUCH_SERVICE: u32 = 1;
const SERVICE_REFUSES: u32 = 2;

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
    port_space: u32,
    pub type_of_service: u32,
    pub first_psn: u32,
    from: address::Raw,
    to: address::Raw,
    pub parameters: abi::rdma_ucm_conn_param,
}

// SAFETY: its fields are `Plain`, and their sizes are multiples of their alignment, 4.
unsafe impl Plain for Handshake {}

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

impl Handshake {
    pub fn new(port_space: u16) -> Self {
        Self {
            port_space: port_space.into(),
            first_psn: random() as u32 & MASK_24,
            ..Self::default()
        }
    }

    /// The private data that a message has room for. All of that arrives, padded with zeros.
    fn room(&self) -> u8 {
        let datagram = self.port_space == abi::RDMA_PS_UDP;
        match self.kind {
            REQUEST if datagram => 180,
            REPLY | REJECTION if datagram => 136,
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

impl Id {
    /// The event and the status with which it learns that it was turned away.
    fn refusal(&self, reason: u32) -> (Happening, u32) {
        match (self.is_datagram(), reason) {
            (false, _) => (Happening::Rejected, reason),
            (true, NOBODY_LISTENS) => (Happening::Unreachable, NO_SUCH_SERVICE),
            (true, _) => (Happening::Unreachable, SERVICE_REFUSES),
        }
    }
}

impl Manager {
    pub(super) fn at(&mut self, number: u32, stages: &[Stage]) -> Result<&mut Id> {
        let id = self.id(number)?;
        require!(
            stages.contains(&id.stage),
            "the id is {:?}, and this needs {stages:?}",
            id.stage
        );
        Ok(id)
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
        let is_local = address::is_local(to.ip(), self.port);
        let id = self.at(number, &[Stage::Bound])?;
        if !is_local {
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
        if !matches!(id.port_space.into(), abi::RDMA_PS_TCP | abi::RDMA_PS_UDP) {
            return Err(Error::lacking(
                "connections but in RDMA_PS_TCP and RDMA_PS_UDP",
            ));
        }
        id.said[0] = Handshake {
            from: address::encode(id.source),
            to: address::encode(id.destination),
            ..id.said[0].with(REQUEST, parameters)?
        };
        let port = (id.destination).map_or(0, |to| slot(id.port_space, to.is_ipv6(), to.port()));
        match call(&fabric, port) {
            Ok(socket) => (id.connection, id.stage) = (Some(socket), Stage::Asking),
            Err(Errno::CONNREFUSED | Errno::ACCESS) => {
                id.stage = Stage::Ended;
                let (what, status) = id.refusal(NOBODY_LISTENS);
                self.tell(number, what, status as i32, Default::default());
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
        if id.is_datagram() {
            (id.connection, id.stage) = (None, Stage::Ended);
        }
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
        let socket = id
            .ports
            .iter()
            .find_map(|port| port.accept(geteuid()).ok())?;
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
        let reject = |reason| {
            let rejection = Handshake {
                kind: REJECTION,
                reason,
                ..Default::default()
            };
            rejection.send(Some(&socket));
            None
        };
        // As in `cm_match_req`: one remote QP has one connection, until this side has ended that.
        let stale = self.ids.iter().find(|(_, it)| {
            it.stage == Stage::Established
                && it.said[1].parameters.qp_num == request.parameters.qp_num
        });
        if let Some((&old, _)) = stale.filter(|_| !id.is_datagram()) {
            self.disconnect(old).ok()?;
            return reject(STALE_CONNECTION);
        }
        if !address::is_any(own) && own != wanted.ip() {
            return reject(NOBODY_LISTENS);
        }
        let mut said = [Handshake::new(id.port_space), request];
        said[0].type_of_service = request.type_of_service;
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
        let message = Handshake::receive(id.watched().first()?)?;
        let (stage, what, status) = match (id.stage, message.kind) {
            (Stage::Asking, REPLY) if id.is_datagram() => (Stage::Ended, Happening::Established, 0),
            (Stage::Asking, REPLY) => {
                id.said[1] = message;
                let (ours, agreed) = (&mut id.said[0].parameters, message.as_received());
                ours.responder_resources = agreed.responder_resources;
                ours.initiator_depth = agreed.initiator_depth;
                (Stage::Answered, Happening::ConnectResponse, 0)
            }
            (Stage::Accepting, READY_TO_USE) => (Stage::Established, Happening::Established, 0),
            (Stage::Established, _) => (Stage::Ended, Happening::Disconnected, 0),
            (_, kind) => {
                let (what, status) = id.refusal(if kind == REJECTION {
                    message.reason
                } else {
                    BY_THE_PROGRAM
                });
                (Stage::Ended, what, status)
            }
        };
        id.stage = stage;
        id.connection.take_if(|_| stage == Stage::Ended);
        self.tell(number, what, status as i32, message.as_received());
        Some(())
    }
}
