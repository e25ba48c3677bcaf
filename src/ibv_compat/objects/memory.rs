//! Where a payload from a CQE goes, for regions that the CPU cannot reach at the NIC's address.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};
use std::collections::{BTreeMap, HashMap};

use crate::arch::{copy_few_shared, copy_shared, usually};
use crate::ibv_compat::gpu_copy;
use crate::mlx5::cqe::Pattern;
use crate::mlx5::wqe::Data;
use crate::queue::cq::small::{Guards, Unpack};
use crate::verbs::sys;

/// A region that is not host memory at its own address.
#[derive(Clone, Copy)]
pub struct Unusual {
    /// The CPU cannot write it.
    on_device: bool,
    iova: u64,
    len: u64,
    /// The pointer that `iova` stands for.
    first: u64,
}

#[derive(Default)]
struct Regions {
    by_key: HashMap<u32, Unusual>,
    on_device: usize,
}

crate::fork_safe_table! {
    /// By context, for those that have any.
    static UNUSUAL: BTreeMap<usize, Regions> = BTreeMap::new();
}
static ANY_UNUSUAL: AtomicBool = AtomicBool::new(false);

/// Asks the kernel, which reports a bad address as an error where a load would kill the process.
pub fn cpu_can_read(first: *const u8, len: usize) -> bool {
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

/// Says what a region is from now on, and returns what was known before.
///
/// # Safety
/// The region is live.
pub unsafe fn replace(region: *mut sys::ibv_mr, note: Option<Unusual>) -> Option<Unusual> {
    if note.is_none() && !ANY_UNUSUAL.load(Acquire) {
        return None;
    }
    // SAFETY: the region is live.
    let (context, key) = unsafe { ((*region).context.addr(), (*region).lkey) };
    let mut unusual = UNUSUAL.write();
    let regions = unusual.entry(context).or_default();
    let before = match note {
        Some(note) => regions.by_key.insert(key, note),
        None => regions.by_key.remove(&key),
    };
    let on_device = |note: Option<Unusual>| usize::from(note.is_some_and(|it| it.on_device));
    regions.on_device = regions.on_device + on_device(note) - on_device(before);
    if regions.by_key.is_empty() {
        unusual.remove(&context);
    }
    ANY_UNUSUAL.store(!unusual.is_empty(), Release);
    before
}

/// Notes a region that was registered by its address, and that the NIC knows as `iova`.
///
/// # Safety
/// The region is live.
pub unsafe fn note(region: *mut sys::ibv_mr, iova: u64, access: u32) {
    // SAFETY: the region is live.
    let (first, len) = unsafe { ((*region).addr, (*region).length) };
    let has = |right| access & right != 0;
    let note = Unusual {
        // No payload goes to the first kind, and the second need not be mapped yet.
        on_device: has(sys::IBV_ACCESS_LOCAL_WRITE)
            && !has(sys::IBV_ACCESS_ON_DEMAND)
            && !cpu_can_read(first.cast(), len),
        iova: if has(sys::IBV_ACCESS_ZERO_BASED) {
            0
        } else {
            iova
        },
        len: len as u64,
        first: first.expose_provenance() as u64,
    };
    let is_unusual = note.on_device || note.iova != note.first;
    // SAFETY: the region is live.
    unsafe { replace(region, is_unusual.then_some(note)) };
}

/// Notes a region that has no address in this process, such as a dma-buf.
///
/// # Safety
/// The region is live.
pub unsafe fn note_device(region: *mut sys::ibv_mr, iova: u64) {
    // SAFETY: the region is live.
    unsafe {
        let note = Unusual {
            on_device: true,
            iova,
            len: (*region).length as u64,
            first: iova,
        };
        replace(region, Some(note));
    }
}

/// Deregisters a region by `real`. Its note goes first, since the key is given out again at once.
///
/// # Safety
/// As for `ibv_dereg_mr`.
pub unsafe fn deregister(region: *mut sys::ibv_mr, real: impl FnOnce() -> i32) -> i32 {
    // SAFETY: the region is live before the call, and after one that fails.
    unsafe {
        let (note, errno) = (replace(region, None), real());
        if errno != 0 {
            replace(region, note);
        }
        errno
    }
}

pub(crate) fn forget_context(context: *mut sys::ibv_context) {
    let mut unusual = UNUSUAL.write();
    unusual.remove(&context.addr());
    ANY_UNUSUAL.store(!unusual.is_empty(), Release);
}

/// Whether the context has a region that the CPU cannot write.
pub fn has_device_memory(context: *mut sys::ibv_context) -> bool {
    (UNUSUAL.read().get(&context.addr())).is_some_and(|regions| regions.on_device != 0)
}

/// Puts a payload from a CQE at an address under a key of `device`, and says whether it could.
#[inline(always)]
pub(crate) fn deliver(device: usize, key: u32, address: u64, bytes: &[u8]) -> bool {
    if ANY_UNUSUAL.load(Acquire) {
        return deliver_anywhere(device, key, address, bytes);
    }
    deliver_to_host(address, bytes)
}

#[inline(never)]
fn deliver_anywhere(device: usize, key: u32, address: u64, bytes: &[u8]) -> bool {
    let noted = (UNUSUAL.read().get(&device)).and_then(|all| all.by_key.get(&key).copied());
    // The payload's region may have gone since it arrived, and another have its key.
    let Some(note) = noted.filter(|note| address.wrapping_sub(note.iova) < note.len) else {
        return deliver_to_host(address, bytes);
    };
    let address = note.first.wrapping_add(address - note.iova);
    match note.on_device {
        true => gpu_copy::copy(address, bytes),
        false => deliver_to_host(address, bytes),
    }
}

#[inline(always)]
fn deliver_to_host(address: u64, bytes: &[u8]) -> bool {
    let to = core::ptr::with_exposed_provenance_mut(address as usize);
    // SAFETY: under verbs, a request's buffers are the provider's to write until its completion has
    // been polled.
    unsafe { copy_shared(bytes.as_ptr(), to, bytes.len()) };
    true
}

/// Small messages go straight to their address, unless they are under this key or any region is unusual.
pub(crate) struct NullKey(u64);

impl NullKey {
    pub fn new(key: Option<u32>) -> Self {
        Self(key.map_or(u64::MAX, u64::from))
    }
}

impl Unpack for &NullKey {
    #[inline(always)]
    fn is_open(self, _: &Guards<'_>, _: Pattern) -> bool {
        true
    }

    #[inline(always)]
    fn copy(self, _: &Guards<'_>, buffer: Data, bytes: &[u8]) -> bool {
        let may_copy =
            usually(self.0 != u64::from(buffer.lkey)) && usually(!ANY_UNUSUAL.load(Acquire));
        if may_copy {
            // SAFETY: under verbs, a request's buffers are the provider's to write until its completion
            // has been polled, and this one holds the bytes.
            unsafe {
                copy_few_shared(
                    bytes,
                    core::ptr::with_exposed_provenance_mut(buffer.addr as usize),
                )
            };
        }
        may_copy
    }
}
