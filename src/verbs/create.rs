//! Creating QPs, each on a doorbell register that is provably ours.

use core::borrow::Borrow;
use core::cell::OnceCell;
use core::fmt;
use core::marker::PhantomData;
use std::boxed::Box;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use super::adopt::{Adopted, only_sends, refuse_signatures};
use super::error::{OTHER_DEVICE, in_range, matching};
use super::handle::{Handle, api, extended};
use super::internal::LocklessDomain;
use super::{
    Adoption, CompletionQueue, Device, Error, QueuePair, ReceiveQueue, SharedReceiveQueue, sys,
};
use crate::{AttachError, Doorbell, Transport, UD};

/// Fields drop in order: each before what it depends on.
pub(super) struct DomainParts {
    parent: LocklessDomain,
    device: Device,
}

/// # Safety
/// The context is an open mlx5 device, and outlives the result.
pub(crate) unsafe fn thread_domain(
    context: *mut sys::ibv_context,
) -> Result<Handle<sys::ibv_td>, Error> {
    // SAFETY: every library that loads has these entries, and the handle gets its own destroy call.
    unsafe {
        let calls = (*extended(context))
            .alloc_td
            .zip((*extended(context)).dealloc_td);
        let (alloc, dealloc) = calls.ok_or(Error::NoRegister(io::ErrorKind::Unsupported.into()))?;
        Handle::own(alloc(context, &mut Default::default()), dealloc)
            .ok_or_else(|| Error::NoRegister(io::Error::last_os_error()))
    }
}

pub(crate) type AllocParent = Option<
    unsafe extern "C" fn(
        *mut sys::ibv_context,
        *mut sys::ibv_parent_domain_init_attr,
    ) -> *mut sys::ibv_pd,
>;

/// # Safety
/// Both domains are of one mlx5 device, and outlive the result.
pub(crate) unsafe fn parent_domain(
    alloc: AllocParent,
    pd: *mut sys::ibv_pd,
    td: *mut sys::ibv_td,
) -> Result<Handle<sys::ibv_pd>, Error> {
    let mut request = sys::ibv_parent_domain_init_attr {
        pd,
        td,
        ..Default::default()
    };
    // SAFETY: as for `thread_domain`.
    unsafe {
        let context = (*pd).context;
        let alloc = alloc.ok_or(Error::NoRegister(io::ErrorKind::Unsupported.into()))?;
        Handle::own(alloc(context, &mut request), api()?.ibv_dealloc_pd)
            .ok_or_else(|| Error::last("ibv_alloc_parent_domain"))
    }
}

impl DomainParts {
    fn new(device: &Device) -> Result<Arc<Self>, Error> {
        // SAFETY: the result keeps the device, and drops its parts in order.
        let parent = unsafe { LocklessDomain::new(device.as_raw()) }?;
        let device = device.clone();
        Ok(Arc::new(Self { parent, device }))
    }
}

/// One BlueFlame register for many QPs of one thread.
///
/// A device has a limited number of registers, and by default each QP takes one. QPs created
/// [in a thread domain](QueuePairBuilder::thread_domain) share one, and cannot leave the thread.
pub struct ThreadDomain {
    parts: Arc<DomainParts>,
    /// libmlx5 reveals the register only through a QP.
    doorbell: OnceCell<Rc<Doorbell>>,
}

impl fmt::Debug for ThreadDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadDomain").finish_non_exhaustive()
    }
}

#[derive(Clone, Copy)]
struct Shape {
    limits: sys::ibv_qp_cap,
    blueflame: bool,
    scatter_to_cqe: Option<bool>,
    queue_key: u32,
}

const ONLY_SENDS: &str = "a QP of this transport only sends: use `create_sender`";

/// Wraps a new QP's `Doorbell` as the QP will hold it.
type Hold<'q, D> = Box<dyn FnOnce(Doorbell) -> D + 'q>;

/// The settings of a QP, from [`Device::queue_pair`].
#[must_use = "a builder does nothing until `create` is called"]
pub struct QueuePairBuilder<'q, T, D = Doorbell> {
    device: &'q Device,
    shape: Shape,
    receive_cq: Option<&'q mut CompletionQueue>,
    domain: Option<Arc<DomainParts>>,
    hold: Hold<'q, D>,
    transport: PhantomData<T>,
}

impl Device {
    /// Starts to create a QP of transport `T`: [`RC`](crate::RC), [`UC`](crate::UC) or [`UD`], or with their
    /// features `DC`, `XRC` or `Ethernet`.
    pub fn queue_pair<T: Transport>(&self) -> QueuePairBuilder<'_, T> {
        let limits = sys::ibv_qp_cap {
            max_send_wr: 128,
            max_recv_wr: 128,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 64,
        };
        QueuePairBuilder {
            device: self,
            shape: Shape {
                limits,
                blueflame: true,
                scatter_to_cqe: None,
                queue_key: 0x1111_1111,
            },
            receive_cq: None,
            domain: None,
            hold: Box::new(|doorbell| doorbell),
            transport: PhantomData,
        }
    }

    /// Reserves a BlueFlame register for several QPs to share.
    pub fn thread_domain(&self) -> Result<ThreadDomain, Error> {
        Ok(ThreadDomain {
            parts: DomainParts::new(self)?,
            doorbell: OnceCell::new(),
        })
    }
}

impl<'q, T> QueuePairBuilder<'q, T> {
    /// Shares `domain`'s BlueFlame register, in place of a register of the QP's own.
    pub fn thread_domain(self, domain: &'q ThreadDomain) -> QueuePairBuilder<'q, T, Rc<Doorbell>> {
        QueuePairBuilder {
            device: self.device,
            shape: self.shape,
            receive_cq: self.receive_cq,
            domain: Some(domain.parts.clone()),
            hold: Box::new(|first| domain.doorbell.get_or_init(|| Rc::new(first)).clone()),
            transport: PhantomData,
        }
    }

    /// Whether the QP takes a register of its own and sends lone requests by BlueFlame, as it does
    /// by default. Without, any number of QPs ring shared registers from any thread.
    pub fn blueflame(mut self, on: bool) -> Self {
        self.shape.blueflame = on;
        self
    }
}

impl<D> QueuePairBuilder<'_, UD, D> {
    /// The key that datagrams to this QP must carry, below 2^31. The default is 0x11111111.
    pub fn queue_key(mut self, key: u32) -> Self {
        self.shape.queue_key = key;
        self
    }
}

impl<'q, T: Transport, D: Borrow<Doorbell>> QueuePairBuilder<'q, T, D> {
    /// The most send requests outstanding at once, 128 by default.
    pub fn send_depth(mut self, requests: u32) -> Self {
        self.shape.limits.max_send_wr = requests;
        self
    }

    /// The most receives outstanding at once, 128 by default.
    pub fn receive_depth(mut self, receives: u32) -> Self {
        self.shape.limits.max_recv_wr = receives;
        self
    }

    /// The most slices in one send request, 1 by default.
    pub fn send_slices(mut self, slices: u32) -> Self {
        self.shape.limits.max_send_sge = slices;
        self
    }

    /// The most slices in one receive, 1 by default.
    pub fn receive_slices(mut self, slices: u32) -> Self {
        self.shape.limits.max_recv_sge = slices;
        self
    }

    /// The inline bytes that one request must be able to carry, 64 by default.
    pub fn max_inline(mut self, bytes: u32) -> Self {
        self.shape.limits.max_inline_data = bytes;
        self
    }

    /// Whether the NIC may put small received messages inside their CQEs. That saves it a write
    /// over PCIe and costs the poller a copy, which the poller cannot make into device memory.
    ///
    /// By default it is on until the device has registered writable device memory, and such memory
    /// is [refused](Error::ScatterToCqe) while a QP has it on by default. With `true`, a small
    /// message for device memory comes as [`Undelivered`](crate::Undelivered).
    pub fn scatter_to_cqe(mut self, on: bool) -> Self {
        self.shape.scatter_to_cqe = Some(on);
        self
    }

    /// Completes receives on `cq`, apart from sends.
    pub fn receive_cq(mut self, cq: &'q mut CompletionQueue) -> Self {
        self.receive_cq = Some(cq);
        self
    }

    /// Creates the QP with a receive queue of its own. Receives can be posted at once, and so can
    /// a datagram QP's sends. Any other must first [`connect`](QueuePair::connect).
    pub fn create(
        self,
        cq: &mut CompletionQueue,
    ) -> Result<(QueuePair<T, D>, ReceiveQueue), Error> {
        matching(!only_sends::<T>(), ONLY_SENDS)?;
        let (limits, most) = (self.shape.limits, &self.device.0.limits);
        in_range(
            "receive_depth",
            limits.max_recv_wr,
            1,
            most.max_qp_wr as u64,
        )?;
        in_range(
            "receive_slices",
            limits.max_recv_sge,
            1,
            most.max_sge as u64,
        )?;
        let (qp, receives) = self.build(cq, None)?;
        let missing = AttachError::Geometry("libmlx5 gave the QP no receive ring");
        Ok((qp, receives.ok_or(missing)?))
    }

    /// As [`create`](Self::create), for a QP that takes its receives from `shared`.
    pub fn create_on(
        mut self,
        shared: &SharedReceiveQueue,
        cq: &mut CompletionQueue,
    ) -> Result<QueuePair<T, D>, Error> {
        matching(!only_sends::<T>(), ONLY_SENDS)?;
        shared.require_basic()?;
        matching(
            T::RELIABLE || T::DATAGRAM,
            "a UC QP cannot use a shared receive queue: give it a receive queue of its own",
        )?;
        (
            self.shape.limits.max_recv_wr,
            self.shape.limits.max_recv_sge,
        ) = (0, 0);
        Ok(self.build(cq, Some(shared))?.0)
    }

    /// As [`create`](Self::create), for a QP that receives no messages. DC, XRC and Ethernet QPs are
    /// made this way, and the first and last can send at once.
    pub fn create_sender(mut self, cq: &mut CompletionQueue) -> Result<QueuePair<T, D>, Error> {
        let limits = &mut self.shape.limits;
        (limits.max_recv_wr, limits.max_recv_sge, self.receive_cq) = (0, 0, None);
        self.shape.scatter_to_cqe = Some(false);
        Ok(self.build(cq, None)?.0)
    }

    fn build(
        mut self,
        cq: &mut CompletionQueue,
        shared: Option<&SharedReceiveQueue>,
    ) -> Result<Adopted<T, D>, Error> {
        refuse_signatures("MLX5_QP_SIGNATURE")?;
        let (device, shape) = (self.device, self.shape);
        match T::QP_TYPE {
            #[cfg(feature = "xrc")]
            sys::IBV_QPT_XRC_SEND => device.require_xrc()?,
            #[cfg(feature = "ethernet")]
            sys::IBV_QPT_RAW_PACKET => device.require_ethernet()?,
            _ => {}
        }
        let most = &device.0.limits;
        in_range(
            "send_depth",
            shape.limits.max_send_wr,
            1,
            most.max_qp_wr as u64,
        )?;
        in_range(
            "send_slices",
            shape.limits.max_send_sge,
            1,
            most.max_sge as u64,
        )?;
        in_range("queue_key", shape.queue_key, 0, i32::MAX as u64)?;
        let receive_cq = self.receive_cq.as_deref().unwrap_or(cq);
        let owners = [
            Some(&cq.parts.device),
            Some(&receive_cq.parts.device),
            shared.map(|srq| &srq.parts.device),
            self.domain.as_ref().map(|domain| &domain.device),
        ];
        for owner in owners.into_iter().flatten() {
            matching(Arc::ptr_eq(&device.0, &owner.0), OTHER_DEVICE)?;
        }
        // Only a device with real-time stamps would refuse, but a program should work on all.
        matching(
            cq.timestamps == receive_cq.timestamps,
            "a QP has one clock: ask for timestamps on both of its completion queues, or on neither",
        )?;
        if self.domain.is_none() && shape.blueflame {
            self.domain = Some(DomainParts::new(device)?);
        }
        // Only on a device that we opened is libmlx5 sure to ring no register itself.
        matching(
            self.domain.is_some() || !device.0.handle.is_foreign(),
            "on an adopted device libmlx5 may be copying to the shared doorbell registers: leave \
             BlueFlame on, or use a thread domain",
        )?;

        let pd = self
            .domain
            .as_ref()
            .map_or(device.as_raw(), |domain| domain.parent.as_raw());
        let mut request = sys::ibv_qp_init_attr_ex {
            send_cq: cq.as_raw(),
            recv_cq: receive_cq.as_raw(),
            srq: shared.map_or(core::ptr::null_mut(), SharedReceiveQueue::as_raw),
            cap: shape.limits,
            qp_type: T::QP_TYPE,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd,
            // These only size the ring, which is otherwise tripled to allow for window binds. An
            // atomic fits the one block that a WRITE takes.
            send_ops_flags: u64::from(if T::DATAGRAM {
                sys::IBV_QP_EX_WITH_SEND
            } else {
                sys::IBV_QP_EX_WITH_SEND | sys::IBV_QP_EX_WITH_RDMA_WRITE
            }),
            ..Default::default()
        };
        let (scatter_to_cqe, by_default) = device.0.scatter.decide(shape.scatter_to_cqe);
        let handle = create_qp(device, &mut request, scatter_to_cqe)?;

        let limits = sys::ibv_qp_cap {
            max_inline_data: request.cap.max_inline_data,
            ..shape.limits
        };
        let exclusive = self.domain.is_some();
        let doorbell = |register, half_bytes| {
            // SAFETY: the QP keeps the register mapped. In a thread domain it is rung only through
            // the one `Doorbell` that `hold` keeps. Outside, every QP on it rings plainly.
            unsafe { Doorbell::blueflame(register, if exclusive { half_bytes } else { 0 }) }
                .map(self.hold)
        };
        let adoption = Adoption {
            receive_cq: self.receive_cq,
            shared,
            results_in_cqe: false,
            ..Default::default()
        };
        // SAFETY: the QP is new and ours alone, and was created with these limits.
        let (mut qp, receives) =
            unsafe { device.take_over(handle, limits, self.domain, cq, adoption, doorbell) }?;
        qp.queue_key = shape.queue_key;
        // The NIC never puts a datagram in its CQE.
        qp._scatters = by_default.filter(|_| !T::DATAGRAM);
        qp.start()?;
        Ok((qp, receives))
    }
}

fn create_qp(
    device: &Device,
    request: &mut sys::ibv_qp_init_attr_ex,
    scatter_to_cqe: bool,
) -> Result<Handle<sys::ibv_qp>, Error> {
    let mut mlx5 = sys::mlx5dv_qp_init_attr::default();
    if request.qp_type == sys::IBV_QPT_DRIVER {
        mlx5.comp_mask = sys::MLX5DV_QP_INIT_ATTR_MASK_DC.into();
        mlx5.dc_init_attr.dc_type = sys::MLX5DV_DCTYPE_DCI;
    }
    if !scatter_to_cqe {
        mlx5.comp_mask |= u64::from(sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS);
        mlx5.create_flags = sys::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
    }
    let (api, limits) = (device.0.api, request.cap);
    // libmlx5 answers ENOMEM to a ring that is too large, which would read as a memlock limit.
    const RING_BYTES: u64 = 64 << 15;
    let header = match request.qp_type {
        sys::IBV_QPT_DRIVER => 80,
        sys::IBV_QPT_UD | sys::IBV_QPT_RAW_PACKET => 64,
        sys::IBV_QPT_XRC_SEND => 48,
        _ => 32,
    };
    let payload = (u64::from(limits.max_inline_data) + 4).max(16 * u64::from(limits.max_send_sge));
    let deepest = RING_BYTES / (header + payload).next_multiple_of(64);
    in_range("max_inline", limits.max_inline_data, 0, 1008 - 4 - header)?;
    in_range(
        "send_depth, for requests of this size,",
        limits.max_send_wr,
        1,
        deepest,
    )?;
    // SAFETY: all that `request` names is live and of this device, and the new QP is ours alone.
    let handle = unsafe {
        Handle::own(
            api.mlx5dv_create_qp(device.0.handle.raw(), request, &mut mlx5),
            api.ibv_destroy_qp,
        )
    };
    handle.ok_or_else(|| match Error::last_pinning("mlx5dv_create_qp") {
        Error::Call { error, .. } if error.raw_os_error() == Some(libc::EINVAL) => Error::Mismatch(
            "the device refused the QP's limits: lower `max_inline`, `send_slices` or the depths",
        ),
        #[cfg(feature = "dc")]
        other if request.qp_type == sys::IBV_QPT_DRIVER => super::dc::refusal(other),
        #[cfg(feature = "ethernet")]
        other if request.qp_type == sys::IBV_QPT_RAW_PACKET => super::frames::refusal(other),
        other => other,
    })
}

impl<T, D> fmt::Debug for QueuePairBuilder<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePairBuilder").finish_non_exhaustive()
    }
}
