//! aarch64. The NIC is in the outer shareable domain, so each barrier reaches that far.

use core::arch::aarch64::*;
use core::arch::asm;

/// Sixteen bytes of a WQE, held in a vector register.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Segment(pub(crate) uint64x2_t);

super::segment_methods!(vreg, "/* {:v} */"; or: vorrq_u64, and: vandq_u64, add: vaddq_u64, sub: vsubq_u64);

impl Segment {
    #[inline(always)]
    pub(crate) fn new([low, high]: [u64; 2]) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vcombine_u64(vcreate_u64(low), vcreate_u64(high)) })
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

/// Orders stores to memory and to a device alike, without waiting for them as `dsb` would.
#[inline(always)]
pub(super) fn flush_stores() {
    // SAFETY: a barrier changes no state.
    unsafe { asm!("dmb oshst", options(nostack, preserves_flags)) }
}
pub(super) use flush_stores as before_record;

/// Writes one block of a BlueFlame copy by one instruction, as rdma-core's `mmio_memcpy_x64` does.
///
/// # Safety
/// The register is mapped and aligned, for the whole block.
#[inline(always)]
pub(crate) unsafe fn write_block(register: *mut Segment, block: [Segment; 4]) {
    let [a, b, c, d] = block.map(|segment| segment.0);
    // SAFETY: it writes only the block. ST4 stores the four low words, and then the four high ones.
    unsafe {
        asm!(
            "st4 {{v28.2d-v31.2d}}, [{}]", in(reg) register,
            in("v28") vzip1q_u64(a, c), in("v29") vzip2q_u64(a, c),
            in("v30") vzip1q_u64(b, d), in("v31") vzip2q_u64(b, d),
            options(nostack, preserves_flags),
        );
    }
    #[cfg(feature = "trace")]
    crate::trace::emit(crate::trace::Event::Register {
        address: register.addr(),
        // SAFETY: segments have no padding.
        bytes: unsafe { &*(&raw const block).cast::<[u8; 64]>() },
    });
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

// It also keeps reads of CQEs before the store that hands them back to the NIC.
pub(crate) use after_owner_read as before_consumer_index;

super::racy_store!(store_16, Segment, "str {2:q}, [{0}, {1}]", vreg, .0);
super::racy_store!(store_4, u32, "str {2:w}, [{0}, {1}]", reg);
super::racy_store!(store_1, u8, "strb {2:w}, [{0}, {1}]", reg);
