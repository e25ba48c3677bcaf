//! The core, run on the software ConnectX. Every test also fails if a hardware rule is broken.

#[path = "../rig/mod.rs"]
mod rig;

mod attach;
mod bulk;
mod clock;
mod completions;
mod compression;
mod credits;
mod encoding;
#[cfg(feature = "ethernet")]
mod frames;
mod immediates;
mod memory;
mod model;
mod pages;
mod receives;
mod refusals;
mod teardown;
mod threads;
mod wrap;
