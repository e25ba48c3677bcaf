//! What a request does, whichever opcode carries it.

use crate::mlx5::wqe;

/// What a request did, or was to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_wc_opcode")]
#[non_exhaustive]
pub enum Operation {
    /// A no-op.
    Nop,
    /// A SEND, with or without an immediate.
    Send,
    /// An RDMA WRITE, with or without an immediate.
    Write,
    /// An RDMA READ.
    Read,
    /// An atomic compare-and-swap.
    CompareSwap,
    /// An atomic fetch-and-add.
    FetchAdd,
    /// A receive. If it succeeded, a peer's SEND filled it.
    Receive,
    /// A receive that a peer's WRITE with immediate consumed. Its buffers are untouched.
    ReceiveWrite,
    /// The binding of a memory window.
    Bind,
    /// The invalidation of a local key.
    Invalidate,
    /// A send-side opcode that ringbell does not post.
    Other,
}

impl Operation {
    #[inline(always)]
    pub(crate) const fn of_wqe(opcode: u8) -> Self {
        use wqe::opcode::*;
        match opcode {
            NOP => Self::Nop,
            SEND | SEND_IMM | SEND_INVAL => Self::Send,
            RDMA_WRITE | RDMA_WRITE_IMM => Self::Write,
            RDMA_READ => Self::Read,
            ATOMIC_CS => Self::CompareSwap,
            ATOMIC_FA => Self::FetchAdd,
            UMR => Self::Bind,
            LOCAL_INVAL => Self::Invalidate,
            _ => Self::Other,
        }
    }

    /// Only its lack of a list tells a UMR that frees a key from one that binds it.
    pub(crate) const fn of_request(control: wqe::Control) -> Self {
        match Self::of_wqe(control.opcode) {
            Self::Bind if control.ds == 1 + super::umr::HEAD_SEGMENTS => Self::Invalidate,
            operation => operation,
        }
    }
}
