//! Listing the ports of every device.

use core::ffi::{CStr, c_char};
use core::mem::MaybeUninit;
use std::string::String;

use super::device::{make, ringbell_device, ringbell_device_options};
use super::terminated;
use crate::capi::boundary::{Growable, non_null, set_up, stated_size, write_sized};
use crate::capi::result::ringbell_result::{self, *};
use crate::verbs::{Device, Distance, LinkLayer, PortInfo, PortState};

/// The port has no link. The states have the values of `ibv_port_state`.
pub const RINGBELL_PORT_STATE_DOWN: u32 = 1;
/// It has a link, and waits for a subnet manager.
pub const RINGBELL_PORT_STATE_INIT: u32 = 2;
/// A subnet manager is bringing it up.
pub const RINGBELL_PORT_STATE_ARMED: u32 = 3;
/// It carries traffic.
pub const RINGBELL_PORT_STATE_ACTIVE: u32 = 4;

/// The port's network is neither of the next two, as with EFA. The values are those of verbs.
pub const RINGBELL_LINK_LAYER_UNSPECIFIED: u32 = 0;
/// InfiniBand.
pub const RINGBELL_LINK_LAYER_INFINIBAND: u32 = 1;
/// Ethernet.
pub const RINGBELL_LINK_LAYER_ETHERNET: u32 = 2;

/// No distance was asked for, or sysfs does not show it. Of the other distances, nearer is less.
pub const RINGBELL_DISTANCE_UNKNOWN: u32 = 0;
/// Data crosses one PCIe switch: `PIX` in `nvidia-smi topo -m`.
pub const RINGBELL_DISTANCE_SWITCH: u32 = 10;
/// It crosses several PCIe switches: `PXB`.
pub const RINGBELL_DISTANCE_SWITCHES: u32 = 20;
/// It crosses the CPU's host bridge: `PHB`.
pub const RINGBELL_DISTANCE_HOST_BRIDGE: u32 = 30;
/// It crosses two host bridges of one NUMA node: `NODE`.
pub const RINGBELL_DISTANCE_NUMA_NODE: u32 = 40;
/// It crosses the link between NUMA nodes: `SYS`.
pub const RINGBELL_DISTANCE_SOCKETS: u32 = 50;

/// One port of an RDMA device, as it was when listed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_port_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// The device's name, terminated.
    pub device: [c_char; 64],
    /// The device's PCI address, terminated. It is empty for a device that is software.
    pub pci_address: [c_char; 32],
    /// The port's number, from 1.
    pub port: u32,
    /// A `RINGBELL_PORT_STATE_` value.
    pub state: u32,
    /// A `RINGBELL_LINK_LAYER_` value.
    pub link_layer: u32,
    /// The rate of all its lanes in Mb/s, or 0 with no link.
    pub rate_mbps: u32,
    /// The device's NUMA node, or -1 if the firmware does not say.
    pub numa_node: i32,
    /// A `RINGBELL_DISTANCE_` value.
    pub distance: u32,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for ringbell_port_info {
    const FIRST_SIZE: usize = 128;
}

fn describe(port: &PortInfo) -> ringbell_port_info {
    ringbell_port_info {
        size: 0,
        device: terminated(&port.device),
        pci_address: terminated(port.pci_address.as_deref().unwrap_or_default()),
        port: port.port.into(),
        state: match port.state {
            PortState::Down => RINGBELL_PORT_STATE_DOWN,
            PortState::Init => RINGBELL_PORT_STATE_INIT,
            PortState::Armed => RINGBELL_PORT_STATE_ARMED,
            PortState::Active => RINGBELL_PORT_STATE_ACTIVE,
        },
        link_layer: match port.link_layer {
            None => RINGBELL_LINK_LAYER_UNSPECIFIED,
            Some(LinkLayer::InfiniBand) => RINGBELL_LINK_LAYER_INFINIBAND,
            Some(LinkLayer::Ethernet) => RINGBELL_LINK_LAYER_ETHERNET,
        },
        rate_mbps: port.rate_mbps.unwrap_or(0),
        numa_node: port.numa_node.map_or(-1, u32::cast_signed),
        distance: match port.distance {
            None => RINGBELL_DISTANCE_UNKNOWN,
            Some(Distance::Switch) => RINGBELL_DISTANCE_SWITCH,
            Some(Distance::Switches) => RINGBELL_DISTANCE_SWITCHES,
            Some(Distance::HostBridge) => RINGBELL_DISTANCE_HOST_BRIDGE,
            Some(Distance::NumaNode) => RINGBELL_DISTANCE_NUMA_NODE,
            Some(Distance::Sockets) => RINGBELL_DISTANCE_SOCKETS,
        },
    }
}

/// # Safety
/// `text` is null, or a terminated string.
unsafe fn optional(text: *const c_char) -> Option<String> {
    // SAFETY: it is terminated, since it is not null.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}

/// Lists every port of every RDMA device, of any provider, and opens none. `*count` is how many
/// there are, of which the first `capacity` are written. Set `ports[0].size` first. With a capacity
/// of 0, `ports` may be null.
///
/// If `pci_address` is null, they are in the order of their names. Otherwise it is that of a GPU or
/// another device, such as `0000:3b:00.0`, and the best port for that comes first: active, then
/// nearest, then fastest. GPUs that have the same best ports each get another one first.
///
/// # Safety
/// `pci_address` is null, or a terminated string. `ports` has `capacity` structs, each as long as the
/// first one's `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_device_list(
    pci_address: *const c_char,
    ports: *mut ringbell_port_info,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> ringbell_result {
    // SAFETY: the address is null or terminated, and `ports` has `capacity` structs of `size` bytes.
    set_up(|| unsafe {
        let count = non_null(count)?;
        let size = if capacity == 0 {
            0
        } else {
            stated_size(ports)?
        };
        if size % align_of::<ringbell_port_info>() != 0 {
            return Err(RINGBELL_BAD_SIZE.into());
        }
        let found = optional(pci_address).map_or_else(Device::list, |it| Device::list_near(&it))?;
        for (nth, port) in found.iter().take(capacity).enumerate() {
            let theirs = ports.byte_add(nth * size);
            theirs.cast::<usize>().write(size);
            write_sized(theirs, describe(port))?;
        }
        count.write(found.len());
        Ok(())
    })
}

/// Opens the first device of `ringbell_device_list` for `pci_address` that can be opened with
/// `options`, which name no device. `ringbell_gpu_query` gives a GPU's address.
///
/// # Safety
/// `pci_address` is a terminated string. `options` is as for `ringbell_device_open`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_device_open_nearest(
    pci_address: *const c_char,
    options: *const ringbell_device_options,
    device: Option<&mut MaybeUninit<*mut ringbell_device>>,
) -> ringbell_result {
    // SAFETY: the address is null or terminated, and `options` is null or as long as its `size` says.
    unsafe {
        make(options, device, |options| {
            let pci_address = non_null(optional(pci_address))?;
            Ok(Device::open_nearest(&pci_address, options)?)
        })
    }
}
