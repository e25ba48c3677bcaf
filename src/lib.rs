//! An RDMA datapath for NVIDIA ConnectX (mlx5), AWS EFA and, through its provider, any other verbs
//! device: it writes work requests, rings doorbells and reads completions.
//!
//! Its core allocates nothing, makes no system call and cannot panic. It never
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
//!
//! # From verbs
//!
//! Search these pages for a name from verbs, such as `ibv_post_send`, `sge` or `lkey`, to find ours.
//! `docs/hardware.md` has the glossary, and draws the rings byte by byte.
//!
//! # The layers
//!
//! Each imports only from those above it in this table. The first four are the core, which is all
//! that RC, UC and UD run on.
//!
//! | In `src` | Job |
//! |---|---|
//! | `arch` | Barriers, register stores and CPU detection |
//! | `mlx5` | Every byte layout, under rdma-core's names |
//! | `region` | Keys, rights and checked ranges: [`Region`], [`Slice`], [`RemoteRegion`] |
//! | `queue` | The rings: [`SendQueue`], [`ReceiveQueue`], [`SharedReceiveQueue`], [`CompletionQueue`] |
//! | `ext` | Arming, draining, resets, compressed CQEs, [`Window`]s and [`InlineGather`]; with their features DC, XRC and Ethernet |
//! | `bulk` | Many requests in one call, by vector code: [`Batch::write_bulk`], [`Pages`], [`ring_all`] |
//! | `efa` | Feature: the SRD rings of AWS EFA, which complete in any order |
//! | `text` | What outcomes and handles print as |
//! | `untyped` | A send queue that stays open between calls, for C and the verbs calls |
//! | `verbs`, `cuda` | Features: safe owners of devices, queues and memory, made through rdma-core; owned buffers, rdma_cm, plain verbs and QPs for kernels |
//! | `ibv_compat` | Feature: `ibv_post_send` and `ibv_poll_cq` on this datapath |
//! | `capi` | Feature: `ringbell.h` |
//!
//! # Reading order
//!
//! Follow one WRITE:
//!
//! 1. `mlx5/wqe.rs` and `mlx5/cqe.rs` have its bytes.
//! 2. `queue/ledger.rs` is all that its poster and its poller share.
//! 3. In `queue/send`, `request.rs` builds it, `batch.rs` admits it, `encoder.rs` writes it and
//!    `poster.rs` rings for it.
//! 4. In `queue/cq`, `poll.rs` reads its CQE and `retire.rs` frees its space. If it has failed,
//!    `slow_path.rs` does both.
#![no_std]
#![deny(unsafe_code)]

#[cfg(any(test, feature = "verbs"))]
extern crate std;

// The layers, from the bottom up. Parts of the lower ones serve only features above them.
mod clock;
mod error;
mod non_exhaustive;
mod storage;
#[cfg(feature = "trace")]
#[allow(unsafe_code)]
#[doc(hidden)]
pub mod trace;

#[allow(unsafe_code)]
mod arch;
#[cfg_attr(not(feature = "capi-all"), allow(dead_code))]
mod mlx5;
#[allow(unsafe_code)]
#[cfg_attr(not(feature = "capi-all"), allow(dead_code))]
mod queue;
#[allow(unsafe_code)]
#[cfg_attr(not(feature = "capi-all"), allow(dead_code))]
mod region;

#[allow(unsafe_code)]
mod bulk;
#[cfg(feature = "efa")]
#[allow(unsafe_code)]
#[cfg_attr(not(feature = "capi-all"), allow(dead_code))]
pub mod efa;
#[allow(unsafe_code)]
#[cfg_attr(not(feature = "capi-all"), allow(dead_code))]
mod ext;
mod text;
#[cfg(any(feature = "capi", feature = "ibv-compat"))]
#[allow(unsafe_code)]
mod untyped;

#[cfg(feature = "capi")]
#[allow(unsafe_code)]
mod capi;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
pub mod cuda;
#[cfg(feature = "ibv-compat")]
#[allow(unsafe_code)]
#[doc(hidden)]
pub mod ibv_compat;
#[cfg(feature = "verbs")]
#[allow(unsafe_code)]
pub mod verbs;

pub use arch::simd::Simd;
pub use bulk::pages::{PageImmediate, PageList, Pages};
pub use bulk::ring_all::ring_all;
pub use bulk::writer::Transfer;
pub use clock::{Clock, Cycles};
pub use error::{AttachError, PostError};
pub use ext::arm::Wake;
#[cfg(feature = "dc")]
pub use ext::dc::{DC, DcDestination};
#[cfg(feature = "ethernet")]
pub use ext::ethernet::{Ethernet, FRAME_HEADER};
#[cfg(feature = "ethernet")]
pub use ext::frames::{Frame, FrameQueue, FrameRing};
pub use ext::inline_gather::InlineGather;
#[cfg(any(feature = "dc", feature = "xrc"))]
pub use ext::routed::{Addressed, Routed};
pub use ext::window::{Binding, Window, WindowType};
#[cfg(feature = "xrc")]
pub use ext::xrc::{XRC, XrcDestination};
pub use mlx5::cqe::Origin;
pub use mlx5::operation::Operation;
pub use mlx5::syndrome::{Status, Syndromes};
pub use queue::cq::completion::Completion;
pub use queue::cq::outcome::{BadEntry, CompletionError, Defect, Failure, Outcome, Undelivered};
pub use queue::cq::queue::CompletionQueue;
pub use queue::cq::ring::{Capacity, CompletionRing};
pub use queue::doorbell::Doorbell;
pub use queue::payload::{Inline, Sink, Source};
pub use queue::rq::{ReceiveBatch, ReceiveQueue, ReceiveRing};
pub use queue::send::batch::Batch;
pub use queue::send::credits::Signalling;
pub use queue::send::destination::Destination;
pub use queue::send::queue::SendQueue;
pub use queue::send::request::Request;
pub use queue::send::ring::{AtomicOrder, SendRing};
pub use queue::srq::{SharedReceiveBatch, SharedReceiveQueue, SharedReceiveRing};
pub use queue::transport::{BindsWindows, Connected, RC, Transport, UC, UD};
pub use region::local::{DeviceMemory, HostMemory, Region, Slice};
pub use region::registration::{Access, LocalKey, Registration, RemoteKey};
pub use region::remote::{RemoteAddress, RemoteRegion};
pub use region::table::RegionTable;
pub use storage::Storage;

/// The operations that a [`Request`] can be. They appear only in its type.
pub mod op {
    pub use crate::ext::bind::{Bind, Invalidate, SendInvalidate};
    #[cfg(feature = "ethernet")]
    pub use crate::ext::ethernet::SendFrame;
    #[cfg(any(feature = "dc", feature = "xrc"))]
    pub use crate::ext::routed::To;
    pub use crate::queue::send::op::{Atomic, Message, Nop, Op, Read, Send, SendTo, Write};
}

/// The bytes at the start of a received datagram's buffer, which are kept for a routing header.
pub const DATAGRAM_HEADER: usize = 40;

/// Compiles the Rust samples of the manual.
#[cfg(all(doctest, feature = "verbs"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/datapath.md")]
#[doc = include_str!("../docs/verbs.md")]
#[doc = include_str!("../docs/rdma_cm.md")]
mod manual {}

#[cfg(all(doctest, feature = "cuda", feature = "dc", feature = "xrc"))]
#[doc = include_str!("../docs/transports.md")]
#[doc = include_str!("../docs/gpu.md")]
#[doc = include_str!("../docs/kernels.md")]
mod manual_of_features {}

#[cfg(all(doctest, feature = "verbs", feature = "efa"))]
#[doc = include_str!("../docs/efa.md")]
mod manual_of_efa {}
