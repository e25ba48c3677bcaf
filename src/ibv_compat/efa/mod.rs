//! The verbs datapath calls on an EFA's rings, with libefa's results.
//!
//! libefa could not complete a request that it had not posted. So a context is taken whole, and each
//! of its queues is attached as it is made. That touches no ring: a program that drives one itself,
//! as libfabric does, just never comes here.
//!
//! `attach` is the control path. `post`, `wr` and `poll` are the calls, and `queues` and `ids` are
//! what they work on.

pub mod attach;
mod ids;
pub mod libefa;
mod poll;
mod post;
mod queues;
mod wr;
