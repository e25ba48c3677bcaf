//! NVIDIA's driver and its GPUs.

use super::sysfs;
use ringbell::cuda::{self, CpuRoute, Flush};
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Cuda {
    /// The newest CUDA that libcuda supports.
    pub version: Option<String>,
    /// Why GPUs cannot be used.
    pub error: Option<String>,
    /// The version of the kernel's module.
    pub driver: Option<String>,
    pub open_modules: Option<bool>,
    /// The version of nvidia-peermem, if it is loaded.
    pub peermem: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Gpu {
    pub index: u32,
    pub name: String,
    pub pci_address: String,
    pub gpudirect: bool,
    pub dma_buf: bool,
    pub flush: &'static str,
    /// How the CPU's copies reach its memory.
    pub cpu_route: String,
    pub why_not_mapped: Option<String>,
}

fn describe(index: u32) -> Result<Gpu, cuda::Error> {
    let gpu = cuda::Gpu::open(index)?;
    let cpu_route = gpu.cpu_route();
    Ok(Gpu {
        index,
        name: gpu.name().into(),
        pci_address: gpu.pci_address().into(),
        gpudirect: gpu.supports_gpudirect(),
        dma_buf: gpu.supports_dma_buf(),
        flush: match gpu.flush_method() {
            Flush::NotNeeded => "not-needed",
            Flush::Driver => "driver",
            _ => "nic-read",
        },
        cpu_route: cpu_route.to_string(),
        why_not_mapped: match cpu_route {
            CpuRoute::Driver { why } => Some(why),
            _ => None,
        },
    })
}

pub fn list() -> (Cuda, Vec<Gpu>) {
    const PEER_MEMORY: [&str; 2] = [
        "module/nvidia_peermem/version",
        "kernel/mm/memory_peers/nv_mem/version",
    ];
    let read = |file| sysfs::read(sysfs::at(file));
    let mut errors = Vec::new();
    let count = cuda::Gpu::count().map_err(|error| errors.push(error));
    let gpus = (0..count.unwrap_or(0))
        .filter_map(|index| describe(index).map_err(|error| errors.push(error)).ok())
        .collect();
    let cuda = Cuda {
        version: (cuda::driver_version().ok()).map(|(major, minor)| format!("{major}.{minor}")),
        error: errors.first().map(ToString::to_string),
        driver: read("module/nvidia/version"),
        // Only the proprietary module taints the kernel with a P.
        open_modules: read("module/nvidia/taint").map(|flags| !flags.contains('P')),
        peermem: PEER_MEMORY.into_iter().find_map(read),
    };
    (cuda, gpus)
}
