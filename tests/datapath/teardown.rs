//! Detaching and resetting queues, and many queues on one CQ.

use ringbell::{CompletionRing, Inline, PostError, RC, Status};

use crate::rig::{Link, Qp, Rig, Shape, fates, ids, link, only, pattern, seeded, storage};

const ABANDONED: Option<Status> = Some(Status::Abandoned);

#[test]
fn a_dead_qps_entries_are_not_credited_to_its_successor() {
    let (rig, shape) = (Rig::new(), Shape::with(|s| s.qp_number = Some(0x4242)));
    let mut cq = rig.cq(&shape);
    let mut old = rig.loopback(&mut cq, &shape);
    old.post(|b| (1..=3).try_for_each(|id| b.nop().signal(id).push()));
    rig.sim.run();
    rig.sim.reset_qp(0x4242).unwrap();
    assert_eq!(ids(cq.detach(old)), [1, 2, 3]);
    rig.sim.destroy_qp(0x4242).unwrap();

    let mut new = rig.loopback(&mut cq, &shape);
    new.post(|b| b.nop().signal(4).push());
    assert_eq!(cq.take(), []);
    assert_eq!(ids(cq.run()), [4]);
}

#[test]
fn detaching_gives_each_unfinished_request_one_outcome() {
    let mut link = link();
    (10..14).for_each(|id| link.a.receive(link.local.slice(0, 8), id));
    link.rig
        .sim
        .reorder_receives(link.a.number(), &[2])
        .unwrap();
    link.b.post(|b| b.send(Inline(b"third")).push());
    link.a.post(|b| b.nop().signal(1).push());
    link.rig.sim.run();
    link.a.post(|b| b.send(Inline(&[0; 200])).id(2).push());
    assert!(!link.a.sq.drain());
    let mut unrung = link.a.sq.batch();
    unrung.nop().id(3).push().unwrap();
    std::mem::forget(unrung);

    link.rig.sim.reset_qp(link.a.number()).unwrap();
    let sends = [(1, None), (2, ABANDONED), (3, ABANDONED)];
    let receives = [
        (12, None),
        (10, ABANDONED),
        (11, ABANDONED),
        (13, ABANDONED),
    ];
    let outcomes = fates(link.a_cq.detach(link.a));
    assert_eq!(outcomes, [&sends[..], &receives].concat());
    assert_eq!(link.local.read(0, 5), b"third");
    assert_eq!(
        (link.a_cq.run(), link.a_cq.queue.unreserved()),
        (vec![], 1023)
    );
}

#[test]
fn detaching_keeps_other_queues_entries_in_order_with_their_payloads() {
    for (cqe_bytes, first_index) in (0..16).flat_map(|first| [(64, first), (128, first + 16)]) {
        let rig = Rig::new();
        let shape = Shape::with(|s| {
            (s.cq_entries, s.cqe_bytes, s.first_index) = (16, cqe_bytes, first_index);
            (s.depth, s.receive_depth) = (3, 3);
        });
        let (mut cq, memory) = (rig.cq(&shape), rig.host(256));
        let [mut leaves, mut stays] = [(); 2].map(|()| rig.loopback(&mut cq, &shape));
        let len = cqe_bytes as usize / 2;
        for nth in 0..3 {
            let data = pattern(nth * len..(nth + 1) * len);
            stays.receive(memory.slice(nth * len, len), nth as u64);
            stays.post(|b| b.send(Inline(&data)).push());
            leaves.post(|b| b.nop().signal(10 + nth as u64).push());
            rig.sim.run();
        }
        rig.sim.reset_qp(leaves.number()).unwrap();
        assert_eq!(ids(cq.detach(leaves)), [10, 11, 12]);
        assert_eq!(ids(cq.run()), [0, 1, 2]);
        assert_eq!(memory.read(0, 3 * len), pattern(0..3 * len));
    }
}

#[test]
fn detached_storage_comes_back_whole() {
    let (rig, shape) = (Rig::new(), Shape::DEFAULT);
    let (mut cq, mut lines) = (rig.cq(&shape), storage(100));
    let lent = lines.as_ptr_range();
    for _ in 0..2 {
        let raw = rig.raw_qp::<RC>(&cq, &shape, None);
        let (sends, receives) = (rig.send_ring(&raw, &shape), rig.receive_ring(&raw, &shape));
        // SAFETY: the ring is the sim's, and new.
        let sq =
            unsafe { (cq.queue).attach_send::<RC, _>(&sends, rig.doorbell(raw.register), lines) };
        lines = cq.queue.detach_send(sq.unwrap(), |_| ()).unwrap();
        // SAFETY: the ring is the sim's, and new.
        let rq = unsafe { cq.queue.attach_receive(&receives, lines) };
        lines = cq.queue.detach_receive(rq.unwrap(), |_| ()).unwrap();
        assert_eq!(lines.as_ptr_range(), lent);
    }
}

#[test]
fn a_reset_qp_starts_again_from_index_zero() {
    let mut link = Link::<RC>::new(Shape::with(|s| s.first_index = 1000));
    for round in 0..3 {
        link.a.receive(link.local.slice(0, 8), 1);
        link.a.post(|b| b.nop().signal(2).push());
        link.rig.sim.run();
        link.a.post(|b| b.nop().id(3).push());

        let mut outcomes = Vec::new();
        for (qp, cq) in [(&mut link.a, &mut link.a_cq), (&mut link.b, &mut link.b_cq)] {
            link.rig.sim.reset_qp(qp.number()).unwrap();
            // SAFETY: the QP has just been reset.
            unsafe {
                cq.queue
                    .reset_send(&mut qp.sq, |outcome| outcomes.push(outcome))
                    .unwrap();
                cq.queue
                    .reset_receive(&mut qp.rq, |outcome| outcomes.push(outcome))
                    .unwrap();
            }
            assert_eq!(qp.try_post(|b| b.nop().push()), Err(PostError::NotReady));
            assert_eq!(qp.rq.rearm(1), Err(PostError::NothingToRearm));
        }
        assert_eq!(fates(outcomes), [(2, None), (3, ABANDONED), (1, ABANDONED)]);

        link.rig.connect(&link.a, &link.b);
        link.a.sq.set_ready(true);
        link.b.receive(link.remote.slice(0, 100), 4);
        (link.a).post(|b| b.send(link.local.slice(round, 100)).signal(5).push());
        assert_eq!(
            (ids(link.a_cq.run()), ids(link.b_cq.take())),
            (vec![5], vec![4])
        );
        assert_eq!(link.remote.read(0, 100), pattern(round..round + 100));
    }
}

#[test]
fn a_thousand_closes_with_work_pending_leak_no_slot_or_credit() {
    let rig = Rig::new();
    let shape = Shape::with(|s| (s.receive_entries, s.receive_depth) = (8, 7));
    let (mut cq, mut srq, memory) = (rig.cq(&shape), rig.srq(&shape, false), rig.host(8));
    (0..7).for_each(|id| srq.queue.batch().push(memory.slice(0, 8), id).unwrap());
    for _ in 0..1000 {
        let mut client = rig.qp(&mut cq, &shape);
        let server = rig.serve(&srq, &mut cq, &client);
        client.post(|b| (0..3).try_for_each(|id| b.send(Inline(b"hi")).signal(id).push()));
        rig.sim.run();
        client.post(|b| b.nop().push());

        let (number, mut received) = (client.number(), Vec::new());
        rig.sim.reset_qp(number).unwrap();
        rig.sim.error_qp(server).unwrap();
        cq.queue
            .detach_shared(server, |outcome| received.push(outcome))
            .unwrap();
        assert_eq!((ids(received).len(), cq.detach(client).len()), (3, 4));
        rig.sim.destroy_qp(number).unwrap();
        rig.sim.destroy_qp(server).unwrap();
        assert_eq!((srq.queue.outstanding(), cq.queue.unreserved()), (4, 1023));
        srq.queue.rearm(3).unwrap();
    }
    assert_eq!(cq.run(), []);
}

#[test]
fn refilling_a_shared_queue_while_a_qp_is_detached_cannot_overrun_the_cq() {
    let rig = Rig::new();
    let shape = Shape::with(|s| (s.cq_entries, s.receive_entries) = (8, 8));
    let (mut cq, mut srq, memory) = (rig.cq(&shape), rig.srq(&shape, false), rig.host(8));
    let mut client_cq = rig.cq(&Shape::DEFAULT);
    let mut clients = [(); 2].map(|()| rig.qp(&mut client_cq, &Shape::DEFAULT));
    let [leaves, stays] = clients.each_ref().map(|qp| rig.serve(&srq, &mut cq, qp));
    (0..7).for_each(|id| srq.queue.batch().push(memory.slice(0, 8), id).unwrap());
    let mut send = |client: usize| {
        clients[client].post(|b| b.send(Inline(b"hi")).push());
        rig.sim.run();
    };
    [0, 1, 0, 0, 1, 0, 0].into_iter().for_each(&mut send);

    rig.sim.error_qp(leaves).unwrap();
    let mut reported = Vec::new();
    let refill = |outcome| {
        reported.push(outcome);
        srq.queue.rearm(1).unwrap();
        send(1);
    };
    cq.queue.detach_shared(leaves, refill).unwrap();
    assert_eq!(ids(reported), [0, 2, 3, 5, 6]);
    let left = cq.take();
    assert!(left.iter().flatten().all(|done| done.qp_number() == stays));
    assert_eq!(ids(left), [1, 4, 0, 2, 3, 5, 6]);
}

#[test]
fn thousands_of_qps_on_one_cq_are_told_apart_as_they_come_and_go() {
    const QPS: usize = 4096;
    let (rig, mut random) = (Rig::new(), seeded());
    let mut shape = Shape::with(|s| {
        (s.blocks, s.depth, s.receive_entries, s.receive_depth) = (4, 1, 1, 1);
        (s.cq_entries, s.qps) = (16_384, 64);
        s.register = Some(rig.sim.alloc_register(false).unwrap());
    });
    let (mut cq, memory) = (rig.cq(&shape), rig.host(8));
    // Consecutive, evenly spaced and scattered numbers, which are reused once free.
    let mut numbers: Vec<u32> = (0x100..0x900)
        .chain((1..2048).map(|nth| nth << 12))
        .collect();
    numbers.extend((1..2048).map(|nth| nth << 12 | random.u32(1..4096)));
    let mut qps = Vec::<Qp>::new();

    for _round in 0..3 {
        random.shuffle(&mut numbers);
        while qps.len() < QPS {
            if qps.len() == shape.qps {
                shape.qps *= 2;
                cq.queue
                    .relocate(storage(CompletionRing::lines(shape.qps)))
                    .unwrap();
            }
            shape.qp_number = numbers.pop();
            qps.push(rig.loopback(&mut cq, &shape));
        }
        for qp in &mut qps {
            let id = u64::from(qp.number());
            qp.receive(memory.slice(0, 8), id);
            qp.post(|b| b.send(Inline(b"")).signal(id).push());
        }
        rig.sim.run();

        random.shuffle(&mut qps);
        let mut outcomes = Vec::new();
        for (nth, qp) in qps.split_off(QPS / 2).into_iter().enumerate() {
            // The first few leave from a crowded ring.
            if nth == 8 {
                outcomes.extend(cq.take());
            }
            let number = qp.number();
            rig.sim.reset_qp(number).unwrap();
            outcomes.extend(cq.detach(qp));
            rig.sim.destroy_qp(number).unwrap();
            numbers.push(number);
        }
        assert_eq!(outcomes.len(), 2 * QPS);
        for done in outcomes.into_iter().map(Result::unwrap) {
            assert_eq!(done.id(), done.qp_number().into());
        }
    }
    cq.queue
        .relocate(storage(CompletionRing::lines(QPS / 2)))
        .unwrap();
    qps[0].post(|b| b.nop().signal(1).push());
    assert_eq!(only(cq.run()).unwrap().qp_number(), qps[0].number());
}
