//! Bulk encoding with NEON.

use core::arch::aarch64::*;

use crate::arch::Segment;
use crate::bulk::vector::{GROUP, Run, Vectors, data_shuffle, remote_shuffle};
use crate::mlx5::wqe::{self, Data};

#[inline(always)]
fn vector(words: [u64; 2]) -> uint64x2_t {
    Segment::new(words).0
}

struct Writer {
    run: Run,
    slot: Segment,
    /// The data and the remote-address segment, with only their keys filled in.
    keys: [uint64x2_t; 2],
}

impl Writer {
    #[inline(always)]
    fn new(run: Run) -> Self {
        let [lkey, rkey] = run.keys;
        let data = Data {
            byte_count: 0,
            lkey,
            addr: 0,
        };
        Self {
            run,
            slot: Segment::new(run.slot),
            keys: [vector(data.encode()), vector(wqe::remote_address(0, rkey))],
        }
    }

    /// # Safety
    /// The next block and slot are free.
    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn write(&mut self, offsets: uint64x2_t, len: uint64x2_t) {
        let (run, bytes) = (&mut self.run, |words| vreinterpretq_u8_u64(words));
        // Byte positions within [local address, remote address, len, len]; 0xff keeps the key's byte.
        let remote_order = bytes(vector(const { remote_shuffle(Some(8), None) }));
        let data_order = bytes(vector(const { data_shuffle(Some(16), None, Some(0)) }));
        let addresses = bytes(vaddq_u64(offsets, vector(run.bases)));
        let fields = uint8x16x2_t(addresses, bytes(len));
        let remote = vqtbx1q_u8(bytes(self.keys[1]), addresses, remote_order);
        let data = vqtbx2q_u8(bytes(self.keys[0]), fields, data_order);
        // SAFETY: each store is within that block or slot.
        unsafe {
            run.blocks.write(run.control);
            (run.blocks.add(1)).write(Segment(vreinterpretq_u64_u8(remote)));
            (run.blocks.add(2)).write(Segment(vreinterpretq_u64_u8(data)));
            run.slots.write(self.slot);
        }
        (run.blocks, run.slots) = (run.blocks.wrapping_add(4), run.slots.wrapping_add(1));
        run.control = run.control.add(Segment::new(run.control_step));
        self.slot = self.slot.add(Segment::new(run.slot_step));
    }
}

pub(super) struct Neon;

impl Vectors for Neon {
    /// # Safety
    /// As for [`Vectors`].
    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn transfers(
        run: Run,
        transfers: *const [u64; 3],
        limits: [u64; 2],
        max_len: u64,
    ) -> bool {
        let (mut writer, limits) = (Writer::new(run), vector(limits));
        let (mut beyond, mut length_bits) = (vdupq_n_u64(0), vdupq_n_u64(0));
        for nth in 0..run.groups * GROUP {
            // SAFETY: the array has a transfer for each request.
            let [local, remote, len] = unsafe { transfers.add(nth).read() };
            let (offsets, len) = (vector([local, remote]), vdupq_n_u64(len));
            // The sum saturates, and an empty transfer wraps to all ones.
            beyond = vorrq_u64(beyond, vcgtq_u64(vqaddq_u64(offsets, len), limits));
            length_bits = vorrq_u64(length_bits, vsubq_u64(len, vdupq_n_u64(1)));
            // SAFETY: the caller gives a free block and slot for each transfer.
            unsafe { writer.write(offsets, len) };
        }
        Segment(beyond).words() == [0, 0] && vgetq_lane_u64::<0>(length_bits) < max_len
    }

    /// # Safety
    /// As for [`Vectors`].
    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn pages(run: Run, indices: [*const u32; 2], strides: [u32; 2], len: u32) {
        let pair = |[low, high]: [u32; 2]| vcreate_u32(u64::from(low) | u64::from(high) << 32);
        let (mut writer, len) = (Writer::new(run), vdupq_n_u64(len.into()));
        for nth in 0..run.groups * GROUP {
            // SAFETY: both arrays have an index for each page, and its block and slot are free.
            unsafe {
                let indices = indices.map(|first| first.add(nth).read());
                writer.write(vmull_u32(pair(indices), pair(strides)), len);
            }
        }
    }
}
