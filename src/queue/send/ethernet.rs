//! Sending raw Ethernet frames.

use super::batch::Batch;
use super::op::{Limits, Operands};
use super::request::Request;
use crate::arch::Segment;
use crate::mlx5::wqe::opcode;
use crate::queue::payload::{Estimate, Payload};
use crate::queue::transport::sealed::Sealed;
use crate::{PostError, Source, Transport};

/// Raw Ethernet. Its QPs only send: a [`FrameQueue`](crate::FrameQueue) receives.
#[derive(Debug)]
pub enum Ethernet {}

impl Sealed for Ethernet {
    const QP_TYPE: u32 = 8;
    const ADDRESS_SEGMENTS: u32 = 2;
}

impl Transport for Ethernet {
    const DATAGRAM: bool = true;
    const RELIABLE: bool = false;
}

/// The bytes of a frame that every device accepts inline: two addresses, a VLAN tag and a type.
pub const FRAME_HEADER: usize = 18;

/// A frame whose first `INLINE` bytes are copied into the request.
#[derive(Clone, Copy, Debug)]
pub struct SendFrame<const INLINE: usize> {
    header: [u8; INLINE],
    checksums: u8,
}

impl<const INLINE: usize> Operands for SendFrame<INLINE> {
    const SEGMENTS: u32 = (14 + INLINE as u32).div_ceil(16);

    #[inline(always)]
    fn admits(&self, size: Estimate, limits: &Limits) -> bool {
        size.at_most(limits.message.saturating_sub(INLINE as u32).into())
            && (INLINE != 0 || !size.at_most(13))
    }

    #[inline(always)]
    fn check(&self, bytes: u32, limits: &Limits) -> Result<(), PostError> {
        match bytes + INLINE as u32 {
            ..14 => Err(PostError::FrameTooShort),
            whole if whole > limits.message => Err(PostError::MessageTooLong),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn encode(&self, mut put: impl FnMut(Segment)) {
        let mut bytes = [0; 32];
        (bytes[4], bytes[13]) = (self.checksums, INLINE as u8);
        bytes[14..14 + INLINE].copy_from_slice(&self.header);
        let word = |nth: usize| u64::from_le_bytes(core::array::from_fn(|at| bytes[8 * nth + at]));
        put(Segment::new([word(0), word(1)]));
        if INLINE != 0 {
            put(Segment::new([word(2), word(3)]));
        }
    }
}

type Open<'b, 'q, const INLINE: usize, P> = Request<'b, 'q, Ethernet, SendFrame<INLINE>, P>;

impl<'q> Batch<'q, Ethernet> {
    /// Sends `header` followed by `rest`. The NIC pads the frame and adds its check sequence.
    #[inline(always)]
    pub fn send_frame<P: Source>(
        &mut self,
        header: &[u8; FRAME_HEADER],
        rest: P,
    ) -> Open<'_, 'q, FRAME_HEADER, P> {
        let (header, checksums) = (*header, 0);
        Request::new(self, opcode::SEND, SendFrame { header, checksums }, rest)
    }

    /// Sends a frame of which the CPU reads nothing, as one in GPU memory needs. A ConnectX-4 fails
    /// it, and so does a port that is set to require inline headers.
    #[inline(always)]
    pub fn send_whole_frame<P: Source>(&mut self, frame: P) -> Open<'_, 'q, 0, P> {
        let (header, checksums) = ([], 0);
        Request::new(self, opcode::SEND, SendFrame { header, checksums }, frame)
    }
}

impl<const INLINE: usize, P: Payload> Open<'_, '_, INLINE, P> {
    /// Has the NIC fill in the IPv4 checksum, and that of TCP or UDP.
    #[inline(always)]
    pub fn checksums(mut self) -> Self {
        const NETWORK_AND_TRANSPORT: u8 = 0xc0;
        self.work.operands.checksums = NETWORK_AND_TRANSPORT;
        self
    }
}
