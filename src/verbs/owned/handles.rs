//! What set-up calls take in place of an owned queue. None gives a caller the queue inside.

use core::borrow::Borrow;
use std::sync::Arc;

use super::leftovers::{Lease, Yard};
use super::{OwnedCompletionQueue, OwnedQueuePair, OwnedSharedReceiveQueue};
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::Transport;
use crate::verbs::connector::Site;
use crate::verbs::{Connector, CqHandle, QueuePair, SrqHandle};

/// A [`Connector`] for an [`OwnedCompletionQueue`]: it creates that queue's QPs on other threads.
#[derive(Clone)]
pub struct OwnedConnector {
    connector: Connector,
    yard: Arc<Yard>,
}

/// An [`SrqHandle`] for an [`OwnedSharedReceiveQueue`]: other threads create QPs on that with it.
#[derive(Clone)]
pub struct OwnedSrqHandle {
    pub(super) handle: SrqHandle,
    pub(super) lease: Arc<Lease>,
}

impl OwnedCompletionQueue {
    /// See [`CompletionQueue::connector`](crate::verbs::CompletionQueue::connector).
    pub fn connector(&mut self) -> OwnedConnector {
        OwnedConnector {
            connector: self.queue.connector(),
            yard: self.yard.clone(),
        }
    }
}

impl OwnedConnector {
    /// See [`Connector::free_closed`]. Dropping any clone does it too.
    pub fn free_closed(&self) {
        self.connector.free_closed();
        self.yard.sweep();
    }

    /// Completions that QPs created from now on can reserve.
    pub fn unreserved(&self) -> u32 {
        self.connector.unreserved()
    }
}

impl Drop for OwnedConnector {
    fn drop(&mut self) {
        self.free_closed();
    }
}

impl core::fmt::Debug for OwnedConnector {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.connector.fmt(f)
    }
}

impl OwnedSharedReceiveQueue {
    /// Lets other threads create QPs on this queue.
    pub fn handle(&self) -> OwnedSrqHandle {
        OwnedSrqHandle {
            handle: self.queue.handle(),
            lease: self.lease.clone(),
        }
    }
}

impl core::fmt::Debug for OwnedSrqHandle {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        self.handle.fmt(f)
    }
}

/// What a new owned QP can complete on: an [`OwnedCompletionQueue`] or an [`OwnedConnector`].
pub trait OwnedCqHandle {
    #[doc(hidden)]
    fn owned_site(&mut self) -> OwnedSite<'_>;
}

/// Other crates can neither name it nor look inside.
pub struct OwnedSite<'q>(pub(super) Site<'q>, pub(super) &'q Arc<Yard>);

impl OwnedCqHandle for OwnedCompletionQueue {
    fn owned_site(&mut self) -> OwnedSite<'_> {
        OwnedSite(self.queue.site(), &self.yard)
    }
}

impl OwnedCqHandle for OwnedConnector {
    fn owned_site(&mut self) -> OwnedSite<'_> {
        // The create would free the closed QPs, but not what has waited for them.
        self.free_closed();
        OwnedSite(self.connector.site(), &self.yard)
    }
}

/// What a new owned QP can take receives from: an [`OwnedSharedReceiveQueue`] or its handle.
pub trait AsOwnedSrq {
    /// A handle that may go to another thread.
    fn handle(&self) -> OwnedSrqHandle;
}

impl AsOwnedSrq for OwnedSharedReceiveQueue {
    fn handle(&self) -> OwnedSrqHandle {
        Self::handle(self)
    }
}

impl AsOwnedSrq for OwnedSrqHandle {
    fn handle(&self) -> OwnedSrqHandle {
        self.clone()
    }
}

/// What a [`Handshake`](crate::verbs::Handshake) or rdma_cm connects: a [`QueuePair`], an
/// [`OwnedQueuePair`], or a box or a reference of one.
pub trait QpHandle<T: Transport, D: Borrow<Doorbell>> {
    #[doc(hidden)]
    fn queue_pair(&mut self, _: Inside) -> &mut QueuePair<T, D>;
}

/// Shows that a call comes from this module's parent, which posts nothing. Other crates cannot make one.
pub struct Inside(pub(in crate::verbs) ());

impl<T: Transport, D: Borrow<Doorbell>> QpHandle<T, D> for QueuePair<T, D> {
    fn queue_pair(&mut self, _: Inside) -> &mut Self {
        self
    }
}

impl<T: Transport, D: Borrow<Doorbell>> QpHandle<T, D> for OwnedQueuePair<T, D> {
    fn queue_pair(&mut self, _: Inside) -> &mut QueuePair<T, D> {
        &mut self.qp
    }
}

impl<T: Transport, D: Borrow<Doorbell>, Q: QpHandle<T, D>> QpHandle<T, D> for &mut Q {
    fn queue_pair(&mut self, inside: Inside) -> &mut QueuePair<T, D> {
        (**self).queue_pair(inside)
    }
}

impl<T: Transport, D: Borrow<Doorbell>, Q: QpHandle<T, D>> QpHandle<T, D> for std::boxed::Box<Q> {
    fn queue_pair(&mut self, inside: Inside) -> &mut QueuePair<T, D> {
        (**self).queue_pair(inside)
    }
}
