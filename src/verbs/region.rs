//! Registering memory.

use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use std::boxed::Box;

use super::error::in_range;
use super::handle::Handle;
use super::{Device, Error, sys};
use crate::{Access, LocalKey, Registration, RemoteKey};

/// Registered host memory. It has the methods of [`ringbell::Region`](crate::Region).
///
/// Dropping it deregisters the memory and then frees it. First finish the requests that name it:
/// see [`ringbell::Region`](crate::Region).
pub struct Region {
    // Fields drop in order: pollers are shut out first, then the NIC.
    view: crate::Region<'static>,
    pinned: Pinned,
    _device: Device,
}

enum Backing {
    Mapping(*mut [u8]),
    Heap(*mut [u8]),
    Foreign(*mut [u8]),
}

// SAFETY: it is plain memory.
unsafe impl Send for Backing {}
// SAFETY: a shared backing gives only the raw pointer.
unsafe impl Sync for Backing {}

impl Drop for Backing {
    fn drop(&mut self) {
        match *self {
            // SAFETY: `allocate` mapped exactly this, and nothing uses it any more.
            Self::Mapping(bytes) => _ = unsafe { libc::munmap(bytes.cast(), bytes.len()) },
            // SAFETY: `register` took this from a box, and nothing uses it any more.
            Self::Heap(bytes) => drop(unsafe { Box::from_raw(bytes) }),
            Self::Foreign(_) => {}
        }
    }
}

struct Pinned(ManuallyDrop<(Handle<sys::ibv_mr>, Backing)>);

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the field's last use.
        let (registration, backing) = unsafe { ManuallyDrop::take(&mut self.0) };
        if !registration.close() {
            // The NIC can still write it, so it must never be reused.
            core::mem::forget(backing);
        }
    }
}

pub(crate) fn page_size() -> u64 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// The rights to ask the NIC for, when the caller wants `access`.
pub(super) fn nic_rights(mut access: Access) -> Access {
    // Other bits are verbs flags that change what addresses mean.
    access &= Access::all();
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
        access |= Access::LOCAL_WRITE;
    }
    access
}

pub(super) fn registration_of(
    handle: &Handle<sys::ibv_mr>,
    address: u64,
    len: usize,
    access: Access,
) -> Registration {
    // SAFETY: a handle's object is live.
    let keys = unsafe { *handle.raw() };
    Registration {
        address,
        len,
        local_key: LocalKey(keys.lkey),
        remote_key: RemoteKey(keys.rkey),
        access,
    }
}

impl Device {
    /// Allocates and registers `len` bytes of zeros, aligned to a page.
    ///
    /// The right to write or aim atomics remotely brings [`Access::LOCAL_WRITE`] with it, as the
    /// NIC requires.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region, Error> {
        self.check_len(len)?;
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let start = unsafe { libc::mmap(core::ptr::null_mut(), len, rights, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(Error::last("mmap"));
        }
        let bytes = core::ptr::slice_from_raw_parts_mut(start.cast(), len);
        self.pin(Backing::Mapping(bytes), access)
    }

    /// Registers a buffer in place, and keeps it. On failure the buffer comes back with the error.
    pub fn register(&self, bytes: Box<[u8]>, access: Access) -> Result<Region, (Error, Box<[u8]>)> {
        let bytes = Box::into_raw(bytes);
        // SAFETY: the box is ours, and becomes either the region's backing or a box again.
        unsafe {
            let mut region = (self.register_raw(bytes.cast(), bytes.len(), access))
                .map_err(|error| (error, Box::from_raw(bytes)))?;
            region.pinned.0.1 = Backing::Heap(bytes);
            Ok(region)
        }
    }

    /// Registers memory that stays the caller's, such as huge pages or a mapped file.
    ///
    /// # Safety
    /// The memory is initialised, readable and writable until the region is dropped. No reference
    /// to it is used while a request, a peer or the region may write it.
    pub unsafe fn register_raw(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Region, Error> {
        self.check_len(len)?;
        let bytes = core::ptr::slice_from_raw_parts_mut(start, len);
        self.pin(Backing::Foreign(bytes), access)
    }

    pub(crate) fn check_len(&self, len: usize) -> Result<(), Error> {
        let most = self.0.limits.max_mr_size.min(isize::MAX as u64);
        in_range("a region's length", len as u64, 1, most)
    }

    /// # Safety
    /// The range is valid until the result is closed.
    pub(super) unsafe fn register_range(
        &self,
        start: *mut u8,
        len: usize,
        rights: Access,
    ) -> Result<Handle<sys::ibv_mr>, Error> {
        let (api, pd) = (self.0.api, self.0.pd.raw());
        // SAFETY: passed on to the caller.
        let handle = unsafe {
            let region = api.ibv_reg_mr(pd, start.cast(), len, rights.bits() as i32);
            Handle::own(region, api.ibv_dereg_mr)
        };
        handle.ok_or_else(|| Error::last_pinning("ibv_reg_mr"))
    }

    fn pin(&self, backing: Backing, access: Access) -> Result<Region, Error> {
        let rights = nic_rights(access);
        let (Backing::Mapping(bytes) | Backing::Heap(bytes) | Backing::Foreign(bytes)) = backing;
        // SAFETY: the backing is valid until `Pinned` has deregistered it.
        let handle = unsafe { self.register_range(bytes.cast(), bytes.len(), rights) }?;
        let registration = registration_of(&handle, bytes.addr() as u64, bytes.len(), rights);
        let pinned = Pinned(ManuallyDrop::new((handle, backing)));
        // SAFETY: the registration is true, and the view drops before the memory and the table.
        let view =
            unsafe { crate::Region::host(self.0.regions_unbounded(), registration, bytes.cast()) }?;
        Ok(Region {
            view,
            pinned,
            _device: self.clone(),
        })
    }
}

impl Deref for Region {
    // Never `DerefMut`: that would let the view be swapped away from its memory.
    type Target = crate::Region<'static>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.view
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(self.registration()).finish()
    }
}
