//! The builder of each operation, and the options of one request.

use crate::error::PostError;
use crate::mlx5::wqe::{flag, opcode};
use crate::queue::payload::{Inline, Payload, Sink, Source};
use crate::queue::send::batch::Batch;
use crate::queue::send::destination::Destination;
use crate::queue::send::encoder::Work;
use crate::queue::send::op::{self, Message, Op};
use crate::queue::transport::{Connected, RC, UD};
use crate::region::local::Slice;
use crate::region::remote::RemoteAddress;

impl<'q, T> Batch<'q, T> {
    /// A request that does nothing. Signalled, it reports that all before it have completed.
    /// Verbs has no such call.
    #[doc(alias = "MLX5_OPCODE_NOP")]
    #[inline(always)]
    pub fn nop(&mut self) -> Request<'_, 'q, T, op::Nop, Inline<'static>> {
        Request::new(self, opcode::NOP, op::Nop(()), Inline(&[]))
    }
}

impl<'q, T: Connected> Batch<'q, T> {
    /// `ibv_wr_send`: a SEND, which fills the peer's next receive.
    #[doc(alias("ibv_wr_send", "IBV_WR_SEND"))]
    #[inline(always)]
    pub fn send<P: Source>(&mut self, data: P) -> Request<'_, 'q, T, op::Send, P> {
        Request::new(self, opcode::SEND, op::Send(()), data)
    }

    /// `ibv_wr_rdma_write`: a WRITE of `data` into the peer's memory.
    #[doc(alias("ibv_wr_rdma_write", "IBV_WR_RDMA_WRITE"))]
    #[inline(always)]
    pub fn write<P: Source>(
        &mut self,
        data: P,
        to: RemoteAddress,
    ) -> Request<'_, 'q, T, op::Write, P> {
        Request::new(self, opcode::RDMA_WRITE, op::Write(to), data)
    }
}

impl<'q> Batch<'q, RC> {
    /// `ibv_wr_rdma_read`: a READ of the peer's memory that fills `buffers`.
    ///
    /// A later request that sends those bytes needs [`fence`](Request::fence).
    #[doc(alias("ibv_wr_rdma_read", "IBV_WR_RDMA_READ"))]
    #[inline(always)]
    pub fn read<P: Sink>(
        &mut self,
        buffers: P,
        from: RemoteAddress,
    ) -> Request<'_, 'q, RC, op::Read, P> {
        Request::new(self, opcode::RDMA_READ, op::Read(from), buffers)
    }

    /// `ibv_wr_atomic_fetch_add`: adds to the peer's 8-byte word.
    ///
    /// `result` gets the old value: see [`AtomicOrder::decode`](crate::AtomicOrder::decode).
    #[doc(alias("ibv_wr_atomic_fetch_add", "IBV_WR_ATOMIC_FETCH_AND_ADD"))]
    #[inline(always)]
    pub fn fetch_add<'r>(
        &mut self,
        result: Slice<'r>,
        target: RemoteAddress,
        addend: u64,
    ) -> Request<'_, 'q, RC, op::Atomic, Slice<'r>> {
        let operands = op::Atomic::fetch_add(target, addend);
        Request::new(self, opcode::ATOMIC_FA, operands, result)
    }

    /// `ibv_wr_atomic_cmp_swp`: sets the peer's 8-byte word to `new` if it equals `expected`.
    ///
    /// `result` gets the old value: see [`AtomicOrder::decode`](crate::AtomicOrder::decode).
    #[doc(alias("ibv_wr_atomic_cmp_swp", "IBV_WR_ATOMIC_CMP_AND_SWP"))]
    #[inline(always)]
    pub fn compare_swap<'r>(
        &mut self,
        result: Slice<'r>,
        target: RemoteAddress,
        expected: u64,
        new: u64,
    ) -> Request<'_, 'q, RC, op::Atomic, Slice<'r>> {
        let operands = op::Atomic::compare_swap(target, expected, new);
        Request::new(self, opcode::ATOMIC_CS, operands, result)
    }
}

impl<'q> Batch<'q, UD> {
    /// `ibv_wr_send` with `ibv_wr_set_ud_addr`: a datagram, which fills the destination's next receive
    /// after a 40-byte header area.
    #[doc(alias = "ibv_wr_set_ud_addr")]
    #[inline(always)]
    pub fn send_to<'d, P: Source>(
        &mut self,
        data: P,
        to: &'d Destination,
    ) -> Request<'_, 'q, UD, op::SendTo<'d>, P> {
        Request::new(self, opcode::SEND, op::SendTo(to), data)
    }
}

/// One request of a [`Batch`], with its options still open: an `ibv_send_wr`.
#[doc(alias("ibv_send_wr", "wr"))]
#[must_use = "a request is not posted until it is pushed"]
pub struct Request<'b, 'q, T, O, P> {
    pub(crate) batch: &'b mut Batch<'q, T>,
    pub(crate) work: Work<O, P>,
}

impl<'b, 'q, T, O: Op, P: Payload> Request<'b, 'q, T, O, P> {
    #[inline(always)]
    pub(crate) fn new(batch: &'b mut Batch<'q, T>, opcode: u8, operands: O, payload: P) -> Self {
        Self {
            batch,
            work: Work::new(opcode, operands, payload),
        }
    }

    /// Asks for a completion that carries `id`. It also means that all earlier requests are done.
    #[doc(alias = "IBV_SEND_SIGNALED")]
    #[inline(always)]
    pub fn signal(mut self, id: u64) -> Self {
        self.work.flags |= flag::CQ_UPDATE;
        self.id(id)
    }

    /// Names the request without asking for a completion. The id, 0 by default, is reported if the
    /// request fails or [`Signalling::Every`](crate::Signalling::Every) picks it.
    #[doc(alias = "wr_id")]
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.work.id = id;
        self
    }

    /// Holds the request until all earlier READs and atomics have their results.
    #[doc(alias = "IBV_SEND_FENCE")]
    #[inline(always)]
    pub fn fence(mut self) -> Self {
        self.work.flags |= flag::FENCE;
        self
    }

    /// Marks the message as solicited, which wakes a receiver that waits only for such messages.
    #[doc(alias = "IBV_SEND_SOLICITED")]
    #[inline(always)]
    pub fn solicit(mut self) -> Self {
        self.work.flags |= flag::SOLICITED;
        self
    }

    /// Adds a value for the peer's [`Completion::immediate`](crate::Completion::immediate). It
    /// travels big-endian. A WRITE with one consumes a receive.
    #[doc(alias(
        "imm_data",
        "IBV_WR_SEND_WITH_IMM",
        "IBV_WR_RDMA_WRITE_WITH_IMM",
        "ibv_wr_send_imm",
        "ibv_wr_rdma_write_imm"
    ))]
    #[inline(always)]
    pub fn immediate(mut self, value: u32) -> Self
    where
        O: Message,
    {
        self.work.opcode |= opcode::WITH_IMM;
        self.work.immediate = value;
        self
    }

    /// Writes the request into the ring. If it is refused, nothing has changed.
    ///
    /// Inline data has been copied on return. Slices are read or filled by the NIC at any time
    /// until this request or a later one completes.
    #[inline(always)]
    pub fn push(self) -> Result<(), PostError> {
        self.batch.push(self.work)
    }
}
