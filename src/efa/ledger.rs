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
    mask: u32,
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
                mask,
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
        let mask = self.header().mask;
        Ids {
            ledger: self,
            mask,
            free: self.first_slot().wrapping_add(mask as usize + 1).cast(),
        }
    }

    /// How many requests the poster may have made in all.
    #[inline(always)]
    pub fn limit(self) -> u32 {
        self.header().limit.load(Acquire)
    }

    /// Of `posted` requests, those that have not been retired.
    #[inline(always)]
    pub fn outstanding(self, posted: u32) -> u32 {
        self.header().depth - self.limit().wrapping_sub(posted)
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

    /// Records request number `nth`, which is below the limit, and returns its `req_id`.
    #[inline(always)]
    pub fn take(&self, nth: u32, id: u64, control: u32, read_length: Option<u32>) -> u16 {
        let req_id = self.free(nth).load(Relaxed);
        let slot = self.slot(req_id.into());
        slot.id.store(id, Relaxed);
        if let Some(length) = read_length {
            slot.read_length.store(length, Relaxed);
        }
        slot.control.store(control | u32::from(req_id), Release);
        req_id
    }

    /// Frees the outstanding request that has `req_id`, if there is one. Only the poller calls it.
    ///
    /// The poster may post again at once, and the device then write over the entry: copy that first.
    #[inline(always)]
    pub fn retire(&self, req_id: u16) -> Option<Record> {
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
        let limit = &self.ledger.header().limit;
        let place = limit.load(Relaxed);
        self.free(place).store(req_id, Relaxed);
        limit.store(place.wrapping_add(1), Release);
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
