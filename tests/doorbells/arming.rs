//! Arming a completion queue. The sim raises events only for a traced doorbell with the right
//! sequence number.

use ringbell::{AttachError, CompletionQueue, CompletionRing, Inline, Wake};
use ringbell_sim::{Event, Rule, Status};

use crate::Step::*;
use crate::rig::{Link, Shape, ids, storage};
use crate::{steps, traced_link, traced_rig};

/// Runs the NIC, and counts the events that the receiving side gets.
fn events(link: &Link) -> usize {
    link.rig.sim.run();
    let wanted = Event::Completion(link.b_cq.raw.cqn);
    let events = link.rig.sim.take_events();
    events.iter().filter(|&event| *event == wanted).count()
}

fn message(link: &mut Link, solicited: bool) {
    link.b.receive(link.remote.slice(0, 8), 5);
    link.a.post(|batch| match solicited {
        true => batch.send(Inline(b"ping")).solicit().push(),
        false => batch.send(Inline(b"ping")).push(),
    });
}

#[test]
fn the_record_comes_before_one_flushed_store_and_both_count_events() {
    // Both the index and the sequence number wrap.
    let first = (1 << 24) - 3;
    let mut link = traced_link(true, first);
    for round in 0..6 {
        let wake = [Wake::Any, Wake::Solicited][round as usize % 2];
        steps();
        assert_eq!(link.b_cq.queue.arm(wake), Ok(true));
        let word = (round % 4) << 28 | (round % 2) << 24 | (first + round) & 0xff_ffff;
        assert_eq!(
            steps(),
            [Barrier, Record(word), Flush, Store(0x20, 8), Flush]
        );
        assert_eq!(events(&link), 0);

        message(&mut link, true);
        assert_eq!(events(&link), 1);
        link.b_cq.queue.count_events(1);
        assert_eq!(ids(link.b_cq.take()), [5]);
    }
}

#[test]
fn a_completion_between_the_poll_and_the_arm_is_seen() {
    for wake in [Wake::Any, Wake::Solicited] {
        let mut link = traced_link(true, 0);
        assert_eq!(link.b_cq.take(), []);
        message(&mut link, false);
        assert_eq!(events(&link), 0);
        assert_eq!(link.b_cq.queue.arm(wake), Ok(false));
        assert_eq!(ids(link.b_cq.take()), [5]);
    }
}

#[test]
fn one_arm_gives_one_event_and_the_next_needs_it_counted() {
    let mut link = traced_link(true, 0);
    assert_eq!(link.b_cq.queue.arm(Wake::Any), Ok(true));
    for expected in [1, 0] {
        message(&mut link, false);
        assert_eq!(events(&link), expected);
    }
    assert_eq!(ids(link.b_cq.take()), [5, 5]);
    assert_eq!(link.b_cq.queue.arm(Wake::Any), Ok(true));
    link.rig.expect_violation(Rule::Arming);
}

#[test]
fn solicited_only_sleeps_through_plain_messages_and_wakes_for_a_failure() {
    let mut link = traced_link(true, 0);
    assert_eq!(link.b_cq.queue.arm(Wake::Solicited), Ok(true));
    message(&mut link, false);
    assert_eq!(events(&link), 0);
    (link
        .rig
        .sim
        .fail_request(link.b.number(), 1, Status::REM_ACCESS_ERR))
    .unwrap();
    link.b.post(|batch| batch.send(Inline(b"pong")).push());
    assert_eq!(events(&link), 1);
}

#[test]
fn a_queue_without_its_uar_page_refuses_to_be_armed() {
    let rig = traced_rig(true);
    let (_, ring) = rig.raw_cq(&Shape::DEFAULT);
    let attach = |uar, cq_number| {
        let ring = CompletionRing {
            uar,
            cq_number,
            ..ring
        };
        // SAFETY: the ring is new, the sim keeps it mapped, and only the last call takes it.
        unsafe { CompletionQueue::attach(&ring, rig.table, storage(CompletionRing::lines(1))) }
    };
    let refused = |error| matches!(error, AttachError::Geometry(_));
    assert!(attach(ring.uar.wrapping_add(4), 1).is_err_and(refused));
    assert!(attach(ring.uar, 1 << 24).is_err_and(refused));
    let mut cq = attach(std::ptr::null_mut(), 0).unwrap();
    assert!(cq.arm(Wake::Any).is_err_and(refused));
    assert_eq!(steps(), []);
}
