//! Each reason for which a queue or a region is not attached.

use std::fmt::Debug;
use std::ptr::null_mut;

use ringbell::{
    Access, AttachError, CompletionQueue, CompletionRing, Doorbell, RC, ReceiveRing, Region,
    RegionTable, Registration, SendRing, SharedReceiveQueue, SharedReceiveRing, Storage, UD,
};

use crate::rig::{Cqe, Rig, Shape, ids, link, ring_bytes, snapshot, storage};

/// A mistake in a description, and words of the rule that it breaks.
type Mistake<T> = (fn(&mut T), &'static str);

#[track_caller]
fn assert_rules<D: Copy, T: Debug>(
    good: D,
    mistakes: &[Mistake<D>],
    mut attach: impl FnMut(&D) -> Result<T, AttachError>,
) {
    for (mistake, words) in mistakes {
        let mut description = good;
        mistake(&mut description);
        let error = attach(&description).expect_err(words);
        let named = matches!(error, AttachError::Geometry(_)) && error.to_string().contains(words);
        assert!(named, "expected `{words}`, found `{error}`");
    }
}

fn attach_cq(
    rig: &Rig,
    ring: &CompletionRing,
    lines: usize,
) -> Result<CompletionQueue<'static>, AttachError> {
    // SAFETY: the ring is the sim's, or breaks a rule that is checked before it is touched.
    unsafe { CompletionQueue::attach(ring, rig.table, storage(lines)) }
}

fn attach_srq(
    ring: &SharedReceiveRing,
    lines: usize,
) -> Result<SharedReceiveQueue<'static>, AttachError> {
    // SAFETY: the ring is the sim's, or breaks a rule that is checked before it is touched.
    unsafe { SharedReceiveQueue::attach(ring, storage(lines)) }
}

#[test]
fn a_bad_send_or_receive_ring_is_refused_by_its_rule_and_changes_nothing() {
    let (rig, shape) = (Rig::new(), Shape::DEFAULT);
    let mut cq = rig.cq(&shape);
    let raw = rig.raw_qp::<UD>(&cq, &shape, None);
    let (sends, receives) = (rig.send_ring(&raw, &shape), rig.receive_ring(&raw, &shape));
    let before = (snapshot(&raw), cq.queue.unreserved());

    let mistakes: &[Mistake<SendRing>] = &[
        (|r| r.qp_number = 1 << 24, "24 bits"),
        (|r| r.buffer = null_mut(), "non-null"),
        (|r| r.buffer = r.buffer.wrapping_add(16), "64 bytes"),
        (|r| r.blocks = 0, "power of two"),
        (|r| r.blocks = 48, "power of two"),
        (|r| r.blocks = 1 << 16, "at most 32768"),
        (|r| r.depth = 0, "depth"),
        (|r| r.depth = 65, "depth"),
        (|r| r.record = null_mut(), "record"),
        (|r| r.record = r.record.wrapping_byte_add(2), "record"),
        (|r| r.max_slices = 0, "one slice"),
        (|r| r.mtu = 0, "MTU"),
        (|r| (r.blocks, r.depth) = (4, 4), "largest request"),
    ];
    assert_rules(sends, mistakes, |r| rig.attach_send::<UD>(&mut cq, &raw, r));
    let mistakes: &[Mistake<ReceiveRing>] = &[
        (|r| r.qp_number = 1 << 24, "24 bits"),
        (|r| r.buffer = null_mut(), "non-null"),
        (|r| r.buffer = r.buffer.wrapping_add(8), "16 bytes"),
        (|r| r.entries = 0, "power of two"),
        (|r| r.depth = 65, "depth"),
        (|r| r.entry_bytes = 8, "receive entry must"),
        (|r| r.entry_bytes = 48, "receive entry must"),
        (|r| r.entry_bytes = 1024, "receive entry must"),
        (|r| r.record = null_mut(), "record"),
    ];
    assert_rules(receives, mistakes, |r| rig.attach_receive(&mut cq, r));

    assert_eq!((snapshot(&raw), cq.queue.unreserved()), before);
    rig.attach_send::<UD>(&mut cq, &raw, &sends).unwrap();
    rig.attach_receive(&mut cq, &receives).unwrap();
}

#[test]
fn a_bad_completion_or_shared_ring_is_refused_by_its_rule_and_changes_nothing() {
    let rig = Rig::new();
    let (cq, completions) = rig.raw_cq(&Shape::DEFAULT);
    let (srq, shared) = rig.raw_srq(&Shape::DEFAULT);
    let before = [cq.ring, srq.ring].map(ring_bytes);

    let mistakes: &[Mistake<CompletionRing>] = &[
        (|r| r.buffer = null_mut(), "non-null"),
        (|r| r.buffer = r.buffer.wrapping_add(32), "64 bytes"),
        (|r| r.entries = 1, "power of two"),
        (|r| r.entries = 1000, "power of two"),
        (|r| r.entries = 1 << 24, "power of two"),
        (|r| r.entry_bytes = 32, "64 or 128"),
        (|r| r.record = null_mut(), "record"),
    ];
    assert_rules(completions, mistakes, |r| attach_cq(&rig, r, 2));
    let mistakes: &[Mistake<SharedReceiveRing>] = &[
        (|r| r.buffer = null_mut(), "non-null"),
        (|r| r.entries = 100, "power of two"),
        (|r| r.entry_bytes = 16, "at least 32"),
        (|r| r.depth = 64, "less than"),
        (|r| r.record = null_mut(), "record"),
    ];
    assert_rules(shared, mistakes, |r| attach_srq(r, 64));
    assert_eq!([cq.ring, srq.ring].map(ring_bytes), before);
}

#[test]
fn a_bad_doorbell_or_region_is_refused_by_its_rule() {
    let rig = Rig::new();
    let memory = rig.sim.host_memory(4096).unwrap();
    let mistakes: &[Mistake<(*mut u8, usize)>] = &[
        (|r| r.1 = 100, "BlueFlame half"),
        (|r| r.0 = null_mut(), "non-null"),
        (|r| r.0 = r.0.wrapping_add(256), "two halves"),
        (|r| *r = (r.0.wrapping_add(4), 0), "8 bytes"),
    ];
    // SAFETY: no doorbell comes of these.
    let doorbell = |&(at, half): &(*mut u8, usize)| unsafe { Doorbell::blueflame(at, half) };
    assert_rules((memory.as_ptr(), 256), mistakes, doorbell);

    let mistakes: &[Mistake<(Registration, *mut u8)>] = &[
        (|r| r.0.address = u64::MAX - 100, "address space"),
        (|r| (r.0.address, r.0.len) = (0, 1 << 63), "address space"),
        (|r| r.1 = null_mut(), "non-null"),
    ];
    let good = (rig.register(&memory, Access::all()), memory.as_ptr());
    // SAFETY: no region comes of these.
    assert_rules(good, mistakes, |r| unsafe {
        Region::host(rig.table, r.0, r.1)
    });
}

#[test]
fn a_queue_that_has_been_used_is_refused() {
    let (mut link, shape) = (link(), Shape::DEFAULT);
    link.a.receive(link.local.slice(0, 8), 0);
    link.a.post(|b| b.nop().push());
    let (rig, raw, used) = (&link.rig, &link.a.raw, Some(AttachError::AlreadyUsed));
    let sends = rig.attach_send::<RC>(&mut link.b_cq, raw, &rig.send_ring(raw, &shape));
    let receives = rig.attach_receive(&mut link.b_cq, &rig.receive_ring(raw, &shape));
    assert_eq!((sends.err(), receives.err()), (used, used));

    let (_, ring) = rig.raw_srq(&shape);
    let mut first = attach_srq(&ring, 64).unwrap();
    first.batch().push(link.local.slice(0, 8), 0).unwrap();
    assert_eq!(attach_srq(&ring, 64).err(), used);

    let (written, ring) = rig.raw_cq(&shape);
    let entry = Cqe::new(Cqe::SENT, 1, 0);
    rig.sim.inject_cqe(written.cqn, &entry.0).unwrap();
    let before = ring_bytes(written.ring);
    assert_eq!(attach_cq(rig, &ring, 2).err(), used);
    assert_eq!(ring_bytes(written.ring), before);

    let (_, mut polled) = rig.raw_cq(&Shape::with(|s| s.first_index = 5));
    polled.first_index = 0;
    assert_eq!(attach_cq(rig, &polled, 2).err(), used);
}

#[test]
fn storage_one_line_short_is_refused_with_the_size_needed() {
    let (rig, shape) = (Rig::new(), Shape::DEFAULT);
    let mut cq = rig.cq(&shape);
    let raw = rig.raw_qp::<RC>(&cq, &shape, None);
    let check = |needed: usize, attach: &mut dyn FnMut(usize) -> Option<AttachError>| {
        let given = needed - 1;
        let refusal = AttachError::StorageTooSmall { needed, given };
        assert_eq!((attach(given), attach(needed)), (Some(refusal), None));
    };
    check(SendRing::lines(64), &mut |lines| {
        let (ring, doorbell) = (rig.send_ring(&raw, &shape), rig.doorbell(raw.register));
        // SAFETY: the ring is the sim's, and is attached once.
        unsafe { (cq.queue).attach_send::<RC, _>(&ring, doorbell, storage(lines)) }.err()
    });
    check(ReceiveRing::lines(64), &mut |lines| {
        let ring = rig.receive_ring(&raw, &shape);
        // SAFETY: the ring is the sim's, and is attached once.
        unsafe { cq.queue.attach_receive(&ring, storage(lines)) }.err()
    });
    let (shared, completions) = (rig.raw_srq(&shape).1, rig.raw_cq(&shape).1);
    check(SharedReceiveRing::lines(64), &mut |lines| {
        attach_srq(&shared, lines).err()
    });
    check(CompletionRing::lines(1), &mut |lines| {
        attach_cq(&rig, &completions, lines).err()
    });
    check(CompletionRing::lines(1), &mut |lines| {
        cq.queue.relocate(storage(lines)).err()
    });
}

#[test]
fn a_cq_takes_each_qp_once_and_no_more_than_its_storage_holds() {
    let (rig, shape) = (Rig::new(), Shape::with(|s| s.qps = 2));
    let mut cq = rig.cq(&shape);
    let [first, _second] = [(); 2].map(|()| rig.loopback(&mut cq, &shape));
    let third = rig.raw_qp::<RC>(&cq, &shape, None);
    let free = cq.queue.unreserved();
    for (raw, refusal) in [
        (&first.raw, AttachError::DuplicateQueue(first.number())),
        (&third, AttachError::TooManyQueues),
    ] {
        let sends = rig.attach_send::<RC>(&mut cq, raw, &rig.send_ring(raw, &shape));
        let receives = rig.attach_receive(&mut cq, &rig.receive_ring(raw, &shape));
        assert_eq!([sends.err(), receives.err()], [Some(refusal); 2]);
        assert_eq!(cq.queue.unreserved(), free);
    }
    let larger = storage(CompletionRing::lines(3));
    cq.queue.relocate(larger).unwrap();
    let ring = rig.send_ring(&third, &shape);
    rig.attach_send::<RC>(&mut cq, &third, &ring).unwrap();
}

#[test]
fn a_full_region_table_takes_another_once_one_is_dropped() {
    let rig = Rig::new();
    let memory = rig.sim.host_memory(64).unwrap();
    let mut line = [Storage::EMPTY];
    let table = RegionTable::new(&mut line);
    // SAFETY: the sim registers the memory, which outlives the regions.
    let wrap = || unsafe {
        Region::host(
            &table,
            rig.register(&memory, Access::all()),
            memory.as_ptr(),
        )
    };
    let [first, _second] = [wrap().unwrap(), wrap().unwrap()];
    assert_eq!(wrap().unwrap_err(), AttachError::TooManyRegions);
    drop(first);
    wrap().unwrap();
}

#[test]
fn a_queue_is_not_detached_or_reset_by_a_cq_that_it_is_not_attached_to() {
    let mut link = link();
    link.a.post(|b| b.nop().signal(1).push());
    let (number, stranger) = (link.a.number(), &mut link.b_cq.queue);
    let never = |outcome| panic!("{outcome:?}");
    let mut sq = stranger.detach_send(link.a.sq, never).unwrap_err();
    let mut rq = stranger.detach_receive(link.a.rq, never).unwrap_err();
    let refusals = [
        // SAFETY: it is refused before it relies on the QP's state.
        unsafe { stranger.reset_send(&mut sq, never) },
        // SAFETY: it too is refused before it relies on the QP's state.
        unsafe { stranger.reset_receive(&mut rq, never) },
        stranger.detach_shared(number, never),
        link.a_cq.queue.detach_shared(number, never),
    ];
    assert_eq!(refusals, [Err(AttachError::NotAttached); 4]);
    assert_eq!(ids(link.a_cq.run()), [1]);
}

#[test]
fn a_shared_queue_for_one_cq_moves_to_another_only_when_the_first_lets_go() {
    let mut link = link();
    let srq = link.rig.srq(&Shape::DEFAULT, false);
    let [first, second] = [&link.a_cq, &link.b_cq]
        .map(|cq| link.rig.raw_qp::<RC>(cq, &Shape::DEFAULT, Some(&srq)).qpn);
    // SAFETY: both QPs were created on that queue.
    let attach =
        |cq: &mut CompletionQueue<'static>, qp| unsafe { cq.attach_shared(qp, &srq.queue) };
    let free = link.b_cq.queue.unreserved();
    attach(&mut link.a_cq.queue, first).unwrap();
    let refusal = attach(&mut link.b_cq.queue, second);
    assert_eq!(refusal, Err(AttachError::SharedQueueTaken));
    assert_eq!(link.b_cq.queue.unreserved(), free);

    link.a_cq.queue.detach_shared(first, |_| ()).unwrap();
    attach(&mut link.b_cq.queue, second).unwrap();
    assert_eq!(link.b_cq.queue.unreserved(), free - 63);
}

#[test]
fn a_send_queue_reports_the_limits_that_it_was_given() {
    for windows in [false, true] {
        let link = crate::rig::Link::<RC>::new(Shape::with(|s| {
            (s.depth, s.max_slices, s.max_inline, s.windows) = (9, 5, 60, windows)
        }));
        let sq = &link.a.sq;
        assert_eq!(
            (
                sq.depth(),
                sq.max_slices(),
                sq.max_inline(),
                sq.binds_windows()
            ),
            (9, 5, 60, windows)
        );
    }
}
