//! Binding and invalidating memory windows, and the fence that the next request then needs.

use crate::arch::Segment;
use crate::error::PostError;
use crate::ext::window::Binding;
use crate::mlx5::cqe;
use crate::mlx5::umr::{self, Change};
use crate::mlx5::wqe::{self, Control, flag, opcode};
use crate::queue::cq::completion::Completion;
use crate::queue::payload::{
    Direction, Estimate, Inline, Payload, PayloadLimits, Size, Source, WindowUse,
};
use crate::queue::send::batch::Batch;
use crate::queue::send::op::{Limits, Operands};
use crate::queue::send::poster::Poster;
use crate::queue::send::queue::SendQueue;
use crate::queue::send::request::Request;
use crate::queue::transport::{BindsWindows, Connected};
use crate::region::registration::RemoteKey;

/// Binds a memory window.
#[derive(Clone, Copy, Debug)]
pub struct Bind(Change);

/// Invalidates a key of this machine.
#[derive(Clone, Copy, Debug)]
pub struct Invalidate(Change);

/// A SEND that invalidates a key of the peer.
#[derive(Clone, Copy, Debug)]
pub struct SendInvalidate(pub(crate) ());

impl<'q, T: BindsWindows> Batch<'q, T> {
    /// `ibv_wr_bind_mw`, or for type 1 `ibv_bind_mw`: opens a range to peers. The next request, in this
    /// batch or a later one, waits for it.
    #[doc(alias("ibv_wr_bind_mw", "ibv_bind_mw", "IBV_WR_BIND_MW"))]
    #[inline(always)]
    pub fn bind<'r>(&mut self, binding: Binding<'r>) -> Request<'_, 'q, T, Bind, Binding<'r>> {
        let operands = Bind(binding.change(self.poster.qp_number));
        Request::new(self, opcode::UMR, operands, binding).naming(binding.old_key)
    }

    /// `ibv_wr_local_inv`: closes a window of [type 2](crate::WindowType::Two) that this QP bound. The
    /// next request, in this batch or a later one, waits for it.
    #[doc(alias("ibv_wr_local_inv", "IBV_WR_LOCAL_INV"))]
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
    /// `ibv_wr_send_inv`: a SEND that also closes the peer's window of
    /// [type 2](crate::WindowType::Two). The peer sees the key in
    /// [`Completion::invalidated`](crate::Completion::invalidated).
    #[doc(alias("ibv_wr_send_inv", "IBV_WR_SEND_WITH_INV"))]
    #[inline(always)]
    pub fn send_invalidate<P: Source>(
        &mut self,
        data: P,
        key: RemoteKey,
    ) -> Request<'_, 'q, T, SendInvalidate, P> {
        Request::new(self, opcode::SEND_INVAL, SendInvalidate(()), data).naming(key)
    }
}

impl<T, O, P> Request<'_, '_, T, O, P> {
    /// Puts a key where a message has its immediate.
    #[inline(always)]
    pub(crate) fn naming(mut self, key: RemoteKey) -> Self {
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
        let segments = u32::from(self.memory.byte_count != 0) * umr::LIST_SEGMENTS;
        Ok(Size { segments, bytes: 0 })
    }

    #[inline(always)]
    fn window(&self) -> Option<WindowUse> {
        Some(WindowUse {
            serial: self.serial,
            rkey: self.key.0,
            memory: self.memory,
        })
    }

    #[inline(always)]
    fn encode(self, put: impl FnMut(Segment)) {
        (umr::list(self.memory).into_iter().map(Segment::new)).for_each(put);
    }
}

impl Poster {
    /// Runs `push` on a ready queue, and gives the first request that it adds any fence that is
    /// owed. `push` does not ring.
    #[inline(always)]
    pub(crate) fn with_fence<R>(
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
            let add_fence = |control: Segment| {
                let asked = Control::decode(control.words()).fm_ce_se;
                Segment::new(wqe::with_fm_ce_se(control.words(), flag::after_umr(asked)))
            };
            // SAFETY: the request at `start` has just been pushed, and not rung.
            unsafe { self.encoder.patch_control(start, add_fence) };
        }
        pushed
    }
}

impl<T, D> SendQueue<'_, T, D> {
    /// Whether it can bind and invalidate memory windows.
    pub fn binds_windows(&self) -> bool {
        self.poster.limits.windows
    }
}

impl Completion {
    /// The key that a received SEND with invalidate revoked.
    #[inline(always)]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        (self.tail.opcode() == cqe::opcode::RESP_SEND_INV)
            .then(|| RemoteKey(u32::from_be_bytes(self.imm_inval_pkey)))
    }
}
