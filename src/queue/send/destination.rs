//! The address of a datagram.

use core::fmt;

use crate::arch::Segment;
use crate::mlx5::wqe::{self, ADDRESS_VECTOR_BYTES};

/// Where a datagram goes, ready to be copied into requests.
#[derive(Clone, Copy)]
pub struct Destination {
    pub(crate) segments: [Segment; 3],
}

impl Destination {
    /// Joins an address handle's vector (`*mlx5dv_ah::av`) with a QP's number and queue key.
    #[inline]
    pub fn new(address_vector: [u8; ADDRESS_VECTOR_BYTES], qp_number: u32, queue_key: u32) -> Self {
        // SAFETY: both types are 48 bytes of which any pattern is valid.
        let [first, second, third]: [Segment; 3] = unsafe { core::mem::transmute(address_vector) };
        let first = Segment::new(wqe::address_datagram(first.words(), qp_number, queue_key));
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
        self.segments[0] = Segment::new([u64::from(!bytes) << 32 | u64::from(key as u32), path]);
        self
    }

    #[inline(always)]
    pub(super) fn mtu(&self) -> u32 {
        !((self.segments[0].words()[0] >> 32) as u32)
    }

    /// The address vector as the NIC reads it.
    #[inline(always)]
    pub(super) fn vector(&self) -> [Segment; 3] {
        let [first, second, third] = self.segments;
        [
            first.and(Segment::new([u32::MAX.into(), u64::MAX])),
            second,
            third,
        ]
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let qp_number = u32::from_be(self.segments[0].words()[1] as u32) & crate::mlx5::MASK_24;
        write!(f, "Destination(QP {qp_number:#x})")
    }
}
