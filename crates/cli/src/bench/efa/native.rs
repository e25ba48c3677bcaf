//! The `ringbell` path of the `srd` rows: the public Rust API, on queues from the sim's own front.

use crate::bench::cache::{self, HotRing};
use crate::bench::case::{Case, Form, Operands, Operation, QUEUE_KEY, ROUND, SLOT};
use crate::bench::endpoint::{self, Endpoint, Post};
use crate::bench::endpoint::{each_batch, each_request};
use crate::bench::meter::forget_contents;
use crate::bench::poller::Poller;
use anyhow::{Result, ensure};
use ringbell::efa::{Batch, CompletionQueue, CompletionRing, Destination, Pages};
use ringbell::efa::{ReceiveQueue, ReceiveRing, SendQueue, SendRing};
use ringbell::{Access, DeviceMemory, Inline, LocalKey, PageList, PostError, Region};
use ringbell::{Registration, RemoteAddress, RemoteKey, RemoteRegion, Slice, Storage};
use ringbell_sim::{self as sim, EfaCqConfig, Memory, Sim, SrdConfig};
use std::hint::black_box;
use std::ptr::with_exposed_provenance_mut as pointer;

type Posted = Result<(), PostError>;
type Pinned = Region<'static, DeviceMemory>;

fn storage(lines: usize) -> &'static mut [Storage] {
    vec![Storage::EMPTY; lines].leak()
}

fn register(sim: &Sim, pd: sim::Pd, memory: &Memory) -> Result<&'static Pinned> {
    let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
    let keys = sim.register_memory(pd, memory, sim::Access::from_bits_truncate(access.bits()))?;
    let (local_key, remote_key) = (LocalKey(keys.lkey), RemoteKey(keys.rkey));
    let registration = Registration {
        address: keys.iova,
        len: keys.len,
        local_key,
        remote_key,
        access,
    };
    // SAFETY: the sim has just registered it, and the endpoint keeps it.
    Ok(Box::leak(Box::new(unsafe {
        Region::device(registration)
    }?)))
}

pub fn open(case: &Case) -> Result<Endpoint> {
    let sim = Sim::new(super::sim_config());
    let (pd, local, remote) = (
        sim.alloc_pd(),
        endpoint::buffer(&sim)?,
        endpoint::buffer(&sim)?,
    );
    let (ours, theirs) = (register(&sim, pd, &local)?, register(&sim, pd, &remote)?);
    let create_cq = || -> Result<_> {
        let cq = sim.create_efa_cq(EfaCqConfig {
            entries: case.cq_entries(),
            ..Default::default()
        })?;
        let ring = CompletionRing {
            buffer: pointer(cq.ring.address),
            entries: cq.ring.count,
            entry_bytes: cq.ring.stride,
            ..Default::default()
        };
        // SAFETY: the ring is new, and is mapped as long as the endpoint's sim.
        Ok((cq.cqn, unsafe { CompletionQueue::attach(&ring) }?))
    };
    let ((send_number, mut send_cq), (receive_number, mut receive_cq)) =
        (create_cq()?, create_cq()?);
    let (depth, usual) = (ROUND as u32, SrdConfig::new(pd, send_number));
    let config = SrdConfig {
        receive_cq: receive_number,
        sends: depth,
        descriptors: depth,
        qkey: QUEUE_KEY,
        ..usual
    };
    let qp = sim.create_srd(config)?;
    let sends = SendRing {
        buffer: pointer(qp.sq.address),
        entries: qp.sq.count,
        entry_bytes: qp.sq.stride,
        doorbell: pointer(qp.send_doorbell),
        max_batch: qp.max_batch.into(),
        qp_number: qp.qpn as u16,
        depth,
        max_slices: 1,
        max_inline: 32,
        max_send: 8928,
        max_read: 1 << 30,
        max_write: 1 << 30,
        ..Default::default()
    };
    let receives = ReceiveRing {
        buffer: pointer(qp.rq.address),
        entries: qp.rq.count,
        doorbell: pointer(qp.receive_doorbell),
        qp_number: qp.qpn as u16,
        depth,
        max_slices: 1,
        ..Default::default()
    };
    // SAFETY: the rings are new, and are mapped as long as the endpoint's sim.
    let (queue, mut receives) = unsafe {
        let queue = send_cq.attach_send(&sends, storage(SendRing::lines(depth)))?;
        (
            queue,
            receive_cq.attach_receive(&receives, storage(ReceiveRing::lines(depth)))?,
        )
    };
    let [send_ring, mut receive_ring, sent, received] = super::rings(&sim, qp.qpn)?;
    let to = Box::leak(Box::new(Destination::new(
        sim.create_efa_ah(pd, 0)?,
        qp.qpn as u16,
        QUEUE_KEY,
    )));

    let receive = |of: Operands| Ok((theirs.slice(of.remote..of.remote + SLOT)?, of.receive_id));
    let (table, batch) = (
        case.table()
            .into_iter()
            .map(receive)
            .collect::<Result<Vec<_>>>()?,
        case.batch,
    );
    let poller = |queue, ring, receives| {
        Box::new(Poller {
            cq: Box::leak(Box::new(queue)),
            ring,
            receives,
        })
    };
    Ok(Endpoint {
        post_sends: sender(
            case,
            (queue, send_ring),
            (ours, &local),
            theirs.remote(),
            to,
        )?,
        post_receives: Box::new(move |meter| {
            receive_ring.warm_next(ROUND);
            cache::warm(&table);
            let (table, batch) = black_box((&table[..], batch));
            Ok(meter.measure(|| post_receives(&mut receives, table, batch))?)
        }),
        send_cq: poller(send_cq, sent, false),
        receive_cq: poller(receive_cq, received, true),
        register: std::ptr::null(),
        simd: None,
        sim,
        local,
        remote,
        _owner: Box::new(()),
    })
}

/// The operands of one kind of request. Each names its own destination, as the peers' do.
trait Request: 'static {
    fn push(&self, batch: &mut Batch<'_>) -> Posted;
}

macro_rules! request {
    ($name:ident($($field:ident: $type:ty),*), |$batch:ident| $call:expr) => {
        struct $name($($type,)* u64);

        impl Request for $name {
            #[inline(always)]
            fn push(&self, $batch: &mut Batch<'_>) -> Posted {
                let Self($($field,)* id) = *self;
                $call.id(id).push()
            }
        }
    };
}

type To = &'static Destination;
request!(Send(data: Slice<'static>, to: To), |batch| batch.send(data, to));
request!(Write(data: Slice<'static>, to: To, at: RemoteAddress), |batch| batch.write(data, to, at));
request!(Read(data: Slice<'static>, to: To, at: RemoteAddress), |batch| batch.read(data, to, at));
request!(SendInline(data: *const [u8; 8], to: To), |batch| {
    // SAFETY: the bytes are in the endpoint's buffer, which is written only between rounds.
    batch.send(Inline(unsafe { &*data }), to)
});

fn sender(
    case: &Case,
    (mut queue, ring): (SendQueue<'static>, HotRing),
    (local, memory): (&'static Pinned, &Memory),
    remote: RemoteRegion,
    to: To,
) -> Result<Post> {
    let slice = |of: Operands| local.slice(of.local..of.local + of.len);
    let at = |of: Operands| remote.at(of.remote as u64);
    match (case.operation, case.form) {
        (_, Form::Pages) => {
            let (indices, len, first_id) =
                (case.page_indices(), case.bytes.1 as u32, case.table()[0].id);
            Ok(Box::new(move |meter| {
                ring.warm_all();
                indices.iter().for_each(|list| cache::warm(list));
                let lists = indices.each_ref().map(|indices| PageList {
                    offset: 0,
                    stride: SLOT as u32,
                    indices,
                });
                let transfer = black_box((local, &remote, to, len, first_id));
                Ok(meter.measure(|| post_pages(&mut queue, black_box(&lists), transfer))?)
            }))
        }
        (_, Form::Inline) => {
            ensure!(case.bytes == (8, 8), "an inline SEND has 8 bytes");
            let data = |of: Operands| memory.as_ptr().wrapping_add(of.local).cast_const().cast();
            post_table(case, (queue, ring), memory, |of| {
                Ok(SendInline(data(of), to, of.id))
            })
        }
        (Operation::Write, _) => post_table(case, (queue, ring), memory, |of| {
            Ok(Write(slice(of)?, to, at(of)?, of.id))
        }),
        (Operation::Read, _) => post_table(case, (queue, ring), memory, |of| {
            Ok(Read(slice(of)?, to, at(of)?, of.id))
        }),
        _ => post_table(case, (queue, ring), memory, |of| {
            Ok(Send(slice(of)?, to, of.id))
        }),
    }
}

fn post_table<R: Request>(
    case: &Case,
    (mut queue, ring): (SendQueue<'static>, HotRing),
    memory: &Memory,
    build: impl Fn(Operands) -> Result<R, PostError>,
) -> Result<Post> {
    let table = case
        .table()
        .into_iter()
        .map(build)
        .collect::<Result<Vec<_>, _>>()?;
    let (batch, inline) = (
        case.batch,
        (case.form == Form::Inline).then(|| memory.clone()),
    );
    Ok(Box::new(move |meter| {
        inline.iter().for_each(cache::warm_memory);
        ring.warm_all();
        cache::warm(&table);
        let (table, batch) = black_box((&table[..], batch));
        Ok(match batch {
            1 => meter.measure(|| post_lone(&mut queue, table)),
            _ => meter.measure(|| post_batches(&mut queue, table, batch)),
        }?)
    }))
}

#[inline(never)]
fn post_lone<R: Request>(queue: &mut SendQueue<'_>, table: &[R]) -> Posted {
    each_request(
        table,
        #[inline(always)]
        |request| {
            forget_contents(queue);
            let mut batch = queue.batch();
            request.push(&mut batch)?;
            batch.ring();
            Ok(())
        },
    )
}

#[inline(never)]
fn post_batches<R: Request>(queue: &mut SendQueue<'_>, table: &[R], size: usize) -> Posted {
    each_batch(
        table,
        size,
        #[inline(always)]
        |requests| {
            forget_contents(queue);
            let mut batch = queue.batch();
            for request in requests {
                request.push(&mut batch)?;
            }
            Ok(())
        },
    )
}

/// Each lap is one transfer.
#[inline(never)]
fn post_pages(
    queue: &mut SendQueue<'_>,
    lists: &[PageList<'_>; 2],
    (local, remote, to, len, first_id): (&Pinned, &RemoteRegion, To, u32, u64),
) -> Posted {
    each_request(
        std::slice::from_ref(lists),
        #[inline(always)]
        |&[ours, theirs]| {
            forget_contents(queue);
            let mut pages = Pages::new(local, ours, remote, theirs, len, first_id)?;
            queue.batch().write_pages(&mut pages, to, None)?;
            (pages.remaining() == 0)
                .then_some(())
                .ok_or(PostError::Full)
        },
    )
}

#[inline(never)]
fn post_receives(queue: &mut ReceiveQueue<'_>, table: &[(Slice<'_>, u64)], size: usize) -> Posted {
    each_batch(
        table,
        size,
        #[inline(always)]
        |receives| {
            forget_contents(queue);
            let mut batch = queue.batch();
            for &(buffer, id) in receives {
                batch.push(buffer, id)?;
            }
            Ok(())
        },
    )
}
