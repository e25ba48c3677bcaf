//! Loads libmlx5, and opens the sim's device through it.

use super::Locking;
use anyhow::{Context as _, Result, anyhow, ensure};
use ringbell::verbs::sys::*;
use ringbell_sim::verbs::Device;
use std::ffi::{CStr, OsStr, c_int};
use std::io;
use std::os::unix::ffi::OsStrExt;

pub struct Library {
    pub api: Api,
}

impl Library {
    /// The library stays loaded, since libibverbs keeps pointers into it.
    pub fn load(file: &OsStr) -> Result<&'static Self> {
        // SAFETY: the user names a libmlx5, whose functions have the types of its headers.
        let api = unsafe { Api::new(file) }.map_err(|error| {
            anyhow!(
                "there are no libmlx5 columns, because it cannot be loaded ({error}). To add them, \
                 install libibverbs1 and ibverbs-providers (Debian, Ubuntu), libibverbs (Fedora, \
                 RHEL) or rdma-core (Arch, conda-forge)"
            )
        })?;
        Ok(Box::leak(Box::new(Self { api })))
    }

    /// The name of the real file, which ends in rdma-core's release.
    pub fn version(&self) -> String {
        // SAFETY: all zeroes is a valid `Dl_info`, and a name that `dladdr` gives is a C string.
        let file = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            let found = libc::dladdr(self.api.mlx5dv_init_obj as _, &mut info) != 0;
            found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
        };
        let file = file.and_then(|file| std::fs::canonicalize(file).ok());
        let name = file.as_deref().and_then(std::path::Path::file_name);
        name.map_or("unknown version".into(), |name| name.display().to_string())
    }

    /// Opens `device`, with libmlx5's settings at their defaults but for locking.
    ///
    /// Create all its queues before opening another: the library keeps that setting in a global.
    pub fn open(&self, device: &Device, locking: Locking) -> Result<*mut ibv_context> {
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| name.as_bytes().starts_with(b"MLX5_")) {
            // SAFETY: the benchmark has one thread.
            unsafe { std::env::remove_var(name) };
        }
        if locking == Locking::Lockless {
            // SAFETY: likewise.
            unsafe { std::env::set_var("MLX5_SINGLE_THREADED", "1") };
        }
        let mut count = 0;
        // SAFETY: the list has `count` devices, each named by a C string, until it is freed.
        unsafe {
            let list = made(
                "ibv_get_device_list",
                self.api.ibv_get_device_list(&mut count),
            )?;
            let is_ours = |found: &&*mut ibv_device| {
                CStr::from_ptr((***found).name.as_ptr()).to_bytes() == device.name().as_bytes()
            };
            let ours = std::slice::from_raw_parts(list, count as usize)
                .iter()
                .find(is_ours);
            let context = ours.map(|&ours| made("ibv_open_device", self.api.ibv_open_device(ours)));
            self.api.ibv_free_device_list(list);
            context.context("libibverbs does not list the sim's device")?
        }
    }
}

/// Checks a call that returns an object.
pub fn made<T>(call: &str, object: *mut T) -> Result<*mut T> {
    ensure!(!object.is_null(), "{call}: {}", io::Error::last_os_error());
    Ok(object)
}

/// Checks a call that returns an error number.
pub fn done(call: &str, errno: c_int) -> Result<()> {
    ensure!(
        errno == 0,
        "{call}: {}",
        io::Error::from_raw_os_error(errno)
    );
    Ok(())
}
