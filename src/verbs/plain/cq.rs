//! A completion ring that is refilled from `ibv_poll_cq`.

use core::ffi::c_int;
use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use super::entries::Writer;
use super::failures::{Failures, Fate, Key};
use super::tag::Tag;
use crate::ext::arm::Wake;
use crate::queue::cq::directory::Directory;
use crate::queue::cq::ring::CompletionRing;
use crate::verbs::channel::Channel;
use crate::verbs::error::status;
use crate::verbs::handle::{Handle, locked};
use crate::verbs::wakeup::Wakeup;
use crate::verbs::{Device, Error, sys};

/// The most completions that one `ibv_poll_cq` is asked for.
const AT_ONCE: usize = 32;

type PollCq = unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int;

pub(super) struct Source {
    cq: Handle<sys::ibv_cq>,
    poll_cq: PollCq,
    polled: [sys::ibv_wc; AT_ONCE],
    /// Completions that a thread has taken from the provider so that a reset would not remove them.
    pub backlog: VecDeque<sys::ibv_wc>,
    pub failures: Failures,
    pub writer: Writer,
    /// The last `ibv_poll_cq` failed, and that has been reported.
    is_broken: bool,
}

impl Source {
    /// How many of `polled` it has filled, or a negative number.
    #[inline(always)]
    fn poll(&mut self) -> c_int {
        // SAFETY: each caller keeps the queue, and the array is as long as stated.
        unsafe { (self.poll_cq)(self.cq.raw(), AT_ONCE as c_int, self.polled.as_mut_ptr()) }
    }

    /// Moves all that the provider has to the backlog, but the flushes of the `silenced` queues.
    pub fn set_aside(&mut self, silenced: &[Key]) {
        let is_wanted = |wc: &&sys::ibv_wc| {
            let tag = Tag(wc.wr_id);
            wc.status != sys::IBV_WC_WR_FLUSH_ERR
                || tag.has(Tag::SHARED)
                || !silenced.contains(&(wc.qp_num, tag.side()))
        };
        while let count @ 1.. = self.poll() {
            let polled = self.polled.iter().take(count as usize);
            self.backlog.extend(polled.filter(is_wanted));
        }
    }

    #[inline(always)]
    fn translate(polled: &[sys::ibv_wc], failures: &mut Failures, writer: &mut Writer) {
        let count = match failures.has_failed_queue() {
            true => 0,
            false => writer.successes(polled),
        };
        if count != polled.len() {
            Self::translate_each(&polled[count..], failures, writer);
        }
    }

    #[cold]
    fn translate_each(polled: &[sys::ibv_wc], failures: &mut Failures, writer: &mut Writer) {
        for wc in polled {
            if failures.has_flushed(wc) || writer.successes(core::slice::from_ref(wc)) == 0 {
                failures.take(wc, writer);
            }
        }
    }

    /// Writes the entries that do not come straight from the provider.
    #[cold]
    fn take_arrears(&mut self, is_empty: bool, receivers: &Directory) {
        let is_settled = is_empty && self.backlog.is_empty();
        for wc in self.backlog.drain(..) {
            Self::translate_each(&[wc], &mut self.failures, &mut self.writer);
        }
        self.failures
            .attend(is_settled, receivers, &mut self.writer);
    }

    /// Says whether it has written any entry. The ring is empty.
    #[inline(always)]
    fn refill(&mut self, receivers: &Directory) -> bool {
        let start = self.writer.index;
        while self.writer.index == start {
            if !self.backlog.is_empty() || self.failures.has_work() {
                let had_backlog = !self.backlog.is_empty();
                self.take_arrears(true, receivers);
                if had_backlog || self.writer.index != start {
                    continue;
                }
            }
            let count = self.poll();
            let was_broken = core::mem::replace(&mut self.is_broken, count < 0);
            match count {
                1.. => {}
                ..=-1 if !was_broken => self.writer.nonsense(),
                _ => return false,
            }
            let polled = self.polled.get(..count as usize).unwrap_or_default();
            Self::translate(polled, &mut self.failures, &mut self.writer);
        }
        self.writer.seal();
        true
    }
}

pub(in crate::verbs) struct PlainCq {
    /// The poller holds this as a provider would its own lock. Other threads take it only to close a
    /// QP, or once one has failed.
    source: Mutex<Source>,
    /// For the flushes that no provider announces.
    wakeup: Option<Wakeup>,
}

impl PlainCq {
    /// Creates a queue with the room that a ConnectX would give, or all that the device allows.
    pub fn create(
        device: &Device,
        capacity: u32,
        channel: Option<&Channel>,
    ) -> Result<Handle<sys::ibv_cq>, Error> {
        let context = &device.0;
        let room = ((capacity + 1).next_power_of_two() - 1).min(context.limits.max_cqe as u32);
        let channel = channel.map_or(core::ptr::null_mut(), |open| open.handle.raw());
        // SAFETY: the context and the channel are open, and the new queue is ours alone.
        let made = unsafe {
            let (raw, no_data) = (context.handle.raw(), core::ptr::null_mut());
            let made = (context.api).ibv_create_cq(raw, room as c_int, no_data, channel, 0);
            Handle::own(made, context.api.ibv_destroy_cq)
        };
        made.ok_or_else(|| {
            Error::last_pinning("ibv_create_cq", crate::verbs::completion::NO_MORE_CQS)
        })
    }

    /// Gives the ring too, and how many completions may be reserved. [`start`](Self::start) follows
    /// once the ring is attached.
    ///
    /// # Safety
    /// `cq` is a new queue that nothing else polls. It stays while the result is polled or armed, and
    /// while any of its QPs does.
    pub unsafe fn new(
        cq: *mut sys::ibv_cq,
        capacity: u32,
        channel: Option<&Channel>,
    ) -> Result<(Arc<Self>, CompletionRing, u32), Error> {
        // SAFETY: the queue and its context are live.
        let (room, poll_cq) = unsafe { ((*cq).cqe as u32, (*(*cq).context).ops.poll_cq) };
        let (writer, ring) = Writer::new((capacity + 1).next_power_of_two());
        let source = Mutex::new(Source {
            cq: Handle::foreign(cq)?,
            poll_cq: poll_cq.ok_or(Error::Unsupported("ibv_poll_cq"))?,
            polled: [sys::ibv_wc::default(); AT_ONCE],
            backlog: VecDeque::with_capacity(room as usize),
            failures: Failures::default(),
            writer,
            is_broken: false,
        });
        let wakeup = channel.map(|open| Wakeup::beside(open.fd())).transpose()?;
        Ok((
            Arc::new(Self { source, wakeup }),
            ring,
            room.min(ring.entries - 1),
        ))
    }

    pub fn start(&self) {
        self.source().writer.seal();
    }

    pub(super) fn source(&self) -> MutexGuard<'_, Source> {
        locked(&self.source)
    }

    /// For the poller, when it has read every entry. It says whether there are more now.
    #[inline]
    pub fn refill(&self, receivers: &Directory) -> bool {
        self.source().refill(receivers)
    }

    /// For the poller: puts every completion so far in the ring, so that a queue can be detached.
    pub fn fetch_all(&self, receivers: &Directory) {
        let mut source = self.source();
        source.set_aside(&[]);
        source.take_arrears(false, receivers);
        source.writer.seal();
    }

    /// Has the poller look at a work queue, and wakes it.
    #[cold]
    pub(super) fn alert(&self, key: Key, fate: Fate) {
        self.source().failures.make_due(key, fate);
        self.wake();
    }

    pub(super) fn wake(&self) {
        self.wakeup.iter().for_each(|it| it.set(true));
    }

    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        self.wakeup.as_ref().map(Wakeup::fd)
    }

    /// Asks for an event. The caller must then poll once more.
    pub fn arm(&self, wake: Wake) -> Result<(), Error> {
        self.wakeup.iter().for_each(|it| it.set(false));
        let cq = self.source().cq.raw();
        // SAFETY: the caller keeps the queue, and so its context.
        let code = unsafe {
            let request = (*(*cq).context).ops.req_notify_cq;
            request.map_or(libc::EOPNOTSUPP, |it| {
                it(cq, (wake == Wake::Solicited).into())
            })
        };
        status("ibv_req_notify_cq", code)
    }
}
