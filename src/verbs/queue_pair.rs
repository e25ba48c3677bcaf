//! QPs: posting to them, and closing them.

use core::borrow::Borrow;
use core::fmt;
use core::ops::Deref;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use super::completion::CqParts;
use super::error::status;
use super::handle::{Handle, Lines, locked};
use super::plain::PlainQp;
use super::receive::{SharedLedger, SrqParts};
use super::registers::Register;
use super::roster::Closer;
use super::window::Binder;
use super::{Address, Device, DoorbellKind, Error, Path, sys};
use crate::arch::simd::Simd;
use crate::queue::doorbell::Doorbell;
use crate::queue::send::batch::Batch;
use crate::queue::send::credits::Signalling;
use crate::queue::send::queue::SendQueue;
use crate::queue::transport::{RC, Transport};

/// The state of a QP, as `ibv_qp_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpState {
    /// RESET: it does nothing.
    Reset,
    /// INIT: it takes receives, and is not connected.
    Init,
    /// RTR: it receives, and cannot send yet.
    ReadyToReceive,
    /// RTS: it sends and receives.
    ReadyToSend,
    /// SQD: it takes requests, and holds them back.
    SendQueueDrained,
    /// SQE: an unreliable QP's send has failed. It flushes its sends, and still receives.
    SendQueueError,
    /// ERR: it has failed, and flushes every request.
    Error,
}

impl QpState {
    fn of(state: sys::ibv_qp_state) -> Self {
        match state {
            sys::IBV_QPS_RESET => Self::Reset,
            sys::IBV_QPS_INIT => Self::Init,
            sys::IBV_QPS_RTR => Self::ReadyToReceive,
            sys::IBV_QPS_RTS => Self::ReadyToSend,
            sys::IBV_QPS_SQD => Self::SendQueueDrained,
            sys::IBV_QPS_SQE => Self::SendQueueError,
            _ => Self::Error,
        }
    }
}

/// All that must outlive a QP's handles and its place in its completion queues. Fields drop in
/// order: the QP before what it depends on.
pub(super) struct QpParts {
    pub plain: Option<PlainQp>,
    pub handle: Handle<sys::ibv_qp>,
    pub number: u32,
    /// Counts its moves to RESET, so that a connection fails it only while it is that one's.
    pub resets: Arc<Mutex<u64>>,
    pub send_storage: Arc<Lines>,
    pub receive_storage: Arc<Lines>,
    pub binder: Binder,
    pub shared: Option<Arc<SrqParts>>,
    pub _register: Option<Register>,
    pub _counted: Arc<()>,
    pub _cqs: [Arc<CqParts>; 2],
    pub device: Device,
}

impl QpParts {
    /// Moves the QP to `state`, setting the attributes in `mask` too.
    pub fn modify(
        &self,
        call: &'static str,
        state: sys::ibv_qp_state,
        attributes: sys::ibv_qp_attr,
        mask: u32,
    ) -> Result<(), Error> {
        if state == sys::IBV_QPS_RESET {
            *locked(&self.resets) += 1;
        }
        modify(&self.device, &self.handle, call, state, attributes, mask)
    }

    /// Moves the QP to the error state, in which it flushes its requests.
    pub fn fail(&self) -> Result<(), Error> {
        let (call, state) = ("ibv_modify_qp to ERR", sys::IBV_QPS_ERR);
        self.modify(call, state, Default::default(), 0)
    }

    /// Moves the QP to RESET, after which the NIC touches none of its memory.
    pub fn stop(&self) -> Result<(), Error> {
        let (call, state) = ("ibv_modify_qp to RESET", sys::IBV_QPS_RESET);
        let reset = || self.modify(call, state, Default::default(), 0);
        (self.plain.as_ref()).map_or_else(reset, |plain| plain.stop(reset))
    }

    /// Fails the QP, and waits until it has completed each receive that it took from its SRQ.
    /// `resets` is held, so that its owner and its connection never both wait for the one event.
    pub fn return_shared_receives(&self, _resets: &std::sync::MutexGuard<'_, u64>) {
        // It has taken none yet, or raised its event when it failed.
        if let Ok(QpState::Reset | QpState::Init | QpState::Error) = self.state() {
            return;
        }
        (self.device.0).await_last_wqe(self.number, || self.fail().is_ok());
    }

    fn state(&self) -> Result<QpState, Error> {
        query(&self.device, &self.handle).map(|(attributes, _)| QpState::of(attributes.qp_state))
    }
}

impl Drop for QpParts {
    fn drop(&mut self) {
        self.device.0.keep_events();
    }
}

pub(super) fn modify(
    device: &Device,
    qp: &Handle<sys::ibv_qp>,
    call: &'static str,
    state: sys::ibv_qp_state,
    mut attributes: sys::ibv_qp_attr,
    mask: u32,
) -> Result<(), Error> {
    attributes.qp_state = state;
    let mask = (mask | sys::IBV_QP_STATE) as i32;
    // SAFETY: the QP is live. Only its one owner modifies it, but for a move to ERR, which providers
    // allow from any thread.
    status(call, unsafe {
        device.0.api.ibv_modify_qp(qp.raw(), &mut attributes, mask)
    })
}

/// A QP's state and limits.
pub(super) fn query(
    device: &Device,
    qp: &Handle<sys::ibv_qp>,
) -> Result<(sys::ibv_qp_attr, sys::ibv_qp_init_attr), Error> {
    let (mut now, mut initial) = Default::default();
    let mask = (sys::IBV_QP_STATE | sys::IBV_QP_CAP | sys::IBV_QP_QKEY) as i32;
    // SAFETY: the QP is live, and both outputs are writable.
    let code = unsafe {
        device
            .0
            .api
            .ibv_query_qp(qp.raw(), &mut now, mask, &mut initial)
    };
    status("ibv_query_qp", code).map(|()| (now, initial))
}

/// A QP, and the posting side of its send queue. It has the getters of [`SendQueue`].
///
/// Dropping it resets the QP, which stops its work at once: [`drain`](Self::drain) first to let
/// that finish. Nothing writes the buffers of its requests afterwards. Its completion queue then
/// frees it and reports their outcomes, in [`reap`](super::CompletionQueue::reap).
#[doc(alias("ibv_qp", "qp"))]
pub struct QueuePair<T: Transport = RC, D: Borrow<Doorbell> = Doorbell> {
    pub(super) core: SendQueue<'static, T, D>,
    pub(super) address: Address,
    pub(super) doorbell_kind: DoorbellKind,
    /// What a DC initiator was created with.
    pub(super) path: Path,
    /// `max_reads` was set, so it may not be lowered.
    pub(super) reads_are_chosen: bool,
    /// Its own receive queue, and whether that still has a handle.
    pub(super) receives: Option<(SharedLedger, Weak<()>)>,
    /// A [`reset`](Self::reset) has failed it, and waits for its outcomes.
    pub(super) resetting_since: Option<Instant>,
    pub(super) parts: Arc<QpParts>,
    /// It drops once the NIC has been stopped.
    pub(super) _closer: Closer,
}

impl<T: Transport, D: Borrow<Doorbell>> QueuePair<T, D> {
    /// Starts a run of requests that will share one doorbell.
    #[inline(always)]
    pub fn batch(&mut self) -> Batch<'_, T> {
        self.core.batch()
    }

    /// Says whether every request has been retired: see [`SendQueue::drain`].
    pub fn drain(&mut self) -> bool {
        self.core.drain()
    }

    /// Chooses which requests are signalled without being asked, from the next one on.
    pub fn set_signalling(&mut self, signalling: Signalling) {
        self.core.set_signalling(signalling);
    }

    /// Makes bulk calls use other instructions: see [`SendQueue::set_simd`].
    #[must_use = "nothing changes if the CPU lacks them"]
    pub fn set_simd(&mut self, simd: Simd) -> bool {
        self.core.set_simd(simd)
    }

    /// Asks the device for the QP's state. That takes a system call and a firmware command.
    #[doc(alias = "ibv_query_qp")]
    pub fn state(&self) -> Result<QpState, Error> {
        self.parts.state()
    }

    /// Allows requests if the QP can send, as after rdma_cm has taken it to RTS, and otherwise
    /// refuses them. It says which.
    pub fn refresh(&mut self) -> Result<bool, Error> {
        let now = query(&self.parts.device, &self.parts.handle);
        let (attributes, _) = now.inspect_err(|_| self.core.set_ready(false))?;
        let ready = matches!(attributes.qp_state, sys::IBV_QPS_RTS | sys::IBV_QPS_SQD);
        if T::DATAGRAM {
            self.address.queue_key = attributes.qkey;
        }
        self.core.set_ready(ready);
        Ok(ready)
    }

    /// What to tell the peer.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Whether lone requests go by BlueFlame, and if not, why.
    pub fn doorbell_kind(&self) -> DoorbellKind {
        self.doorbell_kind
    }

    /// The verbs object, for calls that ringbell does not wrap. Do not post to it or reset it.
    pub fn as_raw(&self) -> *mut sys::ibv_qp {
        self.parts.handle.raw()
    }
}

impl<T: Transport, D: Borrow<Doorbell>> Drop for QueuePair<T, D> {
    fn drop(&mut self) {
        // A forgotten batch's requests get an outcome too.
        self.core.batch().ring();
        let parts = &self.parts;
        if parts.shared.is_some() {
            parts.return_shared_receives(&locked(&parts.resets));
        }
        // This fails only if the device has, and then it has stopped too.
        let _ = parts.stop();
        parts.plain.iter().for_each(PlainQp::close);
    }
}

impl<T: Transport, D: Borrow<Doorbell>> Deref for QueuePair<T, D> {
    // Never `DerefMut`: that would let the queue be swapped away from its ring.
    type Target = SendQueue<'static, T, D>;

    fn deref(&self) -> &Self::Target {
        &self.core
    }
}

impl<T: Transport, D: Borrow<Doorbell>> fmt::Debug for QueuePair<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
