//! Barriers, register stores and CPU detection.
//!
//! Rust's own fences order only what other CPUs see. A device needs the ones here, which do the jobs
//! of those in rdma-core's `util/udma_barrier.h`.

#[cfg(not(all(
    target_endian = "little",
    target_pointer_width = "64",
    any(
        all(target_arch = "x86_64", target_feature = "sse2"),
        all(target_arch = "aarch64", target_feature = "neon")
    )
)))]
compile_error!("ringbell needs x86-64 with SSE2, or little-endian aarch64 with NEON");

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod cpu;
pub(crate) mod simd;

pub(crate) use cpu::{
    Segment, after_owner_read, after_whole_lines, before_consumer_index, write_block,
};

use core::arch::asm;
use core::ffi::c_void;

#[cfg(feature = "trace")]
use crate::trace;

/// Marks the enclosing branch as rarely taken.
#[cold]
#[inline(always)]
pub(crate) fn rarely() {}

/// Starts to fetch the line of `place`, which will be written. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(place: *const T) {
    let line = place.cast::<i8>();
    // SAFETY: a hint faults on no address, and changes no state.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_ET0 }>(line);
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
    }
}

/// Marks a test as nearly always passed, and keeps it a branch: merged with its neighbours, it
/// would cost twice the instructions.
#[inline(always)]
pub(crate) fn usually(holds: bool) -> bool {
    if !holds {
        rarely();
        // SAFETY: no instruction is run.
        unsafe { asm!("", options(nomem, nostack, preserves_flags)) };
        return false;
    }
    true
}

/// Hides how a number was made, so that it is not made again in another form.
#[inline(always)]
pub(crate) fn opaque_number(mut number: usize) -> usize {
    // SAFETY: no instruction is run.
    unsafe { asm!("/* {} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags)) };
    number
}

/// Hides a slice's length, so that a short loop over it is not unrolled.
#[inline(always)]
pub(crate) fn opaque<T>(slice: &[T]) -> &[T] {
    // SAFETY: the length is the slice's own.
    unsafe { core::slice::from_raw_parts(slice.as_ptr(), opaque_number(slice.len())) }
}

/// Stores a doorbell record after all earlier stores to the ring (`udma_to_device_barrier`).
///
/// # Safety
/// `record` is a queue's live doorbell record.
#[inline(always)]
pub(crate) unsafe fn publish(record: *mut u32, word: u32) {
    cpu::before_record();
    #[cfg(feature = "trace")]
    trace::emit(trace::Event::StoreBarrier);
    // SAFETY: a live record is aligned and writable, and only its queue stores to it.
    unsafe { record.write_volatile(word) };
    #[cfg(feature = "trace")]
    trace::emit(trace::Event::Record {
        address: record.addr(),
        word,
    });
}

/// Orders memory before a doorbell, and a doorbell in the CPU's write-combining buffer before
/// later stores (UCX's `ucs_memory_bus_store_fence`).
#[inline(always)]
pub(crate) fn flush_stores() {
    cpu::flush_stores();
    #[cfg(feature = "trace")]
    trace::emit(trace::Event::Flush);
}

/// Writes a doorbell register with one store of `T`'s width.
///
/// # Safety
/// `register` is mapped and aligned, and `T` is `u64` or [`Segment`].
#[inline(always)]
pub(crate) unsafe fn write_register<T: Copy>(register: *mut T, value: T) {
    // SAFETY: the register is mapped and aligned. Volatile keeps each store whole and in order.
    unsafe { register.write_volatile(value) };
    #[cfg(feature = "trace")]
    trace::emit(trace::Event::Register {
        address: register.addr(),
        // SAFETY: neither `u64` nor `Segment` has padding.
        bytes: unsafe { core::slice::from_raw_parts((&raw const value).cast(), size_of::<T>()) },
    });
}

/// Copies bytes that the NIC or another thread may be accessing, as if each were a relaxed atomic.
///
/// # Safety
/// Both ranges are valid for `len` bytes and do not overlap.
#[inline]
pub(crate) unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    unsafe extern "C" {
        fn memcpy(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
    }
    // SAFETY: the ranges are valid and apart. Called from assembly, `memcpy` is just machine
    // code: the compiler cannot assume that the bytes stand still.
    unsafe {
        let call = memcpy as *const ();
        #[cfg(target_arch = "x86_64")]
        asm!("call {}", in(reg) call, in("rdi") to, in("rsi") from, in("rdx") len, clobber_abi("C"));
        #[cfg(target_arch = "aarch64")]
        asm!("blr {}", in(reg) call, in("x0") to, in("x1") from, in("x2") len, clobber_abi("C"));
    }
}

/// Defines an unaligned store that may race, since the compiler does not see it.
macro_rules! racy_store {
    ($name:ident, $value:ty, $text:literal, $class:ident $(, .$field:tt)?) => {
        /// # Safety
        /// `to` is valid for the value's bytes, from `at` on.
        #[inline(always)]
        pub(super) unsafe fn $name(to: *mut u8, at: usize, value: $value) {
            // SAFETY: it writes only those bytes.
            unsafe { asm!($text, in(reg) to, in(reg) at, in($class) value$(.$field)?, options(nostack, preserves_flags)) }
        }
    };
}
use racy_store;

/// [`copy_shared`] for at most 32 bytes, by stores that may overlap.
///
/// # Safety
/// `to` is valid for that many bytes, which are apart from `bytes`.
#[inline(always)]
pub(crate) unsafe fn copy_few_shared(bytes: &[u8], to: *mut u8) {
    let len = bytes.len();
    macro_rules! copy {
        ($piece:ty, $store:ident: $($at:expr),*) => {
            // SAFETY: each piece is within both ranges.
            unsafe { $(cpu::$store(to, $at, bytes.as_ptr().add($at).cast::<$piece>().read_unaligned());)* }
        };
    }
    match len {
        16.. => copy!(Segment, store_16: 0, len - 16),
        4.. => copy!(u32, store_4: 0, (len - 4).min(4), (len - 4).min(8), len - 4),
        1.. => copy!(u8, store_1: 0, len / 2, len - 1),
        0 => {}
    }
}

/// Defines the methods that are one instruction of a vector register, each on like words.
macro_rules! segment_methods {
    ($class:ident, $comment:literal; $($name:ident: $instruction:ident),*) => {
        impl Segment {
            $(#[inline(always)]
            pub(crate) fn $name(self, other: Self) -> Self {
                // SAFETY: the target has SSE2 or NEON.
                Self(unsafe { $instruction(self.0, other.0) })
            })*

            /// Hides how it was made, so that it is stored whole and not made again in another form.
            #[inline(always)]
            pub(crate) fn opaque(mut self) -> Self {
                // SAFETY: no instruction is run.
                unsafe { asm!($comment, inout($class) self.0, options(pure, nomem, nostack, preserves_flags)) };
                self
            }
        }
    };
}
use segment_methods;

impl Segment {
    #[inline(always)]
    pub(crate) fn words(self) -> [u64; 2] {
        // SAFETY: both types are 16 bytes of which any pattern is valid.
        unsafe { core::mem::transmute(self) }
    }

    /// By one load, where two words might each take their own.
    #[inline(always)]
    pub(crate) fn of_bytes(bytes: [u8; 16]) -> Self {
        // SAFETY: any 16 bytes are a segment.
        unsafe { core::mem::transmute(bytes) }
    }
}
