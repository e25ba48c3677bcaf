//! Bulk encoding with NEON.

use core::arch::aarch64::*;

use super::{NEXT_INDEX, Run, Segment, Simd};

pub(super) fn detect() -> Simd {
    Simd::Neon
}

/// Writes the run's blocks and slots, and says whether every transfer was in bounds and not empty.
///
/// # Safety
/// The run's blocks and slots are free and do not wrap.
#[target_feature(enable = "neon")]
pub(crate) unsafe fn encode_run(run: &Run<'_>) -> bool {
    let vector = |words| Segment::new(words).0;
    let bytes = |words| vreinterpretq_u8_u64(vector(words));
    let (bases, limits) = (vector(run.bases), vector(run.limits));
    let keys = run.keys.map(bytes);
    // Byte positions within [local address, remote address, len, len]; 0xff keeps the key's byte.
    let remote_order = bytes([0x0809_0a0b_0c0d_0e0f, u64::MAX]);
    let data_order = bytes([0xffff_ffff_1011_1213, 0x0001_0203_0405_0607]);
    let (mut control, control_step) = (vector(run.control), vector([NEXT_INDEX, 0]));
    let (mut slot, slot_step) = (vector(run.slot), vector(run.slot_step));

    let one = vdupq_n_u64(1);
    let mut beyond = vdupq_n_u64(0);
    let mut length_bits = vdupq_n_u64(0);
    for (index, transfer) in run.transfers.iter().enumerate() {
        let offsets = vector([transfer[0], transfer[1]]);
        let len = vdupq_n_u64(transfer[2]);

        // The sum saturates, and an empty transfer wraps to all ones.
        beyond = vorrq_u64(beyond, vcgtq_u64(vqaddq_u64(offsets, len), limits));
        length_bits = vorrq_u64(length_bits, vsubq_u64(len, one));

        let addresses = vreinterpretq_u8_u64(vaddq_u64(offsets, bases));
        let fields = uint8x16x2_t(addresses, vreinterpretq_u8_u64(len));
        let remote = vqtbx1q_u8(keys[0], addresses, remote_order);
        let data = vqtbx2q_u8(keys[1], fields, data_order);
        // SAFETY: the caller gives one free block and one free slot for each transfer.
        unsafe {
            let block = run.blocks.add(4 * index);
            block.write(Segment(control));
            block.add(1).write(Segment(vreinterpretq_u64_u8(remote)));
            block.add(2).write(Segment(vreinterpretq_u64_u8(data)));
            run.slots.add(index).write(Segment(slot));
        }
        control = vaddq_u64(control, control_step);
        slot = vaddq_u64(slot, slot_step);
    }

    Segment(beyond).words() == [0, 0] && vgetq_lane_u64::<0>(length_bits) < run.max_len
}
