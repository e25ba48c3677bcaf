//! Buffers that move into requests, and come back with their outcomes.

mod allocations;
mod endings;
mod leftovers;
mod resets;
mod traffic;

use ringbell::verbs::{
    Buffer, CompletionError, Outcome, OwnedCompletionQueue, OwnedQueuePair, OwnedReceiveQueue,
    Pool, RC, Status,
};

use crate::Rig;

/// An outcome's id, why it failed, and the bytes of its buffer.
type Seen = (u64, Option<Status>, Option<Vec<u8>>);

fn seen(outcome: Outcome, buffer: Option<Buffer>) -> Seen {
    let bytes = buffer.map(|buffer| buffer.to_vec());
    match outcome {
        Ok(done) => (done.id(), None, bytes),
        Err(CompletionError::Failed(failure)) => (failure.id, Some(failure.status), bytes),
        Err(other) => panic!("{other}"),
    }
}

fn done(id: u64, bytes: &[u8]) -> Seen {
    (id, None, Some(bytes.into()))
}

fn failed(id: u64, status: Status, bytes: &[u8]) -> Seen {
    (id, Some(status), Some(bytes.into()))
}

/// Runs the NIC until it is idle, and takes all that `cq` then holds, in the order of the ids.
fn settle(rig: &Rig, cq: &mut OwnedCompletionQueue) -> Vec<Seen> {
    rig.nic.sim().run();
    let mut all = Vec::new();
    let count = cq.poll(usize::MAX, |outcome, buffer| {
        all.push(seen(outcome, buffer))
    });
    assert_eq!((count, rig.nic.sim().violations()), (all.len(), vec![]));
    all.sort_by_key(|seen| seen.0);
    all
}

fn reap(cq: &mut OwnedCompletionQueue) -> Vec<Seen> {
    let mut all = Vec::new();
    cq.reap(|outcome, buffer| all.push(seen(outcome, buffer)));
    all.sort_by_key(|seen| seen.0);
    all
}

/// A QP that is connected to itself.
fn looped(
    rig: &Rig,
    cq: &mut OwnedCompletionQueue,
    depth: u32,
) -> (OwnedQueuePair, OwnedReceiveQueue) {
    let builder = rig.device.queue_pair::<RC>();
    let builder = builder.send_depth(depth).receive_depth(depth);
    let (mut qp, receives) = builder.owned().create(cq).unwrap();
    qp.connect(&qp.address()).unwrap();
    (qp, receives)
}

fn holding(pool: &mut Pool, bytes: &[u8]) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.extend_from_slice(bytes).unwrap();
    buffer
}

/// How many buffers are in the pool. It fails if one is there twice.
fn free(pool: &mut Pool) -> usize {
    let all: Vec<_> = std::iter::from_fn(|| pool.take()).take(10_000).collect();
    let distinct: std::collections::HashSet<_> = all.iter().map(|it| it.as_ptr()).collect();
    assert_eq!(distinct.len(), all.len());
    all.len()
}
