//! Version checks at compile and run time.

/// This header's version: major * 1000000 + minor * 1000 + patch.
pub const RINGBELL_VERSION: u32 = 1000;

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is three numbers"),
    }
}

const _: () = assert!(
    RINGBELL_VERSION
        == number(env!("CARGO_PKG_VERSION_MAJOR")) * 1_000_000
            + number(env!("CARGO_PKG_VERSION_MINOR")) * 1000
            + number(env!("CARGO_PKG_VERSION_PATCH"))
);

/// The `RINGBELL_VERSION` of the library that is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_version() -> u32 {
    RINGBELL_VERSION
}
