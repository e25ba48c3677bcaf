//! The completion ring itself: which entries are ready, and handing them back to the NIC.

use core::mem::offset_of;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use crate::arch;
use crate::error::{AttachError, aligned, ensure_geometry};
use crate::mlx5::cqe::{CQE_BYTES, Cqe, Tail, opcode};
use crate::mlx5::{MASK_24, consumer_record};
use crate::queue::cq::directory::Directory;

/// Who keeps a completion queue from overrunning, which would kill it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capacity {
    /// ringbell does. Each queue reserves its whole depth when it is attached, since a failed QP
    /// completes every request, signalled or not.
    #[default]
    Reserved,
    /// The caller does, as with verbs. Entries count as free once the poll that took them returns.
    Unchecked,
}

/// A completion ring, in plain addresses and sizes.
///
/// Fill it in with `..Default::default()`, so that later fields can be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct CompletionRing {
    /// The ring (`mlx5dv_cq::buf`), aligned to 64 bytes, with the invalid opcode in every entry.
    pub buffer: *mut u8,
    /// Its size in entries (`cqe_cnt`): a power of two from 2 to 2^23. As with verbs, it holds one
    /// completion fewer.
    pub entries: u32,
    /// The bytes in an entry (`cqe_size`): 64 or 128.
    pub entry_bytes: u32,
    /// The consumer word of the doorbell record (`&dbrec[0]`).
    pub record: *mut u32,
    /// Who keeps it from overrunning.
    pub capacity: Capacity,
    /// The index of the next entry that the NIC will write: 0 on a new queue.
    pub first_index: u32,
    /// Its UAR page (`cq_uar`), or null if it is never armed. Arming also writes the word after
    /// `record`.
    pub uar: *mut u8,
    /// Its number (`cqn`). Only arming needs it.
    pub cq_number: u32,
    /// It was created with CQE compression, in the basic layout. The completions of one compressed
    /// run all have the timestamp of its first.
    pub compressed: bool,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl CompletionRing {
    /// The lines of [`Storage`](crate::Storage) for a completion queue that serves this many QPs.
    pub const fn lines(qps: usize) -> usize {
        2 * Directory::lines(qps)
    }
}

/// The fields of one entry of a live ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct EntryRef(pub *mut Cqe);

impl EntryRef {
    /// An entry outside the ring that looks ready on the lap whose owner bit is `owner`.
    pub fn decoy(owner: u64) -> Self {
        const fn on_lap(owner: u64) -> Cqe {
            // SAFETY: every field is made of plain integers.
            let mut decoy: Cqe = unsafe { core::mem::zeroed() };
            decoy.tail = Tail::vacant(0).with_owner(owner);
            decoy
        }
        static DECOYS: [Cqe; 2] = [on_lap(0), on_lap(Tail::OWNER)];
        Self(core::ptr::from_ref(&DECOYS[usize::from(owner != 0)]).cast_mut())
    }

    /// Reads the last word, which the NIC may be writing, with one load.
    #[inline(always)]
    pub fn tail(self) -> Tail {
        // SAFETY: the entry is in a live ring.
        unsafe { self.tail_pointer().read_volatile() }
    }

    #[inline(always)]
    pub fn tail_pointer(self) -> *mut Tail {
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
        // SAFETY: the range is within a ready entry, which the NIC leaves alone.
        unsafe { core::slice::from_raw_parts(self.0.cast::<u8>().sub(before), len) }
    }

    /// # Safety
    /// The result is used only if it is within the ring.
    #[inline(always)]
    pub unsafe fn following(self, stride: usize) -> Self {
        Self(self.0.wrapping_byte_add(stride))
    }

    /// # Safety
    /// This entry was found as the [`following`](Self::following) one.
    #[inline(always)]
    pub unsafe fn preceding(self, stride: usize) -> Self {
        Self(self.0.wrapping_byte_sub(stride))
    }
}

pub(crate) struct Entries {
    first: EntryRef,
    pub len: u32,
    pub stride: usize,
    pub record: *mut u32,
    /// Null if the queue cannot be armed.
    pub uar: *mut u8,
    pub cq_number: u32,
    pub compressed: bool,
}

impl Entries {
    /// Takes over a ring that the NIC has not written yet.
    ///
    /// # Safety
    /// `ring` is true and outlives the result, and nothing else polls it.
    pub unsafe fn unused(ring: &CompletionRing) -> Result<Self, AttachError> {
        let entries = Self::checked(ring)?;
        // SAFETY: a true ring has a readable record.
        let consumed = unsafe { ring.record.read_volatile() };
        let is_blank = |index| entries.at(index).tail().opcode() == opcode::INVALID;
        if consumed != consumer_record(ring.first_index) || !(0..entries.len).all(is_blank) {
            return Err(AttachError::AlreadyUsed);
        }
        // SAFETY: the ring is true, outlives the result and has no other poller.
        unsafe { Self::in_use(ring) }
    }

    /// Takes over a ring at any index, while the NIC may be writing it.
    ///
    /// # Safety
    /// As for [`unused`](Self::unused).
    pub unsafe fn in_use(ring: &CompletionRing) -> Result<Self, AttachError> {
        let entries = Self::checked(ring)?;
        // libmlx5 leaves owner bits that look ready. With these, that bit alone tells an empty ring.
        for index in (0..entries.len).map(|ahead| ring.first_index.wrapping_add(ahead)) {
            let (entry, vacant) = (entries.at(index), Tail::vacant(entries.owner_at(index)));
            let old = entry.tail();
            if old.opcode() == opcode::INVALID {
                // Only the last byte: the NIC may have written the others, and be about to write it.
                // SAFETY: the byte is in the ring.
                let last = unsafe { AtomicU8::from_ptr(entry.tail_pointer().cast::<u8>().add(7)) };
                // If this fails, the NIC has just finished the entry.
                let _ = last.compare_exchange(old.op_own(), vacant.op_own(), Relaxed, Relaxed);
            }
        }
        Ok(entries)
    }

    fn checked(ring: &CompletionRing) -> Result<Self, AttachError> {
        ensure_geometry(ring.cq_number <= MASK_24, "a CQ number must fit in 24 bits")?;
        ensure_geometry(
            ring.uar.is_null() || aligned(ring.uar, 8),
            "a completion queue's UAR page must be aligned to 8 bytes",
        )?;
        ensure_geometry(
            aligned(ring.buffer, CQE_BYTES),
            "a completion ring must be non-null and aligned to 64 bytes",
        )?;
        ensure_geometry(
            ring.entries.is_power_of_two() && (2..=1 << 23).contains(&ring.entries),
            "a completion ring's size must be a power of two from 2 to 2^23",
        )?;
        ensure_geometry(
            matches!(ring.entry_bytes, 64 | 128),
            "a completion entry must be 64 or 128 bytes",
        )?;
        ensure_geometry(
            aligned(ring.record, 4),
            "a doorbell record must be non-null and aligned to 4 bytes",
        )?;
        let stride = ring.entry_bytes as usize;
        Ok(Self {
            first: EntryRef(ring.buffer.wrapping_add(stride - CQE_BYTES).cast()),
            len: ring.entries,
            stride,
            record: ring.record,
            uar: ring.uar,
            cq_number: ring.cq_number,
            compressed: ring.compressed,
        })
    }

    #[inline(always)]
    pub fn at(&self, index: u32) -> EntryRef {
        let slot = (index & (self.len - 1)) as usize;
        EntryRef(self.first.0.wrapping_byte_add(slot * self.stride))
    }

    #[inline(always)]
    pub fn owner_at(&self, index: u32) -> u64 {
        if index & self.len == 0 {
            0
        } else {
            Tail::OWNER
        }
    }

    /// The last word of the entry at `index`, which is less than a lap ahead, if that is ready
    /// (`get_sw_cqe` in libmlx5).
    #[inline(always)]
    pub fn ready(&self, index: u32) -> Option<Tail> {
        let tail = self.at(index).tail();
        (tail.has_owner(self.owner_at(index)) && tail.opcode() != opcode::INVALID).then_some(tail)
    }

    /// Lets the NIC have the entries before `index` again.
    #[inline(always)]
    pub fn hand_back(&self, index: u32) {
        arch::before_consumer_index();
        // SAFETY: the record lives as long as the ring.
        unsafe { self.record.write_volatile(consumer_record(index)) };
    }
}
