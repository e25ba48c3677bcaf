//! Send, receive, shared receive and completion rings.
//!
//! Each work queue has a poster, which is its handle, and a poller, which is the completion queue
//! it is attached to. They share only the queue's [`ledger`].

pub(crate) mod completion;
pub(crate) mod doorbell;
mod ledger;
pub(crate) mod payload;
pub(crate) mod receive;
pub(crate) mod send;
pub(crate) mod shared;
pub(crate) mod transport;

use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::error::{AttachError, aligned, geometry};
use crate::mlx5::{MASK_24, producer_record, wqe};

/// Checks what the descriptions of all work queues have in common.
///
/// # Safety
/// `record` is null, misaligned or readable.
unsafe fn check_ring(
    entries: u32,
    depth: u32,
    record: *mut u32,
    first_index: u32,
) -> Result<(), AttachError> {
    geometry(
        entries.is_power_of_two() && entries <= wqe::MAX_RING_ENTRIES,
        "a ring's size must be a power of two, at most 32768",
    )?;
    geometry(
        (1..=entries).contains(&depth),
        "a queue's depth must be at least 1 and at most its ring's size",
    )?;
    geometry(
        aligned(record, 4),
        "a doorbell record must be non-null and aligned to 4 bytes",
    )?;
    // SAFETY: the caller vouches for a record that passed the check above.
    let posted = unsafe { record.read_volatile() } & producer_record(u32::MAX);
    if posted != producer_record(first_index) {
        return Err(AttachError::AlreadyUsed);
    }
    Ok(())
}

fn check_qp_number(qp_number: u32) -> Result<(), AttachError> {
    geometry(qp_number <= MASK_24, "a QP number must fit in 24 bits")
}
