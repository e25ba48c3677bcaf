//! A send queue without its types, which stays open from one call to the next as C and verbs need.

#[cfg(feature = "capi")]
pub(crate) mod c_queue;
mod open_batch;
mod poll;
#[cfg(feature = "capi")]
pub(crate) mod raw;
#[cfg(feature = "ibv-compat")]
pub(crate) mod verbs_queue;
#[cfg(feature = "ibv-compat")]
pub(crate) mod wr_place;
#[cfg(feature = "ibv-compat")]
mod wr_ring;
#[cfg(feature = "ibv-compat")]
pub(crate) mod wr_writer;
