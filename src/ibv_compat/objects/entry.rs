//! A CQE that has been copied out of its ring.

use crate::mlx5::cqe::{CQE_BYTES, Cqe, Tail};
use crate::queue::cq::ring::Entries;

/// A copy of a ready CQE.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    bytes: [u8; 2 * CQE_BYTES],
    len: usize,
}

impl Entry {
    /// The one at `index`, if it is ready.
    pub fn at(ring: &Entries, index: u32) -> Option<Self> {
        ring.ready(index)?;
        let (entry, len, mut bytes) = (ring.at(index), ring.stride, [0; _]);
        // SAFETY: the entry is ready and has `len` bytes, and is not handed back during this call.
        bytes[..len].copy_from_slice(unsafe {
            entry.fields();
            entry.bytes(len - CQE_BYTES, len)
        });
        Some(Self { bytes, len })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub fn fields(&self) -> Cqe {
        let fields = &self.bytes()[self.len - CQE_BYTES..];
        // SAFETY: these are as many bytes as a `Cqe` has, and any are valid.
        unsafe { fields.as_ptr().cast::<Cqe>().read_unaligned() }
    }

    /// The same entry with the owner bit of a ring's first lap.
    pub fn on_first_lap(mut self) -> Self {
        self.bytes[self.len - 1] = self.fields().tail.with_owner(0).op_own();
        self
    }

    /// The same entry under another opcode, and with no payload inside.
    pub fn recast(mut self, opcode: u8) -> Self {
        self.bytes[self.len - 1] = Tail::plain(opcode).op_own();
        self
    }
}
