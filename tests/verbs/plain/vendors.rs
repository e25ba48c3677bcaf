//! Providers with the habits of siw and irdma, under those vendors' ids.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;

use ringbell::verbs::sys::{self, ibv_cq, ibv_qp, ibv_send_wr, ibv_wc};
use ringbell::verbs::{CompletionQueue, Datapath, Device, DeviceOptions, QueuePair};
use ringbell::{Access, Inline, RC, Status, Wake};
use ringbell_sim::Profile;

use super::{FLUSHED, made_unkind, outcomes};
use crate::events::readable;
use crate::{Rig, assert_says, contents, named};

const RXE: u32 = 0xff_ffff;
const SIW: u32 = 0x62_6d74;
const INTEL: u32 = 0x8086;

type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;

thread_local! {
    static STOCK_POLL: Cell<Option<PollCq>> = const { Cell::new(None) };
    /// The completions of READs, which come only when `READS_END` says how.
    static READS: RefCell<Vec<ibv_wc>> = const { RefCell::new(Vec::new()) };
    static READS_END: Cell<Option<sys::ibv_wc_status>> = const { Cell::new(Some(sys::IBV_WC_SUCCESS)) };
    /// It takes sends and never flushes them, as siw does once the QP has failed.
    static SWALLOWS_SENDS: Cell<bool> = const { Cell::new(false) };
}

/// Uses the first slice even of an empty request as irdma does, and like siw takes no fenced READ.
///
/// # Safety
/// As for the stock call.
unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    if SWALLOWS_SENDS.get() {
        return 0;
    }
    let mut next = first;
    // SAFETY: the caller gives a list.
    unsafe {
        while let Some(request) = next.as_mut() {
            let is_fenced = request.send_flags & sys::IBV_SEND_FENCE != 0;
            if request.opcode == sys::IBV_WR_RDMA_READ && is_fenced {
                return libc::EINVAL;
            }
            (request.num_sge, next) = (request.num_sge.max(1), request.next);
        }
        super::post_send(qp, first, bad)
    }
}

/// Lets other requests complete ahead of READs, as siw does.
///
/// # Safety
/// As for the stock call.
unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, _most: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the caller gives room for at least one.
    let out = unsafe { &mut *out };
    READS.with_borrow_mut(|reads| {
        loop {
            if let Some(status) = READS_END.get().filter(|_| !reads.is_empty()) {
                *out = reads.remove(0);
                out.status = status;
                return 1;
            }
            // SAFETY: the queue is live.
            match unsafe { STOCK_POLL.get().unwrap()(cq, 1, out) } {
                1 if out.opcode == sys::IBV_WC_RDMA_READ => reads.push(*out),
                count => return count,
            }
        }
    })
}

fn rig_of(vendor: u32) -> (Rig, CompletionQueue) {
    let nic = ringbell_sim::verbs::Device::attach(Profile::INFINIBAND).unwrap();
    nic.set_vendor_id(vendor);
    let options = DeviceOptions {
        datapath: Some(Datapath::Verbs),
        ..named(nic.name())
    };
    let device = Device::open_with(&options).unwrap();
    // SAFETY: the context is open, and only this thread uses it.
    let calls = || unsafe { &mut (*(*device.as_raw()).context).ops };
    STOCK_POLL.set(calls().poll_cq.replace(poll_cq));
    let device = device.clone();
    let made = made_unkind(Rig { device, nic });
    calls().post_send = Some(post_send);
    made
}

fn looped(rig: &Rig, cq: &mut CompletionQueue) -> QueuePair {
    let mut qp = rig.device.queue_pair::<RC>().create_sender(cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    qp
}

#[test]
fn an_empty_request_carries_no_slice_of_an_earlier_one() {
    let (rig, mut cq) = rig_of(INTEL);
    let mut qp = looped(&rig, &mut cq);
    let region = rig.device.allocate(3, Access::REMOTE_WRITE).unwrap();
    region.write(0, &[7]).unwrap();
    let (source, to) = (region.slice(..1).unwrap(), |at| {
        region.remote().at(at).unwrap()
    });
    qp.batch().write(source, to(1)).push().unwrap();
    qp.batch().write(Inline(&[]), to(2)).push().unwrap();
    qp.batch().write(source, to(1)).push().unwrap();
    qp.batch().nop().signal(1).push().unwrap();
    assert_eq!(outcomes(&rig, &mut cq), [(1, None)]);
    assert_eq!(contents(&region, 0), [7, 7, 0]);
}

#[test]
fn a_reset_that_irdma_cannot_finish_is_refused_and_leaves_the_qp_working() {
    let (rig, mut cq) = rig_of(INTEL);
    let mut qp = looped(&rig, &mut cq);
    assert_says(qp.reset(None), "a second connection on one QP");
    qp.batch().nop().signal(1).push().unwrap();
    assert_eq!(outcomes(&rig, &mut cq), [(1, None)]);
}

#[test]
fn nothing_retires_a_read_before_it_has_ended() {
    let (rig, mut cq) = rig_of(SIW);
    let mut qp = looped(&rig, &mut cq);
    let rights = Access::LOCAL_WRITE | Access::REMOTE_READ;
    let region = rig.device.allocate(16, rights).unwrap();
    let (sink, from) = (region.slice(8..).unwrap(), region.remote().at(0).unwrap());
    let successes = [2, 3, 4].map(|id| (id, None));
    let cause = (1, Some(Status::RemoteAccess));
    let failures = [cause, (2, FLUSHED), (3, FLUSHED), (4, FLUSHED)];
    // Enough rounds for the ring to wrap.
    let mut rounds = vec![(sys::IBV_WC_SUCCESS, &successes[..]); 100];
    rounds.push((sys::IBV_WC_REM_ACCESS_ERR, &failures));
    for (end, expected) in rounds {
        READS_END.set(None);
        let mut batch = qp.batch();
        batch.nop().signal(0).push().unwrap();
        batch.read(sink, from).id(1).push().unwrap();
        batch.nop().signal(2).push().unwrap();
        batch.read(sink, from).fence().signal(3).push().unwrap();
        batch.nop().signal(4).push().unwrap();
        batch.ring();
        assert_eq!(outcomes(&rig, &mut cq), [(0, None)]);
        assert_eq!(qp.outstanding(), 4);
        READS_END.set(Some(end));
        assert_eq!(outcomes(&rig, &mut cq), expected);
        assert_eq!(qp.outstanding(), 0);
    }
}

#[test]
fn a_success_that_comes_after_its_flush_is_no_second_outcome() {
    let (rig, mut cq) = rig_of(RXE);
    let mut qp = looped(&rig, &mut cq);
    let rights = Access::LOCAL_WRITE | Access::REMOTE_READ;
    let region = rig.device.allocate(16, rights).unwrap();
    let (sink, from) = (region.slice(8..).unwrap(), region.remote().at(0).unwrap());
    READS_END.set(Some(sys::IBV_WC_REM_ACCESS_ERR));
    qp.batch().read(sink, from).signal(1).push().unwrap();
    qp.batch().nop().signal(2).push().unwrap();
    let cause = (1, Some(Status::RemoteAccess));
    assert_eq!(outcomes(&rig, &mut cq), [cause, (2, FLUSHED)]);
    assert_eq!(outcomes(&rig, &mut cq), []);
}

#[test]
fn a_connectx_flushes_a_write_that_ran_ahead_of_a_flushed_read() {
    let nic = ringbell_sim::verbs::Device::attach(Profile::INFINIBAND).unwrap();
    let options = DeviceOptions {
        datapath: Some(Datapath::Direct),
        ..named(nic.name())
    };
    let device = Device::open_with(&options).unwrap();
    let (mut cq, rig) = (device.completion_queue(256).unwrap(), Rig { device, nic });
    let mut qp = looped(&rig, &mut cq);
    let rights = Access::REMOTE_WRITE | Access::REMOTE_READ;
    let region = rig.device.allocate(16, rights).unwrap();
    let released = rig.device.allocate(16, rights).unwrap().remote();
    let (slice, at) = (region.slice(8..).unwrap(), region.remote().at(0).unwrap());
    let mut batch = qp.batch();
    batch.read(slice, at).signal(1).push().unwrap();
    batch.write(slice, at).signal(2).push().unwrap();
    let nowhere = released.at(0).unwrap();
    batch.read(slice, nowhere).signal(3).push().unwrap();
    batch.ring();
    rig.nic.sim().run();
    let failed = Vec::from_iter(std::iter::from_fn(|| cq.poll_one()).map(|it| it.is_err()));
    assert!(
        failed.len() == 3 && failed.is_sorted() && failed[2],
        "{failed:?}"
    );
    rig.nic.sim().take_violations();
}

#[test]
fn a_send_on_a_failed_qp_is_flushed_though_siw_would_not() {
    let (rig, mut cq) = rig_of(SIW);
    let mut qp = looped(&rig, &mut cq);
    rig.nic.sim().fail_qp(qp.qp_number()).unwrap();
    SWALLOWS_SENDS.set(true);
    qp.batch().nop().id(1).push().unwrap();
    assert_eq!(outcomes(&rig, &mut cq), [(1, FLUSHED)]);
}

#[test]
fn any_completion_wakes_where_a_solicited_one_might_not() {
    for (vendor, wakes) in [(RXE, true), (SIW, true), (INTEL, false)] {
        let (rig, mut cq) = rig_of(vendor);
        let mut qp = looped(&rig, &mut cq);
        assert!(cq.arm(Wake::Solicited).unwrap());
        qp.batch().nop().signal(1).push().unwrap();
        assert_eq!(outcomes(&rig, &mut cq), [(1, None)]);
        assert_eq!(readable(&cq, 0), wakes);
    }
}

#[test]
fn where_the_nic_address_is_the_pointer_that_is_never_reused() {
    let (rig, _) = rig_of(SIW);
    let mut seen = std::collections::HashSet::new();
    for round in 0..40_u8 {
        let region = match round % 2 {
            0 => rig.device.allocate(4096, Access::REMOTE_WRITE).unwrap(),
            _ => rig
                .device
                .register([round; 8].into(), Access::REMOTE_WRITE)
                .unwrap(),
        };
        assert_eq!(contents(&region, 0), [round * (round % 2); 8]);
        assert_eq!(region.registration().address, region.as_ptr().addr() as u64);
        assert!(seen.insert(region.registration().address));
    }
}
