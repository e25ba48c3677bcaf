//! Device memory, payloads inside CQEs, and the bounds and lives of regions.

use ringbell::{
    AtomicOrder, CompletionError, Inline, Operation, Outcome, PostError, RC, RemoteRegion,
    SendRing, Status, Undelivered,
};
use ringbell_sim::Rule;

use crate::rig::{Link, Rig, Shape, failure, ids, link, only, pattern};

#[track_caller]
fn undelivered(outcome: Outcome) -> Undelivered {
    match outcome {
        Err(CompletionError::Undelivered(undelivered)) => undelivered,
        other => panic!("not an undelivered payload: {other:?}"),
    }
}

fn results_in_cqes_of(cqe_bytes: u32) -> Link {
    let link = Link::new(Shape::with(|s| {
        (s.results_in_cqe, s.cqe_bytes) = (true, cqe_bytes)
    }));
    link.remote.memory.write(0, &pattern(1000..1256));
    link
}

#[test]
fn a_small_message_to_device_memory_is_handed_over_and_never_copied() {
    for cqe_bytes in [64, 128] {
        let mut link = Link::<RC>::new(Shape::with(|s| s.cqe_bytes = cqe_bytes));
        let gpu = link.rig.device(128);
        for len in 0..=65 {
            gpu.clear(128);
            link.b.receive(gpu.slice(0, 128), len as u64);
            link.a.post(|b| b.send(link.local.slice(0, len)).push());
            let outcome = only(link.b_cq.run());
            let done = if (1..=cqe_bytes as usize / 2).contains(&len) {
                let held = undelivered(outcome);
                assert_eq!(held.payload(), pattern(0..len));
                assert_eq!(gpu.read(0, 128), [0; 128]);
                *held.completion()
            } else {
                assert_eq!(gpu.read(0, len), pattern(0..len));
                outcome.unwrap()
            };
            assert_eq!((done.id(), done.bytes()), (len as u64, len as u32));
            assert_eq!(link.a_cq.take(), []);
        }
        assert_eq!(link.b.rq.outstanding(), 0);
    }
}

#[test]
fn without_scatter_to_cqe_a_small_message_reaches_device_memory() {
    let mut link = Link::<RC>::new(Shape::with(|s| s.receives_in_cqe = false));
    let gpu = link.rig.device(64);
    link.b.receive(gpu.slice(0, 64), 1);
    link.a.post(|b| b.send(Inline(b"direct")).push());
    assert_eq!(ids(link.b_cq.run()), [1]);
    assert_eq!(gpu.read(0, 6), b"direct");
}

#[test]
fn a_small_message_is_scattered_over_host_buffers() {
    for cqe_bytes in [64, 128] {
        let mut link = Link::<RC>::new(Shape::with(|s| s.cqe_bytes = cqe_bytes));
        for len in 0..=65 {
            link.remote.clear(400);
            let parts = [(0, 3), (100, 30), (200, 1), (300, 40)];
            let list = parts.map(|(at, len)| link.remote.slice(at, len));
            link.b.receive(&list, 7);
            link.a.post(|b| b.send(link.local.slice(0, len)).push());
            assert_eq!(ids(link.b_cq.run()), [7]);

            let (mut expected, mut message) = (vec![0; 400], pattern(0..len).into_iter());
            for at in parts.into_iter().flat_map(|(at, len)| at..at + len) {
                expected[at] = message.next().unwrap_or(0);
            }
            assert_eq!(link.remote.read(0, 400), expected, "{len} bytes");
            assert_eq!(link.a_cq.take(), []);
        }
    }
}

#[test]
fn small_results_for_device_memory_are_handed_over_and_host_twins_are_filled() {
    let mut link = results_in_cqes_of(64);
    let (gpu, host) = (link.rig.device(16), link.rig.host(16));
    let (word, counter) = (link.remote.at(0), link.remote.at(8));
    let before = pattern(1000..1016);
    let old = u64::from_ne_bytes(before[8..].try_into().unwrap());
    // Unsignalled, so that ringbell has to ask for the CQEs that the results travel in.
    link.a.post(|b| {
        b.read(gpu.slice(0, 8), word).id(1).push()?;
        b.fetch_add(gpu.slice(8, 8), counter, 0).id(2).push()?;
        b.read(host.slice(0, 8), word).id(3).push()?;
        b.fetch_add(host.slice(8, 8), counter, 1).id(4).push()
    });
    let [read, added] = link.a_cq.run().try_into().unwrap();
    assert_eq!(read.unwrap_err().id(), Some(1));
    assert_eq!(undelivered(read).payload(), &before[..8]);
    let added = undelivered(added);
    assert_eq!(added.completion().operation(), Operation::FetchAdd);
    let fetched = added.payload().try_into().unwrap();
    assert_eq!(AtomicOrder::Host.decode(fetched), old);
    assert!(added.to_string().contains("device memory"), "{added}");
    assert_eq!(host.read(0, 16), before);
    assert_eq!(link.a.sq.outstanding(), 0);
}

#[test]
fn read_results_come_from_the_right_half_of_a_long_cqe() {
    // A new link for each, so that each is in slot 0 once: nothing lies before that slot.
    for len in [8, 32, 33, 64, 65] {
        let mut link = results_in_cqes_of(128);
        let host = link.rig.host(128);
        for from in 0..3 {
            let (head, rest) = (host.slice(0, 5), host.slice(5, len - 5));
            let list = [head, rest];
            (link.a).post(|b| b.read(&list, link.remote.at(from)).signal(1).push());
            assert_eq!(only(link.a_cq.run()).unwrap().bytes(), len as u32);
            let mut expected = pattern(1000 + from..1000 + from + len);
            expected.resize(128, 0);
            assert_eq!(host.read(0, 128), expected);
        }
    }
}

#[test]
fn a_list_of_host_then_device_bytes_is_never_copied_by_the_cpu() {
    let mut link = link();
    let gpu = link.rig.device(64);
    gpu.memory.write(0, &pattern(8..16));
    let from = [link.local.slice(0, 8), gpu.slice(0, 8)];
    link.b
        .receive(&[link.remote.slice(0, 8), gpu.slice(32, 8)], 1);
    link.a.post(|b| b.send(&from).push());
    let block = link.a.block(0);
    assert_eq!([&block[16..20], &block[32..36]], [[0, 0, 0, 8]; 2]);
    let held = undelivered(only(link.b_cq.run()));
    assert_eq!(held.payload(), pattern(0..16));
}

#[test]
fn only_the_named_bytes_change_in_a_region_far_into_its_backing() {
    const START: usize = 0x1100;
    const FAR: usize = (4 << 30) + 0x40;
    let mut link = link();
    let backing = link.rig.sim.host_memory(START + FAR + 4096).unwrap();
    let region = (link.rig).register_part(&backing, START..backing.size(), 0x7700_0000_0100);
    for (offset, other) in [(0x40, FAR), (FAR, 0x40)] {
        let target = region.remote().at(offset as u64).unwrap();
        let untouched = backing.read(START + other - 8, 56);
        // The NIC copies the WRITE, and the poller the small SEND.
        (link.b).receive(region.slice(offset + 24..offset + 40).unwrap(), 1);
        link.a.post(|b| {
            b.write(link.local.slice(offset % 7, 24), target).push()?;
            b.send(link.local.slice(offset % 7 + 24, 16)).push()
        });
        assert_eq!(ids(link.b_cq.run()), [1]);
        let expected = [vec![0; 8], pattern(offset % 7..offset % 7 + 40), vec![0; 8]];
        assert_eq!(backing.read(START + offset - 8, 56), expected.concat());
        assert_eq!(backing.read(START + other - 8, 56), untouched);
    }
    assert_eq!(backing.read(0, START), [0; START]);
}

#[test]
fn a_transfer_past_the_end_of_a_region_is_refused() {
    let mut link = link();
    let (whole, near_end) = (link.local.slice(0, 1 << 16), (1 << 16) - 4096);
    let refused = link.local.region.slice(near_end..near_end + (1 << 16));
    assert_eq!(refused.unwrap_err(), PostError::OutOfBounds);
    let refused = (link.a).try_post(|b| b.write(whole, link.remote.at(near_end)).push());
    assert_eq!(refused, Err(PostError::RemoteOutOfBounds));

    let fits = link.local.slice(0, 4096);
    (link.a).post(|b| b.write(fits, link.remote.at(near_end)).signal(1).push());
    assert_eq!(ids(link.a_cq.run()), [1]);
    assert_eq!(link.remote.read(near_end, 4096), pattern(0..4096));
}

#[test]
fn a_buffer_is_not_reported_free_before_the_nic_has_read_it() {
    let mut link = link();
    link.rig.sim.stall(link.a.number()).unwrap();
    let (data, to) = (link.local.slice(0, 100), link.remote.at(0));
    link.a.post(|b| b.write(data, to).signal(1).push());
    assert_eq!(link.a_cq.run(), []);
    assert!(!link.a.sq.drain());
    assert_eq!(link.a.sq.outstanding(), 1);
    link.rig.sim.resume(link.a.number()).unwrap();
    assert_eq!(ids(link.a_cq.run()), [1]);
    assert_eq!(link.remote.read(0, 100), pattern(0..100));
}

#[test]
fn a_ring_gets_the_same_bytes_wherever_it_lies_in_a_page() {
    let written = [64, 4 << 10, 16 << 10, 64 << 10].map(|offset| {
        let (rig, shape) = (Rig::new(), Shape::with(|s| s.qp_number = Some(0x123)));
        let (mut cq, memory) = (rig.cq(&shape), rig.sim.host_memory(128 << 10).unwrap());
        let raw = rig.raw_qp::<RC>(&cq, &shape, None);
        let ring = SendRing {
            buffer: memory.as_ptr().wrapping_add(offset),
            ..rig.send_ring(&raw, &shape)
        };
        let mut queue = rig.attach_send::<RC>(&mut cq, &raw, &ring).unwrap();
        let region = rig.register_part(&memory, offset - 64..offset, 0xffe0);
        let (data, to) = (region.slice(..).unwrap(), region.remote().at(0).unwrap());
        queue.batch().write(data, to).push().unwrap();
        memory.read(offset, 4096)
    });
    assert_eq!(written[0][40..48], 0xffe0_u64.to_be_bytes());
    assert!(written.iter().all(|bytes| *bytes == written[0]));
}

#[test]
fn a_dropped_region_is_not_written_by_the_poller() {
    let mut link = link();
    let buffer = link.rig.host(64);
    link.b.receive(buffer.slice(0, 64), 1);
    link.a.post(|b| b.send(Inline(b"late")).push());
    link.rig.sim.run();
    drop(buffer.region);
    assert_eq!(undelivered(only(link.b_cq.take())).payload(), b"late");
    assert_eq!(buffer.memory.read(0, 64), [0; 64]);
}

#[test]
fn a_request_on_a_released_region_fails() {
    let mut link = link();
    let buffer = link.rig.source(64);
    let (data, to) = (buffer.slice(0, 64), link.remote.at(0));
    link.a.post(|b| b.write(data, to).id(9).push());
    let key = buffer.region.registration().local_key;
    drop(buffer);
    link.rig.sim.deregister(key.0).unwrap();
    let failed = failure(only(link.a_cq.run()));
    assert_eq!((failed.id, failed.status), (9, Status::LocalProtection));
    link.rig.expect_violation(Rule::Protection);
}

#[test]
fn regions_come_and_go_while_their_queues_live_on() {
    let mut link = link();
    let mut buffers = std::collections::VecDeque::new();
    for round in 0..300 {
        // With the link's own two, this keeps the table full.
        buffers.push_back(link.rig.host(8));
        let buffer = &buffers[round % buffers.len()];
        link.b.receive(buffer.slice(0, 8), 1);
        link.a.post(|b| b.send(link.local.slice(round, 8)).push());
        assert_eq!(ids(link.b_cq.run()), [1]);
        assert_eq!(buffer.read(0, 8), pattern(round..round + 8));
        assert_eq!(link.a_cq.take(), []);
        if buffers.len() == 30 {
            buffers.pop_front();
        }
    }
}

#[test]
fn the_cpu_copies_within_a_region_only() {
    let rig = Rig::new();
    let (buffer, mut bytes) = (rig.host(100), [0; 4]);
    buffer.region.write(96, b"edge").unwrap();
    buffer.region.read(96, &mut bytes).unwrap();
    assert_eq!(&bytes, b"edge");
    // SAFETY: nothing writes the region meanwhile.
    assert_eq!(unsafe { buffer.region.bytes(97..=98) }.unwrap(), b"dg");
    for offset in [97, 101, usize::MAX - 1] {
        let refused = Err(PostError::OutOfBounds);
        assert_eq!(buffer.region.write(offset, b"over"), refused);
        assert_eq!(buffer.region.read(offset, &mut bytes), refused);
    }
}

#[test]
fn a_remote_region_survives_the_trip_through_bytes() {
    let remote = Rig::new().host(100).region.remote();
    let bytes = remote.to_bytes();
    assert_eq!(bytes[8..16], 100_u64.to_be_bytes());
    assert_eq!(RemoteRegion::from_bytes(&bytes), remote);
}

#[test]
fn a_small_message_goes_by_its_key_where_regions_have_the_same_addresses() {
    let mut link = link();
    let memory = link.rig.sim.host_memory(12 * 64).unwrap();
    let part = |nth: usize| (link.rig).register_part(&memory, nth * 64..(nth + 1) * 64, 0x7000);
    let regions = Vec::from_iter((0..12).map(part));
    for (nth, region) in regions.iter().enumerate().rev() {
        assert_eq!(region.as_ptr(), memory.as_ptr().wrapping_add(nth * 64));
        link.b.receive(region.slice(..).unwrap(), 0);
        link.a.post(|b| b.send(Inline(&[nth as u8 + 1; 8])).push());
        assert!(only(link.b_cq.run()).unwrap().is_receive());
        assert_eq!(memory.read(nth * 64, 8), [nth as u8 + 1; 8]);
    }
}
