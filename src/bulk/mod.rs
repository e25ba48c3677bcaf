//! Many requests in one call. Each module adds its methods to the core's types.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod datagrams;
mod immediates;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod pages;
mod receives;
pub(crate) mod ring_all;
mod simd;
mod transfers;
mod vector;
pub(crate) mod writer;
