//! The libmlx5 paths with many QPs.

use super::lists::send_lists;
use super::loops::{self, Request};
use super::queues::{Context, Qp};
use super::variant::{Interface, Locking};
use crate::bench::case::Case;
use crate::bench::endpoint::{self, Post};
use crate::bench::{cache, heap};
use crate::stock::{Library, done};
use anyhow::Result;
use ringbell_sim::verbs::Device;
use std::hint::black_box;
use std::ptr::{from_ref, null_mut};

/// A send block, and the line that libmlx5 gives a doorbell record.
const LINE: usize = 64;

/// What creating a QP takes from the heap, less the ring and the record, which the NIC needs.
pub fn bookkeeping(library: &'static Library, case: &Case, locking: Locking) -> Result<usize> {
    let device = Device::attach(endpoint::sim_config())?;
    let context = Context::open(library, &device, locking)?;
    let cq = context.create_cq(case)?;
    let create = |_| context.create_qp(case, [&cq, &cq], null_mut());
    let create_all = || (0..case.qps).map(create).collect::<Result<Vec<_>>>();
    let (growth, qps) = heap::foreign_growth(create_all);
    let ring = qps?[0].send_ring.bytes();
    let ring = ring.next_multiple_of(rustix::param::page_size());
    Ok(usize::try_from(
        growth / case.qps as isize - (ring + LINE) as isize,
    )?)
}

pub fn sender(case: &Case, interface: Interface, qps: &[Qp], requests: Vec<Request>) -> Post {
    let qps = (0..requests.len()).map(|index| &qps[case.qp_of(index)]);
    if interface == Interface::Extended {
        let table = qps.map(|qp| qp.extended).zip(requests).collect();
        return post_with(case, table, || (), loops::wr_in_turn);
    }
    let lists = send_lists(case, &requests);
    let requests = lists.requests.iter().map(from_ref);
    let table = qps.map(|qp| qp.qp).zip(requests).collect();
    post_with(case, table, move || lists.warm(), loops::post_in_turn)
}

fn post_with<T: 'static>(
    case: &Case,
    table: Vec<T>,
    warm_lists: impl Fn() + 'static,
    post: unsafe fn(&[T], usize) -> loops::Posted,
) -> Post {
    let mut rounds = case.rounds();
    Box::new(move |meter| {
        let round = rounds.advance();
        warm_lists();
        cache::warm(&table);
        let (table, laps) = black_box((&table[..round.entries], round.laps));
        // SAFETY: the QPs are live and offer WRITE, and the requests name the endpoint's buffers.
        let posted = meter.measure(|| unsafe { post(table, laps) });
        posted.or_else(|errno| done("posting a send", errno))
    })
}
