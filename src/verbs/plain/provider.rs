//! What ringbell must know of a device's provider, beyond the limits that it reports.

use crate::ext::arm::Wake;
use crate::verbs::handle::mlx5;
use crate::verbs::{Device, Error, sys};

#[derive(Clone, Copy)]
pub(in crate::verbs) struct Provider {
    /// libmlx5 drives it, and so can be told to keep payloads out of CQEs.
    pub is_mlx5: bool,
    pub is_iwarp: bool,
    vendor: u32,
}

/// `RXE_VENDOR_ID`, `SIW_VENDOR_ID`, and the PCI or IEEE ids that the other drivers report.
const RXE: u32 = 0xff_ffff;
const SIW: u32 = 0x62_6d74;
const ALIBABA: u32 = 0x1ded;
const INTEL: u32 = 0x8086;
const HUAWEI: u32 = 0x19e5;
const MELLANOX: [u32; 2] = [0x02c9, 0x15b3];

impl Provider {
    /// # Safety
    /// `device` is live.
    pub unsafe fn of(device: *mut sys::ibv_device, limits: &sys::ibv_device_attr) -> Self {
        // SAFETY: the device is live.
        unsafe {
            Self {
                is_mlx5: crate::verbs::device::is_mlx5(device),
                is_iwarp: (*device).transport_type == sys::IBV_TRANSPORT_IWARP,
                vendor: limits.vendor_id,
            }
        }
    }

    /// Whether a region's NIC address must be its pointer. siw ignores any other (`siw_reg_user_mr`).
    /// libhns and libmlx5 may copy a small message to its buffer's address.
    pub fn needs_virtual_addresses(self) -> bool {
        [SIW, HUAWEI].contains(&self.vendor) || MELLANOX.contains(&self.vendor) && mlx5().is_err()
    }

    pub fn is_siw(self) -> bool {
        self.vendor == SIW
    }

    /// What to arm for, so that all that `wake` names makes an event. To rxe no failed send and no
    /// flush is solicited (`rxe_cq_post`), and to siw no receive (`siw_rqe_complete`).
    pub fn at_least(self, wake: Wake) -> Wake {
        match self.vendor {
            RXE | SIW => Wake::Any,
            _ => wake,
        }
    }

    /// Whether a failed QP is sure to say when it has let go of its shared receive queue. siw never
    /// does, and rxe only in newer kernels.
    pub fn reports_last_wqe(self) -> bool {
        ![RXE, SIW].contains(&self.vendor)
    }
}

impl Device {
    /// Whether it speaks iWARP, on which only [rdma_cm](crate::verbs::cm) can connect QPs.
    pub fn is_iwarp(&self) -> bool {
        self.0.provider.is_iwarp
    }

    /// Whether requests may carry immediates. On a device without, one that does may fail its QP.
    pub fn has_immediates(&self) -> bool {
        // iWARP's own standard has no SEND with one.
        !self.0.provider.is_siw() && (!self.is_iwarp() || self.0.provider.vendor == ALIBABA)
    }

    /// irdma takes RESET for ERR, which its QPs never leave (`irdma_modify_qp_roce`).
    pub(in crate::verbs) fn require_reset(&self) -> Result<(), Error> {
        self.unless_iwarp("a second connection on one QP, being iWARP: create another")?;
        let missing = Error::Unsupported("a second connection on one QP: create another");
        (self.0.provider.vendor != INTEL)
            .then_some(())
            .ok_or(missing)
    }

    /// Refuses a `feature` that iWARP lacks.
    pub(in crate::verbs) fn unless_iwarp(&self, feature: &'static str) -> Result<(), Error> {
        (!self.is_iwarp())
            .then_some(())
            .ok_or(Error::Unsupported(feature))
    }
}
