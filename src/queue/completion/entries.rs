//! The completion ring itself: which entries are ready, and handing them back to the NIC.

use core::mem::offset_of;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use super::CompletionRing;
use super::poll::Recent;
use crate::arch;
use crate::error::{AttachError, aligned, geometry};
use crate::mlx5::consumer_record;
use crate::mlx5::cqe::{CQE_BYTES, Cqe, Tail, opcode};

/// The fields of one entry of a live ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct EntryRef(*mut Cqe);

impl EntryRef {
    /// Reads the last word, which the NIC may be writing, with one load.
    #[inline(always)]
    pub fn tail(self) -> Tail {
        // SAFETY: the entry is in a live ring.
        unsafe { self.tail_pointer().read_volatile() }
    }

    #[inline(always)]
    fn tail_pointer(self) -> *mut Tail {
        self.0.wrapping_byte_add(offset_of!(Cqe, tail)).cast()
    }

    /// # Safety
    /// The entry was seen ready, and is not handed back while the result is in use.
    #[inline(always)]
    pub unsafe fn fields<'e>(self) -> &'e Cqe {
        arch::after_owner_read();
        // SAFETY: the NIC leaves a ready entry alone, and the barrier has made all of it visible.
        unsafe { &*self.0 }
    }

    /// The `len` bytes that start `before` bytes ahead of the fields.
    ///
    /// # Safety
    /// As for [`fields`](Self::fields), which has been called, and the range is within the entry.
    #[inline(always)]
    pub unsafe fn bytes<'e>(self, before: usize, len: usize) -> &'e [u8] {
        // SAFETY: passed on to the caller.
        unsafe { core::slice::from_raw_parts(self.0.cast::<u8>().sub(before), len) }
    }

    /// # Safety
    /// The result is used only if it is within the ring.
    #[inline(always)]
    pub unsafe fn following(self, stride: usize) -> Self {
        Self(self.0.wrapping_byte_add(stride))
    }
}

pub(super) struct Entries {
    /// The next entry to read, and its index.
    pub next: EntryRef,
    pub index: u32,
    /// The index where reading must pause for [`hand_back`](Self::hand_back): after `index`, and at
    /// the latest at the ring's end.
    stop: u32,
    /// These spare most entries a look-up. Their patterns always have this lap's owner bit.
    pub sender: Recent,
    pub receiver: Recent,
    pub sharer: Recent,
    pub stride: usize,
    record: *mut u32,
    first: EntryRef,
    len: u32,
    burst: u32,
    /// `next` is a decoy, which sends a poll to its slow path at no cost to the fast one.
    is_diverted: bool,
    /// Null, or where other threads find an index of this lap in 64 bits. It outlives this.
    #[cfg(feature = "ibv-compat")]
    pub tally: *const core::sync::atomic::AtomicU64,
}

impl Entries {
    /// # Safety
    /// As for `CompletionQueue::attach`.
    pub unsafe fn new(
        ring: &CompletionRing,
        check: impl FnOnce(&Self) -> Result<(), AttachError>,
    ) -> Result<Self, AttachError> {
        geometry(
            aligned(ring.buffer, CQE_BYTES),
            "a completion ring must be non-null and aligned to 64 bytes",
        )?;
        geometry(
            ring.entries.is_power_of_two() && (2..=1 << 23).contains(&ring.entries),
            "a completion ring's size must be a power of two from 2 to 2^23",
        )?;
        geometry(
            matches!(ring.entry_bytes, 64 | 128),
            "a completion entry must be 64 or 128 bytes",
        )?;
        geometry(
            aligned(ring.record, 4),
            "a doorbell record must be non-null and aligned to 4 bytes",
        )?;
        let stride = ring.entry_bytes as usize;
        let first = EntryRef(ring.buffer.wrapping_add(stride - CQE_BYTES).cast());
        let mut entries = Self {
            next: first,
            index: ring.first_index,
            stop: ring.first_index,
            sender: Recent::NONE,
            receiver: Recent::NONE,
            sharer: Recent::NONE,
            stride,
            record: ring.record,
            first,
            len: ring.entries,
            burst: ring.entries,
            is_diverted: false,
            #[cfg(feature = "ibv-compat")]
            tally: core::ptr::null(),
        };
        entries.plan_run();

        check(&entries)?;

        // libmlx5 leaves owner bits that look ready. With these, that bit alone tells an empty ring.
        for index in entries.lap() {
            let (entry, vacant) = (entries.at(index), Tail::vacant(entries.owner_at(index)));
            let old = entry.tail();
            if old.opcode() == opcode::INVALID {
                // Only the last byte: the NIC may have written the others, and be about to write it.
                let [old, vacant] = [old, vacant].map(|tail| tail.bits().to_le_bytes()[7]);
                // SAFETY: the byte is in the ring.
                let last = unsafe { AtomicU8::from_ptr(entry.tail_pointer().cast::<u8>().add(7)) };
                // If this fails, the NIC has just finished the entry.
                let _ = last.compare_exchange(old, vacant, Relaxed, Relaxed);
            }
        }
        Ok(entries)
    }

    fn lap(&self) -> impl Iterator<Item = u32> {
        (0..self.len).map(|ahead| self.index.wrapping_add(ahead))
    }

    pub fn require_unused(&self) -> Result<(), AttachError> {
        // SAFETY: the record lives as long as the ring.
        let consumed = unsafe { self.record.read_volatile() };
        let is_blank = |index| self.at(index).tail().opcode() == opcode::INVALID;
        (consumed == consumer_record(self.index) && self.lap().all(is_blank))
            .then_some(())
            .ok_or(AttachError::AlreadyUsed)
    }

    /// All the bytes of the entry at `index`.
    ///
    /// # Safety
    /// The entry is ready, and is not handed back while the result is in use.
    #[cfg(feature = "ibv-compat")]
    pub unsafe fn whole(&self, index: u32) -> &[u8] {
        arch::after_owner_read();
        // SAFETY: passed on to the caller.
        unsafe { (self.at(index)).bytes(self.stride - CQE_BYTES, self.stride) }
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    /// Limits how many entries, at least 1, may be read before they are handed back.
    pub fn set_burst(&mut self, burst: u32) {
        self.burst = burst;
        self.plan_run();
    }

    pub fn is_diverted(&self) -> bool {
        self.is_diverted
    }

    /// While it is set, no entry may be handed back but by [`skip`](Self::skip).
    pub fn set_diverted(&mut self, is_diverted: bool) {
        self.is_diverted = is_diverted;
        self.plan_run();
    }

    #[inline(always)]
    pub fn at(&self, index: u32) -> EntryRef {
        let slot = (index & (self.len - 1)) as usize;
        EntryRef(self.first.0.wrapping_byte_add(slot * self.stride))
    }

    #[inline(always)]
    fn owner_at(&self, index: u32) -> u64 {
        if index & self.len == 0 {
            0
        } else {
            Tail::OWNER
        }
    }

    /// The last word of the entry at `index`, which is less than a lap ahead, if that is ready.
    #[inline(always)]
    pub fn ready(&self, index: u32) -> Option<Tail> {
        let tail = self.at(index).tail();
        (tail.has_owner(self.owner_at(index)) && tail.opcode() != opcode::INVALID).then_some(tail)
    }

    #[cold]
    #[inline(never)]
    fn plan_run(&mut self) {
        #[cfg(feature = "ibv-compat")]
        // SAFETY: whoever set it keeps it alive.
        if let Some(tally) = unsafe { self.tally.as_ref() } {
            let before = tally.load(Relaxed);
            let since = self.index.wrapping_sub(before as u32);
            tally.store(before + u64::from(since), Relaxed);
        }
        let rest_of_lap = self.len - (self.index & (self.len - 1));
        let owner = self.owner_at(self.index);
        self.next = match self.is_diverted {
            true => EntryRef(core::ptr::from_ref(Cqe::decoy(owner)).cast_mut()),
            false => self.at(self.index),
        };
        self.stop = self.index.wrapping_add(rest_of_lap.min(self.burst));
        for recent in [&mut self.sender, &mut self.receiver, &mut self.sharer] {
            recent.pattern = recent.pattern.with_owner(owner);
        }
    }

    /// How many of `wanted` entries, at least 1, may be read in one run.
    #[inline(always)]
    pub fn run_length(&self, wanted: usize) -> usize {
        // Counted after the first, so that it folds to a constant where one is wanted.
        let later = self.stop.wrapping_sub(self.index).wrapping_sub(1);
        1 + (wanted - 1).min(later as usize)
    }

    /// Makes the next entry of each queue take the look-up, and its checks.
    pub fn forget_recent(&mut self) {
        (self.sender, self.receiver, self.sharer) = (Recent::NONE, Recent::NONE, Recent::NONE);
        self.plan_run();
    }

    /// Tells the NIC that `count` more entries have been read, which are those before `next`.
    #[inline(always)]
    pub fn hand_back(&mut self, next: EntryRef, count: usize) {
        let index = self.index.wrapping_add(count as u32);
        self.move_within_run(next, index);
        if self.ends_run(index) {
            self.plan_run();
        }
    }

    #[inline(always)]
    pub fn ends_run(&self, index: u32) -> bool {
        index == self.stop
    }

    /// Hands back the entries before `next`, which has this index and does not end the run.
    #[inline(always)]
    pub fn move_within_run(&mut self, next: EntryRef, index: u32) {
        (self.next, self.index) = (next, index);
        self.publish(index);
    }

    /// Hands back the next entry.
    #[inline(always)]
    pub fn hand_back_one(&mut self) {
        // SAFETY: `hand_back` replaces it at the ring's end.
        self.hand_back(unsafe { self.next.following(self.stride) }, 1);
    }

    /// Hands back `count` entries, which may reach past `stop`.
    pub fn skip(&mut self, count: u32) {
        self.index = self.index.wrapping_add(count);
        self.publish(self.index);
        self.plan_run();
    }

    #[inline(always)]
    fn publish(&self, index: u32) {
        arch::before_consumer_index();
        // SAFETY: the record lives as long as the ring.
        unsafe { self.record.write_volatile(consumer_record(index)) };
    }

    /// Overwrites the entry at `to` with the one at `from`, and keeps it ready.
    ///
    /// # Safety
    /// Both were seen ready and have not been handed back, and they differ.
    pub unsafe fn move_entry(&mut self, from: u32, to: u32) {
        let start = |index| (self.at(index).0.cast::<u8>()).wrapping_sub(self.stride - CQE_BYTES);
        let tail = self.at(from).tail().with_owner(self.owner_at(to));
        // SAFETY: the NIC leaves ready entries alone, and two entries do not overlap.
        unsafe {
            start(to).copy_from_nonoverlapping(start(from), self.stride);
            self.at(to).tail_pointer().write_volatile(tail);
        }
    }
}
