//! A request's local data: slices of regions, or bytes copied into the request itself.

use crate::arch::{self, Segment, usually};
use crate::error::PostError;
use crate::mlx5::wqe::{self, INLINE_HEADER_BYTES, SEGMENT_BYTES};
use crate::region::local::Slice;

/// Data to send: a [`Slice`], a reference to a list of them, [`Inline`] or
/// [`InlineGather`](crate::InlineGather).
///
/// Empty slices are left out of the request.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not data that can be sent",
    note = "use `region.slice(..)?`, a reference to a list of slices, or `Inline(bytes)`"
)]
#[doc(alias("sg_list", "ibv_wr_set_sge_list"))]
pub trait Source: Payload {}

/// Buffers for the NIC to fill: a [`Slice`], or a reference to a list of them.
#[diagnostic::on_unimplemented(
    message = "the NIC cannot write into `{Self}`",
    note = "use `region.slice(..)?` or a reference to a list of slices"
)]
pub trait Sink: Payload {}

/// Bytes that are copied into the request when it is pushed, and need no registration.
#[derive(Clone, Copy, Debug)]
#[doc(alias("IBV_SEND_INLINE", "ibv_wr_set_inline_data"))]
pub struct Inline<'d>(pub &'d [u8]);

impl Source for Slice<'_> {}
impl Source for &[Slice<'_>] {}
impl<const N: usize> Source for &[Slice<'_>; N] {}
impl Source for Inline<'_> {}
impl Sink for Slice<'_> {}
impl Sink for &[Slice<'_>] {}
impl<const N: usize> Sink for &[Slice<'_>; N] {}

/// How much one request of a queue may carry. There is always room for one slice.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct PayloadLimits {
    pub(crate) slices: u32,
    pub(crate) inline: u32,
}

#[derive(Clone, Copy)]
pub struct Size {
    pub(crate) segments: u32,
    pub(crate) bytes: u64,
}

/// A size in the form that one comparison tests. Anything unusual passes no test.
#[derive(Clone, Copy)]
pub struct Estimate {
    pub(crate) segments: u32,
    /// It is within the queue's limits.
    fits: bool,
    extent: Extent,
}

#[derive(Clone, Copy)]
enum Extent {
    Bytes(u64),
    /// As a [`Slice`] keeps it, for which empty is unusual.
    LastByte(u64),
}

impl Estimate {
    const UNUSUAL: Self = Self {
        segments: 0,
        fits: false,
        extent: Extent::Bytes(u64::MAX),
    };

    #[inline(always)]
    pub(crate) fn at_most(self, bytes: u64) -> bool {
        usually(self.fits)
            && match self.extent {
                Extent::Bytes(own) => own <= bytes,
                Extent::LastByte(last) => last < bytes,
            }
    }

    #[inline(always)]
    pub(crate) fn is_one_word(self) -> bool {
        self.fits && matches!(self.extent, Extent::Bytes(8) | Extent::LastByte(7))
    }

    /// Whether it is a valid payload, of a size that some request can carry.
    #[inline(always)]
    pub(crate) fn is_usual(self) -> bool {
        self.at_most(u64::MAX)
    }
}

/// Whether the NIC reads a payload or writes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Out,
    In,
}

/// The window that a request binds, and the memory that it opens.
#[derive(Clone, Copy)]
pub struct WindowUse {
    pub(crate) serial: u64,
    pub(crate) rkey: u32,
    pub(crate) memory: wqe::Data,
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
                extent: Extent::Bytes(bytes),
            },
            _ => Estimate::UNUSUAL,
        }
    }

    /// Without what only the other direction needs, which a fast path would load for the slow one.
    #[inline(always)]
    fn slimmed(self, _: Direction) -> Self {
        self
    }

    #[inline(always)]
    fn window(&self) -> Option<WindowUse> {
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
            extent: Extent::LastByte(match direction {
                Direction::Out => self.last_to_read,
                Direction::In => self.last_to_write,
            }),
        }
    }

    #[inline(always)]
    fn slimmed(mut self, direction: Direction) -> Self {
        if direction == Direction::Out {
            self.last_to_write = 0;
        }
        self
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
pub(crate) fn measure_inline(len: usize, limits: &PayloadLimits) -> Result<Size, PostError> {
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
            extent: Extent::Bytes(self.0.len() as u64),
        }
    }

    /// The bytes that libmlx5's `set_data_inl_seg` gives, padded with zeros and in whole segments.
    ///
    /// Of 40 bytes, the header and bytes 0 to 11 make the first segment, and 12 to 27 the second. The
    /// third is a load of bytes 24 to 39, shifted down by the 4 that have been put already.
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
pub(crate) fn segment_of(bytes: u128) -> Segment {
    Segment::new([bytes as u64, (bytes >> 64) as u64])
}

/// The first and the last `N` bytes. `last_chunk` holds a panic that is not always optimised away.
#[inline(always)]
fn ends<const N: usize>(bytes: &[u8]) -> Option<[[u8; N]; 2]> {
    let first = bytes.first_chunk()?;
    Some([*first, *bytes.get(bytes.len() - N..)?.first_chunk()?])
}

/// Loads fewer than 16 bytes, by overlapping loads that stay within them.
#[inline(always)]
pub(crate) fn load_short(bytes: &[u8]) -> u128 {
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
