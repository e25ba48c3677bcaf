//! What keeps a packet from its QP: partitions, RoCE versions, limits and outages.

use crate::user::*;
use ringbell_sim::verbs::Device;
use ringbell_sim::{Config, Profile};

const ARRIVES: [Option<i32>; 2] = [Some(SUCCESS); 2];
const UNEQUAL: Profile = Profile {
    unequal_limits: true,
    devices: 2,
    ..Profile::INFINIBAND
};

/// What the two ends see of a SEND that is dropped on its way.
fn lost(kinds: [Kind; 2]) -> [Option<i32>; 2] {
    let reliable = kinds != UC && kinds != UD;
    [Some(if reliable { RETRY_EXC_ERR } else { SUCCESS }), None]
}

fn from_slots(slots: [u32; 2]) -> [Path; 2] {
    slots.map(|gid_index| Path { gid_index, ..USUAL })
}

#[test]
fn two_ends_meet_only_in_a_partition_of_which_one_is_a_full_member() {
    let machine = Machine::new(Profile {
        partitions: true,
        ..Profile::INFINIBAND
    });
    assert_eq!(
        machine.users[0].pkeys(),
        [0x7fff, 0x8001, 0xffff, 2, 0, 0, 0, 0]
    );
    for kinds in [RC, UC, UD, DC, XRC] {
        for slots in [
            [0, 2],
            [2, 0],
            [2, 2],
            [1, 1],
            [0, 0],
            [1, 2],
            [3, 3],
            [3, 2],
            [4, 4],
        ] {
            let pair = machine.pair(
                kinds,
                slots.map(|pkey_index| Path {
                    pkey_index,
                    ..USUAL
                }),
            );
            let meet = matches!(slots, [0 | 2, 2] | [2, 0] | [1, 1]);
            assert_eq!(
                pair.send(100),
                if meet { ARRIVES } else { lost(kinds) },
                "{kinds:?} {slots:?}"
            );
            assert_eq!(pair.ends[1].query(false).unwrap().pkey_index, slots[1]);
        }
    }
    let (end, beyond) = (
        machine.users[0].end(Kind::Rc).unwrap(),
        Path {
            pkey_index: 8,
            ..USUAL
        },
    );
    assert_eq!(end.connect(&end, beyond, 0), Err(libc::EINVAL));
}

#[test]
fn roce_versions_do_not_mix() {
    let machine = Machine::new(Profile {
        devices: 2,
        ..Profile::ROCE
    });
    for kinds in [RC, UC, UD, DC, XRC] {
        for slots in [[2, 2], [3, 3], [2, 3], [3, 2]] {
            // A UD QP has no version of its own.
            let meet = slots[0] == slots[1] || kinds == UD;
            let pair = machine.pair(kinds, from_slots(slots));
            assert_eq!(
                pair.send(100),
                if meet { ARRIVES } else { lost(kinds) },
                "{kinds:?} {slots:?}"
            );
        }
    }
}

#[test]
fn a_connected_qp_keeps_its_gid_and_a_new_one_finds_the_slots_changed() {
    const GID_CHANGE: usize = 18;
    let faults = vec!["move-gid:1".parse().unwrap()];
    let machine = Machine::new(Config {
        faults,
        ..Profile {
            devices: 2,
            ..Profile::ROCE
        }
        .into()
    });
    let user = &machine.users[0];
    assert_eq!(user.gid_versions(), [1, 2, 1, 2, 0, 0, 0, 0]);
    let (old, datagrams) = (
        machine.pair(RC, from_slots([3, 3])),
        machine.pair(UD, from_slots([1, 1])),
    );
    assert_eq!(old.send(100), ARRIVES);
    assert_eq!(
        [user.events(), machine.users[1].events()],
        [vec![GID_CHANGE], vec![]]
    );
    assert_eq!(user.gid_versions(), [0, 0, 0, 1, 1, 2, 2, 0]);
    assert_eq!(datagrams.send(100), lost(UD));
    assert_eq!(machine.pair(RC, from_slots([3, 3])).send(100), lost(RC));
    assert_eq!(machine.pair(RC, from_slots([6, 3])).send(100), ARRIVES);

    machine.sim.move_gids(0).unwrap();
    assert_eq!(user.gid_versions(), [1, 2, 1, 2, 0, 0, 0, 0]);
    let end = user.end(Kind::Rc).unwrap();
    assert_eq!(
        end.connect(&end, from_slots([6, 6])[0], 3),
        Err(libc::ENODATA)
    );
}

#[test]
fn a_setting_that_could_have_no_effect_is_refused() {
    let refusal = |config: Config| Device::attach(config).err().unwrap().to_string();
    let faults = vec!["move-gid:1".parse().unwrap()];
    assert!(
        refusal(Config {
            faults,
            ..Config::default()
        })
        .contains("roce")
    );
    assert!(
        refusal(
            Profile {
                partitions: true,
                ..Profile::ROCE
            }
            .into()
        )
        .contains("InfiniBand")
    );
    assert!(
        refusal(
            Profile {
                devices: 1,
                ..UNEQUAL
            }
            .into()
        )
        .contains("two devices")
    );
}

#[test]
fn each_device_reports_and_enforces_its_read_depths() {
    let machine = Machine::new(UNEQUAL);
    for (user, limits) in machine.users.iter().zip([[4096, 16, 8], [1024, 4, 2]]) {
        assert_eq!(user.limits(), Ok(limits));
        for (kind, most) in [(Kind::Rc, limits[1]), (Kind::DcInitiator, limits[2])] {
            let connect = |reads_out| {
                let end = user.end(kind).unwrap();
                end.connect(&end, Path { reads_out, ..USUAL }, 0)
            };
            assert_eq!(
                [connect(most), connect(most + 1)],
                [Ok(()), Err(libc::EINVAL)]
            );
        }
    }
}

#[test]
fn a_read_beyond_the_responders_depth_fails() {
    let machine = Machine::new(UNEQUAL);
    for kinds in [RC, DC, XRC] {
        for (reads_out, third) in [(2, SUCCESS), (4, REM_INV_REQ_ERR)] {
            let pair = machine.pair(kinds, [Path { reads_out, ..USUAL }, USUAL]);
            (0..3).for_each(|_| pair.post(READ, 100));
            machine.sim.run();
            assert_eq!(
                pair.ends[0].statuses(),
                [SUCCESS, SUCCESS, third],
                "{kinds:?}"
            );
        }
    }
}

#[test]
fn only_a_long_message_shows_a_wrong_mtu() {
    let with_mtus = |mtus: [u32; 2]| mtus.map(|mtu| Path { mtu, ..USUAL });
    let machine = Machine::new(UNEQUAL);
    for kinds in [RC, UC, UD, DC, XRC] {
        let pair = machine.pair(kinds, with_mtus([4096; 2]));
        assert_eq!(
            [pair.send(1024), pair.send(1025)],
            [ARRIVES, lost(kinds)],
            "{kinds:?}"
        );
    }
    for kinds in [RC, DC, XRC] {
        assert_eq!(
            machine.pair(kinds, with_mtus([1024; 2])).send(5000),
            ARRIVES
        );
        let pair = machine.pair(kinds, with_mtus([1024, 512]));
        assert_eq!(
            [pair.send(512)[0], pair.send(513)[0]],
            [Some(SUCCESS), Some(REM_INV_REQ_ERR)]
        );
    }
}

#[test]
fn an_outage_is_survived_if_the_retries_outlast_it() {
    // Three retries, each after 4.3 s of virtual time.
    let path = Path {
        timeout: 20,
        retries: 3,
        ..USUAL
    };
    for kinds in [RC, DC, XRC] {
        for (fault, expected) in [("cut:1:12s", ARRIVES), ("cut:1:14s", lost(kinds))] {
            let machine = Machine::new(Profile::INFINIBAND);
            machine.sim.add_fault(fault.parse().unwrap());
            assert_eq!(
                machine.pair(kinds, [path; 2]).send(100),
                expected,
                "{kinds:?} {fault}"
            );
        }
    }
}

#[test]
fn dc_takes_its_settings_from_its_qps() {
    let machine = Machine::new(Profile::ROCE);
    let path = Path {
        timeout: 20,
        retries: 3,
        rnr_retries: 1,
        traffic_class: 104,
        ..USUAL
    };
    let pair = machine.pair(DC, [path; 2]);
    let [initiator, target] = &pair.ends;
    // The kernel shows no address of an initiator, and refuses to show retries of a target.
    let shown = initiator.query(true).unwrap();
    assert_eq!(
        [
            shown.timeout,
            shown.retries,
            shown.rnr_retries,
            shown.traffic_class
        ],
        [20, 3, 1, 0]
    );
    assert_eq!(
        machine
            .sim
            .qp_settings(initiator.number())
            .unwrap()
            .service_level,
        3
    );
    assert_eq!(target.query(false).unwrap().traffic_class, 104);
    assert_eq!(target.query(true), Err(libc::EINVAL));
    pair.post(SEND, 1);
    machine.sim.run();
    assert_eq!(initiator.poll(), Some(RNR_RETRY_EXC_ERR));
}

#[test]
fn ece_options_are_cut_to_what_a_roce_device_offers() {
    let wish = Path {
        ece: 0x1000_0006,
        ..USUAL
    };
    let machine = Machine::new(Profile::ROCE);
    let pair = machine.pair(RC, [wish, USUAL]);
    let [given, offered] = [0, 1].map(|side| pair.ends[side].query(true).unwrap().ece);
    assert_eq!([given, offered], [0x1000_0002, 0x3000_0002]);
    assert_eq!(
        machine.sim.qp_settings(pair.ends[0].number()).unwrap().ece,
        given
    );

    let machine = Machine::new(Profile::INFINIBAND);
    let end = machine.users[0].end(Kind::Rc).unwrap();
    assert_eq!(end.connect(&end, wish, 0), Err(libc::EOPNOTSUPP));
}
