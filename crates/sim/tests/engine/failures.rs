//! Errors, flushes, retries and injected faults.

use crate::driver::*;
use ringbell_sim::*;
use std::time::Duration;

const FLUSHED: Option<Status> = Some(Status::WR_FLUSH_ERR);

#[test]
fn an_error_flushes_everything_after_it_on_both_queues() {
    let (sim, a, b) = pair(Transport::Rc);
    a.post_receive(0, 8);
    for nth in 0..5 {
        let data = if nth == 2 {
            pointer(8, 0xbad, 0)
        } else {
            inline(&[1; 40])
        };
        a.post(WRITE, 0, &[b.remote(100 * nth), data]);
    }
    sim.run();
    a.post(NOP, 0, &[]);
    a.post_receive(0, 8);
    sim.run();
    let seen: Vec<_> = a
        .poll()
        .iter()
        .map(|entry| (entry.opcode(), entry.counter(), entry.status()))
        .collect();
    let cause = Some(Status::LOC_PROT_ERR);
    assert_eq!(
        seen,
        [
            (13, 4, cause),
            (13, 5, FLUSHED),
            (13, 7, FLUSHED),
            (14, 0, FLUSHED),
            (14, 1, FLUSHED),
            (13, 9, FLUSHED)
        ]
    );
    assert_eq!(
        [0, 100, 200, 300, 400].map(|at| b.memory.read(at, 1)[0]),
        [1, 1, 0, 0, 0]
    );
}

#[test]
fn limited_retries_run_out_within_one_run() {
    let sim = Sim::default();
    let [a, b, c, d] = [(); 4].map(|()| End::new(&sim, Transport::Rc, CqConfig::default(), |_| {}));
    sim.connect_with(
        a.qp.qpn,
        b.qp.qpn,
        Retries {
            rnr_retry: 6,
            ..Retries::default()
        },
    )
    .unwrap();
    sim.connect(c.qp.qpn, d.qp.qpn).unwrap();
    sim.destroy_qp(d.qp.qpn).unwrap();
    a.post(SEND, 0, &[]);
    c.post(SEND, 0, &[]);
    assert_eq!(sim.run(), 2);
    assert_eq!(
        [a.statuses(), c.statuses()],
        [
            [Some(Status::RNR_RETRY_EXC_ERR)],
            [Some(Status::RETRY_EXC_ERR)]
        ]
    );
}

#[test]
fn a_request_is_tried_once_more_than_its_retry_count() {
    let sim = Sim::new(Config {
        log: Log::Keep,
        ..Config::default()
    });
    let a = End::new(&sim, Transport::Rc, CqConfig::default(), |_| {});
    sim.connect_with(
        a.qp.qpn,
        a.qp.qpn,
        Retries {
            rnr_retry: 2,
            ..Retries::default()
        },
    )
    .unwrap();
    a.post(SEND, 0, &[inline(b"hi")]);
    sim.run();
    let log = sim.take_log();
    assert!(
        log[0].ends_with("index 0 SEND ds 2 inline[2 bytes]"),
        "{log:?}"
    );
    assert_eq!(
        log.iter()
            .filter(|line| line.contains("has no receive"))
            .count(),
        3
    );
    assert!(
        log[4].ends_with("request failed: rnr_retry_exc_err"),
        "{log:?}"
    );
}

#[test]
fn an_unreliable_connection_drops_what_it_cannot_deliver() {
    let (sim, a, b) = pair(Transport::Uc);
    a.post(SEND, SIGNAL, &[a.data(0, 100_000)]);
    a.post(WRITE, SIGNAL, &[a.remote(0), inline(b"lost")]);
    sim.run();
    b.post_receive(0, 100_000);
    a.post(SEND, SIGNAL, &[a.data(0, 50)]);
    sim.run();
    assert_eq!((a.statuses(), b.poll_one().length()), (vec![None; 3], 50));
}

#[test]
fn the_nth_request_of_a_qp_fails() {
    let (sim, a, b) = pair(Transport::Rc);
    sim.fail_request(b.qp.qpn, 2, Status(0x77)).unwrap();
    for end in [&a, &a, &a, &b, &b, &b] {
        end.post(NOP, SIGNAL, &[]);
    }
    sim.run();
    assert_eq!(
        [a.statuses(), b.statuses()],
        [[None; 3], [None, Some(Status(0x77)), FLUSHED]]
    );
    assert_eq!(broken(&sim), []);
}

#[test]
fn a_stalled_qp_waits_while_others_work() {
    let stalls: [fn(&Sim, u32); 2] = [
        |sim, qpn| sim.stall(qpn).unwrap(),
        |sim, _| sim.add_fault(Fault::Stall { nth: 1, time: None }),
    ];
    for stall in stalls {
        let (sim, a, b) = pair(Transport::Rc);
        stall(&sim, a.qp.qpn);
        a.post(NOP, SIGNAL, &[]);
        b.post(NOP, SIGNAL, &[]);
        assert_eq!((sim.run(), a.poll().len(), b.poll().len()), (1, 0, 1));
        sim.resume(a.qp.qpn).unwrap();
        assert_eq!((sim.run(), a.statuses()), (1, vec![None]));
    }
}

#[test]
fn a_delay_passes_in_virtual_time() {
    let (sim, a, _b) = pair(Transport::Rc);
    let hour = Duration::from_secs(3600);
    sim.add_fault(Fault::Delay {
        least: hour,
        most: 2 * hour,
    });
    a.post(NOP, SIGNAL, &[]);
    assert_eq!(sim.run(), 1);
    let stamp = u64::from_be_bytes(a.poll_one().0[48..56].try_into().unwrap());
    assert!((hour..=2 * hour).contains(&Duration::from_nanos(stamp)));
}

#[test]
fn a_cut_link_stops_traffic_unless_it_mends_in_time() {
    for (time, status) in [
        (None, Some(Status::RETRY_EXC_ERR)),
        (Some(Duration::from_millis(100)), None),
    ] {
        let (sim, a, b) = pair(Transport::Rc);
        sim.add_fault(Fault::Cut { nth: 2, time });
        a.post(WRITE, SIGNAL, &[b.remote(0)]);
        a.post(WRITE, SIGNAL, &[b.remote(0)]);
        sim.run();
        assert_eq!(a.statuses(), [None, status]);
        sim.set_link(0, true).unwrap();
        assert_eq!(sim.take_events(), [Event::PortDown(0), Event::PortUp(0)]);
    }
}

#[test]
fn reset_and_destroy_leave_cqes_and_free_the_number() {
    let (sim, a, _b) = pair(Transport::Rc);
    a.post(NOP, SIGNAL, &[]);
    a.post_receive(0, 8);
    sim.run();
    a.post(NOP, SIGNAL, &[]);
    sim.reset_qp(a.qp.qpn).unwrap();
    assert_eq!((peek(a.qp.record, 8), sim.run()), (vec![0; 8], 0));
    let same_number = QpConfig {
        qpn: Some(a.qp.qpn),
        ..QpConfig::new(Transport::Rc, a.pd, a.cq.cqn)
    };
    assert!(
        sim.create_qp(same_number)
            .unwrap_err()
            .to_string()
            .ends_with("is in use")
    );
    sim.destroy_qp(a.qp.qpn).unwrap();
    assert_eq!(sim.create_qp(same_number).unwrap().qpn, a.qp.qpn);
    assert_eq!(a.statuses(), [None]);
}

#[test]
fn bad_requests_to_the_front_name_their_cause() {
    let (sim, a, _b) = pair(Transport::Rc);
    let qp = QpConfig::new(Transport::Rc, a.pd, a.cq.cqn);
    let old = Sim::new(Profile {
        real_time_timestamps: false,
        ..Profile::default()
    });
    for (result, cause) in [
        (
            sim.create_cq(CqConfig {
                entries: 100,
                ..CqConfig::default()
            })
            .map(drop),
            "CQ entries is 100",
        ),
        (
            sim.create_qp(QpConfig {
                recv_stride: 8,
                ..qp
            })
            .map(drop),
            "stride is 8",
        ),
        (
            sim.create_qp(QpConfig { send_cq: 1, ..qp }).map(drop),
            "there is no CQ 0x1",
        ),
        (
            sim.create_qp(QpConfig {
                qpn: Some(1 << 24),
                ..qp
            })
            .map(drop),
            "24 bits",
        ),
        (sim.connect(a.qp.qpn, a.qp.qpn), "reset it first"),
        (sim.destroy_cq(a.cq.cqn), "still uses"),
        (sim.dealloc_pd(a.pd), "still has"),
        (sim.inject_cqe(a.cq.cqn, &[0; 128]), "64-byte entries"),
        (sim.reorder_receives(a.qp.qpn, &[1, 1]), "twice"),
        (sim.alloc_pd_on(1).map(drop), "no device 1"),
        (
            old.create_cq(CqConfig {
                real_time_timestamps: true,
                ..CqConfig::default()
            })
            .map(drop),
            "no real-time",
        ),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
