//! A naive driver, able to break any rule.

use ringbell_sim::*;
use std::cell::Cell;

pub const NOP: u8 = 0x00;
pub const WRITE: u8 = 0x08;
pub const WRITE_IMM: u8 = 0x09;
pub const SEND: u8 = 0x0a;
pub const SEND_IMM: u8 = 0x0b;
pub const READ: u8 = 0x10;
pub const COMPARE_SWAP: u8 = 0x11;
pub const FETCH_ADD: u8 = 0x12;
pub const SIGNAL: u8 = 0x08;
pub const QKEY: u32 = 0x1122_3344;
pub const MEMORY: usize = 1 << 20;

pub fn poke(address: usize, bytes: &[u8]) {
    // SAFETY: the tests pass addresses inside the rings and records of a live sim.
    unsafe { std::ptr::copy(bytes.as_ptr(), address as *mut u8, bytes.len()) }
}

pub fn peek(address: usize, len: usize) -> Vec<u8> {
    // SAFETY: the tests pass addresses inside the rings and records of a live sim.
    unsafe { std::slice::from_raw_parts(address as *const u8, len) }.to_vec()
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8 + 1).collect()
}

pub fn pointer(length: usize, key: u32, address: u64) -> Vec<u8> {
    [
        &(length as u32).to_be_bytes()[..],
        &key.to_be_bytes(),
        &address.to_be_bytes(),
    ]
    .concat()
}

pub fn inline(bytes: &[u8]) -> Vec<u8> {
    let mut segment = [&(1 << 31 | bytes.len() as u32).to_be_bytes(), bytes].concat();
    segment.resize(segment.len().next_multiple_of(16), 0);
    segment
}

pub fn operands(swap_or_add: u64, compare: u64) -> Vec<u8> {
    [swap_or_add.to_be_bytes(), compare.to_be_bytes()].concat()
}

pub fn terminator() -> Vec<u8> {
    pointer(0, 0x100, 0)
}

/// A CQE, whole.
#[derive(Debug)]
pub struct Entry(pub Vec<u8>);

impl Entry {
    pub fn fields(&self) -> &[u8] {
        &self.0[self.0.len() - 64..]
    }

    pub fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.fields()[at..at + 4].try_into().unwrap())
    }

    pub fn opcode(&self) -> u8 {
        self.fields()[63] >> 4
    }

    pub fn format(&self) -> u8 {
        self.fields()[63] >> 2 & 3
    }

    pub fn counter(&self) -> u16 {
        (self.word(60) >> 16) as u16
    }

    pub fn length(&self) -> usize {
        self.word(44) as usize
    }

    pub fn status(&self) -> Option<Status> {
        matches!(self.opcode(), 13 | 14).then(|| Status(self.fields()[55]))
    }
}

/// A QP with a CQ and a registered buffer of its own.
pub struct End {
    pub qp: Qp,
    pub cq: Cq,
    pub pd: Pd,
    pub memory: Memory,
    pub mr: Mr,
    pub sent: Cell<u16>,
    pub received: Cell<u16>,
    pub polled: Cell<u32>,
}

impl End {
    pub fn new(
        sim: &Sim,
        transport: Transport,
        cq: CqConfig,
        adjust: impl Fn(&mut QpConfig),
    ) -> Self {
        let (pd, polled) = (sim.alloc_pd(), cq.first_index.into());
        let cq = sim.create_cq(cq).unwrap();
        let mut config = QpConfig::new(transport, pd, cq.cqn);
        adjust(&mut config);
        let memory = sim.host_memory(MEMORY).unwrap();
        Self {
            qp: sim.create_qp(config).unwrap(),
            cq,
            pd: config.pd,
            mr: sim
                .register_memory(config.pd, &memory, Access::all())
                .unwrap(),
            memory,
            sent: config.first_send_index.into(),
            received: config.first_recv_count.into(),
            polled,
        }
    }

    pub fn data(&self, offset: usize, length: usize) -> Vec<u8> {
        pointer(length, self.mr.lkey, self.mr.iova + offset as u64)
    }

    pub fn remote(&self, offset: usize) -> Vec<u8> {
        [
            &(self.mr.iova + offset as u64).to_be_bytes()[..],
            &self.mr.rkey.to_be_bytes(),
            &[0; 4],
        ]
        .concat()
    }

    pub fn build(&self, opcode: u8, flags: u8, segments: &[Vec<u8>]) -> Vec<u8> {
        let body = segments.concat();
        let first = u32::from(self.sent.get()) << 8 | u32::from(opcode);
        let second = self.qp.qpn << 8 | (1 + body.len() as u32 / 16);
        [
            &first.to_be_bytes()[..],
            &second.to_be_bytes(),
            &[0, 0, 0, flags, 1, 2, 3, 4],
            &body,
        ]
        .concat()
    }

    /// Writes a WQE into the ring, and does not publish it.
    pub fn place(&self, wqe: &[u8]) {
        let ring = self.qp.sq;
        for (nth, block) in wqe.chunks(64).enumerate() {
            poke(
                ring.address + (usize::from(self.sent.get()) + nth) % ring.count as usize * 64,
                block,
            );
        }
        self.sent
            .set(self.sent.get().wrapping_add(wqe.len().div_ceil(64) as u16));
    }

    pub fn publish(&self) {
        poke(
            self.qp.record + 4,
            &u32::from(self.sent.get()).to_be_bytes(),
        );
    }

    pub fn post(&self, opcode: u8, flags: u8, segments: &[Vec<u8>]) {
        self.place(&self.build(opcode, flags, segments));
        self.publish();
    }

    pub fn post_list(&self, list: &[Vec<u8>]) {
        let ring = self.qp.rq;
        let slot = u32::from(self.received.get()) % ring.count;
        poke(ring.address + (slot * ring.stride) as usize, &list.concat());
        self.received.set(self.received.get().wrapping_add(1));
        poke(
            self.qp.record,
            &u32::from(self.received.get()).to_be_bytes(),
        );
    }

    pub fn post_receive(&self, offset: usize, length: usize) {
        self.post_list(&[self.data(offset, length), terminator()]);
    }

    /// Takes every CQE that is ready, and publishes the consumer index.
    pub fn poll(&self) -> Vec<Entry> {
        let ring = self.cq.ring;
        let next = || {
            let index = self.polled.get();
            let entry = Entry(peek(
                ring.address + (index % ring.count * ring.stride) as usize,
                ring.stride as usize,
            ));
            let ready =
                entry.opcode() != 15 && u32::from(entry.fields()[63] & 1) == index / ring.count % 2;
            self.polled.set(index.wrapping_add(ready.into()));
            ready.then_some(entry)
        };
        let entries = std::iter::from_fn(next).collect();
        poke(
            self.cq.record,
            &(self.polled.get() & 0xff_ffff).to_be_bytes(),
        );
        entries
    }

    pub fn poll_one(&self) -> Entry {
        let mut entries = self.poll();
        assert_eq!(entries.len(), 1, "{entries:?}");
        entries.remove(0)
    }

    pub fn statuses(&self) -> Vec<Option<Status>> {
        self.poll().iter().map(Entry::status).collect()
    }
}

pub fn pair_with(
    config: impl Into<Config>,
    transport: Transport,
    cq: CqConfig,
    adjust: impl Fn(&mut QpConfig),
) -> (Sim, End, End) {
    let sim = Sim::new(config);
    let [a, b] = [(); 2].map(|()| End::new(&sim, transport, cq, &adjust));
    start(&sim, transport, &a, &b);
    (sim, a, b)
}

pub fn pair(transport: Transport) -> (Sim, End, End) {
    pair_with(Config::default(), transport, CqConfig::default(), |_| {})
}

pub fn datagram(sim: &Sim, to: &End, qkey: u32) -> Vec<u8> {
    let mut vector = sim.address_vector(to.qp.qpn).unwrap().to_vec();
    vector[..4].copy_from_slice(&qkey.to_be_bytes());
    vector[8..12].copy_from_slice(&(1 << 31 | to.qp.qpn).to_be_bytes());
    vector
}

/// The rules broken since the last call.
pub fn broken(sim: &Sim) -> Vec<Rule> {
    sim.take_violations()
        .iter()
        .map(|violation| violation.rule)
        .collect()
}

pub fn start(sim: &Sim, transport: Transport, a: &End, b: &End) {
    match transport {
        Transport::Ud => [a, b]
            .iter()
            .for_each(|end| sim.activate_ud(end.qp.qpn, QKEY).unwrap()),
        _ => sim.connect(a.qp.qpn, b.qp.qpn).unwrap(),
    }
}
