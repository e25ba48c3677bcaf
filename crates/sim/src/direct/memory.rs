//! Protection domains, memory and its registration.

use super::Arena;
use crate::engine::{Dma, Region};
use crate::error::{Error, Result, require};
use crate::mapping::Mapping;
use crate::{Access, Pd, Sim};
use std::sync::Arc;

/// Zeroed, page-aligned memory between guard pages. Clones share it.
#[derive(Clone)]
pub struct Memory {
    backing: Arc<Mapping>,
    /// For device memory, the addresses by which the CPU knows it.
    decoy: Option<Arc<Mapping>>,
    len: usize,
}

impl Memory {
    pub(super) fn dma(&self) -> Dma {
        self.backing.usable().part(0, self.len)
    }

    /// Its address. That of device memory faults when the CPU touches it.
    pub fn address(&self) -> usize {
        self.decoy
            .as_ref()
            .map_or(self.dma().address(), |decoy| decoy.address())
    }

    /// [`address`](Self::address) as a pointer.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address())
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Copies bytes out, as the device sees them. Panics if they lie outside the memory.
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.dma().part(offset, len).to_vec()
    }

    /// Copies bytes in. Panics if they lie outside the memory.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.dma().write(offset, bytes);
    }
}

/// A registered region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mr {
    /// The key for data segments.
    pub lkey: u32,
    /// The key for peers. It differs from `lkey`, so that a mix-up fails.
    pub rkey: u32,
    /// The address of its first byte in WQEs.
    pub iova: u64,
    /// Its size in bytes.
    pub len: usize,
}

impl Arena {
    /// The memory that backs a range, if the range starts in device memory.
    pub fn device_backing(&self, address: usize, len: usize) -> Result<Option<Dma>> {
        let below = self.device_memory.range(..=address).next_back();
        let Some((start, memory)) = below.filter(|(start, memory)| address - *start < memory.len)
        else {
            return Ok(None);
        };
        let offset = address - start;
        if len > memory.len - offset {
            return Err(Error::new(
                libc::EFAULT,
                format!("{len} bytes at {address:#x} run past the end of device memory"),
            ));
        }
        Ok(Some(memory.dma().part(offset, len)))
    }

    /// The memory that backs a range of device memory.
    pub fn device_range(&self, address: usize, len: usize) -> Result<Dma> {
        (self.device_backing(address, len)?)
            .ok_or_else(|| Error::invalid(format!("{address:#x} is not device memory")))
    }
}

impl Sim {
    /// A new protection domain on the first device.
    pub fn alloc_pd(&self) -> Pd {
        self.lock().engine.alloc_pd(0)
    }

    /// A new protection domain on the given device. Its queues use that device's port.
    pub fn alloc_pd_on(&self, device: u8) -> Result<Pd> {
        let engine = &mut self.lock().engine;
        engine.check_device(device)?;
        Ok(engine.alloc_pd(device))
    }

    /// Frees a protection domain that nothing uses.
    pub fn dealloc_pd(&self, pd: Pd) -> Result<()> {
        self.lock().engine.dealloc_pd(pd)
    }

    /// Ordinary memory.
    pub fn host_memory(&self, len: usize) -> Result<Memory> {
        require!(len > 0, "memory cannot be empty");
        Ok(Memory {
            backing: Arc::new(Mapping::guarded(len)?),
            decoy: None,
            len,
        })
    }

    /// Memory that, like a GPU's, only the device can reach. Any part of it can be registered by
    /// its address.
    pub fn device_memory(&self, len: usize) -> Result<Memory> {
        let host = self.host_memory(len)?;
        let memory = Memory {
            decoy: Some(Arc::new(Mapping::inaccessible(len)?)),
            ..host
        };
        let state = &mut *self.lock();
        (state.engine.shared.regions.device_writes).add_memory(memory.dma());
        (state.arena.device_memory).insert(memory.address(), memory.clone());
        Ok(memory)
    }

    /// Registers all of `memory`, at an iova unlike its address.
    pub fn register_memory(&self, pd: Pd, memory: &Memory, access: Access) -> Result<Mr> {
        let iova = memory.address() as u64 ^ 0x5100_0000_0000_0000;
        let mut state = self.lock();
        let keys = state.engine.register(
            Region {
                pd,
                memory: memory.dma(),
                iova,
                flags: access.bits(),
            },
            true,
        )?;
        state.arena.registered.insert(keys.local, memory.clone());
        Ok(Mr {
            lkey: keys.local,
            rkey: keys.remote,
            iova,
            len: memory.len,
        })
    }

    /// Registers `len` bytes at `address`, which WQEs then know as `iova`.
    ///
    /// # Safety
    /// Unless it is this sim's device memory, the range stays readable, and writable if `access`
    /// says so, whenever the sim runs until it is deregistered. No Rust reference covers bytes
    /// while a request may write them.
    pub unsafe fn register(
        &self,
        pd: Pd,
        address: usize,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<Mr> {
        let mut state = self.lock();
        // SAFETY: the range stays mapped until it is deregistered, and no reference covers what the
        // device changes.
        let memory = state
            .arena
            .device_backing(address, len)?
            .unwrap_or(unsafe { Dma::new(address, len) });
        let keys = state.engine.register(
            Region {
                pd,
                memory,
                iova,
                flags: access.bits(),
            },
            true,
        )?;
        Ok(Mr {
            lkey: keys.local,
            rkey: keys.remote,
            iova,
            len,
        })
    }

    /// Makes a region's keys invalid.
    pub fn deregister(&self, lkey: u32) -> Result<()> {
        let mut state = self.lock();
        state.engine.shared.regions.remove(lkey)?;
        state.arena.registered.remove(&lkey);
        Ok(())
    }
}
