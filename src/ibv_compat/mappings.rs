//! Finds out whether a dma-buf is mapped at the address by which the NIC knows it.

use core::ffi::c_int;
use std::format;
use std::string::String;
use std::vec::Vec;

/// Whether the `len` bytes at `address` are a writable, shared mapping of `fd` from `offset` on.
pub(super) fn maps(fd: c_int, offset: u64, address: u64, len: usize) -> bool {
    // SAFETY: the status is plain data, and the call fills it or fails.
    let (failed, file) = unsafe {
        let mut file: libc::stat = std::mem::zeroed();
        (libc::fstat(fd, &mut file) != 0, file)
    };
    let device = format!(
        "{:02x}:{:02x}",
        libc::major(file.st_dev),
        libc::minor(file.st_dev)
    );
    let covers = |line: &str| {
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let words: Vec<_> = line.split_whitespace().collect();
        let &[range, rights, start_offset, its_device, inode] = words.first_chunk()?;
        let (start, end) = range.split_once('-')?;
        let (before, left) = (
            address.checked_sub(hex(start)?)?,
            hex(end)?.checked_sub(address)?,
        );
        Some(
            (its_device, inode.parse()) == (&device, Ok(file.st_ino))
                && matches!(rights, "rw-s" | "rwxs")
                && hex(start_offset)? + before == offset
                && len as u64 <= left,
        )
    };
    let table = std::fs::read("/proc/self/maps").unwrap_or_default();
    !failed && (String::from_utf8_lossy(&table).lines()).any(|line| covers(line) == Some(true))
}
