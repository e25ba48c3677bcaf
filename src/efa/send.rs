//! The send ring, which is device memory (the LLQ): its description, its room and its doorbell.

use core::fmt;
use core::marker::PhantomData;

use static_assertions::{assert_impl_all, assert_not_impl_any};

use crate::arch;
use crate::efa::cqe::Common;
use crate::efa::ledger::{Ids, Ledger};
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

/// All that a post needs. A batch has a copy, which can stay in registers.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    /// The requests that have been written.
    head: u32,
    /// Where the room, the device's batch or the lap may end, so that one comparison covers all three.
    stop: u32,
    /// The phase bit until `stop`.
    phase: u64,
    buffer: *mut u8,
    entry_bytes: usize,
    ids: Ids,
}

pub(crate) struct Poster {
    pub cursor: Cursor,
    /// The requests that the device has been told of.
    rung: u32,
    max_batch: u32,
    pub bell: Bell,
    pub limits: Limits,
}

impl Poster {
    #[inline(always)]
    pub fn ledger(&self) -> Ledger {
        self.cursor.ids.ledger
    }

    /// Moves `stop` on, and rings if the device's batch is full. It is false if there is no room.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self) -> bool {
        let Cursor { head, ids, .. } = self.cursor;
        let room = ids.ledger.limit().wrapping_sub(head);
        if room == 0 {
            return false;
        }
        if head.wrapping_sub(self.rung) == self.max_batch {
            self.ring(head);
            mmio::fence();
        }
        let in_batch = self.max_batch - head.wrapping_sub(self.rung);
        let in_lap = (!head & ids.mask) + 1;
        self.cursor.stop = head.wrapping_add(room.min(in_batch).min(in_lap));
        self.cursor.phase = u64::from(head & (ids.mask + 1) != 0) * control::PHASE;
        true
    }

    /// Stores a valid WQE. `cursor` is a copy of the poster's, and stays one.
    #[inline(always)]
    pub fn post(
        &mut self,
        cursor: &mut Cursor,
        op_type: OpType,
        wqe: &Wqe,
        id: u64,
    ) -> Result<(), PostError> {
        let head = cursor.head;
        if !arch::usually(head != cursor.stop) {
            if !self.make_room() {
                return Err(PostError::Full);
            }
            *cursor = Cursor {
                head,
                ..self.cursor
            };
        }
        let read_length = (op_type == OpType::Read).then_some(wqe.remote_length());
        let mut lines: [[u64; 8]; 2] = [0, 8].map(|at| core::array::from_fn(|i| wqe.0[at + i]));
        let first = &mut lines[0][0];
        *first |= cursor.phase;
        *first |= u64::from(cursor.ids.take(head, id, *first as u32, read_length));
        // SAFETY: the ledger has a slot for each entry, so the mask keeps this within the ring. The
        // device takes WQEs in order, and has taken the one a lap ago: there is room.
        unsafe {
            let to = (cursor.buffer).add((head & cursor.ids.mask) as usize * cursor.entry_bytes);
            mmio::write_line(to, lines[0]);
            if cursor.entry_bytes == wqe::WIDE_BYTES as usize {
                mmio::write_line(to.add(64), lines[1]);
            }
        }
        cursor.head = head.wrapping_add(1);
        self.cursor.head = cursor.head;
        Ok(())
    }

    #[inline(always)]
    fn ring(&mut self, head: u32) {
        self.rung = head;
        mmio::fence();
        // SAFETY: the register is mapped while the queue is used.
        unsafe { mmio::write_doorbell(self.bell.register, head & 0xffff) };
        self.bell.relay(head as u16);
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
                stop: 0,
                phase: 0,
                buffer: ring.buffer,
                entry_bytes: ring.entry_bytes as usize,
                ids: ledger.ids(),
            },
            rung: 0,
            // The device takes no doorbell for a whole ring (`efa_sq_initialize`).
            max_batch: ring.max_batch.wrapping_sub(1).min(ring.entries - 2) + 1,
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
/// for one doorbell. A batch that is dropped rings too.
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
}

impl Drop for Batch<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.cursor.head != self.poster.rung {
            self.poster.ring(self.cursor.head);
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unrung = self.cursor.head.wrapping_sub(self.poster.rung);
        write!(f, "Batch({unrung} requests to ring)")
    }
}
