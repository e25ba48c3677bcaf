//! What travels between a requester and a responder.

use crate::Transport;
use crate::wire::Status;
use crate::wire::address::{Path, Port};
use crate::wire::wqe::{Opcode, Target};

/// The most payload in one packet. It is far above any MTU, because nothing can observe the split.
pub(crate) const PACKET_BYTES: usize = 64 << 10;

/// One packet of a message. Its payload travels beside it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Request {
    pub ticket: u64,
    pub target: Target,
    pub path: Path,
    pub from_qpn: u32,
    pub to_qpn: u32,
    pub qkey: u32,
    /// The sequence number of the message, and of the one after it.
    pub psn: u32,
    pub next_psn: u32,
    /// The length of the whole message, and this packet's place in it.
    pub length: u32,
    pub offset: u32,
    pub immediate: [u8; 4],
    pub from: Port,
    pub transport: Transport,
    pub opcode: Opcode,
    pub solicited: bool,
}

impl Request {
    pub fn packet_length(&self) -> usize {
        ((self.length - self.offset) as usize).min(PACKET_BYTES)
    }

    pub fn is_last(&self) -> bool {
        (self.length - self.offset) as usize <= PACKET_BYTES
    }

    pub fn answer(&self, outcome: Outcome) -> Response {
        Response {
            ticket: self.ticket,
            to_qpn: self.from_qpn,
            offset: self.offset,
            outcome,
        }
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

/// The answer to a reliable [`Request`]. Fetched data travels beside it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Response {
    pub ticket: u64,
    pub to_qpn: u32,
    pub offset: u32,
    pub outcome: Outcome,
}
