//! The device's access to the driver's memory. Every raw read and write of the engine is here.

use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering, fence};

/// A range of memory that the device may touch. Offsets are checked against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dma {
    address: usize,
    len: usize,
}

impl Dma {
    pub const EMPTY: Self = Self {
        address: 64,
        len: 0,
    };

    /// # Safety
    /// The range stays mapped, with the rights that its use needs, for as long as this value or a
    /// part of it is used, and no Rust reference covers bytes while the device changes them.
    pub unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len }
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
        }
    }

    fn at<T>(self, offset: usize, len: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.part(offset, len).address)
    }

    pub fn read(self, offset: usize, into: &mut [u8]) {
        // SAFETY: `at` checked the bounds, and `new`'s caller vouched for the range.
        unsafe { ptr::copy(self.at(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }

    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: as in `read`; the copy initialises the reserved bytes that the length takes in.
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
        // SAFETY: as in `read`.
        unsafe { ptr::copy(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    /// Writes `bytes` so that their end appears last, since programs poll on it.
    pub fn write_in_order(self, offset: usize, bytes: &[u8]) {
        let (body, tail) = bytes.split_at(bytes.len().saturating_sub(8));
        self.write(offset, body);
        fence(Ordering::Release);
        let offset = offset + body.len();
        match <[u8; 8]>::try_from(tail) {
            // SAFETY: as in `read`. One store, so that a polled word never tears.
            Ok(word) => unsafe {
                self.at::<u64>(offset, 8)
                    .write_unaligned(u64::from_ne_bytes(word))
            },
            Err(_) => self.write(offset, tail),
        }
    }

    /// Stores one byte after everything written before it.
    pub fn release_byte(self, offset: usize, byte: u8) {
        // SAFETY: as in `read`; a byte is always aligned.
        unsafe { AtomicU8::from_ptr(self.at(offset, 1)) }.store(byte, Ordering::Release);
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        let word = self.at::<u32>(4 * index, 4);
        assert!(word.is_aligned(), "a doorbell record is misaligned");
        // SAFETY: as in `read`, and the alignment was just checked.
        unsafe { AtomicU32::from_ptr(word) }
    }

    /// Reads a big-endian word of a doorbell record, before anything that it publishes.
    pub fn load_word(self, index: usize) -> u32 {
        u32::from_be(self.word(index).load(Ordering::Acquire))
    }

    pub fn store_word(self, index: usize, value: u32) {
        self.word(index).store(value.to_be(), Ordering::Release);
    }

    /// Replaces the first 8 bytes, a host-order word, and returns the old value.
    pub fn update(self, change: impl Fn(u64) -> u64) -> u64 {
        let word = self.at::<u64>(0, 8);
        if word.is_aligned() {
            // SAFETY: as in `read`, and the word is aligned.
            let word = unsafe { AtomicU64::from_ptr(word) };
            let (Ok(old) | Err(old)) =
                word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| Some(change(old)));
            return old;
        }
        // An aligned iova can name an unaligned host address.
        let mut old = [0; 8];
        self.read(0, &mut old);
        self.write(0, &change(u64::from_ne_bytes(old)).to_ne_bytes());
        u64::from_ne_bytes(old)
    }
}
