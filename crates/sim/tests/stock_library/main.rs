//! The stock libibverbs and libmlx5, loaded into this process, on a sim that the test steps.

mod events;
mod memory;
mod paths;
mod resources;
mod user;

use ringbell_sim::Profile;
use ringbell_sim::verbs::Device;
use user::{REM_ACCESS_ERR, SUCCESS, User};

ringbell_sim::libc_hooks!();

const NO_COMPLETION: i32 = -1;

#[test]
fn a_write_runs_only_when_the_caller_steps() {
    for profile in [Profile::INFINIBAND, Profile::ROCE] {
        let device = Device::attach(profile).unwrap();
        let (sim, user) = (device.sim(), User::open(device.name()).unwrap());
        let (from, to) = (sim.host_memory(64).unwrap(), sim.device_memory(64).unwrap());
        from.write(0, b"payload");
        user.connect();
        user.write(&from, &to, 7);
        assert_eq!((user.poll(), to.read(0, 7)), (NO_COMPLETION, vec![0; 7]));
        assert_eq!(sim.run(), 1);
        assert_eq!((user.poll(), to.read(0, 7)), (SUCCESS, b"payload".to_vec()));
        assert_eq!(sim.violations(), []);
    }
}

#[test]
fn libmlx5_takes_an_injected_cqe() {
    let device = Device::attach(Profile::INFINIBAND).unwrap();
    let (sim, user) = (device.sim(), User::open(device.name()).unwrap());
    // The second QP has a user index other than 0.
    let (_, qpn) = (user.connect(), user.connect());
    let mut entry = [0; 64];
    entry[32..36].copy_from_slice(&sim.user_index(qpn).unwrap().to_be_bytes());
    (entry[55], entry[63]) = (0x13, 0xd0);
    sim.inject_cqe(sim.cqs_of(qpn).unwrap().0, &entry).unwrap();
    assert_eq!([user.poll(), user.poll()], [REM_ACCESS_ERR, NO_COMPLETION]);
}

#[test]
fn closing_the_device_destroys_what_was_left() {
    let device = Device::attach(Profile::INFINIBAND).unwrap();
    let user = User::open(device.name()).unwrap();
    let qpn = user.connect();
    assert!(device.sim().qp_state(qpn).is_ok());
    drop(user);
    assert!(device.sim().qp_state(qpn).is_err());
}

#[test]
fn registration_stops_at_the_memlock_limit() {
    let device = Device::attach(Profile::INFINIBAND).unwrap();
    device.set_memlock_limit(1 << 17);
    let user = User::open(device.name()).unwrap();
    let memory = device.sim().host_memory(1 << 16).unwrap();
    assert_eq!(
        [(); 3].map(|()| user.register(&memory).err()),
        [None, None, Some(libc::ENOMEM)]
    );
}

#[test]
fn a_foreign_device_opens_but_is_no_mlx5() {
    let (foreign, ours) = (
        Device::attach_foreign().unwrap(),
        Device::attach(Profile::ROCE).unwrap(),
    );
    assert_eq!(
        [&foreign, &ours].map(|device| User::open(device.name()).unwrap().is_mlx5()),
        [false, true]
    );
}

#[test]
fn a_dropped_device_leaves_the_list() {
    let device = Device::attach(Profile {
        devices: 2,
        ..Profile::INFINIBAND
    })
    .unwrap();
    let names = device.names().to_vec();
    let listed = || {
        names
            .iter()
            .filter(|name| User::open(name).is_some())
            .count()
    };
    assert_eq!(listed(), 2);
    drop(device);
    assert_eq!(listed(), 0);
}
