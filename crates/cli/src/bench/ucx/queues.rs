//! Makes a case's endpoints through UCT, with the settings that suit `rc_mlx5` best.
//!
//! The objects are not destroyed: the process is short.

use super::abi::{self, Ep, Handle, Iface, MessageHandler, RemoteKey};
use super::library::Library;
use crate::bench::case::{Case, ROUND, SLOT};
use crate::bench::environment::replace_settings;
use anyhow::{Context as _, Result};
use ringbell_sim::{Memory, verbs::Device};
use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};

const TRANSPORT: &CStr = c"rc_mlx5";
pub const MESSAGE_ID: u8 = 1;

/// Room for any address or packed key.
type Packed = [u8; 256];

/// Calls a function of the library, and checks its status.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        $library.check(stringify!($name), ($library.api.$name)($($argument),*))
    };
}

/// Through the environment, whose names are the same in every release.
fn configure(case: &Case) {
    let mut settings = vec![
        ("MMIO_MODE", "bf_post".to_owned()),
        // Credit messages are work that the other paths do not do.
        ("FC_ENABLE", "n".to_owned()),
    ];
    let blocks = case.blocks() as usize;
    let numbers = [
        // Each gets eight blocks, and UCX keeps a few spare. This is the least ring for the depth.
        ("TX_QUEUE_LEN", case.send_depth() as usize * blocks / 4),
        ("TX_MIN_SGE", 1),
        ("TX_MIN_INLINE", 64),
        // 64-byte CQEs, and READs of any length.
        ("TX_INLINE_RESP", 0),
        ("RX_INLINE", 0),
        // UCX takes a credit of the CQ for each block.
        ("TX_CQ_LEN", case.cq_entries() as usize * blocks - 1),
        ("RX_QUEUE_LEN", 2 * ROUND - 1),
        ("SEG_SIZE", 2 * SLOT),
    ];
    settings.extend(numbers.map(|(name, value)| (name, value.to_string())));
    for (name, value) in settings {
        let name = format!("UCX_RC_MLX5_{name}");
        replace_settings(&name, &[(&name, &value)]);
    }
}

/// An open interface. Every pointer in it, and in what it makes, stays valid.
pub struct Interface {
    library: &'static Library,
    domain: Handle,
    pub iface: *mut Iface,
}

impl Interface {
    pub fn open(library: &'static Library, device: &Device, case: &Case) -> Result<Self> {
        // Those of the last libmlx5 path.
        replace_settings("MLX5_", &[]);
        configure(case);
        let name = CString::new(device.name())?;
        let port = CString::new(format!("{}:1", device.name()))?;
        let parameters = abi::IfaceParameters {
            mask: abi::IFACE_FIELD_OPEN_MODE | abi::IFACE_FIELD_DEVICE,
            open_mode: abi::IFACE_OPEN_MODE_DEVICE,
            transport: TRANSPORT.as_ptr(),
            device: port.as_ptr(),
            ..Default::default()
        };
        let [mut config, mut domain, mut events, mut worker] = [null_mut(); 4];
        let (component, mut iface) = (library.component, null_mut());
        // SAFETY: each call gets C strings, and the objects that the calls before it made.
        unsafe {
            call!(
                library,
                uct_md_config_read(component, null(), null(), &mut config)
            )?;
            call!(
                library,
                uct_md_open(component, name.as_ptr(), config, &mut domain)
            )?;
            call!(
                library,
                ucs_async_context_create(abi::ASYNC_MODE_POLL, &mut events)
            )?;
            call!(
                library,
                uct_worker_create(events, abi::THREAD_MODE_SINGLE, &mut worker)
            )?;
            let transport = TRANSPORT.as_ptr();
            call!(
                library,
                uct_md_iface_config_read(domain, transport, null(), null(), &mut config)
            )
            .context("this UCX offers no rc_mlx5")?;
            call!(
                library,
                uct_iface_open(domain, worker, &parameters, config, &mut iface)
            )?;
        }
        Ok(Self {
            library,
            domain,
            iface,
        })
    }

    pub fn register(&self, memory: &Memory) -> Result<(Handle, RemoteKey)> {
        let (library, start, len) = (self.library, memory.as_ptr(), memory.size());
        let (mut handle, mut bundle) = (null_mut(), abi::KeyBundle::default());
        let mut packed: Packed = [0; _];
        // SAFETY: the endpoint keeps the memory for as long as it runs the sim.
        unsafe {
            let access = abi::MEMORY_ACCESS_ALL;
            call!(
                library,
                uct_md_mem_reg(self.domain, start, len, access, &mut handle)
            )?;
            call!(
                library,
                uct_md_mkey_pack(self.domain, handle, packed.as_mut_ptr())
            )?;
            call!(
                library,
                uct_rkey_unpack(library.component, packed.as_ptr(), &mut bundle)
            )?;
        }
        // The high half is a second key for atomics, which UCX uses at an offset. Without DevX there
        // is none: 1.13 says so with all ones, but 1.22 repeats the first and still adds the offset.
        Ok((handle, bundle.key | (u32::MAX as RemoteKey) << 32))
    }

    /// An endpoint that is connected to itself, and the number of its QP.
    pub fn connect(&self) -> Result<(*mut Ep, u32)> {
        let parameters = abi::EpParameters {
            mask: abi::EP_FIELD_IFACE,
            iface: self.iface,
            ..Default::default()
        };
        let (library, mut ep) = (self.library, null_mut());
        let [mut device, mut address]: [Packed; 2] = [[0; _]; 2];
        // SAFETY: the interface is open, and the addresses fit.
        unsafe {
            call!(library, uct_ep_create(&parameters, &mut ep))?;
            call!(
                library,
                uct_iface_get_device_address(self.iface, device.as_mut_ptr())
            )?;
            call!(library, uct_ep_get_address(ep, address.as_mut_ptr()))?;
            call!(
                library,
                uct_ep_connect_to_ep(ep, device.as_ptr(), address.as_ptr())
            )?;
        }
        let [low, middle, high, ..] = address;
        Ok((ep, u32::from_le_bytes([low, middle, high, 0])))
    }

    /// Posts UCX's own receives, and has their messages passed to `handler`.
    ///
    /// # Safety
    /// `handler` may be called with `argument` in any later poll.
    pub unsafe fn receive(&self, handler: MessageHandler, argument: Handle) -> Result<()> {
        let iface = self.iface;
        // SAFETY: the interface is open, and the handler can take `argument` for as long as it is.
        unsafe {
            ((*iface).progress_enable)(iface, abi::PROGRESS_SEND_AND_RECEIVE);
            call!(
                self.library,
                uct_iface_set_am_handler(iface, MESSAGE_ID, handler, argument, 0)
            )
        }
    }
}
