//! The private words of libmlx5 that ringbell reads, or keeps in step with its own.
//!
//! No call sets them. Each lies beside values that `mlx5dv_init_obj` reveals, and is used only once
//! a trial has shown that libmlx5 really does follow it.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::ibv_compat::objects::context::call;
use crate::ibv_compat::objects::cq::ring_of;
use crate::mlx5::consumer_record;
use crate::verbs::error::matching;
use crate::verbs::handle::{Handle, api};
use crate::verbs::{Error, sys};

const UNKNOWN: &str = "this release of libmlx5 keeps its CQs in a form that ringbell does not know: \
                       use the calls of ringbell.h, which need none of that";

/// An object's kind and its number, four bytes each, come before its verbs struct.
const BEFORE: usize = 8;

/// The offset in a CQ of the consumer index, with which libmlx5 arms and resizes it.
#[derive(Clone, Copy)]
pub(crate) struct PrivateIndex(usize);

impl PrivateIndex {
    pub unsafe fn find(
        context: *mut sys::ibv_context,
        stock: &sys::ibv_context_ops,
    ) -> Result<Self, Error> {
        const TRIAL: u32 = 0x12_3456;
        let (api, none) = (api()?, core::ptr::null_mut());
        // SAFETY: the scratch CQ is ours alone. It is a block from `calloc`, and is read within it.
        unsafe {
            let cq = api.ibv_create_cq(context, 1, none, none.cast(), 0);
            let _scratch =
                Handle::own(cq, api.ibv_destroy_cq).ok_or_else(|| Error::last("ibv_create_cq"))?;
            let ring = ring_of(cq, 0)?;
            let fits = |&at: &usize| {
                cq.byte_add(at - 4).cast::<[u32; 2]>().read() == [ring.cq_number, 0]
                    && Self(at).record_of(cq).read() == ring.record
            };
            let last = libc::malloc_usable_size(cq.cast()).saturating_sub(16);
            let mut places = (size_of::<sys::ibv_cq>()..=last).step_by(4);
            let found = Self(places.find(fits).ok_or(Error::Mismatch(UNKNOWN))?);

            // Even a poll that finds nothing writes the index to the doorbell record.
            let poll = || call!(stock.poll_cq, cq, 1, &mut Default::default());
            let (_, told) = found.poll_unseen(cq, TRIAL, poll);
            matching(told == consumer_record(TRIAL), UNKNOWN).map(|()| found)
        }
    }

    /// Lets libmlx5 `poll` a CQ that nothing else uses from `index`, unseen by the NIC, and gives
    /// what it would have told the NIC too.
    pub unsafe fn poll_unseen<R>(
        self,
        cq: *mut sys::ibv_cq,
        index: u32,
        poll: impl FnOnce() -> R,
    ) -> (R, u32) {
        let mut unseen = [0; 2];
        // SAFETY: `find` saw the record's pointer there, and it is put back.
        unsafe {
            let record = self.record_of(cq).replace(unseen.as_mut_ptr());
            self.of(cq).store(index, Relaxed);
            let result = poll();
            self.record_of(cq).write(record);
            (result, unseen[0])
        }
    }

    /// The place of the pointer to the doorbell record, which comes next.
    fn record_of(self, cq: *mut sys::ibv_cq) -> *mut *mut u32 {
        cq.wrapping_byte_add((self.0 + 4).next_multiple_of(8))
            .cast()
    }

    pub unsafe fn of<'c>(self, cq: *mut sys::ibv_cq) -> &'c AtomicU32 {
        // SAFETY: every CQ of one libmlx5 has the same layout.
        unsafe { AtomicU32::from_ptr(cq.byte_add(self.0).cast()) }
    }
}

pub(crate) unsafe fn srq_rings(srq: *mut sys::ibv_srq) -> Result<sys::mlx5dv_srq, Error> {
    let (mut request, mut exposed) = (sys::mlx5dv_obj::default(), sys::mlx5dv_srq::default());
    (request.srq.in_, request.srq.out) = (srq, &raw mut exposed);
    // SAFETY: the queue is live, and the output is zeroed.
    unsafe { crate::verbs::handle::expose(request, sys::MLX5DV_OBJ_SRQ) }.map(|()| exposed)
}

/// Where a new SRQ keeps the next entry to fill, which `mlx5dv_init_obj` reports to whoever asks.
pub(crate) unsafe fn srq_head(srq: *mut sys::ibv_srq, tail: u32) -> Option<*mut u32> {
    const BASIC_SRQ: u32 = 2;
    // SAFETY: nothing else uses the queue. It lies in a block from `calloc`, and is read within it.
    unsafe {
        let block = srq.byte_sub(BEFORE).cast::<u32>();
        (block.read() == BASIC_SRQ).then_some(())?;
        let last = libc::malloc_usable_size(block.cast()).saturating_sub(BEFORE + 16);
        let places = (size_of::<sys::ibv_srq>()..=last).step_by(4);
        (places.map(|at| srq.byte_add(at).cast::<u32>()))
            .filter(|place| place.cast::<[u32; 2]>().read() == [0, tail])
            .find(|place| {
                place.write(1);
                let followed = srq_rings(srq).is_ok_and(|rings| rings.head == 1);
                place.write(0);
                followed
            })
    }
}

/// Whether a new SRQ of `entries` has as many again after them, as its wait queue.
///
/// # Safety
/// `head` is from [`srq_head`], and the SRQ is live.
pub(crate) unsafe fn has_wait_queue(head: *mut u32, entries: u32) -> bool {
    // SAFETY: `srq_head` left room for the two words after the tail, which are that queue's ends.
    (unsafe { head.add(2).cast::<[u32; 2]>().read() }) == [entries, 2 * entries - 1]
}

/// The user index of a QP or a WQ, under CQE version 1.
///
/// # Safety
/// `queue` is a live one of libmlx5.
pub(crate) unsafe fn user_index<T>(queue: *mut T) -> u32 {
    // SAFETY: libmlx5 starts both kinds with the same two words.
    unsafe { queue.byte_sub(BEFORE).cast::<u32>().add(1).read() }
}
