//! Device memory in this process's address space.

use core::ffi::c_void;
use std::format;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::string::String;

use super::CpuRoute;
use super::bus::{self, Cpu, Host};
use super::gdrcopy::Pinned;
use crate::verbs::mapping::page_size;

const RIGHTS: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Whether a load of each end would work. The kernel reports a bad address as an error, where a load
/// would kill the process.
pub(crate) fn is_readable(first: *const u8, len: usize) -> io::Result<bool> {
    let (_reader, writer) = io::pipe()?;
    Ok([0, len.saturating_sub(1)].into_iter().all(|at| {
        // SAFETY: only the kernel reads the address.
        let written = unsafe { libc::write(writer.as_raw_fd(), first.wrapping_add(at).cast(), 1) };
        written == 1 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
    }))
}

/// A dma-buf's size, which kernels before 5.3 do not give.
pub(crate) fn size_of_file(fd: BorrowedFd<'_>) -> Option<u64> {
    // SAFETY: zeros are a `stat`, and it is writable. On failure its size stays 0.
    let size = unsafe {
        let mut status: libc::stat = core::mem::zeroed();
        libc::fstat(fd.as_raw_fd(), &mut status);
        status.st_size
    };
    (size > 0).then_some(size as u64)
}

/// A readable and writable mapping, which is undone on drop. No reference ever points into it.
pub(super) struct Mapping {
    pages: *mut c_void,
    size: usize,
    /// Where the range that was asked for starts in the pages.
    before: usize,
    /// Absent for a dma-buf.
    pinned: Option<Pinned>,
}

// SAFETY: a mapping is the whole process's.
unsafe impl Send for Mapping {}
// SAFETY: it is reached only by volatile accesses, as a device's memory is.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// The mapping keeps the buffer alive. No `DMA_BUF_IOCTL_SYNC` goes around a copy, as none goes
    /// around the NIC's: NVIDIA's exporter needs none, and with others it waits for running work.
    pub fn of_dma_buf(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self, String> {
        // `nv_dma_buf_mmap` (driver 595) adds up the buffer's ranges in 32 bits, and past that may map
        // the wrong one.
        if size_of_file(fd).is_none_or(|size| size > u32::MAX.into()) {
            return Err("only a dma-buf that is known to be under 4 GiB is mapped".into());
        }
        let before = (offset % page_size()) as usize;
        let (size, start) = (before + len, offset as libc::off_t - before as libc::off_t);
        let (anywhere, fd) = (core::ptr::null_mut(), fd.as_raw_fd());
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let pages = unsafe { libc::mmap(anywhere, size, RIGHTS, libc::MAP_SHARED, fd, start) };
        if pages == libc::MAP_FAILED {
            let error = io::Error::last_os_error();
            return Err(format!("mmap of the dma-buf failed: {error}"));
        }
        Self::checked(pages, size, before, None)
    }

    pub fn by_gdrcopy(pointer: u64, len: usize) -> Result<Self, String> {
        // `gdrdrv_mmap` refuses a buffer that does not start on a page of the GPU.
        const GPU_PAGE: usize = 64 << 10;
        let before = pointer as usize % GPU_PAGE;
        let size = (before + len).next_multiple_of(GPU_PAGE);
        let pinned = Pinned::new(pointer - before as u64, size)?;
        Self::checked(pinned.map(size)?, size, before, Some(pinned))
    }

    /// `nv_dma_buf_mmap` reports success where it has dropped the right to write, and where it has
    /// mapped only the first of several allocations.
    fn checked(
        pages: *mut c_void,
        size: usize,
        before: usize,
        pinned: Option<Pinned>,
    ) -> Result<Self, String> {
        let this = Self {
            pages,
            size,
            before,
            pinned,
        };
        // SAFETY: the pages are ours, and these are the rights that they were asked to have.
        if unsafe { libc::mprotect(pages, size, RIGHTS) } != 0 {
            return Err("the mapping is read-only".into());
        }
        match is_readable(pages.cast(), size) {
            Ok(true) => Ok(this),
            Ok(false) => Err("only a part of the memory was mapped".into()),
            Err(error) => Err(format!("the mapping cannot be checked: {error}")),
        }
    }

    pub fn route(&self) -> CpuRoute {
        match self.pinned {
            Some(_) => CpuRoute::GdrCopy,
            None => CpuRoute::DmaBuf,
        }
    }

    /// # Safety
    /// The bytes from `offset` on are within the range that was asked for.
    pub unsafe fn copy(&self, offset: usize, host: Host<'_>) {
        // SAFETY: the copy touches only those bytes, which are mapped.
        let mut cpu = unsafe { Cpu::new(self.pages.cast()) };
        bus::copy(&mut cpu, self.pages.addr() + self.before + offset, host);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: exactly this was mapped, in this way, and no copy is under way.
        unsafe {
            match &self.pinned {
                Some(pinned) => pinned.unmap(self.pages, self.size),
                None => _ = libc::munmap(self.pages, self.size),
            }
        }
    }
}
