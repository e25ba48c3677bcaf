//! A set of descriptors that a signal handler or a forked child may use.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Linux's default ceiling on descriptor numbers.
const LIMIT: usize = 1 << 20;

pub(crate) struct FdSet {
    words: [AtomicU64; LIMIT / 64],
}

impl FdSet {
    pub const fn new() -> Self {
        Self {
            words: [const { AtomicU64::new(0) }; LIMIT / 64],
        }
    }

    fn place(&self, fd: RawFd) -> Option<(&AtomicU64, u64)> {
        let fd = usize::try_from(fd).ok()?;
        Some((self.words.get(fd / 64)?, 1 << (fd % 64)))
    }

    pub fn insert(&self, fd: RawFd) {
        self.place(fd)
            .map(|(word, bit)| word.fetch_or(bit, Relaxed));
    }

    pub fn remove(&self, fd: RawFd) {
        self.place(fd)
            .map(|(word, bit)| word.fetch_and(!bit, Relaxed));
    }

    /// Empties the set, passing each member to `take`.
    pub fn drain(&self, mut take: impl FnMut(RawFd)) {
        for (index, word) in self
            .words
            .iter()
            .enumerate()
            .filter(|(_, word)| word.load(Relaxed) != 0)
        {
            let members = word.swap(0, Relaxed);
            (0..64)
                .filter(|bit| members >> bit & 1 != 0)
                .for_each(|bit| take((64 * index + bit) as RawFd));
        }
    }

    pub fn contains(&self, fd: RawFd) -> bool {
        self.place(fd)
            .is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
    }
}
