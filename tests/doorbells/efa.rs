//! An EFA's barriers: one before a batch's first WQE, one before its doorbell, and none after.

#[path = "../efa/device.rs"]
#[allow(dead_code)]
mod device;

use std::cell::RefCell;

use device::{CqRing, PEER, WorkRing, region, storage};
use ringbell::efa::{ReceiveRing, SendRing};
use ringbell::trace::{self, Event};

use crate::Step::{self, *};

thread_local! {
    static STEPS: RefCell<Option<Vec<Step>>> = const { RefCell::new(None) };
}

/// Takes the event, if this thread is in [`steps_of`]. A store has its whole address.
pub fn record(event: Event<'_>) -> bool {
    let step = match event {
        Event::StoreBarrier => Barrier,
        Event::Flush => Flush,
        Event::Record { word, .. } => Record(word),
        Event::Register { address, bytes } => Store(address, bytes.len()),
        _ => return false,
    };
    STEPS.with_borrow_mut(|steps| steps.as_mut().map(|steps| steps.push(step)).is_some())
}

fn steps_of(work: impl FnOnce()) -> Vec<Step> {
    trace::set_hook(crate::hook);
    STEPS.set(Some(Vec::new()));
    work();
    STEPS.take().unwrap()
}

/// The stores of one WQE at this place in the ring: upwards, and as wide as libefa's.
fn wqe(bytes: usize, place: usize) -> Vec<(usize, usize)> {
    let width = if cfg!(target_arch = "aarch64") { 64 } else { 8 };
    let stores = (place * bytes..(place + 1) * bytes).step_by(width);
    stores.map(|offset| (offset, width)).collect()
}

/// libfabric before 2.4.0 had the first barrier after the doorbell, which was slow on Arm. rdma-core
/// before 61 lost it together with the lock.
#[test]
fn each_doorbell_of_a_long_batch_has_a_barrier_on_both_sides_of_its_wqes() {
    for bytes in [64, 128] {
        let (cq_ring, ring) = (CqRing::new(64), WorkRing::new(7, 8, bytes as u32));
        let (mut lines, region) = (storage(SendRing::lines(8)), region());
        let description = SendRing {
            max_batch: 2,
            ..ring.for_sends()
        };
        // SAFETY: the ring is new, and outlives the queue.
        let mut queue = unsafe { cq_ring.attach().attach_send(&description, &mut lines) }.unwrap();
        let steps = steps_of(|| {
            let mut batch = queue.batch();
            (0..3).for_each(|_| {
                batch
                    .send(region.slice(..8).unwrap(), &PEER)
                    .push()
                    .unwrap()
            });
        });

        let stores = |places: std::ops::Range<usize>| -> Vec<Step> {
            let stores = places.flat_map(|place| wqe(bytes, place));
            (stores.map(|(offset, width)| Store(ring.ring.at::<u8>().addr() + offset, width)))
                .collect()
        };
        let bell = [Flush, Store(ring.doorbell.at::<u8>().addr(), 4)];
        assert_eq!(
            steps,
            [
                &[Flush][..],
                &stores(0..2),
                &bell,
                &[Flush],
                &stores(2..3),
                &bell
            ]
            .concat()
        );
    }
}

#[test]
fn receives_are_published_after_a_barrier() {
    let (cq_ring, ring) = (CqRing::new(64), WorkRing::new(7, 8, 16));
    let (mut lines, region) = (storage(ReceiveRing::lines(4)), region());
    // SAFETY: the ring is new, and outlives the queue.
    let mut queue = unsafe {
        cq_ring
            .attach()
            .attach_receive(&ring.for_receives(2), &mut lines)
    }
    .unwrap();
    let steps = steps_of(|| {
        queue
            .batch()
            .push(&[region.slice(..8).unwrap(); 2], 1)
            .unwrap()
    });
    assert_eq!(steps, [Barrier, Record(2)]);
}
