//! The completion ring, and attaching work queues to it.
//!
//! The ring is mapped read-only, so a dead QP's entries cannot be taken out as on mlx5. Instead each
//! queue knows the first place that can hold an entry of its own, and polls step over the rest.

use core::fmt;
use core::marker::PhantomData;

use static_assertions::assert_not_impl_any;

use crate::arch;
use crate::efa::cqe::{CQE_BYTES, Common, Cqe};
use crate::efa::ledger::{Ids, Ledger};
use crate::efa::mmio;
use crate::efa::poll::{Entry, operation_of};
use crate::efa::receive::{ReceiveQueue, ReceiveRing};
use crate::efa::send::{SendQueue, SendRing};
use crate::error::{AttachError, aligned, ensure_geometry};
use crate::mlx5::operation::Operation;
use crate::queue::cq::outcome::{CompletionError, Failure, Outcome};
use crate::queue::cq::ring::Capacity;
use crate::storage::Storage;

/// A new completion ring, in plain addresses and sizes, as `efadv_query_cq` gives them.
///
/// That call describes only the first of a CQ's sub-CQs, so it does not serve part 0xefa0, which has
/// two. Fill it in with `..Default::default()`, so that later fields can be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct CompletionRing {
    /// The ring, zeroed and aligned to 32 bytes. It is never written.
    pub buffer: *mut u8,
    /// Its size in entries: a power of two from 2 to 2^23. It holds one completion fewer.
    pub entries: u32,
    /// The bytes in an entry: 32.
    pub entry_bytes: u32,
    /// The doorbell register, or null if it has none. A CQ with a channel has one.
    pub doorbell: *mut u32,
    /// Who keeps it from overrunning.
    pub capacity: Capacity,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

/// A device has a few hundred QPs, numbered densely, so a bucket seldom has more than two queues.
const BUCKETS: usize = 256;

/// A bit that no entry's pattern has.
const NO_QUEUE: u64 = 1;

/// Reads the completions of SRD QPs, and gives the room of finished requests back to their queues.
///
/// Every QP that completes on it must be attached to it.
pub struct CompletionQueue<'a> {
    /// The next entry, and where a run must end: with the lap, or to be acknowledged.
    pub(crate) next: *const Cqe,
    pub(crate) stop: *const Cqe,
    /// That of a success of the last queue that was found, on this lap. Without one, it has the
    /// lap's phase and `NO_QUEUE`.
    pub(crate) pattern: u64,
    /// That queue's.
    pub(crate) ids: Option<Ids>,
    buffer: *const Cqe,
    entries: u64,
    /// The entries of earlier laps, and those that the device has been told of.
    before_lap: u64,
    acknowledged: u64,
    /// The most entries that may be read and not acknowledged.
    burst: u64,
    /// Before here may lie entries of detached queues, which have been reported already.
    detached_until: u64,
    /// At most so many of them take up room.
    lingering: u32,
    reserved: u32,
    capacity: Capacity,
    doorbell: *mut u32,
    /// The completion events that have been read (`cmd_sn` in libefa).
    events: u32,
    queues: [Option<Ledger>; BUCKETS],
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the ring is tied to no thread, and ledgers are shared through atomics.
unsafe impl Send for CompletionQueue<'_> {}
assert_not_impl_any!(CompletionQueue<'static>: Sync);

impl<'a> CompletionQueue<'a> {
    /// Takes over a new completion ring.
    ///
    /// # Safety
    /// `ring` is true, its memory stays valid while this handle is used, and nothing else polls or
    /// arms it. No QP that completes on it has work outstanding yet.
    pub unsafe fn attach(ring: &CompletionRing) -> Result<Self, AttachError> {
        ensure_geometry(
            aligned(ring.buffer, CQE_BYTES) && ring.doorbell.is_aligned(),
            "a completion ring must be non-null and aligned to 32 bytes, and its doorbell to 4",
        )?;
        ensure_geometry(
            ring.entries.is_power_of_two() && (2..=1 << 23).contains(&ring.entries),
            "a completion ring's size must be a power of two from 2 to 2^23",
        )?;
        ensure_geometry(
            ring.entry_bytes as usize == CQE_BYTES,
            "a completion entry must be 32 bytes",
        )?;
        let queue = Self {
            next: ring.buffer.cast(),
            stop: ring.buffer.cast(),
            pattern: Common::PHASE | NO_QUEUE,
            ids: None,
            buffer: ring.buffer.cast(),
            entries: ring.entries.into(),
            before_lap: 0,
            acknowledged: 0,
            burst: ring.entries.into(),
            detached_until: 0,
            lingering: 0,
            reserved: 0,
            capacity: ring.capacity,
            doorbell: ring.doorbell,
            events: 0,
            queues: [None; BUCKETS],
            storage: PhantomData,
        };
        // SAFETY: the ring has a first entry.
        match unsafe { common_of(queue.buffer) } {
            Common(0) => Ok(queue),
            _ => Err(AttachError::AlreadyUsed),
        }
    }

    /// Takes over the send ring of a new QP whose sends complete here. Post only once it is in RTS.
    ///
    /// # Safety
    /// `ring` is true, and nothing else has posted to it or will: no query can tell. Its memory stays
    /// valid while the returned handle posts.
    pub unsafe fn attach_send(
        &mut self,
        ring: &SendRing,
        storage: &'a mut [Storage],
    ) -> Result<SendQueue<'a>, AttachError> {
        // SAFETY: the caller promises the same.
        let queue = unsafe { SendQueue::new(ring, storage) }?;
        self.list(queue.poster.ledger(), ring.depth)?;
        Ok(queue)
    }

    /// Takes over the receive ring of a new QP whose receives complete here. Post only once it has
    /// left RESET.
    ///
    /// # Safety
    /// As for [`attach_send`](Self::attach_send).
    pub unsafe fn attach_receive(
        &mut self,
        ring: &ReceiveRing,
        storage: &'a mut [Storage],
    ) -> Result<ReceiveQueue<'a>, AttachError> {
        // SAFETY: the caller promises the same.
        let queue = unsafe { ReceiveQueue::new(ring, storage) }?;
        let needed = ring.depth.saturating_add(ring.unsolicited_writes);
        self.list(queue.ledger(), needed)?;
        Ok(queue)
    }

    /// Lets go of the send queue of a QP that has been destroyed, and ends each of its requests.
    ///
    /// `report` gets the outcomes that have not been polled, and a failure with
    /// [`Status::Abandoned`](crate::Status::Abandoned) for each request that is left.
    pub fn detach_send(
        &mut self,
        queue: SendQueue<'a>,
        report: impl FnMut(Outcome),
    ) -> Result<(), AttachError> {
        self.detach(queue.poster.ledger(), report)
    }

    /// As [`detach_send`](Self::detach_send), for a receive queue.
    pub fn detach_receive(
        &mut self,
        queue: ReceiveQueue<'a>,
        report: impl FnMut(Outcome),
    ) -> Result<(), AttachError> {
        self.detach(queue.ledger(), report)
    }

    /// Completions that queues attached from now on can reserve. The entries of a detached queue
    /// keep their room until polls have passed them.
    pub fn unreserved(&self) -> u32 {
        let lingering =
            u64::from(self.lingering).min(self.detached_until.saturating_sub(self.consumed()));
        (self.entries - 1).saturating_sub(u64::from(self.reserved) + lingering) as u32
    }

    /// Asks for an event at the next completion, and says whether it is safe to sleep until then. If
    /// not, completions are waiting. EFA cannot wake for solicited messages alone.
    ///
    /// First pass every event that has been read to [`count_events`](Self::count_events).
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<bool, AttachError> {
        ensure_geometry(
            !self.doorbell.is_null(),
            "only a completion queue with a doorbell can be armed",
        )?;
        self.acknowledge(true);
        Ok(self.ready(self.consumed()).is_none())
    }

    /// Counts events that `ibv_get_cq_event` has given. The device ignores an arming that is behind.
    pub fn count_events(&mut self, events: u32) {
        self.events = self.events.wrapping_add(events);
    }

    /// The entries that have been read.
    #[inline(always)]
    pub(crate) fn consumed(&self) -> u64 {
        self.before_lap + ((self.next.addr() - self.buffer.addr()) / CQE_BYTES) as u64
    }

    /// Moves `stop` on from `next`, which has reached it, and then is in the ring again.
    #[cold]
    #[inline(never)]
    pub(crate) extern "C" fn turn(&mut self) {
        let consumed = self.consumed();
        if consumed - self.before_lap == self.entries {
            (self.before_lap, self.next) = (consumed, self.buffer);
            self.pattern ^= Common::PHASE;
        }
        let mut end = self.before_lap + self.entries;
        if !self.doorbell.is_null() {
            if consumed - self.acknowledged >= self.burst {
                self.acknowledge(false);
            }
            end = end.min(self.acknowledged + self.burst);
        }
        self.stop = self.next.wrapping_add((end - consumed) as usize);
    }

    /// Steps over the next entry.
    pub(crate) fn skip(&mut self) {
        if self.next == self.stop {
            self.turn();
        }
        self.next = self.next.wrapping_add(1);
    }

    /// Whether the device has yet to hear of entries that have been read.
    #[inline(always)]
    pub(crate) fn owes_doorbell(&self) -> bool {
        !self.doorbell.is_null() && self.consumed() != self.acknowledged
    }

    /// `efa_update_cq_doorbell`, on a queue that has one.
    #[inline(always)]
    pub(crate) fn acknowledge(&mut self, arm: bool) {
        self.acknowledged = self.consumed();
        let word = self.acknowledged as u32 & 0xffff | (self.events & 3) << 29;
        arch::before_consumer_index();
        // SAFETY: the register is mapped while the queue is used.
        unsafe { mmio::write_doorbell(self.doorbell, word | u32::from(arm) << 31) };
    }

    #[inline(always)]
    fn at(&self, place: u64) -> *const Cqe {
        (self.buffer).wrapping_add((place & (self.entries - 1)) as usize)
    }

    /// The first word of the entry at `place`, which is less than a lap ahead, if that is ready.
    #[inline(always)]
    pub(crate) fn ready(&self, place: u64) -> Option<Common> {
        // SAFETY: `at` stays within the ring.
        let common = unsafe { common_of(self.at(place)) };
        ((common.0 & Common::PHASE != 0) == (place & self.entries == 0)).then_some(common)
    }

    /// The place after the last entry that is ready.
    fn produced(&self) -> u64 {
        let lap = self.consumed()..self.consumed() + self.entries;
        (lap.clone().find(|&place| self.ready(place).is_none())).unwrap_or(lap.end)
    }

    #[inline(always)]
    fn bucket(queue: Common) -> usize {
        (2 * usize::from(queue.qp_number()) + usize::from(queue.is_receive())) % BUCKETS
    }

    /// The attached queue that an entry names, by its whole QP number.
    #[inline(always)]
    pub(crate) fn find(&self, common: Common) -> Option<Ledger> {
        let mut ledger = self.queues[Self::bucket(common)]?;
        while !arch::usually(ledger.header().queue == common.queue()) {
            ledger = ledger.header().next.get()?;
        }
        Some(ledger)
    }

    fn list(&mut self, ledger: Ledger, needed: u32) -> Result<(), AttachError> {
        let header = ledger.header();
        if self.find(header.queue).is_some() {
            return Err(AttachError::DuplicateQueue(header.queue.qp_number().into()));
        }
        if self.capacity == Capacity::Reserved {
            let free = self.unreserved();
            if needed > free {
                return Err(AttachError::CompletionQueueTooSmall { needed, free });
            }
            header.reserved.set(needed);
            self.set_reserved(self.reserved + needed);
        }
        header.first_entry.set(self.produced());
        (header.next).set(self.queues[Self::bucket(header.queue)].replace(ledger));
        Ok(())
    }

    fn set_reserved(&mut self, reserved: u32) {
        self.reserved = reserved;
        // A queue gets its room back before the device hears that the entry was read, and may fill
        // it at once. So only entries that no queue has reserved may wait to be acknowledged.
        self.burst = u64::from(self.unreserved()) + 1;
        self.stop = self.next;
    }

    fn unlist(&mut self, ledger: Ledger) {
        let (first, next) = (
            &mut self.queues[Self::bucket(ledger.header().queue)],
            ledger.header().next.get(),
        );
        let mut listed = core::iter::successors(*first, |it| it.header().next.get());
        match listed.find(|it| it.header().next.get() == Some(ledger)) {
            Some(before) => before.header().next.set(next),
            None => *first = next,
        }
    }

    pub(crate) fn detach(
        &mut self,
        ledger: Ledger,
        mut report: impl FnMut(Outcome),
    ) -> Result<(), AttachError> {
        let (header, ids) = (ledger.header(), ledger.ids());
        if self.find(header.queue) != Some(ledger) {
            return Err(AttachError::NotAttached);
        }
        self.unlist(ledger);
        (self.pattern, self.ids) = (self.pattern & Common::PHASE | NO_QUEUE, None);
        if self.consumed() >= self.detached_until {
            self.lingering = 0;
        }
        self.detached_until = self.produced();
        for place in header.first_entry.get().max(self.consumed())..self.detached_until {
            // SAFETY: the entry was seen ready, and has not been acknowledged.
            let cqe = unsafe { copy_of(self.at(place)) };
            if cqe.common.queue() == header.queue {
                self.lingering = self.lingering.saturating_add(1);
                report(Entry::outcome(Entry::of(cqe, ids)));
            }
        }
        for record in ids.outstanding().filter_map(|req_id| ids.retire(req_id)) {
            let operation = match header.queue.is_receive() {
                true => Operation::Receive,
                false => operation_of(record),
            };
            let failure = Failure::abandoned(record.id, header.queue.qp_number().into(), operation);
            report(Err(CompletionError::Failed(failure)));
        }
        // So that QPs can come and go on a queue that nobody polls.
        while (self.ready(self.consumed())).is_some_and(|common| self.is_reported(common)) {
            self.skip();
        }
        if self.owes_doorbell() {
            self.acknowledge(false);
        }
        self.set_reserved(self.reserved - header.reserved.get());
        Ok(())
    }

    /// The queue that the next entry belongs to, which is not one attached after it was written.
    #[inline(always)]
    pub(crate) fn owner(&self, common: Common) -> Option<Ledger> {
        (self.find(common))
            .filter(|it| arch::usually(self.consumed() >= it.header().first_entry.get()))
    }

    /// Whether the next entry is a detached queue's.
    pub(crate) fn is_reported(&self, common: Common) -> bool {
        self.consumed() < self.detached_until && self.owner(common).is_none()
    }
}

/// Reads an entry's first word, which the device may be writing, with one load.
///
/// # Safety
/// The entry is in a live ring.
#[inline(always)]
pub(crate) unsafe fn common_of(entry: *const Cqe) -> Common {
    // SAFETY: the entry is readable and aligned.
    unsafe { entry.cast::<Common>().read_volatile() }
}

/// # Safety
/// The entry was seen ready, and its request has not been retired.
#[inline(always)]
pub(crate) unsafe fn copy_of(entry: *const Cqe) -> Cqe {
    arch::after_owner_read();
    // SAFETY: the device leaves a ready entry alone, and the barrier has made all of it visible.
    unsafe { entry.read() }
}

impl fmt::Debug for CompletionQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("entries", &self.entries)
            .field("reserved", &self.reserved)
            .finish_non_exhaustive()
    }
}
