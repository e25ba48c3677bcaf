//! The requester: it turns WQEs into packets, takes the answers, retries and completes.

use super::packet::{Outcome, PACKET_BYTES, Request, Response};
use super::send_queue::{Stage, Wait};
use super::{Access, Event, MAX_MESSAGE, MAX_MTU, Qp, Shared};
use crate::wire::cqe::Kind;
use crate::wire::wqe::{Piece, Pointer, Rejection, Wqe};
use crate::wire::{MASK_24, Status, array, checksum};
use crate::{AtomicReply, QpState, Rule, Transport};
use std::ops::Range;

const LONGEST_FRAME: u32 = (1 << 14) - 1;

/// The wait that an RNR timer code stands for, in nanoseconds.
fn rnr_wait(code: u8) -> u64 {
    let tens_of_microseconds = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    tens_of_microseconds * 10_000
}

impl Qp {
    fn result_travels_in_cqe(&self, wqe: &Wqe, shared: &Shared) -> bool {
        self.setup.requester_scatter
            && wqe.opcode.fetches()
            && (1..=shared.cqe_payload_limit(self.setup.send_cq)).contains(&wqe.length())
    }

    fn check(&self, wqe: &Wqe, shared: &Shared) -> Result<(), Rejection> {
        if let Some(flaw) = &wqe.flaw {
            return Err(flaw.clone());
        }
        let (length, limit) = (
            wqe.length(),
            match self.setup.transport {
                Transport::Ud => MAX_MTU,
                Transport::Ethernet => LONGEST_FRAME,
                _ => MAX_MESSAGE,
            },
        );
        if length > limit as usize {
            let detail = format!("a message of {length} bytes is above this QP's limit of {limit}");
            return Err(Rejection::new(
                Rule::DataSegment,
                Status::LOC_LEN_ERR,
                detail,
            ));
        }
        let need = if wqe.opcode.fetches() {
            Access::LOCAL_WRITE
        } else {
            Access::empty()
        };
        for pointer in wqe.pointers() {
            (shared.regions.resolve(self.setup.pd, pointer, need))
                .map_err(|detail| Rejection::new(Rule::Protection, Status::LOC_PROT_ERR, detail))?;
        }
        if self.result_travels_in_cqe(wqe, shared) && !wqe.control.signalled() {
            let detail = "the result would arrive in a CQE, but the request is unsignalled";
            return Err(Rejection::malformed(Rule::ScatterToCqe, detail));
        }
        Ok(())
    }

    fn reject(&mut self, position: usize, rejection: Rejection, shared: &mut Shared) {
        let posted = &mut self.sq.posted[position];
        shared
            .report
            .bad_wqe(rejection.rule, self.qpn, rejection.detail, &posted.wqe);
        posted.stage = Stage::Failed(rejection.status);
    }

    /// Checks the next WQE, lets the faults have their say, and gives it its sequence numbers.
    fn admit(&mut self, shared: &mut Shared) {
        let position = self.sq.next;
        shared.report.log(&self.sq.posted[position].wqe);
        if let Err(rejection) = self.check(&self.sq.posted[position].wqe, shared) {
            return self.reject(position, rejection, shared);
        }
        let mut effect = shared.faults.next_request(self.qpn);
        if let Some(time) = effect.cut {
            shared.cut_link(self.port.device, time);
        }
        if effect.move_gids {
            shared.move_gids(self.port.device);
        }
        if effect.reset {
            (shared.resetting, effect.wait) = (Some(self.port.device), u64::MAX);
        }
        if effect.wait > 0 {
            let until = shared.clock.now().saturating_add(effect.wait);
            self.sq.wait = Some(Wait {
                until,
                endless: false,
            });
        }
        let psn = self.attributes.send_psn;
        self.attributes.send_psn = self.psn_after(psn, &self.sq.posted[position].wqe);
        let posted = &mut self.sq.posted[position];
        posted.psn = psn;
        posted.stage = effect
            .fail
            .map_or(Stage::Sending { sent: 0 }, Stage::Failed);
        // Here, because a WQE is admitted once however often the queue is rewound.
        let key = u32::from_be_bytes(posted.wqe.control.immediate);
        if let (Some(umr), None) = (&posted.wqe.umr, effect.fail)
            && let Err(detail) = shared.regions.rebind(self.setup.pd, self.qpn, key, umr)
        {
            let rejection = Rejection::new(Rule::Protection, Status::MW_BIND_ERR, detail);
            self.reject(position, rejection, shared);
        }
    }

    fn psn_after(&self, psn: u32, wqe: &Wqe) -> u32 {
        let packets = (wqe.length() as u32)
            .div_ceil(self.attributes.mtu.max(256))
            .max(1);
        if wqe.opcode.is_local() {
            psn
        } else {
            (psn + packets) & MASK_24
        }
    }

    fn is_waiting(&mut self, shared: &Shared) -> bool {
        let over = |wait: &mut Wait| {
            wait.until <= shared.clock.now() || wait.endless && !shared.clock.is_real()
        };
        self.sq.wait.take_if(over);
        self.sq.wait.is_some()
    }

    fn fetches_in_flight(&self) -> usize {
        let started = self.sq.posted.range(..self.sq.next);
        started
            .filter(|posted| posted.stage == Stage::Sent && posted.wqe.opcode.fetches())
            .count()
    }

    /// Readies the next packet, if one may leave now, and returns the QP that it is for.
    pub(super) fn prepare(&mut self, shared: &mut Shared) -> Option<u32> {
        if self.sq.next >= self.sq.rung
            || self.sq.stalled
            || self.state.flushes_sends()
            || self.is_waiting(shared)
            || self.must_disconnect_first()
        {
            return None;
        }
        let posted = &self.sq.posted[self.sq.next];
        if posted.stage == Stage::Published {
            let allowed_in_flight = if posted.wqe.control.waits_for_fetches() {
                Some(0)
            } else {
                posted
                    .wqe
                    .opcode
                    .fetches()
                    .then(|| usize::from(self.attributes.max_fetches_out.max(1)) - 1)
            };
            if self.state == QpState::Draining
                || allowed_in_flight.is_some_and(|most| self.fetches_in_flight() > most)
            {
                return None;
            }
            self.admit(shared);
        }
        let waiting = self.is_waiting(shared);
        let posted = &self.sq.posted[self.sq.next];
        let ready = matches!(posted.stage, Stage::Sending { .. }) && !waiting;
        ready.then(|| self.peer_of(&posted.wqe))
    }

    /// Builds the packet that [`prepare`](Self::prepare) readied. A no-op or a UMR has none.
    pub(super) fn emit(&mut self, payload: &mut Vec<u8>, shared: &mut Shared) -> Option<Request> {
        let position = self.sq.next;
        let posted = &self.sq.posted[position];
        let Stage::Sending { sent } = posted.stage else {
            return None;
        };
        let wqe = &posted.wqe;
        if sent == 0 {
            shared.tickets += 1;
        }
        let request = Request {
            ticket: if sent == 0 {
                shared.tickets
            } else {
                posted.ticket
            },
            target: wqe.target.unwrap_or_default(),
            path: wqe
                .datagram
                .map_or(self.attributes.path, |datagram| datagram.path),
            from_qpn: self.qpn,
            to_qpn: self.peer_of(wqe),
            // A key with its top bit set stands for the QP's own.
            qkey: wqe
                .datagram
                .map(|datagram| datagram.qkey)
                .filter(|qkey| qkey >> 31 == 0)
                .unwrap_or(self.attributes.qkey),
            dc_key: wqe.datagram.map_or(0, |datagram| datagram.dc_key),
            srqn: wqe.srqn.unwrap_or(0),
            connects: sent == 0 && self.connects(),
            psn: posted.psn,
            next_psn: self.psn_after(posted.psn, wqe),
            length: wqe.length() as u32,
            offset: sent as u32,
            mtu: self.attributes.mtu,
            pkey: self.pkey(shared),
            fetches_ahead: match wqe.opcode.fetches() {
                true => self.fetches_in_flight() as u8,
                false => 0,
            },
            // An address vector holds only the slot's number.
            source: wqe.datagram.map_or(self.attributes.source, |to| {
                let entry = shared.gid(self.port.device, to.path.source_gid_index);
                entry.unwrap_or_default()
            }),
            immediate: wqe.control.immediate,
            from: self.port,
            transport: self.setup.transport,
            opcode: wqe.opcode,
            solicited: wqe.control.solicited(),
        };
        payload.clear();
        if !wqe.opcode.fetches()
            && let Err(detail) = self.gather(wqe, sent, payload, shared)
        {
            self.reject(
                position,
                Rejection::new(Rule::Protection, Status::LOC_PROT_ERR, detail),
                shared,
            );
            return None;
        }
        // Once the data has left, a change is harmless; UCX reuses a buffer on the peer's word.
        if request.is_last()
            && let Some(buffers) = &posted.buffers
            && let Some(buffer) = shared.regions.changed_since(self.setup.pd, buffers)
        {
            let detail = format_args!("{buffer} changed after publication, before it was sent");
            shared
                .report
                .bad_wqe(Rule::Ownership, self.qpn, detail, wqe);
        }
        if wqe.checksums != 0 {
            checksum::fill(payload, wqe.checksums);
        }

        let posted = &mut self.sq.posted[position];
        let is_local = request.opcode.is_local();
        posted.ticket = request.ticket;
        posted.stage = match request.is_last() {
            false => Stage::Sending {
                sent: sent + PACKET_BYTES,
            },
            true if is_local || request.transport == Transport::Ethernet => Stage::Done,
            true => Stage::Sent,
        };
        self.sq.next += usize::from(request.is_last());
        (!is_local).then_some(request)
    }

    fn gather(
        &self,
        wqe: &Wqe,
        offset: usize,
        payload: &mut Vec<u8>,
        shared: &Shared,
    ) -> Result<(), String> {
        let mut skip = offset;
        for piece in &wqe.pieces {
            let from = skip.min(piece.len());
            let length = (piece.len() - from).min(PACKET_BYTES - payload.len());
            skip -= from;
            match piece {
                _ if length == 0 => {}
                Piece::Inline(bytes) => payload.extend_from_slice(&bytes[from..from + length]),
                Piece::Pointer(pointer) => {
                    let part = Pointer {
                        length: length as u32,
                        address: pointer.address + from as u64,
                        ..*pointer
                    };
                    let regions = &shared.regions;
                    (regions.device_writes)
                        .before_read(regions.resolve(self.setup.pd, part, Access::empty())?)
                        .append_to(payload);
                }
            }
        }
        Ok(())
    }

    pub(super) fn take_response(&mut self, response: Response, data: &[u8], shared: &mut Shared) {
        let mut started = self.sq.posted.iter().take(self.sq.next + 1);
        let Some(position) = started.position(|posted| posted.ticket == response.ticket) else {
            return;
        };
        if self.state.flushes_sends() || matches!(self.sq.posted[position].stage, Stage::Failed(_))
        {
            return;
        }
        let retries = self.attributes.retries;
        match response.outcome {
            Outcome::Partial | Outcome::Done => {
                if let Err(detail) =
                    self.store_result(position, response.offset as usize, data, shared)
                {
                    self.reject(
                        position,
                        Rejection::new(Rule::Protection, Status::LOC_PROT_ERR, detail),
                        shared,
                    );
                } else if response.outcome == Outcome::Done {
                    self.sq.posted[position].stage = Stage::Done;
                    (self.sq.retries_used, self.sq.rnr_retries_used) = (0, 0);
                }
            }
            Outcome::Refused(status) => self.give_up(position, status),
            Outcome::NotReady(timer) if retries.rnr_retry == 7 => {
                self.retry(position, rnr_wait(timer), true, shared)
            }
            Outcome::NotReady(timer) if self.sq.rnr_retries_used < retries.rnr_retry => {
                self.sq.rnr_retries_used += 1;
                self.retry(position, rnr_wait(timer), false, shared);
            }
            Outcome::NotReady(_) => self.give_up(position, Status::RNR_RETRY_EXC_ERR),
            Outcome::Silence => {
                let exhausted = self.sq.retries_used >= retries.retry_count;
                // Hardware waits for ever on a timeout of 0; a test is better served by an error.
                let exponent = if retries.timeout == 0 {
                    14
                } else {
                    retries.timeout & 31
                };
                self.sq.retries_used = self.sq.retries_used.saturating_add(1);
                self.retry(position, 4096 << exponent, false, shared);
                if exhausted {
                    self.give_up(position, Status::RETRY_EXC_ERR);
                }
            }
        }
    }

    pub(super) fn lose_peers(&mut self, qpns: &Range<u32>, shared: &mut Shared) {
        let reliable = self.setup.transport.is_reliable();
        let outcome = if reliable {
            Outcome::Silence
        } else {
            Outcome::Done
        };
        let unanswered = self.sq.posted.iter().filter(|posted| {
            let has_left = posted.stage == Stage::Sent
                || reliable && matches!(posted.stage, Stage::Sending { sent: 1.. });
            has_left && qpns.contains(&self.peer_of(&posted.wqe))
        });
        let tickets: Vec<_> = unanswered.map(|posted| posted.ticket).collect();
        for ticket in tickets {
            self.take_response(
                Response {
                    ticket,
                    to_qpn: self.qpn,
                    offset: 0,
                    outcome,
                },
                &[],
                shared,
            );
        }
    }

    fn peer_of(&self, wqe: &Wqe) -> u32 {
        wqe.datagram
            .map_or(self.attributes.peer_qpn, |datagram| datagram.qpn)
    }

    fn store_result(
        &mut self,
        position: usize,
        offset: usize,
        data: &[u8],
        shared: &mut Shared,
    ) -> Result<(), String> {
        let wqe = &self.sq.posted[position].wqe;
        let swapped;
        let data = if wqe.opcode.is_atomic()
            && shared.config.profile.atomic_reply == AtomicReply::HostOrder
        {
            swapped = u64::from_be_bytes(array(data, 0)).to_ne_bytes();
            &swapped
        } else {
            data
        };
        if self.result_travels_in_cqe(wqe, shared) {
            self.sq.posted[position].result = data.to_vec();
            return Ok(());
        }
        shared
            .regions
            .scatter(self.setup.pd, wqe.pointers(), offset, data)
    }

    /// Takes back the WQE at `position` and all later ones, which the responder has ignored.
    fn rewind(&mut self, position: usize) {
        for posted in self
            .sq
            .posted
            .iter_mut()
            .take(self.sq.next + 1)
            .skip(position)
        {
            posted.ticket = 0;
            if !matches!(posted.stage, Stage::Published | Stage::Failed(_)) {
                posted.stage = Stage::Sending { sent: 0 };
            }
        }
        self.sq.next = position;
    }

    fn retry(&mut self, position: usize, wait: u64, endless: bool, shared: &Shared) {
        self.rewind(position);
        self.sq.wait = Some(Wait {
            until: shared.clock.now().saturating_add(wait),
            endless,
        });
    }

    fn give_up(&mut self, position: usize, status: Status) {
        self.rewind(position);
        self.sq.posted[position].stage = Stage::Failed(status);
    }

    /// Completes up to `limit` finished WQEs in order, and returns how many.
    pub(super) fn retire(&mut self, limit: usize, shared: &mut Shared) -> usize {
        let mut retired = 0;
        self.sq.has_failed &= self.state.flushes_sends();
        while retired < limit && self.sq.rung > 0 && !self.sq.stalled {
            let failure = match self.sq.posted[0].stage {
                Stage::Done if !self.sq.has_failed => None,
                _ if self.state.flushes_sends() => Some(Status::WR_FLUSH_ERR),
                Stage::Failed(status) => Some(status),
                _ => break,
            };
            self.retire_first(failure, shared);
            self.sq.has_failed |= failure.is_some() && self.state.flushes_sends();
            retired += 1;
        }
        if self.state == QpState::Draining
            && self.is_drained()
            && std::mem::take(&mut self.attributes.announce_drained)
        {
            shared.report.event(Event::SendQueueDrained(self.qpn));
        }
        retired
    }

    pub fn is_drained(&self) -> bool {
        self.sq
            .posted
            .front()
            .is_none_or(|posted| posted.stage == Stage::Published)
    }

    fn retire_first(&mut self, failure: Option<Status>, shared: &mut Shared) {
        let Some(posted) = self.sq.posted.pop_front() else {
            return;
        };
        self.sq.next = self.sq.next.saturating_sub(1);
        self.sq.rung -= 1;
        let wqe = &posted.wqe;
        if wqe.flaw.is_none() && self.sq.read(posted.index, posted.bytes.len()) != posted.bytes {
            shared.report.bad_wqe(
                Rule::Ownership,
                self.qpn,
                "the WQE changed between publication and completion",
                wqe,
            );
        }
        let (kind, payload) = match failure {
            Some(status) => (
                Kind::SendFailed {
                    opcode: wqe.control.opcode,
                    status,
                },
                &[][..],
            ),
            None if wqe.control.signalled() => (
                Kind::Sent {
                    opcode: wqe.opcode,
                    length: wqe.length() as u32,
                },
                &posted.result[..],
            ),
            None => return,
        };
        self.sq.reported = self
            .sq
            .posted
            .front()
            .map_or(self.sq.published, |next| next.index);
        self.complete(kind, posted.index, payload, shared);
        if failure.is_some() {
            self.fail_sends(shared);
        }
    }
}
