//! Anonymous pages.

use super::Error;

/// Zeroed, page-aligned memory, which is unmapped on drop.
pub(super) struct Mapping(*mut [u8]);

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
            start => Ok(Self(core::ptr::slice_from_raw_parts_mut(start.cast(), len))),
        }
    }

    pub fn bytes(&self) -> *mut [u8] {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` mapped exactly this, and its owner has done with it.
        unsafe { libc::munmap(self.0.cast(), self.0.len()) };
    }
}

pub(crate) fn page_size() -> u64 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}
