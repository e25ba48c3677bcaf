//! Creating and freeing a completion queue's QPs on threads other than the one that polls it.

use core::fmt;
use core::ops::DerefMut;
use core::sync::atomic::Ordering::SeqCst;
use std::sync::Arc;

use super::completion::CqParts;
use super::error::ensure_match;
use super::roster::{Core, Roster};
use super::{CompletionQueue, Error};

/// Creates QPs for a completion queue while another thread polls it.
///
/// Give it to [`create`](super::QueuePairBuilder::create) in place of the queue. The QP is then as
/// any other: connect it here, and post to it on any thread. The poller learns of it by itself, and
/// makes no system call for that.
///
/// Closing works the same way. Drop the QP and its receive queue on any thread. The poller's
/// [`reap`](CompletionQueue::reap) gives their outcomes, and leaves the rest to a connector.
///
/// ```no_run
/// # use ringbell::verbs::{Device, RC};
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let (device, listener) = (Device::open()?, std::net::TcpListener::bind("localhost:0")?);
/// let mut cq = device.completion_queue(4096)?;
/// let (mut connector, (accepted, clients)) = (cq.connector(), std::sync::mpsc::channel());
/// std::thread::spawn(move || {
///     for mut stream in listener.incoming().flatten() {
///         if let Ok((mut qp, receives)) = device.queue_pair::<RC>().create(&mut connector)
///             && qp.connect_over(&mut stream).is_ok()
///         {
///             accepted.send((qp, receives)).unwrap();
///         }
///     }
/// });
/// let mut serving = Vec::new();
/// loop {
///     serving.extend(clients.try_iter());
///     cq.poll(16, |outcome| println!("{outcome:?}"));
///     cq.reap(|outcome| println!("{outcome:?}"));
/// }
/// # }
/// ```
pub struct Connector {
    roster: Arc<Roster>,
    parts: Arc<CqParts>,
}

static_assertions::assert_impl_all!(Connector: Send, Sync, Clone);

impl CompletionQueue {
    /// Lets other threads create QPs that complete here.
    ///
    /// The first one lowers [`unreserved`](Self::unreserved) by up to 64, though never below the
    /// capacity that the queue was created with.
    pub fn connector(&mut self) -> Connector {
        self.roster.seats.expect_connectors();
        self.roster.plan(&mut self.core);
        Connector::new(&self.roster, &self.parts)
    }
}

impl Connector {
    fn new(roster: &Arc<Roster>, parts: &Arc<CqParts>) -> Self {
        roster.connectors.fetch_add(1, SeqCst);
        let (roster, parts) = (roster.clone(), parts.clone());
        Self { roster, parts }
    }

    /// Destroys the QPs that the poller has [reaped](CompletionQueue::reap), which gives their room
    /// back. Each create does it too, and so does dropping the last connector.
    pub fn free_closed(&self) {
        self.roster.destroy_departed();
    }

    /// Completions that QPs created from now on can reserve.
    pub fn unreserved(&self) -> u32 {
        self.roster.seats.unreserved()
    }
}

impl Clone for Connector {
    fn clone(&self) -> Self {
        Self::new(&self.roster, &self.parts)
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        if self.roster.connectors.fetch_sub(1, SeqCst) == 1 {
            self.free_closed();
        }
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}

/// What a new QP can complete on: a [`CompletionQueue`], a [`Connector`], or a pointer to one.
pub trait CqHandle {
    #[doc(hidden)]
    fn site(&mut self) -> Site<'_>;
}

/// A completion queue as a create sees it. Other crates cannot name it.
pub struct Site<'q> {
    pub(super) roster: &'q Arc<Roster>,
    pub(super) parts: &'q Arc<CqParts>,
    /// A connector has none.
    core: Option<&'q mut Core>,
}

impl CqHandle for CompletionQueue {
    fn site(&mut self) -> Site<'_> {
        Site {
            roster: &self.roster,
            parts: &self.parts,
            core: Some(&mut self.core),
        }
    }
}

impl CqHandle for Connector {
    fn site(&mut self) -> Site<'_> {
        Site {
            roster: &self.roster,
            parts: &self.parts,
            core: None,
        }
    }
}

impl CqHandle for Site<'_> {
    fn site(&mut self) -> Site<'_> {
        Site {
            roster: self.roster,
            parts: self.parts,
            core: self.core.as_deref_mut(),
        }
    }
}

impl<P: DerefMut<Target: CqHandle>> CqHandle for P {
    fn site(&mut self) -> Site<'_> {
        (**self).site()
    }
}

impl Site<'_> {
    /// Frees what has closed, so that the device has room for another member and its key is free.
    pub(super) fn free_closed(&mut self) -> Result<(), Error> {
        if let Some(core) = &mut self.core {
            self.roster.await_closers();
            self.roster.detach_closed(core);
        }
        self.roster.destroy_departed();
        // The device may give a closed target's number to the new QP, before the poller has let go.
        ensure_match(
            self.core.is_some() || !self.roster.seats.has_targets(),
            "a connector cannot add a QP beside a DC target or an XRC receive queue: create it on \
             the completion queue itself",
        )
    }

    /// Has the poller take in a new member now, if this is the poller.
    pub(super) fn admit(&mut self) {
        if let Some(core) = &mut self.core {
            self.roster.read_mail(core);
            self.roster.plan(core);
        }
    }
}
