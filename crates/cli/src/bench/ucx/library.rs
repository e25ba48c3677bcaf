//! Loads UCX.

use super::abi::{self, Functions, Handle, Status};
use crate::bench::environment::replace_settings;
use crate::stock::real_file;
use anyhow::{Result, anyhow, bail, ensure};
use std::ffi::{CStr, OsStr};
use std::ptr::null_mut;

/// UCX leaves the process alone: no signal handlers, and no hooks in `mmap` or `malloc`.
const SETTINGS: [(&str, &str); 6] = [
    ("UCX_HANDLE_ERRORS", "none"),
    ("UCX_MEM_EVENTS", "n"),
    ("UCX_MEMTYPE_CACHE", "n"),
    ("UCX_IB_FORK_INIT", "n"),
    ("UCX_IB_REG_METHODS", "direct"),
    // Its log goes to standard output otherwise.
    ("UCX_LOG_FILE", "stderr"),
];

pub struct Library {
    pub(super) api: Functions,
    /// The component of the InfiniBand and RoCE transports.
    pub(super) component: Handle,
}

impl Library {
    pub fn load(file: &OsStr) -> Result<&'static Self> {
        replace_settings("UCX_", &SETTINGS);
        let library = Self::find_component(file).map_err(|error| {
            anyhow!(
                "there is no ucx column, because UCX cannot be loaded ({error}). To add it, install \
                 libucx0 and ibverbs-providers (Debian, Ubuntu), ucx-ib (Fedora, RHEL), openucx \
                 (Arch) or ucx (conda-forge)"
            )
        })?;
        Ok(Box::leak(Box::new(library)))
    }

    fn find_component(file: &OsStr) -> Result<Self> {
        // SAFETY: the user names a libuct, which stays loaded.
        let api = unsafe { Functions::find(Box::leak(Box::new(libloading::Library::new(file)?))) }?;
        let mut this = Self {
            api,
            component: null_mut(),
        };
        let (mut components, mut count) = (null_mut(), 0);
        // SAFETY: the list has `count` components, and a query fills in only what its mask names.
        unsafe {
            let status = (this.api.uct_query_components)(&mut components, &mut count);
            this.check("uct_query_components", status)?;
            for &component in std::slice::from_raw_parts(components, count as usize) {
                let mut attributes = abi::ComponentAttributes {
                    mask: abi::COMPONENT_FIELD_NAME,
                    ..Default::default()
                };
                let status = (this.api.uct_component_query)(component, &mut attributes);
                this.check("uct_component_query", status)?;
                if attributes.name.starts_with(b"ib\0") {
                    this.component = component;
                    return Ok(this);
                }
            }
        }
        bail!("it has no InfiniBand module that suits this process's libibverbs")
    }

    /// The release, if the libucp beside the library says it, and the library's real file.
    pub fn version(&self) -> String {
        let Some(file) = real_file(self.api.uct_md_open as _) else {
            return "unknown version".into();
        };
        // SAFETY: that is a libucp, which stays loaded, and the function returns a C string.
        let release = || unsafe {
            let ucp = libloading::Library::new(file.with_file_name("libucp.so.0")).ok()?;
            let ucp = Box::leak(Box::new(ucp));
            let version = ucp.get::<unsafe extern "C" fn() -> _>(b"ucp_get_version_string");
            CStr::from_ptr(version.ok()?()).to_str().ok()
        };
        release().map_or_else(|| file.display().to_string(), str::to_owned)
    }

    pub(super) fn check(&self, call: &str, status: Status) -> Result<()> {
        // SAFETY: every status has a static text.
        let text = || unsafe { CStr::from_ptr((self.api.ucs_status_string)(status)) };
        ensure!(status >= 0, "{call}: {}", text().to_string_lossy());
        Ok(())
    }
}
