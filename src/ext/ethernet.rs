//! Sending raw Ethernet frames.

use crate::arch::Segment;
use crate::error::PostError;
use crate::mlx5::ethernet::{L3_AND_L4_CSUM, eth_seg, eth_segments};
use crate::mlx5::wqe::opcode;
use crate::queue::payload::{Estimate, Payload, Source};
use crate::queue::send::batch::Batch;
use crate::queue::send::op::{Limits, Operands};
use crate::queue::send::request::Request;
use crate::queue::transport::Transport;
use crate::queue::transport::sealed::Sealed;

/// Raw Ethernet. Its QPs only send: a [`FrameQueue`](crate::FrameQueue) receives.
#[derive(Debug)]
pub enum Ethernet {}

impl Sealed for Ethernet {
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
    const SEGMENTS: u32 = eth_segments(INLINE);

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
        let [first, second] = eth_seg(self.checksums, &self.header);
        put(Segment::new(first));
        if INLINE != 0 {
            put(Segment::new(second));
        }
    }
}

type Open<'b, 'q, const INLINE: usize, P> = Request<'b, 'q, Ethernet, SendFrame<INLINE>, P>;

impl<'q> Batch<'q, Ethernet> {
    /// `ibv_wr_send` on a raw packet QP: sends `header` followed by `rest`. The NIC pads the frame and
    /// adds its check sequence.
    #[doc(alias = "IBV_QPT_RAW_PACKET")]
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
    #[doc(alias = "IBV_SEND_IP_CSUM")]
    #[inline(always)]
    pub fn checksums(mut self) -> Self {
        self.work.operands.checksums = L3_AND_L4_CSUM;
        self
    }
}
