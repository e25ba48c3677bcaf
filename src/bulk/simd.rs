//! Choosing vector code at run time.

use core::borrow::Borrow;

use crate::arch::simd::Simd;
use crate::bulk::vector::Job;
use crate::queue::doorbell::Doorbell;
use crate::queue::send::queue::SendQueue;
use crate::queue::transport::Transport;

impl<T: Transport, D: Borrow<Doorbell>> SendQueue<'_, T, D> {
    /// Makes bulk calls use other instructions, and says whether this CPU has them. They write the
    /// same bytes with each.
    #[must_use = "nothing changes if the CPU lacks them"]
    pub fn set_simd(&mut self, simd: Simd) -> bool {
        if simd.is_available() {
            self.poster.simd = simd;
        }
        self.poster.simd == simd
    }

    /// The instructions that bulk calls use: the best that this CPU has, chosen at attach.
    pub fn simd(&self) -> Simd {
        self.poster.simd
    }
}

impl Simd {
    /// Runs `job`, compiled for these instructions. With none, it is not run.
    ///
    /// # Safety
    /// They are [available](Self::is_available), and the job's own conditions are met.
    #[inline(always)]
    pub(crate) unsafe fn run(self, job: impl Job) -> u32 {
        // SAFETY: the CPU has the instructions of the arm that is taken, and the job's conditions hold.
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

/// The largest of each of two arrays of one length, or 0.
#[inline(always)]
pub(crate) fn largest(arrays: [&[u32]; 2]) -> [u32; 2] {
    let [first, second] = arrays;
    #[cfg(target_arch = "x86_64")]
    if first.len() >= 8 && first.len() == second.len() && Simd::Avx2.is_available() {
        // SAFETY: the CPU has AVX2, and both arrays have that many elements, at least 8.
        return unsafe { super::avx2::largest(first.as_ptr(), second.as_ptr(), first.len()) };
    }
    #[inline(never)]
    fn portable(array: &[u32]) -> u32 {
        array.iter().fold(0, |largest, &next| next.max(largest))
    }
    [portable(first), portable(second)]
}
