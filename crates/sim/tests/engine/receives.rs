//! Receive queues and shared receive queues.

use crate::driver::*;
use ringbell_sim::*;

/// A sender, and a receiver on an SRQ of four WQEs, each of which points at its own 100 bytes.
fn shared(first_count: u16) -> (Sim, End, End, Srq) {
    let sim = Sim::default();
    let pd = sim.alloc_pd();
    let srq = sim
        .create_srq(
            pd,
            SrqConfig {
                wqes: 4,
                stride: 32,
                first_count,
            },
        )
        .unwrap();
    let a = End::new(&sim, Transport::Rc, CqConfig::default(), |_| {});
    let b = End::new(&sim, Transport::Rc, CqConfig::default(), |qp| {
        (qp.pd, qp.srq) = (pd, Some(srq.srqn))
    });
    sim.connect(a.qp.qpn, b.qp.qpn).unwrap();
    (0..4).for_each(|index| {
        poke(
            srq.ring.address + 32 * index + 16,
            &b.data(100 * index, 100),
        )
    });
    (sim, a, b, srq)
}

fn link(srq: &Srq, from: usize, to: u16) {
    poke(srq.ring.address + 32 * from + 2, &to.to_be_bytes());
}

fn count(srq: &Srq, posts: u16) {
    poke(srq.record, &u32::from(posts).to_be_bytes());
}

/// Sends `messages` messages, and returns the counters of their receives.
fn counters(sim: &Sim, a: &End, b: &End, messages: u8) -> Vec<u16> {
    (1..=messages).for_each(|byte| a.post(SEND, 0, &[inline(&[byte; 40])]));
    sim.run();
    b.poll().iter().map(Entry::counter).collect()
}

#[test]
fn an_srq_follows_its_links_and_completes_in_any_order() {
    let (sim, a, b, srq) = shared(65535);
    count(&srq, 2);
    sim.reorder_receives(b.qp.qpn, &[2, 0, 1]).unwrap();
    assert_eq!(counters(&sim, &a, &b, 3), [2, 0, 1]);
    assert_eq!([0, 100, 200].map(|at| b.memory.read(at, 1)[0]), [2, 3, 1]);
    [(3, 2), (2, 0), (0, 1)]
        .into_iter()
        .for_each(|(from, to)| link(&srq, from, to));
    count(&srq, 5);
    assert_eq!(counters(&sim, &a, &b, 3), [3, 2, 0]);
    assert_eq!(broken(&sim), []);
}

#[test]
fn a_plain_queue_completes_out_of_order_too() {
    let (sim, a, b) = pair(Transport::Rc);
    (0..3).for_each(|nth| b.post_receive(100 * nth, 100));
    sim.reorder_receives(b.qp.qpn, &[1, 2]).unwrap();
    assert_eq!(counters(&sim, &a, &b, 3), [1, 2, 0]);
}

#[test]
fn bad_srq_lists_are_reported() {
    type Edit = fn(&Sim, &Srq);
    let cases: [(Edit, &str); 4] = [
        (|_, srq| count(srq, 4), "4 receives in room for 3"),
        (|_, srq| link(srq, 1, 4), "out of range"),
        (|_, srq| link(srq, 1, 0), "already posted"),
        (
            |sim, srq| {
                sim.observe();
                link(srq, 0, 3);
            },
            "changed after it was posted",
        ),
    ];
    for (edit, cause) in cases {
        let (sim, a, b, srq) = shared(0);
        count(&srq, 2);
        edit(&sim, &srq);
        counters(&sim, &a, &b, 1);
        let violations = sim.violations();
        assert!(
            matches!(&violations[..], [only] if only.rule == Rule::ReceiveQueue && only.detail.contains(cause)),
            "{violations:?}"
        );
    }
}

#[test]
fn a_missing_terminator_and_an_overfull_ring_are_reported() {
    let (sim, a, b) = pair(Transport::Rc);
    b.post_list(&[b.data(0, 100)]);
    assert_eq!(
        (counters(&sim, &a, &b, 1), broken(&sim)),
        (vec![0], vec![Rule::ReceiveQueue])
    );
    (0..256).for_each(|_| b.post_receive(0, 100));
    sim.run();
    assert_eq!(broken(&sim), []);
    b.post_receive(0, 100);
    sim.run();
    assert_eq!(broken(&sim), [Rule::ReceiveQueue]);
}

#[test]
fn a_bad_receive_fails_both_sides() {
    type List = fn(&End) -> Vec<u8>;
    let cases: [(List, _, _); 3] = [
        (
            |b| b.data(0, 39),
            Status::LOC_LEN_ERR,
            Status::REM_INV_REQ_ERR,
        ),
        (
            |b| b.data(MEMORY - 39, 40),
            Status::LOC_PROT_ERR,
            Status::REM_OP_ERR,
        ),
        (
            |b| [b.data(0, 0), b.data(0, 40)].concat(),
            Status::LOC_PROT_ERR,
            Status::REM_OP_ERR,
        ),
    ];
    for (list, receiver, sender) in cases {
        let (sim, a, b) = pair(Transport::Rc);
        b.post_list(&[list(&b), terminator()]);
        b.post_receive(0, 100);
        a.post(SEND, 0, &[a.data(0, 40)]);
        sim.run();
        assert_eq!(a.statuses(), [Some(sender)]);
        assert_eq!(b.statuses(), [Some(receiver), Some(Status::WR_FLUSH_ERR)]);
    }
}

#[test]
fn an_aborted_receive_is_not_fatal() {
    let (sim, a, b, srq) = shared(0);
    count(&srq, 2);
    sim.abort_next_receive(b.qp.qpn).unwrap();
    a.post(SEND, SIGNAL, &[]);
    sim.run();
    let entries = b.poll();
    assert_eq!(
        (entries[0].opcode(), &entries[0].0[54..56]),
        (14, &[0x93, 0x22][..])
    );
    assert_eq!(
        (entries[1].status(), entries[1].counter(), a.statuses()),
        (None, 1, vec![None])
    );
}

#[test]
fn an_srq_reports_its_limit_once_and_is_not_flushed() {
    let (sim, a, b, srq) = shared(0);
    count(&srq, 3);
    sim.set_srq_limit(srq.srqn, 3).unwrap();
    counters(&sim, &a, &b, 2);
    sim.error_qp(b.qp.qpn).unwrap();
    sim.run();
    assert_eq!(
        sim.take_events(),
        [
            Event::SrqLimitReached(srq.srqn),
            Event::LastWqeReached(b.qp.qpn)
        ]
    );
    assert_eq!(b.statuses(), []);
}
