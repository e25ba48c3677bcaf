//! RDMA devices, their ports and their GIDs.

use super::sysfs;
use crate::stock::{done, made};
use anyhow::Result;
use ringbell::RC;
use ringbell::verbs::internal::Place;
use ringbell::verbs::{self, Datapath, Device, DeviceOptions, DoorbellKind, efa, sys};
use serde::Serialize;
use std::ffi::{CStr, c_char};
use std::mem::offset_of;
use std::net::{IpAddr, Ipv6Addr};

#[derive(Default, Serialize)]
pub struct Nic {
    pub name: String,
    pub mlx5: bool,
    pub iwarp: bool,
    /// Only an AWS EFA has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub efa: Option<Efa>,
    /// It is the software NIC of `ringbell sim`.
    pub simulated: bool,
    pub pci_address: Option<String>,
    pub board: Option<String>,
    pub firmware: Option<String>,
    pub ports: Vec<Port>,
    /// These, down to `doorbell`, are found by trying, which takes a usable port.
    pub datapath: Option<String>,
    pub datapath_reason: Option<&'static str>,
    pub blueflame: Option<bool>,
    pub dma_buf: Option<bool>,
    /// What a default QP got, and if that is not BlueFlame, why.
    pub doorbell: Option<String>,
    #[serde(skip)]
    pub doorbell_kind: Option<DoorbellKind>,
    pub timestamps: Vec<&'static str>,
    /// Why the device could not be opened, or refused a QP.
    pub error: Option<String>,
    #[serde(skip)]
    pub hit_memlock: bool,
}

/// The operations are found by trying.
#[derive(Default, Serialize)]
pub struct Efa {
    pub part: String,
    /// Those that both the device and its libefa have.
    pub operations: Vec<&'static str>,
}

#[derive(Default, Serialize)]
pub struct Port {
    pub number: u8,
    pub state: &'static str,
    pub link_layer: &'static str,
    pub mtu: u32,
    pub lid: u16,
    pub gids: Vec<Gid>,
    /// The GID that ringbell sends from by default. Absent if it cannot use the port.
    pub default_gid: Option<u8>,
    /// The P_Key that its QPs get by default, and where that is in its table.
    pub default_pkey: Option<u16>,
    pub default_pkey_index: Option<u16>,
}

#[derive(Serialize)]
pub struct Gid {
    pub index: u32,
    pub address: IpAddr,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub interface: Option<String>,
}

fn text_of(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|byte| byte.to_ne_bytes()[0]).collect();
    let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    text.to_string_lossy().into()
}

/// An open device, whose ports may be down. `Device` would refuse those.
struct Context<'a> {
    api: &'a sys::Api,
    raw: *mut sys::ibv_context,
}

impl Context<'_> {
    /// The calls that verbs.h reaches through inline functions.
    fn table(&self) -> *const sys::verbs_context {
        (self
            .raw
            .wrapping_byte_sub(offset_of!(sys::verbs_context, context)))
        .cast()
    }

    fn timestamps(&self, direct: &sys::Mlx5) -> Vec<&'static str> {
        let mut common = sys::ibv_device_attr_ex::default();
        let mut mlx5 = sys::mlx5dv_context::default();
        // SAFETY: the context is open and mlx5's, and each output is as long as stated. A call that
        // fails leaves its output zero.
        unsafe {
            if let Some(query) = (*self.table()).query_device_ex {
                query(
                    self.raw,
                    std::ptr::null(),
                    &mut common,
                    size_of_val(&common),
                );
            }
            direct.mlx5dv_query_device(self.raw, &mut mlx5);
        }
        let real_time = mlx5.flags & u64::from(sys::MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS) != 0;
        let free_running = common.completion_timestamp_mask != 0;
        let formats = [(free_running, "free-running"), (real_time, "real-time")];
        (formats.into_iter())
            .filter_map(|(present, name)| present.then_some(name))
            .collect()
    }

    fn gid(&self, nic: &str, port: u8, index: u32) -> Option<Gid> {
        let mut entry = sys::ibv_gid_entry::default();
        let size = size_of_val(&entry);
        // SAFETY: the context is open, and `entry` is as long as stated. Any bytes are a GID.
        let (code, address) = unsafe {
            let code =
                (self.api)._ibv_query_gid_ex(self.raw, port.into(), index, &mut entry, 0, size);
            (code, Ipv6Addr::from(entry.gid.raw))
        };
        let interface = format!("class/infiniband/{nic}/ports/{port}/gid_attrs/ndevs/{index}");
        // An unused InfiniBand entry has the subnet's prefix and no more.
        (code == 0 && address.to_bits() as u64 != 0).then(|| Gid {
            index,
            address: address.to_canonical(),
            kind: match entry.gid_type {
                sys::IBV_GID_TYPE_ROCE_V1 => "roce-v1",
                sys::IBV_GID_TYPE_ROCE_V2 => "roce-v2",
                _ => "infiniband",
            },
            interface: sysfs::read(sysfs::at(interface)),
        })
    }

    fn port(&self, nic: &str, number: u8) -> Result<Port> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: every library that loads has this entry, and `port` is as long as stated.
        done("ibv_query_port", unsafe {
            (*self.table())
                .query_port
                .map_or(libc::EOPNOTSUPP, |query| {
                    query(self.raw, number, &mut port, size_of_val(&port))
                })
        })?;
        Ok(Port {
            number,
            state: match port.state {
                sys::IBV_PORT_ACTIVE => "active",
                sys::IBV_PORT_INIT => "init",
                sys::IBV_PORT_ARMED => "armed",
                _ => "down",
            },
            link_layer: match port.link_layer.into() {
                sys::IBV_LINK_LAYER_ETHERNET => "ethernet",
                _ => "infiniband",
            },
            mtu: 128 << port.active_mtu.min(sys::IBV_MTU_4096),
            lid: port.lid,
            gids: (0..port.gid_tbl_len.max(0) as u32)
                .filter_map(|index| self.gid(nic, number, index))
                .collect(),
            ..Default::default()
        })
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is ours, and has no objects.
        unsafe { self.api.ibv_close_device(self.raw) };
    }
}

impl Nic {
    fn query(&mut self, context: &Context<'_>, direct: Option<&sys::Mlx5>) -> Result<()> {
        let mut device = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and `device` is writable.
        done("ibv_query_device", unsafe {
            context.api.ibv_query_device(context.raw, &mut device)
        })?;
        self.firmware = Some(text_of(&device.fw_ver));
        const AMAZON: u32 = 0x1d0f;
        self.efa = (device.vendor_id == AMAZON).then(|| Efa {
            part: format!("{:#x}", device.vendor_part_id),
            ..Default::default()
        });
        for number in 1..=device.phys_port_cnt {
            self.ports.push(context.port(&self.name, number)?);
        }
        if self.efa.is_some() {
            (self.ports.iter_mut()).for_each(|port| port.link_layer = "efa");
            (self.ports.iter_mut().flat_map(|port| &mut port.gids))
                .for_each(|gid| gid.kind = "efa");
        }
        if let Some(direct) = direct {
            self.timestamps = context.timestamps(direct);
        }
        Ok(())
    }

    /// Does what a program would, as far as creating a QP.
    fn try_out(&mut self) -> Result<(), verbs::Error> {
        if let Some(found) = &mut self.efa {
            let device = efa::Device::open_with(&DeviceOptions {
                name: Some(self.name.clone()),
                ..Default::default()
            })?;
            device
                .queue_pair()
                .create(&mut device.completion_queue(256)?)?;
            let offered = device.capabilities();
            let operations = [
                (true, "send"),
                (offered.max_read != 0, "read"),
                (offered.max_write != 0, "write"),
                (offered.unsolicited_writes, "unsolicited-write"),
            ];
            found.operations = operations.iter().filter(|it| it.0).map(|it| it.1).collect();
            self.datapath = Some(device.datapath().to_string());
            self.datapath_reason = Some(device.datapath_reason());
            self.dma_buf = Some(device.supports_dma_buf());
            return Ok(());
        }
        for port in &mut self.ports {
            let device = match Device::open_with(&DeviceOptions {
                name: Some(self.name.clone()),
                port: port.number,
                ..Default::default()
            }) {
                Err(verbs::Error::PortDown { .. } | verbs::Error::NoGid { .. }) => continue,
                opened => opened?,
            };
            port.default_gid = Some(device.port().gid_index);
            port.default_pkey = Some(device.port().pkey);
            port.default_pkey_index = Some(device.port().pkey_index);
            self.dma_buf = Some(device.supports_dma_buf());
            self.iwarp = device.is_iwarp();
            let mut cq = device.completion_queue(256)?;
            let (qp, _) = device.queue_pair::<RC>().create(&mut cq)?;
            self.datapath = Some(device.datapath().to_string());
            self.datapath_reason = Some(device.datapath_reason());
            let is_direct = device.datapath() == Datapath::Direct;
            self.blueflame = is_direct.then(|| qp.doorbell().has_blueflame());
            self.doorbell = Some(qp.doorbell_kind().to_string());
            self.doorbell_kind = Some(qp.doorbell_kind());
        }
        Ok(())
    }

    /// # Safety
    /// `device` is in a live device list.
    unsafe fn examine(
        api: &sys::Api,
        direct: Option<&sys::Mlx5>,
        device: *mut sys::ibv_device,
    ) -> Self {
        // SAFETY: the device's list is live, and so is the device.
        let (name, direct, opened) = unsafe {
            (
                text_of(&(*device).name),
                direct.filter(|direct| direct.mlx5dv_is_supported(device)),
                made("ibv_open_device", api.ibv_open_device(device)),
            )
        };
        let directory = sysfs::at("class/infiniband").join(&name);
        let board = sysfs::read(directory.join("board_id"));
        let mut nic = Self {
            simulated: is_simulated(&name),
            pci_address: Place::of_device(&name).map(|place| place.address()),
            name,
            mlx5: direct.is_some(),
            board,
            ..Default::default()
        };
        if let Err(error) = opened.and_then(|raw| nic.query(&Context { api, raw }, direct)) {
            nic.error = Some(error.to_string());
        } else if let Err(error) = nic.try_out() {
            nic.hit_memlock = matches!(error, verbs::Error::MemoryLock { .. });
            nic.error = Some(error.to_string());
        }
        nic
    }
}

pub fn list() -> Vec<Nic> {
    let Ok((api, direct)) = verbs::internal::libraries() else {
        return Vec::new();
    };
    let mut count = 0;
    // SAFETY: a list that is not null holds `count` devices, and is freed after its last use.
    let mut nics: Vec<_> = unsafe {
        let list = api.ibv_get_device_list(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let devices = std::slice::from_raw_parts(list, count as usize).iter();
        let nics = devices
            .map(|&device| Nic::examine(api, direct, device))
            .collect();
        api.ibv_free_device_list(list);
        nics
    };
    nics.sort_by_key(|nic| (nic.name.len(), nic.name.clone()));
    nics
}

pub fn is_simulated(device: &str) -> bool {
    let board = sysfs::at("class/infiniband").join(device).join("board_id");
    sysfs::read(board).as_deref() == Some("RINGBELL_SIM")
}
