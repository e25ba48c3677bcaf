//! The other drivers, which are loaded at run time where they are installed.

use super::libmlx5;
use super::path::Path;
use anyhow::Result;
use std::ffi::OsString;

#[derive(clap::Args)]
#[group(skip)]
pub struct Files {
    /// The libmlx5 to compare with
    #[arg(long, value_name = "FILE", default_value = "libmlx5.so.1")]
    libmlx5: OsString,
}

#[derive(Clone, Copy, Default)]
pub struct Peers {
    pub libmlx5: Option<&'static libmlx5::Library>,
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
        let mut peers = Self::default();
        if paths.iter().any(|path| path.needs_libmlx5()) {
            peers.libmlx5 = optional(libmlx5::Library::load(&files.libmlx5), required)?;
        }
        Ok(peers)
    }

    pub fn serve(&self, path: Path) -> bool {
        self.libmlx5.is_some() || !path.needs_libmlx5()
    }
}
