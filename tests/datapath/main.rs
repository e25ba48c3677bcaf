//! The core, run on the software ConnectX. Every test also fails if a hardware rule is broken.

#[path = "../rig/mod.rs"]
mod rig;

mod attach;
mod bulk;
mod completions;
mod credits;
mod encoding;
mod immediates;
mod memory;
mod model;
mod pages;
mod receives;
mod refusals;
mod teardown;
mod threads;
mod wrap;
