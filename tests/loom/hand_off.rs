//! A poster and a poller that share a ledger, and through it a ring that is used more than once.
//!
//! A CQE comes from the device, so it orders nothing between them. Here the poller gets each one
//! at the worst time: perhaps before the request has even been published. Neither side waits:
//! loom also tries each order in which it need not.

#[allow(dead_code)]
#[path = "../../src/queue/ledger.rs"]
mod ledger;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ledger::{Kind, Ledger, Position, SignalledFor, Wqes, in_window};
use loom::cell::UnsafeCell;

use crate::Storage;
use crate::atomic::{AtomicU64, WEAKENED, forget_words};

const ENTRIES: u32 = 2;
const REQUESTS: u32 = ENTRIES + 1;
/// The 16-bit counter wraps on the way.
const START: u32 = 0xffff;

/// The poster writes a WQE, and the poller reads it to learn the operation and the buffers.
type Ring = [UnsafeCell<u32>; ENTRIES as usize];

fn post(ledger: Ledger, ring: &Ring) {
    let mut head = Position::first(START);
    for _ in 0..REQUESTS {
        if head.entries_since(ledger.retired()) == ENTRIES {
            return;
        }
        let index = head.index();
        // SAFETY: loom fails the test before an access that races.
        ring[(index % ENTRIES) as usize].with_mut(|wqe| unsafe { wqe.write(index) });
        head = head.after(1);
        (ledger.slot(index)).record(index.into(), head, SignalledFor::Caller);
        ledger.publish(head);
    }
}

/// The id and the end of the request that a CQE names.
type Lookup = fn(Ledger, u16) -> Option<(u64, Position)>;

fn as_the_hot_loop(ledger: Ledger, counter: u16) -> Option<(u64, Position)> {
    let (published, slot) = (ledger.published(), ledger.slot(counter.into()));
    let id = slot.id.load(Relaxed);
    Some((
        id,
        slot.end_for_caller(counter, || ledger.retired(), published)?,
    ))
}

fn as_the_cold_path(ledger: Ledger, counter: u16) -> Option<(u64, Position)> {
    let index = in_window(counter, ledger.retired(), ledger.published())?;
    let sent = ledger.slot(index).sent(index);
    sent.map(|sent| (sent.id, sent.end))
}

fn poll(ledger: Ledger, ring: &Ring, look_up: Lookup) {
    for index in START..START + REQUESTS {
        let Some((id, end)) = look_up(ledger, index as u16) else {
            return;
        };
        // SAFETY: loom fails the test before an access that races.
        let wqe = ring[(index % ENTRIES) as usize].with(|wqe| unsafe { wqe.read() });
        assert_eq!((id, wqe, end.index()), (index.into(), index, index + 1));
        ledger.retire(end);
    }
}

fn hand_off(look_up: Lookup) {
    thread_local!(static FINISHED: Cell<bool> = const { Cell::new(false) });
    loom::model(move || {
        forget_words();
        let mut storage = [Storage::EMPTY; Ledger::lines(ENTRIES, false)];
        let wqes = Wqes {
            first: std::ptr::null_mut(),
            mask: ENTRIES - 1,
            stride: 4,
        };
        let start = Position::first(START);
        // SAFETY: the poller is joined before the storage goes.
        let ledger = unsafe { Ledger::create(&mut storage, Kind::Send, wqes, ENTRIES, start) };
        let (ledger, ring) = (ledger.unwrap(), Rc::<Ring>::default());
        (0..ENTRIES).for_each(|index| ledger.slot(index).id.store(0, Relaxed));
        let theirs = ring.clone();
        let poller = loom::thread::spawn(move || poll(ledger, &theirs, look_up));
        post(ledger, &ring);
        poller.join().unwrap();
        FINISHED.set(
            FINISHED.get()
                || ledger.retired() == (0..REQUESTS).fold(start, |position, _| position.after(1)),
        );
    });
    assert!(FINISHED.get(), "no execution used an entry twice");
}

#[test]
fn the_hot_loop_sees_each_request_whole_and_frees_it_only_afterwards() {
    hand_off(as_the_hot_loop);
}

#[test]
fn so_does_the_cold_path() {
    hand_off(as_the_cold_path);
}

#[test]
#[should_panic(expected = "Concurrent read and write")]
fn with_retired_relaxed_a_wqe_is_overwritten_while_it_is_read() {
    WEAKENED.set(1);
    hand_off(as_the_hot_loop);
}

#[test]
#[should_panic(expected = "Concurrent read and write")]
fn with_published_relaxed_a_wqe_is_read_while_it_is_written() {
    WEAKENED.set(2);
    hand_off(as_the_hot_loop);
}
