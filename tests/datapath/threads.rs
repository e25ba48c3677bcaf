//! Posters, pollers and the NIC, each on a thread of its own.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::mpsc;
use std::thread::{scope, yield_now};
use std::time::{Duration, Instant};

use ringbell::{CompletionError, Inline, PostError, RC, Slice};

use crate::rig::{Cqe, Link, Rig, Shape, ids, link, pattern};

/// Repeats `step` until it is done. The limit only keeps one thread's failure from hanging the rest.
#[track_caller]
fn until(mut step: impl FnMut() -> bool) {
    let start = Instant::now();
    while !step() {
        assert!(start.elapsed() < Duration::from_secs(120), "stuck");
        yield_now();
    }
}

#[track_caller]
fn retry(mut post: impl FnMut() -> Result<(), PostError>) {
    until(|| {
        post()
            .map_err(|error| assert_eq!(error, PostError::Full))
            .is_ok()
    });
}

#[test]
fn one_thread_posts_while_another_polls() {
    const COUNT: u64 = 5000;
    let rig = Rig::new();
    let shape = Shape::with(|s| (s.cq_entries, s.depth, s.receive_depth) = (64, 32, 31));
    let (mut cq, memory) = (rig.cq(&shape), rig.host(COUNT as usize * 100));
    let mut qp = rig.loopback(&mut cq, &shape);
    let message = |id: u64| pattern(id as usize..(id + id % 100) as usize);
    let _nic = rig.sim.spawn();
    scope(|threads| {
        threads.spawn(|| {
            for id in 0..COUNT {
                retry(|| qp.rq.batch().push(memory.slice(id as usize * 100, 100), id));
                retry(|| {
                    let (mut batch, data) = (qp.sq.batch(), message(id));
                    let send = batch.send(Inline(&data));
                    if id % 37 == 0 {
                        send.signal(COUNT + id)
                    } else {
                        send
                    }
                    .push()
                });
            }
        });
        let (mut next_receive, mut next_send) = (0, 0);
        until(|| {
            for id in ids(cq.take()) {
                if id < COUNT {
                    assert_eq!(id, next_receive);
                    let mut arrived = vec![0; id as usize % 100];
                    memory.region.read(id as usize * 100, &mut arrived).unwrap();
                    assert_eq!(arrived, message(id));
                    next_receive += 1;
                } else {
                    assert_eq!(id - COUNT, next_send);
                    next_send += 37;
                }
            }
            next_receive == COUNT && next_send >= COUNT
        });
    });
}

#[test]
fn pollers_on_several_threads_return_a_shared_queues_entries() {
    const EACH: u32 = 2000;
    const DEPTH: usize = 31;
    let (rig, shape) = (Rig::new(), Shape::with(|s| s.receive_entries = 32));
    let mut srq = rig.srq(&shape, true);
    // Which receives are posted: a completion of any other is a duplicate.
    let posted = [const { AtomicU32::new(0) }; DEPTH];
    let (free, freed) = mpsc::channel();
    (0..DEPTH).for_each(|id| free.send(id).unwrap());
    let _nic = rig.sim.spawn();
    scope(|threads| {
        for _ in 0..3 {
            let mut cq = rig.cq(&shape);
            let mut client = rig.qp::<RC>(
                &mut cq,
                &Shape::with(|s| (s.receive_entries, s.receive_depth) = (1, 1)),
            );
            rig.serve(&srq, &mut cq, &client);
            let (free, posted) = (free.clone(), &posted);
            threads.spawn(move || {
                let (mut sent, mut received) = (0, 0);
                until(|| {
                    while sent < EACH
                        && client
                            .try_post(|b| b.send(Inline(b"")).immediate(sent).push())
                            .is_ok()
                    {
                        sent += 1;
                    }
                    for done in cq.take().into_iter().map(Result::unwrap) {
                        assert_eq!(done.immediate(), Some(received));
                        assert_eq!(posted[done.id() as usize].swap(0, Acquire), 1);
                        free.send(done.id() as usize).unwrap();
                        received += 1;
                    }
                    received == EACH
                });
            });
        }
        drop(free);
        for id in freed {
            posted[id].store(1, Release);
            retry(|| srq.queue.batch().push(&[] as &[Slice<'_>], id as u64));
        }
    });
    assert_eq!(srq.queue.outstanding() as usize, DEPTH);
}

#[test]
fn pollers_that_retire_shared_receives_at_the_same_moment_lose_none() {
    const EACH: u16 = 16_000;
    let rig = Rig::new();
    let shape = Shape::with(|s| {
        (s.receive_entries, s.receive_depth) = (1 << 15, 2 * u32::from(EACH));
        s.cq_entries = 1 << 15;
    });
    let (mut srq, mut client_cq) = (rig.srq(&shape, true), rig.cq(&Shape::DEFAULT));
    for id in 0..2 * EACH {
        let nothing: &[Slice<'_>] = &[];
        srq.queue.batch().push(nothing, id.into()).unwrap();
    }
    // Every CQE is written beforehand, so that the threads do nothing but poll.
    let cqs = [0, EACH].map(|first| {
        let (mut cq, client) = (rig.cq(&shape), rig.qp(&mut client_cq, &Shape::DEFAULT));
        let server = rig.serve(&srq, &mut cq, &client);
        for counter in first..first + EACH {
            let entry = Cqe::new(Cqe::RECEIVED, server, counter);
            rig.sim.inject_cqe(cq.raw.cqn, &entry.0).unwrap();
        }
        cq
    });
    let started = &AtomicUsize::new(0);
    scope(|threads| {
        for mut cq in cqs {
            threads.spawn(move || {
                started.fetch_add(1, Release);
                while started.load(Acquire) < 2 {
                    std::hint::spin_loop();
                }
                assert_eq!(ids(cq.take()).len(), EACH.into());
            });
        }
    });
    assert_eq!(srq.queue.outstanding(), 0);
    srq.queue.rearm(2 * u32::from(EACH)).unwrap();
}

#[test]
fn a_region_dropped_under_a_poller_is_not_written_once_the_drop_returns() {
    const BURST: usize = 64;
    let Link {
        mut a,
        mut b,
        mut a_cq,
        mut b_cq,
        rig,
        ..
    } = link();
    for round in 0..200 {
        let buffer = rig.host(BURST * 32);
        for nth in 0..BURST {
            b.receive(buffer.slice(nth * 32, 32), nth as u64);
            a.post(|batch| batch.send(Inline(&[1; 32])).push());
        }
        assert_eq!(a_cq.drain(&mut a.sq), []);
        let (polled, mut outcomes) = (AtomicUsize::new(0), Vec::new());
        let at_drop = scope(|threads| {
            threads.spawn(|| {
                b_cq.queue.poll(BURST, |outcome| {
                    outcomes.push(outcome);
                    polled.fetch_add(1, Release);
                })
            });
            until(|| polled.load(Acquire) >= round % BURST);
            drop(buffer.region);
            buffer.memory.read(0, BURST * 32)
        });
        assert_eq!(buffer.memory.read(0, BURST * 32), at_drop);
        assert_eq!(outcomes.len(), BURST);
        for (outcome, bytes) in outcomes.into_iter().zip(at_drop.chunks(32)) {
            match outcome {
                Ok(_) => assert_eq!(bytes, [1; 32]),
                Err(CompletionError::Undelivered(held)) => {
                    assert_eq!((held.payload(), bytes), (&[1; 32][..], &[0; 32][..]))
                }
                Err(other) => panic!("{other}"),
            }
        }
    }
}
