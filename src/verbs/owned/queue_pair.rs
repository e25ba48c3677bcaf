//! A QP whose requests take buffers.

use core::borrow::Borrow;
use core::fmt;
use core::ops::Deref;
use core::time::Duration;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use super::OwnedReceiveQueue;
use super::backlog::Backlog;
use super::batch::{Lender, OwnedBatch};
use super::leftovers::{Lease, Records, Tickets, Yard};
use crate::queue::doorbell::Doorbell;
use crate::queue::send::credits::Signalling;
use crate::queue::transport::{Connected, RC, Transport};
use crate::verbs::{Address, Error, Path, QueuePair};

/// A [`QueuePair`] whose requests take [`Buffer`](super::Buffer)s, besides slices and inline data. It
/// has the getters of that.
///
/// Dropping it stops its work at once. Its buffers then come back in
/// [`reap`](super::OwnedCompletionQueue::reap), or if the completion queue is dropped, to their pools.
pub struct OwnedQueuePair<T: Transport = RC, D: Borrow<Doorbell> = Doorbell> {
    /// Never lent to a caller mutably, since its own requests could post a ticket. It drops before the leases.
    pub(super) qp: QueuePair<T, D>,
    lender: Lender,
    _records: Lease,
    _sends: Lease,
    _receives: Option<Arc<Lease>>,
}

impl<T: Transport, D: Borrow<Doorbell>> OwnedQueuePair<T, D> {
    /// `qp` is new, and its sends complete on the queue of `yard`.
    pub(super) fn new(qp: QueuePair<T, D>, yard: &Arc<Yard>, receives: Option<Arc<Lease>>) -> Self {
        let (backlog, place) = Backlog::new(qp.depth());
        // SAFETY: this is the ledger's storage, and only a lender posts.
        let tickets = unsafe { Tickets::new(qp.poster.encoder.ledger, &qp.parts.send_storage) };
        Self {
            qp,
            lender: Lender::new(place),
            _records: Lease::on(Records(backlog), yard),
            _sends: Lease::on(tickets, yard),
            _receives: receives,
        }
    }

    /// Starts a run of requests that will share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> OwnedBatch<'_, T> {
        OwnedBatch::new(self.qp.batch(), &mut self.lender)
    }

    /// Says whether every request has been retired, and if not makes sure that they will be: see
    /// [`SendQueue::drain`](crate::SendQueue::drain). That frees the buffers of unsignalled ones.
    pub fn drain(&mut self) -> bool {
        // The core's own no-op is never reported, so it would free none.
        self.qp.outstanding() == 0 || self.batch().end_wait() && self.qp.drain()
    }

    /// Chooses which requests are signalled without being asked, from the next one on.
    pub fn set_signalling(&mut self, signalling: Signalling) {
        self.qp.set_signalling(signalling);
    }

    /// See [`QueuePair::reset`]. Polls give back each buffer of the old connection.
    pub fn reset(&mut self, receives: Option<&mut OwnedReceiveQueue>) -> Result<bool, Error> {
        let is_resetting = self.qp.resetting_since.is_some();
        if is_resetting || self.qp.outstanding() != 0 {
            // As in `drain`, on a QP that may be refusing requests.
            let was_ready = self.qp.poster.ready;
            self.qp.core.set_ready(true);
            let had_room = self.batch().end_wait();
            self.qp.core.set_ready(was_ready);
            if is_resetting && !had_room {
                return Ok(false);
            }
        }
        self.qp.reset(receives.map(|own| &mut own.queue))
    }

    /// See [`QueuePair::refresh`].
    pub fn refresh(&mut self) -> Result<bool, Error> {
        self.qp.refresh()
    }
}

impl<T: Connected, D: Borrow<Doorbell>> OwnedQueuePair<T, D> {
    /// See [`QueuePair::connect`].
    pub fn connect(&mut self, peer: &Address) -> Result<(), Error> {
        self.qp.connect(peer)
    }

    /// See [`QueuePair::connect_with`].
    pub fn connect_with(&mut self, peer: &Address, path: &Path) -> Result<(), Error> {
        self.qp.connect_with(peer, path)
    }

    /// See [`QueuePair::connect_over`].
    pub fn connect_over(&mut self, stream: &mut (impl Read + Write)) -> Result<(), Error> {
        self.qp.connect_over(stream)
    }

    /// See [`QueuePair::connect_over_with`].
    pub fn connect_over_with(
        &mut self,
        stream: &mut (impl Read + Write),
        path: &Path,
    ) -> Result<(), Error> {
        self.qp.connect_over_with(stream, path)
    }

    /// See [`QueuePair::connect_within`].
    pub fn connect_within(
        &mut self,
        stream: &mut (impl Read + Write + AsFd),
        path: &Path,
        timeout: Duration,
    ) -> Result<(), Error> {
        self.qp.connect_within(stream, path, timeout)
    }
}

impl<T: Transport, D: Borrow<Doorbell>> Deref for OwnedQueuePair<T, D> {
    type Target = QueuePair<T, D>;

    fn deref(&self) -> &Self::Target {
        &self.qp
    }
}

impl<T: Transport, D: Borrow<Doorbell>> fmt::Debug for OwnedQueuePair<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.qp.fmt(f)
    }
}
