//! Raw Ethernet: a frame that a QP sends goes to each receive ring whose flow matches it.

use super::{Engine, Qp, Shared};
use crate::wire::cqe::Kind;
use crate::wire::{Status, checksum};
use crate::{QpState, Rule};

/// The shape of each buffer of a striding ring.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Striding {
    pub strides: u32,
    pub stride_bytes: u32,
    /// The padding before each frame.
    pub shift: u32,
}

/// Leads the frames whose first bytes, under `mask`, are `value`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Flow {
    pub qpn: u32,
    pub value: [u8; 14],
    pub mask: [u8; 14],
}

impl Engine {
    pub fn add_flow(&mut self, flow: Flow) -> u32 {
        let number = self.flows.last_key_value().map_or(0, |last| last.0 + 1);
        self.flows.insert(number, flow);
        number
    }

    pub fn remove_flow(&mut self, number: u32) {
        self.flows.remove(&number);
    }

    pub(super) fn carry_frame(&mut self, frame: &mut Vec<u8>) {
        const SHORTEST: usize = 60;
        frame.resize(frame.len().max(SHORTEST), 0);
        for flow in self.flows.values() {
            if (0..14).all(|at| (frame[at] ^ flow.value[at]) & flow.mask[at] == 0)
                && let Some(qp) = self.qps.get_mut(&flow.qpn)
                && matches!(qp.state, QpState::ReadyToReceive | QpState::ReadyToSend)
            {
                qp.take_frame(frame, &mut self.shared);
            }
        }
    }
}

impl Qp {
    fn take_frame(&mut self, frame: &[u8], shared: &mut Shared) {
        let length = frame.len() as u32;
        let shape = self.rq.striding;
        let needed = shape.map_or(1, |it| (length + it.shift).div_ceil(it.stride_bytes));
        let strides = shape.map_or(1, |it| it.strides);
        let event = |counter, count| Kind::Frame {
            buffer: counter,
            count,
            checked: checksum::are_right(frame),
        };
        if needed > strides - self.expected_offset
            && let Some(full) = self.filling.take()
        {
            let first = std::mem::take(&mut self.expected_offset);
            let filler = event(full.counter, 1 << 31 | (strides - first) << 16);
            self.complete_frame(filler, first as u16, shared);
        }
        let receive = self
            .filling
            .take()
            .or_else(|| self.rq.take(&mut shared.report));
        let Some(receive) = receive else {
            let drop = format_args!("qp {:#x} has no buffer, and drops a frame", self.qpn);
            return shared.report.log(drop);
        };

        let first = self.expected_offset;
        let offset = shape.map_or(0, |it| (first * it.stride_bytes + it.shift) as usize);
        let room: usize = receive.list.iter().map(|entry| entry.length as usize).sum();
        let stored = match offset + frame.len() > room {
            true => Err((Status::LOC_LEN_ERR, format!("{length} bytes do not fit"))),
            false => (shared.regions)
                .scatter(receive.pd, receive.list.iter().copied(), offset, frame)
                .map_err(|detail| (Status::LOC_PROT_ERR, detail)),
        };
        if let Err((status, detail)) = stored {
            (shared.report).violation(Rule::Protection, format!("{receive}: {detail}"));
            self.fail_receive(&receive, status, shared);
            self.enter(QpState::Error, shared);
            return self.flush_receives(shared);
        }
        let (count, counter) = match shape {
            Some(_) => (needed << 16 | length, first as u16),
            None => (length, receive.counter),
        };
        self.complete_frame(event(receive.counter, count), counter, shared);
        self.expected_offset = (first + needed) % strides;
        self.filling = (self.expected_offset != 0).then_some(receive);
    }

    fn complete_frame(&self, kind: Kind, counter: u16, shared: &mut Shared) {
        shared.complete(self.setup.receive_cq, self.cqe(kind, counter, &[]));
    }
}
