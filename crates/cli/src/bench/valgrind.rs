//! What a program that runs under callgrind can ask of it.

use anyhow::Result;
use std::ffi::CString;

/// Callgrind's client requests, as its header numbers them.
const FIRST_REQUEST: usize = (b'C' as usize) << 24 | (b'T' as usize) << 16;
const TOGGLE_COLLECT: usize = FIRST_REQUEST + 2;
const DUMP_STATS_AT: usize = FIRST_REQUEST + 3;
const START_INSTRUMENTATION: usize = FIRST_REQUEST + 4;

/// Valgrind knows a request by four rotations that cancel out, so a CPU does nothing with it.
#[inline(always)]
fn request(code: usize, argument: usize) {
    let words = [code, argument, 0, 0, 0, 0];
    #[cfg(target_arch = "x86_64")]
    // SAFETY: valgrind reads `words` and sets the result register, and nothing else changes.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(), inout("rdx") 0usize => _, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: valgrind reads `words` and sets the result register, and nothing else changes.
    unsafe {
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") words.as_ptr(), inout("x3") 0usize => _, options(nostack),
        );
    }
}

pub fn start_instrumentation() {
    request(START_INSTRUMENTATION, 0);
}

/// Starts or stops counting.
#[inline(always)]
pub fn toggle() {
    request(TOGGLE_COLLECT, 0);
}

/// Writes out the count under `label`, and starts again from 0.
pub fn dump(label: &str) -> Result<()> {
    let label = CString::new(label)?;
    request(DUMP_STATS_AT, label.as_ptr().expose_provenance());
    Ok(())
}
