//! Asynchronous events, and the state of a QP.

use std::os::fd::AsRawFd;

use ringbell::verbs::{CompletionQueue, Device, Event, QpState, QueuePair, SharedReceiveQueue};
use ringbell::{Access, Capacity, Inline, PostError, RC, RemoteKey, RemoteRegion, Status};
use ringbell_sim::Profile;

use crate::{Rig, connect};

fn is_readable(device: &Device) -> bool {
    let mut wanted = libc::pollfd {
        fd: device.event_fd().unwrap().as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: there is one entry, and it is writable.
    unsafe { libc::poll(&mut wanted, 1, 0) == 1 }
}

/// All that are waiting. The descriptor is readable before each, and not after the last.
fn events(device: &Device) -> Vec<Event> {
    let next = || {
        let (was_readable, event) = (is_readable(device), device.next_event().unwrap());
        assert_eq!(was_readable, event.is_some());
        event
    };
    std::iter::from_fn(next).collect()
}

fn on_shared(rig: &Rig, shared: &SharedReceiveQueue, cq: &mut CompletionQueue) -> QueuePair {
    let mut qp = rig.device.queue_pair::<RC>().create_on(shared, cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    qp
}

#[test]
fn the_ports_events_have_names() {
    let rig = Rig::new(Profile::ROCE);
    assert_eq!(events(&rig.device), []);
    rig.nic.sim().set_link(0, false).unwrap();
    rig.nic.sim().set_link(0, true).unwrap();
    rig.nic.sim().move_gids(0).unwrap();
    let expected = [
        Event::PortDown(1),
        Event::PortActive(1),
        Event::GidChanged(1),
    ];
    assert_eq!(events(&rig.device), expected);
}

#[test]
fn closing_a_qp_loses_neither_its_own_events_nor_others() {
    let rig = Rig::new(Profile::INFINIBAND);
    let shared = rig
        .device
        .shared_receive_queue(&Default::default())
        .unwrap();
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let on_srq = on_shared(&rig, &shared, &mut cq);
    let [mut a, mut b] = [0; 2].map(|_| {
        rig.device
            .queue_pair::<RC>()
            .create_sender(&mut cq)
            .unwrap()
    });
    connect(&mut a, &mut b);
    let victim = b.qp_number();
    let nowhere = RemoteRegion {
        address: 0,
        len: 1,
        key: RemoteKey(1),
        access: Access::all(),
    };
    assert!(!is_readable(&rig.device));
    a.batch()
        .write(Inline(&[1]), nowhere.at(0).unwrap())
        .push()
        .unwrap();
    rig.nic.sim().run();
    rig.nic.sim().take_violations();
    drop(b);
    cq.reap(drop);
    rig.nic.sim().set_link(0, false).unwrap();
    drop(on_srq);
    assert_eq!(
        events(&rig.device),
        [Event::QpAccessError(victim), Event::PortDown(1)]
    );
}

#[test]
fn a_shared_queue_says_when_it_runs_low_and_when_a_qp_has_left_it() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut shared = rig
        .device
        .shared_receive_queue(&Default::default())
        .unwrap();
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let mut qp = on_shared(&rig, &shared, &mut cq);
    (0..3).for_each(|id| shared.batch().push(&[], id).unwrap());
    shared.set_limit(2).unwrap();
    for expected in [vec![], vec![Event::SrqLimitReached(shared.id())], vec![]] {
        qp.batch().send(Inline(&[])).push().unwrap();
        rig.settle(&mut cq);
        assert_eq!(events(&rig.device), expected);
    }
    let number = qp.qp_number();
    rig.nic.sim().fail_qp(number).unwrap();
    rig.nic.sim().run();
    assert_eq!(
        events(&rig.device),
        [Event::QpFatal(number), Event::QpLastWqeReached(number)]
    );
}

#[test]
fn closing_a_qp_hides_only_the_event_that_it_causes() {
    let rig = Rig::new(Profile::INFINIBAND);
    let shared = (rig.device.shared_receive_queue(&Default::default())).unwrap();
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let [failed, running] = [0; 2].map(|_| on_shared(&rig, &shared, &mut cq));
    let unconnected = rig.device.queue_pair::<RC>().create_on(&shared, &mut cq);
    let number = failed.qp_number();
    rig.nic.sim().fail_qp(number).unwrap();
    rig.nic.sim().run();
    drop((failed, running, unconnected.unwrap()));
    assert_eq!(
        events(&rig.device),
        [Event::QpFatal(number), Event::QpLastWqeReached(number)]
    );
}

#[test]
fn a_reset_of_the_device_lets_go_of_its_regions_and_descriptors() {
    let rig = Rig::new(Profile::INFINIBAND);
    let regions =
        [Access::all(), Access::LOCAL_WRITE].map(|it| rig.device.allocate(8, it).unwrap());
    let options = ringbell::verbs::CompletionOptions {
        events: true,
        ..Default::default()
    };
    let cq = rig.device.completion_queue_with(8, &options).unwrap();
    let fd = cq.event_fd().unwrap().as_raw_fd();
    let file = || std::fs::read_link(format!("/proc/self/fd/{fd}")).ok();
    let channel = file();
    rig.nic.sim().reset_device(0).unwrap();
    let refused = rig.device.allocate(8, Access::all()).unwrap_err();
    assert!(
        refused.to_string().contains("Input/output error"),
        "{refused}"
    );
    for region in regions {
        region.deregister().unwrap();
    }
    drop(cq);
    assert_ne!(file(), channel);
}

#[test]
fn an_overrun_names_its_completion_queue() {
    let rig = Rig::new(Profile::INFINIBAND);
    // SAFETY: the context is open, and the new queue is used only through ringbell.
    let mut cq = unsafe {
        let api = ringbell::verbs::sys::Api::new("libmlx5.so.1").unwrap();
        let (context, null) = ((*rig.device.as_raw()).context, std::ptr::null_mut::<()>());
        let cq = api.ibv_create_cq(context, 3, null.cast(), null.cast(), 0);
        rig.device
            .adopt_completion_queue(cq, Capacity::Unchecked)
            .unwrap()
    };
    let mut qp = rig
        .device
        .queue_pair::<RC>()
        .create_sender(&mut cq)
        .unwrap();
    qp.connect(&qp.address()).unwrap();
    (0..8).for_each(|id| qp.batch().nop().signal(id).push().unwrap());
    rig.nic.sim().run();
    rig.nic.sim().take_violations();
    assert_eq!(events(&rig.device)[0], Event::CqOverrun(cq.id()));
}

#[test]
fn after_a_reset_of_the_device_each_request_has_an_outcome_and_it_opens_again() {
    let rig = Rig::new(Profile::INFINIBAND);
    let shared = rig
        .device
        .shared_receive_queue(&Default::default())
        .unwrap();
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let mut qp = on_shared(&rig, &shared, &mut cq);
    qp.batch().nop().signal(1).push().unwrap();
    rig.nic.sim().reset_device(0).unwrap();
    assert_eq!(
        (rig.settle(&mut cq), events(&rig.device)),
        (vec![], vec![Event::DeviceFatal])
    );
    assert!(qp.refresh().is_err());
    assert_eq!(qp.batch().nop().push(), Err(PostError::NotReady));
    drop(qp);
    let mut outcomes = Vec::new();
    cq.reap(|outcome| outcomes.push(outcome));
    let [Err(ringbell::CompletionError::Failed(failure))] = outcomes[..] else {
        panic!("{outcomes:?}")
    };
    assert_eq!((failure.id, failure.status), (1, Status::Abandoned));

    let again = Device::open_with(&crate::named(rig.nic.name())).unwrap();
    let mut cq = again.completion_queue(256).unwrap();
    let mut qp = again.queue_pair::<RC>().create_sender(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    qp.batch().nop().signal(2).push().unwrap();
    assert_eq!(rig.succeeded(&mut cq), [2]);
}

#[test]
fn a_qp_tells_its_state_and_a_failed_one_is_never_ready() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = rig
        .device
        .queue_pair::<RC>()
        .create_sender(&mut cq)
        .unwrap();
    let status = |qp: &mut QueuePair| (qp.state().unwrap(), qp.refresh().unwrap());
    assert_eq!(status(&mut qp), (QpState::Init, false));
    qp.connect(&qp.address()).unwrap();
    assert_eq!(status(&mut qp), (QpState::ReadyToSend, true));
    rig.nic.sim().fail_qp(qp.qp_number()).unwrap();
    assert_eq!(status(&mut qp), (QpState::Error, false));
    assert_eq!(qp.batch().nop().push(), Err(PostError::NotReady));
}
