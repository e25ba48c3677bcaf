//! The hand-overs of owned buffers: back to their pool, and through a send queue's backlog.
//!
//! A cell stands for each buffer's bytes, so loom fails a test in which two owners could overlap.

#[allow(dead_code)]
#[path = "../../src/verbs/owned/backlog.rs"]
mod backlog;
#[path = "../../src/verbs/owned/free_list.rs"]
mod free_list;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};

use backlog::Backlog;
use free_list::{FreeList, Link};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use loom::thread::{spawn, yield_now};

fn model(run: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(run);
}

fn touch(bytes: &UnsafeCell<u32>) {
    // SAFETY: loom fails the test before an access that races.
    bytes.with_mut(|count| unsafe { *count += 1 });
}

struct Home {
    list: FreeList,
    links: [Link; 2],
    bytes: [UnsafeCell<u32>; 2],
    frees: std::cell::Cell<u32>,
}

impl Home {
    fn new() -> Rc<Self> {
        Rc::new(Self {
            list: FreeList::new(2),
            links: [Link::new(), Link::new()],
            bytes: Default::default(),
            frees: 0.into(),
        })
    }

    fn free_if(&self, is_last: bool) {
        if is_last {
            self.bytes.iter().for_each(touch);
            self.frees.set(self.frees.get() + 1);
        }
    }

    fn use_and_drop(&self, nth: usize) {
        touch(&self.bytes[nth]);
        // SAFETY: the link is that buffer's, which this thread has.
        self.free_if(unsafe { self.list.push((&raw const self.links[nth]).cast_mut()) });
    }
}

#[test]
fn buffers_come_home_from_two_threads_and_the_last_keeper_frees_the_pool() {
    model(|| {
        let home = Home::new();
        let holders = [0, 1].map(|nth| {
            let home = home.clone();
            spawn(move || home.use_and_drop(nth))
        });
        let mut kept = home.list.take_all();
        if let Some(nth) = (home.links.iter()).position(|link| std::ptr::eq(link, kept)) {
            kept = home.links[nth].next();
            home.use_and_drop(nth);
        }
        // SAFETY: it is closed once, with what is left of the list that was taken.
        home.free_if(unsafe { home.list.close(kept) });
        holders.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(home.frees.get(), 1);
    });
}

/// Requests 1 and 3 are unsignalled, in a circle of two records. `published` stands for the ledger's.
#[test]
fn a_backlog_gives_each_buffer_back_once_while_its_records_are_reused() {
    model(|| {
        let (backlog, first) = Backlog::new(2);
        let bytes = Rc::new(<[UnsafeCell<u32>; 5]>::default());
        let (published, places) = (Rc::new(AtomicU64::new(0)), Rc::new(RefCell::new(vec![])));
        let poster = spawn({
            let (bytes, published, places) = (bytes.clone(), published.clone(), places.clone());
            move || {
                let mut place = first;
                for id in 1..=4 {
                    touch(&bytes[id as usize]);
                    while !place.is_free() {
                        yield_now();
                    }
                    let next = place.fill(id, id * 64);
                    places.borrow_mut().push(place);
                    published.store(id, Release);
                    place = next;
                }
            }
        });
        let mut returned = Vec::new();
        let mut take = |ticket: u64| {
            if ticket != 0 {
                touch(&bytes[ticket as usize / 64]);
                returned.push(ticket / 64);
            }
        };
        for id in [2, 4] {
            while published.load(Acquire) < id {
                yield_now();
            }
            let place = places.borrow()[id as usize - 1];
            // SAFETY: the record is filled, and this is the only poller.
            let entry = unsafe { Backlog::settle(place, &mut take) };
            assert_eq!(entry.id, id);
            take(entry.buffer);
        }
        poster.join().unwrap();
        backlog.clear(&mut take);
        assert_eq!(returned, [1, 2, 3, 4]);
    });
}

/// Any thread may sweep a dropped QP's backlog, which frees it if it is empty.
#[test]
fn a_backlog_is_empty_only_once_the_poller_is_done_with_it() {
    model(|| {
        let (backlog, first) = Backlog::new(2);
        let second = first.fill(1, 64);
        second.fill(2, 128);
        let memory = Rc::new(UnsafeCell::new(0));
        let poller = spawn({
            let memory = memory.clone();
            // SAFETY: the record is filled, and this is the only poller.
            move || unsafe { Backlog::settle(second, |_| touch(&memory)) }.id
        });
        while !backlog.is_empty() {
            yield_now();
        }
        touch(&memory);
        assert_eq!(poller.join().unwrap(), 2);
    });
}
