//! Where a device is in the PCI tree, and how far two are from each other.

use core::fmt;
use std::format;
use std::path::{Path, PathBuf};
use std::string::String;
use std::vec::Vec;

use super::{Error, sysfs};

const FUNCTIONS: &str = "bus/pci/devices";

/// The farthest thing that data crosses between two PCI devices. Nearer is less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Distance {
    /// One PCIe switch: `PIX` in `nvidia-smi topo -m`.
    Switch,
    /// Several PCIe switches: `PXB`.
    Switches,
    /// The CPU's host bridge: `PHB`.
    HostBridge,
    /// Two host bridges of one NUMA node: `NODE`.
    NumaNode,
    /// The link between NUMA nodes: `SYS`.
    Sockets,
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Switch => "one PCIe switch",
            Self::Switches => "several PCIe switches",
            Self::HostBridge => "the CPU's host bridge",
            Self::NumaNode => "two host bridges of one NUMA node",
            Self::Sockets => "the link between NUMA nodes",
        })
    }
}

/// An address as sysfs spells it. NVML pads the domain to eight digits, and lspci leaves it out.
fn respell(address: &str) -> Option<String> {
    let number = |digits: &str| {
        let is_plain = digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        u32::from_str_radix(digits, 16).ok().filter(|_| is_plain)
    };
    let (rest, function) = address.split_once('.')?;
    let (rest, slot) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let (domain, bus) = (number(domain)?, number(bus)?);
    let (slot, function) = (number(slot)?, number(function)?);
    (bus < 256 && slot < 32 && function < 8)
        .then(|| format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"))
}

fn is_function(directory: &Path) -> bool {
    respell(&sysfs::name_of(directory)).is_some()
}

/// Its name is like `pci0000:30`.
fn is_host_bridge(directory: &Path) -> bool {
    let name = sysfs::name_of(directory);
    name.starts_with("pci") && name.contains(':')
}

/// A PCI function's place in the tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The directories from its host bridge down to its parent. There is at least one.
    above: Vec<PathBuf>,
    directory: PathBuf,
    /// Its NUMA node, if the firmware says.
    pub numa_node: Option<u32>,
}

impl Place {
    /// The function that a directory of sysfs is, or lies in as that of a subfunction does.
    fn holding(directory: &Path) -> Option<Self> {
        let directory = directory.canonicalize().ok()?;
        let mut upward = directory.ancestors().skip_while(|it| !is_function(it));
        let directory = upward.next()?;
        let above = upward.take_while(|it| is_function(it) || is_host_bridge(it));
        let mut above: Vec<_> = above.map(PathBuf::from).collect();
        above.reverse();
        (!above.is_empty()).then(|| Self {
            above,
            directory: directory.into(),
            // It is -1 for none.
            numa_node: sysfs::read(directory.join("numa_node")).and_then(|it| it.parse().ok()),
        })
    }

    /// Where an RDMA device is, unless it is on no PCI bus, as Soft-RoCE is not.
    pub fn of_device(name: &str) -> Option<Self> {
        Self::holding(&sysfs::at("class/infiniband").join(name).join("device"))
    }

    /// Where the function with this address is, unless sysfs shows no PCI bus, as in some sandboxes.
    pub fn at(address: &str) -> Result<Option<Self>, Error> {
        let unknown = || Error::UnknownPciAddress(address.into());
        let (name, functions) = (respell(address).ok_or_else(unknown)?, sysfs::at(FUNCTIONS));
        match Self::holding(&functions.join(name)) {
            None if !sysfs::entries(&functions).is_empty() => Err(unknown()),
            place => Ok(place),
        }
    }

    /// Its address, such as `0000:3b:00.0`.
    pub fn address(&self) -> String {
        sysfs::name_of(&self.directory)
    }

    /// How many bridges lie above both.
    pub(super) fn shared_bridges(&self, other: &Self) -> usize {
        let pairs = self.above.iter().zip(&other.above);
        pairs.take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// The farthest thing between the two.
    pub fn distance_to(&self, other: &Self) -> Distance {
        match self.shared_bridges(other) {
            0 if self.numa_node != other.numa_node => Distance::Sockets,
            0 => Distance::NumaNode,
            1 => Distance::HostBridge,
            // Between one switch and a device lies only a downstream port.
            shared if self.above.len().max(other.above.len()) - shared <= 1 => Distance::Switch,
            _ => Distance::Switches,
        }
    }

    /// The directories of the ports that data crosses between the two.
    pub fn bridges_to<'p>(&'p self, other: &'p Self) -> impl Iterator<Item = &'p PathBuf> {
        let shared = self.shared_bridges(other).max(1);
        self.above[shared..].iter().chain(&other.above[shared..])
    }

    /// The functions of the same model that have lower addresses, such as the GPUs before a GPU.
    pub(super) fn earlier_twins(&self) -> Vec<Self> {
        let model = |it: &Path| ["vendor", "device", "class"].map(|id| sysfs::read(it.join(id)));
        let (own_model, own_address) = (model(&self.directory), self.address());
        (sysfs::entries(&sysfs::at(FUNCTIONS)).iter())
            .filter(|it| sysfs::name_of(it) < own_address && model(it) == own_model)
            .filter_map(|it| Self::holding(it))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::respell;

    #[test]
    fn an_address_is_read_as_any_tool_spells_it() {
        for address in ["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0"] {
            assert_eq!(respell(address).as_deref(), Some("0000:3b:00.0"));
        }
        assert_eq!(respell("10000:e0:1f.7").as_deref(), Some("10000:e0:1f.7"));
        for other in [
            "",
            "0",
            "3b:00",
            "3b:20.0",
            "3b:00.8",
            "+3b:00.0",
            "../3b:00.0",
        ] {
            assert_eq!(respell(other), None, "{other}");
        }
    }
}
