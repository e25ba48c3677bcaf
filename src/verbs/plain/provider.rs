//! What ringbell must know of a device's provider, beyond the limits that it reports.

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

    /// Whether a failed QP says when it has let go of its shared receive queue.
    pub fn reports_last_wqe(self) -> bool {
        ![RXE, SIW].contains(&self.vendor)
    }
}

impl Device {
    /// Whether it speaks iWARP, on which only [rdma_cm](crate::verbs::cm) can connect QPs.
    pub fn is_iwarp(&self) -> bool {
        self.0.provider.is_iwarp
    }

    /// Whether requests may carry immediates. On a device without, one that does fails its QP.
    pub fn has_immediates(&self) -> bool {
        self.0.provider.vendor != SIW
    }

    /// Refuses a `feature` that iWARP lacks.
    pub(in crate::verbs) fn unless_iwarp(&self, feature: &'static str) -> Result<(), Error> {
        (!self.is_iwarp())
            .then_some(())
            .ok_or(Error::Unsupported(feature))
    }
}
