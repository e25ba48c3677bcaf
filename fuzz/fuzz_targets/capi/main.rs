//! The C ABI, called from C: see `calls.c`.
#![no_main]

extern crate ringbell;

unsafe extern "C" {
    fn play(data: *const u8, len: usize);
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // SAFETY: `play` only reads the bytes, and uses them only until it returns.
    unsafe { play(data.as_ptr(), data.len()) }
});
