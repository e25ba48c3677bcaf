//! Measures what a C library allocates, apart from the sim that answers its calls.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// What `malloc` adds to the usable size of a block.
const BLOCK_HEADER: usize = size_of::<usize>();

thread_local! {
    /// The growth of this thread's Rust allocations, while it is watched.
    static RUST_BYTES: Cell<Option<isize>> = const { Cell::new(None) };
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

/// # Safety
/// `block` is null, or a live block of `malloc`.
unsafe fn note(sign: isize, block: *mut u8) -> *mut u8 {
    if let Some(total) = RUST_BYTES.get().filter(|_| !block.is_null()) {
        // SAFETY: the block is not null, so it is a live one of `malloc`.
        let bytes = unsafe { libc::malloc_usable_size(block.cast()) } + BLOCK_HEADER;
        RUST_BYTES.set(Some(total + sign * bytes as isize));
    }
    block
}

// SAFETY: each call goes to the system's allocator, which is `malloc`, unchanged.
unsafe impl GlobalAlloc for Watched {
    /// # Safety
    /// The layout is not empty.
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty, and the result is null or a live block.
        unsafe { note(1, System.alloc(layout)) }
    }

    /// # Safety
    /// The layout is not empty.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the layout is not empty, and the result is null or a live block.
        unsafe { note(1, System.alloc_zeroed(layout)) }
    }

    /// # Safety
    /// `block` is live, and came from this allocator with `layout`.
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is live, and came from `System` with this layout.
        unsafe { System.dealloc(note(-1, block), layout) }
    }

    /// # Safety
    /// `block` is live, and came from this allocator with `layout`. `size` is not 0.
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the block is live and has this layout, and the result is null or a live block.
        unsafe { note(1, System.realloc(note(-1, block), layout, size)) }
    }
}

/// Modulo 2^32: `mallinfo2` has wider counters, but only from glibc 2.33 on.
fn in_use() -> i32 {
    // SAFETY: it has no preconditions.
    let heap = unsafe { libc::mallinfo() };
    heap.uordblks.wrapping_add(heap.hblkhd)
}

/// The bytes by which `work` grows the heap, less those that Rust code allocates.
pub fn foreign_growth<T>(work: impl FnOnce() -> T) -> (isize, T) {
    let before = in_use();
    RUST_BYTES.set(Some(0));
    let result = work();
    let rust = RUST_BYTES.take().unwrap_or(0);
    (in_use().wrapping_sub(before) as isize - rust, result)
}
