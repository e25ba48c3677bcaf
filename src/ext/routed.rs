//! Reliable requests that each name their destination, as those of DC and XRC do.

use crate::arch::Segment;
use crate::error::PostError;
use crate::ext::bind::SendInvalidate;
use crate::mlx5::wqe::opcode;
use crate::queue::payload::{Direction, Estimate, Payload, Sink, Source};
use crate::queue::send::batch::Batch;
use crate::queue::send::op::{self, Limits, Message, Op, Operands};
use crate::queue::send::request::Request;
use crate::queue::transport::Transport;
use crate::region::local::Slice;
use crate::region::registration::RemoteKey;
use crate::region::remote::RemoteAddress;

/// A reliable transport whose requests each name their destination. Its QPs only send.
#[diagnostic::on_unimplemented(
    message = "the requests of `{Self}` take no destination this way",
    note = "`to` is for DC and XRC, and a datagram queue has `send_to`"
)]
pub trait Routed: Transport {
    /// Where a request goes.
    type Destination: Route;
}

/// Unnameable outside the crate.
pub trait Route {
    const SEGMENTS: u32;

    /// Whether each READ and atomic must wait for the one before.
    #[inline(always)]
    fn fences_fetches(&self) -> bool {
        false
    }

    /// Yields `SEGMENTS` segments.
    fn encode(&self, put: impl FnMut(Segment));
}

/// Operation `O`, for the destination `R`.
#[derive(Debug)]
pub struct To<'d, R, O>(&'d R, O);

impl<R, O: Copy> Copy for To<'_, R, O> {}

impl<R, O: Copy> Clone for To<'_, R, O> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R: Route, O: Message> Message for To<'_, R, O> {}

impl<R: Route, O: Operands> Operands for To<'_, R, O> {
    const SEGMENTS: u32 = R::SEGMENTS + O::SEGMENTS;
    const DIRECTION: Direction = O::DIRECTION;

    #[inline(always)]
    fn control(&self) -> Segment {
        self.1.control()
    }

    #[inline(always)]
    fn admits(&self, size: Estimate, limits: &Limits) -> bool {
        self.1.admits(size, limits)
    }

    #[inline(always)]
    fn check(&self, bytes: u32, limits: &Limits) -> Result<(), PostError> {
        self.1.check(bytes, limits)
    }

    #[inline(always)]
    fn encode(&self, mut put: impl FnMut(Segment)) {
        self.0.encode(&mut put);
        self.1.encode(put);
    }
}

/// A request whose destination has been chosen, from [`Batch::to`]. Its operations are those of
/// [`Batch`] on RC.
#[must_use = "choose an operation, and push it"]
pub struct Addressed<'b, 'q, T: Routed> {
    batch: &'b mut Batch<'q, T>,
    to: &'b T::Destination,
}

impl<'q, T: Routed> Batch<'q, T> {
    /// Starts a request to `destination`, in place of `mlx5dv_wr_set_dc_addr` or `ibv_wr_set_xrc_srqn`.
    #[doc(alias("mlx5dv_wr_set_dc_addr", "ibv_wr_set_xrc_srqn"))]
    #[inline(always)]
    pub fn to<'b>(&'b mut self, destination: &'b T::Destination) -> Addressed<'b, 'q, T> {
        Addressed {
            batch: self,
            to: destination,
        }
    }
}

type Open<'b, 'q, T, O, P> = Request<'b, 'q, T, To<'b, <T as Routed>::Destination, O>, P>;

impl<'b, 'q, T: Routed> Addressed<'b, 'q, T> {
    #[inline(always)]
    fn start<O: Op, P: Payload>(self, opcode: u8, operands: O, data: P) -> Open<'b, 'q, T, O, P> {
        let request = Request::new(self.batch, opcode, To(self.to, operands), data);
        match O::DIRECTION == Direction::In && self.to.fences_fetches() {
            true => request.fence(),
            false => request,
        }
    }

    /// As [`Batch::send`].
    #[inline(always)]
    pub fn send<P: Source>(self, data: P) -> Open<'b, 'q, T, op::Send, P> {
        self.start(opcode::SEND, op::Send(()), data)
    }

    /// As [`Batch::send_invalidate`].
    #[inline(always)]
    pub fn send_invalidate<P: Source>(
        self,
        data: P,
        key: RemoteKey,
    ) -> Open<'b, 'q, T, SendInvalidate, P> {
        (self.start(opcode::SEND_INVAL, SendInvalidate(()), data)).naming(key)
    }

    /// As [`Batch::write`].
    #[inline(always)]
    pub fn write<P: Source>(self, data: P, to: RemoteAddress) -> Open<'b, 'q, T, op::Write, P> {
        self.start(opcode::RDMA_WRITE, op::Write(to), data)
    }

    /// As [`Batch::read`].
    #[inline(always)]
    pub fn read<P: Sink>(self, buffers: P, from: RemoteAddress) -> Open<'b, 'q, T, op::Read, P> {
        self.start(opcode::RDMA_READ, op::Read(from), buffers)
    }

    /// As [`Batch::fetch_add`].
    #[inline(always)]
    pub fn fetch_add<'r>(
        self,
        result: Slice<'r>,
        target: RemoteAddress,
        addend: u64,
    ) -> Open<'b, 'q, T, op::Atomic, Slice<'r>> {
        let operands = op::Atomic::fetch_add(target, addend);
        self.start(opcode::ATOMIC_FA, operands, result)
    }

    /// As [`Batch::compare_swap`].
    #[inline(always)]
    pub fn compare_swap<'r>(
        self,
        result: Slice<'r>,
        target: RemoteAddress,
        expected: u64,
        new: u64,
    ) -> Open<'b, 'q, T, op::Atomic, Slice<'r>> {
        let operands = op::Atomic::compare_swap(target, expected, new);
        self.start(opcode::ATOMIC_CS, operands, result)
    }
}
