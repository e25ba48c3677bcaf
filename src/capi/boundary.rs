//! Turns C's pointers into references, and Rust's errors into results.
//!
//! Most parameters are `Option<&T>`, which has the layout of a pointer that may be null.

use core::fmt::Display;
use core::mem::MaybeUninit;

use super::result::ringbell_result::{self, *};
use crate::{AttachError, PostError};

/// A place for a call's result, which may hold anything beforehand.
pub(super) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Why a set-up call failed. Making one records its full text for `ringbell_last_error`.
pub(super) struct Refusal(ringbell_result);

impl Refusal {
    pub fn new(result: ringbell_result, text: &dyn Display) -> Self {
        #[cfg(feature = "verbs")]
        last_error::set(text);
        #[cfg(not(feature = "verbs"))]
        let _ = text;
        Self(result)
    }
}

impl From<ringbell_result> for Refusal {
    fn from(result: ringbell_result) -> Self {
        #[cfg(feature = "verbs")]
        last_error::set(&super::result::text_of(result as _).to_string_lossy());
        Self(result)
    }
}

impl From<PostError> for Refusal {
    fn from(error: PostError) -> Self {
        ringbell_result::from(error).into()
    }
}

impl From<AttachError> for Refusal {
    fn from(error: AttachError) -> Self {
        Self::new(error.into(), &error)
    }
}

#[cfg(feature = "verbs")]
impl From<crate::verbs::Error> for Refusal {
    fn from(error: crate::verbs::Error) -> Self {
        Self::new((&error).into(), &error)
    }
}

/// Runs the body of a datapath call.
#[inline(always)]
pub(super) fn call(body: impl FnOnce() -> Result<(), ringbell_result>) -> ringbell_result {
    body().err().unwrap_or(RINGBELL_OK)
}

/// Runs the body of a set-up call.
pub(super) fn set_up(body: impl FnOnce() -> Result<(), Refusal>) -> ringbell_result {
    call(|| body().map_err(|refusal| refusal.0))
}

/// Refuses a null pointer.
#[inline(always)]
pub(super) fn given<T>(pointer: Option<T>) -> Result<T, ringbell_result> {
    pointer.ok_or_else(|| {
        crate::arch::rarely();
        RINGBELL_NULL_POINTER
    })
}

/// A C array, which may be null only if it is empty.
///
/// # Safety
/// `first` is null, or points to `count` values that do not change during `'a`.
#[inline(always)]
pub(super) unsafe fn array<'a, T>(
    first: *const T,
    count: usize,
) -> Result<&'a [T], ringbell_result> {
    if first.is_null() {
        return given((count == 0).then_some(&[]));
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(RINGBELL_BAD_ARGUMENT);
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { core::slice::from_raw_parts(first, count) })
}

#[cfg(feature = "verbs")]
mod last_error {
    use core::cell::RefCell;
    use core::ffi::c_char;
    use core::fmt::Display;
    use std::io::Write;

    const BYTES: usize = 512;

    std::thread_local! {
        // No destructor, so the library can be unloaded.
        static TEXT: RefCell<[u8; BYTES]> = const { RefCell::new([0; BYTES]) };
    }

    pub fn set(text: &dyn Display) {
        TEXT.with_borrow_mut(|bytes| {
            bytes.fill(0);
            let _cut_short = write!(&mut bytes[..BYTES - 1], "{text}");
        });
    }

    /// The full cause of this thread's last failed set-up call, with the names and numbers that
    /// `ringbell_strerror` cannot know. Calls that slice, post or poll do not set it.
    ///
    /// Never null. The next such failure on this thread overwrites it.
    #[unsafe(no_mangle)]
    pub extern "C" fn ringbell_last_error() -> *const c_char {
        TEXT.with(|bytes| bytes.as_ptr().cast_const().cast())
    }
}
