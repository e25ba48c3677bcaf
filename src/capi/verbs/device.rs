//! Opening devices.

use core::ffi::{CStr, c_char};
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::{chosen, free, leak, terminated};
use crate::capi::boundary::{
    Growable, Refusal, call, known_flags, non_null, read_options, set_up, write_sized,
};
use crate::capi::result::ringbell_result::{self, *};
use crate::verbs::{Datapath, Device, DeviceOptions, Error, LinkLayer, RoceVersion, sys};

/// A flag of a device: `gid_index` is set.
pub const RINGBELL_DEVICE_GID_INDEX: u32 = 1;
/// A flag of a device: it has ringbell's own datapath, as a ConnectX does by default. As an option it
/// forces that, as `RINGBELL_DATAPATH=direct` does.
pub const RINGBELL_DEVICE_DIRECT: u32 = 2;
/// A flag of a device: its provider carries the requests, as by default on any other. As an option it
/// forces that, as `RINGBELL_DATAPATH=verbs` does.
pub const RINGBELL_DEVICE_PLAIN_VERBS: u32 = 4;
/// Only in `ringbell_device_info`: it speaks iWARP, on which only rdma_cm can connect QPs.
pub const RINGBELL_DEVICE_IWARP: u32 = 8;
/// Only in `ringbell_device_info`: a request with an immediate would fail its QP.
pub const RINGBELL_DEVICE_NO_IMMEDIATES: u32 = 16;

/// An open device, with one protection domain and one port. Any number of threads may use it
/// at once.
pub struct ringbell_device(pub(in crate::capi) Device);

/// Which device and port to use. Null, or 0 in a field, gives the default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_device_options {
    /// `sizeof` this struct.
    pub size: usize,
    /// The device, such as `mlx5_0`. The default is the first whose port is active, with any
    /// ConnectX before the others.
    pub name: *const c_char,
    /// The port, 1 by default.
    pub port: u32,
    /// With `RINGBELL_DEVICE_GID_INDEX`, the GID to send from. On RoCE the default is the most
    /// routable RoCE v2 address. On InfiniBand, naming one puts a routing header on every packet.
    pub gid_index: u32,
    /// How many writable host regions may exist at once, 16,384 by default.
    pub max_regions: u32,
    /// `RINGBELL_DEVICE_GID_INDEX`, and at most one of `RINGBELL_DEVICE_DIRECT` and
    /// `RINGBELL_DEVICE_PLAIN_VERBS`.
    pub flags: u32,
    /// The InfiniBand partition, such as 0x8001. Without the top bit, limited membership will do. The
    /// default is a full member: of the first entry's partition, of the default one, or of any.
    pub pkey: u32,
    /// How many QPs at once get a BlueFlame register of their own, 16 by default. Later ones share
    /// registers, without BlueFlame.
    pub max_registers: u32,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_device_options {
    const FIRST_SIZE: usize = 32;
}

/// A device, and its port as it was when opened.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_device_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// The protection domain, for verbs calls that ringbell does not wrap.
    pub pd: *mut sys::ibv_pd,
    /// The device's name, terminated.
    pub name: [c_char; 64],
    /// The GID that it sends from.
    pub gid: [u8; 16],
    /// That GID's place in its table.
    pub gid_index: u32,
    /// The port's number, from 1.
    pub port: u32,
    /// Its LID, on InfiniBand.
    pub lid: u32,
    /// Its active MTU in bytes.
    pub mtu: u32,
    /// 1 on Ethernet (RoCE), and 0 on InfiniBand.
    pub ethernet: u32,
    /// 1 if every packet carries a routing header.
    pub global: u32,
    /// The P_Key of its QPs.
    pub pkey: u16,
    /// That P_Key's place in its table.
    pub pkey_index: u16,
    /// The GID's RoCE version, 1 or 2. It is 0 on InfiniBand.
    pub roce_version: u32,
    /// Why it has its datapath, in words. Never freed.
    pub datapath_reason: *const c_char,
    /// `RINGBELL_DEVICE_DIRECT` or `RINGBELL_DEVICE_PLAIN_VERBS`, and what it lacks.
    pub flags: u32,
    /// 0.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_device_info {
    const FIRST_SIZE: usize = 120;
}

/// `T` is an unsigned integer.
fn narrow<T: TryFrom<u32>>(what: &'static str, asked: u32) -> Result<T, Error> {
    T::try_from(asked).map_err(|_| Error::OutOfRange {
        what,
        asked: asked.into(),
        least: 0,
        most: (1 << (8 * size_of::<T>())) - 1,
    })
}

/// # Safety
/// `options` is null or valid, and so is its name.
pub(super) unsafe fn device_options(
    options: *const ringbell_device_options,
) -> Result<DeviceOptions, Refusal> {
    // SAFETY: the caller gives null, or readable options that start with their size.
    let asked = unsafe { read_options(options) }?;
    let known = RINGBELL_DEVICE_GID_INDEX | RINGBELL_DEVICE_DIRECT | RINGBELL_DEVICE_PLAIN_VERBS;
    let has = known_flags(asked.flags, known)?;
    let datapath = match (
        has(RINGBELL_DEVICE_DIRECT),
        has(RINGBELL_DEVICE_PLAIN_VERBS),
    ) {
        (false, false) => None,
        (true, false) => Some(Datapath::Direct),
        (false, true) => Some(Datapath::Verbs),
        (true, true) => {
            return Err(Refusal::new(
                RINGBELL_BAD_ARGUMENT,
                &"a device has one datapath",
            ));
        }
    };
    if asked.gid_index != 0 && !has(RINGBELL_DEVICE_GID_INDEX) {
        let text = "gid_index is set, but flags lacks RINGBELL_DEVICE_GID_INDEX";
        return Err(Refusal::new(RINGBELL_BAD_ARGUMENT, &text));
    }
    // SAFETY: a name that is not null is a terminated string, which outlives this call.
    let name = (!asked.name.is_null()).then(|| unsafe { CStr::from_ptr(asked.name) });
    let usual = DeviceOptions::default();
    Ok(DeviceOptions {
        name: name.map(|name| name.to_string_lossy().into()),
        port: chosen(asked.port).map_or(Ok(usual.port), |port| narrow("port", port))?,
        gid_index: Some(narrow("gid_index", asked.gid_index)?)
            .filter(|_| has(RINGBELL_DEVICE_GID_INDEX)),
        max_regions: chosen(asked.max_regions).unwrap_or(usual.max_regions),
        pkey: (chosen(asked.pkey).map(|pkey| narrow("pkey", pkey))).transpose()?,
        max_registers: chosen(asked.max_registers).unwrap_or(usual.max_registers),
        datapath,
        ..Default::default()
    })
}

/// # Safety
/// `options` is null or valid, and so is its name.
pub(super) unsafe fn make(
    options: *const ringbell_device_options,
    device: Option<&mut MaybeUninit<*mut ringbell_device>>,
    open: impl FnOnce(&DeviceOptions) -> Result<Device, Refusal>,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: the caller promises the same.
        let (device, options) = (non_null(device)?, unsafe { device_options(options) }?);
        let opened = open(&options)?;
        device.write(leak(ringbell_device(opened)).as_ptr());
        Ok(())
    })
}

/// Opens a device through rdma-core, which is loaded now. This and all the calls that follow are
/// absent from a freestanding build.
///
/// The device's asynchronous events come from `ringbell_device_next_event`. To read them through verbs,
/// open it with verbs and use `ringbell_device_adopt`.
///
/// # Safety
/// `options` is null, or as long as its `size` says. Its `name` is null, or a terminated string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_device_open(
    options: *const ringbell_device_options,
    device: Option<&mut MaybeUninit<*mut ringbell_device>>,
) -> ringbell_result {
    // SAFETY: `options` is null or as long as its `size` says.
    unsafe { make(options, device, |options| Ok(Device::open_with(options)?)) }
}

/// Wraps a protection domain that was made elsewhere, so that its queues can be adopted. It and its
/// context must outlive all that is made from the result. `options->name` is not used.
///
/// # Safety
/// `pd` and its context outlive all that is made from the result. `options` is as for
/// `ringbell_device_open`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_device_adopt(
    pd: Option<NonNull<sys::ibv_pd>>,
    options: *const ringbell_device_options,
    device: Option<&mut MaybeUninit<*mut ringbell_device>>,
) -> ringbell_result {
    // SAFETY: the domain outlives the device, and `options` is null or as long as its `size` says.
    unsafe {
        make(options, device, |options| {
            Ok(Device::adopt(non_null(pd)?.as_ptr(), options)?)
        })
    }
}

/// Ends the handle. What was made from it keeps the device open, so objects may be ended in any
/// order. Null is ignored.
///
/// # Safety
/// `device` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_device_close(device: *mut ringbell_device) {
    // SAFETY: the caller gives up the handle.
    unsafe { free(device) }
}

/// Fills in a device's name and port. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_device_query(
    device: Option<&ringbell_device>,
    info: *mut ringbell_device_info,
) -> ringbell_result {
    call(|| {
        let device = &non_null(device)?.0;
        let port = device.port();
        let described = ringbell_device_info {
            size: 0,
            pd: device.as_raw(),
            name: terminated(device.name()),
            gid: port.gid.octets(),
            gid_index: port.gid_index.into(),
            port: port.number.into(),
            lid: port.lid.into(),
            mtu: port.mtu,
            ethernet: (port.link_layer == LinkLayer::Ethernet).into(),
            global: port.global.into(),
            pkey: port.pkey,
            pkey_index: port.pkey_index,
            roce_version: match port.roce_version {
                None => 0,
                Some(RoceVersion::V1) => 1,
                Some(RoceVersion::V2) => 2,
            },
            datapath_reason: device.datapath_reason_for_c().as_ptr(),
            flags: match device.datapath() {
                Datapath::Direct => RINGBELL_DEVICE_DIRECT,
                Datapath::Verbs => RINGBELL_DEVICE_PLAIN_VERBS,
            } + u32::from(device.is_iwarp()) * RINGBELL_DEVICE_IWARP
                + u32::from(!device.has_immediates()) * RINGBELL_DEVICE_NO_IMMEDIATES,
            reserved: 0,
        };
        // SAFETY: `info` is null or as long as its `size` says.
        unsafe { write_sized(info, described) }
    })
}
