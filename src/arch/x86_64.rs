//! x86-64 with nothing above SSE2.

use core::arch::asm;
use core::arch::x86_64::*;

/// Sixteen bytes of a WQE, held in a vector register.
///
/// WQEs are written only in whole segments, so that a BlueFlame copy never reloads narrow stores
/// as a wide one, which stalls.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Segment(pub(crate) __m128i);

super::segment_methods!(xmm_reg, "/* {} */"; or: _mm_or_si128, and: _mm_and_si128, add: _mm_add_epi64, sub: _mm_sub_epi64);

impl Segment {
    #[inline(always)]
    pub(crate) fn new([low, high]: [u64; 2]) -> Self {
        // SAFETY: the target has SSE2.
        Self(unsafe { _mm_set_epi64x(high as i64, low as i64) })
    }

    /// Its bytes, four places on: those that stay in the segment, and those that start the next.
    #[inline(always)]
    pub(crate) fn after_four_bytes(self) -> [Self; 2] {
        // SAFETY: the target has SSE2.
        unsafe { [_mm_slli_si128::<4>(self.0), _mm_srli_si128::<12>(self.0)].map(Self) }
    }
}

/// x86 keeps loads in order, and stores after loads and stores: only the compiler needs holding.
#[inline(always)]
pub(crate) fn compiler_barrier() {
    // SAFETY: no instruction is run.
    unsafe { asm!("", options(nostack, preserves_flags)) }
}

pub(crate) use {
    compiler_barrier as before_record, compiler_barrier as after_owner_read,
    compiler_barrier as before_consumer_index,
};

#[inline(always)]
pub(super) fn flush_stores() {
    // SAFETY: a fence changes no state.
    unsafe { asm!("sfence", options(nostack, preserves_flags)) }
}

/// A full write-combining buffer needs no push. The comment lets a test find the place.
#[inline(always)]
pub(crate) fn after_whole_lines() {
    // SAFETY: no instruction is run.
    unsafe { asm!("/* whole lines */", options(nostack, preserves_flags)) }
}

/// Writes one block of a BlueFlame copy, in ascending order.
///
/// # Safety
/// The register is mapped and aligned, for the whole block.
#[inline(always)]
pub(crate) unsafe fn write_block(register: *mut Segment, block: [Segment; 4]) {
    for (offset, segment) in block.into_iter().enumerate() {
        // SAFETY: the segment is within the block.
        unsafe { super::write_register(register.add(offset), segment) };
    }
}

super::racy_store!(store_16, Segment, "movups [{} + {}], {}", xmm_reg, .0);
super::racy_store!(store_4, u32, "mov [{} + {}], {:e}", reg);
super::racy_store!(store_1, u8, "mov [{} + {}], {}", reg_byte);
