//! Creating QPs that take buffers.

use core::borrow::Borrow;
use std::sync::Arc;

use super::handles::OwnedSite;
use super::leftovers::{Lease, Tickets, Yard};
use super::{AsOwnedSrq, OwnedCqHandle, OwnedQueuePair, OwnedReceiveQueue};
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::Transport;
use crate::verbs::error::ensure_match;
use crate::verbs::{Error, QueuePairBuilder};

/// The last step of creating an [`OwnedQueuePair`], from [`QueuePairBuilder::owned`].
#[must_use = "a builder does nothing until `create` is called"]
pub struct OwnedBuilder<'q, T, D = Doorbell> {
    builder: QueuePairBuilder<'q, T, D>,
    /// That of the receive completion queue, if it is another one.
    receive_yard: Option<&'q Arc<Yard>>,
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
    pub fn receive_cq(mut self, cq: &'q mut impl OwnedCqHandle) -> Self {
        let OwnedSite(site, yard) = cq.owned_site();
        (self.builder.receive_cq, self.receive_yard) = (Some(site), Some(yard));
        self
    }

    fn receive_yard(&self, own: &Arc<Yard>) -> Result<Arc<Yard>, Error> {
        ensure_match(
            self.builder.receive_cq.is_some() == self.receive_yard.is_some(),
            "an owned QP needs an owned completion queue for its receives: call `receive_cq` after \
             `owned`",
        )?;
        Ok(self.receive_yard.unwrap_or(own).clone())
    }

    /// See [`QueuePairBuilder::create`].
    pub fn create(
        self,
        cq: &mut impl OwnedCqHandle,
    ) -> Result<(OwnedQueuePair<T, D>, OwnedReceiveQueue), Error> {
        let OwnedSite(mut site, yard) = cq.owned_site();
        let receive_yard = self.receive_yard(yard)?;
        let (qp, queue) = self.builder.create(&mut site)?;
        // SAFETY: this is the ledger's storage, and the queue's handle is wrapped below.
        let tickets = unsafe { Tickets::new(queue.ledger, &qp.parts.receive_storage) };
        let _lease = Arc::new(Lease::on(tickets, &receive_yard));
        let qp = OwnedQueuePair::new(qp, yard, Some(_lease.clone()));
        Ok((qp, OwnedReceiveQueue { queue, _lease }))
    }

    /// See [`QueuePairBuilder::create_on`].
    pub fn create_on(
        self,
        shared: &impl AsOwnedSrq,
        cq: &mut impl OwnedCqHandle,
    ) -> Result<OwnedQueuePair<T, D>, Error> {
        let (OwnedSite(mut site, yard), shared) = (cq.owned_site(), shared.handle());
        let receive_yard = self.receive_yard(yard)?;
        let qp = self.builder.create_on(&shared.handle, &mut site)?;
        // Both completion queues keep the QP, and so the shared queue, until they let go of it.
        shared.lease.completes_on(yard);
        shared.lease.completes_on(&receive_yard);
        Ok(OwnedQueuePair::new(qp, yard, Some(shared.lease)))
    }

    /// See [`QueuePairBuilder::create_sender`].
    pub fn create_sender(self, cq: &mut impl OwnedCqHandle) -> Result<OwnedQueuePair<T, D>, Error> {
        let OwnedSite(mut site, yard) = cq.owned_site();
        let qp = self.builder.create_sender(&mut site)?;
        Ok(OwnedQueuePair::new(qp, yard, None))
    }
}
