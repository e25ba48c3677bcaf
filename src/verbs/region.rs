//! Registering host memory.

use core::fmt;
use core::ops::Deref;
use core::sync::atomic::{Ordering, fence};
use std::boxed::Box;
use std::sync::Arc;

use super::mapping::Mapping;
use super::registered::Registered;
use super::{Device, Error};
use crate::region::registration::Access;

/// Registered host memory. It has the methods of [`ringbell::Region`](crate::Region).
///
/// Dropping it deregisters the memory and then frees it, unless another region
/// [shares](Self::share_with) it. A request or a peer that still names it fails, since no later
/// region gets its address.
pub struct Region {
    // Fields drop in order: pollers are shut out first, then the NIC.
    view: crate::region::local::Region<'static>,
    pinned: Pinned,
}

/// A box that the NIC may write.
struct Heap(*mut [u8]);

// SAFETY: it is plain memory.
unsafe impl Send for Heap {}
// SAFETY: nothing reaches the memory through it.
unsafe impl Sync for Heap {}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: `register` took this from a box, and nothing uses it any more.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

enum Backing {
    Pages(Mapping),
    Heap { _freed: Heap },
}

struct Pinned {
    registered: Registered,
    /// The memory, unless it is the caller's. Each region that shares it has a clone.
    backing: Option<Arc<Backing>>,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if self.registered.deregister().is_err() {
            // The NIC can still write it, so it must never be reused.
            core::mem::forget(self.backing.take());
        }
    }
}

impl Device {
    /// Allocates and registers `len` bytes of zeros, aligned to a page.
    ///
    /// A region of a huge page or more (2 MiB, with 4 KiB pages) gets transparent huge pages where the
    /// kernel has them, and then takes memory in whole ones.
    ///
    /// The right to write or aim atomics remotely brings [`Access::LOCAL_WRITE`] with it, as the
    /// NIC requires.
    #[doc(alias = "ibv_reg_mr")]
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region, Error> {
        self.check_len(len)?;
        let (mapping, start) = Mapping::for_region(len)?;
        // SAFETY: the pages are new, and the region keeps them.
        unsafe { self.register_backed(start, len, access, Arc::new(Backing::Pages(mapping))) }
    }

    /// # Safety
    /// As for [`register_raw`](Self::register_raw), while `backing` is kept.
    unsafe fn register_backed(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
        backing: Arc<Backing>,
    ) -> Result<Region, Error> {
        // There a region's NIC address is its pointer, which must then never be another's.
        if self.0.provider.needs_virtual_addresses() {
            let Backing::Pages(mapping) = &*backing else {
                return Err(Error::Unsupported(
                    "sharing a box: `allocate` the memory instead",
                ));
            };
            mapping.keep_addresses();
        }
        // SAFETY: the region keeps the backing.
        let mut region = unsafe { self.register_raw(start, len, access) }?;
        region.pinned.backing = Some(backing);
        Ok(region)
    }

    /// Registers a buffer in place, and keeps it. On failure the buffer comes back with the error.
    ///
    /// On siw and hns, whose regions cannot have addresses of their own, it moves the bytes to new pages.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(&self, bytes: Box<[u8]>, access: Access) -> Result<Region, (Error, Box<[u8]>)> {
        if self.0.provider.needs_virtual_addresses() {
            let region = match self.allocate(bytes.len(), access) {
                Ok(region) => region,
                Err(error) => return Err((error, bytes)),
            };
            // SAFETY: the region is as long, and nothing else knows of it yet.
            unsafe { (region.as_ptr()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            return Ok(region);
        }
        let bytes = Box::into_raw(bytes);
        // SAFETY: the box is ours, and becomes either the region's backing or a box again.
        unsafe {
            let mut region = (self.register_raw(bytes.cast(), bytes.len(), access))
                .map_err(|error| (error, Box::from_raw(bytes)))?;
            region.pinned.backing = Some(Arc::new(Backing::Heap {
                _freed: Heap(bytes),
            }));
            Ok(region)
        }
    }

    /// Registers memory that stays the caller's, such as huge pages or a mapped file. End it with
    /// [`Region::deregister`] to learn that the NIC has let go.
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
        // SAFETY: the caller keeps the memory. The registration is true, and the view drops before
        // the device that has the table.
        unsafe {
            let registered = self.register_range(start, len, access)?;
            let table = self.0.regions_unbounded();
            Ok(Region {
                view: crate::region::local::Region::host(table, registered.registration, start)?,
                pinned: Pinned {
                    registered,
                    backing: None,
                },
            })
        }
    }
}

pub(crate) const CALLERS_MEMORY: &str = "only memory that its region owns can be shared: register \
     memory of your own with each device";

impl Region {
    /// Registers the same memory with `device` too, with rights of its own. The memory is freed when
    /// the last of its regions is dropped, in any order. That of
    /// [`register_raw`](Device::register_raw) is refused, since only its owner can keep it alive.
    ///
    /// Each region has its own keys and address, for its own device's QPs and their peers. Nothing
    /// orders the work of two devices, and their atomics are not atomic with each other. A small
    /// message that came inside a CQE reaches the memory only when its own CQ is polled.
    #[doc(alias = "ibv_reg_mr")]
    pub fn share_with(&self, device: &Device, access: Access) -> Result<Self, Error> {
        let backing = (self.pinned.backing.clone()).ok_or(Error::Mismatch(CALLERS_MEMORY))?;
        // SAFETY: the new region keeps the memory, and a region gives out no reference safely.
        unsafe { device.register_backed(self.as_ptr(), self.len(), access, backing) }
    }

    /// Whether another region [shares](Self::share_with) the memory. If one does, its holder and its
    /// peers may write the memory whatever this one's rights are, so check this before you rely on
    /// those for [`bytes`](crate::Region::bytes).
    pub fn is_shared(&self) -> bool {
        let is_shared = (self.pinned.backing.as_ref()).is_some_and(|it| Arc::strong_count(it) > 1);
        // What a region wrote before another thread dropped it is visible from here on.
        fence(Ordering::Acquire);
        is_shared
    }

    /// As dropping it, but if the NIC refuses to let go, the region comes back with the error.
    #[doc(alias = "ibv_dereg_mr")]
    #[expect(clippy::result_large_err, reason = "the region must not be lost")]
    pub fn deregister(mut self) -> Result<(), (Error, Self)> {
        self.try_deregister().map_err(|error| (error, self))
    }

    #[cfg(feature = "capi-all")]
    pub(crate) fn device(&self) -> &Device {
        &self.pinned.registered.device
    }

    /// After it has worked, the region may only be dropped.
    pub(crate) fn try_deregister(&mut self) -> Result<(), Error> {
        self.pinned.registered.deregister()
    }
}

impl Deref for Region {
    // Never `DerefMut`: that would let the view be swapped away from its memory.
    type Target = crate::region::local::Region<'static>;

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
