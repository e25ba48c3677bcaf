//! A completion queue whose outcomes bring their buffers.

use core::fmt;
use core::sync::atomic::Ordering::SeqCst;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::leftovers::Yard;
use super::pool::Buffer;
use super::ticket::redeem;
use crate::arch::usually;
use crate::clock::Clock;
use crate::ext::arm::Wake;
use crate::queue::cq::outcome::Outcome;
use crate::verbs::{CompletionOptions, CompletionQueue, Device, Error};

/// A [`CompletionQueue`] for [owned](crate::verbs::QueuePairBuilder::owned) QPs. Each outcome comes
/// with the [`Buffer`] of its request, if that had one.
pub struct OwnedCompletionQueue {
    /// Never given out, since any other QP on it could post a ticket.
    pub(super) queue: CompletionQueue,
    pub(super) yard: Arc<Yard>,
}

impl Device {
    /// As [`completion_queue`](Self::completion_queue), for QPs that take [`Buffer`]s.
    pub fn owned_completion_queue(&self, capacity: u32) -> Result<OwnedCompletionQueue, Error> {
        self.owned_completion_queue_with(capacity, &CompletionOptions::default())
    }

    /// As [`completion_queue_with`](Self::completion_queue_with), for QPs that take [`Buffer`]s.
    pub fn owned_completion_queue_with(
        &self,
        capacity: u32,
        options: &CompletionOptions,
    ) -> Result<OwnedCompletionQueue, Error> {
        Ok(OwnedCompletionQueue {
            queue: self.completion_queue_with(capacity, options)?,
            yard: Arc::default(),
        })
    }
}

impl OwnedCompletionQueue {
    /// Passes up to `max` outcomes to `deliver`, and returns how many: see
    /// [`ringbell::CompletionQueue::poll`](crate::CompletionQueue::poll).
    ///
    /// A receive's buffer holds its message, after the [header area](crate::DATAGRAM_HEADER) on UD. It
    /// is empty if the receive failed, or a WRITE with immediate took it. A send's or a READ's keeps its
    /// length.
    #[inline(always)]
    pub fn poll(&mut self, max: usize, mut deliver: impl FnMut(Outcome, Option<Buffer>)) -> usize {
        let mut hidden = 0;
        let taken = self.poll_some(max, &mut hidden, &mut deliver);
        if usually(hidden == 0) {
            return taken;
        }
        self.poll_again(max, taken - hidden, &mut deliver)
    }

    #[inline(always)]
    fn poll_some(
        &mut self,
        max: usize,
        hidden: &mut usize,
        deliver: &mut impl FnMut(Outcome, Option<Buffer>),
    ) -> usize {
        self.queue.poll(
            max,
            #[inline(always)]
            // SAFETY: only owned queues complete here, and each request has one outcome, in order.
            |outcome| match unsafe { redeem(outcome) } {
                Some((outcome, buffer)) => deliver(outcome, buffer),
                None => *hidden += 1,
            },
        )
    }

    /// Makes up for hidden successes, so that fewer than `max` still means an empty queue.
    #[inline(always)]
    fn poll_again(
        &mut self,
        max: usize,
        mut delivered: usize,
        deliver: &mut impl FnMut(Outcome, Option<Buffer>),
    ) -> usize {
        while delivered < max
            && let Some((outcome, buffer)) = self.next_slowly()
        {
            deliver(outcome, buffer);
            delivered += 1;
        }
        delivered
    }

    #[cold]
    #[inline(never)]
    fn next_slowly(&mut self) -> Option<(Outcome, Option<Buffer>)> {
        self.poll_one()
    }

    /// The next outcome, if there is one: see [`CompletionQueue::poll_one`].
    #[inline]
    pub fn poll_one(&mut self) -> Option<(Outcome, Option<Buffer>)> {
        loop {
            // SAFETY: as in `poll_some`.
            if let Some(next) = unsafe { redeem(self.queue.poll_one()?) } {
                return Some(next);
            }
        }
    }

    /// Finishes closing the QPs that have been dropped, and gives `report` what they left: see
    /// [`CompletionQueue::reap`]. Their buffers stay out of their pools until then.
    pub fn reap(&mut self, mut report: impl FnMut(Outcome, Option<Buffer>)) {
        self.queue.reap(|outcome| {
            // SAFETY: as in `poll_some`.
            if let Some((outcome, buffer)) = unsafe { redeem(outcome) } {
                report(outcome, buffer);
            }
        });
        if self.queue.roster.connectors.load(SeqCst) == 0 {
            self.yard.sweep();
        }
    }

    /// See [`CompletionQueue::arm`].
    pub fn arm(&mut self, wake: Wake) -> Result<bool, Error> {
        self.queue.arm(wake)
    }

    /// See [`CompletionQueue::event_fd`].
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        self.queue.event_fd()
    }

    /// See [`CompletionQueue::clock`].
    pub fn clock(&self) -> Result<Clock, Error> {
        self.queue.clock()
    }

    /// Completions that QPs created from now on can reserve.
    pub fn unreserved(&self) -> u32 {
        self.queue.unreserved()
    }

    /// The number by which an [`Event`](crate::verbs::Event) names it.
    pub fn id(&self) -> u32 {
        self.queue.id()
    }
}

impl Drop for OwnedCompletionQueue {
    fn drop(&mut self) {
        // Outcomes that have left their ledgers would otherwise be discarded with their buffers.
        self.reap(|_, _| {});
        let CompletionQueue { core, roster, .. } = &mut self.queue;
        roster.detach_sharers(core);
        while let Some(outcome) = roster.next_outcome() {
            // SAFETY: as in `poll_some`.
            drop(unsafe { redeem(outcome) });
        }
    }
}

impl fmt::Debug for OwnedCompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.queue.fmt(f)
    }
}
