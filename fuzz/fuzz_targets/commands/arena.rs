//! The only memory that commands name. It ends at a guard page, so a range that runs over is refused.

use ringbell_fuzz::Input;

const LEN: usize = 1 << 18;
const PAGE: usize = 4096;
/// Regions lie in the first bytes, and rings after them.
pub const DATA: usize = 8192;

pub struct Arena {
    first: *mut u8,
    used: usize,
}

impl Arena {
    pub fn new() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: it is a new mapping, and the second call stays within it.
        let first = unsafe {
            let first = libc::mmap(std::ptr::null_mut(), LEN + PAGE, 0, flags, -1, 0);
            assert_eq!(
                libc::mprotect(first, LEN, libc::PROT_READ | libc::PROT_WRITE),
                0
            );
            first.cast()
        };
        Self { first, used: DATA }
    }

    pub fn address(&self) -> u64 {
        self.first.expose_provenance() as u64
    }

    /// Fresh memory, or now and then memory that is in use, misaligned, too short or unmapped.
    pub fn take(&mut self, input: &mut Input, len: usize) -> u64 {
        match input.below(256) {
            255 => input.pick(&[0, 64, u64::MAX - 63]),
            254 => self.address() + (LEN - input.below(256)) as u64,
            253 => self.address() + u64::from(input.any::<u16>()),
            _ => {
                let start = self.used;
                self.used = LEN.min(start + len.next_multiple_of(64));
                self.address() + start as u64
            }
        }
    }

    /// Writes what fits in the arena, and nothing otherwise.
    pub fn write(&self, address: u64, bytes: &[u8]) {
        let offset = address.wrapping_sub(self.address()) as usize;
        if offset <= LEN - bytes.len() {
            // SAFETY: the range is within the mapping, and the sim is not running.
            unsafe {
                self.first
                    .add(offset)
                    .copy_from(bytes.as_ptr(), bytes.len())
            };
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the device has been closed, so nothing uses the mapping.
        unsafe { libc::munmap(self.first.cast(), LEN + PAGE) };
    }
}
