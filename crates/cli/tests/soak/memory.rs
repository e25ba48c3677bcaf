//! Counts allocations, and measures what the process holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    /// # Safety
    /// As for `GlobalAlloc::alloc`.
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the terms are the same.
        unsafe { System.alloc(layout) }
    }

    /// # Safety
    /// As for `GlobalAlloc::dealloc`.
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the terms are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn allocations_in<R>(work: impl FnOnce() -> R) -> (u64, R) {
    let before = ALLOCATIONS.get();
    let result = work();
    (ALLOCATIONS.get() - before, result)
}

#[track_caller]
pub fn without_allocating<R>(work: impl FnOnce() -> R) -> R {
    let (allocations, result) = allocations_in(work);
    assert_eq!(allocations, 0, "the datapath allocated");
    result
}

pub fn check_that_allocations_are_noticed() {
    assert_eq!(allocations_in(|| std::hint::black_box(Box::new(1))).0, 1);
}

/// The resident size includes libmlx5 and the sim. The heap is that of ringbell and the test.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    resident_kib: usize,
    heap_bytes: usize,
    descriptors: usize,
}

impl Footprint {
    pub fn now() -> Self {
        let heap_bytes = HEAP_BYTES.load(Relaxed);
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let (_, resident) = status.split_once("VmRSS:").unwrap();
        Self {
            resident_kib: resident.split_whitespace().next().unwrap().parse().unwrap(),
            heap_bytes,
            descriptors: std::fs::read_dir("/proc/self/fd").unwrap().count(),
        }
    }

    /// The sim lets go of a dead peer on its own thread, so that is waited for.
    pub fn check_flat(self) {
        let is_flat = |now: Self| {
            now.resident_kib <= self.resident_kib + 4096
                && now.heap_bytes <= self.heap_bytes
                && now.descriptors <= self.descriptors
        };
        for _ in 0..500 {
            if is_flat(Self::now()) {
                break;
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        let now = Self::now();
        println!("  from {self:?}\n  to   {now:?}");
        assert!(is_flat(now), "memory is not flat");
    }
}
