//! Stores to the device. They and their barriers are libefa's, which are all that EFA is known to take.

use crate::arch;
#[cfg(feature = "trace")]
use crate::trace;

/// `mmio_wc_start` and `mmio_flush_writes`: it keeps WQEs after the last doorbell, and before the next.
#[inline(always)]
pub(crate) fn fence() {
    #[cfg(target_arch = "x86_64")]
    arch::flush_stores();
    // SAFETY: a barrier changes no state.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        core::arch::asm!("dsb st", options(nostack, preserves_flags));
        #[cfg(feature = "trace")]
        trace::emit(trace::Event::Flush);
    }
}

/// `mmio_memcpy_x64`: upwards by 8 bytes on x86-64, and by one instruction on aarch64.
///
/// # Safety
/// `to` is mapped for 64 bytes, and aligned to 64.
#[inline(always)]
pub(crate) unsafe fn write_line(to: *mut u8, words: [u64; 8]) {
    #[cfg(target_arch = "x86_64")]
    for (at, word) in words.into_iter().enumerate() {
        // SAFETY: the word is within the line.
        unsafe { arch::write_register(to.cast::<u64>().add(at), word) };
    }
    // SAFETY: the line is mapped and aligned.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        let segment = |at: usize| arch::Segment::new([words[2 * at], words[2 * at + 1]]);
        arch::write_block(to.cast(), [0, 1, 2, 3].map(segment));
    }
}

/// `mmio_write32`.
///
/// # Safety
/// `register` is a mapped doorbell.
#[inline(always)]
pub(crate) unsafe fn write_doorbell(register: *mut u32, value: u32) {
    // SAFETY: a doorbell is aligned and writable.
    unsafe { register.write_volatile(value) };
    #[cfg(feature = "trace")]
    trace::emit(trace::Event::Register {
        address: register.addr(),
        bytes: &value.to_le_bytes(),
    });
}

/// What stands in for the device where a ring is ordinary memory.
pub(crate) trait Relay {
    /// Takes the ring's entries up to the count that a doorbell has just given. It cannot unwind.
    extern "C" fn rung(&self, count: u16);
}

/// The doorbell of a work queue.
#[derive(Clone, Copy)]
pub(crate) struct Bell {
    pub register: *mut u32,
    /// Whoever sets it keeps it alive for as long as the queue is rung.
    pub relay: Option<core::ptr::NonNull<dyn Relay>>,
}

impl Bell {
    /// Tells the relay, if there is one, what has just been stored to the register.
    #[inline(always)]
    pub fn relay(&self, count: u16) {
        if self.relay.is_some() {
            self.call_relay(count);
        }
    }

    #[cold]
    #[inline(never)]
    extern "C" fn call_relay(&self, count: u16) {
        // SAFETY: it is alive while the queue is rung.
        (self.relay.iter()).for_each(|relay| unsafe { relay.as_ref() }.rung(count));
    }
}
