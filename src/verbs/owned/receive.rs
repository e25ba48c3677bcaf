//! Receive queues that take buffers. They have no `rearm`, which would post a buffer that has come back.

use core::fmt;
use core::ops::Deref;
use std::sync::Arc;

use super::leftovers::{Lease, Tickets};
use super::pool::{Buffer, Refused};
use super::ticket::lend_to_receive;
use crate::queue::rq::{self, ReceiveBatch};
use crate::queue::srq::{self, SharedReceiveBatch};
use crate::verbs::{Device, Error, ReceiveQueue, SharedOptions, SharedReceiveQueue};

/// The [`ReceiveQueue`] of an [`OwnedQueuePair`](super::OwnedQueuePair).
pub struct OwnedReceiveQueue {
    pub(super) queue: ReceiveQueue,
    pub(super) _lease: Arc<Lease>,
}

/// A [`SharedReceiveQueue`] for [`OwnedQueuePair`](super::OwnedQueuePair)s.
///
/// The buffers that it still has go back to their pools once it and its QPs have been dropped, and
/// their completion queues dropped, or reaped and then [freed](super::OwnedConnector::free_closed) by
/// any connector that they have.
pub struct OwnedSharedReceiveQueue {
    pub(super) queue: SharedReceiveQueue,
    pub(super) lease: Arc<Lease>,
}

impl Device {
    /// As [`shared_receive_queue`](Self::shared_receive_queue), for QPs that take [`Buffer`]s.
    pub fn owned_shared_receive_queue(
        &self,
        options: &SharedOptions,
    ) -> Result<OwnedSharedReceiveQueue, Error> {
        let queue = self.shared_receive_queue(options)?;
        // SAFETY: its handle, QPs and completion queues keep these parts, and the handle is wrapped.
        let lease = Arc::new(Lease::new(unsafe {
            Tickets::new(queue.ledger, &queue.parts)
        }));
        Ok(OwnedSharedReceiveQueue { queue, lease })
    }
}

impl OwnedSharedReceiveQueue {
    /// See [`SharedReceiveQueue::set_limit`].
    pub fn set_limit(&self, receives: u32) -> Result<(), Error> {
        self.queue.set_limit(receives)
    }

    /// The number by which an [`Event`](crate::verbs::Event) names it.
    pub fn id(&self) -> u32 {
        self.queue.id()
    }
}

/// The two kinds of queue have the same calls and no trait in common.
macro_rules! takes_buffers {
    ($queue:ident, $core:ty, $batch:ident, $core_batch:ident) => {
        impl $queue {
            /// Starts a run of receives that the NIC will be told of together.
            #[inline(always)]
            pub fn batch(&mut self) -> $batch<'_> {
                $batch(self.queue.batch())
            }
        }

        impl Deref for $queue {
            type Target = $core;

            fn deref(&self) -> &Self::Target {
                &self.queue
            }
        }

        impl fmt::Debug for $queue {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.queue.fmt(f)
            }
        }

        /// A run of receives that the NIC is told of together, at [`ring`](Self::ring) or on drop.
        /// Forgetting it may leak their buffers.
        #[derive(Debug)]
        #[must_use = "a batch does nothing until receives are pushed and it is rung"]
        pub struct $batch<'q>($core_batch<'q, 'static>);

        impl $batch<'_> {
            /// Adds a receive into the whole capacity of `buffer`, whose outcome will carry `id`.
            #[inline(always)]
            pub fn push(&mut self, buffer: Buffer, id: u64) -> Result<(), Refused> {
                lend_to_receive(
                    buffer,
                    id,
                    #[inline(always)]
                    |whole, ticket| self.0.push(whole, ticket),
                )
            }

            /// Tells the NIC about the batch, with one store to memory.
            #[inline(always)]
            pub fn ring(self) {}
        }
    };
}

takes_buffers!(
    OwnedReceiveQueue,
    rq::ReceiveQueue<'static>,
    OwnedReceiveBatch,
    ReceiveBatch
);
takes_buffers!(
    OwnedSharedReceiveQueue,
    srq::SharedReceiveQueue<'static>,
    OwnedSharedReceiveBatch,
    SharedReceiveBatch
);
