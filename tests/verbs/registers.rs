//! Default QPs on machines with few doorbell registers, or no write combining.

use ringbell::verbs::{CompletionQueue, Device, DeviceOptions, DoorbellKind, QueuePair};
use ringbell::{Access, Inline, RC};
use ringbell_sim::Profile;

use crate::{Rig, assert_says, contents, named};

fn default_qps(device: &Device, count: usize) -> (Vec<QueuePair>, CompletionQueue) {
    let mut cq = device.completion_queue(256 * count as u32).unwrap();
    let create = |_| {
        let (mut qp, _) = device.queue_pair::<RC>().create(&mut cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        qp
    };
    ((0..count).map(create).collect(), cq)
}

/// Each QP writes a byte of its own, from one of four threads.
fn assert_all_work(rig: &Rig, qps: &mut [QueuePair], cq: &mut CompletionQueue) {
    let (count, share) = (qps.len(), qps.len().div_ceil(4));
    let target = rig.device.allocate(count, Access::REMOTE_WRITE).unwrap();
    std::thread::scope(|threads| {
        for (first, qps) in (0..).step_by(share).zip(qps.chunks_mut(share)) {
            let target = target.remote();
            threads.spawn(move || {
                for (id, qp) in (first..).zip(qps) {
                    let to = target.at(id).unwrap();
                    qp.batch()
                        .write(Inline(&[1]), to)
                        .signal(id)
                        .push()
                        .unwrap();
                }
            });
        }
    });
    assert!(rig.succeeded(cq).into_iter().eq(0..count as u64));
    assert!((0..count).all(|at| contents(&target, at) == [1]));
}

fn kinds(qps: &[QueuePair]) -> Vec<(DoorbellKind, usize)> {
    let runs = qps.chunk_by(|a, b| a.doorbell_kind() == b.doorbell_kind());
    for qp in qps {
        let says_blueflame = qp.doorbell_kind() == DoorbellKind::BlueFlame;
        assert_eq!(qp.doorbell().has_blueflame(), says_blueflame);
    }
    runs.map(|run| (run[0].doorbell_kind(), run.len()))
        .collect()
}

#[test]
fn four_thousand_default_qps_take_few_registers() {
    use DoorbellKind::*;
    let rig = Rig::new(Profile::INFINIBAND);
    let (mut qps, mut cq) = default_qps(&rig.device, 4096);
    assert_eq!(kinds(&qps), [(BlueFlame, 16), (RegisterLimit, 4080)]);
    assert_eq!(rig.nic.sim().doorbell_pages_used(0).unwrap(), 1 + 16);
    assert_all_work(&rig, &mut qps, &mut cq);

    qps.remove(0);
    let (heir, _) = rig.device.queue_pair::<RC>().create(&mut cq).unwrap();
    assert_eq!(heir.doorbell_kind(), BlueFlame);
}

#[test]
fn max_registers_says_how_many_qps_get_blueflame() {
    use DoorbellKind::*;
    let rig = Rig::new(Profile::INFINIBAND);
    let options = DeviceOptions {
        max_registers: 20,
        ..named(rig.nic.name())
    };
    let (qps, _cq) = default_qps(&Device::open_with(&options).unwrap(), 21);
    assert_eq!(kinds(&qps), [(BlueFlame, 20), (RegisterLimit, 1)]);
    assert!(RegisterLimit.to_string().contains("`max_registers`"));
}

#[test]
fn qps_share_a_register_once_the_nic_has_no_more() {
    use DoorbellKind::*;
    let rig = Rig::new(Profile {
        doorbell_pages: 4,
        ..Profile::INFINIBAND
    });
    let (mut qps, mut cq) = default_qps(&rig.device, 40);
    assert_eq!(kinds(&qps), [(BlueFlame, 5), (RegistersUsedUp, 35)]);
    assert_all_work(&rig, &mut qps, &mut cq);
    assert_says(rig.device.thread_domain(), "no doorbell register is left");
}

#[test]
fn thread_domains_leave_a_register_for_default_qps() {
    let rig = Rig::new(Profile {
        doorbell_pages: 3,
        ..Profile::INFINIBAND
    });
    let domains: Vec<_> = std::iter::from_fn(|| rig.device.thread_domain().ok()).collect();
    let (mut qps, mut cq) = default_qps(&rig.device, 8);
    assert_eq!(
        (domains.len(), kinds(&qps)),
        (3, vec![(DoorbellKind::RegistersUsedUp, 8)])
    );
    assert_all_work(&rig, &mut qps, &mut cq);
}

#[test]
fn a_nic_with_no_register_for_any_qp_is_named() {
    let rig = Rig::new(Profile {
        doorbell_pages: 1,
        ..Profile::INFINIBAND
    });
    let mut cq = rig.device.completion_queue(256).unwrap();
    assert_says(
        rig.device.queue_pair::<RC>().create(&mut cq),
        "PF_LOG_BAR_SIZE",
    );
}

#[test]
fn every_kind_of_qp_is_made_without_write_combining() {
    let rig = Rig::new(Profile {
        write_combining: false,
        ..Profile::INFINIBAND
    });
    // SAFETY: the rig's device outlives it.
    let adopted = unsafe { Device::adopt(rig.device.as_raw(), &Default::default()) }.unwrap();
    for device in [&rig.device, &adopted] {
        let (mut qps, mut cq) = default_qps(device, 8);
        assert_eq!(kinds(&qps), [(DoorbellKind::NoWriteCombining, 8)]);
        assert_all_work(&rig, &mut qps, &mut cq);

        let domain = device.thread_domain().unwrap();
        let builder = device.queue_pair::<RC>().thread_domain(&domain);
        let mut qp = builder.create_sender(&mut cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        qp.batch().nop().signal(1).push().unwrap();
        assert_eq!(rig.succeeded(&mut cq), [1]);
    }
}

#[test]
fn an_adopted_device_shares_registers_of_its_own() {
    let rig = Rig::new(Profile::INFINIBAND);
    // SAFETY: the rig's device outlives it.
    let adopted = unsafe { Device::adopt(rig.device.as_raw(), &Default::default()) }.unwrap();
    let mut cq = adopted.completion_queue(256).unwrap();
    let builder = adopted.queue_pair::<RC>().blueflame(false);
    let mut qps = [builder.create_sender(&mut cq).unwrap()];
    qps[0].connect(&qps[0].address()).unwrap();
    assert_eq!(kinds(&qps), [(DoorbellKind::NotAsked, 1)]);
    assert_all_work(&rig, &mut qps, &mut cq);
}
