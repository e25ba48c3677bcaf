//! aarch64. The NIC is in the outer shareable domain, so each barrier reaches that far.

use core::arch::aarch64::*;
use core::arch::asm;

/// Sixteen bytes of a WQE, held in a vector register.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Segment(pub(crate) uint64x2_t);

impl Segment {
    #[inline(always)]
    pub(crate) fn new([low, high]: [u64; 2]) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vcombine_u64(vcreate_u64(low), vcreate_u64(high)) })
    }

    #[inline(always)]
    pub(crate) fn words(self) -> [u64; 2] {
        // SAFETY: both types are 16 bytes of which any pattern is valid.
        unsafe { core::mem::transmute(self.0) }
    }

    #[inline(always)]
    pub(crate) fn or(self, other: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vorrq_u64(self.0, other.0) })
    }

    #[inline(always)]
    pub(crate) fn and(self, other: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vandq_u64(self.0, other.0) })
    }

    /// Adds each word to its like.
    #[inline(always)]
    pub(crate) fn add(self, other: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vaddq_u64(self.0, other.0) })
    }

    /// Its bytes, four places on: those that stay in the segment, and those that start the next.
    #[inline(always)]
    pub(crate) fn after_four_bytes(self) -> [Self; 2] {
        // SAFETY: the target has NEON.
        unsafe {
            let (own, zero) = (vreinterpretq_u32_u64(self.0), vdupq_n_u32(0));
            [vextq_u32::<3>(zero, own), vextq_u32::<3>(own, zero)]
                .map(|part| Self(vreinterpretq_u64_u32(part)))
        }
    }
}

#[inline(always)]
pub(super) fn before_record() {
    // SAFETY: a barrier changes no state.
    unsafe { asm!("dmb oshst", options(nostack, preserves_flags)) }
}

#[inline(always)]
pub(super) fn flush_stores() {
    // SAFETY: a barrier changes no state.
    unsafe { asm!("dsb st", options(nostack, preserves_flags)) }
}

/// `dgh`, which sends what has been gathered, and is a no-op on a CPU that lacks it.
#[inline(always)]
pub(crate) fn after_whole_lines() {
    // SAFETY: a hint changes no state.
    unsafe { asm!("hint #6", options(nostack, preserves_flags)) }
}

/// Keeps reads of a CQE and its payload after the read of its owner bit (`udma_from_device_barrier`).
#[inline(always)]
pub(crate) fn after_owner_read() {
    // SAFETY: a barrier changes no state.
    unsafe { asm!("dmb oshld", options(nostack, preserves_flags)) }
}

/// Keeps reads of CQEs before the store that hands them back to the NIC.
#[inline(always)]
pub(crate) fn before_consumer_index() {
    // The same barrier: it orders earlier loads before later stores too.
    after_owner_read();
}

super::racy_store!(store_16, Segment, "str {2:q}, [{0}, {1}]", vreg, .0);
super::racy_store!(store_4, u32, "str {2:w}, [{0}, {1}]", reg);
super::racy_store!(store_1, u8, "strb {2:w}, [{0}, {1}]", reg);
