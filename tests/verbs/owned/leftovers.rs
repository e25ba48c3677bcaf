//! Buffers that can have no outcome go home as soon as nothing can name them.

use ringbell::verbs::{OwnedSharedReceiveQueue, Pool, RC, SharedOptions};
use ringbell_sim::Profile;

use super::{free, holding, looped, reap};
use crate::Rig;

/// A shared queue that has every buffer of the pool.
fn filled(rig: &Rig, pool: &mut Pool) -> OwnedSharedReceiveQueue {
    let options = SharedOptions {
        depth: 4,
        several_cqs: true,
        ..Default::default()
    };
    let mut shared = rig.device.owned_shared_receive_queue(&options).unwrap();
    while let Some(buffer) = pool.take() {
        shared.batch().push(buffer, 0).unwrap();
    }
    shared
}

#[test]
fn a_shared_queue_that_lives_on_keeps_no_buffer_of_a_dropped_completion_queue() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(2, 64).unwrap();
    let shared = filled(&rig, &mut rig.device.pool(1, 64).unwrap());
    let mut cq = rig.device.owned_completion_queue(256).unwrap();
    let builder = rig.device.queue_pair::<RC>().owned();
    let mut qp = builder.create_on(&shared, &mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    rig.nic.sim().stall(qp.qp_number()).unwrap();
    let mut next = || holding(&mut pool, b"stuck");
    qp.batch().send(next()).push().unwrap();
    qp.batch().send(next()).unsignalled().push().unwrap();
    drop((cq, qp));
    assert_eq!(free(&mut pool), 2);
}

#[test]
fn a_qp_that_lives_on_keeps_no_buffer_of_another() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(1, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let [_idle, (qp, mut receives)] = [0; 2].map(|_| looped(&rig, &mut cq, 4));
    receives.batch().push(pool.take().unwrap(), 1).unwrap();
    drop((cq, qp, receives));
    assert_eq!(free(&mut pool), 1);
}

#[test]
fn a_dropped_shared_queue_is_emptied_by_the_last_of_its_completion_queues() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(4, 64).unwrap();
    for (is_one_qp, drops_last) in [(false, false), (false, true), (true, false), (true, true)] {
        let shared = filled(&rig, &mut pool);
        let [mut first, mut last] = [0; 2].map(|_| rig.device.owned_completion_queue(256).unwrap());
        let builder = || rig.device.queue_pair::<RC>().owned();
        let qps = match is_one_qp {
            true => vec![(builder().receive_cq(&mut first)).create_on(&shared, &mut last)],
            false => [&mut first, &mut last]
                .map(|cq| builder().create_on(&shared, cq))
                .into(),
        };
        assert!(qps.iter().all(Result::is_ok));
        drop((qps, shared));
        assert_eq!((reap(&mut first), free(&mut pool)), (vec![], 0));
        match drops_last {
            true => drop(last),
            false => assert_eq!(reap(&mut last), []),
        }
        assert_eq!(free(&mut pool), 4, "{is_one_qp} {drops_last}");
    }
}

#[test]
fn a_connector_and_not_the_poller_destroys_a_dropped_shared_queue() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(4, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(512).unwrap();
    let builder = || rig.device.queue_pair::<RC>().owned();
    for creates in [true, false] {
        let (shared, mut connector) = (filled(&rig, &mut pool), cq.connector());
        drop((
            builder().create_on(&shared, &mut connector).unwrap(),
            shared,
        ));
        assert_eq!((reap(&mut cq), free(&mut pool)), (vec![], 0));
        let _next = match creates {
            true => Some(builder().create_sender(&mut connector).unwrap()),
            false => {
                drop(connector);
                None
            }
        };
        assert_eq!(free(&mut pool), 4, "{creates}");
    }
}

#[test]
fn a_dropped_completion_queue_frees_the_messages_that_it_took_from_a_shared_queue() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(4, 64).unwrap();
    let shared = filled(&rig, &mut pool);
    let mut cq = rig.device.owned_completion_queue(256).unwrap();
    let builder = rig.device.queue_pair::<RC>().owned();
    let mut qp = builder.create_on(&shared, &mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    for message in [&[1; 4][..], &[2; 60]] {
        let message = ringbell::Inline(message);
        qp.batch().send(message).push().unwrap();
    }
    rig.nic.sim().run();
    drop(cq);
    assert_eq!((free(&mut pool), shared.outstanding()), (2, 2));
}
