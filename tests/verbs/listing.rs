//! The list of ports, and the nearest. Other tests' devices come and go in the same sysfs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use ringbell::verbs::{Device, DeviceOptions, Distance, LinkLayer, PortInfo, PortState};
use ringbell_sim::Profile;
use ringbell_sim::verbs::Device as Nic;

use crate::{assert_says, named};

fn sysfs(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("SYSFS_PATH").unwrap()).join(path)
}

fn put(path: &str, text: &str) {
    fs::create_dir_all(sysfs(path).parent().unwrap()).unwrap();
    fs::write(sysfs(path), format!("{text}\n")).unwrap();
}

fn set_port(nic: &Nic, file: &str, text: &str) {
    let name = nic.name();
    put(&format!("class/infiniband/{name}/ports/1/{file}"), text);
}

fn listed(name: &str) -> PortInfo {
    let mut ports = Device::list().unwrap().into_iter();
    ports.find(|port| port.device == name).unwrap()
}

/// A NIC whose parent is this directory under `devices`.
fn nic_at(place: &str) -> Nic {
    let nic = Nic::attach(Profile::INFINIBAND).unwrap();
    let (link, parent) = (sysfs("class/infiniband"), sysfs("devices").join(place));
    let link = link.join(nic.name());
    fs::create_dir_all(parent.parent().unwrap()).unwrap();
    fs::rename(link.join("device").canonicalize().unwrap(), &parent).unwrap();
    fs::remove_file(&link).unwrap();
    symlink(parent.join("infiniband").join(nic.name()), link).unwrap();
    nic
}

fn gpu_at(bridge: &str, address: &str) {
    put(&format!("devices/{bridge}/{address}/vendor"), "0x10de");
    put(&format!("devices/{bridge}/{address}/numa_node"), "0");
    let functions = sysfs("bus/pci/devices");
    fs::create_dir_all(&functions).unwrap();
    let target = format!("../../../devices/{bridge}/{address}");
    symlink(target, functions.join(address)).unwrap();
}

fn nearest(address: &str) -> String {
    let device = Device::open_nearest(address, &DeviceOptions::default());
    device.unwrap().name().into()
}

#[test]
fn ports_are_listed_with_their_state_as_it_changes() {
    let nic = Nic::attach(Profile {
        devices: 2,
        ..Profile::ROCE
    })
    .unwrap();
    let [first, second] = [0, 1].map(|nth| nic.names()[nth].as_str());
    let up = listed(second);
    assert_eq!(
        (up.port, up.state, up.link_layer, up.rate_mbps),
        (
            1,
            PortState::Active,
            Some(LinkLayer::Ethernet),
            Some(200_000)
        )
    );
    assert_eq!((up.numa_node, up.distance), (Some(0), None));
    assert_ne!(up.pci_address, listed(first).pci_address);
    assert_eq!(up.open().unwrap().name(), second);

    nic.sim().set_link(1, false).unwrap();
    let down = listed(second);
    assert_eq!((down.state, down.rate_mbps), (PortState::Down, None));
    assert_says(down.open(), "not active");
    assert_eq!(listed(first).state, PortState::Active);
    nic.sim().set_link(1, true).unwrap();
    assert_eq!(listed(second), up);
}

#[test]
fn every_rate_and_state_of_linux_is_read_for_any_provider() {
    let nic = Nic::attach_foreign().unwrap();
    for (text, rate) in [
        ("2.5 Gb/sec (1X SDR)", Some(2_500)),
        ("10 Gb/sec (4X)", Some(10_000)),
        ("56 Gb/sec (4X FDR)", Some(56_000)),
        ("100 Gb/sec (2X HDR)", Some(100_000)),
        ("800 Gb/sec (4X XDR)", Some(800_000)),
        ("1600 Gb/sec (8X XDR)", Some(1_600_000)),
        ("", None),
    ] {
        set_port(&nic, "rate", text);
        assert_eq!(listed(nic.name()).rate_mbps, rate, "{text}");
    }
    for (text, state) in [
        ("2: INIT", PortState::Init),
        ("3: ARMED", PortState::Armed),
        ("5: ACTIVE_DEFER", PortState::Down),
        ("", PortState::Down),
    ] {
        set_port(&nic, "state", text);
        assert_eq!(listed(nic.name()).state, state, "{text}");
    }
    set_port(&nic, "link_layer", "Unknown");
    assert_eq!(listed(nic.name()).link_layer, None);

    let ports = format!("class/infiniband/{}/ports", nic.name());
    for port in [0, 2, 10, 256] {
        put(&format!("{ports}/{port}/state"), "4: ACTIVE");
    }
    let mut own = Device::list().unwrap();
    own.retain(|port| port.device == nic.name());
    assert_eq!(Vec::from_iter(own.iter().map(|it| it.port)), [1, 2, 10]);
}

#[test]
fn the_nearest_port_that_works_is_opened() {
    const GPU: &str = "00a0:3b:00.0";
    let switch = "pci00a0:30/00a0:30:01.0/00a0:31:00.0";
    let nics = [
        "virtual/software".into(),
        "pci00a0:b0/00a0:b0:01.0/00a0:b1:00.0".into(),
        "pci00a0:60/00a0:60:01.0/00a0:61:00.0".into(),
        "pci00a0:30/00a0:30:02.0/00a0:41:00.0".into(),
        format!("{switch}/00a0:32:03.0/00a0:35:00.0/00a0:36:00.0/00a0:37:00.0"),
        format!("{switch}/00a0:32:01.0/00a0:33:00.0/mlx5_core.sf.2"),
    ]
    .map(|place: String| nic_at(&place));
    let node_of_far = "devices/pci00a0:b0/00a0:b0:01.0/00a0:b1:00.0/numa_node";
    put(node_of_far, "1");
    let node_of_near = format!("devices/{switch}/00a0:32:01.0/00a0:33:00.0/numa_node");
    put(&node_of_near, "-1");
    gpu_at(&format!("{switch}/00a0:32:02.0"), GPU);
    // A faster port does not make up for a longer way.
    set_port(&nics[3], "rate", "800 Gb/sec (4X XDR)");

    let mut ports = Device::list_near(GPU).unwrap();
    ports.retain(|port| nics.iter().any(|nic| nic.name() == port.device));
    let found = Vec::from_iter(ports.iter().map(|it| (it.distance, it.numa_node)));
    let expected = [
        (Some(Distance::Switch), None),
        (Some(Distance::Switches), Some(0)),
        (Some(Distance::HostBridge), Some(0)),
        (Some(Distance::NumaNode), Some(0)),
        (Some(Distance::Sockets), Some(1)),
        (None, None),
    ];
    assert_eq!(found, expected);
    assert_eq!(ports[0].pci_address.as_deref(), Some("00a0:33:00.0"));
    assert_eq!(ports[5].pci_address, None);

    assert_eq!(nearest("000000A0:3B:00.0"), nics[5].name());
    nics[5].sim().set_link(0, false).unwrap();
    assert_eq!(Device::list_near(GPU).unwrap()[0].device, nics[4].name());
    set_port(&nics[4], "pkeys/0", "0x0000");
    assert_eq!(nearest(GPU), nics[3].name());

    assert_says(Device::open_nearest(GPU, &named("mlx5_0")), "`name`");
    for address in ["00a0:3b:00.1", "GPU 0", ""] {
        assert_says(Device::list_near(address), "no PCI function");
    }
}

#[test]
fn gpus_under_one_switch_each_get_a_nic_of_their_own() {
    let port = |nth| format!("pci00b0:00/00b0:00:01.0/00b0:01:00.0/00b0:02:0{nth}.0");
    let nics = [0, 1].map(|nth| nic_at(&format!("{}/00b0:1{nth}:00.0", port(nth))));
    let gpus = ["00b0:20:00.0", "00b0:21:00.0"];
    gpu_at("pci00b0:00/00b0:00:02.0", "00b0:08:00.0");
    gpu_at(&port(2), gpus[0]);
    gpu_at(&port(3), gpus[1]);
    assert_eq!(gpus.map(nearest), [nics[0].name(), nics[1].name()]);
    set_port(&nics[0], "rate", "25 Gb/sec (1X EDR)");
    assert_eq!(gpus.map(nearest), [nics[1].name(); 2]);
}
