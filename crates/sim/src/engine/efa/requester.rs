//! A request, from its WQE to its CQE. Each makes its own way, and none waits for another.

use super::addresses::Addresses;
use super::objects::Qp;
use super::{MAX_RDMA, MTU, on_wire};
use crate::engine::packet::{Outcome, PACKET_BYTES, Request, Response};
use crate::engine::regions::{Snapshot, window};
use crate::engine::{NULL_KEY, Shared};
use crate::wire::address::Path;
use crate::wire::efa::{Completed, Cqe, Wqe, status};
use crate::wire::wqe::{Opcode, Pointer, Rejection, Target};
use crate::{Access, Doorbells, QpState, Rule, Status, Transport};

const RNR_WAIT: u64 = 500_000;
/// A peer that does not answer is given half a second.
const SILENCE_WAIT: u64 = 50_000_000;
const SILENCE_RETRIES: u8 = 10;

pub(super) struct Work {
    pub wqe: Wqe,
    /// The offset of its next packet, if one is still to be sent.
    next: Option<u32>,
    pub unanswered: u32,
    pub not_before: u64,
    /// It waits for a receive, and would do so for ever.
    pub is_endless: bool,
    rnr_retries: u8,
    silences: u8,
    failure: Option<Status>,
    cut: Option<u64>,
    resets: bool,
    snapshot: Option<Snapshot>,
}

impl Work {
    pub fn has_packet(&self) -> bool {
        self.next.is_some()
    }

    /// The packet that notifies the peer waits until those before it have arrived.
    pub fn may_send(&self) -> bool {
        let is_last = |next: u32| self.wqe.length() - u64::from(next) <= PACKET_BYTES as u64;
        let must_wait = self.wqe.opcode == Opcode::WriteImm && self.unanswered > 0;
        self.next.is_some_and(|next| !(must_wait && is_last(next)))
    }

    fn fail(&mut self, status: Status) {
        (self.failure, self.next) = (self.failure.or(Some(status)), None);
    }

    fn retry(&mut self, offset: u32, time: u64) {
        if self.failure.is_none() {
            self.next = Some(self.next.map_or(offset, |next| next.min(offset)));
            self.not_before = time;
        }
    }
}

/// The memory of a buffer. An EFA has no null key.
pub(super) fn check_buffer(
    qp: &Qp,
    buffer: Pointer,
    need: Access,
    shared: &Shared,
) -> Result<(), String> {
    if buffer.key == NULL_KEY {
        return Err(format!("no region has key {NULL_KEY:#x}"));
    }
    shared
        .regions
        .resolve(qp.setup.shape.pd, buffer, need)
        .map(drop)
}

impl Qp {
    /// Takes the WQEs that the doorbell has published, unless stores to it are reported.
    pub(super) fn observe(&mut self, shared: &mut Shared) {
        if self.is_lost {
            return;
        }
        if shared.config.doorbells == Doorbells::Records {
            self.ring(self.sq.rung(), shared);
            self.sq.check_unrung(&mut shared.report);
        }
        if !shared.clock.is_real() {
            self.sq.remember_unrung();
        }
        if self.state == QpState::Error {
            self.flush_receives(shared);
        }
    }

    pub(super) fn ring(&mut self, value: u32, shared: &mut Shared) {
        match self.sq.published(value) {
            _ if self.is_lost => {}
            Ok(count) => {
                // All are taken before any completes, since that lets the driver write again.
                let wqes: Vec<_> = (0..count)
                    .map(|_| self.sq.fetch(self.setup.shape.long_ids))
                    .collect();
                wqes.into_iter()
                    .for_each(|(wqe, verdict)| self.accept(wqe, verdict, shared));
            }
            Err(detail) => {
                (shared.report)
                    .violation(Rule::Publication, format!("QP {:#x}: {detail}", self.qpn));
                self.is_lost = true;
                self.fail_fatally(shared);
            }
        }
    }

    fn name(&self, wqe: &Wqe, rejection: Rejection, shared: &mut Shared) -> Status {
        let wqe = format_args!("WQE qp {:#x} {wqe}", self.qpn);
        (shared.report).bad_wqe(rejection.rule, self.qpn.into(), rejection.detail, wqe);
        rejection.status
    }

    fn check(&self, wqe: &Wqe, shared: &Shared) -> Result<(), Rejection> {
        let has_rdma = self.setup.shape.transport == Transport::Srd
            && shared.config.profile.efa.is_some_and(|efa| efa.has_rdma());
        let (length, most) = (
            wqe.length(),
            if wqe.remote.is_some() { MAX_RDMA } else { MTU },
        );
        Err(if (self.state as u8) < QpState::ReadyToSend as u8 {
            let detail = format!("a request is posted in {}", self.state);
            Rejection::new(Rule::Operation, status::INTERNAL_ERROR, detail)
        } else if wqe.remote.is_some() && !has_rdma {
            Rejection::new(
                Rule::Operation,
                status::UNSUPPORTED_OP,
                "this QP can only SEND",
            )
        } else if length > most.into() {
            let detail = format!("{length} bytes are more than {most}");
            Rejection::new(Rule::DataSegment, status::BAD_LENGTH, detail)
        } else {
            return Ok(());
        })
    }

    fn accept(&mut self, wqe: Wqe, verdict: Result<(), Rejection>, shared: &mut Shared) {
        shared
            .report
            .log(format_args!("WQE qp {:#x} {wqe}", self.qpn));
        if let Err(rejection) = verdict.and_then(|()| self.check(&wqe, shared)) {
            let status = self.name(&wqe, rejection, shared);
            return self.complete(&wqe, status, shared);
        }
        let effect = shared.faults.next_request(self.qpn.into());
        let is_watched = shared.config.watch_buffers && wqe.opcode != Opcode::Read;
        let buffers = wqe.buffers.iter().copied();
        let work = Work {
            next: Some(0),
            unanswered: 0,
            not_before: shared.clock.now().saturating_add(effect.wait),
            is_endless: false,
            rnr_retries: 0,
            silences: 0,
            failure: effect.fail.map(status::of_fault),
            cut: effect.cut,
            resets: effect.reset,
            snapshot: is_watched.then(|| shared.regions.snapshot(self.setup.shape.pd, buffers)),
            wqe,
        };
        shared.tickets += 1;
        self.work.insert(shared.tickets, work);
    }

    /// As on a UD QP, a local error stops the send queue. A remote one fails its request alone.
    pub(super) fn complete(&mut self, wqe: &Wqe, status: Status, shared: &mut Shared) {
        if status::is_local(status) && self.state == QpState::ReadyToSend {
            self.state = QpState::SendError;
        }
        self.sq.complete(&mut shared.report);
        let cqe = Cqe {
            id: wqe.id as u16,
            qpn: self.qpn,
            status,
            opcode: wqe.opcode,
            completed: Completed::Send(self.setup.shape.long_ids.then_some(wqe.id >> 16)),
        };
        shared.complete_on_efa(self.setup.shape.send_cq, cqe);
    }

    /// Completes a request if nothing more can happen to it.
    pub(super) fn settle(&mut self, ticket: u64, shared: &mut Shared) {
        let is_over = |work: &Work| !work.has_packet() && work.unanswered == 0;
        if self.work.get(&ticket).is_some_and(is_over)
            && let Some(work) = self.work.remove(&ticket)
        {
            self.complete(&work.wqe, work.failure.unwrap_or(status::OK), shared);
        }
    }

    /// The next packet of a request, with its payload.
    fn build(
        &self,
        ticket: u64,
        addresses: &Addresses,
        payload: &mut Vec<u8>,
        shared: &Shared,
    ) -> Result<Request, Rejection> {
        let (work, shape) = (&self.work[&ticket], self.setup.shape);
        let (wqe, offset) = (&work.wqe, work.next.unwrap_or(0));
        let gid = addresses.gid(shape.pd, wqe.ah).ok_or_else(|| {
            let detail = format!("the protection domain has no address handle {:#x}", wqe.ah);
            Rejection::new(Rule::Protection, status::INVALID_AH, detail)
        })?;
        let bad_key = |detail| Rejection::new(Rule::Protection, status::INVALID_LKEY, detail);
        let is_read = wqe.opcode == Opcode::Read;
        let need = if is_read {
            Access::LOCAL_WRITE
        } else {
            Access::empty()
        };
        for &buffer in &wqe.buffers {
            check_buffer(self, buffer, need, shared).map_err(bad_key)?;
        }
        payload.clone_from(&wqe.inline);
        let buffers = wqe.buffers.iter().copied().filter(|_| !is_read);
        for part in window(buffers, offset as usize, PACKET_BYTES) {
            let memory = shared
                .regions
                .resolve(shape.pd, part, need)
                .map_err(bad_key)?;
            shared
                .regions
                .device_writes
                .before_read(memory)
                .append_to(payload);
        }
        let target = wqe.remote.map(|remote| Target {
            address: remote.address,
            key: remote.key,
            ..Target::default()
        });
        Ok(Request {
            ticket,
            dc_key: 0,
            target: target.unwrap_or_default(),
            path: Path {
                gid,
                global: true,
                ..Path::default()
            },
            from_qpn: on_wire(self.qpn),
            to_qpn: on_wire(wqe.to_qpn),
            qkey: wqe.qkey,
            srqn: 0,
            psn: 0,
            next_psn: 0,
            length: wqe.length() as u32,
            offset,
            mtu: MTU,
            pkey: 0xffff,
            fetches_ahead: 0,
            source: shared.gid(self.port.device, 0).unwrap_or_default(),
            immediate: wqe.immediate,
            from: self.port,
            transport: shape.transport,
            opcode: wqe.opcode,
            solicited: !shape.unsolicited,
            connects: false,
        })
    }

    /// Sends on a request that is due, or ends its sending.
    pub(super) fn emit(
        &mut self,
        ticket: u64,
        addresses: &Addresses,
        payload: &mut Vec<u8>,
        shared: &mut Shared,
    ) -> Option<Request> {
        let work = self.work.get_mut(&ticket)?;
        if let Some(time) = work.cut.take() {
            shared.cut_link(self.port.device, time);
        }
        if work.resets {
            shared.resetting = Some(self.port.device);
            return None;
        }
        if work.failure.is_some() || self.state.flushes_sends() {
            work.fail(status::FLUSHED);
            return None;
        }
        let pd = self.setup.shape.pd;
        let changed =
            (work.snapshot.take()).and_then(|before| shared.regions.changed_since(pd, &before));
        if let Some(Pointer { address, .. }) = changed {
            let detail = format!("the buffer at {address:#x} changed after it was posted");
            let rejection = Rejection::new(Rule::Ownership, status::OK, detail);
            self.name(&self.work[&ticket].wqe, rejection, shared);
        }
        let built = self.build(ticket, addresses, payload, shared);
        let built =
            built.map_err(|rejection| self.name(&self.work[&ticket].wqe, rejection, shared));
        let work = self.work.get_mut(&ticket)?;
        let request = built.map_err(|status| work.fail(status)).ok()?;
        work.next = (!request.is_last()).then(|| request.offset + PACKET_BYTES as u32);
        work.unanswered += 1;
        Some(request)
    }

    fn silence(&self, wqe: &Wqe) -> Status {
        match self.heard.contains(&(wqe.ah, wqe.to_qpn)) {
            true => status::UNRESPONSIVE,
            false => status::UNREACHABLE,
        }
    }

    pub(super) fn take_response(&mut self, response: Response, data: &[u8], shared: &mut Shared) {
        let Response {
            ticket,
            offset,
            outcome,
            ..
        } = response;
        let Some(mut work) = self.work.remove(&ticket) else {
            return;
        };
        let (now, retries) = (shared.clock.now(), self.attributes.rnr_retry);
        (work.unanswered, work.is_endless) = (work.unanswered.saturating_sub(1), false);
        if outcome != Outcome::Silence {
            self.heard.insert((work.wqe.ah, work.wqe.to_qpn));
        }
        match outcome {
            Outcome::Done | Outcome::Partial => {
                let (pd, buffers) = (self.setup.shape.pd, work.wqe.buffers.iter().copied());
                if let Err(detail) = shared.regions.scatter(pd, buffers, offset as usize, data) {
                    let rejection = Rejection::new(Rule::Protection, status::INVALID_LKEY, detail);
                    work.fail(self.name(&work.wqe, rejection, shared));
                }
            }
            Outcome::Refused(status) => work.fail(status),
            Outcome::NotReady(_) if retries == 7 => {
                work.is_endless = true;
                work.retry(offset, now + RNR_WAIT * u64::from(shared.clock.is_real()));
            }
            Outcome::NotReady(_) if work.rnr_retries < retries => {
                work.rnr_retries += 1;
                work.retry(offset, now + RNR_WAIT);
            }
            Outcome::NotReady(_) => work.fail(status::RNR),
            Outcome::Silence if work.silences < SILENCE_RETRIES => {
                // The packets of one attempt count once.
                work.silences += u8::from(work.not_before <= now);
                work.retry(offset, now + SILENCE_WAIT);
            }
            Outcome::Silence => work.fail(self.silence(&work.wqe)),
        }
        self.work.insert(ticket, work);
        self.settle(ticket, shared);
    }

    /// No answer will come from these QPs.
    pub(super) fn lose_peers(&mut self, qpns: &std::ops::Range<u32>, shared: &mut Shared) {
        let is_lost = |work: &Work| work.unanswered > 0 && qpns.contains(&on_wire(work.wqe.to_qpn));
        let lost: Vec<_> = self.work.extract_if(.., |_, work| is_lost(work)).collect();
        for (_, work) in lost {
            let is_reliable = self.setup.shape.transport.is_reliable();
            let status = if is_reliable {
                self.silence(&work.wqe)
            } else {
                status::OK
            };
            self.complete(&work.wqe, status, shared);
        }
    }
}
