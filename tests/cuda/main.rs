//! The `cuda` feature: the real cudarc code on a stand-in libcuda, over the software NIC.
//!
//! Tests named `real_gpu` need a GPU and are ignored. `make test-gpu` runs them.

#[macro_use]
mod rig;

mod cpu_access;
mod dma_buf;
mod drivers;
mod flush;
mod kernel;
mod memory_kinds;
mod regions;
mod replay;
mod routes;
mod sharing;
#[path = "../stand_in_cuda/mod.rs"]
mod stand_in_cuda;

ringbell_sim::libc_hooks!();
