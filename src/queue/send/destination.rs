//! The address of a datagram.

use crate::arch::Segment;
use crate::mlx5::wqe::{ADDRESS_VECTOR_BYTES, av};

/// Where a datagram goes, ready to be copied into requests.
#[derive(Clone, Copy)]
#[doc(alias("ibv_ah", "ah", "remote_qpn", "remote_qkey"))]
pub struct Destination {
    pub(crate) segments: [Segment; 3],
}

impl Destination {
    /// Joins an address handle's vector (`*mlx5dv_ah::av`) with a QP's number and queue key.
    #[inline]
    pub fn new(address_vector: [u8; ADDRESS_VECTOR_BYTES], qp_number: u32, queue_key: u32) -> Self {
        Self::with_key(address_vector, qp_number, av::qkey(queue_key))
    }

    #[inline]
    pub(crate) fn with_key(
        address_vector: [u8; ADDRESS_VECTOR_BYTES],
        number: u32,
        key: u64,
    ) -> Self {
        // SAFETY: both types are 48 bytes of which any pattern is valid.
        let [first, second, third]: [Segment; 3] = unsafe { core::mem::transmute(address_vector) };
        let first = Segment::new(av::complete(first.words(), key, number));
        Self {
            segments: [first, second, third],
        }
    }

    /// Refuses datagrams above the MTU of the peer's port, which would drop them in silence.
    ///
    /// C's struct has no room, so the limit lies in the vector's reserved word after the queue key.
    /// It is inverted there, so that the zeros of [`new`](Self::new) set none.
    #[must_use]
    pub fn with_mtu(mut self, bytes: u32) -> Self {
        let [key, path] = self.segments[0].words();
        self.segments[0] = Segment::new([
            u64::from(!bytes) << av::RESERVED_AT | key & !av::RESERVED,
            path,
        ]);
        self
    }

    #[inline(always)]
    pub(crate) fn mtu(&self) -> u32 {
        !((self.segments[0].words()[0] >> av::RESERVED_AT) as u32)
    }

    /// The address vector as the NIC reads it.
    #[inline(always)]
    pub(crate) fn vector(&self) -> [Segment; 3] {
        let [first, second, third] = self.segments;
        [
            first.and(Segment::new([!av::RESERVED, u64::MAX])),
            second,
            third,
        ]
    }
}
