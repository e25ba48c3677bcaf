//! Registering memory that the CPU must not touch, such as a GPU's.

use core::ffi::c_int;
use core::fmt;
use core::ops::Deref;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::error::{in_range, matching};
use super::handle::Handle;
use super::loopback::Loopback;
use super::region::{nic_rights, page_size, registration_of};
use super::{Device, Error, sys};
use crate::{Access, DeviceMemory};

/// Registered device memory. It has the methods of [`ringbell::Region`](crate::Region), less those
/// that touch its bytes.
///
/// Dropping it deregisters the memory. First finish the requests that name it.
pub struct DeviceRegion {
    view: crate::Region<'static, DeviceMemory>,
    handle: Handle<sys::ibv_mr>,
    /// One for all of a device's regions, which keep it alive.
    loopback: Arc<Mutex<Option<Loopback>>>,
    device: Device,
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
    /// Registers `len` bytes of a dma-buf, from `offset` on. Requests know the first as `address`,
    /// which has the same place in a host page as `offset`: pass the device pointer, or `offset`.
    ///
    /// The kernel keeps the buffer alive, so `fd` may be closed at once.
    pub fn register_dma_buf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        address: u64,
        access: Access,
    ) -> Result<DeviceRegion, Error> {
        matching(
            offset % page_size() == address % page_size(),
            "a dma-buf region's offset and address must have the same place in a host page",
        )?;
        if let Some(size) = size_of_file(fd) {
            let end = offset.saturating_add(len as u64);
            in_range("the region's end within the dma-buf", end, 1, size)?;
        }
        self.register_on_device(address, len, access, |rights| {
            self.try_dma_buf(fd.as_raw_fd(), offset, len, address, rights)
        })
    }

    /// Whether rdma-core, the kernel and this device can all register dma-bufs.
    pub fn supports_dma_buf(&self) -> bool {
        // Only a kernel that has the call gets as far as refusing the descriptor.
        matches!(
            self.try_dma_buf(-1, 0, 1, 0, Access::empty()),
            Err(Error::Call { error, .. }) if error.raw_os_error() == Some(libc::EBADF)
        )
    }

    fn try_dma_buf(
        &self,
        fd: c_int,
        offset: u64,
        len: usize,
        address: u64,
        rights: Access,
    ) -> Result<Handle<sys::ibv_mr>, Error> {
        let (register, rights) = (dma_buf_call()?, rights.bits() as c_int);
        // SAFETY: the domain is live, the kernel checks the rest, and the region is ours alone.
        let handle = unsafe {
            let region = register(self.0.pd.raw(), offset, len, address, fd, rights);
            Handle::own(region, self.0.api.ibv_dereg_mr)
        };
        handle.ok_or_else(|| match io::Error::last_os_error().raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => Error::NoDmaBuf,
            _ => Error::last("ibv_reg_dmabuf_mr"),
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
        self.register_on_device(address, len, access, |rights| {
            // SAFETY: passed on to the caller.
            unsafe { self.register_range(start, len, rights) }
        })
    }

    fn register_on_device(
        &self,
        address: u64,
        len: usize,
        access: Access,
        register: impl FnOnce(Access) -> Result<Handle<sys::ibv_mr>, Error>,
    ) -> Result<DeviceRegion, Error> {
        self.check_len(len)?;
        in_range("a region's address", address, 0, u64::MAX - len as u64)?;
        let rights = nic_rights(access);
        let handle = match rights.contains(Access::LOCAL_WRITE) {
            true => self.0.scatter.admit(|| register(rights)),
            false => register(rights),
        }?;
        // SAFETY: the registration is true, and lasts as long as the view.
        let view =
            unsafe { crate::Region::device(registration_of(&handle, address, len, rights)) }?;

        let mut shared = (self.0.loopback.lock()).unwrap_or_else(PoisonError::into_inner);
        let loopback = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&loopback);
        Ok(DeviceRegion {
            view,
            handle,
            loopback,
            device: self.clone(),
        })
    }
}

impl DeviceRegion {
    /// Makes the data of every completion polled so far visible to the device that owns the memory,
    /// by having the NIC read one byte of it. That takes a round trip over PCIe, and the first call
    /// creates a QP.
    pub fn flush(&self) -> Result<(), Error> {
        let byte = (self.slice(..1)).map_err(|error| Error::Flush(io::Error::other(error)))?;
        let mut kept = self.loopback.lock().unwrap_or_else(PoisonError::into_inner);
        let mut loopback = kept
            .take()
            .map_or_else(|| Loopback::new(&self.device), Ok)?;
        // A QP that fails is dropped, and the next call starts afresh.
        loopback.read(byte)?;
        *kept = Some(loopback);
        Ok(())
    }

    /// Deregisters the memory, and says whether the NIC has surely let go of it.
    #[cfg(feature = "cuda")]
    pub(crate) fn close(self) -> bool {
        self.handle.close()
    }

    /// The verbs object, for calls that ringbell does not wrap.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.handle.raw()
    }
}

impl Deref for DeviceRegion {
    type Target = crate::Region<'static, DeviceMemory>;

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
