//! GPU memory that the NIC reads and writes directly, through libcuda, which is loaded at run time.
//!
//! ```no_run
//! use ringbell::cuda::Gpu;
//! use ringbell::verbs::{Access, Device, RC};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let device = Device::open()?;
//! let inbox = device.allocate_gpu(&Gpu::open(0)?, 1 << 20, Access::LOCAL_WRITE)?;
//! let mut cq = device.completion_queue(256)?;
//! let (mut qp, mut receives) = device.queue_pair::<RC>().create(&mut cq)?;
//!
//! receives.batch().push(inbox.slice(..)?, 1)?;
//! qp.connect_over(&mut std::net::TcpStream::connect("localhost:18515")?)?;
//! while cq.poll(1, |outcome| println!("{outcome:?}")) == 0 {}
//! inbox.flush()?; // now a kernel may read from `inbox.pointer()`
//! # Ok(())
//! # }
//! ```
//!
//! Kernels post for themselves through a [`KernelQueuePair`].
//!
//! No call changes the calling thread's current CUDA context, though cudarc may when it drops a
//! slice.

mod context;
mod cpu_route;
mod driver;
mod error;
mod gpu;
pub(crate) mod kernel;
mod memory;
mod region;
mod register;

/// The version of cudarc whose slices can be registered.
pub use cudarc;
pub use error::Error;
pub use gpu::{Flush, Gpu, driver_version};
pub use kernel::{
    Awaited, KernelError, KernelHandle, KernelOptions, KernelQueuePair, KernelRegion, KernelRemote,
    Ringer,
};
pub use region::{Region, Route};

#[doc(no_inline)]
pub use crate::verbs::CpuRoute;
