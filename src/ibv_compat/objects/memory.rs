//! Where a payload from a CQE goes, for regions that the CPU cannot reach at the NIC's address.

use core::ffi::c_int;
use core::ops::Range;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Release};
use std::collections::{BTreeMap, HashMap};
use std::os::fd::BorrowedFd;

use super::context::is_taken;
use crate::arch::{copy_few_shared, copy_shared, usually};
use crate::ibv_compat::mappings;
use crate::mlx5::cqe::Pattern;
use crate::mlx5::wqe::Data;
use crate::queue::cq::small::{Guards, Unpack};
use crate::region::registration::within;
use crate::verbs::cpu_access::driver::Stream;
use crate::verbs::cpu_access::mapping::is_readable;
use crate::verbs::cpu_access::{CpuAccess, Host, is_gpu_memory};
use crate::verbs::sys;

/// A region that is not host memory at its own address.
pub struct Unusual {
    iova: u64,
    len: u64,
    memory: Memory,
}

enum Memory {
    /// The pointer that `iova` stands for.
    Host(u64),
    Device(CpuAccess),
}

impl Unusual {
    fn is_on_device(&self) -> bool {
        matches!(self.memory, Memory::Device(_))
    }
}

#[derive(Default)]
struct Regions {
    by_key: HashMap<u32, Unusual>,
    on_device: usize,
    /// The addresses that device regions have had under each key. A payload for one may still wait in
    /// its CQE.
    released: HashMap<u32, Range<u64>>,
}

crate::fork_safe_table! {
    /// By context, for those that have any.
    static UNUSUAL: BTreeMap<usize, Regions> = BTreeMap::new();
}
static ANY_UNUSUAL: AtomicBool = AtomicBool::new(false);

/// Asks the kernel, which reports a bad address as an error where a load would kill the process.
fn cpu_can_read(first: *const u8, len: usize) -> bool {
    is_readable(first, len).unwrap_or(true)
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
    let on_device = |note: &Option<Unusual>| usize::from(note.iter().any(Unusual::is_on_device));
    regions.on_device += on_device(&note);
    let before = match note {
        Some(note) => regions.by_key.insert(key, note),
        None => regions.by_key.remove(&key),
    };
    regions.on_device -= on_device(&before);
    if regions.by_key.is_empty() && regions.released.is_empty() {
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
    // No payload goes to the first kind, and the second need not be mapped yet.
    let on_device = has(sys::IBV_ACCESS_LOCAL_WRITE)
        && !has(sys::IBV_ACCESS_ON_DEMAND)
        && !cpu_can_read(first.cast(), len);
    let iova = if has(sys::IBV_ACCESS_ZERO_BASED) {
        0
    } else {
        iova
    };
    let first = first.expose_provenance() as u64;
    // SAFETY: the region is live, and under verbs its memory outlives it.
    unsafe {
        let memory = match on_device {
            true => Some(Memory::Device(CpuAccess::of_pointer(first, len))),
            false => (iova != first).then_some(Memory::Host(first)),
        };
        let len = len as u64;
        replace(region, memory.map(|memory| Unusual { iova, len, memory }));
    }
}

/// Notes a region that the CPU cannot reach at `iova`. As in libmlx5, that is taken for its pointer.
///
/// # Safety
/// The region is live.
pub unsafe fn note_device(region: *mut sys::ibv_mr, iova: u64) {
    // SAFETY: the region is live, and under verbs its memory outlives it.
    unsafe { note_reached_by(region, iova, CpuAccess::of_pointer(iova, (*region).length)) }
}

/// Notes a new region that is a part of a dma-buf.
///
/// # Safety
/// The region is live and is that part, and `fd` is open.
pub unsafe fn note_dma_buf(region: *mut sys::ibv_mr, fd: c_int, offset: u64, iova: u64) {
    // SAFETY: the region is live, and the descriptor is open. Only the kernel reads `first`.
    unsafe {
        let first = core::ptr::without_provenance(iova as usize);
        let len = (*region).length;
        // The quick test spares most GPU memory a walk through all mappings.
        if cpu_can_read(first, len) && mappings::maps(fd, offset, iova, len) {
            // libmlx5 copies a small message to the iova, which works where it is mapped there.
            replace(region, None);
        } else if is_gpu_memory(iova) {
            // A pointer has more routes, and is mapped only if a payload ever comes.
            note_device(region, iova);
        } else {
            let cpu = CpuAccess::of_dma_buf(BorrowedFd::borrow_raw(fd), offset, len);
            note_reached_by(region, iova, cpu);
        }
    }
}

/// # Safety
/// The region is live, and `cpu` reaches all of it.
unsafe fn note_reached_by(region: *mut sys::ibv_mr, iova: u64, cpu: CpuAccess) {
    // SAFETY: the region is live.
    unsafe {
        let (len, memory) = ((*region).length as u64, Memory::Device(cpu));
        replace(region, Some(Unusual { iova, len, memory }));
    }
}

/// Remembers the addresses of a device region that is about to go.
fn note_release(context: usize, key: u32) {
    if !ANY_UNUSUAL.load(Acquire) {
        return;
    }
    if let Some(regions) = UNUSUAL.write().get_mut(&context)
        && let Some(note) = regions.by_key.get(&key).filter(|note| note.is_on_device())
    {
        let (start, end) = (note.iova, note.iova.saturating_add(note.len));
        let all = regions.released.entry(key).or_insert(start..end);
        *all = all.start.min(start)..all.end.max(end);
    }
}

/// Deregisters a region by `real`. Its note goes first, since the key is given out again at once.
///
/// # Safety
/// As for `ibv_dereg_mr`.
pub unsafe fn deregister(region: *mut sys::ibv_mr, real: impl FnOnce() -> i32) -> i32 {
    // SAFETY: the region is live before the call, and after one that fails.
    unsafe {
        note_release((*region).context.addr(), (*region).lkey);
        let (note, errno) = (replace(region, None), real());
        if errno != 0 {
            replace(region, note);
        }
        errno
    }
}

/// Runs `ibv_rereg_mr` as `real`, and notes what the region has become.
///
/// # Safety
/// The region is live, and `changes` and `access` are the call's.
pub unsafe fn reregister(
    region: *mut sys::ibv_mr,
    changes: u32,
    access: u32,
    real: impl FnOnce() -> i32,
) -> i32 {
    let has = |change| changes & change != 0;
    // SAFETY: the region is live, and keeps its context open.
    unsafe {
        let (before, result) = (replace(region, None), real());
        let is_new = has(sys::IBV_REREG_MR_CHANGE_TRANSLATION) || before.is_none();
        if result == 0 && is_new && is_taken((*region).context) {
            let access = match has(sys::IBV_REREG_MR_CHANGE_ACCESS) {
                true => access,
                false => sys::IBV_ACCESS_LOCAL_WRITE,
            };
            note(region, (*region).addr.addr() as u64, access);
        } else {
            replace(region, before);
        }
        result
    }
}

pub(crate) fn forget_context(context: *mut sys::ibv_context) {
    let mut unusual = UNUSUAL.write();
    let _unmapped_after_unlocking = unusual.remove(&context.addr());
    ANY_UNUSUAL.store(!unusual.is_empty(), Release);
    drop(unusual);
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
    // It stays locked, so that deregistering waits for the copy.
    let unusual = UNUSUAL.read();
    let Some(regions) = unusual.get(&device) else {
        return deliver_to_host(address, bytes);
    };
    // The payload's region may have gone since it arrived, and another have its key.
    let holds = |note: &&Unusual| {
        within(
            address.wrapping_sub(note.iova),
            bytes.len() as u64,
            note.len,
        )
    };
    let Some(note) = regions.by_key.get(&key).filter(holds) else {
        let was_on_device = regions
            .released
            .get(&key)
            .is_some_and(|all| all.contains(&address));
        let first = core::ptr::without_provenance(address as usize);
        return (!was_on_device || is_readable(first, bytes.len()).unwrap_or(false))
            && deliver_to_host(address, bytes);
    };
    let offset = address - note.iova;
    match &note.memory {
        Memory::Host(first) => deliver_to_host(first.wrapping_add(offset), bytes),
        Memory::Device(cpu) => {
            // SAFETY: the range is within the region.
            unsafe { cpu.copy(offset as usize, Host::From(bytes), Stream::Own) }.is_ok()
        }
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
