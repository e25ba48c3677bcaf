//! The rules on barriers and register stores, fed by a trace.

use crate::driver::*;
use TraceEvent::{BarrierA, BarrierBOrC};
use ringbell_sim::*;

/// One thing that the driver does for a WQE of two blocks.
#[derive(Clone, Copy)]
enum Act {
    A,
    Record,
    Flush,
    /// Stores bytes `from..to` of the WQE at this offset of the register.
    Store(usize, usize, usize),
}
use Act::*;

const PLAIN: Act = Store(0, 0, 8);
const COPY: [Act; 4] = [
    Store(0, 0, 32),
    Store(32, 32, 64),
    Store(64, 64, 96),
    Store(96, 96, 128),
];

fn traced(blueflame: bool) -> (Sim, End, End) {
    let config = Config {
        doorbells: Doorbells::Traced,
        ..Profile {
            blueflame,
            ..Profile::default()
        }
        .into()
    };
    pair_with(config, Transport::Rc, CqConfig::default(), |_| {})
}

fn place(a: &End, b: &End) -> Vec<u8> {
    let wqe = a.build(WRITE, SIGNAL, &[b.remote(0), inline(&[5; 92])]);
    a.place(&wqe);
    wqe
}

fn act(sim: &Sim, a: &End, wqe: &[u8], acts: &[Act]) {
    for act in acts {
        sim.trace(match *act {
            A => BarrierA,
            Flush => BarrierBOrC,
            Record => TraceEvent::RecordStore {
                address: a.qp.record + 4,
                value: u32::from(a.sent.get()).to_be(),
            },
            Store(offset, from, to) => TraceEvent::RegisterStore {
                address: a.qp.register.address + offset,
                bytes: &wqe[from..to],
            },
        });
    }
}

/// How many WQEs ran, and the rules broken.
fn outcome(blueflame: bool, acts: &[&[Act]]) -> (usize, Vec<Rule>) {
    let (sim, a, b) = traced(blueflame);
    act(&sim, &a, &place(&a, &b), &acts.concat());
    (sim.run(), broken(&sim))
}

const BEFORE: &[Act] = &[A, Record, Flush];

#[test]
fn work_starts_on_a_proper_doorbell_and_not_on_the_record() {
    assert_eq!(outcome(true, &[BEFORE]), (0, vec![]));
    assert_eq!(outcome(true, &[BEFORE, &[PLAIN, Flush]]), (1, vec![]));
    assert_eq!(outcome(true, &[BEFORE, &COPY, &[Flush]]), (1, vec![]));
    assert_eq!(outcome(true, &[BEFORE, &COPY]), (1, vec![]));
    assert_eq!(outcome(false, &[BEFORE, &[PLAIN]]), (1, vec![]));
}

#[test]
fn a_doorbell_may_name_the_next_free_block() {
    let (sim, a, b) = traced(true);
    place(&a, &b);
    place(&a, &b);
    let doorbell = [(4u32 << 8).to_be_bytes(), (a.qp.qpn << 8).to_be_bytes()].concat();
    act(&sim, &a, &doorbell, &[A, Record, Flush, PLAIN, Flush]);
    assert_eq!((sim.run(), broken(&sim)), (2, vec![]));
}

#[test]
fn missing_barriers_and_records() {
    assert_eq!(
        outcome(true, &[&[Record, Flush, PLAIN, Flush]]),
        (1, vec![Rule::Publication])
    );
    assert_eq!(
        outcome(true, &[&[A, Record, PLAIN, Flush]]),
        (1, vec![Rule::Publication])
    );
    assert_eq!(
        outcome(true, &[&[A, Flush, PLAIN, Flush]]),
        (0, vec![Rule::Publication])
    );
    assert_eq!(
        outcome(true, &[BEFORE, &[PLAIN]]),
        (0, vec![Rule::WriteCombining])
    );
    assert_eq!(
        outcome(true, &[BEFORE, &[PLAIN, PLAIN, Flush]]),
        (1, vec![Rule::WriteCombining])
    );
}

#[test]
fn each_post_needs_its_own_barrier_a() {
    let (sim, a, b) = traced(true);
    act(&sim, &a, &place(&a, &b), &[A, Record, Flush, PLAIN, Flush]);
    act(&sim, &a, &place(&a, &b), &[Record, Flush, PLAIN, Flush]);
    assert_eq!(broken(&sim), [Rule::Publication]);
}

#[test]
fn a_doorbell_must_not_go_back() {
    let (sim, a, b) = traced(true);
    let (first, second) = (place(&a, &b), place(&a, &b));
    act(&sim, &a, &second, &[A, Record, Flush, PLAIN, Flush]);
    act(&sim, &a, &first, &[PLAIN, Flush]);
    assert_eq!((sim.run(), broken(&sim)), (2, vec![Rule::Publication]));
}

#[test]
fn split_and_stray_stores() {
    assert_eq!(
        outcome(true, &[BEFORE, &[Store(0, 0, 4), Store(4, 4, 8), Flush]]),
        (0, vec![Rule::DoorbellStore; 2])
    );
    assert_eq!(
        outcome(true, &[BEFORE, &[Store(512, 0, 8), Flush]]),
        (0, vec![Rule::DoorbellStore])
    );
    let (sim, a, b) = traced(true);
    let wqe = place(&a, &b);
    act(&sim, &a, &wqe, BEFORE);
    act(&sim, &b, &wqe, &[PLAIN, Flush]);
    assert_eq!((sim.run(), broken(&sim)), (0, vec![Rule::DoorbellStore]));
}

#[test]
fn bad_blueflame_copies() {
    for (blueflame, stores) in [
        (true, &COPY[..2]),
        (true, &[COPY[1]][..]),
        (
            true,
            &[COPY[0], COPY[1], COPY[2], COPY[3], Store(128, 0, 32)],
        ),
        (true, &[COPY[0], COPY[1], COPY[2], Store(96, 0, 32)]),
        (true, &[Store(240, 0, 32)]),
        (false, &COPY[..1]),
        (false, &[Store(256, 0, 8)]),
    ] {
        assert_eq!(
            outcome(blueflame, &[BEFORE, stores, &[Flush]]).1,
            [Rule::BlueFlame]
        );
    }
}

#[test]
fn either_copy_may_run() {
    let (sim, a, b) = traced(true);
    let mut seen = std::collections::BTreeSet::new();
    for round in 0..20 {
        let mut copy = place(&a, &b);
        copy[36] = 6;
        act(
            &sim,
            &a,
            &copy,
            &[A, Record, Flush, Store(round % 2 * 256, 0, 128), Flush],
        );
        sim.run();
        seen.insert(b.memory.read(0, 1)[0]);
    }
    assert_eq!(Vec::from_iter(seen), [5, 6]);
}

#[test]
fn qps_on_one_register_share_its_halves_and_must_take_turns() {
    let (sim, a, b) = traced(true);
    let c = End::new(&sim, Transport::Rc, CqConfig::default(), |qp| {
        qp.register = Some(a.qp.register)
    });
    sim.connect(c.qp.qpn, c.qp.qpn).unwrap();
    let whole = |half| [A, Record, Flush, Store(half, 0, 128), Flush];
    act(&sim, &a, &place(&a, &b), &whole(0));
    act(&sim, &c, &place(&c, &c), &whole(256));
    assert_eq!((sim.run(), broken(&sim)), (2, vec![]));
    act(&sim, &a, &place(&a, &b), &whole(256));
    assert_eq!(broken(&sim), [Rule::BlueFlame]);

    act(&sim, &a, &place(&a, &b), &[A, Record, Flush, COPY[0]]);
    let other = sim.clone();
    std::thread::spawn(move || {
        act(
            &other,
            &c,
            &place(&c, &c),
            &[A, Record, Flush, PLAIN, Flush],
        )
    })
    .join()
    .unwrap();
    assert!(sim.violations()[0].detail.contains("interleaved"));
}

/// Acts on a thread of its own.
fn act_elsewhere(sim: &Sim, a: End, wqe: &[u8], acts: &[&[Act]]) {
    std::thread::scope(|threads| {
        threads.spawn(move || act(sim, &a, wqe, &acts.concat()));
    });
}

#[test]
fn only_a_finished_copy_leaves_another_thread_with_no_barrier() {
    for (stores, ran) in [(&COPY[..], 1), (&COPY[..2], 0), (&[PLAIN], 0)] {
        let (sim, a, b) = traced(true);
        let wqe = place(&a, &b);
        act_elsewhere(&sim, a, &wqe, &[BEFORE, stores]);
        assert_eq!((sim.run(), broken(&sim)), (ran, vec![]));
    }
}

#[test]
fn a_second_thread_may_ring_only_after_the_first_has_fenced_its_copy() {
    for second in [Store(256, 0, 8), Store(256, 0, 128)] {
        for (has_run, is_fenced) in [(false, false), (true, false), (false, true), (true, true)] {
            let (sim, a, b) = traced(true);
            act(&sim, &a, &place(&a, &b), &[BEFORE, &COPY].concat());
            if has_run {
                assert_eq!(sim.run(), 1);
            }
            if is_fenced {
                sim.trace(BarrierBOrC);
            }
            let wqe = place(&a, &b);
            act_elsewhere(&sim, a, &wqe, &[BEFORE, &[second, Flush]]);
            let expected = (!is_fenced).then_some(Rule::WriteCombining);
            assert_eq!(broken(&sim), expected.as_slice());
        }
    }
}

#[test]
fn a_traced_arm_takes_effect_at_its_doorbell() {
    let (sim, a, b) = traced(true);
    act(&sim, &a, &place(&a, &b), &[A, Record, Flush, PLAIN, Flush]);
    sim.run();
    let doorbell = u64::from(a.cq.cqn).to_be_bytes();
    let record = TraceEvent::RecordStore {
        address: a.cq.record + 4,
        value: 0,
    };
    let store = TraceEvent::RegisterStore {
        address: a.cq.uar + 0x20,
        bytes: &doorbell,
    };
    [record, BarrierBOrC, store]
        .into_iter()
        .for_each(|event| sim.trace(event));
    assert_eq!(sim.take_events(), []);
    sim.trace(BarrierBOrC);
    assert_eq!(
        (sim.take_events(), broken(&sim)),
        (vec![Event::Completion(a.cq.cqn)], vec![])
    );
    [record, BarrierBOrC, store, BarrierBOrC]
        .into_iter()
        .for_each(|event| sim.trace(event));
    assert_eq!(
        (sim.take_events(), broken(&sim)),
        (vec![], vec![Rule::Arming])
    );
}

#[test]
fn a_register_must_not_be_read() {
    let (sim, a, _b) = traced(true);
    let address = a.qp.register.address;
    sim.trace(TraceEvent::RegisterLoad { address });
    assert_eq!(broken(&sim), [Rule::DoorbellStore]);
}
