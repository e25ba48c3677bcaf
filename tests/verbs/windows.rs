//! Memory windows, as the NIC enforces them.

use ringbell::verbs::{CompletionQueue, QueuePair, ReceiveQueue, Region, Window};
use ringbell::{Access, Inline, Operation, PostError, RC, RemoteRegion, Transfer, WindowType};
use ringbell_sim::Profile;

use crate::{Rig, connect, contents};

const RIGHTS: [Access; 3] = [
    Access::REMOTE_READ,
    Access::REMOTE_WRITE,
    Access::REMOTE_ATOMIC,
];

/// Fields drop in order.
struct House {
    window: Window,
    owner: QueuePair<RC>,
    receives: ReceiveQueue,
    guest: QueuePair<RC>,
    cq: CompletionQueue,
    region: Region,
    rig: Rig,
}

impl House {
    fn new(kind: WindowType) -> Self {
        let rig = Rig::new(Profile::INFINIBAND);
        let (device, mut cq) = (&rig.device, rig.device.completion_queue(1024).unwrap());
        let (mut owner, receives) = device.queue_pair::<RC>().create(&mut cq).unwrap();
        let mut guest = device.queue_pair::<RC>().create_sender(&mut cq).unwrap();
        connect(&mut owner, &mut guest);
        let rights = Access::LOCAL_WRITE | Access::WINDOWS;
        Self {
            window: device.window(kind).unwrap(),
            region: device.allocate(4096, rights).unwrap(),
            owner,
            receives,
            guest,
            cq,
            rig,
        }
    }

    fn done(&mut self) -> Vec<Operation> {
        let outcomes = self.rig.settle(&mut self.cq).into_iter();
        outcomes.map(|it| it.unwrap().operation()).collect()
    }

    fn open(&mut self, len: usize, access: Access, zero_based: bool) -> RemoteRegion {
        let binding = (self.window.binding(&self.region, 128..128 + len, access)).unwrap();
        let binding = if zero_based {
            binding.zero_based()
        } else {
            binding
        };
        let remote = binding.remote();
        self.owner.batch().bind(binding).signal(0).push().unwrap();
        assert_eq!(self.done(), [Operation::Bind]);
        remote
    }

    /// Whether the NIC lets the guest use this right on a word, whatever it has been told.
    fn admits(&mut self, mut remote: RemoteRegion, right: Access, offset: u64) -> bool {
        (remote.access, remote.len) = (Access::all(), 4096);
        let (word, at) = (self.region.slice(..8).unwrap(), remote.at(offset).unwrap());
        let mut batch = self.guest.batch();
        let pushed = match right {
            Access::REMOTE_READ => batch.read(word, at).signal(0).push(),
            Access::REMOTE_WRITE => batch.write(Inline(b"a window"), at).signal(0).push(),
            _ => batch.fetch_add(word, at, 1).signal(0).push(),
        };
        batch.ring();
        pushed.unwrap();
        self.rig.nic.sim().run();
        self.rig.nic.sim().take_violations();
        self.cq.poll_one().unwrap().is_ok()
    }
}

#[test]
fn a_window_opens_just_its_range_with_just_its_rights() {
    for kind in [WindowType::One, WindowType::Two] {
        for (granted, used) in RIGHTS
            .into_iter()
            .flat_map(|it| RIGHTS.map(|used| (it, used)))
        {
            let mut house = House::new(kind);
            let zero_based = kind == WindowType::Two && used == Access::REMOTE_WRITE;
            let remote = house.open(64, granted | Access::LOCAL_WRITE, zero_based);
            assert_eq!((remote.len, remote.access), (64, granted));
            assert_eq!(remote.address == 0, zero_based);
            assert_eq!(house.admits(remote, used, 56), granted == used);
            let written = [granted, used] == [Access::REMOTE_WRITE; 2];
            assert_eq!(&contents(&house.region, 184) == b"a window", written);
            assert!(granted != used || !house.admits(remote, used, 64));
        }
    }
}

#[test]
fn a_window_closes_in_each_way_and_opens_again_under_another_key() {
    for way in 0..3 {
        let mut house = House::new([WindowType::One, WindowType::Two, WindowType::Two][way]);
        let (mut keys, mut last) = (Vec::new(), None);
        for _ in 0..=256 {
            let remote = *last.insert(house.open(64, Access::REMOTE_READ, false));
            assert!(house.admits(remote, Access::REMOTE_READ, 0));
            keys.push(house.window.key());
            if way == 1 {
                (house.owner.batch().invalidate(remote.key).signal(0).push()).unwrap();
                assert_eq!(house.done(), [Operation::Invalidate]);
            } else if way == 2 {
                house.receives.batch().push(&[], 0).unwrap();
                (house
                    .guest
                    .batch()
                    .send_invalidate(Inline(&[]), remote.key)
                    .push())
                .unwrap();
                let closed = house.rig.settle(&mut house.cq)[0].unwrap().invalidated();
                assert_eq!(closed, Some(remote.key));
            }
        }
        assert_eq!(keys.iter().rposition(|&key| key == keys[0]), Some(256));
        assert!(!keys[1..256].contains(&keys[0]));
        if way == 0 {
            house.open(0, Access::empty(), false);
        }
        assert!(!house.admits(last.unwrap(), Access::REMOTE_READ, 0));
    }
}

/// The sim reports a request that lacks the fence.
#[test]
fn whatever_follows_a_bind_waits_for_it() {
    let mut house = House::new(WindowType::One);
    let target = house.rig.device.allocate(64, Access::all()).unwrap();
    let (remote, word) = (
        target.remote(),
        Transfer {
            len: 8,
            ..Default::default()
        },
    );
    for way in 0..3 {
        house.open(64, Access::REMOTE_READ, false);
        let mut batch = house.owner.batch();
        let beyond = Transfer { len: 65, ..word };
        assert!(
            batch
                .write_bulk(&house.region, &remote, &[beyond], 0)
                .is_err()
        );
        assert!(
            batch
                .write(Inline(&[0; 2]), remote.at(63).unwrap())
                .push()
                .is_err()
        );
        match way {
            0 => assert_eq!(
                batch.write_bulk(&house.region, &remote, &[word; 9], 0),
                Ok(9)
            ),
            1 => batch.nop().fence().signal(8).push().unwrap(),
            _ => batch.nop().signal(8).push().unwrap(),
        }
        batch.ring();
        assert_eq!(house.rig.succeeded(&mut house.cq), [8]);
    }
}

#[test]
fn a_binding_cannot_exceed_its_region() {
    let mut house = House::new(WindowType::Two);
    let key = house.window.key();
    for (own, len, asked, refusal) in [
        (
            Access::WINDOWS,
            8,
            Access::REMOTE_WRITE,
            PostError::NotWritable,
        ),
        (
            Access::WINDOWS,
            8,
            Access::REMOTE_ATOMIC,
            PostError::NotWritable,
        ),
        (
            Access::WINDOWS,
            9,
            Access::REMOTE_READ,
            PostError::OutOfBounds,
        ),
        (
            Access::LOCAL_WRITE,
            8,
            Access::REMOTE_READ,
            PostError::NotBindable,
        ),
    ] {
        let region = house.rig.device.allocate(8, own).unwrap();
        assert_eq!(
            house.window.binding(&region, ..len, asked).err(),
            Some(refusal)
        );
    }
    assert_eq!(house.window.key(), key);

    const MOST: usize = 1 << 31;
    let huge = house
        .rig
        .device
        .allocate(MOST + 1, Access::WINDOWS)
        .unwrap();
    let mut bind = |len| {
        house
            .window
            .binding(&huge, ..len, Access::REMOTE_READ)
            .err()
    };
    assert_eq!(
        [bind(MOST), bind(MOST + 1)],
        [None, Some(PostError::WindowTooLong)]
    );
}

#[test]
fn a_failure_tells_a_bind_from_an_invalidation() {
    let mut house = House::new(WindowType::Two);
    let (sim, status) = (house.rig.nic.sim(), ringbell_sim::Status::RETRY_EXC_ERR);
    sim.fail_request(house.owner.qp_number(), 1, status)
        .unwrap();
    let binding = (house
        .window
        .binding(&house.region, ..8, Access::REMOTE_READ))
    .unwrap();
    let (key, mut batch) = (binding.remote().key, house.owner.batch());
    batch.bind(binding).push().unwrap();
    batch.invalidate(key).push().unwrap();
    batch.ring();
    let failed = |outcome| match outcome {
        Err(ringbell::CompletionError::Failed(failure)) => failure.operation,
        other => panic!("not a failure: {other:?}"),
    };
    assert_eq!(
        Vec::from_iter(house.rig.settle(&mut house.cq).into_iter().map(failed)),
        [Operation::Bind, Operation::Invalidate]
    );
}
