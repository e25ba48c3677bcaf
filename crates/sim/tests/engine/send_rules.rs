//! Each rule of the send queue, broken on purpose.

use crate::driver::*;
use ringbell_sim::*;

/// Posts what `make` builds, and expects it to break `rule`, fail with `status` and write nothing.
#[track_caller]
fn rejected(
    transport: Transport,
    rule: Rule,
    status: Status,
    make: impl Fn(&Sim, &End, &End) -> Vec<u8>,
) {
    let (sim, a, b) = pair_with(Profile::ROCE, transport, CqConfig::default(), |qp| {
        qp.requester_scatter = rule == Rule::ScatterToCqe
    });
    a.memory.write(0, &pattern(MEMORY));
    a.place(&make(&sim, &a, &b));
    a.publish();
    sim.run();
    let violations = sim.take_violations();
    assert_eq!(
        violations
            .iter()
            .map(|violation| violation.rule)
            .collect::<Vec<_>>(),
        [rule]
    );
    let text = violations[0].to_string();
    assert!(
        text.starts_with(&format!("rule {} (", rule as u8)) && text.contains("WQE qp 0x"),
        "{text}"
    );
    let state = match transport {
        Transport::Rc => QpState::Error,
        _ => QpState::SendError,
    };
    assert_eq!(
        (a.statuses(), sim.qp_state(a.qp.qpn)),
        (vec![Some(status)], Ok(state))
    );
    assert!(b.memory.read(0, MEMORY) == vec![0; MEMORY]);
}

fn with_byte(mut wqe: Vec<u8>, at: usize, byte: u8) -> Vec<u8> {
    wqe[at] = byte;
    wqe
}

#[test]
fn control_segment() {
    for (at, byte) in [(0, 1), (2, 9), (6, 0), (7, 0), (7, 64), (7, 1)] {
        rejected(
            Transport::Rc,
            Rule::ControlSegment,
            Status::LOC_QP_OP_ERR,
            |_, a, b| with_byte(a.build(WRITE, 0, &[b.remote(0), a.data(0, 8)]), at, byte),
        );
    }
}

#[test]
fn data_segments() {
    let check = |status, make: fn(&Sim, &End, &End) -> Vec<u8>| {
        rejected(Transport::Rc, Rule::DataSegment, status, make)
    };
    check(Status::LOC_LEN_ERR, |_, a, b| {
        a.build(WRITE, 0, &[b.remote(0), a.data(0, 8), a.data(0, 0)])
    });
    check(Status::LOC_QP_OP_ERR, |_, a, b| {
        a.build(READ, 0, &[b.remote(0), inline(b"no")])
    });
    check(Status::LOC_QP_OP_ERR, |_, a, b| {
        with_byte(a.build(WRITE, 0, &[b.remote(0), inline(&[1; 12])]), 35, 13)
    });
    check(Status::LOC_LEN_ERR, |_, a, b| {
        a.build(WRITE, 0, &[b.remote(0), a.data(0, (1 << 30) + 1)])
    });
    rejected(
        Transport::Ud,
        Rule::DataSegment,
        Status::LOC_LEN_ERR,
        |sim, a, b| a.build(SEND, 0, &[datagram(sim, b, QKEY), a.data(0, 4097)]),
    );
}

#[test]
fn atomics() {
    for (opcode, offset, length, status) in [
        (FETCH_ADD, 4, 8, Status::REM_INV_REQ_ERR),
        (FETCH_ADD, 0, 4, Status::LOC_LEN_ERR),
        (0x15, 0, 8, Status::LOC_QP_OP_ERR),
    ] {
        rejected(Transport::Rc, Rule::Atomic, status, |_, a, b| {
            a.build(
                opcode,
                0,
                &[b.remote(offset), operands(1, 0), a.data(0, length)],
            )
        });
    }
}

#[test]
fn fence_modes() {
    for mode in 5..8 {
        rejected(
            Transport::Rc,
            Rule::Fence,
            Status::LOC_QP_OP_ERR,
            |_, a, _| a.build(NOP, mode << 5, &[]),
        );
    }
}

#[test]
fn operations_that_a_qp_lacks() {
    for (transport, opcode) in [
        (Transport::Uc, READ),
        (Transport::Uc, FETCH_ADD),
        (Transport::Ud, WRITE),
        (Transport::Rc, 0x77),
    ] {
        rejected(
            transport,
            Rule::Operation,
            Status::LOC_QP_OP_ERR,
            |_, a, b| a.build(opcode, 0, &[b.remote(0), a.data(0, 8)]),
        );
    }
    rejected(
        Transport::Ud,
        Rule::Operation,
        Status::LOC_QP_OP_ERR,
        |sim, a, b| {
            a.build(
                SEND,
                0,
                &[with_byte(datagram(sim, b, QKEY)[..16].to_vec(), 8, 0)],
            )
        },
    );
}

#[test]
fn a_send_before_rts_fails_even_if_the_qp_is_then_connected() {
    let sim = Sim::default();
    let a = End::new(&sim, Transport::Rc, CqConfig::default(), |_| {});
    a.post(NOP, 0, &[]);
    sim.connect(a.qp.qpn, a.qp.qpn).unwrap();
    sim.run();
    assert_eq!(
        (a.statuses(), broken(&sim)),
        (vec![Some(Status::LOC_QP_OP_ERR)], vec![Rule::Operation])
    );
}

#[test]
fn keys_ranges_and_rights() {
    let local = |make: fn(&Sim, &End, &End) -> Vec<u8>| {
        rejected(Transport::Rc, Rule::Protection, Status::LOC_PROT_ERR, make)
    };
    local(|_, a, b| a.build(WRITE, 0, &[b.remote(0), pointer(8, a.mr.rkey, a.mr.iova)]));
    local(|_, a, b| {
        a.build(
            WRITE,
            0,
            &[b.remote(0), pointer(8, a.mr.lkey.swap_bytes(), a.mr.iova)],
        )
    });
    local(|_, a, b| {
        a.build(
            WRITE,
            0,
            &[
                b.remote(0),
                pointer(8, a.mr.lkey, a.memory.address() as u64),
            ],
        )
    });
    local(|_, a, b| {
        a.build(
            WRITE,
            0,
            &[b.remote(0), pointer(8, a.mr.lkey, u64::MAX - 3)],
        )
    });
    local(|_, a, b| {
        a.build(
            WRITE,
            0,
            &[b.remote(0), a.data(0, 100_000), a.data(MEMORY - 7, 8)],
        )
    });
    local(|_, a, b| a.build(WRITE, 0, &[b.remote(0), b.data(0, 8)]));
    local(|sim, a, b| {
        let constant = sim
            .register_memory(a.pd, &a.memory, Access::empty())
            .unwrap();
        a.build(
            READ,
            0,
            &[b.remote(0), pointer(8, constant.lkey, constant.iova)],
        )
    });
    let remote = |make: fn(&Sim, &End, &End) -> Vec<u8>| {
        rejected(
            Transport::Rc,
            Rule::Protection,
            Status::REM_ACCESS_ERR,
            make,
        )
    };
    remote(|_, a, b| a.build(WRITE, 0, &[b.remote(MEMORY - 70_000), a.data(0, 70_001)]));
    remote(|_, a, _| a.build(WRITE, 0, &[a.remote(0), a.data(0, 8)]));
    remote(|_, a, b| {
        a.build(
            WRITE,
            0,
            &[with_byte(b.remote(0), 11, b.mr.lkey as u8), a.data(0, 8)],
        )
    });
    remote(|sim, a, b| {
        sim.deregister(b.mr.lkey).unwrap();
        a.build(WRITE, 0, &[b.remote(0), a.data(0, 8)])
    });
    for (opcode, right) in [
        (WRITE, Access::REMOTE_WRITE),
        (READ, Access::REMOTE_READ),
        (FETCH_ADD, Access::REMOTE_ATOMIC),
    ] {
        rejected(
            Transport::Rc,
            Rule::Protection,
            Status::REM_ACCESS_ERR,
            |sim, a, b| {
                let mr = sim
                    .register_memory(b.pd, &b.memory, Access::all() - right)
                    .unwrap();
                let target = [&mr.iova.to_be_bytes()[..], &mr.rkey.to_be_bytes(), &[0; 4]].concat();
                a.build(
                    opcode,
                    0,
                    &[
                        target,
                        if opcode == FETCH_ADD {
                            operands(1, 0)
                        } else {
                            vec![]
                        },
                        a.data(0, 8),
                    ],
                )
            },
        );
    }
}

#[test]
fn a_result_for_the_cqe_needs_a_cqe() {
    rejected(
        Transport::Rc,
        Rule::ScatterToCqe,
        Status::LOC_QP_OP_ERR,
        |_, a, b| a.build(READ, 0, &[b.remote(0), a.data(0, 32)]),
    );
}

#[test]
fn a_record_that_ends_inside_a_wqe() {
    rejected(
        Transport::Rc,
        Rule::Publication,
        Status::LOC_QP_OP_ERR,
        |_, a, b| a.build(WRITE, 0, &[b.remote(0), inline(&[1; 100])])[..64].to_vec(),
    );
}

#[test]
fn a_record_that_goes_back_or_laps_the_ring_is_fatal() {
    for (record, rule) in [(1, Rule::Publication), (2 + 255, Rule::Ownership)] {
        let (sim, a, _b) = pair(Transport::Rc);
        // They finish, but with no CQE the driver cannot know that their blocks are free.
        a.post(NOP, 0, &[]);
        a.post(NOP, 0, &[]);
        sim.run();
        a.sent.set(record);
        a.publish();
        sim.run();
        assert_eq!(
            (broken(&sim), sim.take_events()),
            (vec![rule], vec![Event::QpFatal(a.qp.qpn)])
        );
    }
}

#[test]
fn a_published_wqe_and_its_buffer_must_not_change() {
    let edits: [fn(&End); 2] = [
        |a| poke(a.qp.sq.address + 31, &[7]),
        |a| a.memory.write(99_999, &[7]),
    ];
    for edit in edits {
        let (sim, a, b) = pair(Transport::Rc);
        a.post(WRITE, 0, &[b.remote(0), a.data(0, 100_000)]);
        sim.observe();
        edit(&a);
        sim.run();
        assert_eq!(broken(&sim), [Rule::Ownership]);
    }
}

#[test]
fn random_bytes_in_the_ring_fail_and_never_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    for transport in [Transport::Rc, Transport::Uc, Transport::Ud] {
        let (sim, a, b) = pair(transport);
        let mut failures = 0;
        for _ in 0..3000 {
            let opcode = [
                NOP,
                WRITE,
                WRITE_IMM,
                SEND,
                SEND_IMM,
                READ,
                COMPARE_SWAP,
                FETCH_ADD,
            ][random.usize(..8)];
            let pool = [
                b.remote(0),
                a.data(0, 8),
                inline(b"abc"),
                datagram(&sim, &b, QKEY),
                operands(1, 2),
            ];
            let segments: Vec<_> = (0..random.usize(..4))
                .map(|_| pool[random.usize(..5)].clone())
                .collect();
            let wqe = a.build(opcode, SIGNAL, &segments);
            let at = random.usize(8..wqe.len());
            b.post_receive(0, 4096);
            a.place(&with_byte(wqe, at, random.u8(..)));
            a.publish();
            assert_eq!(sim.run(), 1);
            failures += a.statuses().iter().flatten().count();
            b.poll();
            for end in [&a, &b] {
                sim.reset_qp(end.qp.qpn).unwrap();
                end.sent.set(0);
                end.received.set(0);
            }
            start(&sim, transport, &a, &b);
        }
        assert!((1000..2900).contains(&failures), "{failures}");
    }
}
