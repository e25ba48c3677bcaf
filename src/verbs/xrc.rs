//! Setting up extended reliable connections.

use core::borrow::Borrow;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::adopt::refuse_signatures;
use super::connect::Masks;
use super::error::{OTHER_DEVICE, matching};
use super::handle::{Handle, extended};
use super::member::{Closer, Keep, Member};
use super::{
    Address, CompletionQueue, Device, Error, Path, QueuePair, SharedOptions, SharedReceiveQueue,
    sys,
};
use crate::queue::completion::xrc::key_of;
use crate::{Doorbell, XRC};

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
    _domain: XrcDomain,
}

impl XrcTarget {
    /// What the sender connects to.
    pub fn address(&self) -> Address {
        self.address
    }
}

impl Device {
    pub(super) fn require_xrc(&self) -> Result<(), Error> {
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

impl XrcDomain {
    /// Creates a receive queue that completes on `cq`, and gives the number that senders make an
    /// [`XrcDestination`](crate::XrcDestination) of. Stop them before dropping it.
    pub fn receive_queue(
        &self,
        cq: &mut CompletionQueue,
        options: &SharedOptions,
    ) -> Result<(SharedReceiveQueue, u32), Error> {
        refuse_signatures("MLX5_SRQ_SIGNATURE")?;
        let device = &self.0.device;
        matching(Arc::ptr_eq(&device.0, &cq.parts.device.0), OTHER_DEVICE)?;
        cq.prepare()?;
        let mut request = sys::ibv_srq_init_attr_ex {
            attr: options.check(device)?,
            comp_mask: sys::IBV_SRQ_INIT_ATTR_TYPE
                | sys::IBV_SRQ_INIT_ATTR_PD
                | sys::IBV_SRQ_INIT_ATTR_XRCD
                | sys::IBV_SRQ_INIT_ATTR_CQ,
            srq_type: sys::IBV_SRQT_XRC,
            pd: device.as_raw(),
            xrcd: self.0.handle.raw(),
            cq: cq.as_raw(),
            ..Default::default()
        };
        let (context, mut number) = (device.0.handle.raw(), 0);
        let needs = Some(Keep::new((self.clone(), cq.parts.clone())));
        // SAFETY: all that the request names is live, and the new queue keeps it so. The member
        // keeps the queue.
        let (mut queue, index) = unsafe {
            let calls = extended(context);
            let (create, get_number) =
                ((*calls).create_srq_ex.zip((*calls).get_srq_num)).ok_or(NO_XRC)?;
            let handle = Handle::own(create(context, &mut request), device.0.api.ibv_destroy_srq)
                .ok_or_else(|| Error::last_pinning("ibv_create_srq_ex"))?;
            super::error::status("ibv_get_srq_num", get_number(handle.raw(), &mut number))?;
            let index = user_index(handle.raw())?;
            let queue = SharedReceiveQueue::new(device, handle, options.depth, false, needs)?;
            cq.core.attach_xrc(index, &queue.core)?;
            (queue, index)
        };
        cq.attached.push(Member {
            key: key_of(index),
            sends: false,
            receives: true,
            shared: true,
            closed: queue.xrc.insert(Closer::default()).0.clone(),
            _rings: queue.parts.clone(),
        });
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
                .ok_or_else(|| Error::last("ibv_create_qp_ex"))?;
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
            _domain: self.clone(),
        })
    }
}

impl<D: Borrow<Doorbell>> QueuePair<XRC, D> {
    /// Connects to the target that a domain made when it [accepted](XrcDomain::accept) this QP.
    pub fn connect_with(&mut self, target: &Address, path: &Path) -> Result<(), Error> {
        self.connect_any(target, path)
    }
}
