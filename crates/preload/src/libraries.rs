//! Finds the functions behind the hooks. It loads nothing: the program chooses its rdma-core.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{NonNull, null_mut};

use crate::link_map::{self, Library};

pub type Address = *mut c_void;

/// One version of one function of libibverbs, libmlx5 or libefa.
#[derive(Clone, Copy)]
pub struct Symbol {
    pub name: &'static CStr,
    pub version: &'static CStr,
}

pub const VERBS: &CStr = c"libibverbs.so.1";
const MLX5: &CStr = c"libmlx5.so.1";
const EFA: &CStr = c"libefa.so.1";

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

fn file_name(path: &CStr) -> &[u8] {
    let mut parts = path.to_bytes().rsplit(|&byte| byte == b'/');
    parts.next().unwrap_or_default()
}

/// The loaded libraries whose file names begin like `soname` before its dot.
pub fn files_like(soname: &CStr) -> Vec<CString> {
    let stem = soname.to_bytes().split(|&byte| byte == b'.').next();
    let paths = link_map::libraries().into_iter().map(|it| it.path);
    (paths.filter(|path| stem.is_some_and(|stem| file_name(path).starts_with(stem)))).collect()
}

fn soname(symbol: Symbol) -> &'static CStr {
    match symbol.version.to_bytes() {
        [b'M', b'L', b'X', b'5', ..] => MLX5,
        [b'E', b'F', b'A', ..] => EFA,
        _ => VERBS,
    }
}

/// The function in a loaded library, which then stays loaded because its address is kept.
fn in_library(file: &CStr, symbol: Symbol) -> Address {
    // SAFETY: all three are C strings, and no constructor runs.
    unsafe {
        match libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) {
            library if library.is_null() => null_mut(),
            library => libc::dlvsym(library, symbol.name.as_ptr(), symbol.version.as_ptr()),
        }
    }
}

/// The function in the rdma-core that ringbell itself calls, or null if that is not loaded or is
/// too old.
pub fn stock(symbol: Symbol) -> Address {
    in_library(soname(symbol), symbol)
}

/// What a linked call would reach without this library, or null.
pub fn next(symbol: Symbol) -> Address {
    // SAFETY: both are C strings.
    let (exact, any) = unsafe {
        (
            libc::dlvsym(
                libc::RTLD_NEXT,
                symbol.name.as_ptr(),
                symbol.version.as_ptr(),
            ),
            libc::dlsym(libc::RTLD_NEXT, symbol.name.as_ptr()),
        )
    };
    // A caller that was loaded privately brought its library along, in a Python wheel under
    // another name.
    let renamed = std::iter::once_with(|| files_like(soname(symbol))).flatten();
    let renamed = renamed.map(|file| in_library(&file, symbol));
    let mut candidates = [exact, stock(symbol)].into_iter().chain(renamed);
    let exact = candidates.find(|it| !it.is_null()).unwrap_or(null_mut());
    // A linked call also binds to a wrapper that has no versions, which `dlvsym` passes over.
    match any.is_null() || object_of(any) == object_of(exact) {
        true => exact,
        false => any,
    }
}

/// The file that holds an address, by the dynamic linker's own copy of its name.
fn object_of(address: Address) -> Option<*const c_char> {
    // SAFETY: all zeroes is a valid `Dl_info`, and `dladdr` only compares the address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0).then_some(info.dli_fname)
    }
}

/// Searches what `caller` sees besides the global scope: the dependencies of its library, and those
/// of each library that depends on it. `look_in` is given handles.
pub fn search_near(caller: Address, look_in: impl Fn(*mut c_void) -> Address) -> Option<Address> {
    // SAFETY: the caller is running, so its object and that name stay.
    let own = unsafe { CStr::from_ptr(object_of(caller)?) };
    let (mut near, mut far): (Vec<_>, Vec<_>) =
        (link_map::libraries().into_iter()).partition(|library| *library.path == *own);
    while let Some(Library { path, .. }) = near.pop() {
        // SAFETY: the path is a C string, and the handle is closed after its only use.
        let found = unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            NonNull::new(handle).and_then(|_| {
                let found = look_in(handle);
                libc::dlclose(handle);
                NonNull::new(found)
            })
        };
        if let Some(found) = found {
            return Some(found.as_ptr());
        }
        let is_it = |needed: &CString| file_name(needed) == file_name(&path);
        near.extend(far.extract_if(.., |library| library.needs.iter().any(is_it)));
    }
    None
}
