//! What the syndrome of an error CQE means.

use core::fmt;

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// `IBV_WC_LOC_LEN_ERR`.
    LocalLength,
    /// `IBV_WC_LOC_QP_OP_ERR`.
    LocalQpOperation,
    /// `IBV_WC_LOC_PROT_ERR`.
    LocalProtection,
    /// `IBV_WC_WR_FLUSH_ERR`.
    Flushed,
    /// `IBV_WC_MW_BIND_ERR`.
    WindowBind,
    /// `IBV_WC_BAD_RESP_ERR`.
    BadResponse,
    /// `IBV_WC_LOC_ACCESS_ERR`.
    LocalAccess,
    /// `IBV_WC_REM_INV_REQ_ERR`.
    RemoteInvalidRequest,
    /// `IBV_WC_REM_ACCESS_ERR`.
    RemoteAccess,
    /// `IBV_WC_REM_OP_ERR`.
    RemoteOperation,
    /// `IBV_WC_RETRY_EXC_ERR`.
    RetryExceeded,
    /// `IBV_WC_RNR_RETRY_EXC_ERR`.
    ReceiverNotReady,
    /// `IBV_WC_REM_ABORT_ERR`.
    RemoteAborted,
    /// `IBV_WC_GENERAL_ERR`: a syndrome with no published meaning.
    General,
    /// The queue was detached or reset before the NIC reported on the request.
    Abandoned,
}

impl Status {
    pub(crate) const fn of_syndrome(syndrome: u8) -> Self {
        match syndrome {
            0x01 => Self::LocalLength,
            0x02 => Self::LocalQpOperation,
            0x04 => Self::LocalProtection,
            0x05 => Self::Flushed,
            0x06 => Self::WindowBind,
            0x10 => Self::BadResponse,
            0x11 => Self::LocalAccess,
            0x12 => Self::RemoteInvalidRequest,
            0x13 => Self::RemoteAccess,
            0x14 => Self::RemoteOperation,
            0x15 => Self::RetryExceeded,
            0x16 => Self::ReceiverNotReady,
            0x22 => Self::RemoteAborted,
            _ => Self::General,
        }
    }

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
