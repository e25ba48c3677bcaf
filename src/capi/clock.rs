//! Timestamps.

use core::mem::MaybeUninit;

use super::boundary::{call, non_null};
use super::result::ringbell_result;
use crate::clock::{Clock, Cycles};

/// The clock behind one queue's timestamps: the fields of `mlx5dv_clock_info`, or all zeros if the
/// device keeps the time of day. The former are good within a few seconds of when they were read.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_clock {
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

/// The two structs have the same fields.
macro_rules! convert {
    ($from:expr => $to:ident) => {{
        let from = $from;
        $to {
            nanoseconds: from.nanoseconds,
            last_cycles: from.last_cycles,
            fraction: from.fraction,
            multiplier: from.multiplier,
            shift: from.shift,
            mask: from.mask,
        }
    }};
}

impl From<Clock> for ringbell_clock {
    fn from(clock: Clock) -> Self {
        convert!(match clock {
            Clock::RealTime => Cycles::default(),
            Clock::FreeRunning(cycles) => cycles,
        } => Self)
    }
}

/// The time of a completion's or a frame's `timestamp`, in nanoseconds from the Unix epoch.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_clock_nanoseconds(
    clock: Option<&ringbell_clock>,
    timestamp: u64,
    nanoseconds: Option<&mut MaybeUninit<u64>>,
) -> ringbell_result {
    call(|| {
        let clock = match non_null(clock)? {
            clock if clock.mask == 0 => Clock::RealTime,
            clock => Clock::FreeRunning(convert!(clock => Cycles)),
        };
        non_null(nanoseconds)?.write(clock.nanoseconds(timestamp));
        Ok(())
    })
}
