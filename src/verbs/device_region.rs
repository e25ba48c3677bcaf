//! Registering memory that the CPU must not touch, such as a GPU's.

use core::ffi::{c_int, c_uint};
use core::fmt;
use core::ops::Deref;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};

use super::error::{ensure_match, in_range};
use super::handle::{Handle, locked};
use super::loopback::Loopback;
use super::mapping::page_size;
use super::registered::{NO_MORE_REGIONS, Registered, completed};
use super::{Device, Error, sys};
use crate::region::local::DeviceMemory;
use crate::region::registration::Access;

/// Registered device memory. It has the methods of [`ringbell::Region`](crate::Region), less those
/// that touch its bytes.
///
/// Dropping it deregisters the memory. A request or a peer that still names it fails.
pub struct DeviceRegion {
    view: crate::region::local::Region<'static, DeviceMemory>,
    registered: Registered,
    /// One for all of a device's regions, which keep it alive.
    loopback: Arc<Mutex<Option<Loopback>>>,
}

type RegisterDmaBuf =
    unsafe extern "C" fn(*mut sys::ibv_pd, u64, usize, u64, c_int, c_int) -> *mut sys::ibv_mr;

/// `ibv_reg_dmabuf_mr`, which is younger than the oldest rdma-core that ringbell loads.
fn dma_buf_call() -> Result<RegisterDmaBuf, Error> {
    static CALL: OnceLock<Option<RegisterDmaBuf>> = OnceLock::new();
    // SAFETY: that is the function's type, and libmlx5 keeps the library loaded for good.
    let call = CALL.get_or_init(|| unsafe {
        let library = libloading::Library::new("libibverbs.so.1").ok()?;
        library.get(b"ibv_reg_dmabuf_mr").ok().map(|call| *call)
    });
    call.ok_or(Error::NoDmaBuf)
}

/// A dma-buf's size, which kernels before 5.3 do not give.
fn size_of_file(fd: BorrowedFd<'_>) -> Option<u64> {
    // SAFETY: zeros are a `stat`, and it is writable. On failure its size stays 0.
    let size = unsafe {
        let mut status: libc::stat = core::mem::zeroed();
        libc::fstat(fd.as_raw_fd(), &mut status);
        status.st_size
    };
    (size > 0).then_some(size as u64)
}

impl Device {
    /// Registers `len` bytes of a dma-buf, from `offset` on. `address` stands for the first as a
    /// pointer does for host memory, and has the same place in a host page as `offset`: pass the
    /// device pointer, or `offset`. With [`Access::VIRTUAL_ADDRESS`] it is the region's address.
    ///
    /// The kernel keeps the buffer alive, so `fd` may be closed at once. It allows no windows on a
    /// dma-buf, so the region does not get [`Access::WINDOWS`], and a binding to it is refused.
    pub fn register_dma_buf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        address: u64,
        access: Access,
    ) -> Result<DeviceRegion, Error> {
        ensure_match(
            offset % page_size() == address % page_size(),
            "a dma-buf region's offset and address must have the same place in a host page",
        )?;
        if let Some(size) = size_of_file(fd) {
            let end = offset.saturating_add(len as u64);
            in_range("the region's end within the dma-buf", end, 1, size)?;
        }
        let access = access.difference(Access::WINDOWS);
        self.register_on_device(access, || {
            self.register_with((address, len), access, |address, flags| {
                self.try_dma_buf(fd.as_raw_fd(), offset, len, address, flags)
            })
        })
    }

    /// Whether rdma-core, the kernel and this device can all register dma-bufs.
    pub fn supports_dma_buf(&self) -> bool {
        // Only a kernel that has the call gets as far as refusing the descriptor.
        (self.try_dma_buf(-1, 0, 1, 0, 0)).is_err_and(|error| error.errno() == Some(libc::EBADF))
    }

    fn try_dma_buf(
        &self,
        fd: c_int,
        offset: u64,
        len: usize,
        address: u64,
        flags: c_uint,
    ) -> Result<Handle<sys::ibv_mr>, Error> {
        let register = dma_buf_call()?;
        // SAFETY: the domain is live, the kernel checks the rest, and the region is ours alone.
        let handle = unsafe {
            let region = register(self.0.pd.raw(), offset, len, address, fd, flags as c_int);
            Handle::own(region, self.0.api.ibv_dereg_mr)
        };
        handle.ok_or_else(|| match io::Error::last_os_error().raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => Error::NoDmaBuf,
            _ => Error::last("ibv_reg_dmabuf_mr").if_exhausted(NO_MORE_REGIONS),
        })
    }

    /// Registers device memory by its address, through a kernel module such as nvidia-peermem.
    ///
    /// # Safety
    /// The range is device memory, and is not freed before the region is dropped.
    pub unsafe fn register_peer_memory(
        &self,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<DeviceRegion, Error> {
        let start = core::ptr::without_provenance_mut(address as usize);
        // SAFETY: the caller keeps the range until the region drops.
        self.register_on_device(access, || unsafe {
            self.register_range(start, len, access)
        })
    }

    fn register_on_device(
        &self,
        access: Access,
        register: impl FnOnce() -> Result<Registered, Error>,
    ) -> Result<DeviceRegion, Error> {
        let registered = match completed(access)?.contains(Access::LOCAL_WRITE) {
            true => self.0.scatter.admit(register),
            false => register(),
        }?;
        // SAFETY: the registration is true, and lasts as long as the view.
        let view = unsafe { crate::region::local::Region::device(registered.registration) }?;

        let mut shared = locked(&self.0.loopback);
        let loopback = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&loopback);
        Ok(DeviceRegion {
            view,
            registered,
            loopback,
        })
    }
}

impl DeviceRegion {
    /// Makes the data of every completion polled so far visible to the device that owns the memory,
    /// by having the NIC read one byte of it. That takes a round trip over PCIe, and the first call
    /// creates a QP.
    pub fn flush(&self) -> Result<(), Error> {
        let byte = (self.slice(..1)).map_err(|error| Error::Flush(io::Error::other(error)))?;
        let mut kept = locked(&self.loopback);
        let mut loopback = kept
            .take()
            .map_or_else(|| Loopback::new(&self.registered.device), Ok)?;
        // A QP that fails is dropped, and the next call starts afresh.
        loopback.read(byte)?;
        *kept = Some(loopback);
        Ok(())
    }

    /// As dropping it, but if the NIC refuses to let go, the region comes back with the error.
    #[expect(clippy::result_large_err, reason = "the region must not be lost")]
    pub fn deregister(mut self) -> Result<(), (Error, Self)> {
        self.try_deregister().map_err(|error| (error, self))
    }

    #[cfg(feature = "capi-all")]
    pub(crate) fn device(&self) -> &Device {
        &self.registered.device
    }

    /// After it has worked, the region may only be dropped.
    pub(crate) fn try_deregister(&mut self) -> Result<(), Error> {
        self.registered.deregister()
    }

    /// The verbs object, for calls that ringbell does not wrap.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.registered.as_raw()
    }
}

impl Deref for DeviceRegion {
    type Target = crate::region::local::Region<'static, DeviceMemory>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.view
    }
}

impl fmt::Debug for DeviceRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("DeviceRegion").field(self.registration())).finish()
    }
}
