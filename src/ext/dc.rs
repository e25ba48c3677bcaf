//! Dynamically connected initiators. A target is only a QP number on a shared receive queue.

use core::fmt;

use crate::arch::Segment;
use crate::ext::routed::{Route, Routed};
use crate::mlx5::wqe::ADDRESS_VECTOR_BYTES;
use crate::queue::send::destination::Destination;
use crate::queue::transport::sealed::Sealed;
use crate::queue::transport::{BindsWindows, Transport};

/// A dynamically connected initiator: the operations of RC, to any number of targets.
#[derive(Debug)]
pub enum DC {}

impl Sealed for DC {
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
        Self {
            vector: Destination::with_key(address_vector, target, access_key),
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
