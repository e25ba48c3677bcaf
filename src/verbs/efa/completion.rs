//! Completion queues that keep their QPs' ledgers alive.

use core::fmt;
use core::sync::atomic::Ordering::Acquire;
use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::vec::Vec;

use super::queue_pair::Books;
use super::relay::{Backlog, SoftCq};
use super::{Device, sys as efadv};
use crate::arch;
use crate::efa::CompletionRing;
use crate::efa::ledger::Ledger;
use crate::queue::cq::outcome::Outcome;
use crate::verbs::channel::Channel;
use crate::verbs::error::{in_range, status};
use crate::verbs::handle::Handle;
use crate::verbs::wakeup::Wakeup;
use crate::verbs::{CompletionOptions, Error, sys};

/// Fields drop in order: each before what it depends on.
pub(super) struct CqParts {
    pub handle: Handle<sys::ibv_cq>,
    /// On the verbs datapath, it wakes a sleeper for a request that libefa has refused.
    pub wakeup: Option<Wakeup>,
    channel: Option<Channel>,
    /// Empty on the direct datapath.
    pub backlog: Backlog,
    pub device: Device,
}

/// A work queue that is attached.
pub(super) struct Member {
    pub ledger: Ledger,
    pub books: Arc<Books>,
}

// SAFETY: the ledger lies in the books, and is shared through atomics.
unsafe impl Send for Member {}

/// A completion queue of SRD QPs.
pub struct CompletionQueue {
    pub(super) core: crate::efa::CompletionQueue<'static>,
    /// It has `soft` or `kept`.
    has_more_than_a_ring: bool,
    soft: Option<SoftCq>,
    /// The outcomes of QPs that were freed to make room for others.
    kept: VecDeque<Outcome>,
    pub(super) members: Vec<Member>,
    /// How many QPs of each number have completed here.
    generations: HashMap<u16, u16>,
    pub(super) parts: Arc<CqParts>,
}

impl Device {
    /// Creates a completion queue that holds at least `capacity` completions.
    ///
    /// Each QP reserves its send and receive depths in it.
    #[doc(alias = "ibv_create_cq")]
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue, Error> {
        self.completion_queue_with(capacity, &CompletionOptions::default())
    }

    /// As [`completion_queue`](Self::completion_queue), with events. An EFA has no timestamps and no
    /// compression.
    pub fn completion_queue_with(
        &self,
        capacity: u32,
        options: &CompletionOptions,
    ) -> Result<CompletionQueue, Error> {
        if options.timestamps || options.compression {
            return Err(Error::Unsupported("timestamps or CQE compression"));
        }
        let context = &self.0.verbs.0;
        let (api, most) = (context.api, context.limits.max_cqe as u64 - 1);
        in_range("a completion queue's capacity", capacity, 1, most)?;
        let channel = options.events.then(|| Channel::open(self)).transpose()?;
        let relayed = channel.as_ref().filter(|_| self.0.rings.is_none());
        let wakeup = relayed.map(|it| Wakeup::beside(it.fd())).transpose()?;
        let raw_channel = (channel.as_ref()).map_or(core::ptr::null_mut(), |it| it.handle.raw());
        let entries = (capacity + 1).next_power_of_two();
        // SAFETY: the context is open, and the queue is ours alone.
        let handle = unsafe {
            let user_data = core::ptr::null_mut();
            let cq = api.ibv_create_cq(
                context.handle.raw(),
                entries as i32,
                user_data,
                raw_channel,
                0,
            );
            Handle::own(cq, api.ibv_destroy_cq)
        };
        let handle = handle.ok_or_else(|| match Error::last("ibv_create_cq") {
            error if options.events && error.errno() == Some(libc::EOPNOTSUPP) => {
                Error::Unsupported("completion events")
            }
            error => error.if_exhausted(
                "the device has reached its `max_cq`, or memory is short: share completion queues",
            ),
        })?;

        let (ring, soft) = match self.0.rings {
            Some(rings) => {
                // SAFETY: the queue is live.
                let ring = unsafe { efadv::ask("efadv_query_cq", rings.query_cq, handle.raw()) }?;
                if options.events && ring.doorbell.is_null() {
                    return Err(Error::Unsupported(
                        "direct events under rdma-core 59: install 60, or set RINGBELL_DATAPATH=verbs",
                    ));
                }
                let ring = CompletionRing {
                    buffer: ring.buffer,
                    entries: ring.num_entries,
                    entry_bytes: ring.entry_size,
                    doorbell: ring.doorbell,
                    ..Default::default()
                };
                (ring, None)
            }
            None => SoftCq::new(entries).map(|soft| (soft.ring(), Some(soft)))?,
        };
        Ok(CompletionQueue {
            // SAFETY: the ring is new, and is kept with the core, which is never given out.
            core: unsafe { crate::efa::CompletionQueue::attach(&ring) }?,
            has_more_than_a_ring: soft.is_some(),
            soft,
            kept: VecDeque::new(),
            members: Vec::new(),
            generations: HashMap::new(),
            parts: Arc::new(CqParts {
                handle,
                wakeup,
                channel,
                backlog: Backlog::default(),
                device: self.clone(),
            }),
        })
    }
}

impl CompletionQueue {
    /// Passes up to `max` outcomes to `deliver`, and returns how many: see
    /// [`ringbell::efa::CompletionQueue::poll`](crate::efa::CompletionQueue::poll).
    #[inline(always)]
    pub fn poll(&mut self, max: usize, mut deliver: impl FnMut(Outcome)) -> usize {
        let mut wanted = max;
        if !arch::usually(!self.has_more_than_a_ring) {
            while wanted != 0
                && let Some(outcome) = self.kept.pop_front()
            {
                deliver(outcome);
                wanted -= 1;
            }
            self.fill_ring();
        }
        max - wanted + self.core.poll(wanted, deliver)
    }

    /// The next outcome, if there is one. For many, [`poll`](Self::poll) costs less.
    #[inline]
    pub fn poll_one(&mut self) -> Option<Outcome> {
        let mut next = None;
        self.poll(1, |outcome| next = Some(outcome));
        next
    }

    /// On the verbs datapath, does what the device would.
    #[inline(never)]
    fn fill_ring(&mut self) {
        if let Some(soft) = &mut self.soft {
            soft.fill(&self.parts, self.core.consumed());
        }
        self.has_more_than_a_ring = self.soft.is_some() || !self.kept.is_empty();
    }

    /// Asks for [`event_fd`](Self::event_fd) to become readable at the next completion, and says
    /// whether it is safe to sleep until then. If not, completions are waiting.
    ///
    /// It first reads all earlier events, so the caller never reads the descriptor, and may wait
    /// on it by level or by edge. A wake-up can find the queue empty.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<bool, Error> {
        self.parts.wakeup.iter().for_each(|it| it.set(false));
        while self.channel()?.take_event()? {
            self.core.count_events(1);
        }
        if self.soft.is_none() {
            return Ok(self.core.arm()? && self.kept.is_empty());
        }
        let cq = self.as_raw();
        // SAFETY: the queue and its context are live.
        let code = unsafe {
            ((*(*cq).context).ops.req_notify_cq).map_or(libc::EOPNOTSUPP, |arm| arm(cq, 0))
        };
        status("ibv_req_notify_cq", code)?;
        self.fill_ring();
        Ok(self.core.ready(self.core.consumed()).is_none() && self.kept.is_empty())
    }

    /// The descriptor to sleep on after [`arm`](Self::arm). Do not read from it.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        let kernel = self.channel()?.fd();
        Ok(self.parts.wakeup.as_ref().map_or(kernel, Wakeup::fd))
    }

    fn channel(&self) -> Result<&Channel, Error> {
        self.parts.channel.as_ref().ok_or(Error::Mismatch(
            "the completion queue has no events: ask `completion_queue_with` for them",
        ))
    }

    /// Finishes closing the QPs that have been dropped, which frees them and their reservations.
    ///
    /// `report` gets their completions that have not been polled, and a failure with
    /// [`Status::Abandoned`](crate::Status::Abandoned) for each request that is left. Creating a QP
    /// here frees them too, and keeps those outcomes for this call or the next polls.
    pub fn reap(&mut self, report: impl FnMut(Outcome)) {
        self.free_closed();
        core::iter::from_fn(|| self.kept.pop_front()).for_each(report);
    }

    pub(super) fn free_closed(&mut self) {
        let is_closed = |member: &mut Member| member.books.closed.load(Acquire);
        let closed: Vec<_> = self.members.extract_if(.., is_closed).collect();
        // After that look, so that the ring gets all that those QPs left.
        self.fill_ring();
        for member in closed {
            let detached =
                (self.core).detach(member.ledger, |outcome| self.kept.push_back(outcome));
            debug_assert_eq!(detached, Ok(()));
        }
        self.has_more_than_a_ring |= !self.kept.is_empty();
    }

    /// That of a new QP. Once for each of its work queues would skip values, of which there may be two.
    pub(super) fn next_generation(&mut self, qp_number: u16) -> u16 {
        let count = self.generations.entry(qp_number).or_default();
        core::mem::replace(count, count.wrapping_add(1))
    }

    /// Completions that QPs created from now on can reserve.
    pub fn unreserved(&self) -> u32 {
        self.core.unreserved()
    }

    /// The verbs object, for calls that ringbell does not wrap. Do not poll or arm it.
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.parts.handle.raw()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
