//! The hardware rules that the sim enforces.

use std::fmt;

/// A rule of the hardware. `rule as u8` is its number in `docs/sim.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u8)]
pub enum Rule {
    /// The control segment has the right index, QP number and size.
    ControlSegment = 1,
    /// Data segments are not empty, and inline data fits and is allowed.
    DataSegment = 2,
    /// An atomic is aligned, 8 bytes long and enabled.
    Atomic = 3,
    /// The fence mode is a defined one, and the WQE after a UMR has the small fence.
    Fence = 4,
    /// The QP's type and state allow the operation.
    Operation = 5,
    /// A published WQE and its buffers belong to the device until it completes.
    Ownership = 6,
    /// Keys, ranges and rights match.
    Protection = 7,
    /// Records and doorbells move forward by whole WQEs, behind their barriers.
    Publication = 8,
    /// A doorbell is one 64-bit store to a register.
    DoorbellStore = 9,
    /// A barrier follows each 8-byte doorbell on a write-combining register, and comes between a
    /// copy and another thread's doorbell.
    WriteCombining = 10,
    /// A BlueFlame copy is whole, in order, alone and equal to the ring's.
    BlueFlame = 11,
    /// Receive lists are terminated, and their rings and links are sound.
    ReceiveQueue = 12,
    /// A CQ has room, and its consumer index follows the producer's.
    CqOverrun = 14,
    /// A result that arrives inside a CQE has a CQE to arrive in.
    ScatterToCqe = 15,
    /// A CQ is armed with the current sequence number.
    Arming = 18,
    /// EFA: no more than `max_batch` WQEs are written between two doorbells.
    BatchLimit = 20,
    /// EFA: a WQE has the phase of its lap.
    Phase = 21,
    /// EFA: all of a slot is written before its doorbell.
    WholeSlot = 22,
    /// EFA: nothing is loaded from the send ring.
    RingLoad = 23,
    /// EFA: reserved bits are zero.
    Reserved = 24,
}

impl Rule {
    fn name(self) -> &'static str {
        match self {
            Self::ControlSegment => "control segment",
            Self::DataSegment => "data segment",
            Self::Atomic => "atomic",
            Self::Fence => "fence",
            Self::Operation => "operation",
            Self::Ownership => "ownership",
            Self::Protection => "protection",
            Self::Publication => "publication",
            Self::DoorbellStore => "doorbell store",
            Self::WriteCombining => "write combining",
            Self::BlueFlame => "BlueFlame",
            Self::ReceiveQueue => "receive queue",
            Self::CqOverrun => "CQ overrun",
            Self::ScatterToCqe => "scatter to CQE",
            Self::Arming => "arming",
            Self::BatchLimit => "batch limit",
            Self::Phase => "phase",
            Self::WholeSlot => "whole slot",
            Self::RingLoad => "ring load",
            Self::Reserved => "reserved bits",
        }
    }
}

/// One breach of a [`Rule`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule that was broken.
    pub rule: Rule,
    /// What happened, and on which queue.
    pub detail: String,
    /// The WQE concerned, decoded.
    pub wqe: Option<String>,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "rule {} ({}): {}",
            self.rule as u8,
            self.rule.name(),
            self.detail
        )?;
        self.wqe.iter().try_for_each(|wqe| write!(f, "\n    {wqe}"))
    }
}
