//! What each kind of CQE comes out as, and the poll itself.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ringbell::{
    CompletionError, Defect, Inline, Operation, RC, RemoteKey, RemoteRegion, Status, Syndromes,
};
use ringbell_sim::{Retries, Rule};

use crate::rig::{Cqe, Link, Rig, Shape, failure, fates, ids, link, only, pattern};

#[test]
fn the_cause_of_a_failure_stands_out_among_its_flushes() {
    let mut link = link();
    let good = link.remote.region.remote();
    let bad = RemoteRegion {
        key: RemoteKey(!good.key.0),
        ..good
    };
    link.a.post(|b| {
        (1..=8).try_for_each(|id| {
            let to = if id == 3 { bad } else { good }.at(id * 8)?;
            let write = b.write(link.local.slice(id as usize * 8, 8), to);
            if id == 8 {
                write.signal(id)
            } else {
                write.id(id)
            }
            .push()
        })
    });
    let outcomes = link.a_cq.run();
    let cause = failure(outcomes[0]);
    assert_eq!(
        (cause.operation, cause.qp_number),
        (Operation::Write, link.a.number())
    );
    let flushes = (4..=8).map(|id| (id, Some(Status::Flushed)));
    let expected = [(3, Some(Status::RemoteAccess))].into_iter().chain(flushes);
    assert_eq!(fates(outcomes), expected.collect::<Vec<_>>());
    assert_eq!(
        link.remote.read(8, 24),
        [pattern(8..24), vec![0; 8]].concat()
    );
    assert_eq!(link.a.sq.outstanding(), 0);
    link.rig.expect_violation(Rule::Protection);
}

#[test]
fn a_send_with_no_receive_for_it_says_so() {
    let (rig, shape) = (Rig::new(), Shape::DEFAULT);
    let mut cq = rig.cq(&shape);
    let mut qp = rig.qp::<RC>(&mut cq, &shape);
    let retries = Retries {
        rnr_retry: 1,
        ..Retries::default()
    };
    rig.sim
        .connect_with(qp.number(), qp.number(), retries)
        .unwrap();
    qp.post(|b| b.send(Inline(b"anyone?")).id(41).push());
    let text = only(cq.run()).unwrap_err().to_string();
    assert!(
        text.starts_with("SEND 41 on QP") && text.contains("no receive posted"),
        "{text}"
    );
}

#[test]
fn every_syndrome_is_a_failure_that_keeps_its_codes_and_names_a_cause() {
    let (mut link, mut texts) = (link(), HashSet::new());
    for syndrome in 0..=255 {
        link.a.receive(link.local.slice(0, 8), 1);
        link.a.post(|b| b.send(Inline(b"x")).id(1).push());
        for (opcode, operation) in [
            (Cqe::SEND_ERROR, Operation::Send),
            (Cqe::RECEIVE_ERROR, Operation::Receive),
        ] {
            let entry = Cqe::new(opcode, link.a.number(), syndrome.into());
            let failed = failure(only(
                link.a_cq
                    .inject(entry.with(52, &[1, 2, !syndrome, syndrome])),
            ));
            let codes = Syndromes {
                syndrome,
                vendor: !syndrome,
                hardware: 1,
                hardware_type: 2,
            };
            assert_eq!(
                (failed.id, failed.operation, failed.syndromes),
                (1, operation, codes)
            );
            let (text, cause) = (failed.to_string(), failed.status.message());
            assert!(text.contains(cause) && text.contains(&format!("syndrome {syndrome:#04x}")));
            assert!(cause.contains(": "), "{cause}");
            texts.insert(cause);
        }
    }
    // Thirteen syndromes are published, and the rest share a text.
    assert_eq!(texts.len(), 14);
}

#[test]
fn error_cqes_captured_from_hardware_decode() {
    use Operation::{Read, Send, Write};
    use Status::{LocalProtection, LocalQpOperation, RemoteAccess};
    // Bytes 35 and 52 to 63, from ofiwg/libfabric#4283, spdk/spdk#961, openucx/ucx#857 and #6414.
    let captures = [
        (
            0x02,
            0x00008813_10012abe_0dd0c1d3_u128,
            Read,
            RemoteAccess,
            0x88,
        ),
        (
            0xb3,
            0x93005204_0a0019a1_c0921cd2,
            Send,
            LocalProtection,
            0x52,
        ),
        (
            0x05,
            0x01006102_0800012e_1f3a2cd2,
            Write,
            LocalQpOperation,
            0x61,
        ),
        (
            0x01,
            0x92005204_0a00082f_0000c5d2,
            Send,
            LocalProtection,
            0x52,
        ),
    ];
    let origins = [
        (0x12abe, 0xdd0),
        (0x19a1, 0xc092),
        (0x12e, 0x1f3a),
        (0x82f, 0),
    ];
    for (capture, (qp_number, counter)) in captures.into_iter().zip(origins) {
        let (user_index, last, operation, status, vendor) = capture;
        let rig = Rig::new();
        // The capture's own owner bit is the ready one on this lap.
        let mut cq = rig.cq(&Shape::with(|s| {
            s.first_index = (last as u32 & 1) * s.cq_entries
        }));
        let shape = Shape::with(|s| (s.qp_number, s.first_index) = (Some(qp_number), counter));
        let (mut qp, buffer) = (rig.qp::<RC>(&mut cq, &shape), rig.host(8));
        qp.post(|b| match operation {
            Read => b.read(buffer.slice(0, 8), buffer.at(0)).id(7).push(),
            Write => b.write(buffer.slice(0, 8), buffer.at(0)).id(7).push(),
            _ => b.send(buffer.slice(0, 8)).id(7).push(),
        });
        let entry = Cqe([0; 64])
            .with(35, &[user_index])
            .with(48, &last.to_be_bytes());
        let failed = failure(only(cq.inject(entry)));
        assert_eq!((failed.id, failed.qp_number), (7, qp_number));
        assert_eq!((failed.operation, failed.status), (operation, status));
        assert_eq!(failed.syndromes.vendor, vendor);
    }
}

#[test]
fn each_responder_opcode_gives_its_own_fields() {
    const VALUE: u32 = 0x0a0b_0c0d;
    let cases = [
        (1, Operation::ReceiveWrite, Some(VALUE), None),
        (2, Operation::Receive, None, None),
        (3, Operation::Receive, Some(VALUE), None),
        (4, Operation::Receive, None, Some(RemoteKey(VALUE))),
    ];
    for cqe_bytes in [64, 128] {
        let mut link = Link::<RC>::new(Shape::with(|s| s.cqe_bytes = cqe_bytes));
        for (counter, (opcode, operation, immediate, key)) in (0..).zip(cases) {
            link.a.receive(link.local.slice(0, 1000), 3);
            let entry = Cqe::new(opcode, link.a.number(), counter)
                .with(17, &[0xff])
                .with(22, &[0x12, 0x34, 0x15, 0xaa, 0xbb, 0xcc])
                .with(36, &VALUE.to_be_bytes());
            let done = only(link.a_cq.inject(entry.byte_count(999))).unwrap();
            assert_eq!(
                (done.id(), done.operation(), done.bytes()),
                (3, operation, 999)
            );
            assert_eq!((done.immediate(), done.invalidated()), (immediate, key));
            let from = done.origin().unwrap();
            assert_eq!(
                (from.qp_number, from.lid, from.has_grh),
                (0xaa_bbcc, 0x1234, true)
            );
            assert_eq!((from.service_level, from.path_bits), (5, 0x7f));
        }
    }
}

#[test]
fn each_defective_entry_is_named_skipped_and_frees_nothing() {
    for cqe_bytes in [64, 128] {
        let mut link = Link::<RC>::new(Shape::with(|s| s.cqe_bytes = cqe_bytes));
        let (number, buffer) = (link.a.number(), link.local.slice(0, 100));
        link.a.receive(buffer, 1);
        link.a
            .post(|b| b.read(buffer, link.remote.at(0)).signal(2).push());
        let entry = |opcode| Cqe::new(opcode, number, 0);
        let mut cases = vec![
            (entry(5), Defect::Resize, "resize"),
            (entry(6), Defect::TagMatching, "tag matching"),
            (entry(12), Defect::Signature, "signature"),
        ];
        cases.extend((7..=11).map(|opcode| (entry(opcode), Defect::UnknownOpcode, "unknown")));
        cases.extend(
            (0..15).map(|opcode| (entry(opcode).format(3), Defect::Compressed, "compress")),
        );
        for opcode in [0, 1, 2, 3, 4, 13, 14] {
            cases.push((
                Cqe::new(opcode, number ^ 1, 0),
                Defect::UnknownQp,
                "not attached",
            ));
            cases.push((
                Cqe::new(opcode, number, 1),
                Defect::NotOutstanding,
                "outstanding",
            ));
        }
        let beyond_first_half = if cqe_bytes == 128 { 65 } else { 1 };
        for (format, len) in [(1, 33), (1, u32::MAX), (2, beyond_first_half)] {
            cases.extend([Cqe::SENT, Cqe::RECEIVED].map(|opcode| {
                (
                    entry(opcode).format(format).byte_count(len),
                    Defect::PayloadTooLong,
                    "payload",
                )
            }));
        }
        for (entry, defect, words) in cases {
            let error = only(link.a_cq.inject(entry)).unwrap_err();
            let CompletionError::BadEntry(bad) = error else {
                panic!("{defect:?} came out as {error:?}");
            };
            assert_eq!(
                (bad.defect, bad.opcode, error.id()),
                (defect, entry.0[63] >> 4, None)
            );
            assert!(error.to_string().contains(words), "{error}");
            assert_eq!((link.a.sq.outstanding(), link.a.rq.outstanding()), (1, 1));
        }
        assert_eq!(link.local.read(0, 100), pattern(0..100));
        assert_eq!(ids(link.a_cq.run()), [2]);
    }
}

#[test]
fn an_entry_with_the_invalid_opcode_is_not_ready_whatever_its_owner_bit() {
    let mut link = link();
    assert_eq!(link.a_cq.inject(Cqe::new(15, link.a.number(), 0)), []);
}

#[test]
fn a_payload_longer_than_its_buffers_stops_at_their_end() {
    let mut link = link();
    link.b.receive(link.remote.slice(0, 4), 1);
    let entry = Cqe::new(Cqe::RECEIVED, link.b.number(), 0).with(0, b"overlong");
    let error = only(link.b_cq.inject(entry.format(1).byte_count(8))).unwrap_err();
    assert_eq!(error.id(), Some(1));
    assert!(error.to_string().contains("too short"), "{error}");
    assert_eq!(link.remote.read(4, 4), [0; 4]);
}

#[test]
fn a_poll_delivers_no_more_than_it_is_asked_for_across_laps() {
    let mut link = Link::<RC>::new(Shape::with(|s| {
        (s.cq_entries, s.depth, s.receive_depth) = (16, 13, 1)
    }));
    for max in 0..=14 {
        (link.a).post(|b| (0..13).try_for_each(|id| b.nop().signal(id).push()));
        link.rig.sim.run();
        let mut outcomes = Vec::new();
        let count = link.a_cq.queue.poll(max, |outcome| outcomes.push(outcome));
        assert_eq!((count, outcomes.len()), (max.min(13), max.min(13)));
        assert_eq!(link.a.sq.outstanding() as usize, 13 - count);
        outcomes.extend(link.a_cq.take());
        assert!(ids(outcomes).into_iter().eq(0..13));
    }
}

#[test]
fn a_panic_in_the_callback_loses_and_repeats_nothing() {
    // A short message comes inside its CQE, which takes the poll's other path.
    for len in [100, 8] {
        let mut link = link();
        for id in 0..5 {
            link.b.receive(link.remote.slice(0, 100), id);
            link.a.post(|b| b.send(link.local.slice(0, len)).push());
        }
        link.rig.sim.run();
        let mut seen = Vec::new();
        let poll = AssertUnwindSafe(|| {
            link.b_cq.queue.poll(16, |outcome| {
                seen.push(outcome);
                assert!(seen.len() < 3, "the callback's own panic");
            })
        });
        catch_unwind(poll).unwrap_err();
        assert_eq!((ids(seen), link.b.rq.outstanding()), (vec![0, 1, 2], 2));
        assert_eq!(ids(link.b_cq.take()), [3, 4]);
    }
}
