//! How the CPU's copies reach a GPU's memory.

use super::{Error, Gpu};
use crate::verbs::CpuRoute;
use crate::verbs::cpu_access::driver::{self, Failure};
use crate::verbs::cpu_access::{DRIVER_MAPS_NONE, gdrcopy, why_not_mapped};

impl Gpu {
    /// The route that its driver and this machine offer. Memory that then cannot be mapped takes the
    /// next, as [`Region::cpu_route`](super::Region::cpu_route) tells.
    pub fn cpu_route(&self) -> CpuRoute {
        if driver::has_mappable_dma_bufs(self.device) {
            return CpuRoute::DmaBuf;
        }
        let gdrcopy = match self.supports_gpudirect() {
            true => gdrcopy::Connection::open().map(drop),
            false => Err("the GPU has no GPUDirect RDMA".into()),
        };
        match gdrcopy {
            Ok(()) => CpuRoute::GdrCopy,
            Err(gdrcopy) => CpuRoute::Driver {
                why: why_not_mapped(DRIVER_MAPS_NONE, &gdrcopy),
            },
        }
    }
}

impl Error {
    pub(super) fn of_copy(failure: Failure, pointer: u64) -> Self {
        match failure {
            Failure::NotGpuMemory => Self::NotGpuMemory(pointer),
            Failure::Call { call, code, name } => Self::Call { call, code, name },
        }
    }
}
