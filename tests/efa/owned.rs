//! Buffers that move into SRD requests.

use ringbell::verbs::efa::NO_RECEIVE;
use ringbell::verbs::{Access, Buffer, Pool};
use ringbell::{Inline, Operation, PostError};
use ringbell_sim::Efa;

use crate::device::id_of;
use crate::opened::*;

fn holding(pool: &mut Pool, bytes: &[u8]) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.extend_from_slice(bytes).unwrap();
    buffer
}

fn free_buffers(pool: &mut Pool) -> usize {
    Vec::from_iter(std::iter::from_fn(|| pool.take())).len()
}

#[test]
fn each_buffer_comes_back_with_its_own_outcome_in_any_order() {
    on_each_datapath(Efa::DEFAULT, |rig| {
        let (device, region) = (&rig.device, rig.region(64));
        let mut pool = device.pool(101, 64).unwrap();
        let [mut cq, mut apart] = [(); 2].map(|()| device.owned_completion_queue(128).unwrap());
        let (mut qp, mut receives) = device
            .queue_pair()
            .create_owned(&mut cq, Some(&mut apart))
            .unwrap();
        let itself = device.destination(&qp.address()).unwrap();
        let message = |nth: u64| vec![nth as u8; nth as usize];
        let mut batch = qp.batch();
        for nth in 0..50 {
            receives
                .batch()
                .push(holding(&mut pool, b"stale"), 100 + nth)
                .unwrap();
            batch
                .send(holding(&mut pool, &message(nth)), &itself)
                .id(nth)
                .immediate(nth as u32)
                .push()
                .unwrap();
        }
        let at = region.remote().at(50).unwrap();
        batch
            .read(holding(&mut pool, &[0; 3]), &itself, at)
            .id(50)
            .push()
            .unwrap();
        batch.ring();
        assert!(pool.take().is_none());

        rig.nic.sim().run();
        let mut ids = Vec::new();
        cq.poll(usize::MAX, |outcome, buffer| {
            let id = outcome.unwrap().id();
            let expected = if id == 50 {
                vec![50, 51, 52]
            } else {
                message(id)
            };
            assert_eq!(*buffer.unwrap(), expected);
            ids.push(id);
        });
        apart.poll(usize::MAX, |outcome, buffer| {
            let done = outcome.unwrap();
            assert_eq!(*buffer.unwrap(), message(done.immediate().unwrap().into()));
            ids.push(done.id());
        });
        assert!(!ids.is_sorted());
        ids.sort_unstable();
        assert!(ids.into_iter().eq((0..=50).chain(100..150)));
        assert_eq!(
            (free_buffers(&mut pool), rig.nic.sim().violations()),
            (101, vec![])
        );
    });
}

#[test]
fn a_request_with_no_buffer_keeps_any_id_and_a_refused_one_its_buffer() {
    let rig = Rig::new(Efa::DEFAULT, None);
    let (mut pool, mut cq) = (
        rig.device.pool(1, 64).unwrap(),
        rig.device.owned_completion_queue(256).unwrap(),
    );
    let builder = rig.device.queue_pair().send_depth(5).receiver_retries(0);
    let (mut qp, _) = builder.create_owned(&mut cq, None).unwrap();
    let (itself, ids) = (
        rig.device.destination(&qp.address()).unwrap(),
        [0, 64, u64::MAX >> 1, 1 << 63, u64::MAX],
    );
    ids.into_iter().for_each(|id| {
        qp.batch()
            .send(Inline(b"a"), &itself)
            .id(id)
            .push()
            .unwrap()
    });
    let refused = qp
        .batch()
        .send(holding(&mut pool, b"kept"), &itself)
        .push()
        .unwrap_err();
    assert_eq!(
        (refused.error, &*refused.buffer),
        (PostError::Full, &b"kept"[..])
    );

    rig.nic.sim().run();
    let ended = std::iter::from_fn(|| cq.poll_one())
        .map(|(outcome, buffer)| (id_of(&outcome), buffer.is_some()));
    let mut ended: Vec<_> = ended.collect();
    ended.sort_unstable();
    assert_eq!(ended, ids.map(|id| (Some(id), false)));

    let mut plain = rig.device.completion_queue(256).unwrap();
    let mixed = rig.device.queue_pair().receive_cq(&mut plain);
    assert_says(
        mixed.create_owned(&mut cq, None),
        "complete on an owned queue",
    );
}

#[test]
fn buffers_stay_out_of_their_pool_until_the_device_has_let_go_and_no_longer() {
    for ending in ["reap", "successor", "queue last", "queue first"] {
        on_each_datapath(Efa::DEFAULT, |rig| {
            let device = &rig.device;
            let (mut pool, mut cq) = (
                device.pool(2, 64).unwrap(),
                device.owned_completion_queue(256).unwrap(),
            );
            let (mut qp, mut receives) = device.queue_pair().create_owned(&mut cq, None).unwrap();
            let itself = device.destination(&qp.address()).unwrap();
            receives
                .batch()
                .push(holding(&mut pool, b"stale"), 1)
                .unwrap();
            qp.batch()
                .send(holding(&mut pool, b"sent"), &itself)
                .id(2)
                .push()
                .unwrap();
            drop(qp);
            let mut cq = Some(cq).filter(|_| ending != "queue first");
            assert_eq!(free_buffers(&mut pool), 0);
            drop(receives);

            match (ending, &mut cq) {
                ("reap", Some(cq)) => {
                    let mut left = Vec::new();
                    cq.reap(|outcome, buffer| {
                        left.push((id_of(&outcome), buffer.unwrap().to_vec()))
                    });
                    left.sort();
                    assert_eq!(left, [(Some(1), vec![]), (Some(2), b"sent".to_vec())]);
                }
                ("successor", Some(cq)) => {
                    drop(device.queue_pair().create_owned(cq, None).unwrap())
                }
                _ => {}
            }
            drop(cq);
            assert_eq!(free_buffers(&mut pool), 2, "{ending}");
        });
    }
}

#[test]
#[ignore = "needs libefa 65: make test-efa-conda"]
fn a_writes_immediate_gives_an_empty_buffer_or_if_unsolicited_none() {
    for (unsolicited, expected) in [(0, (1, Some(0))), (4, (NO_RECEIVE, None))] {
        let Rig { device, nic } = &Rig::new(Efa::DEFAULT, None);
        let (mut pool, mut cq) = (
            device.pool(2, 64).unwrap(),
            device.owned_completion_queue(300).unwrap(),
        );
        let builder = device.queue_pair().unsolicited_writes(unsolicited);
        let (mut qp, mut receives) = builder.create_owned(&mut cq, None).unwrap();
        let (itself, region) = (
            device.destination(&qp.address()).unwrap(),
            device.allocate(8, Access::REMOTE_WRITE).unwrap(),
        );
        receives
            .batch()
            .push(holding(&mut pool, b"stale"), 1)
            .unwrap();
        let at = region.remote().at(0).unwrap();
        qp.batch()
            .write(holding(&mut pool, b"data"), &itself, at)
            .immediate(5)
            .push()
            .unwrap();
        nic.sim().run();
        let mut outcomes =
            std::iter::from_fn(|| cq.poll_one()).map(|(it, buffer)| (it.unwrap(), buffer));
        let (done, buffer) = outcomes
            .find(|it| it.0.operation() == Operation::ReceiveWrite)
            .unwrap();
        assert_eq!((done.id(), buffer.map(|it| it.len())), expected);
        assert_eq!(contents(&region, 0..4), b"data");
    }
}
