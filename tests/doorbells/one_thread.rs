//! Doorbells that stay on one thread, whose copies have no fence after them.

use ringbell::{Inline, ring_all};
use ringbell_sim::Rule;

use super::Step::{self, *};
use super::{doorbell, follow, queue_on, steps, traced_link, traced_rig};
use crate::rig::{Link, Shape, ids, pattern};

fn one_thread_link() -> Link {
    let link = traced_link(true, 0);
    // SAFETY: the tests clear it before another thread rings, or ring only the sim's memory.
    unsafe { link.a.sq.doorbell().set_one_thread(true) };
    assert_eq!(steps(), [Flush]);
    link
}

fn unfenced(index: u32, offset: usize, bytes: usize) -> Vec<Step> {
    let mut steps = doorbell(index, offset, bytes);
    assert_eq!(steps.pop(), Some(Flush));
    steps
}

#[test]
fn a_copy_has_one_fence_and_eight_bytes_still_have_two() {
    let (mut link, mut index) = (one_thread_link(), 0);
    for (nth, (len, blocks)) in [(8, 1), (92, 2), (220, 4), (221, 5)]
        .into_iter()
        .enumerate()
    {
        let (data, half) = (pattern(nth..nth + len), nth % 2 * 256);
        (link.a).post(|b| b.write(Inline(&data), link.remote.at(0)).signal(1).push());
        index += blocks;
        let expected = match blocks {
            ..=4 => unfenced(index, half, blocks as usize * 64),
            _ => doorbell(index, half, 8),
        };
        assert_eq!(steps(), expected);
        assert_eq!(ids(link.a_cq.run()), [1]);
        assert_eq!(link.remote.read(0, len), data);
    }
    (link.a).post(|b| (0..2).try_for_each(|id| b.nop().signal(id).push()));
    assert_eq!(steps(), doorbell(index + 2, 0, 8));
    assert_eq!(ids(link.a_cq.run()), [0, 1]);
}

#[test]
fn copies_in_a_row_are_kept_apart_by_the_fence_before_each() {
    let mut link = one_thread_link();
    for id in 0..5 {
        link.a.post(|b| b.nop().signal(id).push());
        assert_eq!(steps(), unfenced(id as u32 + 1, id as usize % 2 * 256, 64));
    }
    assert_eq!(ids(link.a_cq.run()), [0, 1, 2, 3, 4]);
}

#[test]
fn another_thread_may_ring_only_once_the_doorbell_has_been_handed_over() {
    for hands_over in [true, false] {
        let mut link = one_thread_link();
        link.a.post(|b| b.nop().signal(1).push());
        if hands_over {
            // SAFETY: this promises nothing.
            unsafe { link.a.sq.doorbell().set_one_thread(false) };
        }
        let (queue, sim) = (&mut link.a.sq, &link.rig.sim);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                follow(sim);
                queue.batch().nop().signal(2).push().unwrap();
                assert_eq!(steps() == doorbell(2, 256, 64), hands_over);
            });
        });
        let broken: Vec<_> = sim.take_violations().iter().map(|it| it.rule).collect();
        let expected = (!hands_over).then_some(Rule::WriteCombining);
        assert_eq!(broken, expected.as_slice());
        assert_eq!(ids(link.a_cq.run()), [1, 2]);
    }
}

#[test]
fn ringing_together_takes_one_fence_for_each_copy() {
    let rig = traced_rig(true);
    let mut cq = rig.cq(&Shape::DEFAULT);
    let register = rig.sim.alloc_register(true).unwrap();
    let shared = rig.doorbell(register);
    // SAFETY: the test has one thread.
    unsafe { shared.set_one_thread(true) };
    let mut queues = [(); 3].map(|()| queue_on(&rig, &mut cq, register, &shared));
    for (requests, fences) in [(1, 3), (2, 4)] {
        steps();
        ring_all(queues.iter_mut().map(|queue| {
            let mut batch = queue.batch();
            (0..requests).for_each(|_| batch.nop().signal(1).push().unwrap());
            batch
        }));
        assert_eq!(steps().iter().filter(|&&it| it == Flush).count(), fences);
        assert_eq!(ids(cq.run()).len(), 3 * requests);
    }
}
