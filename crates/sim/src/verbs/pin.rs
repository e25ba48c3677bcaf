//! Takes hold of a program's memory, as far as user space can.

use crate::engine::Dma;
use crate::error::{Error, Result, require};
use crate::mapping::page_size;
use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use std::ptr;

/// The pages that hold `len` bytes at `address`: their start and their size.
pub(super) fn pages(address: u64, len: u64) -> Result<(usize, usize)> {
    let page = page_size() as u64;
    let end = address
        .checked_add(len)
        .and_then(|end| end.checked_next_multiple_of(page));
    let end =
        end.ok_or_else(|| Error::invalid(format!("{len} bytes at {address:#x} wrap around")))?;
    let start = address - address % page;
    Ok((start as usize, (end - start) as usize))
}

/// Faults the range in and checks its rights, as the kernel does when it pins memory.
pub(super) fn pin(address: u64, len: u64, writable: bool) -> Result<Dma> {
    if len == 0 {
        return Ok(Dma::EMPTY);
    }
    let (start, size) = pages(address, len)?;
    let start = ptr::with_exposed_provenance_mut(start);
    let advice = if writable {
        Advice::LinuxPopulateWrite
    } else {
        Advice::LinuxPopulateRead
    };
    // SAFETY: none of these calls changes the contents of memory.
    let usable = unsafe {
        // Before Linux 5.14 the advice is unknown, and only the range's existence can be checked.
        match madvise(start, 0, advice) {
            Ok(()) => madvise(start, size, advice),
            Err(_) => msync(start, size, MsyncFlags::ASYNC),
        }
    };
    if usable.is_err() {
        let right = if writable { "writable" } else { "readable" };
        return Err(Error::new(
            libc::EFAULT,
            format!("the {len} bytes at {address:#x} are not all mapped and {right}"),
        ));
    }
    // SAFETY: the range is usable now, and the program keeps it so while the device may use it.
    Ok(unsafe { Dma::new(address as usize, len as usize) })
}

/// A doorbell record of `words` words.
pub(super) fn record(address: u64, words: u64) -> Result<Dma> {
    require!(
        address.is_multiple_of(4),
        "the doorbell record at {address:#x} is misaligned"
    );
    pin(address, 4 * words, true)
}
