//! An RDMA datapath for mlx5 (NVIDIA ConnectX) adapters: it writes work requests, rings doorbells
//! and reads completions. It allocates nothing, makes no system call and cannot panic. It never
//! sleeps, and spins in only two places: to ring a [shared register](Doorbell::plain), and where
//! more than 16 threads copy [payloads out of CQEs](RegionTable) at once.
//!
//! ```
//! use ringbell::{CompletionQueue, Inline, PostError, RC, Region, RemoteRegion, SendQueue};
//!
//! fn upload(
//!     queue: &mut SendQueue<RC>,
//!     cq: &mut CompletionQueue,
//!     weights: &Region,
//!     remote: &RemoteRegion,
//! ) -> Result<(), PostError> {
//!     let mut batch = queue.batch();
//!     batch.write(weights.slice(0..4096)?, remote.at(0)?).push()?;
//!     batch.send(Inline(b"done")).signal(7).push()?;
//!     batch.ring(); // one doorbell for both
//!
//!     while cq.poll(16, |outcome| println!("{outcome:?}")) == 0 {}
//!     Ok(())
//! }
//! ```
//!
//! **To use a device, turn on the `verbs` feature and import from the `verbs` module**, which opens
//! it and creates and connects queues in safe code. The queues and regions at this level are for
//! rings that you set up yourself, from plain addresses and sizes: see [`CompletionQueue::attach`].
#![no_std]
#![deny(unsafe_code)]

#[cfg(any(test, feature = "verbs"))]
extern crate std;

#[allow(unsafe_code)]
mod arch;
#[cfg(feature = "capi")]
#[allow(unsafe_code)]
mod capi;
mod clock;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
pub mod cuda;
mod error;
#[cfg(feature = "ibv-compat")]
#[allow(unsafe_code)]
#[doc(hidden)]
pub mod ibv_compat;
mod mlx5;
mod more;
#[allow(unsafe_code)]
mod queue;
#[allow(unsafe_code)]
mod region;
mod storage;
#[cfg(feature = "verbs")]
#[allow(unsafe_code)]
pub mod verbs;

pub use arch::Simd;
#[cfg(feature = "trace")]
#[doc(hidden)]
pub use arch::trace;
pub use clock::{Clock, Cycles};
pub use error::{AttachError, PostError};
pub use mlx5::cqe::Operation;
pub use mlx5::syndrome::Status;
#[cfg(feature = "ethernet")]
pub use queue::completion::frames::{Frame, FrameQueue, FrameRing};
pub use queue::completion::{
    BadEntry, Capacity, Completion, CompletionError, CompletionQueue, CompletionRing, Defect,
    Failure, Origin, Outcome, Syndromes, Undelivered, Wake,
};
pub use queue::doorbell::Doorbell;
pub use queue::payload::{Inline, InlineGather, Sink, Source};
pub use queue::receive::{ReceiveBatch, ReceiveQueue, ReceiveRing};
#[cfg(feature = "dc")]
pub use queue::send::dc::{DC, DcDestination};
#[cfg(feature = "ethernet")]
pub use queue::send::ethernet::{Ethernet, FRAME_HEADER};
#[cfg(any(feature = "dc", feature = "xrc"))]
pub use queue::send::routed::{Addressed, Routed};
#[cfg(feature = "xrc")]
pub use queue::send::xrc::{XRC, XrcDestination};
pub use queue::send::{
    AtomicOrder, Batch, Destination, PageImmediate, PageList, Pages, Request, SendQueue, SendRing,
    Signalling, Transfer, op, ring_all,
};
pub use queue::shared::{SharedReceiveBatch, SharedReceiveQueue, SharedReceiveRing};
pub use queue::transport::{BindsWindows, Connected, RC, Transport, UC, UD};
pub use region::{
    Access, Binding, DeviceMemory, HostMemory, LocalKey, Region, RegionTable, Registration,
    RemoteAddress, RemoteKey, RemoteRegion, Slice, Window, WindowType,
};
pub use storage::Storage;

/// The bytes at the start of a received datagram's buffer, which are kept for a routing header.
pub const DATAGRAM_HEADER: usize = 40;

/// Compiles the Rust samples of the manual.
#[cfg(all(doctest, feature = "verbs"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/datapath.md")]
#[doc = include_str!("../docs/verbs.md")]
mod manual {}

#[cfg(all(doctest, feature = "cuda", feature = "dc", feature = "xrc"))]
#[doc = include_str!("../docs/transports.md")]
#[doc = include_str!("../docs/gpu.md")]
mod manual_of_features {}
