//! The `ringbell` path: the public Rust API, on queues from the sim's in-process front.

mod in_turn;
mod loops;
pub mod plain;
pub mod queues;

pub use in_turn::bookkeeping;

use super::cache::{self, HotRing};
use super::case::{Case, Form, Operands, Operation, QUEUE_KEY, ROUND, SLOT, Setting, TABLE};
use super::endpoint::{self, Endpoint, Post};
use super::meter::Meter;
use super::poller::Poller;
use anyhow::{Result, ensure};
use loops::{InlineWrite, Receive, Regions, Request};
use queues::Queues;
use ringbell::{
    Destination, PageList, PostError, RC, ReceiveQueue, Region, SendQueue, SharedReceiveQueue,
    Transfer, Transport,
};
use ringbell_sim::Sim;
use std::hint::black_box;

/// A queue that lasts as long as the endpoint, and the ring that its device reads.
type Lent<Q> = (&'static mut Q, HotRing);

/// What makes the queues that the loops drive. Each is asked for once.
trait Source {
    fn senders<T: Transport + 'static>(
        &mut self,
        case: &Case,
    ) -> Result<Vec<Lent<SendQueue<'static, T>>>>;
    fn receiver(&mut self) -> Result<Lent<ReceiveQueue<'static>>>;
    fn shared(&mut self) -> Result<Lent<SharedReceiveQueue<'static>>>;
    /// That of the first QP.
    fn destination(&mut self) -> Result<Destination>;
}

fn lend<Q>((queue, ring): (Q, HotRing)) -> Lent<Q> {
    (Box::leak(Box::new(queue)), ring)
}

impl Source for Queues {
    fn senders<T: Transport + 'static>(
        &mut self,
        case: &Case,
    ) -> Result<Vec<Lent<SendQueue<'static, T>>>> {
        Ok(self.attach_senders(case)?.into_iter().map(lend).collect())
    }

    fn receiver(&mut self) -> Result<Lent<ReceiveQueue<'static>>> {
        self.attach_receiver().map(lend)
    }

    fn shared(&mut self) -> Result<Lent<SharedReceiveQueue<'static>>> {
        self.attach_shared().map(lend)
    }

    fn destination(&mut self) -> Result<Destination> {
        let qpn = self.qps[0].qpn;
        Ok(Destination::new(
            self.sim.address_vector(qpn)?,
            qpn,
            QUEUE_KEY,
        ))
    }
}

pub fn open(case: &Case) -> Result<Endpoint> {
    let sim = Sim::new(endpoint::sim_config());
    let (local, remote) = (endpoint::buffer(&sim)?, endpoint::buffer(&sim)?);
    let mut queues = Queues::new(&sim, case)?;
    let remote_region: &Region = Box::leak(Box::new(queues.register(&remote)?));
    let regions = Box::leak(Box::new(Regions {
        local: queues.register(&local)?,
        remote: remote_region.remote(),
    }));
    let mut simd = None;
    let post_sends = match case.form {
        _ if case.setting == Setting::InTurn => in_turn::sender(case, &mut queues, regions)?,
        Form::Bulk | Form::Pages => bulk_sender(case, &mut queues, regions, &mut simd)?,
        _ => choose_sender(case, &mut queues, regions)?,
    };
    let post_receives = match case.takes_receives() {
        true => receiver(case, &mut queues, remote_region)?,
        false => Box::new(|_: &mut Meter| Ok(())),
    };
    let poller = |cq: queues::Cq, receives| {
        let (cq, ring) = lend((cq.queue, cq.ring));
        Box::new(Poller { cq, ring, receives })
    };
    Ok(Endpoint {
        register: std::ptr::with_exposed_provenance(queues.qps[0].register.address),
        send_cq: poller(queues.send_cq, false),
        receive_cq: poller(queues.receive_cq, true),
        sim,
        local,
        remote,
        post_sends,
        post_receives,
        simd,
        _owner: Box::new(()),
    })
}

fn choose_sender(case: &Case, queues: &mut impl Source, regions: &'static Regions) -> Result<Post> {
    let slice = |of: Operands| regions.local.slice(of.local..of.local + of.len);
    let at = |of: Operands| regions.remote.at(of.remote as u64);
    match (case.operation, case.form) {
        (Operation::Write, Form::Inline) => match case.bytes {
            (8, 8) => inline_sender::<8>(case, queues, regions),
            (64, 64) => inline_sender::<64>(case, queues, regions),
            _ => inline_sender::<0>(case, queues, regions),
        },
        (Operation::Write, Form::Sliced) => sender(case, queues, regions, |of| {
            Ok(loops::SlicedWrite {
                start: of.local,
                end: of.local + of.len,
                offset: of.remote as u64,
                id: of.id,
            })
        }),
        (Operation::Write, _) => sender(case, queues, regions, |of| {
            Ok(loops::Write {
                data: slice(of)?,
                to: at(of)?,
                id: of.id,
            })
        }),
        (Operation::Read, _) => sender(case, queues, regions, |of| {
            Ok(loops::Read {
                buffer: slice(of)?,
                from: at(of)?,
                id: of.id,
            })
        }),
        (Operation::FetchAdd, _) => sender(case, queues, regions, |of| {
            Ok(loops::FetchAdd {
                result: slice(of)?,
                target: at(of)?,
                addend: of.addend,
                id: of.id,
            })
        }),
        (Operation::Send, _) => sender(case, queues, regions, |of| {
            Ok(loops::Send {
                data: slice(of)?,
                id: of.id,
            })
        }),
        (Operation::Datagram, _) => {
            let to: &Destination = Box::leak(Box::new(queues.destination()?));
            sender(case, queues, regions, |of| {
                Ok(loops::Datagram {
                    data: slice(of)?,
                    to,
                    id: of.id,
                })
            })
        }
    }
}

fn inline_sender<const LEN: usize>(
    case: &Case,
    queues: &mut impl Source,
    regions: &'static Regions,
) -> Result<Post> {
    sender(case, queues, regions, |of| {
        let data =
            std::ptr::slice_from_raw_parts(regions.local.as_ptr().wrapping_add(of.local), of.len);
        let to = regions.remote.at(of.remote as u64)?;
        // SAFETY: the bytes are in the endpoint's buffer, which is written only between rounds.
        Ok(unsafe { InlineWrite::<LEN>::new(data, to, of.id) })
    })
}

fn sender<R: Request>(
    case: &Case,
    queues: &mut impl Source,
    regions: &'static Regions,
    build: impl Fn(Operands) -> Result<R, PostError>,
) -> Result<Post> {
    let table = case
        .table()
        .into_iter()
        .map(build)
        .collect::<Result<Vec<_>, _>>()?;
    let mut senders = queues.senders::<R::Transport>(case)?;
    let (share, batch, inline) = (case.share(), case.post_batch(), case.form == Form::Inline);
    Ok(Box::new(move |meter| {
        for ((queue, ring), table) in senders.iter_mut().zip(table.chunks(share)) {
            if inline {
                // SAFETY: nothing writes the buffer during this step.
                cache::warm(unsafe { regions.local.bytes(..) }?);
            }
            ring.warm_all();
            cache::warm(table);
            let (table, regions, batch) = black_box((table, regions, batch));
            match batch {
                1 => meter.measure(|| loops::post_lone(queue, table, regions)),
                _ => meter.measure(|| loops::post_batches(queue, table, regions, batch)),
            }?;
        }
        Ok(())
    }))
}

fn bulk_sender(
    case: &Case,
    queues: &mut impl Source,
    regions: &'static Regions,
    simd: &mut Option<String>,
) -> Result<Post> {
    ensure!(
        case.post_batch() == TABLE,
        "a bulk call takes the whole table"
    );
    let transfer = |of: &Operands| Transfer {
        local: of.local as u64,
        remote: of.remote as u64,
        len: of.len as u64,
    };
    let operands = case.table();
    let table: Vec<_> = operands.iter().map(transfer).collect();
    let (queue, ring) = queues.senders::<RC>(case)?.remove(0);
    *simd = Some(format!("{:?}", queue.simd()).to_lowercase());
    if case.form == Form::Pages {
        let (indices, len) = (case.page_indices(), case.bytes.1 as u32);
        return Ok(Box::new(move |meter| {
            ring.warm_all();
            indices.iter().for_each(|list| cache::warm(list));
            let lists = indices.each_ref().map(|indices| PageList {
                offset: 0,
                stride: SLOT as u32,
                indices,
            });
            let (lists, regions, len, first_id) = black_box((&lists, regions, len, operands[0].id));
            Ok(meter.measure(|| loops::post_pages(queue, lists, regions, len, first_id))?)
        }));
    }
    Ok(Box::new(move |meter| {
        ring.warm_all();
        cache::warm(&table);
        let (table, regions, first_id) = black_box((&table[..], regions, operands[0].id));
        Ok(meter.measure(|| loops::post_bulk(queue, table, regions, first_id))?)
    }))
}

fn receiver(case: &Case, queues: &mut impl Source, region: &'static Region) -> Result<Post> {
    let receive = |of: Operands| {
        Ok(Receive {
            buffer: region.slice(of.remote..of.remote + SLOT)?,
            id: of.receive_id,
        })
    };
    let table = case
        .table()
        .into_iter()
        .map(receive)
        .collect::<Result<_>>()?;
    Ok(match case.shared_receives {
        true => post_with(
            queues.shared()?,
            table,
            case.batch,
            loops::post_shared_receives,
        ),
        false if case.form == Form::Again => post_with(
            queues.receiver()?,
            table,
            case.batch,
            |queue, table, batch| match loops::repost(queue, table, batch) {
                // The first round, which is not measured, fills the queue.
                Err(PostError::NothingToRearm) => loops::post_receives(queue, table, batch),
                posted => posted,
            },
        ),
        false => post_with(queues.receiver()?, table, case.batch, loops::post_receives),
    })
}

fn post_with<Q: 'static>(
    (queue, mut ring): Lent<Q>,
    table: Vec<Receive>,
    batch: usize,
    post: impl Fn(&mut Q, &[Receive], usize) -> Result<(), PostError> + 'static,
) -> Post {
    Box::new(move |meter| {
        ring.warm_next(ROUND);
        cache::warm(&table);
        let (table, batch) = black_box((&table[..], batch));
        Ok(meter.measure(|| post(queue, table, batch))?)
    })
}
