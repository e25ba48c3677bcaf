//! The libmlx5 paths: the stock library, on queues that it makes on the sim's device.

mod in_turn;
mod library;
mod lists;
mod loops;
mod queues;
mod swap;
mod variant;

pub use crate::stock::Library;
pub use in_turn::bookkeeping;
pub use library::open_device;
pub use queues::{Cq, Qp};
pub use swap::Driver;
pub use variant::{Interface, Locking};

use super::cache::{self, HotRing};
use super::case::{Case, Form, Operands, Operation, ROUND, SLOT, Setting};
use super::endpoint::{self, Delivery, Endpoint, Poll, Post};
use super::meter::Meter;
use crate::stock::done;
use anyhow::{Result, ensure};
use lists::{Lists, send_lists};
use loops::{Posted, Request, kind};
use queues::Context;
use ringbell::verbs::sys::*;
use ringbell_sim::{Memory, verbs::Device};
use std::hint::black_box;
use std::ptr::null_mut;

pub fn open(
    library: &'static Library,
    case: &Case,
    interface: Interface,
    locking: Locking,
    driver: Driver,
) -> Result<Endpoint> {
    let library = match driver {
        Driver::Run => swap::hooked(library)?,
        _ => library,
    };
    let device = Device::attach(endpoint::sim_config())?;
    let sim = device.sim().clone();
    let (local, remote) = (endpoint::buffer(&sim)?, endpoint::buffer(&sim)?);
    let context = Context::open(library, &device, locking)?;
    let (local_keys, remote_keys) = (context.register(&local)?, context.register(&remote)?);
    let (send_cq, receive_cq) = (context.create_cq(case)?, context.create_cq(case)?);
    let shared = case
        .shared_receives
        .then(|| context.create_srq())
        .transpose()?;
    let srq = shared.as_ref().map_or(null_mut(), |shared| shared.0);
    let qps = (0..case.qps).map(|_| context.create_qp(case, [&send_cq, &receive_cq], srq));
    let qps = qps.collect::<Result<Vec<_>>>()?;

    if driver == Driver::Header {
        let cqs = [&send_cq, &receive_cq].map(|cq| cq.cq.cast());
        // SAFETY: the objects are new, and this path is lockless.
        unsafe { swap::attach(cqs, srq, qps.iter().map(|qp| qp.qp)) }?;
    }

    let queues = Queues {
        qps,
        cqs: [send_cq, receive_cq],
        shared,
        keys: [local_keys, remote_keys],
        address_handle: context.address_handle()?,
    };
    Ok(queues.into_endpoint(case, interface, device, [local, remote]))
}

/// A case's objects, of any provider. Each pair is for sends and receives, or local and remote.
pub struct Queues {
    pub qps: Vec<Qp>,
    pub cqs: [Cq; 2],
    pub shared: Option<(*mut ibv_srq, HotRing)>,
    pub keys: [ibv_mr; 2],
    pub address_handle: *mut ibv_ah,
}

impl Queues {
    pub fn into_endpoint(
        self,
        case: &Case,
        interface: Interface,
        device: Device,
        [local, remote]: [Memory; 2],
    ) -> Endpoint {
        let Self {
            qps,
            cqs: [send_cq, receive_cq],
            shared,
            keys: [local_keys, remote_keys],
            address_handle,
        } = self;
        let request = |of: Operands| Request {
            id: of.id,
            data: entry(&local_keys, of.local, of.len),
            remote: remote_keys.addr as u64 + of.remote as u64,
            remote_key: remote_keys.rkey,
            remote_qp: qps[0].number,
            addend: of.addend,
            address_handle,
        };
        let requests = case.table().into_iter().map(request).collect();
        let poller = |cq, receives| {
            Box::new(Poller {
                cq,
                interface,
                receives,
            })
        };
        Endpoint {
            register: qps[0].register,
            post_receives: match shared {
                Some((srq, ring)) => receiver(case, &remote_keys, srq, ring, loops::post_srq_recv),
                None => receiver(
                    case,
                    &remote_keys,
                    qps[0].qp,
                    qps[0].receive_ring.clone(),
                    loops::post_recv,
                ),
            },
            post_sends: match case.setting {
                Setting::InTurn => in_turn::sender(case, interface, &qps, requests),
                _ => sender(*case, interface, qps, requests, local.clone()),
            },
            send_cq: poller(send_cq, false),
            receive_cq: poller(receive_cq, true),
            sim: device.sim().clone(),
            local,
            remote,
            simd: None,
            _owner: Box::new(device),
        }
    }
}

fn entry(region: &ibv_mr, offset: usize, len: usize) -> ibv_sge {
    ibv_sge {
        addr: region.addr as u64 + offset as u64,
        length: len as u32,
        lkey: region.lkey,
    }
}

fn sender(
    case: Case,
    interface: Interface,
    qps: Vec<Qp>,
    requests: Vec<Request>,
    local: Memory,
) -> Post {
    let lists = send_lists(&case, &requests);
    let extended = match (case.operation, case.form) {
        (Operation::Write, _) if case.is_srd() => post_extended::<{ kind::SRD_WRITE }>,
        (Operation::Read, _) if case.is_srd() => post_extended::<{ kind::SRD_READ }>,
        (_, Form::Inline) if case.is_srd() => post_extended::<{ kind::INLINE_DATAGRAM }>,
        _ if case.is_srd() => post_extended::<{ kind::DATAGRAM }>,
        (Operation::Write, Form::Inline) => post_extended::<{ kind::INLINE_WRITE }>,
        (Operation::Write, _) => post_extended::<{ kind::WRITE }>,
        (Operation::Read, _) => post_extended::<{ kind::READ }>,
        (Operation::FetchAdd, _) => post_extended::<{ kind::FETCH_ADD }>,
        (Operation::Send, _) => post_extended::<{ kind::SEND }>,
        (Operation::Datagram, _) => post_extended::<{ kind::DATAGRAM }>,
    };
    Box::new(move |meter| {
        for (index, qp) in qps.iter().enumerate() {
            let (share, batch) = (
                index * case.share()..(index + 1) * case.share(),
                case.post_batch(),
            );
            if case.form == Form::Inline {
                // SAFETY: nothing writes the buffer during this step.
                cache::warm(unsafe { std::slice::from_raw_parts(local.as_ptr(), local.size()) });
            }
            qp.send_ring.warm_all();
            let posted = if interface == Interface::Classic {
                lists.warm();
                let (table, batch) = black_box((&lists.requests[share], batch));
                // SAFETY: the QP is live, and the lists name the endpoint's buffers.
                meter.measure(|| unsafe { loops::post_send(qp.qp, table, batch) })
            } else {
                // SAFETY: the QP is live and was made for the case's operation, and the requests
                // name the endpoint's buffers.
                unsafe { extended(qp.extended, &requests[share], batch, meter) }
            };
            posted.or_else(|errno| done("posting a send", errno))?;
        }
        Ok(())
    })
}

/// # Safety
/// The QP is live and offers `KIND`, and the requests name live memory.
unsafe fn post_extended<const KIND: u8>(
    qp: *mut ibv_qp_ex,
    table: &[Request],
    batch: usize,
    meter: &mut Meter,
) -> Posted {
    cache::warm(table);
    let (table, batch) = black_box((table, batch));
    // SAFETY: the QP is live and offers `KIND`, and the requests name live memory.
    unsafe {
        match batch {
            1 => meter.measure(|| loops::wr_lone::<KIND>(qp, table)),
            _ => meter.measure(|| loops::wr_batches::<KIND>(qp, table, batch)),
        }
    }
}

fn receiver<Q: 'static>(
    case: &Case,
    region: &ibv_mr,
    queue: *mut Q,
    mut ring: HotRing,
    post: unsafe fn(*mut Q, &[ibv_recv_wr], usize) -> Posted,
) -> Post {
    let (table, batch) = (case.table(), case.batch);
    let entries = table
        .iter()
        .map(|of| entry(region, of.remote, SLOT))
        .collect();
    let lists = Lists::new(entries, batch, |index, sg_list, next| ibv_recv_wr {
        wr_id: table[index].receive_id,
        next,
        sg_list,
        num_sge: 1,
    });
    Box::new(move |meter| {
        ring.warm_next(ROUND);
        lists.warm();
        let (table, batch) = black_box((&lists.requests[..], batch));
        // SAFETY: the queue is live, and the lists name the endpoint's buffer.
        let posted = meter.measure(|| unsafe { post(queue, table, batch) });
        posted.or_else(|errno| done("posting a receive", errno))
    })
}

struct Poller {
    cq: Cq,
    interface: Interface,
    receives: bool,
}

impl Poller {
    fn take_classic(&self, count: usize, batch: usize, meter: &mut Meter) -> Result<Vec<Delivery>> {
        let mut completions = vec![ibv_wc::default(); count];
        let (cq, out, batch) = black_box((self.cq.cq.cast(), &mut completions[..], batch));
        // SAFETY: the queue is live.
        let whole = meter.measure(|| unsafe { loops::poll_cq(cq, out, batch) });
        ensure!(whole, "a poll gave fewer than {batch} completions");
        let delivery = |completion: &ibv_wc| {
            let (id, status) = (completion.wr_id, completion.status);
            ensure!(
                status == IBV_WC_SUCCESS,
                "request {id:#x} failed with status {status}"
            );
            let bytes = if self.receives {
                completion.byte_len
            } else {
                0
            };
            Ok(Delivery { id, bytes })
        };
        completions.iter().map(delivery).collect()
    }

    fn take_extended(
        &self,
        count: usize,
        batch: usize,
        meter: &mut Meter,
    ) -> Result<Vec<Delivery>> {
        let mut deliveries = vec![Delivery::default(); count];
        let (cq, out, batch) = black_box((self.cq.cq, &mut deliveries[..], batch));
        // SAFETY: the queue is live, and reports lengths.
        let (whole, status) = unsafe {
            let whole = match (self.receives, batch) {
                (false, 1) => meter.measure(|| loops::poll_ex::<false, true>(cq, out, 1)),
                (false, _) => meter.measure(|| loops::poll_ex::<false, false>(cq, out, batch)),
                (true, 1) => meter.measure(|| loops::poll_ex::<true, true>(cq, out, 1)),
                (true, _) => meter.measure(|| loops::poll_ex::<true, false>(cq, out, batch)),
            };
            (whole, (*cq).status)
        };
        ensure!(
            whole,
            "a poll gave fewer than {batch} successes, and the last status was {status}"
        );
        Ok(deliveries)
    }
}

impl Poll for Poller {
    fn take(&mut self, count: usize, batch: usize, meter: &mut Meter) -> Result<Vec<Delivery>> {
        self.cq.ring.warm_next(count);
        match self.interface {
            Interface::Classic => self.take_classic(count, batch, meter),
            Interface::Extended => self.take_extended(count, batch, meter),
        }
    }

    fn find_nothing(&mut self, meter: &mut Meter) -> Result<()> {
        let cq = self.cq.cq;
        // SAFETY: the queue is live.
        let empty = unsafe {
            match self.interface {
                Interface::Classic => meter.measure(|| loops::poll_cq_empty(cq.cast())),
                Interface::Extended => meter.measure(|| loops::poll_ex_empty(cq)),
            }
        };
        ensure!(empty, "there is a completion too many");
        Ok(())
    }
}
