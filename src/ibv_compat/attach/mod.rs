//! The control path: taking objects over from libmlx5, following what the program does to them, and
//! giving them back. It installs the [calls](super::calls), which never come back here by name.

pub mod cq;
pub mod create;
pub mod transitions;
pub mod user_index;
