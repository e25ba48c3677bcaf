//! The control path: taking objects over from libmlx5, following what the program does to them, and
//! giving them back. It installs the calls, which never come back here by name.

pub mod context_ops;
pub mod cq;
pub mod create;
pub mod qp;
pub mod raw_queues;
pub mod srq;
pub mod transitions;
