//! AWS EFA: devices, SRD QPs and destinations, made through libefa, which is loaded at run time.
//!
//! The queues are those of [`ringbell::efa`](crate::efa): reliable, and in **no order**. Regions are
//! those of any [device](super::Device). `docs/efa.md` is the manual.
//!
//! ```no_run
//! use ringbell::verbs::{Access, Inline, efa};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let device = efa::Device::open()?;
//! let buffer = device.allocate(4096, Access::LOCAL_WRITE)?;
//! let mut cq = device.completion_queue(256)?;
//! let (mut qp, mut receives) = device.queue_pair().create(&mut cq)?;
//!
//! receives.batch().push(buffer.slice(..)?, 1)?;
//! let peer = qp.connect_over(&mut std::net::TcpStream::connect("localhost:18515")?)?;
//! qp.batch().send(Inline(b"hello"), &peer).id(2).push()?;
//! while cq.poll(2, |outcome| println!("{outcome:?}")) == 0 {}
//! # Ok(())
//! # }
//! ```

mod completion;
mod create;
mod destination;
mod device;
mod owned;
mod queue_pair;
mod relay;
#[doc(hidden)]
pub mod sys;

pub use completion::CompletionQueue;
pub use create::QueuePairBuilder;
pub use destination::{Address, Destination};
pub use device::{Capabilities, Device};
pub use owned::{
    OwnedBatch, OwnedCompletionQueue, OwnedQueuePair, OwnedReceiveBatch, OwnedReceiveQueue,
    OwnedRequest,
};
pub use queue_pair::{QueuePair, ReceiveQueue};

#[doc(no_inline)]
pub use crate::efa::{Batch, Cause, NO_RECEIVE, Pages, ReceiveBatch};
