//! The plain-verbs datapath, on the stock libmlx5 and on providers that misbehave as others do.

mod vendors;

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::ptr::null_mut;

use ringbell::verbs::sys::{ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_srq};
use ringbell::verbs::{
    CompletionOptions, CompletionQueue, Datapath, Destination, Device, DeviceOptions, DoorbellKind,
    QpState, SharedOptions, WindowType,
};
use ringbell::{Access, CompletionError, Inline, RC, Status, UD, Wake};
use ringbell_sim::Profile;

use crate::refusals::in_own_process;
use crate::{Rig, assert_says, connect, contents, named};

/// Parts of the names of the tests of what only the direct datapath has, or that choose their own.
const NOT_ON_PLAIN_VERBS: &[&str] = &[
    "plain::",
    "same_outcomes::",
    "the_default_device",
    "adoption::",
    "an_overrun_names",
    "compression::",
    "timestamps::",
    // BlueFlame.
    "registers::",
    "blueflame",
    // Scatter-to-CQE.
    "small::",
    "small_message",
    // Windows.
    "window",
    "will_not_let_go_of",
    // DC, XRC and Ethernet.
    "routed::",
    "dc::",
    "dc_target",
    "xrc",
    "ethernet::",
    "frame",
];

#[test]
fn the_other_tests_pass_on_plain_verbs_too() {
    let mut suite = Command::new(std::env::current_exe().unwrap());
    suite.args(NOT_ON_PLAIN_VERBS.iter().flat_map(|part| ["--skip", part]));
    let output = suite.env("RINGBELL_DATAPATH", "verbs").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.contains("traffic::"),
        "{report}"
    );
}

pub fn rig_on(datapath: Datapath) -> Rig {
    let nic = ringbell_sim::verbs::Device::attach(Profile::INFINIBAND).unwrap();
    let options = DeviceOptions {
        datapath: Some(datapath),
        ..named(nic.name())
    };
    let device = Device::open_with(&options).unwrap();
    Rig { device, nic }
}

#[test]
fn the_variable_chooses_as_people_type_it_and_a_wrong_value_is_refused() {
    if in_own_process("RINGBELL_DATAPATH", " Verbs ") {
        let rig = Rig::new(Profile::INFINIBAND);
        assert_eq!(rig.device.datapath(), Datapath::Verbs);
        assert!(rig.device.datapath_reason().contains("RINGBELL_DATAPATH"));
        // SAFETY: this process runs one test, and its other threads read no variable.
        unsafe { std::env::set_var("RINGBELL_DATAPATH", "fast") };
        assert_says(Device::open(), r#""fast": set it to `direct` or `verbs`"#);
    }
}

#[test]
fn what_only_the_direct_datapath_has_is_refused_by_name() {
    let Rig { device, .. } = &rig_on(Datapath::Verbs);
    let mut cq = device.completion_queue(512).unwrap();
    let with = |timestamps, compression| {
        let options = CompletionOptions {
            timestamps,
            compression,
            ..Default::default()
        };
        device.completion_queue_with(8, &options)
    };
    assert_says(with(true, false), "a timestamp needs the direct datapath");
    assert_says(
        with(false, true),
        "CQE compression needs the direct datapath",
    );
    assert_says(
        device.window(WindowType::Two),
        "a memory window needs the direct",
    );
    let scatters = device.queue_pair::<RC>().scatter_to_cqe(true);
    assert_says(scatters.create(&mut cq), "scatter-to-CQE needs the direct");
    let (qp, _) = device.queue_pair::<RC>().create(&mut cq).unwrap();
    assert_eq!(qp.doorbell_kind(), DoorbellKind::Provider);
}

type Post<Q, W> = unsafe extern "C" fn(*mut Q, *mut W, *mut *mut W) -> c_int;
type Posts = (
    Post<ibv_qp, ibv_send_wr>,
    Post<ibv_qp, ibv_recv_wr>,
    Post<ibv_srq, ibv_recv_wr>,
);

thread_local! {
    static STOCK: Cell<Option<Posts>> = const { Cell::new(None) };
    /// The provider takes so many more requests, and then refuses so many.
    static QUOTA: Cell<(u32, u32)> = const { Cell::new((u32::MAX, 0)) };
    /// It takes receives and never flushes them, as rxe does once the QP has failed.
    static SWALLOWS: Cell<bool> = const { Cell::new(false) };
    static CALLS: Cell<u32> = const { Cell::new(0) };
}

macro_rules! rationed {
    ($name:ident, $which:tt, $queue:ty, $request:ty) => {
        /// # Safety
        /// As for the stock call.
        unsafe extern "C" fn $name(
            queue: *mut $queue,
            mut next: *mut $request,
            bad: *mut *mut $request,
        ) -> c_int {
            CALLS.set(CALLS.get() + 1);
            while !next.is_null() && !(SWALLOWS.get() && $which != 0) {
                // SAFETY: the caller gives a list, and a place for the request that is refused.
                unsafe {
                    let mut one = <$request>::clone(&*next);
                    match QUOTA.get() {
                        (0, refusals @ 1..) => {
                            QUOTA.set((0, refusals - 1));
                            *bad = next;
                            return libc::EINVAL;
                        }
                        (left, refusals) => QUOTA.set((left.saturating_sub(1), refusals)),
                    }
                    next = std::mem::replace(&mut one.next, null_mut());
                    assert_eq!(STOCK.get().unwrap().$which(queue, &mut one, bad), 0);
                }
            }
            0
        }
    };
}

rationed!(post_send, 0, ibv_qp, ibv_send_wr);
rationed!(post_recv, 1, ibv_qp, ibv_recv_wr);
rationed!(post_srq_recv, 2, ibv_srq, ibv_recv_wr);

/// A device whose provider obeys this thread's `QUOTA` and `SWALLOWS`, and a queue with events.
fn unkind_rig() -> (Rig, CompletionQueue) {
    made_unkind(rig_on(Datapath::Verbs))
}

fn made_unkind(rig: Rig) -> (Rig, CompletionQueue) {
    // SAFETY: the context is open, and only this thread uses it.
    let calls = unsafe { &mut (*(*rig.device.as_raw()).context).ops };
    STOCK.set(Some((
        calls.post_send.replace(post_send).unwrap(),
        calls.post_recv.replace(post_recv).unwrap(),
        calls.post_srq_recv.replace(post_srq_recv).unwrap(),
    )));
    let options = CompletionOptions {
        events: true,
        ..Default::default()
    };
    let cq = rig.device.completion_queue_with(1024, &options).unwrap();
    (rig, cq)
}

fn outcomes(rig: &Rig, cq: &mut CompletionQueue) -> Vec<(u64, Option<Status>)> {
    let brief = |outcome: ringbell::Outcome| match outcome {
        Ok(done) => (done.id(), None),
        Err(CompletionError::Failed(failure)) => (failure.id, Some(failure.status)),
        Err(other) => panic!("{other}"),
    };
    rig.settle(cq).into_iter().map(brief).collect()
}

const REFUSED: Option<Status> = Some(Status::LocalQpOperation);
const FLUSHED: Option<Status> = Some(Status::Flushed);

#[test]
fn a_batch_is_one_call() {
    let (rig, mut cq) = unkind_rig();
    let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    // Several laps, so that batches wrap.
    for round in 1..=10 {
        let (mut inbox, mut batch) = (receives.batch(), qp.batch());
        for id in 0..50 {
            inbox.push(&[], id).unwrap();
            batch.send(Inline(&[])).signal(50 + id).push().unwrap();
        }
        drop((inbox, batch));
        assert_eq!(
            (CALLS.get(), rig.succeeded(&mut cq)),
            (2 * round, Vec::from_iter(0..100))
        );
    }
}

#[test]
fn a_request_that_the_provider_refuses_is_the_cause() {
    for (quota, expected, written) in [
        (
            (0, 1),
            vec![(0, REFUSED), (1, FLUSHED), (2, FLUSHED), (3, FLUSHED)],
            [0; 4],
        ),
        // The first two succeed unsignalled.
        ((2, 1), vec![(2, REFUSED), (3, FLUSHED)], [1, 1, 0, 0]),
        // It will not even say how they ended, so neither may be called a success.
        (
            (2, 9),
            vec![(0, REFUSED), (1, FLUSHED), (2, FLUSHED), (3, FLUSHED)],
            [0; 4],
        ),
    ] {
        let (rig, mut cq) = unkind_rig();
        let target = rig.device.allocate(4, Access::REMOTE_WRITE).unwrap();
        let mut qp = rig
            .device
            .queue_pair::<RC>()
            .create_sender(&mut cq)
            .unwrap();
        qp.connect(&qp.address()).unwrap();
        QUOTA.set(quota);
        let mut batch = qp.batch();
        for id in 0..4 {
            batch
                .write(Inline(&[1]), target.remote().at(id).unwrap())
                .id(id)
                .push()
                .unwrap();
        }
        batch.ring();
        assert_eq!(outcomes(&rig, &mut cq), expected);
        assert_eq!(
            (contents(&target, 0), qp.state().unwrap()),
            (written, QpState::Error)
        );
        qp.batch().nop().id(4).push().unwrap();
        assert_eq!(
            (outcomes(&rig, &mut cq), qp.outstanding()),
            (vec![(4, FLUSHED)], 0)
        );

        QUOTA.set((u32::MAX, 0));
        assert!(qp.reset(None).unwrap());
        qp.connect(&qp.address()).unwrap();
        qp.batch().nop().signal(5).push().unwrap();
        assert_eq!(outcomes(&rig, &mut cq), [(5, None)]);
    }
}

#[test]
fn a_receive_that_the_provider_refuses_is_the_cause_or_fails_alone() {
    let (rig, mut cq) = unkind_rig();
    let (qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    QUOTA.set((1, 1));
    let mut batch = receives.batch();
    (0..3).for_each(|id| batch.push(&[], id).unwrap());
    batch.ring();
    assert_eq!(
        outcomes(&rig, &mut cq),
        [(1, REFUSED), (0, FLUSHED), (2, FLUSHED)]
    );
    assert_eq!(
        (qp.state().unwrap(), receives.outstanding()),
        (QpState::Error, 0)
    );

    let mut shared = rig
        .device
        .shared_receive_queue(&SharedOptions::default())
        .unwrap();
    QUOTA.set((1, 1));
    let mut batch = shared.batch();
    (0..3).for_each(|id| batch.push(&[], id).unwrap());
    batch.ring();
    let mut qp = rig
        .device
        .queue_pair::<RC>()
        .create_on(&shared, &mut cq)
        .unwrap();
    qp.connect(&qp.address()).unwrap();
    (0..2).for_each(|_| qp.batch().send(Inline(&[])).push().unwrap());
    assert_eq!(
        outcomes(&rig, &mut cq),
        [(1, REFUSED), (0, None), (2, None)]
    );
}

#[test]
fn late_receives_are_flushed_and_wake_a_sleeper_though_the_provider_would_not() {
    let (rig, mut cq) = unkind_rig();
    let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    rig.nic.sim().fail_qp(qp.qp_number()).unwrap();
    qp.batch().nop().id(1).push().unwrap();
    assert_eq!(outcomes(&rig, &mut cq), [(1, FLUSHED)]);
    SWALLOWS.set(true);
    for id in 2..4 {
        let fd = cq.event_fd().unwrap().as_raw_fd();
        let mut wanted = libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: there is one entry, and it is writable.
        let mut is_readable = || unsafe { libc::poll(&mut wanted, 1, 0) == 1 };
        assert!(cq.arm(Wake::Any).unwrap() && !is_readable());
        receives.batch().push(&[], id).unwrap();
        assert!(is_readable());
        assert_eq!(outcomes(&rig, &mut cq), [(id, FLUSHED)]);
    }
}

#[test]
fn late_receives_are_flushed_after_a_refused_send() {
    let (rig, mut cq) = unkind_rig();
    let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    QUOTA.set((0, 1));
    qp.batch().nop().id(1).push().unwrap();
    assert_eq!(outcomes(&rig, &mut cq), [(1, REFUSED)]);
    SWALLOWS.set(true);
    receives.batch().push(&[], 2).unwrap();
    assert_eq!(outcomes(&rig, &mut cq), [(2, FLUSHED)]);
}

#[test]
fn a_reset_ends_though_the_provider_never_flushes_a_receive() {
    let (rig, mut cq) = unkind_rig();
    let (mut qp, mut receives) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    SWALLOWS.set(true);
    receives.batch().push(&[], 1).unwrap();
    let mut seen = Vec::new();
    while !qp.reset(Some(&mut receives)).unwrap() {
        seen.extend(outcomes(&rig, &mut cq));
        std::thread::yield_now();
    }
    assert_eq!(seen, [(1, FLUSHED)]);
}

#[test]
fn closing_one_qp_loses_no_completion_of_it_or_of_another() {
    let rig = rig_on(Datapath::Verbs);
    let mut cq = rig.device.completion_queue(1024).unwrap();
    let mut create = || {
        rig.device
            .queue_pair::<RC>()
            .create_sender(&mut cq)
            .unwrap()
    };
    let (mut leaves, mut stays) = (create(), create());
    connect(&mut leaves, &mut stays);
    for id in 0..100 {
        leaves.batch().nop().signal(id).push().unwrap();
        stays.batch().nop().signal(100 + id).push().unwrap();
    }
    rig.nic.sim().run();
    drop(leaves);
    let mut reaped = Vec::new();
    cq.reap(|outcome| reaped.push(outcome.unwrap().id()));
    assert_eq!(
        (reaped, rig.succeeded(&mut cq)),
        (Vec::from_iter(0..100), Vec::from_iter(100..200))
    );
}

#[test]
fn a_destination_of_another_device_fails_its_request_and_is_never_followed() {
    let (other, rig) = (rig_on(Datapath::Verbs), rig_on(Datapath::Verbs));
    let mut others_cq = other.device.completion_queue(256).unwrap();
    let stranger = other
        .device
        .queue_pair::<UD>()
        .create_sender(&mut others_cq)
        .unwrap();
    let foreign = stranger.destination(&stranger.address()).unwrap();
    drop((stranger, others_cq, other));
    for to in [foreign, Destination::new([0x41; 48], 1, 1)] {
        let mut cq = rig.device.completion_queue(256).unwrap();
        let mut qp = rig
            .device
            .queue_pair::<UD>()
            .create_sender(&mut cq)
            .unwrap();
        qp.batch()
            .send_to(Inline(b"lost"), &to)
            .id(1)
            .push()
            .unwrap();
        assert_eq!(outcomes(&rig, &mut cq), [(1, REFUSED)]);
    }
}
