//! The state of an attached QP and CQ. Each `Cell` belongs to the holder of its queue's lock.

use core::cell::Cell;
use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU16, AtomicU64};
use std::boxed::Box;
use std::sync::{Arc, OnceLock};

use crate::efa::cqe::Cqe;
use crate::efa::mmio;
use crate::efa::wqe::control;
use crate::ibv_compat::efa::ids::Ids;
use crate::ibv_compat::lock::Lock;
use crate::verbs::sys::*;

/// libefa's calls, which are the same for all its contexts.
pub(super) struct Stock(pub ibv_context_ops);

pub(super) static STOCK: OnceLock<Stock> = OnceLock::new();

/// Calls libefa, for a queue that is not attached.
macro_rules! stock {
    ($call:ident($($argument:expr),*)) => {
        $crate::ibv_compat::stock::call!(
            $crate::ibv_compat::efa::queues::STOCK.get().and_then(|stock| stock.0.$call),
            $($argument),*
        )
    };
}
pub(super) use stock;

/// Adds to a count that only the holder of a lock changes, and any thread reads.
#[inline(always)]
pub(super) fn count(counter: &AtomicU64, more: u32) {
    counter.store(counter.load(Relaxed) + u64::from(more), Relaxed);
}

pub(super) struct SendQueue {
    pub lock: Lock,
    pub ids: Ids,
    pub ring: *mut u8,
    pub doorbell: *mut u32,
    pub entries: u32,
    /// In a WQE: 8 or 16.
    pub words: usize,
    pub max_batch: u32,
    pub max_buffers: usize,
    pub max_inline: usize,
    pub inline_writes: bool,
    /// `IBV_SEND_SIGNALED` if the QP has `sq_sig_all`.
    pub implied_flags: u32,
    /// The requests that the device has been told of.
    pub rung: Cell<u32>,
    pub total: AtomicU64,
    /// The WQEs since `ibv_wr_start`, after one that takes what is meant for a refused request. A
    /// store to the ring would be final.
    pub staging: Box<[Cell<u64>]>,
    pub staged: Cell<u32>,
    pub current: Cell<*mut u64>,
    pub errno: Cell<c_int>,
}

impl SendQueue {
    /// Locks the queue, and keeps the WQEs to come after the last doorbell (`mmio_wc_spinlock`).
    #[inline(always)]
    pub fn open(&self) {
        self.lock.take();
        // On x86-64 the locked instruction is that barrier.
        if !(cfg!(target_arch = "x86_64") && self.lock.is_needed()) {
            mmio::fence();
        }
    }

    /// Why the `nth` request cannot be posted, in the order of `efa_post_send_validate`.
    #[inline(always)]
    pub fn admit(&self, state: ibv_qp_state, flags: u32, nth: u32) -> Result<(), c_int> {
        let is_signalled = (flags | self.implied_flags) & !IBV_SEND_INLINE == IBV_SEND_SIGNALED;
        if !matches!(state, IBV_QPS_RTS | IBV_QPS_SQD) || !is_signalled {
            return Err(libc::EINVAL);
        }
        self.ids.has_room_for(nth).then_some(()).ok_or(libc::ENOMEM)
    }

    /// The `req_id` and the phase of the `nth` request, which has been admitted.
    #[inline(always)]
    pub fn identify(&self, nth: u32, wr_id: u64) -> u64 {
        let phase = if nth & self.entries == 0 {
            0
        } else {
            control::PHASE
        };
        u64::from(self.ids.take(nth, wr_id)) | phase
    }

    /// Stores the `nth` request, after a doorbell if the device's batch is full.
    #[inline(always)]
    pub fn store(&self, nth: u32, first: [u64; 8], second: impl FnOnce() -> [u64; 8]) {
        if nth.wrapping_sub(self.rung.get()) == self.max_batch {
            self.ring_to(nth);
            mmio::fence();
        }
        // SAFETY: the slot lies in the ring, which is aligned and lives as long as the QP.
        unsafe {
            let slot = self
                .ring
                .add((nth & (self.entries - 1)) as usize * self.words * 8);
            mmio::write_line(slot, first);
            if self.words > 8 {
                mmio::write_line(slot.add(64), second());
            }
        }
    }

    #[inline(always)]
    fn ring_to(&self, end: u32) {
        count(&self.total, end.wrapping_sub(self.rung.replace(end)));
        mmio::fence();
        // SAFETY: the doorbell lives as long as the QP.
        unsafe { mmio::write_doorbell(self.doorbell, end & 0xffff) };
    }

    /// Rings for the requests before `end`, and unlocks the queue.
    #[inline(always)]
    pub fn close(&self, end: u32) {
        if end != self.rung.get() {
            self.ring_to(end);
        }
        self.lock.release();
    }
}

pub(super) struct ReceiveQueue {
    pub lock: Lock,
    pub ids: Ids,
    pub ring: *mut [u64; 2],
    pub doorbell: *mut u32,
    pub mask: u32,
    pub max_buffers: usize,
    pub requests: Cell<u32>,
    pub descriptors: Cell<u32>,
    pub total: AtomicU64,
}

pub(super) struct Qp {
    pub sends: SendQueue,
    pub receives: ReceiveQueue,
    /// Those of its sends and its receives, which a program may destroy as soon as it has gone.
    pub cqs: [Arc<Cq>; 2],
}

impl Qp {
    /// Where a QP points to its state: libefa makes each an extended one, and leaves this at 0.
    ///
    /// # Safety
    /// The QP is a live one of libefa.
    #[inline(always)]
    pub unsafe fn place(qp: *mut ibv_qp) -> *mut *const Self {
        // SAFETY: the field lies within libefa's struct.
        unsafe { (&raw mut (*qp.cast::<ibv_qp_ex>()).comp_mask).cast() }
    }

    /// # Safety
    /// The QP is one of libefa that outlives the result.
    #[inline(always)]
    pub unsafe fn of<'q>(qp: *mut ibv_qp) -> Option<&'q Self> {
        // SAFETY: the place is null, or holds state that lives as long as the QP.
        unsafe { (*Self::place(qp)).as_ref() }
    }
}

/// A work queue's place in its CQ.
#[derive(Default)]
pub(super) struct Listing {
    pub ids: AtomicPtr<Ids>,
    pub generation: AtomicU16,
}

pub(super) struct Cq {
    pub lock: Lock,
    /// The program has promised that extended polls need no lock.
    pub is_single_threaded: bool,
    /// Its parent domain, if that has a thread domain.
    pub thread_domain: *mut ibv_pd,
    pub ring: *const Cqe,
    pub entries: u64,
    /// Null if it has none.
    pub doorbell: *mut u32,
    pub consumed: AtomicU64,
    /// libefa's count of the events that the program has read.
    pub events: *const u8,
    /// By the low bits of a QP number, and then by kind. Their count is a power of two.
    pub listings: Box<[Listing]>,
    /// The entry of an extended poll.
    pub current: Cell<Cqe>,
}

// SAFETY: its pointers are to memory of no one thread, and verbs lets only the holder of the lock,
// or the one thread that the program has promised, touch `current`.
unsafe impl Send for Cq {}
// SAFETY: as for `Send`.
unsafe impl Sync for Cq {}

impl Cq {
    /// Where a CQ points to its state: a call for tag matching, which no EFA has.
    ///
    /// # Safety
    /// The CQ is a live one of libefa, which makes each an extended one.
    #[inline(always)]
    pub unsafe fn place(cq: *mut ibv_cq) -> *mut *const Self {
        // SAFETY: the field lies within libefa's struct.
        unsafe { (&raw mut (*cq.cast::<ibv_cq_ex>()).read_tm_info).cast() }
    }

    /// # Safety
    /// The CQ is one of libefa that outlives the result.
    #[inline(always)]
    pub unsafe fn of<'c>(cq: *mut ibv_cq) -> Option<&'c Self> {
        // SAFETY: the place is null, or holds state that lives as long as the CQ.
        unsafe { (*Self::place(cq)).as_ref() }
    }

    #[inline(always)]
    pub fn listing(&self, qp_number: u16, is_receive: bool) -> &Listing {
        let at = (2 * usize::from(qp_number) + usize::from(is_receive)) & (self.listings.len() - 1);
        // SAFETY: their count is a power of two, so the mask keeps the index below it.
        unsafe { self.listings.get_unchecked(at) }
    }
}
