//! Closing things with work outstanding, and starting a QP afresh.

use std::any::Any;
use std::time::{Duration, Instant};

use ringbell::verbs::{Access, Inline, Outcome, QpState, RC, SharedOptions};

use crate::rig::*;

fn id_of(outcome: &Outcome) -> u64 {
    outcome
        .as_ref()
        .map_or_else(|it| it.id().unwrap(), |it| it.id())
}

#[test]
fn each_request_of_a_dropped_qp_has_one_outcome_and_its_buffers_are_left_alone() {
    on_device(|| {
        let device = open();
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        let _both = connect(&mut near.qp, &mut far.qp);
        (0..20).for_each(|id| near.expect(id));
        let there = far.memory.remote().at(0).unwrap();
        for id in 20..60 {
            let into = near.memory.slice(4096..32768).unwrap();
            near.qp.batch().read(into, there).signal(id).push().unwrap();
        }
        drop((near.qp, near.receives));
        near.memory.write(0, &[7; 32768]).unwrap();

        let mut ids = Vec::new();
        near.cq.reap(|outcome| ids.push(id_of(&outcome)));
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..60));
        assert_eq!(
            near.cq.unreserved(),
            device.completion_queue(512).unwrap().unreserved()
        );

        far.qp.batch().send(Inline(b"too late")).push().unwrap();
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!(near.cq.poll(1, |outcome| panic!("{outcome:?}")), 0);
        let mut found = [0; 32768];
        near.memory.read(0, &mut found).unwrap();
        assert!(found == [7; 32768]);
    });
}

#[test]
fn a_released_regions_key_reaches_no_later_region() {
    on_device_with_a_fault(|| {
        let device = open();
        let mut link = Link::new(&device);
        let stale = device.allocate(64, Access::REMOTE_READ).unwrap().remote();
        let later = [(); 8].map(|()| device.allocate(64, Access::REMOTE_READ).unwrap());
        later.iter().for_each(|it| it.write(0, b"secret").unwrap());
        let (near, there) = (&mut link.near, stale.at(0).unwrap());
        let into = near.memory.slice(..6).unwrap();
        near.qp.batch().read(into, there).id(1).push().unwrap();
        assert_eq!(near.fails(1), bad_key_status(&device));
        assert_eq!(near.bytes(0, 6), [0; 6]);
    });
}

#[test]
fn closing_a_qp_loses_no_shared_receive() {
    on_device(|| {
        let (device, mut options) = (open(), SharedOptions::default());
        options.depth = 4;
        let mut shared = device.shared_receive_queue(&options).unwrap();
        let mut cq = device.completion_queue(256).unwrap();
        (0..4).for_each(|id| shared.batch().push(&[], id).unwrap());
        for _ in 0..6 {
            let mut near = End::new(&device);
            let mut qp = (device.queue_pair::<RC>().create_on(&shared, &mut cq)).unwrap();
            let _both = connect(&mut near.qp, &mut qp);
            (0..3).for_each(|_| near.qp.batch().send(Inline(&[])).push().unwrap());
            let mut back = vec![id_of(&next(&mut cq))];
            drop(qp);
            cq.reap(|outcome| back.push(id_of(&outcome)));
            back.iter()
                .for_each(|&id| shared.batch().push(&[], id).unwrap());
            assert!(
                shared.batch().push(&[], 4).is_err(),
                "a receive came back twice"
            );
        }
        let mut near = End::new(&device);
        let mut qp = (device.queue_pair::<RC>().create_on(&shared, &mut cq)).unwrap();
        let _both = connect(&mut near.qp, &mut qp);
        let mut ids = [(); 4].map(|()| {
            near.qp.batch().send(Inline(&[])).push().unwrap();
            next(&mut cq).unwrap().id()
        });
        ids.sort_unstable();
        assert_eq!(ids, [0, 1, 2, 3]);
    });
}

fn reset(end: &mut End) {
    let (start, mut ids) = (Instant::now(), Vec::new());
    end.expect(9);
    while !end.qp.reset(Some(&mut end.receives)).unwrap() {
        end.cq.poll(1, |outcome| ids.push(id_of(&outcome)));
        assert!(start.elapsed() < PATIENCE);
    }
    assert_eq!(ids, [9]);
}

#[test]
fn a_reset_qp_connects_again_once_the_old_connection_has_ended() {
    on_device(|| {
        let (device, listener) = (open(), listen());
        let (mut near, mut far) = (End::new(&device), End::new(&device));
        let mut old = connect(&mut near.qp, &mut far.qp);
        if device.is_iwarp() {
            return lacks(
                near.qp.reset(Some(&mut near.receives)).unwrap_err(),
                "iWARP",
            );
        }
        reset(&mut near);
        reset(&mut far);

        let mut early = route_to(listener.local_addr());
        early.start_connect(&mut near.qp, &[]).unwrap();
        // The sim answers only when its listener is asked.
        assert!(
            listener
                .wait_request(Duration::from_millis(50))
                .unwrap()
                .is_none()
        );
        assert_says(
            early.wait_established(&mut near.qp, PATIENCE),
            "earlier connection",
        );
        // Linux has ended the old one, which no longer has a hold on either QP.
        assert!(
            old.iter_mut()
                .all(|side| side.wait_closed(PATIENCE).unwrap())
        );

        let _new = connect(&mut near.qp, &mut far.qp);
        drop(old);
        assert_eq!(near.qp.state().unwrap(), QpState::ReadyToSend);
        far.expect(1);
        near.qp.batch().send(Inline(b"again")).push().unwrap();
        assert_eq!(far.succeeds(1).bytes(), 5);
    });
}

#[test]
fn a_qp_that_another_thread_made_and_connected_completes_here() {
    on_device(|| {
        let device = open();
        let mut cq = device.completion_queue(256).unwrap();
        let mut connector = cq.connector();
        for id in 0..4 {
            let mut far = End::new(&device);
            let make = || {
                let builder = device.queue_pair::<RC>();
                let mut qp = builder.create_sender(&mut connector).unwrap();
                let both = connect(&mut qp, &mut far.qp);
                (qp, both)
            };
            let (mut qp, _both) = std::thread::scope(|scope| scope.spawn(make).join().unwrap());
            far.expect(1);
            qp.batch().send(Inline(b"x")).signal(id).push().unwrap();
            assert_eq!(next(&mut cq).unwrap().id(), id);
            far.succeeds(1);
            drop(qp);
            cq.reap(|outcome| panic!("{outcome:?}"));
        }
    });
}

#[test]
fn any_order_of_drops_leaves_no_descriptor() {
    on_device(|| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let once = || {
            let device = open();
            let (mut near, mut far) = (End::new(&device), End::new(&device));
            let [client, server] = connect(&mut near.qp, &mut far.qp);
            near.expect(1);
            let mut all: Vec<Box<dyn Any>> =
                vec![Box::new(device), Box::new(client), Box::new(server)];
            for end in [near, far] {
                all.extend::<[Box<dyn Any>; 4]>([
                    Box::new(end.qp),
                    Box::new(end.receives),
                    Box::new(end.cq),
                    Box::new(end.memory),
                ]);
            }
            fastrand::shuffle(&mut all);
        };
        // librdmacm keeps a context of its own.
        once();
        let before = descriptors();
        (0..10).for_each(|_| once());
        assert_eq!(descriptors(), before);
    });
}
