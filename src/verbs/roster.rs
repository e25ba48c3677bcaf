//! What is attached to a completion queue, and how it comes and goes.
//!
//! A member joins on any thread, by a note that the poller reads before it settles an entry that it
//! does not expect. It closes on any thread, by dropping its [`Closer`]. From then on no poll writes
//! its buffers. The poller detaches it later, keeps its outcomes, and leaves it to be destroyed.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::boxed::Box;
use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::handle::{Lines, locked};
use super::mailbox::Mailbox;
use super::plain::PlainCq;
use super::receive::SrqParts;
use super::seats::{Needs, Seat, Seats};
use super::{Device, Error, scatter};
use crate::arch;
use crate::ext::extract::abandon_receives;
use crate::mlx5::cqe::{Cqe, opcode};
use crate::mlx5::wqe::Data;
use crate::queue::cq::directory::key_of_user_index;
use crate::queue::cq::hook::Owner;
use crate::queue::cq::outcome::{CompletionError, Failure, Outcome};
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::ring::CompletionRing;
use crate::queue::cq::slow_path::Side;
use crate::queue::cq::small::Closed;
use crate::queue::ledger::Ledger;
use crate::region::table::RegionTable;

/// How many outcomes wait for a reap. Polls report any more, or a program that never reaps would
/// grow without end.
const MOST_KEPT: usize = 1 << 16;

pub(super) type Core = CompletionQueue<'static>;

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

/// The work queues of a QP, a DC target or an XRC receive queue that complete here.
#[derive(Clone)]
pub(super) struct Queues {
    pub sends: Option<Ledger>,
    pub receives: Receives,
}

// SAFETY: a ledger is shared through atomics, and the member keeps its storage.
unsafe impl Send for Queues {}

/// Fields drop in order: the key is free before the device can give it out again.
struct Member {
    queues: Queues,
    is_closed: Arc<AtomicBool>,
    _seat: Seat,
    /// The poller reads these rings and ledgers.
    _rings: Arc<dyn Send + Sync>,
}

/// Each is about the member with that key.
enum Note {
    Joined(u32, Member),
    Closed(u32),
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
    /// None once the completion queue has dropped.
    notes: Option<Receiver<Note>>,
    /// The keys of the members that have closed, and are still attached.
    closed: Vec<u32>,
    /// The storage of the core's directories, and how many members that has room for.
    directories: Option<(Lines, usize)>,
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
    fn attach(&mut self, core: &mut CompletionQueue<'_>, key: u32, member: Member) {
        if let Some((storage, room)) = &mut self.directories
            && self.members.len() == *room
        {
            let larger = Lines::new(CompletionRing::lines(2 * *room));
            // SAFETY: the storage is new, and replaces the old one, which the core lets go of.
            let moved = core.relocate(unsafe { larger.lend() });
            moved.expect("twice the room holds every member");
            (*storage, *room) = (larger, 2 * *room);
        }
        // Its seat has shown that no other member has the key.
        if let Some(ledger) = member.queues.sends {
            core.senders.insert(key, ledger);
        }
        match &member.queues.receives {
            Receives::Elsewhere => {}
            Receives::Own(queue) => core.receivers.insert(key, queue.ledger),
            Receives::Shared(parts) => core.receivers.insert(key, parts.ledger()),
        }
        self.members.insert(key, member);
    }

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
    mailbox: Mailbox<Note>,
    /// Held by a member that closes, from the destruction of a target until its note is posted, and by
    /// a copy into device memory.
    closers: Mutex<()>,
    /// Members that have been detached. Destroying them takes system calls.
    departed: (Sender<Member>, Mutex<Receiver<Member>>),
    pub connectors: AtomicUsize,
    pub seats: Arc<Seats>,
    /// What fills the ring, on the plain-verbs datapath.
    pub plain: Option<Arc<PlainCq>>,
    pub counts: Closed,
}

impl Owner for Roster {
    fn catch_up(&self, core: &mut CompletionQueue<'_>) -> Option<bool> {
        // A member's note comes before its first entry, so this must be read after the entry.
        arch::after_owner_read();
        match self.read_mail(core) {
            true => Some(true),
            false => self.refill(core),
        }
    }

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
        let _none_closes = locked(&self.closers);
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

    /// `storage` is that of the core's directories, which have room for `room` members.
    pub fn new(
        seats: Arc<Seats>,
        (storage, room): (Lines, usize),
        plain: Option<Arc<PlainCq>>,
    ) -> Self {
        let ((mailbox, notes), (departures, departed)) = (Mailbox::new(), channel());
        Self {
            state: Mutex::new(State {
                notes: Some(notes),
                directories: Some((storage, room)),
                ..Default::default()
            }),
            mailbox,
            closers: Mutex::default(),
            departed: (departures, Mutex::new(departed)),
            connectors: AtomicUsize::new(0),
            seats,
            plain,
            counts: Closed::none(),
        }
    }

    /// Reserves room for `queues` under `key`, and lists them until `closer` drops. `rings` keeps
    /// them. No entry of theirs may be written before this returns.
    pub fn join(
        self: &Arc<Self>,
        closer: &mut Closer,
        key: u32,
        queues: Queues,
        rings: Arc<dyn Send + Sync>,
    ) -> Result<(), Error> {
        let (own, shared) = match &queues.receives {
            Receives::Elsewhere => (None, None),
            Receives::Own(queue) => (Some(queue.ledger), None),
            Receives::Shared(parts) => (None, Some(parts.clone())),
        };
        let seat = self.seats.take(Needs {
            key,
            depths: [queues.sends, own].map(|it| it.map_or(0, |ledger| ledger.header().depth)),
            shared,
            is_target: closer.object.is_some(),
        })?;
        let member = Member {
            queues,
            is_closed: closer.is_closed.clone(),
            _seat: seat,
            _rings: rings,
        };
        (self.mailbox.post(Note::Joined(key, member)))
            .map_err(|_| Error::Mismatch("the connector's completion queue has been dropped"))?;
        closer.places.push((self.clone(), key));
        Ok(())
    }

    /// Attaches the members that have joined, and says whether there was any note.
    #[inline]
    pub fn read_mail(&self, core: &mut CompletionQueue<'_>) -> bool {
        self.mailbox.has_mail() && self.read_notes(core)
    }

    #[cold]
    fn read_notes(&self, core: &mut CompletionQueue<'_>) -> bool {
        let mut state = locked(&self.state);
        let notes = state.notes.take();
        if let Some(notes) = &notes {
            self.mailbox.collect(notes, |note| match note {
                Note::Joined(key, member) => state.attach(core, key, member),
                Note::Closed(key) => state.closed.push(key),
            });
        }
        state.notes = notes;
        true
    }

    /// Says whether there are entries now, if the ring is ours to fill and has been read to its end.
    #[inline]
    pub fn refill(&self, core: &CompletionQueue<'_>) -> Option<bool> {
        let (plain, reader) = (self.plain.as_ref()?, &core.reader);
        let is_empty = reader.next.tail().opcode() == opcode::INVALID && !reader.is_diverted();
        is_empty.then(|| plain.refill(&core.receivers))
    }

    /// Tells the core how much of its ring it may read at once.
    pub fn plan(&self, core: &mut Core) {
        core.set_reserved(self.seats.to_plan_for());
    }

    /// Waits until each target that the device has destroyed has said that it is closed.
    pub fn await_closers(&self) {
        drop(locked(&self.closers));
    }

    pub fn destroy_departed(&self) {
        locked(&self.departed.1).try_iter().for_each(drop);
    }

    /// Detaches the members that have closed, and keeps their outcomes. It makes no system call.
    pub fn detach_closed(&self, core: &mut Core) {
        self.read_mail(core);
        let closed = core::mem::take(&mut locked(&self.state).closed);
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
    fn detach(&self, core: &mut Core, keys: &[u32]) {
        let describe = |&key: &u32| {
            let state = locked(&self.state);
            let member = state.members.get(&key)?;
            let Queues { sends, receives } = &member.queues;
            Some((key, (sends.is_some(), receives.clone())))
        };
        let leaving: HashMap<_, _> = keys.iter().filter_map(describe).collect();
        let is_shared = |receives: &Receives| matches!(receives, Receives::Shared(_));
        // The core asks `has_closed` meanwhile, so the lock is taken for each outcome.
        let mut keep = |outcome: Outcome| locked(&self.state).kept.push_back(outcome.into());
        if !leaving.is_empty() {
            self.plain
                .iter()
                .for_each(|plain| plain.fetch_all(&core.receivers));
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
            if member.queues.sends.is_some() {
                core.detach_sender(*key, &mut keep);
            }
            match &member.queues.receives {
                Receives::Elsewhere => {}
                Receives::Own(queue) => {
                    core.detach_receiver(*key, &mut keep);
                    locked(&self.state).lingering.push(queue.clone());
                }
                Receives::Shared(_) => core.receivers.remove(*key),
            }
            // The roster has the receiver too.
            let _never_refused = self.departed.0.send(member);
        }
    }

    /// The oldest outcome that has been kept.
    pub fn next_outcome(&self) -> Option<Outcome> {
        (self.next_overdue()).or_else(|| locked(&self.state).kept.pop_front().map(Into::into))
    }

    /// Gives shared receive queues their entries back as the completion queue drops, and keeps those
    /// outcomes. Such a queue may live on, and join another.
    pub fn detach_sharers(&self, core: &mut Core) {
        self.read_mail(core);
        let is_sharer = |member: &Member| matches!(member.queues.receives, Receives::Shared(_));
        let sharers: Vec<u32> = (locked(&self.state).members.iter_mut())
            .filter(|(_, member)| is_sharer(member))
            // Their sends stay outstanding, since the NIC may still be at work on them.
            .map(|(&key, member)| (key, member.queues.sends.take()).0)
            .collect();
        self.detach(core, &sharers);
    }

    /// Lets go of every member, as the completion queue drops.
    pub fn disband(&self, core: &mut Core) {
        self.detach_sharers(core);
        self.destroy_departed();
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
            let _until_noted = locked(&roster.closers);
            self.object = None;
            roster.count_of(*key).fetch_add(1, SeqCst);
            roster.counts.all.fetch_add(1, SeqCst);
            let _unless_the_queue_has_gone = roster.mailbox.post(Note::Closed(*key));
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
        let seats = Seats::new(1, 1, Default::default());
        let roster = Roster::new(seats.clone(), (Lines::new(0), 0), None);
        // SAFETY: every field is made of plain integers.
        let entry: &Cqe = &unsafe { core::mem::zeroed() };
        let own = entry.tail.qp_number();
        let needs = Needs {
            key: own,
            depths: [0, 0],
            shared: None,
            is_target: false,
        };
        let member = Member {
            queues: Queues {
                sends: None,
                receives: Receives::Elsewhere,
            },
            _seat: seats.take(needs).unwrap(),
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
