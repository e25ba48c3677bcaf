//! The order of barriers and doorbell stores. The sim starts work only on a traced doorbell, and
//! judges each store as a write-combining CPU would deliver it.

#[path = "../rig/mod.rs"]
mod rig;

mod arming;
mod efa;
mod one_thread;
mod together;

use std::cell::RefCell;

use rig::{Cq, Link, Rig, Shape, ids, pattern, storage};
use ringbell::trace::{self, Event};
use ringbell::{Doorbell, Inline, PostError, RC, SendQueue, SendRing, Transfer};
use ringbell_sim::{Config, Doorbells, Profile, Register, Sim, TraceEvent};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Barrier,
    Record(u32),
    Flush,
    /// The offset within the register, and the width.
    Store(usize, usize),
}
use Step::*;

/// The width of each store of a BlueFlame copy.
const COPY_STORE: usize = if cfg!(target_arch = "aarch64") {
    64
} else {
    16
};

thread_local! {
    static TRACED: RefCell<Option<(Sim, Vec<Step>)>> = const { RefCell::new(None) };
}

fn hook(event: Event<'_>) {
    if efa::record(event) {
        return;
    }
    let (step, event) = match event {
        Event::StoreBarrier => (Barrier, TraceEvent::BarrierA),
        Event::Flush => (Flush, TraceEvent::BarrierBOrC),
        Event::Record { address, word } => {
            let store = TraceEvent::RecordStore {
                address,
                value: word,
            };
            (Record(u32::from_be(word)), store)
        }
        Event::Register { address, bytes } => {
            if bytes.len() > 8 {
                // ST4 interleaves its operands, so what was meant may not be what was stored.
                let stored = std::ptr::with_exposed_provenance::<u8>(address);
                // SAFETY: the sim's registers are ordinary memory, and a copy has one writer.
                let stored = unsafe { std::slice::from_raw_parts(stored, bytes.len()) };
                assert_eq!(stored, bytes);
            }
            let store = TraceEvent::RegisterStore { address, bytes };
            (Store(address % 512, bytes.len()), store)
        }
        _ => panic!("the sim cannot be told of {event:?}"),
    };
    TRACED.with_borrow_mut(|traced| {
        let (sim, steps) = traced.as_mut().expect("the thread follows a sim");
        sim.trace(event);
        steps.push(step);
    });
}

/// Sends this thread's events to `sim`.
fn follow(sim: &Sim) {
    trace::set_hook(hook);
    TRACED.set(Some((sim.clone(), Vec::new())));
}

/// This thread's steps since the last call.
fn steps() -> Vec<Step> {
    TRACED.with_borrow_mut(|traced| std::mem::take(&mut traced.as_mut().unwrap().1))
}

fn traced_rig(blueflame: bool) -> Rig {
    let rig = Rig::with(Config {
        doorbells: Doorbells::Traced,
        profile: Profile {
            blueflame,
            ..Profile::INFINIBAND
        },
        ..Config::default()
    });
    follow(&rig.sim);
    rig
}

fn traced_link(blueflame: bool, first_index: u32) -> Link {
    traced_rig(blueflame).link(&Shape::with(|s| {
        (s.max_inline, s.first_index) = (400, first_index)
    }))
}

/// The steps that publish up to `index` and write `bytes` to the register from `offset`.
fn doorbell(index: u32, offset: usize, bytes: usize) -> Vec<Step> {
    let stores = (0..bytes)
        .step_by(COPY_STORE)
        .map(|at| Store(offset + at, bytes.min(COPY_STORE)));
    let before = [Barrier, Record(index), Flush];
    before.into_iter().chain(stores).chain([Flush]).collect()
}

#[test]
fn a_lone_request_is_copied_whole_between_barriers_if_it_fits_a_half() {
    // The copy of the second request follows the ring's wrap.
    let (mut link, mut index) = (traced_link(true, 62), 62);
    let cases = [(8, 1), (92, 2), (93, 3), (220, 4), (221, 5), (0, 1)];
    for (nth, (len, blocks)) in cases.into_iter().enumerate() {
        let data = pattern(nth..nth + len);
        (link.a).post(|b| b.write(Inline(&data), link.remote.at(0)).signal(1).push());
        index += blocks;
        let bytes = if blocks <= 4 { blocks as usize * 64 } else { 8 };
        assert_eq!(steps(), doorbell(index, nth % 2 * 256, bytes));
        assert_eq!(ids(link.a_cq.run()), [1]);
        assert_eq!(link.remote.read(0, len), data);
    }
}

#[test]
fn a_batch_rings_once_with_eight_bytes_and_an_empty_one_not_at_all() {
    let mut link = traced_link(true, 0);
    link.a.post(|_| Ok(()));
    drop(link.a.sq.batch());
    assert_eq!(steps(), []);
    (link.a).post(|b| (0..3).try_for_each(|id| b.nop().signal(id).push()));
    assert_eq!(steps(), doorbell(3, 0, 8));
    assert_eq!(ids(link.a_cq.run()), [0, 1, 2]);
}

#[test]
fn bulk_calls_and_drains_ring_like_any_request() {
    let mut link = traced_link(true, 0);
    let (local, remote) = (&link.local.region, link.remote.region.remote());
    let page = Transfer {
        len: 8,
        ..Transfer::default()
    };
    (link.a).post(|b| b.write_bulk(local, &remote, &[page], 0).map(drop));
    assert_eq!(steps(), doorbell(1, 0, 64));
    (link.a).post(|b| b.write_bulk(local, &remote, &[page; 9], 1).map(drop));
    assert_eq!(steps(), doorbell(10, 256, 8));
    link.a.post(|b| b.nop().push());
    assert_eq!(ids(link.a_cq.drain(&mut link.a.sq)), [0, 9]);
    assert_eq!(
        steps(),
        [doorbell(11, 0, 64), doorbell(12, 256, 64)].concat()
    );
}

#[test]
fn without_blueflame_every_doorbell_is_eight_bytes_at_one_offset() {
    let mut link = traced_link(false, 0);
    assert!(!link.a.sq.doorbell().has_blueflame());
    for index in 1..=3 {
        link.a.post(|b| b.nop().signal(1).push());
        assert_eq!(steps(), doorbell(index, 0, 8));
        assert_eq!(ids(link.a_cq.run()), [1]);
    }
}

#[test]
fn receives_are_published_by_a_barrier_and_a_record_alone() {
    let mut link = traced_link(true, 0);
    let mut srq = link.rig.srq(&Shape::DEFAULT, false);
    link.b.receive(link.remote.slice(0, 8), 1);
    srq.queue.batch().push(link.remote.slice(0, 8), 1).unwrap();
    assert_eq!(steps(), [Barrier, Record(1), Barrier, Record(1)]);
}

#[test]
fn an_error_exit_rings_for_the_work_before_it() {
    let mut link = traced_link(true, 0);
    let mut defer_three = || {
        let mut batch = link.a.sq.batch();
        (0..3).try_for_each(|id| {
            batch
                .write(Inline(&[1; 99]), link.remote.at(0))
                .signal(id)
                .push()
        })?;
        batch.send(Inline(&[1; 401])).push()
    };
    assert_eq!(defer_three(), Err(PostError::TooMuchInline));
    assert_eq!(steps(), doorbell(9, 0, 8));
    assert_eq!(ids(link.a_cq.run()), [0, 1, 2]);
}

/// A QP on `register`, connected to itself.
fn queue_on<D: std::borrow::Borrow<Doorbell>>(
    rig: &Rig,
    cq: &mut Cq,
    register: Register,
    doorbell: D,
) -> SendQueue<'static, RC, D> {
    let shape = Shape::with(|s| s.register = Some(register));
    let raw = rig.raw_qp::<RC>(cq, &shape, None);
    rig.sim.connect(raw.qpn, raw.qpn).unwrap();
    let (ring, storage) = (rig.send_ring(&raw, &shape), storage(SendRing::lines(64)));
    // SAFETY: the ring is the sim's and new, and the doorbell is of its register.
    unsafe { cq.queue.attach_send(&ring, doorbell, storage) }.unwrap()
}

#[test]
fn qps_that_share_a_blueflame_register_take_its_halves_in_turn() {
    let rig = traced_rig(true);
    let (mut cq, register) = (
        rig.cq(&Shape::DEFAULT),
        rig.sim.alloc_register(true).unwrap(),
    );
    let shared = rig.doorbell(register);
    let [mut a, mut b] = [(); 2].map(|()| queue_on(&rig, &mut cq, register, &shared));
    for index in 1..=3 {
        let (mut first, mut second) = (a.batch(), b.batch());
        first.nop().signal(1).push().unwrap();
        second.nop().signal(1).push().unwrap();
        second.ring();
        first.ring();
        assert_eq!(
            steps(),
            [doorbell(index, 0, 64), doorbell(index, 256, 64)].concat()
        );
        assert_eq!(ids(cq.run()), [1, 1]);
    }
}

#[test]
fn threads_share_a_blueflame_register_through_plain_doorbells() {
    let rig = traced_rig(true);
    let (mut cq, register) = (
        rig.cq(&Shape::DEFAULT),
        rig.sim.alloc_register(true).unwrap(),
    );
    std::thread::scope(|threads| {
        for _ in 0..2 {
            let address = std::ptr::with_exposed_provenance_mut(register.address);
            // SAFETY: the sim keeps the register mapped, and nothing copies requests to it.
            let plain = unsafe { Doorbell::plain(address) }.unwrap();
            let (mut queue, sim) = (queue_on(&rig, &mut cq, register, plain), &rig.sim);
            threads.spawn(move || {
                follow(sim);
                for index in 1..=64 {
                    queue.batch().nop().signal(1).push().unwrap();
                    assert_eq!(steps(), doorbell(index, 0, 8));
                }
            });
        }
    });
    assert_eq!(ids(cq.run()), [1; 128]);
}
