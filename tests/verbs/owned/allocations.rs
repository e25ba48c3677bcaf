//! Once they are set up, owned queues and pools leave the heap alone.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ringbell_sim::Profile;

use super::{holding, looped};
use crate::Rig;

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work, and the counter needs no memory.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller promises the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller promises the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn calls_in(work: impl FnOnce()) -> usize {
    let before = CALLS.get();
    work();
    CALLS.get() - before
}

#[test]
fn taking_posting_polling_and_dropping_allocate_nothing() {
    assert_eq!(calls_in(|| drop(std::hint::black_box(Box::new(1)))), 2);
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(16, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 8);
    let (mut calls, mut returned) = (0, 0);
    for len in 0..64 {
        calls += calls_in(|| {
            receives.batch().push(pool.take().unwrap(), 0).unwrap();
            let mut batch = qp.batch();
            let send = batch.send(holding(&mut pool, &[1; 64][..len]));
            let send = if len % 8 == 7 {
                send
            } else {
                send.unsignalled()
            };
            send.push().unwrap();
        });
        rig.nic.sim().run();
        calls += calls_in(|| returned += cq.poll(16, |_, buffer| assert!(buffer.is_some())));
    }
    assert_eq!((calls, returned), (0, 64 + 8));
}
