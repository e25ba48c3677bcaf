//! From nothing to moving data.

use std::os::unix::net::UnixStream;

use ringbell::verbs::{Address, Device, LinkLayer, SharedOptions};
use ringbell::{Access, Inline, PostError, RC, UC, UD};
use ringbell_sim::Profile;

use crate::{Rig, connect, contents, named};

const LINKS: [(Profile, LinkLayer); 2] = [
    (Profile::INFINIBAND, LinkLayer::InfiniBand),
    (Profile::ROCE, LinkLayer::Ethernet),
];

#[test]
fn every_reliable_operation_works_between_two_devices_on_either_link() {
    for (profile, link_layer) in LINKS {
        let rig = Rig::new(Profile {
            devices: 2,
            ..profile
        });
        let far = Device::open_with(&named(&rig.nic.names()[1])).unwrap();
        assert_eq!(rig.device.port().link_layer, link_layer);
        let local = rig
            .device
            .register(vec![5; 256].into(), Access::LOCAL_WRITE)
            .unwrap();
        let target = far.allocate(256, Access::all()).unwrap();
        let [mut cq, mut far_cq] = [&rig.device, &far].map(|d| d.completion_queue(256).unwrap());
        let (mut qp, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
        let (mut peer, mut receives) = far.queue_pair::<RC>().create(&mut far_cq).unwrap();
        receives
            .batch()
            .push(target.slice(200..).unwrap(), 9)
            .unwrap();

        assert_eq!(qp.batch().nop().push(), Err(PostError::NotReady));
        let (mut near_end, mut far_end) = UnixStream::pair().unwrap();
        std::thread::scope(|threads| {
            threads.spawn(|| peer.connect_over(&mut far_end).unwrap());
            qp.connect_over(&mut near_end).unwrap();
        });

        let at = |offset| target.remote().at(offset).unwrap();
        let slice = |offset: usize| local.slice(offset..offset + 8).unwrap();
        let mut batch = qp.batch();
        batch.write(slice(0), at(0)).push().unwrap();
        batch.fetch_add(slice(8), at(64), 40).push().unwrap();
        batch
            .compare_swap(slice(16), at(64), 40, 42)
            .push()
            .unwrap();
        batch.read(slice(24), at(64)).fence().push().unwrap();
        batch.send(Inline(b"hello")).signal(1).push().unwrap();
        batch.ring();

        assert_eq!(
            (rig.succeeded(&mut cq), rig.succeeded(&mut far_cq)),
            (vec![1], vec![9])
        );
        assert_eq!(
            (contents(&target, 0), contents(&target, 200)),
            ([5; 8], *b"hello")
        );
        let results = [8, 16, 24].map(|at| qp.atomics().unwrap().decode(contents(&local, at)));
        assert_eq!(results, [0, 40, 42]);
    }
}

#[test]
fn unreliable_transports_work_on_either_link() {
    for (profile, _) in LINKS {
        let rig = Rig::new(profile);
        let memory = rig.device.allocate(4096, Access::REMOTE_WRITE).unwrap();
        let mut cq = rig.device.completion_queue(1024).unwrap();

        let [(mut a, _), (mut b, _)] =
            [(); 2].map(|()| rig.device.queue_pair::<UC>().create(&mut cq).unwrap());
        connect(&mut a, &mut b);
        a.batch()
            .write(Inline(b"uc"), memory.remote().at(0).unwrap())
            .signal(1)
            .push()
            .unwrap();

        let datagram = || rig.device.queue_pair::<UD>();
        let (mut c, _) = datagram().create(&mut cq).unwrap();
        let (d, mut receives) = datagram().queue_key(77).create(&mut cq).unwrap();
        receives
            .batch()
            .push(memory.slice(100..200).unwrap(), 3)
            .unwrap();
        let address = Address::from_bytes(&d.address().to_bytes()).unwrap();
        assert_eq!(address, d.address());
        let to = c.destination(&address).unwrap();
        c.batch()
            .send_to(Inline(b"ud"), &to)
            .signal(2)
            .push()
            .unwrap();

        assert_eq!(rig.succeeded(&mut cq), [1, 2, 3]);
        assert_eq!(
            (contents(&memory, 0), contents(&memory, 140)),
            (*b"uc", *b"ud")
        );
    }
}

#[test]
fn blueflame_is_used_only_on_a_register_that_is_ours() {
    for device_has_it in [true, false] {
        let rig = Rig::new(Profile {
            blueflame: device_has_it,
            ..Profile::INFINIBAND
        });
        let mut cq = rig.device.completion_queue(1024).unwrap();
        let domain = rig.device.thread_domain().unwrap();
        let builder = || rig.device.queue_pair::<RC>();
        let (mut own, _) = builder().create(&mut cq).unwrap();
        let (mut plain, _) = builder().blueflame(false).create(&mut cq).unwrap();
        let [(mut a, _), (mut b, _)] =
            [(); 2].map(|()| builder().thread_domain(&domain).create(&mut cq).unwrap());

        let doorbells = [own.doorbell(), plain.doorbell(), a.doorbell()];
        assert_eq!(
            doorbells.map(|d| d.has_blueflame()),
            [device_has_it, false, device_has_it]
        );
        assert!(std::ptr::eq(a.doorbell(), b.doorbell()));

        connect(&mut own, &mut a);
        connect(&mut plain, &mut b);
        for (id, mut batch) in (0..).zip([own.batch(), plain.batch(), a.batch(), b.batch()]) {
            batch.nop().signal(id).push().unwrap();
        }
        assert_eq!(rig.succeeded(&mut cq), [0, 1, 2, 3]);
    }
}

#[test]
fn many_qps_share_a_receive_queue_that_completes_apart_from_sends() {
    const QPS: u64 = 40;
    let rig = Rig::new(Profile::INFINIBAND);
    let memory = rig.device.allocate(4096, Access::LOCAL_WRITE).unwrap();
    let [mut sends, mut arrivals] = [(); 2].map(|()| rig.device.completion_queue(256).unwrap());
    let mut shared = rig
        .device
        .shared_receive_queue(&SharedOptions::default())
        .unwrap();

    let mut qps = Vec::new();
    for number in 0..QPS {
        let start = 8 * number as usize;
        shared
            .batch()
            .push(memory.slice(start..start + 8).unwrap(), number)
            .unwrap();
        let builder = rig
            .device
            .queue_pair::<RC>()
            .send_depth(4)
            .receive_cq(&mut arrivals);
        let mut qp = builder.create_on(&shared, &mut sends).unwrap();
        qp.connect(&qp.address()).unwrap();
        qp.batch()
            .send(Inline(&number.to_be_bytes()))
            .signal(number)
            .push()
            .unwrap();
        qps.push(qp);
    }

    let all: Vec<_> = (0..QPS).collect();
    assert_eq!(
        (rig.succeeded(&mut sends), rig.succeeded(&mut arrivals)),
        (all.clone(), all.clone())
    );
    let mut received: Vec<_> = (0..QPS as usize)
        .map(|at| u64::from_be_bytes(contents(&memory, 8 * at)))
        .collect();
    received.sort_unstable();
    assert_eq!(received, all);
}

#[test]
fn device_memory_gets_small_messages_with_scatter_to_cqe_off() {
    let rig = Rig::new(Profile::INFINIBAND);
    let gpu = rig.nic.sim().device_memory(4096).unwrap();
    // SAFETY: the memory outlives its registration, and nothing here has the CPU touch it.
    let region = unsafe {
        let api = ringbell::verbs::sys::Api::new("libmlx5.so.1").unwrap();
        let keys = *api.ibv_reg_mr(rig.device.as_raw(), gpu.as_ptr().cast(), 4096, 1);
        let registration = ringbell::Registration {
            address: gpu.address() as u64,
            len: 4096,
            local_key: ringbell::LocalKey(keys.lkey),
            remote_key: ringbell::RemoteKey(keys.rkey),
            access: Access::LOCAL_WRITE,
        };
        ringbell::Region::device(registration).unwrap()
    };
    let mut cq = rig.device.completion_queue(256).unwrap();
    let builder = rig.device.queue_pair::<RC>().scatter_to_cqe(false);
    let (mut qp, mut receives) = builder.create(&mut cq).unwrap();
    qp.connect(&qp.address()).unwrap();

    receives.batch().push(region.slice(..).unwrap(), 1).unwrap();
    qp.batch().send(Inline(b"gpu")).push().unwrap();
    assert_eq!(
        (rig.succeeded(&mut cq), gpu.read(0, 3)),
        (vec![1], b"gpu".to_vec())
    );
}
