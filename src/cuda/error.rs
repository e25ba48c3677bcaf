//! Why GPU memory cannot be used, and what to do about it.

use std::string::String;

use crate::verbs;

/// Why GPU memory cannot be used. None of these affects host memory.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libcuda is missing, too old, a stub, or unlike the kernel's module.
    #[error(
        "no usable NVIDIA driver ({0}): install the driver, or in a container pass the GPUs in \
         (`--gpus all` under Docker)"
    )]
    NoDriver(String),
    /// The driver sees no GPU.
    #[error("the NVIDIA driver sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    NoGpu,
    /// No GPU has the number that was asked for.
    #[error("there is no GPU {wanted}: choose a number below {count}")]
    UnknownGpu {
        /// The number asked for.
        wanted: u32,
        /// How many GPUs there are.
        count: u32,
    },
    /// The memory is managed, so it can move while the NIC uses it.
    #[error(
        "managed memory cannot be registered, because the driver moves it: allocate with \
         cudaMalloc, not cudaMallocManaged"
    )]
    Managed,
    /// The address is host memory, or has been freed.
    #[error("{0:#x} is not GPU memory: it is host memory, or has been freed")]
    NotGpuMemory(u64),
    /// The range does not lie within its allocation or region.
    #[error("{len} bytes were asked for, but the GPU memory ends after {room}")]
    OutOfBounds {
        /// The length asked for.
        len: usize,
        /// The bytes from its start to the end of the memory.
        room: usize,
    },
    /// The GPU has too little free memory.
    #[error("the GPU has no room for {0} more bytes")]
    OutOfMemory(usize),
    /// Neither dma-buf nor nvidia-peermem could register the memory.
    #[error(
        "the NIC cannot reach this GPU memory. By dma-buf: {dma_buf}. By nvidia-peermem: \
         {peer_memory}. `ringbell doctor` checks both"
    )]
    NoRoute {
        /// Why dma-buf failed.
        dma_buf: String,
        /// Why nvidia-peermem failed.
        peer_memory: String,
    },
    /// The allocation is of a kind that no NIC may reach.
    #[error(
        "this allocation does not allow GPUDirect RDMA: use cudaMalloc in place of a memory pool \
         (cudaMallocAsync, cudarc's `alloc`), or set gpuDirectRDMACapable for cuMemCreate"
    )]
    NotRdmaCapable,
    /// [`Ringer::Gpu`](super::Ringer::Gpu) was forced, and cannot be had.
    #[error("the GPU was asked to ring the doorbell, but {0}: let the CPU ring, or mend that")]
    GpuCannotRing(String),
    /// A kernel's QP has ended.
    #[error(transparent)]
    Kernel(#[from] super::KernelError),
    /// Any other call to the driver failed.
    #[error("{call} failed: {name} ({code})")]
    Call {
        /// Its name.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// The driver's name for that.
        name: String,
    },
    /// The NIC's side refused.
    #[error(transparent)]
    Verbs(#[from] verbs::Error),
}

/// The message, since this is what `unwrap` and a failed `main` print.
impl core::fmt::Debug for Error {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        core::fmt::Display::fmt(self, f)
    }
}
