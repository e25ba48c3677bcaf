//! Creating and closing QPs on other threads than the poller's.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, mpsc};

use ringbell::verbs::{CompletionQueue, SharedOptions};
use ringbell::{Access, Inline, RC};
use ringbell_sim::Profile;

use crate::{Rig, assert_says, connect, contents};

fn reaped(cq: &mut CompletionQueue) -> Vec<u64> {
    let mut ids = Vec::new();
    cq.reap(|outcome| ids.extend(outcome.map_or_else(|error| error.id(), |done| Some(done.id()))));
    ids
}

#[test]
fn a_poll_alone_takes_in_many_new_qps() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let (mut connector, inbox) = (
        cq.connector(),
        rig.device.allocate(160, Access::LOCAL_WRITE).unwrap(),
    );
    let create = |id: u64| {
        let builder = rig.device.queue_pair::<RC>().send_depth(4).receive_depth(4);
        let (mut qp, mut receives) = builder.create(&mut connector).unwrap();
        let at = 4 * id as usize;
        receives
            .batch()
            .push(inbox.slice(at..at + 4).unwrap(), id)
            .unwrap();
        qp.connect(&qp.address()).unwrap();
        qp.batch()
            .send(Inline(&[id as u8; 4]))
            .signal(40 + id)
            .push()
            .unwrap();
        (qp, receives)
    };
    let _qps: Vec<_> = (0..40).map(create).collect();
    assert_eq!(rig.succeeded(&mut cq), Vec::from_iter(0..80));
    assert_eq!(
        contents::<160>(&inbox, 0),
        std::array::from_fn(|at| at as u8 / 4)
    );
}

#[test]
fn the_connector_frees_what_the_poller_has_reaped() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut connector = cq.connector();
    let room = cq.unreserved();
    assert!(room >= 256);
    let (qp, mut receives) = rig
        .device
        .queue_pair::<RC>()
        .create(&mut connector)
        .unwrap();
    receives.batch().push(&[], 7).unwrap();
    drop((qp, receives));
    // Its outcome has not been collected, so it stays.
    connector.free_closed();
    assert_eq!(connector.unreserved(), room - 256);
    assert_eq!((reaped(&mut cq), cq.unreserved()), (vec![7], room - 256));
    connector.free_closed();
    assert_eq!(cq.unreserved(), room);

    drop(
        rig.device
            .queue_pair::<RC>()
            .create(&mut connector)
            .unwrap(),
    );
    assert_eq!(reaped(&mut cq), []);
    drop(connector);
    assert_eq!(cq.unreserved(), room);
}

#[test]
fn a_connector_refuses_what_its_queue_cannot_serve() {
    let rig = Rig::new(Profile::INFINIBAND);
    let [mut sends, mut small] = [512, 4].map(|it| rig.device.completion_queue(it).unwrap());
    let (mut connector, room) = (sends.connector(), sends.unreserved());
    let builder = rig.device.queue_pair::<RC>();
    assert_says(
        builder
            .receive_cq(&mut small.connector())
            .create(&mut connector),
        "128",
    );
    reaped(&mut sends);
    connector.free_closed();
    assert_eq!(sends.unreserved(), room);

    let mut twin = connector.clone();
    let both = rig.device.queue_pair::<RC>().receive_cq(&mut twin);
    let _one_queue = both.create(&mut connector).unwrap();
    assert_eq!(sends.unreserved(), room - 256);
    drop(sends);
    assert_says(
        rig.device.queue_pair::<RC>().create(&mut connector),
        "has been dropped",
    );
}

#[test]
fn a_queue_behind_a_pointer_still_serves() {
    let rig = Rig::new(Profile::INFINIBAND);
    let cq = Mutex::new(rig.device.completion_queue(512).unwrap());
    let shared = Box::new(
        rig.device
            .shared_receive_queue(&SharedOptions::default())
            .unwrap(),
    );
    let builder = rig.device.queue_pair::<RC>();
    let mut qp = builder.create_on(&shared, &mut cq.lock().unwrap()).unwrap();
    qp.connect(&qp.address()).unwrap();
    qp.batch().nop().signal(1).push().unwrap();
    assert_eq!(rig.succeeded(&mut cq.lock().unwrap()), [1]);
}

#[test]
fn clients_come_and_go_while_a_thread_polls() {
    const CLIENTS: u64 = 60;
    let rig = Rig::new(Profile::INFINIBAND);
    let (device, nic) = (&rig.device, &rig.nic);
    let mut cq = device.completion_queue(4096).unwrap();
    let mut shared = device
        .shared_receive_queue(&SharedOptions::default())
        .unwrap();
    let (connector, srq, room) = (cq.connector(), shared.handle(), cq.unreserved());
    shared.refill();
    let (has_ended, (arrived, arrivals)) = (AtomicBool::new(false), mpsc::channel());

    std::thread::scope(|scope| {
        let has_ended = &has_ended;
        let cq = &mut cq;
        scope.spawn(move || {
            let mut is_last = false;
            while !is_last {
                is_last = has_ended.load(SeqCst);
                let mut note = |outcome: ringbell::Outcome| {
                    let done = outcome.unwrap();
                    arrived
                        .send(done.immediate().map_or(done.id(), u64::from))
                        .unwrap();
                };
                cq.poll(usize::MAX, &mut note);
                cq.reap(&mut note);
                shared.refill();
                std::thread::yield_now();
            }
        });
        let churn = |first: u64| {
            let (mut connector, srq) = (connector.clone(), srq.clone());
            scope.spawn(move || {
                for id in first..first + CLIENTS {
                    let builder = || device.queue_pair::<RC>().send_depth(4);
                    let mut server = builder().create_on(&srq, &mut connector).unwrap();
                    let mut client = builder().create_sender(&mut connector).unwrap();
                    connect(&mut server, &mut client);
                    let mut batch = client.batch();
                    batch
                        .send(Inline(&[]))
                        .immediate(id as u32)
                        .signal(1000 + id)
                        .push()
                        .unwrap();
                    batch.ring();
                    nic.sim().run();
                }
            })
        };
        let ended = [0, CLIENTS].map(churn).map(|thread| thread.join());
        has_ended.store(true, SeqCst);
        assert!(ended.iter().all(Result::is_ok));
    });
    let ids: Vec<u64> = arrivals.iter().collect();
    let expected = HashSet::from_iter((0..2 * CLIENTS).flat_map(|id| [id, 1000 + id]));
    assert_eq!(
        (ids.len(), HashSet::<u64>::from_iter(ids)),
        (expected.len(), expected)
    );
    drop(connector);
    assert_eq!((cq.unreserved(), rig.settle(&mut cq)), (room, vec![]));
}
