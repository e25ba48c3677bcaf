//! Whether a packet gets from one port to a QP on another: addresses, partitions and sizes.

use super::packet::Request;
use super::{Qp, Shared};
use crate::wire::Status;
use crate::wire::wqe::Rejection;
use crate::{LinkLayer, QpState, Rule, Transport};

/// Two ends meet in a partition if at least one is a full member.
fn share_partition(a: u16, b: u16) -> bool {
    const FULL: u16 = 0x8000;
    a & !FULL != 0 && (a ^ b) & !FULL == 0 && (a | b) & FULL != 0
}

impl Request {
    /// The payload of the longest packet that a real link would carry for this message.
    fn longest_packet(&self) -> u32 {
        self.length.min(self.mtu)
    }

    /// Why it gets no further than its own port.
    pub(super) fn reason_to_stay(&self, shared: &Shared) -> Option<&'static str> {
        Some(if self.path.global && self.source.gid == [0; 16] {
            "its source GID's slot is empty"
        } else if self.longest_packet() > shared.config.profile.limits(self.from.device).mtu {
            "it is longer than the port's MTU"
        } else {
            return None;
        })
    }
}

impl Qp {
    pub(super) fn pkey(&self, shared: &Shared) -> u16 {
        shared.config.profile.pkeys()[usize::from(self.attributes.pkey_index)]
    }

    pub(super) fn reason_to_ignore(
        &self,
        request: &Request,
        shared: &Shared,
    ) -> Option<&'static str> {
        let transport = self.setup.transport;
        // A UD QP has no GID of its own, and the port has each address in both versions.
        let has_version = self.port.link_layer == LinkLayer::Roce && transport != Transport::Ud;
        Some(if !shared.link_is_up(self.port.device) {
            "the link is down"
        } else if request.from.link_layer != self.port.link_layer
            || !self.port.is_end_of(&request.path)
        {
            "it is addressed to another LID or GID"
        } else if request.longest_packet() > shared.config.profile.limits(self.port.device).mtu {
            "it is longer than the port's MTU"
        } else if matches!(self.state, QpState::Reset | QpState::Init | QpState::Error) {
            "the QP is not ready to receive"
        } else if request.transport.responder() != transport {
            "the QP is of another type"
        } else if !share_partition(request.pkey, self.pkey(shared)) {
            "the P_Keys are of different partitions, or both of limited members"
        } else if has_version && request.source.roce_v2 != self.attributes.source.roce_v2 {
            "the RoCE versions differ"
        } else if transport == Transport::Ud && request.qkey != self.attributes.qkey {
            "the Q_Key differs"
        } else if transport.is_connected() && request.from_qpn != self.attributes.peer_qpn {
            "the QP is connected to another one"
        } else if transport.is_reliable() && request.psn != self.attributes.receive_psn {
            "its sequence number is not the expected one"
        } else if request.offset != 0 && request.offset != self.expected_offset {
            "the start of its message was not accepted"
        } else {
            return None;
        })
    }

    /// Refuses a request whose sender was set up with other limits than this QP.
    pub(super) fn check_limits(&self, request: &Request) -> Result<(), Rejection> {
        let (theirs, ours) = (request.mtu, self.attributes.mtu);
        // Every packet but a message's last must fill the MTU exactly.
        let wrong_size = match self.setup.transport {
            Transport::Ud => false,
            Transport::DcTarget => request.longest_packet() > ours,
            _ => theirs != ours && request.length > theirs.min(ours),
        };
        let (nth, room) = (request.fetches_ahead + 1, self.attributes.max_fetches_in);
        let detail = if wrong_size {
            format!("the sender's path MTU is {theirs}, and this QP's is {ours}")
        } else if request.opcode.fetches() && nth > room {
            format!("max_dest_rd_atomic is {room}, and this makes {nth} READs or atomics at once")
        } else {
            return Ok(());
        };
        Err(Rejection::new(
            Rule::Protection,
            Status::REM_INV_REQ_ERR,
            detail,
        ))
    }
}
