//! What posting and polling on RC, UC and UD can do without.
//!
//! Each module adds its methods to the core's types.

pub(crate) mod arm;
pub(crate) mod bind;
pub(crate) mod compression;
#[cfg(feature = "dc")]
pub(crate) mod dc;
mod detach;
mod drain;
#[cfg(feature = "ethernet")]
pub(crate) mod ethernet;
pub(crate) mod extract;
#[cfg(feature = "ethernet")]
pub(crate) mod frames;
pub(crate) mod inline_gather;
pub(crate) mod iova;
mod relocate;
mod reset;
#[cfg(any(feature = "dc", feature = "xrc"))]
pub(crate) mod routed;
mod slice;
pub(crate) mod window;
#[cfg(feature = "xrc")]
pub(crate) mod xrc;
#[cfg(feature = "xrc")]
mod xrc_receive;
