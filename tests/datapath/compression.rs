//! Compressed CQEs give the outcomes that plain ones do.

use ringbell::{CompletionError, Defect, Inline, Operation, Outcome, RC, Status};
use ringbell_sim::{Config, Log};

use crate::rig::{Cq, Cqe, Link, Rig, Shape, fates, ids, only, pattern, seeded};

fn rig() -> Rig {
    Rig::with(Config {
        log: Log::Keep,
        ..Config::default()
    })
}

fn compressed() -> Shape {
    Shape::with(|it| it.compressed = true)
}

/// The length of each run of `what` that the sim has logged.
fn runs(log: &[String], what: &str) -> Vec<u32> {
    let length = |line: &String| {
        line.split_once(" compresses ")?
            .1
            .strip_suffix(what)?
            .trim()
            .parse()
            .ok()
    };
    log.iter().filter_map(length).collect()
}

fn take_by(cq: &mut Cq, max: usize) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    while cq.queue.poll(max, |outcome| outcomes.push(outcome)) != 0 {}
    outcomes
}

fn title(opcode: u8, qp_number: u32, counter: u16, count: u32) -> Cqe {
    Cqe::new(opcode, qp_number, counter)
        .format(3)
        .byte_count(count)
}

/// Minis with these counters and byte counts, and junk where one has an opcode.
fn minis(each: &[(u16, u32)]) -> Cqe {
    (each.iter().zip(0..)).fold(Cqe([0xee; 64]), |array, ((counter, bytes), nth)| {
        array
            .with(8 * nth, &counter.to_be_bytes())
            .with(8 * nth + 4, &bytes.to_be_bytes())
    })
}

fn write(rig: &Rig, cq: &Cq, entries: &[Cqe]) {
    for entry in entries {
        rig.sim.inject_cqe(cq.raw.cqn, &entry.0).unwrap();
    }
}

#[test]
fn mixed_traffic_survives_wraps_laps_and_polls_of_any_size() {
    let mut random = seeded();
    for (cqe_bytes, first_index, max) in [
        (64, 0, 1),
        (128, 0xffff - 70, 3),
        (64, u32::MAX - 300, 99),
        (128, 0xff_ffff - 5, 1),
    ] {
        let shape = Shape {
            cqe_bytes,
            first_index,
            cq_entries: 128,
            depth: 60,
            receive_depth: 60,
            ..compressed()
        };
        let mut link: Link = rig().link(&shape);
        let mut id = 0;
        for _ in 0..60 {
            let (mut sent, mut received, mut kind) = (Vec::new(), Vec::new(), 0);
            for nth in 0..random.usize(1..=60) {
                if nth == 0 || random.u8(..16) == 0 {
                    kind = random.u8(..4);
                }
                // A few are small enough to come inside a plain entry.
                let len = if random.u8(..24) == 0 {
                    8
                } else {
                    random.usize(65..200)
                };
                let (from, to) = (link.local.slice(0, len), link.remote.at(1 << 15));
                let immediate = (kind == 1).then_some(id as u32 / 6);
                if kind < 2 {
                    link.b.receive(link.remote.slice(256 * nth, 256), id);
                    received.push((id, len as u32, immediate));
                }
                link.a.post(|b| match (kind, immediate) {
                    (_, Some(immediate)) => b.send(from).immediate(immediate).signal(id).push(),
                    (0, _) => b.send(from).signal(id).push(),
                    (2, _) => b.write(from, to).signal(id).push(),
                    _ => b.read(link.local.slice(1 << 15, len), to).signal(id).push(),
                });
                sent.push(match kind {
                    0 | 1 => (id, Operation::Send, 0),
                    2 => (id, Operation::Write, 0),
                    _ => (id, Operation::Read, len as u32),
                });
                id += 1;
            }
            link.rig.sim.run();
            let done = take_by(&mut link.a_cq, max).into_iter().map(Result::unwrap);
            assert_eq!(
                Vec::from_iter(done.map(|it| (it.id(), it.operation(), it.bytes()))),
                sent
            );
            let done = take_by(&mut link.b_cq, max).into_iter().map(Result::unwrap);
            assert_eq!(
                Vec::from_iter(done.map(|it| (it.id(), it.bytes(), it.immediate()))),
                received
            );
        }
        assert_eq!(link.remote.read(0, 8), pattern(0..8));
        let log = link.rig.sim.take_log();
        for what in ["requests", "receives"] {
            let runs = runs(&log, what);
            assert!(
                runs.contains(&2) && runs.iter().any(|&len| len > 16),
                "{runs:?}"
            );
            assert!((256..id).contains(&runs.iter().sum::<u32>().into()));
        }
    }
}

#[test]
fn a_shared_queue_is_served_over_many_laps() {
    let (rig, shape) = (rig(), compressed());
    let (mut near, mut far) = (
        rig.cq(&shape),
        rig.cq(&Shape {
            cq_entries: 128,
            ..shape
        }),
    );
    let (mut sender, mut srq) = (rig.qp::<RC>(&mut near, &shape), rig.srq(&shape, false));
    rig.serve(&srq, &mut far, &sender);
    let (from, to) = (rig.source(4096), rig.host(4096));
    for first in (0..1000).step_by(50) {
        for id in first..first + 50 {
            srq.queue.batch().push(to.slice(0, 4096), id).unwrap();
            sender.post(|b| b.send(from.slice(0, 100 + id as usize)).signal(id).push());
        }
        assert_eq!(ids(near.run()), Vec::from_iter(first..first + 50));
        let done = far.take().into_iter().map(Result::unwrap);
        assert!(
            done.map(|it| (it.id(), it.bytes()))
                .eq((first..first + 50).map(|id| (id, 100 + id as u32)))
        );
    }
    assert!(runs(&rig.sim.take_log(), "receives").iter().sum::<u32>() > 500);
}

#[test]
fn a_run_wraps_with_its_shared_queue() {
    let (rig, shape) = (
        rig(),
        Shape {
            receive_entries: 4,
            ..compressed()
        },
    );
    let mut cq = rig.cq(&shape);
    let (sender, mut srq) = (
        rig.qp::<RC>(&mut cq, &Shape::DEFAULT),
        rig.srq(&shape, false),
    );
    let (number, to) = (rig.serve(&srq, &mut cq, &sender), rig.host(4096));
    let mut post = |id| srq.queue.batch().push(to.slice(0, 4096), id).unwrap();
    for counter in 0..3 {
        post(0);
        assert_eq!(
            ids(cq.inject(Cqe::new(Cqe::RECEIVED, number, counter))),
            [0]
        );
    }
    post(1);
    post(2);
    write(
        &rig,
        &cq,
        &[
            title(Cqe::RECEIVED, number, 3, 2),
            minis(&[(9, 70), (9, 80)]),
        ],
    );
    assert_eq!(ids(cq.take()), [1, 2]);
}

#[test]
fn a_detach_inside_a_run_takes_its_own_and_leaves_the_rest() {
    for (cqe_bytes, polled) in [(64, 0), (64, 3), (128, 11)] {
        let (rig, shape) = (
            rig(),
            Shape {
                cqe_bytes,
                first_index: 1000,
                ..compressed()
            },
        );
        let mut cq = rig.cq(&shape);
        let mut qps = [(); 2].map(|()| rig.loopback(&mut cq, &shape));
        for (turn, first) in (0..120).step_by(30).enumerate() {
            for id in first..first + 30 {
                qps[turn % 2].post(|b| b.nop().signal(id).push());
            }
            rig.sim.run();
        }
        assert!(runs(&rig.sim.take_log(), "requests").iter().sum::<u32>() > 100);
        assert_eq!(
            cq.queue.poll(polled, |outcome| assert!(outcome.is_ok())),
            polled
        );
        let [leaving, _staying] = qps;
        assert_eq!(
            ids(cq.detach(leaving)),
            Vec::from_iter((polled as u64..30).chain(60..90))
        );
        assert_eq!(ids(cq.take()), Vec::from_iter((30..60).chain(90..120)));
    }
}

#[test]
fn a_failure_follows_the_run_before_it() {
    let mut link: Link = rig().link(&compressed());
    for id in 0..30 {
        link.a.post(|b| b.nop().signal(id).push());
    }
    let (from, to) = (link.local.slice(0, 8), link.remote.at(0));
    link.a.post(|b| b.write(from, to).signal(30).push());
    link.a.post(|b| b.nop().signal(31).push());
    link.rig.sim.fail_qp(link.b.number()).unwrap();
    let fates = fates(link.a_cq.run());
    assert_eq!(fates[..30], Vec::from_iter((0..30).map(|id| (id, None))));
    assert_eq!(
        fates[30..],
        [
            (30, Some(Status::RetryExceeded)),
            (31, Some(Status::Flushed))
        ]
    );
    assert!(!runs(&link.rig.sim.take_log(), "requests").is_empty());
}

#[track_caller]
fn defect(outcome: Outcome) -> Defect {
    match outcome {
        Err(CompletionError::BadEntry(bad)) => bad.defect,
        other => panic!("not a bad entry: {other:?}"),
    }
}

#[test]
fn an_impossible_title_is_named_and_frees_nothing() {
    for compressed in [true, false] {
        let mut link = Link::<RC>::new(Shape::with(|it| it.compressed = compressed));
        let number = link.a.number();
        link.a.receive(link.local.slice(0, 100), 1);
        link.a.post(|b| b.nop().signal(2).push());
        let mut titles = Vec::from_iter((5..15).map(|opcode| title(opcode, number, 0, 2)));
        for count in [0, 1, 1025, u32::MAX]
            .into_iter()
            .chain((!compressed).then_some(2))
        {
            titles.extend([Cqe::SENT, Cqe::RECEIVED].map(|opcode| title(opcode, number, 0, count)));
        }
        for title in titles {
            assert_eq!(defect(only(link.a_cq.inject(title))), Defect::Compressed);
            assert_eq!((link.a.sq.outstanding(), link.a.rq.outstanding()), (1, 1));
        }
        assert_eq!(ids(link.a_cq.run()), [2]);
    }
}

#[test]
fn a_detach_expands_no_run_that_would_wrap_onto_unread_entries() {
    let (rig, shape) = (rig(), compressed());
    let mut cq = rig.cq(&shape);
    let [leaving, mut staying] = [(); 2].map(|()| rig.loopback(&mut cq, &shape));
    staying.post(|b| b.nop().signal(7).push());
    rig.sim.run();
    write(
        &rig,
        &cq,
        &[title(Cqe::SENT, staying.number(), 0, shape.cq_entries)],
    );
    assert_eq!(cq.detach(leaving), []);
    assert_eq!(
        cq.queue
            .poll(1, |outcome| assert_eq!(outcome.unwrap().id(), 7)),
        1
    );
}

#[test]
fn each_mini_is_checked_and_has_its_requests_opcode() {
    let mut link = Link::<RC>::new(compressed());
    let (number, to) = (link.a.number(), link.remote.at(0));
    link.a.post(|b| b.write(Inline(&[1]), to).signal(1).push());
    link.a
        .post(|b| b.read(link.local.slice(0, 90), to).signal(2).push());
    let strangers = [
        title(Cqe::SENT, number ^ 0x100, 0, 2),
        minis(&[(0, 0), (1, 0)]),
    ];
    write(&link.rig, &link.a_cq, &strangers);
    assert_eq!(
        Vec::from_iter(link.a_cq.take().into_iter().map(defect)),
        [Defect::UnknownQp; 2]
    );

    let run = [
        title(Cqe::SENT, number, 0, 3),
        minis(&[(0, 5), (40, 5), (1, 90)]),
        Cqe([0xf0; 64]),
    ];
    write(&link.rig, &link.a_cq, &run);
    let [first, stray, last] = link.a_cq.take().try_into().unwrap();
    assert_eq!(defect(stray), Defect::NotOutstanding);
    assert_eq!(
        [first, last]
            .map(Result::unwrap)
            .map(|it| (it.id(), it.operation(), it.bytes())),
        [(1, Operation::Write, 0), (2, Operation::Read, 90)]
    );
}
