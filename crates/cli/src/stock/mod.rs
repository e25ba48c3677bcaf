//! The stock libmlx5, which the commands compare ringbell with.

mod library;
mod setup;

pub(crate) use library::call;
pub use library::{Library, done, made, real_file, version_of};
pub use ringbell::verbs::internal::LocklessDomain;
pub use setup::{connect, initialise};
