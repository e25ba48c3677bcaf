//! Allocating memory windows.

use core::ops::{Deref, DerefMut};

use super::handle::Handle;
use super::{Device, Error, sys};
use crate::{RemoteKey, WindowType};

/// A memory window. It has the methods of [`ringbell::Window`](crate::Window).
///
/// Dropping it closes it. Do that before dropping the region that it is bound to, whose memory
/// could otherwise never be freed.
#[derive(Debug)]
pub struct Window {
    core: crate::Window,
    _handle: Handle<sys::ibv_mw>,
    _device: Device,
}

impl Device {
    /// Allocates a window, for regions that have [`Access::WINDOWS`](crate::Access::WINDOWS).
    pub fn window(&self, kind: WindowType) -> Result<Window, Error> {
        let (number, flag) = match kind {
            WindowType::One => (sys::IBV_MW_TYPE_1, sys::IBV_DEVICE_MEM_WINDOW),
            WindowType::Two => (sys::IBV_MW_TYPE_2, sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B),
        };
        // SAFETY: the context and the domain are live, and the handle gets its own destroy call.
        unsafe {
            let calls = &raw const (*self.0.handle.raw()).ops;
            let (alloc, dealloc) = ((*calls).alloc_mw.zip((*calls).dealloc_mw))
                .filter(|_| self.0.limits.device_cap_flags & flag != 0)
                .ok_or(Error::Unsupported("memory windows of this type"))?;
            let handle = Handle::own(alloc(self.as_raw(), number), dealloc)
                .ok_or_else(|| Error::last("ibv_alloc_mw"))?;
            Ok(Window {
                core: crate::Window::new(RemoteKey((*handle.raw()).rkey), kind),
                _handle: handle,
                _device: self.clone(),
            })
        }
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
