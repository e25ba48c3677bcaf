//! Creating QPs that take buffers.

use core::borrow::Borrow;
use std::sync::Arc;

use super::leftovers::{Lease, Tickets, Yard};
use super::{OwnedCompletionQueue, OwnedQueuePair, OwnedReceiveQueue, OwnedSharedReceiveQueue};
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::Transport;
use crate::verbs::error::ensure_match;
use crate::verbs::{Error, QueuePairBuilder};

/// The last step of creating an [`OwnedQueuePair`], from [`QueuePairBuilder::owned`].
#[must_use = "a builder does nothing until `create` is called"]
pub struct OwnedBuilder<'q, T, D = Doorbell> {
    builder: QueuePairBuilder<'q, T, D>,
    /// That of the receive completion queue, if it is another one.
    receive_yard: Option<Arc<Yard>>,
}

impl<'q, T: Transport, D: Borrow<Doorbell>> QueuePairBuilder<'q, T, D> {
    /// Makes it a QP whose requests take [`Buffer`](super::Buffer)s. Call it after the settings.
    pub fn owned(self) -> OwnedBuilder<'q, T, D> {
        OwnedBuilder {
            builder: self,
            receive_yard: None,
        }
    }
}

impl<'q, T: Transport, D: Borrow<Doorbell>> OwnedBuilder<'q, T, D> {
    /// Completes receives on `cq`, apart from sends.
    pub fn receive_cq(self, cq: &'q mut OwnedCompletionQueue) -> Self {
        Self {
            receive_yard: Some(cq.yard.clone()),
            builder: self.builder.receive_cq(&mut cq.queue),
        }
    }

    fn receive_yard(&self, own: &Arc<Yard>) -> Result<Arc<Yard>, Error> {
        ensure_match(
            self.builder.receive_cq.is_some() == self.receive_yard.is_some(),
            "an owned QP needs an owned completion queue for its receives: call `receive_cq` after \
             `owned`",
        )?;
        Ok(self.receive_yard.as_ref().unwrap_or(own).clone())
    }

    /// See [`QueuePairBuilder::create`].
    pub fn create(
        self,
        cq: &mut OwnedCompletionQueue,
    ) -> Result<(OwnedQueuePair<T, D>, OwnedReceiveQueue), Error> {
        let yard = self.receive_yard(&cq.yard)?;
        let (qp, queue) = self.builder.create(&mut cq.queue)?;
        // SAFETY: this is the ledger's storage, and the queue's handle is wrapped below.
        let tickets = unsafe { Tickets::new(queue.ledger, &qp.parts.receive_storage) };
        let lease = Arc::new(Lease::on(tickets, &yard));
        let qp = OwnedQueuePair::new(qp, &cq.yard, Some(lease.clone()));
        Ok((
            qp,
            OwnedReceiveQueue {
                queue,
                _lease: lease,
            },
        ))
    }

    /// See [`QueuePairBuilder::create_on`].
    pub fn create_on(
        self,
        shared: &OwnedSharedReceiveQueue,
        cq: &mut OwnedCompletionQueue,
    ) -> Result<OwnedQueuePair<T, D>, Error> {
        let yard = self.receive_yard(&cq.yard)?;
        let qp = self.builder.create_on(&shared.queue, &mut cq.queue)?;
        shared.lease.completes_on(&yard);
        let lease = Some(shared.lease.clone());
        Ok(OwnedQueuePair::new(qp, &cq.yard, lease))
    }

    /// See [`QueuePairBuilder::create_sender`].
    pub fn create_sender(
        self,
        cq: &mut OwnedCompletionQueue,
    ) -> Result<OwnedQueuePair<T, D>, Error> {
        let qp = self.builder.create_sender(&mut cq.queue)?;
        Ok(OwnedQueuePair::new(qp, &cq.yard, None))
    }
}
