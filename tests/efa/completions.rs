//! What polls report, and what they tell the device.

use std::sync::mpsc;

use ringbell::efa::{Cause, CompletionQueue, Destination};
use ringbell::{AttachError, CompletionError, Defect, Inline, Operation, Status};

use crate::device::*;
use crate::{Rig, attach_receive, attach_send};

#[test]
fn a_receive_gives_its_length_sender_and_immediate() {
    let mut rig = Rig::new();
    (1..=3).for_each(|id| {
        rig.receives
            .batch()
            .push(region().slice(..64).unwrap(), id)
            .unwrap()
    });
    let fields = [
        0x34, 0x12, 0x62, 0x61, 0x52, 0x51, 0x74, 0x73, 0x72, 0x71, 0x02, 0x01,
    ];
    let flags = [0, Cqe::IMMEDIATE, Cqe::IMMEDIATE | Cqe::WRITE];
    for (cqe, flags) in rig.receive_ring.successes().into_iter().zip(flags) {
        rig.cq_ring.write(cqe.with(6, &fields).flagged(flags));
    }
    let done: Vec<_> = drain(&mut rig.cq).into_iter().map(Result::unwrap).collect();
    let seen: Vec<_> = (done.iter())
        .map(|it| (it.id(), it.operation(), it.bytes(), it.immediate()))
        .collect();
    let expected = [
        (1, Operation::Receive, 0x1234, None),
        (2, Operation::Receive, 0x1234, Some(0x7172_7374)),
        (3, Operation::ReceiveWrite, 0x0102_1234, Some(0x7172_7374)),
    ];
    assert_eq!(seen, expected);
    let origin = done[0].origin().unwrap();
    assert!(PEER.sent(&origin) && !Destination::new(0x6162, 1, 0).sent(&origin));
}

#[test]
fn each_status_has_a_name_and_fails_one_request() {
    let mut rig = Rig::new();
    let mut named = std::collections::HashSet::new();
    for status in 1..=255 {
        (0..2).for_each(|id| {
            rig.sends
                .batch()
                .send(Inline(b"a"), &PEER)
                .id(id)
                .push()
                .unwrap()
        });
        let entries = rig.send_ring.successes();
        rig.cq_ring.write(entries[1].failed(status));
        rig.cq_ring.write(entries[0]);
        let [Err(CompletionError::Failed(failure)), Ok(_)] = drain(&mut rig.cq)[..] else {
            panic!("status {status}");
        };
        let cause = failure.efa_cause().unwrap();
        assert_eq!((failure.id, failure.syndromes.vendor), (1, status));
        assert_eq!(cause != Cause::Unknown, matches!(status, 1..=15 | 18));
        assert_eq!(cause == Cause::Unknown, failure.status == Status::General);
        assert!(failure.to_string().contains(cause.message()), "{failure}");
        named.insert(cause.message());
    }
    assert_eq!(named.len(), 17);
}

#[test]
fn an_entry_that_comes_twice_frees_one_request() {
    let mut rig = Rig::new();
    (0..2).for_each(|id| {
        rig.sends
            .batch()
            .send(Inline(b"a"), &PEER)
            .id(id)
            .push()
            .unwrap()
    });
    let first = rig.send_ring.successes()[0];
    (0..2).for_each(|_| rig.cq_ring.write(first));
    let [Ok(_), Err(CompletionError::BadEntry(bad))] = drain(&mut rig.cq)[..] else {
        panic!("the second entry was believed");
    };
    assert_eq!(
        (bad.defect, rig.sends.outstanding()),
        (Defect::NotOutstanding, 1)
    );
}

#[test]
fn reposting_from_a_poll_cannot_overrun_a_queue_with_no_room_to_spare() {
    let (mut cq_ring, mut ring) = (CqRing::new(16), WorkRing::new(7, 16, 64));
    let (mut cq, mut description) = (cq_ring.attach(), ring.for_sends());
    description.depth = 14;
    let mut sends = attach_send(&mut cq, &description);
    // The device completes each at once, and `write` checks that it has room.
    let mut post = || {
        sends.batch().send(Inline(b"a"), &PEER).push().unwrap();
        cq_ring.write(ring.successes()[0]);
    };
    (0..14).for_each(|_| post());
    assert_eq!(
        cq.poll(1000, |outcome| outcome.map(|_| post()).unwrap()),
        1000
    );
}

#[test]
fn arming_gives_the_count_of_entries_and_of_events() {
    let mut rig = Rig::new();
    (0..3).for_each(|_| rig.sends.batch().send(Inline(b"a"), &PEER).push().unwrap());
    (rig.send_ring.successes().into_iter()).for_each(|cqe| rig.cq_ring.write(cqe));
    rig.cq.poll(2, drop);
    assert_eq!(rig.cq_ring.doorbell.word(), 2);
    rig.cq.count_events(6);
    assert_eq!(
        (rig.cq.arm(), rig.cq_ring.doorbell.word()),
        (Ok(false), 0xc000_0002)
    );
    rig.cq.poll(2, drop);
    assert_eq!(
        (rig.cq.arm(), rig.cq_ring.doorbell.word()),
        (Ok(true), 0xc000_0003)
    );

    let ring = CqRing::new(4);
    let mut description = ring.description();
    description.doorbell = std::ptr::null_mut();
    // SAFETY: the ring is new, and outlives the queue.
    let mut plain = unsafe { CompletionQueue::attach(&description) }.unwrap();
    assert!(matches!(plain.arm(), Err(AttachError::Geometry(_))));
}

#[test]
fn qps_come_and_go_on_a_queue_that_nobody_polls() {
    let mut cq_ring = CqRing::new(8);
    let mut cq = cq_ring.attach();
    for id in 0..100 {
        let mut ring = WorkRing::new(7, 4, 16);
        let mut receives = attach_receive(&mut cq, &ring.for_receives(1));
        receives
            .batch()
            .push(region().slice(..8).unwrap(), id)
            .unwrap();
        cq_ring.write(ring.successes()[0]);
        let mut ids = Vec::new();
        cq.detach_receive(receives, |outcome| ids.push(outcome.unwrap().id()))
            .unwrap();
        assert_eq!(ids, [id]);
    }
    assert_eq!(drain(&mut cq), []);
}

#[test]
fn one_thread_posts_while_another_polls() {
    const REQUESTS: u64 = 20_000;
    struct Moved(WorkRing);
    // SAFETY: it is plain memory.
    unsafe impl Send for Moved {}

    let Rig {
        mut sends,
        mut cq,
        send_ring,
        mut cq_ring,
        ..
    } = Rig::new();
    let (to_device, entries) = mpsc::channel::<Vec<Cqe>>();
    let mut moved = Moved(send_ring);
    let poster = std::thread::spawn(move || {
        let (ring, mut id) = (&mut moved, 0);
        while id < REQUESTS {
            let mut batch = sends.batch();
            while id < REQUESTS && batch.send(Inline(b"a"), &PEER).id(id).push().is_ok() {
                id += 1;
                // Half a lap at most, since the device takes them only after the batch.
                if id % 32 == 0 {
                    break;
                }
            }
            batch.ring();
            match ring.0.successes() {
                none if none.is_empty() => std::thread::yield_now(),
                some => to_device.send(some).unwrap(),
            }
        }
    });
    let mut ids = Vec::new();
    for batch in entries {
        batch.into_iter().rev().for_each(|cqe| cq_ring.write(cqe));
        cq.poll(64, |outcome| ids.push(outcome.unwrap().id()));
    }
    poster.join().unwrap();
    ids.sort_unstable();
    assert!(ids.into_iter().eq(0..REQUESTS));
}
