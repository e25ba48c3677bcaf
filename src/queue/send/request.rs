//! The options of one send request.

use super::batch::Batch;
use super::encoder::Work;
use super::op::{Message, Op};
use crate::PostError;
use crate::mlx5::wqe::{self, flag};
use crate::queue::payload::Payload;

/// One request of a [`Batch`], with its options still open.
#[must_use = "a request is not posted until it is pushed"]
pub struct Request<'b, 'q, T, O, P> {
    pub(super) batch: &'b mut Batch<'q, T>,
    pub(super) work: Work<O, P>,
}

impl<'b, 'q, T, O: Op, P: Payload> Request<'b, 'q, T, O, P> {
    #[inline(always)]
    pub(super) fn new(batch: &'b mut Batch<'q, T>, opcode: u8, operands: O, payload: P) -> Self {
        Self {
            batch,
            work: Work::new(opcode, operands, payload),
        }
    }

    /// Asks for a completion that carries `id`. It also means that all earlier requests are done.
    #[inline(always)]
    pub fn signal(mut self, id: u64) -> Self {
        self.work.flags |= flag::SIGNAL;
        self.id(id)
    }

    /// Names the request without asking for a completion. The id, 0 by default, is reported if the
    /// request fails or [`Signalling::Every`](crate::Signalling::Every) picks it.
    #[inline(always)]
    pub fn id(mut self, id: u64) -> Self {
        self.work.id = id;
        self
    }

    /// Holds the request until all earlier READs and atomics have their results.
    #[inline(always)]
    pub fn fence(mut self) -> Self {
        self.work.flags |= flag::FENCE;
        self
    }

    /// Marks the message as solicited, which wakes a receiver that waits only for such messages.
    #[inline(always)]
    pub fn solicit(mut self) -> Self {
        self.work.flags |= flag::SOLICIT;
        self
    }

    /// Adds a value for the peer's [`Completion::immediate`](crate::Completion::immediate). It
    /// travels big-endian. A WRITE with one consumes a receive.
    #[inline(always)]
    pub fn immediate(mut self, value: u32) -> Self
    where
        O: Message,
    {
        // Each opcode with an immediate is the plain one with its low bit set.
        const _: () = assert!(wqe::opcode::SEND | 1 == wqe::opcode::SEND_IMMEDIATE);
        const _: () = assert!(wqe::opcode::WRITE | 1 == wqe::opcode::WRITE_IMMEDIATE);
        self.work.opcode |= 1;
        self.work.immediate = value;
        self
    }

    /// Adds to the control segment's flags.
    #[cfg(any(feature = "capi", feature = "ibv-compat"))]
    #[inline(always)]
    pub(crate) fn flags(mut self, flags: u8) -> Self {
        self.work.flags |= flags;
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
