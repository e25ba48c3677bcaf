//! Copies a few bytes to GPU memory, through the CUDA driver if the program has loaded that.

use core::ffi::{c_int, c_uint, c_void};
use core::ptr::null_mut;

use libloading::os::unix::{Library, RTLD_LAZY};

type Handle = *mut c_void;

/// Calls a function of the driver, and returns from the caller unless that succeeds.
macro_rules! cuda {
    ($driver:ident.$name:ident($($argument:expr => $type:ty),*)) => {{
        let name = concat!(stringify!($name), "\0").as_bytes();
        let function = $driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(name).ok()?;
        (function($($argument),*) == 0).then_some(())
    }};
}

/// Says whether the bytes have reached `address`.
pub(crate) fn copy(address: u64, bytes: &[u8]) -> bool {
    // SAFETY: this loads nothing new, and the types are those of cuda.h.
    unsafe {
        Library::open(Some("libcuda.so.1"), RTLD_LAZY | libc::RTLD_NOLOAD)
            .is_ok_and(|driver| copy_in_context(&driver, address, bytes).is_some())
    }
}

/// # Safety
/// `driver` is libcuda.
unsafe fn copy_in_context(driver: &Library, address: u64, bytes: &[u8]) -> Option<()> {
    /// The attributes that give an address's context, its kind of memory and its GPU.
    const WANTED: [c_int; 3] = [1, 2, 9];
    const DEVICE_MEMORY: c_uint = 2;
    let (mut context, mut kind, mut ordinal): (Handle, c_uint, c_int) = (null_mut(), 0, 0);
    let mut places: [Handle; 3] = [
        (&raw mut context).cast(),
        (&raw mut kind).cast(),
        (&raw mut ordinal).cast(),
    ];
    // SAFETY: the types are those of cuda.h, and each place suits its attribute.
    unsafe {
        cuda!(driver.cuPointerGetAttributes(
            3 => c_uint, WANTED.as_ptr() => *const c_int, places.as_mut_ptr() => *mut Handle, address => u64
        ))?;
        (kind == DEVICE_MEMORY).then_some(())?;
        // Mapped virtual memory belongs to no context, and any of its GPU will do.
        let mut borrowed = None;
        if context.is_null() {
            let gpu = borrowed.insert(0);
            cuda!(driver.cuDeviceGet(gpu => *mut c_int, ordinal => c_int))?;
            cuda!(driver.cuDevicePrimaryCtxRetain(&mut context => *mut Handle, *gpu => c_int))?;
        }
        let copied = cuda!(driver.cuCtxPushCurrent_v2(context => Handle)).and_then(|()| {
            let copied = copy_on_own_stream(driver, address, bytes);
            cuda!(driver.cuCtxPopCurrent_v2(&mut context => *mut Handle));
            copied
        });
        if let Some(gpu) = borrowed {
            cuda!(driver.cuDevicePrimaryCtxRelease_v2(gpu => c_int));
        }
        copied
    }
}

/// The default stream would wait for the program's kernels, which may be waiting for these bytes.
///
/// # Safety
/// `driver` is libcuda, and a context that can write `address` is current.
unsafe fn copy_on_own_stream(driver: &Library, address: u64, bytes: &[u8]) -> Option<()> {
    const NON_BLOCKING: c_uint = 1;
    let mut stream: Handle = null_mut();
    // SAFETY: the types are those of cuda.h, and the bytes outlive the wait.
    unsafe {
        cuda!(driver.cuStreamCreate(&mut stream => *mut Handle, NON_BLOCKING => c_uint))?;
        let from = bytes.as_ptr().expose_provenance() as u64;
        let queued = cuda!(driver.cuMemcpyAsync(address => u64, from => u64, bytes.len() => usize, stream => Handle));
        let finished = cuda!(driver.cuStreamSynchronize(stream => Handle));
        cuda!(driver.cuStreamDestroy_v2(stream => Handle));
        queued.and(finished)
    }
}
