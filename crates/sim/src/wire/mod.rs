//! The device's own reading of the mlx5 formats. It shares no code with any driver, so that a
//! misreading on one side shows up as a disagreement.

pub(crate) mod address;
pub(crate) mod checksum;
pub(crate) mod cqe;
pub(crate) mod efa;
mod status;
pub(crate) mod umr;
pub(crate) mod wqe;

pub use status::Status;

/// The unit of a send ring.
pub(crate) const BLOCK: usize = 64;
/// The unit of a WQE.
pub(crate) const SEGMENT: usize = 16;
/// QP, CQ and sequence numbers are 24 bits wide.
pub(crate) const MASK_24: u32 = 0xff_ffff;

pub(crate) fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[at + i])
}

pub(crate) fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(bytes, at))
}

pub(crate) fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(array(bytes, at))
}

pub(crate) fn be64(bytes: &[u8], at: usize) -> u64 {
    u64::from_be_bytes(array(bytes, at))
}

pub(crate) fn put(bytes: &mut [u8], at: usize, field: &[u8]) {
    bytes[at..at + field.len()].copy_from_slice(field);
}
