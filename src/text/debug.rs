//! The `Debug` forms of handles, which show their state and not their pointers.

use core::fmt;

use crate::mlx5::wqe::{self, Data, av};
use crate::queue::cq::completion::Completion;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::rq::ReceiveQueue;
use crate::queue::send::batch::Batch;
use crate::queue::send::destination::Destination;
use crate::queue::send::queue::SendQueue;
use crate::queue::srq::SharedReceiveQueue;
use crate::region::local::Slice;
use crate::region::remote::RemoteAddress;

impl fmt::Debug for ReceiveQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReceiveQueue")
            .field("qp_number", &self.qp_number())
            .field("depth", &self.depth())
            .field("outstanding", &self.outstanding())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for SharedReceiveQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue")
            .field("depth", &self.depth())
            .field("outstanding", &self.outstanding())
            .finish_non_exhaustive()
    }
}

impl<T, D> fmt::Debug for SendQueue<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendQueue")
            .field("qp_number", &self.qp_number())
            .field("depth", &self.depth())
            .field("outstanding", &self.outstanding())
            .finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Batch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("requests", &self.head.position.requests_since(self.start))
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let qp_number = av::dqp_dct(self.segments[0].words());
        write!(f, "Destination(QP {qp_number:#x})")
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("qp_number", &self.qp_number())
            .field("operation", &self.operation())
            .field("bytes", &self.bytes())
            .field("immediate", &self.immediate())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for CompletionQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("entries", &self.reader.ring.len)
            .field("reserved", &self.reserved)
            .field("send_queues", &self.senders.len())
            .field("receive_queues", &self.receivers.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Slice<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Data { addr, lkey, .. } = Data::decode(self.segment.words());
        write!(f, "Slice({} bytes at {addr:#x}, key {lkey:#x})", self.len())
    }
}

impl fmt::Debug for RemoteAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (address, key) = wqe::decode_remote_address(self.segment.words());
        write!(f, "RemoteAddress({address:#x}, key {key:#x})")
    }
}
