//! The memory that callers lend for bookkeeping.

use core::mem::MaybeUninit;

use crate::error::AttachError;

/// One cache line of bookkeeping memory.
///
/// ringbell allocates nothing: each queue and table borrows a slice of these. The `lines` function
/// beside each constructor says how many, and is `const`, so the slice can be an array:
///
/// ```
/// use ringbell::{SendRing, Storage};
///
/// let storage = [Storage::EMPTY; SendRing::lines(256)];
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct Storage(MaybeUninit<[u8; 64]>);

impl Storage {
    /// A line that holds nothing yet.
    pub const EMPTY: Self = Self(MaybeUninit::uninit());

    pub(crate) const fn lines_for_bytes(bytes: usize) -> usize {
        bytes.div_ceil(size_of::<Self>())
    }

    pub(crate) fn require(storage: &[Self], needed: usize) -> Result<(), AttachError> {
        let given = storage.len();
        if given < needed {
            return Err(AttachError::StorageTooSmall { needed, given });
        }
        Ok(())
    }
}
