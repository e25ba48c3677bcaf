//! Send queues.

mod batch;
mod bulk;
mod credits;
#[cfg(feature = "dc")]
pub(crate) mod dc;
mod destination;
mod encoder;
#[cfg(feature = "capi")]
pub(crate) mod erased;
#[cfg(feature = "ethernet")]
pub(crate) mod ethernet;
pub mod op;
mod pages;
mod poster;
#[cfg(feature = "capi")]
pub(crate) mod raw;
mod request;
#[cfg(any(feature = "dc", feature = "xrc"))]
pub(crate) mod routed;
mod series;
#[cfg(feature = "ibv-compat")]
pub(crate) mod stepwise;
mod together;
#[cfg(feature = "ibv-compat")]
pub(crate) mod unchecked;
pub(crate) mod window;
#[cfg(feature = "xrc")]
pub(crate) mod xrc;

use core::borrow::Borrow;
use core::fmt;
use core::marker::PhantomData;

pub use batch::Batch;
pub use bulk::Transfer;
pub use credits::Signalling;
pub use destination::Destination;
pub use pages::{PageImmediate, PageList, Pages};
pub(super) use poster::Poster;
pub use request::Request;
pub use together::ring_all;

use super::doorbell::Doorbell;
use super::ledger::Ledger;
use super::transport::{RC, Transport};
use crate::{Simd, Storage};

/// The byte order in which a device returns the value that an atomic found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOrder {
    /// The CPU's own (`atomic_req_8B_endianness_mode` 1, which verbs reports as `IBV_ATOMIC_HCA`).
    Host,
    /// Big-endian (`atomic_req_8B_endianness_mode` 0).
    BigEndian,
}

impl AtomicOrder {
    /// The value in an atomic's result buffer.
    #[inline]
    pub fn decode(self, result: [u8; 8]) -> u64 {
        match self {
            Self::Host => u64::from_ne_bytes(result),
            Self::BigEndian => u64::from_be_bytes(result),
        }
    }
}

/// A QP's send ring, in plain addresses and sizes.
///
/// Fill it in with `..Default::default()`, so that later fields can be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendRing {
    /// The QP's number.
    pub qp_number: u32,
    /// The ring (`mlx5dv_qp::sq.buf`), aligned to 64 bytes.
    pub buffer: *mut u8,
    /// Its size in 64-byte blocks (`sq.wqe_cnt`): a power of two, at most 32768.
    pub blocks: u32,
    /// The send word of the doorbell record (`&dbrec[1]`).
    pub record: *mut u32,
    /// The most requests outstanding at once (`max_send_wr`).
    pub depth: u32,
    /// The most slices in one request (`max_send_sge`), at least 1.
    pub max_slices: u32,
    /// The most inline bytes in one request (`max_inline_data`).
    pub max_inline: u32,
    /// The port's MTU in bytes. Only datagram queues need it.
    pub mtu: u32,
    /// How atomics return their result, or `None` to refuse them.
    pub atomics: Option<AtomicOrder>,
    /// The NIC may put the results of READs and atomics in their CQEs, as it does for a QP made
    /// with `sq_sig_all`. ringbell then signals each of them, or the result would be lost.
    pub results_in_cqe: bool,
    /// The device has memory windows. Binding them also takes a ring of at least 4 blocks.
    pub windows: bool,
    /// The index of the next block that the NIC expects: 0 on a new QP.
    pub first_index: u32,
    #[doc(hidden)]
    pub _more: crate::more::More,
}

impl SendRing {
    /// The lines of [`Storage`] that a ring of this many blocks needs.
    pub const fn lines(blocks: u32) -> usize {
        Ledger::lines(blocks, false)
    }
}

/// The posting side of a QP's send ring, from
/// [`CompletionQueue::attach_send`](crate::CompletionQueue::attach_send).
///
/// `D` is its [`Doorbell`], or a reference to one that several QPs share. A queue that owns its
/// doorbell can move to another thread, and post there while its completion queue is polled.
pub struct SendQueue<'a, T = RC, D = Doorbell> {
    pub(super) poster: Poster,
    doorbell: D,
    types: PhantomData<(&'a mut [Storage], T)>,
}

impl<T: Transport, D: Borrow<Doorbell>> SendQueue<'_, T, D> {
    pub(super) fn new(poster: Poster, doorbell: D) -> Self {
        Self {
            poster,
            doorbell,
            types: PhantomData,
        }
    }

    /// Starts a run of requests that will share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_, T> {
        Batch::new(&mut self.poster, self.doorbell.borrow())
    }

    /// Says whether every request has been retired, and if not makes sure that they will be.
    ///
    /// Where the last request is unsignalled this posts a no-op, whose completion is not reported.
    /// It never waits, so call it in a loop with the poll:
    ///
    /// ```
    /// # fn finish(queue: &mut ringbell::SendQueue, cq: &mut ringbell::CompletionQueue) {
    /// while !queue.drain() {
    ///     cq.poll(16, |outcome| println!("{outcome:?}"));
    /// }
    /// # }
    /// ```
    pub fn drain(&mut self) -> bool {
        self.poster.drain(self.doorbell.borrow())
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

    /// Makes bulk calls use other instructions, and says whether this CPU has them. They write the
    /// same bytes with each.
    #[must_use = "nothing changes if the CPU lacks them"]
    pub fn set_simd(&mut self, simd: Simd) -> bool {
        if simd.is_available() {
            self.poster.simd = simd;
        }
        self.poster.simd == simd
    }

    /// The instructions that bulk calls use: the best that this CPU has, chosen at attach.
    pub fn simd(&self) -> Simd {
        self.poster.simd
    }

    /// The doorbell register.
    pub fn doorbell(&self) -> &Doorbell {
        self.doorbell.borrow()
    }
}

impl<T, D> SendQueue<'_, T, D> {
    /// The QP's number.
    pub fn qp_number(&self) -> u32 {
        self.poster.qp_number
    }

    /// The most requests outstanding at once.
    pub fn depth(&self) -> u32 {
        self.poster.ledger.header().depth
    }

    /// Requests that have been pushed and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        (self.poster.head).requests_since(self.poster.ledger.retired())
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

    /// Whether it can bind and invalidate memory windows.
    pub fn binds_windows(&self) -> bool {
        self.poster.limits.windows
    }
}

impl<T, D> fmt::Debug for SendQueue<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendQueue")
            .field("qp_number", &self.qp_number())
            .field("depth", &self.depth())
            .field("outstanding", &self.outstanding())
            .finish_non_exhaustive()
    }
}
