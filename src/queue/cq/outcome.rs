//! What a poll reports: a success, or one of three kinds of error.

use crate::mlx5::cqe::{Cqe, Tail};
use crate::mlx5::operation::Operation;
use crate::mlx5::syndrome::{Status, Syndromes};
use crate::queue::cq::completion::Completion;

/// What became of one request.
pub type Outcome = Result<Completion, CompletionError>;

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

/// A request that failed, whether or not it was signalled.
///
/// On mlx5 a QP's first failure is the cause, and its earlier sends all succeeded. It then fails every
/// other request with [`Status::Flushed`], until it is reset. On EFA a peer fails only one.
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

impl Failure {
    #[inline]
    pub(crate) fn new(id: u64, operation: Operation, tail: Tail, fields: &Cqe) -> Self {
        let syndromes = fields.syndromes();
        Self {
            id,
            qp_number: tail.qp_number(),
            operation,
            status: Status::of_syndrome(syndromes.syndrome),
            syndromes,
        }
    }
}

/// A small payload that the NIC put inside the CQE, and that the CPU could not copy to its buffers.
///
/// Their region or QP has been dropped, or they are too short, or they are device memory that is out
/// of reach, as any is that ringbell did not register. Take the [`payload`](Self::payload) from here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Undelivered {
    completion: Completion,
    bytes: [u8; 64],
    len: u8,
    pub(crate) too_long: bool,
}

impl Undelivered {
    pub(crate) fn new(completion: Completion, payload: &[u8], too_long: bool) -> Self {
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
    /// It is compressed, on a ring attached without compression or in a way that cannot be right.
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
    pub(crate) fn new(defect: Defect, tail: Tail) -> Self {
        Self {
            defect,
            opcode: tail.opcode(),
            qp_number: tail.qp_number(),
            counter: tail.wqe_counter(),
        }
    }
}
