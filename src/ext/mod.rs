//! What RC, UC and UD can do without. Each module adds its methods to the core's types.

pub(crate) mod bind;
#[cfg(feature = "dc")]
pub(crate) mod dc;
#[cfg(feature = "ethernet")]
pub(crate) mod ethernet;
#[cfg(feature = "ethernet")]
pub(crate) mod frames;
pub(crate) mod inline_gather;
pub(crate) mod iova;
#[cfg(any(feature = "dc", feature = "xrc"))]
pub(crate) mod routed;
pub(crate) mod window;
#[cfg(feature = "xrc")]
pub(crate) mod xrc;
#[cfg(feature = "xrc")]
mod xrc_receive;
