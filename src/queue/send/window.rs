//! Binding and invalidating memory windows, and the fence that the next request then needs.
//!
//! While a fence is owed the queue's credits say "not ready". So no fast path tests for it, and a
//! path that did not supply it would be refused.

use super::batch::Batch;
use super::op::{Limits, Operands};
use super::poster::Poster;
use super::request::Request;
use crate::arch::Segment;
use crate::mlx5::umr::{self, Change};
use crate::mlx5::wqe::{Control, flag, opcode};
use crate::queue::ledger::{Ledger, Position};
use crate::queue::payload::{Direction, Estimate, Payload, PayloadLimits, Size};
use crate::{Binding, BindsWindows, Connected, Inline, PostError, RemoteKey, Source};

/// Binds a memory window.
#[derive(Clone, Copy, Debug)]
pub struct Bind(Change);

/// Invalidates a key of this machine.
#[derive(Clone, Copy, Debug)]
pub struct Invalidate(Change);

/// A SEND that invalidates a key of the peer.
#[derive(Clone, Copy, Debug)]
pub struct SendInvalidate(pub(super) ());

impl<'q, T: BindsWindows> Batch<'q, T> {
    /// Opens a range to peers. The next request, in this batch or a later one, waits for it.
    #[inline(always)]
    pub fn bind<'r>(&mut self, binding: Binding<'r>) -> Request<'_, 'q, T, Bind, Binding<'r>> {
        let operands = Bind(binding.change(self.poster.qp_number));
        Request::new(self, opcode::UMR, operands, binding).naming(binding.old_key)
    }

    /// Closes a window of [type 2](crate::WindowType::Two) that this QP bound. The next request, in
    /// this batch or a later one, waits for it.
    #[inline(always)]
    pub fn invalidate(
        &mut self,
        key: RemoteKey,
    ) -> Request<'_, 'q, T, Invalidate, Inline<'static>> {
        let operands = Invalidate(Change {
            key_byte: 0,
            owner: Some(self.poster.qp_number),
            start: 0,
            len: 0,
            rights: 0,
        });
        Request::new(self, opcode::UMR, operands, Inline(&[])).naming(key)
    }
}

impl<'q, T: Connected> Batch<'q, T> {
    /// A SEND that also closes the peer's window of [type 2](crate::WindowType::Two). The peer sees
    /// the key in [`Completion::invalidated`](crate::Completion::invalidated).
    #[inline(always)]
    pub fn send_invalidate<P: Source>(
        &mut self,
        data: P,
        key: RemoteKey,
    ) -> Request<'_, 'q, T, SendInvalidate, P> {
        Request::new(self, opcode::SEND_INVALIDATE, SendInvalidate(()), data).naming(key)
    }
}

impl<T, O, P> Request<'_, '_, T, O, P> {
    /// Puts a key where a message has its immediate.
    #[inline(always)]
    pub(super) fn naming(mut self, key: RemoteKey) -> Self {
        self.work.immediate = key.0;
        self
    }
}

macro_rules! changes_key {
    ($operation:ident, invalidates: $invalidates:literal) => {
        impl Operands for $operation {
            const SEGMENTS: u32 = umr::HEAD_SEGMENTS;
            const CHANGES_KEY: bool = true;
            const INVALIDATES: bool = $invalidates;

            /// Only the slow path notes that a fence is owed.
            #[inline(always)]
            fn admits(&self, _: Estimate, _: &Limits) -> bool {
                false
            }

            #[inline(always)]
            fn check(&self, _: u32, limits: &Limits) -> Result<(), PostError> {
                (limits.windows.then_some(())).ok_or(PostError::WindowsUnsupported)
            }

            #[inline(always)]
            fn encode(&self, put: impl FnMut(Segment)) {
                self.0.encode().into_iter().map(Segment::new).for_each(put);
            }
        }
    };
}

changes_key!(Bind, invalidates: false);
changes_key!(Invalidate, invalidates: true);

impl Operands for SendInvalidate {
    const SEGMENTS: u32 = 0;

    #[inline(always)]
    fn encode(&self, _: impl FnMut(Segment)) {}
}

/// The list of a bind, which has none if it closes the window.
impl Payload for Binding<'_> {
    #[inline(always)]
    fn measure(self, _: Direction, _: &PayloadLimits) -> Result<Size, PostError> {
        let segments = u32::from(self.memory.len != 0) * umr::LIST_SEGMENTS;
        Ok(Size { segments, bytes: 0 })
    }

    #[inline(always)]
    fn as_binding(&self) -> Option<&Binding<'_>> {
        Some(self)
    }

    #[inline(always)]
    fn encode(self, put: impl FnMut(Segment)) {
        (umr::list(self.memory).into_iter().map(Segment::new)).for_each(put);
    }
}

/// The layer that allocates windows, and knows which still exist.
pub(crate) trait Warden {
    /// Runs `push`, unless the binding's window has gone.
    fn post(
        &self,
        binding: &Binding<'_>,
        push: &mut dyn FnMut() -> Result<Posted, PostError>,
    ) -> Result<(), PostError>;
}

/// The end of a request in its queue.
#[cfg_attr(not(feature = "verbs"), expect(dead_code))]
pub(crate) struct Posted(pub(super) Ledger, pub(super) Position);

#[cfg(feature = "verbs")]
impl Posted {
    /// # Safety
    /// The queue's storage is live.
    pub unsafe fn is_outstanding(&self) -> bool {
        (1..=self.0.header().depth).contains(&self.1.requests_since(self.0.retired()))
    }
}

#[cfg(feature = "verbs")]
impl<T, D> crate::SendQueue<'_, T, D> {
    /// # Safety
    /// `warden` outlives this queue, and may be used on whichever thread has it.
    pub(crate) unsafe fn set_warden(&mut self, warden: &(dyn Warden + 'static)) {
        self.poster.warden = Some(warden.into());
    }
}

impl Poster {
    /// Holds back every request until [`admit`](Self::admit) or [`with_fence`](Self::with_fence)
    /// gives one the fence.
    #[inline]
    pub(super) fn owe_fence(&mut self) {
        self.fence_owed = true;
        self.set_ready(self.ready);
    }

    /// Runs `push` on a ready queue, and gives the first request that it adds any fence that is
    /// owed. `push` does not ring.
    #[inline(always)]
    pub(super) fn with_fence<R>(
        &mut self,
        push: impl FnOnce(&mut Self) -> Result<R, PostError>,
    ) -> Result<R, PostError> {
        if !self.ready {
            return Err(PostError::NotReady);
        }
        let (start, owed) = (self.head, self.fence_owed);
        (self.fence_owed, self.credits.ready) = (false, true);
        let pushed = push(self);
        if owed && self.head == start {
            self.owe_fence();
        } else if owed {
            // SAFETY: the request at `start` has just been pushed, and not rung.
            unsafe { add_fence(self.encoder.wqes.block(start.index())) };
        }
        pushed
    }
}

/// # Safety
/// `control` is a request's control segment, and the NIC does not know of it yet.
unsafe fn add_fence(control: *mut Segment) {
    // SAFETY: passed on to the caller.
    let [low, high] = unsafe { control.read() }.words();
    let flags = Control::decode([low, high]).flags;
    let [_, change] = Control {
        flags: flags ^ flag::after_umr(flags),
        ..Control::default()
    }
    .encode();
    // SAFETY: likewise.
    unsafe { control.write(Segment::new([low, high ^ change])) };
}
