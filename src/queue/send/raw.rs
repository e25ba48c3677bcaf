//! Requests whose segments the caller writes itself, straight into the ring.

use super::erased::Sender;
use crate::PostError;
use crate::arch::Segment;
use crate::mlx5::wqe::{self, Control, flag, opcode};
use crate::queue::ledger::{Audience, Position};

#[derive(Clone, Copy)]
pub(super) struct Reservation {
    start: Position,
    blocks: u32,
}

/// Reserved blocks, which may wrap around the ring's end.
pub(crate) struct Blocks {
    pub first: *mut u8,
    pub before_wrap: u32,
    pub ring_start: *mut u8,
    pub index: u16,
}

pub(crate) enum RawError {
    Post(PostError),
    /// No blocks or segments, or more than the queue or the reservation allows.
    Size,
    NotReserved,
}

impl From<PostError> for RawError {
    fn from(error: PostError) -> Self {
        Self::Post(error)
    }
}

impl Sender {
    /// The most blocks in one reservation.
    pub fn max_blocks(&mut self) -> u32 {
        (self.parts().0.credits.largest_request()).min(wqe::MAX_BLOCKS)
    }

    /// Finds `blocks` free for the next request. Any other push voids the reservation.
    pub fn reserve(&mut self, blocks: u32) -> Result<Blocks, RawError> {
        if !(1..=self.max_blocks()).contains(&blocks) {
            return Err(RawError::Size);
        }
        let (poster, _) = self.parts();
        let (start, wqes) = (poster.head, poster.encoder.wqes);
        match poster.credits.fit(poster.ledger, start, blocks) {
            Err(PostError::NotReady) => {
                crate::arch::rarely();
                poster.with_fence(|poster| poster.credits.fit(poster.ledger, start, blocks))
            }
            fits => fits,
        }?;
        self.reservation = Some(Reservation { start, blocks });
        let first = wqes.block(start.index());
        // SAFETY: the block is free. Cleared, an earlier lap's request cannot be committed again.
        unsafe { first.write(Segment::new([0, 0])) };
        Ok(Blocks {
            first: first.cast(),
            before_wrap: blocks.min(wqes.mask + 1 - (start.index() & wqes.mask)),
            ring_start: wqes.first.cast(),
            index: start.index() as u16,
        })
    }

    /// Pushes the request in the reserved blocks, with the queue's own index and QP number in its
    /// control segment and `flags` added to those there.
    pub fn commit(&mut self, id: u64, flags: u8) -> Result<(), RawError> {
        let (poster, _) = self.parts();
        let (start, encoder) = (poster.head, poster.encoder);
        let reserved = (self.reservation)
            .filter(|reserved| reserved.start == start)
            .ok_or(RawError::NotReserved)?;
        let first = encoder.wqes.block(start.index());
        // SAFETY: the block is in the ring, and reserved.
        let [low, high] = unsafe { first.read() }.words();
        let written = Control::decode([low, high]);
        let blocks = wqe::blocks(written.segments);
        if !(1..=reserved.blocks).contains(&blocks) {
            return Err(RawError::Size);
        }

        let flags = flags | written.flags;
        let fetches = matches!(
            written.opcode,
            opcode::READ | opcode::COMPARE_SWAP | opcode::FETCH_ADD
        );
        let asked = if flags & flag::SIGNAL != 0 {
            Some(Audience::Caller)
        } else {
            (fetches && poster.limits.results_in_cqe).then_some(Audience::Queue)
        };
        let (flags, audience) = poster.admit(blocks, flags, asked)?;

        // `Control` leaves out the opcode modifier, which is the first byte, and the signature and
        // stream, which are the three before the flags.
        let kept = Segment::new([low & 0xff, high & 0xff_ffff]);
        let control = Segment::new(Control { flags, ..written }.encode());
        let index = Segment::new(wqe::control_index(start.index()));
        // SAFETY: as above.
        unsafe { first.write(kept.or(control).or(index).or(encoder.control_qp)) };
        let slot = encoder.ledger.slot(start.index());
        slot.record(id, poster.head, audience);
        if written.opcode == opcode::UMR {
            poster.owe_fence();
        }
        (self.last, self.reservation) = (start, None);
        Ok(())
    }

    /// Voids the reservation, since a reset may bring the same position round again.
    pub fn cancel_reservation(&mut self) {
        self.reservation = None;
    }
}
