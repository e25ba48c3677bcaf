//! Brings rings and operands back into the cache, from which the sim's own work has pushed them.

use super::case::{Case, Setting};

const LINE: usize = 64;

pub fn warm<T>(items: &[T]) {
    // SAFETY: the bytes are those of a live slice.
    unsafe { touch(items.as_ptr().cast(), size_of_val(items)) }
}

pub fn warm_memory(memory: &ringbell_sim::Memory) {
    // SAFETY: the benchmark's memory is the host's.
    unsafe { touch(memory.as_ptr(), memory.size()) }
}

/// # Safety
/// The range is readable.
unsafe fn touch(start: *const u8, len: usize) {
    for offset in (0..len).step_by(LINE) {
        let byte = start.wrapping_add(offset);
        // SAFETY: the byte is in the range, and it may be padding.
        unsafe { byte.cast::<std::mem::MaybeUninit<u8>>().read_volatile() };
    }
}

/// A ring that is used in order.
#[derive(Clone)]
pub struct HotRing {
    start: *const u8,
    entries: usize,
    stride: usize,
    next: usize,
}

impl HotRing {
    /// # Safety
    /// The ring stays mapped while the result is used.
    pub unsafe fn new(start: *const u8, entries: u32, stride: u32) -> Self {
        Self {
            start,
            entries: entries as usize,
            stride: stride as usize,
            next: 0,
        }
    }

    /// # Safety
    /// The ring stays mapped while the result is used.
    pub unsafe fn of(ring: ringbell_sim::Ring) -> Self {
        let start = std::ptr::with_exposed_provenance(ring.address);
        // SAFETY: the ring stays mapped while the result is used.
        unsafe { Self::new(start, ring.count, ring.stride) }
    }

    /// This completion ring, or one that warms nothing if the case is about its misses.
    pub fn of_completions(self, case: &Case) -> Self {
        match case.setting {
            Setting::OtherCore => Self { stride: 0, ..self },
            _ => self,
        }
    }

    pub fn bytes(&self) -> usize {
        self.entries * self.stride
    }

    pub fn warm_all(&self) {
        // SAFETY: the ring is mapped, by the constructor's contract.
        unsafe { touch(self.start, self.bytes()) }
    }

    /// Reads the `count` entries after those of the last call.
    pub fn warm_next(&mut self, count: usize) {
        for _ in 0..count {
            // SAFETY: the entry is in the ring.
            unsafe { touch(self.start.add(self.next * self.stride), self.stride) };
            self.next = (self.next + 1) % self.entries;
        }
    }
}
