//! Which vector instructions the CPU has.

/// The instructions that a queue's bulk calls use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Simd {
    /// The code that single requests use.
    Portable,
    /// x86-64 AVX2.
    Avx2,
    /// x86-64 AVX-512, on CPUs that run it at full clock speed: Ice Lake, Zen 4 and later.
    Avx512,
    /// aarch64 NEON.
    Neon,
}

#[cfg(target_arch = "x86_64")]
cpufeatures::new!(avx2_probe, "avx2");
// VBMI is not used. It tells the CPUs that slow down for 512-bit registers from those that do not.
#[cfg(target_arch = "x86_64")]
cpufeatures::new!(avx512_probe, "avx2", "avx512f", "avx512bw", "avx512vbmi");

impl Simd {
    /// Whether this CPU has it.
    #[inline]
    pub fn is_available(self) -> bool {
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => avx2_probe::get(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => avx512_probe::get(),
            Self::Neon => cfg!(target_arch = "aarch64"),
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        }
    }

    /// The best that this CPU has.
    pub fn detect() -> Self {
        let best_first = [Self::Avx512, Self::Avx2, Self::Neon];
        (best_first.into_iter().find(|simd| simd.is_available())).unwrap_or(Self::Portable)
    }
}
