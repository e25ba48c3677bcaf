//! Who would ring the doorbell for a GPU's kernels. Only trying tells.

use super::gpu::Gpu;
use super::nic::Nic;
use ringbell::cuda::{self, KernelOptions};
use ringbell::verbs::{Device, DeviceOptions};
use serde::Serialize;

#[derive(Serialize)]
pub struct Trial {
    pub gpu: u32,
    pub nic: String,
    /// `gpu` or `cpu`. Absent if kernels cannot post at all.
    pub ringer: Option<String>,
    pub reason: String,
}

fn attempt(gpu: &Gpu, nic: &Nic) -> Result<(String, String), cuda::Error> {
    let usable = nic.ports.iter().find(|port| port.default_gid.is_some());
    let device = Device::open_with(&DeviceOptions {
        name: Some(nic.name.clone()),
        port: usable.map_or(1, |port| port.number),
        ..Default::default()
    })?;
    let qp = device.kernel_queue_pair(&cuda::Gpu::open(gpu.index)?, &KernelOptions::default())?;
    Ok((qp.ringer().to_string(), qp.ringer_reason().into()))
}

pub fn try_all(gpus: &[Gpu], nics: &[Nic]) -> Vec<Trial> {
    let pairs = (gpus.iter()).flat_map(|gpu| nics.iter().map(move |nic| (gpu, nic)));
    let trials = pairs.map(|(gpu, nic)| {
        let (ringer, reason) = match attempt(gpu, nic) {
            Ok((ringer, reason)) => (Some(ringer), reason),
            Err(error) => (None, error.to_string()),
        };
        let (gpu, nic) = (gpu.index, nic.name.clone());
        Trial {
            gpu,
            nic,
            ringer,
            reason,
        }
    });
    trials.collect()
}
