//! Bulk encoding with AVX-512.
//!
//! Two registers hold every 32-bit field of four requests, byte-swapped. One permutation then picks
//! out a whole block.

use core::arch::x86_64::*;

use crate::arch::Segment;
use crate::bulk::vector::{GROUP, Job, LARGEST_LIMIT, Run, Vectors};
use crate::mlx5::wqe::{self, Data};

/// # Safety
/// As for [`Job::run`].
#[target_feature(enable = "avx512f,avx512bw")]
pub(super) unsafe fn run(job: impl Job) -> u32 {
    // SAFETY: the CPU has AVX-512.
    unsafe { job.run::<Avx512>() }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn words(words: [u64; 8]) -> __m512i {
    // SAFETY: both types are 64 bytes of which any pattern is valid.
    unsafe { core::mem::transmute(words) }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn fields(fields: [u32; 16]) -> __m512i {
    // SAFETY: both types are 64 bytes of which any pattern is valid.
    unsafe { core::mem::transmute(fields) }
}

/// The same sixteen bytes in each quarter.
#[inline]
#[target_feature(enable = "avx512f")]
fn quarters(pair: [u64; 2]) -> __m512i {
    _mm512_broadcast_i32x4(Segment::new(pair).0)
}

/// For each field of the `nth` block of four, its place in a [`Writer`]'s `rest`, or from 16 among
/// the addresses. The wire format's encoders give it, when their fields are those places.
const fn order(nth: u32) -> [u32; 16] {
    // Where `rest` has the shared fields.
    const CONTROL: [u32; 3] = [2, 3, 6];
    const ZERO: u32 = 7;
    const KEYS: [u32; 2] = [10, 11];
    // Counted so that a field which an encoder leaves as 0 comes from `ZERO`.
    const fn address_at(first: u32) -> u64 {
        ((first ^ ZERO) as u64) << 32 | ((first + 1) ^ ZERO) as u64
    }
    let own = 4 * nth;
    let remote = wqe::remote_address(address_at(18 + own), KEYS[1] ^ ZERO);
    let data = Data {
        byte_count: (own + 1) ^ ZERO,
        lkey: KEYS[0] ^ ZERO,
        addr: address_at(16 + own),
    };
    let words = [remote[0], remote[1], data.encode()[0], data.encode()[1]];
    let mut order = [ZERO; 16];
    (order[0], order[1], order[2], order[3]) = (own, CONTROL[0], CONTROL[1], CONTROL[2]);
    let mut at = 0;
    while at < 8 {
        order[4 + at] ^= u32::from_be((words[at / 2] >> (32 * (at % 2))) as u32);
        at += 1;
    }
    order
}

/// Writes requests four at a time. Each has a quarter of every register.
struct Writer {
    blocks: *mut __m512i,
    slots: *mut __m512i,
    /// Each quarter has its control segment's first field, a place for its length, and two of the
    /// fields that all share.
    rest: __m512i,
    rest_step: __m512i,
    four_slots: __m512i,
    slot_step: __m512i,
}

impl Writer {
    /// `len` stands until [`set_lengths`](Self::set_lengths).
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn new(run: &Run, len: u32) -> Self {
        let ramp = |[a, b]: [u64; 2]| words([0, 0, a, b, 2 * a, 2 * b, 3 * a, 3 * b]);
        let by_group = |step: [u64; 2]| quarters(step.map(|word| GROUP as u64 * word));
        let [local_key, remote_key, len] = [run.keys[0], run.keys[1], len].map(u32::to_be);
        let others = _mm_setr_epi32(local_key as i32, remote_key as i32, len as i32, 0);
        let rest = _mm512_permutex2var_epi32(
            _mm512_castsi128_si512(run.control.0),
            fields([0, 18, 1, 2, 0, 18, 3, 19, 0, 18, 16, 17, 0, 18, 19, 19]),
            _mm512_castsi128_si512(others),
        );
        Self {
            blocks: run.blocks.cast(),
            slots: run.slots.cast(),
            rest: _mm512_add_epi32(rest, ramp(run.control_step)),
            rest_step: by_group(run.control_step),
            four_slots: _mm512_add_epi64(quarters(run.slot), ramp(run.slot_step)),
            slot_step: by_group(run.slot_step),
        }
    }

    /// Each quarter of `lengths` starts with its request's.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn set_lengths(&mut self, lengths: __m512i) {
        let swapped = quarters([0x0001_0203 << 32, 0]);
        self.rest = _mm512_mask_shuffle_epi8(self.rest, 0x00f0_00f0_00f0_00f0, lengths, swapped);
    }

    /// Each quarter of `addresses` has its request's local and remote address.
    ///
    /// # Safety
    /// The next four blocks and slots are free.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn write(&mut self, addresses: __m512i) {
        let swap_words = quarters([0x0001_0203_0405_0607, 0x0809_0a0b_0c0d_0e0f]);
        let addresses = _mm512_shuffle_epi8(addresses, swap_words);
        for (nth, order) in const { [order(0), order(1), order(2), order(3)] }
            .into_iter()
            .enumerate()
        {
            let block = _mm512_permutex2var_epi32(self.rest, fields(order), addresses);
            // SAFETY: the block is free and aligned. A whole store is faster than a masked one.
            unsafe { _mm512_store_si512(self.blocks.add(nth), block) };
        }
        // SAFETY: the four slots are free.
        unsafe { _mm512_storeu_si512(self.slots, self.four_slots) };
        (self.blocks, self.slots) = (self.blocks.wrapping_add(GROUP), self.slots.wrapping_add(1));
        self.rest = _mm512_add_epi32(self.rest, self.rest_step);
        self.four_slots = _mm512_add_epi64(self.four_slots, self.slot_step);
    }
}

struct Avx512;

impl Vectors for Avx512 {
    /// # Safety
    /// As for [`Vectors`].
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn transfers(
        run: Run,
        transfers: *const [u64; 3],
        limits: [u64; 2],
        max_len: u64,
    ) -> bool {
        let (bases, limits) = (quarters(run.bases), quarters(limits));
        let mut writer = Writer::new(&run, 0);
        let (mut offset_bits, mut length_bits) = (_mm512_setzero_si512(), _mm512_setzero_si512());
        for group in 0..run.groups {
            let first = transfers.wrapping_add(group * GROUP).cast::<u64>();
            // SAFETY: these are the first eight and the last eight words of four transfers.
            let [front, back] =
                [0, 4].map(|at| unsafe { _mm512_loadu_si512(first.add(at).cast()) });
            let [offsets, lengths] = [[0, 1, 3, 4, 6, 7, 13, 14], [2, 2, 5, 5, 12, 12, 15, 15]]
                .map(|order| _mm512_permutex2var_epi64(front, words(order), back));

            let spare = _mm512_sub_epi64(_mm512_sub_epi64(limits, offsets), lengths);
            offset_bits = _mm512_or_si512(offset_bits, _mm512_or_si512(offsets, spare));
            let last_bytes = _mm512_add_epi64(lengths, _mm512_set1_epi64(-1));
            length_bits = _mm512_or_si512(length_bits, last_bytes);

            writer.set_lengths(lengths);
            // SAFETY: the caller gives a free block and slot for each transfer.
            unsafe { writer.write(_mm512_add_epi64(offsets, bases)) };
        }

        // With small fields nothing has wrapped, so a high bit in `spare` is a true overshoot.
        _mm512_test_epi64_mask(offset_bits, _mm512_set1_epi64(!LARGEST_LIMIT as i64)) == 0
            && _mm512_test_epi64_mask(length_bits, _mm512_set1_epi64(-(max_len as i64))) == 0
    }

    /// # Safety
    /// As for [`Vectors`].
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    unsafe fn pages(run: Run, indices: [*const u32; 2], strides: [u32; 2], len: u32) {
        let (bases, strides) = (quarters(run.bases), quarters(strides.map(u64::from)));
        let interleave = fields([0, 0, 16, 0, 1, 0, 17, 0, 2, 0, 18, 0, 3, 0, 19, 0]);
        let mut writer = Writer::new(&run, len);
        for group in 0..run.groups {
            let [local, remote] = indices.map(|first| {
                // SAFETY: both arrays have an index for each page.
                _mm512_castsi128_si512(unsafe { _mm_loadu_si128(first.add(group * GROUP).cast()) })
            });
            let indices = _mm512_permutex2var_epi32(local, interleave, remote);
            // SAFETY: the caller gives a free block and slot for each page.
            unsafe { writer.write(_mm512_add_epi64(_mm512_mul_epu32(indices, strides), bases)) };
        }
    }
}

#[test]
fn a_block_takes_its_fields_from_their_places() {
    assert_eq!(
        order(0),
        [0, 2, 3, 6, 18, 19, 11, 7, 1, 10, 16, 17, 7, 7, 7, 7]
    );
    assert_eq!(
        order(3),
        [12, 2, 3, 6, 30, 31, 11, 7, 13, 10, 28, 29, 7, 7, 7, 7]
    );
}
