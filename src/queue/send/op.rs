//! Each operation's own segments, and what it checks.

use crate::arch::{self, Segment};
use crate::error::PostError;
use crate::mlx5::wqe;
use crate::queue::payload::{Direction, Estimate, PayloadLimits};
use crate::queue::send::destination::Destination;
use crate::queue::send::ring::AtomicOrder;
use crate::region::registration::Access;
use crate::region::remote::RemoteAddress;

/// What one queue allows in a request.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Limits {
    pub payload: PayloadLimits,
    pub message: u32,
    pub atomics: Option<AtomicOrder>,
    pub results_in_cqe: bool,
    pub windows: bool,
}

/// The segments between an operation's control segment and its payload. Unnameable outside the
/// crate, which seals [`Op`].
pub trait Operands: Copy {
    const SEGMENTS: u32;
    /// `In` if the NIC writes the buffers.
    const DIRECTION: Direction = Direction::Out;
    /// Whether the next request needs a fence.
    const CHANGES_KEY: bool = false;
    const INVALIDATES: bool = false;

    /// More bits of the control segment, such as `opmod`, and none of its index or QP number.
    #[inline(always)]
    fn control(&self) -> Segment {
        Segment::new([0, 0])
    }

    /// A quick test that implies `check`.
    #[inline(always)]
    fn admits(&self, size: Estimate, _: &Limits) -> bool {
        size.is_usual()
    }

    /// Says why a payload of `bytes`, within the queue's message limit, cannot be posted.
    #[inline(always)]
    fn check(&self, _bytes: u32, _: &Limits) -> Result<(), PostError> {
        Ok(())
    }

    /// Yields `SEGMENTS` segments.
    fn encode(&self, put: impl FnMut(Segment));
}

/// Any operation.
pub trait Op: Operands {}
impl<O: Operands> Op for O {}

/// An operation that can carry an immediate: a SEND or a WRITE.
#[diagnostic::on_unimplemented(message = "only a SEND or a WRITE carries an immediate")]
pub trait Message: Op {}
impl Message for Send {}
impl Message for SendTo<'_> {}
impl Message for Write {}

/// A SEND to the connected peer.
#[derive(Clone, Copy, Debug)]
pub struct Send(pub(crate) ());

/// A datagram.
#[derive(Clone, Copy, Debug)]
pub struct SendTo<'d>(pub(crate) &'d Destination);

/// An RDMA WRITE.
#[derive(Clone, Copy, Debug)]
pub struct Write(pub(crate) RemoteAddress);

/// An RDMA READ.
#[derive(Clone, Copy, Debug)]
pub struct Read(pub(crate) RemoteAddress);

/// A compare-and-swap or a fetch-and-add.
#[derive(Clone, Copy, Debug)]
pub struct Atomic {
    pub(crate) target: RemoteAddress,
    pub(crate) swap_add: u64,
    pub(crate) compare: u64,
}

impl Atomic {
    #[inline(always)]
    pub(crate) fn fetch_add(target: RemoteAddress, addend: u64) -> Self {
        Self::compare_swap(target, 0, addend)
    }

    #[inline(always)]
    pub(crate) fn compare_swap(target: RemoteAddress, compare: u64, swap_add: u64) -> Self {
        Self {
            target,
            swap_add,
            compare,
        }
    }
}

/// A request that does nothing.
#[derive(Clone, Copy, Debug)]
pub struct Nop(pub(crate) ());

impl Operands for Send {
    const SEGMENTS: u32 = 0;

    #[inline(always)]
    fn encode(&self, _: impl FnMut(Segment)) {}
}

impl Operands for Nop {
    const SEGMENTS: u32 = 0;

    #[inline(always)]
    fn admits(&self, _: Estimate, _: &Limits) -> bool {
        true
    }

    #[inline(always)]
    fn encode(&self, _: impl FnMut(Segment)) {}
}

impl Operands for SendTo<'_> {
    const SEGMENTS: u32 = 3;

    #[inline(always)]
    fn admits(&self, size: Estimate, limits: &Limits) -> bool {
        size.at_most(limits.message.min(self.0.mtu()).into())
    }

    #[inline(always)]
    fn check(&self, bytes: u32, _: &Limits) -> Result<(), PostError> {
        (bytes <= self.0.mtu())
            .then_some(())
            .ok_or(PostError::MessageTooLong)
    }

    #[inline(always)]
    fn encode(&self, put: impl FnMut(Segment)) {
        self.0.vector().into_iter().for_each(put);
    }
}

/// A WRITE and a READ have the same segment, and differ in the right that they need.
macro_rules! has_remote_address {
    ($operation:ident, $direction:expr, $right:expr) => {
        impl Operands for $operation {
            const SEGMENTS: u32 = 1;
            const DIRECTION: Direction = $direction;

            #[inline(always)]
            fn admits(&self, size: Estimate, _: &Limits) -> bool {
                match $direction {
                    Direction::Out => size.at_most(self.0.write_limit),
                    Direction::In => {
                        arch::usually(self.0.allows($right))
                            && size.at_most(self.0.remaining.into())
                    }
                }
            }

            #[inline(always)]
            fn check(&self, bytes: u32, _: &Limits) -> Result<(), PostError> {
                self.0.check($right, bytes)
            }

            #[inline(always)]
            fn encode(&self, mut put: impl FnMut(Segment)) {
                put(self.0.segment);
            }
        }
    };
}

has_remote_address!(Write, Direction::Out, Access::REMOTE_WRITE);
has_remote_address!(Read, Direction::In, Access::REMOTE_READ);

impl Operands for Atomic {
    const SEGMENTS: u32 = 2;
    const DIRECTION: Direction = Direction::In;

    #[inline(always)]
    fn admits(&self, size: Estimate, limits: &Limits) -> bool {
        let target = &self.target;
        arch::usually(size.is_one_word())
            && arch::usually(target.allows(Access::REMOTE_ATOMIC))
            && arch::usually(target.remaining >= 8)
            && arch::usually(target.is_word_aligned())
            && limits.atomics.is_some()
    }

    #[inline(always)]
    fn check(&self, bytes: u32, limits: &Limits) -> Result<(), PostError> {
        if limits.atomics.is_none() {
            return Err(PostError::AtomicsUnsupported);
        }
        if bytes != 8 {
            return Err(PostError::AtomicLength);
        }
        self.target.check(Access::REMOTE_ATOMIC, bytes)?;
        if !self.target.is_word_aligned() {
            return Err(PostError::AtomicAlignment);
        }
        Ok(())
    }

    #[inline(always)]
    fn encode(&self, mut put: impl FnMut(Segment)) {
        put(self.target.segment);
        put(Segment::new(wqe::atomic(self.swap_add, self.compare)));
    }
}
