//! Requests that arrive in steps, as through `ibv_wr_*`: first the operation, and then its data.
//!
//! Each step is a call of its own, so it writes its words straight into the ring and keeps the
//! place in memory. Where the ring has no room for sure, the first step goes to a spare block.

use core::sync::atomic::Ordering::Relaxed;

use crate::arch::{Segment, usually};
use crate::mlx5::wqe::{self, BLOCK_BYTES, Control, Data, INLINE_HEADER_BYTES, SEGMENT_BYTES};
use crate::queue::ledger::SignalledFor;
use crate::queue::payload::{Inline, Payload};
use crate::untyped::verbs_queue::VerbsQueue;
use crate::untyped::wr_place::Words;

/// A request that has been begun, for [`VerbsQueue::push`] to finish.
pub(crate) struct Begun {
    pub id: u64,
    pub control: Segment,
    pub operands: [Segment; 3],
    pub operand_count: usize,
}

/// Volatile keeps the two stores apart: joining them would cost more than it saves.
///
/// # Safety
/// The segment is free.
#[inline(always)]
unsafe fn put(segment: *mut Words, [low, high]: Words) {
    // SAFETY: both stores are within the segment, which the NIC is not reading.
    unsafe {
        segment.cast::<u64>().write_volatile(low);
        segment.cast::<u64>().add(1).write_volatile(high);
    }
}

/// For a datagram, which is so long that fewer stores and loads do pay.
///
/// # Safety
/// The segment is free.
#[inline(always)]
unsafe fn put_whole(segment: *mut Words, words: Words) {
    // SAFETY: the NIC is not reading the segment.
    unsafe {
        segment
            .cast::<Segment>()
            .write_volatile(Segment::new(words))
    }
}

/// Its address vector. They and the control segment fill a block.
pub(crate) const DATAGRAM_OPERANDS: usize = 3;

/// The place is *fresh* if it has been [found](VerbsQueue::find_place) since the poster last moved by
/// other means.
impl VerbsQueue {
    #[inline(always)]
    pub fn needs_place(&self) -> bool {
        self.place.needs_finding
    }

    /// Finds the place again, with all the room that the poller has freed.
    #[inline(never)]
    pub extern "C" fn find_place(&mut self) {
        self.top_up();
        let (poster, place) = (&self.poster, &mut self.place);
        let at = poster.encoder.cursor(poster.head);
        let blocks_to = |stop: u32| stop.saturating_sub(poster.head.index()) as usize;
        let free = blocks_to(*poster.stops.for_flags(0));
        (place.block, place.slot) = match free {
            0 => (place.spare.cast(), place.spare.wrapping_add(1).cast()),
            _ => (poster.encoder.block(at).cast(), poster.encoder.slot(at)),
        };
        let last_of = |blocks: usize| place.block.wrapping_byte_add((blocks - 1) * BLOCK_BYTES);
        [place.limit, place.last_free] = match free {
            0 => [place.block; 2],
            _ => [free, blocks_to(poster.bounds.for_flags(0).index)].map(last_of),
        };
        (place.control, place.needs_finding) = (at.control.words()[0], free == 0);
    }

    /// Runs `end` again for a request that found no room, with the block at the limit too. Says
    /// whether that ended it.
    ///
    /// # Safety
    /// The place is fresh, and `end` does nothing with it but try to end the request.
    #[inline(always)]
    pub unsafe fn end_at_limit(&mut self, end: impl FnOnce(&mut Self) -> bool) -> bool {
        let place = &mut self.place;
        if place.block == place.spare.cast() {
            return false;
        }
        place.limit = place.limit.wrapping_byte_add(BLOCK_BYTES);
        place.last_free = place.last_free.wrapping_byte_add(BLOCK_BYTES);
        let ended = end(self);
        // If it has not ended it stays where it is, since that block is still free.
        self.find_place();
        ended
    }

    /// Begins a request with `N` operands, of which any that are not given come later. `control`
    /// has its opcode, flags and immediate.
    ///
    /// # Safety
    /// The place is fresh.
    #[inline(always)]
    pub unsafe fn begin<const N: usize>(&mut self, id: u64, control: Words, operands: &[Words]) {
        const { assert!(N < wqe::SEGMENTS_PER_BLOCK as usize) };
        let with_one_pointer = Control {
            ds: N as u32 + 2,
            ..Control::default()
        };
        let (block, slot) = (self.place.block, self.place.slot);
        let low = control[0] | with_one_pointer.encode()[0] | self.place.control;
        // SAFETY: the block and the slot are free, and the block holds `N` more segments.
        unsafe {
            match N {
                DATAGRAM_OPERANDS => put_whole(block, [low, control[1]]),
                _ => put(block, [low, control[1]]),
            }
            for (at, &operand) in operands.iter().take(N).enumerate() {
                put(block.add(1 + at), operand);
            }
            (*slot).id.store(id, Relaxed);
        }
        self.place.data_at = (1 + N) * SEGMENT_BYTES;
    }

    /// Gives the datagram that has been begun its address.
    ///
    /// # Safety
    /// The place is fresh, and a datagram has been begun.
    #[inline(always)]
    pub unsafe fn address(&mut self, address: [Segment; 3]) {
        // SAFETY: they fill the rest of a free block.
        unsafe {
            self.place
                .block
                .add(1)
                .cast::<[Segment; 3]>()
                .write(address)
        };
    }

    /// Ends the request with a pointer that is not empty, and says whether there was room.
    ///
    /// # Safety
    /// The place is fresh, and a request has been begun. `DATAGRAM` says whether it is one.
    #[inline(always)]
    pub unsafe fn end_with_pointer<const DATAGRAM: bool>(&mut self, data: Data) -> bool {
        let blocks = 1 + u32::from(DATAGRAM);
        if !self.place.take(blocks) {
            return false;
        }
        // SAFETY: the segment is within the request's blocks, which are free.
        unsafe {
            match DATAGRAM {
                false => put(self.place.block.byte_add(self.place.data_at), data.encode()),
                true => put_whole(self.place.block.byte_add(BLOCK_BYTES), data.encode()),
            }
        }
        self.pass(blocks);
        true
    }

    /// Ends the request with inline bytes if it then takes one block, and says whether it did.
    ///
    /// # Safety
    /// The place is fresh, a request has been begun, and there are some bytes.
    #[inline(always)]
    pub unsafe fn end_with_few_bytes(&mut self, bytes: &[u8]) -> bool {
        let is_short = self.place.data_at + INLINE_HEADER_BYTES + bytes.len() <= BLOCK_BYTES;
        if !(is_short && self.place.take(1)) {
            return false;
        }
        // SAFETY: the segments are within a free block, of which the first is the control segment.
        unsafe {
            let most = BLOCK_BYTES - SEGMENT_BYTES - INLINE_HEADER_BYTES;
            core::hint::assert_unchecked((1..=most).contains(&bytes.len()));
            self.end_by_segments(
                1,
                wqe::some_inline_segments(bytes.len() as u32),
                Inline(bytes),
            );
        }
        true
    }

    /// Ends the request with `payload` if it then takes two blocks, and says whether it did.
    ///
    /// # Safety
    /// The place is fresh, a request has been begun, and the payload has that many segments.
    #[inline(always)]
    pub unsafe fn end_in_second_block(&mut self, segments: u32, payload: impl Payload) -> bool {
        let last_at = self.place.data_at + (segments as usize - 1) * SEGMENT_BYTES;
        if !(usually(last_at / BLOCK_BYTES == 1) && self.place.take(2)) {
            return false;
        }
        // SAFETY: both blocks are free, and do not wrap.
        unsafe { self.end_by_segments(2, segments, payload) };
        true
    }

    /// # Safety
    /// The place is fresh and a request has been begun. The payload has that many segments, and
    /// with it the request takes that many blocks, which are free and do not wrap.
    #[inline(always)]
    unsafe fn end_by_segments(&mut self, blocks: u32, segments: u32, payload: impl Payload) {
        // SAFETY: each store is within those blocks.
        unsafe {
            let mut next = self.resize(segments).cast::<Segment>();
            self.pass(blocks);
            payload.encode(|segment| {
                next.write_volatile(segment);
                next = next.add(1);
            });
        }
    }

    /// Ends the request with inline bytes, and says whether there was room.
    ///
    /// # Safety
    /// The place is fresh, a request has been begun, and the bytes are from 1 to the queue's limit.
    #[inline(always)]
    pub unsafe fn end_with_bytes(&mut self, bytes: &[u8]) -> bool {
        let segments = wqe::some_inline_segments(bytes.len() as u32);
        let blocks = wqe::blocks((self.place.data_at / SEGMENT_BYTES) as u32 + segments);
        if !self.place.take(blocks) {
            return false;
        }
        // SAFETY: the request's blocks are free, and do not wrap. The bytes are the caller's.
        unsafe {
            let header = self.resize(segments).cast::<u32>();
            self.pass(blocks);
            header.write(wqe::inline_header(bytes.len() as u32));
            (header.add(1).cast::<u8>()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        }
        true
    }

    /// Gives the request that has been begun `segments` of data, not one, and returns their place.
    ///
    /// # Safety
    /// The place is fresh, and a request has been begun.
    #[inline(always)]
    unsafe fn resize(&mut self, segments: u32) -> *mut Words {
        let (low, data_at) = (self.place.block.cast::<u64>(), self.place.data_at);
        let more = Control {
            ds: segments - 1,
            ..Control::default()
        };
        // SAFETY: the block is free.
        unsafe { low.write_volatile(low.read().wrapping_add(more.encode()[0])) };
        low.wrapping_byte_add(data_at).cast()
    }

    /// Moves past a request.
    #[inline(always)]
    fn pass(&mut self, blocks: u32) {
        let (place, start) = (&mut self.place, self.poster.head);
        self.poster.head = start.after(blocks);
        // SAFETY: the slot is within the ledger.
        unsafe { &*place.slot }.record_end(self.poster.head, SignalledFor::Caller);
        place.slot = place.slot.wrapping_add(blocks as usize);
        place.block = place.block.wrapping_byte_add(blocks as usize * BLOCK_BYTES);
        place.control += wqe::control_step(blocks)[0];
    }

    /// What the steps so far have given.
    ///
    /// # Safety
    /// The place is fresh, and a request has been begun.
    pub unsafe fn begun(&self) -> Begun {
        // SAFETY: the block and the slot are free, so only this side writes them.
        let ([control, operands @ ..], id) = unsafe {
            let block = self.place.block.cast::<[Segment; 4]>();
            (block.read(), (*self.place.slot).id.load(Relaxed))
        };
        let control = Control {
            ds: 0,
            ..Control::decode(control.words())
        };
        Begun {
            id,
            control: Segment::new(control.encode()),
            operands,
            operand_count: self.place.data_at / SEGMENT_BYTES - 1,
        }
    }
}
