//! Where a payload from a CQE goes, for regions that the CPU cannot reach at the NIC's address.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};
use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use super::gpu_copy;
use crate::verbs::sys;

/// What a region is, and what to add to the NIC's address to get a pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The CPU can write it.
    Host(u64),
    /// It cannot.
    Device(u64),
}

impl Place {
    /// Whether a region here needs no note.
    pub fn is_usual(self) -> bool {
        self == Self::Host(0)
    }
}

/// Regions by context and key. Any other is host memory at its own address.
static UNUSUAL: RwLock<BTreeMap<(usize, u32), Place>> = RwLock::new(BTreeMap::new());
static ANY_UNUSUAL: AtomicBool = AtomicBool::new(false);

/// The kernel reports a bad address as an error, where a load would kill the process.
fn cpu_can_read(first: *const u8, len: usize) -> bool {
    use std::os::fd::AsRawFd;
    let Ok((_reader, writer)) = std::io::pipe() else {
        return true;
    };
    [0, len.saturating_sub(1)].into_iter().all(|at| {
        // SAFETY: only the kernel reads the address.
        let written = unsafe { libc::write(writer.as_raw_fd(), first.wrapping_add(at).cast(), 1) };
        written == 1 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
    })
}

/// Returns what was known before.
unsafe fn set(region: *mut sys::ibv_mr, place: Place) -> Place {
    if place.is_usual() && !ANY_UNUSUAL.load(Acquire) {
        return place;
    }
    // SAFETY: the caller gives a live region.
    let key = unsafe { ((*region).context.addr(), (*region).lkey) };
    let mut unusual = UNUSUAL.write().unwrap_or_else(PoisonError::into_inner);
    let before = match place.is_usual() {
        true => unusual.remove(&key),
        false => unusual.insert(key, place),
    };
    ANY_UNUSUAL.store(!unusual.is_empty(), Release);
    before.unwrap_or(Place::Host(0))
}

/// Notes a region that was registered by its address, and that the NIC knows as `iova`.
pub unsafe fn note(region: *mut sys::ibv_mr, iova: u64, access: u32) {
    // SAFETY: the caller gives a live region.
    unsafe {
        let (first, len) = ((*region).addr, (*region).length);
        let iova = if access & sys::IBV_ACCESS_ZERO_BASED != 0 {
            0
        } else {
            iova
        };
        let shift = (first.expose_provenance() as u64).wrapping_sub(iova);
        // No payload goes to the first kind, and the second need not be mapped yet.
        let is_host = access & sys::IBV_ACCESS_LOCAL_WRITE == 0
            || access & sys::IBV_ACCESS_ON_DEMAND != 0
            || cpu_can_read(first.cast(), len);
        set(
            region,
            if is_host {
                Place::Host(shift)
            } else {
                Place::Device(shift)
            },
        );
    }
}

/// Notes a region that has no address in this process, such as a dma-buf.
pub unsafe fn note_device(region: *mut sys::ibv_mr) {
    // SAFETY: passed on to the caller.
    unsafe { set(region, Place::Device(0)) };
}

/// Forgets a region before it is deregistered.
pub unsafe fn forget(region: *mut sys::ibv_mr) -> Place {
    // SAFETY: passed on to the caller.
    unsafe { set(region, Place::Host(0)) }
}

/// Undoes [`forget`].
pub unsafe fn restore(region: *mut sys::ibv_mr, place: Place) {
    // SAFETY: passed on to the caller.
    unsafe { set(region, place) };
}

/// Forgets the regions that are left in a context that is closing.
pub fn forget_context(context: *mut sys::ibv_context) {
    let mut unusual = UNUSUAL.write().unwrap_or_else(PoisonError::into_inner);
    unusual.retain(|&(owner, _), _| owner != context.addr());
}

/// Whether the context has a region that the CPU cannot write.
pub fn has_device_memory(context: *mut sys::ibv_context) -> bool {
    let unusual = UNUSUAL.read().unwrap_or_else(PoisonError::into_inner);
    let mut own = unusual.range((context.addr(), 0)..=(context.addr(), u32::MAX));
    own.any(|(_, place)| matches!(place, Place::Device(_)))
}

pub(super) fn deliver(device: usize, key: u32, address: u64, bytes: &[u8]) -> bool {
    if ANY_UNUSUAL.load(Acquire) {
        return deliver_anywhere(device, key, address, bytes);
    }
    deliver_to_host(address, bytes)
}

#[inline(never)]
fn deliver_anywhere(device: usize, key: u32, address: u64, bytes: &[u8]) -> bool {
    let unusual = UNUSUAL.read().unwrap_or_else(PoisonError::into_inner);
    match *unusual.get(&(device, key)).unwrap_or(&Place::Host(0)) {
        Place::Device(shift) => gpu_copy::copy(address.wrapping_add(shift), bytes),
        Place::Host(shift) => deliver_to_host(address.wrapping_add(shift), bytes),
    }
}

#[inline(always)]
fn deliver_to_host(address: u64, bytes: &[u8]) -> bool {
    let to = core::ptr::with_exposed_provenance_mut(address as usize);
    // SAFETY: under verbs, a request's buffers stay valid until its completion has been polled.
    unsafe { crate::arch::copy_shared(bytes.as_ptr(), to, bytes.len()) };
    true
}
