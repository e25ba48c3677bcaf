//! What a completion queue keeps alive while it is attached.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Release;
use std::sync::Arc;

/// A QP, a DC target or an XRC receive queue.
pub(super) struct Member {
    /// What the core knows it by.
    pub key: u32,
    /// Which of its queues complete here. A DC target frees its number when it is dropped, so the
    /// other queue under that key may be another member's.
    pub sends: bool,
    pub receives: bool,
    /// Its receives come from a shared queue.
    pub shared: bool,
    pub closed: Arc<AtomicBool>,
    /// The poller reads these rings and ledgers.
    pub _rings: Arc<dyn Send + Sync>,
}

/// Says on drop that a member may be detached.
#[derive(Debug, Default)]
pub(super) struct Closer(pub Arc<AtomicBool>);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.store(true, Release);
    }
}

/// Objects that must outlive their holder.
pub(super) struct Keep {
    _objects: std::boxed::Box<dyn Send + Sync>,
}

#[cfg(any(feature = "dc", feature = "xrc"))]
impl Keep {
    pub fn new(objects: impl Send + Sync + 'static) -> Self {
        let _objects = std::boxed::Box::new(objects);
        Self { _objects }
    }
}

impl core::fmt::Debug for Keep {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.write_str("..")
    }
}
