//! Doorbell pages, and queues by the thousand.

use crate::user::*;
use ringbell_sim::Profile;

#[test]
fn without_write_combining_only_an_uncached_page_is_given() {
    for write_combining in [true, false] {
        let machine = Machine::new(Profile {
            write_combining,
            ..Profile::INFINIBAND
        });
        let user = &machine.users[0];
        let blueflame = write_combining.then_some(()).ok_or(libc::EOPNOTSUPP);
        assert_eq!(
            [user.alloc_register(true), user.alloc_register(false)],
            [blueflame, Ok(())]
        );
        assert_eq!(user.has_blueflame(), write_combining);
        assert_eq!(machine.pair(RC, [USUAL; 2]).send(100), [Some(SUCCESS); 2]);
    }
}

#[test]
fn contexts_share_the_doorbell_pages_and_return_them_on_closing() {
    for doorbell_pages in [
        Profile::INFINIBAND.doorbell_pages,
        Profile::FEW_DOORBELL_PAGES,
    ] {
        let machine = Machine::new(Profile {
            doorbell_pages,
            ..Profile::INFINIBAND
        });
        let greedy = User::open(machine.device.name()).unwrap();
        let registers = (0..4096)
            .take_while(|_| greedy.alloc_register(true).is_ok())
            .count();
        assert_eq!(registers as u32, 2 * (doorbell_pages - 2));
        assert_eq!(machine.users[0].alloc_register(true), Err(libc::ENOMEM));
        drop(greedy);
        assert_eq!(machine.sim.doorbell_pages_used(0), Ok(1));
        assert_eq!(machine.users[0].alloc_register(true), Ok(()));
    }
}

#[test]
fn four_thousand_connected_qps_work_as_others_come_and_go() {
    let machine = Machine::new(Profile::INFINIBAND);
    let (user, sim) = (&machine.users[0], &machine.sim);
    let memory = sim.host_memory(8).unwrap();
    let region = user.region(&memory, 0, RIGHTS).unwrap();
    let mut ends: Vec<_> = (0..4096).map(|_| user.end(Kind::Rc).unwrap()).collect();
    ends.iter()
        .for_each(|end| end.connect(end, USUAL, 0).unwrap());
    while !ends.is_empty() {
        assert_eq!(sim.run(), 0);
        ends.iter()
            .for_each(|end| end.post(WRITE, region.part(0, 4), region.part(4, 4)));
        assert_eq!(sim.run(), ends.len());
        assert!(ends.iter().all(|end| end.statuses() == [SUCCESS]));
        assert_eq!(user.dealloc_pd(), Err(libc::EBUSY));
        ends.drain(..ends.len().div_ceil(2))
            .for_each(|end| end.destroy().unwrap());
    }
    assert_eq!([region.deregister(), user.dealloc_pd()], [Ok(()); 2]);
}
