//! GPU regions, and other device memory.

use core::ffi::{c_char, c_int, c_void};
use core::mem::MaybeUninit;
use std::ffi::CString;
use std::os::fd::BorrowedFd;

use super::device::ringbell_device;
use super::memory::hold;
use super::terminated;
use crate::capi::boundary::{Growable, Refusal, array, non_null, set_up, write_sized};
use crate::capi::region::{Registered, ringbell_region, ringbell_region_data};
use crate::capi::result::ringbell_result::{self, *};
use crate::cuda::{self, Error, Flush, Gpu, Route};
use crate::region::registration::Access;
use crate::verbs::cpu_access::Host;
use crate::verbs::{self, CpuRoute, Device, DeviceRegion};

/// A way for the NIC to reach GPU memory: through a dma-buf.
pub const RINGBELL_ROUTE_DMA_BUF: u32 = 1;
/// A way for the NIC to reach GPU memory: through nvidia-peermem.
pub const RINGBELL_ROUTE_PEER_MEMORY: u32 = 2;

/// The GPU orders the NIC's writes itself, so `ringbell_region_flush` returns at once.
pub const RINGBELL_FLUSH_NOT_NEEDED: u32 = 0;
/// `ringbell_region_flush` calls `cuFlushGPUDirectRDMAWrites`.
pub const RINGBELL_FLUSH_DRIVER: u32 = 1;
/// `ringbell_region_flush` has the NIC read the memory.
pub const RINGBELL_FLUSH_NIC_READ: u32 = 2;

/// The CPU's copies reach device memory through a mapping of a dma-buf.
pub const RINGBELL_CPU_ROUTE_DMA_BUF: u32 = 1;
/// The CPU's copies reach device memory through a mapping that GDRCopy makes.
pub const RINGBELL_CPU_ROUTE_GDRCOPY: u32 = 2;
/// The CUDA driver makes the CPU's copies.
pub const RINGBELL_CPU_ROUTE_DRIVER: u32 = 3;
/// The NIC makes the CPU's copies, on a QP that is connected to itself.
pub const RINGBELL_CPU_ROUTE_NIC: u32 = 4;

/// A GPU, and what it can do with a NIC.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_gpu_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// Its model, terminated.
    pub name: [c_char; 128],
    /// Its PCI address as sysfs spells it, terminated.
    pub pci_address: [c_char; 32],
    /// The `RINGBELL_ROUTE_` bits that it and its driver support. The kernel may lack either.
    pub routes: u32,
    /// One `RINGBELL_FLUSH_` value.
    pub flush: u32,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for ringbell_gpu_info {
    const FIRST_SIZE: usize = 176;
}

/// Where a GPU region is, and how the NIC reaches it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_gpu_region_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// Why dma-buf was not used, or empty if it was. It is tried first, unless the region has
    /// `RINGBELL_ACCESS_WINDOWS`. The text lasts as long as the region.
    pub why_not_dma_buf: *const c_char,
    /// The GPU's number.
    pub gpu: u32,
    /// One `RINGBELL_ROUTE_` value.
    pub route: u32,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_gpu_region_info {
    const FIRST_SIZE: usize = 24;
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let result = match &error {
            Error::NoDriver(_) => RINGBELL_NO_GPU_DRIVER,
            Error::NoGpu | Error::UnknownGpu { .. } => RINGBELL_NO_GPU,
            Error::Managed => RINGBELL_MANAGED_MEMORY,
            Error::NotGpuMemory(_) => RINGBELL_NOT_GPU_MEMORY,
            Error::OutOfBounds { .. } => RINGBELL_OUT_OF_BOUNDS,
            Error::OutOfMemory(_) => RINGBELL_OUT_OF_GPU_MEMORY,
            Error::NoRoute { .. } => RINGBELL_NO_GPU_ROUTE,
            Error::NotRdmaCapable => RINGBELL_NOT_RDMA_CAPABLE,
            Error::GpuCannotRing(_) => RINGBELL_UNSUPPORTED,
            Error::Kernel(cause) => cause.into(),
            Error::Call { .. } => RINGBELL_CUDA_FAILED,
            Error::Verbs(cause) => cause.into(),
        };
        Self::new(result, &error)
    }
}

/// The owner of a GPU region's handle.
struct OnGpu {
    region: cuda::Region,
    why_not_dma_buf: CString,
}

impl Registered for OnGpu {
    fn device(&self) -> &Device {
        self.region.device()
    }

    fn deregister(&mut self) -> Result<(), verbs::Error> {
        self.region.try_deregister()
    }

    fn share_with(&self, device: &Device, access: Access) -> Result<*mut ringbell_region, Refusal> {
        on_gpu(self.region.share_with(device, access)?)
    }

    fn gpu_pointer(&self) -> Option<u64> {
        Some(self.region.pointer())
    }
}

impl Registered for DeviceRegion {
    fn device(&self) -> &Device {
        self.device()
    }

    fn deregister(&mut self) -> Result<(), verbs::Error> {
        self.try_deregister()
    }
}

fn on_gpu(region: cuda::Region) -> Result<*mut ringbell_region, Refusal> {
    let why_not_dma_buf = match region.route() {
        Route::DmaBuf => CString::default(),
        Route::PeerMemory { dma_buf } => CString::new(dma_buf.as_str()).unwrap_or_default(),
    };
    let registration = *region.registration();
    let owner = OnGpu {
        region,
        why_not_dma_buf,
    };
    Ok(ringbell_region::boxed(
        registration,
        core::ptr::null_mut(),
        owner,
    )?)
}

fn gpu_owner(region: Option<&ringbell_region>) -> Result<&OnGpu, Refusal> {
    let text =
        "the region is not from ringbell_region_allocate_gpu or ringbell_region_register_gpu";
    (non_null(region)?.owner()).ok_or_else(|| Refusal::new(RINGBELL_NOT_GPU_MEMORY, &text))
}

/// Counts the GPUs, and fails if there is none. The first call that needs libcuda loads it, and no
/// call changes the thread's current CUDA context.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_gpu_count(count: Option<&mut MaybeUninit<u32>>) -> ringbell_result {
    set_up(|| {
        non_null(count)?.write(Gpu::count()?);
        Ok(())
    })
}

/// Describes the GPU that CUDA gives this number, from 0. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_gpu_query(
    gpu: u32,
    info: *mut ringbell_gpu_info,
) -> ringbell_result {
    set_up(|| {
        let gpu = Gpu::open(gpu)?;
        let described = ringbell_gpu_info {
            size: 0,
            name: terminated(gpu.name()),
            pci_address: terminated(gpu.pci_address()),
            routes: u32::from(gpu.supports_dma_buf()) * RINGBELL_ROUTE_DMA_BUF
                + u32::from(gpu.supports_gpudirect()) * RINGBELL_ROUTE_PEER_MEMORY,
            flush: match gpu.flush_method() {
                Flush::NotNeeded => RINGBELL_FLUSH_NOT_NEEDED,
                Flush::Driver => RINGBELL_FLUSH_DRIVER,
                Flush::NicRead => RINGBELL_FLUSH_NIC_READ,
            },
        };
        // SAFETY: `info` is null or as long as its `size` says.
        Ok(unsafe { write_sized(info, described) }?)
    })
}

/// Allocates and registers `length` bytes of zeros on a GPU, in its primary context. The address
/// that `ringbell_region_query` gives is the device pointer.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_allocate_gpu(
    device: Option<&ringbell_device>,
    gpu: u32,
    length: usize,
    access: u32,
    region: Option<&mut MaybeUninit<*mut ringbell_region>>,
) -> ringbell_result {
    hold(device, access, region, |device, access| {
        on_gpu(device.allocate_gpu(&Gpu::open(gpu)?, length, access)?)
    })
}

/// Registers any part of an allocation on any GPU, by its device pointer. The memory stays the
/// caller's. It and its CUDA context must outlive the region.
///
/// # Safety
/// The memory and its CUDA context outlive the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_register_gpu(
    device: Option<&ringbell_device>,
    pointer: u64,
    length: usize,
    access: u32,
    region: Option<&mut MaybeUninit<*mut ringbell_region>>,
) -> ringbell_result {
    hold(device, access, region, |device, access| {
        // SAFETY: the memory stays allocated until the region is deregistered.
        on_gpu(unsafe { device.register_gpu_raw(pointer, length, access) }?)
    })
}

/// Registers `length` bytes of any exporter's dma-buf, from `offset` on, with no use of CUDA.
/// `address` stands for the first as a pointer does for host memory, and has the same place in a host
/// page as `offset`: pass the device pointer, or `offset`. `fd` stays the caller's, and may be closed
/// at once. No window can be bound to a dma-buf.
///
/// # Safety
/// `fd` stays open during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_register_dma_buf(
    device: Option<&ringbell_device>,
    fd: c_int,
    offset: u64,
    length: usize,
    address: u64,
    access: u32,
    region: Option<&mut MaybeUninit<*mut ringbell_region>>,
) -> ringbell_result {
    hold(device, access, region, |device, access| {
        if fd < 0 {
            return Err(Refusal::new(RINGBELL_BAD_ARGUMENT, &"fd is negative"));
        }
        // SAFETY: the caller keeps it open during the call.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        let owner = device.register_dma_buf(fd, offset, length, address, access)?;
        let registration = *owner.registration();
        Ok(ringbell_region::boxed(
            registration,
            core::ptr::null_mut(),
            owner,
        )?)
    })
}

/// Tells which GPU holds a region, and how it was registered. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_query_gpu(
    region: Option<&ringbell_region>,
    info: *mut ringbell_gpu_region_info,
) -> ringbell_result {
    set_up(|| {
        let owner = gpu_owner(region)?;
        let described = ringbell_gpu_region_info {
            size: 0,
            why_not_dma_buf: owner.why_not_dma_buf.as_ptr(),
            gpu: owner.region.gpu().ordinal(),
            route: match owner.region.route() {
                Route::DmaBuf => RINGBELL_ROUTE_DMA_BUF,
                Route::PeerMemory { .. } => RINGBELL_ROUTE_PEER_MEMORY,
            },
        };
        // SAFETY: `info` is null or as long as its `size` says.
        Ok(unsafe { write_sized(info, described) }?)
    })
}

/// Makes the data of every completion polled so far visible to the device that holds the region,
/// running kernels included. Host memory needs nothing, and a dma-buf region has the NIC read it.
/// Device memory from `ringbell_region_attach` is refused.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_flush(region: Option<&ringbell_region>) -> ringbell_result {
    set_up(|| {
        let region = non_null(region)?;
        if let Some(owner) = region.owner::<OnGpu>() {
            owner.region.flush()?;
        } else if let Some(registered) = region.owner::<DeviceRegion>() {
            registered.flush()?;
        } else if ringbell_region_data(Some(region)).is_null() {
            let text = "ringbell cannot flush device memory that it did not register";
            return Err(Refusal::new(RINGBELL_MISMATCH, &text));
        }
        Ok(())
    })
}

/// Tells, as a `RINGBELL_CPU_ROUTE_` value, how small copies reach the first bytes of a GPU or dma-buf
/// region. It maps them, if that has not been tried yet.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_cpu_route(
    region: Option<&ringbell_region>,
    route: Option<&mut MaybeUninit<u32>>,
) -> ringbell_result {
    set_up(|| {
        let (region, route) = (non_null(region)?, non_null(route)?);
        let found = match region.owner::<DeviceRegion>() {
            Some(dma_buf) => dma_buf.cpu_route(),
            None => gpu_owner(Some(region))?.region.cpu_route(),
        };
        route.write(match found {
            CpuRoute::DmaBuf => RINGBELL_CPU_ROUTE_DMA_BUF,
            CpuRoute::GdrCopy => RINGBELL_CPU_ROUTE_GDRCOPY,
            CpuRoute::Driver { .. } => RINGBELL_CPU_ROUTE_DRIVER,
            CpuRoute::Nic { .. } => RINGBELL_CPU_ROUTE_NIC,
        });
        Ok(())
    })
}

fn copy(region: Option<&ringbell_region>, offset: usize, host: Host<'_>) -> Result<(), Refusal> {
    match non_null(region)?.owner::<DeviceRegion>() {
        Some(dma_buf) => Ok(dma_buf.copy(offset, host)?),
        None => Ok(gpu_owner(region)?.region.copy(offset, host)?),
    }
}

/// Copies host bytes into a GPU or dma-buf region, and returns once they are there.
///
/// For a GPU region it first waits for the default stream, like `cudaMemcpy`, so launch a kernel that
/// waits for the bytes on a non-blocking one.
///
/// # Safety
/// `data` has `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_copy_to_gpu(
    region: Option<&ringbell_region>,
    offset: usize,
    data: *const c_void,
    length: usize,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: `data` is null or has `length` bytes.
        let bytes = unsafe { array(data.cast::<u8>(), length) }?;
        copy(region, offset, Host::From(bytes))
    })
}

/// Copies bytes of a GPU or dma-buf region to the host, after the same wait. Flush first for received
/// data.
///
/// # Safety
/// `buffer` has room for `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_copy_from_gpu(
    region: Option<&ringbell_region>,
    offset: usize,
    buffer: *mut c_void,
    length: usize,
) -> ringbell_result {
    set_up(|| {
        let bytes = match length {
            0 => &mut [],
            _ => {
                let first = non_null(core::ptr::NonNull::new(buffer))?.cast();
                if length > isize::MAX as usize {
                    return Err(Refusal::new(
                        RINGBELL_OUT_OF_BOUNDS,
                        &"no region is that long",
                    ));
                }
                // SAFETY: `buffer` has room for `length` bytes.
                unsafe { core::slice::from_raw_parts_mut(first.as_ptr(), length) }
            }
        };
        copy(region, offset, Host::To(bytes))
    })
}
