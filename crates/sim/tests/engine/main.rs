//! Drives the in-process front with hand-built WQEs.

mod driver;
mod operations;
