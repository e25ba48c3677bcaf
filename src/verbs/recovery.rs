//! Starting a QP afresh, so that it can be connected again.

use core::borrow::Borrow;
use core::hash::BuildHasher;
use core::sync::atomic::Ordering::Acquire;
use core::sync::atomic::fence;
use core::time::Duration;
use std::hash::RandomState;
use std::sync::Arc;
use std::time::Instant;

use super::error::ensure_match;
use super::handle::locked;
use super::plain::PlainQp;
use super::{Error, LinkLayer, QpState, QueuePair, ReceiveQueue};
use crate::mlx5::MASK_24;
use crate::queue::doorbell::Doorbell;
use crate::queue::ledger::Position;
use crate::queue::transport::Transport;

/// A first packet sequence number that late packets of an earlier connection are unlikely to have.
pub(super) fn random_psn() -> u32 {
    RandomState::new().hash_one(()) as u32 & MASK_24
}

impl<T: Transport, D: Borrow<Doorbell>> QueuePair<T, D> {
    /// Ends the connection, failed or not, and says whether the QP is now as it was when created.
    /// It keeps its number, its queues and its reservations.
    ///
    /// The first call fails the QP, which flushes its requests. It is reset only once a poll has
    /// given each its outcome, so call this in a loop with the poll, or while another thread polls.
    /// Post nothing meanwhile. Then post receives, and connect: the QP has a new
    /// [`address`](Self::address), and the peer must start afresh too.
    ///
    /// `receives` is the QP's own receive queue, unless it has none or that has been dropped. If that
    /// has a completion queue of its own, poll both. A send ring that [`Manual`](crate::Signalling::Manual)
    /// signalling has let fill without a signal never drains, so drop such a QP instead.
    ///
    /// ```no_run
    /// # use ringbell::verbs::{CompletionQueue, Error, QueuePair, ReceiveQueue};
    /// # fn repair(qp: &mut QueuePair, receives: &mut ReceiveQueue, cq: &mut CompletionQueue,
    /// #           stream: &mut std::net::TcpStream) -> Result<(), Error> {
    /// while !qp.reset(Some(receives))? {
    ///     cq.poll(16, |outcome| println!("{outcome:?}"));
    /// }
    /// qp.connect_over(stream)
    /// # }
    /// ```
    #[doc(alias("IBV_QPS_RESET", "reconnect"))]
    pub fn reset(&mut self, mut receives: Option<&mut ReceiveQueue>) -> Result<bool, Error> {
        /// A provider that has flushed no receive by now never will.
        const PATIENCE: Duration = Duration::from_millis(100);
        self.parts.device.require_reset()?;
        ensure_match(
            match (&receives, &self.receives) {
                (Some(given), _) => Arc::ptr_eq(&given.parts, &self.parts),
                (None, own) => own.as_ref().is_none_or(|(_, it)| it.strong_count() == 0),
            },
            "a QP is reset together with its own receive queue: pass that, and no other",
        )?;
        // To see the last post of a handle that another thread has dropped.
        fence(Acquire);
        if self.resetting_since.is_none() {
            self.core.batch().ring();
            if self.parts.shared.is_some() {
                (self.parts).return_shared_receives(&locked(&self.parts.resets));
            }
            let state = self.state()?;
            // The others have nothing to flush.
            if state != QpState::Reset && (state != QpState::Init || self.receives.is_some()) {
                self.parts.fail()?;
            }
            self.resetting_since = Some(Instant::now());
        }
        // Unsignalled requests may have succeeded, and only a later one's flush shows that.
        self.core.set_ready(true);
        let has_drained = self.core.drain();
        self.core.set_ready(false);
        let own = self.receives.as_ref().map(|(ledger, _)| ledger.0);
        if !has_drained || own.is_some_and(|it| it.retired().index() != it.published().index()) {
            if let Some(plain) = &self.parts.plain
                && let Some(since) = self
                    .resetting_since
                    .as_mut()
                    .filter(|it| it.elapsed() > PATIENCE)
            {
                plain.flush_receives();
                *since = Instant::now();
            }
            return Ok(false);
        }

        self.parts.stop()?;
        self.parts.plain.iter().for_each(PlainQp::unlist);
        self.core.poster.restart();
        match &mut receives {
            Some(queue) => queue.core.restart(),
            None => own
                .into_iter()
                .for_each(|it| it.restart(Position::first(0))),
        }
        if let Some(plain) = &self.parts.plain {
            plain.start(
                &mut self.core.poster,
                own,
                receives.map(|queue| &mut queue.core),
            );
        }
        (self.resetting_since, self.address.first_psn) = (None, random_psn());
        // A new subnet manager may have renumbered the port, and so have ended the old connection.
        if self.address.link_layer == LinkLayer::InfiniBand {
            let port = self.parts.device.0.current_port();
            (self.address.lid, self.address.gid) = (port.lid, port.gid);
        }
        self.start().map(|()| true)
    }
}
