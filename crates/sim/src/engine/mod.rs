//! The device itself. It knows rings by address alone, so every front looks alike to it.

mod clock;
mod cq;
mod dma;
mod doorbell;
mod objects;
pub(crate) mod packet;
mod qp;
mod receive_queue;
mod regions;
pub(crate) mod report;
mod requester;
mod responder;
mod send_queue;
mod shared;

pub use doorbell::TraceEvent;
pub use qp::{QpState, Retries, Transport};
pub use regions::{Access, Pd};
pub use report::Event;

pub(crate) use cq::{Arming, CqSetup};
pub(crate) use dma::Dma;
pub(crate) use doorbell::RecordWord;
pub(crate) use qp::{Attributes, QpSetup};
pub(crate) use receive_queue::ReceiveSetup;
pub(crate) use regions::{Keys, Region};

use crate::Config;
use clock::Clock;
use cq::Cq;
use doorbell::Tracer;
use packet::{Outcome, Request, Response};
use qp::Qp;
use receive_queue::ReceiveQueue;
use regions::Regions;
use report::Report;
use shared::Shared;
use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) const MAX_MESSAGE: u32 = 1 << 30;
pub(crate) const PORT_MTU: u32 = 4096;
/// How many fetched packets are held back before they are delivered regardless.
const HELD_RESPONSES: usize = 64;

pub(crate) struct Engine {
    pub shared: Shared,
    pub tracer: Tracer,
    /// The QP numbers that this engine gives out.
    pub qpns: Range<u32>,
    qps: BTreeMap<u32, Qp>,
    qpns_issued: u32,
    last_number: u32,
    last_stepped: u32,
    payload: Vec<u8>,
}

impl Engine {
    pub fn new(config: Config) -> Self {
        Self {
            shared: Shared::new(config),
            tracer: Tracer::default(),
            qpns: 0xa1_b2c3..0xff_0000,
            qps: BTreeMap::new(),
            qpns_issued: 0,
            last_number: 0x400,
            last_stepped: 0,
            payload: Vec::new(),
        }
    }

    /// Reads every doorbell record, and returns the QPs that have requests.
    pub fn observe(&mut self) -> Vec<u32> {
        let shared = &mut self.shared;
        while let Some((&device, _)) = shared
            .cut_links
            .iter()
            .find(|(_, until)| **until <= shared.clock.now())
        {
            shared.mend_link(device);
        }
        let mut dead_cqs = Vec::new();
        for cq in shared.cqs.values_mut() {
            cq.observe(&mut shared.report);
            dead_cqs.extend(cq.dead.then_some(cq.cqn));
        }
        shared
            .srqs
            .values_mut()
            .for_each(|srq| srq.observe(&mut shared.report));
        let mut busy = Vec::new();
        for qp in self.qps.values_mut() {
            if dead_cqs.contains(&qp.setup.send_cq) || dead_cqs.contains(&qp.setup.receive_cq) {
                qp.fail_fatally(shared);
            }
            qp.observe(shared);
            if qp.sq.rung > 0 || qp.attributes.announce_drained {
                busy.push(qp.qpn);
            }
        }
        busy
    }

    /// Serves a packet that has arrived.
    pub fn receive(
        &mut self,
        request: &Request,
        payload: &[u8],
        reply: &mut dyn FnMut(Response, &[u8]),
    ) {
        match self.qps.get_mut(&request.to_qpn) {
            Some(qp) => qp.respond(request, payload, reply, &mut self.shared),
            None => {
                self.shared.report.log(format_args!(
                    "a packet from qp {:#x} finds no qp {:#x}",
                    request.from_qpn, request.to_qpn
                ));
                if request.transport == Transport::Rc {
                    reply(request.answer(Outcome::Silence), &[]);
                }
            }
        }
    }

    /// Gives a QP the answer to one of its requests.
    pub fn take_response(&mut self, response: Response, data: &[u8]) {
        if let Some(qp) = self.qps.get_mut(&response.to_qpn) {
            qp.take_response(response, data, &mut self.shared);
        }
    }

    /// Sends what one QP may send now, and completes up to `limit` of its WQEs. Returns how many.
    fn work(&mut self, qpn: u32, limit: usize) -> usize {
        // Fetched data lands only after later WQEs have read their buffers, as it may on a real
        // link, so that a missing fence shows.
        let mut held: Vec<(Response, Vec<u8>)> = Vec::new();
        let mut payload = std::mem::take(&mut self.payload);
        let mut retired = 0;
        while let Some(qp) = self.qps.get_mut(&qpn) {
            retired += qp.retire(limit - retired, &mut self.shared);
            if retired + qp.sq.next >= limit || qp.prepare(&mut self.shared).is_none() {
                break;
            }
            let Some(request) = qp.emit(&mut payload, &mut self.shared) else {
                continue;
            };
            let mut answer = None;
            if self.shared.link_is_up(request.from.device) {
                self.receive(&request, &payload, &mut |response, data| {
                    answer = Some((response, data.to_vec()))
                });
            } else if request.transport == Transport::Rc {
                answer = Some((request.answer(Outcome::Silence), Vec::new()));
            }
            let Some((response, data)) = answer else {
                continue;
            };
            let accepted = matches!(response.outcome, Outcome::Done | Outcome::Partial);
            if accepted && data.is_empty() {
                self.take_response(response, &[]);
                continue;
            }
            held.push((response, data));
            if !accepted {
                break;
            }
            if held.len() == HELD_RESPONSES {
                held.drain(..)
                    .for_each(|(response, data)| self.take_response(response, &data));
            }
        }
        self.payload = payload;
        held.into_iter()
            .for_each(|(response, data)| self.take_response(response, &data));
        if let Some(qp) = self.qps.get_mut(&qpn) {
            retired += qp.retire(limit - retired, &mut self.shared);
            qp.flush_receives(&mut self.shared);
        }
        retired
    }

    /// Gives every QP one turn, and returns how many WQEs completed.
    pub fn pass(&mut self) -> usize {
        self.observe()
            .into_iter()
            .map(|qpn| self.work(qpn, usize::MAX))
            .sum()
    }

    /// Catches up with a QP, or with all, before a command takes something away. Hardware would
    /// have started long ago on what was posted before the command.
    pub fn catch_up(&mut self, only_qpn: Option<u32>) {
        if !self.shared.clock.is_real() {
            return;
        }
        match only_qpn.and_then(|qpn| self.qps.get_mut(&qpn)) {
            Some(qp) => {
                qp.observe(&mut self.shared);
                let qpn = qp.qpn;
                self.work(qpn, usize::MAX)
            }
            None => self.pass(),
        };
    }

    /// Moves virtual time to the next timer that is sure to lead somewhere, if there is one.
    fn skip_to_next_timer(&mut self) -> bool {
        let waits = self
            .qps
            .values()
            .filter(|qp| !qp.sq.stalled)
            .filter_map(|qp| qp.sq.wait);
        let next = waits
            .filter(|wait| !wait.endless && wait.until != u64::MAX)
            .map(|wait| wait.until)
            .min();
        let now = self.shared.clock.now();
        let Some(time) = next.filter(|&time| time > now && !self.shared.clock.is_real()) else {
            return false;
        };
        self.shared.clock.jump_to(time);
        true
    }

    pub fn run(&mut self) -> usize {
        let mut total = 0;
        loop {
            let retired = self.pass();
            total += retired;
            if retired == 0 && !self.skip_to_next_timer() {
                return total;
            }
        }
    }

    pub fn step(&mut self) -> bool {
        loop {
            let mut busy = self.observe();
            let served = busy.partition_point(|&qpn| qpn <= self.last_stepped);
            busy.rotate_left(served);
            if let Some(qpn) = busy.into_iter().find(|&qpn| self.work(qpn, 1) == 1) {
                self.last_stepped = qpn;
                return true;
            }
            if !self.skip_to_next_timer() {
                return false;
            }
        }
    }
}
