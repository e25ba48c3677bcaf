//! Faults that libfabric's direct path and libefa have had, each under the release that mended it.
//! Those of barriers are in `tests/doorbells/efa.rs`.

use ringbell::efa::{Cause, Destination, NO_RECEIVE, ReceiveRing, SendRing};
use ringbell::{CompletionError, Defect, Inline, Operation, PostError, Status};

use crate::device::*;
use crate::{Rig, attach_receive, attach_send};

/// libfabric 2.3.0. It still marks every descriptor as the first.
#[test]
fn each_buffer_of_a_receive_has_a_descriptor_and_only_one_is_first() {
    let (mut rig, region) = (Rig::new(), region());
    let slices = [1, 2, 3].map(|nth| region.slice(nth * 0x100..nth * 0x101).unwrap());
    rig.receives.batch().push(slices[0], 1).unwrap();
    rig.receives.batch().push(&slices, 2).unwrap();
    let fields =
        |entry: &Vec<u8>| [0..8, 8..10, 10..12, 12..15, 15..16].map(|at| number(&entry[at]));
    let expected = [
        [LOCAL + 0x100, 0, 1, LKEY.into(), 0xc0],
        [LOCAL + 0x100, 1, 1, LKEY.into(), 0x40],
        [LOCAL + 0x200, 0, 2, LKEY.into(), 0],
        [LOCAL + 0x300, 0, 3, LKEY.into(), 0x80],
    ];
    assert_eq!(
        Vec::from_iter(rig.receive_ring.take().iter().map(fields)),
        expected
    );
}

/// libfabric 2.3.1.
#[test]
fn a_read_or_write_of_two_buffers_is_refused() {
    let (mut rig, region) = (Rig::new(), region());
    let (two, at) = ([region.slice(..8).unwrap(); 2], REMOTE.at(0).unwrap());
    let mut batch = rig.sends.batch();
    assert_eq!(
        batch.write(&two, &PEER, at).push(),
        Err(PostError::TooManySlices)
    );
    assert_eq!(
        batch.read(&two, &PEER, at).push(),
        Err(PostError::TooManySlices)
    );
}

/// libfabric 2.3.1. With no limit, the device still takes no doorbell for a whole ring.
#[test]
fn a_long_batch_rings_within_the_limit_of_the_device() {
    for (max_batch, count, rings) in [(16, 40, &[0, 16, 32, 40][..]), (0, 64, &[0, 63, 64])] {
        let mut rig = Rig::with(64, |ring| ring.max_batch = max_batch);
        let (mut batch, mut seen) = (rig.sends.batch(), Vec::new());
        for _ in 0..count {
            batch.send(Inline(b"a"), &PEER).push().unwrap();
            seen.push(rig.send_ring.doorbell.word());
        }
        batch.ring();
        seen.push(rig.send_ring.doorbell.word());
        seen.dedup();
        assert_eq!(seen, rings);
    }
}

/// libfabric 2.4.0.
#[test]
fn a_write_with_immediate_needs_both_ends_to_agree_on_unsolicited_receives() {
    let (region, at) = (region(), REMOTE.at(0).unwrap());
    let slice = region.slice(..8).unwrap();
    for (ours, theirs) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut rig = Rig::with(128, |ring| ring.unsolicited_writes = ours);
        let peer = Destination::new(1, 2, 3).with_unsolicited_writes(theirs);
        let expected = (ours == theirs)
            .then_some(())
            .ok_or(PostError::UnsolicitedMismatch);
        let mut batch = rig.sends.batch();
        assert_eq!(batch.write(slice, &peer, at).immediate(1).push(), expected);
        assert_eq!(
            batch.write(Inline(b"a"), &peer, at).immediate(1).push(),
            expected
        );
        assert_eq!(batch.write(slice, &peer, at).push(), Ok(()));
        assert_eq!(batch.send(slice, &peer).immediate(1).push(), Ok(()));
    }
}

/// libfabric 2.5.0 and rdma-core 61.
#[test]
fn an_entry_is_matched_by_its_whole_qp_number() {
    let mut rig = Rig::new();
    rig.sends.batch().send(Inline(b"a"), &PEER).push().unwrap();
    let entry = rig.send_ring.successes()[0];
    for bit in 3..16 {
        rig.cq_ring
            .write(entry.with(4, &(7_u16 | 1 << bit).to_le_bytes()));
        let [Err(CompletionError::BadEntry(bad))] = drain(&mut rig.cq)[..] else {
            panic!("bit {bit} was ignored");
        };
        assert_eq!(
            (bad.defect, rig.sends.outstanding()),
            (Defect::UnknownQp, 1)
        );
    }
}

/// libfabric 2.5.0 and rdma-core 63. One entry is in the ring before the successor, and one comes after.
#[test]
fn a_dead_qps_entry_completes_nothing_of_its_successor() {
    for entries in [4, 1 << 15] {
        let mut cq_ring = CqRing::new(1 << 16);
        let (mut cq, mut other) = (cq_ring.attach(), WorkRing::new(8, 4, 64));
        // Its entry keeps the dead QP's from being stepped over at once.
        attach_send(&mut cq, &other.for_sends())
            .batch()
            .send(Inline(b"a"), &PEER)
            .id(9)
            .push()
            .unwrap();
        cq_ring.write(other.successes()[0]);

        let [mut old, new] = [(); 2].map(|()| WorkRing::new(7, entries, 64));
        let mut dead = attach_send(&mut cq, &old.for_sends());
        (1..=2).for_each(|id| {
            dead.batch()
                .send(Inline(b"a"), &PEER)
                .id(id)
                .push()
                .unwrap()
        });
        let stale = old.successes();
        cq_ring.write(stale[0]);
        let mut ended = Vec::new();
        cq.detach_send(dead, |outcome| ended.push(outcome)).unwrap();
        let [Ok(first), Err(CompletionError::Failed(second))] = ended[..] else {
            panic!("{ended:?}");
        };
        assert_eq!(
            (first.id(), second.id, second.status),
            (1, 2, Status::Abandoned)
        );

        let mut successor = attach_send(
            &mut cq,
            &SendRing {
                generation: 1,
                ..new.for_sends()
            },
        );
        (3..=4).for_each(|id| {
            successor
                .batch()
                .send(Inline(b"a"), &PEER)
                .id(id)
                .push()
                .unwrap()
        });
        cq_ring.write(stale[1]);
        let ids: Vec<_> = drain(&mut cq).iter().map(id_of).collect();
        assert_eq!(
            (&ids[..], successor.outstanding()),
            (&[Some(9), None][..], 2)
        );
    }
}

/// rdma-core 58.
#[test]
fn a_dead_qps_entry_gives_its_id_to_no_other_queue() {
    let mut cq_ring = CqRing::new(16);
    let (mut cq, region) = (cq_ring.attach(), region());
    let [mut old, mut other] = [6, 7].map(|number| WorkRing::new(number, 4, 16));
    let [mut dead, mut live] =
        [&old, &other].map(|ring| attach_receive(&mut cq, &ring.for_receives(1)));
    let slice = region.slice(..8).unwrap();
    dead.batch().push(slice, 9).unwrap();
    (0..4).for_each(|id| live.batch().push(slice, id).unwrap());
    let running = other.successes();
    cq.detach_receive(dead, drop).unwrap();
    cq_ring.write(running[3]);
    cq_ring.write(old.successes()[0]);
    assert_eq!(
        Vec::from_iter(drain(&mut cq).iter().map(id_of)),
        [Some(3), None]
    );

    live.batch().push(slice, 4).unwrap();
    assert_eq!(live.batch().push(slice, 5), Err(PostError::Full));
    assert_eq!(other.successes()[0].0, running[3].0);
    // libfabric leaves an entry that it drops out of this count.
    assert_eq!(cq_ring.unacknowledged(), 0);
}

/// libfabric 2.0.0 and 2.6.0.
#[test]
fn an_unsolicited_write_frees_no_receive_even_if_it_failed() {
    let (mut cq_ring, mut ring) = (CqRing::new(16), WorkRing::new(7, 4, 16));
    let mut cq = cq_ring.attach();
    let description = ReceiveRing {
        unsolicited_writes: 2,
        ..ring.for_receives(1)
    };
    let mut receives = attach_receive(&mut cq, &description);
    assert_eq!(cq.unreserved(), 15 - 4 - 2);
    receives
        .batch()
        .push(region().slice(..8).unwrap(), 1)
        .unwrap();
    let receive = ring.successes()[0];
    let write = receive
        .flagged(Cqe::UNSOLICITED | Cqe::WRITE | Cqe::IMMEDIATE)
        .with(12, &[5]);
    [write, write.failed(7)]
        .into_iter()
        .for_each(|cqe| cq_ring.write(cqe));

    let [Ok(done), Err(CompletionError::Failed(failure))] = drain(&mut cq)[..] else {
        panic!("an unsolicited WRITE was lost");
    };
    assert_eq!((done.id(), done.immediate()), (NO_RECEIVE, Some(5)));
    assert_eq!(
        (failure.id, failure.operation),
        (NO_RECEIVE, Operation::ReceiveWrite)
    );
    assert_eq!(failure.efa_cause(), Some(Cause::BadRemoteAddress));
    assert_eq!(receives.outstanding(), 1);
    cq_ring.write(receive);
    assert_eq!(id_of(&drain(&mut cq)[0]), Some(1));
}

/// After libfabric 2.6.0.
#[test]
fn an_empty_write_names_the_placeholder_and_is_never_inline() {
    let (mut rig, region) = (Rig::with(128, |_| {}), region());
    let (empty, at) = (region.slice(..0).unwrap(), REMOTE.at(0).unwrap());
    let mut batch = rig.sends.batch();
    batch.write(Inline(&[]), &PEER, at).push().unwrap();
    batch.write(empty, &PEER, at).push().unwrap();
    batch.write(&[], &PEER, at).push().unwrap();
    batch.ring();
    let fields =
        |wqe: Vec<u8>| [2..3, 6..8, 32..36, 48..52, 52..56, 56..64].map(|at| number(&wqe[at]));
    let seen: Vec<_> = rig.send_ring.take().into_iter().map(fields).collect();
    assert_eq!(seen, [[0x82, 1, 0, 0, 0xdd, 0xd0d0]; 3]);
}
