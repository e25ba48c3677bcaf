//! The `ringbell` path with many QPs, which share a doorbell as those of a thread domain do.

use super::loops::{Regions, Request, Write};
use super::queues::Queues;
use crate::bench::cache;
use crate::bench::case::{Case, Operands};
use crate::bench::endpoint::{Post, each_lap};
use crate::bench::meter::forget_contents;
use anyhow::Result;
use ringbell::{CompletionRing, Doorbell, PostError, RC, SendQueue, SendRing, Storage};
use std::hint::black_box;

type Queue = SendQueue<'static, RC, &'static Doorbell>;

/// The handle, the storage that it borrows, and its share of the completion queue's.
pub fn bookkeeping(case: &Case) -> usize {
    let shared = CompletionRing::lines(case.qps) * size_of::<Storage>() / case.qps;
    size_of::<Queue>() + SendRing::lines(case.send_depth()) * size_of::<Storage>() + shared
}

pub fn sender(case: &Case, queues: &mut Queues, regions: &'static Regions) -> Result<Post> {
    let doorbell: &Doorbell = Box::leak(Box::new(queues.doorbell(0)?));
    let senders = (0..case.qps).map(|index| queues.attach_sender(case, index, doorbell));
    let senders = senders.collect::<Result<Vec<Queue>>>()?.leak().as_mut_ptr();
    let turn = |(index, of): (usize, Operands)| {
        let write = Write {
            data: regions.local.slice(of.local..of.local + of.len)?,
            to: regions.remote.at(of.remote as u64)?,
            id: of.id,
        };
        Ok((senders.wrapping_add(case.qp_of(index)), write))
    };
    let table = case.table().into_iter().enumerate().map(turn);
    let (table, mut rounds) = (table.collect::<Result<Vec<_>>>()?, case.rounds());
    Ok(Box::new(move |meter| {
        let round = rounds.advance();
        cache::warm(&table);
        let (table, laps, regions) = black_box((&table[..round.entries], round.laps, regions));
        // SAFETY: the queues are leaked, and only this table points to them.
        Ok(meter.measure(|| unsafe { post(table, laps, regions) })?)
    }))
}

/// # Safety
/// The queues are live, and nothing else uses them.
#[inline(never)]
unsafe fn post(
    table: &[(*mut Queue, Write)],
    laps: usize,
    regions: &Regions,
) -> Result<(), PostError> {
    each_lap(
        table,
        laps,
        #[inline(always)]
        |(queue, request)| {
            // SAFETY: the queue is live, and this is the only reference to it.
            let queue = unsafe { &mut **queue };
            forget_contents(queue);
            let mut batch = queue.batch();
            request.push(&mut batch, regions)?;
            batch.ring();
            Ok(())
        },
    )
}
