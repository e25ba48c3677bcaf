//! Loads libmlx5, and opens the sim's device through it.

use super::variant::Locking;
use crate::bench::environment::replace_settings;
use crate::stock::{Library, made};
use anyhow::{Context as _, Result, anyhow};
use ringbell::verbs::sys::*;
use ringbell_sim::verbs::Device;
use std::ffi::{CStr, OsStr};

impl Library {
    pub fn load(file: &OsStr) -> Result<&'static Self> {
        Self::from_file(file).map_err(|error| {
            anyhow!(
                "there are no libmlx5 columns, because it cannot be loaded ({error}). To add them, \
                 install libibverbs1 and ibverbs-providers (Debian, Ubuntu), libibverbs (Fedora, \
                 RHEL) or rdma-core (Arch, conda-forge)"
            )
        })
    }

    /// Opens `device`, with libmlx5's settings at their defaults but for locking.
    ///
    /// Create all its queues before opening another: the library keeps that setting in a global.
    pub fn open(&self, device: &Device, locking: Locking) -> Result<*mut ibv_context> {
        match locking {
            Locking::Lockless => replace_settings("MLX5_", &[("MLX5_SINGLE_THREADED", "1")]),
            Locking::Locked => replace_settings("MLX5_", &[]),
        }
        open_device(&self.api, device)
    }
}

pub fn open_device(api: &Api, device: &Device) -> Result<*mut ibv_context> {
    let mut count = 0;
    // SAFETY: the list has `count` devices, each named by a C string, until it is freed.
    unsafe {
        let list = made("ibv_get_device_list", api.ibv_get_device_list(&mut count))?;
        let is_ours = |found: &&*mut ibv_device| {
            CStr::from_ptr((***found).name.as_ptr()).to_bytes() == device.name().as_bytes()
        };
        let ours = std::slice::from_raw_parts(list, count as usize)
            .iter()
            .find(is_ours);
        let context = ours.map(|&ours| made("ibv_open_device", api.ibv_open_device(ours)));
        api.ibv_free_device_list(list);
        context.context("libibverbs does not list the sim's device")?
    }
}
