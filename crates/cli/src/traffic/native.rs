//! Traffic through ringbell.

use super::driver::{Driver, Id, Notice, POLL_BATCH, Run, Setting};
use super::memory::Buffer;
use super::options::{Connection, Operation};
use anyhow::{Context, Result};
use ringbell::verbs::{Address, CompletionQueue, QueuePair, ReceiveQueue};
use ringbell::{
    Batch, Connected, Destination, Doorbell, Inline, PostError, RC, RemoteRegion, Signalling,
    Source, Transport, UC, UD,
};
use std::rc::Rc;

type Qp<T> = QueuePair<T, Rc<Doorbell>>;

enum Qps {
    Rc(Vec<Qp<RC>>),
    Uc(Vec<Qp<UC>>),
    Ud(Vec<Qp<UD>>, Vec<Destination>),
}

pub struct Native<'s> {
    setting: Setting<'s>,
    qps: Qps,
    receives: Vec<ReceiveQueue>,
    cq: CompletionQueue,
    target: Option<RemoteRegion>,
}

fn create<T: Transport>(
    setting: Setting,
    cq: &mut CompletionQueue,
    receives: &mut Vec<ReceiveQueue>,
) -> Result<Vec<Qp<T>>> {
    let domain = setting.device.thread_domain()?;
    let one = |_| {
        let (mut qp, queue) = (setting.device.queue_pair::<T>().thread_domain(&domain))
            .send_depth(setting.send_depth())
            .receive_depth(setting.receive_depth())
            .max_inline(setting.max_inline())
            .scatter_to_cqe(!setting.memory.is_gpu())
            .create(cq)?;
        qp.set_signalling(Signalling::Manual);
        receives.push(queue);
        Ok(qp)
    };
    (0..setting.test.qp).map(one).collect()
}

macro_rules! push {
    ($request:expr, $run:expr, $nth:expr, $signal:expr) => {
        match ($request, Id::of_send($run.qp, $nth)) {
            (request, id) if $signal => request.signal(id).push(),
            (request, id) => request.id(id).push(),
        }
    };
}

#[inline(always)]
fn deliver<T: Connected, P: Source>(
    batch: &mut Batch<'_, T>,
    (setting, target, run): (Setting, RemoteRegion, Run),
    data: impl Fn(usize) -> Result<P, PostError>,
) -> Result<(), PostError> {
    let slot = |nth| setting.memory.slot(run.qp, nth);
    if setting.test.operation == Operation::Send {
        return run.each(|nth, signal| push!(batch.send(data(slot(nth))?), run, nth, signal));
    }
    run.each(|nth, signal| {
        let request = batch.write(data(slot(nth))?, target.at(slot(nth) as u64)?);
        match setting.notice {
            Notice::None => push!(request, run, nth, signal),
            Notice::Immediate => push!(request.immediate(nth as u32), run, nth, signal),
            Notice::EmptySend => {
                push!(request, run, nth, false)?;
                push!(batch.send(Inline(&[])), run, nth, signal)
            }
        }
    })
}

#[inline(always)]
fn fetch(
    batch: &mut Batch<'_, RC>,
    (setting, target, run): (Setting, RemoteRegion, Run),
) -> Result<(), PostError> {
    let memory = setting.memory;
    let counter = target.at(memory.slot(run.qp, 0) as u64)?;
    run.each(|nth, signal| {
        let slot = memory.slot(run.qp, nth);
        let into = memory.inbox.slice(slot..slot + run.size as usize)?;
        match setting.test.operation {
            Operation::FetchAdd => push!(batch.fetch_add(into, counter, 1), run, nth, signal),
            Operation::CompareSwap => {
                let request = batch.compare_swap(into, counter, nth, nth + 1);
                push!(request, run, nth, signal)
            }
            _ => push!(batch.read(into, target.at(slot as u64)?), run, nth, signal),
        }
    })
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
            Qps::Rc(qps) if setting.test.operation.fetches() => {
                fetch(&mut qps[run.qp].batch(), job)
            }
            Qps::Rc(qps) => deliver(&mut qps[run.qp].batch(), job, data),
            Qps::Uc(qps) => deliver(&mut qps[run.qp].batch(), job, data),
            Qps::Ud(qps, destinations) => {
                let (mut batch, to) = (qps[run.qp].batch(), &destinations[run.qp]);
                run.each(|nth, signal| {
                    let data = data(setting.memory.slot(run.qp, nth))?;
                    push!(batch.send_to(data, to), run, nth, signal)
                })
            }
        }
    }
}

impl<'s> Driver<'s> for Native<'s> {
    type Address = Address;

    fn open(setting: Setting<'s>) -> Result<Self> {
        let mut cq = setting.device.completion_queue(setting.cq_capacity())?;
        let mut receives = Vec::new();
        let qps = match setting.test.connection {
            Connection::Rc => Qps::Rc(create(setting, &mut cq, &mut receives)?),
            Connection::Uc => Qps::Uc(create(setting, &mut cq, &mut receives)?),
            Connection::Ud => Qps::Ud(create(setting, &mut cq, &mut receives)?, Vec::new()),
            Connection::Srd => anyhow::bail!("SRD has a driver of its own"),
        };
        Ok(Self {
            setting,
            qps,
            receives,
            cq,
            target: None,
        })
    }

    fn addresses(&self) -> Vec<Address> {
        match &self.qps {
            Qps::Rc(qps) => qps.iter().map(QueuePair::address).collect(),
            Qps::Uc(qps) => qps.iter().map(QueuePair::address).collect(),
            Qps::Ud(qps, _) => qps.iter().map(QueuePair::address).collect(),
        }
    }

    fn managed(&mut self) -> Option<&mut [Qp<RC>]> {
        match &mut self.qps {
            Qps::Rc(qps) => Some(qps),
            _ => None,
        }
    }

    fn connect(&mut self, peers: &[Address], target: RemoteRegion) -> Result<()> {
        self.target = Some(target);
        for (index, peer) in peers.iter().enumerate() {
            match &mut self.qps {
                Qps::Rc(qps) => qps[index].connect(peer)?,
                Qps::Uc(qps) => qps[index].connect(peer)?,
                Qps::Ud(qps, destinations) => destinations.push(qps[index].destination(peer)?),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, run: Run) -> Result<()> {
        let (setting, size) = (self.setting, run.size as usize);
        let job = (setting, self.target.context("not connected")?, run);
        Ok(match &setting.memory.outbox {
            Buffer::Host(outbox) if run.size <= setting.test.inline_size => {
                // SAFETY: only this thread writes the outbox, and not while it posts.
                self.post_from(job, |at| unsafe { outbox.bytes(at..at + size) }.map(Inline))
            }
            outbox => self.post_from(job, |at| outbox.slice(at..at + size)),
        }?)
    }

    #[inline(always)]
    fn receive(&mut self, qp: usize, first: u64, count: u64) -> Result<()> {
        let (memory, mut batch) = (self.setting.memory, self.receives[qp].batch());
        for slot in (first..first + count).map(|nth| memory.slot(qp, nth)) {
            let buffer = memory.inbox.slice(slot..slot + memory.stride)?;
            batch.push(buffer, Id::of_receive(qp))?;
        }
        Ok(())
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
