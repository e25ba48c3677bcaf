//! Registering GPU memory: by dma-buf or through nvidia-peermem.

use std::format;
use std::os::fd::AsFd;
use std::string::{String, ToString};
use std::sync::Arc;

use cudarc::driver::{CudaSlice, DevicePtrMut};

use super::context::Context;
use super::driver::failure;
use super::memory::{Allocation, Residence};
use super::region::{Memory, Parts};
use super::{Error, Gpu, Region, Route};
use crate::region::registration::Access;
use crate::verbs::region::CALLERS_MEMORY;
use crate::verbs::{self, Device, DeviceRegion};

type Registered = (DeviceRegion, u64, Route, Residence);

fn region<O>(registered: Registered, memory: Arc<Memory<O>>) -> Region<O> {
    let (registered, pointer, route, home) = registered;
    Region::new(Parts {
        registered,
        pointer,
        route,
        home,
        memory,
    })
}

fn owned<O>(allocation: Option<Allocation>, owner: O) -> Arc<Memory<O>> {
    Arc::new(Memory {
        _allocation: allocation,
        owner,
        is_callers: false,
    })
}

impl<O> Region<O> {
    /// Registers the same memory with `device` too, as
    /// [for host memory](verbs::Region::share_with). That of
    /// [`register_gpu_raw`](Device::register_gpu_raw) is refused.
    ///
    /// Each device finds its own [route](Self::route), and a region's [`flush`](Self::flush) covers
    /// only the writes of its own device.
    pub fn share_with(&self, device: &Device, access: Access) -> Result<Self, Error> {
        let memory = self.parts().memory.clone();
        if memory.is_callers {
            return Err(verbs::Error::Mismatch(CALLERS_MEMORY).into());
        }
        // SAFETY: the new region keeps the memory, which keeps its context.
        let registered = unsafe { device.reach_gpu(self.pointer(), self.len(), access) }?;
        Ok(region(registered, memory))
    }
}

impl Device {
    /// Allocates and registers `len` bytes of zeros on `gpu`, in its primary context.
    pub fn allocate_gpu(&self, gpu: &Gpu, len: usize, access: Access) -> Result<Region, Error> {
        self.check_len(len)?;
        let allocation = Allocation::new(gpu, len)?;
        // SAFETY: the region keeps the allocation, which keeps its context.
        let registered = unsafe { self.reach_gpu(allocation.pointer, len, access) }?;
        Ok(region(registered, owned(Some(allocation), ())))
    }

    /// Registers a cudarc slice in place, and keeps it. It first waits for the slice's pending
    /// work. On failure the slice comes back with the error.
    ///
    /// The NIC may write any bytes, so each pattern of them must be a valid element:
    ///
    /// ```
    /// # use {cudarc::driver::CudaSlice, ringbell::{Access, verbs::Device}};
    /// fn register(device: &Device, weights: CudaSlice<f32>) {
    ///     let _ = device.register_gpu(weights, Access::all());
    /// }
    /// ```
    ///
    /// ```compile_fail
    /// # use {cudarc::driver::CudaSlice, ringbell::{Access, verbs::Device}};
    /// fn register(device: &Device, flags: CudaSlice<bool>) {
    ///     let _ = device.register_gpu(flags, Access::all());
    /// }
    /// ```
    #[allow(clippy::result_large_err)]
    pub fn register_gpu<T: bytemuck::AnyBitPattern>(
        &self,
        mut slice: CudaSlice<T>,
        access: Access,
    ) -> Result<Region<CudaSlice<T>>, (Error, CudaSlice<T>)> {
        let stream = slice.stream().clone();
        // SAFETY: the stream keeps its context.
        let context = unsafe { Context::foreign(stream.context().cu_ctx()) };
        // cudarc would otherwise leave its context current. It waits for readers only if told
        // that the slice will be written.
        let idle = context.enter(|| {
            let (pointer, _) = slice.device_ptr_mut(&stream);
            let waited = stream.synchronize();
            waited.map_err(|error| failure("cuStreamSynchronize", error))?;
            Ok(pointer)
        });
        // SAFETY: the region keeps the slice, which keeps its context.
        let registered =
            idle.and_then(|pointer| unsafe { self.reach_gpu(pointer, slice.num_bytes(), access) });
        match registered {
            Ok(registered) => Ok(region(registered, owned(None, slice))),
            Err(error) => Err((error, slice)),
        }
    }

    /// Registers GPU memory that stays the caller's: any part of an allocation, on any GPU.
    ///
    /// # Safety
    /// The memory and its CUDA context outlive the region.
    pub unsafe fn register_gpu_raw(
        &self,
        pointer: u64,
        len: usize,
        access: Access,
    ) -> Result<Region, Error> {
        // SAFETY: the caller keeps the memory and its context until the region drops.
        let registered = unsafe { self.reach_gpu(pointer, len, access) }?;
        let memory = Memory {
            _allocation: None,
            owner: (),
            is_callers: true,
        };
        Ok(region(registered, Arc::new(memory)))
    }

    /// # Safety
    /// As for [`register_gpu_raw`](Self::register_gpu_raw).
    unsafe fn reach_gpu(
        &self,
        pointer: u64,
        len: usize,
        access: Access,
    ) -> Result<Registered, Error> {
        self.check_len(len)?;
        // SAFETY: the memory's context outlives the result, as the caller promises.
        let home = unsafe { Residence::of(pointer, len) }?;
        // SAFETY: `Residence::of` found the range in GPU memory, and the caller keeps it.
        let (registered, route) = unsafe { self.find_route(&home, pointer, len, access) }?;
        // Last, since it cannot be undone.
        home.synchronise_copies(pointer)?;
        Ok((registered, pointer, route, home))
    }

    /// # Safety
    /// The range is GPU memory of `home`, and outlives the result.
    unsafe fn find_route(
        &self,
        home: &Residence,
        pointer: u64,
        len: usize,
        access: Access,
    ) -> Result<(DeviceRegion, Route), Error> {
        // SAFETY: it is GPU memory, which the caller keeps.
        let by_peer_memory = || unsafe { self.register_peer_memory(pointer, len, access) };
        let mut refused = None;
        if access.contains(Access::WINDOWS) {
            let dma_buf =
                "the region was registered for windows, which a dma-buf takes none of".into();
            match by_peer_memory() {
                Ok(registered) => return Ok((registered, Route::PeerMemory { dma_buf })),
                Err(error) => refused = Some(error),
            }
        }
        let dma_buf = if home.gpu.supports_dma_buf() {
            let by_dma_buf = home.export(pointer, len).and_then(|(fd, offset)| {
                // SAFETY: it is the export of that pointer, whose memory the caller keeps.
                Ok(unsafe { self.register_export(fd.as_fd(), offset, len, pointer, access) }?)
            });
            match by_dma_buf {
                Ok(registered) => return Ok((registered, Route::DmaBuf)),
                Err(error) => error.to_string(),
            }
        } else {
            "the driver exports none for this GPU, which needs NVIDIA's open kernel modules and \
             CUDA 11.7 or later"
                .into()
        };
        match refused.map_or_else(by_peer_memory, Err) {
            Ok(registered) => Ok((registered, Route::PeerMemory { dma_buf })),
            Err(_) if home.gpu.supports_gpudirect() && !home.rdma_capable => {
                Err(Error::NotRdmaCapable)
            }
            Err(error) => Err(Error::NoRoute {
                dma_buf,
                peer_memory: explain_peer_memory(&home.gpu, &error),
            }),
        }
    }
}

fn explain_peer_memory(gpu: &Gpu, error: &verbs::Error) -> String {
    match error {
        _ if !gpu.supports_gpudirect() => format!("{} has no GPUDirect RDMA", gpu.name()),
        // With no module to claim the address, the kernel looks for host pages there.
        verbs::Error::Call { error: cause, .. } if cause.raw_os_error() == Some(libc::EFAULT) => {
            format!("{error}, so load it with `modprobe nvidia-peermem`")
        }
        _ => error.to_string(),
    }
}
