//! Tells a poller which memory it may copy into.

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use crate::arch;
use crate::error::AttachError;
use crate::region::registration::{Registration, within};
use crate::storage::Storage;

const FREE: u64 = 0;
/// Being filled in or being removed.
const CLAIMED: u64 = 1;

const fn listed(key: u32) -> u64 {
    (key as u64) << 32 | 2
}

#[derive(Default)]
struct Entry {
    state: AtomicU64,
    address: AtomicU64,
    len: AtomicU64,
    host: AtomicPtr<u8>,
}

/// Set during a copy, on a cache line of its own.
#[repr(align(64))]
struct Lane(AtomicBool);

const LANES: usize = 16;

/// The writable host regions of one device.
///
/// The NIC may put a small payload inside its completion and leave the copy to the CPU. The poller
/// copies only into regions that are listed here, so it never touches GPU memory or memory that
/// has been released. Up to 16 pollers copy at once, and dropping a region waits out any copy that
/// has begun.
pub struct RegionTable<'a> {
    entries: &'a [Entry],
    /// The furthest that any entry has been placed from its home.
    longest_probe: AtomicUsize,
    /// Completion queues take these in turn, so that their threads seldom share a line.
    lanes: [Lane; LANES],
    next_lane: AtomicUsize,
}

impl<'a> RegionTable<'a> {
    /// The lines of [`Storage`] that keep look-ups short with this many regions.
    pub const fn lines(regions: usize) -> usize {
        Storage::lines_for_bytes(2 * regions * size_of::<Entry>())
    }

    /// Makes an empty table.
    pub fn new(storage: &'a mut [Storage]) -> Self {
        let len = size_of_val(storage) / size_of::<Entry>();
        let first = storage.as_mut_ptr().cast::<Entry>();
        // SAFETY: the storage is ours for 'a, aligned for entries and long enough for `len`, and
        // each is written before the slice is formed.
        let entries = unsafe {
            (0..len).for_each(|index| first.add(index).write(Entry::default()));
            core::slice::from_raw_parts(first, len)
        };
        Self {
            entries,
            longest_probe: AtomicUsize::new(0),
            lanes: [const { Lane(AtomicBool::new(false)) }; LANES],
            next_lane: AtomicUsize::new(0),
        }
    }

    /// The entry that is `distance`, less than the length, from the key's home.
    #[inline(always)]
    fn probe(&self, key: u32, distance: usize) -> Option<&Entry> {
        let (hash, len) = (u64::from(key.wrapping_mul(0x9e37_79b1)), self.entries.len());
        let at = (hash.wrapping_mul(len as u64) >> 32) as usize + distance;
        (self.entries.get(at)).or_else(|| self.entries.get(at - len))
    }

    /// # Safety
    /// The memory at `host` is writable, for the registration's length, until the result drops.
    pub(super) unsafe fn list(
        &'a self,
        registration: &Registration,
        host: *mut u8,
    ) -> Result<TableEntry<'a>, AttachError> {
        let key = registration.local_key.0;
        let claim = |entry: &Entry| {
            entry
                .state
                .compare_exchange(FREE, CLAIMED, Acquire, Relaxed)
        };
        let (distance, entry) = (0..self.entries.len())
            .filter_map(|distance| Some((distance, self.probe(key, distance)?)))
            .find(|(_, entry)| claim(entry).is_ok())
            .ok_or(AttachError::TooManyRegions)?;
        entry.address.store(registration.address, Relaxed);
        entry.len.store(registration.len as u64, Relaxed);
        entry.host.store(host, Relaxed);
        self.longest_probe.fetch_max(distance, Relaxed);
        entry.state.store(listed(key), Release);
        Ok(TableEntry { table: self, entry })
    }

    /// A lane for one completion queue to pass to [`copy_in`](Self::copy_in).
    pub(crate) fn assign_lane(&self) -> usize {
        self.next_lane.fetch_add(1, Relaxed)
    }

    /// The CPU's address of a range, if the entry at `distance` from the key's home holds it.
    #[inline(always)]
    fn locate(&self, key: u32, distance: usize, address: u64, len: usize) -> Option<*mut u8> {
        let entry = self.probe(key, distance)?;
        let is_listed = entry.state.load(SeqCst) == listed(key);
        let offset = address.wrapping_sub(entry.address.load(Relaxed));
        (is_listed && within(offset, len as u64, entry.len.load(Relaxed)))
            .then(|| entry.host.load(Relaxed).wrapping_add(offset as usize))
    }

    #[cold]
    #[inline(never)]
    fn search(&self, key: u32, address: u64, len: usize) -> Option<*mut u8> {
        (0..self.longest_probe.load(Relaxed))
            .find_map(|passed| self.locate(key, passed + 1, address, len))
    }

    /// Returns once each copy that had begun is over. Any later one sees what the caller has stored
    /// in `SeqCst` order.
    pub(crate) fn wait_for_copies(&self) {
        for Lane(copying) in &self.lanes {
            while copying.load(SeqCst) {
                core::hint::spin_loop();
            }
        }
    }

    /// Copies `bytes` to the NIC's `address` under `key`, if that is listed memory and the copy is
    /// still `wanted`.
    #[inline(always)]
    pub(crate) fn copy_in(
        &self,
        mut lane: usize,
        (key, address): (u32, u64),
        bytes: &[u8],
        wanted: impl Fn() -> bool,
    ) -> bool {
        // The swap, the loads after it, and their mirror in `wait_for_copies` are SeqCst. So either
        // a withdrawal is seen here, or this copy is seen there.
        let Lane(copying) = loop {
            let free = &self.lanes[lane % LANES];
            if arch::usually(!free.0.swap(true, SeqCst)) {
                break free;
            }
            lane = lane.wrapping_add(1);
        };
        // Nearly every entry is at its home.
        let to = match self.locate(key, 0, address, bytes.len()) {
            None => self.search(key, address, bytes.len()),
            at_home => at_home,
        };
        let to = to.filter(|_| arch::usually(wanted()));
        if let Some(to) = to {
            // SAFETY: the range is within a listed region, whose release waits for us.
            unsafe { arch::copy_shared(bytes.as_ptr(), to, bytes.len()) };
        }
        copying.store(false, Release);
        to.is_some()
    }
}

impl fmt::Debug for RegionTable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegionTable")
            .field("capacity", &self.entries.len())
            .finish_non_exhaustive()
    }
}

/// A region's place in the table.
pub(super) struct TableEntry<'t> {
    table: &'t RegionTable<'t>,
    entry: &'t Entry,
}

impl Drop for TableEntry<'_> {
    fn drop(&mut self) {
        self.entry.state.store(CLAIMED, SeqCst);
        self.table.wait_for_copies();
        self.entry.state.store(FREE, Release);
    }
}

impl fmt::Debug for TableEntry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TableEntry")
    }
}

#[cfg(test)]
mod tests {
    use std::thread::{scope, yield_now};

    use super::*;
    use crate::{Access, LocalKey, RemoteKey};

    fn one_byte(key: u32) -> Registration {
        Registration {
            address: 0,
            len: 1,
            local_key: LocalKey(key),
            remote_key: RemoteKey(!key),
            access: Access::all(),
        }
    }

    #[test]
    fn keys_with_one_home_stay_apart() {
        // Among three keys in a table of two entries, some pair shares a home.
        for keys in [[1, 2], [1, 3], [2, 3]] {
            let (mut storage, mut bytes) = ([Storage::EMPTY], [0; 2]);
            let (table, first) = (RegionTable::new(&mut storage), bytes.as_mut_ptr());
            // SAFETY: the bytes outlive the listings.
            let listings =
                [0, 1].map(|nth| unsafe { table.list(&one_byte(keys[nth]), first.add(nth)) });
            assert!(
                keys.iter()
                    .all(|&key| table.copy_in(0, (key, 0), &[key as u8], || true))
            );
            assert!(!table.copy_in(0, (4, 0), &[4], || true));
            drop(listings);
            assert_eq!(bytes.map(u32::from), keys);
        }
    }

    #[test]
    fn a_release_stops_new_copies_and_waits_for_one_that_has_begun() {
        let (mut storage, mut byte) = ([Storage::EMPTY], 0);
        let table = RegionTable::new(&mut storage);
        // SAFETY: the byte outlives the listing.
        let listing = unsafe { table.list(&one_byte(7), &raw mut byte) }.unwrap();
        assert!(table.copy_in(0, (7, 0), &[1], || true));

        let (entry, Lane(begun)) = (listing.entry, &table.lanes[LANES - 1]);
        begun.store(true, SeqCst);
        let (copied, state) = scope(|threads| {
            threads.spawn(|| drop(listing));
            while entry.state.load(SeqCst) == listed(7) {
                yield_now();
            }
            (0..10).for_each(|_| yield_now());
            let seen = (
                table.copy_in(LANES - 1, (7, 0), &[2], || true),
                entry.state.load(SeqCst),
            );
            begun.store(false, SeqCst);
            seen
        });
        assert_eq!((copied, state, byte), (false, CLAIMED, 1));
        assert_eq!(entry.state.load(SeqCst), FREE);
    }
}
