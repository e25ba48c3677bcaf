//! QPs: posting to them, and closing them.

use core::borrow::Borrow;
use core::fmt;
use core::ops::Deref;
use core::time::Duration;
use std::sync::{Arc, PoisonError};
use std::time::Instant;

use super::completion::CqParts;
use super::create::DomainParts;
use super::error::status;
use super::handle::{Handle, Lines};
use super::member::Closer;
use super::receive::SrqParts;
use super::scatter::ByDefault;
use super::{Device, Error, sys};
use crate::{Batch, Doorbell, RC, SendQueue, Signalling, Simd, Transport};

/// All that must outlive a QP's handles and its place in its completion queues. Fields drop in
/// order: the QP before what it depends on.
pub(super) struct QpParts {
    pub handle: Handle<sys::ibv_qp>,
    pub number: u32,
    pub send_storage: Lines,
    pub receive_storage: Lines,
    pub shared: Option<Arc<SrqParts>>,
    pub _domain: Option<Arc<DomainParts>>,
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
        modify(&self.device, &self.handle, call, state, attributes, mask)
    }

    /// Fails the QP, and waits until it has completed each receive that it took from its SRQ.
    fn return_shared_receives(&self) {
        const PATIENCE: Duration = Duration::from_secs(1);
        let context = &self.device.0;
        // The events of an adopted device are its owner's to read.
        let reader = (!context.handle.is_foreign()).then(|| {
            context
                .events
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        });
        // A QP that had failed already raised its event then, and it may have been read since.
        let was_running = query(&self.device, &self.handle).is_ok_and(|(attributes, _)| {
            !matches!(
                attributes.qp_state,
                sys::IBV_QPS_RESET | sys::IBV_QPS_INIT | sys::IBV_QPS_ERR
            )
        });
        let failed = self.modify(
            "ibv_modify_qp to ERR",
            sys::IBV_QPS_ERR,
            Default::default(),
            0,
        );
        if reader.is_none() || !was_running || failed.is_err() {
            return;
        }

        let deadline = Instant::now() + PATIENCE;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let mut event = sys::ibv_async_event::default();
            // SAFETY: the context is open and we are its only reader, so a readable descriptor does
            // not block. The event's type says which member of its union is set.
            unsafe {
                let mut readable = libc::pollfd {
                    fd: (*context.handle.raw()).async_fd,
                    events: libc::POLLIN,
                    revents: 0,
                };
                if libc::poll(&mut readable, 1, left.as_millis() as i32 + 1) != 1 {
                    continue;
                }
                if context
                    .api
                    .ibv_get_async_event(context.handle.raw(), &mut event)
                    != 0
                {
                    return;
                }
                let finished = event.event_type == sys::IBV_EVENT_QP_LAST_WQE_REACHED
                    && event.element.qp == self.handle.raw();
                context.api.ibv_ack_async_event(&mut event);
                if finished {
                    return;
                }
            }
        }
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
    // SAFETY: the QP is live, and only its one owner modifies it.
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
/// that finish. Its completion queue then frees it, in [`reap`](super::CompletionQueue::reap).
pub struct QueuePair<T: Transport = RC, D: Borrow<Doorbell> = Doorbell> {
    pub(super) core: SendQueue<'static, T, D>,
    pub(super) first_psn: u32,
    pub(super) queue_key: u32,
    pub(super) _scatters: Option<ByDefault>,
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

    /// Allows requests if the QP has reached RTS by other means, such as rdma_cm, and says whether
    /// it has.
    pub fn refresh(&mut self) -> Result<bool, Error> {
        let (attributes, _) = query(&self.parts.device, &self.parts.handle)?;
        let ready = attributes.qp_state >= sys::IBV_QPS_RTS;
        self.queue_key = attributes.qkey;
        self.core.set_ready(ready);
        Ok(ready)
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
            parts.return_shared_receives();
        }
        // This fails only if the device has, and then it has stopped too.
        let _ = parts.modify(
            "ibv_modify_qp to RESET",
            sys::IBV_QPS_RESET,
            Default::default(),
            0,
        );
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
