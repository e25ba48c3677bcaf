//! Small messages for device memory. The NIC may put one inside its CQE, for the poller to copy out.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock};

use super::cpu_access::Host;
use super::device_bytes::DeviceBytes;
use crate::mlx5::wqe::Data;
use crate::region::table::RegionTable;

/// Turns scatter-to-CQE off by default once a device has writable device memory, since the NIC
/// writes that sooner than the poller can.
#[derive(Default)]
pub(super) struct ScatterPolicy {
    has_device_memory: AtomicBool,
}

impl ScatterPolicy {
    /// Whether a new connected QP scatters, given its builder's `choice`.
    pub fn decide(&self, choice: Option<bool>) -> bool {
        choice.unwrap_or(!self.has_device_memory.load(Relaxed))
    }
}

/// A region, until it is released. A copy holds the lock for reading.
type Target = Arc<RwLock<Option<Arc<DeviceBytes>>>>;

/// The address of a device's table, which is all that a completion queue knows of it, and a key.
type Place = (usize, u32);

static TARGETS: RwLock<BTreeMap<Place, Target>> = RwLock::new(BTreeMap::new());

fn place(table: &RegionTable<'_>, key: u32) -> Place {
    (core::ptr::from_ref(table).addr(), key)
}

/// Lets pollers copy into a writable device region. Dropping it waits out any copy that has begun,
/// and must come before the key is given back.
pub(super) struct Listing(Place);

impl Listing {
    pub fn new(bytes: &Arc<DeviceBytes>) -> Self {
        let device = &bytes.device.0;
        device.scatter.has_device_memory.store(true, Relaxed);
        let place = place(&device.regions, bytes.registration.local_key.0);
        let target = Arc::new(RwLock::new(Some(bytes.clone())));
        (TARGETS.write().unwrap_or_else(PoisonError::into_inner)).insert(place, target);
        Self(place)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let target = (TARGETS.write().unwrap_or_else(PoisonError::into_inner)).remove(&self.0);
        if let Some(target) = target {
            *target.write().unwrap_or_else(PoisonError::into_inner) = None;
        }
    }
}

/// Puts a payload in its buffer, if that is in a listed region of the device that has `table`.
pub(super) fn deliver(table: &RegionTable<'_>, buffer: Data, payload: &[u8]) -> bool {
    let targets = TARGETS.read().unwrap_or_else(PoisonError::into_inner);
    let Some(target) = targets.get(&place(table, buffer.lkey)).cloned() else {
        return false;
    };
    drop(targets);
    let region = target.read().unwrap_or_else(PoisonError::into_inner);
    region.as_ref().is_some_and(|bytes| {
        // A later region with the same key has other addresses, and refuses.
        let offset = buffer.addr.wrapping_sub(bytes.registration.address);
        bytes.copy(offset as usize, Host::From(payload)).is_ok()
    })
}
