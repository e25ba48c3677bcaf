//! Asynchronous events, and the reset of a device.

use crate::user::*;
use ringbell_sim::Profile;

const CQ_ERR: usize = 0;
const QP_FATAL: usize = 1;
const QP_REQ_ERR: usize = 2;
const QP_ACCESS_ERR: usize = 3;
const DEVICE_FATAL: usize = 8;
const PORT_ACTIVE: usize = 9;
const PORT_ERR: usize = 10;
const SRQ_LIMIT_REACHED: usize = 15;
const LAST_WQE_REACHED: usize = 16;

#[test]
fn every_context_hears_of_its_port() {
    let machine = Machine::new(Profile::ROCE);
    let second = User::open(machine.device.name()).unwrap();
    machine.sim.set_link(0, false).unwrap();
    machine.sim.set_link(0, true).unwrap();
    assert_eq!(
        [machine.users[0].events(), second.events()],
        [[PORT_ERR, PORT_ACTIVE]; 2]
    );
}

#[test]
fn a_responder_hears_why_it_failed() {
    let machine = Machine::new(Profile::INFINIBAND);
    let pair = machine.pair(RC, [USUAL; 2]);
    pair.post(WRITE, 9000);
    machine.sim.run();
    machine
        .pair(
            RC,
            [
                USUAL,
                Path {
                    reads_in: 0,
                    ..USUAL
                },
            ],
        )
        .post(READ, 0);
    machine.sim.run();
    assert_eq!(machine.users[0].events(), [QP_ACCESS_ERR, QP_REQ_ERR]);
}

#[test]
fn an_overrun_kills_the_cq_and_even_its_idle_qps() {
    let machine = Machine::new(Profile::INFINIBAND);
    let (user, sim) = (&machine.users[0], &machine.sim);
    let pair = machine.pair(RC, [USUAL; 2]);
    let [sender, small] =
        [64, 1].map(|completions| user.end_with(Kind::Rc, false, completions).unwrap());
    sender.connect(&small, USUAL, 0).unwrap();
    small.connect(&sender, USUAL, 0).unwrap();
    let part = pair.regions[0].part(0, 100);
    (0..3).for_each(|_| small.receive(part));
    sim.run();
    (0..3).for_each(|_| sender.post(SEND, part, part));
    sim.run();
    assert_eq!(user.events(), [CQ_ERR, QP_FATAL]);
}

#[test]
fn an_srq_tells_of_its_limit_and_a_destroyed_qp_takes_its_events_along() {
    let machine = Machine::new(Profile::INFINIBAND);
    let (user, sim) = (&machine.users[0], &machine.sim);
    let pair = machine.pair(RC, [USUAL; 2]);
    let [kept, gone] = [(); 2].map(|()| user.end_with(Kind::Rc, true, 64).unwrap());
    kept.connect(&gone, USUAL, 0).unwrap();
    gone.connect(&kept, USUAL, 0).unwrap();
    let part = pair.regions[0].part(0, 100);
    kept.receive(part);
    kept.set_srq_limit(1);
    gone.post(SEND, part, part);
    sim.run();
    gone.fail().unwrap();
    sim.fail_qp(kept.number()).unwrap();
    gone.destroy().unwrap();
    assert_eq!(
        user.events(),
        [SRQ_LIMIT_REACHED, QP_FATAL, LAST_WQE_REACHED]
    );
}

#[test]
fn after_a_reset_nothing_completes_and_the_kernel_has_released_everything() {
    for by_fault in [false, true] {
        let machine = Machine::new(Profile {
            devices: 2,
            ..Profile::INFINIBAND
        });
        let (user, sim) = (&machine.users[0], &machine.sim);
        let pair = machine.pair(RC, [USUAL; 2]);
        sim.add_fault(
            if by_fault { "reset:2" } else { "stall:2" }
                .parse()
                .unwrap(),
        );
        (0..3).for_each(|_| pair.post(WRITE, 8));
        sim.run();
        if !by_fault {
            sim.reset_device(0).unwrap();
        }
        assert_eq!(
            [user.events(), machine.users[1].events()],
            [vec![DEVICE_FATAL], vec![]]
        );
        let [ours, theirs] = &pair.ends;
        assert_eq!(ours.fail(), Err(libc::EIO));
        assert_eq!(sim.doorbell_pages_used(0), Ok(0));
        theirs.post(
            WRITE,
            pair.regions[1].part(0, 8),
            pair.regions[0].part(0, 8),
        );
        theirs.post(
            WRITE,
            pair.regions[1].part(0, 8),
            pair.regions[0].part(0, 8),
        );
        sim.run();
        assert_eq!(ours.statuses(), [SUCCESS]);
        assert_eq!(theirs.statuses(), [RETRY_EXC_ERR, WR_FLUSH_ERR]);
        let refused = [
            ours.query(true).err(),
            user.end(Kind::Rc).err(),
            user.limits().err(),
        ];
        assert_eq!(refused, [Some(libc::EIO); 3]);

        let [ours, _] = pair.ends;
        assert_eq!(
            [
                ours.destroy(),
                pair.regions[0].deregister(),
                user.dealloc_pd()
            ],
            [Err(libc::EIO); 3]
        );
        assert!(
            User::open(machine.device.name())
                .unwrap()
                .end(Kind::Rc)
                .is_ok()
        );
    }
}
