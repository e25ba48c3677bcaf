//! Asking a device only for the timestamps that it has. Firmware refuses any other kind, and gives
//! only a number for the cause.

use super::{Device, Error, sys};
use crate::clock::{Clock, Cycles};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timestamps {
    RealTime,
    FreeRunning,
}

impl Timestamps {
    pub fn of(device: &Device) -> Result<Self, Error> {
        device.direct("a timestamp")?;
        if device.mlx5_attributes(0)?.flags & u64::from(sys::MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS) != 0
        {
            return Ok(Self::RealTime);
        }
        Self::FreeRunning.clock(device).map(|_| Self::FreeRunning)
    }

    /// libmlx5 asks for real time only if the first of these comes without the second.
    pub fn completion_flags(self) -> u64 {
        match self {
            Self::RealTime => sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK.into(),
            Self::FreeRunning => sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.into(),
        }
    }

    pub fn clock(self, device: &Device) -> Result<Clock, Error> {
        if self == Self::RealTime {
            return Ok(Clock::RealTime);
        }
        let direct = device.direct("a timestamp")?;
        let (context, mut info) = (&device.0, sys::mlx5dv_clock_info::default());
        // SAFETY: the context is open, and `info` is writable.
        let read = |_| unsafe { direct.mlx5dv_get_clock_info(context.handle.raw(), &mut info) };
        // It is busy while the kernel updates it.
        if (0..1000).map(read).find(|code| *code != libc::EBUSY) != Some(0) {
            return Err(Error::Unsupported(
                "a clock that this kernel lets programs read",
            ));
        }
        Ok(Clock::FreeRunning(Cycles {
            nanoseconds: info.nsec,
            last_cycles: info.last_cycles,
            fraction: info.frac,
            multiplier: info.mult,
            shift: info.shift,
            mask: info.mask,
        }))
    }
}
