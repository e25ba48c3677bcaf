//! What a test needs of ringbell, or of the stock provider.

use super::manager;
use super::memory::Memory;
use super::message::Limits;
use super::options::Operation;
use super::test::{Test, Tuning};
use anyhow::Result;
use ringbell::RemoteRegion;
use ringbell::verbs::{self, Device, efa};
use std::os::fd::BorrowedFd;

/// What both drivers are set up from.
#[derive(Clone, Copy)]
pub struct Setting<'s> {
    pub device: &'s Device,
    pub memory: &'s Memory,
    pub test: &'s Test,
    pub tuning: &'s Tuning,
    pub limits: &'s Limits,
    pub notice: Notice,
}

/// How the target of a WRITE gets a completion.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    None,
    Immediate,
    /// One follows each WRITE, since iWARP has no immediates.
    EmptySend,
}

impl Setting<'_> {
    pub fn uses_receives(&self) -> bool {
        self.notice != Notice::None || self.test.operation == Operation::Send
    }

    pub fn send_depth(&self) -> u32 {
        self.tuning.tx_depth << u32::from(self.notice == Notice::EmptySend)
    }

    pub fn receive_depth(&self) -> u32 {
        match self.uses_receives() {
            true => self.tuning.rx_depth,
            false => 1,
        }
    }

    /// All QPs share one SRQ, unless a message must be found in a slot of its own QP.
    pub fn receive_queues(&self) -> usize {
        match self.tuning.srq && !self.test.verify {
            true => 1,
            false => self.test.qp as usize,
        }
    }

    pub fn cq_capacity(&self) -> u32 {
        self.test.qp * self.send_depth() + self.receive_queues() as u32 * self.receive_depth()
    }

    pub fn completion_options(&self) -> verbs::CompletionOptions {
        verbs::CompletionOptions {
            events: self.tuning.events,
            ..Default::default()
        }
    }

    pub fn max_inline(&self) -> u32 {
        self.tuning.inline_size
    }

    /// The MTU of the test, if that is below the port's.
    pub fn lowered_mtu(&self) -> Option<u32> {
        Some(self.limits.mtu).filter(|mtu| *mtu < self.device.port().mtu)
    }

    /// The limit on READs and atomics in flight, if that is below the device's.
    pub fn lowered_outs(&self) -> Option<u32> {
        let most = verbs::internal::attributes(self.device).max_qp_rd_atom;
        Some(self.limits.outs).filter(|outs| i64::from(*outs) < most.into())
    }

    /// The peer's buffer that requests name, of its outbox and inbox.
    pub fn target(&self, [outbox, inbox]: [RemoteRegion; 2]) -> RemoteRegion {
        match self.test.operation.fetches() {
            true => outbox,
            false => inbox,
        }
    }
}

/// Consecutive messages of one QP, which share a doorbell.
#[derive(Clone, Copy)]
pub struct Run {
    pub qp: usize,
    pub size: u32,
    pub first: u64,
    pub count: u64,
    /// The first to signal. Then comes each `signal_every`th, and the one before `end`.
    pub next_signal: u64,
    pub signal_every: u64,
    pub end: u64,
}

impl Run {
    /// Gives each message's number, and whether it is signalled.
    #[inline(always)]
    pub fn each<E>(&self, mut post: impl FnMut(u64, bool) -> Result<(), E>) -> Result<(), E> {
        let mut next_signal = self.next_signal;
        for nth in self.first..self.first + self.count {
            let due = nth == next_signal;
            next_signal += u64::from(due) * self.signal_every;
            post(nth, due || nth + 1 == self.end)?;
        }
        Ok(())
    }
}

/// A request's id holds its QP, its number and whether it is a receive.
#[derive(Clone, Copy)]
pub struct Id(pub u64);

impl Id {
    pub fn of_send(qp: usize, nth: u64) -> u64 {
        (qp as u64) << 48 | nth
    }

    pub fn of_receive(qp: usize) -> u64 {
        1 << 63 | (qp as u64) << 48
    }

    pub fn is_receive(self) -> bool {
        self.0 >> 63 != 0
    }

    pub fn qp(self) -> usize {
        (self.0 >> 48 & 0x7fff) as usize
    }

    pub fn nth(self) -> u64 {
        self.0 & ((1 << 48) - 1)
    }
}

pub const POLL_BATCH: usize = 16;

/// A QP's address, as it crosses the link.
pub trait Portable: Sized {
    fn encode(&self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Result<Self>;
}

macro_rules! portable {
    ($($address:ty),*) => {$(
        impl Portable for $address {
            fn encode(&self) -> Vec<u8> {
                self.to_bytes().into()
            }

            fn decode(bytes: &[u8]) -> Result<Self> {
                Ok(Self::from_bytes(bytes.try_into()?)?)
            }
        }
    )*};
}

portable!(verbs::Address, efa::Address);

/// With `--verify`, the `nth` atomic of a QP finds `nth` in its counter, and leaves one more.
pub trait Driver<'s>: Sized {
    type Address: Portable;
    fn open(setting: Setting<'s>) -> Result<Self>;
    fn addresses(&self) -> Vec<Self::Address>;
    /// The QPs, if rdma_cm can connect them.
    fn managed(&mut self) -> Option<&mut [manager::Qp]> {
        None
    }
    /// On XRC, makes a target for each of the peer's QPs. The peer connects to those.
    fn accept(&mut self, _peers: &[Self::Address]) -> Result<Vec<Self::Address>> {
        Ok(Vec::new())
    }
    /// With no `peers`, the QPs have been connected already.
    fn connect(&mut self, peers: &[Self::Address], target: RemoteRegion) -> Result<()>;
    fn post(&mut self, run: Run) -> Result<()>;
    /// Posts the receives with these numbers.
    fn receive(&mut self, queue: usize, first: u64, count: u64) -> Result<()>;
    /// Gives each completion's id and byte count, and returns how many there were.
    fn poll(&mut self, each: impl FnMut(Id, u32)) -> Result<usize>;
    /// With `-e`, the descriptor to sleep on, unless completions are waiting.
    fn arm(&mut self) -> Result<Option<BorrowedFd<'_>>> {
        Ok(None)
    }
    /// The message that lies in the slot of the `nth`, which is another if SENDs keep no order.
    fn message_in(&self, _qp: usize, nth: u64) -> u64 {
        nth
    }
}
