//! The files by which libibverbs and UCX discover a device.

use super::Driver;
use crate::error::{Error, Result};
use crate::wire::address::{GidEntry, GidTable, Port};
use crate::{LinkLayer, Profile};
use std::net::Ipv6Addr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub(crate) const PART_ID: u32 = 0x101b;
pub(crate) const AMAZON: u32 = 0x1d0f;
const ROCE_V2: &str = "RoCE v2";

pub(crate) fn device_name(driver: Driver, minor: u32) -> String {
    match driver {
        Driver::Mlx5 => format!("mlx5_{minor}"),
        Driver::Efa => format!("efa_{minor}"),
        Driver::SoftRoce => format!("rxe{minor}"),
    }
}

fn put(directory: &Path, name: &str, text: &str) -> io::Result<()> {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap_or(directory))?;
    // A program may be reading the file, and must never find it empty.
    let draft = path.with_file_name(format!(".{}", std::process::id()));
    fs::write(&draft, format!("{text}\n"))?;
    fs::rename(draft, path)
}

fn groups(bytes: &[u8]) -> String {
    let groups: Vec<_> = bytes
        .chunks(2)
        .map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]))
        .collect();
    groups.join(":")
}

fn node_entry(root: &Path, minor: u32) -> PathBuf {
    root.join(format!("class/infiniband_verbs/uverbs{minor}"))
}

pub(crate) fn port_directory(root: &Path, driver: Driver, minor: u32) -> PathBuf {
    let name = device_name(driver, minor);
    root.join(format!("class/infiniband/{name}/ports/1"))
}

pub(crate) fn write_gids(
    directory: &Path,
    link_layer: LinkLayer,
    table: &GidTable,
) -> io::Result<()> {
    for (index, slot) in table.iter().enumerate() {
        let entry = slot.unwrap_or_default();
        if link_layer == LinkLayer::Roce {
            let kind = if entry.roce_v2 { ROCE_V2 } else { "IB/RoCE v1" };
            put(directory, &format!("gid_attrs/types/{index}"), kind)?;
            if slot.is_some() {
                put(directory, &format!("gid_attrs/ndevs/{index}"), "lo")?;
            }
        }
        put(directory, &format!("gids/{index}"), &groups(&entry.gid))?;
    }
    Ok(())
}

/// What `ibv_query_gid_ex` would find in a slot of a RoCE port.
pub(crate) fn read_gid(directory: &Path, index: u8) -> io::Result<Option<GidEntry>> {
    let read = |table| fs::read_to_string(directory.join(format!("{table}/{index}")));
    let gid: Ipv6Addr = read("gids")?.trim().parse().map_err(io::Error::other)?;
    if gid.is_unspecified() {
        return Ok(None);
    }
    let roce_v2 = read("gid_attrs/types")?.trim() == ROCE_V2;
    Ok(Some(GidEntry {
        gid: gid.octets(),
        roce_v2,
    }))
}

/// A port with no link still has a rate: the one that `mlx5_query_port_roce` starts from.
pub(crate) fn write_link(directory: &Path, profile: Profile, up: bool) -> io::Result<()> {
    let (state, rate) = match up {
        true if profile.efa.is_some() => ("4: ACTIVE", "100 Gb/sec (4X EDR)"),
        true => ("4: ACTIVE", "200 Gb/sec (4X HDR)"),
        false => ("1: DOWN", "40 Gb/sec (4X QDR)"),
    };
    put(directory, "rate", rate)?;
    put(directory, "state", state)
}

fn describe_port(directory: &Path, profile: Profile, port: Port) -> io::Result<()> {
    let roce = port.link_layer == LinkLayer::Roce;
    put(
        directory,
        "link_layer",
        if roce { "Ethernet" } else { "InfiniBand" },
    )?;
    write_link(directory, profile, true)?;
    put(directory, "lid", &format!("{:#x}", port.lid()))?;
    for (index, pkey) in profile.pkeys().iter().enumerate() {
        put(
            directory,
            &format!("pkeys/{index}"),
            &format!("{pkey:#06x}"),
        )?;
    }
    write_gids(directory, port.link_layer, &port.gids(false))
}

/// Makes a device an EFA. libfabric follows the link to its PCI function, and the one to its driver.
fn describe_efa(root: &Path, pci: &str, name: &str, minor: u32, part: u16) -> io::Result<()> {
    let (function, node) = (root.join(pci), node_entry(root, minor));
    let device = function.join("infiniband").join(name);
    put(&device, "node_type", "7: unspecified")?;
    put(&device, "node_desc", "ringbell software EFA")?;
    put(&device, "ports/1/link_layer", "Unknown")?;
    put(&device, "ports/1/lid", "0x0")?;
    put(&function, "vendor", &format!("{AMAZON:#x}"))?;
    put(&function, "device", &format!("{part:#x}"))?;
    let alias = format!("pci:v{AMAZON:08X}d{part:08X}sv{AMAZON:08X}sd{part:08X}bc02sc00i00");
    put(&function, "modalias", &alias)?;
    fs::create_dir_all(root.join("bus/pci/drivers/efa"))?;
    symlink("../../../bus/pci/drivers/efa", function.join("driver"))?;
    fs::create_dir_all(&node)?;
    symlink(format!("../../../{pci}"), node.join("device"))
}

fn write_device(
    root: &Path,
    minor: u32,
    driver: Driver,
    profile: Profile,
    port: Port,
) -> io::Result<()> {
    let name = device_name(driver, minor);
    // UCX resolves the class link, and reads the PCI identity two levels above its target.
    let (domain, bus) = ((minor + 0x51) >> 8, (minor + 0x51) & 0xff);
    let pci = format!("devices/pci{domain:04x}:00/{domain:04x}:{bus:02x}:00.0");
    let device = root.join(&pci).join("infiniband").join(&name);
    put(&device, "node_type", "1: CA")?;
    put(&device, "node_desc", "ringbell software ConnectX")?;
    put(&device, "node_guid", &groups(&port.guid().to_be_bytes()))?;
    put(&device, "board_id", "RINGBELL_SIM")?;
    describe_port(&device.join("ports/1"), profile, port)?;
    symlink("../..", device.join("device"))?;
    if let Some(efa) = profile.efa {
        describe_efa(root, &pci, &name, minor, efa.part)?;
    } else if driver == Driver::Mlx5 {
        let pci = root.join(&pci);
        put(&pci, "vendor", "0x15b3")?;
        put(&pci, "numa_node", "0")?;
        put(&pci, "device", &format!("{PART_ID:#x}"))?;
        put(
            &pci,
            "modalias",
            &format!("pci:v000015B3d{PART_ID:08X}sv000015B3sd00000001bc02sc07i00"),
        )?;
    }
    symlink(
        format!("../../{pci}/infiniband/{name}"),
        root.join("class/infiniband").join(&name),
    )?;
    // Another thread may be listing devices, and skips an entry until it has `ibdev`.
    let node = node_entry(root, minor);
    put(
        &node,
        "abi_version",
        if driver == Driver::SoftRoce { "2" } else { "1" },
    )?;
    let null = rustix::fs::stat("/dev/null")?.st_rdev;
    put(
        &node,
        "dev",
        &format!("{}:{}", rustix::fs::major(null), rustix::fs::minor(null)),
    )?;
    put(&node, "ibdev", &name)
}

/// Makes a tree with no devices.
pub(crate) fn create(root: &Path) -> Result<()> {
    fs::create_dir_all(root.join("class/infiniband"))
        .and_then(|()| put(root, "class/infiniband_verbs/abi_version", "6"))
        .and_then(|()| put(root, "class/misc/rdma_cm/abi_version", "4"))
        // The sim registers GPU memory by its address, as this module does.
        .and_then(|()| put(root, "module/nvidia_peermem/version", "ringbell-sim"))
        .map_err(|error| Error::os(format_args!("write under {}", root.display()), error))
}

pub(crate) fn add_device(
    root: &Path,
    minor: u32,
    driver: Driver,
    profile: Profile,
    device: u8,
) -> Result<()> {
    let port = Port {
        link_layer: profile.link_layer,
        device,
    };
    write_device(root, minor, driver, profile, port)
        .map_err(|error| Error::os(format_args!("write under {}", root.display()), error))
}

/// Takes a device off the list. Contexts that are open on it can still read its files.
pub(crate) fn hide_device(root: &Path, minor: u32) {
    let _ = fs::remove_dir_all(node_entry(root, minor));
}
