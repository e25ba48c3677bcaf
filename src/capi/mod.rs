//! The C ABI. `include/ringbell.h` is generated from these files, comments included.
//!
//! Every function is unsafe on one set of terms, which the header states: a pointer that is not
//! null is aligned and points to a live object of its type, and a handle is used by one thread at a
//! time. The libraries are built with `panic = "abort"`, so nothing unwinds into C.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

#[allow(dead_code)]
mod boundary;
mod result;
