//! Receiving raw Ethernet frames. Their CQEs hold a flow tag where others name a QP, so each such
//! queue has a completion ring to itself.

use core::fmt;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::arch::{self, Segment};
use crate::error::{AttachError, PostError, aligned, ensure_geometry};
use crate::mlx5::cqe::{Cqe, Format, Mini, opcode};
use crate::mlx5::ethernet::{L3_AND_L4_OK, decode_striding};
use crate::mlx5::operation::Operation;
use crate::mlx5::producer_record;
use crate::mlx5::wqe::Data;
use crate::queue::cq::outcome::{BadEntry, CompletionError, Defect, Failure};
use crate::queue::cq::ring::{CompletionRing, Entries};
use crate::queue::cq::slow_path::Side;
use crate::region::local::Region;
use crate::region::registration::Access;
use crate::storage::Storage;

/// A cyclic Ethernet receive ring, in plain addresses and sizes.
///
/// Fill it in with `..Default::default()`, so that later fields can be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct FrameRing {
    /// The ring (`mlx5dv_rwq::buf`), aligned to 16 bytes.
    pub buffer: *mut u8,
    /// Its size in entries (`wqe_cnt`): a power of two, at most 32768. Each has one buffer.
    pub entries: u32,
    /// The bytes in an entry (`stride`): a power of two from 16, or if it is striding from 32.
    pub entry_bytes: u32,
    /// The receive word of the doorbell record (`&dbrec[0]`).
    pub record: *mut u32,
    /// 1 if each buffer takes one frame. Otherwise the ring is striding, with no two-byte shift, and
    /// each buffer has this many strides.
    pub strides: u32,
    /// The bytes in a stride, or in a buffer that takes one frame.
    pub stride_bytes: u32,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl FrameRing {
    /// The lines of [`Storage`] for a ring of this many entries.
    pub const fn lines(entries: u32) -> usize {
        Storage::lines_for_bytes(entries as usize * size_of::<u32>())
    }
}

/// A received frame. Its bytes stay in place until it is [released](FrameQueue::release).
#[derive(Debug)]
#[must_use = "until it is released its buffer is not posted again, nor any after it"]
pub struct Frame {
    pub(crate) offset: u64,
    pub(crate) timestamp: u64,
    /// Its queue's serial number.
    pub(crate) owner: usize,
    pub(crate) len: u32,
    pub(crate) buffer: u16,
    pub(crate) checks: u8,
}

impl Frame {
    /// Where it lies in the queue's region.
    #[inline(always)]
    pub fn range(&self) -> core::ops::Range<usize> {
        self.offset as usize..self.offset as usize + self.len as usize
    }

    /// When it arrived, for [`Clock::nanoseconds`](crate::Clock::nanoseconds). On a
    /// [compressed](CompletionRing::compressed) ring it may be an earlier frame's time.
    #[inline(always)]
    pub fn timestamp(&self) -> u64 {
        self.timestamp
    }

    /// Whether it is TCP or UDP over IP, and the NIC found its checksums right.
    #[inline(always)]
    pub fn checksums_ok(&self) -> bool {
        self.checks & L3_AND_L4_OK == L3_AND_L4_OK
    }
}

/// Receives frames into a region, host or device, and keeps its buffers posted.
pub struct FrameQueue<'a> {
    entries: Entries,
    /// The index of the next CQE.
    index: u32,
    ring: FrameRing,
    /// For each buffer, its frames that have not been released.
    held: &'a mut [u32],
    /// Buffers that have been posted, and that the NIC has finished with.
    posted: u32,
    filled: u32,
    /// The strides that are used in the buffer that the NIC is filling.
    used: u32,
    /// No other queue has it, even after this one is gone and its memory is used again.
    serial: usize,
}

static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(1);

// SAFETY: the rings are tied to no thread.
unsafe impl Send for FrameQueue<'_> {}

impl<'a> FrameQueue<'a> {
    /// Takes over a new receive ring and its completion ring, and posts every buffer. They lie end
    /// to end from the start of `region`.
    ///
    /// # Safety
    /// Both descriptions are true, their memory stays valid while this handle is used, and nothing
    /// else uses either ring. Only this receive ring completes on `completions`.
    pub unsafe fn attach<M>(
        ring: &FrameRing,
        completions: &CompletionRing,
        region: &Region<'_, M>,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        let (memory, before_buffer) = (region.registration(), u32::from(ring.strides != 1));
        ensure_geometry(
            aligned(ring.buffer, 16) && aligned(ring.record, 4),
            "a receive ring must be aligned to 16 bytes and its record to 4, and neither null",
        )?;
        ensure_geometry(
            ring.entries.is_power_of_two() && ring.entries <= 1 << 15,
            "a receive ring's size must be a power of two, at most 32768",
        )?;
        ensure_geometry(
            ring.entry_bytes.is_power_of_two()
                && (16 << before_buffer..=512).contains(&ring.entry_bytes),
            "a receive entry must be a power of two up to 512 bytes: from 16, or if striding from 32",
        )?;
        let buffer_bytes = u64::from(ring.strides) * u64::from(ring.stride_bytes);
        ensure_geometry(
            (1..1 << 31).contains(&buffer_bytes) && ring.strides <= 1 << 16,
            "a buffer must have at most 65536 strides, and from 1 byte to less than 2 GiB",
        )?;
        ensure_geometry(
            memory.access.contains(Access::LOCAL_WRITE)
                && buffer_bytes * u64::from(ring.entries) <= memory.len as u64,
            "the region must be writable, and hold a buffer for each entry of the ring",
        )?;
        let (needed, free) = (
            ring.entries.saturating_mul(ring.strides),
            completions.entries.saturating_sub(1),
        );
        if needed > free {
            return Err(AttachError::CompletionQueueTooSmall { needed, free });
        }
        Storage::require(storage, FrameRing::lines(ring.entries))?;

        // SAFETY: both rings are true, and ours alone. The storage has room for the counts, which are
        // zeroed before they are lent.
        unsafe {
            if ring.record.read_volatile() != 0 {
                return Err(AttachError::AlreadyUsed);
            }
            let entries = Entries::unused(completions)?;
            for index in 0..ring.entries {
                let buffer = Data {
                    byte_count: buffer_bytes as u32,
                    lkey: memory.local_key.0,
                    addr: memory.address.wrapping_add(u64::from(index) * buffer_bytes),
                };
                let entry = ring.buffer.add((index * ring.entry_bytes) as usize);
                for at in 0..ring.entry_bytes / 16 {
                    let words = match at.checked_sub(before_buffer) {
                        None => [0, 0],
                        Some(0) => buffer.encode(),
                        Some(_) => Data::TERMINATOR.encode(),
                    };
                    (entry.cast::<Segment>().add(at as usize)).write(Segment::new(words));
                }
            }
            let (counts, len) = (storage.as_mut_ptr().cast::<u32>(), ring.entries as usize);
            counts.write_bytes(0, len);
            let mut queue = Self {
                entries,
                index: completions.first_index,
                ring: *ring,
                held: core::slice::from_raw_parts_mut(counts, len),
                posted: 0,
                filled: 0,
                used: 0,
                serial: NEXT_SERIAL.fetch_add(1, Relaxed),
            };
            queue.repost();
            Ok(queue)
        }
    }

    /// The next frame, if one has arrived. After a failure the queue receives no more.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<Frame>, CompletionError> {
        while self.entries.ready(self.index).is_some() {
            // SAFETY: the entry is ready, and is copied before it is handed back.
            let fields = *unsafe { self.entries.at(self.index).fields() };
            // SAFETY: the entry is ready.
            if fields.tail.format() == Format::Compressed && unsafe { self.expand() } {
                continue;
            }
            self.index = self.index.wrapping_add(1);
            self.entries.hand_back(self.index);
            match self.take(&fields)? {
                // A filler may have finished a buffer whose frames have all been released.
                None => self.repost(),
                frame => return Ok(frame),
            }
        }
        Ok(None)
    }

    /// Rewrites the next entry's run as plain entries, and says whether it could.
    ///
    /// # Safety
    /// The next entry was seen ready.
    #[cold]
    #[inline(never)]
    unsafe fn expand(&mut self) -> bool {
        // SAFETY: the entry is ready.
        let Some(title) = (unsafe { self.entries.title(self.index, self.entries.len) }) else {
            return false;
        };
        let (strides, mut place) = (self.ring.strides, u32::from(title.tail.wqe_counter()));
        let tail_of = |mini: Mini| {
            let tail = title.tail.expanded(place as u16);
            // Only some kinds of mini name their stride, so it is counted.
            place = match decode_striding(u32::from_be_bytes(mini.byte_cnt)) {
                _ if strides == 1 => place + 1,
                (_, taken, false) if place + taken < strides => place + taken,
                _ => 0,
            };
            tail
        };
        // SAFETY: the title is that entry's, and the queue is borrowed exclusively.
        unsafe { self.entries.expand(self.index, &title, tail_of) };
        true
    }

    #[inline(always)]
    fn take(&mut self, fields: &Cqe) -> Result<Option<Frame>, CompletionError> {
        let (tail, ring) = (fields.tail, &self.ring);
        let bad = |defect| CompletionError::BadEntry(BadEntry::new(defect, tail));
        if Side::of(tail).map_err(bad)? != Side::Receive || self.filled == self.posted {
            return Err(bad(Defect::NotOutstanding));
        }
        let buffer = self.filled & (ring.entries - 1);
        if tail.opcode() == opcode::RESP_ERR {
            (self.filled, self.used) = (self.filled.wrapping_add(1), 0);
            let failure = Failure::new(buffer.into(), Operation::Receive, tail, fields);
            return Err(CompletionError::Failed(failure));
        }

        let byte_cnt = u32::from_be_bytes(fields.byte_cnt);
        let ((len, strides, filler), place) = match ring.strides {
            1 => ((byte_cnt, 1, false), self.filled),
            _ => (decode_striding(byte_cnt), self.used),
        };
        if self.used + strides > ring.strides || !filler && tail.wqe_counter() != place as u16 {
            return Err(bad(Defect::NotOutstanding));
        }
        if tail.format() != Format::Plain || !filler && len > strides * ring.stride_bytes {
            return Err(bad(Defect::PayloadTooLong));
        }
        let first = u64::from(buffer) * u64::from(ring.strides) + u64::from(self.used);
        self.used += strides;
        if self.used == ring.strides {
            (self.filled, self.used) = (self.filled.wrapping_add(1), 0);
        }
        let held = self.held.get_mut(buffer as usize).filter(|_| !filler);
        Ok(held.map(|held| {
            *held = held.wrapping_add(1);
            Frame {
                offset: first * u64::from(ring.stride_bytes),
                timestamp: u64::from_be_bytes(fields.timestamp),
                owner: self.serial,
                len,
                buffer: buffer as u16,
                checks: fields.hds_ip_ext,
            }
        }))
    }

    /// Gives a frame's bytes back, in any order. A buffer is posted again once the NIC has filled it
    /// and all its frames, and those of earlier buffers, have been released.
    #[inline]
    pub fn release(&mut self, frame: Frame) -> Result<(), PostError> {
        let held = (self.held.get_mut(usize::from(frame.buffer)))
            .filter(|held| **held != 0 && frame.owner == self.serial);
        *held.ok_or(PostError::FrameNotHeld)? -= 1;
        self.repost();
        Ok(())
    }

    #[inline]
    fn repost(&mut self) {
        let (before, entries) = (self.posted, self.ring.entries);
        while self.posted.wrapping_sub(self.filled) < entries
            && self.held.get((self.posted & (entries - 1)) as usize) == Some(&0)
        {
            self.posted = self.posted.wrapping_add(1);
        }
        if self.posted != before {
            // The NIC may overwrite the buffers at once, so reads of them must be over too.
            arch::before_consumer_index();
            // SAFETY: the record lives as long as the ring.
            unsafe { arch::publish(self.ring.record, producer_record(self.posted)) };
        }
    }
}

impl fmt::Debug for FrameQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FrameQueue")
            .field("buffers", &self.ring.entries)
            .field("posted", &self.posted.wrapping_sub(self.filled))
            .finish_non_exhaustive()
    }
}
