//! A poller's place in its ring, in the forms that the hot loop needs.

use crate::mlx5::cqe::Pattern;
use crate::queue::cq::hook::Hook;
use crate::queue::cq::ring::{Entries, EntryRef};
use crate::queue::ledger::Ledger;

/// The queue of one kind that completed last, and what its plain successes look like on this lap.
#[derive(Clone, Copy)]
pub(crate) struct Recent {
    pub pattern: Pattern,
    /// Set whenever the pattern can match.
    ledger: Option<Ledger>,
}

impl Recent {
    pub const NONE: Self = Self {
        pattern: Pattern::NONE,
        ledger: None,
    };

    #[inline(always)]
    pub fn new(pattern: Pattern, ledger: Ledger) -> Self {
        let ledger = Some(ledger);
        Self { pattern, ledger }
    }

    /// By a load of its own, so that an earlier comparison need not keep the pattern in a register.
    #[inline(always)]
    pub fn matches_again(&self, pattern: Pattern) -> bool {
        // SAFETY: it is read through a reference.
        unsafe { core::ptr::read_volatile(&self.pattern) == pattern }
    }

    /// # Safety
    /// An entry has matched the pattern.
    #[inline(always)]
    pub unsafe fn ledger(&self) -> Ledger {
        // SAFETY: only `Pattern::NONE` goes without a ledger, and it matches nothing.
        unsafe { self.ledger.unwrap_unchecked() }
    }
}

pub(crate) struct Reader {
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
    pub ring: Entries,
    pub hook: Hook,
    burst: u32,
    /// `next` is a decoy, which sends a poll to its slow path at no cost to the fast one.
    is_diverted: bool,
}

impl Reader {
    pub fn new(ring: Entries, index: u32, hook: Hook) -> Self {
        let mut reader = Self {
            next: ring.at(index),
            index,
            stop: index,
            sender: Recent::NONE,
            receiver: Recent::NONE,
            sharer: Recent::NONE,
            burst: ring.len,
            ring,
            hook,
            is_diverted: false,
        };
        reader.plan_run();
        reader
    }

    /// Limits how many entries, at least 1, may be read before they are handed back.
    pub fn set_burst(&mut self, burst: u32) {
        self.burst = burst;
        self.plan_run();
    }

    pub fn is_diverted(&self) -> bool {
        self.is_diverted
    }

    /// Makes polls ask the hook for overdue outcomes, until it has none. Meanwhile no entry may be
    /// handed back but by `skip`.
    pub fn set_diverted(&mut self, is_diverted: bool) {
        self.is_diverted = is_diverted;
        self.plan_run();
    }

    #[cold]
    #[inline(never)]
    pub fn plan_run(&mut self) {
        if self.hook.shares_ring {
            self.hook.owner().starts_run(self.index);
        }
        let rest_of_lap = self.ring.len - (self.index & (self.ring.len - 1));
        let owner = self.ring.owner_at(self.index);
        self.next = match self.is_diverted {
            true => EntryRef::decoy(owner),
            false => self.ring.at(self.index),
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
        self.ring.hand_back(index);
    }

    /// Hands back the next entry.
    #[inline(always)]
    pub fn hand_back_one(&mut self) {
        // SAFETY: `hand_back` replaces it at the ring's end.
        self.hand_back(unsafe { self.next.following(self.ring.stride) }, 1);
    }
}
