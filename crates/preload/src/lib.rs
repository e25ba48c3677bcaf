//! The library that `ringbell run` preloads. It watches a program create its verbs objects, and
//! attaches each to ringbell's verbs calls just before its first post or poll.

mod decide;
mod devices;
mod efa;
mod forward;
mod holds;
mod libraries;
mod link_map;
mod lookups;
mod queue_pairs;
mod queues;
mod records;
mod regions;
mod report;
mod stats;
mod trampolines;
mod watched;

/// Tells a program's own copy of `ringbell_verbs.h` to stand back.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_run_is_loaded() {}

/// AddressSanitizer refuses to start behind a preloaded library, which might hide its `malloc`. This
/// one hides nothing of the sanitizer's.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const std::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
