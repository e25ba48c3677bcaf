//! A queue pair: its attributes, its states and its failure.

use super::dc::Connection;
use super::receive_queue::{Owner, Receive, ReceiveQueue, ReceiveSetup};
use super::send_queue::SendQueue;
use super::xrc::XrcSetup;
use super::{Access, Dma, Event, Pd, Shared, Transport};
use crate::Doorbells;
use crate::wire::Status;
use crate::wire::address::{GidEntry, Path, Port};
use crate::wire::cqe::{Cqe, Kind};
use std::collections::BTreeMap;
use std::fmt;

/// The state of a QP, with the values of `IBV_QPS_*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum QpState {
    /// New or reset: both queues are ignored.
    Reset = 0,
    /// Receives may be posted.
    Init = 1,
    /// Messages are accepted.
    ReadyToReceive = 2,
    /// Fully working.
    ReadyToSend = 3,
    /// Requests in flight finish, and no new one starts.
    Draining = 4,
    /// A request of a UC or UD QP has failed. Sends are flushed, and receives go on.
    SendError = 5,
    /// Every WQE is flushed.
    Error = 6,
}

impl QpState {
    pub(crate) fn flushes_sends(self) -> bool {
        matches!(self, Self::SendError | Self::Error)
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Reset => "RESET",
            Self::Init => "INIT",
            Self::ReadyToReceive => "RTR",
            Self::ReadyToSend => "RTS",
            Self::Draining => "SQD",
            Self::SendError => "SQE",
            Self::Error => "ERR",
        })
    }
}

/// How hard a reliable QP tries, in the encodings of `ibv_qp_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retries {
    /// Retries when the peer does not answer, 0 to 7.
    pub retry_count: u8,
    /// The wait before each is 4.096 µs times 2 to this power.
    pub timeout: u8,
    /// Retries when the peer has no receive posted; 7 means without end.
    pub rnr_retry: u8,
    /// The code of the wait that this QP asks of a sender when it has no receive.
    pub min_rnr_timer: u8,
}

impl Default for Retries {
    fn default() -> Self {
        Self {
            retry_count: 7,
            timeout: 14,
            rnr_retry: 7,
            min_rnr_timer: 12,
        }
    }
}

/// What `ibv_modify_qp` sets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attributes {
    pub access: Access,
    pub qkey: u32,
    pub pkey_index: u16,
    pub path: Path,
    /// What the path's GID slot held when the path was set.
    pub source: GidEntry,
    pub ece: u32,
    pub peer_qpn: u32,
    pub mtu: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub retries: Retries,
    pub max_fetches_out: u8,
    pub max_fetches_in: u8,
    pub announce_drained: bool,
}

/// What a QP was given, including what `ibv_query_qp` does not show for its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpSettings {
    /// The slot of its P_Key.
    pub pkey_index: u16,
    /// The slot of its source GID, when its path was set.
    pub gid_index: u8,
    /// Whether that slot then held a RoCE v2 address.
    pub roce_v2: bool,
    /// Its path's service level.
    pub service_level: u8,
    /// Its path's traffic class.
    pub traffic_class: u8,
    /// Its path's hop limit.
    pub hop_limit: u8,
    /// Its path's flow label.
    pub flow_label: u32,
    /// Its path MTU in bytes.
    pub mtu: u32,
    /// How hard it tries.
    pub retries: Retries,
    /// The READs and atomics that it may have in flight.
    pub max_rd_atomic: u8,
    /// Those that its peer may have in flight.
    pub max_dest_rd_atomic: u8,
    /// The options of the last `ibv_set_ece` that the device accepted, or 0.
    pub ece: u32,
}

impl From<Attributes> for QpSettings {
    fn from(set: Attributes) -> Self {
        Self {
            pkey_index: set.pkey_index,
            gid_index: set.path.source_gid_index,
            roce_v2: set.source.roce_v2,
            service_level: set.path.service_level,
            traffic_class: set.path.traffic_class,
            hop_limit: set.path.hop_limit,
            flow_label: set.path.flow_label,
            mtu: set.mtu,
            retries: set.retries,
            max_rd_atomic: set.max_fetches_out,
            max_dest_rd_atomic: set.max_fetches_in,
            ece: set.ece,
        }
    }
}

/// What is fixed when a QP is created.
#[derive(Clone, Copy)]
pub(crate) struct QpSetup {
    pub transport: Transport,
    pub pd: Pd,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub srq: Option<u32>,
    pub user_index: u32,
    pub record: Dma,
    pub send_ring: Dma,
    pub receive_ring: Dma,
    pub receive_stride: usize,
    pub first_send_index: u16,
    pub first_receive_count: u16,
    pub responder_scatter: bool,
    pub requester_scatter: bool,
    /// The address of its doorbell register, where the front knows it.
    pub register: Option<usize>,
    /// What a DC target asks of its initiators.
    pub dc_key: u64,
}

impl QpSetup {
    /// The numbers of the objects that must outlive the QP.
    pub fn needs(&self) -> impl Iterator<Item = u32> + use<> {
        [self.pd.0, self.send_cq, self.receive_cq]
            .into_iter()
            .chain(self.srq)
    }
}

pub(crate) struct Qp {
    pub qpn: u32,
    pub port: Port,
    pub setup: QpSetup,
    pub state: QpState,
    pub attributes: Attributes,
    pub sq: SendQueue,
    pub rq: ReceiveQueue,
    /// The receive that a message of several packets is filling.
    pub filling: Option<Receive>,
    pub expected_offset: u32,
    pub established: bool,
    /// A DC target's, by the initiator's number.
    pub connections: BTreeMap<u32, Connection>,
    /// The next receive to be taken is given up as if its page had faulted.
    pub abort_next_receive: bool,
}

impl Qp {
    pub fn new(qpn: u32, port: Port, setup: QpSetup) -> Self {
        let receives = ReceiveSetup {
            pd: setup.pd,
            ring: setup.receive_ring,
            stride: setup.receive_stride,
            record: setup.record,
            first_count: setup.first_receive_count,
            xrc: None,
        };
        Self {
            qpn,
            port,
            setup,
            state: QpState::Reset,
            attributes: Attributes::default(),
            sq: SendQueue::new(setup.send_ring, setup.first_send_index),
            rq: ReceiveQueue::new(Owner::Qp(qpn), receives),
            filling: None,
            expected_offset: 0,
            established: false,
            connections: BTreeMap::new(),
            abort_next_receive: false,
        }
    }

    /// Changes state. The front has checked that the transition is allowed.
    pub fn enter(&mut self, state: QpState, shared: &mut Shared) {
        let before = std::mem::replace(&mut self.state, state);
        match state {
            QpState::Reset => {
                self.sq.reset();
                self.rq.reset();
                self.attributes = Attributes::default();
                (self.filling, self.expected_offset, self.established) = (None, 0, false);
            }
            QpState::Error if before != QpState::Error => {
                self.sq.wait = None;
                if let Some(receive) = self.filling.take() {
                    self.fail_receive(&receive, Status::WR_FLUSH_ERR, shared);
                }
                self.drop_connections(shared);
                if self.setup.srq.is_some() || self.setup.transport == Transport::XrcTarget {
                    shared.report.event(Event::LastWqeReached(self.qpn));
                }
            }
            _ => {}
        }
    }

    /// Follows an error completion on the send queue.
    pub(super) fn fail_sends(&mut self, shared: &mut Shared) {
        use QpState::{Draining, ReadyToSend, SendError};
        if matches!(self.setup.transport, Transport::Uc | Transport::Ud)
            && matches!(self.state, ReadyToSend | Draining | SendError)
        {
            (self.state, self.sq.wait) = (SendError, None);
        } else {
            self.enter(QpState::Error, shared);
        }
    }

    pub(super) fn fail_fatally(&mut self, shared: &mut Shared) {
        if !matches!(self.state, QpState::Reset | QpState::Error) {
            shared.report.event(Event::QpFatal(self.qpn));
            self.enter(QpState::Error, shared);
        }
    }

    pub(super) fn cqe<'p>(&self, kind: Kind, counter: u16, payload: &'p [u8]) -> Cqe<'p> {
        Cqe {
            kind,
            qpn: self.qpn,
            user_index: self.setup.user_index,
            counter,
            payload,
        }
    }

    pub(super) fn complete(&self, kind: Kind, counter: u16, payload: &[u8], shared: &mut Shared) {
        shared.complete(self.setup.send_cq, self.cqe(kind, counter, payload));
    }

    pub(super) fn end_receive(
        &self,
        receive: &Receive,
        kind: Kind,
        payload: &[u8],
        shared: &mut Shared,
    ) {
        let cqe = self.cqe(kind, receive.counter, payload);
        match receive.xrc {
            Some(XrcSetup { cq, user_index, .. }) => shared.complete(cq, Cqe { user_index, ..cqe }),
            None => shared.complete(self.setup.receive_cq, cqe),
        }
    }

    pub(super) fn fail_receive(&self, receive: &Receive, status: Status, shared: &mut Shared) {
        self.end_receive(receive, Kind::ReceiveFailed { status }, &[], shared);
    }

    /// Follows both doorbell records.
    pub(super) fn observe(&mut self, shared: &mut Shared) {
        if self.state == QpState::Reset || self.setup.transport.is_target() {
            return;
        }
        let sends = self.setup.transport != Transport::Ethernet || self.setup.send_ring.len() != 0;
        if sends && shared.config.doorbells == Doorbells::Records {
            self.publish(self.setup.record.load_word(1) as u16, shared);
            self.sq.rung = self.sq.posted.len();
        }
        self.rq.observe(&mut shared.report);
        self.flush_receives(shared);
    }

    pub(super) fn flush_receives(&mut self, shared: &mut Shared) {
        while self.state == QpState::Error
            && !self.setup.transport.is_target()
            && let Some(receive) = self.rq.take_oldest(&mut shared.report)
        {
            self.fail_receive(&receive, Status::WR_FLUSH_ERR, shared);
        }
    }
}
