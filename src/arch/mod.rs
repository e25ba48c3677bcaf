//! Barriers, doorbell stores and vector code: all that differs between CPUs.
//!
//! Rust's own fences order only what other CPUs see. A device needs the ones here.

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
#[cfg(feature = "trace")]
pub mod trace;
#[cfg_attr(target_arch = "x86_64", path = "avx2.rs")]
#[cfg_attr(target_arch = "aarch64", path = "neon.rs")]
mod vector;

pub(crate) use cpu::{Segment, after_owner_read, before_consumer_index, copy_shared};
pub(crate) use vector::encode_run;

/// The instructions that a queue's bulk calls use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Simd {
    /// The code that single requests use.
    Portable,
    /// x86-64 AVX2.
    Avx2,
    /// aarch64 NEON.
    Neon,
}

impl Simd {
    pub(crate) fn detect() -> Self {
        vector::detect()
    }
}

/// Consecutive one-block WRITEs or READs for [`encode_run`].
pub(crate) struct Run<'a> {
    /// Local offset, remote offset and length of each.
    pub transfers: &'a [[u64; 3]],
    /// The first block to write.
    pub blocks: *mut Segment,
    /// The first {id, end position} slot to write.
    pub slots: *mut Segment,
    /// The first control segment. The low byte of its index does not overflow within the run.
    pub control: [u64; 2],
    /// The first slot's contents, and what each later one adds.
    pub slot: [u64; 2],
    pub slot_step: [u64; 2],
    /// The remote-address and data segments with only their keys filled in.
    pub keys: [[u64; 2]; 2],
    /// Start addresses and lengths of the local and the remote region. Lengths are below 2^62.
    pub bases: [u64; 2],
    pub limits: [u64; 2],
    /// A power of two that no transfer's length may exceed.
    pub max_len: u64,
}

/// What a control segment's first word gains when its big-endian index goes up by one.
const NEXT_INDEX: u64 = 1 << 16;

/// Marks the enclosing branch as rarely taken.
#[cold]
#[inline(always)]
pub(crate) fn rarely() {}

/// Stores a doorbell record after all earlier stores to the ring (barrier A).
///
/// # Safety
/// `record` is a queue's live doorbell record.
#[inline(always)]
pub(crate) unsafe fn publish(record: *mut u32, word: u32) {
    cpu::before_record();
    #[cfg(feature = "trace")]
    trace::emit(trace::Event::StoreBarrier);
    // SAFETY: the caller vouches for the record.
    unsafe { record.write_volatile(word) };
    #[cfg(feature = "trace")]
    trace::emit(trace::Event::Record {
        address: record.addr(),
        word,
    });
}

/// Orders memory before a doorbell (barrier B), and pushes a doorbell out of the CPU's
/// write-combining buffer (barrier C).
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
    // SAFETY: the caller vouches for the register. Volatile keeps each store whole and in order.
    unsafe { register.write_volatile(value) };
    #[cfg(feature = "trace")]
    trace::emit(trace::Event::Register {
        address: register.addr(),
        // SAFETY: neither `u64` nor `Segment` has padding.
        bytes: unsafe { core::slice::from_raw_parts((&raw const value).cast(), size_of::<T>()) },
    });
}
