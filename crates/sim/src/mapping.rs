//! Owned memory mappings.

use crate::engine::Dma;
use crate::error::{Error, Result};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};
use std::os::fd::OwnedFd;
use std::ptr;

pub(crate) use rustix::param::page_size;

pub(crate) fn memory_file(name: &str, len: u64) -> Result<OwnedFd> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC)
        .map_err(|error| Error::os("create a memory file", error))?;
    ftruncate(&file, len).map_err(|error| Error::os("size a memory file", error))?;
    Ok(file)
}

pub(crate) struct Mapping {
    address: usize,
    len: usize,
    usable: Dma,
}

impl Mapping {
    /// Addresses that fault on any access.
    pub fn inaccessible(len: usize) -> Result<Self> {
        // Unreserved, so that a test can have more sparse memory than the machine.
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let address = unsafe { mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags) }
            .map_err(|error| Error::os(format_args!("map {len} bytes"), error))?;
        Ok(Self {
            address: address.expose_provenance(),
            len,
            usable: Dma::EMPTY,
        })
    }

    /// Zeroed pages that hold `len` bytes, between two guard pages.
    pub fn guarded(len: usize) -> Result<Self> {
        let page = page_size();
        let pages = len.div_ceil(page).saturating_mul(page);
        let mut mapping = Self::inaccessible(pages.saturating_add(2 * page))?;
        let start = mapping.address + page;
        // SAFETY: the pages lie inside the new mapping, which lives as long as `usable` is offered.
        unsafe {
            mprotect(
                ptr::with_exposed_provenance_mut(start),
                pages,
                MprotectFlags::READ | MprotectFlags::WRITE,
            )
            .map_err(|error| Error::os(format_args!("map {len} bytes"), error))?;
            mapping.usable = Dma::new(start, pages);
        }
        Ok(mapping)
    }

    pub fn shared(file: &OwnedFd, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing, and it lives
        // as long as `usable` is offered.
        unsafe {
            let address = mmap(
                ptr::null_mut(),
                len,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                file,
                offset,
            )
            .map_err(|error| Error::os(format_args!("map {len} shared bytes"), error))?
            .expose_provenance();
            Ok(Self {
                address,
                len,
                usable: Dma::new(address, len),
            })
        }
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// The accessible part. It must not be used after `self` is dropped.
    pub fn usable(&self) -> Dma {
        self.usable
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and its users hold on to `self`.
        let _ = unsafe { munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}
