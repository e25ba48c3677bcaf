//! Creates queues on the sim and attaches them.

use std::ptr::with_exposed_provenance_mut as pointer;

use ringbell::{
    AtomicOrder, AttachError, Batch, Capacity, CompletionQueue, CompletionRing, Doorbell, Outcome,
    PostError, RC, ReceiveQueue, ReceiveRing, SendQueue, SendRing, SharedReceiveQueue,
    SharedReceiveRing, Sink, Transport,
};
use ringbell_sim::{self as sim, AtomicReply, CqConfig, QpConfig, Register, Sim, SrqConfig};

use super::{Cqe, Rig, ring_bytes, storage};

/// The sizes and modes of a test's queues.
#[derive(Clone, Copy)]
pub struct Shape {
    pub blocks: u32,
    pub depth: u32,
    pub max_slices: u32,
    pub max_inline: u32,
    pub receive_entries: u32,
    pub receive_depth: u32,
    pub receive_stride: u32,
    pub cq_entries: u32,
    pub cqe_bytes: u32,
    pub compressed: bool,
    pub capacity: Capacity,
    /// QPs that the completion queue's storage holds.
    pub qps: usize,
    /// Where every ring's index starts.
    pub first_index: u32,
    pub results_in_cqe: bool,
    pub receives_in_cqe: bool,
    pub windows: bool,
    pub qp_number: Option<u32>,
    pub register: Option<Register>,
}

impl Shape {
    pub const DEFAULT: Self = Self {
        blocks: 64,
        depth: 64,
        max_slices: 14,
        max_inline: 220,
        receive_entries: 64,
        receive_depth: 64,
        receive_stride: 64,
        cq_entries: 1024,
        cqe_bytes: 64,
        compressed: false,
        capacity: Capacity::Reserved,
        qps: 8,
        first_index: 0,
        results_in_cqe: false,
        receives_in_cqe: true,
        windows: false,
        qp_number: None,
        register: None,
    };

    /// The default, after `change`.
    pub fn with(change: impl FnOnce(&mut Self)) -> Self {
        let mut shape = Self::DEFAULT;
        change(&mut shape);
        shape
    }
}

pub struct Cq {
    pub queue: CompletionQueue<'static>,
    pub raw: sim::Cq,
    sim: Sim,
}

impl Cq {
    /// What is ready now.
    pub fn take(&mut self) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        let count = (self.queue).poll(usize::MAX, |outcome| outcomes.push(outcome));
        assert_eq!(count, outcomes.len());
        outcomes
    }

    /// What is ready once the NIC has done all that it can.
    pub fn run(&mut self) -> Vec<Outcome> {
        self.sim.run();
        self.take()
    }

    /// What a hand-made entry comes out as.
    pub fn inject(&mut self, cqe: Cqe) -> Vec<Outcome> {
        self.sim.inject_cqe(self.raw.cqn, &cqe.0).unwrap();
        self.take()
    }

    /// What is reported until `queue` has drained.
    pub fn drain<T: Transport>(&mut self, queue: &mut SendQueue<'static, T>) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        // One round makes room for the no-op, one completes it, and one sees that.
        for _ in 0..3 {
            if queue.drain() {
                return outcomes;
            }
            outcomes.extend(self.run());
        }
        panic!("{queue:?} does not drain");
    }

    /// Parts with both of a QP's queues, and returns what that reports.
    pub fn detach<T>(&mut self, qp: Qp<T>) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        let mut report = |outcome| outcomes.push(outcome);
        self.queue.detach_send(qp.sq, &mut report).unwrap();
        self.queue.detach_receive(qp.rq, &mut report).unwrap();
        outcomes
    }
}

pub struct Qp<T = RC> {
    pub sq: SendQueue<'static, T>,
    pub rq: ReceiveQueue<'static>,
    pub raw: sim::Qp,
}

impl<T: Transport> Qp<T> {
    pub fn number(&self) -> u32 {
        self.raw.qpn
    }

    /// Pushes in one batch, and rings whether or not that was refused.
    pub fn try_post<R>(&mut self, push: impl FnOnce(&mut Batch<'_, T>) -> R) -> R {
        let mut batch = self.sq.batch();
        let result = push(&mut batch);
        batch.ring();
        result
    }

    #[track_caller]
    pub fn post(&mut self, push: impl FnOnce(&mut Batch<'_, T>) -> Result<(), PostError>) {
        self.try_post(push).unwrap();
    }

    #[track_caller]
    pub fn receive(&mut self, buffers: impl Sink, id: u64) {
        self.rq.batch().push(buffers, id).unwrap();
    }

    /// The block of the send ring at `index`.
    pub fn block(&self, index: u32) -> Vec<u8> {
        let slot = (index % self.raw.sq.count) as usize;
        ring_bytes(self.raw.sq)[slot * 64..][..64].to_vec()
    }
}

pub struct Srq {
    pub queue: SharedReceiveQueue<'static>,
    pub raw: sim::Srq,
}

impl Rig {
    pub fn raw_cq(&self, shape: &Shape) -> (sim::Cq, CompletionRing) {
        let config = CqConfig {
            entries: shape.cq_entries,
            entry_size: shape.cqe_bytes,
            first_index: shape.first_index,
            compressed: shape.compressed,
            ..CqConfig::default()
        };
        let raw = self.sim.create_cq(config).unwrap();
        let ring = CompletionRing {
            buffer: pointer(raw.ring.address),
            entries: raw.ring.count,
            entry_bytes: raw.ring.stride,
            record: pointer(raw.record),
            capacity: shape.capacity,
            uar: pointer(raw.uar),
            cq_number: raw.cqn,
            compressed: shape.compressed,
            first_index: shape.first_index,
            ..Default::default()
        };
        (raw, ring)
    }

    pub fn cq(&self, shape: &Shape) -> Cq {
        let (raw, ring) = self.raw_cq(shape);
        let storage = storage(CompletionRing::lines(shape.qps));
        Cq {
            // SAFETY: the ring is new, and the sim beside it keeps it mapped.
            queue: unsafe { CompletionQueue::attach(&ring, self.table, storage) }.unwrap(),
            raw,
            sim: self.sim.clone(),
        }
    }

    pub fn raw_qp<T: Transport>(&self, cq: &Cq, shape: &Shape, srq: Option<&Srq>) -> sim::Qp {
        let transport = match (T::RELIABLE, T::DATAGRAM) {
            (true, _) => sim::Transport::Rc,
            (_, true) => sim::Transport::Ud,
            _ => sim::Transport::Uc,
        };
        let config = QpConfig {
            srq: srq.map(|srq| srq.raw.srqn),
            send_blocks: shape.blocks,
            recv_wqes: shape.receive_entries,
            recv_stride: shape.receive_stride,
            first_send_index: shape.first_index as u16,
            first_recv_count: shape.first_index as u16,
            qpn: shape.qp_number,
            register: shape.register,
            responder_scatter: shape.receives_in_cqe,
            requester_scatter: shape.results_in_cqe,
            ..QpConfig::new(transport, self.pd, cq.raw.cqn)
        };
        self.sim.create_qp(config).unwrap()
    }

    pub fn send_ring(&self, qp: &sim::Qp, shape: &Shape) -> SendRing {
        SendRing {
            qp_number: qp.qpn,
            buffer: pointer(qp.sq.address),
            blocks: qp.sq.count,
            record: pointer(qp.record + 4),
            depth: shape.depth,
            max_slices: shape.max_slices,
            max_inline: shape.max_inline,
            mtu: 4096,
            atomics: Some(match self.config.profile.atomic_reply {
                AtomicReply::BigEndian => AtomicOrder::BigEndian,
                AtomicReply::HostOrder => AtomicOrder::Host,
            }),
            results_in_cqe: shape.results_in_cqe,
            windows: shape.windows,
            first_index: shape.first_index,
            ..Default::default()
        }
    }

    pub fn receive_ring(&self, qp: &sim::Qp, shape: &Shape) -> ReceiveRing {
        ReceiveRing {
            qp_number: qp.qpn,
            buffer: pointer(qp.rq.address),
            entries: qp.rq.count,
            entry_bytes: qp.rq.stride,
            record: pointer(qp.record),
            depth: shape.receive_depth,
            first_index: shape.first_index,
            ..Default::default()
        }
    }

    pub fn doorbell(&self, register: Register) -> Doorbell {
        let half = register.blueflame_size as usize;
        // SAFETY: the sim keeps the register mapped, and tests share only those without BlueFlame.
        unsafe { Doorbell::blueflame(pointer(register.address), half) }.unwrap()
    }

    /// Attaches a send ring that `qp` has, or a description of it that must be refused.
    pub fn attach_send<T: Transport>(
        &self,
        cq: &mut Cq,
        qp: &sim::Qp,
        ring: &SendRing,
    ) -> Result<SendQueue<'static, T>, AttachError> {
        let storage = storage(SendRing::lines(qp.sq.count));
        // SAFETY: the ring is the sim's, which the completion queue keeps mapped.
        unsafe { (cq.queue).attach_send(ring, self.doorbell(qp.register), storage) }
    }

    /// As [`attach_send`](Self::attach_send), for a receive ring.
    pub fn attach_receive(
        &self,
        cq: &mut Cq,
        ring: &ReceiveRing,
    ) -> Result<ReceiveQueue<'static>, AttachError> {
        let storage = storage(ReceiveRing::lines(ring.entries));
        // SAFETY: the ring is the sim's, which the completion queue keeps mapped.
        unsafe { cq.queue.attach_receive(ring, storage) }
    }

    pub fn qp<T: Transport>(&self, cq: &mut Cq, shape: &Shape) -> Qp<T> {
        let raw = self.raw_qp::<T>(cq, shape, None);
        let (sends, receives) = (self.send_ring(&raw, shape), self.receive_ring(&raw, shape));
        Qp {
            sq: self.attach_send(cq, &raw, &sends).unwrap(),
            rq: self.attach_receive(cq, &receives).unwrap(),
            raw,
        }
    }

    pub fn raw_srq(&self, shape: &Shape) -> (sim::Srq, SharedReceiveRing) {
        let config = SrqConfig {
            wqes: shape.receive_entries,
            stride: shape.receive_stride,
            first_count: shape.first_index as u16,
        };
        let raw = self.sim.create_srq(self.pd, config).unwrap();
        let ring = SharedReceiveRing {
            buffer: pointer(raw.ring.address),
            entries: raw.ring.count,
            entry_bytes: raw.ring.stride,
            record: pointer(raw.record),
            depth: shape.receive_depth.min(raw.ring.count - 1),
            several_cqs: false,
            first_index: shape.first_index,
            ..Default::default()
        };
        (raw, ring)
    }

    /// A shared receive queue as deep as the shape and its ring allow.
    pub fn srq(&self, shape: &Shape, several_cqs: bool) -> Srq {
        let (raw, mut ring) = self.raw_srq(shape);
        ring.several_cqs = several_cqs;
        let storage = storage(SharedReceiveRing::lines(ring.entries));
        // SAFETY: the ring is new, and the sim keeps it mapped.
        let queue = unsafe { SharedReceiveQueue::attach(&ring, storage) }.unwrap();
        Srq { queue, raw }
    }

    /// Makes a QP that receives from `srq` onto `cq`, as the peer of `sender`. Returns its number.
    pub fn serve(&self, srq: &Srq, cq: &mut Cq, sender: &Qp) -> u32 {
        let number = self.raw_qp::<RC>(cq, &Shape::DEFAULT, Some(srq)).qpn;
        // SAFETY: the QP has just been created on that queue.
        unsafe { cq.queue.attach_shared(number, &srq.queue) }.unwrap();
        self.sim.connect(sender.number(), number).unwrap();
        number
    }
}
