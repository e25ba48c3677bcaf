//! Loading libcuda. cudarc panics on a missing library or function, so each is checked here first.

use core::ffi::CStr;
use std::format;
use std::string::String;
use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUresult};

use super::Error;

/// Every function that is called without asking [`function`] first. CUDA 11.3 has them all.
const REQUIRED: [&str; 23] = [
    "cuInit",
    "cuGetErrorName",
    "cuDriverGetVersion",
    "cuDeviceGet",
    "cuDeviceGetCount",
    "cuDeviceGetName",
    "cuDeviceGetPCIBusId",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxRetain",
    "cuDevicePrimaryCtxRelease_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuCtxGetFlags",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamSynchronize",
    "cuThreadExchangeStreamCaptureMode",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemsetD8_v2",
    "cuMemcpyAsync",
    "cuPointerGetAttributes",
    "cuPointerSetAttribute",
];

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::cuda::driver::check(stringify!($name), cudarc::driver::sys::$name($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(call: &'static str, result: CUresult) -> Result<(), Error> {
    result.result().map_err(|error| failure(call, error))
}

pub(super) fn failure(call: &'static str, error: DriverError) -> Error {
    let name = error.error_name().map(CStr::to_string_lossy);
    Error::Call {
        call,
        code: error.0 as u32,
        name: name.unwrap_or("an unknown error".into()).into(),
    }
}

impl Error {
    pub(super) fn is(&self, result: CUresult) -> bool {
        matches!(*self, Self::Call { code, .. } if code == result as u32)
    }
}

/// A function that older drivers lack.
///
/// # Safety
/// libcuda is present, and `F` is the function's type.
pub(super) unsafe fn function<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller gives the function's true type. The library is never unloaded.
    unsafe { sys::culib().get::<F>(name).ok().map(|function| *function) }
}

/// # Safety
/// libcuda is present.
pub(super) unsafe fn has(name: &str) -> bool {
    // SAFETY: the function is never called, so any type will do.
    unsafe { function::<unsafe extern "C" fn()>(name).is_some() }
}

/// Loads libcuda. After this has succeeded, the `REQUIRED` functions may be called.
pub(super) fn load() -> Result<(), Error> {
    static LOADED: OnceLock<Result<(), String>> = OnceLock::new();
    // SAFETY: libcuda's initialisers ask nothing of the caller.
    let loaded = LOADED.get_or_init(|| unsafe {
        if !sys::is_culib_present() {
            return Err("libcuda.so.1 cannot be loaded".into());
        }
        let missing = REQUIRED.into_iter().find(|name| !has(name));
        missing.map_or(Ok(()), |name| {
            Err(format!("libcuda is too old to have {name}"))
        })
    });
    loaded.clone().map_err(Error::NoDriver)
}

/// Loads and starts the driver.
pub(super) fn start() -> Result<(), Error> {
    load()?;
    // SAFETY: the library is loaded, and the call may be repeated.
    unsafe { call!(cuInit(0)) }.map_err(|error| {
        if error.is(CUresult::CUDA_ERROR_NO_DEVICE) {
            Error::NoGpu
        } else if error.is(CUresult::CUDA_ERROR_STUB_LIBRARY) {
            Error::NoDriver("the libcuda that was found is the toolkit's stub".into())
        } else if error.is(CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH) {
            Error::NoDriver("libcuda and the kernel's module differ in version".into())
        } else {
            error
        }
    })
}
