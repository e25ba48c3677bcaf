//! An SRD QP's two halves, and its end.

use core::fmt;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Release;
use std::boxed::Box;
use std::io::{Read, Write};
use std::sync::{Arc, OnceLock};
use std::vec::Vec;

use super::completion::CqParts;
use super::owned::Tickets;
use super::relay::SoftRings;
use super::{Address, Batch, Destination, Device, ReceiveBatch};
use crate::verbs::error::ensure_match;
use crate::verbs::handle::{Handle, Lines, locked};
use crate::verbs::stream::{receive, send};
use crate::verbs::{Error, sys};

/// What a QP shares with its completion queues, which may outlive it.
pub(super) struct Books {
    pub sends: Lines,
    pub receives: Lines,
    /// The QP has been destroyed, and nothing can post to it.
    pub closed: AtomicBool,
    /// An owned QP has them.
    pub tickets: OnceLock<Tickets>,
}

impl Drop for Books {
    fn drop(&mut self) {
        if let Some(tickets) = self.tickets.take().filter(|_| *self.closed.get_mut()) {
            // SAFETY: the QP has been destroyed, and each poller held these books.
            unsafe { tickets.release() };
        }
    }
}

/// Fields drop in order: each before what it depends on.
pub(super) struct QpParts {
    pub handle: Handle<sys::ibv_qp>,
    pub _soft: Option<Box<SoftRings>>,
    pub books: Arc<Books>,
    /// That of its sends, and that of its receives.
    pub cqs: [Arc<CqParts>; 2],
}

impl QpParts {
    fn device(&self) -> &Device {
        &self.cqs[0].device
    }

    /// With no QP to spare, the flushes must come while libefa still knows this one.
    fn flush(&self) {
        let mut change = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_ERR,
            ..Default::default()
        };
        let (api, mask) = (self.device().0.verbs.0.api, sys::IBV_QP_STATE as i32);
        // SAFETY: the QP is live. This fails only if the QP or the device has failed already.
        unsafe { api.ibv_modify_qp(self.handle.raw(), &mut change, mask) };
    }

    /// Idle QPs on the same completion queues, the last of which is on the same sub-CQ. An old libefa
    /// reads no sub-CQ that has no QP, so the flushes of a destroyed QP would wait for its successor.
    fn stand_ins(&self) -> Vec<Handle<sys::ibv_qp>> {
        let (device, mut made) = (self.device(), Vec::new());
        let builder = device.queue_pair().send_depth(1).receive_depth(1);
        // SAFETY: the QP is live, and this field never changes.
        let sub_cq = |qp: &Handle<sys::ibv_qp>| unsafe { (*qp.raw()).qp_num } % device.sub_cqs();
        while (made.last()).is_none_or(|last| sub_cq(last) != sub_cq(&self.handle)) {
            let cqs = self.cqs.each_ref().map(|it| it.handle.raw());
            let Ok((qp, _)) = builder.create_verbs_qp(cqs) else {
                self.flush();
                break;
            };
            made.push(qp);
        }
        made
    }
}

impl Drop for QpParts {
    fn drop(&mut self) {
        let device = self.device().clone();
        let _numbers = locked(&device.0.verbs.0.srd_numbers);
        // libefa throws away a dead QP's entries, or before rdma-core 63 takes them for its successor's.
        let empty_libefa = || {
            let relayed = self.cqs.iter().filter(|_| device.0.rings.is_none());
            relayed.for_each(|cq| cq.fetch_all());
        };
        let is_old = device.0.rings.is_none() && device.0.library.get_max_sq_depth.is_none();
        let _stand_ins = is_old.then(|| self.stand_ins());
        empty_libefa();
        if self.handle.destroy().is_ok() || device.0.verbs.0.is_gone() {
            empty_libefa();
            self.books.closed.store(true, Release);
        }
        self.handle.disown();
    }
}

/// The sending half of an SRD QP, which reaches any number of peers. It is ready once created.
///
/// The QP is destroyed when this and its [`ReceiveQueue`] have both been dropped. Then
/// [`reap`](super::CompletionQueue::reap) ends the requests that were left.
#[doc(alias("ibv_qp", "srd"))]
pub struct QueuePair {
    pub(crate) core: crate::efa::SendQueue<'static>,
    pub(super) address: Address,
    pub(super) parts: Arc<QpParts>,
}

impl QueuePair {
    /// Starts a run of requests that share doorbells. They may run in any order.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_> {
        self.core.batch()
    }

    /// What a peer gives to [`Device::destination`].
    pub fn address(&self) -> Address {
        self.address
    }

    /// Exchanges addresses over `stream` with a peer that does the same, and returns its destination.
    /// On return the peer has one for this QP too, so it is safe to READ and WRITE.
    pub fn connect_over(&self, stream: &mut (impl Read + Write)) -> Result<Destination, Error> {
        let peer = (self.parts.device()).destination(&self.address.exchange(stream)?);
        let answer = send(stream, &[peer.is_ok().into()]).and_then(|()| receive(stream));
        let peer = peer?;
        let refused = "the peer could not make a destination for this QP: see its own error";
        ensure_match(answer? == [1], refused).map(|()| peer)
    }

    /// Its number.
    pub fn qp_number(&self) -> u32 {
        self.core.qp_number()
    }

    /// The most requests outstanding at once.
    pub fn depth(&self) -> u32 {
        self.core.depth()
    }

    /// Requests that have been pushed and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        self.core.outstanding()
    }

    /// The most inline bytes in one request.
    pub fn max_inline(&self) -> u32 {
        self.core.max_inline()
    }

    /// The verbs object, for calls that ringbell does not wrap. Do not post to it or reset it.
    pub fn as_raw(&self) -> *mut sys::ibv_qp {
        self.parts.handle.raw()
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}

/// The receiving half of an SRD QP. It can move to another thread than the sending half.
pub struct ReceiveQueue {
    pub(crate) core: crate::efa::ReceiveQueue<'static>,
    pub(super) _parts: Arc<QpParts>,
}

impl ReceiveQueue {
    /// Starts a run of receives that will share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_> {
        self.core.batch()
    }

    /// The most receives outstanding at once.
    pub fn depth(&self) -> u32 {
        self.core.depth()
    }

    /// Receives that have been pushed and not yet retired by a poll.
    pub fn outstanding(&self) -> u32 {
        self.core.outstanding()
    }
}

impl fmt::Debug for ReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}

static_assertions::assert_impl_all!(QueuePair: Send);
static_assertions::assert_impl_all!(ReceiveQueue: Send);
static_assertions::assert_impl_all!(super::CompletionQueue: Send);
static_assertions::assert_impl_all!(Destination: Send, Sync);
