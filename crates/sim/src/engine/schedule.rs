//! Decides whose turn it is, and carries packets from requesters to responders.

use super::packet::{Outcome, Request, Response};
use super::{Engine, Route, Wire};
use std::ops::Range;

/// How many fetched packets are held back before they are delivered regardless.
const HELD_RESPONSES: usize = 64;

impl Engine {
    /// Reads every doorbell record, and returns the QPs that have requests, next in turn first.
    pub fn observe(&mut self) -> Vec<u32> {
        if self.is_efa() {
            self.observe_efa();
            return Vec::new();
        }
        self.watched_cqs.sweep();
        self.watched_srqs.sweep();
        self.watched_qps.sweep();
        self.observe_awake()
    }

    fn observe_awake(&mut self) -> Vec<u32> {
        let shared = &mut self.shared;
        shared.end_outages();
        for cqn in self.watched_cqs.take_due() {
            if let Some(cq) = shared.cqs.get_mut(&cqn) {
                cq.observe(&mut shared.report);
                self.watched_cqs
                    .awake
                    .extend(cq.is_armed_by_register().then_some(cqn));
            }
        }
        for srqn in self.watched_srqs.take_due() {
            if let Some(srq) = shared.srqs.get_mut(&srqn) {
                srq.observe(&mut shared.report);
            }
        }
        if std::mem::take(&mut shared.overrun) {
            self.watched_qps.awake.extend(self.qps.keys());
        }
        let mut busy = Vec::new();
        for qpn in self.watched_qps.take_due() {
            let Some(qp) = self.qps.get_mut(&qpn) else {
                continue;
            };
            let is_dead = |cqn| shared.cqs.get(&cqn).is_some_and(|cq| cq.dead);
            if is_dead(qp.setup.send_cq) || is_dead(qp.setup.receive_cq) {
                qp.fail_fatally(shared);
            }
            qp.observe(shared);
            if !qp.sq.posted.is_empty() || qp.attributes.announce_drained {
                self.watched_qps.awake.insert(qpn);
            }
            if qp.sq.rung > 0 || qp.attributes.announce_drained {
                busy.push(qpn);
            }
        }
        let served = busy.partition_point(|&qpn| qpn <= self.last_served);
        busy.rotate_left(served);
        busy
    }

    /// Serves a packet that has arrived.
    pub fn receive(
        &mut self,
        request: &Request,
        payload: &[u8],
        reply: &mut dyn FnMut(Response, &[u8]),
    ) {
        if self.is_efa() {
            return self.receive_on_efa(request, payload, reply);
        }
        if let Some(qp) = self.qps.get_mut(&request.to_qpn) {
            return qp.respond(request, payload, reply, &mut self.shared);
        }
        self.shared.report.log(format_args!(
            "a packet from qp {:#x} finds no qp {:#x}",
            request.from_qpn, request.to_qpn
        ));
        if let Some(response) = request.answer(Outcome::Silence) {
            reply(response, &[]);
        }
    }

    /// Whether this unreliable packet would be dropped only because the receiving program has not
    /// had the CPU. With a core of its own, as beside a real NIC, it would have kept up.
    pub fn is_overtaking_receiver(&mut self, request: &Request) -> bool {
        if self.is_efa() {
            return self.is_overtaking_efa_receiver(request);
        }
        self.qps
            .get_mut(&request.to_qpn)
            .is_some_and(|qp| qp.is_overtaken_by(request, &mut self.shared))
    }

    /// Gives a QP the answer to one of its requests.
    pub fn take_response(&mut self, response: Response, data: &[u8]) {
        if self.is_efa() {
            return self.take_efa_response(response, data);
        }
        if let Some(qp) = self.qps.get_mut(&response.to_qpn) {
            qp.take_response(response, data, &mut self.shared);
        }
    }

    /// Completes the requests of a QP that have their answers.
    pub fn retire(&mut self, qpn: u32) {
        if let Some(qp) = self.qps.get_mut(&qpn) {
            qp.retire(usize::MAX, &mut self.shared);
        }
    }

    /// No answer will come from these QP numbers: their process is dead.
    pub fn lose_peers(&mut self, qpns: Range<u32>) {
        self.lose_efa_peers(&qpns);
        self.qps
            .values_mut()
            .for_each(|qp| qp.lose_peers(&qpns, &mut self.shared));
    }

    /// Sends a packet, and returns its answer if that is known at once.
    fn carry(
        &mut self,
        mut route: Route,
        request: &Request,
        payload: &[u8],
    ) -> Option<(Response, Vec<u8>)> {
        if let Some(why) = request.reason_to_stay(&self.shared) {
            let qpn = request.from_qpn;
            (self.shared.report).log(format_args!("a packet from qp {qpn:#x} is lost: {why}"));
            route = Route::Unreachable;
        }
        self.carry_on(route, request, payload)
    }

    pub(super) fn carry_on(
        &mut self,
        route: Route,
        request: &Request,
        payload: &[u8],
    ) -> Option<(Response, Vec<u8>)> {
        let mut answer = None;
        match (route, &mut self.wire) {
            (Route::Open, Some(wire)) => {
                wire.send(request, payload);
                (self.last_served, self.sent_out) = (request.from_qpn, true);
            }
            (Route::Local, _) => self.receive(request, payload, &mut |response, data| {
                answer = Some((response, data.to_vec()))
            }),
            _ => {
                answer = request
                    .answer(Outcome::Silence)
                    .map(|response| (response, Vec::new()))
            }
        }
        answer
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
            let Some(peer) = (retired + qp.sq.next < limit)
                .then(|| qp.prepare(&mut self.shared))
                .flatten()
            else {
                break;
            };
            let route = match &mut self.wire {
                _ if !self.shared.link_is_up(qp.port.device) => Route::Unreachable,
                Some(wire) => wire.route(peer),
                None => Route::Local,
            };
            if route == Route::Full {
                break;
            }
            let Some(request) = qp.emit(&mut payload, &mut self.shared) else {
                continue;
            };
            if request.transport == crate::Transport::Ethernet {
                if self.shared.link_is_up(request.from.device) {
                    self.carry_frame(&mut payload);
                }
                continue;
            }
            let Some((response, data)) = self.carry(route, &request, &payload) else {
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
        self.shared.end_runs();
        if let Some(device) = self.shared.resetting.take() {
            self.reset_device(device);
        }
        retired
    }

    /// Gives every QP one turn, and returns how many WQEs completed.
    pub fn pass(&mut self) -> usize {
        if self.is_efa() {
            return self.efa_pass(usize::MAX);
        }
        self.observe()
            .into_iter()
            .map(|qpn| self.work(qpn, usize::MAX))
            .sum()
    }

    /// Makes this engine one of a fabric's, with these QP numbers and in real time.
    pub fn connect_to(&mut self, qpns: Range<u32>, wire: Box<dyn Wire>) {
        (self.qpns, self.wire) = (qpns, Some(wire));
        self.shared.clock.set_real(true);
    }

    /// Lends the engine to its wire, if it has one, and returns how many packets arrived.
    fn take_from_wire(
        &mut self,
        deliver: fn(&mut (dyn Wire + 'static), &mut Self) -> usize,
    ) -> usize {
        self.wire.take().map_or(0, |mut wire| {
            let arrived = deliver(&mut *wire, self);
            self.shared.end_runs();
            self.wire = Some(wire);
            arrived
        })
    }

    /// Takes what has arrived over the wire, and makes a pass. Returns whether anything happened,
    /// and whether the caller may sleep until the wire wakes it.
    pub fn turn(&mut self) -> (bool, bool) {
        let arrived = self.take_from_wire(Wire::deliver);
        let worked = (arrived + self.pass() > 0) | std::mem::take(&mut self.sent_out);
        let may_sleep = self.wire.as_mut().is_none_or(|wire| {
            wire.notify();
            !worked && wire.prepare_to_sleep()
        });
        (worked, may_sleep)
    }

    /// Catches up with a QP, or with all, before a command takes something away. Hardware would
    /// have started long ago on what was posted before the command, and taken the answers that came.
    pub fn catch_up(&mut self, only_qpn: Option<u32>) {
        if !self.shared.clock.is_real() {
            return;
        }
        self.take_from_wire(Wire::deliver_answers);
        match only_qpn.and_then(|qpn| self.qps.get_mut(&qpn)) {
            Some(qp) => {
                qp.observe(&mut self.shared);
                let qpn = qp.qpn;
                self.watched_qps.awake.insert(qpn);
                self.work(qpn, usize::MAX)
            }
            None => self.pass(),
        };
        self.wire.iter_mut().for_each(|wire| wire.notify());
    }

    /// As [`catch_up`](Self::catch_up) with all QPs. Unless a doorbell `has_rung` since the last
    /// call, no idle QP can have new requests, so none is looked at.
    pub fn catch_up_with_sends(&mut self, has_rung: impl FnOnce() -> bool) {
        if !self.shared.clock.is_real() {
            return;
        }
        if self.is_efa() || has_rung() {
            return self.catch_up(None);
        }
        self.take_from_wire(Wire::deliver_answers);
        for qpn in self.observe_awake() {
            self.work(qpn, usize::MAX);
        }
        self.wire.iter_mut().for_each(|wire| wire.notify());
    }

    /// Moves virtual time to the next timer that is sure to lead somewhere, if there is one.
    fn skip_to_next_timer(&mut self) -> bool {
        let waits = (self.watched_qps.awake.iter())
            .filter_map(|qpn| self.qps.get(qpn))
            .filter(|qp| !qp.sq.stalled)
            .filter_map(|qp| qp.sq.wait);
        let now = self.shared.clock.now();
        let next = waits
            .filter(|wait| !wait.endless)
            .map(|wait| wait.until)
            .chain(self.efa_timers())
            .filter(|until| (now + 1..u64::MAX).contains(until))
            .min();
        let Some(time) = next.filter(|_| !self.shared.clock.is_real()) else {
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
            if self.is_efa() && self.efa_pass(1) == 1 {
                return true;
            }
            if let Some(qpn) = self
                .observe()
                .into_iter()
                .find(|&qpn| self.work(qpn, 1) == 1)
            {
                self.last_served = qpn;
                return true;
            }
            if !self.skip_to_next_timer() {
                return false;
            }
        }
    }
}
