//! All that the doctor finds out. It is part of the JSON, so its field names are a promise.

use super::{gpu, host, kernels, nic, pci};
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Machine {
    pub host: host::Host,
    pub nics: Vec<nic::Nic>,
    pub cuda: gpu::Cuda,
    pub gpus: Vec<gpu::Gpu>,
    /// ConnectX and NVIDIA devices as the bus shows them, whether or not any software can use them.
    pub pci: Vec<pci::Function>,
    pub paths: Vec<pci::Path>,
    /// Absent without `--kernels`.
    pub kernels: Option<Vec<kernels::Trial>>,
}

/// The file of libmlx5, or else of libibverbs. Each ends in rdma-core's release.
fn rdma_core() -> anyhow::Result<String> {
    let (api, mlx5) = ringbell::verbs::internal::libraries()?;
    let function = mlx5.map_or(api.ibv_wc_status_str as _, |it| it.mlx5dv_is_supported as _);
    Ok(crate::stock::version_of(function))
}

pub fn examine() -> Machine {
    let nics = nic::list();
    let (cuda, gpus) = gpu::list();
    let paths = (gpus.iter())
        .flat_map(|gpu| nics.iter().filter_map(|nic| pci::Path::between(gpu, nic)))
        .collect();
    Machine {
        host: host::Host::examine(rdma_core(), nics.iter().any(|nic| !nic.simulated)),
        nics,
        cuda,
        gpus,
        pci: pci::list(),
        paths,
        kernels: None,
    }
}
