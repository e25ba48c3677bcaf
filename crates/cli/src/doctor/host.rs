//! The kernel, rdma-core and this process's limit on locked memory.

use super::sysfs;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Host {
    pub kernel: Option<String>,
    /// libmlx5's file name, which ends in rdma-core's release.
    pub rdma_core: Option<String>,
    pub rdma_core_error: Option<String>,
    pub memlock: Memlock,
    /// Whether registered memory survives a fork. Only a real NIC's kernel modules can tell, and
    /// only rdma-core 35 or later asks them.
    pub fork_safe: Option<bool>,
}

/// Limits are in bytes, and absent if there is none.
#[derive(Default, Serialize)]
pub struct Memlock {
    pub soft: Option<u64>,
    pub hard: Option<u64>,
    /// The process has `CAP_IPC_LOCK`, so no limit binds it.
    pub exempt: bool,
}

/// The kernel does not count a capability that holds only inside a user namespace.
fn may_lock_anything() -> bool {
    const EVERY_USER: [&str; 3] = ["0", "0", "4294967295"];
    let users = sysfs::read("/proc/self/uid_map");
    users.is_none_or(|map| map.split_whitespace().eq(EVERY_USER))
        && capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
}

/// Before Linux 5.12 a write after a fork can move a registered page away from the NIC, unless
/// libibverbs keeps such pages from the child.
fn fork_is_safe() -> Option<bool> {
    const IBV_FORK_DISABLED: u32 = 0;
    // SAFETY: the library has no harmful constructor, and that is the function's type.
    unsafe {
        let library =
            std::mem::ManuallyDrop::new(libloading::Library::new("libibverbs.so.1").ok()?);
        let status = library.get::<extern "C" fn() -> u32>(b"ibv_is_fork_initialized");
        Some(status.ok()?() != IBV_FORK_DISABLED)
    }
}

impl Host {
    pub fn examine(rdma_core: anyhow::Result<String>, has_real_nic: bool) -> Self {
        let limit = getrlimit(Resource::Memlock);
        Self {
            kernel: sysfs::read("/proc/sys/kernel/osrelease"),
            rdma_core_error: rdma_core.as_ref().err().map(ToString::to_string),
            rdma_core: rdma_core.ok(),
            fork_safe: has_real_nic.then(fork_is_safe).flatten(),
            memlock: Memlock {
                soft: limit.current,
                hard: limit.maximum,
                exempt: may_lock_anything(),
            },
        }
    }
}
