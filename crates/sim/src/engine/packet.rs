//! What travels between a requester and a responder.

use super::Engine;
use crate::Transport;
use crate::wire::Status;
use crate::wire::address::{GidEntry, Path, Port};
use crate::wire::wqe::{Opcode, Target};

/// The most payload in one packet. It is far above any MTU, because nothing can observe the split.
pub(crate) const PACKET_BYTES: usize = 64 << 10;

/// One packet of a message. Its payload travels beside it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Request {
    pub ticket: u64,
    pub dc_key: u64,
    pub target: Target,
    pub path: Path,
    pub from_qpn: u32,
    pub to_qpn: u32,
    pub qkey: u32,
    /// The SRQ that an XRC request is for.
    pub srqn: u32,
    /// The sequence number of the message, and of the one after it.
    pub psn: u32,
    pub next_psn: u32,
    /// The length of the whole message, and this packet's place in it.
    pub length: u32,
    pub offset: u32,
    /// The sender's path MTU.
    pub mtu: u32,
    pub pkey: u16,
    /// The sender's READs and atomics that still await their answer.
    pub fetches_ahead: u8,
    pub source: GidEntry,
    pub immediate: [u8; 4],
    pub from: Port,
    pub transport: Transport,
    pub opcode: Opcode,
    pub solicited: bool,
    /// It opens a DC connection.
    pub connects: bool,
}

impl Request {
    pub fn packet_length(&self) -> usize {
        ((self.length - self.offset) as usize).min(PACKET_BYTES)
    }

    pub fn is_last(&self) -> bool {
        (self.length - self.offset) as usize <= PACKET_BYTES
    }

    /// An unreliable sender learns only that its message has been dealt with. A real one does not
    /// wait even for that, but a real wire is faster than anything its program does next.
    pub fn answer(&self, outcome: Outcome) -> Option<Response> {
        let outcome = match self.transport.is_reliable() {
            true => outcome,
            false => self.is_last().then_some(Outcome::Done)?,
        };
        Some(Response {
            ticket: self.ticket,
            to_qpn: self.from_qpn,
            offset: self.offset,
            outcome,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, u8)]
pub(crate) enum Outcome {
    /// Part of a READ's data.
    Partial,
    Done,
    /// No receive is posted; the value is the responder's `min_rnr_timer`.
    NotReady(u8),
    Refused(Status),
    /// A real responder would say nothing. Saying so spares the requester a timer on every packet,
    /// which a busy host would set off.
    Silence,
}

/// The answer to a [`Request`]. Fetched data travels beside it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Response {
    pub ticket: u64,
    pub to_qpn: u32,
    pub offset: u32,
    pub outcome: Outcome,
}

/// Where a packet for some QP would go now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Local,
    Open,
    /// Try again later.
    Full,
    Unreachable,
}

/// The way to other engines. It keeps packets in order, and loses them only if an engine dies.
pub(crate) trait Wire: Send {
    fn route(&mut self, qpn: u32) -> Route;

    /// Sends a packet whose route is open.
    fn send(&mut self, request: &Request, payload: &[u8]);

    /// Wakes the engines that have been sent something.
    fn notify(&mut self);

    /// Hands `engine` the answers that have arrived, and returns how many.
    fn deliver_answers(&mut self, engine: &mut Engine) -> usize;

    /// Hands `engine` all the packets that have arrived, and returns how many.
    fn deliver(&mut self, engine: &mut Engine) -> usize;

    /// Asks the other engines for a wake-up, and returns whether there is still nothing to do.
    fn prepare_to_sleep(&mut self) -> bool;
}
