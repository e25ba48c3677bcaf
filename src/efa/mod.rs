//! The SRD rings of AWS EFA, from plain addresses and sizes. Like the core, they allocate nothing,
//! make no system call and cannot panic.
//!
//! SRD is reliable and keeps **no order**: requests run, land and complete in any order, and each
//! has an outcome of its own. A peer's refusal fails one request and leaves the QP working. So EFA
//! has its own queue types, which share the core's regions, slices and outcomes.
//!
//! ```
//! use ringbell::efa::{CompletionQueue, Destination, SendQueue};
//! use ringbell::{PostError, Region, RemoteRegion};
//!
//! fn upload(
//!     queue: &mut SendQueue,
//!     cq: &mut CompletionQueue,
//!     (weights, remote, peer): (&Region, &RemoteRegion, &Destination),
//! ) -> Result<(), PostError> {
//!     let mut batch = queue.batch();
//!     batch.write(weights.slice(0..4096)?, peer, remote.at(0)?).id(1).push()?;
//!     batch.write(weights.slice(4096..8192)?, peer, remote.at(4096)?).id(2).push()?;
//!     batch.ring();
//!
//!     while queue.outstanding() != 0 {
//!         cq.poll(16, |outcome| println!("{outcome:?}"));
//!     }
//!     Ok(())
//! }
//! ```
//!
//! Read `wqe.rs` and `cqe.rs` for the bytes, and `ledger.rs` for what poster and poller share. Then
//! follow a request through `request.rs`, `send.rs` and `poll.rs`.

pub(crate) mod cq;
pub(crate) mod cqe;
pub(crate) mod ledger;
pub(crate) mod mmio;
pub(crate) mod pages;
pub(crate) mod payload;
pub(crate) mod poll;
pub(crate) mod receive;
pub(crate) mod request;
pub(crate) mod send;
pub(crate) mod status;
pub(crate) mod wqe;

pub use cq::{CompletionQueue, CompletionRing};
pub use pages::Pages;
pub use payload::{Sink, Source};
pub use poll::NO_RECEIVE;
pub use receive::{ReceiveBatch, ReceiveQueue, ReceiveRing};
pub use request::{Destination, Request};
pub use send::{Batch, SendQueue, SendRing};
pub use status::Cause;
