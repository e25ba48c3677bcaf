//! The `ucx` path: UCX's `rc_mlx5` at the UCT level, which drives the rings itself.

mod abi;
mod library;
mod loops;
mod queues;

pub use library::Library;

use super::cache::{self, HotRing};
use super::case::{Case, Form, Operands, Operation, Setting, Step};
use super::endpoint::{self, Delivery, Endpoint, Poll, Post};
use super::meter::Meter;
use abi::{Handle, Iface, Status};
use anyhow::{Result, ensure};
use loops::{Request, Ticket};
use queues::Interface;
use ringbell_sim::{Memory, verbs::Device};
use std::cell::{Cell, RefCell};
use std::ffi::c_uint;
use std::hint::black_box;
use std::rc::Rc;

/// UCT rings for each request, posts its own receives, and has no datagrams on this transport.
pub fn has_calls_for(case: &Case) -> bool {
    match case.timed {
        Step::PostSends => case.batch == 1 && case.operation != Operation::Datagram,
        Step::PollSends | Step::PollEmpty => true,
        Step::PostReceives | Step::PollReceives => false,
    }
}

pub fn open(library: &'static Library, case: &Case) -> Result<Endpoint> {
    let device = Device::attach(endpoint::sim_config())?;
    let sim = device.sim().clone();
    let (local, remote) = (endpoint::buffer(&sim)?, endpoint::buffer(&sim)?);
    let interface = Interface::open(library, &device, case)?;
    let ((memory, _), (_, key)) = (interface.register(&local)?, interface.register(&remote)?);
    let eps = (0..case.qps).map(|_| interface.connect());
    let eps = eps.collect::<Result<Vec<_>>>()?;
    // SAFETY: UCX never frees the rings, since nothing is destroyed.
    let [send_ring, cq_ring] = (sim.send_rings(eps[0].1)?).map(|ring| unsafe { HotRing::of(ring) });

    let request = |(index, of): (usize, Operands)| Request {
        ep: eps[case.qp_of(index)].0,
        data: abi::Iov {
            buffer: local.as_ptr().wrapping_add(of.local),
            length: of.len,
            memory,
            stride: 0,
            count: 1,
        },
        remote: (remote.as_ptr().expose_provenance() + of.remote) as u64,
        key,
        addend: of.addend,
    };
    let requests = case.table().into_iter().enumerate().map(request).collect();
    let inbox = Rc::new(Inbox {
        buffer: remote.clone(),
        table: case.table(),
        received: RefCell::default(),
    });
    if case.takes_receives() {
        // SAFETY: the endpoint, which does all the polling, keeps the inbox.
        unsafe { interface.receive(take_message, Rc::as_ptr(&inbox).cast_mut().cast()) }?;
    }
    let pending = Rc::new(Pending::default());
    Ok(Endpoint {
        register: std::ptr::null(),
        post_sends: sender(library, *case, requests, send_ring, &local, pending.clone()),
        post_receives: Box::new(|_| Ok(())),
        send_cq: Box::new(Poller {
            library,
            iface: interface.iface,
            ring: cq_ring.of_completions(case),
            pending,
        }),
        receive_cq: Box::new(inbox),
        sim,
        local,
        remote,
        simd: None,
        _owner: Box::new(device),
    })
}

/// The tickets of a round's requests, and the cursor that they share.
#[derive(Default)]
struct Pending {
    tickets: RefCell<Vec<Ticket>>,
    cursor: Cell<*mut Delivery>,
}

fn sender(
    library: &'static Library,
    case: Case,
    requests: Vec<Request>,
    mut ring: HotRing,
    local: &Memory,
    pending: Rc<Pending>,
) -> Post {
    let post: loops::Loop = match (case.operation, case.form) {
        (Operation::Write, Form::Inline) => loops::put_short,
        (Operation::Write, _) => loops::put_zcopy,
        (Operation::Read, _) => loops::get_zcopy,
        (Operation::FetchAdd, _) => loops::atomic64_fetch,
        _ => loops::am_zcopy,
    };
    let (table, local, mut rounds) = (case.table(), local.clone(), case.rounds());
    Box::new(move |meter| {
        let round = rounds.advance();
        let ticket = |of: &Operands| Ticket {
            completion: abi::Completion {
                callback: loops::deliver,
                count: 1,
                status: 0,
            },
            id: of.id,
            cursor: pending.cursor.as_ptr(),
        };
        let mut tickets = pending.tickets.borrow_mut();
        tickets.clear();
        tickets.extend(round.of(&table).map(ticket));
        if case.form == Form::Inline {
            // SAFETY: nothing writes the buffer during this step.
            cache::warm(unsafe { std::slice::from_raw_parts(local.as_ptr(), local.size()) });
        }
        if case.setting != Setting::InTurn {
            ring.warm_next(round.requests() * case.blocks() as usize);
        }
        cache::warm(&requests);
        let (table, laps) = black_box((&requests[..round.entries], round.laps));
        let tickets = tickets.as_mut_ptr();
        // SAFETY: the endpoint keeps all that the requests name, and the tickets until their poll.
        let posted = meter.measure(|| unsafe { post(table, laps, tickets) });
        posted.or_else(|status| library.check("posting", status))
    })
}

/// Both completion queues, which UCT polls together.
struct Poller {
    library: &'static Library,
    iface: *mut Iface,
    ring: HotRing,
    pending: Rc<Pending>,
}

impl Poll for Poller {
    fn take(&mut self, count: usize, _: usize, meter: &mut Meter) -> Result<Vec<Delivery>> {
        let mut deliveries = vec![Delivery::default(); self.pending.tickets.borrow().len()];
        self.ring.warm_next(count);
        let first = deliveries.as_mut_ptr();
        self.pending.cursor.set(first);
        // SAFETY: there is room for each ticket, and the cursor stays in it.
        let delivered = unsafe {
            meter.measure(|| loops::poll_all(self.iface));
            self.pending.cursor.get().offset_from_unsigned(first)
        };
        for ticket in self.pending.tickets.borrow().iter() {
            self.library.check("a request", ticket.completion.status)?;
        }
        deliveries.truncate(delivered);
        Ok(deliveries)
    }

    fn find_nothing(&mut self, meter: &mut Meter) -> Result<()> {
        // SAFETY: the interface is open, and the sim has done nothing since it was last drained.
        let empty = meter.measure(|| unsafe { loops::poll_empty(self.iface) });
        ensure!(empty, "there is a completion too many");
        Ok(())
    }
}

/// Copies each message out of UCX's own receive, to where the other paths' receives put it.
struct Inbox {
    buffer: Memory,
    table: Vec<Operands>,
    received: RefCell<Vec<Delivery>>,
}

/// # Safety
/// `inbox` is a live [`Inbox`], and `data` has `len` bytes.
unsafe extern "C" fn take_message(inbox: Handle, data: *const u8, len: usize, _: c_uint) -> Status {
    // SAFETY: the argument is the inbox, and UCX lends the message for this call.
    let (inbox, data) = unsafe {
        (
            &*inbox.cast::<Inbox>(),
            std::slice::from_raw_parts(data, len),
        )
    };
    let mut received = inbox.received.borrow_mut();
    let slot = inbox.table[received.len() % inbox.table.len()];
    inbox.buffer.write(slot.remote, &data[..len.min(slot.len)]);
    received.push(Delivery {
        id: slot.receive_id,
        bytes: len as u32,
    });
    0
}

impl Poll for Rc<Inbox> {
    fn take(&mut self, _: usize, _: usize, _: &mut Meter) -> Result<Vec<Delivery>> {
        Ok(self.received.take())
    }

    fn find_nothing(&mut self, _: &mut Meter) -> Result<()> {
        ensure!(
            self.received.borrow().is_empty(),
            "there is a message too many"
        );
        Ok(())
    }
}
