//! Requests that fail, and queues that are dropped or forgotten with buffers in them.

use std::any::Any;
use std::os::unix::net::UnixStream;

use ringbell::verbs::{
    Access, Device, DeviceOptions, Handshake, Inline, Operation, Progress, RC, SharedOptions,
    Status,
};
use ringbell_sim::Profile;

use super::{done, failed, free, holding, looped, reap, settle};
use crate::{Rig, named};

#[test]
fn the_no_op_of_a_drain_is_not_reported_when_it_is_flushed_or_abandoned() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(1, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    for status in [Status::Flushed, Status::Abandoned] {
        let (mut qp, _) = looped(&rig, &mut cq, 16);
        let buffer = holding(&mut pool, b"stuck");
        qp.batch().send(buffer).id(1).unsignalled().push().unwrap();
        assert!(!qp.drain());
        let mut outcomes = Vec::new();
        if status == Status::Flushed {
            rig.nic.sim().fail_qp(qp.qp_number()).unwrap();
            outcomes = settle(&rig, &mut cq);
        }
        drop(qp);
        outcomes.extend(reap(&mut cq));
        assert_eq!(outcomes, [failed(1, status, b"stuck")]);
    }
}

#[test]
fn a_failure_and_its_flushes_bring_their_buffers_whether_signalled_or_not() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(5, 64).unwrap();
    let target = rig.device.allocate(64, Access::all()).unwrap();
    let to = target.remote().at(0).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 16);
    receives
        .batch()
        .push(holding(&mut pool, b"old"), 6)
        .unwrap();

    let mut batch = qp.batch();
    for id in 1..=3 {
        let write = batch.write(holding(&mut pool, &[id as u8]), to);
        write.id(id).unsignalled().push().unwrap();
    }
    batch.nop().id(4).push().unwrap();
    batch.send(holding(&mut pool, &[5])).id(5).push().unwrap();
    batch.ring();
    let fault = ringbell_sim::Status::REM_ACCESS_ERR;
    rig.nic
        .sim()
        .fail_request(qp.qp_number(), 2, fault)
        .unwrap();
    let expected = [
        failed(2, Status::RemoteAccess, &[2]),
        failed(3, Status::Flushed, &[3]),
        (4, Some(Status::Flushed), None),
        failed(5, Status::Flushed, &[5]),
        failed(6, Status::Flushed, &[]),
    ];
    assert_eq!(settle(&rig, &mut cq), expected);
    assert_eq!(free(&mut pool), 5);
}

#[test]
fn a_message_that_is_too_long_fills_no_neighbour() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(2, 8).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 4);
    receives.batch().push(pool.take().unwrap(), 1).unwrap();
    let neighbour = holding(&mut pool, b"mine");
    qp.batch().send(Inline(&[9; 20])).id(2).push().unwrap();
    rig.nic.sim().run();
    assert_eq!(rig.nic.sim().take_violations().len(), 1);
    let received = settle(&rig, &mut cq).remove(0);
    assert_eq!(received, failed(1, Status::LocalLength, &[]));
    assert_eq!(&neighbour[..], b"mine");
}

#[test]
fn a_dropped_qp_gives_every_buffer_back_once_even_if_its_number_is_reused() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(8, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 16);
    let number = qp.qp_number();
    (1..=2).for_each(|id| receives.batch().push(pool.take().unwrap(), id).unwrap());
    let small = holding(&mut pool, b"inside its CQE");
    qp.batch().send(small).id(3).push().unwrap();
    rig.nic.sim().run();
    rig.nic.sim().stall(number).unwrap();
    let mut forgotten = qp.batch();
    let quiet = forgotten.send(holding(&mut pool, &[4])).unsignalled();
    quiet.id(4).push().unwrap();
    let last = forgotten.send(holding(&mut pool, &[5]));
    last.id(5).push().unwrap();
    std::mem::forget(forgotten);
    drop(qp);
    receives.batch().push(pool.take().unwrap(), 6).unwrap();
    drop(receives);

    rig.nic.sim().reuse_qp_numbers();
    let (mut heir, mut receives) = looped(&rig, &mut cq, 16);
    assert_eq!(heir.qp_number(), number);
    receives.batch().push(pool.take().unwrap(), 7).unwrap();
    let new = holding(&mut pool, b"new");
    heir.batch().send(new).id(8).push().unwrap();
    assert_eq!(settle(&rig, &mut cq), [7, 8].map(|id| done(id, b"new")));
    assert_eq!(free(&mut pool), 2);

    let expected = [
        done(1, b"inside its CQE"),
        failed(2, Status::Abandoned, &[]),
        done(3, b"inside its CQE"),
        failed(4, Status::Abandoned, &[4]),
        failed(5, Status::Abandoned, &[5]),
        failed(6, Status::Abandoned, &[]),
    ];
    assert_eq!((reap(&mut cq), reap(&mut cq)), (expected.into(), vec![]));
    assert_eq!(free(&mut pool), 8);
}

#[test]
fn dropping_the_queues_in_any_order_sends_every_buffer_home() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(16, 64).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..60 {
        let new_cq = |_| rig.device.owned_completion_queue(512).unwrap();
        let [mut cq, mut receive_cq] = [0; 2].map(new_cq);
        let options = SharedOptions::default();
        let mut shared = rig.device.owned_shared_receive_queue(&options).unwrap();
        let builder = || rig.device.queue_pair::<RC>().owned();
        let sharer = builder().create_on(&shared, &mut cq).unwrap();
        let apart = builder().receive_cq(&mut receive_cq);
        let (own, mut receives) = apart.create(&mut cq).unwrap();
        for id in 0..3 {
            shared.batch().push(pool.take().unwrap(), id).unwrap();
            receives.batch().push(pool.take().unwrap(), id).unwrap();
        }
        let mut all: Vec<Box<dyn Any>> = vec![Box::new(shared), Box::new(receives)];
        for mut qp in [sharer, own] {
            qp.connect(&qp.address()).unwrap();
            let mut next = || holding(&mut pool, b"hello");
            qp.batch().send(next()).push().unwrap();
            rig.nic.sim().run();
            rig.nic.sim().stall(qp.qp_number()).unwrap();
            qp.batch().send(next()).push().unwrap();
            qp.batch().send(next()).unsignalled().push().unwrap();
            all.push(Box::new(qp));
        }
        all.extend([cq, receive_cq].map(|cq| Box::new(cq) as Box<dyn Any>));
        assert_eq!(free(&mut pool), 4);
        random.shuffle(&mut all);
        drop(all);
        assert_eq!(free(&mut pool), 16, "round {round}");
    }
    assert_eq!(rig.nic.sim().violations(), []);
}

#[test]
fn a_buffer_stays_out_while_the_nic_may_still_fill_it() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(2, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(512).unwrap();
    let options = SharedOptions::default();
    let mut shared = rig.device.owned_shared_receive_queue(&options).unwrap();
    let builder = rig.device.queue_pair::<RC>().owned();
    let sharer = builder.create_on(&shared, &mut cq).unwrap();
    let mut other_cq = rig.device.owned_completion_queue(64).unwrap();
    let (own, mut receives) = looped(&rig, &mut other_cq, 4);
    shared.batch().push(pool.take().unwrap(), 1).unwrap();
    receives.batch().push(pool.take().unwrap(), 2).unwrap();

    drop((shared, receives, cq, other_cq));
    assert_eq!(free(&mut pool), 0);
    drop(own);
    assert_eq!(free(&mut pool), 1);
    drop(sharer);
    assert_eq!(free(&mut pool), 2);
}

#[test]
fn a_pool_is_deregistered_when_its_last_request_ends_and_no_sooner() {
    let rig = Rig::new(Profile::INFINIBAND);
    let one_region = DeviceOptions {
        max_regions: 1,
        ..named(rig.nic.name())
    };
    let device = Device::open_with(&one_region).unwrap();
    let mut pools: Vec<_> = std::iter::from_fn(|| device.pool(1, 64).ok()).collect();
    let mut cq = device.owned_completion_queue(256).unwrap();
    let (mut qp, mut receives) = device.queue_pair::<RC>().owned().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    let buffer = pools.pop().unwrap().take().unwrap();
    receives.batch().push(buffer, 1).unwrap();
    assert!(device.pool(1, 64).is_err());

    qp.batch().send(Inline(&[8; 64])).push().unwrap();
    rig.nic.sim().run();
    let (outcome, buffer) = cq.poll_one().unwrap();
    assert_eq!(outcome.unwrap().operation(), Operation::Receive);
    assert_eq!(buffer.unwrap()[..], [8; 64]);
    device.pool(1, 64).unwrap();
}

#[test]
fn a_forgotten_batch_of_receives_leaks_only_its_own_buffers() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(3, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 4);
    let mut forgotten = receives.batch();
    forgotten.push(pool.take().unwrap(), 1).unwrap();
    std::mem::forget(forgotten);
    receives.batch().push(pool.take().unwrap(), 2).unwrap();
    qp.batch().send(Inline(b"hello")).push().unwrap();
    assert_eq!(settle(&rig, &mut cq), [done(2, b"hello")]);
    drop((qp, receives, cq));
    assert_eq!(free(&mut pool), 2);
}

#[test]
fn a_panic_in_a_poll_neither_loses_a_buffer_nor_returns_one_twice() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(2, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 8);
    for id in 1..=2 {
        receives.batch().push(pool.take().unwrap(), id).unwrap();
        qp.batch().send(Inline(&[id as u8; 40])).push().unwrap();
    }
    rig.nic.sim().run();
    let poll = || cq.poll(2, |_, _| std::panic::resume_unwind(Box::new(())));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(poll)).is_err());
    assert_eq!(settle(&rig, &mut cq), [done(2, &[2; 40])]);
    assert_eq!(free(&mut pool), 2);
}

#[test]
fn a_reset_gives_every_buffer_back_and_the_qp_takes_them_again() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(9, 64).unwrap();
    let target = rig.device.allocate(64, Access::all()).unwrap();
    let to = target.remote().at(0).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 8);
    // From one request to a full ring, of which the first has run unless it is the only one.
    for requests in 1..=8 {
        receives.batch().push(pool.take().unwrap(), 99).unwrap();
        for id in 0..requests {
            let buffer = holding(&mut pool, &[id as u8]);
            let mut batch = qp.batch();
            batch.write(buffer, to).id(id).unsignalled().push().unwrap();
            batch.ring();
            if id == 0 && requests > 1 {
                rig.nic.sim().run();
            }
        }
        let mut outcomes = Vec::new();
        for turn in 0.. {
            if qp.reset(Some(&mut receives)).unwrap() {
                break;
            }
            assert!(turn < 10, "the reset does not end");
            outcomes.extend(settle(&rig, &mut cq));
        }
        outcomes.sort_by_key(|seen| seen.0);
        assert_eq!(outcomes.pop(), Some(failed(99, Status::Flushed, &[])));
        // The NIC may have run the others as it was told to fail.
        let flushed = (0..requests).map(|id| failed(id, Status::Flushed, &[id as u8]));
        assert!(Vec::from_iter(flushed).ends_with(&outcomes), "{outcomes:?}");
        assert_eq!(free(&mut pool), 9);
        qp.connect(&qp.address()).unwrap();
    }
    receives.batch().push(pool.take().unwrap(), 1).unwrap();
    let again = holding(&mut pool, b"again");
    qp.batch().send(again).id(2).push().unwrap();
    assert_eq!(settle(&rig, &mut cq), [1, 2].map(|id| done(id, b"again")));
}

#[test]
fn another_thread_creates_connects_and_drops_qps_of_a_shared_queue() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(3, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(512).unwrap();
    let options = SharedOptions::default();
    let mut shared = rig.device.owned_shared_receive_queue(&options).unwrap();
    (1..=2).for_each(|id| shared.batch().push(pool.take().unwrap(), id).unwrap());
    let (mut connector, handle, device) = (cq.connector(), shared.handle(), rig.device.clone());
    let hello = holding(&mut pool, b"hello");
    let connect = move || {
        let builder = || device.queue_pair::<RC>().owned();
        let mut qps = [0; 2].map(|_| builder().create_on(&handle, &mut connector).unwrap());
        let mut ends = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|stream| {
            stream.set_nonblocking(true).unwrap();
            (Some(Handshake::default()), stream)
        });
        while ends.iter().any(|end| end.0.is_some()) {
            for (qp, (handshake, stream)) in qps.iter_mut().zip(&mut ends) {
                handshake.take_if(|it| it.step(qp, stream).unwrap() == Progress::Connected);
            }
        }
        qps[0].batch().send(hello).id(3).push().unwrap();
        qps
    };
    let qps = std::thread::spawn(connect).join().unwrap();
    assert_eq!(settle(&rig, &mut cq), [1, 3].map(|id| done(id, b"hello")));
    std::thread::spawn(|| drop((qps, shared))).join().unwrap();
    assert_eq!((reap(&mut cq), free(&mut pool)), (vec![], 3));
}
