//! The CUDA context in which a region's calls run.

use cudarc::driver::sys::{CUcontext, CUdevice};

use super::Error;
use super::driver::call;

pub(super) struct Context {
    raw: CUcontext,
    /// The GPU whose primary context this retains, unless the context is the application's.
    retained: Option<CUdevice>,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: any number of threads may have one context current at once.
unsafe impl Sync for Context {}

impl Context {
    /// The context that the CUDA runtime, PyTorch and cudarc share. `device` is from the driver.
    pub fn primary(device: CUdevice) -> Result<Self, Error> {
        let mut raw = core::ptr::null_mut();
        // SAFETY: the driver has been started, and `raw` is writable.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        let retained = Some(device);
        Ok(Self { raw, retained })
    }

    /// # Safety
    /// `raw` outlives the result.
    pub unsafe fn foreign(raw: CUcontext) -> Self {
        let retained = None;
        Self { raw, retained }
    }

    /// Runs `work` with this context current, and then restores the thread's own.
    pub fn enter<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        // SAFETY: the context is live.
        unsafe { call!(cuCtxPushCurrent_v2(self.raw)) }?;
        let result = work();
        // SAFETY: this undoes the push, and the output is writable.
        let popped = unsafe { call!(cuCtxPopCurrent_v2(&mut core::ptr::null_mut())) };
        result.and_then(|value| popped.map(|()| value))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(device) = self.retained {
            // SAFETY: `primary` retained it once. Only a driver that has shut down refuses.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(device)) };
        }
    }
}
