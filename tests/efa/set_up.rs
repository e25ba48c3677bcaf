//! `verbs::efa`, on the stock libefa over the software EFA, which runs and completes in any order.
//!
//! Debian 12's libefa hides its rings and has no WRITE, so there both runs of a test take the verbs
//! datapath. `make test-efa-conda` runs them on libefa 65, with those that are ignored here.

use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use ringbell::verbs::efa::{Address, Cause, Device, NO_RECEIVE, Pages, QueuePair};
use ringbell::verbs::{self, Access, CompletionOptions, Datapath};
use ringbell::{CompletionError, Inline, Operation, PageList, PostError, Status};
use ringbell_sim::{Efa, Profile, Rule};

use crate::device::id_of;
use crate::opened::*;

#[test]
fn sends_of_each_shape_and_reads_move_their_bytes_on_every_part() {
    let long_ids = Efa {
        long_ids: true,
        cq_doorbells: true,
        ..Efa::DEFAULT
    };
    for efa in [Efa::DEFAULT, Efa::PART_0, long_ids] {
        on_each_datapath(efa, |rig| {
            let (region, mut cq) = (
                rig.region(1 << 16),
                rig.device.completion_queue(512).unwrap(),
            );
            let mut near = rig.end(rig.device.queue_pair().send_slices(2), &mut cq);
            let mut far = rig.end(rig.device.queue_pair().receive_slices(3), &mut cq);
            let slice = |range| region.slice(range).unwrap();
            let places = [0x8000..0x8005, 0x9000..0x9001, 0xa000..0xd000];
            let expected = [
                contents(&region, 0..8928),
                [[1, 2], [7, 8]].concat(),
                b"inline!".to_vec(),
                vec![],
            ];
            for (nth, expected) in (0..).zip(expected) {
                far.receives
                    .batch()
                    .push(&places.clone().map(slice), 2)
                    .unwrap();
                let (mut batch, to) = (near.qp.batch(), &far.itself);
                match nth {
                    0 => batch.send(slice(0..8928), to).id(1).push(),
                    1 => batch
                        .send(&[slice(1..3), slice(7..9)], to)
                        .id(1)
                        .immediate(0x0102_0304)
                        .push(),
                    2 => batch.send(Inline(b"inline!"), to).id(1).push(),
                    _ => batch.send(&[], to).id(1).push(),
                }
                .unwrap();
                batch.ring();
                let [Ok(sent), Ok(got)] = rig.settle(&mut cq)[..] else {
                    panic!("SEND {nth} failed");
                };
                assert_eq!((sent.id(), sent.operation()), (1, Operation::Send));
                assert_eq!((got.id(), got.bytes() as usize), (2, expected.len()));
                assert_eq!(got.immediate(), (nth == 1).then_some(0x0102_0304));
                assert!(near.itself.sent(&got.origin().unwrap()));
                let landed = places
                    .clone()
                    .map(|place| contents(&region, place))
                    .concat();
                assert_eq!(landed[..expected.len()], expected);
            }

            let read = |qp: &mut QueuePair, range, id| {
                let at = region.remote().at(3).unwrap();
                qp.batch().read(slice(range), &far.itself, at).id(id).push()
            };
            if efa == Efa::PART_0 {
                return assert_eq!(
                    read(&mut near.qp, 0..1, 3),
                    Err(PostError::OperationUnsupported)
                );
            }
            read(&mut near.qp, 0x8000..0xc000, 3).unwrap();
            read(&mut near.qp, 0..0, 4).unwrap();
            let done = rig.settle(&mut cq).into_iter().map(Result::unwrap);
            let done: Vec<_> = done.map(|it| (it.operation(), it.bytes())).collect();
            assert_eq!(done, [(Operation::Read, 0x4000), (Operation::Read, 0)]);
            assert_eq!(
                contents(&region, 0x8000..0xc000),
                contents(&region, 3..0x4003)
            );
        });
    }
}

#[test]
fn each_message_arrives_once_past_the_16_bit_wrap() {
    on_each_datapath(Efa::DEFAULT, |rig| {
        const MESSAGES: u32 = 66_000;
        let [mut cq, mut apart] = [(); 2].map(|()| rig.device.completion_queue(127).unwrap());
        let builder = rig.device.queue_pair().send_depth(100).receive_depth(127);
        let (mut end, region) = (
            rig.end(builder.receive_cq(&mut apart), &mut cq),
            rig.region(4096),
        );
        let mut post = |place: u64| {
            let slice = region
                .slice(4 * place as usize..4 * place as usize + 4)
                .unwrap();
            end.receives.batch().push(slice, place).unwrap();
        };
        (0..127).for_each(&mut post);
        let (mut arrived, mut is_shuffled) = (Vec::new(), false);
        for first in (0..MESSAGES).step_by(100) {
            let mut batch = end.qp.batch();
            for nth in first..first + 100 {
                batch
                    .send(Inline(&nth.to_le_bytes()), &end.itself)
                    .id(nth.into())
                    .push()
                    .unwrap();
            }
            batch.ring();
            let sent = rig
                .settle(&mut cq)
                .into_iter()
                .map(|it| it.unwrap().id() as u32);
            assert!(sent.eq(first..first + 100));
            apart.poll(usize::MAX, |outcome| {
                let place = outcome.unwrap().id();
                let data = contents(&region, 4 * place as usize..4 * place as usize + 4);
                arrived.push(u32::from_le_bytes(data.try_into().unwrap()));
                post(place);
            });
            is_shuffled |= !arrived[first as usize..].is_sorted();
        }
        arrived.sort_unstable();
        assert!(is_shuffled && arrived.into_iter().eq(0..MESSAGES));
    });
}

#[test]
fn a_peers_refusal_names_its_cause_and_leaves_the_qp_working() {
    on_each_datapath(Efa::DEFAULT, |rig| {
        let (region, mut cq) = (rig.region(64), rig.device.completion_queue(256).unwrap());
        let mut end = rig.end(rig.device.queue_pair().receiver_retries(0), &mut cq);
        let (released, slice) = (rig.region(64).remote(), region.slice(..8).unwrap());
        let _inherits_its_key = rig.region(64);
        let nobody = rig
            .device
            .destination(&Address {
                qp_number: 200,
                ..end.qp.address()
            })
            .unwrap();
        let no_handle = ringbell::efa::Destination::new(0x7777, end.itself.qp_number(), 0);

        let mut batch = end.qp.batch();
        batch
            .read(slice, &end.itself, released.at(0).unwrap())
            .id(0)
            .push()
            .unwrap();
        batch.send(slice, &end.itself).id(1).push().unwrap();
        batch.send(slice, &nobody).id(2).push().unwrap();
        batch
            .read(slice, &end.itself, region.remote().at(8).unwrap())
            .id(4)
            .push()
            .unwrap();
        batch.ring();
        rig.nic.sim().run();
        let broken = rig.nic.sim().take_violations();
        assert!(
            broken.iter().all(|it| it.rule == Rule::Protection),
            "{broken:?}"
        );
        let outcomes = rig.settle(&mut cq);
        let expected = [
            Cause::BadRemoteAddress,
            Cause::ReceiverNotReady,
            Cause::BadDestinationQp,
        ];
        assert_eq!(Vec::from_iter(outcomes.iter().filter_map(cause)), expected);
        assert_eq!((outcomes[3].unwrap().id(), end.qp.outstanding()), (4, 0));

        end.qp.batch().send(slice, &no_handle).push().unwrap();
        rig.nic.sim().run();
        assert_eq!(
            cause(&cq.poll_one().unwrap()),
            Some(Cause::InvalidAddressHandle)
        );
    });
}

#[test]
fn a_dropped_qps_requests_each_end_once_and_none_ends_its_successors() {
    on_each_datapath(Efa::DEFAULT, |rig| {
        let (region, mut cq) = (rig.region(64), rig.device.completion_queue(15).unwrap());
        let builder = || rig.device.queue_pair().send_depth(4).receive_depth(3);
        let (slice, at) = (region.slice(..8).unwrap(), region.remote().at(8).unwrap());
        let read = |end: &mut End, id| {
            end.qp
                .batch()
                .read(slice, &end.itself, at)
                .id(id)
                .push()
                .unwrap()
        };
        let mut old = rig.end(builder(), &mut cq);
        old.receives.batch().push(slice, 3).unwrap();
        read(&mut old, 1);
        rig.nic.sim().run();
        read(&mut old, 2);
        let number = old.qp.qp_number();
        drop(old);

        let mut new = rig.end(builder(), &mut cq);
        assert_eq!(new.qp.qp_number(), number);
        (4..=5).for_each(|id| read(&mut new, id));
        let mut outcomes = Vec::new();
        cq.poll(usize::MAX, |outcome| outcomes.push(outcome));
        outcomes.sort_by_key(id_of);
        let [
            Ok(done),
            Err(CompletionError::Failed(cut)),
            Err(CompletionError::Failed(unused)),
        ] = outcomes[..]
        else {
            panic!("{outcomes:?}");
        };
        assert_eq!([done.id(), cut.id, unused.id], [1, 2, 3]);
        assert_eq!(
            (unused.status, new.qp.outstanding()),
            (Status::Abandoned, 2)
        );
        assert_eq!(
            Vec::from_iter(rig.settle(&mut cq).iter().map(|it| it.unwrap().id())),
            [4, 5]
        );

        new.receives.batch().push(slice, 6).unwrap();
        drop(new);
        let mut left = Vec::new();
        cq.reap(|outcome| left.push(id_of(&outcome)));
        assert_eq!((left, cq.unreserved()), (vec![Some(6)], 15));
    });
}

#[test]
fn a_dropped_qps_flush_ends_nothing_on_either_sub_cq() {
    for idle_qps in 0..2 {
        let rig = Rig::new(Efa::PART_0, None);
        let [mut cq, mut elsewhere] = [(); 2].map(|()| rig.device.completion_queue(1024).unwrap());
        let _idle =
            Vec::from_iter((0..idle_qps).map(|_| rig.end(rig.device.queue_pair(), &mut elsewhere)));
        let send = |end: &mut End, id| {
            end.qp
                .batch()
                .send(Inline(b"a"), &end.itself)
                .id(id)
                .push()
                .unwrap()
        };
        send(&mut rig.end(rig.device.queue_pair(), &mut cq), 1);
        let mut successor = rig.end(rig.device.queue_pair(), &mut cq);
        (2..=3).for_each(|id| send(&mut successor, id));
        let ended: Vec<_> = std::iter::from_fn(|| cq.poll_one())
            .map(|it| id_of(&it))
            .collect();
        assert_eq!((ended, successor.qp.outstanding()), (vec![Some(1)], 2));
    }
}

#[test]
fn objects_may_be_dropped_in_any_order() {
    on_each_datapath(Efa::DEFAULT, |rig| {
        let device = Device::of(&rig.device).unwrap();
        let (region, mut cq) = (rig.region(64), device.completion_queue(256).unwrap());
        let (mut qp, mut receives) = device.queue_pair().create(&mut cq).unwrap();
        let itself = device.destination(&qp.address()).unwrap();
        drop((device, cq));
        qp.batch().send(Inline(b"late"), &itself).push().unwrap();
        drop((qp, itself));
        receives.batch().push(region.slice(..).unwrap(), 1).unwrap();
        rig.nic.sim().run();
        assert_eq!(
            (contents(&region, 0..4), rig.nic.sim().violations()),
            (b"late".to_vec(), vec![])
        );
    });
}

#[test]
fn an_armed_queue_wakes_at_each_completion() {
    on_each_datapath(Efa::DEFAULT, |rig| {
        let options = CompletionOptions {
            events: true,
            ..Default::default()
        };
        let (region, mut cq) = (
            rig.region(64),
            rig.device.completion_queue_with(256, &options).unwrap(),
        );
        let mut end = rig.end(rig.device.queue_pair(), &mut cq);
        let fd = cq.event_fd().unwrap().as_raw_fd();
        // SAFETY: there is one struct.
        let is_readable = || unsafe {
            libc::poll(
                &mut libc::pollfd {
                    fd,
                    events: libc::POLLIN,
                    revents: 0,
                },
                1,
                0,
            ) == 1
        };
        // The device counts events modulo 4.
        for _ in 0..6 {
            assert!(cq.arm().unwrap() && !is_readable());
            let (slice, at) = (region.slice(..8).unwrap(), region.remote().at(8).unwrap());
            end.qp.batch().read(slice, &end.itself, at).push().unwrap();
            rig.nic.sim().run();
            assert!(is_readable() && !cq.arm().unwrap());
            assert_eq!(rig.settle(&mut cq).len(), 1);
        }
        assert_says(
            rig.device.completion_queue(8).unwrap().arm(),
            "has no events",
        );
    });
}

#[test]
fn a_read_needs_the_responder_to_know_the_requester() {
    let Rig { device: near, nic } = &Rig::new(
        Profile {
            devices: 2,
            ..Profile::EFA
        },
        None,
    );
    let far = Device::open_with(&named(&nic.names()[1], None)).unwrap();
    let [mut cq, mut far_cq] = [near, &far].map(|it| it.completion_queue(256).unwrap());
    assert_says(
        near.queue_pair().create(&mut far_cq),
        "belongs to another device",
    );
    let (mut qp, _) = near.queue_pair().create(&mut cq).unwrap();
    let (far_qp, _) = far.queue_pair().create(&mut far_cq).unwrap();
    let buffer = near.allocate(8, Access::LOCAL_WRITE).unwrap();
    let source = far.allocate(8, Access::REMOTE_READ).unwrap();

    let (mut one, mut other) = UnixStream::pair().unwrap();
    let answering = std::thread::spawn(move || (far_qp.connect_over(&mut other).unwrap(), far_qp));
    let peer = qp.connect_over(&mut one).unwrap();
    let (back, _far_qp) = answering.join().unwrap();
    let mut read = || {
        let (slice, at) = (buffer.slice(..).unwrap(), source.remote().at(0).unwrap());
        qp.batch().read(slice, &peer, at).push().unwrap();
        nic.sim().run();
        cause(&cq.poll_one().unwrap())
    };
    assert_eq!((far.release_peers(), read()), (0, None));
    drop(back);
    assert_eq!(read(), None);
    assert_eq!((far.release_peers(), read()), (1, Some(Cause::UnknownPeer)));
}

#[test]
fn device_memory_is_read_into_and_flushed() {
    on_each_datapath(Efa::DEFAULT, |rig| {
        let (host, mut cq) = (rig.region(64), rig.device.completion_queue(256).unwrap());
        let (memory, mut end) = (
            rig.nic.sim().device_memory(4096).unwrap(),
            rig.end(rig.device.queue_pair(), &mut cq),
        );
        // SAFETY: the memory outlives the region.
        let gpu = unsafe {
            rig.device
                .register_peer_memory(memory.address() as u64, 4096, Access::LOCAL_WRITE)
        }
        .unwrap();
        let (slice, at) = (gpu.slice(..64).unwrap(), host.remote().at(0).unwrap());
        end.qp.batch().read(slice, &end.itself, at).push().unwrap();
        assert!(rig.settle(&mut cq)[0].is_ok());
        let is_flushed = std::sync::atomic::AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_flushed.load(std::sync::atomic::Ordering::Relaxed) {
                    rig.nic.sim().run();
                    std::thread::yield_now();
                }
            });
            let flushed = gpu.flush();
            is_flushed.store(true, std::sync::atomic::Ordering::Relaxed);
            flushed.unwrap();
        });
        assert_eq!(memory.read(0, 64), contents(&host, 0..64));

        let (sim, access) = (rig.nic.sim(), Access::LOCAL_WRITE);
        let file = sim.export_dma_buf(memory.address(), 4096).unwrap();
        let exported = (rig.device).register_dma_buf(file.as_fd(), 0, 4096, 0, access);
        let exported = exported.unwrap();
        let slice = exported.slice(128..192).unwrap();
        end.qp.batch().read(slice, &end.itself, at).push().unwrap();
        assert!(rig.settle(&mut cq)[0].is_ok());
        sim.flush_device_writes();
        assert_eq!(memory.read(128, 64), contents(&host, 0..64));
    });
}

#[test]
fn what_cannot_be_had_is_refused_by_name() {
    let rig = Rig::new(Efa::PART_0, None);
    let (device, mut cq) = (&rig.device, rig.device.completion_queue(255).unwrap());
    assert_eq!(device.datapath(), Datapath::Verbs);
    assert!(device.datapath_reason().contains("0xefa0"));
    let as_any = verbs::Device::clone(device);
    let any_cq = &mut as_any.completion_queue(256).unwrap();
    let connected = as_any.queue_pair::<ringbell::RC>().create(any_cq);
    assert_says(connected, "on an EFA, use the SRD queues");
    assert_says(
        Device::open_with(&named(device.name(), Some(Datapath::Direct))),
        "0xefa0",
    );
    let cases = [
        (device.queue_pair(), "room for 255 more"),
        (
            device.queue_pair().send_depth(4097),
            "send_depth is 4097, but must be from 1 to 4096",
        ),
        (
            device.queue_pair().receive_slices(2).receive_depth(16385),
            "from 1 to 16384",
        ),
        (device.queue_pair().send_slices(3), "send_slices is 3"),
        (device.queue_pair().receive_slices(0), "receive_slices is 0"),
        (device.queue_pair().max_inline(33), "max_inline is 33"),
        (device.queue_pair().inline_writes(true), "inline WRITEs"),
        (
            device.queue_pair().unsolicited_writes(8),
            "unsolicited WRITEs",
        ),
        (device.queue_pair().queue_key(1 << 31), "queue_key"),
    ];
    cases
        .into_iter()
        .for_each(|(builder, words)| assert_says(builder.create(&mut cq), words));
    assert_eq!(cq.unreserved(), 255);
    let timestamps = CompletionOptions {
        timestamps: true,
        ..Default::default()
    };
    assert_says(device.completion_queue_with(8, &timestamps), "timestamps");
    assert_says(device.allocate(8, Access::all()), "one of these rights");
    assert_says(
        Address::from_bytes(&[0; Address::BYTES]),
        "other than an SRD address",
    );

    let connectx = ringbell_sim::verbs::Device::attach(Profile::INFINIBAND).unwrap();
    assert_says(
        Device::open_with(&named(connectx.name(), None)),
        connectx.name(),
    );
    let opened = verbs::Device::open_with(&named(connectx.name(), None)).unwrap();
    assert_says(Device::of(&opened), "no EFA");
    assert_says(Device::open_with(&named("efa_none", None)), "choose from");
}

#[test]
#[ignore = "needs libefa 65: make test-efa-conda"]
fn a_recent_libefa_gives_the_direct_datapath_and_every_operation() {
    let rig = Rig::new(Efa::DEFAULT, None);
    let offered = rig.device.capabilities();
    assert_eq!(rig.device.datapath(), Datapath::Direct);
    assert_eq!(
        (offered.max_send, offered.max_write, offered.max_inline),
        (8928, 1 << 30, 80)
    );
    assert!(offered.inline_writes && offered.unsolicited_writes);
    let wide = rig.device.queue_pair().max_inline(33).send_depth(2049);
    assert_says(
        wide.create(&mut rig.device.completion_queue(4096).unwrap()),
        "from 1 to 2048",
    );
}

#[test]
#[ignore = "needs libefa 65: make test-efa-conda"]
fn pages_land_and_are_counted_with_and_without_receives() {
    for unsolicited in [0, 64] {
        on_each_datapath(Efa::DEFAULT, |rig| {
            const PAGE: usize = 70_000;
            let (from, to) = (rig.region(100 * PAGE), rig.region(100 * PAGE));
            let mut cq = rig.device.completion_queue(256).unwrap();
            let builder = rig
                .device
                .queue_pair()
                .send_depth(40)
                .unsolicited_writes(unsolicited);
            let mut end = rig.end(builder.inline_writes(true).max_inline(80), &mut cq);
            let (ours, theirs): (Vec<u32>, Vec<u32>) =
                (0..100).map(|nth| (nth, nth * 37 % 100)).unzip();
            let list = |indices| PageList {
                offset: 0,
                stride: PAGE as u32,
                indices,
            };
            let mut pages = Pages::new(
                &from,
                list(&ours),
                &to.remote(),
                list(&theirs),
                PAGE as u32,
                0,
            )
            .unwrap();
            let receives = if unsolicited == 0 { 0..101 } else { 0..0 };
            receives.for_each(|_| {
                end.receives
                    .batch()
                    .push(to.slice(..1).unwrap(), 1000)
                    .unwrap()
            });
            let mut landed = 0;
            while !pages.is_done() {
                end.qp
                    .batch()
                    .write_pages(&mut pages, &end.itself, Some(9))
                    .unwrap();
                for outcome in rig
                    .settle(&mut cq)
                    .iter()
                    .filter(|it| pages.count(it).is_none())
                {
                    let (done, id) = (
                        outcome.unwrap(),
                        if unsolicited == 0 { 1000 } else { NO_RECEIVE },
                    );
                    assert_eq!(
                        (done.id(), done.immediate(), done.bytes()),
                        (id, Some(9), PAGE as u32)
                    );
                    landed += 1;
                }
            }
            assert_eq!((landed, pages.failed()), (100, 0));
            let page = |region, index: u32| {
                contents(region, index as usize * PAGE..(index as usize + 1) * PAGE)
            };
            assert!(
                ours.iter()
                    .zip(&theirs)
                    .all(|(&a, &b)| page(&from, a) == page(&to, b))
            );

            let (at, mut batch) = (to.remote().at(1).unwrap(), end.qp.batch());
            batch
                .write(Inline(&[0xab; 80]), &end.itself, at)
                .push()
                .unwrap();
            batch
                .write(&[], &end.itself, at)
                .immediate(3)
                .push()
                .unwrap();
            batch.ring();
            let bytes: Vec<_> = rig
                .settle(&mut cq)
                .iter()
                .map(|it| it.unwrap().bytes())
                .collect();
            assert_eq!((bytes, contents(&to, 1..81)), (vec![0; 3], vec![0xab; 80]));
        });
    }
}
