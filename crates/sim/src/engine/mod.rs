//! The device itself. It knows rings by address alone, so every front looks alike to it.

mod adapter;
mod clock;
mod cq;
mod dc;
mod delivery;
mod device_writes;
mod dma;
mod doorbell;
pub(crate) mod efa;
mod ethernet;
mod objects;
pub(crate) mod packet;
mod qp;
mod real_gpu;
mod receive_queue;
mod regions;
pub(crate) mod report;
mod requester;
mod responder;
mod schedule;
mod send_queue;
mod shared;
mod transport;
mod users;
mod watchlist;
mod windows;
mod xrc;

pub use doorbell::TraceEvent;
pub use qp::{QpSettings, QpState, Retries};
pub use regions::{Access, Pd};
pub use report::Event;
pub use transport::Transport;

pub(crate) use cq::{Arming, CqSetup};
pub(crate) use dma::Dma;
pub(crate) use doorbell::RecordWord;
pub(crate) use ethernet::{Flow, Striding};
pub(crate) use packet::{Route, Wire};
pub(crate) use qp::{Attributes, QpSetup};
pub(crate) use receive_queue::ReceiveSetup;
pub(crate) use regions::{Keys, NULL_KEY, Region};
pub(crate) use xrc::XrcSetup;

use crate::Config;
use adapter::Adapter;
use clock::Clock;
use cq::Cq;
use doorbell::Tracer;
use qp::Qp;
use receive_queue::ReceiveQueue;
use regions::Regions;
use report::Report;
use shared::Shared;
use std::collections::BTreeMap;
use std::ops::Range;
use users::Users;
use watchlist::Watchlist;
use xrc::XrcDomain;

pub(crate) const MAX_MESSAGE: u32 = 1 << 30;
pub(crate) const MAX_MTU: u32 = 4096;

pub(crate) struct Engine {
    pub shared: Shared,
    pub tracer: Tracer,
    /// The QP numbers that this engine gives out.
    qpns: Range<u32>,
    qps: BTreeMap<u32, Qp>,
    /// An EFA has these queues, and no others.
    efa: efa::Queues,
    /// Of PDs, CQs and SRQs, whose numbers all differ. Regions and windows are counted apart.
    pub users: Users,
    watched_qps: Watchlist,
    watched_cqs: Watchlist,
    watched_srqs: Watchlist,
    xrc_domains: BTreeMap<Pd, XrcDomain>,
    flows: BTreeMap<u32, Flow>,
    pub qpns_issued: u32,
    last_number: u32,
    /// The QP whose turn came last.
    last_served: u32,
    wire: Option<Box<dyn Wire>>,
    /// A packet has gone onto the wire since the last turn.
    sent_out: bool,
    payload: Vec<u8>,
}

impl Engine {
    pub fn new(config: Config) -> Self {
        Self {
            shared: Shared::new(config),
            tracer: Tracer::default(),
            qpns: 0xa1_b2c3..0xff_0000,
            qps: BTreeMap::new(),
            efa: efa::Queues::default(),
            users: Users::default(),
            watched_qps: Watchlist::default(),
            watched_cqs: Watchlist::default(),
            watched_srqs: Watchlist::default(),
            xrc_domains: BTreeMap::new(),
            flows: BTreeMap::new(),
            qpns_issued: 0,
            last_number: 0x400,
            last_served: 0,
            wire: None,
            sent_out: false,
            payload: Vec::new(),
        }
    }
}
