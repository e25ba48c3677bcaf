//! Resetting a QP, and connecting it again.

use ringbell::verbs::{CompletionQueue, QpState, QueuePair, ReceiveQueue, SharedOptions};
use ringbell::{Access, CompletionError, Inline, RC, Status, Transport, UD};
use ringbell_sim::Profile;

use crate::{Rig, assert_says, connect, contents};

/// The outcomes that came first, by id.
fn reset<T: Transport>(
    rig: &Rig,
    cq: &mut CompletionQueue,
    qp: &mut QueuePair<T>,
    mut receives: Option<&mut ReceiveQueue>,
) -> Vec<(u64, Option<Status>)> {
    let mut outcomes = Vec::new();
    for _ in 0..3 {
        if qp.reset(receives.as_deref_mut()).unwrap() {
            outcomes.sort_by_key(|&(id, _)| id);
            assert_eq!(rig.settle(cq), []);
            return outcomes;
        }
        outcomes.extend(rig.settle(cq).into_iter().map(|outcome| match outcome {
            Ok(done) => (done.id(), None),
            Err(CompletionError::Failed(failure)) => (failure.id, Some(failure.status)),
            Err(other) => panic!("{other}"),
        }));
    }
    panic!("the reset never ended, after {outcomes:?}");
}

#[test]
fn a_failed_connection_is_repaired_again_and_again() {
    let rig = Rig::new(Profile::INFINIBAND);
    let [mut near_cq, mut far_cq] = [(); 2].map(|()| rig.device.completion_queue(256).unwrap());
    let (mut near, mut near_receives) = rig.device.queue_pair::<RC>().create(&mut near_cq).unwrap();
    let (mut far, mut far_receives) = rig.device.queue_pair::<RC>().create(&mut far_cq).unwrap();
    let inbox = rig.device.allocate(64, Access::LOCAL_WRITE).unwrap();
    let released = rig
        .device
        .allocate(64, Access::REMOTE_WRITE)
        .unwrap()
        .remote();
    let (flushed, room) = (Some(Status::Flushed), near_cq.unreserved());

    for round in 0..3 {
        let address = near.address();
        far_receives
            .batch()
            .push(inbox.slice(..).unwrap(), 1)
            .unwrap();
        far_receives
            .batch()
            .push(inbox.slice(..).unwrap(), 2)
            .unwrap();
        near_receives.batch().push(&[], 3).unwrap();
        connect(&mut near, &mut far);
        near.batch()
            .send(Inline(&[round; 8]))
            .signal(4)
            .push()
            .unwrap();
        assert_eq!(rig.succeeded(&mut far_cq), [1]);
        assert_eq!(contents(&inbox, 0), [round; 8]);

        let mut batch = near.batch();
        batch
            .write(Inline(b"late"), released.at(0).unwrap())
            .id(5)
            .push()
            .unwrap();
        batch.send(Inline(b"never")).id(6).push().unwrap();
        batch.ring();
        rig.nic.sim().run();
        assert_eq!(rig.nic.sim().take_violations().len(), 1);
        assert_eq!(
            reset(&rig, &mut near_cq, &mut near, Some(&mut near_receives)),
            [
                (3, flushed),
                (4, None),
                (5, Some(Status::RemoteAccess)),
                (6, flushed)
            ]
        );
        assert_eq!(
            reset(&rig, &mut far_cq, &mut far, Some(&mut far_receives)),
            [(2, flushed)]
        );
        assert_eq!(
            (near.state().unwrap(), near_cq.unreserved()),
            (QpState::Init, room)
        );
        assert_eq!(near.address().qp_number, address.qp_number);
        assert!(near.batch().nop().push().is_err());
    }
}

#[test]
fn unsignalled_requests_that_succeeded_are_not_called_failures() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let target = rig.device.allocate(8, Access::REMOTE_WRITE).unwrap();
    let (mut qp, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    qp.batch()
        .write(Inline(b"done"), target.remote().at(0).unwrap())
        .push()
        .unwrap();
    rig.nic.sim().run();
    assert_eq!(reset(&rig, &mut cq, &mut qp, None), []);
    assert_eq!(&contents(&target, 0), b"done");
}

#[test]
fn a_shared_queue_keeps_its_receives_and_a_datagram_qp_is_ready_at_once() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(512).unwrap();
    let inbox = rig.device.allocate(64, Access::LOCAL_WRITE).unwrap();
    let mut shared = rig
        .device
        .shared_receive_queue(&SharedOptions::default())
        .unwrap();
    let mut qp = rig
        .device
        .queue_pair::<UD>()
        .create_on(&shared, &mut cq)
        .unwrap();
    shared.batch().push(inbox.slice(..).unwrap(), 1).unwrap();
    assert_eq!(reset(&rig, &mut cq, &mut qp, None), []);
    let own = qp.destination(&qp.address()).unwrap();
    qp.batch()
        .send_to(Inline(b"again"), &own)
        .signal(2)
        .push()
        .unwrap();
    assert_eq!(rig.succeeded(&mut cq), [1, 2]);
    assert_eq!(&contents(&inbox, 40), b"again");
}

#[test]
fn a_reset_needs_the_qps_own_receive_queue() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(512).unwrap();
    let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    let (_other, mut others) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    receives.batch().push(&[], 1).unwrap();
    assert_says(qp.reset(None), "its own receive queue");
    assert_says(qp.reset(Some(&mut others)), "its own receive queue");
    assert_eq!(qp.state().unwrap(), QpState::Init);
    drop(receives);
    assert_eq!(
        reset(&rig, &mut cq, &mut qp, None),
        [(1, Some(Status::Flushed))]
    );
}

#[test]
fn a_reset_qp_has_the_address_that_a_new_subnet_manager_gave_its_port() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = (rig.device.queue_pair::<RC>().create_sender(&mut cq)).unwrap();
    qp.connect(&qp.address()).unwrap();
    rig.nic.sim().move_gids(0).unwrap();
    assert_eq!(reset(&rig, &mut cq, &mut qp, None), []);
    assert_eq!(qp.address().gid.segments()[0], 0xfec0);
}
