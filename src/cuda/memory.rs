//! GPU memory as the driver knows it: allocating, examining and exporting it.

use core::ffi::{c_uint, c_void};
use std::os::fd::OwnedFd;

use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{CUcontext, CUmemorytype, CUresult};

use super::context::Context;
use super::driver::{self, call};
use super::{Error, Gpu};
use crate::verbs::cpu_access::driver::GpuMemory;

/// The NIC maps GPU memory in pages of this size, so less of an allocation is no cheaper.
const GPU_PAGE: usize = 64 << 10;

/// Zeroed GPU memory that is freed on drop.
pub(super) struct Allocation {
    pub pointer: u64,
    context: Context,
}

impl Allocation {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self, Error> {
        let context = Context::primary(gpu.device)?;
        let (mut pointer, size) = (0, len.next_multiple_of(GPU_PAGE));
        // SAFETY: a context is current, and `pointer` is writable.
        match context.enter(|| unsafe { call!(cuMemAlloc_v2(&mut pointer, size)) }) {
            Err(error) if error.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                Err(Error::OutOfMemory(len))
            }
            other => other,
        }?;
        let this = Self { pointer, context };
        // SAFETY: the memory is ours. The wait keeps the zeros from landing on the NIC's data.
        this.context.enter(|| unsafe {
            call!(cuMemsetD8_v2(pointer, 0, size))?;
            call!(cuStreamSynchronize(core::ptr::null_mut()))
        })?;
        Ok(this)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours. Only a context that has failed refuses, and it has no memory.
        let _ = (self.context).enter(|| unsafe { call!(cuMemFree_v2(self.pointer)) });
    }
}

/// Where a range of GPU memory lives.
pub(super) struct Residence {
    pub gpu: Gpu,
    pub context: Context,
    pub rdma_capable: bool,
}

impl Residence {
    /// # Safety
    /// If the range is GPU memory, it and its context outlive the result.
    pub unsafe fn of(pointer: u64, len: usize) -> Result<Self, Error> {
        driver::start()?;
        let mut context: CUcontext = core::ptr::null_mut();
        let (mut kind, mut managed, mut ordinal, mut capable) = (0u32, 0u32, 0u32, 0u32);
        let (mut start, mut size) = (0u64, 0usize);
        let outputs: [(_, *mut c_void); 7] = [
            (CU_POINTER_ATTRIBUTE_CONTEXT, (&raw mut context).cast()),
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut kind).cast()),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, (&raw mut managed).cast()),
            (
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                (&raw mut ordinal).cast(),
            ),
            (
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                (&raw mut start).cast(),
            ),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, (&raw mut size).cast()),
            (
                CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
                (&raw mut capable).cast(),
            ),
        ];
        let (mut which, mut to) = (outputs.map(|pair| pair.0), outputs.map(|pair| pair.1));
        let (count, which, to) = (outputs.len() as c_uint, which.as_mut_ptr(), to.as_mut_ptr());
        // SAFETY: each output has its attribute's size. An unknown pointer gives empty values.
        unsafe { call!(cuPointerGetAttributes(count, which, to, pointer)) }?;
        if managed != 0 {
            return Err(Error::Managed);
        }
        if kind != CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 {
            return Err(Error::NotGpuMemory(pointer));
        }
        let room = (start + size as u64).saturating_sub(pointer) as usize;
        if len > room {
            return Err(Error::OutOfBounds { len, room });
        }
        let gpu = Gpu::open(ordinal)?;
        // Memory from pools and from cuMemCreate belongs to no context.
        let context = match context.is_null() {
            true => Context::primary(gpu.device)?,
            // SAFETY: it is the memory's context, which the caller keeps alive.
            false => unsafe { Context::foreign(context) },
        };
        Ok(Self {
            gpu,
            context,
            rdma_capable: capable != 0,
        })
    }

    /// Makes synchronous copies to the allocation wait until they are done, so that the NIC never
    /// reads or overtakes a copy that has returned.
    pub fn synchronise_copies(&self, pointer: u64) -> Result<(), Error> {
        const CU_CTX_SYNC_MEMOPS: c_uint = 0x80;
        type SetFlags = unsafe extern "C" fn(c_uint) -> CUresult;
        let (on, mut flags) = (1u32, 0);
        // SAFETY: a context is current, the value has the attribute's size, `flags` is writable,
        // and `SetFlags` is the function's type.
        self.context.enter(|| unsafe {
            let on = (&raw const on).cast();
            match call!(cuPointerSetAttribute(
                on,
                CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                pointer
            )) {
                // Memory from cuMemCreate has no such attribute, but a whole context does.
                Err(error) if error.is(CUresult::CUDA_ERROR_NOT_SUPPORTED) => {
                    let set = driver::function::<SetFlags>("cuCtxSetFlags").ok_or_else(|| {
                        Error::NoDriver("memory from cuMemCreate needs CUDA 12.1 or later".into())
                    })?;
                    call!(cuCtxGetFlags(&mut flags))?;
                    driver::check("cuCtxSetFlags", set(flags | CU_CTX_SYNC_MEMOPS))
                }
                other => other,
            }
        })
    }

    /// Exports the host pages that hold a range, and gives the range's offset in them. The GPU
    /// supports dma-buf.
    pub fn export(&self, pointer: u64, len: usize) -> Result<(OwnedFd, u64), Error> {
        let exported = GpuMemory::enter(pointer).and_then(|memory| memory.export(pointer, len));
        exported.map_err(|failure| Error::of_driver(failure, pointer))
    }
}
