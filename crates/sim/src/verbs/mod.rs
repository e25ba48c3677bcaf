//! The kernel-ABI front: the sim behind the stock libibverbs and libmlx5.
//!
//! A program puts [`libc_hooks!`](crate::libc_hooks) in its executable and attaches a [`Device`].
//! libibverbs, linked or loaded at run time, then finds that device and no real one.
//!
//! ```
//! use ringbell_sim::{Profile, verbs::Device};
//!
//! ringbell_sim::libc_hooks!();
//!
//! fn main() -> Result<(), ringbell_sim::Error> {
//!     let device = Device::attach(Profile::ROCE)?;
//!     assert_eq!(device.name(), "mlx5_0");
//!     // Open that name through libibverbs, create queues, post, and then:
//!     device.sim().run();
//!     Ok(())
//! }
//! ```
//!
//! [`Launcher`] gives the device to other programs, through a preload library.

mod cm;
mod commands;
mod context;
mod device;
mod event_file;
mod gpu_calls;
#[doc(hidden)]
pub mod hooks;
mod host;
mod ioctl;
#[allow(
    dead_code,
    non_camel_case_types,
    unsafe_op_in_unsafe_fn,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod kernel_bindings;
mod launcher;
mod pin;
mod preload;

pub use device::Device;
pub use gpu_calls::GpuCalls;
pub use launcher::{Launcher, Settings};
pub use preload::Preload;

use kernel_bindings as abi;
