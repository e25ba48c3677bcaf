//! The handle of a completion queue, and attaching work queues to it.

use core::borrow::Borrow;
use core::marker::PhantomData;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use static_assertions::assert_not_impl_any;

use crate::error::AttachError;
use crate::queue::cq::directory::Directory;
use crate::queue::cq::hook::Hook;
use crate::queue::cq::reader::Reader;
use crate::queue::cq::ring::{Capacity, CompletionRing, Entries};
use crate::queue::cq::small::{Guards, NONE_CLOSED};
use crate::queue::doorbell::Doorbell;
use crate::queue::geometry::check_qp_number;
use crate::queue::ledger::{Kind, Ledger};
use crate::queue::rq::{ReceiveQueue, ReceiveRing};
use crate::queue::send::poster::Poster;
use crate::queue::send::queue::SendQueue;
use crate::queue::send::ring::SendRing;
use crate::queue::srq::SharedReceiveQueue;
use crate::queue::transport::Transport;
use crate::region::table::RegionTable;
use crate::storage::Storage;

/// Reads completions, and gives the space of finished requests back to their queues.
///
/// Every QP that completes on it must be attached to it.
#[doc(alias("ibv_cq", "cq"))]
pub struct CompletionQueue<'a> {
    pub(crate) reader: Reader,
    pub(crate) senders: Directory,
    pub(crate) receivers: Directory,
    pub(crate) guards: Guards<'a>,
    capacity: Capacity,
    pub(crate) reserved: u32,
    /// The completion events that have been read (`arm_sn` in libmlx5).
    pub(crate) events: u32,
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the rings are tied to no thread, and ledgers are shared through atomics.
unsafe impl Send for CompletionQueue<'_> {}
assert_not_impl_any!(CompletionQueue<'static>: Sync);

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
        // SAFETY: the ring is true and outlives this queue, which alone reads it.
        let reader = Reader::new(
            unsafe { Entries::unused(ring) }?,
            ring.first_index,
            Hook::NONE,
        );
        Ok(Self::of_parts(reader, ring.capacity, regions, storage))
    }

    /// `storage` has room for a QP at least.
    pub(crate) fn of_parts(
        reader: Reader,
        capacity: Capacity,
        regions: &'a RegionTable<'a>,
        storage: &'a mut [Storage],
    ) -> Self {
        let (senders, receivers) = storage.split_at_mut(storage.len() / 2);
        // SAFETY: neither half is empty, and this queue carries the storage's lifetime.
        let (senders, receivers) = unsafe { (Directory::new(senders), Directory::new(receivers)) };
        Self {
            reader,
            senders,
            receivers,
            guards: Guards {
                copier: regions.copier(),
                closed: &NONE_CLOSED,
            },
            capacity,
            reserved: 0,
            events: 0,
            storage: PhantomData,
        }
    }

    /// Takes over the send ring of a new QP whose sends complete here.
    ///
    /// # Safety
    /// `ring` is true, the QP's transport is `T`, and `doorbell` is a register of its UAR page.
    /// Nothing else posts to the ring. Its memory stays valid while the returned handle is used,
    /// and until it is detached or this completion queue is no longer used.
    // A copy for each transport would only move the poster about, and fill the freestanding library.
    #[inline(always)]
    pub unsafe fn attach_send<T: Transport, D: Borrow<Doorbell>>(
        &mut self,
        ring: &SendRing,
        doorbell: D,
        storage: &'a mut [Storage],
    ) -> Result<SendQueue<'a, T, D>, AttachError> {
        let transport = (T::DATAGRAM, T::RELIABLE, T::ADDRESS_SEGMENTS);
        // SAFETY: the ring is true and ours alone, and both handles carry the storage's lifetime.
        let poster = unsafe { Poster::new(ring, transport, storage) }?;
        self.list_sender(ring, poster.encoder.ledger)?;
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
        // SAFETY: the ring is true and ours alone, and outlives the queue.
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
        self.list_shared(qp_number, queue)
    }

    pub(crate) fn list_shared(
        &mut self,
        key: u32,
        queue: &SharedReceiveQueue<'a>,
    ) -> Result<(), AttachError> {
        self.receivers.check_room(key)?;
        if !self.receivers.contains(queue.ledger) {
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

    /// Completions that queues attached from now on can reserve.
    pub fn unreserved(&self) -> u32 {
        self.reader.ring.len - 1 - self.reserved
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

    pub(crate) fn unreserve(&mut self, ledger: Ledger) {
        if self.capacity == Capacity::Reserved {
            self.set_reserved(self.reserved - ledger.header().depth);
        }
    }

    pub(crate) fn set_reserved(&mut self, reserved: u32) {
        self.reserved = reserved;
        // A queue gets its space back before the NIC hears that the entry was read, and may fill it
        // at once. So only entries that no queue has reserved may be read and not yet handed back.
        self.reader.set_burst(self.reader.ring.len - reserved);
    }
}
