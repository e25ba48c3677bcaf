//! What C's send queue and that of the verbs calls have in common: a batch that outlives a call.

use core::mem::ManuallyDrop;

use crate::queue::doorbell::{Doorbell, Way};
use crate::queue::ledger::Position;
use crate::queue::payload::Payload;
use crate::queue::send::batch::Batch;
use crate::queue::send::op::Op;
use crate::queue::send::poster::Poster;
use crate::queue::send::request::Request;

impl Poster {
    /// Lets `push` add to the open batch, as transport `T`. It does not ring.
    #[inline(always)]
    pub(super) fn push_unrung<T, R>(
        &mut self,
        doorbell: &Doorbell,
        push: impl FnOnce(&mut Batch<'_, T>) -> R,
    ) -> R {
        push(&mut ManuallyDrop::new(Batch::new(self, doorbell)))
    }

    /// Lets `push` add one request when nothing is waiting, and rings if it says that it did.
    /// `is_sized` says that its size is a constant, so that a copy of several blocks is short too.
    #[inline(always)]
    pub(super) fn post_lone<T>(
        &mut self,
        doorbell: &Doorbell,
        is_sized: bool,
        push: impl FnOnce(&mut Batch<'_, T>) -> bool,
    ) -> bool {
        let mut batch = ManuallyDrop::new(Batch::new(self, doorbell));
        if !push(&mut batch) {
            return false;
        }
        let lone = [batch.start, batch.start, batch.head.position];
        let is_short = match doorbell.way(lone) {
            Way::CopyBlock => true,
            Way::CopyBlocks(_) => is_sized,
            Way::Plain => false,
        };
        match batch.first {
            Some(first) if is_short => {
                (batch.poster).ring_lone(batch.encoder, doorbell, first, [lone[0], lone[2]])
            }
            _ => batch.poster.ring_lone_apart(doorbell, batch.start),
        }
        true
    }

    #[inline(never)]
    fn ring_lone_apart(&self, doorbell: &Doorbell, start: Position) {
        self.ring(self.encoder, doorbell, [start, start, self.head]);
    }
}

impl<T, O: Op, P: Payload> Request<'_, '_, T, O, P> {
    /// Adds to the control segment's flags.
    #[inline(always)]
    pub(crate) fn flags(mut self, flags: u8) -> Self {
        self.work.flags |= flags;
        self
    }
}
