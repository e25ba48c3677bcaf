//! What C's send queue and that of the verbs calls have in common: a batch that outlives a call.

use core::borrow::BorrowMut;
use core::mem::ManuallyDrop;

use crate::queue::doorbell::{Doorbell, Way};
use crate::queue::ledger::Position;
use crate::queue::payload::Payload;
use crate::queue::send::batch::Batch;
use crate::queue::send::op::Op;
use crate::queue::send::poster::Poster;
use crate::queue::send::request::Request;

/// `P` is the poster, or a pointer to it.
#[repr(C)]
pub(crate) struct UntypedQueue<P> {
    pub poster: P,
    /// Where the last request starts. It matters only while that has not been rung.
    pub last: Position,
}

impl<P: BorrowMut<Poster>> UntypedQueue<P> {
    pub fn new(poster: P) -> Self {
        let last = poster.borrow().head;
        Self { poster, last }
    }

    /// Lets `push` add to the open batch, as transport `T`. It does not ring.
    #[inline(always)]
    pub fn push<T, R>(
        &mut self,
        doorbell: &Doorbell,
        push: impl FnOnce(&mut Batch<'_, T>) -> R,
    ) -> R {
        let mut batch = ManuallyDrop::new(Batch::new(self.poster.borrow_mut(), doorbell));
        batch.last = self.last;
        let result = push(&mut batch);
        self.last = batch.last;
        result
    }
}

impl Poster {
    /// Lets `push` add one request when nothing is waiting, and rings if it says that it did.
    /// `SIZED` says that its size is a constant, so that a copy of several blocks is short too.
    #[inline(always)]
    pub(super) fn post_lone<T, const SIZED: bool>(
        &mut self,
        doorbell: &Doorbell,
        push: impl FnOnce(&mut Batch<'_, T>) -> bool,
    ) -> bool {
        let mut batch = ManuallyDrop::new(Batch::new(self, doorbell));
        if !push(&mut batch) {
            return false;
        }
        let lone = [batch.start, batch.start, batch.head.position];
        let is_short = match doorbell.way(lone) {
            Way::CopyBlock => true,
            Way::CopyBlocks(_) => SIZED,
            Way::Plain => false,
        };
        match batch.first {
            Some(first) if is_short => {
                (batch.poster).ring_lone(batch.encoder, doorbell, first, lone[2])
            }
            _ => batch.poster.ring_from_apart(batch.start, doorbell),
        }
        true
    }

    /// Rings for all that is waiting, of which the last request starts at `last`.
    #[inline(always)]
    pub(super) fn ring_from(&self, last: Position, doorbell: &Doorbell) {
        let start = self.ledger.published();
        if start != self.head {
            self.ring(self.encoder, doorbell, [start, last, self.head]);
        }
    }

    /// [`ring_from`](Self::ring_from), for a caller that would rather not have a stack frame.
    #[inline(never)]
    pub(super) fn ring_from_apart(&self, last: Position, doorbell: &Doorbell) {
        self.ring_from(last, doorbell);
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
