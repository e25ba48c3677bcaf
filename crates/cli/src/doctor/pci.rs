//! What the PCI bus holds, and the way that data takes between a GPU and a NIC.

use super::gpu::Gpu;
use super::nic::Nic;
use super::sysfs;
use serde::Serialize;
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Nic,
    Gpu,
}

#[derive(Serialize)]
pub struct Function {
    pub address: String,
    pub kind: Kind,
    pub driver: Option<String>,
    /// The kernel has made it an RDMA device.
    pub rdma: bool,
}

pub fn list() -> Vec<Function> {
    let describe = |directory: PathBuf| {
        let read = |name| sysfs::read(directory.join(name));
        let kind = match (read("vendor")?.as_str(), read("class")?.get(..4)?) {
            ("0x15b3", "0x02") => Kind::Nic,
            ("0x10de", "0x03") => Kind::Gpu,
            _ => return None,
        };
        Some(Function {
            address: sysfs::name_of(&directory),
            kind,
            driver: sysfs::target_of(&directory.join("driver")),
            rdma: !sysfs::entries(&directory.join("infiniband")).is_empty(),
        })
    };
    let functions = sysfs::entries(&sysfs::at("bus/pci/devices"));
    functions.into_iter().filter_map(describe).collect()
}

/// The farthest thing that data crosses. Nearest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Distance {
    Switch,
    Switches,
    HostBridge,
    NumaNode,
    Sockets,
}

#[derive(Serialize)]
pub struct Path {
    pub gpu: u32,
    pub nic: String,
    pub distance: Distance,
    /// The bridges on the way whose ACS sends peer traffic up to the CPU.
    pub acs_redirects: Vec<String>,
    /// The bridges on the way whose settings could not be read.
    pub acs_unreadable: Vec<String>,
}

/// The directories from a device's host bridge down to itself.
fn lineage(device: PathBuf) -> Option<Vec<PathBuf>> {
    let device = device.canonicalize().ok()?;
    let on_bus = device
        .ancestors()
        .take_while(|it| sysfs::name_of(it).contains(':'));
    let mut lineage: Vec<_> = on_bus.map(PathBuf::from).collect();
    lineage.reverse();
    (lineage.len() > 1).then_some(lineage)
}

/// Whether a bridge redirects, if its extended configuration space is all there.
fn redirects(config: &[u8]) -> Option<bool> {
    const FIRST_EXTENDED: usize = 0x100;
    const ACS: u32 = 0x000d;
    const REDIRECT_REQUESTS_OR_COMPLETIONS: u32 = 0b1100;
    let word = |at: usize| Some(u32::from_le_bytes(*config.get(at..)?.first_chunk()?));
    let mut at = FIRST_EXTENDED;
    // The bound ends a list that loops, as that of a device which has left the bus does.
    for _ in 0..1024 {
        let header = word(at)?;
        if header & 0xffff == ACS {
            return Some(word(at + 4)? >> 16 & REDIRECT_REQUESTS_OR_COMPLETIONS != 0);
        }
        at = (header >> 20) as usize & !3;
        if at < FIRST_EXTENDED {
            return Some(false);
        }
    }
    None
}

impl Path {
    /// Absent unless the NIC is an mlx5 device, and sysfs shows where both are.
    pub fn between(gpu: &Gpu, nic: &Nic) -> Option<Self> {
        let from = lineage(sysfs::at("bus/pci/devices").join(&gpu.pci_address))?;
        let to = lineage(sysfs::at("class/infiniband").join(&nic.name).join("device"))?;
        let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
        let node = |lineage: &[PathBuf]| sysfs::read(lineage.last()?.join("numa_node"));
        let distance = match shared {
            0 if node(&from) != node(&to) => Distance::Sockets,
            0 => Distance::NumaNode,
            1 => Distance::HostBridge,
            // Below one switch lie only its downstream port and the device.
            _ if from.len().max(to.len()) - shared <= 2 => Distance::Switch,
            _ => Distance::Switches,
        };
        let mut path = Self {
            gpu: gpu.index,
            nic: nic.name.clone(),
            distance,
            acs_redirects: Vec::new(),
            acs_unreadable: Vec::new(),
        };
        let sides = [&from, &to].map(|side| side[..side.len() - 1].iter().skip(shared.max(1)));
        for bridge in sides.into_iter().flatten() {
            // Anyone but root gets only the first 64 bytes.
            match redirects(&std::fs::read(bridge.join("config")).unwrap_or_default()) {
                Some(true) => path.acs_redirects.push(sysfs::name_of(bridge)),
                Some(false) => {}
                None => path.acs_unreadable.push(sysfs::name_of(bridge)),
            }
        }
        nic.mlx5.then_some(path)
    }
}
