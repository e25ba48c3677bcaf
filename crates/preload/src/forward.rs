//! Calling the functions that this library stands in front of.

use std::ffi::{CStr, c_void};

/// The next definition of a symbol. A library that was loaded privately is asked by name.
pub fn find(name: &CStr, version: &CStr) -> *mut c_void {
    let file = match version.to_bytes().starts_with(b"MLX5") {
        true => c"libmlx5.so.1",
        false => c"libibverbs.so.1",
    };
    // SAFETY: all three are C strings. The library is never closed.
    unsafe {
        let mut found = libc::dlvsym(libc::RTLD_NEXT, name.as_ptr(), version.as_ptr());
        if found.is_null() {
            let library = libc::dlopen(file.as_ptr(), libc::RTLD_LAZY);
            if !library.is_null() {
                found = libc::dlvsym(library, name.as_ptr(), version.as_ptr());
            }
        }
        found
    }
}

/// What a call returns when it fails with `errno`.
pub trait Failure {
    fn of(errno: i32) -> Self;
}

impl Failure for i32 {
    fn of(errno: i32) -> Self {
        // SAFETY: each thread has its own.
        unsafe { *libc::__errno_location() = errno };
        errno
    }
}

impl<T> Failure for *mut T {
    fn of(errno: i32) -> Self {
        i32::of(errno);
        std::ptr::null_mut()
    }
}

pub fn refuse<R: Failure>(error: ringbell::verbs::Error) -> R {
    R::of(ringbell::shaped::errno_of(&error))
}

/// Exports each function. In its body, the closure that is named between bars calls the real one.
macro_rules! hooks {
    ($(
        $version:literal fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$real:ident| $body:expr;
    )*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            type Real = Option<unsafe extern "C" fn($($type),*) -> $result>;
            static REAL: std::sync::LazyLock<Real> = std::sync::LazyLock::new(|| {
                let name = std::ffi::CString::new(stringify!($name)).ok()?;
                // SAFETY: that version of the symbol has this type.
                unsafe { std::mem::transmute::<*mut std::ffi::c_void, Real>($crate::forward::find(&name, $version)) }
            });
            // SAFETY: the program keeps the rules of the verbs call.
            unsafe {
                let $real = || match *REAL {
                    Some(real) => real($($argument),*),
                    None => $crate::forward::Failure::of(libc::EOPNOTSUPP),
                };
                $body
            }
        }
    )*};
}
pub(crate) use hooks;
