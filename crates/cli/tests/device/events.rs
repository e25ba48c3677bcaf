//! Sleeping on a completion queue, and asynchronous events.

use std::time::Duration;

use ringbell::verbs::{
    CompletionOptions, Datapath, Device, Event, Inline, RC, SharedOptions, Status, Wake,
};

use crate::rig::*;

fn next_event(device: &Device) -> Event {
    assert!(is_readable(&device.event_fd().unwrap(), PATIENCE));
    device.next_event().unwrap().unwrap()
}

#[test]
fn an_armed_queue_wakes_for_what_it_asked_for_and_loses_no_wake_up() {
    on_device(|| {
        let (device, mut options) = (open(), CompletionOptions::default());
        options.events = true;
        let mut cq = device.completion_queue_with(256, &options).unwrap();
        let (mut qp, mut receives) = device.queue_pair::<RC>().create(&mut cq).unwrap();
        let mut near = End::new(&device);
        let _both = connect(&mut near.qp, &mut qp);

        assert!(cq.arm(Wake::Solicited).unwrap());
        (1..=2).for_each(|id| receives.batch().push(&[], id).unwrap());
        near.qp.batch().send(Inline(&[])).push().unwrap();
        assert_eq!(next(&mut cq).unwrap().id(), 1);
        // On rxe and siw any completion wakes, since they would miss some that must.
        if device.datapath() == Datapath::Direct {
            let fd = cq.event_fd().unwrap();
            assert!(!is_readable(&fd, Duration::from_millis(20)));
        }
        near.qp.batch().send(Inline(&[])).solicit().push().unwrap();
        assert!(is_readable(&cq.event_fd().unwrap(), PATIENCE));
        assert_eq!(next(&mut cq).unwrap().id(), 2);

        for id in 0..100 {
            receives.batch().push(&[], id).unwrap();
            near.qp.batch().send(Inline(&[])).signal(id).push().unwrap();
            while cq.poll(1, |outcome| assert_eq!(outcome.unwrap().id(), id)) == 0 {
                assert!(
                    !cq.arm(Wake::Any).unwrap() || is_readable(&cq.event_fd().unwrap(), PATIENCE)
                );
            }
            near.succeeds(id);
        }
    });
}

#[test]
fn a_shared_queue_says_when_it_runs_low() {
    on_device(|| {
        let (device, mut options) = (open(), SharedOptions::default());
        options.depth = 8;
        let mut shared = device.shared_receive_queue(&options).unwrap();
        let (mut cq, mut near) = (device.completion_queue(256).unwrap(), End::new(&device));
        let mut qp = (device.queue_pair::<RC>().create_on(&shared, &mut cq)).unwrap();
        let _both = connect(&mut near.qp, &mut qp);
        (0..4).for_each(|id| shared.batch().push(&[], id).unwrap());
        shared.set_limit(2).unwrap();
        let mut send = |id| {
            near.qp.batch().send(Inline(&[])).push().unwrap();
            assert_eq!(next(&mut cq).unwrap().id(), id);
        };
        send(0);
        assert_eq!(device.next_event().unwrap(), None);
        (1..4).for_each(send);
        assert_eq!(next_event(&device), Event::SrqLimitReached(shared.id()));
        assert_eq!(device.next_event().unwrap(), None);
    });
}

#[test]
fn the_target_of_a_write_out_of_bounds_fails_and_is_told() {
    on_device_with_a_fault(|| {
        let device = open();
        let mut link = Link::new(&device);
        let (near, far) = (&mut link.near, &mut link.far);
        let mut beyond = far.memory.remote();
        beyond.address += beyond.len;
        far.expect(1);
        let write = near
            .qp
            .batch()
            .write(Inline(b"x"), beyond.at(0).unwrap())
            .push();
        write.unwrap();
        assert_eq!(far.fails(1), Status::Flushed);
        if is_rxe(&device) {
            println!("not run: the event of an access error, which rxe never raises");
            return assert_eq!(device.next_event().unwrap(), None);
        }
        assert_eq!(
            next_event(&device),
            Event::QpAccessError(far.qp.qp_number())
        );
    });
}
