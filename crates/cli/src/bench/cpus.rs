//! The CPU that is measured, and another that can play the NIC.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use std::sync::LazyLock;
use std::thread;

struct Cpus {
    own: usize,
    other: Option<usize>,
}

/// Chosen once, since pinning hides the other CPUs.
static CPUS: LazyLock<Cpus> = LazyLock::new(|| {
    let own = sched_getcpu();
    let other = sched_getaffinity(None).ok().and_then(|allowed| {
        let others = (0..CpuSet::MAX_CPU).filter(|&cpu| cpu != own && allowed.is_set(cpu));
        // Two threads of one core share their caches.
        let mut others = others.filter(|&cpu| !same(own, cpu, "thread_siblings_list"));
        let near = (others.clone()).find(|&cpu| same(own, cpu, "physical_package_id"));
        near.or_else(|| others.next())
    });
    Cpus { own, other }
});

fn same(a: usize, b: usize, property: &str) -> bool {
    let read = |cpu| {
        std::fs::read(format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology/{property}"
        ))
    };
    matches!((read(a), read(b)), (Ok(a), Ok(b)) if a == b)
}

fn pin_to(cpu: usize) -> Option<usize> {
    let mut set = CpuSet::new();
    (cpu < CpuSet::MAX_CPU).then(|| set.set(cpu))?;
    sched_setaffinity(None, &set).ok().map(|()| cpu)
}

/// Keeps this thread on one CPU, where that is allowed.
pub fn pin() -> Option<usize> {
    pin_to(CPUS.own)
}

/// A CPU of another core, if this process may use one.
pub fn other() -> Option<usize> {
    CPUS.other
}

pub fn on_other<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    thread::scope(|scope| {
        let worker = scope.spawn(|| other().and_then(pin_to).map(|_| work()));
        // A core that sleeps may lose what it has cached.
        while !worker.is_finished() {
            thread::yield_now();
        }
        let result = worker.join();
        let result = result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        result.context("cannot run a thread on another core")
    })
}
