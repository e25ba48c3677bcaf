//! What is attached to a completion queue, and how it leaves.
//!
//! A member closes on any thread, by dropping its [`Closer`]. From then on no poll writes its
//! buffers. The thread that has the completion queue detaches it later, and keeps its outcomes.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};
use std::boxed::Box;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::handle::{Lines, locked};
use super::receive::SrqParts;
use super::{Device, SharedReceiveQueue, scatter};
use crate::error::AttachError;
use crate::mlx5::cqe::Cqe;
use crate::mlx5::wqe::Data;
use crate::queue::cq::detach::abandon_receives;
use crate::queue::cq::directory::key_of_user_index;
use crate::queue::cq::hook::Owner;
use crate::queue::cq::outcome::{CompletionError, Failure, Outcome};
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::slow_path::Side;
use crate::queue::cq::small::Closed;
use crate::queue::ledger::Ledger;
use crate::region::table::RegionTable;

/// How many outcomes wait for a reap. Polls report any more, or a program that never reaps would
/// grow without end.
const MOST_KEPT: usize = 1 << 16;

/// Objects that must outlive their holder.
pub(super) type Keep = Box<dyn Send + Sync>;

/// Where a member's receives come from, if they complete on this completion queue.
#[derive(Clone)]
pub(super) enum Receives {
    Elsewhere,
    Own(Lingering),
    Shared(Arc<SrqParts>),
}

/// A QP's own receive queue, whose handle may outlive the QP and go on posting.
#[derive(Clone)]
pub(super) struct Lingering {
    pub qp_number: u32,
    pub ledger: Ledger,
    /// The ledger's storage. The handle keeps it too.
    pub storage: Arc<Lines>,
}

// SAFETY: a ledger is shared through atomics, and this keeps its storage.
unsafe impl Send for Lingering {}

/// A QP, a DC target or an XRC receive queue.
struct Member {
    sends: bool,
    receives: Receives,
    is_closed: Arc<AtomicBool>,
    /// The poller reads these rings and ledgers.
    _rings: Arc<dyn Send + Sync>,
}

/// An outcome in a quarter of the room. Most are of abandoned requests.
enum Kept {
    Failure(Failure),
    Other(Box<Outcome>),
}

impl From<Outcome> for Kept {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Err(CompletionError::Failed(failure)) => Self::Failure(failure),
            other => Self::Other(Box::new(other)),
        }
    }
}

impl From<Kept> for Outcome {
    fn from(kept: Kept) -> Self {
        match kept {
            Kept::Failure(failure) => Err(CompletionError::Failed(failure)),
            Kept::Other(outcome) => *outcome,
        }
    }
}

#[derive(Default)]
struct State {
    /// By the key that the core knows each by.
    members: HashMap<u32, Member>,
    /// How many members use each shared receive queue, by the address of its parts.
    sharers: HashMap<usize, usize>,
    /// For the next poll or reap.
    overdue: VecDeque<Kept>,
    /// For the next reap.
    kept: VecDeque<Kept>,
    /// Receive queues that have been detached, and whose handles may live.
    lingering: Vec<Lingering>,
    /// How many of those were left when they were last looked at.
    lingered: usize,
}

impl State {
    fn abandon_late_receives(&mut self) {
        self.lingering.retain_mut(|queue| {
            // Asked first, so that the handle's last post is seen below.
            let is_held = Arc::get_mut(&mut queue.storage).is_none();
            let mut keep = |outcome: Outcome| self.kept.push_back(outcome.into());
            abandon_receives(queue.qp_number, queue.ledger, &mut keep);
            is_held
        });
        self.lingered = self.lingering.len();
    }
}

pub(super) struct Roster {
    /// Only the thread that has the completion queue locks this, so it never waits.
    state: Mutex<State>,
    /// The keys of the members that have closed, and are still attached.
    closed: Mutex<Vec<u32>>,
    pub counts: Closed,
}

impl Default for Roster {
    fn default() -> Self {
        Self {
            state: Mutex::default(),
            closed: Mutex::default(),
            counts: Closed::none(),
        }
    }
}

impl Owner for Roster {
    fn has_closed(&self, entry: &Cqe) -> bool {
        let keys = [
            entry.tail.qp_number(),
            key_of_user_index(entry.user_index()),
        ];
        if keys.iter().all(|&key| self.count_of(key).load(SeqCst) == 0) {
            return false;
        }
        let members = &locked(&self.state).members;
        let member = keys.iter().find_map(|key| members.get(key));
        member.is_some_and(|member| member.is_closed.load(SeqCst))
    }

    fn copy(&self, buffer: Data, bytes: &[u8], entry: &Cqe, table: &RegionTable<'_>) -> bool {
        // A member closes under this lock, so either that is seen here or it waits for the copy.
        let _none_closes = locked(&self.closed);
        !self.has_closed(entry) && scatter::deliver(table, buffer, bytes)
    }

    fn next_overdue(&self) -> Option<Outcome> {
        locked(&self.state).overdue.pop_front().map(Into::into)
    }
}

impl Roster {
    fn count_of(&self, key: u32) -> &AtomicU32 {
        &self.counts.by_key[usize::from(key as u8)]
    }

    pub fn len(&self) -> usize {
        locked(&self.state).members.len()
    }

    /// Has the receives under `key` come from `queue`. [`add`](Self::add) must follow.
    pub fn attach_shared(
        &self,
        core: &mut CompletionQueue<'static>,
        key: u32,
        queue: &SharedReceiveQueue,
    ) -> Result<(), AttachError> {
        let (sharers, id) = (
            &mut locked(&self.state).sharers,
            Arc::as_ptr(&queue.parts).addr(),
        );
        core.list_shared(key, &queue.core, !sharers.contains_key(&id))?;
        *sharers.entry(id).or_default() += 1;
        Ok(())
    }

    /// Lists what has just been attached under `key`, until `closer` drops.
    pub fn add(
        self: &Arc<Self>,
        closer: &mut Closer,
        key: u32,
        (sends, receives): (bool, Receives),
        rings: Arc<dyn Send + Sync>,
    ) {
        let member = Member {
            sends,
            receives,
            is_closed: closer.is_closed.clone(),
            _rings: rings,
        };
        locked(&self.state).members.insert(key, member);
        closer.places.push((self.clone(), key));
    }

    /// Detaches the members that have closed, which frees them, and keeps their outcomes.
    pub fn detach_closed(&self, core: &mut CompletionQueue<'static>) {
        let closed = core::mem::take(&mut *locked(&self.closed));
        self.detach(core, &closed);
        for &key in &closed {
            self.count_of(key).fetch_sub(1, SeqCst);
            self.counts.all.fetch_sub(1, SeqCst);
        }

        let state = &mut *locked(&self.state);
        // For a program that never reaps, and seldom enough that a create costs the same.
        if state.lingering.len() > 2 * state.lingered {
            state.abandon_late_receives();
        }
        let excess = state.kept.len().saturating_sub(MOST_KEPT);
        state.overdue.extend(state.kept.drain(..excess));
        if !state.overdue.is_empty() {
            core.reader.set_diverted(true);
        }
    }

    /// Keeps an outcome for each receive that was posted after its queue had been detached.
    pub fn abandon_late_receives(&self) {
        locked(&self.state).abandon_late_receives();
    }

    /// Goes through the ring at most twice, however many members leave.
    fn detach(&self, core: &mut CompletionQueue<'static>, keys: &[u32]) {
        let describe = |&key: &u32| {
            let state = locked(&self.state);
            let member = state.members.get(&key)?;
            Some((key, (member.sends, member.receives.clone())))
        };
        let leaving: HashMap<_, _> = keys.iter().filter_map(describe).collect();
        let is_shared = |receives: &Receives| matches!(receives, Receives::Shared(_));
        // The core asks `has_closed` meanwhile, so the lock is taken for each outcome.
        let mut keep = |outcome: Outcome| locked(&self.state).kept.push_back(outcome.into());
        if !leaving.is_empty() {
            let is_own = |key, side| {
                leaving
                    .get(&key)
                    .is_some_and(|(sends, receives)| match side {
                        Side::Send => *sends,
                        Side::Receive => matches!(receives, Receives::Own(_)),
                    })
            };
            core.extract_all(&is_own, false, &mut keep);
        }
        if leaving.values().any(|(_, receives)| is_shared(receives)) {
            let is_sharer = |key, side| {
                side == Side::Receive && leaving.get(&key).is_some_and(|it| is_shared(&it.1))
            };
            // These are the outcomes of a queue that lives on, whose user waits for them in a poll.
            core.extract_all(&is_sharer, true, &mut |outcome| {
                locked(&self.state).overdue.push_back(outcome.into());
            });
        }
        drop(leaving);
        for key in keys {
            let Some(member) = locked(&self.state).members.remove(key) else {
                continue;
            };
            if member.sends {
                core.detach_sender(*key, &mut keep);
            }
            match member.receives {
                Receives::Elsewhere => {}
                Receives::Own(queue) => {
                    core.detach_receiver(*key, &mut keep);
                    locked(&self.state).lingering.push(queue);
                }
                Receives::Shared(parts) => core.unlist_shared(*key, Some(self.leave(&parts))),
            }
        }
    }

    /// Counts one user fewer of a shared receive queue, and says whether it was the last.
    fn leave(&self, queue: &Arc<SrqParts>) -> bool {
        let (sharers, id) = (&mut locked(&self.state).sharers, Arc::as_ptr(queue).addr());
        let left = sharers.remove(&id).unwrap_or(1) - 1;
        sharers.extend((left != 0).then_some((id, left)));
        left == 0
    }

    /// The oldest outcome that has been kept.
    pub fn next_outcome(&self) -> Option<Outcome> {
        (self.next_overdue()).or_else(|| locked(&self.state).kept.pop_front().map(Into::into))
    }

    /// Lets go of every member, as the completion queue drops. A shared receive queue may live on:
    /// it gets its entries back, and may join another.
    pub fn disband(&self, core: &mut CompletionQueue<'static>) {
        let is_sharer = |member: &Member| matches!(member.receives, Receives::Shared(_));
        let sharers: Vec<u32> = (locked(&self.state).members.iter())
            .filter_map(|(&key, member)| is_sharer(member).then_some(key))
            .collect();
        self.detach(core, &sharers);
        let _freed_after_unlocking = core::mem::take(&mut *locked(&self.state));
    }
}

/// Closes a member on drop. The NIC has stopped by then, or stops as `object` is destroyed.
pub(super) struct Closer {
    is_closed: Arc<AtomicBool>,
    places: Vec<(Arc<Roster>, u32)>,
    /// A verbs object that only destroying can stop, which frees its key for another member.
    pub object: Option<Keep>,
    device: Device,
}

impl Closer {
    pub fn new(device: &Device) -> Self {
        Self {
            is_closed: Arc::default(),
            places: Vec::new(),
            object: None,
            device: device.clone(),
        }
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        if self.object.is_some() {
            self.device.0.keep_events();
        }
        self.is_closed.store(true, SeqCst);
        for (roster, key) in &self.places {
            // Whoever gets the key next finds this member listed as closed.
            let mut closed = locked(&roster.closed);
            self.object = None;
            roster.count_of(*key).fetch_add(1, SeqCst);
            roster.counts.all.fetch_add(1, SeqCst);
            closed.push(*key);
        }
        self.device.0.regions.wait_for_copies();
    }
}

impl core::fmt::Debug for Closer {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str("..")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_qp_needs_no_look_up_beside_a_closed_one() {
        // SAFETY: every field is made of plain integers.
        let (roster, entry): (_, &Cqe) = (Roster::default(), &unsafe { core::mem::zeroed() });
        let own = entry.tail.qp_number();
        let member = Member {
            sends: true,
            receives: Receives::Elsewhere,
            is_closed: Arc::new(true.into()),
            _rings: Arc::new(()),
        };
        // Only a look-up could find this, since it is not counted yet.
        locked(&roster.state).members.insert(own, member);
        roster.count_of(own ^ 1).fetch_add(1, SeqCst);
        roster.counts.all.fetch_add(1, SeqCst);
        assert!(!roster.has_closed(entry));
        roster.count_of(own).fetch_add(1, SeqCst);
        assert!(roster.has_closed(entry));
    }
}
