//! The process's simulated devices, and the descriptors that it has open on them.

mod scratch;
pub(super) mod sysfs;

pub(super) use scratch::Scratch;

use super::cm;
use super::context::Context;
use super::event_file::EventFile;
use super::ioctl::Call;
use super::launcher;
use crate::engine::{Engine, report};
use crate::error::{Error, Result};
use crate::fd_set::FdSet;
use crate::fork::InChild;
use crate::wire::address::GidEntry;
use crate::{LinkLayer, Sim};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

/// The driver that a device asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Driver {
    Mlx5,
    Efa,
    SoftRoce,
}

impl Driver {
    pub fn of(profile: crate::Profile) -> Self {
        if profile.efa.is_some() {
            Self::Efa
        } else {
            Self::Mlx5
        }
    }
}

/// The bytes that a device's users have registered, and how many they may.
pub(super) struct Memlock {
    pub used: AtomicU64,
    pub limit: AtomicU64,
}

impl Default for Memlock {
    fn default() -> Self {
        Self {
            used: 0.into(),
            limit: u64::MAX.into(),
        }
    }
}

/// What stands behind one `/dev/infiniband/uverbsN`.
#[derive(Clone)]
pub(super) struct Node {
    pub sim: Sim,
    pub device: u8,
    pub driver: Driver,
    /// What it reports in place of its driver's own.
    pub vendor_id: Option<u32>,
    pub memlock: Arc<Memlock>,
    /// Its port's directory in sysfs.
    port_files: PathBuf,
}

impl Node {
    pub fn new(
        sim: &Sim,
        device: u8,
        driver: Driver,
        memlock: &Arc<Memlock>,
        port_files: PathBuf,
    ) -> Self {
        let directory = port_files.clone();
        sim.lock().engine.shared.adapter(device).publish_gids = Some(Box::new(move |table| {
            if let Err(error) = sysfs::write_gids(&directory, LinkLayer::Roce, table) {
                report::print(Error::os("publish the GID table", error));
            }
        }));
        let directory = port_files.clone();
        let profile = sim.lock().engine.shared.config.profile;
        sim.lock().engine.shared.adapter(device).publish_link = Some(Box::new(move |up| {
            if let Err(error) = sysfs::write_link(&directory, profile, up) {
                report::print(Error::os("publish the port's state", error));
            }
        }));
        Self {
            sim: sim.clone(),
            device,
            driver,
            vendor_id: None,
            memlock: memlock.clone(),
            port_files,
        }
    }

    /// A slot of the GID table. Sysfs has the last word, since that is where programs look, and
    /// the processes of one launcher share it.
    pub fn gid(&self, engine: &mut Engine, index: u8) -> Option<GidEntry> {
        let shared = &mut engine.shared;
        if shared.config.profile.link_layer == LinkLayer::Roce
            && let Some(slot) = shared.adapter(self.device).gids.get_mut(usize::from(index))
            && let Ok(entry) = sysfs::read_gid(&self.port_files, index)
        {
            *slot = entry;
        }
        shared.gid(self.device, index)
    }
}

/// Completion channels by the program's descriptor.
pub(super) type Channels = BTreeMap<RawFd, Arc<EventFile>>;

#[derive(Default)]
pub(super) struct Host {
    pub nodes: BTreeMap<u32, Node>,
    pub nodes_made: u32,
    /// The sysfs tree of the devices that this process attached itself.
    pub scratch: Option<Scratch>,
    contexts: BTreeMap<RawFd, Context>,
    channels: Channels,
    manager: Option<cm::Manager>,
}

/// A forked child has neither the parent's threads nor the use of its locks, so it starts afresh.
struct Process {
    pid: u32,
    host: Mutex<Host>,
}

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());
/// Lets `close` and `ioctl` pass other descriptors on without taking a lock.
static WATCHED: FdSet = FdSet::new();

thread_local! {
    /// The sim's own libc calls come through the hooks too.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

fn process(create: bool) -> Option<&'static Process> {
    loop {
        let current = PROCESS.load(Ordering::Acquire);
        // SAFETY: a published `Process` is never freed.
        let ours = unsafe { current.as_ref() }.filter(|process| process.pid == std::process::id());
        if ours.is_some() || !create {
            return ours;
        }
        let fresh = Box::leak(Box::new(Process {
            pid: std::process::id(),
            host: Mutex::default(),
        }));
        let _ = PROCESS.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
    }
}

/// Runs `work` on this process's host, if it has one or `create` is set.
pub(super) fn with<T>(create: bool, work: impl FnOnce(&mut Host) -> T) -> Option<T> {
    let process = process(create)?;
    if INSIDE.replace(true) {
        return None;
    }
    let result = work(&mut process.host.lock().unwrap_or_else(PoisonError::into_inner));
    INSIDE.set(false);
    Some(result)
}

pub(super) fn is_active(preloaded: bool) -> bool {
    if preloaded {
        launcher::is_launched()
    } else {
        process(false).is_some()
    }
}

pub(super) fn has_node(minor: u32, preloaded: bool) -> bool {
    let found = with(preloaded, |host| {
        if preloaded && host.nodes.is_empty() {
            host.nodes = launcher::inherited_nodes();
        }
        host.nodes.contains_key(&minor)
    });
    found == Some(true)
}

pub(super) fn watch(fd: RawFd) {
    /// The numbers may come to name the child's own sockets, which close under the engine's lock.
    extern "C" fn forget_all() {
        WATCHED.drain(drop);
    }
    // SAFETY: the handler touches only atomics.
    static AT_FORK: InChild = unsafe { InChild::new(forget_all) };
    AT_FORK.register();
    WATCHED.insert(fd);
}

pub(super) fn watches(fd: RawFd) -> bool {
    WATCHED.contains(fd)
}

pub(super) fn opened(fd: RawFd, minor: u32) {
    with(false, |host| {
        if let Some(node) = host.nodes.get(&minor) {
            // A descriptor can be closed behind the hooks' back, by `dup2` for one.
            drop(host.contexts.remove(&fd));
            host.contexts.insert(fd, Context::new(fd, node.clone()));
            watch(fd);
        }
    });
}

pub(super) fn ioctl(fd: RawFd, mut call: Call) -> Option<Result<()>> {
    with(false, |host| {
        Some(
            host.contexts
                .get_mut(&fd)?
                .serve(&mut call, &mut host.channels),
        )
    })?
}

/// Opens an event channel of the connection manager, if the process has a device.
pub(super) fn open_manager(preloaded: bool) -> Option<Result<RawFd>> {
    has_node(0, preloaded);
    with(false, |host| {
        let node = host
            .nodes
            .values()
            .find(|node| node.driver == Driver::Mlx5)?;
        let manager = host.manager.get_or_insert_with(|| {
            // Devices that a process attaches itself reach no other process.
            let fabric = launcher::inherited_fabric().filter(|_| preloaded);
            let fabric = fabric.unwrap_or_else(|| format!("#{}", std::process::id()));
            cm::Manager::new(fabric, node.clone())
        });
        Some(manager.open().inspect(|fd| watch(*fd)))
    })?
}

pub(super) fn is_manager(fd: RawFd) -> bool {
    watches(fd)
        && with(false, |host| {
            host.manager.as_ref().is_some_and(|it| it.has(fd))
        }) == Some(true)
}

/// Fails with an `errno`.
pub(super) fn command_manager(fd: RawFd, request: &cm::Request) -> std::result::Result<(), i32> {
    let served = with(false, |host| {
        let served = host.manager.as_mut()?.serve(fd, request);
        if let (Err(error), Some(node)) = (&served, host.nodes.values().next())
            && matches!(error.errno(), libc::EINVAL | libc::EOPNOTSUPP)
            && !error.is_probe()
        {
            let report = &mut node.sim.lock().engine.shared.report;
            report.refusal(format_args!("an rdma_cm call is refused: {error}"));
        }
        Some(served.map_err(|error| error.errno()))
    });
    served.flatten().unwrap_or(Err(libc::EBADF))
}

pub(super) fn closing(fd: RawFd) {
    with(false, |host| {
        WATCHED.remove(fd);
        host.contexts.remove(&fd);
        host.channels.remove(&fd);
        host.manager
            .iter_mut()
            .for_each(|manager| manager.close(fd));
    });
}
