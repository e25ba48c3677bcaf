//! The core's queues inside ours, for C handles and the benchmark, which point straight at them.

use core::borrow::Borrow;
use core::ptr::NonNull;

use super::{CompletionQueue, QueuePair, ReceiveQueue, SharedReceiveQueue};
use crate::queue::doorbell::Doorbell;
use crate::queue::send::queue::SendQueue;
use crate::queue::transport::Transport;

/// Holds a queue of the core.
pub trait HasCore {
    /// That queue.
    type Core;
    /// Where it lies.
    const OFFSET: usize;

    /// Makes no reference, so that pointers to both stay usable in turn.
    fn core(owner: NonNull<Self>) -> NonNull<Self::Core> {
        owner.map_addr(|at| at.saturating_add(Self::OFFSET)).cast()
    }
}

impl HasCore for CompletionQueue {
    type Core = crate::queue::cq::queue::CompletionQueue<'static>;
    const OFFSET: usize = core::mem::offset_of!(Self, core);
}

impl HasCore for ReceiveQueue {
    type Core = crate::queue::rq::ReceiveQueue<'static>;
    const OFFSET: usize = core::mem::offset_of!(Self, core);
}

impl HasCore for SharedReceiveQueue {
    type Core = crate::queue::srq::SharedReceiveQueue<'static>;
    const OFFSET: usize = core::mem::offset_of!(Self, core);
}

impl<T: Transport, D: Borrow<Doorbell>> HasCore for QueuePair<T, D> {
    type Core = SendQueue<'static, T, D>;
    const OFFSET: usize = core::mem::offset_of!(Self, core);
}

#[cfg(feature = "capi-all")]
impl HasCore for super::FrameQueue {
    type Core = crate::ext::frames::FrameQueue<'static>;
    const OFFSET: usize = core::mem::offset_of!(Self, core);
}
