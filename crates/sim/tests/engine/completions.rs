//! Completion queues: their contents, overrun and arming.

use crate::driver::*;
use ringbell_sim::*;
use std::collections::BTreeSet;

fn small(ignore_overrun: bool) -> (Sim, End, End) {
    let cq = CqConfig {
        entries: 4,
        ignore_overrun,
        ..CqConfig::default()
    };
    pair_with(Config::default(), Transport::Rc, cq, |_| {})
}

fn complete(sim: &Sim, end: &End, count: usize) {
    (0..count).for_each(|_| end.post(NOP, SIGNAL, &[]));
    sim.run();
}

#[test]
fn undefined_fields_hold_junk_and_consumed_entries_are_destroyed() {
    let (sim, a, _b) = pair(Transport::Rc);
    assert_eq!(peek(a.cq.ring.address + 63, 1), [0xf0]);
    complete(&sim, &a, 16);
    let entries = a.poll();
    for at in [0, 32, 47, 62] {
        assert!(
            entries
                .iter()
                .map(|entry| entry.0[at])
                .collect::<BTreeSet<_>>()
                .len()
                > 8
        );
    }
    assert_eq!(peek(a.cq.ring.address, 64), entries[0].0);
    sim.run();
    assert_ne!(peek(a.cq.ring.address + 56, 6), entries[0].0[56..62]);
}

#[test]
fn overrun_is_judged_by_the_published_index() {
    let (sim, a, _b) = small(false);
    complete(&sim, &a, 4);
    a.poll();
    complete(&sim, &a, 4);
    assert_eq!(broken(&sim), []);
    complete(&sim, &a, 1);
    assert_eq!(broken(&sim), [Rule::CqOverrun]);
    assert_eq!(
        sim.take_events(),
        [Event::CqError(a.cq.cqn), Event::QpFatal(a.qp.qpn)]
    );
    assert_eq!(
        a.poll().iter().map(Entry::counter).collect::<Vec<_>>(),
        [4, 5, 6, 7]
    );
}

#[test]
fn an_ignored_overrun_overwrites() {
    let (sim, a, _b) = small(true);
    complete(&sim, &a, 5);
    assert_eq!(
        (Entry(peek(a.cq.ring.address, 64)).counter(), broken(&sim)),
        (4, vec![])
    );
}

#[test]
fn a_consumer_index_ahead_of_the_producer_is_reported_once() {
    let (sim, a, _b) = small(false);
    poke(a.cq.record, &1u32.to_be_bytes());
    sim.run();
    sim.run();
    assert_eq!(broken(&sim), [Rule::CqOverrun]);
}

#[test]
fn an_injected_entry_gets_the_owner_bit_of_its_lap() {
    let (sim, a, _b) = small(false);
    for nth in 0..10 {
        sim.inject_cqe(a.cq.cqn, &[0x71; 64]).unwrap();
        assert_eq!(
            a.poll_one().0,
            [&[0x71; 63][..], &[0x70 | (nth / 4 % 2)]].concat()
        );
    }
}

#[test]
fn arming_is_one_shot_and_needs_the_current_sequence_number() {
    let (sim, a, _b) = pair(Transport::Rc);
    let arm = |sequence: u32| {
        let word = (sequence << 28 | a.polled.get()).to_be_bytes();
        poke(a.cq.record + 4, &word);
        poke(a.cq.uar + 0x20, &[word, a.cq.cqn.to_be_bytes()].concat());
    };
    let events_after = |completions| {
        complete(&sim, &a, completions);
        sim.take_events().len()
    };
    assert_eq!(events_after(1), 0);
    // An entry that landed before the arm still fires it.
    arm(0);
    assert_eq!([events_after(0), events_after(2)], [1, 0]);
    a.poll();
    arm(0);
    assert_eq!(events_after(1), 0);
    a.poll();
    arm(1);
    assert_eq!([events_after(0), events_after(2)], [0, 1]);
    // Of those two the second came after the event. Once reported, neither fires again.
    arm(2);
    assert_eq!(events_after(0), 1);
    arm(3);
    assert_eq!([events_after(0), events_after(1)], [0, 1]);
}

#[test]
fn a_thread_runs_the_device_while_others_post_and_poll() {
    let sim = Sim::default();
    let _nic = sim.spawn();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let a = End::new(&sim, Transport::Rc, CqConfig::default(), |_| {});
                sim.connect(a.qp.qpn, a.qp.qpn).unwrap();
                for _ in 0..300 {
                    a.post(
                        FETCH_ADD,
                        SIGNAL,
                        &[a.remote(0), operands(1, 0), a.data(8, 8)],
                    );
                    while a.poll().is_empty() {
                        std::thread::yield_now();
                    }
                }
                assert_eq!(a.memory.read(0, 8), 300u64.to_ne_bytes());
            });
        }
    });
    assert_eq!(broken(&sim), []);
}
