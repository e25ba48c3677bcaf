//! Work that names a dropped QP or a released region changes no memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ringbell::verbs::{CompletionQueue, QueuePair, RemoteAddress, SharedOptions};
use ringbell::{Access, CompletionError, Inline, Outcome, PostError, RC, Status, Wake, WindowType};
use ringbell_sim::Profile;

use crate::{Rig, assert_says, connect, contents};

const REUSED: [u8; 10] = *b"new reply!";

fn looped(rig: &Rig, cq: &mut CompletionQueue) -> QueuePair {
    let mut qp = rig.device.queue_pair::<RC>().create_sender(cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    qp
}

/// How a WRITE to `target` ends, on a connection of its own.
fn write_to(rig: &Rig, target: RemoteAddress) -> Result<(), Status> {
    let mut cq = rig.device.completion_queue(512).unwrap();
    let [mut qp, mut peer] = [0; 2].map(|_| {
        rig.device
            .queue_pair::<RC>()
            .create_sender(&mut cq)
            .unwrap()
    });
    connect(&mut qp, &mut peer);
    (qp.batch()
        .write(Inline(b"old peer"), target)
        .signal(0)
        .push())
    .unwrap();
    rig.nic.sim().run();
    rig.nic.sim().take_violations();
    match cq.poll_one().unwrap() {
        Ok(_) => Ok(()),
        Err(CompletionError::Failed(failure)) => Err(failure.status),
        Err(other) => panic!("{other}"),
    }
}

fn reaped(cq: &mut CompletionQueue) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    cq.reap(|outcome| outcomes.push(outcome));
    outcomes
}

#[track_caller]
fn assert_hands_over(outcomes: &[Outcome], id: u64, payload: &[u8]) {
    let [Err(CompletionError::Undelivered(message))] = outcomes else {
        panic!("{outcomes:?}")
    };
    assert_eq!(
        (message.completion().id(), message.payload()),
        (id, payload)
    );
}

#[test]
fn a_dropped_qps_small_message_is_reported_once_and_stays_out_of_its_buffer() {
    for shared in [false, true] {
        for (creates, polls) in [(false, false), (false, true), (true, false), (true, true)] {
            let rig = Rig::new(Profile::INFINIBAND);
            let pool = rig.device.allocate(64, Access::LOCAL_WRITE).unwrap();
            let mut srq = rig
                .device
                .shared_receive_queue(&Default::default())
                .unwrap();
            let [mut sends, mut cq] = [0; 2].map(|_| rig.device.completion_queue(1024).unwrap());
            let builder = rig.device.queue_pair::<RC>().receive_cq(&mut cq);
            let mut qp = if shared {
                srq.batch().push(pool.slice(..).unwrap(), 1).unwrap();
                builder.create_on(&srq, &mut sends).unwrap()
            } else {
                let (qp, mut receives) = builder.create(&mut sends).unwrap();
                receives.batch().push(pool.slice(..).unwrap(), 1).unwrap();
                qp
            };
            qp.connect(&qp.address()).unwrap();
            qp.batch().send(Inline(b"old client")).push().unwrap();
            rig.nic.sim().run();

            drop(qp);
            pool.write(0, &REUSED).unwrap();
            let _another = creates.then(|| looped(&rig, &mut cq));
            let mut outcomes = if polls { rig.settle(&mut cq) } else { vec![] };
            // After a create, a poll names the QP only for its shared queue's sake.
            assert_eq!(outcomes.len(), usize::from(polls && (shared || !creates)));
            outcomes.extend(reaped(&mut cq));
            outcomes.extend(rig.settle(&mut cq));
            assert_hands_over(&outcomes, 1, b"old client");
            assert_eq!((contents(&pool, 0), srq.outstanding()), (REUSED, 0));
        }
    }
}

#[test]
fn an_open_qp_gets_its_small_messages_beside_a_dropped_one() {
    let rig = Rig::new(Profile::INFINIBAND);
    let pool = rig.device.allocate(64, Access::LOCAL_WRITE).unwrap();
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    drop(looped(&rig, &mut cq));
    receives.batch().push(pool.slice(..).unwrap(), 1).unwrap();
    qp.batch().send(Inline(&REUSED)).push().unwrap();
    assert_eq!(
        (rig.succeeded(&mut cq), contents(&pool, 0)),
        (vec![1], REUSED)
    );
}

#[test]
fn no_copy_is_under_way_once_a_qp_has_been_dropped_on_another_thread() {
    const MESSAGES: usize = 100;
    let rig = Rig::new(Profile::INFINIBAND);
    let pool = rig.device.allocate(16, Access::LOCAL_WRITE).unwrap();
    let mut cq = rig.device.completion_queue(256).unwrap();
    for round in 0..100 {
        let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        for _ in 0..MESSAGES {
            receives.batch().push(pool.slice(..).unwrap(), 1).unwrap();
            qp.batch().send(Inline(b"old client")).push().unwrap();
        }
        rig.nic.sim().run();
        let (begun, mut seen) = (AtomicBool::new(false), 0);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                while !begun.load(Relaxed) {
                    std::thread::yield_now();
                }
                drop(qp);
                pool.write(0, &REUSED).unwrap();
            });
            cq.poll(MESSAGES, |_| {
                seen += 1;
                begun.store(seen > round % 10, Relaxed);
                std::thread::yield_now();
            });
        });
        assert_eq!((seen, contents(&pool, 0)), (MESSAGES, REUSED));
        cq.reap(drop);
    }
}

#[test]
fn a_program_that_never_reaps_gets_the_oldest_outcomes_from_its_polls() {
    const DEPTH: u64 = 1 << 14;
    let rig = Rig::new(Profile::INFINIBAND);
    let options = ringbell::verbs::CompletionOptions {
        events: true,
        ..Default::default()
    };
    let mut cq = (rig.device.completion_queue_with(1 << 15, &options)).unwrap();
    let ids = |outcomes: Vec<Outcome>| outcomes.into_iter().map(|it| it.unwrap_err().id().unwrap());
    for nth in 0..5 {
        let builder = rig.device.queue_pair::<RC>().receive_depth(DEPTH as u32);
        let (_qp, mut receives) = builder.create(&mut cq).unwrap();
        (0..DEPTH).for_each(|id| receives.batch().push(&[], nth * DEPTH + id).unwrap());
        assert_eq!(rig.settle(&mut cq), []);
    }
    let mut qp = looped(&rig, &mut cq);
    assert!(!cq.arm(Wake::Any).unwrap());
    qp.batch().nop().signal(7).push().unwrap();
    let mut polled = rig.settle(&mut cq);
    assert_eq!(polled.pop().unwrap().unwrap().id(), 7);
    assert!(ids(polled).eq(0..DEPTH));
    assert!(cq.arm(Wake::Any).unwrap());
    assert!(ids(reaped(&mut cq)).eq(DEPTH..5 * DEPTH));
}

#[test]
fn a_create_frees_dropped_qps_before_it_asks_the_device_for_one() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let number = looped(&rig, &mut cq).qp_number();
    assert!(rig.nic.sim().qp_state(number).is_ok());
    let refused = rig.device.queue_pair::<RC>().send_depth(0);
    assert_says(refused.create_sender(&mut cq), "send_depth");
    assert!(rig.nic.sim().qp_state(number).is_err());
}

#[test]
fn a_released_regions_handle_fails_though_its_key_and_memory_are_used_again() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut bytes = [0; 8];
    let start = bytes.as_mut_ptr();
    // SAFETY: the bytes outlive each region, and are read only through it.
    let register = |access| unsafe { rig.device.register_raw(start, 8, access) }.unwrap();
    let old = register(Access::REMOTE_WRITE).remote();
    let new = register(Access::REMOTE_WRITE);
    assert_eq!(old.key, new.remote().key);
    assert_eq!(
        new.remote().address % (2 << 20),
        start.addr() as u64 % (2 << 20)
    );
    assert_eq!(
        write_to(&rig, old.at(0).unwrap()),
        Err(Status::RemoteAccess)
    );
    assert_eq!(contents(&new, 0), [0; 8]);
    drop(new);

    let by_pointer = register(Access::REMOTE_WRITE | Access::VIRTUAL_ADDRESS);
    assert_eq!(by_pointer.remote().address, start.addr() as u64);
    assert_eq!(write_to(&rig, by_pointer.remote().at(0).unwrap()), Ok(()));
    assert_eq!(&contents(&by_pointer, 0), b"old peer");
}

#[test]
fn a_receive_for_a_released_region_reaches_no_later_one() {
    for message in [&[1; 8][..], &[1; 64]] {
        let rig = Rig::new(Profile::INFINIBAND);
        let mut cq = rig.device.completion_queue(256).unwrap();
        let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        let old = rig.device.allocate(64, Access::LOCAL_WRITE).unwrap();
        receives.batch().push(old.slice(..).unwrap(), 1).unwrap();
        drop(old);
        let new = rig.device.allocate(64, Access::LOCAL_WRITE).unwrap();
        qp.batch().send(Inline(message)).push().unwrap();
        rig.nic.sim().run();
        rig.nic.sim().take_violations();
        assert!(cq.poll_one().unwrap().is_err());
        assert_eq!(contents(&new, 0), [0; 64]);
    }
}

#[test]
fn a_windows_old_handle_fails_when_its_key_has_come_round() {
    let rig = Rig::new(Profile::INFINIBAND);
    let region = (rig
        .device
        .allocate(8, Access::LOCAL_WRITE | Access::WINDOWS))
    .unwrap();
    let mut window = rig.device.window(WindowType::One).unwrap();
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = looped(&rig, &mut cq);
    let mut bind = |access| {
        let binding = window.binding(&region, .., access).unwrap();
        qp.batch().bind(binding).signal(0).push().unwrap();
        assert_eq!(rig.succeeded(&mut cq), [0]);
        binding.remote()
    };
    let handles: Vec<_> = (0..=256).map(|_| bind(Access::REMOTE_WRITE)).collect();
    let (old, new) = (handles[0], handles[256]);
    assert_eq!(old.key, new.key);
    assert_eq!(
        write_to(&rig, old.at(0).unwrap()),
        Err(Status::RemoteAccess)
    );
    assert_eq!(contents(&region, 0), [0; 8]);
    assert_eq!(write_to(&rig, new.at(0).unwrap()), Ok(()));
    let as_verbs = bind(Access::REMOTE_WRITE | Access::VIRTUAL_ADDRESS);
    assert_eq!(as_verbs.address, region.remote().address);
}

#[test]
fn dropping_a_region_closes_the_windows_that_hold_it_and_no_other() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = looped(&rig, &mut cq);
    let rights = Access::REMOTE_WRITE | Access::WINDOWS;
    let regions = [0; 2].map(|_| rig.device.allocate(8, rights).unwrap());
    let mut windows = [0; 4].map(|_| rig.device.window(WindowType::One).unwrap());
    let handles: Vec<_> = (windows.iter_mut().zip(regions.iter().cycle()))
        .map(|(window, region)| {
            let binding = window.binding(region, .., rights).unwrap();
            qp.batch().bind(binding).push().unwrap();
            binding.remote().at(0).unwrap()
        })
        .collect();
    rig.settle(&mut cq);

    let [gone, kept] = regions;
    let whole = gone.remote().at(0).unwrap();
    gone.deregister().unwrap();
    let _heir = rig.device.window(WindowType::One).unwrap();
    assert_eq!(write_to(&rig, whole), Err(Status::RemoteAccess));
    for (nth, window) in windows.iter_mut().enumerate() {
        let (written, next) = (
            write_to(&rig, handles[nth]),
            window.binding(&kept, .., rights),
        );
        match nth % 2 {
            0 => assert!(written.is_err() && next.unwrap_err() == PostError::WindowClosed),
            _ => assert!(written.is_ok() && next.is_ok()),
        }
    }
}

/// A window that ringbell knows nothing of, and the call that frees it.
fn foreign_window(rig: &Rig) -> (ringbell::Window, impl FnOnce()) {
    // SAFETY: the domain is live, and so is the window until the closure frees it.
    unsafe {
        let calls = (*(*rig.device.as_raw()).context).ops;
        let theirs = calls.alloc_mw.unwrap()(rig.device.as_raw(), 1);
        let window = ringbell::Window::new(ringbell::RemoteKey((*theirs).rkey), WindowType::One);
        (window, move || {
            assert_eq!(calls.dealloc_mw.unwrap()(theirs), 0)
        })
    }
}

#[test]
fn a_region_spares_the_windows_that_were_never_bound_to_it() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = looped(&rig, &mut cq);
    let [gone, kept] = [0; 2].map(|_| rig.device.allocate(8, Access::all()).unwrap());
    let [mut unused, mut other] = [0; 2].map(|_| rig.device.window(WindowType::One).unwrap());
    let open = other.binding(&kept, .., Access::all()).unwrap();
    qp.batch().bind(open).push().unwrap();
    assert!(other.binding(&gone, ..9, Access::all()).is_err());
    let _never_posted = other.binding(&gone, .., Access::all()).unwrap();
    let (mut theirs, free) = foreign_window(&rig);
    let holds = theirs.binding(&gone, .., Access::all()).unwrap();
    qp.batch().bind(holds).push().unwrap();
    rig.settle(&mut cq);

    let (_, gone) = gone.deregister().unwrap_err();
    assert_eq!(write_to(&rig, open.remote().at(0).unwrap()), Ok(()));
    assert!(unused.binding(&kept, .., Access::all()).is_ok());
    free();
    gone.deregister().unwrap();
}

#[test]
fn a_window_whose_next_bind_is_still_queued_lets_go_of_its_region() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = looped(&rig, &mut cq);
    let [first, second] = [0; 2].map(|_| rig.device.allocate(8, Access::all()).unwrap());
    let mut window = rig.device.window(WindowType::One).unwrap();
    for region in [&first, &second] {
        let binding = window.binding(region, .., Access::all()).unwrap();
        qp.batch().bind(binding).push().unwrap();
        rig.settle(&mut cq);
        rig.nic.sim().stall(qp.qp_number()).unwrap();
    }
    first.deregister().unwrap();
}

#[test]
fn a_dropped_windows_binding_is_refused_though_another_has_its_key() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = looped(&rig, &mut cq);
    let region = rig.device.allocate(8, Access::all()).unwrap();
    let mut window = rig.device.window(WindowType::One).unwrap();
    let key = window.key();
    let stale = window.binding(&region, .., Access::all()).unwrap();
    drop(window);
    assert_eq!(qp.batch().bind(stale).push(), Err(PostError::WindowClosed));
    let mut heir = rig.device.window(WindowType::One).unwrap();
    assert_eq!(heir.key(), key);
    assert_eq!(qp.batch().bind(stale).push(), Err(PostError::WindowClosed));
    let fresh = heir.binding(&region, .., Access::all()).unwrap();
    qp.batch().bind(fresh).signal(1).push().unwrap();
    assert_eq!(rig.succeeded(&mut cq), [1]);
}

#[test]
fn a_bind_that_outlives_its_window_fails_and_then_frees_the_key() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(512).unwrap();
    let [mut slow, mut qp] = [0; 2].map(|_| looped(&rig, &mut cq));
    let region = rig.device.allocate(8, Access::all()).unwrap();
    let mut window = rig.device.window(WindowType::One).unwrap();
    let key = window.key();
    let [open, late] = [0; 2].map(|_| window.binding(&region, .., Access::all()).unwrap());
    qp.batch().bind(open).push().unwrap();
    rig.settle(&mut cq);
    rig.nic.sim().stall(slow.qp_number()).unwrap();
    slow.batch().bind(late).signal(1).push().unwrap();
    drop(window);
    let fails = |to: ringbell::Binding| write_to(&rig, to.remote().at(0).unwrap()).is_err();
    assert!(fails(open));

    let mut heir = rig.device.window(WindowType::One).unwrap();
    let fresh = heir.binding(&region, .., Access::all()).unwrap();
    qp.batch().bind(fresh).push().unwrap();
    rig.settle(&mut cq);
    rig.nic.sim().resume(slow.qp_number()).unwrap();
    rig.nic.sim().run();
    rig.nic.sim().take_violations();
    assert_eq!(cq.poll_one().unwrap().unwrap_err().id(), Some(1));
    assert!(fails(late) && !fails(fresh));

    drop(qp);
    cq.reap(drop);
    assert_eq!(rig.device.window(WindowType::One).unwrap().key(), key);
}

#[test]
fn a_region_that_the_device_will_not_let_go_of_comes_back() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.completion_queue(256).unwrap();
    let mut qp = looped(&rig, &mut cq);
    let region = rig.device.allocate(8, Access::all()).unwrap();
    let (mut theirs, free) = foreign_window(&rig);
    let binding = theirs.binding(&region, .., Access::all());
    qp.batch().bind(binding.unwrap()).push().unwrap();
    rig.settle(&mut cq);

    let (error, region) = region.deregister().unwrap_err();
    assert_says(Err::<(), _>(error), "can still reach");
    free();
    region.deregister().unwrap();
}

#[test]
fn a_shared_queue_stays_readable_for_a_completion_queue_of_the_core() {
    let rig = Rig::new(Profile::INFINIBAND);
    let shared = rig
        .device
        .shared_receive_queue(&SharedOptions::default())
        .unwrap();
    #[repr(align(64))]
    struct Ring([u8; 256 * 64]);
    let (mut ring, mut record) = (Ring([0xf0; 256 * 64]), [0; 2]);
    let description = ringbell::CompletionRing {
        buffer: ring.0.as_mut_ptr(),
        entries: 256,
        entry_bytes: 64,
        record: record.as_mut_ptr(),
        ..Default::default()
    };
    let storage = vec![ringbell::Storage::EMPTY; ringbell::CompletionRing::lines(1)].leak();
    let table = Box::leak(Box::new(ringbell::RegionTable::new(&mut [])));
    // SAFETY: the ring outlives the queue, and no NIC writes it.
    let mut cq =
        unsafe { ringbell::CompletionQueue::attach(&description, table, storage) }.unwrap();
    // SAFETY: no entry ever names the QP.
    unsafe { cq.attach_shared(1, &shared) }.unwrap();
    drop(shared);
    // Freed storage would be handed out again, and then say another depth.
    let _litter: Vec<_> = (1..200).map(|lines| vec![[0xff_u8; 64]; lines]).collect();
    cq.detach_shared(1, drop).unwrap();
    assert_eq!(cq.unreserved(), 255);
}

#[cfg(feature = "xrc")]
#[test]
fn a_dropped_xrc_queue_takes_no_more_messages() {
    let rig = Rig::new(Profile::INFINIBAND);
    let (domain, path) = (rig.device.xrc_domain(None).unwrap(), Default::default());
    let pool = rig.device.allocate(128, Access::LOCAL_WRITE).unwrap();
    let [mut sends, mut cq] = [0; 2].map(|_| rig.device.completion_queue(256).unwrap());
    let (mut queue, number) = domain.receive_queue(&mut cq, &Default::default()).unwrap();
    let builder = rig.device.queue_pair::<ringbell::XRC>();
    let mut qp = builder.create_sender(&mut sends).unwrap();
    let target = domain.accept(&qp.address(), &path).unwrap();
    qp.connect_with(&target.address(), &path).unwrap();
    let mut send = |byte| {
        let to = ringbell::XrcDestination::new(number);
        qp.batch().to(&to).send(Inline(&[byte; 64])).push().unwrap();
        rig.nic.sim().run();
        rig.nic.sim().take_violations();
    };
    queue.batch().push(pool.slice(..64).unwrap(), 1).unwrap();
    queue.batch().push(pool.slice(64..).unwrap(), 2).unwrap();
    send(1);
    drop(queue);
    send(2);
    assert!(sends.poll_one().unwrap().is_err());
    assert_eq!(
        (rig.succeeded(&mut cq), contents(&pool, 64)),
        (vec![1], [0; 64])
    );
}

#[cfg(feature = "ethernet")]
#[test]
fn a_dropped_queues_frame_is_refused_by_the_next() {
    let rig = Rig::new(Profile::ROCE);
    let options = ringbell::verbs::FrameOptions::default();
    let inbox = (rig
        .device
        .allocate(options.region_len(), Access::LOCAL_WRITE))
    .unwrap();
    let mut cq = rig.device.completion_queue(256).unwrap();
    let builder = rig.device.queue_pair::<ringbell::Ethernet>();
    let mut qp = builder.create_sender(&mut cq).unwrap();
    let mut first_frame = || {
        let mut frames = rig.device.frame_queue(&inbox, &options).unwrap();
        qp.batch()
            .send_frame(&[2; 18], Inline(&[0; 42]))
            .push()
            .unwrap();
        rig.nic.sim().run();
        (frames.poll().unwrap().unwrap(), frames)
    };
    let old = first_frame().0;
    let (new, mut frames) = first_frame();
    assert_eq!(frames.release(old), Err(PostError::FrameNotHeld));
    assert_eq!(frames.release(new), Ok(()));
}
