//! Keeps scatter-to-CQE and device memory apart, whichever of them comes first.
//!
//! Only the CPU can move a payload from a CQE to its buffer, and it cannot write device memory.

use std::sync::{Arc, Mutex};

use super::Error;
use super::handle::locked;

/// Held by a QP that scatters to CQEs only because that is the default.
pub(super) type ByDefault = Arc<()>;

#[derive(Default)]
struct State {
    has_device_memory: bool,
    by_default: ByDefault,
}

#[derive(Default)]
pub(super) struct ScatterPolicy(Mutex<State>);

impl ScatterPolicy {
    /// Whether a new connected QP scatters, given its builder's `choice`, and what it then holds.
    pub fn decide(&self, choice: Option<bool>) -> (bool, Option<ByDefault>) {
        let state = locked(&self.0);
        match choice {
            None if !state.has_device_memory => (true, Some(state.by_default.clone())),
            _ => (choice == Some(true), None),
        }
    }

    /// Runs `register`, for device memory that the NIC may write, unless a QP is unprepared for it.
    pub fn admit<T>(&self, register: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let mut state = locked(&self.0);
        if Arc::strong_count(&state.by_default) > 1 {
            return Err(Error::ScatterToCqe);
        }
        register().inspect(|_| state.has_device_memory = true)
    }
}
