//! The responder: it serves the packets that arrive at a QP.

use super::packet::{Outcome, Request, Response};
use super::receive_queue::Receive;
use super::regions::window;
use super::xrc::Resources;
use super::{Access, Event, Pd, Qp, Shared};
use crate::wire::Status;
use crate::wire::address::GRH_BYTES;
use crate::wire::cqe::{Kind, Source};
use crate::wire::wqe::{Opcode, Pointer, Rejection};
use crate::{LinkLayer, QpState, Rule, Transport};

/// UCX orders its writes by reading a key that it makes through DevX. The sim has no DevX, so UCX
/// sends its placeholder for that key, and the sim answers as the real key would.
fn is_ucx_flush(request: &Request, transport: Transport) -> bool {
    let target = request.target;
    let is_placeholder = match transport {
        // Its DC address carries only the second byte, which it takes from the process id.
        Transport::DcTarget => target.key & !0xff00 == 0,
        _ => target.key == 0xff,
    };
    is_placeholder && (request.opcode, target.address, request.length) == (Opcode::Read, 0, 8)
}

/// Why a packet was not served.
enum Refusal {
    Ignored(&'static str),
    NoReceive,
    /// The request is at fault; the status is the requester's.
    Request(Rejection),
    /// The receive WQE is at fault; the status is the responder's.
    Receive(Rejection),
}

fn access_error(detail: String) -> Rejection {
    Rejection::new(Rule::Protection, Status::REM_ACCESS_ERR, detail)
}

/// Stands in for the requester's WQE, which may be in another process.
fn describe(request: &Request) -> String {
    let Request {
        from_qpn,
        opcode,
        length,
        target,
        ..
    } = request;
    let remote = match opcode.is_send() {
        true => String::new(),
        false => format!(" remote[{:#x} rkey {:#x}]", target.address, target.key),
    };
    format!("WQE qp {from_qpn:#x} {opcode} {length} bytes{remote}")
}

impl Qp {
    /// Serves one packet. The answer is given before any CQE appears, because a process may exit as
    /// soon as it sees the CQE.
    pub(super) fn respond(
        &mut self,
        request: &Request,
        payload: &[u8],
        reply: &mut dyn FnMut(Response, &[u8]),
        shared: &mut Shared,
    ) {
        self.on_connection(request, |qp| {
            qp.respond_to_peer(request, payload, reply, shared)
        });
    }

    fn respond_to_peer(
        &mut self,
        request: &Request,
        payload: &[u8],
        reply: &mut dyn FnMut(Response, &[u8]),
        shared: &mut Shared,
    ) {
        // A DC target loses only the one connection, and goes on serving other initiators.
        let can_fail = self.setup.transport != Transport::DcTarget;
        let mut answer = |outcome, data: &[u8]| {
            if let Some(response) = request.answer(outcome) {
                reply(response, data);
            }
        };
        let mut fetched = std::mem::take(&mut shared.fetched);
        fetched.clear();
        match self.serve(request, payload, &mut fetched, shared) {
            Ok(()) if request.is_last() => {
                answer(Outcome::Done, &fetched);
                (self.attributes.receive_psn, self.expected_offset) = (request.next_psn, 0);
                self.complete_receive(request, payload, shared);
            }
            Ok(()) => {
                self.expected_offset = request.offset + request.packet_length() as u32;
                if request.opcode == Opcode::Read {
                    answer(Outcome::Partial, &fetched);
                }
            }
            Err(Refusal::Ignored(why)) => {
                shared.report.log(format_args!(
                    "qp {:#x} ignores a packet from qp {:#x}: {why}",
                    self.qpn, request.from_qpn
                ));
                answer(Outcome::Silence, &[]);
            }
            Err(Refusal::NoReceive) => {
                shared.report.log(format_args!(
                    "qp {:#x} has no receive for qp {:#x}",
                    self.qpn, request.from_qpn
                ));
                answer(
                    Outcome::NotReady(self.attributes.retries.min_rnr_timer),
                    &[],
                );
            }
            Err(Refusal::Request(Rejection {
                rule,
                status,
                detail,
            })) => {
                shared
                    .report
                    .bad_wqe(rule, self.qpn, detail, describe(request));
                answer(Outcome::Refused(status), &[]);
                if can_fail && request.transport.is_reliable() {
                    shared.report.event(match status {
                        Status::REM_ACCESS_ERR => Event::QpAccessError(self.qpn),
                        _ => Event::QpRequestError(self.qpn),
                    });
                    self.enter(QpState::Error, shared);
                }
            }
            Err(Refusal::Receive(Rejection {
                rule,
                status,
                detail,
            })) => {
                let too_short = status == Status::LOC_LEN_ERR;
                if let Some(receive) = &self.filling {
                    shared.report.bad_wqe(rule, self.qpn, detail, receive);
                }
                answer(
                    Outcome::Refused(if too_short {
                        Status::REM_INV_REQ_ERR
                    } else {
                        Status::REM_OP_ERR
                    }),
                    &[],
                );
                if let Some(receive) = self.filling.take() {
                    self.fail_receive(&receive, status, shared);
                }
                if can_fail {
                    self.enter(QpState::Error, shared);
                }
            }
        }
        shared.fetched = fetched;
        self.flush_receives(shared);
    }

    pub(super) fn is_overtaken_by(&mut self, request: &Request, shared: &mut Shared) -> bool {
        /// Unread completions that show a stream, not a test of what a missing receive does.
        const BACKLOG: u32 = 16;
        let needs_receive = request.opcode.is_send() || request.opcode == Opcode::WriteImm;
        if request.transport.is_reliable() || !needs_receive || self.filling.is_some() {
            return false;
        }
        // The backlog is read first: a program posts new receives after it has polled.
        let cq = shared
            .cqs
            .get_mut(&self.setup.receive_cq)
            .filter(|cq| !cq.setup.ignore_overrun);
        let behind = cq.is_some_and(|cq| cq.unconsumed(&mut shared.report) >= BACKLOG);
        let queue = self
            .setup
            .srq
            .and_then(|srqn| shared.srqs.get_mut(&srqn))
            .unwrap_or(&mut self.rq);
        behind && self.state != QpState::Reset && queue.is_empty(&mut shared.report)
    }

    fn serve(
        &mut self,
        request: &Request,
        payload: &[u8],
        fetched: &mut Vec<u8>,
        shared: &mut Shared,
    ) -> Result<(), Refusal> {
        if let Some(why) = self.reason_to_ignore(request, shared) {
            return Err(Refusal::Ignored(why));
        }
        self.expected_offset = 0;
        if self.state == QpState::ReadyToReceive
            && request.transport.is_connected()
            && !std::mem::replace(&mut self.established, true)
        {
            shared.report.event(Event::Established(self.qpn));
        }
        self.check_dc_key(request).map_err(Refusal::Request)?;
        self.check_limits(request).map_err(Refusal::Request)?;
        let Resources { srq, pd } =
            (self.resources_for(request, shared)).map_err(Refusal::Request)?;
        let denied = |detail| Refusal::Request(access_error(detail));
        if request.opcode.is_send() {
            let revoked = (request.opcode == Opcode::SendInvalidate)
                .then(|| u32::from_be_bytes(request.immediate));
            if let Some(key) = revoked {
                // A target has no send queue, so no window can have been bound to it.
                let qpn = (!self.setup.transport.is_target()).then_some(self.qpn);
                (shared.regions.check_invalidation(pd, qpn, key)).map_err(denied)?;
            }
            self.claim_receive(srq, shared)?;
            (self.place(request, payload, shared)).map_err(Refusal::Receive)?;
            if let Some(key) = revoked.filter(|_| request.is_last()) {
                shared.regions.invalidate(key);
            }
            return Ok(());
        }
        if is_ucx_flush(request, self.setup.transport) {
            fetched.extend([0; 8]);
            return Ok(());
        }
        let (whole, need) = self
            .check_remote_access(request, pd, shared)
            .map_err(Refusal::Request)?;
        if request.opcode == Opcode::WriteImm {
            self.claim_receive(srq, shared)?;
        }
        if request.length == 0 {
            return Ok(());
        }
        let target = request.target;
        let part = Pointer {
            length: request.packet_length() as u32,
            key: whole.key,
            address: whole.address + u64::from(request.offset),
        };
        let memory = match request.opcode {
            Opcode::Read => shared.regions.resolve(pd, part, need),
            _ => shared.regions.resolve_to_write(pd, part, need),
        };
        let memory = memory.map_err(denied)?;
        if request.opcode.fetches() {
            shared.regions.device_writes.before_read(memory);
        }
        match request.opcode {
            Opcode::Read => memory.append_to(fetched),
            Opcode::FetchAdd => fetched.extend(
                memory
                    .update(|old| old.wrapping_add(target.swap_or_add))
                    .to_be_bytes(),
            ),
            Opcode::CompareSwap => {
                let swap = |old| {
                    if old == target.compare {
                        target.swap_or_add
                    } else {
                        old
                    }
                };
                fetched.extend(memory.update(swap).to_be_bytes());
            }
            _ => shared.regions.device_writes.write(memory, payload),
        }
        Ok(())
    }

    /// Checks the whole message, so that a refused one changes nothing, and returns the range of a
    /// region that it names and the right that it needs there.
    fn check_remote_access(
        &self,
        request: &Request,
        pd: Pd,
        shared: &Shared,
    ) -> Result<(Pointer, Access), Rejection> {
        let Request {
            opcode,
            target,
            length,
            ..
        } = *request;
        let need = match opcode {
            Opcode::Read => Access::REMOTE_READ,
            _ if opcode.is_atomic() => Access::REMOTE_ATOMIC,
            _ => Access::REMOTE_WRITE,
        };
        let invalid =
            |rule, detail: String| Err(Rejection::new(rule, Status::REM_INV_REQ_ERR, detail));
        if !self.attributes.access.contains(need) {
            return invalid(
                Rule::Protection,
                format!("the QP's access flags do not allow {opcode}"),
            );
        }
        if opcode.is_atomic() && target.address % 8 != 0 {
            return invalid(
                Rule::Atomic,
                format!("{:#x} is not aligned to 8 bytes", target.address),
            );
        }
        let named = Pointer {
            length,
            key: target.key,
            address: target.address,
        };
        if length == 0 {
            return Ok((named, need));
        }
        let regions = &shared.regions;
        let (range, need) =
            (regions.behind_window(pd, self.qpn, named, need)).map_err(access_error)?;
        regions.resolve(pd, range, need).map_err(access_error)?;
        Ok((range, need))
    }

    fn claim_receive(&mut self, srq: Option<u32>, shared: &mut Shared) -> Result<(), Refusal> {
        while self.filling.is_none() {
            let queue = srq
                .and_then(|srqn| shared.srqs.get_mut(&srqn))
                .unwrap_or(&mut self.rq);
            let receive = queue.take(&mut shared.report).ok_or(Refusal::NoReceive)?;
            shared
                .report
                .log(format_args!("{receive} on qp {:#x}", self.qpn));
            if std::mem::take(&mut self.abort_next_receive) {
                self.fail_receive(&receive, Status::REM_ABORT_ERR, shared);
            } else {
                self.filling = Some(receive);
            }
        }
        Ok(())
    }

    fn payload_travels_in_cqe(&self, request: &Request, shared: &Shared) -> bool {
        self.setup.responder_scatter
            && request.opcode.is_send()
            && request.transport != Transport::Ud
            && request.length as usize <= shared.cqe_payload_limit(self.setup.receive_cq)
    }

    /// Puts a SEND's payload into the claimed receive.
    fn place(
        &self,
        request: &Request,
        payload: &[u8],
        shared: &mut Shared,
    ) -> Result<(), Rejection> {
        let Some(receive) = &self.filling else {
            return Ok(());
        };
        let header = if request.transport == Transport::Ud {
            GRH_BYTES
        } else {
            0
        };
        if request.offset == 0 {
            self.check_receive(receive, header + request.length as usize, shared)?;
        }
        if self.payload_travels_in_cqe(request, shared) {
            return Ok(());
        }
        let mut write = |offset, bytes: &[u8]| {
            (shared
                .regions
                .scatter(receive.pd, receive.list.iter().copied(), offset, bytes))
            .map_err(|detail| Rejection::new(Rule::Protection, Status::LOC_PROT_ERR, detail))
        };
        if header > 0 && request.path.global {
            write(
                0,
                &request.path.route_header(request.source, request.length),
            )?;
        }
        write(header + request.offset as usize, payload)
    }

    fn check_receive(
        &self,
        receive: &Receive,
        length: usize,
        shared: &mut Shared,
    ) -> Result<(), Rejection> {
        let mut room = 0;
        for entry in &receive.list {
            if room < length && entry.length == 0 {
                return Err(Rejection::new(
                    Rule::DataSegment,
                    Status::LOC_PROT_ERR,
                    "a byte count of 0 means 2 GiB",
                ));
            }
            if room >= length.max(1) && !shared.regions.has_lkey(entry.key) {
                let detail =
                    "the scatter list runs on into an unknown key; is its terminator missing?";
                shared
                    .report
                    .bad_wqe(Rule::ReceiveQueue, self.qpn, detail, receive);
                break;
            }
            room += entry.length as usize;
        }
        if room < length {
            let detail = format!("a message of {length} bytes arrived for a receive of {room}");
            return Err(Rejection::new(
                Rule::Protection,
                Status::LOC_LEN_ERR,
                detail,
            ));
        }
        for part in window(receive.list.iter().copied(), 0, length) {
            (shared
                .regions
                .resolve(receive.pd, part, Access::LOCAL_WRITE))
            .map_err(|detail| Rejection::new(Rule::Protection, Status::LOC_PROT_ERR, detail))?;
        }
        Ok(())
    }

    fn complete_receive(&mut self, request: &Request, payload: &[u8], shared: &mut Shared) {
        let Request {
            opcode,
            immediate,
            solicited,
            path,
            from,
            ..
        } = *request;
        let consumes = opcode.is_send() || opcode == Opcode::WriteImm;
        let Some(receive) = self.filling.take_if(|_| consumes) else {
            return;
        };
        let datagram = request.transport == Transport::Ud;
        let level = match from.link_layer {
            LinkLayer::InfiniBand => path.service_level & 0xf,
            LinkLayer::Roce if request.source.roce_v2 => 1 + u8::from(path.is_ipv4()),
            LinkLayer::Roce => 0,
        };
        let source = Source {
            qpn: request.from_qpn,
            lid: from.lid(),
            level,
            has_grh: datagram && path.global,
        };
        let length = request.length + if datagram { GRH_BYTES as u32 } else { 0 };
        let payload = if self.payload_travels_in_cqe(request, shared) {
            payload
        } else {
            &[]
        };
        self.end_receive(
            &receive,
            Kind::Received {
                opcode,
                length,
                immediate,
                source,
                solicited,
            },
            payload,
            shared,
        );
    }
}
