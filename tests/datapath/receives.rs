//! Receive queues and shared ones: order, re-arming and batches.

use ringbell::{Inline, PostError, RC, Slice, Status};
use ringbell_sim::Rule;

use crate::rig::{Buffer, Cqe, Link, Qp, Rig, Shape, fates, ids, link, only, pattern, seeded};

/// Two pieces, so that a re-armed list has to keep both.
fn buffers(memory: &Buffer, id: u64) -> [Slice<'_>; 2] {
    let start = id as usize * 128;
    [memory.slice(start, 20), memory.slice(start + 20, 100)]
}

/// The `nth` message. Some are short enough to come inside a CQE.
fn message(nth: usize) -> Vec<u8> {
    pattern(nth..nth + 25 + nth % 16)
}

fn send(qp: &mut Qp, nth: usize) {
    qp.post(|b| b.send(Inline(&message(nth))).push());
}

#[track_caller]
fn assert_holds(memory: &Buffer, id: u64, nth: usize) {
    let message = message(nth);
    assert_eq!(memory.read(id as usize * 128, message.len()), message);
}

#[test]
fn ids_follow_the_cqe_when_receives_complete_out_of_order() {
    let mut link = Link::<RC>::new(Shape::with(|s| {
        (s.receive_entries, s.receive_depth, s.first_index) = (4, 4, u32::MAX - 5)
    }));
    for lap in 0..10 {
        (0..3).for_each(|id| link.b.receive(&buffers(&link.remote, id), id));
        link.rig
            .sim
            .reorder_receives(link.b.number(), &[2, 0, 1])
            .unwrap();
        for (nth, (id, outstanding)) in (lap * 3..).zip([(2, 3), (0, 2), (1, 0)]) {
            send(&mut link.a, nth);
            assert_eq!(ids(link.b_cq.run()), [id]);
            assert_holds(&link.remote, id, nth);
            assert_eq!(link.b.rq.outstanding(), outstanding);
        }
    }
}

#[test]
fn a_receive_completes_only_once() {
    let mut link = link();
    let mut srq = link.rig.srq(&Shape::DEFAULT, false);
    let sender = link.rig.qp(&mut link.a_cq, &Shape::DEFAULT);
    let server = link.rig.serve(&srq, &mut link.b_cq, &sender);
    for id in 0..3 {
        link.b.receive(&buffers(&link.remote, id), id);
        srq.queue
            .batch()
            .push(&buffers(&link.remote, id), id)
            .unwrap();
    }
    for number in [link.b.number(), server] {
        let mut complete = |counter| {
            let outcome = only(link.b_cq.inject(Cqe::new(Cqe::RECEIVED, number, counter)));
            outcome.ok().map(|done| done.id())
        };
        let outcomes = [1, 1, 3, 64, 0, 0, 1].map(&mut complete);
        assert_eq!(outcomes, [Some(1), None, None, None, Some(0), None, None]);
    }
    assert_eq!((link.b.rq.outstanding(), srq.queue.outstanding()), (1, 1));
}

#[test]
fn rearming_posts_the_oldest_completed_receives_again() {
    let mut random = seeded();
    for depth in [16, 15, 5, 1] {
        let mut link = Link::<RC>::new(Shape::with(|s| {
            (s.receive_entries, s.receive_depth, s.first_index) = (16, depth, u32::MAX - 40)
        }));
        let mut circle: Vec<_> = (0..depth.into()).collect();
        (circle.iter()).for_each(|&id| link.b.receive(&buffers(&link.remote, id), id));
        for round in 0..100 {
            let count = random.usize(1..=depth as usize);
            (0..count).for_each(|nth| send(&mut link.a, round + nth));
            assert_eq!(ids(link.b_cq.run()), circle[..count]);
            (0..count).for_each(|nth| assert_holds(&link.remote, circle[nth], round + nth));
            assert_eq!(link.a_cq.take(), []);

            // A refusal looks for room, so at times the next call must find it by itself.
            if random.bool() {
                assert_eq!(link.b.rq.rearm(count as u32 + 1), Err(PostError::Full));
            }
            let replaced = random.bool();
            if replaced {
                circle[0] ^= 16;
                link.b.receive(&buffers(&link.remote, circle[0]), circle[0]);
            }
            link.b.rq.rearm(count as u32 - u32::from(replaced)).unwrap();
            assert_eq!(link.b.rq.outstanding(), depth);
            circle.rotate_left(count);
        }
    }
}

#[test]
fn a_shared_queue_serves_several_qps_and_cqs_in_any_order() {
    let mut random = seeded();
    for (depth, cq_count) in [(15, 1), (15, 3), (6, 1), (6, 2)] {
        let rig = Rig::new();
        let shape = Shape::with(|s| {
            (s.receive_entries, s.receive_depth, s.first_index) = (16, depth, u32::MAX - 40)
        });
        let (mut srq, memory) = (rig.srq(&shape, cq_count > 1), rig.host(4096));
        let mut sender_cq = rig.cq(&shape);
        let mut cqs: Vec<_> = (0..cq_count).map(|_| rig.cq(&shape)).collect();
        let mut senders = [(); 3].map(|()| rig.qp(&mut sender_cq, &shape));
        let servers = [0, 1, 2].map(|nth| rig.serve(&srq, &mut cqs[nth % cq_count], &senders[nth]));
        let mut posted: Vec<_> = (0..depth.into()).collect();
        for &id in &posted {
            srq.queue.batch().push(&buffers(&memory, id), id).unwrap();
        }

        for round in 0..100 {
            let mut order: Vec<_> = (0..posted.len()).collect();
            random.shuffle(&mut order);
            order.truncate(random.usize(1..=order.len()));
            rig.sim.reorder_receives(servers[0], &order).unwrap();
            let mut completed: Vec<_> = order.iter().map(|&place| posted[place]).collect();
            for (nth, &id) in (round..).zip(&completed) {
                let qp = random.usize(..3);
                send(&mut senders[qp], nth);
                let done = only(cqs[qp % cq_count].run()).unwrap();
                assert_eq!((done.id(), done.qp_number()), (id, servers[qp]));
                assert_holds(&memory, id, nth);
            }
            assert_eq!(sender_cq.take(), []);
            posted.retain(|id| !completed.contains(id));

            let count = completed.len() as u32;
            assert_eq!(srq.queue.rearm(count + 1), Err(PostError::Full));
            let replaced = random.bool();
            if replaced {
                completed[0] ^= 16;
                let id = completed[0];
                srq.queue.batch().push(&buffers(&memory, id), id).unwrap();
            }
            srq.queue.rearm(count - u32::from(replaced)).unwrap();
            assert_eq!(srq.queue.outstanding(), depth);
            posted.extend(completed);
        }
    }
}

#[test]
fn a_shared_receive_aborted_by_a_page_fault_can_be_posted_again() {
    let (rig, shape) = (Rig::new(), Shape::with(|s| s.receive_depth = 2));
    let (mut cq, mut srq, memory) = (rig.cq(&shape), rig.srq(&shape, false), rig.host(256));
    let mut sender = rig.qp(&mut cq, &shape);
    let server = rig.serve(&srq, &mut cq, &sender);
    (0..2).for_each(|id| srq.queue.batch().push(&buffers(&memory, id), id).unwrap());
    rig.sim.abort_next_receive(server).unwrap();
    send(&mut sender, 0);
    assert_eq!(
        fates(cq.run()),
        [(0, Some(Status::RemoteAborted)), (1, None)]
    );
    srq.queue.rearm(2).unwrap();
    send(&mut sender, 1);
    assert_eq!(ids(cq.run()), [0]);
    assert_holds(&memory, 0, 1);
}

#[test]
fn a_short_list_does_not_revive_the_entries_that_a_longer_one_left() {
    let mut link = Link::<RC>::new(Shape::with(|s| {
        (s.receive_entries, s.receive_depth) = (1, 1)
    }));
    link.b.receive(&buffers(&link.remote, 1), 1);
    send(&mut link.a, 15);
    assert_eq!(ids(link.b_cq.run()), [1]);
    link.b.receive(link.remote.slice(0, 8), 2);
    send(&mut link.a, 31);
    assert_eq!(fates(link.b_cq.run()), [(2, Some(Status::LocalLength))]);
    assert_holds(&link.remote, 1, 15);
    link.rig.expect_violation(Rule::Protection);
}

#[test]
fn a_forgotten_batch_of_receives_is_not_posted() {
    let mut link = link();
    let mut batch = link.b.rq.batch();
    batch.push(&buffers(&link.remote, 1), 1).unwrap();
    std::mem::forget(batch);
    send(&mut link.a, 0);
    assert_eq!((link.b_cq.run(), link.b.rq.outstanding()), (vec![], 0));
    link.b.receive(&buffers(&link.remote, 2), 2);
    assert_eq!(ids(link.b_cq.run()), [2]);
    assert_holds(&link.remote, 2, 0);
}

#[test]
fn a_forgotten_batch_of_shared_receives_goes_with_the_next() {
    let (rig, shape) = (Rig::new(), Shape::DEFAULT);
    let (mut cq, mut srq, memory) = (rig.cq(&shape), rig.srq(&shape, false), rig.host(256));
    let mut sender = rig.qp(&mut cq, &shape);
    rig.serve(&srq, &mut cq, &sender);
    let mut batch = srq.queue.batch();
    batch.push(&buffers(&memory, 1), 1).unwrap();
    std::mem::forget(batch);
    send(&mut sender, 0);
    assert_eq!(cq.run(), []);
    srq.queue.batch().ring();
    assert_eq!(ids(cq.run()), [1]);
}

#[test]
fn an_entry_of_the_last_lap_does_not_complete_a_shared_receive_that_was_posted_again() {
    let shape = Shape::with(|s| (s.receive_entries, s.receive_depth, s.cq_entries) = (4, 3, 8));
    let rig = Rig::new();
    let (mut cq, mut srq) = (rig.cq(&shape), rig.srq(&shape, false));
    let sender = rig.qp(&mut rig.cq(&Shape::DEFAULT), &Shape::DEFAULT);
    let server = rig.serve(&srq, &mut cq, &sender);
    (0..3).for_each(|id| srq.queue.batch().push(&[], id).unwrap());
    for nth in 0..40 {
        let address = cq.raw.ring.address + usize::from(nth) % 8 * 64;
        // Written in place, since the sim overwrites an entry that has been read. A NIC does not.
        let mut cqe = Cqe::new(Cqe::RECEIVED, server, nth % 4);
        cqe.0[63] |= (nth / 8 % 2) as u8;
        // SAFETY: the entry is within the ring, and the sim is not running.
        unsafe { std::ptr::with_exposed_provenance_mut::<[u8; 64]>(address).write(cqe.0) };
        assert_eq!(ids(cq.take()), [nth.into()]);
        srq.queue.batch().push(&[], u64::from(nth) + 3).unwrap();
        assert_eq!(cq.take(), []);
    }
}
