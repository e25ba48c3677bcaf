//! The device as an AWS EFA: SRD and UD queue pairs, whose requests finish in any order. It shares
//! the regions, the wire, the faults and the clock with the ConnectX, and none of its queues.

mod addresses;
mod cq;
mod objects;
mod receive_queue;
mod requester;
mod responder;
mod schedule;
mod send_queue;

pub(crate) use cq::{CqSetup, Cqs};
pub(crate) use objects::{QpSetup, QpShape, Rings};

use super::Pd;
use crate::fabric::QPS_PER_PROCESS;
use addresses::Addresses;
use objects::Qp;
use std::collections::BTreeMap;

// The limits of part 0xefa1, as UCX's `contrib/ibmock/config.c` lists them.
pub(crate) const MAX_QPS: u32 = 256;
pub(crate) const MAX_AHS: u32 = 1024;
pub(crate) const MAX_SENDS: u32 = 4096;
pub(crate) const MAX_DESCRIPTORS: u32 = 1 << 15;
pub(crate) const MAX_CQES: u32 = 1 << 20;
pub(crate) const RECEIVE_BUFFERS: u16 = 3;
pub(crate) const MTU: u32 = 8928;
pub(crate) const MAX_RDMA: u32 = 1 << 30;
/// With more, a key would not fit in 24 bits.
pub(crate) const MAX_REGIONS: u32 = 0xffff - super::regions::FIRST_INDEX;
pub(crate) const LLQ_BYTES: u32 = MAX_SENDS * 64;
pub(crate) const MIN_SENDS: u32 = 32;
/// A QP number has 16 bits, so a fabric has this many slots, less the first.
pub(crate) const SLOTS: u32 = (1 << 16) / MAX_QPS;

#[derive(Default)]
pub(crate) struct Queues {
    qps: BTreeMap<u16, Qp>,
    addresses: Addresses,
}

/// A QP's number as the fabric routes by it.
fn on_wire(qpn: u16) -> u32 {
    u32::from(qpn) / MAX_QPS * QPS_PER_PROCESS + u32::from(qpn) % MAX_QPS
}

fn off_wire(number: u32) -> u16 {
    (number / QPS_PER_PROCESS * MAX_QPS + number % MAX_QPS) as u16
}
