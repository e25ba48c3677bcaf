//! Copies through a mapping of device memory, which may be write-combining, uncached or cached.
//!
//! Each access is aligned, since Arm faults on any other to uncached memory, and none strays outside
//! the range, whose neighbours a kernel or the NIC may be writing.

use core::arch::asm;
use core::mem::MaybeUninit;

use crate::arch::Segment;

/// The host's side of a copy.
pub(crate) enum Host<'a> {
    From(&'a [u8]),
    /// A copy that succeeds fills it.
    To(&'a mut [MaybeUninit<u8>]),
}

impl<'a> Host<'a> {
    pub fn to(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the layout is the same, and a copy stores only initialised bytes.
        Self::To(unsafe { &mut *(core::ptr::from_mut(bytes) as *mut [MaybeUninit<u8>]) })
    }

    pub fn len(&self) -> usize {
        match self {
            Self::From(bytes) => bytes.len(),
            Self::To(bytes) => bytes.len(),
        }
    }

    /// The same bytes, for one attempt.
    pub fn again(&mut self) -> Host<'_> {
        match self {
            Self::From(bytes) => Host::From(bytes),
            Self::To(bytes) => Host::To(bytes),
        }
    }

    /// Whether a mapping should beat the driver's copy, which takes some microseconds to start. Stores
    /// stream, but each line that is loaded takes a round trip over PCIe.
    pub(super) fn suits_a_mapping(&self) -> bool {
        match self {
            Self::From(bytes) => bytes.len() <= 64 << 10,
            Self::To(bytes) => bytes.len() <= 256,
        }
    }
}

/// Mapped memory. An access is of 1, 2, 4, 8 or 16 bytes, at an address that is a multiple of that.
pub(super) trait Bus {
    /// Finishes every earlier load and store of this CPU, whatever its kind of memory.
    fn fence(&mut self);
    fn store(&mut self, address: usize, bytes: &[u8]);
    fn load(&mut self, address: usize, bytes: &mut [MaybeUninit<u8>]);
}

/// The offset and width of each access to `len` bytes at `address`.
fn accesses(address: usize, len: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut done = 0;
    core::iter::from_fn(move || {
        let fits = (len - done).checked_ilog2()?.min(4);
        let width = 1 << fits.min((address + done).trailing_zeros());
        done += width;
        Some((done - width, width))
    })
}

pub(super) fn copy(bus: &mut impl Bus, address: usize, host: Host<'_>) {
    // Write-combining accesses would otherwise pass earlier ones, such as the load of a CQE.
    bus.fence();
    match host {
        Host::From([]) => {}
        Host::From(bytes) => {
            for (at, width) in accesses(address, bytes.len()) {
                bus.store(address + at, &bytes[at..at + width]);
            }
            // The fence only sends the stores off. A doorbell goes to another device and could
            // overtake them, but a load of the same device cannot.
            bus.fence();
            bus.load(address + bytes.len() - 1, &mut [MaybeUninit::uninit()]);
        }
        Host::To(bytes) => {
            for (at, width) in accesses(address, bytes.len()) {
                bus.load(address + at, &mut bytes[at..at + width]);
            }
        }
    }
    bus.fence();
}

/// This CPU's loads and stores.
pub(super) struct Cpu(*mut u8);

impl Cpu {
    /// # Safety
    /// Each address that it is given is readable and writable, in the mapping that has `inside`.
    pub unsafe fn new(inside: *mut u8) -> Self {
        Self(inside)
    }
}

/// Runs `$access` with `$piece` as the type that is `$width` bytes wide.
macro_rules! of_width {
    ($width:expr, $piece:ident => $access:expr) => {
        of_width!($width, $piece => $access; 1 u8, 2 u16, 4 u32, 8 u64, _ Segment)
    };
    ($width:expr, $piece:ident => $access:expr; $($bytes:tt $type:ty),*) => {
        match $width {$(
            $bytes => {
                type $piece = $type;
                $access
            }
        )*}
    };
}

impl Bus for Cpu {
    fn fence(&mut self) {
        // SAFETY: a barrier changes no state.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("mfence", options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("dsb sy", options(nostack, preserves_flags));
        }
    }

    fn store(&mut self, address: usize, bytes: &[u8]) {
        let (to, from) = (self.0.with_addr(address), bytes.as_ptr());
        // SAFETY: the address is mapped and aligned, and `bytes` is as wide as the piece.
        unsafe {
            of_width!(bytes.len(), Piece => {
                (to.cast::<Piece>()).write_volatile(from.cast::<Piece>().read_unaligned())
            });
        }
    }

    fn load(&mut self, address: usize, bytes: &mut [MaybeUninit<u8>]) {
        let (from, to) = (self.0.with_addr(address), bytes.as_mut_ptr());
        #[cfg(target_arch = "x86_64")]
        if bytes.len() == 16 && std::is_x86_feature_detected!("sse4.1") {
            // SAFETY: the CPU has the instruction, the address is mapped and aligned, and `bytes` has
            // room. It fetches a write-combining line once, where plain loads would four times.
            return unsafe {
                let piece;
                asm!("movntdqa {}, [{}]", out(xmm_reg) piece, in(reg) from, options(nostack, preserves_flags));
                to.cast::<Segment>().write_unaligned(Segment(piece));
            };
        }
        // SAFETY: the address is mapped and aligned, and `bytes` is as wide as the piece.
        unsafe {
            of_width!(bytes.len(), Piece => {
                (to.cast::<Piece>()).write_unaligned(from.cast::<Piece>().read_volatile())
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    /// Write-combining memory behind PCIe, at its laziest.
    #[derive(Default)]
    struct Model {
        device: Vec<u8>,
        /// Stores that wait in the CPU for a fence, and then on the link for a load.
        combining: Vec<(usize, Vec<u8>)>,
        posted: Vec<(usize, Vec<u8>)>,
        follows_the_program: bool,
        has_load_in_flight: bool,
    }

    impl Model {
        fn check(&self, address: usize, width: usize) {
            assert!(self.follows_the_program, "it may pass an earlier access");
            assert!(width.is_power_of_two() && width <= 16 && address.is_multiple_of(width));
        }
    }

    impl Bus for Model {
        fn fence(&mut self) {
            self.posted.append(&mut self.combining);
            (self.follows_the_program, self.has_load_in_flight) = (true, false);
        }

        fn store(&mut self, address: usize, bytes: &[u8]) {
            self.check(address, bytes.len());
            self.combining.push((address, bytes.into()));
        }

        fn load(&mut self, address: usize, bytes: &mut [MaybeUninit<u8>]) {
            self.check(address, bytes.len());
            for (at, stored) in self.posted.drain(..) {
                self.device[at..at + stored.len()].copy_from_slice(&stored);
            }
            for (to, from) in bytes.iter_mut().zip(&self.device[address..]) {
                to.write(*from);
            }
            self.has_load_in_flight = true;
        }
    }

    #[test]
    fn a_copy_is_aligned_and_ordered_and_has_arrived_when_it_returns() {
        for (address, len) in (0..=16).flat_map(|at| (1..=70).map(move |len| (at, len))) {
            let bytes: Vec<u8> = (1..=len as u8).collect();
            let mut bus = Model::default();
            bus.device.resize(address + len + 16, 0);
            let mut expected = bus.device.clone();
            expected[address..address + len].copy_from_slice(&bytes);
            copy(&mut bus, address, Host::From(&bytes));
            assert!(bus.device == expected && !bus.has_load_in_flight);

            let mut back = std::vec![0; len];
            bus.follows_the_program = false;
            copy(&mut bus, address, Host::to(&mut back));
            assert!(back == bytes && !bus.has_load_in_flight);
        }
    }
}
