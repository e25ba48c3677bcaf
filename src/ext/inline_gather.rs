//! Inline data that comes in several pieces.

use crate::arch::Segment;
use crate::error::PostError;
use crate::mlx5::wqe::{self, INLINE_HEADER_BYTES, SEGMENT_BYTES};
use crate::queue::payload::{
    Direction, Payload, PayloadLimits, Size, Source, load_short, measure_inline, segment_of,
};

/// Several pieces that are copied into the request, end to end, when it is pushed.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "ibv_wr_set_inline_data_list")]
pub struct InlineGather<'d>(pub &'d [&'d [u8]]);

impl Source for InlineGather<'_> {}

impl InlineGather<'_> {
    #[inline(always)]
    fn len(self) -> usize {
        (self.0.iter()).fold(0, |sum, piece| piece.len().saturating_add(sum))
    }
}

impl Payload for InlineGather<'_> {
    #[inline(always)]
    fn measure(self, _: Direction, limits: &PayloadLimits) -> Result<Size, PostError> {
        measure_inline(self.len(), limits)
    }

    #[inline(always)]
    fn encode(self, put: impl FnMut(Segment)) {
        pack(self.len(), self.0.iter().copied(), put);
    }
}

/// Yields the inline segments of `pieces`, which have `len` bytes in all.
#[inline(always)]
pub(crate) fn pack<'p>(
    len: usize,
    pieces: impl Iterator<Item = &'p [u8]>,
    put: impl FnMut(Segment),
) {
    let mut packer = Packer::new(len, put);
    for piece in pieces {
        packer.append(piece);
    }
    packer.finish();
}

/// Cuts an inline header and its data into whole segments, in registers.
struct Packer<F> {
    pending: u128,
    /// Bytes in `pending`: always fewer than a segment.
    filled: usize,
    put: F,
}

impl<F: FnMut(Segment)> Packer<F> {
    #[inline(always)]
    fn new(len: usize, put: F) -> Self {
        Self {
            pending: wqe::inline_header(len as u32).into(),
            filled: INLINE_HEADER_BYTES,
            put,
        }
    }

    #[inline(always)]
    fn emit(&mut self, bytes: u128) {
        (self.put)(segment_of(bytes));
    }

    #[inline(always)]
    fn append(&mut self, mut bytes: &[u8]) {
        if self.filled != 0 {
            let Some((top_up, rest)) = bytes.split_at_checked(SEGMENT_BYTES - self.filled) else {
                self.pending |= load_short(bytes) << (8 * self.filled);
                self.filled += bytes.len();
                return;
            };
            self.emit(self.pending | load_short(top_up) << (8 * self.filled));
            bytes = rest;
        }
        let (whole, rest) = bytes.as_chunks::<SEGMENT_BYTES>();
        for &chunk in whole {
            self.emit(u128::from_le_bytes(chunk));
        }
        (self.pending, self.filled) = (load_short(rest), rest.len());
    }

    #[inline(always)]
    fn finish(mut self) {
        if self.filled != 0 {
            self.emit(self.pending);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;
    use crate::queue::payload::Inline;

    #[test]
    fn inline_pieces_pack_end_to_end_however_they_are_cut() {
        let data: Vec<u8> = (1..=70).collect();
        for len in 1..=data.len() {
            let mut expected = (1 << 31 | len as u32).to_be_bytes().to_vec();
            expected.extend(&data[..len]);
            expected.resize(expected.len().next_multiple_of(16), 0);
            let mut whole = Vec::<u8>::new();
            Inline(&data[..len])
                .encode(|it| whole.extend(it.words().map(u64::to_le_bytes).as_flattened()));
            assert_eq!(whole, expected, "{len} bytes in one piece");
            for (a, b) in (0..=len).flat_map(|a| (a..=len).map(move |b| (a, b))) {
                let mut packed = Vec::<u8>::new();
                InlineGather(&[&data[..a], &data[a..b], &data[b..len]]).encode(|segment| {
                    packed.extend(segment.words().map(u64::to_le_bytes).as_flattened());
                });
                assert_eq!(packed, expected, "{len} bytes cut at {a} and {b}");
            }
        }
    }
}
