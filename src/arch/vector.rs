//! What bulk calls ask of vector code, and the choice of that code at run time.

use super::Segment;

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

    /// Runs `job`, compiled for these instructions. With none, it is not run.
    ///
    /// # Safety
    /// They are [available](Self::is_available), and the job's own conditions are met.
    #[inline(always)]
    pub(crate) unsafe fn run(self, job: impl Job) -> u32 {
        // SAFETY: passed on to the caller.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Avx2 => super::avx2::run(job),
                #[cfg(target_arch = "x86_64")]
                Self::Avx512 => super::avx512::run(job),
                #[cfg(target_arch = "aarch64")]
                Self::Neon => job.run::<super::neon::Neon>(),
                _ => 0,
            }
        }
    }
}

/// A loop around [`Vectors`]. It is inlined together with them, so operands stay in registers.
pub(crate) trait Job {
    /// Returns how many requests it wrote.
    ///
    /// # Safety
    /// The CPU has `V`'s instructions.
    unsafe fn run<V: Vectors>(self) -> u32;
}

/// Vector code writes this many requests at a time.
pub(crate) const GROUP: usize = 4;

/// Consecutive one-block WRITEs or READs. Each pair is the local value, then the remote one.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    /// How many [groups](GROUP) there are, at least 1.
    pub groups: usize,
    /// The first block to write.
    pub blocks: *mut Segment,
    /// The first {id, end position} slot to write.
    pub slots: *mut Segment,
    /// The first control segment and slot, and what each later one adds.
    pub control: Segment,
    pub control_step: [u64; 2],
    pub slot: [u64; 2],
    pub slot_step: [u64; 2],
    /// The addresses that offsets count from.
    pub bases: [u64; 2],
    pub keys: [u32; 2],
}

/// Regions are taken to end here at the latest, so that no sum of checked fields wraps.
pub(crate) const LARGEST_LIMIT: u64 = (1 << 62) - 1;

/// The encoders of one instruction set. Each writes the first three segments of a run's blocks, and
/// its slots, with the bytes that single requests would have. The NIC ignores the fourth segment.
///
/// # Safety
/// For each call: the CPU has the instructions, the run's blocks and slots are free and do not wrap,
/// and each array has an element for each request.
pub(crate) trait Vectors {
    /// A transfer is a local offset, a remote offset and a length. Says whether each ends within
    /// `limits`, which are at most [`LARGEST_LIMIT`], and has from 1 to `max_len` bytes, which is a
    /// power of two below 2^32.
    unsafe fn transfers(
        run: Run,
        transfers: *const [u64; 3],
        limits: [u64; 2],
        max_len: u64,
    ) -> bool;

    /// A page's offset is its index times the stride. Nothing is checked.
    unsafe fn pages(run: Run, indices: [*const u32; 2], strides: [u32; 2], len: u32);
}

/// The largest of each of two arrays of one length, or 0.
#[inline(always)]
pub(crate) fn largest(arrays: [&[u32]; 2]) -> [u32; 2] {
    let [first, second] = arrays;
    #[cfg(target_arch = "x86_64")]
    if first.len() >= 8 && first.len() == second.len() && avx2_probe::get() {
        // SAFETY: the CPU has AVX2, and both arrays have that many elements, at least 8.
        return unsafe { super::avx2::largest(first.as_ptr(), second.as_ptr(), first.len()) };
    }
    #[inline(never)]
    fn portable(array: &[u32]) -> u32 {
        array.iter().fold(0, |largest, &next| next.max(largest))
    }
    [portable(first), portable(second)]
}
