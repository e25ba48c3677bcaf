//! A QP's own receive queue.

use core::marker::PhantomData;
use core::sync::atomic::Ordering::Relaxed;

use static_assertions::assert_not_impl_any;

use crate::arch::{self, Segment};
use crate::error::{AttachError, PostError};
use crate::mlx5::producer_record;
use crate::mlx5::wqe::{Data, SEGMENT_BYTES};
use crate::queue::geometry::{check_qp_number, check_ring, scatter_ring};
use crate::queue::ledger::{Kind, Ledger, Position, Slot, Wqes, in_window};
use crate::queue::payload::{Direction, PayloadLimits, Sink};
use crate::queue::relay::{self, Relayed};
use crate::storage::Storage;

/// A QP's receive ring, in plain addresses and sizes.
///
/// Fill it in with `..Default::default()`, so that later fields can be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveRing {
    /// The QP's number.
    pub qp_number: u32,
    /// The ring (`mlx5dv_qp::rq.buf`), aligned to 16 bytes.
    pub buffer: *mut u8,
    /// Its size in entries (`rq.wqe_cnt`): a power of two, at most 32768.
    pub entries: u32,
    /// The bytes in an entry (`rq.stride`): a power of two from 16 to 512, at 16 for each slice.
    pub entry_bytes: u32,
    /// The receive word of the doorbell record (`&dbrec[0]`).
    pub record: *mut u32,
    /// The most receives outstanding at once (`max_recv_wr`).
    pub depth: u32,
    /// The index of the next entry that the NIC expects: 0 on a new QP.
    pub first_index: u32,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl ReceiveRing {
    /// The lines of [`Storage`] that a ring of this many entries needs.
    pub const fn lines(entries: u32) -> usize {
        Ledger::lines(entries, false)
    }
}

/// Lets `post` have the number of segments in `buffers`, for an entry with room for `slices`.
///
/// The two calls stay apart, so that the usual count is a constant in the first.
#[inline(always)]
pub(crate) fn with_segments(
    buffers: impl Sink,
    slices: u32,
    mut post: impl FnMut(u32) -> Result<(), PostError>,
) -> Result<(), PostError> {
    let limits = PayloadLimits { slices, inline: 0 };
    let size = buffers.estimate(Direction::In, &limits);
    if arch::usually(size.is_usual()) {
        return post(size.segments);
    }
    post(buffers.measure(Direction::In, &limits)?.segments)
}

/// Writes a scatter list, and ends it if it leaves room. Otherwise stale entries would be live
/// (`mlx5_post_recv`).
///
/// # Safety
/// `list` has `room` free segments, at least 1, and `segments` is what [`with_segments`] gave for
/// that room.
#[inline(always)]
pub(crate) unsafe fn write_list(
    mut list: *mut Segment,
    room: u32,
    buffers: impl Sink,
    segments: u32,
) {
    if segments != room {
        // SAFETY: the place is within the room.
        unsafe { (list.add(segments as usize)).write(Segment::new(Data::TERMINATOR.encode())) };
    }
    if segments != 0 {
        buffers.encode(|segment| {
            // SAFETY: at most `room` segments are put.
            unsafe { list.write(segment) };
            list = list.wrapping_add(1);
        });
    }
}

/// The posting side of a QP's receive ring, from
/// [`CompletionQueue::attach_receive`](crate::CompletionQueue::attach_receive).
#[doc(alias = "rq")]
#[repr(C)]
pub struct ReceiveQueue<'a> {
    pub(crate) ledger: Ledger,
    pub(crate) wqes: Wqes,
    pub(crate) record: *mut u32,
    pub(crate) free: FreeRun,
    pub(crate) shape: Shape,
    /// The receives posted may reach this without another look at the ledger.
    pub(crate) stop: u64,
    /// What `posted` is once the queue has been filled for the first time.
    pub(crate) first_filled: u64,
    qp_number: u32,
    pub(crate) relay: Relayed,
    storage: PhantomData<&'a mut [Storage]>,
}

// SAFETY: the ring is tied to no thread, and the ledger is shared through atomics.
unsafe impl Send for ReceiveQueue<'_> {}
assert_not_impl_any!(ReceiveQueue<'static>: Sync);

impl<'a> ReceiveQueue<'a> {
    /// # Safety
    /// `ring` is true, nothing else posts to it, and it stays valid while the queue is used.
    pub(crate) unsafe fn new(
        ring: &ReceiveRing,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        check_qp_number(ring.qp_number)?;
        // SAFETY: a true ring has a readable record.
        unsafe { check_ring(ring.entries, ring.depth, ring.record, ring.first_index) }?;
        let wqes = scatter_ring(ring.buffer, ring.entries, ring.entry_bytes)?;
        let start = Position::first(ring.first_index);
        Ok(Self {
            // SAFETY: this queue and its completion queue both carry the storage's lifetime.
            ledger: unsafe { Ledger::create(storage, Kind::Receive, wqes, ring.depth, start) }?,
            wqes,
            record: ring.record,
            free: FreeRun::closed(start.0),
            shape: Shape {
                bytes: ring.entry_bytes as usize,
                after_one: SEGMENT_BYTES % ring.entry_bytes as usize,
            },
            stop: start.0,
            first_filled: start.after_each(ring.depth).0,
            qp_number: ring.qp_number,
            relay: None,
            storage: PhantomData,
        })
    }

    /// Starts a run of receives that the NIC will be told of together.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_, 'a> {
        ReceiveBatch {
            free: self.free,
            shape: self.shape,
            queue: self,
        }
    }

    /// Receives posted since the start. Being 64 bits, it tells whether the ring was ever filled.
    #[inline(always)]
    pub(crate) fn posted(&self) -> u64 {
        self.free.posted()
    }

    /// The free entries from `posted`, as far as the ring's end.
    #[inline(always)]
    fn find_free_run(&mut self, posted: u64) -> FreeRun {
        self.find_room(posted);
        let (index, mask) = (posted as u32, self.wqes.mask);
        let end = self.stop.min((posted | u64::from(mask)) + 1);
        let slot = (self.ledger).slot_at((index & mask) as usize * size_of::<Slot>());
        FreeRun {
            slot,
            entry: self.wqes.entry(index),
            end_slot: slot.wrapping_add((end - posted) as usize),
            end,
        }
    }

    /// Moves `stop` as far as the poller allows, and returns it.
    #[inline(always)]
    pub(crate) fn find_room(&mut self, posted: u64) -> u64 {
        let outstanding = Position(posted).entries_since(self.ledger.retired());
        self.stop = posted + u64::from(self.depth() - outstanding);
        self.stop
    }

    #[inline(always)]
    pub(crate) fn publish(&mut self, free: FreeRun) {
        let posted = free.posted();
        self.free = free;
        self.ledger.publish(Position(posted));
        // SAFETY: the record lives as long as the queue.
        unsafe { arch::publish(self.record, producer_record(posted as u32)) };
        relay::tell(&self.relay, &self.ledger);
    }

    /// The QP's number.
    pub fn qp_number(&self) -> u32 {
        self.qp_number
    }

    /// The most receives outstanding at once.
    #[inline(always)]
    pub fn depth(&self) -> u32 {
        self.ledger.header().depth
    }

    /// Receives that have been posted and not yet retired by a poll.
    ///
    /// One that completes ahead of its turn counts until all before it have completed.
    pub fn outstanding(&self) -> u32 {
        Position(self.posted()).entries_since(self.ledger.retired())
    }

    /// The most slices in one receive.
    pub fn max_slices(&self) -> u32 {
        self.wqes.stride
    }
}

/// A run of receives that the NIC is told of together, at [`ring`](Self::ring) or on drop.
///
/// If it is forgotten instead, its receives are not posted.
#[derive(Debug)]
#[must_use = "a batch does nothing until receives are pushed and it is rung"]
pub struct ReceiveBatch<'q, 'a> {
    queue: &'q mut ReceiveQueue<'a>,
    free: FreeRun,
    shape: Shape,
}

/// The size of an entry, in each form that a push needs.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Shape {
    pub(crate) bytes: usize,
    /// The offset of the terminator of a list of one. Where that needs none it is 0, and the list
    /// overwrites it.
    pub(crate) after_one: usize,
}

/// Consecutive free entries, in a form that a push moves on by two additions.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct FreeRun {
    pub(crate) slot: *mut Slot,
    pub(crate) entry: *mut Segment,
    pub(crate) end_slot: *mut Slot,
    /// The receives that will have been posted once it is full.
    pub(crate) end: u64,
}

impl FreeRun {
    /// No entries, so that the next push looks for some.
    #[inline(always)]
    pub fn closed(posted: u64) -> Self {
        Self {
            slot: core::ptr::null_mut(),
            entry: core::ptr::null_mut(),
            end_slot: core::ptr::null_mut(),
            end: posted,
        }
    }

    #[inline(always)]
    fn is_full(self) -> bool {
        self.slot == self.end_slot
    }

    #[inline(always)]
    fn posted(self) -> u64 {
        let less_free = self.slot.addr().wrapping_sub(self.end_slot.addr()) as i64;
        self.end
            .wrapping_add_signed(less_free >> size_of::<Slot>().ilog2())
    }
}

impl ReceiveBatch<'_, '_> {
    /// Adds a receive whose completion will carry `id`, as one `ibv_recv_wr` of an `ibv_post_recv`
    /// does. If it is refused, nothing has changed.
    ///
    /// An empty list is a receive for a WRITE with immediate, which needs no buffer.
    #[doc(alias("ibv_post_recv", "post_recv"))]
    #[inline(always)]
    pub fn push(&mut self, buffers: impl Sink, id: u64) -> Result<(), PostError> {
        with_segments(
            buffers,
            self.queue.max_slices(),
            #[inline(always)]
            |segments| self.push_counted(buffers, segments, id),
        )
    }

    #[inline(always)]
    fn push_counted(
        &mut self,
        buffers: impl Sink,
        segments: u32,
        id: u64,
    ) -> Result<(), PostError> {
        if !arch::usually(!self.free.is_full()) {
            self.free = self.queue.find_free_run(self.free.end);
            if self.free.is_full() {
                return Err(PostError::Full);
            }
        }
        let FreeRun { slot, entry, .. } = self.free;
        // SAFETY: the run's slots and entries are free, and within the ledger and the ring.
        unsafe {
            if segments == 1 {
                (entry.byte_add(self.shape.after_one))
                    .write(Segment::new(Data::TERMINATOR.encode()));
                buffers.encode(|segment| entry.write(segment));
            } else {
                write_list(entry, self.queue.max_slices(), buffers, segments);
            }
            (*slot).id.store(id, Relaxed);
        }
        self.free.slot = slot.wrapping_add(1);
        self.free.entry = entry.wrapping_byte_add(self.shape.bytes);
        Ok(())
    }

    /// Tells the NIC about the batch, with one store to memory.
    #[inline(always)]
    pub fn ring(self) {}
}

impl Drop for ReceiveBatch<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.queue.publish(self.free);
    }
}

/// The index that a CQE's counter names, if that receive is outstanding.
#[inline]
pub(crate) fn outstanding_index(ledger: Ledger, counter: u16) -> Option<u32> {
    in_window(counter, ledger.retired(), ledger.published())
        .filter(|&index| ledger.slot(index).state.load(Relaxed) == 0)
}

/// Retires the outstanding receive at `index`. Space is freed in ring order only, so one that is
/// ahead of its turn is marked and waits for those before it.
#[inline]
pub(crate) fn retire(ledger: Ledger, index: u32) {
    let out_of_turn = &ledger.header().out_of_turn;
    let (mut retired, mut waiting) = (ledger.retired(), out_of_turn.load(Relaxed));
    if index == retired.index() {
        retired = retired.after(1);
        while waiting != 0 && ledger.slot(retired.index()).state.load(Relaxed) != 0 {
            ledger.slot(retired.index()).state.store(0, Relaxed);
            (retired, waiting) = (retired.after(1), waiting - 1);
        }
    } else {
        ledger.slot(index).state.store(1, Relaxed);
        waiting += 1;
    }
    out_of_turn.store(waiting, Relaxed);
    ledger.retire(retired);
}
