//! Allocating memory windows, and closing those that keep a region from being deregistered.

use core::ops::{Deref, DerefMut, RangeBounds};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::vec::Vec;

use super::handle::{Handle, locked};
use super::{Device, Error, sys};
use crate::{Access, Binding, PostError, Region, Registration, RemoteKey, WindowType};

/// The part of a key that stays from one binding to the next.
fn index_of(key: RemoteKey) -> u32 {
    key.0 >> 8
}

/// What a device knows of one window.
#[derive(Debug)]
pub(crate) struct Slot {
    handle: Mutex<Option<Handle<sys::ibv_mw>>>,
    /// The address of the region of its latest binding, or 0.
    region: AtomicU64,
    is_closed: AtomicBool,
}

impl Slot {
    /// Notes that the window is about to be bound to `region`.
    #[inline]
    pub fn bind_to(&self, region: &Registration) -> Result<(), PostError> {
        if self.is_closed.load(Relaxed) {
            return Err(PostError::WindowClosed);
        }
        self.region.store(region.address, Relaxed);
        Ok(())
    }
}

/// A device's windows, by the index in their keys.
#[derive(Default)]
pub(super) struct Windows(RwLock<HashMap<u32, Arc<Slot>>>);

impl Windows {
    fn read(&self) -> impl Deref<Target = HashMap<u32, Arc<Slot>>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> impl DerefMut<Target = HashMap<u32, Arc<Slot>>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Closes windows until `deregister` works, and says whether it has.
    ///
    /// A binding may never have been posted, so a window may hold another region than its latest.
    /// Those that most likely hold this one go first.
    pub fn close_until(&self, region: &Registration, mut deregister: impl FnMut() -> bool) -> bool {
        let mut windows: Vec<_> = self.read().values().cloned().collect();
        windows.sort_by_cached_key(|slot| match slot.region.load(Relaxed) {
            address if address == region.address => 0,
            0 => 2,
            _ => 1,
        });
        windows.iter().any(|slot| {
            slot.is_closed.store(true, Relaxed);
            locked(&slot.handle).take().is_some_and(Handle::close) && deregister()
        })
    }
}

/// A memory window. It has the methods of [`ringbell::Window`](crate::Window).
///
/// Dropping it closes it. A device may refuse to deregister a region under a bound window, and
/// dropping the region then closes the window for good.
#[derive(Debug)]
pub struct Window {
    core: crate::Window,
    index: u32,
    slot: Arc<Slot>,
    device: Device,
}

impl Device {
    /// Allocates a window, for regions that have [`Access::WINDOWS`].
    pub fn window(&self, kind: WindowType) -> Result<Window, Error> {
        loop {
            let handle = self.allocate_window(kind)?;
            // SAFETY: a handle's object is live.
            let key = RemoteKey(unsafe { (*handle.raw()).rkey });
            let (index, mut windows) = (index_of(key), self.0.windows.write());
            // A window that was closed had this index, and C may still name it so.
            if let Some(closed) = windows.get(&index) {
                *locked(&closed.handle) = Some(handle);
                continue;
            }
            let slot = Arc::new(Slot {
                handle: Mutex::new(Some(handle)),
                region: AtomicU64::new(0),
                is_closed: AtomicBool::new(false),
            });
            windows.insert(index, slot.clone());
            return Ok(Window {
                core: crate::Window::new(key, kind),
                index,
                slot,
                device: self.clone(),
            });
        }
    }

    fn allocate_window(&self, kind: WindowType) -> Result<Handle<sys::ibv_mw>, Error> {
        let (number, flag) = match kind {
            WindowType::One => (sys::IBV_MW_TYPE_1, sys::IBV_DEVICE_MEM_WINDOW),
            WindowType::Two => (sys::IBV_MW_TYPE_2, sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B),
        };
        // SAFETY: the context and the domain are live, and the handle gets its own destroy call.
        let handle = unsafe {
            let calls = &raw const (*self.0.handle.raw()).ops;
            let (alloc, dealloc) = ((*calls).alloc_mw.zip((*calls).dealloc_mw))
                .filter(|_| self.0.limits.device_cap_flags & flag != 0)
                .ok_or(Error::Unsupported("memory windows of this type"))?;
            Handle::own(alloc(self.as_raw(), number), dealloc)
        };
        handle.ok_or_else(|| {
            Error::last("ibv_alloc_mw").if_exhausted(
                "the device has reached its `max_mw`: drop windows, or bind them again",
            )
        })
    }

    /// The window that has this key, if this device allocated it.
    #[cfg(feature = "capi-all")]
    pub(crate) fn window_of(&self, key: RemoteKey) -> Option<Arc<Slot>> {
        self.0.windows.read().get(&index_of(key)).cloned()
    }
}

impl Window {
    /// Checks a range, and gives it the window's next key: see
    /// [`ringbell::Window::binding`](crate::Window::binding).
    #[inline]
    pub fn binding<'r, M>(
        &mut self,
        region: &'r Region<'_, M>,
        range: impl RangeBounds<usize>,
        access: Access,
    ) -> Result<Binding<'r>, PostError> {
        self.slot.bind_to(region.registration())?;
        self.core.binding(region, range, access)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // Unlisted first, since another thread may get the index as soon as it is free.
        self.device.0.windows.write().remove(&self.index);
        locked(&self.slot.handle).take();
    }
}

impl Deref for Window {
    type Target = crate::Window;

    fn deref(&self) -> &Self::Target {
        &self.core
    }
}

impl DerefMut for Window {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.core
    }
}
