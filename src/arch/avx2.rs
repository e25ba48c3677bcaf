//! Bulk encoding with AVX2.

use core::arch::x86_64::*;

use super::{NEXT_INDEX, Run, Simd};

cpufeatures::new!(avx2_probe, "avx2");

pub(super) fn detect() -> Simd {
    if avx2_probe::get() {
        Simd::Avx2
    } else {
        Simd::Portable
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn lanes([a, b]: [u64; 2], [c, d]: [u64; 2]) -> __m256i {
    _mm256_setr_epi64x(a as i64, b as i64, c as i64, d as i64)
}

/// Writes the run's blocks and slots, and says whether every transfer was in bounds and not empty.
///
/// # Safety
/// [`detect`] found AVX2, and the run's blocks and slots are free and do not wrap.
#[target_feature(enable = "avx2")]
pub(crate) unsafe fn encode_run(run: &Run<'_>) -> bool {
    let [local_base, remote_base] = run.bases;
    let [local_limit, remote_limit] = run.limits;
    // Each transfer becomes the lanes [len, remote, local, len]: after one in-lane shuffle the low
    // half is the remote-address segment and the high half the data segment.
    let bases = lanes([0, remote_base], [local_base, 0]);
    let limits = lanes(
        [2 * run.max_len, remote_limit],
        [local_limit, 2 * run.max_len],
    );
    #[rustfmt::skip]
    let to_wire = _mm256_setr_epi8(
        15, 14, 13, 12, 11, 10, 9, 8, -1, -1, -1, -1, -1, -1, -1, -1,
        11, 10, 9, 8, -1, -1, -1, -1, 7, 6, 5, 4, 3, 2, 1, 0,
    );
    let keys = lanes(run.keys[0], run.keys[1]);
    let mut control_and_slot = lanes(run.control, run.slot);
    let step = lanes([NEXT_INDEX, 0], run.slot_step);

    let mut all_bits = _mm256_setzero_si256();
    let mut overshoot = _mm256_setzero_si256();
    let mut smallest = _mm256_set1_epi32(-1);
    for (index, transfer) in run.transfers.iter().enumerate() {
        // SAFETY: the first two words of the transfer are 16 readable bytes.
        let offsets = unsafe { _mm_loadu_si128(transfer.as_ptr().cast()) };
        let len = _mm256_set1_epi64x(transfer[2] as i64);
        let fields = _mm256_blend_epi32::<0b1100_0011>(_mm256_broadcastsi128_si256(offsets), len);

        all_bits = _mm256_or_si256(all_bits, fields);
        smallest = _mm256_min_epu32(smallest, fields);
        let spare = _mm256_sub_epi64(limits, _mm256_add_epi64(fields, len));
        overshoot = _mm256_or_si256(overshoot, spare);

        let swapped = _mm256_shuffle_epi8(_mm256_add_epi64(fields, bases), to_wire);
        // SAFETY: the caller gives one free block and one free slot for each transfer.
        unsafe {
            let block = run.blocks.add(4 * index);
            _mm_store_si128(block.cast(), _mm256_castsi256_si128(control_and_slot));
            _mm256_storeu_si256(block.add(1).cast(), _mm256_or_si256(swapped, keys));
            let slot = _mm256_extracti128_si256::<1>(control_and_slot);
            _mm_store_si128(run.slots.add(index).cast(), slot);
        }
        control_and_slot = _mm256_add_epi64(control_and_slot, step);
    }

    // With every field below 2^62 no sum has wrapped, so a set sign bit is a true overshoot.
    let small_fields = _mm256_testz_si256(all_bits, _mm256_set1_epi64x(3 << 62)) == 1;
    let in_bounds = _mm256_testz_si256(overshoot, _mm256_set1_epi64x(i64::MIN)) == 1;
    small_fields && in_bounds && _mm256_cvtsi256_si32(smallest) != 0
}
