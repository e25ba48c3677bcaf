//! The device's time, in nanoseconds.

use std::time::{Duration, Instant, SystemTime};

/// A stepped device has virtual time, which jumps to the next timer; under a thread time is real.
pub(crate) struct Clock {
    base: u64,
    real_since: Option<Instant>,
    /// The Unix time at which the clock read 0.
    pub epoch: Duration,
}

impl Clock {
    pub fn new() -> Self {
        let epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            base: 0,
            real_since: None,
            epoch,
        }
    }

    pub fn now(&self) -> u64 {
        self.base.saturating_add(
            self.real_since
                .map_or(0, |since| since.elapsed().as_nanos() as u64),
        )
    }

    pub fn is_real(&self) -> bool {
        self.real_since.is_some()
    }

    pub fn set_real(&mut self, real: bool) {
        self.base = self.now();
        self.real_since = real.then(Instant::now);
    }

    pub fn jump_to(&mut self, time: u64) {
        self.base = self.base.max(time);
    }

    /// A CQE's timestamp: cycles of a 1 GHz counter, or Unix seconds above nanoseconds.
    pub fn stamp(&mut self, real_time: bool) -> u64 {
        // No two completions share a stamp, even in virtual time.
        self.base = self.base.saturating_add(u64::from(!self.is_real()));
        if !real_time {
            return self.now();
        }
        let time = self.epoch + Duration::from_nanos(self.now());
        time.as_secs() << 32 | u64::from(time.subsec_nanos())
    }
}
