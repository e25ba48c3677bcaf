//! Rings and regions of exact size on the heap, where AddressSanitizer watches both ends.

use std::alloc::{self, Layout};

use ringbell::Storage;

/// Zeroed bytes that are shared with the code under test, so no reference to them is kept.
pub struct Heap {
    first: *mut u8,
    layout: Layout,
}

impl Heap {
    pub fn new(len: usize, align: usize) -> Self {
        let layout = Layout::from_size_align(len.max(1), align).unwrap();
        // SAFETY: the size is not 0.
        let first = unsafe { alloc::alloc_zeroed(layout) };
        assert!(!first.is_null());
        Self { first, layout }
    }

    /// A completion ring as rdma-core leaves it.
    pub fn completion_ring(entries: usize, entry_bytes: usize) -> Self {
        let ring = Self::new(entries * entry_bytes, 64);
        (1..=entries).for_each(|nth| ring.write(nth * entry_bytes - 1, &[0xf0]));
        ring
    }

    pub fn at<T>(&self, offset: usize) -> *mut T {
        self.first.wrapping_add(offset).cast()
    }

    pub fn address(&self) -> u64 {
        self.first.expose_provenance() as u64
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.layout.size());
        // SAFETY: the range was just checked, and nothing else runs meanwhile.
        unsafe { std::slice::from_raw_parts(self.at(offset), len) }.to_vec()
    }

    pub fn all(&self) -> Vec<u8> {
        self.read(0, self.layout.size())
    }

    /// A big-endian word.
    pub fn word(&self, offset: usize) -> u32 {
        u32::from_be_bytes(self.read(offset, 4).try_into().unwrap())
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.layout.size());
        // SAFETY: the range was just checked, and `bytes` cannot borrow from it.
        unsafe { (self.at::<u8>(offset)).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub fn storage(lines: usize) -> Vec<Storage> {
        vec![Storage::EMPTY; lines]
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.first, self.layout) };
    }
}
