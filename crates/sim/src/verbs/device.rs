//! A simulated device that the libibverbs of this process can open.

use super::host::{self, Driver, Host, Memlock, Node, Scratch, sysfs};
use crate::error::{Error, Result, require};
use crate::{Config, Doorbells, Profile, Sim};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// A device in the list of `ibv_get_device_list`, until it is dropped.
///
/// Each has its own [`Sim`] and its own name, so tests that run in parallel do not meet if each
/// opens its device by [`name`](Self::name). Nothing executes until the caller runs the sim.
pub struct Device {
    sim: Sim,
    minors: Range<u32>,
    names: Vec<String>,
    memlock: Arc<Memlock>,
}

fn sysfs_root(host: &mut Host) -> Result<std::path::PathBuf> {
    if let Some(scratch) = &host.scratch {
        return Ok(scratch.sysfs());
    }
    let scratch = Scratch::create()?;
    sysfs::create(&scratch.sysfs())?;
    // SAFETY: this happens once, and std's lock covers Rust's readers. `attach` tells its caller
    // about C code that reads the environment at the same moment.
    unsafe { std::env::set_var("SYSFS_PATH", scratch.sysfs()) };
    Ok(host.scratch.insert(scratch).sysfs())
}

impl Device {
    /// Adds the devices of a [`Config`] or a [`Profile`].
    ///
    /// The first call sets `SYSFS_PATH`, which libibverbs reads only once. So make it before any
    /// thread calls libibverbs or other C code that reads the environment.
    pub fn attach(config: impl Into<Config>) -> Result<Self> {
        let config = config.into();
        let driver = Driver::of(config.profile);
        Self::attach_as(config, driver)
    }

    /// Adds a device that is not an mlx5: a Soft-RoCE one that opens, answers queries and registers
    /// memory, but has no queues.
    pub fn attach_foreign() -> Result<Self> {
        Self::attach_as(Profile::ROCE.into(), Driver::SoftRoce)
    }

    fn attach_as(config: Config, driver: Driver) -> Result<Self> {
        require!(
            config.doorbells == Doorbells::Records,
            "libmlx5 reports no doorbells; use Doorbells::Records"
        );
        config.check()?;
        let (profile, count) = (config.profile, config.profile.devices);
        let mut this = Self {
            sim: Sim::new(config),
            minors: 0..0,
            names: Vec::new(),
            memlock: Arc::default(),
        };
        let add = |host: &mut Host| {
            let root = sysfs_root(host)?;
            this.minors = host.nodes_made..host.nodes_made + u32::from(count);
            host.nodes_made = this.minors.end;
            for (minor, device) in this.minors.clone().zip(0..count) {
                let files = sysfs::port_directory(&root, driver, minor);
                let node = Node::new(&this.sim, device, driver, &this.memlock, files);
                host.nodes.insert(minor, node);
                sysfs::add_device(&root, minor, driver, profile, device)?;
                this.names.push(sysfs::device_name(driver, minor));
            }
            Ok(())
        };
        host::with(true, add).unwrap_or_else(|| {
            Err(Error::busy(
                "a device cannot be attached from inside a hook",
            ))
        })?;
        this.check_hooks()?;
        Ok(this)
    }

    /// Opens a node the way that a shared library would.
    fn check_hooks(&self) -> Result<()> {
        type Open = unsafe extern "C" fn(*const u8, libc::c_int, ...) -> libc::c_int;
        let path = format!("/dev/infiniband/uverbs{}\0", self.minors.start);
        // SAFETY: `open` has this type and gets a C string, and the descriptor is ours to close.
        let hooked = unsafe {
            let open: Option<Open> =
                std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"open".as_ptr()));
            let fd = open.map_or(-1, |open| {
                open(path.as_ptr(), libc::O_RDWR | libc::O_CLOEXEC)
            });
            let hooked = host::watches(fd);
            libc::close(fd);
            hooked
        };
        require!(
            hooked,
            "libibverbs cannot see the sim: put `ringbell_sim::libc_hooks!();` in the executable's crate, and link libc dynamically"
        );
        Ok(())
    }

    /// The name to open, such as `mlx5_0` or `efa_0`.
    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// The names of all devices of the profile.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The engine behind the device: run it, disturb it, ask it for violations. `ibv_reg_mr` takes
    /// its [`device_memory`](Sim::device_memory).
    pub fn sim(&self) -> &Sim {
        &self.sim
    }

    /// Has contexts that are opened from now on report this `vendor_id`, to test what a program does
    /// for another vendor's device. It still behaves as it did.
    pub fn set_vendor_id(&self, id: u32) {
        host::with(false, |host| {
            for (_, node) in host.nodes.range_mut(self.minors.clone()) {
                node.vendor_id = Some(id);
            }
        });
    }

    /// Makes registration fail with `ENOMEM` once more than `bytes` would be pinned, as
    /// `ulimit -l` does.
    pub fn set_memlock_limit(&self, bytes: u64) {
        self.memlock.limit.store(bytes, Ordering::Relaxed);
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        host::with(false, |host| {
            for minor in self.minors.clone() {
                host.nodes.remove(&minor);
                host.scratch
                    .iter()
                    .for_each(|scratch| sysfs::hide_device(&scratch.sysfs(), minor));
            }
        });
    }
}
