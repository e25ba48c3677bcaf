//! Setting up dynamically connected initiators and targets.

use core::borrow::Borrow;

use super::error::{OTHER_DEVICE, matching};
use super::handle::Handle;
use super::member::{Closer, Keep, Member};
use super::{Address, CompletionQueue, Device, Error, Path, QueuePair, SharedReceiveQueue, sys};
use crate::{DC, DcDestination, Doorbell};

/// Serves every DC initiator that knows its key, from a shared receive queue.
///
/// Dropping it stops it. Its completion queue then lets go of it, in
/// [`reap`](CompletionQueue::reap).
#[derive(Debug)]
pub struct DcTarget {
    // Fields drop in order: the NIC stops first.
    _handle: Handle<sys::ibv_qp>,
    address: Address,
    _closer: Closer,
    _queues: Keep,
}

impl DcTarget {
    /// What to tell initiators, besides the key.
    pub fn address(&self) -> Address {
        self.address
    }
}

/// No query says whether a device has DC. The kernel refuses the QP if not.
pub(super) fn refusal(error: Error) -> Error {
    match &error {
        Error::Call { error, .. } if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Error::Unsupported("the DC transport")
        }
        _ => error,
    }
}

impl Device {
    /// A path that suits a QP with no one peer.
    pub(super) fn dc_attributes(&self, own: &Address) -> Result<sys::ibv_qp_attr, Error> {
        self.connection_attributes(own, own, &Path::default())
    }

    /// Creates a DC target that is ready for messages. Its receives complete on `cq`.
    pub fn dc_target(
        &self,
        receives: &SharedReceiveQueue,
        cq: &mut CompletionQueue,
        access_key: u64,
    ) -> Result<DcTarget, Error> {
        for owner in [&cq.parts.device, &receives.parts.device] {
            matching(std::sync::Arc::ptr_eq(&self.0, &owner.0), OTHER_DEVICE)?;
        }
        receives.require_basic()?;
        cq.prepare()?;
        let mut request = sys::ibv_qp_init_attr_ex {
            send_cq: cq.as_raw(),
            recv_cq: cq.as_raw(),
            srq: receives.as_raw(),
            qp_type: sys::IBV_QPT_DRIVER,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD,
            pd: self.as_raw(),
            ..Default::default()
        };
        // Its receives may be in device memory, now or later.
        let mut mlx5 = sys::mlx5dv_qp_init_attr {
            comp_mask: (sys::MLX5DV_QP_INIT_ATTR_MASK_DC
                | sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS)
                .into(),
            create_flags: sys::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            ..Default::default()
        };
        mlx5.dc_init_attr.dc_type = sys::MLX5DV_DCTYPE_DCT;
        mlx5.dc_init_attr.__bindgen_anon_1.dct_access_key = access_key;
        let api = self.0.api;
        // SAFETY: all that the request names is live and of this device.
        let handle = unsafe {
            let made = api.mlx5dv_create_qp(self.0.handle.raw(), &mut request, &mut mlx5);
            Handle::own(made, api.ibv_destroy_qp)
        };
        let handle = handle.ok_or_else(|| refusal(Error::last("mlx5dv_create_qp")))?;

        let mut address = self.address_of(0, sys::IBV_QPT_DRIVER);
        let to_receive = sys::IBV_QP_MIN_RNR_TIMER | sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU;
        self.start_target(&handle, self.dc_attributes(&address)?, to_receive)?;
        // SAFETY: the target is live, and has its number now. It was made on `receives`, which the
        // member keeps.
        unsafe {
            address.qp_number = (*handle.raw()).qp_num;
            cq.core.attach_shared(address.qp_number, &receives.core)?;
        }
        let closer = Closer::default();
        cq.attached.push(Member {
            key: address.qp_number,
            sends: false,
            receives: true,
            shared: true,
            closed: closer.0.clone(),
            _rings: receives.parts.clone(),
        });
        Ok(DcTarget {
            _handle: handle,
            address,
            _closer: closer,
            _queues: Keep::new((receives.parts.clone(), cq.parts.clone())),
        })
    }
}

impl<D: Borrow<Doorbell>> QueuePair<DC, D> {
    /// Prepares to send to a target on `path`, which may be `Default::default()`. The result suits
    /// any DC initiator of this device. Both ports must have the same MTU.
    pub fn destination(
        &self,
        target: &Address,
        access_key: u64,
        path: &Path,
    ) -> Result<DcDestination, Error> {
        let (device, own) = (&self.parts.device, self.address());
        let route = device.route(&own, target, path)?;
        matching(
            own.mtu == target.mtu,
            "a DC initiator and its target need ports with the same MTU",
        )?;
        let vector = device.address_vector(route)?;
        Ok(DcDestination::new(vector, target.qp_number, access_key))
    }
}
