//! What ends a kernel's QP.

use core::fmt;

use super::layout::awaited;
use crate::queue::cq::outcome::Failure;

/// What has ended a [`KernelQueuePair`](super::KernelQueuePair). It takes no more requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KernelError {
    /// A request failed. Its `id` is the number of WQEs before it, modulo 65,536.
    #[error("{0}")]
    Failed(Failure),
    /// A wait outlasted the QP's [`timeout`](super::KernelOptions::timeout).
    #[error("the QP's timeout passed in a wait for {0}")]
    TimedOut(Awaited),
    /// The host has [stopped](super::KernelQueuePair::stop) it.
    #[error("the host has stopped the QP")]
    Stopped,
}

/// What a thread was waiting for when its time ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Awaited {
    /// Room in the ring.
    Room,
    /// The threads that took their places in the ring before it.
    Turn,
    /// A request's completion.
    Completion,
    /// A peer's signal.
    Signal,
}

impl Awaited {
    pub(super) fn of_report(word: u32) -> Option<Self> {
        match word {
            awaited::ROOM => Some(Self::Room),
            awaited::TURN => Some(Self::Turn),
            awaited::COMPLETION => Some(Self::Completion),
            awaited::SIGNAL => Some(Self::Signal),
            _ => None,
        }
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Room => "room in the ring: the NIC has stalled, or needs a longer timeout for so much work",
            Self::Turn => "a turn to post: an earlier thread is itself waiting for room, or has died in its post",
            Self::Completion => "a completion: the NIC has stalled or been reset, or needs a longer timeout for so much work",
            Self::Signal => "a signal: the peer is late or gone, or has added less than was awaited",
        })
    }
}
