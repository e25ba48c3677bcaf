//! Asynchronous events: what happens to a port, a device or a queue and brings no completion.
//!
//! The kernel discards an object's unread events when it is destroyed, and closing a QP on a shared
//! receive queue must read some. So closing moves them all into a list here.

use core::fmt;
use core::time::Duration;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use super::device::Context;
use super::error::status;
use super::handle::locked;
use super::wakeup::Wakeup;
use super::{Device, Error, sys};

/// Beyond this, the list of a program that reads no events would grow without end.
const MOST_KEPT: usize = 1 << 16;

/// An asynchronous event, from [`Device::next_event`]. A closed object's number may be given to a
/// later one, so read events before creating more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// `IBV_EVENT_PORT_ACTIVE`: this port's link is up.
    PortActive(u8),
    /// `IBV_EVENT_PORT_ERR`: this port's link is down. Requests fail if it outlasts their retries.
    PortDown(u8),
    /// `IBV_EVENT_GID_CHANGE`: this port's GID table has changed. New connections follow the
    /// address; make datagram and DC destinations again.
    GidChanged(u8),
    /// `IBV_EVENT_LID_CHANGE`: this port has another LID, which new QPs' addresses have.
    LidChanged(u8),
    /// `IBV_EVENT_PKEY_CHANGE`: this port's P_Key table has changed.
    PkeyChanged(u8),
    /// `IBV_EVENT_DEVICE_FATAL`: the device was reset or has failed, and no more completions will
    /// come. Drop the QPs and reap them for their outcomes, and open it again.
    DeviceFatal,
    /// `IBV_EVENT_CQ_ERR`: the completion queue with this [`id`](super::CompletionQueue::id) has
    /// overrun, and is dead.
    CqOverrun(u32),
    /// `IBV_EVENT_QP_FATAL`: the QP with this number has failed.
    QpFatal(u32),
    /// `IBV_EVENT_QP_REQ_ERR`: the QP with this number has failed on a peer's invalid request.
    QpInvalidRequest(u32),
    /// `IBV_EVENT_QP_ACCESS_ERR`: the QP with this number has failed on a peer's bad key, range or
    /// right.
    QpAccessError(u32),
    /// `IBV_EVENT_QP_LAST_WQE_REACHED`: the failed QP with this number takes no more receives from
    /// its shared queue.
    QpLastWqeReached(u32),
    /// `IBV_EVENT_SRQ_LIMIT_REACHED`: the queue with this [`id`](super::SharedReceiveQueue::id) has
    /// fewer receives than its [limit](super::SharedReceiveQueue::set_limit).
    SrqLimitReached(u32),
    /// `IBV_EVENT_SRQ_ERR`: the queue with this [`id`](super::SharedReceiveQueue::id) has failed.
    SrqFatal(u32),
    /// This many events came while 65,536 were unread, and are gone.
    Missed(u32),
    /// Any other, by its `ibv_event_type`.
    Other(u32),
}

impl Event {
    /// # Safety
    /// The event has been read, and not acknowledged, so its object is live.
    unsafe fn of(event: &sys::ibv_async_event) -> Self {
        // SAFETY: the type says which member of the union is set.
        unsafe {
            let element = event.element;
            let (port, qp) = (|| element.port_num as u8, || (*element.qp).qp_num);
            match event.event_type {
                sys::IBV_EVENT_PORT_ACTIVE => Self::PortActive(port()),
                sys::IBV_EVENT_PORT_ERR => Self::PortDown(port()),
                sys::IBV_EVENT_GID_CHANGE => Self::GidChanged(port()),
                sys::IBV_EVENT_LID_CHANGE => Self::LidChanged(port()),
                sys::IBV_EVENT_PKEY_CHANGE => Self::PkeyChanged(port()),
                sys::IBV_EVENT_DEVICE_FATAL => Self::DeviceFatal,
                sys::IBV_EVENT_CQ_ERR => Self::CqOverrun((*element.cq).handle),
                sys::IBV_EVENT_QP_FATAL => Self::QpFatal(qp()),
                sys::IBV_EVENT_QP_REQ_ERR => Self::QpInvalidRequest(qp()),
                sys::IBV_EVENT_QP_ACCESS_ERR => Self::QpAccessError(qp()),
                sys::IBV_EVENT_QP_LAST_WQE_REACHED => Self::QpLastWqeReached(qp()),
                sys::IBV_EVENT_SRQ_LIMIT_REACHED => Self::SrqLimitReached((*element.srq).handle),
                sys::IBV_EVENT_SRQ_ERR => Self::SrqFatal((*element.srq).handle),
                other => Self::Other(other),
            }
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PortActive(port) => write!(f, "port {port} is up"),
            Self::PortDown(port) => write!(f, "port {port} is down"),
            Self::GidChanged(port) => write!(f, "the GID table of port {port} has changed"),
            Self::LidChanged(port) => write!(f, "the LID of port {port} has changed"),
            Self::PkeyChanged(port) => write!(f, "the P_Key table of port {port} has changed"),
            Self::DeviceFatal => f.write_str("the device was reset or has failed"),
            Self::CqOverrun(id) => write!(f, "CQ {id} has overrun"),
            Self::QpFatal(qp) => write!(f, "QP {qp:#x} has failed"),
            Self::QpInvalidRequest(qp) => write!(f, "QP {qp:#x} got an invalid request"),
            Self::QpAccessError(qp) => write!(f, "QP {qp:#x} refused a peer access to memory"),
            Self::QpLastWqeReached(qp) => write!(f, "QP {qp:#x} takes no more shared receives"),
            Self::SrqLimitReached(id) => write!(f, "SRQ {id} is below its limit"),
            Self::SrqFatal(id) => write!(f, "SRQ {id} has failed"),
            Self::Missed(count) => write!(f, "{count} events were not read in time"),
            Self::Other(kind) => write!(f, "asynchronous event {kind}"),
        }
    }
}

#[derive(Default)]
struct State {
    /// Whether the kernel's events are ours to read. Those of an adopted device are its owner's,
    /// until it asks us for one.
    is_reader: bool,
    kept: VecDeque<Event>,
    /// The QPs that are closing, and whether each has reached its last receive.
    closing: HashMap<u32, bool>,
}

impl State {
    fn keep(&mut self, event: Event) {
        let is_full = self.kept.len() >= MOST_KEPT;
        match (event, self.kept.back_mut()) {
            (Event::QpLastWqeReached(qp), _) if self.closing.get(&qp) == Some(&false) => {
                self.closing.insert(qp, true);
            }
            (_, Some(Event::Missed(count))) if is_full => *count = count.saturating_add(1),
            _ if is_full => self.kept.push_back(Event::Missed(1)),
            _ => self.kept.push_back(event),
        }
    }
}

#[derive(Default)]
pub(super) struct Events {
    state: Mutex<State>,
    wakeup: OnceLock<Wakeup>,
}

impl Events {
    /// Makes the descriptor agree with the list.
    fn announce(&self, state: &State) {
        if let Some(wakeup) = self.wakeup.get() {
            wakeup.set(!state.kept.is_empty());
        }
    }
}

impl Context {
    fn kernel_events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and keeps its descriptor so.
        unsafe { BorrowedFd::borrow_raw((*self.handle.raw()).async_fd) }
    }

    /// Makes ringbell the reader of the kernel's events. A read must never wait, since destroying an
    /// object can take back an event that has made the descriptor readable.
    pub fn become_event_reader(&self) -> Result<(), Error> {
        let mut state = locked(&self.events.state);
        if !state.is_reader {
            let fd = self.kernel_events().as_raw_fd();
            // SAFETY: the call takes only numbers.
            status("fcntl", unsafe {
                libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK)
            })?;
            state.is_reader = true;
        }
        Ok(())
    }

    /// Moves the kernel's events into the list, if they are ours to read.
    fn read_events(&self, state: &mut State) -> Result<(), Error> {
        let mut event = sys::ibv_async_event::default();
        while state.is_reader {
            // SAFETY: the context is open. An object stays until its event is acknowledged.
            unsafe {
                if self.api.ibv_get_async_event(self.handle.raw(), &mut event) != 0 {
                    return match io::Error::last_os_error().kind() {
                        io::ErrorKind::WouldBlock => Ok(()),
                        _ => Err(Error::last("ibv_get_async_event")),
                    };
                }
                state.keep(Event::of(&event));
                self.api.ibv_ack_async_event(&mut event);
            }
        }
        Ok(())
    }

    /// Saves the events of an object that is about to be destroyed. It says whether more can come.
    pub fn keep_events(&self) -> bool {
        let mut state = locked(&self.events.state);
        let (before, read) = (state.kept.len(), self.read_events(&mut state));
        if state.kept.len() != before {
            self.events.announce(&state);
        }
        state.is_reader && read.is_ok()
    }

    /// Runs `fail`, and if that says so waits until the QP has completed each receive that it took
    /// from its shared queue.
    pub fn await_last_wqe(&self, qp_number: u32, fail: impl FnOnce() -> bool) {
        const PATIENCE: Duration = Duration::from_secs(1);
        // Another thread may read the event, and then the descriptor does not wake this one.
        const NAP_MILLISECONDS: i32 = 1;
        let state = || locked(&self.events.state);
        // Only the event that `fail` causes is ours.
        self.keep_events();
        state().closing.insert(qp_number, false);
        let (is_due, start) = (fail() && self.provider.reports_last_wqe(), Instant::now());
        while self.keep_events()
            && is_due
            && !state().closing[&qp_number]
            && start.elapsed() < PATIENCE
        {
            let mut readable = libc::pollfd {
                fd: self.kernel_events().as_raw_fd(),
                events: libc::POLLIN,
                revents: 0,
            };
            // SAFETY: it is one live `pollfd`.
            unsafe { libc::poll(&mut readable, 1, NAP_MILLISECONDS) };
        }
        state().closing.remove(&qp_number);
    }
}

impl Device {
    /// The next asynchronous event, if there is one. It never waits.
    ///
    /// On an [adopted](Self::adopt) device, this call and [`event_fd`](Self::event_fd) make ringbell
    /// the only reader of the context's events from then on.
    #[doc(alias = "ibv_get_async_event")]
    pub fn next_event(&self) -> Result<Option<Event>, Error> {
        self.0.become_event_reader()?;
        let mut state = locked(&self.0.events.state);
        let read = self.0.read_events(&mut state);
        let next = state.kept.pop_front();
        self.0.events.announce(&state);
        next.map_or(read.map(|()| None), |event| Ok(Some(event)))
    }

    /// A descriptor that is readable while [`next_event`](Self::next_event) has one. Wait on it by
    /// level or by edge, and never read it.
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>, Error> {
        self.0.become_event_reader()?;
        let events = &self.0.events;
        let wakeup = match events.wakeup.get() {
            Some(wakeup) => wakeup,
            None => {
                let made = Wakeup::beside(self.0.kernel_events())?;
                events.wakeup.get_or_init(|| made)
            }
        };
        events.announce(&locked(&events.state));
        Ok(wakeup.fd())
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    #[test]
    fn events_beyond_the_limit_are_counted_in_their_place() {
        let mut state = State::default();
        (0..MOST_KEPT as u32 + 3).for_each(|qp| state.keep(Event::QpFatal(qp)));
        state.kept.drain(..2);
        state.keep(Event::DeviceFatal);
        let last: Vec<_> = state.kept.into_iter().skip(MOST_KEPT - 3).collect();
        let before = Event::QpFatal(MOST_KEPT as u32 - 1);
        assert_eq!(last, [before, Event::Missed(3), Event::DeviceFatal]);
    }
}
