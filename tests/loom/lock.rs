//! The lock of `ibv_compat`.

#[allow(dead_code)]
#[path = "../../src/ibv_compat/lock.rs"]
mod real;

/// What the lock is built from.
mod spinning {
    pub use loom::sync::atomic::AtomicBool;
    pub use loom::thread::yield_now;

    pub const SPINS: u32 = 1;
}

use loom::cell::UnsafeCell;
use real::Lock;
use std::sync::Arc;

struct Counter(Lock, UnsafeCell<u32>);

// SAFETY: that is what the tests ask loom.
unsafe impl Sync for Counter {}

fn count_on_two_threads(needed: bool) {
    loom::model(move || {
        let counter = Arc::new(Counter(Lock::new(needed), UnsafeCell::new(0)));
        // SAFETY: loom fails the test before an access that races.
        let bump = |count: *mut u32| unsafe { count.replace(*count + 1) };
        let add = move |it: &Counter| it.0.hold(|| it.1.with_mut(bump));
        let theirs = counter.clone();
        let other = loom::thread::spawn(move || add(&theirs));
        assert_eq!(add(&counter) + other.join().unwrap(), 1);
    });
}

#[test]
fn the_lock_orders_and_excludes() {
    count_on_two_threads(true);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_it_the_same_work_races() {
    count_on_two_threads(false);
}
