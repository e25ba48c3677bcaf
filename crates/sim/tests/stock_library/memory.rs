//! Keys, iovas, rights and windows.

use crate::user::*;
use ringbell_sim::Profile;
use std::os::fd::AsRawFd;

const FAR: u64 = 0xfedc_0000_0000_0000;
const MW_BIND: u32 = 16;
const RELAXED_ORDERING: u32 = 1 << 20;

/// The status of a WRITE of one byte.
fn write(machine: &Machine, pair: &Pair<'_>, to: Part) -> Option<i32> {
    pair.ends[0].post(WRITE, pair.regions[0].part(0, 1), to);
    machine.sim.run();
    pair.ends[0].poll()
}

#[test]
fn a_released_key_opens_the_next_region_unless_the_iova_differs() {
    for (iova, status) in [(FAR, SUCCESS), (FAR + 4096, REM_ACCESS_ERR)] {
        let machine = Machine::new(Profile::INFINIBAND);
        let (pair, user) = (machine.pair(RC, [USUAL; 2]), &machine.users[0]);
        let memory = machine.sim.host_memory(4096).unwrap();
        memory.write(0, &[1]);
        let old = user.region(&memory, FAR, RIGHTS).unwrap();
        old.deregister().unwrap();
        assert_eq!(user.region(&memory, iova, RIGHTS).unwrap().key, old.key);
        assert_eq!(write(&machine, &pair, old.part(0, 1)), Some(status));
        assert_eq!(memory.read(0, 1), [u8::from(status != SUCCESS)]);
    }
}

#[test]
fn every_kind_of_memory_takes_a_far_iova_with_its_own_page_offset() {
    let machine = Machine::new(Profile::INFINIBAND);
    let (pair, user, sim) = (
        machine.pair(RC, [USUAL; 2]),
        &machine.users[0],
        &machine.sim,
    );
    let [host, peer, exported] = [
        sim.host_memory(1 << 16),
        sim.device_memory(1 << 16),
        sim.device_memory(1 << 16),
    ]
    .map(Result::unwrap);
    let dma_buf = sim.export_dma_buf(exported.address(), 1 << 16).unwrap();
    for (memory, fd, start) in [
        (&host, -1, host.address()),
        (&peer, -1, peer.address()),
        (&exported, dma_buf.as_raw_fd(), 0),
    ] {
        let register = |iova| user.region_on(fd, start + 24, 100, iova, RIGHTS | RELAXED_ORDERING);
        assert_eq!(register(FAR).err(), Some(libc::EINVAL));
        let region = register(FAR + 24).unwrap();
        assert_eq!(sim.access_flags(region.key), Ok(RIGHTS | RELAXED_ORDERING));

        memory.write(0, &[1; 40]);
        assert_eq!(write(&machine, &pair, region.part(2, 1)), Some(SUCCESS));
        let key = pair.ends[1].bind(&user.window(), &region, region.part(4, 8), false);
        sim.run();
        assert_eq!(
            write(
                &machine,
                &pair,
                Part {
                    key,
                    ..region.part(5, 1)
                }
            ),
            Some(SUCCESS)
        );
        assert_eq!(memory.read(24, 7), [1, 1, 0, 1, 1, 0, 1]);
    }
    assert_eq!(sim.violations(), []);
    let bindable = user.region_on(dma_buf.as_raw_fd(), 0, 100, FAR, RIGHTS | MW_BIND);
    assert_eq!(bindable.err(), Some(libc::EINVAL));
}

#[test]
fn a_region_stays_while_a_window_is_bound_to_it() {
    let machine = Machine::new(Profile::INFINIBAND);
    let (pair, window) = (machine.pair(RC, [USUAL; 2]), machine.users[0].window());
    let region = &pair.regions[1];
    pair.ends[1].bind(&window, region, region.part(0, 8), false);
    machine.sim.run();
    assert_eq!(region.deregister(), Err(libc::EBUSY));
    window.dealloc();
    assert_eq!(region.deregister(), Ok(()));
}

#[test]
fn an_old_windows_key_opens_the_next_one_if_both_start_at_zero() {
    for (zero_based, status) in [(true, SUCCESS), (false, REM_ACCESS_ERR)] {
        let machine = Machine::new(Profile::INFINIBAND);
        let pair = machine.pair(RC, [USUAL; 2]);
        let region = &pair.regions[1];
        let bind = |offset| {
            let window = machine.users[0].window();
            let key = pair.ends[1].bind(&window, region, region.part(offset, 8), zero_based);
            machine.sim.run();
            (window, key)
        };
        let (old, key) = bind(0);
        old.dealloc();
        assert_eq!(bind(64).1, key);
        let address = if zero_based {
            0
        } else {
            region.part(0, 1).address
        };
        assert_eq!(
            write(
                &machine,
                &pair,
                Part {
                    address,
                    length: 1,
                    key
                }
            ),
            Some(status)
        );
    }
}

#[test]
fn the_null_key_reads_as_zeros_and_swallows_writes_at_either_end() {
    let machine = Machine::new(Profile::INFINIBAND);
    let (pair, user) = (machine.pair(RC, [USUAL; 2]), &machine.users[0]);
    let memory = machine.sim.host_memory(400).unwrap();
    memory.write(0, &[1; 400]);
    let (region, null) = (
        user.region(&memory, FAR, RIGHTS).unwrap(),
        user.null_region().part(0x1234, 100),
    );
    pair.ends[0].post(WRITE, null, region.part(0, 100));
    pair.ends[0].post(WRITE, region.part(100, 100), null);
    pair.ends[0].post(READ, null, region.part(200, 100));
    pair.ends[0].post(READ, region.part(300, 100), null);
    machine.sim.run();
    assert_eq!(pair.ends[0].statuses(), [SUCCESS; 4]);
    assert_eq!(
        memory.read(0, 400),
        [[0; 100], [1; 100], [1; 100], [0; 100]].concat()
    );
}

#[test]
fn a_request_that_was_rung_for_runs_before_its_region_goes() {
    for write_combining in [true, false] {
        let machine = Machine::new(Profile {
            write_combining,
            ..Profile::INFINIBAND
        });
        let (pair, _nic) = (machine.pair(RC, [USUAL; 2]), machine.sim.spawn());
        let memory = machine.sim.host_memory(100).unwrap();
        for _ in 0..50 {
            let region = machine.users[0].region(&memory, FAR, RIGHTS).unwrap();
            pair.ends[0].post(WRITE, region.part(0, 100), pair.regions[1].part(0, 100));
            region.deregister().unwrap();
            assert_eq!(pair.ends[0].statuses(), [SUCCESS]);
        }
    }
}
