//! loom's `AtomicU64`, in a form that may start as zeroed memory, as a ledger's slots do.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{self, Relaxed};

// loom runs all threads of a model on the test's own.
thread_local! {
    static WORDS: RefCell<Vec<std::rc::Rc<loom::sync::atomic::AtomicU64>>> = RefCell::default();
    /// For negative controls: the word whose every access is relaxed, in order of creation from 1.
    pub static WEAKENED: Cell<usize> = const { Cell::new(0) };
}

/// Call it at the start of each execution.
pub fn forget_words() {
    WORDS.take();
}

/// Its place in `WORDS` from 1, or 0 until it is first used.
#[derive(Default)]
pub struct AtomicU64(Cell<usize>);

impl AtomicU64 {
    pub fn new(value: u64) -> Self {
        let word = loom::sync::atomic::AtomicU64::new(value).into();
        WORDS.with_borrow_mut(|words| words.push(word));
        Self(WORDS.with_borrow(Vec::len).into())
    }

    fn with<R>(
        &self,
        order: Ordering,
        access: impl FnOnce(&loom::sync::atomic::AtomicU64, Ordering) -> R,
    ) -> R {
        if self.0.get() == 0 {
            self.0.swap(&Self::new(0).0);
        }
        let word = WORDS.with_borrow(|words| words[self.0.get() - 1].clone());
        access(
            &word,
            if self.0.get() == WEAKENED.get() {
                Relaxed
            } else {
                order
            },
        )
    }

    pub fn load(&self, order: Ordering) -> u64 {
        self.with(order, |word, order| word.load(order))
    }

    pub fn store(&self, value: u64, order: Ordering) {
        self.with(order, |word, order| word.store(value, order));
    }

    /// No model makes a plain access.
    pub fn as_ptr(&self) -> *mut u64 {
        unreachable!("loom cannot follow a plain access")
    }

    pub fn fetch_add(&self, value: u64, order: Ordering) -> u64 {
        self.with(order, |word, order| word.fetch_add(value, order))
    }
}
