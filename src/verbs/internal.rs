//! What the `ringbell` command shares with this module, to set up QPs that libmlx5 drives.

use super::create::{parent_domain, thread_domain};
use super::handle::{Handle, extended};
use super::{Address, Device, Error, Path, sys};

pub use super::connect::Masks;

/// A parent domain whose QPs take no lock, and have a doorbell register to themselves.
#[derive(Debug)]
pub struct LocklessDomain {
    // Fields drop in order.
    parent: Handle<sys::ibv_pd>,
    _thread_domain: Handle<sys::ibv_td>,
}

impl LocklessDomain {
    /// # Safety
    /// `pd` is a domain of an mlx5 device, and outlives the result.
    pub unsafe fn new(pd: *mut sys::ibv_pd) -> Result<Self, Error> {
        // SAFETY: the caller vouches for `pd`, and the parent drops before its thread domain.
        unsafe {
            let context = (*pd).context;
            let thread_domain = thread_domain(context)?;
            let alloc = (*extended(context)).alloc_parent_domain;
            Ok(Self {
                parent: parent_domain(alloc, pd, thread_domain.raw())?,
                _thread_domain: thread_domain,
            })
        }
    }

    pub fn as_raw(&self) -> *mut sys::ibv_pd {
        self.parent.raw()
    }
}

/// The device's identity, firmware and limits.
pub fn attributes(device: &Device) -> &sys::ibv_device_attr {
    &device.0.limits
}

/// All that a QP at `own` may need for RTR and RTS, to reach `peer` on the default path.
pub fn connection_attributes(
    device: &Device,
    own: &Address,
    peer: &Address,
) -> Result<sys::ibv_qp_attr, Error> {
    device.connection_attributes(own, peer, &Path::default())
}
