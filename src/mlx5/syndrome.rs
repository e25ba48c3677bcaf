//! What the syndrome of an error CQE means.

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_wc_status")]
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
    /// From `MLX5_CQE_SYNDROME_*`, as in `mlx5_handle_error_cqe`.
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

impl Syndromes {
    /// `REMOTE_ABORTED_ERR` with `MLX5_CQE_VENDOR_SYNDROME_ODP_PFAULT`. The peer sends again.
    pub(crate) fn is_page_fault(self) -> bool {
        (self.syndrome, self.vendor) == (0x22, 0x93)
    }
}
