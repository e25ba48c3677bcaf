//! Sleeping on a completion queue's descriptor.

use std::os::fd::AsRawFd;

use ringbell::verbs::{CompletionOptions, CompletionQueue};
use ringbell::{Inline, RC, Wake};
use ringbell_sim::Profile;

use crate::{Rig, assert_says, connect};

fn with_events(rig: &Rig) -> CompletionQueue {
    let options = CompletionOptions {
        events: true,
        ..Default::default()
    };
    rig.device.completion_queue_with(1024, &options).unwrap()
}

/// Waits for the descriptor to be readable, for `milliseconds` at most.
pub fn readable(cq: &CompletionQueue, milliseconds: i32) -> bool {
    let mut wanted = libc::pollfd {
        fd: cq.event_fd().unwrap().as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: there is one entry, and it is writable.
    unsafe { libc::poll(&mut wanted, 1, milliseconds) == 1 }
}

#[test]
fn the_descriptor_is_readable_from_the_wanted_completion_until_the_next_arm() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = with_events(&rig);
    let (mut a, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    let (mut b, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    connect(&mut a, &mut b);
    for wake in [Wake::Any, Wake::Solicited].repeat(5) {
        assert!(cq.arm(wake).unwrap());
        assert!(!readable(&cq, 0));
        (1..=2).for_each(|id| receives.batch().push(&[], id).unwrap());
        a.batch().send(Inline(&[])).push().unwrap();
        assert_eq!(rig.succeeded(&mut cq), [1]);
        assert_eq!(readable(&cq, 0), wake == Wake::Any);
        a.batch().send(Inline(&[])).solicit().push().unwrap();
        assert_eq!(rig.succeeded(&mut cq), [2]);
        assert!(readable(&cq, 0));
    }
    // Dropping the queue with that event unread must not wait for it to be acknowledged.
}

#[test]
fn no_wake_up_is_lost_while_the_nic_races_the_sleeper() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = with_events(&rig);
    let (mut qp, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    let _running = rig.nic.sim().spawn();
    for id in 0..300 {
        qp.batch().nop().signal(id).push().unwrap();
        while cq.poll(1, |outcome| assert_eq!(outcome.unwrap().id(), id)) == 0 {
            assert!(!cq.arm(Wake::Any).unwrap() || readable(&cq, 60_000));
        }
    }
}

#[test]
fn a_queue_without_events_says_how_to_get_them() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(16).unwrap();
    assert_says(cq.arm(Wake::Any), "completion_queue_with");
    assert_says(cq.event_fd(), "completion_queue_with");
}
