//! Dynamically connected initiators. A target is only a QP number on a shared receive queue.

use core::fmt;

use super::routed::{Route, Routed};
use crate::arch::Segment;
use crate::mlx5::wqe::ADDRESS_VECTOR_BYTES;
use crate::queue::transport::sealed::Sealed;
use crate::{BindsWindows, Destination, Transport};

/// A dynamically connected initiator: the operations of RC, to any number of targets.
#[derive(Debug)]
pub enum DC {}

impl Sealed for DC {
    const QP_TYPE: u32 = 0xff;
    const ADDRESS_SEGMENTS: u32 = DcDestination::SEGMENTS;
}

impl Transport for DC {
    const DATAGRAM: bool = false;
    const RELIABLE: bool = true;
}

impl BindsWindows for DC {}

impl Routed for DC {
    type Destination = DcDestination;
}

/// A DC target, ready to be copied into requests.
#[derive(Clone, Copy)]
pub struct DcDestination {
    pub(crate) vector: Destination,
    /// The target answers fewer READs and atomics at once than the initiator would send.
    pub(crate) is_shallow: bool,
}

impl DcDestination {
    /// Joins an address handle's vector (`*mlx5dv_ah::av`) with a target's number and access key.
    pub fn new(address_vector: [u8; ADDRESS_VECTOR_BYTES], target: u32, access_key: u64) -> Self {
        // A datagram's vector differs only in the key, which is its first word.
        let mut vector = Destination::new(address_vector, target, 0);
        vector.segments[0] = vector.segments[0].or(Segment::new([access_key.to_be(), 0]));
        Self {
            vector,
            is_shallow: false,
        }
    }
}

impl Route for DcDestination {
    const SEGMENTS: u32 = 3;

    #[inline(always)]
    fn fences_fetches(&self) -> bool {
        self.is_shallow
    }

    #[inline(always)]
    fn encode(&self, put: impl FnMut(Segment)) {
        self.vector.segments.into_iter().for_each(put);
    }
}

impl fmt::Debug for DcDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dc{:?}", self.vector)
    }
}
