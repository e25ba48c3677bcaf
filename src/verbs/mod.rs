//! Devices, regions and queues through rdma-core, which is loaded at run time.
//!
//! rdma-core sets things up and tears them down. On a ConnectX every post and poll is ringbell's own,
//! and on any other device the same calls go through its provider: see [`Datapath`].
//!
//! ```no_run
//! use ringbell::verbs::{Access, Device, RC};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let device = Device::open()?;
//! let buffer = device.allocate(4096, Access::LOCAL_WRITE)?;
//! let mut cq = device.completion_queue(256)?;
//! let (mut qp, mut receives) = device.queue_pair::<RC>().create(&mut cq)?;
//!
//! receives.batch().push(buffer.slice(..)?, 1)?;
//! qp.connect_over(&mut std::net::TcpStream::connect("localhost:18515")?)?;
//! while cq.poll(1, |outcome| println!("{outcome:?}")) == 0 {}
//! # Ok(())
//! # }
//! ```
//!
//! Objects keep alive whatever they need, so they may be dropped in any order.
//!
//! Import everything from here. The queues, regions and windows of this module own their hardware
//! objects, and their namesakes in the crate's root only borrow plain memory.
//!
//! The `adopt` and `as_raw` calls take and give pointers to rdma-core's C structs, such as `ibv_qp`.
//! `cast` them from and to the
//! types of your own bindings.

mod address;
pub(crate) mod adopt;
mod channel;
pub mod cm;
pub(crate) mod completion;
mod connect;
mod connect_error;
pub(crate) mod connector;
pub(crate) mod cores;
pub(crate) mod cpu_access;
mod create;
mod datapath;
#[cfg(feature = "dc")]
mod dc;
mod device;
mod device_bytes;
mod device_region;
pub(crate) mod domain;
#[cfg(feature = "efa")]
pub mod efa;
pub(crate) mod error;
mod events;
pub(crate) mod exposed;
#[cfg(feature = "ethernet")]
mod frames;
pub(crate) mod handle;
mod handshake;
#[doc(hidden)]
pub mod internal;
mod listing;
mod loopback;
mod mailbox;
mod mapping;
pub(crate) mod owned;
mod path;
mod pci;
mod plain;
mod port;
mod qp_type;
mod queue_pair;
#[cfg(feature = "rdma-sys")]
mod rdma_sys;
pub(crate) mod receive;
mod recovery;
pub(crate) mod region;
mod registered;
mod registers;
mod reply;
mod roster;
pub(crate) mod scatter;
mod seats;
mod stream;
mod sysfs;
mod timestamps;
mod wakeup;
pub(crate) mod window;
#[cfg(feature = "xrc")]
mod xrc;

/// What `mailbox` is built from.
mod threads {
    pub use core::sync::atomic::AtomicBool;
    pub use std::sync::mpsc::{Receiver, Sender, channel};
}

/// Generated bindings to rdma-core. They follow ringbell's needs, so they are not stable.
#[doc(hidden)]
#[allow(
    missing_docs,
    nonstandard_style,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
#[path = "bindings.rs"]
pub mod sys;

#[cfg(feature = "rdma-sys")]
pub use self::rdma_sys::FromRdmaSys;
pub use address::Address;
pub use adopt::Adoption;
pub use completion::{CompletionOptions, CompletionQueue};
pub use connector::{Connector, CqHandle};
pub use cpu_access::CpuRoute;
pub use create::QueuePairBuilder;
pub use datapath::Datapath;
#[cfg(feature = "dc")]
pub use dc::{DcTarget, DcTargetOptions};
pub use device::{Device, DeviceOptions};
pub use device_region::DeviceRegion;
pub use error::Error;
pub use events::Event;
#[cfg(feature = "ethernet")]
pub use frames::{FrameOptions, FrameQueue};
pub use handshake::{Handshake, Progress};
pub use listing::{PortInfo, PortState};
pub(crate) use mapping::page_size;
pub use owned::{
    AsOwnedSrq, Buffer, OwnedBatch, OwnedBuilder, OwnedCompletionQueue, OwnedConnector,
    OwnedCqHandle, OwnedQueuePair, OwnedReceiveBatch, OwnedReceiveQueue, OwnedRequest,
    OwnedSharedReceiveBatch, OwnedSharedReceiveQueue, OwnedSrqHandle, Pool, QpHandle, Refused,
};
pub use path::Path;
pub use pci::Distance;
pub use port::{LinkLayer, Port, RoceVersion};
pub use queue_pair::{QpState, QueuePair};
pub use receive::{AsSrq, ReceiveQueue, SharedOptions, SharedReceiveQueue, SrqHandle};
pub use region::Region;
pub use registers::{DoorbellKind, ThreadDomain};
pub use window::Window;
#[cfg(feature = "xrc")]
pub use xrc::{XrcDomain, XrcTarget};

#[cfg(any(feature = "dc", feature = "xrc"))]
#[doc(no_inline)]
pub use crate::ext::routed::Routed;
#[doc(no_inline)]
pub use crate::{
    Access, AtomicOrder, Batch, Binding, Capacity, Clock, Completion, CompletionError, Connected,
    DATAGRAM_HEADER, Destination, Doorbell, Failure, Inline, InlineGather, Operation, Origin,
    Outcome, PageImmediate, PageList, Pages, PostError, RC, RemoteAddress, RemoteKey, RemoteRegion,
    Signalling, Slice, Status, Transfer, Transport, UC, UD, Wake, WindowType, ring_all,
};
#[cfg(feature = "dc")]
#[doc(no_inline)]
pub use crate::{DC, DcDestination};
#[cfg(feature = "ethernet")]
#[doc(no_inline)]
pub use crate::{Ethernet, FRAME_HEADER, Frame};
#[cfg(feature = "xrc")]
#[doc(no_inline)]
pub use crate::{XRC, XrcDestination};
