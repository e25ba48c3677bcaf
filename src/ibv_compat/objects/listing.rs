//! What a CQ is told of a work queue that joins it.

use crate::queue::cq::slow_path::Side;
use crate::queue::ledger::Ledger;

/// A work queue, as its completion queue needs to know it.
#[derive(Clone, Copy)]
pub(crate) struct Listing {
    pub qp_number: u32,
    pub side: Side,
    pub ledger: Ledger,
}

// SAFETY: a ledger is shared through atomics.
unsafe impl Send for Listing {}
// SAFETY: it only reads the ledger's atomics.
unsafe impl Sync for Listing {}

impl Listing {
    pub fn sender(qp_number: u32, ledger: Ledger) -> Self {
        Self {
            qp_number,
            side: Side::Send,
            ledger,
        }
    }

    pub fn receiver(qp_number: u32, ledger: Ledger) -> Self {
        Self {
            qp_number,
            side: Side::Receive,
            ledger,
        }
    }

    pub fn for_qp(self, qp_number: u32) -> Self {
        Self { qp_number, ..self }
    }

    /// The receives that the NIC has been given. Any thread may ask while the queue lives.
    pub fn receives(&self) -> u64 {
        self.ledger.published().0
    }
}
