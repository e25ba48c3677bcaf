//! Bulk encoding with AVX2.
//!
//! One register holds a request's remote-address and data segments, and one byte shuffle turns
//! native fields into them.

use core::arch::asm;
use core::arch::x86_64::*;

use crate::arch::Segment;
use crate::bulk::vector::{GROUP, Job, LARGEST_LIMIT, Run, Vectors, data_shuffle, remote_shuffle};
use crate::mlx5::wqe::{self, Data};

/// # Safety
/// As for [`Job::run`].
#[target_feature(enable = "avx2")]
pub(super) unsafe fn run(job: impl Job) -> u32 {
    // SAFETY: the CPU has AVX2.
    unsafe { job.run::<Avx2>() }
}

#[inline]
#[target_feature(enable = "avx2")]
fn lanes([a, b, c, d]: [u64; 4]) -> __m256i {
    _mm256_setr_epi64x(a as i64, b as i64, c as i64, d as i64)
}

/// Hides a value from the optimiser, which would keep a step's multiples until it ran out of
/// registers, and test a vector lane by lane.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut value: __m256i) -> __m256i {
    // SAFETY: no instruction is run.
    unsafe {
        asm!("/* {} */", inout(ymm_reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}

/// A remote-address segment's words, and then a data segment's.
#[inline]
#[target_feature(enable = "avx2")]
fn both([a, b]: [u64; 2], [c, d]: [u64; 2]) -> __m256i {
    lanes([a, b, c, d])
}

/// A transfer as [remote, len, local, len].
///
/// # Safety
/// It and the one after it are readable.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn spread(transfer: *const [u64; 3]) -> __m256i {
    // SAFETY: these are its three words, and the first of the next.
    let words = unsafe { _mm256_loadu_si256(transfer.cast()) };
    opaque(_mm256_permute4x64_epi64::<0b10_00_10_01>(words))
}

/// As [`spread`], with no shuffle across lanes, which is slow on AMD's cores.
///
/// # Safety
/// It and the one before it are readable.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn spread_later(transfer: *const [u64; 3]) -> __m256i {
    let local = transfer.cast::<u64>();
    // SAFETY: these are its last two words, and the two on each side of its start.
    let (last_two, around) = unsafe {
        (
            _mm_loadu_si128(local.add(1).cast()),
            _mm256_loadu_si256(local.sub(2).cast()),
        )
    };
    let twice = opaque(_mm256_broadcastsi128_si256(last_two));
    opaque(_mm256_blend_epi32::<0b0011_0000>(twice, around))
}

/// Writes requests two at a time.
struct Writer {
    blocks: *mut __m128i,
    slots: *mut __m256i,
    controls: __m256i,
    control_step: __m256i,
    slot_pair: __m256i,
    slot_step: __m256i,
}

impl Writer {
    #[inline]
    #[target_feature(enable = "avx2")]
    fn new(run: &Run) -> Self {
        let pair = |first, [a, b]: [u64; 2]| {
            let both = _mm256_add_epi64(_mm256_broadcastsi128_si256(first), lanes([0, 0, a, b]));
            (both, lanes([2 * a, 2 * b, 2 * a, 2 * b]))
        };
        let (controls, control_step) = pair(run.control.0, run.control_step);
        let (slot_pair, slot_step) = pair(Segment::new(run.slot).0, run.slot_step);
        Self {
            blocks: run.blocks.cast(),
            slots: run.slots.cast(),
            controls,
            control_step,
            slot_pair,
            slot_step,
        }
    }

    /// # Safety
    /// The next two blocks and slots are free.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn write(&mut self, [first, second]: [__m256i; 2]) {
        // SAFETY: each store is within those two blocks or slots, and blocks are aligned.
        unsafe {
            _mm_store_si128(self.blocks, _mm256_castsi256_si128(self.controls));
            _mm256_storeu_si256(self.blocks.add(1).cast(), first);
            let control = _mm256_extracti128_si256::<1>(self.controls);
            _mm_store_si128(self.blocks.add(4), control);
            _mm256_storeu_si256(self.blocks.add(5).cast(), second);
            _mm256_storeu_si256(self.slots, self.slot_pair);
        }
        (self.blocks, self.slots) = (self.blocks.wrapping_add(8), self.slots.wrapping_add(1));
        self.controls = _mm256_add_epi64(self.controls, self.control_step);
        self.slot_pair = _mm256_add_epi64(self.slot_pair, self.slot_step);
    }
}

struct Avx2;

impl Vectors for Avx2 {
    /// # Safety
    /// As for [`Vectors`].
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn transfers(
        run: Run,
        mut transfers: *const [u64; 3],
        [local_limit, remote_limit]: [u64; 2],
        max_len: u64,
    ) -> bool {
        let [local, remote] = run.bases;
        let [local_key, remote_key] = run.keys.map(|key| u64::from(key) << 32);
        // A transfer is spread as [remote, len, local, len], and the keys join the lengths.
        let bases = lanes([remote, remote_key, local, local_key]);
        let to_wire = both(
            const { remote_shuffle(Some(0), Some(12)) },
            const { data_shuffle(Some(8), Some(12), Some(0)) },
        );
        let limits = lanes([remote_limit, remote_limit, local_limit, local_limit]);

        let mut writer = Writer::new(&run);
        (writer.control_step, writer.slot_step) =
            (opaque(writer.control_step), opaque(writer.slot_step));
        let (mut offset_bits, mut length_bits) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        for _ in 0..run.groups {
            // Not by `map`, which lacks AVX2 and so may be left calling its closure.
            let mut pairs = [_mm256_setzero_si256(); GROUP / 2];
            for (nth, pair) in pairs.iter_mut().enumerate() {
                // SAFETY: both are in the group, and only its first has none before it.
                let (first, second) = unsafe {
                    let first = match nth {
                        0 => spread(transfers),
                        _ => spread_later(transfers),
                    };
                    (first, spread_later(transfers.add(1)))
                };
                transfers = transfers.wrapping_add(2);

                let offsets = _mm256_unpacklo_epi64(first, second);
                let lengths = _mm256_unpackhi_epi64(first, second);
                let spare = _mm256_sub_epi64(_mm256_sub_epi64(limits, offsets), lengths);
                offset_bits = _mm256_or_si256(offset_bits, _mm256_or_si256(offsets, spare));

                let encode = |fields| _mm256_shuffle_epi8(_mm256_add_epi64(fields, bases), to_wire);
                // SAFETY: the caller gives a free block and slot for each transfer.
                unsafe { writer.write([encode(first), encode(second)]) };
                *pair = lengths;
            }
            let four = _mm256_blend_epi32::<0b1111_0000>(pairs[0], pairs[1]);
            let last_bytes = _mm256_add_epi64(four, _mm256_set1_epi64x(-1));
            length_bits = _mm256_or_si256(length_bits, last_bytes);
        }

        // With small fields nothing has wrapped, so a high bit in `spare` is a true overshoot.
        let faults = opaque(_mm256_or_si256(
            _mm256_and_si256(offset_bits, _mm256_set1_epi64x(!LARGEST_LIMIT as i64)),
            _mm256_and_si256(length_bits, _mm256_set1_epi64x(-(max_len as i64))),
        ));
        _mm256_testz_si256(faults, faults) == 1
    }

    /// # Safety
    /// As for [`Vectors`].
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn pages(run: Run, indices: [*const u32; 2], strides: [u32; 2], len: u32) {
        // The low half of each register is for the remote side.
        let halves = |[local, remote]: [u64; 2]| lanes([remote, remote, local, local]);
        let (bases, strides) = (halves(run.bases), halves(strides.map(u64::from)));
        let [lkey, rkey] = run.keys;
        let data = Data {
            byte_count: len,
            lkey,
            addr: 0,
        };
        let fixed = both(wqe::remote_address(0, rkey), data.encode());
        let segments = |addresses, at| {
            let to_wire = both(remote_shuffle(at, None), data_shuffle(None, None, at));
            _mm256_or_si256(_mm256_shuffle_epi8(addresses, to_wire), fixed)
        };

        let mut writer = Writer::new(&run);
        for group in 0..run.groups {
            let [local, remote] = indices.map(|first| first.wrapping_add(group * GROUP).cast());
            // SAFETY: both arrays have an index for each page.
            let four = unsafe { _mm256_loadu2_m128i(local, remote) };
            let addresses = |two| _mm256_add_epi64(_mm256_mul_epu32(two, strides), bases);
            let (even, odd) = (addresses(four), addresses(_mm256_srli_epi64::<32>(four)));
            for at in [Some(0), Some(8)] {
                // SAFETY: the caller gives a free block and slot for each page.
                unsafe { writer.write([segments(even, at), segments(odd, at)]) };
            }
        }
    }
}

/// # Safety
/// The CPU has AVX2, and both arrays have `len` elements, at least 8.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn largest(first: *const u32, second: *const u32, len: usize) -> [u32; 2] {
    // SAFETY: it is called only where eight elements follow.
    let eight = |array: *const u32, at| unsafe { _mm256_loadu_si256(array.add(at).cast()) };
    // The last eight come first, and may overlap the others.
    let (mut a, mut b, mut at) = (eight(first, len - 8), eight(second, len - 8), 0);
    while at < len - 8 {
        a = _mm256_max_epu32(a, eight(first, at));
        b = _mm256_max_epu32(b, eight(second, at));
        at += 8;
    }
    let both = _mm256_max_epu32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    let high = _mm256_extracti128_si256::<1>(both);
    let both = _mm_max_epu32(_mm256_castsi256_si128(both), high);
    let both = _mm_cvtsi128_si64(_mm_max_epu32(both, _mm_unpackhi_epi64(both, both)));
    [both as u32, (both >> 32) as u32]
}
