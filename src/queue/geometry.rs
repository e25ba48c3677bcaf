//! The rules that the description of a work queue must keep.

use crate::error::{AttachError, aligned, ensure_geometry};
use crate::mlx5::wqe::{self, SEGMENT_BYTES};
use crate::mlx5::{MASK_24, producer_record};
use crate::queue::ledger::Wqes;

/// Checks what the descriptions of all work queues have in common.
///
/// # Safety
/// `record` is null, misaligned or readable.
pub(super) unsafe fn check_ring(
    entries: u32,
    depth: u32,
    record: *mut u32,
    first_index: u32,
) -> Result<(), AttachError> {
    ensure_geometry(
        entries.is_power_of_two() && entries <= wqe::MAX_RING_ENTRIES,
        "a ring's size must be a power of two, at most 32768",
    )?;
    ensure_geometry(
        (1..=entries).contains(&depth),
        "a queue's depth must be at least 1 and at most its ring's size",
    )?;
    ensure_geometry(
        aligned(record, 4),
        "a doorbell record must be non-null and aligned to 4 bytes",
    )?;
    // SAFETY: the record is neither null nor misaligned, so it is readable.
    let posted = unsafe { record.read_volatile() } & producer_record(u32::MAX);
    if posted != producer_record(first_index) {
        return Err(AttachError::AlreadyUsed);
    }
    Ok(())
}

pub(super) fn check_qp_number(qp_number: u32) -> Result<(), AttachError> {
    ensure_geometry(qp_number <= MASK_24, "a QP number must fit in 24 bits")
}

/// Checks a ring of scatter lists, which has passed [`check_ring`].
pub(crate) fn scatter_ring(
    buffer: *mut u8,
    entries: u32,
    entry_bytes: u32,
) -> Result<Wqes, AttachError> {
    ensure_geometry(
        aligned(buffer, SEGMENT_BYTES),
        "a receive ring must be non-null and aligned to 16 bytes",
    )?;
    ensure_geometry(
        entry_bytes.is_power_of_two() && (16..=512).contains(&entry_bytes),
        "a receive entry must be a power of two from 16 to 512 bytes",
    )?;
    Ok(Wqes {
        first: buffer.cast(),
        mask: entries - 1,
        stride: entry_bytes / SEGMENT_BYTES as u32,
    })
}
