//! Finds a QP's ledger from its number, in constant time.
//!
//! An open-addressed table that is never more than half full. It lives in the caller's storage and
//! is sized at run time, which rules out the usual fixed-capacity maps.

use core::ptr::NonNull;

use crate::arch;
use crate::error::AttachError;
use crate::mlx5::MASK_24;
use crate::mlx5::cqe::Pattern;
use crate::queue::ledger::Ledger;
use crate::storage::Storage;

#[derive(Clone, Copy)]
struct Entry {
    /// The QP's number, in the form that a CQE has it.
    key: Pattern,
    /// Never used in a vacancy.
    ledger: Ledger,
}

const VACANT: Entry = Entry {
    key: Pattern::NONE,
    ledger: Ledger::DANGLING,
};

/// The key of a queue whose entries name no QP of its own, as an XRC receive queue's do. It is no
/// QP's number. Setting bit 24 instead could make the key of a vacancy.
pub(crate) const fn key_of_user_index(user_index: u32) -> u32 {
    1 << 25 | user_index
}

impl Entry {
    #[inline(always)]
    fn is_vacant(self) -> bool {
        self.key == Pattern::NONE
    }
}

/// A directory's entries, for look-ups that keep them in registers.
#[derive(Clone, Copy)]
pub(crate) struct Table<'d>(&'d [Entry]);

impl Table<'_> {
    /// Multiplying by the golden ratio spreads consecutive and evenly spaced numbers alike.
    #[inline(always)]
    fn home(self, key: Pattern) -> usize {
        self.home_offset(key) / size_of::<Entry>()
    }

    /// In bytes, which spares a look-up a shift.
    #[inline(always)]
    fn home_offset(self, key: Pattern) -> usize {
        let hash = key.qp_number().wrapping_mul(0x9e37_79b1) as usize;
        let unaligned = (hash * self.0.len()) >> (32 - size_of::<Entry>().ilog2());
        unaligned as u32 as usize & !(size_of::<Entry>() - 1)
    }

    #[inline(always)]
    fn next(self, index: usize) -> usize {
        if index + 1 == self.0.len() {
            0
        } else {
            index + 1
        }
    }

    /// Passes the ledger to `found`, if `pattern` is that of a listed QP on the lap with `owner`.
    ///
    /// The two calls stay apart, so that a hit at home takes one branch.
    #[inline(always)]
    pub fn with(self, pattern: Pattern, owner: u64, found: impl FnOnce(Ledger)) -> bool {
        // SAFETY: `home` and `next` stay below the length.
        let at = |index| unsafe { *self.0.get_unchecked::<usize>(index) };
        let key = pattern.on_even_lap(owner);
        let offset = arch::opaque_number(self.home_offset(pattern));
        if key == Pattern::NONE {
            return false;
        }
        // SAFETY: it is the offset of the home, which is below the length.
        let home = unsafe { *self.0.as_ptr().byte_add(offset) };
        if arch::usually(home.key == key) {
            found(home.ledger);
            return true;
        }
        let mut index = offset / size_of::<Entry>();
        while at(index).key != key {
            if at(index).is_vacant() {
                return false;
            }
            index = self.next(index);
        }
        // Volatile, or the two loads would become one, after an addition for each.
        // SAFETY: the index is below the length.
        found(unsafe { (&raw const (*self.0.as_ptr().add(index)).ledger).read_volatile() });
        true
    }

    #[inline(always)]
    pub fn find(self, key: Pattern) -> Option<Ledger> {
        let mut found = None;
        self.with(key, 0, |ledger| found = Some(ledger));
        found
    }
}

pub(crate) struct Directory {
    first: NonNull<Entry>,
    /// At least 1.
    size: usize,
    len: usize,
}

impl Directory {
    pub const fn lines(qps: usize) -> usize {
        Storage::lines_for_bytes(2 * qps * size_of::<Entry>())
    }

    /// # Safety
    /// `storage` is not empty, and the directory does not outlive its borrow.
    pub unsafe fn new(storage: &mut [Storage]) -> Self {
        let size = (size_of_val(storage) / size_of::<Entry>()).min(1 << 27);
        let first = NonNull::from(storage).cast::<Entry>();
        // SAFETY: the storage is exclusive, aligned and holds `size` entries.
        (0..size).for_each(|index| unsafe { first.add(index).write(VACANT) });
        Self {
            first,
            size,
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Entry {
        debug_assert!(index < self.size);
        // SAFETY: every index in this module comes from `home`, `next` or a range below `size`.
        unsafe { self.first.add(index).read() }
    }

    fn set(&mut self, index: usize, entry: Entry) {
        debug_assert!(index < self.size);
        // SAFETY: the index is below `size`, and the storage is exclusive.
        unsafe { self.first.add(index).write(entry) }
    }

    #[inline(always)]
    pub fn table(&self) -> Table<'_> {
        // SAFETY: `new` initialised this many entries, and only `set` changes them.
        Table(unsafe { core::slice::from_raw_parts(self.first.as_ptr(), self.size) })
    }

    /// Where the key is listed, or else the vacancy where it would be.
    fn place(&self, key: Pattern) -> usize {
        let mut index = self.table().home(key);
        while self.get(index).key != key && !self.get(index).is_vacant() {
            index = self.table().next(index);
        }
        index
    }

    #[inline(always)]
    pub fn find(&self, qp_number: u32) -> Option<Ledger> {
        (qp_number <= MASK_24).then(|| self.find_key(qp_number))?
    }

    /// As [`find`](Self::find), also for a key beyond the QP numbers.
    #[inline(always)]
    pub fn find_key(&self, key: u32) -> Option<Ledger> {
        self.table().find(Pattern::of_qp(key))
    }

    /// Each key, with its ledger.
    pub fn listed(&self) -> impl Iterator<Item = (u32, Ledger)> {
        let listed = self.table().0.iter().filter(|entry| !entry.is_vacant());
        listed.map(|entry| (entry.key.qp_number(), entry.ledger))
    }

    pub fn contains(&self, ledger: Ledger) -> bool {
        self.listed().any(|(_, listed)| listed == ledger)
    }

    #[inline(never)]
    pub fn check_room(&self, qp_number: u32) -> Result<(), AttachError> {
        if self.find(qp_number).is_some() {
            return Err(AttachError::DuplicateQueue(qp_number));
        }
        if self.len >= self.size / 2 {
            return Err(AttachError::TooManyQueues);
        }
        Ok(())
    }

    /// Lists a QP that has passed [`check_room`](Self::check_room).
    #[inline(never)]
    pub fn insert(&mut self, qp_number: u32, ledger: Ledger) {
        let key = Pattern::of_qp(qp_number);
        self.set(self.place(key), Entry { key, ledger });
        self.len += 1;
    }

    /// Removes a listed QP, and lists afresh those after it so that no search meets a new gap.
    pub fn remove(&mut self, qp_number: u32) {
        let mut index = self.place(Pattern::of_qp(qp_number));
        self.set(index, VACANT);
        self.len -= 1;
        loop {
            index = self.table().next(index);
            let entry = self.get(index);
            if entry.is_vacant() {
                return;
            }
            self.set(index, VACANT);
            self.set(self.place(entry.key), entry);
        }
    }
}
