//! The send queue behind `ringbell_sq`.

use core::borrow::Borrow;
use core::marker::PhantomData;
use core::ptr::NonNull;

use crate::bulk::ring_all::Round;
use crate::error::PostError;
use crate::queue::doorbell::Doorbell;
use crate::queue::ledger::Position;
use crate::queue::payload::Payload;
use crate::queue::send::batch::Batch;
use crate::queue::send::op::Op;
use crate::queue::send::poster::Poster;
use crate::queue::send::queue::SendQueue;
use crate::queue::send::request::Request;
use crate::queue::transport::RC;

/// Posts to a [`SendQueue`] of any transport and doorbell.
#[repr(C)]
pub(crate) struct CQueue {
    pub(crate) poster: NonNull<Poster>,
    pub(crate) doorbell: NonNull<Doorbell>,
    pub(super) reservation: Option<Reservation>,
}

/// Free blocks that the caller is filling for itself.
#[derive(Clone, Copy)]
pub(super) struct Reservation {
    pub start: Position,
    pub blocks: u32,
}

impl CQueue {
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
                reservation: None,
            }
        }
    }

    #[inline(always)]
    pub(super) fn parts<'q>(&mut self) -> (&'q mut Poster, &'q Doorbell) {
        // SAFETY: the queue stays where it is, and no caller keeps these beyond its own call.
        unsafe { (self.poster.as_mut(), self.doorbell.as_ref()) }
    }

    /// Lets `push` add to the open batch, as transport `T`. It does not ring.
    #[inline(always)]
    pub fn push<T, R>(&mut self, push: impl FnOnce(&mut Batch<'_, T>) -> R) -> R {
        let (poster, doorbell) = self.parts();
        // Even a bulk call that is refused may have written free blocks.
        self.reservation = None;
        poster.push_unrung(doorbell, push)
    }

    /// Lets `push` add one request, if it says so, and then rings unless there is `more` to come.
    #[inline(always)]
    pub fn try_post<T>(&mut self, more: bool, push: impl Fn(&mut Batch<'_, T>) -> bool) -> bool {
        let (poster, doorbell) = self.parts();
        // The two pushes stay apart, so that each needs few registers and no stack frame.
        if !more && poster.encoder.ledger.published() == poster.head {
            return poster.post_lone(doorbell, false, push);
        }
        if !poster.push_unrung(doorbell, push) {
            return false;
        }
        if !more {
            self.ring();
        }
        true
    }

    /// Rings for the open batch, if it holds anything.
    #[inline(always)]
    pub fn ring(&mut self) {
        /// So that the caller needs no stack frame.
        #[inline(never)]
        fn apart(poster: &Poster, doorbell: &Doorbell) {
            poster.ring_waiting(doorbell);
        }
        let (poster, doorbell) = self.parts();
        apart(poster, doorbell);
    }

    /// Rings for each open batch, as [`ring_all`](crate::ring_all) does. A queue may come twice.
    pub fn ring_all<'q>(queues: impl Iterator<Item = &'q Self>) {
        let mut round = Round::new();
        for queue in queues {
            // SAFETY: the queue stays where it is, and nothing pushes until this returns.
            unsafe { round.add(queue.poster.as_ref(), queue.doorbell.as_ref()) };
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
