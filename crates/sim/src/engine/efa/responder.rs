//! What a QP does with a packet that arrives.

use super::addresses::Addresses;
use super::objects::Qp;
use super::off_wire;
use super::receive_queue::Receive;
use super::requester::check_buffer;
use crate::engine::Shared;
use crate::engine::packet::{Outcome, Request};
use crate::wire::address::GRH_BYTES;
use crate::wire::efa::{Arrival, Completed, Cqe, NO_AH, status};
use crate::wire::wqe::{Opcode, Pointer};
use crate::{Access, QpState, Rule, Status, Transport};

impl Qp {
    fn refuse(
        &self,
        rule: Rule,
        status: Status,
        detail: impl std::fmt::Display,
        shared: &mut Shared,
    ) -> Outcome {
        shared
            .report
            .violation(rule, format!("QP {:#x}: {detail}", self.qpn));
        Outcome::Refused(status)
    }

    fn report(
        &self,
        id: u16,
        opcode: Opcode,
        status: Status,
        completed: Completed,
        shared: &mut Shared,
    ) {
        let cqe = Cqe {
            id,
            qpn: self.qpn,
            status,
            opcode,
            completed,
        };
        shared.complete_on_efa(self.setup.shape.receive_cq, cqe);
    }

    pub(super) fn flush_receives(&mut self, shared: &mut Shared) {
        while let Ok(Some(receive)) = self.rq.take() {
            self.report(
                receive.id,
                Opcode::Send,
                status::FLUSHED,
                Completed::Receive(None),
                shared,
            );
        }
    }

    /// Why this QP is not the one that a request is for.
    pub(super) fn reason_to_refuse(&self, request: &Request) -> Option<&'static str> {
        Some(
            if matches!(self.state, QpState::Reset | QpState::Init | QpState::Error) {
                "the QP is not ready to receive"
            } else if request.transport != self.setup.shape.transport {
                "the QP is of another type"
            } else if request.qkey != self.attributes.qkey {
                "the Q_Key differs"
            } else {
                return None;
            },
        )
    }

    fn take_receive(&mut self, shared: &mut Shared) -> Result<Receive, Outcome> {
        match self.rq.take() {
            Ok(receive) => receive.ok_or(Outcome::NotReady(0)),
            Err((rule, detail)) => {
                let outcome = self.refuse(rule, status::REMOTE_ABORT, detail, shared);
                self.fail_fatally(shared);
                Err(outcome)
            }
        }
    }

    /// Serves one packet. The data of a READ is left in `shared.fetched`.
    pub(super) fn respond(
        &mut self,
        request: &Request,
        payload: &[u8],
        addresses: &Addresses,
        shared: &mut Shared,
    ) -> Outcome {
        let arrival = Arrival {
            length: request.length,
            ah: (addresses.number(self.setup.shape.pd, request.source.gid)).unwrap_or(NO_AH),
            from_qpn: off_wire(request.from_qpn),
            immediate: request.immediate,
            source: request.source.gid,
        };
        let served = match request.opcode {
            Opcode::Send | Opcode::SendImm => {
                self.take_message(request.opcode, payload, arrival, shared)
            }
            _ => self.serve_rdma(request, payload, arrival, shared),
        };
        served.err().unwrap_or(Outcome::Done)
    }

    fn take_message(
        &mut self,
        opcode: Opcode,
        payload: &[u8],
        mut arrival: Arrival,
        shared: &mut Shared,
    ) -> Result<(), Outcome> {
        let (Receive { id, buffers }, shape) = (self.take_receive(shared)?, self.setup.shape);
        let start = if shape.transport == Transport::Ud {
            GRH_BYTES
        } else {
            0
        };
        arrival.length += start as u32;
        let (length, room) = (
            arrival.length,
            buffers.iter().map(|buffer| buffer.length).sum::<u32>(),
        );
        let failure = if length > room {
            let detail = format!("a message of {length} bytes finds a receive of {room}");
            Some((status::BAD_LENGTH, status::REMOTE_BAD_LENGTH, detail))
        } else {
            let mut used = buffers.iter().filter(|buffer| buffer.length > 0);
            let checked = used
                .try_for_each(|&buffer| check_buffer(self, buffer, Access::LOCAL_WRITE, shared));
            let stored = checked.and_then(|()| {
                shared
                    .regions
                    .scatter(shape.pd, buffers.into_iter(), start, payload)
            });
            stored
                .err()
                .map(|detail| (status::INVALID_LKEY, status::REMOTE_ABORT, detail))
        };
        let ours = failure.as_ref().map_or(status::OK, |failure| failure.0);
        self.report(id, opcode, ours, Completed::Receive(Some(arrival)), shared);
        failure.map_or(Ok(()), |(_, theirs, detail)| {
            Err(self.refuse(Rule::Protection, theirs, detail, shared))
        })
    }

    fn serve_rdma(
        &mut self,
        request: &Request,
        payload: &[u8],
        arrival: Arrival,
        shared: &mut Shared,
    ) -> Result<(), Outcome> {
        let (shape, opcode) = (self.setup.shape, request.opcode);
        // Each packet of a message meets the same fault, which is named once.
        let refuse = |rule, status, detail: &str, shared: &mut Shared| match request.offset {
            0 => self.refuse(rule, status, detail, shared),
            _ => Outcome::Refused(status),
        };
        if arrival.ah == NO_AH {
            let detail =
                "a READ or a WRITE needs the responder to hold an address handle for the requester";
            return Err(refuse(
                Rule::Protection,
                status::UNKNOWN_PEER,
                detail,
                shared,
            ));
        }
        if opcode == Opcode::WriteImm && request.solicited == shape.unsolicited {
            let detail = "only one end of a WRITE with immediate has unsolicited receives";
            return Err(refuse(
                Rule::Operation,
                status::FEATURE_MISMATCH,
                detail,
                shared,
            ));
        }
        let need = if opcode == Opcode::Read {
            Access::REMOTE_READ
        } else {
            Access::REMOTE_WRITE
        };
        let whole = Pointer {
            length: request.length,
            key: request.target.key,
            address: request.target.address,
        };
        check_buffer(self, whole, need, shared).map_err(|detail| {
            refuse(
                Rule::Protection,
                status::REMOTE_BAD_ADDRESS,
                &detail,
                shared,
            )
        })?;
        let notifies = opcode == Opcode::WriteImm && request.is_last();
        let receive = (notifies && !shape.unsolicited)
            .then(|| self.take_receive(shared))
            .transpose()?;
        let part = Pointer {
            length: request.packet_length() as u32,
            address: whole.address + u64::from(request.offset),
            ..whole
        };
        let (regions, gone) = (&mut shared.regions, |_| {
            Outcome::Refused(status::REMOTE_BAD_ADDRESS)
        });
        if opcode == Opcode::Read {
            let memory = regions.resolve(shape.pd, part, need).map_err(gone)?;
            regions
                .device_writes
                .before_read(memory)
                .append_to(&mut shared.fetched);
        } else {
            let memory = regions
                .resolve_to_write(shape.pd, part, need)
                .map_err(gone)?;
            regions.device_writes.write(memory, payload);
        }
        match receive {
            Some(Receive { id, .. }) => self.report(
                id,
                opcode,
                status::OK,
                Completed::Receive(Some(arrival)),
                shared,
            ),
            None if notifies => self.report(
                0,
                opcode,
                status::OK,
                Completed::Unsolicited(arrival),
                shared,
            ),
            None => {}
        }
        Ok(())
    }
}
