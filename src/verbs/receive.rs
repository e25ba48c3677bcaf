//! Receive queues that keep their rings alive.

use core::fmt;
use core::mem::MaybeUninit;
use core::ops::Deref;
use core::sync::atomic::Ordering::Acquire;
use std::boxed::Box;
use std::sync::Arc;

use super::adopt::refuse_signatures;
use super::error::{ensure_match, in_range, status};
use super::exposed;
use super::handle::{Handle, Lines};
use super::plain::PlainSrq;
use super::queue_pair::QpParts;
use super::roster::Keep;
use super::{Datapath, Device, Error, sys};
use crate::error::{AttachError, PostError};
use crate::queue::ledger::Ledger;
use crate::queue::relay::Relay;
use crate::queue::rq::ReceiveBatch;
use crate::queue::srq::{SharedReceiveBatch, SharedReceiveRing};

/// The receive side of a [`QueuePair`](super::QueuePair), which may be used on another thread.
///
/// Once the QP is dropped, each [`reap`](super::CompletionQueue::reap) reports the receives that
/// have been posted here since as [`Abandoned`](crate::Status::Abandoned).
pub struct ReceiveQueue {
    pub(super) core: crate::queue::rq::ReceiveQueue<'static>,
    pub(super) parts: Arc<QpParts>,
    /// Tells the QP that this handle still exists.
    pub(super) _alive: Arc<()>,
}

impl ReceiveQueue {
    /// Starts a run of receives that the NIC will be told of together.
    #[inline(always)]
    pub fn batch(&mut self) -> ReceiveBatch<'_, 'static> {
        self.core.batch()
    }

    /// Posts completed receives again: see
    /// [`ringbell::ReceiveQueue::rearm`](crate::ReceiveQueue::rearm).
    #[inline(always)]
    pub fn rearm(&mut self, count: u32) -> Result<(), PostError> {
        self.core.rearm(count)
    }
}

impl Deref for ReceiveQueue {
    type Target = crate::queue::rq::ReceiveQueue<'static>;

    fn deref(&self) -> &Self::Target {
        &self.core
    }
}

impl fmt::Debug for ReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}

/// The shape of a shared receive queue. Fill it in with `..Default::default()`.
#[derive(Clone, Copy, Debug)]
pub struct SharedOptions {
    /// The most receives outstanding at once, 128 by default.
    pub depth: u32,
    /// The most slices in one receive, 1 by default.
    pub max_slices: u32,
    /// Its QPs may complete on different completion queues. That costs an atomic add a receive.
    pub several_cqs: bool,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl Default for SharedOptions {
    fn default() -> Self {
        Self {
            depth: 128,
            max_slices: 1,
            several_cqs: false,
            _more: crate::non_exhaustive::NonExhaustive,
        }
    }
}

impl SharedOptions {
    pub(super) fn check(&self, device: &Device) -> Result<sys::ibv_srq_attr, Error> {
        let most = &device.0.limits;
        if most.max_srq == 0 {
            return Err(Error::Unsupported("shared receive queues"));
        }
        in_range(
            "a shared receive queue's depth",
            self.depth,
            1,
            most.max_srq_wr as u64,
        )?;
        in_range("max_slices", self.max_slices, 1, most.max_srq_sge as u64)?;
        Ok(sys::ibv_srq_attr {
            max_wr: self.depth,
            max_sge: match device.datapath() {
                Datapath::Direct => self.max_slices,
                Datapath::Verbs => PlainSrq::slices(device, self)?,
            },
            srq_limit: 0,
        })
    }
}

pub(super) const NO_MORE_SRQS: &str =
    "the device has reached its `max_srq`, or memory is short: share fewer queues among more QPs";

/// Fields drop in order: each before what it depends on.
struct SrqMemory {
    _handle: Handle<sys::ibv_srq>,
    _storage: Lines,
    plain: Option<Box<PlainSrq>>,
    _needs: Option<Keep>,
    _device: Device,
}

pub(super) struct SrqParts {
    memory: Option<SrqMemory>,
    ledger: SharedLedger,
    /// A pointer to what `memory` owns, or an XRC queue's closer.
    pub object: Handle<sys::ibv_srq>,
    is_xrc: bool,
    pub device: Device,
}

impl SrqParts {
    /// It lasts as long as these parts.
    pub fn ledger(&self) -> Ledger {
        self.ledger.0
    }

    pub fn plain(&self) -> Option<&PlainSrq> {
        self.memory.as_ref()?.plain.as_deref()
    }

    pub fn require_basic(&self) -> Result<(), Error> {
        ensure_match(
            !self.is_xrc,
            "an XRC receive queue serves only the senders of its domain",
        )
    }
}

impl Drop for SrqParts {
    fn drop(&mut self) {
        self.device.0.keep_events();
        if self.ledger().header().pollers.load(Acquire) != 0 {
            // Our completion queues keep these parts. So this is one of the core's, from
            // `attach_shared`, which may go on reading the ring and the storage.
            core::mem::forget(self.memory.take());
        }
    }
}

/// A receive queue that several QPs share.
pub struct SharedReceiveQueue {
    /// An XRC queue is itself a member of its completion queue. It closes before `parts` can go.
    #[cfg(feature = "xrc")]
    pub(super) xrc: Option<super::roster::Closer>,
    pub(super) core: crate::queue::srq::SharedReceiveQueue<'static>,
    pub(super) parts: Arc<SrqParts>,
}

/// Names a [`SharedReceiveQueue`] to [`create_on`](super::QueuePairBuilder::create_on), on another
/// thread than the one that posts to it.
#[derive(Clone)]
pub struct SrqHandle(pub(super) Arc<SrqParts>);

impl fmt::Debug for SrqHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SrqHandle").finish_non_exhaustive()
    }
}

/// What a new QP can take receives from: a [`SharedReceiveQueue`], its [`SrqHandle`], or a pointer
/// to one.
pub trait AsSrq {
    /// A handle that may go to another thread.
    fn handle(&self) -> SrqHandle;
}

impl AsSrq for SharedReceiveQueue {
    fn handle(&self) -> SrqHandle {
        SrqHandle(self.parts.clone())
    }
}

impl AsSrq for SrqHandle {
    fn handle(&self) -> SrqHandle {
        self.clone()
    }
}

impl<P: Deref<Target: AsSrq>> AsSrq for P {
    fn handle(&self) -> SrqHandle {
        (**self).handle()
    }
}

impl Device {
    /// Creates a shared receive queue.
    #[doc(alias = "ibv_create_srq")]
    pub fn shared_receive_queue(
        &self,
        options: &SharedOptions,
    ) -> Result<SharedReceiveQueue, Error> {
        refuse_signatures("MLX5_SRQ_SIGNATURE")?;
        let api = self.0.api;
        // libibverbs reads the padding at its end as a `comp_mask` (`ibv_cmd_create_srq`).
        let mut request = MaybeUninit::<sys::ibv_srq_init_attr>::zeroed();
        // SAFETY: zeros are a valid request, the domain is live, and the new queue is ours alone.
        unsafe {
            (*request.as_mut_ptr()).attr = options.check(self)?;
            let srq = api.ibv_create_srq(self.0.pd.raw(), request.as_mut_ptr());
            let handle = Handle::own(srq, api.ibv_destroy_srq)
                .ok_or_else(|| Error::last_pinning("ibv_create_srq", NO_MORE_SRQS))?;
            SharedReceiveQueue::new(self, handle, options, None)
        }
    }

    /// Takes over posting to a new shared receive queue that was made elsewhere. It is not
    /// destroyed. `several_cqs` is as in [`SharedOptions`].
    ///
    /// # Safety
    /// `srq` is null, or is a basic SRQ that outlives the result and stays until each QP that uses
    /// it has been reaped. Nothing else posts to it, and each of its QPs is adopted too.
    pub unsafe fn adopt_shared_receive_queue(
        &self,
        srq: *mut sys::ibv_srq,
        several_cqs: bool,
    ) -> Result<SharedReceiveQueue, Error> {
        refuse_signatures("MLX5_SRQ_SIGNATURE")?;
        self.direct("adopting a queue")?;
        let handle = Handle::foreign(srq)?;
        let mut attributes = sys::ibv_srq_attr::default();
        // SAFETY: the queue is live and new, outlives the result, and is used by nothing else.
        unsafe {
            self.require_own((*srq).context)?;
            status(
                "ibv_query_srq",
                self.0.api.ibv_query_srq(srq, &mut attributes),
            )?;
            let options = SharedOptions {
                depth: attributes.max_wr,
                several_cqs,
                ..Default::default()
            };
            SharedReceiveQueue::new(self, handle, &options, None)
        }
    }
}

/// Describes a new queue, for at most `depth` receives.
pub(crate) fn shared_ring(
    exposed: &sys::mlx5dv_srq,
    depth: u32,
    several_cqs: bool,
) -> Result<SharedReceiveRing, AttachError> {
    // libmlx5 gives no size, and the tail shows it only while the list is in its first order.
    let entries = exposed.tail + 1;
    if exposed.head != 0 || !entries.is_power_of_two() {
        return Err(AttachError::AlreadyUsed);
    }
    Ok(SharedReceiveRing {
        buffer: exposed.buf.cast(),
        entries,
        entry_bytes: exposed.stride,
        record: exposed.dbrec,
        depth: depth.min(exposed.tail),
        several_cqs,
        first_index: 0,
        ..Default::default()
    })
}

impl SharedReceiveQueue {
    /// # Safety
    /// The queue is a live one of `device`, and is as `adopt_shared_receive_queue` requires.
    pub(super) unsafe fn new(
        device: &Device,
        handle: Handle<sys::ibv_srq>,
        options: &SharedOptions,
        needs: Option<Keep>,
    ) -> Result<Self, Error> {
        // SAFETY: the queue is live and has these options, and the parts keep it with the relay.
        let (plain, ring) = unsafe {
            match device.datapath() {
                Datapath::Verbs => {
                    PlainSrq::new(device, &handle, options).map(|it| (Some(it.0), it.1))?
                }
                Datapath::Direct => {
                    let exposed = exposed::srq(handle.raw())?;
                    (
                        None,
                        shared_ring(&exposed, options.depth, options.several_cqs)?,
                    )
                }
            }
        };
        let storage = Lines::new(SharedReceiveRing::lines(ring.entries));
        // SAFETY: its maker described the ring. This handle and each QP keep it and the storage.
        let mut core =
            unsafe { crate::queue::srq::SharedReceiveQueue::attach(&ring, storage.lend()) }?;
        let (object, is_xrc) = (Handle::foreign(handle.raw())?, needs.is_some());
        let parts = Arc::new(SrqParts {
            memory: Some(SrqMemory {
                _handle: handle,
                _storage: storage,
                plain,
                _needs: needs,
                _device: device.clone(),
            }),
            ledger: SharedLedger(core.ledger),
            object,
            is_xrc,
            device: device.clone(),
        });
        core.relay = parts.plain().map(|plain| (plain as &dyn Relay).into());
        Ok(Self {
            core,
            parts,
            #[cfg(feature = "xrc")]
            xrc: None,
        })
    }

    /// Lets other threads create QPs on this queue.
    pub fn handle(&self) -> SrqHandle {
        AsSrq::handle(self)
    }

    /// Starts a run of receives that the NIC will be told of together.
    #[inline(always)]
    pub fn batch(&mut self) -> SharedReceiveBatch<'_, 'static> {
        self.core.batch()
    }

    /// Posts completed receives again: see
    /// [`ringbell::SharedReceiveQueue::rearm`](crate::SharedReceiveQueue::rearm).
    #[inline(always)]
    pub fn rearm(&mut self, count: u32) -> Result<(), PostError> {
        self.core.rearm(count)
    }

    /// Fills the queue with receives that have no buffer: see
    /// [`ringbell::SharedReceiveQueue::refill`](crate::SharedReceiveQueue::refill).
    #[inline(always)]
    pub fn refill(&mut self) -> u32 {
        self.core.refill()
    }

    /// Asks for one [`SrqLimitReached`](super::Event::SrqLimitReached), when fewer than `receives`
    /// are left. 0 withdraws the request.
    #[doc(alias = "ibv_modify_srq")]
    pub fn set_limit(&self, receives: u32) -> Result<(), Error> {
        in_range("an SRQ's limit", receives, 0, self.depth().into())?;
        let mut attributes = sys::ibv_srq_attr {
            srq_limit: receives,
            ..Default::default()
        };
        let (api, mask) = (self.parts.device.0.api, sys::IBV_SRQ_LIMIT as i32);
        // SAFETY: the queue is live, and a limit changes nothing in its ring.
        let code = unsafe { api.ibv_modify_srq(self.as_raw(), &mut attributes, mask) };
        status("ibv_modify_srq", code)
    }

    /// The number by which an [`Event`](super::Event) names it.
    pub fn id(&self) -> u32 {
        // SAFETY: the queue is live, and this field never changes.
        unsafe { (*self.as_raw()).handle }
    }

    /// The verbs object, for calls that ringbell does not wrap. Do not post to it.
    pub fn as_raw(&self) -> *mut sys::ibv_srq {
        self.parts.object.raw()
    }
}

impl Deref for SharedReceiveQueue {
    type Target = crate::queue::srq::SharedReceiveQueue<'static>;

    fn deref(&self) -> &Self::Target {
        &self.core
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}

/// A ledger whose holder keeps its storage.
#[derive(Clone, Copy)]
pub(super) struct SharedLedger(pub Ledger);

// SAFETY: a ledger is shared through atomics.
unsafe impl Send for SharedLedger {}
// SAFETY: a ledger is shared through atomics.
unsafe impl Sync for SharedLedger {}
