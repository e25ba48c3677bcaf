//! Every operation of every transport, with its lists, immediates and flags.

use ringbell::{
    Connected, Inline, InlineGather, Operation, PostError, RC, Signalling, Slice, Source, UC, UD,
};
use ringbell_sim::{AtomicReply, Profile};

use crate::rig::{GRH, Link, Rig, Shape, ids, link, only, pattern};

const IMMEDIATES: [Option<u32>; 4] = [None, Some(0x0102_0304), Some(0), Some(u32::MAX)];
const NOTHING: &[Slice<'_>] = &[];

/// Pushes a request with an optional immediate.
macro_rules! push_with {
    ($request:expr, $immediate:expr) => {
        match $immediate {
            Some(value) => $request.immediate(value).push(),
            None => $request.push(),
        }
    };
}

/// Calls `$check(link, data, bytes)` with each kind of source.
macro_rules! with_each_source {
    ($link:expr, $check:ident) => {{
        let from = $link.rig.source(4096);
        let list = [from.slice(0, 7), from.slice(7, 0), from.slice(7, 193)];
        let bytes = pattern(0..200);
        let pieces = [&bytes[..13], &[], &bytes[13..14], &bytes[14..]];
        $check(&mut $link, from.slice(9, 4000), &pattern(9..4009));
        $check(&mut $link, &list, &bytes);
        $check(&mut $link, &list[..2], &bytes[..7]);
        $check(&mut $link, Inline(&bytes[..40]), &bytes[..40]);
        $check(&mut $link, InlineGather(&pieces), &bytes);
        $check(&mut $link, from.slice(0, 0), &[]);
        $check(&mut $link, Inline(&[]), &[]);
        $check(&mut $link, InlineGather(&[&[], &[]]), &[]);
        $check(&mut $link, NOTHING, &[]);
    }};
}

/// Checks the sender's completion, and that exactly `bytes` arrived at `offset`.
#[track_caller]
fn assert_delivered<T>(link: &mut Link<T>, operation: Operation, offset: usize, bytes: &[u8]) {
    let done = only(link.a_cq.run()).unwrap();
    let expected = (1, link.a.raw.qpn, operation, 0);
    let found = (done.id(), done.qp_number(), done.operation(), done.bytes());
    assert_eq!((found, done.immediate()), (expected, None));
    let arrived = link.remote.read(offset, bytes.len() + 1);
    assert_eq!(arrived, [bytes, &[0]].concat());
    link.remote.clear(4096);
}

#[track_caller]
fn assert_received<T>(
    link: &mut Link<T>,
    operation: Operation,
    len: usize,
    immediate: Option<u32>,
) {
    let done = only(link.b_cq.run()).unwrap();
    let found = (done.id(), done.qp_number(), done.operation(), done.bytes());
    assert_eq!(found, (2, link.b.raw.qpn, operation, len as u32));
    assert_eq!(done.immediate(), immediate);
}

fn sends_and_writes<T: Connected>(link: &mut Link<T>, data: impl Source, bytes: &[u8]) {
    for immediate in IMMEDIATES {
        link.b.receive(link.remote.slice(0, 4096), 2);
        (link.a).post(|b| push_with!(b.send(data).signal(1), immediate));
        assert_received(link, Operation::Receive, bytes.len(), immediate);
        assert_delivered(link, Operation::Send, 0, bytes);

        let to = link.remote.at(5);
        (link.a).post(|b| push_with!(b.write(data, to).signal(1), immediate));
        if immediate.is_some() {
            link.b.receive(NOTHING, 2);
            assert_received(link, Operation::ReceiveWrite, bytes.len(), immediate);
        }
        assert_delivered(link, Operation::Write, 5, bytes);
    }
    link.a.post(|b| b.nop().signal(1).push());
    assert_delivered(link, Operation::Nop, 0, &[]);
}

fn datagrams(link: &mut Link<UD>, data: impl Source, bytes: &[u8]) {
    let to = link.rig.destination(&link.b);
    for immediate in IMMEDIATES {
        link.b.receive(link.remote.slice(0, 4096), 2);
        (link.a).post(|b| push_with!(b.send_to(data, &to).signal(1), immediate));
        assert_received(link, Operation::Receive, GRH + bytes.len(), immediate);
        assert_delivered(link, Operation::Send, GRH, bytes);
    }
    link.a.post(|b| b.nop().signal(1).push());
    assert_delivered(link, Operation::Nop, 0, &[]);
}

#[test]
fn rc_sends_and_writes_every_source_with_every_immediate() {
    let mut link = link();
    with_each_source!(link, sends_and_writes);
}

#[test]
fn uc_sends_and_writes_every_source_with_every_immediate() {
    let mut link = Link::<UC>::new(Shape::DEFAULT);
    with_each_source!(link, sends_and_writes);
}

#[test]
fn ud_sends_every_source_with_every_immediate() {
    for profile in [Profile::INFINIBAND, Profile::ROCE] {
        let mut link = Rig::with(profile).link::<UD>(&Shape::DEFAULT);
        with_each_source!(link, datagrams);
    }
}

#[test]
fn each_datagram_of_a_burst_reaches_its_own_destination_and_names_its_sender() {
    for (profile, has_grh) in [(Profile::INFINIBAND, false), (Profile::ROCE, true)] {
        let mut link = Rig::with(profile).link::<UD>(&Shape::DEFAULT);
        let mut peers = [(); 4].map(|()| link.rig.qp::<UD>(&mut link.b_cq, &Shape::DEFAULT));
        link.rig.connect(&peers[0], &peers[1]);
        link.rig.connect(&peers[2], &peers[3]);
        let mut batch = link.a.sq.batch();
        for (nth, peer) in peers.iter_mut().enumerate() {
            peer.receive(link.remote.slice(nth * 64, 64), nth as u64);
            let to = link.rig.destination(peer);
            batch.send_to(Inline(&[nth as u8 + 1]), &to).push().unwrap();
        }
        batch.ring();
        let outcomes = link.b_cq.run();
        assert_eq!(ids(outcomes.clone()), [0, 1, 2, 3]);
        for (nth, done) in outcomes.into_iter().map(Result::unwrap).enumerate() {
            assert_eq!(done.qp_number(), peers[nth].number());
            assert_eq!(link.remote.read(nth * 64 + GRH, 1), [nth as u8 + 1]);
            let origin = done.origin().unwrap();
            assert_eq!(
                (origin.qp_number, origin.has_grh),
                (link.a.number(), has_grh)
            );
        }
    }
}

#[test]
fn a_read_fills_its_list_in_order() {
    let mut link = link();
    let (into, from) = (&link.remote, link.local.at(10));
    let list = [into.slice(500, 90), into.slice(0, 0), into.slice(0, 10)];
    link.a.post(|b| {
        b.read(&list, from).signal(1).push()?;
        b.read(into.slice(1000, 3000), from).signal(2).push()?;
        b.read(NOTHING, from).signal(3).push()
    });
    let done = link.a_cq.run().into_iter().map(Result::unwrap);
    let done: Vec<_> = done.map(|done| (done.operation(), done.bytes())).collect();
    assert_eq!(done, [100, 3000, 0].map(|len| (Operation::Read, len)));
    assert_eq!(into.read(500, 90), pattern(10..100));
    assert_eq!(into.read(0, 10), pattern(100..110));
    assert_eq!(into.read(1000, 3000), pattern(10..3010));
}

#[test]
fn atomics_keep_their_byte_order_in_both_device_modes() {
    const OLD: u64 = 0x0102_0304_0506_0708;
    const NEW: u64 = 0x1112_1314_1516_1718;
    for atomic_reply in [AtomicReply::HostOrder, AtomicReply::BigEndian] {
        for results_in_cqe in [false, true] {
            let rig = Rig::with(Profile {
                atomic_reply,
                ..Profile::INFINIBAND
            });
            let mut link = rig.link::<RC>(&Shape::with(|s| s.results_in_cqe = results_in_cqe));
            link.remote.memory.write(8, &OLD.to_ne_bytes());
            let (word, result) = (link.remote.at(8), |nth: usize| link.local.slice(nth * 8, 8));
            link.a.post(|b| {
                b.fetch_add(result(0), word, 1).signal(0).push()?;
                b.compare_swap(result(1), word, OLD, 5).signal(1).push()?;
                b.compare_swap(result(2), word, OLD + 1, NEW).push()
            });
            let done = link.a_cq.drain(&mut link.a.sq).into_iter().flatten();
            let done: Vec<_> = done.map(|done| (done.operation(), done.bytes())).collect();
            assert_eq!(
                done,
                [(Operation::FetchAdd, 8), (Operation::CompareSwap, 8)]
            );
            let order = link.a.sq.atomics().unwrap();
            let fetched =
                [0, 8, 16].map(|at| order.decode(link.local.read(at, 8).try_into().unwrap()));
            assert_eq!(fetched, [OLD, OLD + 1, OLD + 1]);
            assert_eq!(link.remote.read(8, 8), NEW.to_ne_bytes());
        }
    }
}

#[test]
fn each_request_of_a_batch_sends_its_own_buffer() {
    for count in [1, 2, 16, 64] {
        let mut link = link();
        link.a.post(|b| {
            (0..count).try_for_each(|nth| {
                let to = link.remote.at((count - 1 - nth) * 50);
                b.write(link.local.slice(nth * 50, 50), to).push()
            })
        });
        assert_eq!(link.a_cq.drain(&mut link.a.sq), []);
        for nth in 0..count {
            let arrived = link.remote.read((count - 1 - nth) * 50, 50);
            assert_eq!(arrived, pattern(nth * 50..nth * 50 + 50));
        }
    }
}

#[test]
fn an_immediate_travels_big_endian() {
    let mut link = link();
    (link.a).post(|b| b.send(NOTHING).immediate(0x0102_0304).push());
    assert_eq!(link.a.block(0)[12..16], [1, 2, 3, 4]);
}

// The builders have no fields for an opcode to misread, so what is left to poison is the ring.
#[test]
fn fields_that_an_opcode_does_not_use_are_zero_whatever_the_ring_held() {
    let mut link = link();
    let (result, word) = (link.local.slice(0, 8), link.remote.at(0));
    for _ in 0..64 {
        let all_ones = Inline(&[0xff; 28]);
        link.b.receive(NOTHING, 0);
        (link.a).post(|b| b.write(all_ones, word).immediate(!0).signal(0).push());
    }
    assert_eq!(link.a_cq.run().len(), 64);
    link.a
        .post(|b| b.fetch_add(result, word, 1).signal(1).push());
    let block = link.a.block(64);
    for unused in [0..1, 8..11, 12..16, 28..32, 40..48] {
        assert_eq!(block[unused.clone()], vec![0; unused.len()], "{unused:?}");
    }
    assert_eq!(ids(link.a_cq.run()), [1]);
}

#[test]
fn empty_slices_make_no_segment() {
    let mut link = link();
    let (empty, eight) = (link.local.slice(0, 0), link.local.slice(0, 8));
    link.b.receive(&[empty, link.remote.slice(0, 64), empty], 1);
    link.b.receive(&[empty], 2);
    link.a.post(|b| {
        b.send(&[empty, eight, empty]).push()?;
        b.send(&[empty]).immediate(9).push()
    });
    assert_eq!([link.a.block(0)[7], link.a.block(1)[7]], [2, 1]);
    let done = link.b_cq.run().into_iter().map(Result::unwrap);
    let done: Vec<_> = done.map(|done| (done.bytes(), done.immediate())).collect();
    assert_eq!(done, [(8, None), (0, Some(9))]);
    assert_eq!(link.remote.read(0, 8), pattern(0..8));
}

#[test]
fn inline_data_is_copied_before_push_returns() {
    let mut link = link();
    let mut batch = link.a.sq.batch();
    let mut data = pattern(0..100);
    let to = link.remote.at(0);
    batch.write(Inline(&data), to).signal(1).push().unwrap();
    std::hint::black_box(&mut data).fill(0);
    batch.ring();
    assert_eq!(ids(link.a_cq.run()), [1]);
    assert_eq!(link.remote.read(0, 100), pattern(0..100));
}

#[test]
fn each_flag_sets_its_own_bits_on_its_own_request() -> Result<(), PostError> {
    let mut link = link();
    link.a.sq.set_signalling(Signalling::Manual);
    for choice in 0..8 {
        let [fence, signal, solicit] = [1, 2, 4].map(|bit| choice & bit != 0);
        link.b.receive(NOTHING, 0);
        let mut batch = link.a.sq.batch();
        let mut request = batch.send(NOTHING);
        request = if fence { request.fence() } else { request };
        request = if signal { request.signal(5) } else { request };
        request = if solicit { request.solicit() } else { request };
        request.push()?;
        batch.nop().push()?;
        batch.ring();

        let bits = u8::from(fence) << 7 | u8::from(signal) << 3 | u8::from(solicit) << 1;
        let flags = [0, 1].map(|nth| link.a.block(2 * choice + nth)[11]);
        assert_eq!(flags, [bits, 0]);
        assert_eq!(only(link.b_cq.run()).unwrap().is_solicited(), solicit);
        assert_eq!(link.a_cq.take().len(), usize::from(signal));
    }
    Ok(())
}

#[test]
fn a_fenced_write_sends_what_the_read_before_it_fetched() {
    let mut link = link();
    let relay = link.rig.host(100);
    link.a.post(|b| {
        b.read(relay.slice(0, 100), link.local.at(0)).push()?;
        let write = b.write(relay.slice(0, 100), link.remote.at(0));
        write.fence().signal(1).push()
    });
    assert_eq!(ids(link.a_cq.run()), [1]);
    assert_eq!(link.remote.read(0, 100), pattern(0..100));
}
