//! Tells a poller which memory it may copy into.

use core::fmt;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use crate::arch::{self, usually};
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

/// Odd during a copy, and otherwise twice the number of withdrawals so far.
#[repr(align(64))]
struct Lane(AtomicU64);

impl Lane {
    /// Adds `change` unless a copy is under way, and returns the value before.
    fn add_if_idle(&self, change: u64) -> Option<u64> {
        let idle = self.0.load(Relaxed) & !1;
        (self
            .0
            .compare_exchange(idle, idle + change, SeqCst, Relaxed))
        .ok()
    }
}

const LANES: usize = 16;

/// The writable host regions of one device.
///
/// The NIC may put a small payload inside its completion and leave the copy to the CPU. The poller
/// stores only to regions that are listed here, so it never faults on GPU memory or writes what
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
            lanes: [const { Lane(AtomicU64::new(0)) }; LANES],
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

    /// What one completion queue copies with.
    pub(crate) fn copier(&self) -> Copier<'_> {
        Copier {
            table: self,
            lane: &self.lanes[self.next_lane.fetch_add(1, Relaxed) % LANES],
            recent: Recent::default(),
        }
    }

    /// The listed region that holds a range under a key. The caller has a lane.
    fn find(&self, (key, address): (u32, u64), len: usize) -> Option<&Entry> {
        let holds = |entry: &&Entry| {
            let offset = || address.wrapping_sub(entry.address.load(Relaxed));
            entry.state.load(SeqCst) == listed(key)
                && within(offset(), len as u64, entry.len.load(Relaxed))
        };
        (0..self.longest_probe.load(Relaxed) + 1)
            .find_map(|distance| self.probe(key, distance).filter(holds))
    }

    /// Returns once each copy that had begun is over. Any later one looks its region up again, and
    /// sees what the caller has stored in `SeqCst` order.
    pub(crate) fn wait_for_copies(&self) {
        for lane in &self.lanes {
            while lane.add_if_idle(2).is_none() {
                core::hint::spin_loop();
            }
        }
    }
}

/// The region that a copier found last. It stays listed for as long as the lane is at `epoch`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Recent {
    epoch: u64,
    key: u32,
    address: u64,
    len: u64,
    host: *mut u8,
}

pub(crate) struct Copier<'t> {
    pub table: &'t RegionTable<'t>,
    lane: &'t Lane,
    recent: Recent,
}

impl<'t> Copier<'t> {
    /// Takes its own lane, or if that is busy another. Storing the epoch gives it back.
    fn take_lane(&self) -> (&'t Lane, u64) {
        let (mut lane, mut others) = (self.lane, self.table.lanes.iter().cycle());
        loop {
            match lane.add_if_idle(1) {
                Some(epoch) => return (lane, epoch),
                None => lane = others.next().unwrap_or(lane),
            }
        }
    }

    /// Copies at most 32 bytes to the NIC's address under a key, if that is in the recent region and
    /// nothing has been withdrawn since that was found.
    #[inline(always)]
    pub fn copy_to_recent(&self, (key, address): (u32, u64), bytes: &[u8]) -> bool {
        let (recent, Lane(lane)) = (&self.recent, self.lane);
        let offset = address.wrapping_sub(recent.address);
        let (end, wraps) = offset.overflowing_add(bytes.len() as u64);
        if !(usually(key == recent.key) && usually(!wraps) && usually(end <= recent.len)) {
            return false;
        }
        let Ok(epoch) = lane.compare_exchange(recent.epoch, recent.epoch + 1, Acquire, Relaxed)
        else {
            arch::rarely();
            return false;
        };
        // SAFETY: the range is within a listed region, whose release waits for the lane.
        unsafe { arch::copy_few_shared(bytes, recent.host.wrapping_add(offset as usize)) };
        lane.store(epoch, Release);
        true
    }

    /// Makes the region of an address the recent one, and says whether that is news.
    pub fn remember(&mut self, to: (u32, u64)) -> bool {
        let (lane, epoch) = self.take_lane();
        let found = self.table.find(to, 0).map(|entry| Recent {
            epoch,
            key: to.0,
            address: entry.address.load(Relaxed),
            len: entry.len.load(Relaxed),
            host: entry.host.load(Relaxed),
        });
        lane.0.store(epoch, Release);
        found.is_some_and(|found| {
            self.lane = lane;
            core::mem::replace(&mut self.recent, found) != found
        })
    }

    /// Copies `bytes` to the NIC's address under a key, if that is listed memory and the copy is still
    /// `wanted`.
    pub fn copy(&self, to: (u32, u64), bytes: &[u8], wanted: impl Fn() -> bool) -> bool {
        // Either a withdrawal has passed this lane and is seen here, or it waits for this copy.
        let (lane, epoch) = self.take_lane();
        let found = self.table.find(to, bytes.len()).filter(|_| wanted());
        if let Some(entry) = found {
            let offset = to.1.wrapping_sub(entry.address.load(Relaxed));
            let host = entry.host.load(Relaxed).wrapping_add(offset as usize);
            // SAFETY: the range is within a listed region, whose release waits for the lane.
            unsafe { arch::copy_shared(bytes.as_ptr(), host, bytes.len()) };
        }
        lane.0.store(epoch, Release);
        found.is_some()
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
                    .all(|&key| table.copier().copy((key, 0), &[key as u8], || true))
            );
            assert!(!table.copier().copy((4, 0), &[4], || true));
            drop(listings);
            assert_eq!(bytes.map(u32::from), keys);
        }
    }

    #[test]
    fn the_recent_region_is_forgotten_at_any_release() {
        let (mut storage, mut bytes) = ([Storage::EMPTY], [0; 2]);
        let (table, first) = (RegionTable::new(&mut storage), bytes.as_mut_ptr());
        // SAFETY: the bytes outlive the listings.
        let list = |nth| unsafe { table.list(&one_byte(7), first.add(nth)) };
        let (old, mut copier) = (list(0), table.copier());
        assert!(copier.remember((7, 0)) && !copier.remember((7, 0)));
        assert!(copier.copy_to_recent((7, 0), &[1]) && !copier.copy_to_recent((7, 0), &[1, 1]));
        drop(old);
        let _same_key_and_address = list(1);
        assert!(!copier.copy_to_recent((7, 0), &[2]));
        assert!(copier.remember((7, 0)) && copier.copy_to_recent((7, 0), &[3]));
        assert_eq!(bytes, [1, 3]);
    }

    #[test]
    fn a_release_stops_new_copies_and_waits_for_one_that_has_begun() {
        let (mut storage, mut byte) = ([Storage::EMPTY], 0);
        let table = RegionTable::new(&mut storage);
        // SAFETY: the byte outlives the listing.
        let listing = unsafe { table.list(&one_byte(7), &raw mut byte) }.unwrap();
        assert!(table.copier().copy((7, 0), &[1], || true));

        let (entry, Lane(begun)) = (listing.entry, &table.lanes[LANES - 1]);
        begun.fetch_add(1, SeqCst);
        let (copied, state) = scope(|threads| {
            threads.spawn(|| drop(listing));
            while entry.state.load(SeqCst) == listed(7) {
                yield_now();
            }
            (0..10).for_each(|_| yield_now());
            let seen = (
                table.copier().copy((7, 0), &[2], || true),
                entry.state.load(SeqCst),
            );
            begun.fetch_sub(1, SeqCst);
            seen
        });
        assert_eq!((copied, state, byte), (false, CLAIMED, 1));
        assert_eq!(entry.state.load(SeqCst), FREE);
    }
}
