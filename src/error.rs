//! Why a request or an attachment was refused.

use core::fmt;

/// Why a request was refused. A refused request changes nothing.
///
/// Only [`Full`](Self::Full) goes away by polling and trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PostError {
    /// The queue has no room now.
    Full,
    /// The QP is not ready to send.
    NotReady,
    /// The list has more non-empty slices than the queue allows.
    TooManySlices,
    /// The inline data is longer than the queue allows.
    TooMuchInline,
    /// The message is longer than 1 GiB, a datagram than the MTU of either end, or an SRD SEND than
    /// one packet.
    MessageTooLong,
    /// The range does not lie within the local region.
    OutOfBounds,
    /// The range does not lie within the remote region.
    RemoteOutOfBounds,
    /// The local region lacks [`Access::LOCAL_WRITE`](crate::Access::LOCAL_WRITE).
    NotWritable,
    /// The remote region does not allow the operation.
    RemoteAccessDenied,
    /// The result buffer of an atomic is not 8 bytes long.
    AtomicLength,
    /// The target of an atomic is not aligned to 8 bytes.
    AtomicAlignment,
    /// The device does not offer atomics on this queue.
    AtomicsUnsupported,
    /// The receive queue has never been filled to its depth.
    NothingToRearm,
    /// Two lists of pages differ in length or are empty, or a page has no bytes.
    BadPages,
    /// The device does not offer memory windows, or the ring is too small for a bind.
    WindowsUnsupported,
    /// The range of a window is longer than 2 GiB.
    WindowTooLong,
    /// The region was registered without the right to bind windows to it.
    NotBindable,
    /// An Ethernet frame is shorter than its header.
    FrameTooShort,
    /// The frame is not one that this queue is waiting to get back.
    FrameNotHeld,
    /// The process has given its windows every address that it may, and never uses one twice.
    OutOfAddresses,
    /// The window was closed for good, because it or a region that it held was dropped.
    WindowClosed,
    /// The EFA lacks READ or WRITE, or the QP was not created for inline WRITEs.
    OperationUnsupported,
    /// Of two SRD QPs, only one takes WRITEs with immediate unsolicited.
    UnsolicitedMismatch,
    /// The request has no buffer, and an EFA needs one.
    NoBuffer,
}

impl PostError {
    /// The cause, and the cure where there is one.
    pub const fn message(self) -> &'static str {
        match self {
            Self::Full => {
                "the queue is full: ring, poll its completion queue and try again, or raise its \
                 depth (`send_depth`, `receive_depth`)"
            }
            Self::NotReady => {
                "the QP is not ready to send: it is not connected yet, or it has failed"
            }
            Self::TooManySlices => {
                "the list has more slices than the queue allows: split it, or raise `send_slices`, \
                 `receive_slices` or an SRQ's `max_slices`"
            }
            Self::TooMuchInline => {
                "the inline data is longer than the queue allows: send it from a region, or \
                 raise `max_inline`"
            }
            Self::MessageTooLong => {
                "the message is longer than 1 GiB, a datagram than the MTU of either end, or an \
                 SRD SEND than one packet: split it"
            }
            Self::OutOfBounds => "the range does not lie within the local region",
            Self::RemoteOutOfBounds => "the range does not lie within the remote region",
            Self::NotWritable => "the local region was registered without local write access",
            Self::RemoteAccessDenied => {
                "the remote region was registered without the right that this operation needs"
            }
            Self::AtomicLength => "the result buffer of an atomic must be exactly 8 bytes",
            Self::AtomicAlignment => "the target of an atomic must be aligned to 8 bytes",
            Self::AtomicsUnsupported => "the device does not offer atomics on this queue",
            Self::NothingToRearm => {
                "the receive queue has never been filled: post as many receives as its depth \
                 before re-arming"
            }
            Self::WindowsUnsupported => {
                "the queue cannot bind or invalidate: the device has no memory windows, or \
                 `send_depth` is less than 4"
            }
            Self::WindowTooLong => "a memory window covers at most 2 GiB",
            Self::NotBindable => {
                "the region was registered without the right to bind windows, or is a dma-buf, \
                 which cannot have it"
            }
            Self::OutOfAddresses => "the process has used every address that a window may have",
            Self::WindowClosed => {
                "the window, or a region that it held, has been dropped: allocate another"
            }
            Self::OperationUnsupported => {
                "the queue lacks the operation: older EFAs have no READ or no WRITE, and an inline \
                 WRITE needs `inline_writes`"
            }
            Self::UnsolicitedMismatch => {
                "a WRITE with immediate needs both QPs to take unsolicited WRITEs, or neither: give \
                 them the same `unsolicited_writes`"
            }
            Self::NoBuffer => {
                "an EFA needs a buffer here: give a receive at least one byte, and a send ring a \
                 `placeholder` for empty READs and WRITEs"
            }
            Self::FrameTooShort => "an Ethernet frame has at least 14 bytes",
            Self::FrameNotHeld => "the frame is another queue's, or has been released already",
            Self::BadPages => {
                "the two lists of pages must be equally long, with at least one page of at least \
                 one byte"
            }
        }
    }
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl core::error::Error for PostError {}

/// Why a queue or region could not be attached. A refused attachment changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttachError {
    /// A description breaks the rule that the text states.
    Geometry(&'static str),
    /// The queue has been posted to or polled by other code.
    AlreadyUsed,
    /// The slice of [`Storage`](crate::Storage) is too short.
    StorageTooSmall {
        /// Lines required.
        needed: usize,
        /// Lines supplied.
        given: usize,
    },
    /// The completion queue could overrun if this queue's requests were all flushed.
    CompletionQueueTooSmall {
        /// Completions that the new queue can produce.
        needed: u32,
        /// Entries that no other queue has reserved.
        free: u32,
    },
    /// The completion queue's storage holds no more queues.
    TooManyQueues,
    /// The region table holds no more regions.
    TooManyRegions,
    /// A queue of this kind with this QP number is attached already.
    DuplicateQueue(u32),
    /// The queue is not attached to this completion queue.
    NotAttached,
    /// The shared receive queue already completes on another completion queue.
    SharedQueueTaken,
}

impl fmt::Display for AttachError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Geometry(rule) => write!(f, "bad geometry: {rule}"),
            Self::AlreadyUsed => f.write_str(
                "the queue has been used already: hand it to ringbell straight after creating it, \
                 before any post or poll",
            ),
            Self::StorageTooSmall { needed, given } => {
                write!(f, "the storage has {given} lines: supply at least {needed}")
            }
            Self::CompletionQueueTooSmall { needed, free } => write!(
                f,
                "the queue can produce {needed} completions but its completion queue has room for \
                 {free} more: create a larger completion queue (`capacity`), or lower the queue's depth"
            ),
            Self::TooManyQueues => f.write_str(
                "the completion queue holds no more queues: detach one, or give it more storage",
            ),
            Self::TooManyRegions => {
                f.write_str("the region table is full: release a region, or raise `max_regions`")
            }
            Self::DuplicateQueue(qp) => write!(
                f,
                "QP {qp:#x} is attached already: detach the old queue before reusing its number"
            ),
            Self::NotAttached => f.write_str(
                "the queue is not attached to this completion queue: use the one it was attached to",
            ),
            Self::SharedQueueTaken => f.write_str(
                "the shared receive queue completes on another completion queue: create it with \
                 `several_cqs` set",
            ),
        }
    }
}

impl core::error::Error for AttachError {}

/// Refuses a description unless `holds`.
pub(crate) fn ensure_geometry(holds: bool, rule: &'static str) -> Result<(), AttachError> {
    if holds {
        Ok(())
    } else {
        Err(AttachError::Geometry(rule))
    }
}

/// Whether `pointer` is not null and is a multiple of `alignment`, a power of two.
pub(crate) fn aligned<T>(pointer: *mut T, alignment: usize) -> bool {
    !pointer.is_null() && pointer.addr() & (alignment - 1) == 0
}
