//! Bufferless shared receives, and counting the WRITEs that take them.

use ringbell::{Inline, Operation, SharedReceiveQueue, Status};

use crate::rig::{Cqe, Rig, Shape, failure, ids, only, pattern, ring_bytes, seeded};

const BUFFERLESS: u64 = SharedReceiveQueue::BUFFERLESS;

#[test]
fn immediates_are_counted_by_tag_while_the_queue_is_refilled() {
    let mut random = seeded();
    for (several_cqs, depth, mixed) in [(false, 7, false), (false, 3, true), (true, 5, false)] {
        let rig = Rig::new();
        let shape = Shape::with(|s| {
            (s.receive_entries, s.receive_depth, s.first_index) = (8, depth, u32::MAX - 100);
        });
        let (mut sends, mut arrivals) = (rig.cq(&Shape::DEFAULT), rig.cq(&Shape::DEFAULT));
        let (mut srq, target) = (rig.srq(&shape, several_cqs), rig.host(8));
        let mut senders = [(); 3].map(|()| rig.qp(&mut sends, &Shape::DEFAULT));
        for sender in &senders {
            rig.serve(&srq, &mut arrivals, sender);
        }
        if mixed {
            srq.queue.batch().push(target.slice(0, 8), 77).unwrap();
        }
        assert_eq!(srq.queue.refill(), depth - u32::from(mixed));
        assert_eq!(srq.queue.refill(), 0);

        let (mut sent, mut counts, mut others) = ([0; 5], [0; 4], Vec::new());
        for round in 0..200 {
            let writes = random.u32(1..=depth);
            for _ in 0..writes {
                let tag = if round == 0 { 0 } else { random.u32(..5) };
                sent[tag as usize] += 1;
                senders[random.usize(..3)]
                    .post(|b| b.write(Inline(b"x"), target.at(0)).immediate(tag).push());
            }
            assert_eq!(ids(sends.run()), []);
            let mut poll = |max| {
                let other = |outcome: ringbell::Outcome| others.push(outcome.unwrap());
                (arrivals.queue).poll_immediates(max, &mut counts, &mut srq.queue, other)
            };
            assert_eq!((poll(1), poll(64)), (1, writes as usize - 1));
            assert_eq!(srq.queue.outstanding(), depth);
        }

        let mut expected = vec![(BUFFERLESS, Some(4)); sent[4] as usize];
        if mixed {
            expected.insert(0, (77, Some(0)));
            sent[0] -= 1;
        }
        let others = others.iter().map(|done| (done.id(), done.immediate()));
        assert_eq!(
            (Vec::from_iter(others), &counts[..]),
            (expected, &sent[..4])
        );
    }
}

#[test]
fn a_refill_writes_no_entry_and_never_revives_an_old_buffer() {
    let rig = Rig::new();
    let shape = Shape::with(|s| s.receive_entries = 2);
    let (mut sends, mut arrivals) = (rig.cq(&Shape::DEFAULT), rig.cq(&Shape::DEFAULT));
    let (mut srq, inbox) = (rig.srq(&shape, false), rig.host(100));
    let mut sender = rig.qp(&mut sends, &Shape::DEFAULT);
    rig.serve(&srq, &mut arrivals, &sender);
    let before = ring_bytes(srq.raw.ring);
    assert_eq!((srq.queue.refill(), ring_bytes(srq.raw.ring)), (1, before));

    // A SEND is never counted, even if it fits.
    sender.post(|b| b.send(Inline(&[])).immediate(0).push());
    let done = only(arrivals.run()).unwrap();
    assert_eq!(
        (done.id(), done.operation()),
        (BUFFERLESS, Operation::Receive)
    );

    let data = pattern(0..100);
    for id in [1, 2] {
        srq.queue.batch().push(inbox.slice(0, 100), id).unwrap();
        sender.post(|b| b.send(Inline(&data)).push());
        assert_eq!(ids(arrivals.run()), [id]);
    }
    inbox.clear(100);
    srq.queue.refill();
    sender.post(|b| b.send(Inline(&data)).immediate(0).push());
    rig.sim.run();
    let (mut counts, mut others) = ([0], Vec::new());
    (arrivals.queue).poll_immediates(8, &mut counts, &mut srq.queue, |other| others.push(other));
    let failed = failure(only(others));
    assert_eq!(
        (failed.id, failed.status),
        (BUFFERLESS, Status::LocalLength)
    );
    assert_eq!((counts, inbox.read(0, 100)), ([0], vec![0; 100]));
    rig.expect_violation(ringbell_sim::Rule::Protection);
}

#[test]
fn an_entry_that_has_not_been_refilled_is_not_outstanding() {
    let rig = Rig::new();
    let mut cq = rig.cq(&Shape::DEFAULT);
    let mut srq = rig.srq(&Shape::with(|s| s.receive_entries = 4), false);
    let sender = rig.qp(&mut cq, &Shape::DEFAULT);
    let number = rig.serve(&srq, &mut cq, &sender);
    let mut completes = |entry| only(cq.inject(Cqe::new(Cqe::RECEIVED, number, entry))).is_ok();
    assert!(!completes(0));
    srq.queue.refill();
    assert_eq!([3, 1, 1].map(&mut completes), [false, true, false]);
    assert_eq!(srq.queue.refill(), 1);
    assert_eq!([1, 3].map(&mut completes), [false, true]);
    assert_eq!(srq.queue.refill(), 1);
    assert!(completes(1));
}
