//! The C ABI. `include/ringbell.h` is generated from these files, comments included.
//!
//! Every function is unsafe on one set of terms, which the header states: a pointer that is not
//! null is aligned and points to a live object of its type, and a handle is used by one thread at a
//! time. The libraries are built with `panic = "abort"`, so nothing unwinds into C.
#![allow(non_camel_case_types)]

// The header has this order.
mod result;

mod version;

mod boundary;

mod storage;

mod region;

mod cq;

mod sq;

mod rq;

mod post;

mod request;

mod message;

mod bulk;

mod pages;

mod raw;

mod poll;

mod window;

mod clock;

mod cursor;

#[cfg(feature = "capi-all")]
mod routed;

#[cfg(feature = "capi-all")]
mod ethernet;

#[cfg(feature = "capi-all")]
mod verbs;

/// Nothing can panic, but the compiler wants to know what would happen.
#[cfg(freestanding)]
#[panic_handler]
fn stop(_: &core::panic::PanicInfo<'_>) -> ! {
    unsafe extern "C" {
        /// Defined nowhere, so a build that can panic does not link.
        fn ringbell_core_must_not_panic() -> !;
    }
    // SAFETY: a program that could get here cannot be linked.
    unsafe { ringbell_core_must_not_panic() }
}
