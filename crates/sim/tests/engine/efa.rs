//! The sim as an EFA, under a driver that writes each byte by hand.

use ringbell_sim::*;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

const SEND: u8 = 0x80;
const READ: u8 = 0x81;
const WRITE: u8 = 0x82;
const IMMEDIATE: u8 = 0x10;
const INLINE: u8 = 0x20;
const BARRIER: TraceEvent<'_> = TraceEvent::BarrierBOrC;

type Wqe = [u8; 128];

fn store(address: usize, bytes: &[u8]) {
    // SAFETY: the tests store only to rings and doorbells, which live as long as their sim.
    unsafe {
        std::ptr::copy(
            bytes.as_ptr(),
            with_exposed_provenance_mut(address),
            bytes.len(),
        )
    }
}

fn load<const N: usize>(address: usize) -> [u8; N] {
    // SAFETY: as for `store`.
    unsafe { with_exposed_provenance::<[u8; N]>(address).read() }
}

fn put(bytes: &mut [u8], at: usize, field: &[u8]) {
    bytes[at..at + field.len()].copy_from_slice(field);
}

fn le16(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

/// One QP that sends to itself.
struct Driver {
    sim: Sim,
    pd: Pd,
    cq: EfaCq,
    qp: Srd,
    ah: u16,
    memory: Memory,
    mr: Mr,
    posted: u32,
    descriptors: u32,
    polled: u32,
}

impl Driver {
    fn new() -> Self {
        Self::with(Profile::EFA, |_| {})
    }

    fn traced() -> Self {
        Self::with(
            Config {
                doorbells: Doorbells::Traced,
                ..Profile::EFA.into()
            },
            |_| {},
        )
    }

    fn with(config: impl Into<Config>, change: impl FnOnce(&mut SrdConfig)) -> Self {
        let sim = Sim::new(config);
        let (pd, memory) = (sim.alloc_pd(), sim.host_memory(1 << 19).unwrap());
        let cq = sim
            .create_efa_cq(EfaCqConfig {
                doorbell: true,
                ..Default::default()
            })
            .unwrap();
        let mut config = SrdConfig::new(pd, cq.cqn);
        change(&mut config);
        Self {
            qp: sim.create_srd(config).unwrap(),
            ah: sim.create_efa_ah(pd, 0).unwrap(),
            mr: sim.register_memory(pd, &memory, Access::all()).unwrap(),
            posted: 0,
            descriptors: 0,
            polled: 0,
            sim,
            pd,
            cq,
            memory,
        }
    }

    /// The next request: `length` bytes at the start of the memory, and for RDMA of its second half.
    fn wqe(&self, kind: u8, length: u32) -> Wqe {
        let (mut wqe, phase) = ([0; 128], (self.posted / self.qp.sq.count % 2) as u8);
        put(&mut wqe, 0, &(self.posted as u16).to_le_bytes());
        put(&mut wqe, 2, &[kind, 0x1c | phase]);
        put(&mut wqe, 4, &(self.qp.qpn as u16).to_le_bytes());
        put(&mut wqe, 8, b"imm!");
        put(&mut wqe, 12, &self.ah.to_le_bytes());
        put(&mut wqe, 16, &0x1122_3344u32.to_le_bytes());
        let buffer = |key: u32, address: u64| {
            [
                &length.to_le_bytes()[..],
                &key.to_le_bytes(),
                &address.to_le_bytes(),
            ]
            .concat()
        };
        let at = if kind & 3 == 0 { 32 } else { 48 };
        put(
            &mut wqe,
            32,
            &buffer(self.mr.rkey, self.mr.iova + (1 << 18))[..at - 32],
        );
        if kind & INLINE == 0 {
            wqe[6] = 1;
            put(&mut wqe, at, &buffer(self.mr.lkey, self.mr.iova));
        } else {
            wqe[6] = length as u8;
            wqe[at..][..length as usize].fill(0x5a);
        }
        wqe
    }

    fn slot(&self, nth: u32) -> usize {
        self.qp.sq.address + (nth % self.qp.sq.count * self.qp.sq.stride) as usize
    }

    fn write(&mut self, wqe: Wqe) {
        store(self.slot(self.posted), &wqe[..self.qp.sq.stride as usize]);
        self.posted += 1;
    }

    fn write_many(&mut self, count: usize) {
        (0..count).for_each(|_| self.write(self.wqe(WRITE, 8)));
    }

    fn store_register(&self, address: usize, value: u32) {
        let bytes = &value.to_le_bytes();
        store(address, bytes);
        self.sim.trace(TraceEvent::RegisterStore { address, bytes });
    }

    fn ring(&self) {
        self.sim.trace(BARRIER);
        self.store_register(self.qp.send_doorbell, self.posted & 0xffff);
        self.sim.trace(BARRIER);
    }

    fn descriptor(&mut self, id: u16, offset: u64, length: u16, flags: u8) {
        let key = self.mr.lkey | u32::from(flags) << 24;
        let bytes = [
            &(self.mr.iova + offset).to_le_bytes()[..],
            &id.to_le_bytes(),
            &length.to_le_bytes(),
            &key.to_le_bytes(),
        ];
        store(
            self.qp.rq.address + (self.descriptors % self.qp.rq.count) as usize * 16,
            &bytes.concat(),
        );
        self.descriptors += 1;
        self.store_register(self.qp.receive_doorbell, self.descriptors & 0xffff);
    }

    fn poll(&mut self) -> Vec<[u8; 32]> {
        let Ring { address, count, .. } = self.cq.ring;
        let next = || {
            let entry = load::<32>(address + (self.polled % count) as usize * 32);
            (u32::from(entry[3] & 1) != self.polled / count % 2).then(|| {
                self.polled += 1;
                entry
            })
        };
        let entries = std::iter::from_fn(next).collect();
        self.store_register(self.cq.doorbell.unwrap(), self.polled & 0xffff);
        entries
    }

    /// Runs one request. Returns its CQE, then any other.
    fn run(&mut self, wqe: Wqe) -> Vec<[u8; 32]> {
        self.write(wqe);
        self.ring();
        self.sim.run();
        let mut entries = self.poll();
        entries.sort_by_key(|entry| entry[3] & 6);
        entries
    }

    #[track_caller]
    fn broke(&self, rule: Rule, words: &str) {
        let found = self.sim.take_violations();
        assert!(
            matches!(&found[..], [one] if one.rule == rule && one.detail.contains(words)),
            "{found:#?}"
        );
    }
}

#[test]
fn requests_complete_in_any_order_past_the_wrap() {
    for reorders in [true, false] {
        let mut driver = Driver::with(
            Efa {
                reorders,
                ..Efa::DEFAULT
            },
            |_| {},
        );
        let (mut rounds, mut in_order) = (0, 0);
        while driver.posted < if reorders { 66_000 } else { 200 } {
            let first = driver.posted as u16;
            driver.write_many(15);
            driver.ring();
            assert_eq!(driver.sim.run(), 15);
            let mut ids: Vec<_> = driver
                .poll()
                .iter()
                .map(|it| (le16(it, 0).wrapping_sub(first), it[2]))
                .collect();
            (rounds, in_order) = (rounds + 1, in_order + usize::from(ids.is_sorted()));
            ids.sort_unstable();
            assert!(ids.into_iter().eq((0..15).map(|id| (id, 0))));
        }
        assert_eq!(in_order, if reorders { 0 } else { rounds });
        assert_eq!(driver.sim.violations(), []);
    }
}

#[test]
fn a_send_waits_for_a_receive_and_is_scattered() {
    let mut driver = Driver::new();
    driver.memory.write(0, b"0123456789");
    assert_eq!(driver.run(driver.wqe(SEND | IMMEDIATE, 10)).len(), 0);
    driver.descriptor(0x777, 100, 4, 0x40);
    driver.descriptor(0, 200, 50, 0x80);
    assert_eq!(driver.sim.run(), 1);
    let entry = *driver
        .poll()
        .iter()
        .find(|entry| entry[3] & 6 == 4)
        .unwrap();
    let qpn = driver.qp.qpn as u16;
    assert_eq!(
        [0, 2, 4, 6, 8, 10].map(|at| le16(&entry, at)),
        [0x777, 0x0d00, qpn, 10, driver.ah, qpn]
    );
    assert_eq!(&entry[12..16], b"imm!");
    assert_eq!(
        [driver.memory.read(100, 4), driver.memory.read(200, 6)].concat(),
        b"0123456789"
    );
    assert_eq!(driver.sim.violations(), []);
}

#[test]
fn long_reads_writes_wqes_and_ids() {
    let efa = Efa {
        long_ids: true,
        ..Efa::DEFAULT
    };
    let mut driver = Driver::with(efa, |qp| {
        (qp.wqe_bytes, qp.long_ids, qp.unsolicited) = (128, true, true)
    });
    let data: Vec<_> = (0..200_000u32).map(|nth| (nth % 251) as u8).collect();
    driver.memory.write(0, &data);
    let entries = driver.run(driver.wqe(WRITE | IMMEDIATE, 200_000));
    let length = u32::from(le16(&entries[1], 16)) << 16 | u32::from(le16(&entries[1], 6));
    assert_eq!((entries.len(), entries[1][3], length), (2, 0xad, 200_000));
    let mut inline = driver.wqe(WRITE | INLINE, 80);
    put(&mut inline, 26, b"higher");
    assert_eq!(&driver.run(inline)[0][6..12], b"higher");
    driver.memory.write(0, &vec![0; 200_000]);
    assert_eq!(driver.run(driver.wqe(READ, 200_000))[0][2..4], [0, 0x13]);
    assert!(driver.memory.read(0, 200_000) == [&[0x5a; 80], &data[80..]].concat());
    assert_eq!((driver.qp.max_batch, driver.sim.violations()), (8, vec![]));
}

#[test]
fn a_remote_error_fails_one_request() {
    let mut driver = Driver::with(Profile::EFA, |qp| qp.rnr_retry = 2);
    let stranger = driver
        .sim
        .create_srd(SrdConfig::new(driver.sim.alloc_pd(), driver.cq.cqn))
        .unwrap();
    let unsolicited = SrdConfig {
        unsolicited: true,
        ..SrdConfig::new(driver.pd, driver.cq.cqn)
    };
    let unsolicited = driver.sim.create_srd(unsolicited).unwrap();
    for (kind, at, byte, status) in [
        (WRITE, 36, 0, 7),
        (WRITE, 4, 0x99, 9),
        (WRITE, 16, 0, 9),
        (SEND, 8, 0, 10),
        (READ, 4, stranger.qpn as u8, 14),
        (WRITE | IMMEDIATE, 4, unsolicited.qpn as u8, 18),
        (WRITE, 8, 0, 0),
    ] {
        let mut wqe = driver.wqe(kind, 8);
        wqe[at] = byte;
        assert_eq!(driver.run(wqe)[0][2], status);
    }
    driver.descriptor(1, 0, 7, 0xc0);
    let entries = driver.run(driver.wqe(SEND, 8));
    assert_eq!([entries[0][2], entries[1][2]], [11, 6]);
    driver
        .sim
        .fail_request(driver.qp.qpn, 1, Status::REM_ACCESS_ERR)
        .unwrap();
    assert_eq!(driver.run(driver.wqe(WRITE, 8))[0][2], 7);
    driver.sim.set_link(0, false).unwrap();
    assert_eq!(driver.run(driver.wqe(WRITE, 8))[0][2], 13);
}

#[test]
fn a_local_error_stops_the_send_queue() {
    for (length, at, status) in [(8, 12, 4), (8, 36, 5), (8929, 8, 6)] {
        let mut driver = Driver::new();
        let mut wqe = driver.wqe(SEND, length);
        wqe[at] = 0;
        assert_eq!(driver.run(wqe)[0][2], status);
        assert_eq!(driver.run(driver.wqe(WRITE, 8))[0][2], 1);
        assert_eq!(driver.sim.qp_state(driver.qp.qpn), Ok(QpState::SendError));
    }
}

#[test]
fn cqes_outlive_their_qp_whose_number_is_used_again() {
    let mut driver = Driver::new();
    driver.write_many(3);
    driver.ring();
    driver.sim.destroy_qp(driver.qp.qpn).unwrap();
    let successor = driver
        .sim
        .create_srd(SrdConfig::new(driver.pd, driver.cq.cqn))
        .unwrap();
    let entries: Vec<_> = driver
        .poll()
        .iter()
        .map(|it| (it[2], le16(it, 4).into()))
        .collect();
    assert_eq!(entries, [(1, successor.qpn); 3]);
}

#[test]
fn the_first_part_only_sends() {
    let mut driver = Driver::with(Efa::PART_0, |_| {});
    assert_eq!(driver.run(driver.wqe(READ, 8))[0][2], 3);
    driver.broke(Rule::Operation, "only SEND");
}

#[test]
fn an_armed_cq_raises_one_event() {
    let mut driver = Driver::traced();
    for (value, events) in [(0, 0), (1 << 31, 1), (1 << 31, 0), (1 << 31 | 1 << 29, 1)] {
        driver.write_many(2);
        driver.ring();
        driver.store_register(driver.cq.doorbell.unwrap(), value);
        driver.sim.run();
        assert_eq!(
            driver.sim.take_events(),
            vec![Event::Completion(driver.cq.cqn); events]
        );
    }
}

#[test]
fn a_batch_above_the_limit_is_named() {
    for mut driver in [Driver::new(), Driver::traced()] {
        for count in [16, 17] {
            assert_eq!(driver.sim.violations(), []);
            driver.write_many(count);
            driver.sim.observe();
            driver.ring();
            assert_eq!(driver.sim.run(), count);
        }
        driver.broke(Rule::BatchLimit, "17 WQEs");
    }
}

#[test]
fn a_wrong_phase_is_named() {
    let mut driver = Driver::new();
    for _ in 0..64 {
        driver.run(driver.wqe(WRITE, 8));
    }
    let mut wqe = driver.wqe(WRITE, 8);
    wqe[3] = 0x1c;
    assert_eq!(driver.run(wqe)[0][2], 2);
    driver.broke(Rule::Phase, "request 64 in slot 0 must have phase 1");
}

#[test]
fn a_partial_slot_is_named() {
    let mut driver = Driver::with(Profile::EFA, |qp| qp.wqe_bytes = 128);
    store(driver.slot(0), &driver.wqe(WRITE, 8)[..64]);
    driver.posted = 1;
    driver.ring();
    driver.sim.run();
    driver.broke(Rule::WholeSlot, "byte 64 unwritten");
}

#[test]
fn a_rewritten_slot_is_named() {
    for (is_rung, words) in [(false, "written twice"), (true, "written again")] {
        let mut driver = Driver::new();
        driver.write_many(1);
        is_rung.then(|| driver.ring());
        driver.sim.observe();
        store(driver.slot(0) + 8, b"late");
        driver.ring();
        driver.sim.run();
        driver.broke(Rule::Ownership, words);
    }
}

#[test]
fn any_completion_frees_the_oldest_slot() {
    let mut driver = Driver::new();
    assert_eq!(driver.run(driver.wqe(SEND, 8)).len(), 0);
    for _ in 0..100 {
        assert_eq!(driver.run(driver.wqe(WRITE, 8))[0][2], 0);
    }
    assert_eq!(driver.sim.violations(), []);
    for _ in 0..64 {
        driver.run(driver.wqe(SEND, 8));
    }
    assert!(
        driver.sim.violations()[0]
            .detail
            .contains("more than 64 requests")
    );
}

#[test]
fn a_load_from_the_send_ring_is_named_and_gets_junk() {
    let mut driver = Driver::traced();
    let wqe = driver.wqe(WRITE, 8);
    driver.run(wqe);
    assert_ne!(load::<64>(driver.slot(0)), wqe[..64]);
    driver.sim.trace(TraceEvent::RegisterLoad {
        address: driver.slot(0),
    });
    driver.broke(Rule::RingLoad, "a load from its send ring");
}

#[test]
fn reserved_bits_are_named() {
    let whole_bytes = [15, 55].into_iter().chain(20..32).map(|at| (at, 1));
    for (at, bit) in [(2, 0x40), (3, 2), (3, 0x80), (14, 4)]
        .into_iter()
        .chain(whole_bytes)
    {
        let mut driver = Driver::new();
        let mut wqe = driver.wqe(WRITE, 8);
        wqe[at] |= bit;
        assert_eq!(driver.run(wqe)[0][2], 2);
        driver.broke(Rule::Reserved, "byte");
    }
}

#[test]
fn malformed_wqes_are_named() {
    for (kind, at, byte, rule, words) in [
        (SEND, 3, 0x0c, Rule::ControlSegment, "wanting a CQE"),
        (SEND, 2, 0x83, Rule::Operation, "no operation 3"),
        (SEND | INLINE, 6, 33, Rule::DataSegment, "33 inline bytes"),
        (WRITE, 6, 2, Rule::DataSegment, "2 buffers"),
        (WRITE, 6, 0, Rule::DataSegment, "needs a buffer"),
        (WRITE, 32, 9, Rule::DataSegment, "the remote one 9"),
        (WRITE | INLINE, 8, 0, Rule::DataSegment, "128 bytes"),
    ] {
        let mut driver = Driver::new();
        let mut wqe = driver.wqe(kind, 8);
        wqe[at] = byte;
        driver.run(wqe);
        driver.broke(rule, words);
    }
}

#[test]
fn malformed_receives_are_named() {
    for (flags, rule) in [
        (0x80, Rule::ReceiveQueue),
        (0x40, Rule::ReceiveQueue),
        (0xc1, Rule::Reserved),
    ] {
        let mut driver = Driver::new();
        driver.descriptor(1, 0, 8, flags);
        driver.run(driver.wqe(SEND, 8));
        driver.broke(rule, "descriptor");
    }
}

#[test]
fn each_missing_barrier_is_named() {
    let mut driver = Driver::traced();
    driver.write_many(1);
    driver.store_register(driver.qp.send_doorbell, 1);
    driver.broke(Rule::Publication, "no barrier");
    driver.write_many(1);
    driver.ring();
    driver.broke(Rule::WriteCombining, "no barrier");
}

#[test]
fn an_overrun_is_named() {
    let mut driver = Driver::new();
    for _ in 0..17 {
        assert_eq!(driver.sim.violations(), []);
        driver.write_many(16);
        driver.ring();
        driver.sim.run();
    }
    driver.broke(Rule::CqOverrun, "overwrites");
}
