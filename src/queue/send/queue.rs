//! The handle of a send queue.

use core::borrow::Borrow;
use core::marker::PhantomData;

use static_assertions::{assert_impl_all, assert_not_impl_any};

use crate::queue::doorbell::Doorbell;
use crate::queue::send::batch::Batch;
use crate::queue::send::credits::Signalling;
use crate::queue::send::poster::Poster;
use crate::queue::send::ring::AtomicOrder;
use crate::queue::transport::{RC, Transport};
use crate::storage::Storage;

/// The posting side of a QP's send ring, from
/// [`CompletionQueue::attach_send`](crate::CompletionQueue::attach_send).
///
/// `D` is its [`Doorbell`], or a reference to one that several QPs share. A queue that owns its
/// doorbell can move to another thread, and post there while its completion queue is polled.
#[doc(alias = "sq")]
// So that a post touches two of its cache lines.
#[repr(C, align(64))]
pub struct SendQueue<'a, T = RC, D = Doorbell> {
    pub(crate) doorbell: D,
    pub(crate) poster: Poster,
    pub(crate) types: PhantomData<(&'a mut [Storage], T)>,
}

// An odd number of lines, so that those of an array of handles use every cache set.
const _: () = assert!(size_of::<SendQueue<RC, &Doorbell>>() <= 3 * 64);
assert_impl_all!(SendQueue<'static>: Send);
assert_not_impl_any!(SendQueue<'static>: Sync);
assert_not_impl_any!(SendQueue<'static, RC, &'static Doorbell>: Send, Sync);

impl<T: Transport, D: Borrow<Doorbell>> SendQueue<'_, T, D> {
    pub(crate) fn new(poster: Poster, doorbell: D) -> Self {
        Self {
            poster,
            doorbell,
            types: PhantomData,
        }
    }

    /// Starts a run of requests that will share one doorbell, as the list of an `ibv_post_send` does,
    /// or the calls after an `ibv_wr_start`.
    #[doc(alias("ibv_post_send", "post_send", "ibv_wr_start"))]
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_, T> {
        Batch::new(&mut self.poster, self.doorbell.borrow())
    }

    /// Chooses which requests are signalled without being asked, from the next one on.
    pub fn set_signalling(&mut self, signalling: Signalling) {
        self.poster.set_signalling(signalling);
    }

    /// Allows requests, or refuses them with [`NotReady`](crate::PostError::NotReady).
    ///
    /// A queue is ready once attached, and not after a reset. The NIC must not be rung before the
    /// QP is in RTS, and ringbell cannot see the QP's state.
    pub fn set_ready(&mut self, ready: bool) {
        self.poster.set_ready(ready);
    }

    /// The doorbell register.
    pub fn doorbell(&self) -> &Doorbell {
        self.doorbell.borrow()
    }
}

impl<T, D> SendQueue<'_, T, D> {
    /// The QP's number.
    #[doc(alias("qp_num", "qpn"))]
    pub fn qp_number(&self) -> u32 {
        self.poster.qp_number
    }

    /// The most requests outstanding at once.
    pub fn depth(&self) -> u32 {
        self.poster.encoder.ledger.header().depth
    }

    /// Requests that have been pushed and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        (self.poster.head).requests_since(self.poster.encoder.ledger.retired())
    }

    /// The most slices in one request.
    pub fn max_slices(&self) -> u32 {
        self.poster.limits.payload.slices
    }

    /// The most inline bytes in one request.
    pub fn max_inline(&self) -> u32 {
        self.poster.limits.payload.inline
    }

    /// How atomics return their result, or `None` if the queue refuses them.
    pub fn atomics(&self) -> Option<AtomicOrder> {
        self.poster.limits.atomics
    }
}
