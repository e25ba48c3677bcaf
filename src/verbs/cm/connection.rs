//! A connection's stages, and its end.

use core::fmt;
use core::time::Duration;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::vec::Vec;

use super::id::{Attachment, Channel, Deadline, Event, Id};
use super::qp::Tie;
use crate::verbs::connect_error::ConnectError;
use crate::verbs::device::DeviceOptions;
use crate::verbs::error::Error;
use crate::verbs::path::Path;
use crate::verbs::sys;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// A client looks for a route, and then has one.
    Resolving {
        source: Option<IpAddr>,
        /// The host's other addresses, with the next one last.
        untried: Vec<SocketAddr>,
    },
    Routed,
    /// It has sent its request.
    Connecting,
    /// A server has a request, whose READ depths are from its own point of view.
    Requested {
        responder_resources: u8,
        initiator_depth: u8,
    },
    /// It has sent its reply.
    Accepting,
    Established,
    /// It was established, and no longer is.
    Closed,
    /// It never was.
    Failed(ConnectError),
}

/// One side of an rdma_cm connection, from its first step to its end. Its descriptor is readable
/// when it may have moved on.
///
/// It does not own its QP, so one thread may keep the connection while another posts and polls.
/// Dropping it [disconnects](Self::disconnect).
#[doc(alias = "rdma_cm_id")]
#[must_use = "dropping a connection ends it"]
pub struct Connection {
    pub(super) id: Option<Id>,
    pub(super) channel: Arc<Channel>,
    pub(super) stage: Stage,
    pub(super) path: Path,
    pub(super) local: Option<SocketAddr>,
    pub(super) peer: SocketAddr,
    pub(super) attachment: Option<Attachment>,
    pub(super) private_data: Vec<u8>,
    pub(super) tie: Option<Tie>,
}

impl Connection {
    pub(super) fn new(peer: SocketAddr, stage: Stage, path: Path) -> Result<Self, Error> {
        Ok(Self {
            id: None,
            channel: Channel::open()?,
            stage,
            path,
            local: None,
            peer,
            attachment: None,
            private_data: Vec::new(),
            tie: None,
        })
    }

    /// Takes a request off its listener's channel.
    pub(super) fn requested(mut id: Id, request: Event, path: Path) -> Result<Self, Error> {
        let stage = Stage::Requested {
            responder_resources: request.responder_resources,
            initiator_depth: request.initiator_depth,
        };
        let [local, peer] = id.addresses();
        let mut this = Self::new(peer, stage, path)?;
        id.migrate(&this.channel)?;
        (this.local, this.attachment) = (Some(local), id.attachment());
        (this.id, this.private_data) = (Some(id), request.private_data);
        Ok(this)
    }

    /// The peer's address and port.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// This side's address and port, once it has a route.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.local
    }

    /// The device and port that the route names, which the QP must be on. Give it to
    /// [`Device::open_with`](crate::verbs::Device::open_with), or pick an open device by its name.
    pub fn device_options(&self) -> Result<DeviceOptions, Error> {
        let attachment = self.attachment()?;
        Ok(DeviceOptions {
            name: Some(attachment.device.clone()),
            port: attachment.port,
            ..Default::default()
        })
    }

    /// What the peer sent with its request, its acceptance or its rejection.
    ///
    /// InfiniBand and RoCE pad these with zeros to 56, 196 and 148 bytes, so the length must be in
    /// the data if it matters. On iWARP it is as long as was sent, which may be nothing.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Says whether the connection has ended within `timeout`: the peer has disconnected, exited or
    /// been killed, or the device has gone. If so this fails the QP, on whatever thread that is, so
    /// its receives and other requests are flushed.
    ///
    /// A host that loses power or its link says nothing. Only a request to it fails.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    pub fn wait_closed(&mut self, timeout: Duration) -> Result<bool, Error> {
        let deadline = Deadline::after(timeout);
        while self.stage == Stage::Established {
            match self.channel.next(deadline)?.map(|event| event.kind) {
                None => return Ok(false),
                Some(sys::RDMA_CM_EVENT_ADDR_CHANGE | sys::RDMA_CM_EVENT_ESTABLISHED) => {}
                Some(_) => self.disconnect(),
            }
        }
        if !matches!(self.stage, Stage::Closed | Stage::Failed(_)) {
            return Err(Error::Mismatch("the connection is not established yet"));
        }
        self.discard_events();
        Ok(true)
    }

    /// Tells the peer, and fails the QP, which flushes its requests: drain it first to let those
    /// finish. Before the connection is established, this gives it up.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&mut self) {
        match self.stage {
            Stage::Established => self.end(Stage::Closed),
            Stage::Closed | Stage::Failed(_) => {}
            _ => self.end(Stage::Failed(ConnectError::Abandoned)),
        }
    }

    /// Gives up an attempt, and makes its error.
    pub(super) fn fail(&mut self, cause: ConnectError) -> Error {
        self.end(Stage::Failed(cause));
        self.error(cause)
    }

    pub(crate) fn time_out(&mut self) -> Error {
        self.fail(ConnectError::TimedOut)
    }

    fn error(&self, cause: ConnectError) -> Error {
        let peer = self.peer;
        Error::Connect { peer, cause }
    }

    fn end(&mut self, last: Stage) {
        let was = core::mem::replace(&mut self.stage, last);
        if let (Stage::Established, Some(id)) = (&was, &mut self.id) {
            // SAFETY: the id is live. This fails only if the connection or the device has gone.
            let _ = id.call("rdma_disconnect", |api, id| unsafe {
                api.rdma_disconnect(id)
            });
        }
        if let Some(tie) = self.tie.take() {
            tie.fail_qp();
        }
        self.discard_events();
        // Destroying an id is what withdraws its request. But Linux repeats a lost disconnect only
        // while the id lives, and `destroy_cm_id` in iwcm.c waits for an answer that is under way.
        let is_iwarp = self.attachment.as_ref().is_some_and(|it| it.is_iwarp);
        if was != Stage::Established && !(is_iwarp && was == Stage::Connecting) {
            self.id = None;
        }
    }

    /// Keeps the descriptor of an ended connection from staying readable.
    fn discard_events(&self) {
        while let Ok(Some(_)) = self.channel.next(Deadline::after(Duration::ZERO)) {}
    }

    /// The error of a step that the stage does not allow.
    pub(super) fn out_of_turn(&self, text: &'static str) -> Error {
        match self.stage {
            Stage::Failed(cause) => self.error(cause),
            _ => Error::Mismatch(text),
        }
    }

    pub(super) fn attachment(&self) -> Result<&Attachment, Error> {
        let text = "the connection has no route yet: wait for it";
        (self.attachment.as_ref()).ok_or_else(|| self.out_of_turn(text))
    }

    pub(super) fn id(&mut self) -> Result<&mut Id, Error> {
        (self.id.as_mut()).ok_or(Error::Mismatch("the connection has ended"))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl AsRawFd for Connection {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer)
            .field("stage", &self.stage)
            .finish_non_exhaustive()
    }
}

static_assertions::assert_impl_all!(Connection: Send, Sync);
