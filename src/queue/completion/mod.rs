//! Completion queues, and the work queues attached to them.

mod arm;
mod detach;
mod directory;
mod entries;
#[cfg(feature = "ethernet")]
pub(crate) mod frames;
mod immediates;
mod outcome;
pub(crate) mod owner;
mod poll;
mod retire;
pub(crate) mod settle;
#[cfg(feature = "ibv-compat")]
pub(crate) mod verbs_rules;
#[cfg(feature = "xrc")]
pub(crate) mod xrc;

use core::borrow::Borrow;
use core::fmt;
use core::marker::PhantomData;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use arm::Alarm;
pub use arm::Wake;
use directory::Directory;
use entries::Entries;
pub use outcome::{
    BadEntry, Completion, CompletionError, Defect, Failure, Origin, Outcome, Syndromes, Undelivered,
};
use owner::Ownership;

use super::check_qp_number;
use super::ledger::{Kind, Ledger};
use super::send::Poster;
use crate::{
    AttachError, Doorbell, ReceiveQueue, ReceiveRing, RegionTable, SendQueue, SendRing,
    SharedReceiveQueue, Storage, Transport,
};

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
    #[doc(hidden)]
    pub _more: crate::more::More,
}

impl CompletionRing {
    /// The lines of [`Storage`] for a completion queue that serves this many QPs.
    pub const fn lines(qps: usize) -> usize {
        2 * Directory::lines(qps)
    }
}

/// Reads completions, and gives the space of finished requests back to their queues.
///
/// Every QP that completes on it must be attached to it.
pub struct CompletionQueue<'a> {
    entries: Entries,
    senders: Directory,
    receivers: Directory,
    regions: &'a RegionTable<'a>,
    /// This queue's lane in `regions`.
    lane: usize,
    capacity: Capacity,
    reserved: u32,
    alarm: Alarm,
    ownership: Ownership,
    #[cfg(feature = "ibv-compat")]
    verbs_rules: Option<verbs_rules::VerbsRules>,
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the rings are tied to no thread, and ledgers are shared through atomics.
unsafe impl Send for CompletionQueue<'_> {}

impl<'a> CompletionQueue<'a> {
    /// Takes over a new completion ring.
    ///
    /// `regions` is the device's table, which says where payloads inside CQEs may be copied.
    ///
    /// # Safety
    /// `ring` is true, its memory stays valid while this handle is used, and nothing else polls,
    /// arms or resizes it. No QP that completes on it has work outstanding yet.
    pub unsafe fn attach(
        ring: &CompletionRing,
        regions: &'a RegionTable<'a>,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        Storage::require(storage, CompletionRing::lines(1))?;
        let alarm = Alarm::new(ring)?;
        // SAFETY: the caller vouches for the ring.
        let entries = unsafe { Entries::new(ring, Entries::require_unused) }?;
        Ok(Self::of_parts(
            entries,
            alarm,
            ring.capacity,
            regions,
            storage,
        ))
    }

    /// `storage` has room for a QP at least.
    fn of_parts(
        entries: Entries,
        alarm: Alarm,
        capacity: Capacity,
        regions: &'a RegionTable<'a>,
        storage: &'a mut [Storage],
    ) -> Self {
        let (senders, receivers) = storage.split_at_mut(storage.len() / 2);
        Self {
            entries,
            // SAFETY: this queue carries the storage's lifetime.
            senders: unsafe { Directory::new(senders) },
            // SAFETY: likewise.
            receivers: unsafe { Directory::new(receivers) },
            regions,
            lane: regions.assign_lane(),
            capacity,
            reserved: 0,
            alarm,
            ownership: Ownership::none(),
            #[cfg(feature = "ibv-compat")]
            verbs_rules: None,
            storage: PhantomData,
        }
    }

    /// Takes over the send ring of a new QP whose sends complete here.
    ///
    /// # Safety
    /// `ring` is true, the QP's transport is `T`, and `doorbell` is a register of its UAR page.
    /// Nothing else posts to the ring. Its memory stays valid while the returned handle is used,
    /// and until it is detached or this completion queue is no longer used.
    pub unsafe fn attach_send<T: Transport, D: Borrow<Doorbell>>(
        &mut self,
        ring: &SendRing,
        doorbell: D,
        storage: &'a mut [Storage],
    ) -> Result<SendQueue<'a, T, D>, AttachError> {
        // SAFETY: the caller vouches for the ring, and both handles carry the storage's lifetime.
        let poster = unsafe { Poster::new::<T>(ring, storage) }?;
        self.list_sender(ring, poster.ledger)?;
        Ok(SendQueue::new(poster, doorbell))
    }

    /// Compiled once for all transports.
    #[inline(never)]
    fn list_sender(&mut self, ring: &SendRing, ledger: Ledger) -> Result<(), AttachError> {
        self.senders.check_room(ring.qp_number)?;
        self.reserve(ring.depth)?;
        self.senders.insert(ring.qp_number, ledger);
        Ok(())
    }

    /// Takes over the receive ring of a new QP whose receives complete here.
    ///
    /// Post to it only once the QP has left the RESET state.
    ///
    /// # Safety
    /// `ring` is true, and nothing else posts to it. Its memory stays valid while the returned
    /// handle is used, and until it is detached or this completion queue is no longer used.
    pub unsafe fn attach_receive(
        &mut self,
        ring: &ReceiveRing,
        storage: &'a mut [Storage],
    ) -> Result<ReceiveQueue<'a>, AttachError> {
        // SAFETY: the caller vouches for the ring.
        let queue = unsafe { ReceiveQueue::new(ring, storage) }?;
        self.receivers.check_room(ring.qp_number)?;
        self.reserve(ring.depth)?;
        self.receivers.insert(ring.qp_number, queue.ledger);
        Ok(queue)
    }

    /// Says that a QP's receives come from `queue` and complete here.
    ///
    /// The first such QP reserves the shared queue's depth.
    ///
    /// # Safety
    /// The QP was created on that shared receive queue, whose ring stays valid until the QP is
    /// detached or this completion queue is no longer used.
    pub unsafe fn attach_shared(
        &mut self,
        qp_number: u32,
        queue: &SharedReceiveQueue<'a>,
    ) -> Result<(), AttachError> {
        check_qp_number(qp_number)?;
        self.list_shared(qp_number, queue, !self.receivers.contains(queue.ledger))
    }

    /// `is_first` says that nothing here uses `queue` yet. A caller that counts saves a search.
    pub(crate) fn list_shared(
        &mut self,
        key: u32,
        queue: &SharedReceiveQueue<'a>,
        is_first: bool,
    ) -> Result<(), AttachError> {
        self.receivers.check_room(key)?;
        if is_first {
            let header = queue.ledger.header();
            let several_cqs = header.kind == Kind::Shared { several_cqs: true };
            self.reserve(header.depth)?;
            // Acquire, to follow all that an earlier poller did before it let go.
            if header.pollers.fetch_add(1, Acquire) != 0 && !several_cqs {
                header.pollers.fetch_sub(1, Relaxed);
                self.unreserve(queue.ledger);
                return Err(AttachError::SharedQueueTaken);
            }
        }
        self.receivers.insert(key, queue.ledger);
        Ok(())
    }

    /// Moves the list of attached queues into other storage, to make room for more.
    ///
    /// The old storage is not used again.
    pub fn relocate(&mut self, storage: &'a mut [Storage]) -> Result<(), AttachError> {
        let attached = self.senders.len().max(self.receivers.len());
        Storage::require(storage, CompletionRing::lines(attached.max(1)))?;
        let (senders, receivers) = storage.split_at_mut(storage.len() / 2);
        // SAFETY: this queue carries the storage's lifetime, and each half has room.
        unsafe {
            self.senders.relocate(senders);
            self.receivers.relocate(receivers);
        }
        Ok(())
    }

    /// Completions that queues attached from now on can reserve.
    pub fn unreserved(&self) -> u32 {
        self.entries.len() - 1 - self.reserved
    }

    fn reserve(&mut self, needed: u32) -> Result<(), AttachError> {
        if self.capacity == Capacity::Reserved {
            let free = self.unreserved();
            if needed > free {
                return Err(AttachError::CompletionQueueTooSmall { needed, free });
            }
            self.set_reserved(self.reserved + needed);
        }
        Ok(())
    }

    fn unreserve(&mut self, ledger: Ledger) {
        if self.capacity == Capacity::Reserved {
            self.set_reserved(self.reserved - ledger.header().depth);
        }
    }

    fn set_reserved(&mut self, reserved: u32) {
        self.reserved = reserved;
        // A queue gets its space back before the NIC hears that the entry was read, and may fill it
        // at once. So only entries that no queue has reserved may be read and not yet handed back.
        self.entries.set_burst(self.entries.len() - reserved);
    }
}

impl fmt::Debug for CompletionQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("entries", &self.entries.len())
            .field("reserved", &self.reserved)
            .field("send_queues", &self.senders.len())
            .field("receive_queues", &self.receivers.len())
            .finish_non_exhaustive()
    }
}
