//! Ring space, signalling, draining, and room in the completion queue.

use std::num::NonZeroU32;

use ringbell::{AttachError, Capacity, Inline, PostError, RC, Signalling, Status};

use crate::rig::{Link, Rig, Shape, fates, ids, link, pattern, seeded, snapshot};

fn every(period: u32) -> Signalling {
    Signalling::Every(NonZeroU32::new(period).unwrap())
}

#[test]
fn a_new_queue_is_drained_already() {
    let mut link = link();
    let before = snapshot(&link.a.raw);
    assert!(link.a.sq.drain());
    assert_eq!(snapshot(&link.a.raw), before);
}

#[test]
fn ten_rings_of_unsignalled_work_never_stall_and_then_drain() {
    let mut random = seeded();
    let data = pattern(0..220);
    // In the small rings the largest request takes half of the ring, or all of it.
    for (blocks, depth) in [(64, 64), (64, 5), (64, 2), (64, 1), (8, 8), (4, 4)] {
        let mut link = Link::<RC>::new(Shape::with(|s| (s.blocks, s.depth) = (blocks, depth)));
        for _ in 0..10 * 64 {
            let (data, to) = (Inline(&data[..random.usize(..=220)]), link.remote.at(0));
            if link.a.try_post(|b| b.write(data, to).push()) == Err(PostError::Full) {
                assert_eq!(link.a_cq.run(), []);
                link.a.post(|b| b.write(data, to).push());
            }
            assert!(link.a.sq.outstanding() <= depth);
        }
        assert_eq!(link.a_cq.drain(&mut link.a.sq), []);
        assert_eq!(link.a.sq.outstanding(), 0);
    }
}

#[test]
fn draining_posts_one_no_op_and_only_if_the_tail_is_unsignalled() {
    let mut link = link();
    link.a.post(|b| b.nop().push());
    link.a.post(|b| b.nop().signal(1).push());
    assert!(!link.a.sq.drain());
    assert_eq!(link.a.sq.outstanding(), 2);

    link.a.post(|b| b.nop().push());
    assert!(!link.a.sq.drain() && !link.a.sq.drain());
    assert_eq!(link.a.sq.outstanding(), 4);
    assert_eq!(ids(link.a_cq.run()), [1]);
    assert!(link.a.sq.drain());
}

#[test]
fn draining_a_failed_qp_reports_only_the_callers_requests() {
    let mut link = link();
    link.rig.sim.error_qp(link.a.number()).unwrap();
    link.a.post(|b| b.nop().id(7).push());
    let outcomes = link.a_cq.drain(&mut link.a.sq);
    assert_eq!(fates(outcomes), [(7, Some(Status::Flushed))]);
}

#[test]
fn a_short_tail_after_the_last_signal_retires_on_every_qp() {
    let (rig, shape) = (Rig::new(), Shape::DEFAULT);
    let (mut cq, counters) = (rig.cq(&shape), rig.host(64));
    let mut qps = [(); 4].map(|()| rig.loopback(&mut cq, &shape));
    qps.iter_mut()
        .for_each(|qp| qp.sq.set_signalling(every(100)));
    let mut outcomes = Vec::new();
    for id in 1..=1001 {
        for (nth, qp) in qps.iter_mut().enumerate() {
            let (result, counter) = (counters.slice(32 + nth * 8, 8), counters.at(nth * 8));
            qp.post(|b| b.fetch_add(result, counter, 1).id(id).push());
        }
        outcomes.extend(cq.run());
    }
    for qp in &mut qps {
        outcomes.extend(cq.drain(&mut qp.sq));
    }
    for (nth, qp) in qps.iter().enumerate() {
        let mut own = outcomes.clone();
        own.retain(|outcome| outcome.unwrap().qp_number() == qp.number());
        assert!(ids(own).into_iter().eq((100..=1000).step_by(100)));
        assert_eq!(counters.read(nth * 8, 8), 1001_u64.to_ne_bytes());
        assert_eq!(qp.sq.outstanding(), 0);
    }
}

#[test]
fn every_nth_request_is_reported_beside_those_that_asked() {
    for period in [1, 2, 7, 64] {
        let mut link = link();
        link.a.sq.set_signalling(every(period));
        let (data, mut reported) = (pattern(0..100), Vec::new());
        for id in 1..=200 {
            link.a.post(|b| {
                let write = b.write(Inline(&data[..id as usize % 100]), link.remote.at(0));
                if id % 45 == 0 {
                    write.signal(id)
                } else {
                    write.id(id)
                }
                .push()
            });
            reported.extend(ids(link.a_cq.run()));
        }
        let expected = (1..=200).filter(|id| id % u64::from(period) == 0 || id % 45 == 0);
        assert_eq!(reported, expected.collect::<Vec<_>>());
    }
}

#[test]
fn manual_signalling_adds_no_signal() {
    let mut link = link();
    link.a.sq.set_signalling(Signalling::Manual);
    link.a.post(|b| (0..64).try_for_each(|_| b.nop().push()));
    assert_eq!(link.a_cq.run(), []);
    assert_eq!(link.a.sq.outstanding(), 64);
}

#[test]
fn a_stalled_queue_refuses_the_request_after_its_depth() {
    for blocks in [64, 256] {
        let mut link = Link::<RC>::new(Shape::with(|s| s.blocks = blocks));
        link.rig.sim.stall(link.a.number()).unwrap();
        let (data, to) = (link.local.slice(0, 8), link.remote.at(0));
        (link.a).post(|b| (0..64).try_for_each(|id| b.write(data, to).signal(id).push()));
        assert_eq!(link.a_cq.run(), []);
        let before = snapshot(&link.a.raw);
        assert_eq!(
            link.a.try_post(|b| b.send(data).push()),
            Err(PostError::Full)
        );
        assert_eq!(snapshot(&link.a.raw), before);

        link.rig.sim.resume(link.a.number()).unwrap();
        assert!(ids(link.a_cq.run()).into_iter().eq(0..64));
    }
}

#[test]
fn requests_of_any_sizes_fill_the_depth_or_the_ring_and_no_more() {
    let mut random = seeded();
    let data = pattern(0..220);
    for (blocks, depth) in [(256, 64), (256, 100), (128, 64), (64, 7), (64, 64)] {
        let mut link = Link::<RC>::new(Shape::with(|s| (s.blocks, s.depth) = (blocks, depth)));
        for round in 0..40 {
            let (fewest, asks) = (round % 3 * 40, round % 2 == 0);
            link.rig.sim.stall(link.a.number()).unwrap();
            let (mut free_blocks, mut free_requests) = (blocks, depth);
            loop {
                let len = random.u32(fewest..=220);
                let needed = (36 + len).div_ceil(64);
                let pushed = link.a.try_post(|b| {
                    let write = b.write(Inline(&data[..len as usize]), link.remote.at(0));
                    if asks { write.signal(0) } else { write }.push()
                });
                if needed > free_blocks || free_requests == 0 {
                    assert_eq!(pushed, Err(PostError::Full));
                    break;
                }
                assert_eq!(pushed, Ok(()));
                (free_blocks, free_requests) = (free_blocks - needed, free_requests - 1);
            }
            link.rig.sim.resume(link.a.number()).unwrap();
            link.a_cq.run();
            assert!(link.a.sq.outstanding() <= depth / 2, "too few had a signal");
            link.a_cq.drain(&mut link.a.sq);
        }
    }
}

#[test]
fn queues_whose_flushes_could_overrun_a_cq_are_refused_unless_the_caller_takes_that_on() {
    for (capacity, depth, accepted) in [
        (Capacity::Reserved, 64, 0),
        (Capacity::Reserved, 9, 7),
        (Capacity::Unchecked, 64, 8),
    ] {
        let rig = Rig::new();
        let shape = Shape::with(|s| (s.cq_entries, s.capacity, s.depth) = (64, capacity, depth));
        let mut cq = rig.cq(&shape);
        for nth in 0..8 {
            let raw = rig.raw_qp::<RC>(&cq, &shape, None);
            let refusal = rig.attach_send::<RC>(&mut cq, &raw, &rig.send_ring(&raw, &shape));
            let expected = (nth >= accepted).then(|| AttachError::CompletionQueueTooSmall {
                needed: depth,
                free: 63 - accepted * depth,
            });
            assert_eq!(refusal.err(), expected);
        }
    }
}

#[test]
fn a_fully_reserved_cq_holds_the_flush_of_every_request() {
    let rig = Rig::new();
    let shape = Shape::with(|s| (s.cq_entries, s.depth, s.receive_depth) = (64, 5, 4));
    let (mut cq, buffer) = (rig.cq(&shape), rig.host(8));
    for _ in 0..7 {
        let mut qp = rig.loopback(&mut cq, &shape);
        (0..4).for_each(|id| qp.receive(buffer.slice(0, 8), id));
        rig.sim.error_qp(qp.number()).unwrap();
        qp.post(|b| (0..5).try_for_each(|_| b.nop().push()));
    }
    assert_eq!(cq.queue.unreserved(), 0);
    let statuses: Vec<_> = fates(cq.run()).into_iter().map(|fate| fate.1).collect();
    assert_eq!(statuses, [Some(Status::Flushed); 63]);
}

#[test]
fn posting_from_the_poll_callback_cannot_overrun_a_fully_reserved_cq() {
    for depth in [14, 11, 8] {
        let rig = Rig::new();
        let shape = Shape::with(|s| (s.cq_entries, s.depth, s.receive_depth) = (16, depth, 1));
        let mut cq = rig.cq(&shape);
        let mut qp = rig.loopback(&mut cq, &shape);
        let depth = u64::from(depth);
        qp.post(|b| (0..depth).try_for_each(|id| b.nop().signal(id).push()));
        rig.sim.run();
        let mut next = 0;
        let polled = cq.queue.poll(500, |outcome| {
            assert_eq!(outcome.unwrap().id(), next);
            qp.post(|b| b.nop().signal(next + depth).push());
            // The NIC answers before the poll goes on.
            rig.sim.run();
            next += 1;
        });
        assert_eq!(polled, 500);
    }
}

#[test]
fn work_deferred_before_an_error_exit_is_delivered() {
    let mut link = link();
    let mut upload = || {
        let mut batch = link.a.sq.batch();
        for (id, at) in [0, 8, 16, 1 << 16].into_iter().enumerate() {
            let write = batch.write(link.local.slice(id * 8, 8), link.remote.at(at));
            write.signal(id as u64).push()?;
        }
        batch.ring();
        Ok(())
    };
    assert_eq!(upload(), Err(PostError::RemoteOutOfBounds));
    assert_eq!(ids(link.a_cq.run()), [0, 1, 2]);
    assert_eq!(link.remote.read(0, 24), pattern(0..24));
}

#[test]
fn the_requests_of_a_forgotten_batch_go_with_the_next() {
    let mut link = link();
    for pushed_next in [vec![], vec![2], vec![2, 3]] {
        let mut batch = link.a.sq.batch();
        batch.nop().signal(1).push().unwrap();
        std::mem::forget(batch);
        assert_eq!(link.a_cq.run(), []);
        (link.a).post(|b| {
            pushed_next
                .iter()
                .try_for_each(|&id| b.nop().signal(id).push())
        });
        assert_eq!(ids(link.a_cq.run()), [vec![1], pushed_next].concat());
    }
}

#[test]
fn unsignalled_work_never_stalls_after_any_run_of_signalled_work() {
    for signalled in 0..150 {
        let mut link = Link::<RC>::new(Shape::with(|s| (s.blocks, s.depth) = (64, 64)));
        let (data, to) = (link.local.slice(0, 8), link.remote.at(0));
        for id in 0..signalled {
            link.a.post(|b| b.write(data, to).signal(id).push());
            assert_eq!(ids(link.a_cq.run()), [id]);
        }
        for _ in 0..3 {
            while link.a.try_post(|b| b.write(data, to).push()).is_ok() {}
            assert_eq!(link.a.sq.outstanding(), 64);
            assert_eq!(link.a_cq.run(), []);
            assert!(link.a.sq.outstanding() <= 32, "after {signalled}");
        }
    }
}
