//! The request ids of one work queue. Completions give them back in any order, through a ring that
//! the poster takes them from, so neither side takes the other's lock.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::boxed::Box;

/// Set beside the id of a request that has not completed.
const IN_USE: u32 = 1 << 16;

#[derive(Default)]
struct Slot {
    wr_id: AtomicU64,
    holder: AtomicU32,
    /// The ring of free ids. It has nothing to do with the two fields above.
    free: AtomicU16,
}

/// An id's low bits are its slot, and the others count the QPs that have had this number.
pub(super) struct Ids {
    pub qp_number: u16,
    slots: Box<[Slot]>,
    mask: u32,
    depth: u32,
    freed: AtomicU32,
}

impl Ids {
    pub fn new(qp_number: u16, depth: u32) -> Self {
        let count = depth.next_power_of_two();
        Self {
            qp_number,
            slots: (0..count).map(|_| Slot::default()).collect(),
            mask: count - 1,
            depth,
            freed: AtomicU32::new(0),
        }
    }

    /// Frees all. No post or poll runs meanwhile.
    pub fn restart(&self, generation: u16) {
        // From the top bit down, so that successive generations differ whatever their depths.
        let first = u32::from(generation.reverse_bits()) & !self.mask;
        for (id, slot) in (first..).zip(&self.slots) {
            slot.holder.store(0, Relaxed);
            slot.free.store(id as u16, Relaxed);
        }
        self.freed.store(0, Release);
    }

    #[inline(always)]
    fn slot(&self, at: u32) -> &Slot {
        // SAFETY: the mask is one less than the number of slots.
        unsafe { self.slots.get_unchecked((at & self.mask) as usize) }
    }

    #[inline(always)]
    pub fn has_room_for(&self, nth: u32) -> bool {
        nth.wrapping_sub(self.freed.load(Acquire)) < self.depth
    }

    /// The id of the queue's `nth` request, for which there is room. Asking again takes it back.
    #[inline(always)]
    pub fn take(&self, nth: u32, wr_id: u64) -> u16 {
        let id = self.slot(nth).free.load(Relaxed);
        let slot = self.slot(id.into());
        slot.wr_id.store(wr_id, Relaxed);
        slot.holder.store(IN_USE | u32::from(id), Relaxed);
        id
    }

    /// The `wr_id` of the request that has this id, if one has. Only the CQ's poller calls it.
    #[inline(always)]
    pub fn give_back(&self, id: u16) -> Option<u64> {
        let slot = self.slot(id.into());
        if slot.holder.load(Relaxed) != IN_USE | u32::from(id) {
            return None;
        }
        let (wr_id, freed) = (slot.wr_id.load(Relaxed), self.freed.load(Relaxed));
        let in_ring = self.slot(freed);
        slot.holder.store(0, Relaxed);
        in_ring.free.store(id, Relaxed);
        self.freed.store(freed.wrapping_add(1), Release);
        Some(wr_id)
    }
}

#[cfg(test)]
mod tests {
    use super::Ids;

    #[test]
    fn a_dead_qps_id_is_none_of_its_successors_at_any_depth() {
        for (old_depth, new_depth) in [(128, 32), (32, 128), (4096, 1), (64, 64)] {
            for generation in 0..8 {
                let (old, new) = (Ids::new(1, old_depth), Ids::new(1, new_depth));
                old.restart(generation);
                new.restart(generation + 1);
                (0..new_depth).for_each(|nth| _ = new.take(nth, 7));
                (0..old_depth).for_each(|nth| assert_eq!(new.give_back(old.take(nth, 0)), None));
            }
        }
    }
}
