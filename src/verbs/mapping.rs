//! Anonymous pages.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::Error;

/// Zeroed, page-aligned memory, which is unmapped on drop.
pub(super) struct Mapping {
    bytes: *mut [u8],
    keeps_addresses: AtomicBool,
}

// SAFETY: it is plain memory.
unsafe impl Send for Mapping {}
// SAFETY: a shared mapping gives only the raw pointer.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(len: usize) -> Result<Self, Error> {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping disturbs nothing.
        match unsafe { libc::mmap(core::ptr::null_mut(), len, rights, flags, -1, 0) } {
            libc::MAP_FAILED => Err(Error::last("mmap").if_exhausted(
                "the process can map no more memory: raise `ulimit -v` or vm.max_map_count, or ask \
                 for less",
            )),
            start => Ok(Self {
                bytes: core::ptr::slice_from_raw_parts_mut(start.cast(), len),
                keeps_addresses: AtomicBool::new(false),
            }),
        }
    }

    /// A mapping, and where `len` bytes start in it. If they fill a huge page, they start on one and
    /// ask for transparent huge pages, each of which takes one entry in the NIC's translation cache.
    pub fn for_region(len: usize) -> Result<(Self, *mut u8), Error> {
        // What one page of 8-byte page-table entries maps.
        let huge = (page_size() * page_size() / 8) as usize;
        // The NIC has one page size for a region, so the end needs a whole huge page too. The room
        // for aligning is never touched.
        if len >= huge
            && let Ok(mapping) = Self::new(len.next_multiple_of(huge) + huge)
        {
            let first = mapping.bytes.cast::<u8>();
            // SAFETY: the pages are ours. If the kernel refuses, they stay small.
            unsafe { libc::madvise(first.cast(), mapping.bytes.len(), libc::MADV_HUGEPAGE) };
            return Ok((mapping, first.map_addr(|it| it.next_multiple_of(huge))));
        }
        let mapping = Self::new(len)?;
        let start = mapping.bytes().cast();
        Ok((mapping, start))
    }

    pub fn bytes(&self) -> *mut [u8] {
        self.bytes
    }

    /// Has the drop free the pages and keep their addresses, so that nothing else ever gets those.
    pub fn keep_addresses(&self) {
        self.keeps_addresses.store(true, Relaxed);
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (start, len) = (self.bytes.cast(), self.bytes.len());
        // Writable, since libhns may yet copy a message there. Neighbours merge into one mapping.
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: `new` mapped exactly this, and its owner has done with it.
        unsafe {
            match self.keeps_addresses.load(Relaxed) {
                true => _ = libc::mmap(start, len, rights, flags, -1, 0),
                false => _ = libc::munmap(start, len),
            }
        }
    }
}

pub(crate) fn page_size() -> u64 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}
