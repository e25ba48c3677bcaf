//! The other drivers, which are loaded at run time where they are installed.

use super::path::Path;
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
}

#[derive(Clone, Copy, Default)]
pub struct Peers {
    pub libmlx5: Option<&'static libmlx5::Library>,
    pub ucx: Option<&'static ucx::Library>,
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
    /// Loads what `paths` need.
    pub fn load(files: &Files, paths: &[Path], required: bool) -> Result<Self> {
        let load_libmlx5 = || match paths.iter().any(|path| path.needs_libmlx5()) {
            true => optional(libmlx5::Library::load(&files.libmlx5), required),
            false => Ok(None),
        };
        let load_ucx = || match paths.contains(&Path::Ucx) {
            true => optional(ucx::Library::load(&files.ucx), required),
            false => Ok(None),
        };
        // A process has one rdma-core. A UCX from elsewhere may need its own, so it brings that.
        let is_path = |file: &OsString| file.as_bytes().contains(&b'/');
        if is_path(&files.ucx) && !is_path(&files.libmlx5) {
            let (ucx, libmlx5) = (load_ucx()?, load_libmlx5()?);
            return Ok(Self { libmlx5, ucx });
        }
        let (libmlx5, ucx) = (load_libmlx5()?, load_ucx()?);
        Ok(Self { libmlx5, ucx })
    }

    pub fn serve(&self, path: Path) -> bool {
        (self.libmlx5.is_some() || !path.needs_libmlx5())
            && (self.ucx.is_some() || path != Path::Ucx)
    }
}

/// Leaves `settings` as the only environment variables that start with `prefix`.
pub fn replace_settings(prefix: &str, settings: &[(&str, &str)]) {
    let names = std::env::vars_os().map(|(name, _)| name);
    for name in names.filter(|name| name.as_bytes().starts_with(prefix.as_bytes())) {
        // SAFETY: no other thread of the benchmark reads the environment.
        unsafe { std::env::remove_var(name) };
    }
    for (name, value) in settings {
        // SAFETY: likewise.
        unsafe { std::env::set_var(name, value) };
    }
}
