//! The table of the program's verbs objects. Only the control path and first uses come here.
//!
//! No call that can wait is made under the lock. An address may be given out again as soon as its
//! object has gone, so a record is removed before that, or by its ticket.

use ringbell::verbs::sys::*;
use std::collections::BTreeMap;

use crate::records::Device;
use crate::stats::Totals;

#[derive(Default)]
pub struct Watched {
    pub devices: BTreeMap<*mut ibv_context, Device>,
    pub efas: BTreeMap<*mut ibv_context, crate::efa::Device>,
    /// Of the objects that are gone.
    pub totals: Totals,
    /// The process that last opened a device.
    process: u32,
}

impl Watched {
    /// Starts the counts afresh if a forked child is opening its first device.
    pub fn note_opening(&mut self) {
        if std::mem::replace(&mut self.process, std::process::id()) != self.process {
            self.totals = Totals::NONE;
            (self.devices.values_mut()).for_each(|device| device.is_inherited = true);
            (self.efas.values_mut()).for_each(|device| device.is_inherited = true);
        }
    }
}

// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for Watched {}
// SAFETY: a shared one gives only counts, which any thread may read.
unsafe impl Sync for Watched {}

ringbell::fork_safe_table! {
    pub static WATCHED: Watched = Watched {
        devices: BTreeMap::new(),
        efas: BTreeMap::new(),
        totals: Totals::NONE,
        process: 0,
    };
}

/// Runs `work` under the lock, if the context is watched.
pub fn with_device<R>(context: *mut ibv_context, work: impl FnOnce(&mut Device) -> R) -> Option<R> {
    WATCHED.write().devices.get_mut(&context).map(work)
}

/// The report on this process. None if the tables stay locked.
pub fn report_lines() -> Option<Vec<String>> {
    // The exit may come from a signal handler, in a thread that holds the lock.
    let watched = (0..100).find_map(|_| {
        WATCHED.try_read().or_else(|| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            None
        })
    })?;
    let mut totals = watched.totals.clone();
    for device in watched.devices.values() {
        // SAFETY: a context is listed only while it is open, and the lock is held.
        unsafe { totals.add_device(device) };
    }
    watched
        .efas
        .values()
        .for_each(|device| totals.add_efa(device));
    Some(totals.lines())
}
