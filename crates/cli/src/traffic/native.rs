//! Traffic through ringbell.

use super::driver::{Driver, Id, Notice, POLL_BATCH, Run, Setting};
use super::memory::Buffer;
use super::options::{Connection, Operation};
use anyhow::{Context, Result};
use ringbell::verbs::{
    Address, CompletionQueue, DcTarget, DcTargetOptions, QueuePair, QueuePairBuilder, ReceiveQueue,
    SharedOptions, SharedReceiveQueue, XrcDomain, XrcTarget,
};
use ringbell::{
    DC, DcDestination, Destination, Doorbell, Inline, PostError, RC, RemoteRegion, Signalling,
    Source, Transport, UC, UD, Wake, XRC, XrcDestination,
};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::BorrowedFd;
use std::rc::Rc;

type Qp<T> = QueuePair<T, Rc<Doorbell>>;

/// Neither XRC nor DC has a queue key. So a target's address carries the number of its SRQ there,
/// or its access key.
enum Qps {
    Rc(Vec<Qp<RC>>),
    Uc(Vec<Qp<UC>>),
    Ud(Vec<Qp<UD>>, Vec<Destination>),
    Xrc(Vec<Qp<XRC>>, Vec<XrcDestination>),
    Dc(Vec<Qp<DC>>, Vec<DcDestination>),
}

#[derive(Default)]
struct Receivers {
    own: Vec<ReceiveQueue>,
    dc_targets: Vec<(DcTarget, u32)>,
    xrc_targets: Vec<XrcTarget>,
    shared: Vec<SharedReceiveQueue>,
    /// The domain, and the number of each shared queue in it.
    xrc: Option<(XrcDomain, Vec<u32>)>,
}

pub struct Native<'s> {
    setting: Setting<'s>,
    qps: Qps,
    receivers: Receivers,
    cq: CompletionQueue,
    target: Option<RemoteRegion>,
}

impl Receivers {
    /// Makes the shared queues, and DC's targets on them.
    fn new(setting: Setting, cq: &mut CompletionQueue) -> Result<Self> {
        let (device, mut this) = (setting.device, Self::default());
        let queues = 0..setting.receive_queues() * usize::from(setting.tuning.srq);
        let options = SharedOptions {
            depth: setting.receive_depth(),
            ..Default::default()
        };
        if setting.test.connection == Connection::Xrc {
            let (domain, numbers) = (device.xrc_domain(None)?, Vec::new());
            let (domain, numbers) = this.xrc.insert((domain, numbers));
            for _ in queues {
                let (queue, number) = domain.receive_queue(cq, &options)?;
                this.shared.push(queue);
                numbers.push(number);
            }
            return Ok(this);
        }
        for _ in queues {
            this.shared.push(device.shared_receive_queue(&options)?);
        }
        if setting.test.connection == Connection::Dc {
            let options = DcTargetOptions {
                path: setting.tuning.path,
                mtu: setting.lowered_mtu(),
                ..Default::default()
            };
            for queue in this.shared.iter().cycle().take(setting.test.qp as usize) {
                let key = RandomState::new().hash_one(0) as u32 >> 1;
                let target = device.dc_target_with(queue, cq, key.into(), &options)?;
                this.dc_targets.push((target, key));
            }
        }
        Ok(this)
    }
}

fn create<T: Transport>(
    setting: Setting,
    cq: &mut CompletionQueue,
    receivers: &mut Receivers,
    adjust: impl Fn(QueuePairBuilder<'_, T>) -> QueuePairBuilder<'_, T>,
) -> Result<Vec<Qp<T>>> {
    let (domain, connection) = (setting.device.thread_domain()?, setting.test.connection);
    let one = |index: usize| {
        let mut builder = (adjust(setting.device.queue_pair()).thread_domain(&domain))
            .send_depth(setting.send_depth())
            .max_inline(setting.max_inline());
        if let Some(mtu) = setting.lowered_mtu() {
            builder = builder.mtu(mtu);
        }
        if let (Some(outs), Connection::Rc | Connection::Dc) = (setting.lowered_outs(), connection)
        {
            builder = builder.max_reads(outs);
        }
        let mut qp = if connection.has_targets() {
            builder.create_sender(cq)?
        } else if setting.tuning.srq {
            let shared = &receivers.shared[index % receivers.shared.len()];
            builder.create_on(shared, cq)?
        } else {
            let builder = builder.receive_depth(setting.receive_depth());
            let (qp, queue) = builder.create(cq)?;
            receivers.own.push(queue);
            qp
        };
        qp.set_signalling(Signalling::Manual);
        Ok(qp)
    };
    (0..setting.test.qp as usize).map(one).collect()
}

macro_rules! push {
    ($request:expr, $run:expr, $nth:expr, $signal:expr) => {
        match ($request, Id::of_send($run.qp, $nth)) {
            (request, id) if $signal => request.signal(id).push(),
            (request, id) => request.id(id).push(),
        }
    };
}

/// Posts a run of SENDs or WRITEs. `$on` starts each request.
macro_rules! deliver {
    ($on:expr, $job:expr, $data:expr) => {{
        let (setting, target, run) = $job;
        let slot = |nth| setting.memory.slot(run.qp, nth);
        match setting.test.operation {
            Operation::Send => run.each(|nth, signal| {
                let request = $on.send($data(slot(nth))?);
                match setting.test.immediate {
                    false => push!(request, run, nth, signal),
                    true => push!(request.immediate(nth as u32), run, nth, signal),
                }
            }),
            _ => run.each(|nth, signal| {
                let request = $on.write($data(slot(nth))?, target.at(slot(nth) as u64)?);
                match setting.notice {
                    Notice::None => push!(request, run, nth, signal),
                    Notice::Immediate => push!(request.immediate(nth as u32), run, nth, signal),
                    Notice::EmptySend => {
                        push!(request, run, nth, false)?;
                        push!($on.send(Inline(&[])), run, nth, signal)
                    }
                }
            }),
        }
    }};
}

/// As `deliver`, for a transport that has READs and atomics too.
macro_rules! deliver_or_fetch {
    ($on:expr, $job:expr, $data:expr) => {{
        let (setting, target, run) = $job;
        if !setting.test.operation.fetches() {
            return deliver!($on, $job, $data);
        }
        let memory = setting.memory;
        run.each(|nth, signal| {
            let slot = memory.slot(run.qp, nth);
            let into = memory.inbox.slice(slot..slot + run.size as usize)?;
            let counter = || target.at(memory.counter(run.qp, nth) as u64);
            match setting.test.operation {
                Operation::FetchAdd => push!($on.fetch_add(into, counter()?, 1), run, nth, signal),
                Operation::CompareSwap => {
                    let request = $on.compare_swap(into, counter()?, nth, nth + 1);
                    push!(request, run, nth, signal)
                }
                _ => push!($on.read(into, target.at(slot as u64)?), run, nth, signal),
            }
        })
    }};
}

impl Native<'_> {
    #[inline(always)]
    fn post_from<P: Source>(
        &mut self,
        job: (Setting, RemoteRegion, Run),
        data: impl Fn(usize) -> Result<P, PostError>,
    ) -> Result<(), PostError> {
        let (setting, _, run) = job;
        match &mut self.qps {
            Qps::Rc(qps) => {
                let mut batch = qps[run.qp].batch();
                deliver_or_fetch!(batch, job, data)
            }
            Qps::Uc(qps) => {
                let mut batch = qps[run.qp].batch();
                deliver!(batch, job, data)
            }
            Qps::Xrc(qps, destinations) => {
                let (mut batch, to) = (qps[run.qp].batch(), &destinations[run.qp]);
                deliver_or_fetch!(batch.to(to), job, data)
            }
            Qps::Dc(qps, destinations) => {
                let (mut batch, to) = (qps[run.qp].batch(), &destinations[run.qp]);
                deliver_or_fetch!(batch.to(to), job, data)
            }
            Qps::Ud(qps, destinations) => {
                let (mut batch, to) = (qps[run.qp].batch(), &destinations[run.qp]);
                run.each(|nth, signal| {
                    let request = batch.send_to(data(setting.memory.slot(run.qp, nth))?, to);
                    match setting.test.immediate {
                        false => push!(request, run, nth, signal),
                        true => push!(request.immediate(nth as u32), run, nth, signal),
                    }
                })
            }
        }
    }
}

impl<'s> Driver<'s> for Native<'s> {
    type Address = Address;

    fn open(setting: Setting<'s>) -> Result<Self> {
        let options = setting.completion_options();
        let mut cq = (setting.device).completion_queue_with(setting.cq_capacity(), &options)?;
        let mut receivers = Receivers::new(setting, &mut cq)?;
        let (on, to) = (&mut cq, &mut receivers);
        let qps = match setting.test.connection {
            Connection::Rc => Qps::Rc(create(setting, on, to, |it| it)?),
            Connection::Uc => Qps::Uc(create(setting, on, to, |it| it)?),
            Connection::Ud => Qps::Ud(create(setting, on, to, |it| it)?, Vec::new()),
            Connection::Xrc => Qps::Xrc(create(setting, on, to, |it| it)?, Vec::new()),
            Connection::Dc => {
                let qps = create::<DC>(setting, on, to, |it| it.path(&setting.tuning.path))?;
                Qps::Dc(qps, Vec::new())
            }
            Connection::Srd => anyhow::bail!("SRD has a driver of its own"),
        };
        Ok(Self {
            setting,
            qps,
            receivers,
            cq,
            target: None,
        })
    }

    fn addresses(&self) -> Vec<Address> {
        match &self.qps {
            Qps::Rc(qps) => qps.iter().map(QueuePair::address).collect(),
            Qps::Uc(qps) => qps.iter().map(QueuePair::address).collect(),
            Qps::Ud(qps, _) => qps.iter().map(QueuePair::address).collect(),
            Qps::Xrc(qps, _) => qps.iter().map(QueuePair::address).collect(),
            Qps::Dc(..) => (self.receivers.dc_targets.iter())
                .map(|(target, key)| Address {
                    queue_key: *key,
                    ..target.address()
                })
                .collect(),
        }
    }

    fn accept(&mut self, peers: &[Address]) -> Result<Vec<Address>> {
        let (domain, numbers) = self
            .receivers
            .xrc
            .as_ref()
            .context("only XRC has targets")?;
        let one = |(peer, number): (&Address, &u32)| {
            let target = domain.accept(peer, &self.setting.tuning.path)?;
            let (usual, outs) = (target.address(), self.setting.lowered_outs());
            self.receivers.xrc_targets.push(target);
            Ok(Address {
                queue_key: *number,
                max_reads: outs.map_or(usual.max_reads, |outs| outs as u8),
                ..usual
            })
        };
        peers.iter().zip(numbers.iter().cycle()).map(one).collect()
    }

    fn managed(&mut self) -> Option<&mut [Qp<RC>]> {
        match &mut self.qps {
            Qps::Rc(qps) => Some(qps),
            _ => None,
        }
    }

    fn connect(&mut self, peers: &[Address], target: RemoteRegion) -> Result<()> {
        self.target = Some(target);
        let path = &self.setting.tuning.path;
        for (index, peer) in peers.iter().enumerate() {
            match &mut self.qps {
                Qps::Rc(qps) => qps[index].connect_with(peer, path)?,
                Qps::Uc(qps) => qps[index].connect_with(peer, path)?,
                Qps::Ud(qps, all) => all.push(qps[index].destination_with(peer, path)?),
                Qps::Xrc(qps, all) => {
                    qps[index].connect_with(peer, path)?;
                    all.push(XrcDestination::new(peer.queue_key));
                }
                Qps::Dc(qps, all) => {
                    all.push(qps[index].destination(peer, peer.queue_key.into(), path)?);
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, run: Run) -> Result<()> {
        let (setting, size) = (self.setting, run.size as usize);
        let job = (setting, self.target.context("not connected")?, run);
        Ok(match &setting.memory.outbox {
            Buffer::Host { region: outbox, .. } if run.size <= setting.max_inline() => {
                // SAFETY: only this thread writes the outbox, and not while it posts.
                self.post_from(job, |at| unsafe { outbox.bytes(at..at + size) }.map(Inline))
            }
            outbox => self.post_from(job, |at| outbox.slice(at..at + size)),
        }?)
    }

    #[inline(always)]
    fn receive(&mut self, queue: usize, first: u64, count: u64) -> Result<()> {
        let (memory, id) = (self.setting.memory, Id::of_receive(queue));
        let slots = (first..first + count).map(|nth| memory.receive_slot(queue, nth));
        let mut buffers = slots.map(|slot| memory.inbox.slice(slot..slot + memory.stride));
        if let Some(shared) = self.receivers.shared.get_mut(queue) {
            let mut batch = shared.batch();
            return Ok(buffers.try_for_each(|buffer| batch.push(buffer?, id))?);
        }
        let mut batch = self.receivers.own[queue].batch();
        Ok(buffers.try_for_each(|buffer| batch.push(buffer?, id))?)
    }

    fn arm(&mut self) -> Result<Option<BorrowedFd<'_>>> {
        let may_sleep = self.cq.arm(Wake::Any)?;
        Ok(may_sleep.then(|| self.cq.event_fd()).transpose()?)
    }

    #[inline(always)]
    fn poll(&mut self, mut each: impl FnMut(Id, u32)) -> Result<usize> {
        let mut failure = None;
        let count = self.cq.poll(POLL_BATCH, |outcome| match outcome {
            Ok(done) => each(Id(done.id()), done.bytes()),
            Err(error) => _ = failure.get_or_insert_with(|| anyhow::Error::new(error)),
        });
        failure.map_or(Ok(count), Err)
    }
}
