//! Dynamic connections: an initiator has one at a time, and a target has one for each initiator.

use super::packet::Request;
use super::receive_queue::Receive;
use super::send_queue::{Posted, Stage};
use super::{Qp, Shared};
use crate::Transport;
use crate::wire::Status;
use crate::wire::wqe::Rejection;
use std::mem::swap;

/// What a connected QP keeps about its one peer, and a DC target about each initiator.
#[derive(Default)]
pub(crate) struct Connection {
    filling: Option<Receive>,
    expected_offset: u32,
    receive_psn: u32,
}

impl Qp {
    fn unanswered(&self) -> impl Iterator<Item = &Posted> {
        let started = self.sq.posted.range(..self.sq.next);
        started.filter(|posted| posted.stage == Stage::Sent)
    }

    /// Whether the next request is for another target than those that still await an answer. Were
    /// it sent now, a retry of theirs would repeat it.
    pub(super) fn must_disconnect_first(&self) -> bool {
        let target = |posted: &Posted| (posted.wqe.datagram).map(|to| (to.qpn, to.dc_key, to.path));
        let next = target(&self.sq.posted[self.sq.next]);
        self.setup.transport == Transport::DcInitiator
            && (self.unanswered().next()).is_some_and(|first| target(first) != next)
    }

    /// Whether the next request opens a connection, which tells the target its sequence number.
    pub(super) fn connects(&self) -> bool {
        self.setup.transport == Transport::DcInitiator && self.unanswered().next().is_none()
    }

    /// Runs `serve` with the state of the connection that `request` arrived on.
    pub(super) fn on_connection(&mut self, request: &Request, serve: impl FnOnce(&mut Self)) {
        if self.setup.transport != Transport::DcTarget {
            return serve(self);
        }
        let mut connection = (self.connections.remove(&request.from_qpn)).unwrap_or_default();
        if request.connects {
            connection.receive_psn = request.psn;
        }
        self.exchange(&mut connection);
        serve(self);
        self.exchange(&mut connection);
        self.connections.insert(request.from_qpn, connection);
    }

    fn exchange(&mut self, connection: &mut Connection) {
        swap(&mut self.filling, &mut connection.filling);
        swap(&mut self.expected_offset, &mut connection.expected_offset);
        swap(
            &mut self.attributes.receive_psn,
            &mut connection.receive_psn,
        );
    }

    pub(super) fn check_dc_key(&self, request: &Request) -> Result<(), Rejection> {
        if self.setup.transport != Transport::DcTarget || request.dc_key == self.setup.dc_key {
            return Ok(());
        }
        Err(Rejection::new(
            crate::Rule::Protection,
            Status::REM_ACCESS_ERR,
            format!("{:#x} is not the DC target's access key", request.dc_key),
        ))
    }

    /// Completes the receives that messages were still filling, so that the SRQ loses none.
    pub(super) fn drop_connections(&mut self, shared: &mut Shared) {
        for connection in std::mem::take(&mut self.connections).into_values() {
            if let Some(receive) = connection.filling {
                self.fail_receive(&receive, Status::WR_FLUSH_ERR, shared);
            }
        }
    }
}
