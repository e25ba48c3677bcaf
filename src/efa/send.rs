//! The send ring, which is device memory (the LLQ): its description, its room and its doorbell.

use core::fmt;
use core::marker::PhantomData;

use static_assertions::{assert_impl_all, assert_not_impl_any};

use crate::arch;
use crate::efa::cqe::Common;
use crate::efa::ledger::{Ledger, Supply};
use crate::efa::mmio::{self, Bell};
use crate::efa::request::Limits;
use crate::efa::wqe::{self, Buffer, OpType, Wqe, control};
use crate::error::{AttachError, PostError, aligned, ensure_geometry};
use crate::region::registration::LocalKey;
use crate::storage::Storage;

/// The send ring of a new QP, in plain addresses and sizes. `efadv_query_qp_wqs` gives the first five.
///
/// Fill it in with `..Default::default()`, so that later fields can be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendRing {
    /// The ring, aligned to 64 bytes. It is never read.
    pub buffer: *mut u8,
    /// Its size in WQEs: a power of two from 2 to 32,768.
    pub entries: u32,
    /// The bytes in a WQE: 64 or 128.
    pub entry_bytes: u32,
    /// The doorbell register.
    pub doorbell: *mut u32,
    /// The most WQEs between two doorbells, or 0 for no limit. A longer batch rings on the way.
    pub max_batch: u32,
    /// The QP's number.
    pub qp_number: u16,
    /// Counts the QPs that have had this number, so that an entry of an earlier one, written after
    /// this one was attached, completes nothing.
    pub generation: u16,
    /// The most requests outstanding at once, from 1 to `entries`.
    pub depth: u32,
    /// The most slices in a SEND: 1 or 2. A READ or WRITE has one.
    pub max_slices: u32,
    /// The most inline bytes: up to 32, or 80 in a WQE of 128 bytes.
    pub max_inline: u32,
    /// The longest SEND (`ibv_port_attr::max_msg_sz`).
    pub max_send: u32,
    /// The longest READ (`efadv_device_attr::max_rdma_size`), or 0 if the device has none.
    pub max_read: u32,
    /// The longest WRITE, likewise.
    pub max_write: u32,
    /// The QP has `EFADV_QP_FLAGS_INLINE_WRITE`, and so WQEs of 128 bytes.
    pub inline_writes: bool,
    /// The QP has `EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV`.
    pub unsolicited_writes: bool,
    /// The address and key of any writable region, which an empty READ or WRITE names and does not
    /// touch. Without it they are refused.
    pub placeholder: Option<(u64, LocalKey)>,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl SendRing {
    /// The lines of [`Storage`] for a ring of this many entries.
    pub const fn lines(entries: u32) -> usize {
        Ledger::lines(entries)
    }

    fn check(&self) -> Result<(), AttachError> {
        ensure_geometry(
            aligned(self.buffer, 64) && aligned(self.doorbell, 4),
            "a send ring must be non-null and aligned to 64 bytes, and its doorbell to 4",
        )?;
        ensure_geometry(
            self.entries.is_power_of_two() && (2..=wqe::MAX_RING_ENTRIES).contains(&self.entries),
            "a send ring's size must be a power of two from 2 to 32768",
        )?;
        ensure_geometry(
            (1..=self.entries).contains(&self.depth),
            "a queue's depth must be at least 1 and at most its ring's size",
        )?;
        let holds_inline = match self.entry_bytes {
            wqe::NARROW_BYTES => self.max_inline <= wqe::NARROW_INLINE && !self.inline_writes,
            wqe::WIDE_BYTES => self.max_inline <= wqe::WIDE_INLINE,
            _ => return Err(AttachError::Geometry("a WQE must be 64 or 128 bytes")),
        };
        ensure_geometry(
            holds_inline,
            "a WQE of 64 bytes holds 32 inline bytes of a SEND, and one of 128 holds 80 of a SEND or WRITE",
        )?;
        ensure_geometry(
            (1..=wqe::SEND_BUFFERS).contains(&self.max_slices) && self.max_send != 0,
            "a SEND must be allowed 1 or 2 slices, and at least one byte",
        )
    }
}

/// What each post changes or indexes by. A batch has a copy, which can stay in registers.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    /// The requests that have been written, and where the next goes.
    head: u64,
    slot: *mut u8,
    supply: Supply,
}

pub(crate) struct Poster {
    /// As of the last doorbell or [`make_room`](Self::make_room).
    pub cursor: Cursor,
    /// Where the room, the device's batch or the lap may end, so that one comparison covers all three.
    stop: u64,
    supply_end: u64,
    /// The phase bit until then.
    phase: u64,
    /// The requests that the device has been told of.
    rung: u64,
    is_wide: bool,
    max_batch: u64,
    entries: u64,
    buffer: *mut u8,
    ledger: Ledger,
    pub bell: Bell,
    pub limits: Limits,
}

impl Poster {
    #[inline(always)]
    pub fn ledger(&self) -> Ledger {
        self.ledger
    }

    /// Moves the cursor to `head`, which is at the end of the supply or of the device's batch, and
    /// `stop` on from there. It is false if there is no room.
    // Calls that cannot unwind let a batch stay in registers.
    #[cold]
    #[inline(never)]
    extern "C" fn make_room(&mut self, head: u64) -> bool {
        let (supply, room) = self.ledger.supply(head);
        let offset = (head & (self.entries - 1)) as usize * (64 << u8::from(self.is_wide));
        let slot = self.buffer.wrapping_add(offset);
        (self.cursor, self.supply_end) = (Cursor { head, slot, supply }, head + u64::from(room));
        self.phase = u64::from(head & self.entries != 0) * control::PHASE;
        if head == self.rung + self.max_batch && room != 0 {
            self.ring(self.cursor);
            mmio::fence();
        }
        self.move_stop() != head
    }

    #[inline(always)]
    fn move_stop(&mut self) -> u64 {
        self.stop = self.supply_end.min(self.rung + self.max_batch);
        self.stop
    }

    /// Sees that one more request fits. `cursor` is the open batch's.
    #[inline(always)]
    pub fn reserve(&mut self, cursor: &mut Cursor) -> Result<(), PostError> {
        if !arch::usually(cursor.head != self.stop) && self.move_stop() == cursor.head {
            let has_room = self.make_room(cursor.head);
            *cursor = self.cursor;
            return has_room.then_some(()).ok_or(PostError::Full);
        }
        Ok(())
    }

    /// Stores a valid WQE.
    ///
    /// # Safety
    /// [`reserve`](Self::reserve) has just passed `cursor`.
    #[inline(always)]
    pub unsafe fn store(&self, cursor: &mut Cursor, op_type: OpType, wqe: &Wqe, id: u64) {
        let read_length = (op_type == OpType::Read).then_some(wqe.remote_length());
        let mut lines: [[u64; 8]; 2] = [0, 8].map(|at| core::array::from_fn(|i| wqe.0[at + i]));
        // SAFETY: the ledger has a slot for each entry, so `stop` keeps this within the lap. The
        // device takes WQEs in order, and has taken the one a lap ago: there is room.
        unsafe {
            lines[0][0] = (cursor.supply).take(cursor.head, id, wqe.0[0] | self.phase, read_length);
            mmio::write_line(cursor.slot, lines[0]);
            cursor.slot = cursor.slot.add(64);
            if !arch::usually(!self.is_wide) {
                mmio::write_line(cursor.slot, lines[1]);
                cursor.slot = cursor.slot.add(64);
            }
        }
        cursor.head += 1;
    }

    /// Posts a valid WQE.
    #[inline(always)]
    pub fn post(
        &mut self,
        cursor: &mut Cursor,
        op_type: OpType,
        wqe: &Wqe,
        id: u64,
    ) -> Result<(), PostError> {
        self.reserve(cursor)?;
        // SAFETY: there is room.
        unsafe { self.store(cursor, op_type, wqe, id) };
        Ok(())
    }

    /// The supply changes only where the poster's own does.
    #[inline(always)]
    pub fn keep(&mut self, cursor: Cursor) {
        (self.cursor.head, self.cursor.slot) = (cursor.head, cursor.slot);
    }

    #[inline(always)]
    fn ring(&mut self, cursor: Cursor) {
        self.keep(cursor);
        self.rung = cursor.head;
        mmio::fence();
        // SAFETY: the register is mapped while the queue is used.
        unsafe { mmio::write_doorbell(self.bell.register, cursor.head as u32 & 0xffff) };
        self.bell.relay(cursor.head as u16);
    }
}

/// The posting side of an SRD QP's send ring, from
/// [`CompletionQueue::attach_send`](super::CompletionQueue::attach_send).
///
/// It can move to another thread, and post there while its completion queue is polled.
pub struct SendQueue<'a> {
    pub(crate) poster: Poster,
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the ring is tied to no thread, and the ledger is shared through atomics. Each batch ends
// with a fence and an uncached store, so no WQE is left in a CPU's write-combining buffer.
unsafe impl Send for SendQueue<'_> {}
assert_impl_all!(SendQueue<'static>: Send);
assert_not_impl_any!(SendQueue<'static>: Sync);

impl<'a> SendQueue<'a> {
    /// # Safety
    /// As for `attach_send`.
    pub(crate) unsafe fn new(
        ring: &SendRing,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        ring.check()?;
        let queue = Common::of_queue(Common::SEND_QUEUE, ring.qp_number);
        // SAFETY: the depth has been checked, and every holder carries the storage's lifetime.
        let ledger =
            unsafe { Ledger::new(storage, queue, [ring.entries, ring.depth], ring.generation) }?;
        let poster = Poster {
            cursor: Cursor {
                head: 0,
                slot: ring.buffer,
                supply: ledger.supply(0).0,
            },
            stop: 0,
            supply_end: 0,
            phase: 0,
            rung: 0,
            is_wide: ring.entry_bytes == wqe::WIDE_BYTES,
            entries: ring.entries.into(),
            buffer: ring.buffer,
            ledger,
            // The device takes no doorbell for a whole ring (`efa_sq_initialize`).
            max_batch: u64::from(ring.max_batch.wrapping_sub(1).min(ring.entries - 2)) + 1,
            bell: Bell {
                register: ring.doorbell,
                relay: None,
            },
            limits: Limits {
                bytes: [ring.max_send, ring.max_read, ring.max_write].map(u64::from),
                slices: ring.max_slices,
                inline: ring.max_inline,
                inline_writes: ring.inline_writes,
                unsolicited_writes: ring.unsolicited_writes,
                placeholder: ring.placeholder.map(|(address, key)| Buffer {
                    length: 0,
                    key: key.0,
                    address,
                }),
            },
        };
        let storage = PhantomData;
        Ok(Self { poster, storage })
    }

    /// Starts a run of requests that share doorbells, as `ibv_wr_start` does.
    #[doc(alias("ibv_post_send", "ibv_wr_start"))]
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_> {
        // Here and not after the doorbell, where Arm would wait for that store to arrive.
        mmio::fence();
        Batch {
            cursor: self.poster.cursor,
            poster: &mut self.poster,
        }
    }

    /// As [`batch`](Self::batch), but it goes on with one that was [suspended](Batch::suspend).
    #[inline(always)]
    pub(crate) fn resume(&mut self) -> Batch<'_> {
        if self.poster.cursor.head == self.poster.rung {
            mmio::fence();
        }
        Batch {
            cursor: self.poster.cursor,
            poster: &mut self.poster,
        }
    }

    /// The QP's number.
    pub fn qp_number(&self) -> u32 {
        self.poster.ledger().header().queue.qp_number().into()
    }

    /// The most requests outstanding at once.
    pub fn depth(&self) -> u32 {
        self.poster.ledger().header().depth
    }

    /// Requests that have been pushed and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        self.poster.ledger().outstanding(self.poster.cursor.head)
    }

    /// The most slices in one SEND.
    pub fn max_slices(&self) -> u32 {
        self.poster.limits.slices
    }

    /// The most inline bytes in one request.
    pub fn max_inline(&self) -> u32 {
        self.poster.limits.inline
    }
}

impl fmt::Debug for SendQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.poster
            .ledger()
            .describe("SendQueue", self.outstanding(), f)
    }
}

/// A run of requests that share doorbells. They may run in any order.
///
/// Each method starts a [`Request`](super::Request), whose `push` stores it in the device and cannot
/// be taken back. The device hears of them at [`ring`](Self::ring), or sooner if they pass its limit
/// for one doorbell. A batch that is dropped rings too, and one that is forgotten may lose requests.
#[must_use = "a batch does nothing until requests are pushed and it is rung"]
pub struct Batch<'q> {
    pub(crate) poster: &'q mut Poster,
    pub(crate) cursor: Cursor,
}

impl Batch<'_> {
    /// Tells the device about the batch. It equals `ibv_wr_complete`.
    #[doc(alias = "ibv_wr_complete")]
    #[inline(always)]
    pub fn ring(self) {}

    /// Leaves its requests for the next batch to ring.
    #[inline(always)]
    pub(crate) fn suspend(self) {
        self.poster.keep(self.cursor);
        core::mem::forget(self);
    }
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.cursor.head != self.poster.rung {
            self.poster.ring(self.cursor);
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unrung = self.cursor.head.wrapping_sub(self.poster.rung);
        write!(f, "Batch({unrung} requests to ring)")
    }
}
