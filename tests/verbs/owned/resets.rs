//! Resets at awkward moments.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use ringbell::verbs::{Inline, PostError, RC, Status};
use ringbell_sim::Profile;

use super::{done, failed, free, holding, looped, seen, settle};
use crate::Rig;

#[test]
fn a_qp_that_has_only_refused_requests_can_be_reset() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(2, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(256).unwrap();
    let builder = rig.device.queue_pair::<RC>().owned();
    let (mut qp, mut receives) = builder.create(&mut cq).unwrap();
    receives.batch().push(pool.take().unwrap(), 1).unwrap();
    let early = holding(&mut pool, b"early");
    let refused = qp.batch().send(early).unsignalled().push().unwrap_err();
    assert_eq!(PostError::from(refused), PostError::NotReady);
    let mut outcomes = Vec::new();
    let has_ended = (0..5).any(|_| {
        let has_ended = qp.reset(Some(&mut receives)).unwrap();
        outcomes.extend(settle(&rig, &mut cq));
        has_ended
    });
    let expected = vec![failed(1, Status::Flushed, &[])];
    assert_eq!((has_ended, outcomes, free(&mut pool)), (true, expected, 2));
}

#[test]
fn the_receives_of_a_dropped_handle_are_not_filled_after_a_reset() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(1, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 4);
    receives.batch().push(pool.take().unwrap(), 1).unwrap();
    drop(receives);
    assert!(!qp.reset(None).unwrap());
    assert_eq!(settle(&rig, &mut cq), [failed(1, Status::Flushed, &[])]);
    assert!(qp.reset(None).unwrap());
    let mine = holding(&mut pool, b"mine");
    qp.connect(&qp.address()).unwrap();
    qp.batch().send(Inline(&[9; 60])).push().unwrap();
    assert_eq!((settle(&rig, &mut cq), &mine[..]), (vec![], &b"mine"[..]));
}

#[test]
fn resets_while_another_thread_polls_give_each_receive_one_outcome() {
    // More than a provider is polled for at once, so that some flushes outlast their connection.
    const RECEIVES: u64 = 40;
    const ROUNDS: u64 = 20;
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(2 * RECEIVES as usize, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(256).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 64);
    let (has_ended, start) = (AtomicBool::new(false), Instant::now());
    let is_in_time = || start.elapsed() < Duration::from_secs(120);
    let outcomes = std::thread::scope(|threads| {
        let poller = threads.spawn(|| {
            let mut outcomes = Vec::new();
            while !has_ended.load(SeqCst) && is_in_time() {
                cq.poll(8, |outcome, buffer| outcomes.push(seen(outcome, buffer)));
                std::thread::yield_now();
            }
            outcomes
        });
        for round in 0..ROUNDS {
            for id in round * RECEIVES..(round + 1) * RECEIVES {
                receives.batch().push(pool.take().unwrap(), id).unwrap();
            }
            qp.batch().send(Inline(b"first")).push().unwrap();
            rig.nic.sim().run();
            while !qp.reset(Some(&mut receives)).unwrap() {
                assert!(is_in_time(), "the reset does not end");
                rig.nic.sim().run();
                std::thread::yield_now();
            }
            qp.connect(&qp.address()).unwrap();
        }
        has_ended.store(true, SeqCst);
        poller.join().unwrap()
    });
    let expected = (0..ROUNDS * RECEIVES).map(|id| match id % RECEIVES {
        0 => done(id, b"first"),
        _ => failed(id, Status::Flushed, &[]),
    });
    assert_eq!(outcomes, Vec::from_iter(expected));
    assert_eq!(free(&mut pool), 2 * RECEIVES as usize);
}
