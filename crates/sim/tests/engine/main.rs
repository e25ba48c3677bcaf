//! Drives the in-process front with hand-built WQEs.

mod completions;
mod doorbells;
mod driver;
mod efa;
mod failures;
mod operations;
mod receives;
mod send_rules;
