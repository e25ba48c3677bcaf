//! Finds what belongs to a verbs object that has no spare field, without a lock.

use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};
use std::boxed::Box;
use std::sync::Mutex;

const BUCKETS: usize = 64;

/// Nodes are reused and never freed, so a reader may pass one while it changes.
struct Node<T> {
    /// 0 while it is free.
    object: AtomicUsize,
    value: AtomicPtr<T>,
    next: *const Node<T>,
}

pub(super) struct Registry<T> {
    buckets: [AtomicPtr<Node<T>>; BUCKETS],
    writer: Mutex<()>,
}

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self {
            buckets: [const { AtomicPtr::new(null_mut()) }; BUCKETS],
            writer: Mutex::new(()),
        }
    }

    #[inline(always)]
    fn bucket(&self, object: usize) -> &AtomicPtr<Node<T>> {
        &self.buckets[object.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKETS.ilog2())]
    }

    #[inline(always)]
    fn find(&self, object: usize, wanted: usize) -> Option<&Node<T>> {
        let mut next = self.bucket(object).load(Acquire).cast_const();
        // SAFETY: each link is null or a leaked node.
        while let Some(node) = unsafe { next.as_ref() } {
            if node.object.load(Acquire) == wanted {
                return Some(node);
            }
            next = node.next;
        }
        None
    }

    /// Null if the object is not listed.
    #[inline(always)]
    pub fn get<O>(&self, object: *mut O) -> *mut T {
        let found = self.find(object.addr(), object.addr());
        found.map_or(null_mut(), |node| node.value.load(Acquire))
    }

    /// Lists the object, or with null forgets it.
    pub fn set<O>(&self, object: *mut O, value: *mut T) {
        let (object, _only_writer) = (object.addr(), super::locked(&self.writer));
        let key = if value.is_null() { 0 } else { object };
        if let Some(node) = self.find(object, object).or_else(|| self.find(object, 0)) {
            node.value.store(value, Release);
            node.object.store(key, Release);
        } else {
            let node = Node {
                object: key.into(),
                value: value.into(),
                next: self.bucket(object).load(Relaxed),
            };
            (self.bucket(object)).store(Box::into_raw(Box::new(node)), Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use core::ptr::without_provenance_mut as at;

    use super::*;

    #[test]
    fn objects_that_share_buckets_keep_their_own_values() {
        let registry = Registry::<u8>::new();
        (1..1000).for_each(|n| registry.set(at::<u8>(n * 16), at(n)));
        (1..500).for_each(|n| registry.set(at::<u8>(n * 16), null_mut()));
        (1000..1200).for_each(|n| registry.set(at::<u8>(n * 16), at(n)));
        for n in 1..1300 {
            let expected = if (500..1200).contains(&n) { n } else { 0 };
            assert_eq!(registry.get(at::<u8>(n * 16)).addr(), expected);
        }
    }
}
