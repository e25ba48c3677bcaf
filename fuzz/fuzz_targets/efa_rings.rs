//! Any description of an EFA's rings, over memory of exactly the size that it states. One that
//! breaks a documented rule is refused. One that is accepted works at its own limits, across the
//! ring's end, and gets all of its room back.
#![no_main]

#[path = "../../tests/efa/device.rs"]
#[allow(dead_code)]
mod device;

use device::{CqRing, PEER, REMOTE, WorkRing, drain, region, storage};
use ringbell::efa::{CompletionQueue, ReceiveRing, SendRing};
use ringbell::{Inline, PostError};
use ringbell_fuzz::Input;

const SIZES: [u32; 9] = [16, 1, 2, 4, 64, 0, 3, 48, 128];
/// Enough to cross the end of each ring.
const ROUNDS: u64 = 140;

/// Fills the queue to `depth` by `post`, which says whether there was room, and empties it.
fn cycle(
    (cq, cq_ring): (&mut CompletionQueue, &mut CqRing),
    (ring, depth): (&mut WorkRing, u32),
    mut post: impl FnMut(u64) -> Result<(), PostError>,
) {
    for first in (0..ROUNDS).step_by(depth as usize) {
        let ids = first..first + u64::from(depth);
        ids.clone().for_each(|id| post(id).unwrap());
        assert_eq!(post(0), Err(PostError::Full));
        (ring.successes().into_iter().rev()).for_each(|cqe| cq_ring.write(cqe));
        assert!(drain(cq).iter().map(|it| it.unwrap().id()).eq(ids.rev()));
    }
}

fn sends(input: &mut Input, cq: &mut CompletionQueue<'static>, cq_ring: &mut CqRing) {
    let (entries, bytes) = (input.pick(&SIZES), input.pick(&[64, 128, 32, 0, 96]));
    let mut ring = WorkRing::new(input.any(), entries, bytes);
    let it = SendRing {
        depth: input.mostly(&[entries, 1, entries / 2 + 1, 0]),
        max_batch: input.mostly(&[0, 1, 16]),
        generation: input.any(),
        max_slices: input.mostly(&[1, 2]),
        max_inline: input.mostly(&[0, 32, 33, 80, 81]),
        max_send: input.mostly(&[8928, 1]),
        inline_writes: input.any(),
        ..ring.for_sends()
    };
    let valid = entries.is_power_of_two()
        && entries >= 2
        && (1..=entries.min(cq.unreserved())).contains(&it.depth)
        && matches!(
            (bytes, it.max_inline, it.inline_writes),
            (64, 0..=32, false) | (128, 0..=80, _)
        )
        && matches!((it.max_slices, it.max_send), (1 | 2, 1..));
    let mut lines = storage(SendRing::lines(entries));
    // SAFETY: the ring is new. It and the storage are kept until the queue has been detached.
    let attached = unsafe { cq.attach_send(&it, &mut *std::ptr::from_mut(&mut lines[..])) };
    assert_eq!(attached.is_ok(), valid, "{it:?}");
    let Ok(mut queue) = attached else { return };
    let (data, region) = (vec![7; it.max_inline.min(it.max_send) as usize], region());
    let (at, slice) = (REMOTE.at(0).unwrap(), region.slice(..1 << 30).unwrap());
    cycle((cq, cq_ring), (&mut ring, it.depth), |id| {
        let mut batch = queue.batch();
        match (id % 3, it.inline_writes) {
            (0, true) => batch.write(Inline(&data), &PEER, at).id(id).push(),
            (1, _) => batch.read(slice, &PEER, at).id(id).push(),
            _ => batch.send(Inline(&data), &PEER).id(id).push(),
        }
    });
    cq.detach_send(queue, |left| panic!("{left:?}")).unwrap();
}

fn receives(input: &mut Input, cq: &mut CompletionQueue<'static>, cq_ring: &mut CqRing) {
    let entries = input.pick(&SIZES);
    let mut ring = WorkRing::new(input.any(), entries, 16);
    let it = ReceiveRing {
        depth: input.mostly(&[entries, 1, entries / 3, entries / 2]),
        max_slices: input.mostly(&[1, 2, 3, 0]),
        unsolicited_writes: input.mostly(&[0, 4]),
        generation: input.any(),
        ..ring.for_receives(1)
    };
    let [depth, slices, more] = [it.depth, it.max_slices, it.unsolicited_writes].map(u64::from);
    let valid = entries.is_power_of_two()
        && (1..=entries.into()).contains(&(depth * slices))
        && depth + more <= cq.unreserved().into();
    let mut lines = storage(ReceiveRing::lines(it.depth.min(entries)));
    // SAFETY: the ring is new. It and the storage are kept until the queue has been detached.
    let attached = unsafe { cq.attach_receive(&it, &mut *std::ptr::from_mut(&mut lines[..])) };
    assert_eq!(attached.is_ok(), valid, "{it:?}");
    let Ok(mut queue) = attached else { return };
    let region = region();
    let list = vec![region.slice(..8).unwrap(); slices as usize];
    let post = |id| queue.batch().push(&list[..], id);
    cycle((cq, cq_ring), (&mut ring, it.depth), post);
    cq.detach_receive(queue, |left| panic!("{left:?}")).unwrap();
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut input = Input::new(data);
    let mut cq_ring = CqRing::new(input.pick(&[256, 16, 2, 1, 0, 24]));
    let mut it = cq_ring.description();
    it.entry_bytes = input.mostly(&[32]);
    // SAFETY: the ring is new, and outlives the queue.
    let attached = unsafe { CompletionQueue::attach(&it) };
    let valid = it.entries.is_power_of_two() && it.entries >= 2 && it.entry_bytes == 32;
    assert_eq!(attached.is_ok(), valid, "{it:?}");
    if let Ok(mut cq) = attached {
        sends(&mut input, &mut cq, &mut cq_ring);
        receives(&mut input, &mut cq, &mut cq_ring);
        assert_eq!(cq.unreserved(), it.entries - 1);
    }
});
