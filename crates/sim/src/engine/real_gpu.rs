//! The memory of a real GPU, which the sim reaches by copying through the program's own libcuda.

use super::report;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

type Handle = *mut c_void;

struct Driver {
    attributes: unsafe extern "C" fn(u32, *const i32, *const *mut c_void, usize) -> i32,
    retain: unsafe extern "C" fn(*mut Handle, i32) -> i32,
    release: unsafe extern "C" fn(i32) -> i32,
    push: unsafe extern "C" fn(Handle) -> i32,
    pop: unsafe extern "C" fn(*mut Handle) -> i32,
    create_stream: unsafe extern "C" fn(*mut Handle, u32) -> i32,
    destroy_stream: unsafe extern "C" fn(Handle) -> i32,
    wait: unsafe extern "C" fn(Handle) -> i32,
    copy: unsafe extern "C" fn(usize, usize, usize, Handle) -> i32,
}

/// # Safety
/// `library` stays loaded, and `F` is the function's type.
unsafe fn function<F>(library: Handle, name: &CStr) -> Option<F> {
    // SAFETY: the library is loaded, and the address is that of a function of type `F`.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// The driver, if the program has loaded one.
fn driver() -> Option<&'static Driver> {
    static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
    if let Some(driver) = DRIVER.get() {
        return driver.as_ref();
    }
    // A child that is forked during a `dlopen` inherits a broken loader. One that uses a GPU is
    // lost anyway.
    if std::fs::read_to_string("/proc/self/maps").is_ok_and(|maps| !maps.contains("libcuda")) {
        return None;
    }
    // SAFETY: nothing new is loaded, the handle is never closed, and the types are the driver's.
    unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if library.is_null() {
            return None;
        }
        let find = || {
            Some(Driver {
                attributes: function(library, c"cuPointerGetAttributes")?,
                retain: function(library, c"cuDevicePrimaryCtxRetain")?,
                release: function(library, c"cuDevicePrimaryCtxRelease_v2")?,
                push: function(library, c"cuCtxPushCurrent_v2")?,
                pop: function(library, c"cuCtxPopCurrent_v2")?,
                create_stream: function(library, c"cuStreamCreate")?,
                destroy_stream: function(library, c"cuStreamDestroy_v2")?,
                wait: function(library, c"cuStreamSynchronize")?,
                copy: function(library, c"cuMemcpyAsync")?,
            })
        };
        DRIVER.get_or_init(find).as_ref()
    }
}

/// What the driver knows of an address.
struct Place {
    context: Handle,
    gpu: i32,
    rdma_capable: bool,
}

fn check(code: i32) -> Result<(), i32> {
    if code == 0 { Ok(()) } else { Err(code) }
}

impl Driver {
    fn locate(&self, address: usize) -> Result<Place, i32> {
        // CU_POINTER_ATTRIBUTE_CONTEXT, _MEMORY_TYPE, _DEVICE_ORDINAL and
        // _IS_GPU_DIRECT_RDMA_CAPABLE.
        const WHICH: [i32; 4] = [1, 2, 9, 15];
        const DEVICE_MEMORY: u32 = 2;
        let (mut context, mut kind, mut gpu, mut capable) = (Handle::default(), 0u32, -1, 0u32);
        let to = [
            (&raw mut context).cast(),
            (&raw mut kind).cast(),
            (&raw mut gpu).cast(),
            (&raw mut capable).cast(),
        ];
        // SAFETY: each output has its attribute's size.
        check(unsafe { (self.attributes)(4, WHICH.as_ptr(), to.as_ptr(), address) })?;
        Ok(Place {
            context,
            gpu,
            rdma_capable: kind == DEVICE_MEMORY && capable != 0,
        })
    }

    /// Copies on a stream of its own, so that it waits for none of the program's kernels.
    ///
    /// # Safety
    /// `context` is live. Of `to` and `from`, the host's address is valid for `len` bytes.
    unsafe fn copy_in(
        &self,
        context: Handle,
        to: usize,
        from: usize,
        len: usize,
    ) -> Result<(), i32> {
        const NON_BLOCKING: u32 = 1;
        let mut stream = null_mut();
        // SAFETY: the host's side has `len` bytes, and the driver checks the GPU's. The stream is
        // ours, and the pop undoes the push.
        unsafe {
            check((self.push)(context))?;
            let result = check((self.create_stream)(&mut stream, NON_BLOCKING)).and_then(|()| {
                let queued = check((self.copy)(to, from, len, stream));
                let done = check((self.wait)(stream));
                (self.destroy_stream)(stream);
                queued.and(done)
            });
            (self.pop)(&mut null_mut());
            result
        }
    }

    /// # Safety
    /// `on_gpu` is `to` or `from`, and the other is valid for `len` bytes.
    unsafe fn copy_at(&self, on_gpu: usize, to: usize, from: usize, len: usize) -> Result<(), i32> {
        let mut place = self.locate(on_gpu)?;
        // SAFETY: the host's side has `len` bytes, and the context is live. The release undoes the
        // retain.
        unsafe {
            if !place.context.is_null() {
                return self.copy_in(place.context, to, from, len);
            }
            // Memory from cuMemCreate belongs to no context.
            check((self.retain)(&mut place.context, place.gpu))?;
            let result = self.copy_in(place.context, to, from, len);
            (self.release)(place.gpu);
            result
        }
    }
}

/// Whether the range is GPU memory of a kind that the driver lets a NIC reach.
pub(super) fn holds(address: usize, len: usize) -> bool {
    let open = |at| driver().is_some_and(|it| it.locate(at).is_ok_and(|at| at.rdma_capable));
    let last = len.checked_sub(1).and_then(|len| address.checked_add(len));
    last.is_some_and(|last| open(address) && open(last))
}

/// Copies `len` bytes between the host and GPU memory. `on_gpu` is `to` or `from`.
///
/// # Safety
/// The other address is valid for that many bytes.
pub(super) unsafe fn copy(on_gpu: usize, to: usize, from: usize, len: usize) {
    let Some(driver) = driver().filter(|_| len > 0) else {
        return;
    };
    // SAFETY: the host's side has `len` bytes, and the driver checks the GPU's.
    if let Err(code) = unsafe { driver.copy_at(on_gpu, to, from, len) } {
        report::print(format_args!(
            "CUDA error {code} lost {len} bytes at {on_gpu:#x}: was registered GPU memory freed?"
        ));
    }
}
