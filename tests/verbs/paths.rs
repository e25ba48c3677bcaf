//! Ports, paths and peers' limits: each setting takes effect, or is refused by name.

use std::time::Duration;

use ringbell::verbs::{
    Address, CompletionQueue, Device, DeviceOptions, Path, QueuePair, RoceVersion,
};
use ringbell::{Access, CompletionError, Inline, PostError, RC, Status, Transport, UC, UD};
use ringbell_sim::{Fault, Profile};

use crate::{Rig, assert_says, connect, named};

const PARTITIONS: Profile = Profile {
    partitions: true,
    ..Profile::INFINIBAND
};
const UNEQUAL: Profile = Profile {
    unequal_limits: true,
    devices: 2,
    ..Profile::INFINIBAND
};

/// Each of the fields that the NIC keeps, away from its default.
fn unusual() -> Path {
    Path {
        service_level: 3,
        traffic_class: 104,
        hop_limit: 9,
        timeout: 20,
        retries: 3,
        receiver_retries: 0,
        receiver_delay: 5,
        ..Default::default()
    }
}

fn sender<T: Transport>(device: &Device) -> (QueuePair<T>, CompletionQueue) {
    let mut cq = device.completion_queue(256).unwrap();
    (device.queue_pair().create_sender(&mut cq).unwrap(), cq)
}

fn second_device(rig: &Rig) -> Device {
    Device::open_with(&named(&rig.nic.names()[1])).unwrap()
}

/// Connects a QP of each device, and says how a WRITE from the first ends.
fn write_between(rig: &Rig, near: &Device, far: &Device) -> Result<(), Status> {
    let ((mut a, mut cq), (mut b, _cq)) = (sender::<RC>(near), sender::<RC>(far));
    connect(&mut a, &mut b);
    let [from, to] = [near, far].map(|it| it.allocate(4096, Access::REMOTE_WRITE).unwrap());
    let (from, to) = (from.slice(..).unwrap(), to.remote().at(0).unwrap());
    a.batch().write(from, to).signal(1).push().unwrap();
    match rig.settle(&mut cq)[..] {
        [Ok(_)] => Ok(()),
        [Err(CompletionError::Failed(failure))] => Err(failure.status),
        ref other => panic!("{other:?}"),
    }
}

#[test]
fn the_default_pkey_is_a_full_member_and_another_can_be_chosen() {
    let rig = Rig::new(PARTITIONS);
    let open = |pkey| {
        Device::open_with(&DeviceOptions {
            pkey: Some(pkey),
            ..named(rig.nic.name())
        })
    };
    let chosen = |device: &Device| (device.port().pkey, device.port().pkey_index);
    let [other, limited] = [0x0001, 0x0002].map(|pkey| open(pkey).unwrap());
    let all = [&rig.device, &other, &limited].map(chosen);
    assert_eq!(all, [(0xffff, 2), (0x8001, 1), (0x0002, 3)]);
    assert_eq!(write_between(&rig, &rig.device, &rig.device), Ok(()));
    assert_eq!(write_between(&rig, &other, &other), Ok(()));
    assert_eq!(
        write_between(&rig, &other, &rig.device),
        Err(Status::RetryExceeded)
    );
    assert_says(open(0x8002), "[7fff, 8001, ffff, 0002]");
}

#[test]
fn a_new_qp_follows_its_address_to_another_gid_slot() {
    let rig = Rig::new(Profile::ROCE);
    for index in [6, 3] {
        let (mut early, _cq) = sender::<RC>(&rig.device);
        rig.nic.sim().move_gids(0).unwrap();
        early.connect(&early.address()).unwrap();
        let settings = rig.nic.sim().qp_settings(early.qp_number()).unwrap();
        assert_eq!((settings.gid_index, settings.roce_v2), (index, true));
        assert_eq!(write_between(&rig, &rig.device, &rig.device), Ok(()));
    }
}

#[test]
fn roce_v1_to_v2_is_refused_unless_the_peer_does_not_say() {
    let rig = Rig::new(Profile::ROCE);
    let options = DeviceOptions {
        gid_index: Some(2),
        ..named(rig.nic.name())
    };
    let (mut v1, _cq) = sender::<RC>(&Device::open_with(&options).unwrap());
    let (mut v2, _cq) = sender::<RC>(&rig.device);
    let over_the_wire = |qp: &QueuePair| Address::from_bytes(&qp.address().to_bytes()).unwrap();
    assert_eq!(over_the_wire(&v1).roce_version(), Some(RoceVersion::V1));
    assert_says(
        v1.connect(&over_the_wire(&v2)),
        "RoCE v1 and the other RoCE v2",
    );
    assert_says(
        v2.connect(&over_the_wire(&v1)),
        "RoCE v1 and the other RoCE v2",
    );
    v2.connect(&Address {
        lid: 0,
        ..v1.address()
    })
    .unwrap();
}

#[test]
fn the_first_format_of_an_address_connects_without_ece() {
    let rig = Rig::new(Profile::ROCE);
    let [(mut a, _a), (mut b, _b)] = [0; 2].map(|_| sender::<RC>(&rig.device));
    let mut bytes =
        *b"RBA1............\x02\x10\x01\x01\0\0\x10\0\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01";
    let words = [b.qp_number(), b.address().first_psn, 0x1111_1111];
    bytes[4..16].copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
    let ours = b.address().to_bytes();
    // Only the queue key and the LID differ, which a connection on Ethernet never read.
    for same in [0..12, 16..20, 22..40] {
        assert_eq!(ours[same.clone()], bytes[same]);
    }
    a.connect(&Address::from_bytes(&bytes).unwrap()).unwrap();
    b.connect(&b.address()).unwrap();
    let ece = |qp: &QueuePair| rig.nic.sim().qp_settings(qp.qp_number()).unwrap().ece;
    assert_eq!((ece(&a), ece(&b)), (0, 0x3000_0002));
}

#[test]
fn every_field_of_a_path_reaches_an_rc_qp() {
    for profile in [Profile::INFINIBAND, Profile::ROCE] {
        let rig = Rig::new(profile);
        let (mut qp, _cq) = sender::<RC>(&rig.device);
        qp.connect_with(&qp.address(), &unusual()).unwrap();
        let got = rig.nic.sim().qp_settings(qp.qp_number()).unwrap();
        assert_eq!(
            (got.service_level, got.traffic_class, got.hop_limit),
            (3, 104, 9)
        );
        let got = got.retries;
        assert_eq!(
            [
                got.timeout,
                got.retry_count,
                got.rnr_retry,
                got.min_rnr_timer
            ],
            [20, 3, 0, 5]
        );
    }
}

#[test]
fn unreliable_transports_refuse_retries_by_name() {
    let rig = Rig::new(Profile::ROCE);
    let ((mut uc, _uc), (ud, _ud)) = (sender::<UC>(&rig.device), sender::<UD>(&rig.device));
    let usual = Path::default();
    for (path, name) in [
        (
            Path {
                timeout: 20,
                ..usual
            },
            "`timeout`",
        ),
        (
            Path {
                retries: 3,
                ..usual
            },
            "`retries`",
        ),
        (
            Path {
                receiver_retries: 3,
                ..usual
            },
            "`receiver_retries`",
        ),
        (
            Path {
                receiver_delay: 3,
                ..usual
            },
            "`receiver_delay`",
        ),
    ] {
        assert_says(uc.connect_with(&uc.address(), &path), name);
        assert_says(ud.destination_with(&ud.address(), &path), name);
    }
    let marked = Path {
        traffic_class: 104,
        retries: 0,
        ..usual
    };
    uc.connect_with(&uc.address(), &marked).unwrap();
    assert_eq!(
        rig.nic
            .sim()
            .qp_settings(uc.qp_number())
            .unwrap()
            .traffic_class,
        104
    );
}

#[test]
fn the_default_path_outlasts_a_short_outage_and_not_a_long_one() {
    for (seconds, expected) in [(5, Ok(())), (10, Err(Status::RetryExceeded))] {
        let rig = Rig::new(Profile {
            devices: 2,
            ..Profile::INFINIBAND
        });
        let time = Some(Duration::from_secs(seconds));
        rig.nic.sim().add_fault(Fault::Cut { nth: 1, time });
        assert_eq!(
            write_between(&rig, &rig.device, &second_device(&rig)),
            expected
        );
    }
}

#[test]
fn a_connection_takes_the_lower_limits_of_its_ends() {
    let rig = Rig::new(UNEQUAL);
    let small = second_device(&rig);
    assert_eq!(write_between(&rig, &rig.device, &small), Ok(()));
    let mut cq = rig.device.completion_queue(256).unwrap();
    let builder = || rig.device.queue_pair::<RC>();
    let mut near = builder()
        .mtu(512)
        .max_reads(2)
        .create_sender(&mut cq)
        .unwrap();
    let (mut far, _cq) = sender::<RC>(&small);
    connect(&mut near, &mut far);
    let limits = |qp: &QueuePair| {
        let got = rig.nic.sim().qp_settings(qp.qp_number()).unwrap();
        (got.mtu, got.max_rd_atomic, got.max_dest_rd_atomic)
    };
    assert_eq!([limits(&near), limits(&far)], [(512, 4, 2), (512, 2, 4)]);
    assert_says(builder().mtu(8192).create_sender(&mut cq), "mtu is 8192");
    assert_says(
        builder().max_reads(3).create_sender(&mut cq),
        "power of two",
    );
}

#[test]
fn a_datagram_above_the_peers_mtu_is_refused() {
    let rig = Rig::new(UNEQUAL);
    let small = second_device(&rig);
    let (mut qp, _cq) = sender::<UD>(&rig.device);
    let mut cq = small.completion_queue(256).unwrap();
    let (peer, mut receives) = small.queue_pair::<UD>().create(&mut cq).unwrap();
    let [outbox, inbox] = [&rig.device, &small].map(|it| it.allocate(4096, Access::all()).unwrap());
    receives.batch().push(inbox.slice(..).unwrap(), 1).unwrap();
    let to = qp.destination(&peer.address()).unwrap();
    qp.batch().send_to(Inline(&[]), &to).push().unwrap();
    let mut send = |len| qp.batch().send_to(outbox.slice(..len).unwrap(), &to).push();
    assert_eq!(rig.succeeded(&mut cq), [1]);
    receives.batch().push(inbox.slice(..).unwrap(), 2).unwrap();
    assert_eq!(
        (send(1025), send(1024)),
        (Err(PostError::MessageTooLong), Ok(()))
    );
    assert_eq!(rig.succeeded(&mut cq), [2]);
}

#[test]
fn relaxed_ordering_reaches_the_nic_only_when_asked_for() {
    let rig = Rig::new(Profile::INFINIBAND);
    for access in [Access::all(), Access::all() | Access::RELAXED_ORDERING] {
        let region = rig.device.allocate(8, access).unwrap();
        let flags = rig.nic.sim().access_flags(region.remote().key.0).unwrap();
        assert_eq!(
            (flags, region.registration().access),
            (access.bits(), access)
        );
        assert_eq!(region.remote().access.bits(), 0x1f);
    }
    assert_eq!(
        Access::RELAXED_ORDERING.bits(),
        ringbell::verbs::sys::IBV_ACCESS_RELAXED_ORDERING
    );
    assert_says(
        rig.device.allocate(8, Access::from_bits_retain(1 << 6)),
        "no right or option",
    );
}

#[cfg(feature = "dc")]
mod dc {
    use ringbell::DC;
    use ringbell::verbs::DcTargetOptions;

    use super::*;

    #[test]
    fn a_path_takes_effect_on_the_initiator_and_the_target_or_is_refused() {
        let rig = Rig::new(Profile::ROCE);
        let (plain, mut cq) = sender::<DC>(&rig.device);
        let receives = rig
            .device
            .shared_receive_queue(&Default::default())
            .unwrap();
        let options = DcTargetOptions {
            path: unusual(),
            ..Default::default()
        };
        let target = rig
            .device
            .dc_target_with(&receives, &mut cq, 7, &options)
            .unwrap();
        let got = rig
            .nic
            .sim()
            .qp_settings(target.address().qp_number)
            .unwrap();
        assert_eq!(
            (got.traffic_class, got.hop_limit, got.retries.min_rnr_timer),
            (104, 9, 5)
        );
        assert_says(
            plain.destination(&target.address(), 7, &unusual()),
            "`timeout`",
        );
        let level = Path {
            service_level: 3,
            ..Default::default()
        };
        assert_says(
            plain.destination(&target.address(), 7, &level),
            "`service_level`",
        );

        let builder = rig.device.queue_pair::<DC>().path(&unusual());
        let mut qp = builder.create_sender(&mut cq).unwrap();
        let got = rig.nic.sim().qp_settings(qp.qp_number()).unwrap();
        assert_eq!(
            [
                got.service_level,
                got.retries.timeout,
                got.retries.retry_count
            ],
            [3, 20, 3]
        );
        let to = qp.destination(&target.address(), 7, &unusual()).unwrap();
        qp.batch().to(&to).send(Inline(&[])).push().unwrap();
        let [Err(CompletionError::Failed(failure))] = rig.settle(&mut cq)[..] else {
            panic!("the SEND waits for a receive")
        };
        assert_eq!(failure.status, Status::ReceiverNotReady);
    }

    #[test]
    fn a_targets_lower_limits_are_named_and_can_be_met() {
        let rig = Rig::new(UNEQUAL);
        let (small, mut cq) = (
            second_device(&rig),
            rig.device.completion_queue(1024).unwrap(),
        );
        let receives = small.shared_receive_queue(&Default::default()).unwrap();
        let mut far_cq = small.completion_queue(256).unwrap();
        let target = small.dc_target(&receives, &mut far_cq, 7).unwrap();
        let builder = || rig.device.queue_pair::<DC>();
        let reach = |qp: &QueuePair<DC>| qp.destination(&target.address(), 7, &Path::default());
        assert_says(reach(&builder().create_sender(&mut cq).unwrap()), "`mtu`");
        let [near, far] = [&rig.device, &small].map(|it| it.allocate(4096, Access::all()).unwrap());
        for builder in [builder(), builder().max_reads(2)] {
            let mut qp = builder.mtu(1024).create_sender(&mut cq).unwrap();
            let (to, from) = (reach(&qp).unwrap(), far.remote().at(0).unwrap());
            let (into, mut batch) = (near.slice(..8).unwrap(), qp.batch());
            for id in 0..24 {
                let pushed = match id / 8 {
                    0 => batch.to(&to).read(into, from).signal(id).push(),
                    1 => batch.to(&to).fetch_add(into, from, 1).signal(id).push(),
                    _ => batch.to(&to).write(into, from).signal(id).push(),
                };
                pushed.unwrap();
            }
            batch.ring();
            assert_eq!(rig.succeeded(&mut cq).len(), 24);
        }
    }

    #[test]
    fn a_depth_that_only_the_kernel_limits_is_lowered_unless_it_was_chosen() {
        let rig = Rig::new(UNEQUAL);
        rig.nic.sim().set_platform(ringbell_sim::Platform {
            capability_query: false,
            ..Default::default()
        });
        let mut cq = rig.device.completion_queue(1024).unwrap();
        let builder = || rig.device.queue_pair::<DC>();
        let depth = |qp: QueuePair<DC>| qp.address().max_reads;
        assert_eq!(depth(builder().create_sender(&mut cq).unwrap()), 8);
        assert_eq!(
            depth(builder().max_reads(4).create_sender(&mut cq).unwrap()),
            4
        );
        assert_says(
            builder().max_reads(16).create_sender(&mut cq),
            "lower `max_reads`",
        );
    }
}

#[cfg(feature = "xrc")]
#[test]
fn the_two_ends_of_an_xrc_connection_take_a_whole_path_between_them() {
    let rig = Rig::new(Profile::ROCE);
    let (mut qp, _cq) = sender::<ringbell::XRC>(&rig.device);
    let domain = rig.device.xrc_domain(None).unwrap();
    let target = domain.accept(&qp.address(), &unusual()).unwrap();
    qp.connect_with(&target.address(), &unusual()).unwrap();
    let settings = |address: Address| rig.nic.sim().qp_settings(address.qp_number).unwrap();
    let (near, far) = (settings(qp.address()), settings(target.address()));
    assert_eq!(
        [
            near.traffic_class,
            far.traffic_class,
            far.retries.min_rnr_timer
        ],
        [104, 104, 5]
    );
    let got = near.retries;
    assert_eq!([got.timeout, got.retry_count, got.rnr_retry], [20, 3, 0]);
}

#[test]
fn a_new_qp_has_the_ports_new_subnet_prefix() {
    let rig = Rig::new(Profile::INFINIBAND);
    let before = sender::<RC>(&rig.device).0.address();
    rig.nic.sim().move_gids(0).unwrap();
    let after = sender::<RC>(&rig.device).0.address();
    assert_eq!(after.lid, before.lid);
    assert_eq!(
        [before, after].map(|it| it.gid.segments()[0]),
        [0xfe80, 0xfec0]
    );
}

/// These bytes never change: peers that run other versions write and read them.
#[test]
fn addresses_and_regions_keep_their_bytes() {
    let bytes = b"RBA1\0\x01\x02\x03\0\x04\x05\x06\x11\x11\x11\x11\x02\x10\0\0\0\x01\x10\0\
                  \xfe\x80\0\0\0\0\0\0\0\x02\xc9\xff\xfe\x51\0\x01";
    let rig = Rig::new(Profile::INFINIBAND);
    let address = Address {
        qp_number: 0x01_0203,
        first_psn: 0x04_0506,
        ..sender::<RC>(&rig.device).0.address()
    };
    assert_eq!(&address.to_bytes(), bytes);
    assert_eq!(Address::from_bytes(bytes).unwrap(), address);

    let bytes = b"\x40\x01\x02\x03\x04\x05\x06\x07\0\0\0\0\0\0\x01\0\x0a\x0b\x0c\x0d\0\0\0\x1f";
    let options = Access::RELAXED_ORDERING | Access::VIRTUAL_ADDRESS;
    let region = rig.device.allocate(256, Access::all() | options).unwrap();
    let remote = ringbell::RemoteRegion {
        address: 0x4001_0203_0405_0607,
        key: ringbell::RemoteKey(0x0a0b_0c0d),
        ..region.remote()
    };
    assert_eq!(&remote.to_bytes(), bytes);
    assert_eq!(ringbell::RemoteRegion::from_bytes(bytes), remote);
}
