//! What stands in for the NIC under a ring in ordinary memory.

use core::ptr::NonNull;

use crate::queue::ledger::Ledger;

pub(crate) trait Relay {
    /// Passes on what has been published since the last call.
    fn relay(&self, ledger: Ledger);
}

/// It outlives its queue, and may be used on whichever thread has that.
pub(crate) type Relayed = Option<NonNull<dyn Relay>>;

#[inline(always)]
pub(crate) fn tell(relay: &Relayed, ledger: &Ledger) {
    if let Some(relay) = relay {
        crate::arch::rarely();
        // SAFETY: it outlives the queue that has it.
        unsafe { relay.as_ref() }.relay(*ledger);
    }
}
