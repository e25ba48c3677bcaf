//! Measures the timed part of a round.

use super::valgrind;
use std::hint::black_box;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

pub enum Meter {
    Off,
    /// Adds up the time.
    Clock(Duration),
    /// Has callgrind count the instructions.
    Callgrind,
}

impl Meter {
    /// Measures `work`, which should be one call of an `#[inline(never)]` loop.
    #[inline(always)]
    pub fn measure<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let start = self.start();
        let result = work();
        self.stop(start);
        result
    }

    #[inline(never)]
    fn start(&self) -> Instant {
        // The first reading brings the clock's code into the cache.
        black_box(now());
        let start = now();
        if let Self::Callgrind = self {
            valgrind::toggle();
        }
        start
    }

    #[inline(never)]
    fn stop(&mut self, start: Instant) {
        if let Self::Callgrind = self {
            return valgrind::toggle();
        }
        let end = now();
        if let Self::Clock(total) = self {
            *total += end - start;
        }
    }

    /// Measures no work, which gives the meter's own cost.
    pub fn measure_nothing(&mut self) {
        self.measure(|| black_box(()));
    }

    pub fn elapsed(&self) -> Duration {
        match self {
            Self::Clock(total) => *total,
            _ => Duration::ZERO,
        }
    }
}

/// The time once all earlier stores are done, so that the work pays for them.
#[inline(never)]
fn now() -> Instant {
    fence(Ordering::SeqCst);
    Instant::now()
}

/// Makes the compiler forget what `value` holds, at no cost in instructions.
///
/// A real caller does other things between two batches or polls, so it cannot keep a queue's state
/// in registers. `black_box` would do the same, with a store that libmlx5 does not pay.
#[inline(always)]
pub fn forget_contents<T>(value: &mut T) {
    let pointer: *mut T = value;
    // SAFETY: no instruction is run.
    unsafe { std::arch::asm!("/* {} */", in(reg) pointer, options(nostack, preserves_flags)) }
}
