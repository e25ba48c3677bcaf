//! The other drivers, which are loaded at run time where they are installed.

use super::efa::{libefa, libfabric};
use super::{libmlx5, ucx};
use anyhow::Result;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

#[derive(clap::Args)]
#[group(skip)]
pub struct Files {
    /// The libmlx5 to compare with
    #[arg(long, value_name = "FILE", default_value = "libmlx5.so.1")]
    libmlx5: OsString,

    /// The libuct of the UCX to compare with
    #[arg(long, value_name = "FILE", default_value = "libuct.so.0")]
    ucx: OsString,

    /// The libefa to compare with [default: the one beside libmlx5]
    #[arg(long, value_name = "FILE")]
    libefa: Option<OsString>,

    /// The libfabric to compare with, of 2.3 or later
    #[arg(long, value_name = "FILE", default_value = "libfabric.so.1")]
    libfabric: OsString,
}

/// Which drivers to load.
pub struct Wanted {
    pub libmlx5: bool,
    pub ucx: bool,
    pub libefa: bool,
    pub libfabric: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Peers {
    pub libmlx5: Option<&'static libmlx5::Library>,
    pub ucx: Option<&'static ucx::Library>,
    pub libefa: Option<&'static libefa::Library>,
    pub libfabric: Option<&'static libfabric::Library>,
}

/// A library that is missing costs its columns, unless they were asked for by name.
fn optional<T>(loaded: Result<T>, required: bool) -> Result<Option<T>> {
    match loaded {
        Err(missing) if !required => {
            eprintln!("ringbell: {missing:#}");
            Ok(None)
        }
        loaded => loaded.map(Some),
    }
}

impl Peers {
    pub fn load(files: &Files, wanted: Wanted, required: bool) -> Result<Self> {
        let load_libmlx5 = || match wanted.libmlx5 {
            true => optional(libmlx5::Library::load(&files.libmlx5), required),
            false => Ok(None),
        };
        let load_ucx = || match wanted.ucx {
            true => optional(ucx::Library::load(&files.ucx), required),
            false => Ok(None),
        };
        // A process has one rdma-core. A UCX from elsewhere may need its own, so it brings that.
        let is_path = |file: &OsString| file.as_bytes().contains(&b'/');
        let (libmlx5, ucx) = match is_path(&files.ucx) && !is_path(&files.libmlx5) {
            true => load_ucx().and_then(|ucx| Ok((load_libmlx5()?, ucx)))?,
            false => (load_libmlx5()?, load_ucx()?),
        };
        let beside = std::path::Path::new(&files.libmlx5).with_file_name("libefa.so.1");
        let libefa = files.libefa.clone().unwrap_or(beside.into());
        let load_libefa = || match wanted.libefa {
            true => optional(libefa::Library::load(&libefa), required),
            false => Ok(None),
        };
        let load_libfabric = || match wanted.libfabric {
            true => optional(libfabric::Library::load(&files.libfabric), required),
            false => Ok(None),
        };
        let (libefa, libfabric) = match is_path(&files.libfabric) && !is_path(&libefa) {
            true => load_libfabric().and_then(|libfabric| Ok((load_libefa()?, libfabric)))?,
            false => (load_libefa()?, load_libfabric()?),
        };
        Ok(Self {
            libmlx5,
            ucx,
            libefa,
            libfabric,
        })
    }
}
