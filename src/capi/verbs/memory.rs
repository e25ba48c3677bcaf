//! Registering memory.

use core::ffi::c_void;
use core::mem::MaybeUninit;

use super::device::ringbell_device;
use crate::capi::boundary::{Refusal, known_flags, non_null, set_up};
use crate::capi::region::{
    Registered, ringbell_region, ringbell_region_release, ringbell_region_table,
};
use crate::capi::result::ringbell_result::{self, *};
use crate::region::local::Region;
use crate::region::registration::{Access, LocalKey, Registration, RemoteKey};
use crate::region::table::RegionTable;
use crate::verbs::region::CALLERS_MEMORY;
use crate::verbs::{self, Device, sys};

pub(super) fn hold(
    device: Option<&ringbell_device>,
    access: u32,
    region: Option<&mut MaybeUninit<*mut ringbell_region>>,
    register: impl FnOnce(&Device, Access) -> Result<*mut ringbell_region, Refusal>,
) -> ringbell_result {
    set_up(|| {
        let (device, region) = (&non_null(device)?.0, non_null(region)?);
        let _ = known_flags(access, Access::KNOWN.bits())?;
        region.write(register(device, Access::from_bits_retain(access))?);
        Ok(())
    })
}

impl Registered for verbs::Region {
    fn device(&self) -> &Device {
        self.device()
    }

    fn deregister(&mut self) -> Result<(), verbs::Error> {
        self.try_deregister()
    }

    fn share_with(&self, device: &Device, access: Access) -> Result<*mut ringbell_region, Refusal> {
        on_host(self.share_with(device, access)?)
    }
}

/// Memory that the caller registered, and will deregister. The view drops before the device.
impl Registered for (Region<'static>, Device) {
    fn device(&self) -> &Device {
        &self.1
    }

    fn deregister(&mut self) -> Result<(), verbs::Error> {
        Ok(())
    }
}

fn on_host(owner: verbs::Region) -> Result<*mut ringbell_region, Refusal> {
    let (registration, host) = (*owner.registration(), owner.as_ptr());
    Ok(ringbell_region::boxed(registration, host, owner)?)
}

/// Allocates and registers `length` bytes of zeros, aligned to a page, with `RINGBELL_ACCESS_`
/// rights and options. A remote right to write or to aim atomics brings the local one with it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_allocate(
    device: Option<&ringbell_device>,
    length: usize,
    access: u32,
    region: Option<&mut MaybeUninit<*mut ringbell_region>>,
) -> ringbell_result {
    hold(device, access, region, |device, access| {
        on_host(device.allocate(length, access)?)
    })
}

/// Registers host memory that stays the caller's, and must outlive the region.
///
/// # Safety
/// `data` has `length` readable and writable bytes, which outlive the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_register(
    device: Option<&ringbell_device>,
    data: *mut c_void,
    length: usize,
    access: u32,
    region: Option<&mut MaybeUninit<*mut ringbell_region>>,
) -> ringbell_result {
    hold(device, access, region, |device, access| {
        let start = non_null(core::ptr::NonNull::new(data))?.as_ptr().cast();
        // SAFETY: the memory stays allocated until the region is deregistered.
        on_host(unsafe { device.register_raw(start, length, access) }?)
    })
}

/// Registers the memory of a region from `ringbell_region_allocate` or `_allocate_gpu` with `device`
/// too, with rights of its own. It is freed when the last of its regions is released, in any order.
/// Memory of your own is refused: register that with each device.
///
/// Each region has its own keys and address, for its own device's QPs and their peers. Nothing orders
/// the work of two devices, and their atomics are not atomic with each other. A small message that
/// came inside a CQE reaches the memory only when its own CQ is polled. `ringbell_region_flush` covers
/// only the writes of its region's device.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_region_share_with(
    region: Option<&ringbell_region>,
    device: Option<&ringbell_device>,
    access: u32,
    shared: Option<&mut MaybeUninit<*mut ringbell_region>>,
) -> ringbell_result {
    hold(device, access, shared, |device, access| {
        let owner = non_null(region)?.registered();
        (owner.ok_or(verbs::Error::Mismatch(CALLERS_MEMORY))?).share_with(device, access)
    })
}

/// As `ringbell_region_release`, but if the device refuses to let go of the memory, this fails and
/// the region stays. Use it before freeing memory of your own.
///
/// # Safety
/// Unless this fails, `region` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_deregister(
    region: *mut ringbell_region,
) -> ringbell_result {
    // SAFETY: the caller gives up the handle, unless this fails.
    set_up(|| unsafe {
        region
            .as_mut()
            .map_or(Ok(()), ringbell_region::deregister)?;
        ringbell_region_release(region);
        Ok(())
    })
}

/// Wraps host memory from `ibv_reg_mr`, given the access flags of that call. Release the region
/// before deregistering it.
///
/// For device memory, or an address other than the CPU's, use `ringbell_region_attach`.
///
/// # Safety
/// `mr` is of host memory, was registered with `access`, and outlives the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_region_adopt(
    device: Option<&ringbell_device>,
    mr: Option<&sys::ibv_mr>,
    access: u32,
    region: Option<&mut MaybeUninit<*mut ringbell_region>>,
) -> ringbell_result {
    const ZERO_BASED: u32 = 1 << 5;
    set_up(|| {
        let (device, mr, region) = (&non_null(device)?.0, non_null(mr)?, non_null(region)?);
        // SAFETY: the device keeps its domain.
        if mr.context != unsafe { (*device.as_raw()).context } {
            let text = "the memory is registered with another device";
            return Err(Refusal::new(RINGBELL_MISMATCH, &text));
        }
        if access & ZERO_BASED != 0 {
            let text = "a zero-based region needs ringbell_region_attach";
            return Err(Refusal::new(RINGBELL_BAD_ARGUMENT, &text));
        }
        let registration = Registration {
            address: mr.addr.addr() as u64,
            len: mr.length,
            local_key: LocalKey(mr.lkey),
            remote_key: RemoteKey(mr.rkey),
            access: Access::from_bits_retain(access) & Access::KNOWN,
        };
        // SAFETY: the caller vouches for the memory. The view drops before the clone of the device,
        // which keeps the table.
        let view = unsafe { Region::host(&*table_of(device), registration, mr.addr.cast()) }?;
        let owner = (view, device.clone());
        region.write(ringbell_region::boxed(registration, mr.addr.cast(), owner)?);
        Ok(())
    })
}

fn table_of(device: &Device) -> *const RegionTable<'static> {
    core::ptr::from_ref(device.regions()).cast()
}

/// The table to give `ringbell_region_attach`, or null for a null device. Release such regions
/// before closing the device.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_device_table(
    device: Option<&ringbell_device>,
) -> *const ringbell_region_table {
    // A struct that is no larger than its one field has it at the start.
    const { assert!(size_of::<ringbell_region_table>() == size_of::<RegionTable>()) };
    device.map_or(core::ptr::null(), |device| table_of(&device.0).cast())
}
