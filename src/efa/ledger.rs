//! What a work queue's poster and poller share, laid out in the caller's storage.
//!
//! Requests complete in any order, and the device keeps its own copy of each. So a place in the ring
//! says nothing of a request, which is known only by the 16-bit `req_id` that the device echoes. Its
//! low bits index a slot, and the rest are the QP's generation.
//!
//! Free ids go round a queue, from the poller back to the poster. Request `n` takes the id at place
//! `n`, once `limit` has passed it. The two sides need no lock.

use core::cell::Cell;
use core::fmt;
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use crate::arch;
use crate::efa::cqe::Common;
use crate::efa::wqe::MAX_RING_ENTRIES;
use crate::error::AttachError;
use crate::storage::Storage;

#[repr(C)]
struct Slot {
    id: AtomicU64,
    /// The first four bytes of a WQE, or the `req_id` of a receive. In a free slot it is the
    /// complement, whose low bits are another slot's index: so no entry that leads here matches it.
    control: AtomicU32,
    read_length: AtomicU32,
}

/// A request, as its slot had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub id: u64,
    pub control: u32,
    /// The bytes of a READ, which its entry does not give.
    pub read_length: u32,
}

/// The slots follow it, and the free ids follow them.
#[repr(C, align(64))]
pub(crate) struct Header {
    /// The requests that have been retired, and the depth. Only the poller writes it.
    limit: AtomicU32,
    mask: u16,
    /// The high bits of each `req_id`.
    generation: u16,
    pub depth: u32,
    /// What follows is the completion queue's alone: the entries that the queue has reserved,
    pub reserved: Cell<u32>,
    /// what its entries have in common,
    pub queue: Common,
    /// the first place in the completion ring that can hold one of them,
    pub first_entry: Cell<u64>,
    /// and the next queue of its bucket.
    pub next: Cell<Option<Ledger>>,
}

/// A live ledger: each holder carries the lifetime of its storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ledger(NonNull<Header>);

/// A ledger with its geometry, to be kept in registers.
#[derive(Clone, Copy)]
pub(crate) struct Ids {
    pub ledger: Ledger,
    pub mask: u32,
    free: *const AtomicU16,
}

/// What a poster needs until the end of a lap. Both pointers are offset, so that a request's number
/// indexes one and its `req_id` the other.
#[derive(Clone, Copy)]
pub(crate) struct Supply {
    free: *const u16,
    slots: *const Slot,
}

impl Supply {
    /// Records request number `nth`, and returns `control` with its `req_id` in the low bits.
    ///
    /// # Safety
    /// `nth` is within the room that came with this supply.
    #[inline(always)]
    pub unsafe fn take(&self, nth: u64, id: u64, control: u64, read_length: Option<u32>) -> u64 {
        // SAFETY: the poller leaves a place below the limit alone, and puts only this ledger's ids there.
        let (req_id, slot) = unsafe {
            let req_id = self.free.wrapping_add(nth as usize).read();
            (req_id, &*self.slots.wrapping_add(req_id.into()))
        };
        let control = control | u64::from(req_id);
        slot.id.store(id, Relaxed);
        if let Some(length) = read_length {
            slot.read_length.store(length, Relaxed);
        }
        slot.control.store(control as u32, Release);
        control
    }
}

impl Ledger {
    /// At least two, so that an index has a bit.
    const fn slots(requests: u32) -> u32 {
        match requests {
            0..2 => 2,
            2..MAX_RING_ENTRIES => requests.next_power_of_two(),
            _ => MAX_RING_ENTRIES,
        }
    }

    pub const fn lines(requests: u32) -> usize {
        let each = size_of::<Slot>() + size_of::<AtomicU16>();
        Storage::lines_for_bytes(size_of::<Header>() + Self::slots(requests) as usize * each)
    }

    /// A ledger with slots for `requests`, of which `depth` may be outstanding.
    ///
    /// # Safety
    /// It is not used once the borrow of `storage` has ended. `depth` is at most `requests` and 32,768.
    pub unsafe fn new(
        storage: &mut [Storage],
        queue: Common,
        [requests, depth]: [u32; 2],
        generation: u16,
    ) -> Result<Self, AttachError> {
        Storage::require(storage, Self::lines(requests))?;
        let (header, mask) = (NonNull::from(storage).cast(), Self::slots(requests) - 1);
        // From the top bit down, so that successive generations differ whatever their depths.
        let generation = generation.reverse_bits() & !mask as u16;
        // SAFETY: the storage is aligned, and has room for the header, the slots and the ids.
        unsafe {
            header.write(Header {
                limit: AtomicU32::new(depth),
                mask: mask as u16,
                generation,
                depth,
                reserved: Cell::new(0),
                queue,
                first_entry: Cell::new(0),
                next: Cell::new(None),
            });
            let ids = Self(header).ids();
            for index in 0..=mask {
                ids.ledger.first_slot().add(index as usize).write(Slot {
                    id: AtomicU64::new(0),
                    control: AtomicU32::new(!index),
                    read_length: AtomicU32::new(0),
                });
                let free = ids.free.add(index as usize).cast_mut();
                free.write(AtomicU16::new(generation | index as u16));
            }
        }
        Ok(Self(header))
    }

    #[inline(always)]
    pub fn header(&self) -> &Header {
        // SAFETY: the ledger is live, and only the completion queue touches its cells.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn first_slot(self) -> *mut Slot {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    #[inline(always)]
    pub fn ids(self) -> Ids {
        let mask = u32::from(self.header().mask);
        Ids {
            ledger: self,
            mask,
            free: self.first_slot().wrapping_add(mask as usize + 1).cast(),
        }
    }

    /// How many more requests may follow `posted`.
    #[inline(always)]
    fn room(self, posted: u64) -> u32 {
        (self.header().limit.load(Acquire)).wrapping_sub(posted as u32)
    }

    /// The ids of the requests after `posted`, and how many it has.
    #[inline(always)]
    pub fn supply(self, posted: u64) -> (Supply, u32) {
        let Ids { mask, free, .. } = self.ids();
        let supply = Supply {
            free: (free.cast::<u16>()).wrapping_sub((posted & !u64::from(mask)) as usize),
            slots: self
                .first_slot()
                .wrapping_sub(self.header().generation.into()),
        };
        (supply, self.room(posted).min((!posted as u32 & mask) + 1))
    }

    /// Of `posted` requests, those that have not been retired.
    #[inline(always)]
    pub fn outstanding(self, posted: u64) -> u32 {
        self.header().depth.wrapping_sub(self.room(posted))
    }

    /// The `Debug` form of its queue.
    pub fn describe(self, name: &str, outstanding: u32, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("qp_number", &self.header().queue.qp_number())
            .field("depth", &self.header().depth)
            .field("outstanding", &outstanding)
            .finish_non_exhaustive()
    }
}

impl Ids {
    #[inline(always)]
    fn slot(&self, req_id: u32) -> &Slot {
        // SAFETY: the ledger is live, and has a slot for each masked index.
        unsafe { &*self.ledger.first_slot().add((req_id & self.mask) as usize) }
    }

    #[inline(always)]
    fn free(&self, place: u32) -> &AtomicU16 {
        // SAFETY: the ledger is live, and has a place for each masked index.
        unsafe { &*self.free.add((place & self.mask) as usize) }
    }

    /// Frees the outstanding request that has `req_id`, if there is one. Only the poller calls it.
    ///
    /// The poster may post again at once, and the device then write over the entry: copy that first.
    #[inline(always)]
    pub fn retire(&self, req_id: u16) -> Option<Record> {
        self.retire_at(&mut self.limit(), req_id)
    }

    /// The poller's own view of the limit.
    #[inline(always)]
    pub fn limit(&self) -> u32 {
        self.ledger.header().limit.load(Relaxed)
    }

    /// As [`retire`](Self::retire), for a run that keeps the [`limit`](Self::limit) in a register.
    #[inline(always)]
    pub fn retire_at(&self, limit: &mut u32, req_id: u16) -> Option<Record> {
        let slot = self.slot(req_id.into());
        let control = slot.control.load(Acquire);
        if !arch::usually(control as u16 == req_id) {
            return None;
        }
        let record = Record {
            id: slot.id.load(Relaxed),
            control,
            // SAFETY: the poster leaves an outstanding slot alone. A plain load can be optimised away.
            read_length: unsafe { slot.read_length.as_ptr().read() },
        };
        slot.control.store(!control, Relaxed);
        self.free(*limit).store(req_id, Relaxed);
        *limit = limit.wrapping_add(1);
        self.ledger.header().limit.store(*limit, Release);
        Some(record)
    }

    /// The `req_id` of each outstanding request.
    pub fn outstanding(self) -> impl Iterator<Item = u16> {
        (0..=self.mask).filter_map(move |index| {
            let control = self.slot(index).control.load(Acquire);
            (control & self.mask == index).then_some(control as u16)
        })
    }
}
