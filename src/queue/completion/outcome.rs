//! What a poll reports.

use core::fmt;

use crate::mlx5::MASK_24;
use crate::mlx5::cqe::{Cqe, Format, Tail, opcode};
use crate::{Operation, RemoteKey, Status};

/// What became of one request.
pub type Outcome = Result<Completion, CompletionError>;

/// A request that succeeded. On a send queue, so did all those before it.
// The fields stay raw, so that an inlined poll loads and decodes only those that are asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Completion {
    id: u64,
    // In the CQE's order, so that one move copies both.
    pub(crate) timestamp: [u8; 8],
    pub(crate) tail: Tail,
    pub(crate) byte_count: [u8; 4],
    pub(crate) immediate: [u8; 4],
    pub(crate) source: [u8; 4],
    pub(crate) source_lid: [u8; 2],
    pub(crate) path_bits: u8,
    /// The opcode says this too, but here the compiler knows it.
    received: bool,
}

impl Completion {
    #[inline(always)]
    pub(super) fn new(id: u64, received: bool, fields: &Cqe) -> Self {
        Self {
            id,
            received,
            tail: fields.tail,
            byte_count: fields.byte_count,
            immediate: fields.immediate,
            source: fields.source,
            source_lid: fields.source_lid,
            path_bits: fields.path_bits,
            timestamp: fields.timestamp,
        }
    }

    #[cfg(feature = "ibv-compat")]
    pub(crate) const BLANK: Self = Self {
        id: 0,
        timestamp: [0; 8],
        tail: Tail::vacant(0),
        byte_count: [0; 4],
        immediate: [0; 4],
        source: [0; 4],
        source_lid: [0; 2],
        path_bits: 0,
        received: false,
    };

    #[cfg(feature = "ibv-compat")]
    #[inline(always)]
    pub(crate) fn of_side(self, received: bool) -> Self {
        Self { received, ..self }
    }

    #[inline(always)]
    pub(super) fn byte_count(&self) -> u32 {
        u32::from_be_bytes(self.byte_count)
    }

    /// Whether it is a receive, and not a request of the send queue.
    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        self.received
    }

    /// The id that the request was posted with.
    #[inline(always)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The local QP that did the work.
    #[inline(always)]
    pub fn qp_number(&self) -> u32 {
        self.tail.qp_number()
    }

    /// What was done.
    #[inline(always)]
    pub fn operation(&self) -> Operation {
        match (self.received, self.tail.opcode()) {
            (false, _) => Operation::of_wqe(self.tail.wqe_opcode()),
            (true, opcode::WRITE_IMMEDIATE) => Operation::ReceiveWrite,
            (true, _) => Operation::Receive,
        }
    }

    /// The bytes that arrived, for a receive, a READ or an atomic; otherwise 0.
    ///
    /// A datagram's count includes the 40-byte header area at the start of its buffer.
    #[inline(always)]
    pub fn bytes(&self) -> u32 {
        match self.operation() {
            Operation::Receive | Operation::ReceiveWrite | Operation::Read => self.byte_count(),
            Operation::CompareSwap | Operation::FetchAdd => 8,
            _ => 0,
        }
    }

    /// The immediate that came with a received message.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        matches!(
            self.tail.opcode(),
            opcode::WRITE_IMMEDIATE | opcode::SEND_IMMEDIATE
        )
        .then(|| u32::from_be_bytes(self.immediate))
    }

    /// The key that a received SEND with invalidate revoked.
    #[inline(always)]
    pub fn invalidated(&self) -> Option<RemoteKey> {
        (self.tail.opcode() == opcode::SEND_INVALIDATE)
            .then(|| RemoteKey(u32::from_be_bytes(self.immediate)))
    }

    /// When the NIC wrote it, for [`Clock::nanoseconds`](crate::Clock::nanoseconds).
    #[inline(always)]
    pub fn timestamp(&self) -> u64 {
        u64::from_be_bytes(self.timestamp)
    }

    /// Whether the sender marked a received message as solicited.
    #[inline(always)]
    pub fn is_solicited(&self) -> bool {
        self.received && self.tail.is_solicited()
    }

    /// Who sent a received message. It is meant for datagrams, and is absent where the payload came
    /// inside the CQE in its place.
    #[inline(always)]
    pub fn origin(&self) -> Option<Origin> {
        if !self.received || self.tail.format() == Format::Payload32 {
            return None;
        }
        let source = u32::from_be_bytes(self.source);
        Some(Origin {
            qp_number: source & MASK_24,
            lid: u16::from_be_bytes(self.source_lid),
            service_level: (source >> 24) as u8 & 0xf,
            path_bits: self.path_bits & 0x7f,
            has_grh: source >> 28 & 3 != 0,
        })
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("qp_number", &self.qp_number())
            .field("operation", &self.operation())
            .field("bytes", &self.bytes())
            .field("immediate", &self.immediate())
            .finish_non_exhaustive()
    }
}

/// The sender of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// Its QP.
    pub qp_number: u32,
    /// Its LID, on InfiniBand.
    pub lid: u16,
    /// The service level on InfiniBand, or the packet type on RoCE.
    pub service_level: u8,
    /// The path bits of the LID that it sent to.
    pub path_bits: u8,
    /// Whether the buffer's first 40 bytes hold a routing header.
    pub has_grh: bool,
}

/// Anything but a plain success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompletionError {
    /// A request failed.
    Failed(Failure),
    /// A request succeeded, but its data is here instead of in its buffers.
    Undelivered(Undelivered),
    /// An entry could not be understood. It was skipped, and no request was retired.
    BadEntry(BadEntry),
}

impl CompletionError {
    /// The id of the request that this ends, if it ends one.
    pub fn id(&self) -> Option<u64> {
        match self {
            Self::Failed(failure) => Some(failure.id),
            Self::Undelivered(undelivered) => Some(undelivered.completion.id),
            Self::BadEntry(_) => None,
        }
    }
}

impl fmt::Display for CompletionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(failure) => failure.fmt(f),
            Self::Undelivered(undelivered) => undelivered.fmt(f),
            Self::BadEntry(entry) => entry.fmt(f),
        }
    }
}

impl core::error::Error for CompletionError {}

/// A request that failed, whether or not it was signalled.
///
/// A QP's first failure is the cause, and its earlier sends all succeeded. The QP then fails every
/// other request with [`Status::Flushed`], until it is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure {
    /// The id that the request was posted with.
    pub id: u64,
    /// The local QP.
    pub qp_number: u32,
    /// What it was to do.
    pub operation: Operation,
    /// Why it failed.
    pub status: Status,
    /// The NIC's own codes. All are 0 for [`Status::Abandoned`].
    pub syndromes: Syndromes,
}

/// The raw codes of an error CQE, which the vendor's support will ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Syndromes {
    /// The code that [`Status`] is decoded from.
    pub syndrome: u8,
    /// `ibv_wc::vendor_err`.
    pub vendor: u8,
    /// The hardware syndrome.
    pub hardware: u8,
    /// The hardware syndrome's type.
    pub hardware_type: u8,
}

impl Failure {
    #[inline]
    pub(super) fn new(id: u64, operation: Operation, tail: Tail, fields: &Cqe) -> Self {
        let [.., hardware, hardware_type, vendor, syndrome] = fields.timestamp;
        Self {
            id,
            qp_number: tail.qp_number(),
            operation,
            status: Status::of_syndrome(syndrome),
            syndromes: Syndromes {
                syndrome,
                vendor,
                hardware,
                hardware_type,
            },
        }
    }

    pub(super) fn abandoned(id: u64, qp_number: u32, operation: Operation) -> Self {
        Self {
            id,
            qp_number,
            operation,
            status: Status::Abandoned,
            syndromes: Syndromes::default(),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operation, id, qp, status) = (self.operation, self.id, self.qp_number, self.status);
        write!(f, "{operation} {id} on QP {qp:#x} failed: {status}")?;
        if status != Status::Abandoned {
            let codes = self.syndromes;
            write!(
                f,
                " (syndrome {:#04x}, vendor {:#04x}, hardware {:#04x} of type {:#04x})",
                codes.syndrome, codes.vendor, codes.hardware, codes.hardware_type
            )?;
        }
        Ok(())
    }
}

/// A small payload that the NIC put inside the CQE, and that the CPU could not copy to its buffers.
///
/// They are device memory, or their region or QP has been dropped, or they are too short. Take the
/// [`payload`](Self::payload) from here, or create the QP with scatter-to-CQE off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Undelivered {
    completion: Completion,
    bytes: [u8; 64],
    len: u8,
    pub(crate) too_long: bool,
}

impl Undelivered {
    pub(super) fn new(completion: Completion, payload: &[u8], too_long: bool) -> Self {
        let mut bytes = [0; 64];
        bytes
            .iter_mut()
            .zip(payload)
            .for_each(|(to, from)| *to = *from);
        Self {
            completion,
            bytes,
            len: payload.len() as u8,
            too_long,
        }
    }

    /// The request's completion.
    pub fn completion(&self) -> &Completion {
        &self.completion
    }

    /// The whole payload.
    pub fn payload(&self) -> &[u8] {
        self.bytes.get(..self.len.into()).unwrap_or(&self.bytes)
    }
}

impl fmt::Display for Undelivered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = if self.too_long {
            "its buffers are too short"
        } else {
            "its buffers are device memory, or their region or QP has been dropped"
        };
        let done = &self.completion;
        write!(
            f,
            "{} {} on QP {:#x} got {} bytes inside its CQE, and {cause}: take them from this error",
            done.operation(),
            done.id,
            done.qp_number(),
            self.len
        )
    }
}

/// An entry that could not be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BadEntry {
    /// What is wrong with it.
    pub defect: Defect,
    /// Its opcode.
    pub opcode: u8,
    /// The QP that it names.
    pub qp_number: u32,
    /// The WQE that it names.
    pub counter: u16,
}

/// What is wrong with a [`BadEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Defect {
    /// Its QP is not attached.
    UnknownQp,
    /// Its counter names no request that is rung and unfinished.
    NotOutstanding,
    /// Its opcode has no published meaning.
    UnknownOpcode,
    /// It claims to hold more payload than it has room for.
    PayloadTooLong,
    /// It is compressed.
    Compressed,
    /// It marks a resize.
    Resize,
    /// It belongs to tag matching.
    TagMatching,
    /// It reports a signature error.
    Signature,
}

impl BadEntry {
    #[inline]
    pub(super) fn new(defect: Defect, tail: Tail) -> Self {
        Self {
            defect,
            opcode: tail.opcode(),
            qp_number: tail.qp_number(),
            counter: tail.counter(),
        }
    }
}

impl Defect {
    /// What is wrong, and the cure where there is one.
    pub const fn message(self) -> &'static str {
        match self {
            Defect::UnknownQp => {
                "its QP is not attached: attach every QP of this CQ, and reset a QP before \
                 detaching it"
            }
            Defect::NotOutstanding => {
                "it names no outstanding request: other code may be posting to the QP"
            }
            Defect::UnknownOpcode => "its opcode is unknown",
            Defect::PayloadTooLong => "it claims more payload than it can hold",
            Defect::Compressed => "it is compressed: create the CQ without compression",
            Defect::Resize => "it marks a resize, which an attached CQ does not allow",
            Defect::TagMatching => "it belongs to tag matching, which is not supported",
            Defect::Signature => "it reports a signature error, and signatures are not supported",
        }
    }
}

impl fmt::Display for BadEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = self.defect.message();
        let Self {
            opcode,
            qp_number,
            counter,
            ..
        } = self;
        write!(
            f,
            "bad CQE (opcode {opcode}, QP {qp_number:#x}, counter {counter}): {cause}"
        )
    }
}
