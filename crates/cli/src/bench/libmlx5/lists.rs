//! The linked work requests that the classic calls take.

use super::loops::Request;
use crate::bench::cache;
use crate::bench::case::{Case, Form, Operation, QUEUE_KEY};
use ringbell::verbs::sys::*;
use std::ptr::null_mut;

/// Work requests that point to their scatter entries, linked in lists of one batch each.
pub struct Lists<W> {
    pub requests: Vec<W>,
    entries: Vec<ibv_sge>,
}

impl<W: Default + Clone> Lists<W> {
    /// `build` gets a request's index, its entry and the next request.
    pub fn new(
        mut entries: Vec<ibv_sge>,
        batch: usize,
        build: impl Fn(usize, *mut ibv_sge, *mut W) -> W,
    ) -> Self {
        let mut requests = vec![W::default(); entries.len()];
        let (first_entry, first) = (entries.as_mut_ptr(), requests.as_mut_ptr());
        for (index, request) in requests.iter_mut().enumerate() {
            let is_last = (index + 1).is_multiple_of(batch);
            let next = if is_last {
                null_mut()
            } else {
                first.wrapping_add(index + 1)
            };
            *request = build(index, first_entry.wrapping_add(index), next);
        }
        Self { requests, entries }
    }

    pub fn warm(&self) {
        cache::warm(&self.requests);
        cache::warm(&self.entries);
    }
}

pub fn send_lists(case: &Case, requests: &[Request]) -> Lists<ibv_send_wr> {
    let entries = requests.iter().map(|request| request.data).collect();
    Lists::new(entries, case.post_batch(), |index, sg_list, next| {
        let request = &requests[index];
        let (remote_addr, rkey) = (request.remote, request.remote_key);
        let inline = if case.form == Form::Inline {
            IBV_SEND_INLINE
        } else {
            0
        };
        let mut work = ibv_send_wr {
            wr_id: request.id,
            next,
            sg_list,
            num_sge: 1,
            opcode: match case.operation {
                Operation::Write => IBV_WR_RDMA_WRITE,
                Operation::Read => IBV_WR_RDMA_READ,
                Operation::FetchAdd => IBV_WR_ATOMIC_FETCH_AND_ADD,
                Operation::Send | Operation::Datagram => IBV_WR_SEND,
            },
            send_flags: IBV_SEND_SIGNALED | inline,
            ..Default::default()
        };
        let operands = &mut work.wr;
        match case.operation {
            Operation::Write | Operation::Read => {
                (operands.rdma.remote_addr, operands.rdma.rkey) = (remote_addr, rkey);
            }
            Operation::FetchAdd => {
                (operands.atomic.remote_addr, operands.atomic.rkey) = (remote_addr, rkey);
                operands.atomic.compare_add = request.addend;
            }
            Operation::Send if !case.is_srd() => {}
            Operation::Send | Operation::Datagram => {
                operands.ud.ah = request.address_handle;
                (operands.ud.remote_qpn, operands.ud.remote_qkey) = (request.remote_qp, QUEUE_KEY);
            }
        }
        work
    })
}
