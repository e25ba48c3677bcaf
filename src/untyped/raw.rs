//! Requests whose segments the caller writes itself, straight into the ring.

use crate::arch::Segment;
use crate::error::PostError;
use crate::mlx5::wqe::{self, Control, flag, opcode};
use crate::queue::ledger::SignalledFor;
use crate::untyped::c_queue::{CQueue, Reservation};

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

impl CQueue {
    /// The most blocks in one reservation: those that are sure to come free without another signal.
    pub fn max_blocks(&mut self) -> u32 {
        let credits = &self.parts().0.credits;
        (credits.ring_blocks - credits.quiet_blocks).min(wqe::MAX_BLOCKS)
    }

    /// Finds `blocks` free for the next request. Any other push voids the reservation.
    pub fn reserve(&mut self, blocks: u32) -> Result<Blocks, RawError> {
        if !(1..=self.max_blocks()).contains(&blocks) {
            return Err(RawError::Size);
        }
        let (poster, _) = self.parts();
        let (start, wqes) = (poster.head, poster.encoder.wqes);
        match poster.credits.fit(poster.encoder.ledger, start, blocks) {
            Err(PostError::NotReady) => {
                crate::arch::rarely();
                poster.with_fence(|poster| poster.credits.fit(poster.encoder.ledger, start, blocks))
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
        let written = Control::decode(unsafe { first.read() }.words());
        let blocks = wqe::blocks(written.ds);
        if !(1..=reserved.blocks).contains(&blocks) {
            return Err(RawError::Size);
        }

        let flags = flags | written.fm_ce_se;
        let fetches = opcode::fetch_operands(written.opcode).is_some();
        let asked = if flags & flag::CQ_UPDATE != 0 {
            Some(SignalledFor::Caller)
        } else {
            (fetches && poster.limits.results_in_cqe).then_some(SignalledFor::Queue)
        };
        let (flags, signalled_for) = poster.admit(blocks, flags, asked)?;

        let control = Control {
            fm_ce_se: flags,
            ..written
        };
        let ours = Segment::new(control.encode()).or(encoder.cursor(start).control);
        let complete = |theirs: Segment| theirs.and(Segment::new(Control::OTHER_FIELDS)).or(ours);
        // SAFETY: the request has not been rung.
        unsafe { encoder.patch_control(start, complete) };
        let slot = encoder.ledger.slot(start.index());
        slot.record(id, poster.head, signalled_for);
        if written.opcode == opcode::UMR {
            poster.owe_fence();
        }
        self.reservation = None;
        Ok(())
    }

    /// Voids the reservation, since a reset may bring the same position round again.
    pub fn cancel_reservation(&mut self) {
        self.reservation = None;
    }
}
