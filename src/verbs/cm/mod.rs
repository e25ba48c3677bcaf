//! Connecting RC QPs by IP address and port, through the kernel's connection manager (rdma_cm).
//!
//! The peer may be any rdma_cm program. librdmacm is loaded at the first use.
//!
//! ```no_run
//! use ringbell::verbs::cm::Connection;
//! use ringbell::verbs::{Device, RC};
//! use std::time::Duration;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let patience = Duration::from_secs(10);
//! let mut connection = Connection::resolve("storage:7471", patience)?;
//! let device = Device::open_with(&connection.device_options()?)?;
//! let mut cq = device.completion_queue(256)?;
//! let (mut qp, receives) = device.queue_pair::<RC>().create(&mut cq)?;
//! connection.connect(&mut qp, b"hello", patience)?;
//! println!("the server says {:?}", connection.private_data());
//! # Ok(())
//! # }
//! ```
//!
//! # Without blocking
//!
//! | Blocking | In steps |
//! |---|---|
//! | [`Connection::resolve`] | [`start_resolve`](Connection::start_resolve), then [`wait_route`](Connection::wait_route) |
//! | [`Connection::connect`] | [`start_connect`](Connection::start_connect), then [`wait_established`](Connection::wait_established) |
//! | [`Connection::accept`] | [`start_accept`](Connection::start_accept), then `wait_established` |
//!
//! Each `wait_` call takes a timeout, which may be zero. Once it has said "not yet", the descriptor
//! of its [`Listener`] or [`Connection`] becomes readable when it is worth calling again. So
//! edge-triggered loops, such as tokio's `AsyncFd`, suit it.

mod connection;
mod handshake;
mod id;
mod listener;
mod qp;
mod route;

pub use super::connect_error::ConnectError;
pub use connection::Connection;
pub use listener::Listener;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rdma_cm.md")]
struct Manual;
