//! Opening a device.

use core::ffi::CStr;
use core::fmt;
use std::string::String;
use std::sync::{Arc, Mutex, Weak};
use std::vec::Vec;

use super::datapath::Choice;
use super::error::{OTHER_DEVICE, ensure_match, in_range, status};
use super::events::Events;
use super::handle::{Handle, Lines, api, mlx5};
use super::loopback::Loopback;
use super::plain::{Destinations, Provider};
use super::registers::Registers;
use super::scatter::ScatterPolicy;
use super::window::Windows;
use super::{Datapath, Error, Port, sys};
use crate::queue::send::ring::AtomicOrder;
use crate::region::table::RegionTable;

/// Which device and port to use. Fill it in with `..Default::default()`.
#[derive(Clone, Debug)]
pub struct DeviceOptions {
    /// The device, such as `mlx5_0`. The default is the first whose port is active, with any
    /// ConnectX before the others.
    pub name: Option<String>,
    /// The port, 1 by default.
    pub port: u8,
    /// The GID to send from. On RoCE the default is the most routable RoCE v2 address. On
    /// InfiniBand, naming one puts a routing header on every packet.
    pub gid_index: Option<u8>,
    /// How many writable host regions may exist at once, 16,384 by default.
    pub max_regions: u32,
    /// The InfiniBand partition, such as `0x8001`. Without the top bit, limited membership will do.
    /// The default is a full member: of the first entry's partition, of the default one, or of any.
    pub pkey: Option<u16>,
    /// How many QPs at once get a BlueFlame register of their own, 16 by default. Later ones share
    /// registers, without BlueFlame. All processes draw on the NIC's few hundred or thousand.
    pub max_registers: u32,
    /// Forces a datapath, as `RINGBELL_DATAPATH=direct` or `verbs` does. By default a ConnectX gets
    /// the direct one, and any other device plain verbs.
    pub datapath: Option<Datapath>,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl Default for DeviceOptions {
    fn default() -> Self {
        Self {
            name: None,
            port: 1,
            gid_index: None,
            max_regions: 1 << 14,
            pkey: None,
            max_registers: 16,
            datapath: None,
            _more: crate::non_exhaustive::NonExhaustive,
        }
    }
}

/// An open device, with one protection domain and one port. Clones share them.
#[doc(alias("ibv_context", "ibv_pd"))]
#[derive(Clone)]
pub struct Device(pub(super) Arc<Context>);

/// Fields drop in order: each before what it depends on.
pub(super) struct Context {
    pub api: &'static sys::Api,
    pub choice: Choice,
    pub provider: Provider,
    pub name: String,
    pub limits: sys::ibv_device_attr,
    pub port: Port,
    /// `port`, as it was last seen.
    pub latest_port: Mutex<Port>,
    pub events: Events,
    pub registers: Registers,
    pub windows: Windows,
    pub destinations: Destinations,
    /// Each QP holds a clone.
    pub qps: Arc<()>,
    pub scatter: ScatterPolicy,
    pub loopback: Mutex<Weak<Mutex<Option<Loopback>>>>,
    /// Held while an SRD QP is created or destroyed, so that a number's old QP is seen to be gone.
    #[cfg(feature = "efa")]
    pub srd_numbers: Mutex<()>,
    pub regions: RegionTable<'static>,
    _region_storage: Lines,
    pub pd: Handle<sys::ibv_pd>,
    pub handle: Handle<sys::ibv_context>,
}

impl Context {
    /// The kernel reports atomics only for a device that returns their results in host order.
    pub fn atomics(&self) -> Option<AtomicOrder> {
        (self.limits.atomic_cap != sys::IBV_ATOMIC_NONE).then_some(AtomicOrder::Host)
    }

    /// Whether the kernel has taken the device from this context, as after a reset or an unbind. It
    /// has then released every object itself, and answers `EIO` to every command.
    pub fn is_gone(&self) -> bool {
        // Firmware can answer `EIO` too, and is never asked for a channel.
        // SAFETY: the context is open, and the channel is ours alone.
        let channel = unsafe {
            let channel = self.api.ibv_create_comp_channel(self.handle.raw());
            Handle::own(channel, self.api.ibv_destroy_comp_channel)
        };
        channel.is_none() && std::io::Error::last_os_error().raw_os_error() == Some(libc::EIO)
    }

    /// # Safety
    /// The result is not used after this context drops.
    pub unsafe fn regions_unbounded(&self) -> &'static RegionTable<'static> {
        // SAFETY: the table does not move, being in an `Arc`, and the caller keeps it alive.
        unsafe { &*core::ptr::from_ref(&self.regions) }
    }
}

/// # Safety
/// `device` is in a live device list, or is open.
pub(super) unsafe fn name_of(device: *mut sys::ibv_device) -> String {
    // SAFETY: the device is live, and its name is terminated.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }
        .to_string_lossy()
        .into()
}

impl Device {
    /// Opens the first device whose port 1 is active, with any ConnectX before the others.
    #[doc(alias("ibv_open_device", "ibv_alloc_pd"))]
    pub fn open() -> Result<Self, Error> {
        Self::open_with(&DeviceOptions::default())
    }

    /// Opens the device and port that `options` names.
    pub fn open_with(options: &DeviceOptions) -> Result<Self, Error> {
        let (forced, api) = (Choice::forced(options.datapath)?, api()?);
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = unsafe { api.ibv_get_device_list(&mut count) };
        if list.is_null() {
            return Err(Error::NoDevice);
        }
        // SAFETY: the list holds `count` devices. It is freed after its last use, and a device that
        // was opened outlives it.
        unsafe {
            let opened = Self::open_best(
                api,
                core::slice::from_raw_parts(list, count as usize),
                (options, forced),
            );
            api.ibv_free_device_list(list);
            opened
        }
    }

    /// # Safety
    /// `devices` is a live device list.
    unsafe fn open_best(
        api: &'static sys::Api,
        devices: &[*mut sys::ibv_device],
        (options, forced): (&DeviceOptions, Option<Choice>),
    ) -> Result<Self, Error> {
        let (mut refusal, mut found) = (None, Vec::new());
        let mut devices = devices.to_vec();
        // SAFETY: each device is in the list.
        devices.sort_by_key(|&device| !unsafe { is_mlx5(device) });
        for device in devices {
            // SAFETY: the device is in the list.
            let name = unsafe { name_of(device) };
            if options.name.as_ref().is_none_or(|wanted| *wanted == name) {
                // SAFETY: the list is live until this returns.
                match unsafe { Self::open_one(api, device, options, forced) } {
                    Ok(device) => return Ok(device),
                    Err(error) => refusal = refusal.or(Some(error)),
                }
            }
            found.push(name);
        }
        Err(match (refusal, options.name.clone()) {
            (Some(error), _) => error,
            (None, Some(wanted)) if !found.is_empty() => Error::UnknownDevice { wanted, found },
            (None, _) => Error::NoDevice,
        })
    }

    /// # Safety
    /// `device` is in a live device list.
    pub(super) unsafe fn open_one(
        api: &'static sys::Api,
        device: *mut sys::ibv_device,
        options: &DeviceOptions,
        forced: Option<Choice>,
    ) -> Result<Self, Error> {
        // SAFETY: the device is live, and each handle is given its own kind's destroy call.
        unsafe {
            let choice = Choice::of(device, &name_of(device), forced)?;
            let context = Handle::own(api.ibv_open_device(device), api.ibv_close_device)
                .ok_or_else(|| Error::last("ibv_open_device"))?;
            let pd = Handle::own(api.ibv_alloc_pd(context.raw()), api.ibv_dealloc_pd)
                .ok_or_else(|| Error::last("ibv_alloc_pd"))?;
            Self::new(api, choice, context, pd, options)
        }
    }

    /// Wraps a protection domain that was made elsewhere, so that its queues can be adopted.
    /// `options.name` is not used.
    ///
    /// # Safety
    /// `pd` is null, or it and its context outlive this device and everything made from it.
    pub unsafe fn adopt(pd: *mut sys::ibv_pd, options: &DeviceOptions) -> Result<Self, Error> {
        let (api, pd) = (api()?, Handle::foreign(pd)?);
        // SAFETY: the domain and its context are live, and outlive the device.
        unsafe {
            let context = Handle::foreign((*pd.raw()).context)?;
            let device = (*context.raw()).device;
            let choice = Choice::of(device, &name_of(device), Choice::forced(options.datapath)?)?;
            Self::new(api, choice, context, pd, options)
        }
    }

    /// # Safety
    /// `handle` is an open device, and `pd` is one of its domains.
    unsafe fn new(
        api: &'static sys::Api,
        choice: Choice,
        handle: Handle<sys::ibv_context>,
        pd: Handle<sys::ibv_pd>,
        options: &DeviceOptions,
    ) -> Result<Self, Error> {
        in_range("max_regions", options.max_regions, 1, 1 << 24)?;
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and `limits` is writable.
        let (name, port) = unsafe {
            status(
                "ibv_query_device",
                api.ibv_query_device(handle.raw(), &mut limits),
            )?;
            let name = name_of((*handle.raw()).device);
            let port = Port::query(api, handle.raw(), (&name, limits.phys_port_cnt), options)?;
            (name, port)
        };
        let storage = Lines::new(RegionTable::lines(options.max_regions as usize));
        let context = Context {
            api,
            choice,
            // SAFETY: an open context keeps its device.
            provider: unsafe { Provider::of((*handle.raw()).device, &limits) },
            name,
            limits,
            port,
            latest_port: Mutex::new(port),
            events: Events::default(),
            registers: Registers::new(options.max_registers),
            windows: Windows::default(),
            destinations: Destinations::default(),
            qps: Arc::default(),
            scatter: ScatterPolicy::default(),
            loopback: Mutex::default(),
            #[cfg(feature = "efa")]
            srd_numbers: Mutex::default(),
            // SAFETY: the storage is new, and is dropped together with the table.
            regions: RegionTable::new(unsafe { storage.lend() }),
            _region_storage: storage,
            pd,
            handle,
        };
        if context.handle.is_owned() {
            context.become_event_reader()?;
        }
        Ok(Self(Arc::new(context)))
    }

    /// The device's name, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What `mlx5dv_query_device` reports, with the parts that `wanted` names.
    pub(super) fn mlx5_attributes(&self, wanted: u32) -> Result<sys::mlx5dv_context, Error> {
        let mut attributes = sys::mlx5dv_context {
            comp_mask: wanted.into(),
            ..Default::default()
        };
        let mlx5 = self.direct("a ConnectX's own feature")?;
        // SAFETY: the context is open, and `attributes` is writable.
        let code = unsafe { mlx5.mlx5dv_query_device(self.0.handle.raw(), &mut attributes) };
        status("mlx5dv_query_device", code).map(|()| attributes)
    }

    /// The port in use.
    pub fn port(&self) -> &Port {
        &self.0.port
    }

    /// The table to give [`Region::host`](crate::Region::host) for memory registered elsewhere.
    pub fn regions(&self) -> &RegionTable<'_> {
        &self.0.regions
    }

    /// The protection domain, for verbs calls that ringbell does not wrap. Unless the device was
    /// [adopted](Self::adopt), read asynchronous events only with [`next_event`](Self::next_event).
    pub fn as_raw(&self) -> *mut sys::ibv_pd {
        self.0.pd.raw()
    }

    pub(super) fn require_own(&self, context: *mut sys::ibv_context) -> Result<(), Error> {
        ensure_match(context == self.0.handle.raw(), OTHER_DEVICE)
    }
}

/// # Safety
/// `device` is live.
pub(super) unsafe fn is_mlx5(device: *mut sys::ibv_device) -> bool {
    // SAFETY: the caller keeps the device live, and the call only reads it.
    mlx5().is_ok_and(|mlx5| unsafe { mlx5.mlx5dv_is_supported(device) })
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("name", &self.name())
            .field("datapath", &self.datapath())
            .field("port", self.port())
            .finish_non_exhaustive()
    }
}
