//! Turns C's pointers into references, and Rust's errors into results.
//!
//! Most parameters are `Option<&T>`, which has the layout of a pointer that may be null. A place
//! for a result is an `Option<&mut MaybeUninit<T>>`.

use core::fmt::Display;
use core::mem::MaybeUninit;

use super::result::ringbell_result::{self, *};
use crate::error::{AttachError, PostError};

/// Why a set-up call failed. Making one records its full text for `ringbell_last_error`.
pub(super) struct Refusal(ringbell_result);

impl Refusal {
    pub fn new(result: ringbell_result, text: &dyn Display) -> Self {
        #[cfg(feature = "capi-all")]
        last_error::set(text);
        #[cfg(not(feature = "capi-all"))]
        let _ = text;
        Self(result)
    }
}

impl From<ringbell_result> for Refusal {
    fn from(result: ringbell_result) -> Self {
        #[cfg(feature = "capi-all")]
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

#[cfg(feature = "capi-all")]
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
pub(super) fn non_null<T>(pointer: Option<T>) -> Result<T, ringbell_result> {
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
        return non_null((count == 0).then_some(&[]));
    }
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(RINGBELL_BAD_ARGUMENT);
    }
    // SAFETY: `first` is not null, and has `count` elements that outlive the result.
    Ok(unsafe { core::slice::from_raw_parts(first, count) })
}

/// A struct that starts with its own size as a `usize`, so that later versions can add fields.
///
/// # Safety
/// It has no padding, and any bytes are a valid value. Zero in a new field means what came before.
pub(super) unsafe trait Growable: Copy {
    /// Its size in the first release that had it. It never changes.
    const FIRST_SIZE: usize;
}

/// # Safety
/// `theirs` is null or readable.
pub(super) unsafe fn stated_size<T: Growable>(theirs: *const T) -> Result<usize, ringbell_result> {
    const IMPLAUSIBLE: usize = 4096;
    // SAFETY: the struct starts with its size.
    let size = *non_null(unsafe { theirs.cast::<usize>().as_ref() })?;
    ((T::FIRST_SIZE..IMPLAUSIBLE).contains(&size).then_some(size)).ok_or(RINGBELL_BAD_SIZE)
}

/// Copies the caller's version of a struct. Fields that it lacks are 0, and so must any be that
/// only it has.
///
/// # Safety
/// `theirs` is null, or has as many bytes as it says.
#[inline]
pub(super) unsafe fn read_sized<T: Growable>(theirs: *const T) -> Result<T, ringbell_result> {
    // SAFETY: `theirs` has `size` bytes, and any bytes make a `T`.
    unsafe {
        let size = stated_size(theirs)?;
        let bytes = core::slice::from_raw_parts(theirs.cast::<u8>(), size);
        let Some(newer) = bytes.get(size_of::<T>()..) else {
            let mut ours = MaybeUninit::<T>::zeroed();
            (ours.as_mut_ptr().cast::<u8>()).copy_from_nonoverlapping(bytes.as_ptr(), size);
            return Ok(ours.assume_init());
        };
        if newer.iter().any(|&byte| byte != 0) {
            return Err(RINGBELL_BAD_SIZE);
        }
        Ok(theirs.read())
    }
}

/// As [`read_sized`], where null stands for all zeros.
///
/// # Safety
/// As for [`read_sized`].
#[cfg(feature = "capi-all")]
pub(super) unsafe fn read_options<T: Growable>(theirs: *const T) -> Result<T, ringbell_result> {
    // SAFETY: zeros make a `T`, and `theirs` is null or as long as its `size` says.
    unsafe {
        if theirs.is_null() {
            return Ok(core::mem::zeroed());
        }
        read_sized(theirs)
    }
}

/// Fills the caller's version of a struct, but for its size. Fields that only it has become 0.
///
/// # Safety
/// `theirs` is null, or has as many writable bytes as it says.
pub(super) unsafe fn write_sized<T: Growable>(
    theirs: *mut T,
    ours: T,
) -> Result<(), ringbell_result> {
    // SAFETY: `theirs` has `size` writable bytes, and a `T` has no padding.
    unsafe {
        let (size, bytes) = (stated_size(theirs)?, theirs.cast::<u8>());
        bytes.write_bytes(0, size);
        bytes.copy_from_nonoverlapping((&raw const ours).cast(), size.min(size_of::<T>()));
        theirs.cast::<usize>().write(size);
    }
    Ok(())
}

/// Refuses flags other than `known`, and gives a test for each of those.
pub(super) fn known_flags(flags: u32, known: u32) -> Result<impl Fn(u32) -> bool, ringbell_result> {
    (flags & !known == 0)
        .then_some(move |flag| flags & flag != 0)
        .ok_or(RINGBELL_BAD_ARGUMENT)
}

#[cfg(feature = "capi-all")]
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
