//! The `ringbell-owned` path: the Rust API with owned buffers, on the sim's verbs device.
//!
//! Each request needs a buffer of its own. So outside the timed part, its bytes are copied from and to
//! the two buffers that the rig checks.

mod loops;

use super::cache::{self, HotRing};
use super::case::{Case, Form, LAPS, Operands, Operation, ROUND, SLOT};
use super::endpoint::{self, Delivery, Endpoint, Poll, Post};
use super::environment::replace_settings;
use super::meter::Meter;
use crate::stock::{Library, done};
use anyhow::{Context, Result, ensure};
use loops::{Posted, Qp, Request, Returned};
use ringbell::verbs::{
    Access, Buffer, Datapath, Device, DeviceOptions, DoorbellKind, OwnedBatch,
    OwnedCompletionQueue, RC, Refused, SharedOptions, Transport, UD, sys,
};
use ringbell_sim::Memory;
use std::hint::black_box;
use std::mem::ManuallyDrop;

pub fn has_calls_for(case: &Case) -> bool {
    case.form == Form::Prebuilt && case.operation != Operation::FetchAdd && case.qps == 1
}

pub fn open(library: &Library, case: &Case) -> Result<Endpoint> {
    replace_settings("MLX5_", &[]);
    let nic = ringbell_sim::verbs::Device::attach(endpoint::sim_config())?;
    let sim = nic.sim().clone();
    let device = Device::open_with(&DeviceOptions {
        name: Some(nic.name().into()),
        datapath: Some(Datapath::Direct),
        ..Default::default()
    })?;
    let (local, remote) = (endpoint::buffer(&sim)?, endpoint::buffer(&sim)?);
    // SAFETY: the endpoint keeps the memory, and takes no reference to it.
    let region = unsafe { device.register_raw(remote.as_ptr(), remote.size(), Access::all()) }?;
    let target = region.remote();
    let at = move |of: &Operands| Ok(target.at(of.remote as u64)?);
    let mut site = Site {
        case: *case,
        library,
        cqs: [cq(&device, case)?, cq(&device, case)?],
        device,
        local,
    };

    let (post_sends, post_receives, [send_ring, receive_ring]) = match case.operation {
        Operation::Datagram => {
            let (qp, post_receives, [ring, cq_rings @ ..]) = site.queue_pair::<UD>()?;
            let to = &*Box::leak(Box::new(qp.destination(&qp.address())?));
            let post_sends = site.sender(
                (qp, ring),
                move |_| Ok(to),
                #[inline(always)]
                |batch, buffer, to, id| batch.send_to(buffer, to).id(id).push(),
            );
            (post_sends?, post_receives, cq_rings)
        }
        operation => {
            let (mut qp, post_receives, [ring, cq_rings @ ..]) = site.queue_pair::<RC>()?;
            qp.connect(&qp.address())?;
            let post_sends = match operation {
                Operation::Write => site.sender(
                    (qp, ring),
                    at,
                    #[inline(always)]
                    |batch, buffer, to, id| batch.write(buffer, to).id(id).push(),
                ),
                Operation::Read => site.sender(
                    (qp, ring),
                    at,
                    #[inline(always)]
                    |batch, buffer, from, id| batch.read(buffer, from).id(id).push(),
                ),
                _ => site.sender(
                    (qp, ring),
                    |_| Ok(()),
                    #[inline(always)]
                    |batch, buffer, (), id| batch.send(buffer).id(id).push(),
                ),
            };
            (post_sends?, post_receives, cq_rings)
        }
    };
    let Site { cqs, local, .. } = site;
    let [send_cq, receive_cq] = cqs;
    let poller = |cq, ring, memory: &Memory, receives| {
        Box::new(Poller {
            cq,
            ring,
            table: case.table(),
            memory: memory.clone(),
            receives,
        })
    };
    Ok(Endpoint {
        send_cq: poller(send_cq, send_ring, &local, false),
        receive_cq: poller(receive_cq, receive_ring, &remote, true),
        sim,
        local,
        remote,
        post_sends,
        post_receives,
        register: std::ptr::null(),
        simd: None,
        _owner: Box::new((region, nic)),
    })
}

fn cq(device: &Device, case: &Case) -> Result<OwnedCompletionQueue> {
    Ok(device.owned_completion_queue(case.cq_entries() - 1)?)
}

struct Site<'l> {
    case: Case,
    library: &'l Library,
    device: Device,
    cqs: [OwnedCompletionQueue; 2],
    local: Memory,
}

impl Site<'_> {
    /// A QP, what posts its receives, and its send ring and both completion rings.
    fn queue_pair<T: Transport>(&mut self) -> Result<(Qp<T>, Post, [HotRing; 3])> {
        let (domain, [send_cq, receive_cq]) = (self.device.thread_domain()?, &mut self.cqs);
        let builder = (self.device.queue_pair::<T>().thread_domain(&domain))
            .send_depth(ROUND as u32)
            .receive_depth(ROUND as u32)
            .max_inline(0)
            .owned()
            .receive_cq(receive_cq);
        let (qp, queue) = if self.case.shared_receives {
            let shared = self.device.owned_shared_receive_queue(&SharedOptions {
                depth: ROUND as u32,
                ..Default::default()
            })?;
            (builder.create_on(&shared, send_cq)?, Err(shared))
        } else {
            let (qp, own) = builder.create(send_cq)?;
            (qp, Ok(own))
        };
        ensure!(
            qp.doorbell_kind() == DoorbellKind::BlueFlame,
            "lone requests would not go by BlueFlame"
        );
        // SAFETY: the QP is new, and the endpoint keeps it and its queues.
        let [receives, rings @ ..] = unsafe { rings_of(self.library, qp.as_raw()) }?;
        let post_receives = match queue {
            Ok(own) => self.receiver(own, receives, loops::post_receives),
            Err(shared) => self.receiver(shared, receives, loops::post_shared_receives),
        };
        Ok((qp, post_receives?, rings))
    }

    /// Makes the requests of a round. `fill` prepares a buffer, and gives the operands and the id.
    fn rounds<A, F: Fn(&Operands, &mut Buffer) -> Result<(A, u64)>>(
        &self,
        fill: F,
    ) -> Result<impl FnMut() -> Result<Vec<Request<A>>> + use<A, F>> {
        let (mut pool, table) = (self.device.pool(ROUND, SLOT)?, self.case.table());
        Ok(move || {
            let request = |of| {
                let mut buffer = pool.take().context("a buffer has not come back")?;
                let (to, id) = fill(of, &mut buffer)?;
                let buffer = ManuallyDrop::new(buffer);
                Ok(Request { buffer, to, id })
            };
            let laps = std::iter::repeat_n(&table, LAPS);
            laps.flatten().map(request).collect()
        })
    }

    fn sender<T: Transport + 'static, A: Copy + 'static>(
        &self,
        (mut qp, ring): (Qp<T>, HotRing),
        to: impl Fn(&Operands) -> Result<A> + 'static,
        push: impl Fn(&mut OwnedBatch<'_, T>, Buffer, A, u64) -> Result<(), Refused> + Copy + 'static,
    ) -> Result<Post> {
        let (local, batch) = (self.local.clone(), self.case.post_batch());
        let mut round = self.rounds(move |of, buffer| {
            buffer.extend_from_slice(&local.read(of.local, of.len))?;
            Ok((to(of)?, of.id))
        })?;
        Ok(Box::new(move |meter| {
            let mut table = round()?;
            ring.warm_all();
            cache::warm(&table);
            let (table, batch) = black_box((&mut table[..], batch));
            Ok(match batch {
                1 => meter.measure(|| loops::post::<true, _, _>(&mut qp, table, 1, push)),
                _ => meter.measure(|| loops::post::<false, _, _>(&mut qp, table, batch, push)),
            }?)
        }))
    }

    fn receiver<Q: 'static>(
        &self,
        mut queue: Q,
        mut ring: HotRing,
        post: fn(&mut Q, &mut [Request<()>], usize) -> Posted,
    ) -> Result<Post> {
        let (mut round, batch) = (
            self.rounds(|of, _| Ok(((), of.receive_id)))?,
            self.case.batch,
        );
        Ok(Box::new(move |meter| {
            let mut table = round()?;
            ring.warm_next(ROUND);
            cache::warm(&table);
            let (table, batch) = black_box((&mut table[..], batch));
            Ok(meter.measure(|| post(&mut queue, table, batch))?)
        }))
    }
}

/// The receive ring, the send ring, and the completion rings of sends and of receives.
///
/// # Safety
/// The QP is live, and it and its queues outlive the results.
pub unsafe fn rings_of(library: &Library, qp: *mut sys::ibv_qp) -> Result<[HotRing; 4]> {
    macro_rules! exposed {
        ($part:ident, $object:expr, $rings:ty, $kind:expr) => {{
            let (mut object, mut rings) = (sys::mlx5dv_obj::default(), <$rings>::default());
            (object.$part.in_, object.$part.out) = ($object, &raw mut rings);
            let code = library.mlx5.mlx5dv_init_obj(&mut object, $kind.into());
            done("mlx5dv_init_obj", code).map(|()| rings)?
        }};
    }
    // SAFETY: each object is live, and each ring stays mapped while it is.
    unsafe {
        let own = exposed!(qp, qp, sys::mlx5dv_qp, sys::MLX5DV_OBJ_QP);
        let mut receives = HotRing::new(own.rq.buf.cast(), own.rq.wqe_cnt, own.rq.stride);
        if !(*qp).srq.is_null() {
            let ring = exposed!(srq, (*qp).srq, sys::mlx5dv_srq, sys::MLX5DV_OBJ_SRQ);
            receives = HotRing::new(ring.buf.cast(), ring.tail + 1, ring.stride);
        }
        let cq = |cq| -> Result<_> {
            let ring = exposed!(cq, cq, sys::mlx5dv_cq, sys::MLX5DV_OBJ_CQ);
            Ok(HotRing::new(ring.buf.cast(), ring.cqe_cnt, ring.cqe_size))
        };
        let sends = HotRing::new(own.sq.buf.cast(), own.sq.wqe_cnt, own.sq.stride);
        Ok([receives, sends, cq((*qp).send_cq)?, cq((*qp).recv_cq)?])
    }
}

struct Poller {
    cq: OwnedCompletionQueue,
    ring: HotRing,
    table: Vec<Operands>,
    /// Where the rig looks for the bytes of the buffers that come back.
    memory: Memory,
    receives: bool,
}

impl Poll for Poller {
    fn take(&mut self, count: usize, batch: usize, meter: &mut Meter) -> Result<Vec<Delivery>> {
        let (mut all, mut failure) = (Vec::from_iter((0..count).map(|_| (0, None))), None);
        self.ring.warm_next(count);
        let (cq, out, batch) = black_box((&mut self.cq, &mut all[..], batch));
        let whole = match batch {
            1 => meter.measure(|| loops::poll::<true>(cq, out, 1, &mut failure)),
            _ => meter.measure(|| loops::poll::<false>(cq, out, batch, &mut failure)),
        };
        failure.map_or(Ok(()), Err)?;
        ensure!(whole, "a poll gave fewer than {batch} completions");
        let deliver = |((id, buffer), of): (Returned, &Operands)| {
            let buffer = buffer.context("an outcome came without its buffer")?;
            let (offset, bytes) = match self.receives {
                true => (of.remote, buffer.len() as u32),
                false => (of.local, 0),
            };
            self.memory.write(offset, &buffer);
            Ok(Delivery { id, bytes })
        };
        (all.into_iter().zip(self.table.iter().cycle()).map(deliver)).collect()
    }

    fn find_nothing(&mut self, meter: &mut Meter) -> Result<()> {
        let mut found = None;
        let empty = meter.measure(|| loops::poll_empty(&mut self.cq, &mut found));
        ensure!(
            empty,
            "there is a completion too many, with the id {found:x?}"
        );
        Ok(())
    }
}
