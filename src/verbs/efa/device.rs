//! Opening an EFA, and choosing its datapath.

use core::ffi::CStr;
use core::fmt;
use core::ops::Deref;
use std::sync::{Arc, Mutex};
use std::vec::Vec;

use super::destination::Peers;
use super::sys::{self as efadv, Efa, Rings, efadv_device_attr};
use crate::efa::wqe;
use crate::region::registration::{Access, LocalKey};
use crate::verbs::datapath::Choice;
use crate::verbs::device::name_of;
use crate::verbs::error::status;
use crate::verbs::handle::{Handle, api, locked};
use crate::verbs::{self, Datapath, DeviceOptions, Error, Region, sys};

/// The first generation, whose completion queues are two rings each.
const PART_WITH_SUB_CQS: u32 = 0xefa0;

/// What an EFA offers through the libefa that was loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "efadv_query_device")]
#[non_exhaustive]
pub struct Capabilities {
    /// The longest SEND, which is one packet.
    pub max_send: u32,
    /// The longest READ, or 0 if it has none.
    pub max_read: u32,
    /// The longest WRITE, or 0 if it has none. WRITE needs rdma-core 46.
    pub max_write: u32,
    /// The most inline bytes. More than 32 need rdma-core 63, and halve the deepest send queue.
    pub max_inline: u32,
    /// Whether a WRITE can have inline data.
    pub inline_writes: bool,
    /// Whether a WRITE with immediate can do without a receive. That needs rdma-core 52.
    pub unsolicited_writes: bool,
}

/// An open EFA. It has the methods of [any device](verbs::Device), such as those that register
/// memory, and creates SRD queues in place of the others. Clones share it.
#[derive(Clone)]
pub struct Device(pub(super) Arc<Shared>);

/// Fields drop in order: each before what it depends on.
pub(super) struct Shared {
    pub library: &'static Efa,
    /// Absent on the verbs datapath.
    pub rings: Option<Rings>,
    reason: &'static CStr,
    pub attributes: efadv_device_attr,
    capabilities: Capabilities,
    pub peers: Mutex<Peers>,
    placeholder: Mutex<Option<Region>>,
    pub verbs: verbs::Device,
}

/// # Safety
/// The context is open.
unsafe fn attributes(library: &Efa, context: *mut sys::ibv_context) -> Option<efadv_device_attr> {
    // SAFETY: the context is open. libefa refuses one of another driver.
    unsafe { efadv::ask("efadv_query_device", library.query_device, context) }.ok()
}

impl verbs::Device {
    /// Whether it is an AWS EFA, whose queues [`efa::Device::of`](Device::of) gives.
    pub fn is_efa(&self) -> bool {
        const AMAZON: u32 = 0x1d0f;
        self.0.limits.vendor_id == AMAZON
    }
}

impl Device {
    /// Opens the first EFA.
    pub fn open() -> Result<Self, Error> {
        Self::open_with(&DeviceOptions::default())
    }

    /// Opens the EFA that `options` names, such as `rdmap0s31`. Its datapath is the direct one
    /// wherever the rings can be reached.
    pub fn open_with(options: &DeviceOptions) -> Result<Self, Error> {
        let (forced, library, api) = (Choice::forced(options.datapath)?, efadv::library()?, api()?);
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = unsafe { api.ibv_get_device_list(&mut count) };
        if list.is_null() {
            return Err(Error::NoEfa(Vec::new()));
        }
        // SAFETY: the list holds `count` devices. It is freed after its last use, and a device that
        // was opened outlives it.
        let opened = unsafe {
            let devices = core::slice::from_raw_parts(list, count as usize);
            let opened = Self::open_first(api, library, devices, options);
            api.ibv_free_device_list(list);
            opened
        };
        Self::new(opened?, forced)
    }

    /// # Safety
    /// `devices` is a live device list.
    unsafe fn open_first(
        api: &'static sys::Api,
        library: &Efa,
        devices: &[*mut sys::ibv_device],
        options: &DeviceOptions,
    ) -> Result<verbs::Device, Error> {
        // No queue of the other kinds is direct.
        let (datapath, reason) = (Datapath::Verbs, c"the device is not a ConnectX");
        let choice = Some(Choice { datapath, reason });
        // SAFETY: each device is in the list, and the first context is ours alone.
        let open = |device| unsafe {
            let probe = Handle::own(api.ibv_open_device(device), api.ibv_close_device)
                .ok_or_else(|| Error::last("ibv_open_device"))?;
            let is_efa = attributes(library, probe.raw()).is_some();
            drop(probe);
            (is_efa.then(|| verbs::Device::open_one(api, device, options, choice))).transpose()
        };
        // SAFETY: each device is in the list.
        let found: Vec<_> = devices.iter().map(|&it| unsafe { name_of(it) }).collect();
        let (mut refusal, mut others) = (None, Vec::new());
        for (&device, name) in devices.iter().zip(&found) {
            if options.name.as_ref().is_none_or(|wanted| wanted == name) {
                match open(device) {
                    Ok(Some(device)) => return Ok(device),
                    Ok(None) => others.push(name.clone()),
                    Err(error) => refusal = refusal.or(Some(error)),
                }
            }
        }
        Err(match (refusal, options.name.clone()) {
            (Some(error), _) => error,
            (None, Some(wanted)) if others.is_empty() && !found.is_empty() => {
                Error::UnknownDevice { wanted, found }
            }
            (None, _) => Error::NoEfa(others),
        })
    }

    /// The EFA that an open or [adopted](verbs::Device::adopt) device is. They share their regions.
    pub fn of(device: &verbs::Device) -> Result<Self, Error> {
        Self::new(device.clone(), Choice::forced(None)?)
    }

    fn new(verbs: verbs::Device, forced: Option<Choice>) -> Result<Self, Error> {
        let (library, context) = (efadv::library()?, verbs.0.handle.raw());
        // SAFETY: the context is open.
        let attributes = unsafe { attributes(library, context) }
            .ok_or_else(|| Error::NoEfa([verbs.name().into()].into()))?;
        let obstacle = match (verbs.0.limits.vendor_part_id, library.rings) {
            (PART_WITH_SUB_CQS, _) => {
                Some(c"libefa reveals only half of a completion queue of part 0xefa0")
            }
            (_, None) => Some(c"libefa reveals its rings only from rdma-core 59 on"),
            _ => None,
        };
        let (rings, reason) = match (forced, obstacle) {
            (Some(forced), _) if forced.datapath == Datapath::Verbs => (None, forced.reason),
            (Some(forced), None) => (library.rings, forced.reason),
            (Some(_), Some(reason)) => {
                let (feature, reason) = ("forcing `direct`", reason.to_str().unwrap_or_default());
                return Err(Error::NeedsDirect { feature, reason });
            }
            (None, Some(reason)) => (None, reason),
            (None, None) => (library.rings, c"libefa reveals the device's rings"),
        };

        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the context is open, and `port` starts with all that this call writes.
        let code = unsafe {
            (verbs.0.api).ibv_query_port(context, verbs.port().number, (&raw mut port).cast())
        };
        status("ibv_query_port", code)?;
        let has = |capability| attributes.device_caps & capability != 0;
        let longest = |capability| u32::from(has(capability)) * attributes.max_rdma_size;
        let max_inline = u32::from(
            attributes
                .inline_buf_size
                .max(attributes.inline_buf_size_ex),
        );
        let capabilities = Capabilities {
            max_send: port.max_msg_sz,
            max_read: longest(efadv::CAPS_RDMA_READ),
            max_write: longest(efadv::CAPS_RDMA_WRITE),
            max_inline: max_inline.min(wqe::WIDE_INLINE),
            inline_writes: has(efadv::CAPS_RDMA_WRITE) && max_inline > wqe::NARROW_INLINE,
            unsolicited_writes: has(efadv::CAPS_UNSOLICITED_WRITE_RECV),
        };
        Ok(Self(Arc::new(Shared {
            library,
            rings,
            reason,
            attributes,
            capabilities,
            peers: Mutex::default(),
            placeholder: Mutex::default(),
            verbs,
        })))
    }

    /// What carries the requests and completions of its SRD queues.
    pub fn datapath(&self) -> Datapath {
        (self.0.rings).map_or(Datapath::Verbs, |_| Datapath::Direct)
    }

    /// Why it has that datapath, in words.
    pub fn datapath_reason(&self) -> &'static str {
        self.datapath_reason_for_c().to_str().unwrap_or_default()
    }

    pub(crate) fn datapath_reason_for_c(&self) -> &'static CStr {
        self.0.reason
    }

    /// Its limits and optional operations.
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    pub(super) fn sub_cqs(&self) -> u32 {
        1 + u32::from(self.0.verbs.0.limits.vendor_part_id == PART_WITH_SUB_CQS)
    }

    /// What an empty READ or WRITE names. It lasts as long as the device.
    pub(super) fn placeholder(&self) -> Result<(u64, LocalKey), Error> {
        let region = match &mut *locked(&self.0.placeholder) {
            Some(region) => *region.registration(),
            none => *none
                .insert(self.allocate(1, Access::LOCAL_WRITE)?)
                .registration(),
        };
        Ok((region.address, region.local_key))
    }
}

impl Deref for Device {
    type Target = verbs::Device;

    fn deref(&self) -> &Self::Target {
        &self.0.verbs
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("name", &self.name())
            .field("datapath", &self.datapath())
            .field("capabilities", self.capabilities())
            .finish_non_exhaustive()
    }
}
