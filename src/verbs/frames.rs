//! Setting up a queue that receives raw Ethernet frames.

use core::fmt;

use super::completion::{create_cq, ring_of};
use super::create::NO_MORE_QPS;
use super::error::{ensure_match, in_range, status};
use super::exposed;
use super::handle::{Handle, Lines, extended};
use super::timestamps::Timestamps;
use super::{Device, Error, LinkLayer, sys};
use crate::clock::Clock;
use crate::error::PostError;
use crate::ext::frames::{Frame, FrameRing};
use crate::queue::cq::outcome::CompletionError;
use crate::queue::cq::ring::Capacity;
use crate::region::local::Region;

const NO_RAW: Error = Error::Unsupported("raw Ethernet");

/// The shape of a [`FrameQueue`], and which frames it gets. Fill it in with `..Default::default()`.
#[derive(Clone, Copy, Debug)]
pub struct FrameOptions {
    /// How many buffers there are: a power of two, 256 by default.
    pub buffers: u32,
    /// 1, the default, gives each frame a buffer of its own. More, a power of two such as 512, makes
    /// the queue striding: the NIC packs frames into each buffer, each in as many strides as it needs.
    pub strides: u32,
    /// The bytes in a stride, a power of two from 64; or in a buffer that takes one frame. 2048 by
    /// default.
    pub stride_bytes: u32,
    /// Take the frames for this address, which the kernel then does not get. The default is a copy
    /// of every frame that the port sends or receives.
    pub destination: Option<[u8; 6]>,
    /// Let the NIC compress runs of completions, which spares PCIe and costs CPU time. Frames then
    /// have no timestamps of their own, so [`FrameQueue::clock`] is refused.
    pub compression: bool,
    #[doc(hidden)]
    pub _more: crate::non_exhaustive::NonExhaustive,
}

impl Default for FrameOptions {
    fn default() -> Self {
        Self {
            buffers: 256,
            strides: 1,
            stride_bytes: 2048,
            destination: None,
            compression: false,
            _more: crate::non_exhaustive::NonExhaustive,
        }
    }
}

impl FrameOptions {
    /// How long the region must be.
    pub fn region_len(&self) -> usize {
        (self.buffers as usize * self.strides as usize).saturating_mul(self.stride_bytes as usize)
    }
}

/// Receives raw Ethernet frames: see [`ringbell::FrameQueue`](crate::FrameQueue).
pub struct FrameQueue {
    pub(super) core: crate::ext::frames::FrameQueue<'static>,
    timestamps: Option<Timestamps>,
    // Fields drop in order: each before what it depends on.
    _flow: Handle<sys::ibv_flow>,
    _qp: Handle<sys::ibv_qp>,
    _table: Handle<sys::ibv_rwq_ind_table>,
    _queue: Handle<sys::ibv_wq>,
    _cq: Handle<sys::ibv_cq>,
    _storage: Lines,
    device: Device,
}

/// The error of a call that only a privileged process may make.
pub(super) fn refusal(error: Error) -> Error {
    match error.errno() {
        Some(libc::EPERM) => {
            Error::Unsupported("raw Ethernet for this process: run it as root, or with CAP_NET_RAW")
        }
        _ => error,
    }
}

impl Device {
    pub(super) fn require_ethernet(&self) -> Result<(), Error> {
        self.direct("raw Ethernet")?;
        (self.port().link_layer == LinkLayer::Ethernet)
            .then_some(())
            .ok_or(Error::Unsupported("raw Ethernet on an InfiniBand port"))
    }

    fn striding(&self, options: &FrameOptions) -> Result<sys::mlx5dv_wq_init_attr, Error> {
        let mut mlx5 = sys::mlx5dv_wq_init_attr::default();
        if options.strides == 1 {
            return Ok(mlx5);
        }
        let limits = (self.mlx5_attributes(sys::MLX5DV_CONTEXT_MASK_STRIDING_RQ)?).striding_rq_caps;
        if limits.supported_qpts >> sys::IBV_QPT_RAW_PACKET & 1 == 0 {
            return Err(Error::Unsupported("striding receive queues"));
        }
        ensure_match(
            options.strides.is_power_of_two() && options.stride_bytes.is_power_of_two(),
            "a striding queue's `strides` and `stride_bytes` must be powers of two",
        )?;
        let (fewest, most) = (
            limits.min_single_wqe_log_num_of_strides,
            limits.max_single_wqe_log_num_of_strides,
        );
        in_range("strides", options.strides, 1 << fewest, 1 << most)?;
        let (fewest, most) = (
            limits.min_single_stride_log_num_of_bytes,
            limits.max_single_stride_log_num_of_bytes,
        );
        in_range("stride_bytes", options.stride_bytes, 1 << fewest, 1 << most)?;
        mlx5.comp_mask = sys::MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ.into();
        mlx5.striding_rq_attrs.single_wqe_log_num_of_strides = options.strides.ilog2();
        mlx5.striding_rq_attrs.single_stride_log_num_of_bytes = options.stride_bytes.ilog2();
        Ok(mlx5)
    }

    /// Starts to receive frames into `region`, host or device. It needs `CAP_NET_RAW`.
    ///
    /// Drop the queue before the region, or it fails at the next frame.
    pub fn frame_queue<M>(
        &self,
        region: &Region<'_, M>,
        options: &FrameOptions,
    ) -> Result<FrameQueue, Error> {
        super::adopt::refuse_signatures("MLX5_RWQ_SIGNATURE")?;
        self.require_ethernet()?;
        in_range("buffers", options.buffers, 1, 1 << 15)?;
        ensure_match(
            options.buffers.is_power_of_two(),
            "the number of buffers must be a power of two",
        )?;
        let (mut mlx5, compression) = (self.striding(options)?, options.compression);
        let timestamps = (!compression).then(|| Timestamps::of(self)).transpose()?;
        let frames = options.buffers.saturating_mul(options.strides);
        let cq = create_cq(self, frames, None, timestamps, compression)?;
        let mut request = sys::ibv_wq_init_attr {
            wq_type: sys::IBV_WQT_RQ,
            max_wr: options.buffers,
            max_sge: 1,
            pd: self.as_raw(),
            cq: cq.raw(),
            ..Default::default()
        };
        let mut ready = sys::ibv_wq_attr {
            attr_mask: sys::IBV_WQ_ATTR_STATE,
            wq_state: sys::IBV_WQS_RDY,
            ..Default::default()
        };
        let context = self.0.handle.raw();
        // SAFETY: each request names live objects, and each handle gets its own destroy call. The
        // result keeps them and the storage with the core, which it never gives out.
        unsafe {
            let calls = extended(context);
            let (modify, destroy) = (*calls).modify_wq.zip((*calls).destroy_wq).ok_or(NO_RAW)?;
            let queue =
                self.direct("raw Ethernet")?
                    .mlx5dv_create_wq(context, &mut request, &mut mlx5);
            let queue = Handle::own(queue, destroy)
                .ok_or_else(|| refusal(Error::last_pinning("mlx5dv_create_wq", NO_MORE_QPS)))?;
            // This clears the record, so it comes before the first post.
            status("ibv_modify_wq", modify(queue.raw(), &mut ready))?;
            let exposed = exposed::rwq(queue.raw())?;
            ensure_match(
                exposed.wqe_cnt == options.buffers,
                "libmlx5 makes no ring so small: ask for 4 buffers or more",
            )?;
            let ring = FrameRing {
                buffer: exposed.buf.cast(),
                entries: exposed.wqe_cnt,
                entry_bytes: exposed.stride,
                record: exposed.dbrec,
                strides: options.strides,
                stride_bytes: options.stride_bytes,
                ..Default::default()
            };
            let storage = Lines::new(FrameRing::lines(ring.entries));
            let mut completions = ring_of(cq.raw(), Capacity::Reserved)?;
            completions.compressed = compression;
            let core = crate::ext::frames::FrameQueue::attach(
                &ring,
                &completions,
                region,
                storage.lend(),
            )?;
            let (table, qp) = self.front_of(&queue)?;
            Ok(FrameQueue {
                core,
                timestamps,
                _flow: self.steer(&qp, options.destination)?,
                _qp: qp,
                _table: table,
                _queue: queue,
                _cq: cq,
                _storage: storage,
                device: self.clone(),
            })
        }
    }

    /// A flow can lead only to a QP, so this makes one that spreads frames over the one queue.
    fn front_of(
        &self,
        queue: &Handle<sys::ibv_wq>,
    ) -> Result<(Handle<sys::ibv_rwq_ind_table>, Handle<sys::ibv_qp>), Error> {
        let (context, mut queues, mut key) = (self.0.handle.raw(), [queue.raw()], [0; 40]);
        let mut request = sys::ibv_rwq_ind_table_init_attr {
            ind_tbl: queues.as_mut_ptr(),
            ..Default::default()
        };
        // SAFETY: each request names live objects, and each handle gets its own destroy call.
        unsafe {
            let calls = extended(context);
            let table = (*calls)
                .create_rwq_ind_table
                .zip((*calls).destroy_rwq_ind_table);
            let ((create, destroy), create_qp) = table.zip((*calls).create_qp_ex).ok_or(NO_RAW)?;
            let table = Handle::own(create(context, &mut request), destroy)
                .ok_or_else(|| Error::last("ibv_create_rwq_ind_table"))?;
            let mut request = sys::ibv_qp_init_attr_ex {
                qp_type: sys::IBV_QPT_RAW_PACKET,
                comp_mask: sys::IBV_QP_INIT_ATTR_PD
                    | sys::IBV_QP_INIT_ATTR_IND_TABLE
                    | sys::IBV_QP_INIT_ATTR_RX_HASH,
                pd: self.as_raw(),
                rwq_ind_tbl: table.raw(),
                rx_hash_conf: sys::ibv_rx_hash_conf {
                    rx_hash_function: sys::IBV_RX_HASH_FUNC_TOEPLITZ as u8,
                    rx_hash_key_len: key.len() as u8,
                    rx_hash_key: key.as_mut_ptr(),
                    rx_hash_fields_mask: 0,
                },
                ..Default::default()
            };
            let qp = Handle::own(create_qp(context, &mut request), self.0.api.ibv_destroy_qp);
            Ok((
                table,
                qp.ok_or_else(|| refusal(Error::last("ibv_create_qp_ex")))?,
            ))
        }
    }

    fn steer(
        &self,
        qp: &Handle<sys::ibv_qp>,
        destination: Option<[u8; 6]>,
    ) -> Result<Handle<sys::ibv_flow>, Error> {
        #[derive(Default)]
        #[repr(C)]
        struct Rule(sys::ibv_flow_attr, sys::ibv_flow_spec_eth);

        let mut rule = Rule::default();
        (rule.0.type_, rule.0.port) = (sys::IBV_FLOW_ATTR_SNIFFER, self.port().number);
        rule.0.size = size_of_val(&rule.0) as u16;
        if let Some(destination) = destination {
            (rule.0.type_, rule.0.num_of_specs) = (sys::IBV_FLOW_ATTR_NORMAL, 1);
            rule.0.size = size_of::<Rule>() as u16;
            (rule.1.type_, rule.1.size) = (sys::IBV_FLOW_SPEC_ETH, size_of_val(&rule.1) as u16);
            (rule.1.val.dst_mac, rule.1.mask.dst_mac) = (destination, [0xff; 6]);
        }
        // SAFETY: the QP is live, and the rule is followed by as many matches as it says.
        let flow = unsafe {
            let calls = extended(self.0.handle.raw());
            let (create, destroy) =
                ((*calls).ibv_create_flow.zip((*calls).ibv_destroy_flow)).ok_or(NO_RAW)?;
            Handle::own(create(qp.raw(), (&raw mut rule).cast()), destroy)
        };
        flow.ok_or_else(|| refusal(Error::last("ibv_create_flow")))
    }
}

impl FrameQueue {
    /// The next frame, if one has arrived. After a failure the queue receives no more.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Frame>, CompletionError> {
        self.core.poll()
    }

    /// Gives a frame's bytes back: see [`ringbell::FrameQueue::release`](crate::FrameQueue::release).
    #[inline(always)]
    pub fn release(&mut self, frame: Frame) -> Result<(), PostError> {
        self.core.release(frame)
    }

    /// As [`CompletionQueue::clock`](super::CompletionQueue::clock).
    pub fn clock(&self) -> Result<Clock, Error> {
        let missing = "compressed frames have no timestamps: create the queue without compression";
        (self.timestamps.ok_or(Error::Mismatch(missing))?).clock(&self.device)
    }
}

impl Drop for FrameQueue {
    fn drop(&mut self) {
        self.device.0.keep_events();
    }
}

impl fmt::Debug for FrameQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.core.fmt(f)
    }
}
