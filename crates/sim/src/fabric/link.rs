//! One side of a connection between two engines: a ring each way, and a socket that wakes the other
//! side and shows its death.

use super::ring::{Counter, RING_BYTES, Ring};
use super::socket::Socket;
use crate::engine::packet::{Request, Response};
use crate::error::{Error, Result};
use crate::mapping::{Mapping, memory_file};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

/// Each ring starts on a page, whatever the page size.
const RING_STRIDE: usize = RING_BYTES.next_multiple_of(1 << 16);

pub(super) struct Link<Out, In> {
    pub socket: Socket,
    pub outgoing: Ring<Out>,
    pub incoming: Ring<In>,
    pub alive: bool,
    /// Work is waiting for room in `outgoing`.
    starved: bool,
    _memory: Mapping,
}

/// The side that connected.
pub(super) type Requester = Link<Request, Response>;
pub(super) type Responder = Link<Response, Request>;

impl Requester {
    pub fn offer(socket: Socket) -> Result<Self> {
        let file = memory_file("ringbell-sim-link", 2 * RING_STRIDE as u64)?;
        socket
            .send_file(file.as_fd())
            .map_err(|error| Error::os("pass memory to another process", error))?;
        Self::new(socket, &file, 0)
    }
}

impl Responder {
    pub fn accept(socket: Socket, file: &OwnedFd) -> Result<Self> {
        Self::new(socket, file, 1)
    }
}

impl<Out: Copy, In: Copy> Link<Out, In> {
    fn new(socket: Socket, file: &OwnedFd, side: usize) -> Result<Self> {
        let memory = Mapping::shared(file, 0, 2 * RING_STRIDE)?;
        let ring = |side: usize| memory.usable().part(side * RING_STRIDE, RING_BYTES);
        // SAFETY: the file is new, each side writes its own ring, and the socket's name has the
        // protocol version in it.
        let (outgoing, incoming) = unsafe { (Ring::new(ring(side)), Ring::new(ring(1 - side))) };
        Ok(Self {
            socket,
            outgoing,
            incoming,
            alive: true,
            starved: false,
            _memory: memory,
        })
    }

    pub fn has_room(&mut self) -> bool {
        self.starved = !self.outgoing.has_room();
        !self.starved
    }

    /// Wakes the other side if it sleeps and has something to do.
    pub fn notify(&self) {
        let has_packets = !self.outgoing.is_empty()
            && self.outgoing.counter(Counter::ReaderSleeps).swap(0, SeqCst) != 0;
        let has_room = self.incoming.has_room()
            && self.incoming.counter(Counter::WriterSleeps).swap(0, SeqCst) != 0;
        if has_packets || has_room {
            self.socket.wake();
        }
    }

    /// Asks to be woken, and returns whether there is still nothing to do.
    pub fn prepare_to_sleep(&mut self, wants_packets: bool) -> bool {
        let starved = std::mem::take(&mut self.starved);
        self.incoming
            .counter(Counter::ReaderSleeps)
            .store(wants_packets.into(), SeqCst);
        self.outgoing
            .counter(Counter::WriterSleeps)
            .store(starved.into(), SeqCst);
        !(wants_packets && !self.incoming.is_empty() || starved && self.outgoing.has_room())
    }

    /// Handles an event on the socket.
    pub fn check(&mut self) {
        self.alive = self.socket.is_alive();
        if !self.alive {
            self.incoming.publish();
        }
    }
}
