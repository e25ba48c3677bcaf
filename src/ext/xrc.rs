//! The sending side of extended reliable connections.

use core::fmt;

use crate::arch::Segment;
use crate::ext::routed::{Route, Routed};
use crate::mlx5::wqe;
use crate::queue::transport::sealed::Sealed;
use crate::queue::transport::{BindsWindows, Transport};

/// The sending end of an extended reliable connection: the operations of RC, to any shared receive
/// queue in the XRC domain of its one target.
#[derive(Debug)]
pub enum XRC {}

impl Sealed for XRC {
    const ADDRESS_SEGMENTS: u32 = XrcDestination::SEGMENTS;
}

impl Transport for XRC {
    const DATAGRAM: bool = false;
    const RELIABLE: bool = true;
}

impl BindsWindows for XRC {}

impl Routed for XRC {
    type Destination = XrcDestination;
}

/// A peer's XRC receive queue, ready to be copied into requests. A WRITE, a READ or an atomic needs
/// one too: it reaches the regions of that queue's protection domain.
#[derive(Clone, Copy)]
pub struct XrcDestination(Segment);

impl XrcDestination {
    /// Takes the queue's number (`ibv_get_srq_num`), which has 24 bits.
    #[inline]
    pub fn new(srq_number: u32) -> Self {
        Self(Segment::new(wqe::xrc(srq_number)))
    }
}

impl Route for XrcDestination {
    const SEGMENTS: u32 = 1;

    #[inline(always)]
    fn encode(&self, mut put: impl FnMut(Segment)) {
        put(self.0);
    }
}

impl fmt::Debug for XrcDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = wqe::decode_xrc(self.0.words());
        write!(f, "XrcDestination(SRQ {number:#x})")
    }
}
