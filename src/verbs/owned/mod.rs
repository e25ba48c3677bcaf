//! Zero-copy in safe code: a [`Buffer`] moves into a request, and comes back with its outcome.
//!
//! A request's id in the ledger is a `ticket` that names its buffer. Slice calls may choose any id, so
//! the queues here are types of their own, which wrap the usual ones and never give those out. Every id
//! on an [`OwnedCompletionQueue`] is then a ticket, and the core reports each exactly once.
//!
//! `pool`, `free_list` and `ticket` know nothing of any NIC's queues.

mod backlog;
mod batch;
mod completion;
mod create;
mod free_list;
mod handles;
mod leftovers;
pub(crate) mod pool;
mod queue_pair;
mod receive;
pub(crate) mod ticket;

// `backlog` and `free_list` take these from here, so that a test can swap in loom's.
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

pub use batch::{OwnedBatch, OwnedRequest};
pub use completion::OwnedCompletionQueue;
pub use create::OwnedBuilder;
pub(super) use handles::Inside;
pub use handles::{AsOwnedSrq, OwnedConnector, OwnedCqHandle, OwnedSrqHandle, QpHandle};
pub use pool::{Buffer, Pool, Refused};
pub use queue_pair::OwnedQueuePair;
pub use receive::{
    OwnedReceiveBatch, OwnedReceiveQueue, OwnedSharedReceiveBatch, OwnedSharedReceiveQueue,
};

#[cfg(doctest)]
#[doc = include_str!("misuse.md")]
mod misuse {}
