//! The CUDA driver, if the program has loaded it. The types are those of `cuda.h`.
//!
//! It needs no current context and no `cuda` feature: a pointer tells the driver all.

use core::ffi::{CStr, c_char, c_int, c_uint, c_void};
use core::ptr::null_mut;
use std::os::fd::{FromRawFd, OwnedFd};
use std::string::String;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};

use super::Host;
use crate::verbs::page_size;

type Handle = *mut c_void;

/// Declares `Api`, which has these functions of a library.
macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Api {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
            #[allow(dead_code, reason = "it keeps the functions loaded")]
            library: libloading::Library,
        }

        impl Api {
            /// # Safety
            /// The library's functions of these names have these types.
            unsafe fn of(library: libloading::Library) -> Option<Self> {
                Some(Self {
                    // SAFETY: the type is right, and the library is kept with the function.
                    $($name: *unsafe { library.get(concat!(stringify!($name), "\0").as_bytes()) }.ok()?,)*
                    library,
                })
            }
        }
    };
}
pub(super) use functions;

functions! {
    cuGetErrorName(c_int, *mut *const c_char) -> c_int;
    cuPointerGetAttributes(c_uint, *const c_int, *const Handle, u64) -> c_int;
    cuDeviceGet(*mut c_int, c_int) -> c_int;
    cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
    cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
    cuDevicePrimaryCtxRelease_v2(c_int) -> c_int;
    cuCtxPushCurrent_v2(Handle) -> c_int;
    cuCtxPopCurrent_v2(*mut Handle) -> c_int;
    cuThreadExchangeStreamCaptureMode(*mut c_int) -> c_int;
    cuStreamCreate(*mut Handle, c_uint) -> c_int;
    cuStreamDestroy_v2(Handle) -> c_int;
    cuStreamSynchronize(Handle) -> c_int;
    cuMemcpyAsync(u64, u64, usize, Handle) -> c_int;
}

fn api() -> Option<&'static Api> {
    static API: OnceLock<Api> = OnceLock::new();
    API.get().or_else(|| {
        // SAFETY: this loads nothing new, and the types are the driver's.
        let api = unsafe {
            let library = Library::open(Some("libcuda.so.1"), RTLD_LAZY | libc::RTLD_NOLOAD);
            Api::of(library.ok()?.into())?
        };
        Some(API.get_or_init(|| api))
    })
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("it is not memory that a loaded CUDA driver knows")]
    NotGpuMemory,
    #[error("{call} failed: {name} ({code})")]
    Call {
        call: &'static str,
        code: u32,
        name: String,
    },
}

impl Api {
    fn check(&self, call: &'static str, code: c_int) -> Result<(), Failure> {
        if code == 0 {
            return Ok(());
        }
        let mut name = core::ptr::null();
        // SAFETY: `name` is writable, and on success is a static C string.
        let name = match unsafe { (self.cuGetErrorName)(code, &mut name) } {
            // SAFETY: the call has succeeded.
            0 => unsafe { CStr::from_ptr(name) }.to_string_lossy().into(),
            _ => "an unknown error".into(),
        };
        let code = code as u32;
        Err(Failure::Call { call, code, name })
    }
}

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($api:ident.$name:ident($($argument:expr),*)) => {
        $api.check(stringify!($name), ($api.$name)($($argument),*))
    };
}

/// What a copy waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stream {
    /// The default stream, as `cudaMemcpy` does.
    Default,
    /// Nothing, since the program's kernels may be waiting for the bytes.
    Own,
}

/// The context of an address, which is null for memory from `cuMemCreate`, and its `CUdevice`.
pub(super) fn locate(address: u64) -> Result<(Handle, c_int), Failure> {
    /// `CU_POINTER_ATTRIBUTE_CONTEXT`, `_MEMORY_TYPE` and `_DEVICE_ORDINAL`.
    const WANTED: [c_int; 3] = [1, 2, 9];
    const CU_MEMORYTYPE_DEVICE: c_uint = 2;
    let api = api().ok_or(Failure::NotGpuMemory)?;
    let (mut context, mut kind, mut ordinal): (Handle, c_uint, c_int) = (null_mut(), 0, 0);
    let mut device = 0;
    let places: [Handle; 3] = [
        (&raw mut context).cast(),
        (&raw mut kind).cast(),
        (&raw mut ordinal).cast(),
    ];
    // SAFETY: each place suits its attribute, and `device` is writable.
    unsafe {
        call!(api.cuPointerGetAttributes(3, WANTED.as_ptr(), places.as_ptr(), address))?;
        (kind == CU_MEMORYTYPE_DEVICE)
            .then_some(())
            .ok_or(Failure::NotGpuMemory)?;
        call!(api.cuDeviceGet(&mut device, ordinal))?;
    }
    Ok((context, device))
}

/// Whether the driver lets `mmap` map the dma-bufs of this `CUdevice`.
pub(super) fn has_mappable_dma_bufs(device: c_int) -> bool {
    const CU_DEVICE_ATTRIBUTE_DMA_BUF_MMAP_SUPPORTED: c_int = 152;
    let (which, mut value) = (CU_DEVICE_ATTRIBUTE_DMA_BUF_MMAP_SUPPORTED, 0);
    // SAFETY: `value` is writable. A driver refuses an attribute that is newer than itself.
    let known = |api: &Api| unsafe { (api.cuDeviceGetAttribute)(&mut value, which, device) == 0 };
    api().is_some_and(known) && value != 0
}

/// Keeps the context of some GPU memory current on this thread.
pub(crate) struct GpuMemory {
    api: &'static Api,
    pub device: c_int,
    is_retained: bool,
    /// Null until it has been pushed.
    context: Handle,
}

impl GpuMemory {
    pub fn enter(address: u64) -> Result<Self, Failure> {
        let ((mut context, device), api) = (locate(address)?, api().ok_or(Failure::NotGpuMemory)?);
        let mut this = Self {
            api,
            device,
            is_retained: false,
            context: null_mut(),
        };
        // SAFETY: `context` is writable, and then is the memory's own or has been retained.
        unsafe {
            if context.is_null() {
                call!(api.cuDevicePrimaryCtxRetain(&mut context, device))?;
                this.is_retained = true;
            }
            call!(api.cuCtxPushCurrent_v2(context))?;
        }
        this.context = context;
        Ok(this)
    }

    /// Exports the host pages that hold a range as a dma-buf, and gives the range's offset in it.
    pub fn export(&self, pointer: u64, len: usize) -> Result<(OwnedFd, u64), Failure> {
        const INVALID_VALUE: u32 = 1;
        /// `CU_POINTER_ATTRIBUTE_RANGE_START_ADDR` and `_RANGE_SIZE`.
        const RANGE: [c_int; 2] = [11, 12];
        match self.export_exactly(pointer, len) {
            // Small allocations share pages. The driver may refuse a page whose start has been
            // freed, but not when it comes with the whole of a live allocation.
            Err(Failure::Call {
                code: INVALID_VALUE,
                ..
            }) => {
                let (api, mut start, mut size) = (self.api, 0u64, 0usize);
                let places: [Handle; 2] = [(&raw mut start).cast(), (&raw mut size).cast()];
                // SAFETY: each place suits its attribute.
                unsafe {
                    call!(api.cuPointerGetAttributes(2, RANGE.as_ptr(), places.as_ptr(), pointer))
                }?;
                let (fd, offset) = self.export_exactly(start, size)?;
                Ok((fd, offset + (pointer - start)))
            }
            exported => exported,
        }
    }

    fn export_exactly(&self, pointer: u64, len: usize) -> Result<(OwnedFd, u64), Failure> {
        const CALL: &str = "cuMemGetHandleForAddressRange";
        const DMA_BUF_FD: c_int = 1;
        const NOT_FOUND: c_int = 500;
        type Export = unsafe extern "C" fn(*mut c_int, u64, usize, c_int, u64) -> c_int;
        let ((offset, size), mut fd) = (place_in_pages(pointer, len, page_size()), -1);
        // SAFETY: that is the function's type, and on success it gives a descriptor that is ours.
        unsafe {
            let export = self.api.library.get::<Export>(CALL.as_bytes());
            let code = export.map_or(NOT_FOUND, |export| {
                export(&mut fd, pointer - offset, size, DMA_BUF_FD, 0)
            });
            (self.api.check(CALL, code)).map(|()| (OwnedFd::from_raw_fd(fd), offset))
        }
    }

    pub fn wait_for_default_stream(&self) -> Result<(), Failure> {
        let api = self.api;
        // SAFETY: a context is current.
        unsafe { call!(api.cuStreamSynchronize(null_mut())) }
    }

    /// # Safety
    /// The bytes at `address` are this memory's, and may be written if the copy does that.
    pub unsafe fn copy(&self, address: u64, host: Host<'_>, stream: Stream) -> Result<(), Failure> {
        const CU_STREAM_NON_BLOCKING: c_uint = 1;
        const CU_STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
        let (api, len) = (self.api, host.len());
        let (to, from) = match host {
            Host::From(bytes) => (address, bytes.as_ptr().expose_provenance() as u64),
            Host::To(bytes) => (bytes.as_mut_ptr().expose_provenance() as u64, address),
        };
        // SAFETY: both ranges have `len` bytes, and the host's outlives the wait.
        let copy_on = |stream| unsafe {
            call!(api.cuMemcpyAsync(to, from, len, stream))?;
            call!(api.cuStreamSynchronize(stream))
        };
        if stream == Stream::Default {
            return copy_on(null_mut());
        }
        let (mut own, mut mode) = (null_mut(), CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: a context is current, the outputs are writable, and the stream is ours.
        unsafe {
            // In any other mode, the wait would spoil a graph that some thread is capturing.
            call!(api.cuThreadExchangeStreamCaptureMode(&mut mode))?;
            let copied =
                call!(api.cuStreamCreate(&mut own, CU_STREAM_NON_BLOCKING)).and_then(|()| {
                    let copied = copy_on(own);
                    (api.cuStreamDestroy_v2)(own);
                    copied
                });
            (api.cuThreadExchangeStreamCaptureMode)(&mut mode);
            copied
        }
    }
}

impl Drop for GpuMemory {
    fn drop(&mut self) {
        // SAFETY: each undoes what `enter` did, on this thread.
        unsafe {
            if !self.context.is_null() {
                (self.api.cuCtxPopCurrent_v2)(&mut self.context);
            }
            if self.is_retained {
                (self.api.cuDevicePrimaryCtxRelease_v2)(self.device);
            }
        }
    }
}

/// A range's offset in the pages that hold it, and their size together.
fn place_in_pages(pointer: u64, len: usize, page: u64) -> (u64, usize) {
    let offset = pointer % page;
    (
        offset,
        (offset + len as u64).next_multiple_of(page) as usize,
    )
}

#[cfg(test)]
mod tests {
    use super::place_in_pages;

    #[test]
    fn an_export_is_rounded_outward_to_the_hosts_own_page_size() {
        assert_eq!(place_in_pages(0x7_1200, 0x100, 0x1000), (0x200, 0x1000));
        assert_eq!(
            place_in_pages(0x7_1200, 0x100, 0x1_0000),
            (0x1200, 0x1_0000)
        );
        assert_eq!(place_in_pages(0x7_ffff, 2, 0x1_0000), (0xffff, 0x2_0000));
        assert_eq!(place_in_pages(0x7_0000, 0x1_0000, 0x1_0000), (0, 0x1_0000));
    }
}
