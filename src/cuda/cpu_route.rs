//! How the CPU's copies reach a GPU's memory.

use super::{Error, Gpu};
use crate::verbs::CpuRoute;
use crate::verbs::cpu_access::driver::Failure;
use crate::verbs::cpu_access::{first_mapping, gdrcopy};

impl Gpu {
    /// The route that its driver and this machine offer. Memory that then cannot be mapped takes the
    /// next, as [`Region::cpu_route`](super::Region::cpu_route) tells.
    pub fn cpu_route(&self) -> CpuRoute {
        let by_gdrcopy = || match self.supports_gpudirect() {
            true => gdrcopy::Connection::open().map(|_| CpuRoute::GdrCopy),
            false => Err("the GPU has no GPUDirect RDMA".into()),
        };
        first_mapping(self.device, || Ok(CpuRoute::DmaBuf), by_gdrcopy)
            .unwrap_or_else(|why| CpuRoute::Driver { why })
    }
}

impl Error {
    pub(super) fn of_driver(failure: Failure, pointer: u64) -> Self {
        match failure {
            Failure::NotGpuMemory => Self::NotGpuMemory(pointer),
            Failure::Call { call, code, name } => Self::Call { call, code, name },
        }
    }
}
