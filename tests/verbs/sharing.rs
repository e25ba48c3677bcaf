//! One memory, registered with two devices.

use ringbell::verbs::{CompletionQueue, Device, QueuePair, ReceiveQueue, Region};
use ringbell::{Access, CompletionError, Inline, Outcome, RC, Status};
use ringbell_sim::Profile;

use crate::{Rig, assert_says, contents, named};

/// A device, with two QPs that are connected to each other.
struct Rail {
    device: Device,
    qp: QueuePair,
    _responder: QueuePair,
    receives: ReceiveQueue,
    cq: CompletionQueue,
}

fn rails() -> (Rig, [Rail; 2]) {
    let rig = Rig::new(Profile {
        devices: 2,
        ..Profile::INFINIBAND
    });
    let rails = [0, 1].map(|nth| {
        let device = Device::open_with(&named(&rig.nic.names()[nth])).unwrap();
        let mut cq = device.completion_queue(1024).unwrap();
        let mut create = || device.queue_pair::<RC>().create(&mut cq).unwrap();
        let ((mut qp, _), (mut responder, receives)) = (create(), create());
        qp.connect(&responder.address()).unwrap();
        responder.connect(&qp.address()).unwrap();
        Rail {
            device,
            qp,
            _responder: responder,
            receives,
            cq,
        }
    });
    (rig, rails)
}

impl Rail {
    fn write(&mut self, rig: &Rig, region: &Region, offset: u64, bytes: &[u8]) -> Outcome {
        let mut remote = region.remote();
        // It is the NIC that must refuse.
        remote.access = Access::all();
        let (mut batch, to) = (self.qp.batch(), remote.at(offset).unwrap());
        batch.write(Inline(bytes), to).signal(0).push().unwrap();
        batch.ring();
        rig.nic.sim().run();
        self.cq.poll_one().unwrap()
    }

    /// Leaves a small message for the start of `region` inside a CQE.
    fn receive(&mut self, rig: &Rig, region: &Region, bytes: &[u8]) {
        let buffer = region.slice(..bytes.len()).unwrap();
        self.receives.batch().push(buffer, 1).unwrap();
        self.qp.batch().send(Inline(bytes)).push().unwrap();
        rig.nic.sim().run();
    }
}

#[track_caller]
fn assert_failed(outcome: Outcome, status: Status) {
    let Err(CompletionError::Failed(failure)) = outcome else {
        panic!("{outcome:?}")
    };
    assert_eq!(failure.status, status);
}

#[test]
fn both_devices_reach_the_memory_until_the_last_region_is_dropped() {
    for (is_boxed, survivor) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let ((rig, mut rails), access) = (rails(), Access::REMOTE_WRITE);
        let first = match is_boxed {
            true => rails[0].device.register([0; 12].into(), access).unwrap(),
            false => rails[0].device.allocate(12, access).unwrap(),
        };
        assert!(!first.is_shared());
        let second = first.share_with(&rails[1].device, access).unwrap();
        assert!(first.is_shared() && second.is_shared());
        rails[0].write(&rig, &first, 0, b"one ").unwrap();
        rails[1].write(&rig, &second, 4, b"two ").unwrap();

        let mut regions = vec![first, second];
        regions.remove(1 - survivor).deregister().unwrap();
        let last = &regions[0];
        assert!(!last.is_shared());
        rails[survivor].write(&rig, last, 8, b"last").unwrap();
        assert_eq!(&contents(last, 0), b"one two last");
    }
}

#[test]
fn the_last_region_frees_the_memory() {
    // So long that no other test's mapping could be taken for it.
    const LEN: usize = 1 << 30;
    let (_rig, [a, b]) = rails();
    let first = a.device.allocate(LEN, Access::empty()).unwrap();
    let second = first.share_with(&b.device, Access::empty()).unwrap();
    let start = first.as_ptr();
    // SAFETY: on anonymous memory the call only checks that all of the range is mapped.
    let is_mapped = || unsafe { libc::msync(start.cast(), LEN, libc::MS_ASYNC) } == 0;
    drop(first);
    assert!(is_mapped());
    drop(second);
    assert!(!is_mapped());
}

#[test]
fn each_region_has_its_own_rights_and_its_own_device() {
    let (rig, [mut a, mut b]) = rails();
    let open = a.device.allocate(4, Access::REMOTE_WRITE).unwrap();
    let closed = open.share_with(&b.device, Access::empty()).unwrap();
    assert_failed(b.write(&rig, &closed, 0, b"no"), Status::RemoteAccess);
    let elsewhere = open.share_with(&b.device, Access::REMOTE_WRITE).unwrap();
    assert_failed(a.write(&rig, &elsewhere, 0, b"no"), Status::RemoteAccess);
    assert_eq!(contents(&open, 0), [0; 4]);
}

#[test]
fn a_small_message_is_copied_only_under_the_region_of_its_own_device() {
    let (rig, [mut a, mut b]) = rails();
    let first = a.device.allocate(4, Access::LOCAL_WRITE).unwrap();
    let second = first.share_with(&b.device, Access::LOCAL_WRITE).unwrap();
    b.receive(&rig, &second, b"kept");
    b.cq.poll_one().unwrap().unwrap();
    assert_eq!(&contents(&first, 0), b"kept");

    b.receive(&rig, &first, b"lost");
    assert_failed(b.cq.poll_one().unwrap(), Status::LocalProtection);

    a.receive(&rig, &first, b"late");
    drop(first);
    let outcome = a.cq.poll_one();
    let Some(Err(CompletionError::Undelivered(message))) = outcome else {
        panic!("{outcome:?}")
    };
    assert_eq!(message.payload(), b"late");
    assert_eq!(&contents(&second, 0), b"kept");
}

#[test]
fn a_reset_of_one_device_leaves_the_memory_to_the_other() {
    let (rig, [a, mut b]) = rails();
    let first = a.device.allocate(2, Access::REMOTE_WRITE).unwrap();
    let second = first.share_with(&b.device, Access::REMOTE_WRITE).unwrap();
    rig.nic.sim().reset_device(0).unwrap();
    drop((first, a));
    b.write(&rig, &second, 0, b"ok").unwrap();
    assert_eq!((&contents(&second, 0), second.is_shared()), (b"ok", false));
}

#[test]
fn a_refusal_leaves_the_first_region_as_it_was() {
    let (rig, [mut a, b]) = rails();
    let region = a.device.allocate(2, Access::REMOTE_WRITE).unwrap();
    let unknown = Access::from_bits_retain(1 << 9);
    assert_says(region.share_with(&b.device, unknown), "no right");
    assert!(!region.is_shared());
    a.write(&rig, &region, 0, b"ok").unwrap();

    // SAFETY: `region` outlives it, and no reference to the memory exists.
    let raw = unsafe { a.device.register_raw(region.as_ptr(), 2, Access::empty()) }.unwrap();
    assert_says(raw.share_with(&b.device, Access::empty()), "each device");
}
