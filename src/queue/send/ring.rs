//! The description of a send ring.

use crate::queue::ledger::Ledger;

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
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl SendRing {
    /// The lines of [`Storage`](crate::Storage) that a ring of this many blocks needs.
    pub const fn lines(blocks: u32) -> usize {
        Ledger::lines(blocks, false)
    }
}
