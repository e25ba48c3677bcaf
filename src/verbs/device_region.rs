//! Registering memory that the CPU must not touch, such as a GPU's.

use core::ffi::{c_int, c_uint};
use core::fmt;
use core::ops::Deref;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use super::cpu_access::mapping::size_of_file;
use super::cpu_access::{CpuAccess, CpuRoute, Host};
use super::device_bytes::DeviceBytes;
use super::error::{ensure_match, in_range};
use super::handle::Handle;
use super::mapping::page_size;
use super::registered::{NO_MORE_REGIONS, Registered};
use super::scatter::Listing;
use super::{Device, Error, sys};
use crate::region::local::DeviceMemory;
use crate::region::registration::Access;

/// Registered device memory. It has the methods of [`ringbell::Region`](crate::Region), less those
/// that lend its bytes.
///
/// Dropping it deregisters the memory. A request or a peer that still names it fails.
pub struct DeviceRegion {
    view: crate::region::local::Region<'static, DeviceMemory>,
    // Fields drop in order: pollers are shut out first, then the CPU, then the NIC.
    listing: Option<Listing>,
    bytes: Arc<DeviceBytes>,
    registered: Registered,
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
        let registered = self.reach_dma_buf(fd, offset, len, address, access)?;
        // `address` may be another process's pointer, or outlive its allocation, so no copy uses it.
        DeviceRegion::new(registered, CpuAccess::of_dma_buf(fd, offset, len))
    }

    /// As [`register_dma_buf`](Self::register_dma_buf), for the export of a device pointer.
    ///
    /// # Safety
    /// The memory is at `pointer`, and is not freed before the region is dropped.
    #[cfg(feature = "cuda")]
    pub(crate) unsafe fn register_export(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        pointer: u64,
        access: Access,
    ) -> Result<DeviceRegion, Error> {
        let registered = self.reach_dma_buf(fd, offset, len, pointer, access)?;
        // SAFETY: the caller keeps the memory there.
        DeviceRegion::new(registered, unsafe { CpuAccess::of_pointer(pointer, len) })
    }

    fn reach_dma_buf(
        &self,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        address: u64,
        access: Access,
    ) -> Result<Registered, Error> {
        ensure_match(
            offset % page_size() == address % page_size(),
            "a dma-buf region's offset and address must have the same place in a host page",
        )?;
        if let Some(size) = size_of_file(fd) {
            let end = offset.saturating_add(len as u64);
            in_range("the region's end within the dma-buf", end, 1, size)?;
        }
        let access = access.difference(Access::WINDOWS);
        self.register_with((address, len), access, |address, flags| {
            self.try_dma_buf(fd.as_raw_fd(), offset, len, address, flags)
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
        unsafe {
            let registered = self.register_range(start, len, access)?;
            DeviceRegion::new(registered, CpuAccess::of_pointer(address, len))
        }
    }
}

impl DeviceRegion {
    fn new(registered: Registered, cpu: CpuAccess) -> Result<Self, Error> {
        let registration = registered.registration;
        let mut this = Self {
            // SAFETY: the registration is true, and lasts as long as the view.
            view: unsafe { crate::region::local::Region::device(registration) }?,
            listing: None,
            bytes: Arc::new(DeviceBytes::new(&registered.device, registration, cpu)),
            registered,
        };
        this.list();
        Ok(this)
    }

    fn list(&mut self) {
        let is_writable = self.registration().access.contains(Access::LOCAL_WRITE);
        self.listing = is_writable.then(|| Listing::new(&self.bytes));
    }

    /// Copies `bytes` into the region at `offset`, and returns once they are there. It waits for no
    /// kernel. If its [route](Self::cpu_route) is the NIC, the region needs [`Access::LOCAL_WRITE`].
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.copy(offset, Host::From(bytes))
    }

    /// Fills `bytes` from the region at `offset`. It waits for no kernel. [`flush`](Self::flush)
    /// first for received data.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        self.copy(offset, Host::to(bytes))
    }

    pub(crate) fn copy(&self, offset: usize, host: Host<'_>) -> Result<(), Error> {
        self.bytes.copy(offset, host)
    }

    /// How small copies reach its first bytes. It maps them, if that has not been tried yet.
    pub fn cpu_route(&self) -> CpuRoute {
        self.cpu_access().route()
    }

    pub(crate) fn cpu_access(&self) -> &CpuAccess {
        &self.bytes.cpu
    }

    /// Makes the data of every completion polled so far visible to the device that owns the memory,
    /// by having the NIC read one byte of it. That takes a round trip over PCIe, and the first call
    /// creates a QP.
    pub fn flush(&self) -> Result<(), Error> {
        self.bytes.flush()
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
        self.listing = None;
        self.registered.deregister().inspect_err(|_| self.list())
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
