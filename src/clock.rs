//! Turning the timestamps of completions into nanoseconds.

/// The clock behind one queue's timestamps. A CQE does not say which kind it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clock {
    /// The device keeps the time of day.
    RealTime,
    /// The device counts cycles, and the kernel knows what time one count was.
    FreeRunning(Cycles),
}

/// How a device's cycles map to time: the fields of `mlx5dv_clock_info`.
///
/// It is good for stamps within a few seconds of when it was read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cycles {
    /// The time at `last_cycles`.
    pub nanoseconds: u64,
    /// A recent count.
    pub last_cycles: u64,
    /// The part of a nanosecond after `nanoseconds`, in units of 2^-`shift`.
    pub fraction: u64,
    /// The length of a cycle, in the same units.
    pub multiplier: u32,
    /// Below 64.
    pub shift: u32,
    /// The bits that the counter has.
    pub mask: u64,
}

impl Clock {
    /// The time of a [`Completion::timestamp`](crate::Completion::timestamp), from the Unix epoch.
    #[inline]
    pub fn nanoseconds(&self, timestamp: u64) -> u64 {
        let Self::FreeRunning(clock) = self else {
            return (timestamp >> 32) * 1_000_000_000 + (timestamp & 0xffff_ffff);
        };
        let scaled = |cycles: u64| u128::from(cycles & clock.mask) * u128::from(clock.multiplier);
        let whole = |scaled: u128| (scaled >> (clock.shift & 63)) as u64;
        let (ahead, fraction) = (
            timestamp.wrapping_sub(clock.last_cycles),
            clock.fraction.into(),
        );
        if ahead & clock.mask <= clock.mask / 2 {
            return (clock.nanoseconds).wrapping_add(whole(scaled(ahead) + fraction));
        }
        let behind = scaled(ahead.wrapping_neg()).saturating_sub(fraction);
        clock.nanoseconds.wrapping_sub(whole(behind))
    }
}
