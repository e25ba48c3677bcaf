//! Finds the functions behind the hooks. It loads nothing: the program chooses its rdma-core.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::null_mut;

use crate::forward::Hook;

pub type Address = *mut c_void;

pub const VERBS: &CStr = c"libibverbs.so.1";
const MLX5: &CStr = c"libmlx5.so.1";

/// Runs `search`, and leaves neither `errno` nor `dlerror` to tell of what it did not find.
pub fn unnoticed<R>(search: impl FnOnce() -> R) -> R {
    // SAFETY: both belong to this thread.
    unsafe {
        let errno = *libc::__errno_location();
        let result = search();
        libc::dlerror();
        *libc::__errno_location() = errno;
        result
    }
}

/// The names of the loaded objects whose file names begin like `soname` before its dot.
pub fn files_like(soname: &CStr) -> Vec<CString> {
    /// # Safety
    /// `names` points to a `Vec<CString>`.
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, names: Address) -> c_int {
        // SAFETY: glibc describes each object, with a C string for its name.
        unsafe { (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into()) };
        0
    }
    let mut names = Vec::<CString>::new();
    // SAFETY: that is the vector which `add` expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut names).cast()) };
    let stem = soname.to_bytes().split(|&byte| byte == b'.').next();
    names.retain(|name| {
        let file = name.to_bytes().rsplit(|&byte| byte == b'/').next();
        file.zip(stem)
            .is_some_and(|(file, stem)| file.starts_with(stem))
    });
    names
}

fn soname(hook: &Hook) -> &'static CStr {
    match hook.version.to_bytes().starts_with(b"MLX5") {
        true => MLX5,
        false => VERBS,
    }
}

/// The function in a loaded library, which then stays loaded because its address is kept.
fn in_library(file: &CStr, hook: &Hook) -> Address {
    // SAFETY: all three are C strings, and no constructor runs.
    unsafe {
        match libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) {
            library if library.is_null() => null_mut(),
            library => libc::dlvsym(library, hook.name.as_ptr(), hook.version.as_ptr()),
        }
    }
}

/// The function in the rdma-core that ringbell itself calls, or null if that is not loaded or is
/// too old.
pub fn stock(hook: &Hook) -> Address {
    in_library(soname(hook), hook)
}

/// What a linked call would reach without this library, or null.
pub fn next(hook: &Hook) -> Address {
    // SAFETY: both are C strings.
    let (exact, any) = unsafe {
        (
            libc::dlvsym(libc::RTLD_NEXT, hook.name.as_ptr(), hook.version.as_ptr()),
            libc::dlsym(libc::RTLD_NEXT, hook.name.as_ptr()),
        )
    };
    // A caller that was loaded privately brought its library along, in a Python wheel under
    // another name.
    let renamed = (files_like(soname(hook)).into_iter()).map(|file| in_library(&file, hook));
    let mut candidates = [exact, stock(hook)].into_iter().chain(renamed);
    let exact = candidates.find(|it| !it.is_null()).unwrap_or(null_mut());
    // A linked call also binds to a wrapper that has no versions, which `dlvsym` passes over.
    match any.is_null() || object_of(any) == object_of(exact) {
        true => exact,
        false => any,
    }
}

fn object_of(address: Address) -> Option<Address> {
    // SAFETY: all zeroes is a valid `Dl_info`, and `dladdr` only compares the address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then_some(info.dli_fbase)
    }
}

/// Whether an address lies in the executable.
pub fn is_in_program(address: Address) -> bool {
    // SAFETY: the call only reads the auxiliary vector.
    let entry = unsafe { libc::getauxval(libc::AT_ENTRY) };
    object_of(address) == object_of(std::ptr::without_provenance_mut(entry as usize))
}
