//! Many queues that are rung with shared barriers.

use ringbell::{Inline, SendQueue, ring_all};

use super::Step::{self, *};
use super::{COPY_STORE, doorbell, queue_on, steps, traced_rig};
use crate::rig::{Shape, ids};

fn count(steps: &[Step], wanted: Step) -> usize {
    steps.iter().filter(|&&step| step == wanted).count()
}

fn ring_nops<D: std::borrow::Borrow<ringbell::Doorbell>>(
    queues: &mut [SendQueue<'static, ringbell::RC, D>],
    requests: impl Fn(usize) -> u64,
) {
    ring_all(queues.iter_mut().enumerate().map(|(nth, queue)| {
        let mut batch = queue.batch();
        (0..requests(nth)).for_each(|_| batch.nop().signal(nth as u64).push().unwrap());
        batch
    }));
}

#[test]
fn queues_with_their_own_registers_share_both_barriers() {
    let rig = traced_rig(true);
    let mut cq = rig.cq(&Shape::DEFAULT);
    let mut queues = [(); 3].map(|()| rig.loopback(&mut cq, &Shape::DEFAULT).sq);
    ring_nops(&mut queues, |nth| [2, 0, 1][nth]);
    let records = [Barrier, Record(2), Barrier, Record(1), Flush, Store(0, 8)];
    assert_eq!(steps(), [&records[..], &doorbell(1, 0, 64)[3..]].concat());
    let mut done = ids(cq.run());
    done.sort();
    assert_eq!(done, [0, 0, 2]);

    ring_nops(&mut queues, |_| 0);
    assert_eq!(steps(), []);
}

#[test]
fn doorbells_of_one_register_are_flushed_apart() {
    for blueflame in [false, true] {
        let rig = traced_rig(blueflame);
        let mut cq = rig.cq(&Shape::DEFAULT);
        let registers = [(); 2].map(|()| rig.sim.alloc_register(blueflame).unwrap());
        let doorbells = registers.map(|register| rig.doorbell(register));
        let mut queues =
            [0, 1, 0, 0, 1].map(|nth| queue_on(&rig, &mut cq, registers[nth], &doorbells[nth]));
        ring_nops(&mut queues, |_| 2);
        let other = if blueflame { 256 } else { 0 };
        let [first, second] = [Store(0, 8), Store(other, 8)];
        let expected = [
            Flush, first, first, Flush, second, Flush, first, second, Flush,
        ];
        assert_eq!(steps()[10..], expected);
        assert_eq!(ids(cq.run()).len(), 10);
    }
}

#[test]
fn a_long_list_is_rung_sixteen_at_a_time() {
    let rig = traced_rig(true);
    let shape = Shape::with(|s| (s.qps, s.cq_entries) = (40, 8192));
    let mut cq = rig.cq(&shape);
    let mut queues = [(); 33].map(|()| rig.loopback(&mut cq, &shape).sq);
    ring_nops(&mut queues, |_| 1);
    assert_eq!(count(&steps(), Flush), 6);
    let mut done = ids(cq.run());
    done.sort();
    assert_eq!(done, Vec::from_iter(0..33));
}

#[test]
fn forgotten_requests_go_too_and_a_panic_strands_nothing() {
    let rig = traced_rig(true);
    let (mut cq, memory) = (rig.cq(&Shape::DEFAULT), rig.host(200));
    let [mut a, mut b] = [(); 2].map(|()| rig.loopback(&mut cq, &Shape::DEFAULT).sq);
    let mut forgotten = a.batch();
    let write = forgotten.write(Inline(&[7; 100]), memory.at(0));
    write.signal(1).push().unwrap();
    std::mem::forget(forgotten);

    let batches = [Some(a.batch()), None, Some(b.batch())].into_iter();
    let ring = std::panic::AssertUnwindSafe(|| ring_all(batches.map(Option::unwrap)));
    assert!(std::panic::catch_unwind(ring).is_err());
    assert_eq!(steps().len(), 4 + 3 * 64 / COPY_STORE);
    assert_eq!(
        (ids(cq.run()), memory.read(0, 100)),
        (vec![1], vec![7; 100])
    );
}
