//! Faults that a test asks for.

use crate::error::{Result, require};
use crate::{Error, Status};
use std::{fmt, str::FromStr, time::Duration};

/// A fault in the handling of send-queue requests. Requests are counted from 1 over all QPs,
/// starting when the fault is added.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fault {
    /// `fail:N:STATUS`: one request completes in error without running.
    Fail {
        /// Which request.
        nth: u64,
        /// Its status.
        status: Status,
    },
    /// `flaky:N:STATUS`: each request fails with a chance of one in N, drawn from the seed.
    Flaky {
        /// The inverse of the chance.
        one_in: u64,
        /// The status of a failed request.
        status: Status,
    },
    /// `stall:N[:TIME]`: a request, and its QP behind it, waits.
    Stall {
        /// Which request.
        nth: u64,
        /// For how long; `None` lasts until [`Sim::resume`](crate::Sim::resume) or a flush.
        time: Option<Duration>,
    },
    /// `delay:TIME[:TIME]`: each request waits for a time drawn from the seed.
    Delay {
        /// The shortest wait.
        least: Duration,
        /// The longest wait.
        most: Duration,
    },
    /// `cut:N[:TIME]`: the link of a request's device goes down just before the request leaves.
    Cut {
        /// Which request.
        nth: u64,
        /// For how long; `None` lasts until [`Sim::set_link`](crate::Sim::set_link).
        time: Option<Duration>,
    },
    /// `move-gid:N`: [`Sim::move_gids`](crate::Sim::move_gids) for a request's device, just before
    /// the request leaves.
    MoveGid {
        /// Which request.
        nth: u64,
    },
    /// `reset:N`: [`Sim::reset_device`](crate::Sim::reset_device) for a request's device. The
    /// request never leaves.
    Reset {
        /// Which request.
        nth: u64,
    },
}

fn count(text: &str) -> Result<u64> {
    let number = text.parse().ok().filter(|&number| number > 0);
    number.ok_or_else(|| Error::invalid(format!("`{text}` is not a count of 1 or more")))
}

fn time(text: &str) -> Result<Duration> {
    const UNITS: [(&str, u64); 4] = [
        ("ns", 1),
        ("us", 1_000),
        ("ms", 1_000_000),
        ("s", 1_000_000_000),
    ];
    UNITS
        .iter()
        .find_map(|(unit, ns)| {
            text.strip_suffix(unit)?
                .parse::<u64>()
                .ok()?
                .checked_mul(*ns)
        })
        .map(Duration::from_nanos)
        .ok_or_else(|| Error::invalid(format!("`{text}` is not a time such as 50us, 20ms or 2s")))
}

impl FromStr for Fault {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.split(':').collect::<Vec<_>>()[..] {
            ["fail", nth, status] => Self::Fail {
                nth: count(nth)?,
                status: status.parse()?,
            },
            ["flaky", n, status] => Self::Flaky {
                one_in: count(n)?,
                status: status.parse()?,
            },
            ["stall", nth] => Self::Stall {
                nth: count(nth)?,
                time: None,
            },
            ["stall", nth, wait] => Self::Stall {
                nth: count(nth)?,
                time: Some(time(wait)?),
            },
            ["cut", nth] => Self::Cut {
                nth: count(nth)?,
                time: None,
            },
            ["cut", nth, wait] => Self::Cut {
                nth: count(nth)?,
                time: Some(time(wait)?),
            },
            ["move-gid", nth] => Self::MoveGid { nth: count(nth)? },
            ["reset", nth] => Self::Reset { nth: count(nth)? },
            ["delay", wait] => Self::Delay {
                least: time(wait)?,
                most: time(wait)?,
            },
            ["delay", from, to] => {
                let (least, most) = (time(from)?, time(to)?);
                require!(
                    least <= most,
                    "the shortest delay, {from}, is above the longest, {to}"
                );
                Self::Delay { least, most }
            }
            _ => {
                return Err(Error::invalid(format!(
                    "`{text}` is none of fail:N:STATUS, flaky:N:STATUS, stall:N[:TIME], \
                     delay:TIME[:TIME], cut:N[:TIME], move-gid:N and reset:N"
                )));
            }
        })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = |time: Option<Duration>| {
            time.map_or(String::new(), |time| format!(":{}ns", time.as_nanos()))
        };
        match *self {
            Self::Fail { nth, status } => write!(f, "fail:{nth}:{status}"),
            Self::Flaky { one_in, status } => write!(f, "flaky:{one_in}:{status}"),
            Self::Stall { nth, time } => write!(f, "stall:{nth}{}", suffix(time)),
            Self::Cut { nth, time } => write!(f, "cut:{nth}{}", suffix(time)),
            Self::MoveGid { nth } => write!(f, "move-gid:{nth}"),
            Self::Reset { nth } => write!(f, "reset:{nth}"),
            Self::Delay { least, most } => {
                write!(f, "delay{}{}", suffix(Some(least)), suffix(Some(most)))
            }
        }
    }
}

/// What the active faults do to one request. Times are nanoseconds; `u64::MAX` is for ever.
#[derive(Default)]
pub(crate) struct Effect {
    pub fail: Option<Status>,
    pub wait: u64,
    pub cut: Option<u64>,
    pub move_gids: bool,
    pub reset: bool,
}

struct Active {
    fault: Fault,
    only_qpn: Option<u32>,
    seen: u64,
}

/// The active faults. Its generator is its own, so that a seed picks the same requests however
/// they interleave with completions.
pub(crate) struct Schedule {
    active: Vec<Active>,
    random: fastrand::Rng,
}

impl Schedule {
    pub fn new(faults: &[Fault], seed: u64) -> Self {
        let mut schedule = Self {
            active: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
        };
        faults.iter().for_each(|&fault| schedule.add(fault, None));
        schedule
    }

    pub fn add(&mut self, fault: Fault, only_qpn: Option<u32>) {
        self.active.push(Active {
            fault,
            only_qpn,
            seen: 0,
        });
    }

    pub fn next_request(&mut self, qpn: u32) -> Effect {
        let ns = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let mut effect = Effect::default();
        for active in self
            .active
            .iter_mut()
            .filter(|a| a.only_qpn.is_none_or(|only| only == qpn))
        {
            active.seen += 1;
            match active.fault {
                Fault::Fail { nth, status } if nth == active.seen => effect.fail = Some(status),
                Fault::Flaky { one_in, status } if self.random.u64(..one_in.max(1)) == 0 => {
                    effect.fail = Some(status);
                }
                Fault::Stall { nth, time } if nth == active.seen => {
                    effect.wait = effect.wait.saturating_add(time.map_or(u64::MAX, ns));
                }
                Fault::Delay { least, most } => {
                    let wait = self.random.u64(ns(least)..=ns(most.max(least)));
                    effect.wait = effect.wait.saturating_add(wait);
                }
                Fault::Cut { nth, time } if nth == active.seen => {
                    effect.cut = Some(time.map_or(u64::MAX, ns));
                }
                Fault::MoveGid { nth } if nth == active.seen => effect.move_gids = true,
                Fault::Reset { nth } if nth == active.seen => effect.reset = true,
                _ => {}
            }
        }
        effect
    }
}
