//! The room that each queue reserves in a completion queue, so that this cannot overrun.
//!
//! The threads that create and free QPs keep these accounts. A poll never looks at them.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use super::handle::locked;
use super::receive::SrqParts;
use crate::error::AttachError;
use crate::queue::cq::ring::Capacity;
use crate::queue::ledger::Kind;

/// Entries that a poll may read before it hands them back, on a queue with connectors.
const BURST: u32 = 64;

struct Accounts {
    limit: u32,
    reserved: u32,
    /// A QP may join with no word to the poller, which must therefore plan for a full queue.
    has_had_connector: bool,
    keys: HashSet<u32>,
    /// How many seats use each shared receive queue, by the address of its parts.
    sharers: HashMap<usize, usize>,
    targets: usize,
}

pub(super) struct Seats {
    accounts: Mutex<Accounts>,
    capacity: Capacity,
    /// What the program asked the completion queue to hold.
    promised: u32,
}

/// What one member needs.
pub(super) struct Needs {
    pub key: u32,
    /// The depths of its own queues that complete here.
    pub depths: [u32; 2],
    pub shared: Option<Arc<SrqParts>>,
    /// It is a DC target or an XRC queue, which gives up its key as soon as it closes.
    pub is_target: bool,
}

/// A reservation, which ends on drop.
pub(super) struct Seat(Arc<Seats>, Needs);

impl Seats {
    pub fn new(limit: u32, promised: u32, capacity: Capacity) -> Arc<Self> {
        let accounts = Mutex::new(Accounts {
            limit,
            reserved: 0,
            has_had_connector: false,
            keys: HashSet::new(),
            sharers: HashMap::new(),
            targets: 0,
        });
        Arc::new(Self {
            accounts,
            capacity,
            promised,
        })
    }

    pub fn unreserved(&self) -> u32 {
        let accounts = locked(&self.accounts);
        accounts.limit - accounts.reserved
    }

    /// The most that may be reserved before the poller next asks.
    pub fn to_plan_for(&self) -> u32 {
        let accounts = locked(&self.accounts);
        match accounts.has_had_connector {
            true => accounts.limit,
            false => accounts.reserved,
        }
    }

    /// Sets a burst aside for polls, out of the room that the program did not ask for.
    pub fn expect_connectors(&self) {
        let accounts = &mut *locked(&self.accounts);
        if !accounts.has_had_connector && self.capacity == Capacity::Reserved {
            let spare = (accounts.limit).saturating_sub(self.promised.max(accounts.reserved));
            accounts.limit -= spare.min(BURST).min(accounts.limit / 2);
            accounts.has_had_connector = true;
        }
    }

    pub fn has_targets(&self) -> bool {
        locked(&self.accounts).targets != 0
    }

    fn counted(&self, depth: u32) -> u32 {
        match self.capacity {
            Capacity::Reserved => depth,
            Capacity::Unchecked => 0,
        }
    }

    pub fn take(self: &Arc<Self>, needs: Needs) -> Result<Seat, AttachError> {
        let accounts = &mut *locked(&self.accounts);
        if accounts.keys.contains(&needs.key) {
            return Err(AttachError::DuplicateQueue(needs.key));
        }
        let id = |queue: &Arc<SrqParts>| Arc::as_ptr(queue).addr();
        let joining = (needs.shared.as_ref()).filter(|it| !accounts.sharers.contains_key(&id(it)));
        let shared_depth = joining.map_or(0, |queue| queue.ledger().header().depth);
        let mut free = accounts.limit - accounts.reserved;
        for depth in [needs.depths[0], needs.depths[1], shared_depth] {
            let needed = self.counted(depth);
            free = (free.checked_sub(needed))
                .ok_or(AttachError::CompletionQueueTooSmall { needed, free })?;
        }
        if let Some(ledger) = joining.map(|queue| queue.ledger()) {
            let header = ledger.header();
            // Acquire, to follow all that an earlier poller did before it let go.
            if header.pollers.fetch_add(1, Acquire) != 0
                && header.kind != (Kind::Shared { several_cqs: true })
            {
                header.pollers.fetch_sub(1, Relaxed);
                return Err(AttachError::SharedQueueTaken);
            }
        }
        if let Some(queue) = &needs.shared {
            *accounts.sharers.entry(id(queue)).or_default() += 1;
        }
        accounts.reserved = accounts.limit - free;
        accounts.targets += usize::from(needs.is_target);
        accounts.keys.insert(needs.key);
        Ok(Seat(self.clone(), needs))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let Self(seats, needs) = self;
        let accounts = &mut *locked(&seats.accounts);
        accounts.keys.remove(&needs.key);
        accounts.targets -= usize::from(needs.is_target);
        accounts.reserved -= seats.counted(needs.depths[0] + needs.depths[1]);
        if let Some(queue) = &needs.shared {
            let (id, ledger) = (Arc::as_ptr(queue).addr(), queue.ledger());
            match accounts.sharers.remove(&id) {
                Some(users @ 2..) => drop(accounts.sharers.insert(id, users - 1)),
                _ => {
                    accounts.reserved -= seats.counted(ledger.header().depth);
                    ledger.header().pollers.fetch_sub(1, Release);
                }
            }
        }
    }
}
