//! A request's local data: slices of regions, or bytes copied into the request itself.

use crate::arch::{self, Segment, usually};
use crate::mlx5::wqe::{self, INLINE_HEADER_BYTES, SEGMENT_BYTES};
use crate::{PostError, Slice};

/// Data to send: a [`Slice`], a reference to a list of them, [`Inline`] or [`InlineGather`].
///
/// Empty slices are left out of the request.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not data that can be sent",
    note = "use `region.slice(..)?`, a reference to a list of slices, or `Inline(bytes)`"
)]
pub trait Source: Payload {}

/// Buffers for the NIC to fill: a [`Slice`], or a reference to a list of them.
#[diagnostic::on_unimplemented(
    message = "the NIC cannot write into `{Self}`",
    note = "use `region.slice(..)?` or a reference to a list of slices"
)]
pub trait Sink: Payload {}

/// Bytes that are copied into the request when it is pushed, and need no registration.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'d>(pub &'d [u8]);

/// Several pieces that are copied into the request, end to end, when it is pushed.
#[derive(Clone, Copy, Debug)]
pub struct InlineGather<'d>(pub &'d [&'d [u8]]);

impl Source for Slice<'_> {}
impl Source for &[Slice<'_>] {}
impl<const N: usize> Source for &[Slice<'_>; N] {}
impl Source for Inline<'_> {}
impl Source for InlineGather<'_> {}
impl Sink for Slice<'_> {}
impl Sink for &[Slice<'_>] {}
impl<const N: usize> Sink for &[Slice<'_>; N] {}

/// How much one request of a queue may carry. There is always room for one slice.
#[derive(Clone, Copy, Debug)]
pub struct PayloadLimits {
    pub(super) slices: u32,
    pub(super) inline: u32,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub(crate) segments: u32,
    pub(crate) bytes: u64,
}

/// A size in the form that one comparison tests. Anything unusual passes no test.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub(super) segments: u32,
    /// It is within the queue's limits.
    fits: bool,
    is_empty: bool,
    last_byte: u64,
}

impl Estimate {
    const UNUSUAL: Self = Self {
        segments: 0,
        fits: false,
        is_empty: false,
        last_byte: u64::MAX,
    };

    #[inline(always)]
    pub(super) fn at_most(self, bytes: u64) -> bool {
        usually(self.fits) && (self.is_empty || self.last_byte < bytes)
    }

    #[inline(always)]
    pub(super) fn is_one_word(self) -> bool {
        self.fits && self.last_byte == 7
    }

    /// Whether it is a valid payload, of a size that some request can carry.
    #[inline(always)]
    pub(super) fn is_usual(self) -> bool {
        self.at_most(u64::MAX)
    }
}

/// Whether the NIC reads a payload or writes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}

/// Unnameable outside the crate, which seals [`Source`] and [`Sink`].
pub trait Payload: Copy {
    /// The exact size, or why the payload cannot be posted.
    fn measure(self, direction: Direction, limits: &PayloadLimits) -> Result<Size, PostError>;

    /// As `measure`, for the fast path. A payload over 1 GiB is unusual.
    #[inline(always)]
    fn estimate(self, direction: Direction, limits: &PayloadLimits) -> Estimate {
        match self.measure(direction, limits) {
            Ok(Size { segments, bytes }) if bytes <= wqe::MAX_MESSAGE.into() => Estimate {
                segments,
                fits: true,
                is_empty: bytes == 0,
                last_byte: bytes.wrapping_sub(1),
            },
            _ => Estimate::UNUSUAL,
        }
    }

    #[inline(always)]
    fn as_binding(&self) -> Option<&crate::Binding<'_>> {
        None
    }

    /// Yields as many segments as `measure` counted, given that it counted some.
    fn encode(self, put: impl FnMut(Segment));
}

impl Payload for Slice<'_> {
    #[inline(always)]
    fn measure(self, direction: Direction, _: &PayloadLimits) -> Result<Size, PostError> {
        if direction == Direction::In && self.last_to_write != self.last_to_read {
            return Err(PostError::NotWritable);
        }
        Ok(Size {
            segments: u32::from(!self.is_empty()),
            bytes: self.len() as u64,
        })
    }

    #[inline(always)]
    fn estimate(self, direction: Direction, _: &PayloadLimits) -> Estimate {
        Estimate {
            segments: 1,
            fits: true,
            is_empty: false,
            last_byte: match direction {
                Direction::Out => self.last_to_read,
                Direction::In => self.last_to_write,
            },
        }
    }

    #[inline(always)]
    fn encode(self, mut put: impl FnMut(Segment)) {
        put(self.segment);
    }
}

impl Payload for &[Slice<'_>] {
    #[inline(always)]
    fn measure(self, direction: Direction, limits: &PayloadLimits) -> Result<Size, PostError> {
        let (mut segments, mut bytes) = (0, 0);
        for slice in self {
            let size = slice.measure(direction, limits)?;
            segments += size.segments;
            bytes += size.bytes;
            if segments > limits.slices {
                return Err(PostError::TooManySlices);
            }
        }
        Ok(Size { segments, bytes })
    }

    #[inline(always)]
    fn encode(self, mut put: impl FnMut(Segment)) {
        for slice in self {
            if !slice.is_empty() {
                put(slice.segment);
            }
        }
    }
}

impl<const N: usize> Payload for &[Slice<'_>; N] {
    #[inline(always)]
    fn measure(self, direction: Direction, limits: &PayloadLimits) -> Result<Size, PostError> {
        self.as_slice().measure(direction, limits)
    }

    #[inline(always)]
    fn encode(self, put: impl FnMut(Segment)) {
        self.as_slice().encode(put);
    }
}

#[inline(always)]
fn measure_inline(len: usize, limits: &PayloadLimits) -> Result<Size, PostError> {
    if len > limits.inline as usize {
        return Err(PostError::TooMuchInline);
    }
    Ok(Size {
        segments: wqe::inline_segments(len as u32),
        bytes: len as u64,
    })
}

impl Payload for Inline<'_> {
    #[inline(always)]
    fn measure(self, _: Direction, limits: &PayloadLimits) -> Result<Size, PostError> {
        measure_inline(self.0.len(), limits)
    }

    #[inline(always)]
    fn estimate(self, _: Direction, limits: &PayloadLimits) -> Estimate {
        Estimate {
            segments: wqe::inline_segments(self.0.len() as u32),
            fits: self.0.len() <= limits.inline as usize,
            is_empty: self.0.is_empty(),
            last_byte: (self.0.len() as u64).wrapping_sub(1),
        }
    }

    /// [`pack`] for one piece, which takes whole loads.
    #[inline(always)]
    fn encode(self, mut put: impl FnMut(Segment)) {
        const FIRST_BYTES: usize = SEGMENT_BYTES - INLINE_HEADER_BYTES;
        let header = Segment::new([wqe::inline_header(self.0.len() as u32).into(), 0]);
        let Some([first, last]) = ends(self.0) else {
            let [first, second] = segment_of(load_short(self.0)).after_four_bytes();
            put(first.or(header));
            if self.0.len() > FIRST_BYTES {
                put(second);
            }
            return;
        };
        put(Segment::of_bytes(first).after_four_bytes()[0].or(header));
        let rest = self.0.get(FIRST_BYTES..).unwrap_or_default();
        let middle = rest.split_last().map_or(rest, |(_, others)| others);
        let mut put_each = |all: &[_]| all.iter().for_each(|&it| put(Segment::of_bytes(it)));
        let mut middle = middle.as_chunks().0;
        while let Some((four, later)) = middle.split_first_chunk::<4>() {
            put_each(four);
            middle = arch::opaque(later);
        }
        if let Some((two, later)) = middle.split_first_chunk::<2>() {
            put_each(two);
            middle = later;
        }
        middle.first_chunk::<1>().inspect(|&one| put_each(one));
        let spare = rest.len().wrapping_neg() % SEGMENT_BYTES;
        put(segment_of(u128::from_le_bytes(last) >> (8 * spare)));
    }
}

#[inline(always)]
fn segment_of(bytes: u128) -> Segment {
    Segment::new([bytes as u64, (bytes >> 64) as u64])
}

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

/// The first and the last `N` bytes. `last_chunk` holds a panic that is not always optimised away.
#[inline(always)]
fn ends<const N: usize>(bytes: &[u8]) -> Option<[[u8; N]; 2]> {
    let first = bytes.first_chunk()?;
    Some([*first, *bytes.get(bytes.len() - N..)?.first_chunk()?])
}

/// Loads fewer than 16 bytes, by overlapping loads that stay within them.
#[inline(always)]
fn load_short(bytes: &[u8]) -> u128 {
    let len = bytes.len();
    if let Some([first, last]) = ends(bytes) {
        let high = u64::from_le_bytes(last) >> 8 >> (8 * (15 - len));
        u128::from(u64::from_le_bytes(first)) | u128::from(high) << 64
    } else if let Some([first, last]) = ends(bytes) {
        let [first, last] = [first, last].map(|four| u64::from(u32::from_le_bytes(four)));
        (first | last << (8 * (len - 4))).into()
    } else {
        let packed = (bytes.iter().rev()).fold(0, |packed, &byte| packed << 8 | u32::from(byte));
        packed.into()
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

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
