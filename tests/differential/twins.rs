//! libmlx5's queues, and beside them ringbell's, of the same geometry and QP number.

use std::ops::Range;

use fastrand::Rng;
use ringbell::verbs::sys::ibv_sge;
use ringbell::{
    Access, Capacity, LocalKey, Region, Registration, RemoteKey, Signalling, Slice, Transport,
};
use ringbell_sim::Memory;

use crate::receives::Receives;
use crate::rig::{Cq, Qp, Rig, Shape, Srq, bytes_at, pattern};
use crate::sends::Sends;
use crate::stock::{Setup, Stock};

const BUFFER_BYTES: usize = 1 << 13;

/// Two buffers that requests know by one address and key. Each side's poller fills its own.
pub struct Buffers {
    region: Region<'static>,
    pub stock: Memory,
    pub ours: Memory,
}

impl Buffers {
    fn new(rig: &Rig, key: u32) -> Self {
        let [stock, ours] = [(); 2].map(|()| {
            let memory = rig.sim.host_memory(BUFFER_BYTES).unwrap();
            memory.write(0, &pattern(0..BUFFER_BYTES));
            memory
        });
        let registration = Registration {
            address: stock.address() as u64,
            len: BUFFER_BYTES,
            local_key: LocalKey(key),
            remote_key: RemoteKey(!key),
            access: Access::all(),
        };
        // SAFETY: no NIC runs, and `ours` outlives the region.
        let region = unsafe { Region::host(rig.table, registration, ours.as_ptr()) }.unwrap();
        Self {
            region,
            stock,
            ours,
        }
    }

    pub fn slices(&self, pieces: &[Range<usize>]) -> Vec<Slice<'_>> {
        let slice = |piece: &Range<usize>| self.region.slice(piece.clone()).unwrap();
        pieces.iter().map(slice).collect()
    }

    pub fn entries(&self, pieces: &[Range<usize>]) -> Vec<ibv_sge> {
        let entry = |piece: &Range<usize>| ibv_sge {
            addr: (self.stock.address() + piece.start) as u64,
            length: piece.len() as u32,
            lkey: self.region.registration().local_key.0,
        };
        pieces.iter().map(entry).collect()
    }
}

/// A range of the buffers.
pub fn piece(random: &mut Rng, len: usize) -> Range<usize> {
    let start = random.usize(..=BUFFER_BYTES - len);
    start..start + len
}

/// Up to `most` ranges, some of them empty, that total at most `bytes`.
pub fn pieces(random: &mut Rng, most: u32, bytes: usize) -> Vec<Range<usize>> {
    let most = random.choice([1, most]).unwrap();
    let count = if random.u8(..16) == 0 {
        0
    } else {
        random.u32(1..=most)
    };
    let mut left = bytes;
    let next = |_| {
        let longest = random.choice([0, 16, 16, 70, left, left]).unwrap();
        let len = random.usize(..=longest).min(left);
        left -= len;
        piece(random, len)
    };
    (0..count).map(next).collect()
}

pub fn total(pieces: &[Range<usize>]) -> usize {
    pieces.iter().map(Range::len).sum()
}

#[track_caller]
pub fn assert_same_record(stock: usize, ours: usize) {
    assert_eq!(bytes_at(stock, 4), bytes_at(ours, 4), "doorbell records");
}

pub struct Twins<T> {
    pub stock: Stock,
    pub qp: Qp<T>,
    pub srq: Option<Srq>,
    pub cq: Cq,
    pub buffers: Buffers,
    pub sends: Sends,
    pub receives: Receives,
    pub signal_all: bool,
    pub random: Rng,
    pub rig: Rig,
}

impl<T: Transport> Twins<T> {
    pub fn new(setup: &Setup, mut random: Rng) -> Self {
        let (stock, rig) = (Stock::new::<T>(setup), Rig::with(setup.profile));
        let receives = stock.srq.map_or(stock.qp.rq, |srq| srq.ring);
        let shape = Shape {
            blocks: stock.qp.sq.count,
            depth: stock.limits.max_send_wr,
            max_slices: stock.limits.max_send_sge,
            max_inline: stock.limits.max_inline_data,
            receive_entries: receives.count,
            receive_depth: receives.count,
            receive_stride: receives.stride,
            cq_entries: stock.cq.ring.count,
            cqe_bytes: stock.cq.ring.stride,
            capacity: Capacity::Unchecked,
            results_in_cqe: setup.signal_all,
            qp_number: Some(stock.qp.qpn),
            ..Shape::DEFAULT
        };
        let mut cq = rig.cq(&shape);
        let mut qp = rig.qp::<T>(&mut cq, &shape);
        qp.sq.set_signalling(match setup.signal_all {
            true => Signalling::Every(1.try_into().unwrap()),
            false => Signalling::Manual,
        });
        let srq = setup.shared.then(|| {
            // The QP's own receive ring gives way, and the handle that is left is never used.
            let spare = rig.qp::<T>(
                &mut rig.cq(&shape),
                &Shape {
                    qp_number: None,
                    ..shape
                },
            );
            let own = std::mem::replace(&mut qp.rq, spare.rq);
            cq.queue.detach_receive(own, drop).unwrap();
            let srq = rig.srq(&shape, false);
            // SAFETY: no NIC runs, and the test writes this QP's CQEs for that queue alone.
            unsafe { cq.queue.attach_shared(qp.number(), &srq.queue) }.unwrap();
            srq
        });
        Self {
            buffers: Buffers::new(&rig, random.u32(..)),
            sends: Sends::default(),
            receives: Receives::default(),
            signal_all: setup.signal_all,
            stock,
            qp,
            srq,
            cq,
            random,
            rig,
        }
    }
}
