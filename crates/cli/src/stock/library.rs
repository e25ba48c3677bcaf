//! Loads libmlx5, and checks its calls.

use anyhow::{Context, Result, ensure};
use ringbell::verbs::sys::{Api, Mlx5};
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub struct Library {
    pub api: Api,
    pub mlx5: Mlx5,
}

impl Library {
    /// The library stays loaded, since libibverbs keeps pointers into it.
    pub fn from_file(file: &OsStr) -> Result<&'static Self> {
        // SAFETY: the user names a libmlx5, whose functions have the types of its headers.
        let (api, mlx5) = unsafe { (Api::new(file)?, Mlx5::new(file)?) };
        Ok(Box::leak(Box::new(Self { api, mlx5 })))
    }

    /// Found by a function that `ringbell run` does not stand in for.
    fn file(&self) -> Option<PathBuf> {
        real_file(self.mlx5.mlx5dv_is_supported as _)
    }

    /// Another table of the same functions.
    pub fn reload(&self) -> Result<Self> {
        let file = self.file().context("libmlx5's file is gone")?;
        // SAFETY: it is the library that has been loaded already.
        let (api, mlx5) = unsafe { (Api::new(&file)?, Mlx5::new(&file)?) };
        Ok(Self { api, mlx5 })
    }

    /// The name of the real file, which ends in rdma-core's release.
    pub fn version(&self) -> String {
        version_of(self.mlx5.mlx5dv_is_supported as _)
    }
}

/// The name of the [`real_file`] of a function.
pub fn version_of(function: *const c_void) -> String {
    let file = real_file(function);
    let name = file.as_deref().and_then(std::path::Path::file_name);
    name.map_or("unknown version".into(), |name| name.display().to_string())
}

/// The file that holds a loaded function, with links followed.
pub fn real_file(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: all zeroes is a valid `Dl_info`, and a name that `dladdr` gives is a C string.
    let file = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(function, &mut info) != 0;
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
    };
    std::fs::canonicalize(file?).ok()
}

/// Calls a provider's function with no test for null, as C does.
macro_rules! call {
    ($function:expr, $($argument:expr),*) => {
        $function.unwrap_unchecked()($($argument),*)
    };
}
pub(crate) use call;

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
