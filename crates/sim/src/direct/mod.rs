//! The in-process front: the sim allocates the queues and the caller drives them directly.

mod arena;
mod connect;
mod device_memory;
mod efa;
mod memory;
mod queues;

pub(crate) use arena::Arena;
pub use device_memory::Platform;
pub use efa::{EfaCq, EfaCqConfig, Srd, SrdConfig};
pub use memory::{Memory, Mr};
pub use queues::{Cq, CqConfig, Qp, QpConfig, Register, Ring, Srq, SrqConfig};
