//! Slices of memory that a layer holds by its registration alone.

use crate::arch;
use crate::error::PostError;
use crate::mlx5::wqe::MAX_MESSAGE;
use crate::region::local::Slice;
use crate::region::registration::Registration;

impl Registration {
    /// A range that the caller has found to be in bounds.
    #[inline(always)]
    pub(crate) fn slice(&self, offset: u64, len: u64) -> Result<Slice<'_>, PostError> {
        if len > MAX_MESSAGE.into() {
            arch::rarely();
            return Err(PostError::MessageTooLong);
        }
        Ok(self.short_slice(offset, len))
    }
}
