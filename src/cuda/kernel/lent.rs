//! An RC QP whose rings a GPU drives. The CPU sets it up, and only looks at its CQEs.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Acquire;

use crate::mlx5::SND_DBR;
use crate::mlx5::cqe::{CQE_BYTES, Cqe, Tail, opcode};
use crate::mlx5::operation::Operation;
use crate::mlx5::wqe::{self, BLOCK_BYTES, SEGMENTS_PER_BLOCK};
use crate::queue::cq::outcome::Failure;
use crate::queue::cq::ring::Capacity;
use crate::queue::transport::RC;
use crate::verbs::completion::ring_of;
use crate::verbs::error::ensure_match;
use crate::verbs::handle::{Handle, api};
use crate::verbs::{CompletionQueue, Device, Error, QueuePair, exposed, internal, sys};

pub(super) const FEATURE: &str = "a QP for kernels";

/// Each WQE is one signalled block, and the CQ is as long as the ring. So CQE n belongs to WQE n, and
/// nobody need tell the NIC which have been read.
pub(super) struct LentQueuePair {
    // Fields drop in order.
    /// For connecting. The CPU never posts to it.
    pub qp: QueuePair<RC>,
    _cq: CompletionQueue,
    _cq_handle: Handle<sys::ibv_cq>,
    pub depth: u32,
    pub ring: *mut [u8],
    pub completions: *mut [u8],
    pub record: *mut u32,
    pub register: *mut u8,
    pub has_atomics: bool,
}

// SAFETY: the rings are tied to no thread.
unsafe impl Send for LentQueuePair {}

/// The CQ has `entries`, a power of two, of 64 bytes whatever `MLX5_CQE_SIZE` says.
fn create_cq(device: &Device, entries: u32) -> Result<Handle<sys::ibv_cq>, Error> {
    let (api, direct) = (api()?, device.direct(FEATURE)?);
    let mut request = sys::ibv_cq_init_attr_ex {
        // libmlx5 adds one, and rounds up (`create_cq`).
        cqe: entries - 1,
        comp_mask: sys::IBV_CQ_INIT_ATTR_MASK_FLAGS,
        flags: sys::IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
        ..Default::default()
    };
    let mut mlx5 = sys::mlx5dv_cq_init_attr {
        comp_mask: sys::MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE.into(),
        cqe_size: CQE_BYTES as u16,
        ..Default::default()
    };
    // SAFETY: the context is open, an extended CQ starts with a classic one, and it is ours alone.
    let handle = unsafe {
        let cq = direct.mlx5dv_create_cq((*device.as_raw()).context, &mut request, &mut mlx5);
        Handle::own(cq.cast(), api.ibv_destroy_cq)
    };
    let limit = "the device has reached its `max_cq`, or memory is short";
    handle.ok_or_else(|| Error::last_pinning("ibv_create_cq", limit))
}

impl LentQueuePair {
    /// `depth` is a power of two. With `own_register`, no other QP rings its register, or the error is
    /// [`Error::NoRegister`].
    pub fn new(device: &Device, depth: u32, own_register: bool) -> Result<Self, Error> {
        let cq_handle = create_cq(device, depth)?;
        // SAFETY: the CQ is new, and drops after the result and its QP.
        let mut cq =
            unsafe { device.adopt_completion_queue(cq_handle.raw(), Capacity::Unchecked) }?;
        let domain = own_register.then(|| device.thread_domain()).transpose()?;
        let mut builder = (device.queue_pair::<RC>().blueflame(false))
            .send_depth(depth)
            .max_inline(wqe::inline_room(SEGMENTS_PER_BLOCK - 2));
        if let Some(domain) = &domain {
            domain.require_exclusive()?;
            builder = builder.alone_in(domain);
        }
        let qp = builder.create_sender(&mut cq)?;
        // SAFETY: both are live objects of libmlx5.
        let (rings, entries) = unsafe {
            let entries = ring_of(cq_handle.raw(), Capacity::Unchecked)?;
            (exposed::qp(qp.as_raw())?, entries)
        };
        ensure_match(
            [rings.sq.wqe_cnt, entries.entries] == [depth; 2],
            "libmlx5 gave the rings of a QP for kernels other sizes than it was asked for",
        )?;
        let bytes = |start, each| core::ptr::slice_from_raw_parts_mut(start, depth as usize * each);
        Ok(Self {
            qp,
            _cq: cq,
            _cq_handle: cq_handle,
            depth,
            ring: bytes(rings.sq.buf.cast(), BLOCK_BYTES),
            completions: bytes(entries.buffer, CQE_BYTES),
            record: rings.dbrec.wrapping_add(SND_DBR),
            register: rings.bf.reg.cast(),
            has_atomics: internal::attributes(device).atomic_cap != sys::IBV_ATOMIC_NONE,
        })
    }

    /// Stops the NIC's work on it, and frees nothing.
    pub fn halt(&self) {
        let mut attributes = sys::ibv_qp_attr {
            qp_state: sys::IBV_QPS_ERR,
            ..Default::default()
        };
        let (qp, mask) = (self.qp.as_raw(), sys::IBV_QP_STATE as i32);
        // SAFETY: the QP is live. This fails only if the device has, and then it has stopped too.
        let _ = api().map(|api| unsafe { api.ibv_modify_qp(qp, &mut attributes, mask) });
    }

    /// The CQE in the place of WQE `index`'s, and its last word.
    fn entry(&self, index: u32) -> (*mut Cqe, Tail) {
        let entry = (self.completions.cast::<Cqe>()).wrapping_add((index % self.depth) as usize);
        // SAFETY: the entry is in the ring and aligned, and any word is a tail.
        let tail = unsafe {
            let word = AtomicU64::from_ptr((&raw mut (*entry).tail).cast());
            core::mem::transmute::<u64, Tail>(word.load(Acquire))
        };
        crate::arch::after_owner_read();
        (entry, tail)
    }

    /// Whether WQE `index`, which is the newest, has succeeded.
    pub fn has_completed(&self, index: u32) -> bool {
        let (_, tail) = self.entry(index);
        tail.opcode() == opcode::REQ && tail.wqe_counter() == index as u16
    }

    fn failure_at(&self, index: u32) -> Option<Failure> {
        let (entry, tail) = self.entry(index);
        (!matches!(tail.opcode(), opcode::REQ | opcode::INVALID)).then(|| {
            // SAFETY: the NIC has finished writing the entry.
            let fields = unsafe { entry.read_volatile() };
            let operation = Operation::of_wqe(tail.wqe_opcode());
            Failure::new(tail.wqe_counter().into(), operation, tail, &fields)
        })
    }

    /// The request that failed first. Its CQE stays, since no WQE may then take its slot.
    pub fn failure(&self) -> Option<Failure> {
        let any = (0..self.depth).find_map(|index| self.failure_at(index))?;
        let earlier = (1..self.depth).map_while(|back| {
            let counter = (any.id as u16).wrapping_sub(back as u16);
            (self.failure_at(counter.into())).filter(|failure| failure.id == u64::from(counter))
        });
        earlier.last().or(Some(any))
    }
}
