//! Dropping things with work outstanding, and in any order.

use std::any::Any;

use ringbell::verbs::SharedOptions;
use ringbell::{Access, CompletionError, Inline, RC, Status};
use ringbell_sim::Profile;

use crate::{Rig, connect};

#[test]
fn reaping_gives_each_request_of_a_dropped_qp_one_outcome() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let at_first = cq.unreserved();
    let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    qp.batch().nop().signal(1).push().unwrap();
    rig.nic.sim().run();
    rig.nic.sim().stall(qp.qp_number()).unwrap();
    let mut forgotten = qp.batch();
    forgotten.nop().id(2).push().unwrap();
    std::mem::forget(forgotten);
    receives.batch().push(&[], 3).unwrap();

    drop(qp);
    let mut outcomes = Vec::new();
    cq.reap(|outcome| match outcome {
        Ok(done) => outcomes.push((done.id(), None)),
        Err(CompletionError::Failed(failure)) => outcomes.push((failure.id, Some(failure.status))),
        Err(other) => panic!("{other}"),
    });
    let abandoned = Some(Status::Abandoned);
    assert_eq!(outcomes, [(1, None), (2, abandoned), (3, abandoned)]);
    assert_eq!((cq.unreserved(), rig.settle(&mut cq)), (at_first, vec![]));
}

#[test]
fn a_receive_that_is_posted_after_its_qp_was_reaped_has_an_outcome() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let (qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    let mut reap = || {
        let mut ids = Vec::new();
        cq.reap(|outcome| match outcome {
            Err(CompletionError::Failed(it)) if it.status == Status::Abandoned => ids.push(it.id),
            other => panic!("{other:?}"),
        });
        ids
    };
    receives.batch().push(&[], 1).unwrap();
    let mut open = receives.batch();
    open.push(&[], 2).unwrap();
    drop(qp);
    assert_eq!(reap(), [1]);
    open.ring();
    assert_eq!((reap(), reap()), (vec![2], vec![]));
    receives.batch().push(&[], 3).unwrap();
    drop(receives);
    assert_eq!((reap(), reap()), (vec![3], vec![]));
}

/// A pass for each QP would group the completions by QP.
#[test]
fn dropped_qps_leave_the_ring_in_one_pass() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let mut qps = [0; 4].map(|_| {
        let builder = rig.device.queue_pair::<RC>();
        let mut qp = builder.create_sender(&mut cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        qp
    });
    for id in 0..12 {
        qps[id % 4].batch().nop().signal(id as u64).push().unwrap();
        rig.nic.sim().run();
    }
    let [a, _open, b, c] = qps;
    drop((c, a, b));
    let mut ids = Vec::new();
    cq.reap(|outcome| ids.push(outcome.unwrap().id()));
    assert_eq!(ids, [0, 2, 3, 4, 6, 7, 8, 10, 11]);
    assert_eq!(rig.succeeded(&mut cq), [1, 5, 9]);
}

#[test]
fn closing_qps_with_work_pending_loses_no_shared_receive_and_no_capacity() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(300).unwrap();
    let at_first = cq.unreserved();
    let options = SharedOptions {
        depth: 4,
        ..Default::default()
    };
    let mut shared = rig.device.shared_receive_queue(&options).unwrap();
    (0..4).for_each(|id| shared.batch().push(&[], id).unwrap());

    for _ in 0..200 {
        let mut qp = rig
            .device
            .queue_pair::<RC>()
            .create_on(&shared, &mut cq)
            .unwrap();
        qp.connect(&qp.address()).unwrap();
        (0..3).for_each(|_| qp.batch().send(Inline(&[])).push().unwrap());
        rig.nic.sim().run();
        drop(qp);

        // Creating a QP reaps, and must not discard what the dropped one received.
        drop(
            rig.device
                .queue_pair::<RC>()
                .send_depth(1)
                .receive_depth(1)
                .create(&mut cq)
                .unwrap(),
        );
        assert_eq!(rig.succeeded(&mut cq).len(), 3);
        shared.rearm(3).unwrap();
    }
    cq.reap(drop);
    assert_eq!((cq.unreserved(), shared.outstanding()), (at_first, 4));
}

#[test]
fn a_shared_queue_outlives_its_cq_and_loses_no_entry() {
    let rig = Rig::new(Profile::INFINIBAND);
    let options = SharedOptions::default();
    let mut shared = rig.device.shared_receive_queue(&options).unwrap();
    for cq_first in [true, false, true] {
        let mut cq = rig.device.completion_queue(256).unwrap();
        let builder = rig.device.queue_pair::<RC>();
        let mut qp = builder.create_on(&shared, &mut cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        shared.batch().push(&[], 1).unwrap();
        qp.batch().send(Inline(&[])).push().unwrap();
        rig.nic.sim().run();
        if cq_first {
            drop((cq, qp));
        } else {
            drop((qp, cq));
        }
        assert_eq!(shared.outstanding(), 0);
    }
}

#[test]
fn objects_drop_in_any_order_while_the_nic_runs() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..40 {
        let Rig { device, nic } = Rig::new(Profile::INFINIBAND);
        let memory = device.allocate(4096, Access::all()).unwrap();
        let mut cq = device.completion_queue(1024).unwrap();
        let mut shared = device
            .shared_receive_queue(&SharedOptions::default())
            .unwrap();
        let domain = device.thread_domain().unwrap();
        let (mut a, receives) = device
            .queue_pair::<RC>()
            .thread_domain(&domain)
            .create(&mut cq)
            .unwrap();
        let mut b = device
            .queue_pair::<RC>()
            .create_on(&shared, &mut cq)
            .unwrap();
        let numbers = [a.qp_number(), b.qp_number()];
        connect(&mut a, &mut b);
        shared.batch().push(memory.slice(..).unwrap(), 1).unwrap();
        a.batch()
            .send(Inline(b"in the CQE"))
            .signal(2)
            .push()
            .unwrap();

        let mut objects: Vec<Box<dyn Any>> = vec![
            Box::new(device),
            Box::new(memory),
            Box::new(cq),
            Box::new(shared),
            Box::new(domain),
            Box::new(a),
            Box::new(receives),
            Box::new(b),
        ];
        random.shuffle(&mut objects);
        while objects.pop().is_some() {
            nic.sim().run();
            if let Some(cq) = objects
                .iter_mut()
                .find_map(|object| object.downcast_mut::<ringbell::verbs::CompletionQueue>())
                && random.bool()
            {
                cq.poll(8, |outcome| {
                    assert!(!matches!(outcome, Err(CompletionError::BadEntry(_))))
                });
            }
        }
        assert!(
            numbers.iter().all(|&qp| nic.sim().qp_state(qp).is_err()),
            "a QP was leaked"
        );
    }
}

#[test]
fn a_panic_in_reap_repeats_no_message() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let options = SharedOptions {
        depth: 1,
        ..Default::default()
    };
    let mut shared = rig.device.shared_receive_queue(&options).unwrap();
    shared.batch().push(&[], 1).unwrap();
    let mut qp = rig
        .device
        .queue_pair::<RC>()
        .create_on(&shared, &mut cq)
        .unwrap();
    qp.connect(&qp.address()).unwrap();
    qp.batch().send(Inline(&[])).push().unwrap();
    rig.nic.sim().run();
    drop(qp);
    let reap = std::panic::AssertUnwindSafe(|| cq.reap(|it| assert!(it.is_err())));
    assert!(std::panic::catch_unwind(reap).is_err());
    assert_eq!(rig.settle(&mut cq), []);
}

#[cfg(feature = "dc")]
#[test]
fn a_dropped_dc_target_and_a_sender_with_its_number_are_reaped_apart() {
    for sender_goes_first in [false, true] {
        let rig = Rig::new(Profile::INFINIBAND);
        let (device, sim) = (&rig.device, rig.nic.sim());
        let mut cq = device.completion_queue(1024).unwrap();
        let mut shared = device.shared_receive_queue(&Default::default()).unwrap();
        shared.batch().push(&[], 1).unwrap();
        let target = device.dc_target(&shared, &mut cq, 7).unwrap();
        let address = target.address();
        let mut first = (device.queue_pair::<ringbell::DC>().create_sender(&mut cq)).unwrap();
        let to = first.destination(&address, 7, &Default::default()).unwrap();
        first.batch().to(&to).send(Inline(&[])).push().unwrap();
        sim.run();
        drop(target);

        sim.reuse_qp_numbers();
        let mut heir = (device.queue_pair::<ringbell::DC>().create_sender(&mut cq)).unwrap();
        assert_eq!(heir.address().qp_number, address.qp_number);
        let heir = if sender_goes_first {
            drop(heir);
            // This reaps the heir, and must leave the target's message.
            let _another = device.queue_pair::<RC>().create_sender(&mut cq).unwrap();
            None
        } else {
            heir.batch().nop().signal(2).push().unwrap();
            Some(heir)
        };
        let mut ids = Vec::new();
        cq.reap(|outcome| ids.push(outcome.unwrap().id()));
        assert_eq!(ids, [1]);
        let later = rig.settle(&mut cq).into_iter().map(|it| it.unwrap().id());
        assert!(later.eq(heir.is_some().then_some(2)));
    }
}
