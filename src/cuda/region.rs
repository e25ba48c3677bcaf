//! Registered GPU memory.

use core::fmt;
use core::ops::Deref;
use std::string::String;
use std::sync::Arc;

use cudarc::driver::sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as OWNER;
use cudarc::driver::sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX as CURRENT;

use super::driver::call;
use super::memory::{Allocation, Residence};
use super::{Error, Flush, Gpu};
use crate::region::local::DeviceMemory;
use crate::verbs::cpu_access::Host;
use crate::verbs::cpu_access::driver::Stream;
use crate::verbs::{CpuRoute, DeviceRegion};

/// How the NIC reaches a GPU region.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// Through a dma-buf.
    DmaBuf,
    /// Through nvidia-peermem.
    PeerMemory {
        /// Why dma-buf was not used. It is tried first, unless the region is for
        /// [windows](crate::Access::WINDOWS).
        dma_buf: String,
    },
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DmaBuf => "dma-buf",
            Self::PeerMemory { .. } => "nvidia-peermem",
        })
    }
}

/// Registered GPU memory. It has the methods of [`ringbell::Region`](crate::Region), less those
/// that lend its bytes. `O` is the cudarc slice that owns the memory, if one does.
///
/// Dropping it deregisters the memory, and then frees it if it is the region's and no other region
/// [shares](Self::share_with) it.
pub struct Region<O = ()> {
    /// Absent only while the region is being taken apart.
    parts: Option<Parts<O>>,
}

pub(super) struct Parts<O> {
    pub registered: DeviceRegion,
    pub pointer: u64,
    pub route: Route,
    pub home: Residence,
    pub memory: Arc<Memory<O>>,
}

/// What keeps the memory alive, for all the regions that share it.
pub(super) struct Memory<O> {
    pub _allocation: Option<Allocation>,
    pub owner: O,
    /// Neither of those does.
    pub is_callers: bool,
}

impl<O> Region<O> {
    pub(super) fn new(parts: Parts<O>) -> Self {
        Self { parts: Some(parts) }
    }

    #[inline(always)]
    pub(super) fn parts(&self) -> &Parts<O> {
        // SAFETY: only `release` takes them, and the region is not used after that.
        unsafe { self.parts.as_ref().unwrap_unchecked() }
    }

    fn release(&mut self) -> Option<O> {
        let (refused, parts) = (self.try_deregister().is_err(), self.parts.take()?);
        if refused {
            // The NIC can still write the memory, so it must never be reused.
            core::mem::forget((parts.memory, parts.home));
            return None;
        }
        let memory = parts.memory.clone();
        drop(parts);
        Arc::into_inner(memory).map(|memory| memory.owner)
    }

    /// The device pointer of the first byte, for kernels. The NIC knows it by another address,
    /// unless it was registered with [`VIRTUAL_ADDRESS`](crate::Access::VIRTUAL_ADDRESS).
    pub fn pointer(&self) -> u64 {
        self.parts().pointer
    }

    #[cfg(feature = "capi-all")]
    pub(crate) fn device(&self) -> &crate::verbs::Device {
        self.parts().registered.device()
    }

    /// After it has worked, the region may only be dropped.
    pub(crate) fn try_deregister(&mut self) -> Result<(), crate::verbs::Error> {
        (self.parts.as_mut()).map_or(Ok(()), |parts| parts.registered.try_deregister())
    }

    /// The GPU that holds the memory.
    pub fn gpu(&self) -> &Gpu {
        &self.parts().home.gpu
    }

    /// How the memory was registered.
    pub fn route(&self) -> &Route {
        &self.parts().route
    }

    /// The slice that was registered.
    pub fn owner(&self) -> &O {
        &self.parts().memory.owner
    }

    /// Deregisters the memory and gives the slice back, unless a NIC refuses to let go of it or
    /// another region still [shares](Self::share_with) it.
    pub fn into_owner(mut self) -> Option<O> {
        self.release()
    }

    /// Makes the data of every completion polled so far visible to this GPU's kernels, running ones
    /// included. It returns at once where the GPU [needs no flush](Gpu::flush_method).
    pub fn flush(&self) -> Result<(), Error> {
        let parts = self.parts();
        match parts.home.gpu.flush_method() {
            Flush::NotNeeded => Ok(()),
            // SAFETY: the driver has the function, and a context is current.
            Flush::Driver => (parts.home.context)
                .enter(|| unsafe { call!(cuFlushGPUDirectRDMAWrites(CURRENT, OWNER)) }),
            Flush::NicRead => Ok(parts.registered.flush()?),
        }
    }

    /// How small copies reach its first bytes. It maps them, if that has not been tried yet.
    pub fn cpu_route(&self) -> CpuRoute {
        self.parts().registered.cpu_route()
    }

    pub(crate) fn copy(&self, offset: usize, host: Host<'_>) -> Result<(), Error> {
        let (len, room) = (host.len(), self.len().saturating_sub(offset));
        if len > room || offset > self.len() {
            return Err(Error::OutOfBounds { len, room });
        }
        let cpu = self.parts().registered.cpu_access();
        // SAFETY: the range is within the region.
        let copied = unsafe { cpu.copy(offset, host, Stream::Default) };
        copied.map_err(|failure| Error::of_driver(failure, self.pointer()))
    }

    /// Copies `bytes` into the region at `offset`, and returns once they are there. A few go through a
    /// [mapping](Self::cpu_route), and many through the driver.
    ///
    /// Like `cudaMemcpy` it first waits for the default stream, so launch a kernel that waits for
    /// the bytes on a non-blocking one.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.copy(offset, Host::From(bytes))
    }

    /// Fills `bytes` from the region at `offset`, after the same wait as [`write`](Self::write).
    /// [`flush`](Self::flush) first for received data.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        self.copy(offset, Host::to(bytes))
    }
}

impl<O> Drop for Region<O> {
    fn drop(&mut self) {
        self.release();
    }
}

impl<O> Deref for Region<O> {
    type Target = crate::region::local::Region<'static, DeviceMemory>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.parts().registered
    }
}

impl<O> fmt::Debug for Region<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("gpu", &self.gpu().ordinal())
            .field("route", self.route())
            .field("registration", self.registration())
            .finish()
    }
}
