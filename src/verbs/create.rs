//! Creating QPs.

use core::borrow::Borrow;
use core::fmt;
use core::marker::PhantomData;
use std::boxed::Box;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use super::adopt::{Adopted, Blueprint, Surroundings, only_sends, refuse_signatures};
use super::connector::{CqHandle, Site};
use super::error::{OTHER_DEVICE, ensure_match, in_range};
use super::handle::Handle;
use super::plain;
use super::qp_type::qp_type;
use super::receive::{AsSrq, SrqParts};
use super::{Address, Datapath, Device, Error, Path, QueuePair, ReceiveQueue, ThreadDomain, sys};
use crate::error::AttachError;
use crate::queue::doorbell::Doorbell;
use crate::queue::transport::{Transport, UD};

pub(super) const NO_MORE_QPS: &str = "the device has reached its `max_qp`, or memory is short: \
    drop QPs and `reap` their completion queues, or use UD or DC, which need fewer";

pub(super) const LIMITS_REFUSED: Error = Error::Mismatch(
    "the device refused the QP's limits: lower `max_inline`, `send_slices` or the depths",
);

#[derive(Clone, Copy)]
struct Shape {
    limits: sys::ibv_qp_cap,
    inline_is_chosen: bool,
    blueflame: bool,
    scatter_to_cqe: Option<bool>,
    queue_key: u32,
    mtu: Option<u32>,
    max_reads: Option<u32>,
    path: Path,
}

const ONLY_SENDS: &str = "a QP of this transport only sends: use `create_sender`";

/// Wraps a new QP's `Doorbell` as the QP will hold it.
type Hold<'q, D> = Box<dyn FnOnce(Doorbell) -> D + 'q>;

/// The settings of a QP, from [`Device::queue_pair`].
#[must_use = "a builder does nothing until `create` is called"]
pub struct QueuePairBuilder<'q, T, D = Doorbell> {
    device: &'q Device,
    shape: Shape,
    pub(super) receive_cq: Option<Site<'q>>,
    domain: Option<&'q ThreadDomain>,
    hold: Hold<'q, D>,
    transport: PhantomData<T>,
}

impl Device {
    /// Starts to create a QP of transport `T`: [`RC`](crate::RC), [`UC`](crate::UC) or [`UD`], or with their
    /// features `DC`, `XRC` or `Ethernet`.
    #[doc(alias = "ibv_create_qp")]
    pub fn queue_pair<T: Transport>(&self) -> QueuePairBuilder<'_, T> {
        let depth = self.0.limits.max_qp_wr.clamp(1, 128) as u32;
        let limits = sys::ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 64,
        };
        QueuePairBuilder {
            device: self,
            shape: Shape {
                limits,
                inline_is_chosen: false,
                blueflame: true,
                scatter_to_cqe: None,
                queue_key: 0x1111_1111,
                mtu: None,
                max_reads: None,
                path: Path::default(),
            },
            receive_cq: None,
            domain: None,
            hold: Box::new(|doorbell| doorbell),
            transport: PhantomData,
        }
    }
}

impl<'q, T> QueuePairBuilder<'q, T> {
    /// Shares `domain`'s BlueFlame register, in place of a register of the QP's own.
    pub fn thread_domain(self, domain: &'q ThreadDomain) -> QueuePairBuilder<'q, T, Rc<Doorbell>> {
        QueuePairBuilder {
            device: self.device,
            shape: self.shape,
            receive_cq: self.receive_cq,
            domain: Some(domain),
            hold: Box::new(|own| domain.share(own)),
            transport: PhantomData,
        }
    }

    /// Gives the QP the register of a `domain` that will have no other.
    #[cfg(feature = "cuda")]
    pub(crate) fn alone_in(mut self, domain: &'q ThreadDomain) -> Self {
        self.domain = Some(domain);
        self
    }

    /// Whether the QP takes a register of its own and sends lone requests by BlueFlame, as it does
    /// by default wherever it can: [`doorbell_kind`](QueuePair::doorbell_kind) tells. Without, it
    /// rings a register that any number of QPs and threads share.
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

#[cfg(feature = "dc")]
impl<D> QueuePairBuilder<'_, crate::ext::dc::DC, D> {
    /// The service level, timeout and retries of all its requests. The NIC keeps those in the QP,
    /// so a destination cannot choose others.
    pub fn path(mut self, path: &Path) -> Self {
        self.shape.path = *path;
        self
    }
}

impl<'q, T: Transport, D: Borrow<Doorbell>> QueuePairBuilder<'q, T, D> {
    /// The most payload bytes in a packet: a power of two from 256 to the port's MTU, which is the
    /// default. A connection takes the smaller of its two ends'.
    pub fn mtu(mut self, bytes: u32) -> Self {
        self.shape.mtu = Some(bytes);
        self
    }

    /// How many READs and atomics it answers at once, or on DC has in flight: a power of two, and by
    /// default all that the device allows.
    pub fn max_reads(mut self, reads: u32) -> Self {
        self.shape.max_reads = Some(reads);
        self
    }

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

    /// The inline bytes that one request must be able to carry. The default is 64, or what the
    /// device allows if that is less: [`SendQueue::max_inline`](crate::SendQueue::max_inline) tells.
    pub fn max_inline(mut self, bytes: u32) -> Self {
        (
            self.shape.limits.max_inline_data,
            self.shape.inline_is_chosen,
        ) = (bytes, true);
        self
    }

    /// Whether the NIC may put small received messages inside their CQEs. That saves it a write
    /// over PCIe and costs the poller a copy, which for device memory is the dearer of the two.
    ///
    /// So by default it is on until the device has registered writable device memory. Messages arrive
    /// either way.
    pub fn scatter_to_cqe(mut self, on: bool) -> Self {
        self.shape.scatter_to_cqe = Some(on);
        self
    }

    /// Completes receives on `cq`, apart from sends.
    pub fn receive_cq(mut self, cq: &'q mut impl CqHandle) -> Self {
        self.receive_cq = Some(cq.site());
        self
    }

    /// Creates the QP with a receive queue of its own. Receives can be posted at once, and so can
    /// a datagram QP's sends. Any other must first [`connect`](QueuePair::connect).
    ///
    /// `cq` is a [`CompletionQueue`](super::CompletionQueue), or a [`Connector`](super::Connector) to
    /// one that another thread polls.
    pub fn create(self, cq: &mut impl CqHandle) -> Result<(QueuePair<T, D>, ReceiveQueue), Error> {
        ensure_match(!only_sends::<T>(), ONLY_SENDS)?;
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
            // A ring's entry is a power of two.
            match self.device.datapath() {
                Datapath::Direct => most.max_sge as u64,
                Datapath::Verbs => 1 << most.max_sge.clamp(1, 32).ilog2(),
            },
        )?;
        let (qp, receives) = self.build(cq.site(), None)?;
        let missing = AttachError::Geometry("libmlx5 gave the QP no receive ring");
        Ok((qp, receives.ok_or(missing)?))
    }

    /// As [`create`](Self::create), for a QP that takes its receives from `shared`.
    pub fn create_on(
        mut self,
        shared: &impl AsSrq,
        cq: &mut impl CqHandle,
    ) -> Result<QueuePair<T, D>, Error> {
        ensure_match(!only_sends::<T>(), ONLY_SENDS)?;
        let shared = shared.handle().0;
        shared.require_basic()?;
        ensure_match(
            T::RELIABLE || T::DATAGRAM,
            "a UC QP cannot use a shared receive queue: give it a receive queue of its own",
        )?;
        (
            self.shape.limits.max_recv_wr,
            self.shape.limits.max_recv_sge,
        ) = (0, 0);
        Ok(self.build(cq.site(), Some(shared))?.0)
    }

    /// As [`create`](Self::create), for a QP that receives no messages. DC, XRC and Ethernet QPs are
    /// made this way, and the first and last can send at once.
    pub fn create_sender(mut self, cq: &mut impl CqHandle) -> Result<QueuePair<T, D>, Error> {
        let limits = &mut self.shape.limits;
        (limits.max_recv_wr, limits.max_recv_sge, self.receive_cq) = (0, 0, None);
        self.shape.scatter_to_cqe = Some(false);
        Ok(self.build(cq.site(), None)?.0)
    }

    fn build(
        mut self,
        mut cq: Site<'_>,
        shared: Option<Arc<SrqParts>>,
    ) -> Result<Adopted<T, D>, Error> {
        // Two connectors may be to one queue.
        self.receive_cq
            .take_if(|other| Arc::ptr_eq(other.roster, cq.roster));
        let mut around = Surroundings {
            cq: cq.site(),
            receive_cq: self.receive_cq.as_mut().map(CqHandle::site),
            shared,
        };
        around.free_closed()?;
        refuse_signatures("MLX5_QP_SIGNATURE")?;
        let (device, shape) = (self.device, self.shape);
        match qp_type::<T>() {
            #[cfg(feature = "xrc")]
            sys::IBV_QPT_XRC_SEND => device.require_xrc()?,
            #[cfg(feature = "ethernet")]
            sys::IBV_QPT_RAW_PACKET => device.require_ethernet()?,
            sys::IBV_QPT_DRIVER => device.direct("DC").map(drop)?,
            sys::IBV_QPT_UC => device.unless_iwarp("UC QPs")?,
            sys::IBV_QPT_UD => device.unless_iwarp("UD QPs")?,
            _ => {}
        }
        if shape.scatter_to_cqe == Some(true) {
            device.direct("scatter-to-CQE")?;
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
        let (cq, receive_cq) = (around.cq.parts, around.receiver().parts);
        let owners = [
            Some(&cq.device),
            Some(&receive_cq.device),
            around.shared.as_ref().map(|srq| &srq.device),
            self.domain.map(|domain| &domain.device),
        ];
        for owner in owners.into_iter().flatten() {
            ensure_match(Arc::ptr_eq(&device.0, &owner.0), OTHER_DEVICE)?;
        }
        // Only a device with real-time stamps would refuse, but a program should work on all.
        ensure_match(
            cq.timestamps == receive_cq.timestamps,
            "a QP has one clock: ask for timestamps on both of its completion queues, or on neither",
        )?;
        let address = shape.address::<T>(device)?;
        let register = match self.domain {
            Some(domain) => domain.register.clone(),
            None => device.choose_register(shape.blueflame),
        };

        let mut request = sys::ibv_qp_init_attr_ex {
            send_cq: cq.handle.raw(),
            recv_cq: receive_cq.handle.raw(),
            srq: around.srq(),
            cap: shape.limits,
            qp_type: qp_type::<T>(),
            comp_mask: sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: register.pd(device),
            // These only size the ring, which is otherwise tripled to allow for window binds. An
            // atomic fits the one block that a WRITE takes.
            send_ops_flags: u64::from(if T::DATAGRAM {
                sys::IBV_QP_EX_WITH_SEND
            } else {
                sys::IBV_QP_EX_WITH_SEND | sys::IBV_QP_EX_WITH_RDMA_WRITE
            }),
            ..Default::default()
        };
        let handle = create_qp(device, &mut request, &shape).map_err(|error| match error {
            Error::MemoryLock { .. } | Error::Exhausted { .. } if register.is_hopeless() => {
                Error::NoRegister(io::ErrorKind::OutOfMemory.into())
            }
            error => error,
        })?;

        let blueprint = Blueprint {
            limits: sys::ibv_qp_cap {
                max_inline_data: request.cap.max_inline_data,
                ..shape.limits
            },
            register: Some(register.clone()),
            address,
            results_in_cqe: false,
        };
        let doorbell = |at, half_bytes| {
            // SAFETY: the QP was made in the register's domain, and keeps its doorbell. In a thread
            // domain `hold` gives every QP the same one.
            let (doorbell, kind) = unsafe { register.doorbell(device, at, half_bytes) }?;
            Ok(((self.hold)(doorbell), kind))
        };
        // SAFETY: the QP is new and ours alone, and was created with these limits.
        let (mut qp, receives) = unsafe { device.take_over(handle, blueprint, around, doorbell) }?;
        (qp.path, qp.reads_are_chosen) = (shape.path, shape.max_reads.is_some());
        qp.offer_ece();
        qp.start()?;
        Ok((qp, receives))
    }
}

impl Shape {
    /// The address of the QP, but for its number and first sequence number.
    fn address<T: Transport>(&self, device: &Device) -> Result<Address, Error> {
        let mut address = device.address_of(0, qp_type::<T>());
        address.queue_key = self.queue_key;
        if let Some(mtu) = self.mtu {
            if qp_type::<T>() == sys::IBV_QPT_RAW_PACKET {
                let because = "a frame is as long as the network interface allows";
                return Err(Error::NoEffect {
                    setting: "mtu",
                    because,
                });
            }
            address.lower_mtu(mtu)?;
        }
        #[cfg(feature = "dc")]
        if qp_type::<T>() == sys::IBV_QPT_DRIVER {
            address.max_reads = device.dc_reads();
        }
        if let Some(reads) = self.max_reads {
            if !matches!(qp_type::<T>(), sys::IBV_QPT_RC | sys::IBV_QPT_DRIVER) {
                let because = "only RC and DC QPs have it";
                return Err(Error::NoEffect {
                    setting: "max_reads",
                    because,
                });
            }
            in_range("max_reads", reads, 1, address.max_reads.into())?;
            ensure_match(
                reads.is_power_of_two(),
                "`max_reads` must be a power of two",
            )?;
            address.max_reads = reads as u8;
        }
        Ok(address)
    }
}

fn create_qp(
    device: &Device,
    request: &mut sys::ibv_qp_init_attr_ex,
    shape: &Shape,
) -> Result<Handle<sys::ibv_qp>, Error> {
    let mut mlx5 = sys::mlx5dv_qp_init_attr::default();
    if request.qp_type == sys::IBV_QPT_DRIVER {
        mlx5.comp_mask = sys::MLX5DV_QP_INIT_ATTR_MASK_DC.into();
        mlx5.dc_init_attr.dc_type = sys::MLX5DV_DCTYPE_DCI;
    }
    // libmlx5 would take a buffer's NIC address for its pointer.
    if device.datapath() == Datapath::Verbs || !device.0.scatter.decide(shape.scatter_to_cqe) {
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
    if !device.0.provider.is_mlx5 {
        return plain::create_qp(device, request, shape.inline_is_chosen);
    }
    // SAFETY: all that `request` names is live and of this device, and the new QP is ours alone.
    let handle = unsafe {
        Handle::own(
            super::handle::mlx5()?.mlx5dv_create_qp(device.0.handle.raw(), request, &mut mlx5),
            api.ibv_destroy_qp,
        )
    };
    handle.ok_or_else(|| match device.qp_refusal("mlx5dv_create_qp") {
        error if error.errno() == Some(libc::EINVAL) => LIMITS_REFUSED,
        #[cfg(feature = "dc")]
        other if request.qp_type == sys::IBV_QPT_DRIVER => super::dc::refusal(other),
        #[cfg(feature = "ethernet")]
        other if request.qp_type == sys::IBV_QPT_RAW_PACKET => super::frames::refusal(other),
        other => other,
    })
}

impl Device {
    /// The error of a call that has just failed to create a QP.
    pub(super) fn qp_refusal(&self, call: &'static str) -> Error {
        // Both limits give ENOMEM. Other processes have QPs too, so ours need not reach `max_qp`.
        let has_many = Arc::strong_count(&self.0.qps) > self.0.limits.max_qp as usize / 2;
        match has_many {
            true => Error::last(call).if_exhausted(NO_MORE_QPS),
            false => Error::last_pinning(call, NO_MORE_QPS),
        }
    }
}

impl<T, D> fmt::Debug for QueuePairBuilder<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePairBuilder").finish_non_exhaustive()
    }
}
