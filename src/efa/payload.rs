//! A request's local data.

use crate::error::PostError;
use crate::ext::inline_gather::InlineGather;
use crate::queue::payload::Inline;
use crate::region::local::Slice;

/// Data to send: a [`Slice`], a reference to a list of them, [`Inline`] or [`InlineGather`].
///
/// Empty slices are left out of the request.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not data that can be sent",
    note = "use `region.slice(..)?`, a reference to a list of slices, or `Inline(bytes)`"
)]
pub trait Source: Payload {}

/// Buffers for the device to fill: a [`Slice`], or a reference to a list of them.
#[diagnostic::on_unimplemented(
    message = "the device cannot write into `{Self}`",
    note = "use `region.slice(..)?` or a reference to a list of slices"
)]
pub trait Sink: Payload {}

#[derive(Clone, Copy)]
pub enum Data<'d> {
    Slices(&'d [Slice<'d>]),
    Inline(&'d [&'d [u8]]),
}

/// Unnameable outside the crate, which seals [`Source`] and [`Sink`].
pub trait Payload: Copy {
    fn data(&self) -> Data<'_>;

    /// The usual case, which has a path of its own.
    #[inline(always)]
    fn lone_slice(&self) -> Option<Slice<'_>> {
        None
    }
}

impl Source for Slice<'_> {}
impl Sink for Slice<'_> {}
impl Payload for Slice<'_> {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Slices(core::slice::from_ref(self))
    }

    #[inline(always)]
    fn lone_slice(&self) -> Option<Slice<'_>> {
        Some(*self)
    }
}

impl Source for &[Slice<'_>] {}
impl Sink for &[Slice<'_>] {}
impl Payload for &[Slice<'_>] {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Slices(self)
    }
}

impl<const N: usize> Source for &[Slice<'_>; N] {}
impl<const N: usize> Sink for &[Slice<'_>; N] {}
impl<const N: usize> Payload for &[Slice<'_>; N] {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Slices(*self)
    }
}

impl Source for Inline<'_> {}
impl Payload for Inline<'_> {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Inline(core::slice::from_ref(&self.0))
    }
}

impl Source for InlineGather<'_> {}
impl Payload for InlineGather<'_> {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::Inline(self.0)
    }
}

/// The slices that go into a request.
#[inline(always)]
pub(crate) fn filled<'s>(slices: &'s [Slice<'s>]) -> impl Iterator<Item = Slice<'s>> {
    slices.iter().copied().filter(|slice| !slice.is_empty())
}

#[inline(always)]
pub(crate) fn require(holds: bool, otherwise: PostError) -> Result<(), PostError> {
    crate::arch::usually(holds).then_some(()).ok_or(otherwise)
}

#[inline(always)]
pub(crate) fn require_writable(slice: Slice<'_>) -> Result<(), PostError> {
    require(
        slice.last_to_write == slice.last_to_read,
        PostError::NotWritable,
    )
}
