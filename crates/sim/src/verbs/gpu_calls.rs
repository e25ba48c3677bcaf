//! Device memory as C functions, on which a stand-in for a GPU's driver can be built.

use super::{host, launcher};
use crate::error::Result;
use crate::{Platform, Sim};
use std::os::fd::IntoRawFd;

/// Each function takes `sim` first. One that returns an `int` gives a negative `errno` on failure.
#[repr(C)]
pub struct GpuCalls {
    sim: Box<Sim>,
    /// Returns the address, or 0.
    allocate: extern "C" fn(&Sim, usize) -> usize,
    free: extern "C" fn(&Sim, usize) -> i32,
    /// Returns the descriptor.
    export: extern "C" fn(&Sim, usize, usize) -> i32,
    /// The bytes as the GPU sees them, or null.
    view: extern "C" fn(&Sim, usize, usize) -> usize,
    flush: extern "C" fn(&Sim),
    hold_writes: extern "C" fn(&Sim, bool),
    unload_peer_memory: extern "C" fn(&Sim),
}

fn code(result: Result<i32>) -> i32 {
    result.unwrap_or_else(|error| -error.errno())
}

extern "C" fn allocate(sim: &Sim, len: usize) -> usize {
    sim.device_memory(len).map_or(0, |memory| memory.address())
}

extern "C" fn free(sim: &Sim, address: usize) -> i32 {
    code(sim.free_device_memory(address).map(|()| 0))
}

extern "C" fn export(sim: &Sim, address: usize, len: usize) -> i32 {
    code(sim.export_dma_buf(address, len).map(IntoRawFd::into_raw_fd))
}

extern "C" fn view(sim: &Sim, address: usize, len: usize) -> usize {
    let range = sim.lock().arena.device_range(address, len);
    range.map_or(0, |range| range.address())
}

extern "C" fn flush(sim: &Sim) {
    sim.flush_device_writes();
}

extern "C" fn hold_writes(sim: &Sim, hold_writes: bool) {
    let platform = sim.lock().arena.platform;
    sim.set_platform(Platform {
        hold_writes,
        ..platform
    });
}

extern "C" fn unload_peer_memory(sim: &Sim) {
    sim.lock().arena.platform.peer_memory = false;
}

impl GpuCalls {
    /// The calls of `sim`.
    pub fn new(sim: &Sim) -> Box<Self> {
        Box::new(Self {
            sim: Box::new(sim.clone()),
            allocate,
            free,
            export,
            view,
            flush,
            hold_writes,
            unload_peer_memory,
        })
    }

    /// The calls of the sim that a [`Launcher`](super::Launcher) gave this process.
    pub fn of_launched_process() -> Option<Box<Self>> {
        if !(launcher::is_launched() && host::has_node(0, true)) {
            return None;
        }
        host::with(false, |host| Some(Self::new(&host.nodes.get(&0)?.sim)))?
    }
}
