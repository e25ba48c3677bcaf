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

pub fn examine() -> Machine {
    let library = crate::stock::Library::from_file("libmlx5.so.1".as_ref());
    let nics = nic::list();
    let (cuda, gpus) = gpu::list();
    let paths = (gpus.iter())
        .flat_map(|gpu| nics.iter().filter_map(|nic| pci::Path::between(gpu, nic)))
        .collect();
    Machine {
        host: host::Host::examine(
            library.map(|library| library.version()),
            nics.iter().any(|nic| !nic.simulated),
        ),
        nics,
        cuda,
        gpus,
        pci: pci::list(),
        paths,
        kernels: None,
    }
}
