//! Outcomes in words: the name of each failure, its usual cause, and the cure where there is one.

use core::fmt;

use crate::mlx5::operation::Operation;
use crate::mlx5::syndrome::Status;
use crate::queue::cq::outcome::{BadEntry, CompletionError, Defect, Failure, Undelivered};

impl Status {
    /// The error's name, then its usual cause.
    pub const fn message(self) -> &'static str {
        match self {
            Self::LocalLength => {
                "local length error: usually the message is longer than the receive buffer, or \
                 than the QP allows"
            }
            Self::LocalQpOperation => {
                "local QP operation error: usually a malformed request, or one that this QP was \
                 not created for"
            }
            Self::LocalProtection => {
                "local protection error: usually a local region that was released or belongs to \
                 another protection domain, or GPU memory that the NIC cannot reach"
            }
            Self::Flushed => {
                "flushed: the QP was in the error state already, so look at its first failure"
            }
            Self::WindowBind => {
                "memory window bind error: usually the region does not allow the window's range \
                 or rights"
            }
            Self::BadResponse => {
                "bad response: the peer answered out of protocol, usually because the QPs are not \
                 connected to each other"
            }
            Self::LocalAccess => {
                "local access error: usually a peer's WRITE with immediate named a key or range \
                 that it may not write"
            }
            Self::RemoteInvalidRequest => {
                "invalid request at the peer: usually an operation that its QP has not enabled, a \
                 misaligned atomic, or a message longer than its receive buffer"
            }
            Self::RemoteAccess => {
                "remote access error: usually a wrong or released remote key, a range outside the \
                 peer's region, or a right that the region lacks"
            }
            Self::RemoteOperation => {
                "remote operation error: the peer could not finish the request, usually because \
                 its receive buffer is not valid"
            }
            Self::RetryExceeded => {
                "transport retries exceeded: usually the peer is gone or not yet connected, or \
                 the path (LID, GID index, MTU, P_Key) is wrong, or an outage outlasted its \
                 `timeout` and `retries`"
            }
            Self::ReceiverNotReady => {
                "receiver-not-ready retries exceeded: the peer had no receive posted within \
                 `receiver_retries`"
            }
            Self::RemoteAborted => {
                "aborted: the message stopped part way, usually on a page fault (vendor syndrome \
                 0x93) or a sequence error (0x99), after which the receive can be posted again"
            }
            Self::General => {
                "general error: the syndrome has no published meaning, so check the kernel log \
                 for a device fault"
            }
            Self::Abandoned => {
                "abandoned: the queue was detached or reset first, and the request may or may not \
                 have run"
            }
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nop => "no-op",
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::CompareSwap => "compare-swap",
            Self::FetchAdd => "fetch-add",
            Self::Receive => "receive",
            Self::ReceiveWrite => "receive of a WRITE's immediate",
            Self::Bind => "bind",
            Self::Invalidate => "invalidate",
            Self::Other => "request",
        })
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

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operation, id, qp, status) = (self.operation, self.id, self.qp_number, self.status);
        write!(f, "{operation} {id} on QP {qp:#x} failed: ")?;
        #[cfg(feature = "efa")]
        if let Some(cause) = self.efa_cause() {
            return write!(f, "{cause} (EFA status {})", self.syndromes.vendor);
        }
        status.fmt(f)?;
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

impl fmt::Display for Undelivered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = if self.too_long {
            "its buffers are too short"
        } else {
            "its buffers are device memory out of reach, or their region or QP has been dropped"
        };
        let done = self.completion();
        write!(
            f,
            "{} {} on QP {:#x} got {} bytes inside its CQE, and {cause}: take them from this error",
            done.operation(),
            done.id(),
            done.qp_number(),
            self.payload().len()
        )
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
            Defect::Compressed => {
                "it is compressed, and either its CQ was not attached as a compressed one or its \
                 count or opcode is impossible"
            }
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
