//! Requests that succeed or are refused.

use std::io::Write;
use std::thread::{scope, yield_now};

use ringbell::verbs::{
    Access, DATAGRAM_HEADER, Inline, PostError, RC, SharedOptions, Signalling, UD,
};
use ringbell_sim::Profile;

use super::{done, free, holding, looped, seen, settle};
use crate::{Rig, assert_says, contents};

#[test]
fn a_pool_gives_each_buffer_once_and_lives_as_long_as_the_last() {
    let rig = Rig::new(Profile::INFINIBAND);
    assert_says(rig.device.pool(0, 1), "buffer count is 0");
    assert_says(rig.device.pool(usize::MAX, 1), "buffer count");
    assert_says(rig.device.pool(1, 0), "size is 0");
    assert_says(rig.device.pool(1, (1 << 30) + 1), "size");

    let mut pool = rig.device.pool(3, 100).unwrap();
    let mut all = [1, 2, 3].map(|byte| holding(&mut pool, &[byte; 100]));
    assert!(pool.take().is_none());
    for (buffer, byte) in all.iter_mut().zip(1..) {
        assert_eq!(buffer.set_len(101), Err(PostError::OutOfBounds));
        assert_eq!(buffer.extend_from_slice(&[0]), Err(PostError::OutOfBounds));
        assert!(buffer.write_all(&[0]).is_err());
        assert_eq!(buffer[..], [byte; 100]);
        assert!(buffer.as_ptr().addr().is_multiple_of(64));
    }
    let [first, _, last] = all;
    drop(first);
    let mut again = pool.take().unwrap();
    write!(again, "{}", 42).unwrap();
    drop(pool);
    assert_eq!((&again[..], &last[..]), (&b"42"[..], &[3; 100][..]));
}

/// The short ones arrive inside their CQEs.
#[test]
fn a_message_of_each_length_comes_back_in_its_buffers() {
    let rig = Rig::new(Profile::ROCE);
    let [mut outgoing, mut incoming] = [100, 200].map(|bytes| rig.device.pool(1, bytes).unwrap());
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 4);
    for len in 0..=100 {
        let message: Vec<u8> = (len..2 * len).collect();
        receives.batch().push(incoming.take().unwrap(), 2).unwrap();
        let buffer = holding(&mut outgoing, &message);
        qp.batch().send(buffer).id(1).push().unwrap();
        assert_eq!(settle(&rig, &mut cq), [1, 2].map(|id| done(id, &message)));
    }
}

#[test]
fn one_sided_requests_take_buffers() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(8, 128).unwrap();
    let target = rig.device.allocate(256, Access::all()).unwrap();
    let at = |offset| target.remote().at(offset).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 8);
    receives
        .batch()
        .push(holding(&mut pool, b"old"), 6)
        .unwrap();

    let mut batch = qp.batch();
    let mut of = |bytes: &[u8]| holding(&mut pool, bytes);
    let write = batch.write(of(&[7; 100]), at(0)).immediate(9);
    write.id(1).push().unwrap();
    batch.read(of(&[0; 100]), at(0)).id(2).push().unwrap();
    batch.read(of(&[0; 5]), at(98)).id(3).push().unwrap();
    let add = batch.fetch_add(of(&[1; 8]), at(128), 40);
    add.id(4).push().unwrap();
    let swap = batch.compare_swap(of(&[1; 8]), at(128), 40, 42);
    swap.id(5).push().unwrap();
    batch.ring();
    let expected = [
        done(1, &[7; 100]),
        done(2, &[7; 100]),
        done(3, &[7, 7, 0, 0, 0]),
        done(4, &[0; 8]),
        done(5, &40u64.to_ne_bytes()),
        done(6, &[]),
    ];
    assert_eq!(settle(&rig, &mut cq), expected);
    assert_eq!(contents(&target, 128), 42u64.to_ne_bytes());
}

#[test]
fn a_datagram_comes_back_after_its_header() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(2, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(256).unwrap();
    let builder = rig.device.queue_pair::<UD>().owned();
    let (mut qp, mut receives) = builder.create(&mut cq).unwrap();
    let to = qp.destination(&qp.address()).unwrap();
    receives.batch().push(pool.take().unwrap(), 2).unwrap();
    let hello = holding(&mut pool, b"hello");
    qp.batch().send_to(hello, &to).id(1).push().unwrap();
    let [sent, received] = settle(&rig, &mut cq).try_into().unwrap();
    assert_eq!((sent, received.0), (done(1, b"hello"), 2));
    assert_eq!(&received.2.unwrap()[DATAGRAM_HEADER..], b"hello");
}

#[test]
fn a_shared_queue_returns_each_buffer_on_the_completion_queue_that_took_it() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(4, 64).unwrap();
    let options = SharedOptions {
        depth: 4,
        several_cqs: true,
        ..Default::default()
    };
    let mut shared = rig.device.owned_shared_receive_queue(&options).unwrap();
    let mut cqs = [0; 2].map(|_| rig.device.owned_completion_queue(256).unwrap());
    let mut qps = cqs.each_mut().map(|cq| {
        let builder = rig.device.queue_pair::<RC>().owned();
        let mut qp = builder.create_on(&shared, cq).unwrap();
        qp.connect(&qp.address()).unwrap();
        qp
    });
    for round in 0..30 {
        while let Some(buffer) = pool.take() {
            shared.batch().push(buffer, 7).unwrap();
        }
        let messages = [0, 1].map(|nth| vec![round + nth; usize::from(2 * round + nth)]);
        for (qp, message) in qps.iter_mut().zip(&messages) {
            qp.batch().send(Inline(message)).push().unwrap();
        }
        for nth in [1, 0] {
            assert_eq!(settle(&rig, &mut cqs[nth]), [done(7, &messages[nth])]);
        }
    }
}

#[test]
fn receives_that_complete_out_of_turn_bring_their_own_buffers() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(3, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 8);
    let sim = rig.nic.sim();
    sim.reorder_receives(qp.qp_number(), &[2, 0, 1]).unwrap();
    for id in 0..3 {
        receives.batch().push(pool.take().unwrap(), id).unwrap();
        qp.batch().send(Inline(&[id as u8; 40])).push().unwrap();
    }
    let expected = [(0, 1), (1, 2), (2, 0)].map(|(id, byte)| done(id, &[byte; 40]));
    assert_eq!(settle(&rig, &mut cq), expected);
}

#[test]
fn a_refused_buffer_comes_back_as_it_was() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(4, 64).unwrap();
    let target = rig.device.allocate(4, Access::all()).unwrap();
    let to = target.remote().at(0).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 1);

    let long = holding(&mut pool, b"too long");
    let refused = qp.batch().write(long, to).unsignalled().push().unwrap_err();
    assert_eq!(refused.error, PostError::RemoteOutOfBounds);
    assert_eq!(&refused.buffer[..], b"too long");
    let fits = holding(&mut pool, b"fits");
    qp.batch().write(fits, to).id(1).push().unwrap();
    let refused = qp.batch().send(refused.buffer).push().unwrap_err();
    assert_eq!(refused.error, PostError::Full);
    receives.batch().push(pool.take().unwrap(), 2).unwrap();
    let refused = receives.batch().push(refused.buffer, 3).unwrap_err();
    assert_eq!(refused.error, PostError::Full);
    assert_eq!(&refused.buffer[..], b"too long");

    drop(qp.batch().send(refused.buffer));
    assert_eq!(settle(&rig, &mut cq), [done(1, b"fits")]);
    assert_eq!(free(&mut pool), 3);
}

#[test]
fn an_unsignalled_buffer_is_freed_by_any_later_completion_and_no_sooner() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(4, 64).unwrap();
    let target = rig.device.allocate(64, Access::all()).unwrap();
    let to = target.remote().at(0).unwrap();
    let mut cq = rig.device.owned_completion_queue(256).unwrap();
    for ending in ["buffer", "inline", "drain"] {
        let (mut qp, _) = looped(&rig, &mut cq, 32);
        for _ in 0..3 {
            let buffer = holding(&mut pool, b"quiet");
            qp.batch().write(buffer, to).unsignalled().push().unwrap();
            qp.batch().nop().push().unwrap();
        }
        assert_eq!((settle(&rig, &mut cq), free(&mut pool)), (vec![], 1));
        let mut expected = Vec::new();
        if ending == "buffer" {
            let last = holding(&mut pool, b"last");
            qp.batch().write(last, to).id(1).push().unwrap();
            expected.push(done(1, b"last"));
        } else if ending == "inline" {
            qp.batch().write(Inline(b"a"), to).signal(2).push().unwrap();
            expected.push((2, None, None));
        } else {
            assert!(!qp.drain() && !qp.drain());
        }
        assert_eq!((settle(&rig, &mut cq), free(&mut pool)), (expected, 4));
        assert!(qp.drain());
    }
}

#[test]
fn the_queues_own_signals_free_buffers_and_count_as_no_outcome() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(17, 64).unwrap();
    let target = rig.device.allocate(64, Access::all()).unwrap();
    let to = target.remote().at(0).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, _) = looped(&rig, &mut cq, 16);
    let mut write = |qp: &mut ringbell::verbs::OwnedQueuePair, id| {
        let buffer = holding(&mut pool, b"quiet");
        let mut batch = qp.batch();
        batch.write(buffer, to).id(id).unsignalled().push().unwrap();
    };
    for id in 0..200 {
        write(&mut qp, id);
        assert_eq!(settle(&rig, &mut cq), []);
    }
    while !qp.drain() {
        assert_eq!(settle(&rig, &mut cq), []);
    }

    (0..14).for_each(|id| write(&mut qp, id));
    (1..=2).for_each(|id| qp.batch().nop().signal(id).push().unwrap());
    rig.nic.sim().run();
    for id in 1..=2 {
        let check = |outcome, buffer| assert_eq!(seen(outcome, buffer), (id, None, None));
        assert_eq!(cq.poll(1, check), 1);
    }

    qp.set_signalling(Signalling::Every(3.try_into().unwrap()));
    (1..=6).for_each(|id| write(&mut qp, id));
    assert_eq!(settle(&rig, &mut cq), [3, 6].map(|id| done(id, b"quiet")));
    assert_eq!(free(&mut pool), 17);
}

#[test]
fn no_id_of_a_request_without_a_buffer_brings_one() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut pool = rig.device.pool(1, 64).unwrap();
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 8);
    let buffer = pool.take().unwrap();
    // A buffer is a pointer to its descriptor, and that is its ticket.
    // SAFETY: the two are of one size, and this only reads.
    let ticket: u64 = unsafe { std::mem::transmute_copy(&buffer) };
    receives.batch().push(buffer, 1).unwrap();
    let near = [ticket, ticket >> 1, ticket | 2, ticket | 1 << 63];
    for id in near.into_iter().chain([0, 1, 2, u64::MAX >> 1, u64::MAX]) {
        qp.batch().nop().signal(id).push().unwrap();
        assert_eq!(settle(&rig, &mut cq), [(id, None, None)]);
    }
    assert_eq!(free(&mut pool), 0);
}

#[test]
fn receives_cannot_complete_on_a_queue_that_takes_no_buffers() {
    let rig = Rig::new(Profile::INFINIBAND);
    let mut cq = rig.device.owned_completion_queue(256).unwrap();
    let mut plain = rig.device.completion_queue(256).unwrap();
    let builder = rig.device.queue_pair::<RC>().receive_cq(&mut plain);
    assert_says(builder.owned().create(&mut cq), "`receive_cq` after");
}

#[test]
fn a_poster_and_a_poller_on_two_threads_lose_no_buffer_and_no_byte() {
    const MESSAGES: u64 = 500;
    let message = |nth: u64| nth.to_le_bytes().repeat(1 + nth as usize % 8);
    let rig = Rig::new(Profile::INFINIBAND);
    let [mut outgoing, mut incoming] = [0; 2].map(|_| rig.device.pool(8, 64).unwrap());
    let mut cq = rig.device.owned_completion_queue(64).unwrap();
    let (mut qp, mut receives) = looped(&rig, &mut cq, 8);
    while let Some(buffer) = incoming.take() {
        receives.batch().push(buffer, 0).unwrap();
    }
    scope(|threads| {
        let poster = threads.spawn(|| {
            let mut nth = 0;
            while nth < MESSAGES {
                let posted = outgoing.take().map(|mut buffer| {
                    buffer.extend_from_slice(&message(nth)).unwrap();
                    match nth % 7 {
                        0 => qp.batch().send(buffer).id(nth).push(),
                        _ => qp.batch().send(buffer).unsignalled().push(),
                    }
                });
                match posted {
                    Some(Ok(())) => nth += 1,
                    Some(Err(refused)) if refused.error != PostError::Full => panic!("{refused}"),
                    _ => yield_now(),
                }
            }
            while !qp.drain() {
                yield_now();
            }
        });
        let (mut received, mut sent) = (0, 0);
        loop {
            let is_last = poster.is_finished();
            rig.nic.sim().run();
            cq.poll(usize::MAX, |outcome, buffer| {
                let (done, buffer) = (outcome.unwrap(), buffer.unwrap());
                if done.is_receive() {
                    assert_eq!(buffer[..], message(received));
                    receives.batch().push(buffer, 0).unwrap();
                    received += 1;
                } else {
                    assert_eq!((done.id(), &buffer[..]), (sent, &message(sent)[..]));
                    sent += 7;
                }
            });
            if is_last {
                break;
            }
            yield_now();
        }
        assert_eq!((received, sent), (MESSAGES, MESSAGES.next_multiple_of(7)));
    });
    assert_eq!(free(&mut outgoing), 8);
    assert_eq!(rig.nic.sim().violations(), []);
}
