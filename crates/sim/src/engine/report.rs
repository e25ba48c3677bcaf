//! What the device tells its user: violations, events and the log.

use crate::{Config, Log, Rule, Violation};
use std::collections::BTreeMap;
use std::fmt::Display;

/// A completion event or an asynchronous event, with the number of its queue or device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// An armed CQ has a completion.
    Completion(u32),
    /// A CQ was overrun and is dead.
    CqError(u32),
    /// A QP failed in a way that no completion reports.
    QpFatal(u32),
    /// A peer sent a QP a request that it cannot serve.
    QpRequestError(u32),
    /// A peer broke the access rights of a QP's memory.
    QpAccessError(u32),
    /// A QP that is only ready to receive got its first packet.
    Established(u32),
    /// A QP that was asked to drain has no request in flight.
    SendQueueDrained(u32),
    /// A failed QP takes no more WQEs from its SRQ.
    LastWqeReached(u32),
    /// An SRQ has fewer WQEs than its limit.
    SrqLimitReached(u32),
    /// A device's link went down.
    PortDown(u8),
    /// A device's link came up.
    PortUp(u8),
    /// A device's GID table changed.
    GidChange(u8),
    /// A device was reset, and has forgotten its queues.
    DeviceFatal(u8),
}

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Cq(u32),
    Qp(u32),
    Srq(u32),
    Port(u8),
}

impl Event {
    fn subject(self) -> Subject {
        match self {
            Self::Completion(cqn) | Self::CqError(cqn) => Subject::Cq(cqn),
            Self::QpFatal(qpn)
            | Self::QpRequestError(qpn)
            | Self::QpAccessError(qpn)
            | Self::Established(qpn)
            | Self::SendQueueDrained(qpn)
            | Self::LastWqeReached(qpn) => Subject::Qp(qpn),
            Self::SrqLimitReached(srqn) => Subject::Srq(srqn),
            Self::PortDown(device)
            | Self::PortUp(device)
            | Self::GidChange(device)
            | Self::DeviceFatal(device) => Subject::Port(device),
        }
    }
}

pub(crate) type Listener = Box<dyn Fn(Event) + Send>;

/// Keeps memory flat under a driver that breaks a rule on every request.
const KEPT_VIOLATIONS: usize = 1000;

pub(crate) struct Report {
    pub violations: Vec<Violation>,
    /// The events that had no listener.
    pub events: Vec<Event>,
    /// By subject, and by a number that tells the listeners of one subject apart.
    pub listeners: BTreeMap<(Subject, i32), Listener>,
    pub lines: Vec<String>,
    log: Log,
    print_violations: bool,
}

/// One write, so that the lines of several processes do not mix. It goes past std's lock, which a
/// forked child could inherit while it is held.
pub(crate) fn print(line: impl Display) {
    let line = format!("ringbell sim[{}]: {line}\n", std::process::id());
    while rustix::io::write(std::io::stderr(), line.as_bytes()) == Err(rustix::io::Errno::INTR) {}
}

impl Report {
    pub fn new(config: &Config) -> Self {
        Self {
            violations: Vec::new(),
            events: Vec::new(),
            listeners: BTreeMap::new(),
            lines: Vec::new(),
            log: config.log,
            print_violations: config.print_violations,
        }
    }

    pub fn log(&mut self, line: impl Display) {
        match self.log {
            Log::Off => {}
            Log::Stderr => print(line),
            Log::Keep => self.lines.push(line.to_string()),
        }
    }

    pub fn violation(&mut self, rule: Rule, detail: String) {
        self.keep(Violation {
            rule,
            detail,
            wqe: None,
        });
    }

    pub fn bad_wqe(&mut self, rule: Rule, qpn: u32, detail: impl Display, wqe: impl Display) {
        self.keep(Violation {
            rule,
            detail: format!("QP {qpn:#x}: {detail}"),
            wqe: Some(wqe.to_string()),
        });
    }

    fn keep(&mut self, violation: Violation) {
        if self.violations.len() < KEPT_VIOLATIONS {
            if self.print_violations {
                print(&violation);
            }
            self.violations.push(violation);
        }
    }

    pub fn event(&mut self, event: Event) {
        self.log(format_args!("event {event:x?}"));
        let subject = event.subject();
        let mut listeners = self
            .listeners
            .range((subject, i32::MIN)..=(subject, i32::MAX))
            .peekable();
        if listeners.peek().is_none() {
            self.events.push(event);
        }
        listeners.for_each(|(_, listener)| listener(event));
    }

    /// Explains a refused command, of which a program sees only the `errno`.
    pub fn refusal(&mut self, line: impl Display) {
        if self.print_violations {
            print(line)
        } else {
            self.log(line)
        }
    }
}
