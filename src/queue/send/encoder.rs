//! Writes one request into the send ring, whatever the transport.

use crate::arch::{self, Segment};
use crate::mlx5::wqe::{self, Control, flag};
use crate::queue::ledger::{Ledger, Position, SignalledFor, Slot, Wqes};
use crate::queue::payload::{Direction, Payload};
use crate::queue::send::op::{Limits, Operands};

/// One request, as the builder leaves it.
#[derive(Clone, Copy)]
pub(crate) struct Work<O, P> {
    pub operands: O,
    pub payload: P,
    pub opcode: u8,
    pub flags: u8,
    pub immediate: u32,
    pub id: u64,
}

impl<O: Operands, P: Payload> Work<O, P> {
    #[inline(always)]
    pub fn new(opcode: u8, operands: O, payload: P) -> Self {
        Self {
            operands,
            payload,
            opcode,
            flags: 0,
            immediate: 0,
            id: 0,
        }
    }

    #[inline(always)]
    pub fn blocks(payload_segments: u32) -> u32 {
        wqe::blocks(1 + O::SEGMENTS + payload_segments)
    }

    /// Whether the NIC may want to put the result in a CQE that nobody has asked for.
    #[inline(always)]
    pub fn needs_unasked_cqe(&self, limits: &Limits) -> bool {
        O::DIRECTION == Direction::In && self.flags & flag::CQ_UPDATE == 0 && limits.results_in_cqe
    }
}

/// A place in the ring, in each form that writing there needs.
///
/// Within a [run](Encoder::run_to_wrap), each form moves on by one addition.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    pub position: Position,
    /// The slot's offset in bytes. The block's is a multiple of it, which addressing gets for free.
    offset: usize,
    /// The QP and the index, as the control segment has them.
    pub control: Segment,
}

/// Whether a request may pass the end of the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wrap {
    Never,
    Maybe,
}

/// The fixed facts that writing a WQE needs. A batch copies them, to keep them in registers.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Encoder {
    pub wqes: Wqes,
    pub ledger: Ledger,
    /// The QP's part of a control segment's first word.
    pub control_qp: u64,
}

impl Encoder {
    #[inline(always)]
    pub fn cursor(self, position: Position) -> Cursor {
        let index = position.index();
        Cursor {
            position,
            offset: arch::opaque_number((index & self.wqes.mask) as usize * size_of::<Slot>()),
            control: Segment::new([self.control_qp | wqe::control_index(index)[0], 0]),
        }
    }

    /// The blocks from `position` until the ring wraps or the index's low byte does.
    ///
    /// At index 0x1fd that is 3: from 0x200 on, adding to the big-endian index would need a carry.
    #[inline(always)]
    pub fn run_to_wrap(self, position: Position) -> u32 {
        (!position.index() & self.wqes.mask & 0xff) + 1
    }

    #[inline(always)]
    pub fn block(self, at: Cursor) -> *mut Segment {
        let scale = wqe::BLOCK_BYTES / size_of::<Slot>();
        self.wqes.first.wrapping_byte_add(at.offset * scale)
    }

    #[inline(always)]
    pub fn slot(self, at: Cursor) -> *mut Slot {
        self.ledger.slot_at(at.offset)
    }

    #[inline(always)]
    pub fn slot_of(&self, index: u32) -> &Slot {
        // SAFETY: the mask is the ledger's own.
        unsafe { self.ledger.slot_masked(index, self.wqes.mask) }
    }

    /// Writes `work` and its slot, and returns the place after it. If that is the end of the run,
    /// only its position is true.
    ///
    /// # Safety
    /// The cursor is true, the blocks that the request takes are free and wrap only as `wrap`
    /// allows, and `payload_segments` is the payload's true count.
    #[inline(always)]
    pub unsafe fn write<O: Operands, P: Payload>(
        self,
        at: Cursor,
        wrap: Wrap,
        work: Work<O, P>,
        payload_segments: u32,
        signalled_for: SignalledFor,
    ) -> Cursor {
        let blocks = Work::<O, P>::blocks(payload_segments);
        // SAFETY: a true cursor is within the ring, and so within its ledger.
        unsafe { &*self.slot(at) }.record(work.id, at.position.after(blocks), signalled_for);

        let control = Control {
            opcode: work.opcode,
            ds: 1 + O::SEGMENTS + payload_segments,
            fm_ce_se: work.flags,
            imm: work.immediate,
        };
        let store = |nth: usize, segment: Segment| {
            let place = match wrap {
                Wrap::Never => self.block(at).wrapping_add(nth),
                Wrap::Maybe => self.wqes.segment(at.position.index(), nth as u32),
            };
            // SAFETY: the place is in a block that the caller found free.
            unsafe { place.write(segment) };
        };
        // Each segment is opaque, so that it is stored whole, or reading it back for BlueFlame would stall.
        // The request's own part is added and taken away again, which with SSE2 needs no copy.
        let own = work.operands.control().or(Segment::new(control.encode()));
        let whole = at.control.add(own).opaque();
        store(0, whole);
        let mut written = 0;
        let mut put = core::convert::identity(
            #[inline(always)]
            |segment: Segment| {
                written += 1;
                store(written, segment.opaque());
            },
        );
        work.operands.encode(&mut put);
        if payload_segments != 0 {
            work.payload.encode(&mut put);
        }
        Cursor {
            position: at.position.after(blocks),
            offset: at.offset + blocks as usize * size_of::<Slot>(),
            control: whole.add(Segment::new(wqe::control_step(blocks)).sub(own)),
        }
    }

    #[inline(always)]
    pub fn read_block(self, index: u32) -> [Segment; 4] {
        // SAFETY: the address is masked into the ring, which only the poster writes.
        unsafe { self.wqes.block(index).cast::<[Segment; 4]>().read() }
    }
}
