//! Completion queues, and the work queues attached to them. [`poll`] takes plain successes from the
//! [`reader`] and has them [`retire`]d. It leaves every other entry to the [`slow_path`].

pub(crate) mod completion;
pub(crate) mod directory;
pub(crate) mod hook;
pub(crate) mod outcome;
mod poll;
pub(crate) mod queue;
pub(crate) mod reader;
pub(crate) mod retire;
pub(crate) mod ring;
pub(crate) mod slow_path;
pub(crate) mod small;
