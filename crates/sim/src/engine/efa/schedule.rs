//! Runs the requests of all QPs in an order drawn from the seed, and carries their packets.

use super::{off_wire, on_wire};
use crate::engine::packet::{Outcome, Request, Response};
use crate::engine::{Dma, Engine, Route};
use crate::wire::efa::status;
use crate::{QpState, Rule, TraceEvent, Transport};
use std::ops::Range;

fn covers(memory: Dma, address: usize) -> bool {
    (memory.address()..memory.address() + memory.len()).contains(&address)
}

impl Engine {
    pub(in crate::engine) fn observe_efa(&mut self) {
        let shared = &mut self.shared;
        shared.end_outages();
        for cq in shared.efa_cqs.all.values_mut() {
            cq.observe(shared.config.doorbells, &mut shared.report);
        }
        self.efa.qps.values_mut().for_each(|qp| qp.observe(shared));
        shared.end_runs();
    }

    /// Advances the requests that are due until `limit` have completed, and returns how many have.
    pub(in crate::engine) fn efa_pass(&mut self, limit: usize) -> usize {
        self.observe_efa();
        let (now, mut due) = (self.shared.clock.now(), Vec::new());
        for qp in self.efa.qps.values() {
            if !qp.stalled && qp.state != QpState::Draining {
                let is_flushed = qp.state.flushes_sends();
                let ready = (qp.work.iter()).filter(|(_, work)| {
                    work.has_packet() && (work.not_before <= now || is_flushed)
                });
                due.extend(ready.map(|(&ticket, _)| (qp.qpn, ticket)));
            }
        }
        if self
            .shared
            .config
            .profile
            .efa
            .is_some_and(|efa| efa.reorders)
        {
            self.shared.random.shuffle(&mut due);
        }
        let (mut payload, mut completed) = (std::mem::take(&mut self.payload), 0);
        for (qpn, ticket) in due {
            completed += usize::from(self.advance(qpn, ticket, &mut payload));
            if completed == limit || self.shared.resetting.is_some() {
                break;
            }
        }
        self.payload = payload;
        self.shared.end_runs();
        if let Some(device) = self.shared.resetting.take() {
            self.reset_device(device);
        }
        completed
    }

    /// Sends what can be sent of one request, and returns whether it has completed.
    fn advance(&mut self, qpn: u16, ticket: u64, payload: &mut Vec<u8>) -> bool {
        while let Some(qp) = self.efa.qps.get_mut(&qpn) {
            let Some(work) = qp.work.get(&ticket) else {
                return true;
            };
            let peer = on_wire(work.wqe.to_qpn);
            let route = self
                .wire
                .as_mut()
                .map_or(Route::Local, |wire| wire.route(peer));
            if route == Route::Full || !work.may_send() {
                return false;
            }
            let Some(request) = qp.emit(ticket, &self.efa.addresses, payload, &mut self.shared)
            else {
                qp.settle(ticket, &mut self.shared);
                return !qp.work.contains_key(&ticket);
            };
            let is_up = self.shared.link_is_up(request.from.device);
            let route = if is_up { route } else { Route::Unreachable };
            if let Some((response, data)) = self.carry_on(route, &request, payload) {
                self.take_efa_response(response, &data);
                if response.outcome != Outcome::Done {
                    let work = self.efa.qps.get(&qpn).and_then(|qp| qp.work.get(&ticket));
                    return work.is_none();
                }
            }
        }
        false
    }

    pub(in crate::engine) fn receive_on_efa(
        &mut self,
        request: &Request,
        payload: &[u8],
        reply: &mut dyn FnMut(Response, &[u8]),
    ) {
        let (shared, qpn) = (&mut self.shared, off_wire(request.to_qpn));
        shared.fetched.clear();
        let device = (0..shared.config.profile.devices).find(|&device| {
            shared.link_is_up(device)
                && shared
                    .gid(device, 0)
                    .is_some_and(|it| it.gid == request.path.gid)
        });
        let qp = (self.efa.qps.get_mut(&qpn)).filter(|qp| Some(qp.port.device) == device);
        let no_qp = Outcome::Refused(status::BAD_DEST_QPN);
        let served = match qp {
            _ if device.is_none() => Err((Outcome::Silence, "no port that is up has its GID")),
            None => Err((no_qp, "there is no such QP")),
            Some(qp) => match qp.reason_to_refuse(request) {
                Some(why) => Err((no_qp, why)),
                None => Ok(qp.respond(request, payload, &self.efa.addresses, shared)),
            },
        };
        let outcome = served.unwrap_or_else(|(outcome, why)| {
            let from = off_wire(request.from_qpn);
            (shared.report).log(format_args!(
                "a packet from qp {from:#x} to qp {qpn:#x} is dropped: {why}"
            ));
            outcome
        });
        if let Some(response) = request.answer(outcome) {
            reply(response, &shared.fetched);
        }
    }

    pub(in crate::engine) fn is_overtaking_efa_receiver(&self, request: &Request) -> bool {
        let qp = self.efa.qps.get(&off_wire(request.to_qpn));
        request.transport == Transport::Ud
            && qp.is_some_and(|qp| qp.reason_to_refuse(request).is_none() && qp.rq.is_empty())
    }

    pub(in crate::engine) fn take_efa_response(&mut self, response: Response, data: &[u8]) {
        if let Some(qp) = self.efa.qps.get_mut(&off_wire(response.to_qpn)) {
            qp.take_response(response, data, &mut self.shared);
        }
    }

    pub(in crate::engine) fn lose_efa_peers(&mut self, qpns: &Range<u32>) {
        (self.efa.qps.values_mut()).for_each(|qp| qp.lose_peers(qpns, &mut self.shared));
    }

    /// The times at which waiting requests are sure to get further.
    pub(in crate::engine) fn efa_timers(&self) -> impl Iterator<Item = u64> {
        let qps = self.efa.qps.values().filter(|qp| !qp.stalled);
        let waiting = qps.flat_map(|qp| qp.work.values());
        waiting
            .filter(|work| work.has_packet() && !work.is_endless)
            .map(|work| work.not_before)
    }

    pub(in crate::engine) fn trace_on_efa(&mut self, event: TraceEvent<'_>) {
        match event {
            TraceEvent::BarrierBOrC => {
                (self.efa.qps.values_mut()).for_each(|qp| qp.sq.trace_barrier());
            }
            TraceEvent::RegisterStore { address, bytes } => self.trace_efa_store(address, bytes),
            TraceEvent::RegisterLoad { address } => {
                let (rule, detail) =
                    match self.efa.qps.values().find(|qp| covers(qp.sq.ring, address)) {
                        Some(qp) => (
                            Rule::RingLoad,
                            format!(
                                "QP {:#x}: a load from its send ring, at {address:#x}",
                                qp.qpn
                            ),
                        ),
                        None => (
                            Rule::DoorbellStore,
                            format!("a load from the register at {address:#x}"),
                        ),
                    };
                self.shared.report.violation(rule, detail);
            }
            TraceEvent::BarrierA | TraceEvent::RecordStore { .. } => {}
        }
        self.shared.end_runs();
    }

    fn trace_efa_store(&mut self, address: usize, bytes: &[u8]) {
        let shared = &mut self.shared;
        let value = <[u8; 4]>::try_from(bytes).map(u32::from_le_bytes).ok();
        for qp in self.efa.qps.values_mut() {
            match value {
                // These two are read from memory.
                _ if covers(qp.sq.ring, address) => return,
                Some(_) if qp.rq.doorbell.address() == address => return,
                Some(value) if qp.sq.doorbell.address() == address => {
                    qp.sq.trace_doorbell(value, &mut shared.report);
                    return qp.ring(value, shared);
                }
                _ => {}
            }
        }
        let mut cqs = shared.efa_cqs.all.values_mut();
        match (
            cqs.find(|cq| cq.setup.doorbell.map(Dma::address) == Some(address)),
            value,
        ) {
            (Some(cq), Some(value)) => cq.ring(value, true, &mut shared.report),
            _ => {
                let detail = format!(
                    "{} bytes at {address:#x} are no 32-bit store to a doorbell",
                    bytes.len()
                );
                shared.report.violation(Rule::DoorbellStore, detail);
            }
        }
    }
}
