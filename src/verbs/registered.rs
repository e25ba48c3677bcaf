//! A registration with the NIC, of host or device memory: its address, its rights and its end.

use core::ffi::c_uint;

use super::error::{ensure_match, in_range};
use super::handle::Handle;
use super::{Device, Error, sys};
use crate::ext::iova;
use crate::region::registration::{Access, LocalKey, Registration, RemoteKey};

/// Memory that the NIC can reach until [`deregister`](Self::deregister) has worked.
pub(super) struct Registered {
    handle: Handle<sys::ibv_mr>,
    pub registration: Registration,
    pub device: Device,
}

impl Device {
    pub(crate) fn check_len(&self, len: usize) -> Result<(), Error> {
        let most = self.0.limits.max_mr_size.min(isize::MAX as u64);
        in_range("a region's length", len as u64, 1, most)
    }

    /// Has `register` make a region of the memory at `pointer`, with the NIC address and the
    /// `ibv_access_flags` that it is given.
    pub(super) fn register_with(
        &self,
        (pointer, len): (u64, usize),
        access: Access,
        register: impl FnOnce(u64, c_uint) -> Result<Handle<sys::ibv_mr>, Error>,
    ) -> Result<Registered, Error> {
        self.check_len(len)?;
        in_range("a region's address", pointer, 0, u64::MAX - len as u64)?;
        let mut access = completed(access)?;
        if self.0.provider.needs_virtual_addresses() {
            access |= Access::VIRTUAL_ADDRESS;
        }
        let address = match access.contains(Access::VIRTUAL_ADDRESS) {
            true => pointer,
            false => iova::for_region(pointer, len as u64).ok_or(Error::Mismatch(
                "the process has used every address that a region may have: ask for VIRTUAL_ADDRESS",
            ))?,
        };
        let handle = register(address, access.difference(Access::VIRTUAL_ADDRESS).bits())?;
        // SAFETY: a handle's object is live.
        let keys = unsafe { *handle.raw() };
        Ok(Registered {
            handle,
            registration: Registration {
                address,
                len,
                local_key: LocalKey(keys.lkey),
                remote_key: RemoteKey(keys.rkey),
                access,
            },
            device: self.clone(),
        })
    }

    /// # Safety
    /// The range is valid until the result has been deregistered.
    pub(super) unsafe fn register_range(
        &self,
        start: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Registered, Error> {
        let (api, pd) = (self.0.api, self.as_raw());
        self.register_with((start.addr() as u64, len), access, |address, flags| {
            // SAFETY: the domain is live, the caller keeps the range, and the region is ours alone.
            let handle = unsafe {
                let region = api.ibv_reg_mr_iova2(pd, start.cast(), len, address, flags);
                Handle::own(region, api.ibv_dereg_mr)
            };
            handle.ok_or_else(
                || match Error::last_pinning("ibv_reg_mr", NO_MORE_REGIONS) {
                    error if error.errno() == Some(libc::EOPNOTSUPP) => Error::Unsupported(
                        "one of these rights, or this kind of memory: an EFA has no atomics and no \
                     windows, and an early one no remote WRITE or READ",
                    ),
                    error => error,
                },
            )
        })
    }
}

pub(super) const NO_MORE_REGIONS: &str =
    "the device has reached its `max_mr`, or memory is short: register fewer, larger regions";

/// What the NIC must be asked for, when the caller wants `access`.
fn completed(mut access: Access) -> Result<Access, Error> {
    ensure_match(
        Access::KNOWN.contains(access),
        "the access flags have a bit that is no right or option of `Access`",
    )?;
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
        access |= Access::LOCAL_WRITE;
    }
    Ok(access)
}

impl Registered {
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.handle.raw()
    }

    /// If this fails, the NIC can still reach the memory. After it has worked, it does nothing.
    pub fn deregister(&mut self) -> Result<(), Error> {
        if !self.handle.is_owned() {
            return Ok(());
        }
        let (device, handle) = (&self.device, &mut self.handle);
        let result = match self.registration.access.contains(Access::WINDOWS) {
            true => device.release_from_windows(self.registration.local_key, || handle.destroy()),
            false => handle.destroy(),
        };
        match result {
            Err(refusal) if refusal.raw_os_error() == Some(libc::EIO) && device.0.is_gone() => {
                handle.disown();
                Ok(())
            }
            result => result.map_err(Error::StillRegistered),
        }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // Whoever owns the memory has asked already.
        let _refused = self.deregister();
    }
}
