//! The verbs datapath calls, on ringbell's encoder and parser.
//!
//! Attaching an object points its context's calls and its extended calls here. Whatever is not
//! attached goes on to libmlx5. `ringbell_verbs.h` and `ringbell run` are the two users, and neither
//! makes this module part of the crate's stable interface.
//!
//! Imports point down this list:
//!
//! 1. [`attach`] is the control path.
//! 2. `calls` is the datapath: `ibv_post_send`, `ibv_poll_cq` and their kin.
//! 3. [`objects`] is the state that those work on.
//! 4. `libmlx5_layout` finds the private words of libmlx5, which docs/libmlx5.md lists.
//!
//! `efa` stands apart. It does the same under libefa, for `ringbell run` alone.

pub mod attach;
mod calls;
#[cfg(feature = "efa")]
pub mod efa;
pub mod environment;
pub mod errors;
mod libmlx5_layout;
mod lock;
mod mappings;
pub mod objects;
mod spinning;
mod stock;
pub mod table;
