//! Send, receive, shared receive and completion rings, for RC, UC and UD.
//!
//! Each work queue has a poster, which is its handle, and a poller, which is the completion queue
//! it is attached to. They share only the queue's [`ledger`].

pub(crate) mod cq;
pub(crate) mod doorbell;
pub(crate) mod geometry;
pub(crate) mod ledger;
pub(crate) mod payload;
pub(crate) mod relay;
pub(crate) mod rq;
pub(crate) mod send;
pub(crate) mod srq;
pub(crate) mod transport;

use core::sync::atomic::{AtomicU32, AtomicU64};
