//! What the PCI bus holds, and the way that data takes between a GPU and a NIC.

use super::gpu::Gpu;
use super::nic::Nic;
use super::sysfs;
use ringbell::verbs::internal::Place;
use serde::{Serialize, Serializer};
use std::path::PathBuf;

pub use ringbell::verbs::Distance;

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

fn name_distance<S: Serializer>(distance: &Distance, json: S) -> Result<S::Ok, S::Error> {
    json.serialize_str(match distance {
        Distance::Switch => "switch",
        Distance::Switches => "switches",
        Distance::HostBridge => "host-bridge",
        Distance::NumaNode => "numa-node",
        _ => "sockets",
    })
}

#[derive(Serialize)]
pub struct Path {
    pub gpu: u32,
    pub nic: String,
    #[serde(serialize_with = "name_distance")]
    pub distance: Distance,
    /// The bridges on the way whose ACS sends peer traffic up to the CPU.
    pub acs_redirects: Vec<String>,
    /// The bridges on the way whose settings could not be read.
    pub acs_unreadable: Vec<String>,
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
    /// Absent unless the NIC is a ConnectX or an EFA, and sysfs shows where both are.
    pub fn between(gpu: &Gpu, nic: &Nic) -> Option<Self> {
        let from = Place::at(&gpu.pci_address).ok()??;
        let to = Place::of_device(&nic.name)?;
        let mut path = Self {
            gpu: gpu.index,
            nic: nic.name.clone(),
            distance: from.distance_to(&to),
            acs_redirects: Vec::new(),
            acs_unreadable: Vec::new(),
        };
        for bridge in from.bridges_to(&to) {
            // Anyone but root gets only the first 64 bytes.
            match redirects(&std::fs::read(bridge.join("config")).unwrap_or_default()) {
                Some(true) => path.acs_redirects.push(sysfs::name_of(bridge)),
                Some(false) => {}
                None => path.acs_unreadable.push(sysfs::name_of(bridge)),
            }
        }
        Some(path)
    }
}
