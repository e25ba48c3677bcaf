//! Setting up extended reliable connections.

use core::borrow::Borrow;
use core::ffi::c_void;
use std::boxed::Box;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use super::adopt::refuse_signatures;
use super::connect::Masks;
use super::connector::CqHandle;
use super::domain::parent_domain_of;
use super::error::{OTHER_DEVICE, ensure_match, status};
use super::handle::{Handle, extended};
use super::mapping::Mapping;
use super::receive::NO_MORE_SRQS;
use super::roster::{Closer, Queues, Receives};
use super::{
    Address, CompletionQueue, Device, Error, Path, QueuePair, SharedOptions, SharedReceiveQueue,
    sys,
};
use crate::ext::xrc::XRC;
use crate::queue::cq::directory::key_of_user_index;
use crate::queue::doorbell::Doorbell;

const NO_XRC: Error = Error::Unsupported("the XRC transport");

/// Fields drop in order.
#[derive(Debug)]
struct DomainParts {
    handle: Handle<sys::ibv_xrcd>,
    device: Device,
}

/// Receive queues that a sender reaches through one connection.
#[derive(Clone, Debug)]
pub struct XrcDomain(Arc<DomainParts>);

/// The receiving end of one XRC connection. Dropping it ends the connection.
#[derive(Debug)]
pub struct XrcTarget {
    _handle: Handle<sys::ibv_qp>,
    address: Address,
    domain: XrcDomain,
}

impl Drop for XrcTarget {
    fn drop(&mut self) {
        self.domain.0.device.0.keep_events();
    }
}

impl XrcTarget {
    /// What the sender connects to.
    pub fn address(&self) -> Address {
        self.address
    }
}

impl Device {
    pub(super) fn require_xrc(&self) -> Result<(), Error> {
        self.direct("XRC")?;
        let has_it = self.0.limits.device_cap_flags & sys::IBV_DEVICE_XRC != 0;
        has_it.then_some(()).ok_or(NO_XRC)
    }

    /// Opens an XRC domain. Processes that name the same `file` share one.
    pub fn xrc_domain(&self, file: Option<BorrowedFd<'_>>) -> Result<XrcDomain, Error> {
        self.require_xrc()?;
        let mut request = sys::ibv_xrcd_init_attr {
            comp_mask: sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS,
            fd: file.map_or(-1, |file| file.as_raw_fd()),
            oflags: libc::O_CREAT,
        };
        let context = self.0.handle.raw();
        // SAFETY: the context is open, and the handle gets its own destroy call.
        let handle = unsafe {
            let calls = extended(context);
            let (open, close) = (*calls).open_xrcd.zip((*calls).close_xrcd).ok_or(NO_XRC)?;
            Handle::own(open(context, &mut request), close)
        };
        Ok(XrcDomain(Arc::new(DomainParts {
            handle: handle.ok_or_else(|| Error::last("ibv_open_xrcd"))?,
            device: self.clone(),
        })))
    }
}

/// The number that an XRC queue's CQEs carry. No call reveals it, but libmlx5 keeps it just before
/// the `ibv_srq`, after the kind of object.
///
/// # Safety
/// `srq` is a live SRQ of libmlx5.
unsafe fn user_index(srq: *mut sys::ibv_srq) -> Result<u32, Error> {
    const XRC_SRQ: u32 = 1;
    // SAFETY: every libmlx5 that loads has these two words in the same allocation.
    match unsafe { srq.cast::<[u32; 2]>().sub(1).read() } {
        [XRC_SRQ, index] => Ok(index),
        _ => Err(Error::Unsupported("XRC receive queues under this libmlx5")),
    }
}

/// A parent domain that keeps the ring of its one SRQ after that is destroyed.
///
/// Only destroying an XRC queue stops the NIC from writing its buffers, and the poller reads the
/// ring until it has let go. Fields drop in order.
struct RingKeeper {
    parent: Handle<sys::ibv_pd>,
    _ring: Arc<OnceLock<Mapping>>,
}

impl RingKeeper {
    fn new(device: &Device) -> Result<Self, Error> {
        /// # Safety
        /// `ring` is the keeper's.
        unsafe extern "C" fn allocate(
            _: *mut sys::ibv_pd,
            ring: *mut c_void,
            len: usize,
            _page_alignment: usize,
            kind: u64,
        ) -> *mut c_void {
            const MLX5DV_RES_TYPE_SRQ: u64 = 1 << 32 | 4;
            const IBV_ALLOCATOR_USE_DEFAULT: usize = usize::MAX;
            if kind != MLX5DV_RES_TYPE_SRQ {
                return core::ptr::without_provenance_mut(IBV_ALLOCATOR_USE_DEFAULT);
            }
            let Ok(mapping) = Mapping::new(len) else {
                return core::ptr::null_mut();
            };
            let start = mapping.bytes().cast();
            // SAFETY: the pages are new, and the keeper outlives its domain. As with libmlx5's own
            // rings, a fork must not leave the NIC with the child's copy.
            let kept = unsafe {
                libc::madvise(start, len, libc::MADV_DONTFORK);
                (*ring.cast::<OnceLock<Mapping>>()).set(mapping)
            };
            kept.map_or(core::ptr::null_mut(), |()| start)
        }
        extern "C" fn keep(_: *mut sys::ibv_pd, _: *mut c_void, _: *mut c_void, _: u64) {}

        let ring = Arc::new(OnceLock::<Mapping>::new());
        let request = sys::ibv_parent_domain_init_attr {
            pd: device.as_raw(),
            comp_mask: sys::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS
                | sys::IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
            alloc: Some(allocate),
            free: Some(keep),
            pd_context: Arc::as_ptr(&ring).cast_mut().cast(),
            ..Default::default()
        };
        // SAFETY: the context is open. The keeper has the ring, and its holder has the device.
        let parent = unsafe {
            parent_domain_of(
                (*extended(device.0.handle.raw())).alloc_parent_domain,
                request,
            )
        }?;
        Ok(Self {
            parent,
            _ring: ring,
        })
    }
}

impl XrcDomain {
    /// Creates a receive queue that completes on `cq`, and gives the number that senders make an
    /// [`XrcDestination`](crate::XrcDestination) of. Once it is dropped, their messages fail.
    pub fn receive_queue(
        &self,
        cq: &mut CompletionQueue,
        options: &SharedOptions,
    ) -> Result<(SharedReceiveQueue, u32), Error> {
        cq.site().free_closed()?;
        refuse_signatures("MLX5_SRQ_SIGNATURE")?;
        let device = &self.0.device;
        ensure_match(Arc::ptr_eq(&device.0, &cq.parts.device.0), OTHER_DEVICE)?;
        let keeper = RingKeeper::new(device)?;
        let mut request = sys::ibv_srq_init_attr_ex {
            attr: options.check(device)?,
            comp_mask: sys::IBV_SRQ_INIT_ATTR_TYPE
                | sys::IBV_SRQ_INIT_ATTR_PD
                | sys::IBV_SRQ_INIT_ATTR_XRCD
                | sys::IBV_SRQ_INIT_ATTR_CQ,
            srq_type: sys::IBV_SRQT_XRC,
            pd: keeper.parent.raw(),
            xrcd: self.0.handle.raw(),
            cq: cq.as_raw(),
            ..Default::default()
        };
        let (context, mut number) = (device.0.handle.raw(), 0);
        let needs = Arc::new((keeper, self.clone(), cq.parts.clone()));
        // SAFETY: all that the request names is live, and `needs` keeps it so. The closer destroys
        // the queue before its parts can drop, and they keep the ring.
        let (handle, mut queue, index) = unsafe {
            let calls = extended(context);
            let (create, get_number) =
                ((*calls).create_srq_ex.zip((*calls).get_srq_num)).ok_or(NO_XRC)?;
            let handle = Handle::own(create(context, &mut request), device.0.api.ibv_destroy_srq)
                .ok_or_else(|| Error::last_pinning("ibv_create_srq_ex", NO_MORE_SRQS))?;
            status("ibv_get_srq_num", get_number(handle.raw(), &mut number))?;
            let (index, lent) = (user_index(handle.raw())?, Handle::foreign(handle.raw())?);
            let needs = Some(Box::new(needs.clone()) as _);
            let options = SharedOptions {
                several_cqs: false,
                ..*options
            };
            let queue = SharedReceiveQueue::new(device, lent, &options, needs)?;
            (handle, queue, index)
        };
        cq.site().free_closed()?;
        let (closer, source) = (queue.xrc.insert(Closer::new(device)), queue.parts.clone());
        closer.object = Some(Box::new(handle));
        let queues = Queues {
            sends: None,
            receives: Receives::Shared(source.clone()),
        };
        (cq.roster).join(closer, key_of_user_index(index), queues, source)?;
        cq.site().admit();
        Ok((queue, number))
    }

    /// Makes the receiving end for the XRC QP at `sender`, which then connects to the result.
    pub fn accept(&self, sender: &Address, path: &Path) -> Result<XrcTarget, Error> {
        let (device, context) = (&self.0.device, self.0.device.0.handle.raw());
        let mut request = sys::ibv_qp_init_attr_ex {
            qp_type: sys::IBV_QPT_XRC_RECV,
            comp_mask: sys::IBV_QP_INIT_ATTR_XRCD,
            xrcd: self.0.handle.raw(),
            ..Default::default()
        };
        // SAFETY: the domain is live, and the result keeps it.
        let (handle, number) = unsafe {
            let create = (*extended(context)).create_qp_ex.ok_or(NO_XRC)?;
            let handle = Handle::own(create(context, &mut request), device.0.api.ibv_destroy_qp)
                .ok_or_else(|| device.qp_refusal("ibv_create_qp_ex"))?;
            let number = (*handle.raw()).qp_num;
            (handle, number)
        };
        let address = device.address_of(number, sys::IBV_QPT_XRC_SEND);
        let attributes = device.connection_attributes(&address, sender, path)?;
        device.start_target(
            &handle,
            attributes,
            Masks::of(sys::IBV_QPT_XRC_RECV).to_receive,
        )?;
        Ok(XrcTarget {
            _handle: handle,
            address,
            domain: self.clone(),
        })
    }
}

impl<D: Borrow<Doorbell>> QueuePair<XRC, D> {
    /// Connects to the target that a domain made when it [accepted](XrcDomain::accept) this QP.
    pub fn connect_with(&mut self, target: &Address, path: &Path) -> Result<(), Error> {
        self.connect_any(target, path)
    }
}
