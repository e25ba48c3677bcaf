//! The device's access to the driver's memory. Every raw read and write of the engine is here.

use super::real_gpu;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering, fence};

/// A range of memory that the device may touch. Offsets are checked against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dma {
    address: usize,
    len: usize,
    backing: Backing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backing {
    Host,
    /// Only its driver can copy the bytes.
    RealGpu,
    /// Reads give zeros, and writes are dropped.
    Nothing,
}

impl Dma {
    pub const EMPTY: Self = Self {
        address: 64,
        len: 0,
        backing: Backing::Host,
    };

    /// # Safety
    /// The range stays mapped, with the rights that its use needs, for as long as this value or a
    /// part of it is used, and no Rust reference covers bytes while the device changes them.
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self {
            address,
            len,
            backing: Backing::Host,
        }
    }

    /// The range, if it is the memory of a real GPU.
    pub fn of_real_gpu(address: usize, len: usize) -> Option<Self> {
        real_gpu::holds(address, len).then_some(Self {
            address,
            len,
            backing: Backing::RealGpu,
        })
    }

    /// What the null key names. Its address is one that no memory has.
    pub fn nothing(len: usize) -> Self {
        Self {
            address: isize::MAX as usize,
            len,
            backing: Backing::Nothing,
        }
    }

    pub fn is_on_real_gpu(self) -> bool {
        self.backing == Backing::RealGpu
    }

    pub fn address(self) -> usize {
        self.address
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address < other.address + other.len && other.address < self.address + self.len
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "{len} bytes at offset {offset} lie outside {} bytes",
            self.len
        );
        Self {
            address: self.address + offset,
            len,
            ..self
        }
    }

    /// # Safety
    /// The range has memory. One pointer is from `at`, and the other is valid for `len` bytes.
    unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: one pointer is inside this range, which is mapped, and the other is valid for
        // `len` bytes.
        unsafe {
            if self.is_on_real_gpu() {
                let (to, from) = (to.expose_provenance(), from.expose_provenance());
                real_gpu::copy(self.address, to, from, len);
            } else {
                ptr::copy(from, to, len);
            }
        }
    }

    fn at<T>(self, offset: usize, len: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.part(offset, len).address)
    }

    pub fn read(self, offset: usize, into: &mut [u8]) {
        if self.backing == Backing::Nothing {
            return into.fill(0);
        }
        // SAFETY: `at` checks the bounds, and the range stays mapped while `self` is used.
        unsafe { self.copy(self.at(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        if self.backing != Backing::Host {
            // A copy that fails initialises nothing.
            let start = bytes.len();
            bytes.resize(start + self.len, 0);
            return self.read(0, &mut bytes[start..]);
        }
        bytes.reserve(self.len);
        // SAFETY: `at` checks the bounds, and the range stays mapped while `self` is used. The copy
        // initialises the reserved bytes that the length takes in.
        unsafe {
            ptr::copy(
                self.at(0, self.len),
                bytes.as_mut_ptr().add(bytes.len()),
                self.len,
            );
            bytes.set_len(bytes.len() + self.len);
        }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }

    pub fn write(self, offset: usize, bytes: &[u8]) {
        if self.backing == Backing::Nothing {
            return;
        }
        // SAFETY: `at` checks the bounds, and the range stays mapped while `self` is used.
        unsafe { self.copy(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    /// Writes `bytes` so that their end appears last, since programs poll on it.
    pub fn write_in_order(self, offset: usize, bytes: &[u8]) {
        let (body, tail) = bytes.split_at(bytes.len().saturating_sub(8));
        self.write(offset, body);
        fence(Ordering::Release);
        let offset = offset + body.len();
        match <[u8; 8]>::try_from(tail) {
            // SAFETY: `at` checks the bounds, and the range stays mapped while `self` is used. One
            // store, so that a polled word never tears.
            Ok(word) if self.backing == Backing::Host => unsafe {
                self.at::<u64>(offset, 8)
                    .write_unaligned(u64::from_ne_bytes(word))
            },
            _ => self.write(offset, tail),
        }
    }

    /// Stores one byte after everything written before it.
    pub fn release_byte(self, offset: usize, byte: u8) {
        // SAFETY: `at` checks the bounds, and the range stays mapped while `self` is used. A byte
        // is always aligned.
        unsafe { AtomicU8::from_ptr(self.at(offset, 1)) }.store(byte, Ordering::Release);
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        let word = self.at::<u32>(4 * index, 4);
        assert!(word.is_aligned(), "a doorbell record is misaligned");
        // SAFETY: the word is in bounds and aligned, and stays mapped while `self` is used.
        unsafe { AtomicU32::from_ptr(word) }
    }

    /// Reads a big-endian word of a doorbell record, before anything that it publishes.
    pub fn load_word(self, index: usize) -> u32 {
        u32::from_be(self.word(index).load(Ordering::Acquire))
    }

    /// The words of a doorbell record, of which there are two at most, as one value to compare.
    pub fn load_record(self) -> u64 {
        match self.len / 4 {
            0 => 0,
            1 => self.load_word(0).into(),
            _ => u64::from(self.load_word(0)) << 32 | u64::from(self.load_word(1)),
        }
    }

    pub fn store_word(self, index: usize, value: u32) {
        self.word(index).store(value.to_be(), Ordering::Release);
    }

    /// Replaces the first 8 bytes, a host-order word, and returns the old value.
    pub fn update(self, change: impl Fn(u64) -> u64) -> u64 {
        let word = self.at::<u64>(0, 8);
        if word.is_aligned() && self.backing == Backing::Host {
            // SAFETY: the word is in bounds and aligned, and stays mapped while `self` is used.
            let word = unsafe { AtomicU64::from_ptr(word) };
            let (Ok(old) | Err(old)) =
                word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| Some(change(old)));
            return old;
        }
        // An aligned iova can name an unaligned host address, or one on a GPU.
        let mut old = [0; 8];
        self.read(0, &mut old);
        self.write(0, &change(u64::from_ne_bytes(old)).to_ne_bytes());
        u64::from_ne_bytes(old)
    }
}
