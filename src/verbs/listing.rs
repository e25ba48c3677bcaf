//! Listing the ports of every RDMA device, and opening the nearest to a GPU.

use core::cmp::Reverse;
use core::ffi::CStr;
use std::path::Path;
use std::string::String;
use std::vec::Vec;

use super::handle::api;
use super::pci::{Distance, Place};
use super::{Device, DeviceOptions, Error, LinkLayer, sys, sysfs};

/// Whether a port carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_port_state")]
#[non_exhaustive]
pub enum PortState {
    /// It has no link, or its driver does not answer.
    Down,
    /// It has a link, and waits for a subnet manager.
    Init,
    /// A subnet manager is bringing it up.
    Armed,
    /// It carries traffic.
    Active,
}

/// One port of an RDMA device, as it was when listed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub port: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// Its network, unless that is neither InfiniBand nor Ethernet, as with EFA.
    pub link_layer: Option<LinkLayer>,
    /// The rate of all its lanes in Mb/s, if it has a link.
    pub rate_mbps: Option<u32>,
    /// The device's PCI address, unless it is software.
    pub pci_address: Option<String>,
    /// The device's NUMA node, if the firmware says.
    pub numa_node: Option<u32>,
    /// How far it is from what [`Device::list_near`] was given, if sysfs shows where both are.
    pub distance: Option<Distance>,
}

/// Linux's `rate_show` writes `200 Gb/sec (4X HDR)`. `ibv_query_port` would report XDR as NDR, but
/// for `active_speed_ex`, which older libraries lack.
fn parse_rate(text: &str) -> Option<u32> {
    let gigabits: f64 = text.split_once(" Gb/sec")?.0.parse().ok()?;
    Some((gigabits * 1000.0) as u32).filter(|&rate| rate != 0)
}

/// Linux's `state_show` writes `4: ACTIVE`.
fn parse_state(text: &str) -> Option<PortState> {
    match text.split_once(':')?.0.parse().ok()? {
        sys::IBV_PORT_INIT => Some(PortState::Init),
        sys::IBV_PORT_ARMED => Some(PortState::Armed),
        sys::IBV_PORT_ACTIVE => Some(PortState::Active),
        _ => None,
    }
}

impl PortInfo {
    /// `None` for a port that verbs cannot name: a switch's port 0, or one above 255.
    fn read(device: &str, place: Option<&Place>, directory: &Path) -> Option<Self> {
        let port = sysfs::name_of(directory).parse().ok();
        let read = |file| sysfs::read(directory.join(file)).unwrap_or_default();
        let state = parse_state(&read("state")).unwrap_or(PortState::Down);
        Some(Self {
            device: device.into(),
            port: port.filter(|&port| port != 0)?,
            state,
            link_layer: match read("link_layer").as_str() {
                "InfiniBand" => Some(LinkLayer::InfiniBand),
                "Ethernet" => Some(LinkLayer::Ethernet),
                _ => None,
            },
            // With no link, `mlx5_query_port_roce` says 40 Gb/s.
            rate_mbps: parse_rate(&read("rate")).filter(|_| state != PortState::Down),
            pci_address: place.map(Place::address),
            numa_node: place.and_then(|place| place.numa_node),
            distance: None,
        })
    }

    /// Opens it with the default settings.
    pub fn open(&self) -> Result<Device, Error> {
        Device::open_with(&self.options())
    }

    /// The default settings, with this device and port.
    pub fn options(&self) -> DeviceOptions {
        DeviceOptions {
            name: Some(self.device.clone()),
            port: self.port,
            ..Default::default()
        }
    }
}

/// libibverbs leaves out a device that has no provider or, as in a container, no node in `/dev`.
fn device_names() -> Result<Vec<String>, Error> {
    let (api, mut count) = (api()?, 0);
    // SAFETY: a list that is not null holds `count` devices with terminated names, and is freed after
    // its last use.
    unsafe {
        let list = api.ibv_get_device_list(&mut count);
        if list.is_null() {
            let error = Error::last("ibv_get_device_list");
            // That is the answer of a kernel without RDMA.
            let has_none = error.errno() == Some(libc::ENOSYS);
            return has_none.then(Vec::new).ok_or(error);
        }
        let names = (core::slice::from_raw_parts(list, count as usize).iter())
            .map(|&it| CStr::from_ptr((*it).name.as_ptr()).to_string_lossy().into())
            .collect();
        api.ibv_free_device_list(list);
        Ok(names)
    }
}

type Placed = (PortInfo, Option<Place>);

fn ports() -> Result<Vec<Placed>, Error> {
    let mut ports = Vec::new();
    for name in device_names()? {
        let place = Place::of_device(&name);
        let directories = sysfs::entries(&sysfs::at("class/infiniband").join(&name).join("ports"));
        let found = (directories.iter()).filter_map(|it| PortInfo::read(&name, place.as_ref(), it));
        ports.extend(found.map(|port| (port, place.clone())));
    }
    // `mlx5_2` comes before `mlx5_10`.
    ports.sort_by_cached_key(|(it, _)| (it.device.len(), it.device.clone(), it.port));
    Ok(ports)
}

/// Lower is better.
fn rank((port, place): &Placed, from: Option<&Place>) -> impl Ord + use<> {
    let way = (from.zip(place.as_ref()))
        .map(|(from, to)| (from.distance_to(to), Reverse(from.shared_bridges(to))));
    let is_idle = port.state != PortState::Active;
    (is_idle, way.is_none(), way, Reverse(port.rate_mbps))
}

/// Two GPUs often share a switch with two NICs. Each then starts with another of its best ports.
fn take_turns(sorted: &mut [Placed], from: &Place) {
    let Some(first) = sorted.first() else { return };
    let best = rank(first, Some(from));
    let equals = sorted.partition_point(|port| rank(port, Some(from)) == best);
    if equals > 1 {
        let twins = from.earlier_twins();
        let rivals = twins.iter().filter(|twin| rank(first, Some(twin)) == best);
        let turn = rivals.count() % equals;
        sorted[..equals].rotate_left(turn);
    }
}

impl Device {
    /// Every port of every RDMA device, of any provider, in the order of their names. It opens none.
    #[doc(alias = "ibv_get_device_list")]
    pub fn list() -> Result<Vec<PortInfo>, Error> {
        Ok(ports()?.into_iter().map(|(port, _)| port).collect())
    }

    /// As [`list`](Self::list), with each port's distance from the GPU, or other device, at a PCI
    /// address such as `0000:3b:00.0`.
    ///
    /// The best port comes first: active, then nearest, then fastest. GPUs that have the same best
    /// ports each get another one first. Where sysfs shows no PCI bus, no distance is known.
    pub fn list_near(pci_address: &str) -> Result<Vec<PortInfo>, Error> {
        let (from, mut ports) = (Place::at(pci_address)?, ports()?);
        ports.sort_by_key(|port| rank(port, from.as_ref()));
        if let Some(from) = &from {
            take_turns(&mut ports, from);
        }
        let measured = ports.into_iter().map(|(port, place)| PortInfo {
            distance: (from.as_ref().zip(place)).map(|(from, to)| from.distance_to(&to)),
            ..port
        });
        Ok(measured.collect())
    }

    /// Opens the first device of [`list_near`](Self::list_near) that can be opened with `options`,
    /// which name no device. If none can, the error is that of the first.
    pub fn open_nearest(pci_address: &str, options: &DeviceOptions) -> Result<Self, Error> {
        if options.name.is_some() {
            let (setting, because) = ("name", "the nearest device is opened, so leave it unset");
            return Err(Error::NoEffect { setting, because });
        }
        let mut ports = Self::list_near(pci_address)?;
        // If no device has such a port, opening one says so.
        if ports.iter().any(|it| it.port == options.port) {
            ports.retain(|it| it.port == options.port);
        }
        let mut refusal = None;
        for port in ports {
            match Self::open_with(&DeviceOptions {
                name: Some(port.device),
                ..options.clone()
            }) {
                Ok(device) => return Ok(device),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        Err(refusal.unwrap_or(Error::NoDevice))
    }
}
