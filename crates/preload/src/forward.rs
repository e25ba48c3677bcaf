//! Calling the functions that this library stands in front of.
//!
//! A hook has two entries. Linked calls come to the exported one, which goes on to the next
//! definition: that may be another preloaded library's. A program that looks the function up in
//! rdma-core's own library gets the direct one, which goes on to just that function.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::libraries::{self, Address, Symbol};

/// What stands in front of one function.
pub struct Hook {
    pub symbol: Symbol,
    pub direct: Address,
    /// By [`Entry`], what it goes on to. Threads that race find the same, so no lock is needed.
    real: [AtomicPtr<c_void>; 2],
}

// SAFETY: the one raw pointer is a function's address, and never changes.
unsafe impl Sync for Hook {}

#[derive(Clone, Copy, PartialEq)]
pub enum Entry {
    Exported,
    Direct,
}

thread_local! {
    /// The hook whose real function this thread is in.
    static PASSED_ON: Cell<*const Hook> = const { Cell::new(std::ptr::null()) };
}

impl Hook {
    /// `name` ends with a NUL.
    pub const fn new(name: &'static str, version: &'static CStr, direct: Address) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("the name is no C string");
        };
        Self {
            symbol: Symbol { name, version },
            direct,
            real: [const { AtomicPtr::new(std::ptr::null_mut()) }; 2],
        }
    }

    pub fn all() -> &'static [Self] {
        unsafe extern "C" {
            static __start_ringbell_hooks: u8;
            static __stop_ringbell_hooks: u8;
        }
        let first = (&raw const __start_ringbell_hooks).cast::<Self>();
        let bytes = (&raw const __stop_ringbell_hooks).addr() - first.addr();
        // SAFETY: the linker's two symbols enclose a section in which `hooks!` alone puts statics,
        // all of this type.
        unsafe { std::slice::from_raw_parts(first, bytes / size_of::<Self>()) }
    }

    /// Gives `call` the function that `entry` goes on to, if there is one.
    pub fn pass_on<R: Failure>(&self, entry: Entry, call: impl FnOnce(Address) -> R) -> R {
        let known = &self.real[entry as usize];
        let mut real = known.load(Acquire);
        if real.is_null() {
            real = libraries::unnoticed(|| match entry {
                Entry::Exported => libraries::next(self.symbol),
                Entry::Direct => libraries::stock(self.symbol),
            });
            if real.is_null() {
                return R::of(libc::EOPNOTSUPP);
            }
            known.store(real, Release);
        }
        let outer = PASSED_ON.replace(self);
        let result = call(real);
        PASSED_ON.set(outer);
        result
    }

    /// Whether the hook has seen this call already. A later preloaded library that finds its real
    /// function with `dlopen` brings it back to the direct entry.
    pub fn is_passing_on(&self) -> bool {
        std::ptr::eq(PASSED_ON.get(), self)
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
    R::of(ringbell::ibv_compat::errors::errno_of(&error))
}

/// Exports each function under its version. In its body, the closure that is named between bars calls
/// the real one.
macro_rules! hooks {
    ($(
        $version:literal fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$real:ident| $body:expr;
    )*) => {$(
        /// # Safety
        /// The rules of the verbs call.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            use $crate::forward::{Entry, Hook};

            // scripts/build-preload.sh reads the name and the version from this symbol.
            #[unsafe(export_name = concat!("hook:", stringify!($name), ":", stringify!($version)))]
            #[unsafe(link_section = "ringbell_hooks")]
            static HOOK: Hook = Hook::new(concat!(stringify!($name), "\0"), $version, direct as _);

            /// # Safety
            /// The rules of the verbs call.
            unsafe extern "C" fn direct($($argument: $type),*) -> $result {
                // SAFETY: the arguments are valid for the verbs call, which is all that `serve`
                // needs.
                unsafe { serve(Entry::Direct, $($argument),*) }
            }

            /// # Safety
            /// The rules of the verbs call.
            #[allow(clippy::too_many_arguments)]
            unsafe fn serve(entry: Entry, $($argument: $type),*) -> $result {
                type Real = unsafe extern "C" fn($($type),*) -> $result;
                // SAFETY: that version of the symbol has this type, and the program keeps the rules
                // of the verbs call.
                unsafe {
                    let $real = || HOOK.pass_on(entry, |address| {
                        std::mem::transmute::<$crate::libraries::Address, Real>(address)($($argument),*)
                    });
                    if entry == Entry::Direct && HOOK.is_passing_on() {
                        return $real();
                    }
                    $body
                }
            }

            // SAFETY: the arguments are valid for the verbs call, which is all that `serve` needs.
            unsafe { serve(Entry::Exported, $($argument),*) }
        }
    )*};
}
pub(crate) use hooks;
