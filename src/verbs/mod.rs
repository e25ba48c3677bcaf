//! Devices, regions and queues through rdma-core.

/// Generated bindings to libibverbs and libmlx5, for adopting objects and for calls that ringbell
/// does not wrap.
#[allow(
    missing_docs,
    nonstandard_style,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
#[path = "bindings.rs"]
pub mod sys;
