//! Setting up dynamically connected initiators and targets.

use core::borrow::Borrow;

use super::connector::CqHandle;
use super::error::{OTHER_DEVICE, ensure_match};
use super::handle::Handle;
use super::roster::{Closer, Queues, Receives};
use super::{Address, CompletionQueue, Device, Error, Path, QueuePair, SharedReceiveQueue, sys};
use crate::ext::dc::{DC, DcDestination};
use crate::queue::doorbell::Doorbell;

/// Serves every DC initiator that knows its key, from a shared receive queue.
///
/// Dropping it stops it. Its completion queue then lets go of it, in
/// [`reap`](CompletionQueue::reap).
#[derive(Debug)]
pub struct DcTarget {
    address: Address,
    _closer: Closer,
}

/// How a [`DcTarget`] answers. Fill it in with `..Default::default()`.
#[derive(Clone, Copy, Debug, Default)]
pub struct DcTargetOptions {
    /// Its `traffic_class`, `hop_limit` and `receiver_delay` are those of the target's answers. The
    /// rest is each initiator's, so the two can be given the same path.
    pub path: Path,
    /// The MTU that its initiators must have, if that is not the port's.
    pub mtu: Option<u32>,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl DcTarget {
    /// What to tell initiators, besides the key.
    pub fn address(&self) -> Address {
        self.address
    }
}

/// No query says whether a device has DC. The kernel refuses the QP if not.
pub(super) fn refusal(error: Error) -> Error {
    match error.errno() {
        Some(libc::EOPNOTSUPP) => Error::Unsupported("the DC transport"),
        _ => error,
    }
}

impl Device {
    /// How many READs and atomics a DC initiator may have in flight, and a target answers at once.
    ///
    /// DC has limits of its own (`validate_rd_atomic` in Linux). Only recent releases of libmlx5
    /// report them, so this asks firmware as they do. One without DevX does not answer.
    pub(super) fn dc_reads(&self) -> u8 {
        // `query_hca_cap_in`, for the current general capabilities.
        const QUERY: [u8; 16] = [1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
        const HEADER: usize = 16;
        // The bytes of `cmd_hca_cap` that end in `log_max_ra_req_dc` and `log_max_ra_res_dc`.
        const LOGARITHMS: [usize; 2] = [0x25, 0x27];

        let (context, mut answer) = (&self.0, [0_u8; HEADER + 4096]);
        // SAFETY: the context is open, and both buffers are as long as stated.
        let code = self.direct("DC").map(|direct| unsafe {
            let (query, to) = (QUERY.as_ptr().cast(), answer.as_mut_ptr().cast());
            direct.mlx5dv_devx_general_cmd(
                context.handle.raw(),
                query,
                QUERY.len(),
                to,
                answer.len(),
            )
        });
        let of_rc = context.limits.max_qp_rd_atom.clamp(0, 128) as u8;
        let limits = LOGARITHMS.map(|at| 1 << (answer[HEADER + at] & 0x3f).min(7));
        (limits.into_iter().filter(|_| matches!(code, Ok(0)))).fold(of_rc, u8::min)
    }

    /// Creates a DC target that is ready for messages. Its receives complete on `cq`.
    pub fn dc_target(
        &self,
        receives: &SharedReceiveQueue,
        cq: &mut CompletionQueue,
        access_key: u64,
    ) -> Result<DcTarget, Error> {
        self.dc_target_with(receives, cq, access_key, &DcTargetOptions::default())
    }

    /// As [`dc_target`](Self::dc_target), with a path or an MTU.
    pub fn dc_target_with(
        &self,
        receives: &SharedReceiveQueue,
        cq: &mut CompletionQueue,
        access_key: u64,
        options: &DcTargetOptions,
    ) -> Result<DcTarget, Error> {
        let direct = self.direct("DC")?;
        cq.site().free_closed()?;
        for owner in [&cq.parts.device, &receives.parts.device] {
            ensure_match(std::sync::Arc::ptr_eq(&self.0, &owner.0), OTHER_DEVICE)?;
        }
        receives.parts.require_basic()?;
        let mut address = self.address_of(0, sys::IBV_QPT_DRIVER);
        address.max_reads = self.dc_reads();
        options.mtu.map_or(Ok(()), |mtu| address.lower_mtu(mtu))?;
        let attributes = self.connection_attributes(&address, &address, &options.path)?;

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
            let made = direct.mlx5dv_create_qp(self.0.handle.raw(), &mut request, &mut mlx5);
            Handle::own(made, api.ibv_destroy_qp)
        };
        let handle = handle.ok_or_else(|| refusal(self.qp_refusal("mlx5dv_create_qp")))?;

        let to_receive = sys::IBV_QP_MIN_RNR_TIMER | sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU;
        self.start_target(&handle, attributes, to_receive)?;
        // SAFETY: the target is live, and has its number now.
        address.qp_number = unsafe { (*handle.raw()).qp_num };
        cq.site().free_closed()?;

        let (mut closer, source) = (Closer::new(self), receives.parts.clone());
        // A tuple drops in order: the target before its queues.
        closer.object = Some(std::boxed::Box::new((
            handle,
            source.clone(),
            cq.parts.clone(),
        )));
        let queues = Queues {
            sends: None,
            receives: Receives::Shared(source.clone()),
        };
        (cq.roster).join(&mut closer, address.qp_number, queues, source)?;
        cq.site().admit();
        Ok(DcTarget {
            address,
            _closer: closer,
        })
    }
}

impl<D: Borrow<Doorbell>> QueuePair<DC, D> {
    /// Prepares to send to a target. The result suits any DC initiator of this device that was
    /// created like this one.
    ///
    /// `path` chooses the `traffic_class` and `hop_limit`. Its other fields are the
    /// [initiator's](super::QueuePairBuilder::path), and are refused if they are set to anything
    /// else. A field at its default is the initiator's too.
    ///
    /// If the target's `max_reads` is below this QP's, each READ and atomic to it is fenced, so
    /// that one is in flight at a time. An initiator created with the target's has no such wait.
    pub fn destination(
        &self,
        target: &Address,
        access_key: u64,
        path: &Path,
    ) -> Result<DcDestination, Error> {
        const FIXED: &str =
            "a DC initiator has one for all its targets, so create it with this `path`";
        let (device, own, usual) = (&self.parts.device, &self.address, Path::default());
        path.require_retries(&self.path, FIXED)?;
        if ![usual.service_level, self.path.service_level].contains(&path.service_level) {
            return Err(Error::NoEffect {
                setting: "service_level",
                because: FIXED,
            });
        }
        let mut merged = self.path;
        if path.traffic_class != usual.traffic_class {
            merged.traffic_class = path.traffic_class;
        }
        if path.hop_limit != usual.hop_limit {
            merged.hop_limit = path.hop_limit;
        }
        let route = device.route(own, target, &merged)?;
        ensure_match(
            own.mtu == target.mtu,
            "a DC initiator and its target need the same MTU: create the one that has the larger \
             with the other's `mtu`",
        )?;
        let vector = device.address_vector(route)?;
        Ok(DcDestination {
            is_shallow: target.max_reads < own.max_reads,
            ..DcDestination::new(vector, target.qp_number, access_key)
        })
    }
}
