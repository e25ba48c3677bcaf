//! Handles in the caller's storage: the handle first, and then the lines that the core borrows.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::boundary::non_null;
use super::result::ringbell_result::{self, *};
use crate::storage::Storage;

/// The alignment of all storage, in bytes. Every storage size is a multiple of it, so both suit
/// `aligned_alloc`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_storage_alignment() -> usize {
    align_of::<Storage>()
}

const fn handle_lines<H>() -> usize {
    Storage::lines_for_bytes(size_of::<H>())
}

/// The bytes for an `H` and `lines` more.
pub(super) const fn size_for<H>(lines: usize) -> usize {
    (handle_lines::<H>() + lines) * size_of::<Storage>()
}

/// The caller's storage as lines.
///
/// # Safety
/// `storage` is null, or has `size` bytes that nothing else uses from now on.
pub(super) unsafe fn lines(
    storage: *mut c_void,
    size: usize,
) -> Result<&'static mut [Storage], ringbell_result> {
    let first = non_null(NonNull::new(storage))?.cast::<Storage>();
    if !first.is_aligned() {
        return Err(RINGBELL_STORAGE_MISALIGNED);
    }
    if size > isize::MAX as usize {
        return Err(RINGBELL_BAD_ARGUMENT);
    }
    // SAFETY: the `size` bytes are ours from now on, and a line may hold anything.
    Ok(unsafe { core::slice::from_raw_parts_mut(first.as_ptr(), size / size_of::<Storage>()) })
}

/// The place for an `H`, and the lines after it.
///
/// # Safety
/// As for [`lines`].
pub(super) unsafe fn split<H>(
    storage: *mut c_void,
    size: usize,
) -> Result<(&'static mut MaybeUninit<H>, &'static mut [Storage]), ringbell_result> {
    const { assert!(align_of::<H>() <= align_of::<Storage>()) };
    // SAFETY: the `size` bytes at `storage` are ours from now on.
    let (handle, rest) = unsafe { lines(storage, size) }?
        .split_at_mut_checked(handle_lines::<H>())
        .ok_or(RINGBELL_STORAGE_TOO_SMALL)?;
    // SAFETY: these lines are aligned and long enough for an `H`.
    Ok((unsafe { &mut *handle.as_mut_ptr().cast() }, rest))
}
