//! The ways in which a NIC reaches device memory: dma-bufs, peer memory and the flush.

use super::{Arena, Memory};
use crate::Sim;
use crate::engine::Dma;
use crate::error::{Error, Result, require};
use crate::mapping::page_size;
use rustix::fs::{MemfdFlags, SealFlags, Stat};
use rustix::fs::{fcntl_add_seals, fstat, fstatfs, ftruncate, memfd_create};
use std::os::fd::{BorrowedFd, OwnedFd};

/// What the machine's kernel offers, mostly for [device memory](Sim::device_memory) and a real GPU's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Platform {
    /// `ibv_reg_dmabuf_mr` works, as it does by default.
    pub dma_buf: bool,
    /// `ibv_reg_mr` takes device addresses, as it does by default and with nvidia-peermem.
    pub peer_memory: bool,
    /// Writes land only at a [flush](Sim::flush_device_writes), or when the NIC reads device
    /// memory. Their completions come at once. Off by default.
    pub hold_writes: bool,
    /// DevX answers the query of capabilities, as it does by default. Nothing else gives DC's limits.
    pub capability_query: bool,
}

impl Default for Platform {
    fn default() -> Self {
        Self {
            dma_buf: true,
            peer_memory: true,
            hold_writes: false,
            capability_query: true,
        }
    }
}

/// A dma-buf's identity, which its descriptors share.
pub(crate) type Inode = (u64, u64);

fn inode(status: &Stat) -> Inode {
    (status.st_dev, status.st_ino)
}

impl Arena {
    /// The `len` bytes at `offset` in a dma-buf, which requests will know as `iova`.
    pub(crate) fn dma_buf(&self, fd: i32, offset: usize, len: usize, iova: usize) -> Result<Dma> {
        const DMA_BUF_MAGIC: i64 = 0x444d_4142;
        let closed = || Error::new(libc::EBADF, format!("descriptor {fd} is not open"));
        if fd < 0 {
            return Err(closed());
        }
        // SAFETY: it is only asked for its status, which fails if it is not open.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        let status = fstat(file).map_err(|_| closed())?;
        let known = self.dma_bufs.get(&inode(&status));
        require!(
            known.is_some() || fstatfs(file).is_ok_and(|system| system.f_type == DMA_BUF_MAGIC),
            "descriptor {fd} is not a dma-buf"
        );
        let size = status.st_size as usize;
        require!(
            len > 0 && offset <= size && len <= size - offset,
            "{len} bytes at offset {offset:#x} are not a part of a dma-buf of {size} bytes"
        );
        match known {
            Some(whole) => Ok(whole.part(offset, len)),
            None => Dma::of_real_gpu(iova, len).ok_or_else(|| {
                let cause = "the sim reaches a real dma-buf only if its iova is its CUDA pointer";
                Error::new(libc::EFAULT, cause)
            }),
        }
    }
}

impl Sim {
    /// Changes what the machine can do with device memory. Writes that are held back land first.
    pub fn set_platform(&self, platform: Platform) {
        let mut state = self.lock();
        let writes = &mut state.engine.shared.regions.device_writes;
        writes.flush();
        writes.hold = platform.hold_writes;
        state.arena.platform = platform;
    }

    /// Lands the writes that [`Platform::hold_writes`] has held back.
    pub fn flush_device_writes(&self) {
        self.lock().engine.shared.regions.device_writes.flush();
    }

    /// Exports whole pages of device memory, for `ibv_reg_dmabuf_mr`. The file does not hold them, so
    /// it refuses a writable `mmap`, as NVIDIA's do before CUDA 13.3.
    pub fn export_dma_buf(&self, address: usize, len: usize) -> Result<OwnedFd> {
        require!(
            len > 0 && (address | len).is_multiple_of(page_size()),
            "{len} bytes at {address:#x} are not whole pages"
        );
        let arena = &mut self.lock().arena;
        let memory = arena.device_range(address, len)?;
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = memfd_create("ringbell-sim-dma-buf", flags)?;
            ftruncate(&file, len as u64)?;
            fcntl_add_seals(&file, SealFlags::WRITE)?;
            fstat(&file).map(|status| (file, status))
        };
        let (file, status) = create().map_err(|error| Error::os("create a dma-buf", error))?;
        arena.dma_bufs.insert(inode(&status), memory);
        Ok(file)
    }

    /// Frees device memory that no region covers. Its dma-bufs stop working.
    pub fn free_device_memory(&self, address: usize) -> Result<()> {
        let state = &mut *self.lock();
        let backing = (state.arena.device_memory.get(&address).map(Memory::dma))
            .ok_or_else(|| Error::invalid(format!("no device memory starts at {address:#x}")))?;
        let regions = &mut state.engine.shared.regions;
        if regions.cover_any_of(backing) {
            return Err(Error::busy(format!(
                "the device memory at {address:#x} is still registered"
            )));
        }
        regions.device_writes.remove_memory(backing);
        (state.arena.dma_bufs).retain(|_, memory| !memory.overlaps(backing));
        state.arena.device_memory.remove(&address);
        Ok(())
    }
}
