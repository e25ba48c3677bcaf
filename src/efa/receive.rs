//! The receive ring: one descriptor for each buffer, in host memory.

use core::fmt;
use core::marker::PhantomData;

use static_assertions::assert_not_impl_any;

use crate::arch::{self, usually};
use crate::efa::cqe::Common;
use crate::efa::ledger::{Ledger, Supply};
use crate::efa::mmio::Bell;
use crate::efa::payload::{Data, Sink, filled, require, require_writable};
use crate::efa::wqe::{self, Buffer};
use crate::error::{AttachError, PostError, aligned, ensure_geometry};
use crate::storage::Storage;

/// The receive ring of a new QP, in plain addresses and sizes. `efadv_query_qp_wqs` gives the first three.
///
/// Fill it in with `..Default::default()`, so that later fields can be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveRing {
    /// The ring, aligned to 16 bytes.
    pub buffer: *mut u8,
    /// Its size in descriptors of 16 bytes: a power of two, at most 32,768.
    pub entries: u32,
    /// The doorbell register.
    pub doorbell: *mut u32,
    /// The QP's number.
    pub qp_number: u16,
    /// As [`SendRing::generation`](super::SendRing::generation).
    pub generation: u16,
    /// The most receives outstanding at once.
    pub depth: u32,
    /// The most slices in a receive. The ring must hold `depth` such receives.
    pub max_slices: u32,
    /// Completions to reserve for unsolicited WRITEs, which take no receive. Nothing stops peers from
    /// sending more between two polls, which overruns the completion queue.
    pub unsolicited_writes: u32,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl ReceiveRing {
    /// The lines of [`Storage`] for a queue of this depth.
    pub const fn lines(depth: u32) -> usize {
        Ledger::lines(depth)
    }

    fn check(&self) -> Result<(), AttachError> {
        ensure_geometry(
            aligned(self.buffer, wqe::DESCRIPTOR_BYTES) && aligned(self.doorbell, 4),
            "a receive ring must be non-null and aligned to 16 bytes, and its doorbell to 4",
        )?;
        ensure_geometry(
            self.entries.is_power_of_two() && self.entries <= wqe::MAX_RING_ENTRIES,
            "a ring's size must be a power of two, at most 32768",
        )?;
        ensure_geometry(
            (1..=self.entries).contains(&self.depth.saturating_mul(self.max_slices)),
            "a receive ring must have a descriptor for each slice of each receive, and at least one",
        )
    }
}

/// What each post changes or indexes by. A batch has a copy, which can stay in registers.
#[derive(Clone, Copy)]
struct Cursor {
    receives: u64,
    descriptors: u32,
    supply: Supply,
}

pub(crate) struct Receiver {
    /// As of the last doorbell or [`make_room`](Self::make_room).
    cursor: Cursor,
    /// Where the supply ends.
    stop: u64,
    mask: u32,
    buffer: *mut [u64; 2],
    ledger: Ledger,
    /// The descriptors that the device has been told of.
    rung: u32,
    max_slices: u32,
    pub bell: Bell,
}

impl Receiver {
    /// The supply changes only where the receiver's own does.
    #[inline(always)]
    fn keep(&mut self, receives: u64, descriptors: u32) {
        (self.cursor.receives, self.cursor.descriptors) = (receives, descriptors);
    }

    /// Moves the cursor here, and `stop` on from there. It is false if there is no room.
    #[cold]
    #[inline(never)]
    extern "C" fn make_room(&mut self, receives: u64, descriptors: u32) -> bool {
        let (supply, room) = self.ledger.supply(receives);
        self.keep(receives, descriptors);
        (self.cursor.supply, self.stop) = (supply, receives + u64::from(room));
        room != 0
    }
}

/// The posting side of an SRD QP's receive ring, from
/// [`CompletionQueue::attach_receive`](super::CompletionQueue::attach_receive).
pub struct ReceiveQueue<'a> {
    pub(crate) receiver: Receiver,
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the ring is tied to no thread, and the ledger is shared through atomics.
unsafe impl Send for ReceiveQueue<'_> {}
assert_not_impl_any!(ReceiveQueue<'static>: Sync);

impl<'a> ReceiveQueue<'a> {
    /// # Safety
    /// As for `attach_receive`.
    pub(crate) unsafe fn new(
        ring: &ReceiveRing,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        ring.check()?;
        let queue = Common::of_queue(Common::RECV_QUEUE, ring.qp_number);
        // SAFETY: the depth has been checked, and every holder carries the storage's lifetime.
        let ledger = unsafe { Ledger::new(storage, queue, [ring.depth; 2], ring.generation) }?;
        let receiver = Receiver {
            cursor: Cursor {
                receives: 0,
                descriptors: 0,
                supply: ledger.supply(0).0,
            },
            stop: 0,
            mask: ring.entries - 1,
            buffer: ring.buffer.cast(),
            ledger,
            rung: 0,
            max_slices: ring.max_slices,
            bell: Bell {
                register: ring.doorbell,
                relay: None,
            },
        };
        let storage = PhantomData;
        Ok(Self { receiver, storage })
    }

    #[inline(always)]
    pub(crate) fn ledger(&self) -> Ledger {
        self.receiver.ledger
    }

    /// Starts a run of receives that will share one doorbell.
    #[doc(alias = "ibv_post_recv")]
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_> {
        ReceiveBatch {
            cursor: self.receiver.cursor,
            receiver: &mut self.receiver,
        }
    }

    /// The QP's number.
    pub fn qp_number(&self) -> u32 {
        self.ledger().header().queue.qp_number().into()
    }

    /// The most receives outstanding at once.
    pub fn depth(&self) -> u32 {
        self.ledger().header().depth
    }

    /// Receives that have been pushed and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        self.ledger().outstanding(self.receiver.cursor.receives)
    }

    /// The most slices in one receive.
    pub fn max_slices(&self) -> u32 {
        self.receiver.max_slices
    }
}

impl fmt::Debug for ReceiveQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ledger()
            .describe("ReceiveQueue", self.outstanding(), f)
    }
}

/// A run of receives that share one doorbell. A batch that is dropped rings too, and one that is
/// forgotten may lose receives.
#[must_use = "a batch does nothing until receives are pushed and it is rung"]
pub struct ReceiveBatch<'q> {
    receiver: &'q mut Receiver,
    cursor: Cursor,
}

impl ReceiveBatch<'_> {
    /// Adds a receive, which any peer's next message may fill. If it is refused, nothing has changed.
    ///
    /// It needs a buffer, even for the immediate of a WRITE, which leaves the buffer untouched.
    #[inline(always)]
    pub fn push(&mut self, buffers: impl Sink, id: u64) -> Result<(), PostError> {
        if let Some(slice) = buffers.lone_slice() {
            let buffer = Buffer::of(slice);
            require(
                usually(slice.last_to_write != u64::MAX),
                match slice.is_empty() {
                    true => PostError::NoBuffer,
                    false => PostError::NotWritable,
                },
            )?;
            return self.post(1, core::iter::once(buffer), id);
        }
        let (Data::Slices(slices), mut count) = (buffers.data(), 0) else {
            return Err(PostError::NotWritable);
        };
        for slice in filled(slices) {
            require_writable(slice)?;
            require(count < self.receiver.max_slices, PostError::TooManySlices)?;
            count += 1;
        }
        // The device would never see it, and its id would never come back.
        require(count != 0, PostError::NoBuffer)?;
        self.post(count, filled(slices).map(Buffer::of), id)
    }

    /// `buffers` has `count` items: at least one, and at most the queue's slices.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        count: u32,
        buffers: impl Iterator<Item = Buffer>,
        id: u64,
    ) -> Result<(), PostError> {
        let (cursor, receiver) = (&mut self.cursor, &mut *self.receiver);
        if !usually(cursor.receives != receiver.stop) {
            let has_room = receiver.make_room(cursor.receives, cursor.descriptors);
            *cursor = receiver.cursor;
            require(has_room, PostError::Full)?;
        }
        // SAFETY: it is before `stop`.
        let mut req_id = Some(unsafe { cursor.supply.take(cursor.receives, id, 0, None) } as u16);
        for (nth, buffer) in (1..).zip(buffers) {
            let descriptor = buffer.descriptor(req_id.take(), nth == count);
            let place = (cursor.descriptors & receiver.mask) as usize;
            // SAFETY: the mask keeps it within the ring. The device takes descriptors in order, and
            // the ring holds those of all outstanding receives.
            unsafe { receiver.buffer.add(place).write(descriptor) };
            cursor.descriptors = cursor.descriptors.wrapping_add(1);
        }
        cursor.receives += 1;
        Ok(())
    }

    /// Tells the device about the batch.
    #[inline(always)]
    pub fn ring(self) {}

    /// Leaves its receives for the next batch to ring.
    #[inline(always)]
    pub(crate) fn suspend(self) {
        (self.receiver).keep(self.cursor.receives, self.cursor.descriptors);
        core::mem::forget(self);
    }
}

impl Drop for ReceiveBatch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let (receiver, descriptors) = (&mut *self.receiver, self.cursor.descriptors);
        if descriptors != receiver.rung {
            receiver.keep(self.cursor.receives, descriptors);
            receiver.rung = descriptors;
            // SAFETY: the register is mapped while the queue is used. It needs a record's barrier.
            unsafe { arch::publish(receiver.bell.register, descriptors & 0xffff) };
            receiver.bell.relay(descriptors as u16);
        }
    }
}

impl fmt::Debug for ReceiveBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unrung = self.cursor.descriptors.wrapping_sub(self.receiver.rung);
        write!(f, "ReceiveBatch({unrung} buffers to ring)")
    }
}
