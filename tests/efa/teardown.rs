//! Dropped QPs and refused requests, where libefa carries the completions.

use std::os::fd::AsRawFd;

use ringbell::Inline;
use ringbell::verbs::efa::{CompletionQueue, Device};
use ringbell::verbs::{CompletionOptions, Datapath};
use ringbell_sim::Efa;

use crate::device::id_of;
use crate::opened::*;

fn send(end: &mut End, id: u64) {
    let mut batch = end.qp.batch();
    batch.send(Inline(b"a"), &end.itself).id(id).push().unwrap();
}

fn with_events(rig: &Rig, capacity: u32) -> CompletionQueue {
    let options = CompletionOptions {
        events: true,
        ..Default::default()
    };
    rig.device
        .completion_queue_with(capacity, &options)
        .unwrap()
}

#[test]
fn a_flush_ends_nothing_of_a_successor_when_the_device_has_no_qp_to_spare() {
    let rig = Rig::new(Efa::DEFAULT, Some(Datapath::Verbs));
    let [mut cq, mut elsewhere] = [(); 2].map(|()| rig.device.completion_queue(16000).unwrap());
    let mut first = rig.end(rig.device.queue_pair(), &mut cq);
    let small = || rig.device.queue_pair().send_depth(1).receive_depth(1);
    let others = Vec::from_iter(std::iter::from_fn(|| small().create(&mut elsewhere).ok()));
    assert_eq!(others.len(), 255);

    send(&mut first, 1);
    drop(first);
    let mut successor = rig.end(rig.device.queue_pair(), &mut cq);
    (2..=3).for_each(|id| send(&mut successor, id));
    let ended = Vec::from_iter(std::iter::from_fn(|| cq.poll_one()).map(|it| id_of(&it)));
    assert_eq!((ended, successor.qp.outstanding()), (vec![Some(1)], 2));
}

#[test]
fn a_dropped_qps_flushes_leave_room_for_its_successor() {
    let rig = Rig::new(Efa::DEFAULT, Some(Datapath::Verbs));
    let (mut cq, region) = (with_events(&rig, 255), rig.region(64));
    let builder = || rig.device.queue_pair().receive_depth(64);
    for _ in 0..4 {
        let mut end = rig.end(builder(), &mut cq);
        (0..128).for_each(|id| send(&mut end, id));
    }
    let mut end = rig.end(builder(), &mut cq);
    for _ in 0..128 {
        let (slice, at) = (region.slice(..8).unwrap(), region.remote().at(8).unwrap());
        end.qp.batch().read(slice, &end.itself, at).push().unwrap();
    }
    let outcomes = rig.settle(&mut cq);
    assert_eq!(outcomes.iter().filter(|it| it.is_ok()).count(), 128);
}

#[test]
fn a_refused_request_wakes_a_sleeper() {
    let rig = Rig::new(Efa::DEFAULT, Some(Datapath::Verbs));
    let mut cq = with_events(&rig, 256);
    let (mut qp, _receives) = rig.device.queue_pair().create(&mut cq).unwrap();
    let other = Device::open_with(&named(rig.nic.name(), Some(Datapath::Verbs))).unwrap();
    let foreign = other.destination(&qp.address()).unwrap();
    assert!(cq.arm().unwrap());
    qp.batch().send(Inline(b"a"), &foreign).push().unwrap();
    let mut watched = libc::pollfd {
        fd: cq.event_fd().unwrap().as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: there is one struct.
    assert_eq!(unsafe { libc::poll(&mut watched, 1, 0) }, 1);
    assert!(cq.poll_one().unwrap().is_err());
}
