//! A send queue without its types, for C: a batch there stays open from one call to the next.

use core::borrow::Borrow;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::op::Op;
use super::raw::Reservation;
use super::together::Round;
use super::{Batch, Poster, Request, SendQueue};
use crate::queue::ledger::Position;
use crate::queue::payload::Payload;
use crate::{Doorbell, PostError, RC};

/// Posts to a [`SendQueue`] of any transport and doorbell.
pub(crate) struct Sender {
    poster: NonNull<Poster>,
    doorbell: NonNull<Doorbell>,
    /// Where the last request starts. It matters only while that has not been rung.
    pub(super) last: Position,
    pub(super) reservation: Option<Reservation>,
}

impl Sender {
    /// # Safety
    /// `queue` stays where it is while the result is used, and is not borrowed during its calls.
    /// Whatever else pushes to it also rings.
    pub unsafe fn new<T, D: Borrow<Doorbell>>(queue: NonNull<SendQueue<'_, T, D>>) -> Self {
        let queue = queue.as_ptr();
        // SAFETY: the queue is live, so its fields are not null.
        unsafe {
            Self {
                poster: NonNull::new_unchecked(&raw mut (*queue).poster),
                doorbell: (*queue).doorbell.borrow().into(),
                last: (*queue).poster.head,
                reservation: None,
            }
        }
    }

    #[inline(always)]
    pub(super) fn parts<'q>(&mut self) -> (&'q mut Poster, &'q Doorbell) {
        // SAFETY: by the constructor's contract. No caller keeps them beyond its own call.
        unsafe { (self.poster.as_mut(), self.doorbell.as_ref()) }
    }

    /// Lets `push` add to the open batch, as transport `T`. It does not ring.
    #[inline(always)]
    pub fn push<T, R>(&mut self, push: impl FnOnce(&mut Batch<'_, T>) -> R) -> R {
        let (poster, doorbell) = self.parts();
        let mut batch = ManuallyDrop::new(Batch::new(poster, doorbell));
        // Even a bulk call that is refused may have written free blocks.
        (batch.last, self.reservation) = (self.last, None);
        let result = push(&mut batch);
        self.last = batch.last;
        result
    }

    /// Lets `push` add one request, if it says so, and then rings unless there is `more` to come.
    #[inline(always)]
    pub fn try_post<T>(&mut self, more: bool, push: impl Fn(&mut Batch<'_, T>) -> bool) -> bool {
        let (poster, doorbell) = self.parts();
        // The two pushes stay apart, so that each needs few registers and no stack frame.
        if !more && poster.ledger.published() == poster.head {
            let mut batch = ManuallyDrop::new(Batch::new(poster, doorbell));
            if !push(&mut batch) {
                return false;
            }
            batch.ring_lone();
            return true;
        }
        let mut batch = ManuallyDrop::new(Batch::new(poster, doorbell));
        if !push(&mut batch) {
            return false;
        }
        self.last = batch.last;
        if !more {
            self.ring();
        }
        true
    }

    /// Rings for the open batch, if it holds anything.
    #[inline(always)]
    pub fn ring(&mut self) {
        let (poster, doorbell) = self.parts();
        poster.ring_from(self.last, doorbell);
    }

    /// Rings for each open batch, as [`ring_all`](crate::ring_all) does. A queue may come twice.
    pub fn ring_all<'q>(senders: impl Iterator<Item = &'q Self>) {
        let mut round = Round::new();
        for sender in senders {
            // SAFETY: by the constructor's contract, and nothing pushes until this returns.
            let (poster, doorbell) = unsafe { (sender.poster.as_ref(), sender.doorbell.as_ref()) };
            round.add(poster, doorbell, Some(sender.last));
        }
    }
}

impl<'a, T, D> SendQueue<'a, T, D> {
    /// Forgets the transport. The queue keeps the limits that it was attached with.
    pub(crate) fn into_untyped(self) -> SendQueue<'a, RC, D> {
        SendQueue {
            poster: self.poster,
            doorbell: self.doorbell,
            types: PhantomData,
        }
    }
}

impl<T, O: Op, P: Payload> Request<'_, '_, T, O, P> {
    /// Pushes by the fast path or not at all, so that the caller can hand over by a tail call.
    #[inline(always)]
    pub(crate) fn push_if_usual(self) -> bool {
        self.batch.push_if_usual(self.work)
    }

    /// Pushes by the slow path alone, so that the fast one is not compiled again.
    #[inline(always)]
    pub(crate) fn push_slowly(self) -> Result<(), PostError> {
        let batch = self.batch;
        batch.poster.push_slowly(&mut { self.work })?;
        batch.catch_up(batch.head.position);
        Ok(())
    }
}
