//! A peer's regions.

use crate::arch::{self, Segment};
use crate::error::PostError;
use crate::mlx5::wqe;
use crate::region::registration::{Access, RemoteKey};

/// A region as its owner describes it to a peer.
///
/// The peer's NIC enforces the true bounds and rights, by failing the connection. This copy lets a
/// mistake be refused here instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteRegion {
    /// The address by which the owner's NIC knows the first byte.
    pub address: u64,
    /// The length in bytes.
    pub len: u64,
    /// The key that grants access.
    pub key: RemoteKey,
    /// The rights it was registered with.
    pub access: Access,
}

impl RemoteRegion {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const BYTES: usize = 24;

    /// The address, length, key and rights, each big-endian.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        bytes[0..8].copy_from_slice(&self.address.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_be_bytes());
        bytes[16..20].copy_from_slice(&self.key.0.to_be_bytes());
        bytes[20..24].copy_from_slice(&self.access.bits().to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        let word = |at: usize| u64::from_be_bytes(core::array::from_fn(|i| bytes[at + i]));
        Self {
            address: word(0),
            len: word(8),
            key: RemoteKey((word(16) >> 32) as u32),
            access: Access::from_bits_truncate(word(16) as u32),
        }
    }

    /// Checks an offset once, for any number of requests.
    #[inline(always)]
    pub fn at(&self, offset: u64) -> Result<RemoteAddress, PostError> {
        let Some(remaining) = self.len.checked_sub(offset) else {
            arch::rarely();
            return Err(PostError::RemoteOutOfBounds);
        };
        let address = self.address.wrapping_add(offset);
        let writable = self.access.contains(Access::REMOTE_WRITE);
        let write_limit = remaining & u64::from(writable).wrapping_neg();
        let segment = Segment::new(wqe::remote_address(address, self.key.0)).opaque();
        // Found again from the segment, so that a WRITE's fast path need not keep it for the slow one.
        let (address, _) = wqe::decode_remote_address(segment.words());
        let remaining = self.len.wrapping_sub(address.wrapping_sub(self.address));
        Ok(RemoteAddress {
            segment,
            write_limit,
            // Saturated without a comparison, which would stay on a fast path that has no use for it.
            remaining: (remaining | (remaining >> 32).wrapping_neg() >> 32) as u32,
            rights: self.access.bits(),
        })
    }
}

/// A checked place in a [`RemoteRegion`], ready to be copied into requests.
#[derive(Clone, Copy)]
#[doc(alias("remote_addr", "raddr"))]
#[repr(C)]
pub struct RemoteAddress {
    pub(crate) segment: Segment,
    /// The bytes that a WRITE may have, so that one comparison checks its bounds and its right.
    pub(crate) write_limit: u64,
    /// The bytes from here to the region's end, or more than any message has.
    pub(crate) remaining: u32,
    rights: u32,
}

impl RemoteAddress {
    #[inline(always)]
    pub(crate) fn allows(&self, right: Access) -> bool {
        self.rights & right.bits() != 0
    }

    /// Says why `len` bytes cannot be accessed with `right`.
    #[inline]
    pub(crate) fn check(&self, right: Access, len: u32) -> Result<(), PostError> {
        // An empty message touches no memory, so the peer does not look at its key.
        if len != 0 && !self.allows(right) {
            return Err(PostError::RemoteAccessDenied);
        }
        if len > self.remaining {
            return Err(PostError::RemoteOutOfBounds);
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn is_word_aligned(&self) -> bool {
        (wqe::decode_remote_address(self.segment.words()).0).is_multiple_of(8)
    }
}
