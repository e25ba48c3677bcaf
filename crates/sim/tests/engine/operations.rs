//! Well-formed requests do what they say.

use crate::driver::*;
use ringbell_sim::*;

#[test]
fn write_and_read_move_gathered_data_across_packets() {
    let (sim, a, b) = pair(Transport::Rc);
    let data = pattern(200_000);
    a.memory.write(0, &data);
    a.post(
        WRITE,
        0,
        &[b.remote(5), a.data(0, 70_001), a.data(70_001, 129_999)],
    );
    a.post(
        READ,
        SIGNAL,
        &[b.remote(5), a.data(300_000, 3), a.data(400_000, 199_997)],
    );
    assert_eq!(sim.run(), 2);
    assert_eq!(b.memory.read(4, 200_002), [&[0], &data[..], &[0]].concat());
    assert_eq!(
        [a.memory.read(300_000, 3), a.memory.read(400_000, 199_997)].concat(),
        data
    );
    let done = a.poll_one();
    assert_eq!(
        (done.opcode(), done.counter(), done.length()),
        (0, 1, 200_000)
    );
    assert_eq!(done.word(56), u32::from(READ) << 24 | a.qp.qpn);
    assert_eq!(done.word(32) & 0xff_ffff, sim.user_index(a.qp.qpn).unwrap());
    assert_eq!(broken(&sim), []);
}

#[test]
fn sends_and_immediates_consume_receives() {
    for transport in [Transport::Rc, Transport::Uc] {
        let (sim, a, b) = pair(transport);
        let data = pattern(100_000);
        a.memory.write(0, &data);
        b.post_list(&[b.data(0, 10), b.data(100, 100_000), terminator()]);
        b.post_list(&[terminator()]);
        a.post(SEND_IMM, SIGNAL, &[a.data(0, 100_000)]);
        a.post(WRITE_IMM, SIGNAL, &[b.remote(200_000), inline(b"hello")]);
        sim.run();
        assert_eq!(
            [b.memory.read(0, 10), b.memory.read(100, 99_990)].concat(),
            data
        );
        assert_eq!(b.memory.read(200_000, 5), b"hello");
        let seen: Vec<_> = b
            .poll()
            .iter()
            .map(|e| (e.opcode(), e.counter(), e.length(), e.word(36)))
            .collect();
        assert_eq!(seen, [(3, 0, 100_000, 0x0102_0304), (1, 1, 5, 0x0102_0304)]);
        assert_eq!(a.statuses(), [None, None]);
        assert_eq!(broken(&sim), []);
    }
}

#[test]
fn small_payloads_arrive_in_the_cqe_and_not_in_the_buffer() {
    for (entry_size, length, format) in [
        (64, 32, 1),
        (64, 33, 0),
        (128, 32, 1),
        (128, 33, 2),
        (128, 64, 2),
        (128, 65, 0),
    ] {
        let cq = CqConfig {
            entry_size,
            ..CqConfig::default()
        };
        let (sim, a, b) = pair_with(Config::default(), Transport::Rc, cq, |qp| {
            qp.requester_scatter = true
        });
        let data = pattern(length);
        b.memory.write(1000, &data);
        b.post_receive(0, 100);
        a.post(SEND, 0, &[inline(&data)]);
        a.post(READ, SIGNAL, &[b.remote(1000), a.data(0, length)]);
        sim.run();
        for end in [&a, &b] {
            let (entry, buffer) = (end.poll_one(), end.memory.read(0, length));
            assert_eq!(entry.format(), format);
            assert_eq!(
                [&buffer[..], entry.fields(), &entry.0][usize::from(format)][..length],
                data
            );
            assert_eq!(buffer == data, format == 0);
        }
    }
}

#[test]
fn atomics_reply_in_the_byte_order_of_the_profile() {
    const OLD: u64 = 0x0102_0304_0506_0708;
    for (atomic_reply, expected) in [
        (AtomicReply::BigEndian, OLD.to_be_bytes()),
        (AtomicReply::HostOrder, OLD.to_ne_bytes()),
    ] {
        let profile = Profile {
            atomic_reply,
            ..Profile::default()
        };
        let (sim, a, b) = pair_with(profile, Transport::Rc, CqConfig::default(), |_| {});
        b.memory.write(8, &OLD.to_ne_bytes());
        a.post(
            FETCH_ADD,
            0,
            &[b.remote(8), operands(1, 0xdead), a.data(0, 8)],
        );
        a.post(
            COMPARE_SWAP,
            0,
            &[b.remote(8), operands(7, OLD), a.data(8, 8)],
        );
        sim.run();
        assert_eq!(a.memory.read(0, 8), expected);
        assert_eq!(b.memory.read(8, 8), (OLD + 1).to_ne_bytes());
        a.post(
            COMPARE_SWAP,
            0,
            &[b.remote(8), operands(7, OLD + 1), a.data(8, 8)],
        );
        sim.run();
        assert_eq!(b.memory.read(8, 8), 7u64.to_ne_bytes());
    }
}

#[test]
fn datagrams_need_the_qkey_and_leave_room_for_the_route_header() {
    for profile in [Profile::INFINIBAND, Profile::ROCE] {
        let (sim, a, b) = pair_with(profile, Transport::Ud, CqConfig::default(), |_| {});
        b.post_receive(0, 100);
        a.post(
            SEND,
            SIGNAL,
            &[datagram(&sim, &b, QKEY + 1), inline(b"lost")],
        );
        a.post(SEND, SIGNAL, &[datagram(&sim, &b, QKEY), inline(b"found")]);
        sim.run();
        assert_eq!(a.statuses(), [None, None]);
        let (entry, roce) = (b.poll_one(), profile == Profile::ROCE);
        assert_eq!(
            (entry.length(), entry.word(24)),
            (45, u32::from(roce) << 28 | a.qp.qpn)
        );
        assert_eq!(b.memory.read(40, 5), b"found");
        assert_eq!(b.memory.read(0, 1), [if roce { 0x60 } else { 0 }]);
    }
}

#[test]
fn rings_and_counters_wrap() {
    let cq = CqConfig {
        entries: 4,
        first_index: (1 << 24) - 3,
        ..CqConfig::default()
    };
    let (sim, a, b) = pair_with(Config::default(), Transport::Rc, cq, |qp| {
        (
            qp.send_blocks,
            qp.recv_wqes,
            qp.first_send_index,
            qp.first_recv_count,
        ) = (4, 2, 65533, 65534);
    });
    for round in 0..12u8 {
        let (send_index, receive_index) = (a.sent.get(), b.received.get());
        b.post_receive(0, 200);
        a.post(SEND, SIGNAL, &[inline(&[round; 150])]);
        sim.run();
        assert_eq!(
            (a.poll_one().counter(), b.poll_one().counter()),
            (send_index, receive_index)
        );
        assert_eq!(b.memory.read(0, 150), [round; 150]);
    }
    assert_eq!(broken(&sim), []);
}

#[test]
fn only_a_fence_makes_a_write_see_an_earlier_read() {
    for (fence, expected) in [(0, b"old"), (0x20, b"old"), (0x40, b"new"), (0x80, b"new")] {
        let (sim, a, b) = pair(Transport::Rc);
        a.memory.write(0, b"old");
        b.memory.write(0, b"new");
        a.post(READ, 0, &[b.remote(0), a.data(0, 3)]);
        a.post(WRITE, fence, &[b.remote(10), a.data(0, 3)]);
        assert_eq!(sim.run(), 2);
        assert_eq!(b.memory.read(10, 3), expected);
        assert_eq!(broken(&sim), []);
    }
}

#[test]
fn a_step_finishes_one_wqe_and_takes_qps_in_turn() {
    let (sim, a, b) = pair(Transport::Rc);
    for end in [&a, &a, &b] {
        end.post(NOP, SIGNAL, &[]);
    }
    for expected in [(1, 0), (0, 1), (1, 0)] {
        assert!(sim.step());
        assert_eq!((a.poll().len(), b.poll().len()), expected);
    }
    assert!(!sim.step());
}

#[test]
fn device_memory_is_reached_by_the_device_alone() {
    let (sim, a, b) = pair(Transport::Rc);
    let gpu = sim.device_memory(8192).unwrap();
    // SAFETY: the range is the sim's own device memory.
    let mr = unsafe {
        sim.register(
            a.pd,
            gpu.address() + 0x1100,
            64,
            0x7000,
            Access::LOCAL_WRITE,
        )
    }
    .unwrap();
    b.memory.write(0, b"weights");
    a.post(READ, 0, &[b.remote(0), pointer(7, mr.lkey, 0x7001)]);
    sim.run();
    assert_eq!(gpu.read(0x1100, 9), b"\0weights\0");
    let (_reader, writer) = rustix::pipe::pipe().unwrap();
    // SAFETY: the kernel checks the address.
    let written = unsafe {
        libc::write(
            std::os::fd::AsRawFd::as_raw_fd(&writer),
            gpu.as_ptr().cast(),
            1,
        )
    };
    assert_eq!(
        (written, std::io::Error::last_os_error().raw_os_error()),
        (-1, Some(libc::EFAULT))
    );
}

#[test]
fn a_send_waits_for_its_receive_and_later_requests_wait_behind_it() {
    let (sim, a, b) = pair(Transport::Rc);
    a.post(SEND, SIGNAL, &[a.data(0, 100_000)]);
    a.post(WRITE, SIGNAL, &[b.remote(200_000), inline(b"x")]);
    assert_eq!((sim.run(), b.memory.read(200_000, 1)), (0, vec![0]));
    b.post_receive(0, 100_000);
    assert_eq!((sim.run(), b.memory.read(200_000, 1)), (2, b"x".to_vec()));
    assert_eq!(a.statuses(), [None, None]);
}

#[test]
fn the_placeholder_of_ucx_serves_its_flush_and_nothing_else() {
    let denied = Some(Status::REM_ACCESS_ERR);
    for (opcode, address, length, status) in [
        (READ, 0u64, 8, None),
        (READ, 8, 8, denied),
        (READ, 0, 9, denied),
        (WRITE, 0, 8, denied),
    ] {
        let (sim, a, _b) = pair(Transport::Rc);
        let target = [&address.to_be_bytes()[..], &[0, 0, 0, 0xff], &[0; 4]].concat();
        a.post(opcode, SIGNAL, &[target, a.data(0, length)]);
        sim.run();
        assert_eq!(a.statuses(), [status]);
    }
}

#[test]
fn a_dump_lands_the_writes_to_device_memory_that_came_before() {
    const DUMP: u8 = 0x23;
    let (sim, a, b) = pair(Transport::Rc);
    sim.set_platform(Platform {
        hold_writes: true,
        ..Default::default()
    });
    let gpu = sim.device_memory(4096).unwrap();
    let region = sim.register_memory(a.pd, &gpu, Access::all()).unwrap();
    let place = |length| pointer(length, region.lkey, region.iova);
    b.memory.write(0, b"late");
    a.post(READ, SIGNAL, &[b.remote(0), place(4)]);
    sim.run();
    assert_eq!(gpu.read(0, 4), [0; 4]);
    a.post(DUMP, SIGNAL, &[place(1)]);
    sim.run();
    assert_eq!(gpu.read(0, 4), b"late");
    assert_eq!((a.statuses(), broken(&sim)), (vec![None; 2], vec![]));

    a.post(DUMP, SIGNAL, &[]);
    sim.run();
    assert_eq!(broken(&sim), [Rule::DataSegment]);
}
