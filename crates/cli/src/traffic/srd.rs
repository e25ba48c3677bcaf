//! Traffic through ringbell's SRD queues, on an EFA.

use super::driver::{Driver, Id, Notice, POLL_BATCH, Run, Setting};
use super::memory::Buffer;
use super::options::Operation;
use anyhow::{Context, Result};
use ringbell::efa::Source;
use ringbell::verbs::efa;
use ringbell::{Inline, PostError, RemoteRegion};
use std::os::fd::BorrowedFd;

struct Qp {
    sends: efa::QueuePair,
    receives: efa::ReceiveQueue,
    completed: u64,
    /// For each slot of the inbox, the low half of the number of the last SEND that filled it.
    senders: Vec<u32>,
}

pub struct Srd<'s> {
    setting: Setting<'s>,
    device: efa::Device,
    qps: Vec<Qp>,
    peers: Vec<efa::Destination>,
    cq: efa::CompletionQueue,
    target: Option<RemoteRegion>,
}

impl Srd<'_> {
    #[inline(always)]
    fn deliver<P: Source>(
        &mut self,
        (target, run): (RemoteRegion, Run),
        data: impl Fn(usize) -> Result<P, PostError>,
    ) -> Result<(), PostError> {
        let (setting, peer) = (self.setting, &self.peers[run.qp]);
        let (memory, mut batch) = (setting.memory, self.qps[run.qp].sends.batch());
        run.each(|nth, _| {
            let (slot, id) = (memory.slot(run.qp, nth), Id::of_send(run.qp, nth));
            let there = || target.at(slot as u64);
            match setting.test.operation {
                Operation::Send if setting.test.verify || setting.test.immediate => batch
                    .send(data(slot)?, peer)
                    .immediate(nth as u32)
                    .id(id)
                    .push(),
                Operation::Send => batch.send(data(slot)?, peer).id(id).push(),
                Operation::Write if setting.notice == Notice::None => {
                    batch.write(data(slot)?, peer, there()?).id(id).push()
                }
                Operation::Write => batch
                    .write(data(slot)?, peer, there()?)
                    .immediate(nth as u32)
                    .id(id)
                    .push(),
                _ => {
                    let into = memory.inbox.slice(slot..slot + run.size as usize)?;
                    batch.read(into, peer, there()?).id(id).push()
                }
            }
        })
    }
}

impl<'s> Driver<'s> for Srd<'s> {
    type Address = efa::Address;

    fn open(setting: Setting<'s>) -> Result<Self> {
        let device = efa::Device::of(setting.device)?;
        let mut cq =
            device.completion_queue_with(setting.cq_capacity(), &setting.completion_options())?;
        let is_write = setting.test.operation == Operation::Write;
        let one = |_| {
            let (sends, receives) = (device.queue_pair())
                .send_depth(setting.send_depth())
                .receive_depth(setting.receive_depth())
                .max_inline(setting.max_inline())
                .inline_writes(is_write && setting.max_inline() != 0)
                .create(&mut cq)?;
            let senders = vec![0; setting.memory.window as usize];
            Ok(Qp {
                sends,
                receives,
                completed: 0,
                senders,
            })
        };
        let qps = (0..setting.test.qp).map(one).collect::<Result<_>>()?;
        Ok(Self {
            setting,
            device,
            qps,
            peers: Vec::new(),
            cq,
            target: None,
        })
    }

    fn addresses(&self) -> Vec<efa::Address> {
        self.qps.iter().map(|qp| qp.sends.address()).collect()
    }

    fn connect(&mut self, peers: &[efa::Address], target: RemoteRegion) -> Result<()> {
        let peers = peers.iter().map(|peer| self.device.destination(peer));
        (self.peers, self.target) = (peers.collect::<Result<_, _>>()?, Some(target));
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, run: Run) -> Result<()> {
        let (setting, size) = (self.setting, run.size as usize);
        let job = (self.target.context("not connected")?, run);
        Ok(match &setting.memory.outbox {
            Buffer::Host { region: outbox, .. } if run.size <= setting.max_inline() => {
                // SAFETY: only this thread writes the outbox, and not while it posts.
                self.deliver(job, |at| unsafe { outbox.bytes(at..at + size) }.map(Inline))
            }
            outbox => self.deliver(job, |at| outbox.slice(at..at + size)),
        }?)
    }

    #[inline(always)]
    fn receive(&mut self, qp: usize, first: u64, count: u64) -> Result<()> {
        let (memory, mut batch) = (self.setting.memory, self.qps[qp].receives.batch());
        for nth in first..first + count {
            let slot = memory.receive_slot(qp, nth);
            let buffer = memory.inbox.slice(slot..slot + memory.stride)?;
            batch.push(buffer, Id::of_receive(qp) | nth & (memory.window - 1))?;
        }
        Ok(())
    }

    /// Requests complete in any order, so each is given the number that its turn has.
    #[inline(always)]
    fn poll(&mut self, mut each: impl FnMut(Id, u32)) -> Result<usize> {
        let (qps, mut failure) = (&mut self.qps, None);
        let count = self.cq.poll(POLL_BATCH, |outcome| match outcome {
            Ok(done) => {
                let id = Id(done.id());
                let qp = &mut qps[id.qp()];
                if id.is_receive() {
                    qp.senders[id.nth() as usize] = done.immediate().unwrap_or(0);
                    return each(id, done.bytes());
                }
                each(Id(Id::of_send(id.qp(), qp.completed)), done.bytes());
                qp.completed += 1;
            }
            Err(error) => _ = failure.get_or_insert_with(|| anyhow::Error::new(error)),
        });
        failure.map_or(Ok(count), Err)
    }

    fn arm(&mut self) -> Result<Option<BorrowedFd<'_>>> {
        Ok(self.cq.arm()?.then(|| self.cq.event_fd()).transpose()?)
    }

    fn message_in(&self, qp: usize, nth: u64) -> u64 {
        if self.setting.test.operation != Operation::Send {
            return nth;
        }
        let sender = self.qps[qp].senders[(nth & (self.setting.memory.window - 1)) as usize];
        nth.wrapping_add_signed((sender.wrapping_sub(nth as u32) as i32).into())
    }
}
