//! The private words of libmlx5 that ringbell reads or keeps in step with its own, and the spare
//! ones that it borrows. docs/libmlx5.md says where each comes from.
//!
//! No call sets the private ones. Those that ringbell writes lie beside values that
//! `mlx5dv_init_obj` reveals, and are used only once a probe has shown that libmlx5 follows them.

use core::mem::offset_of;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use crate::ibv_compat::stock::{call, cq_ring};
use crate::mlx5::consumer_record;
use crate::mlx5::wqe::ADDRESS_VECTOR_BYTES;
use crate::verbs::error::{Error, ensure_match};
use crate::verbs::exposed;
use crate::verbs::handle::{Handle, api};
use crate::verbs::sys;

const UNKNOWN: &str = "this release of libmlx5 keeps its CQs in a form that ringbell does not know: \
                       use the calls of ringbell.h, which need none of that";

/// `mlx5_resource`, an object's kind and its number, comes before its verbs struct.
const BEFORE: usize = 8;

/// The offset of `mlx5_cq.cons_index`, with which libmlx5 arms and resizes a CQ.
#[derive(Clone, Copy)]
pub(crate) struct PrivateIndex(usize);

impl PrivateIndex {
    /// # Safety
    /// The context is an open one of libmlx5, and `stock` is libmlx5's table for it.
    pub unsafe fn find(
        context: *mut sys::ibv_context,
        stock: &sys::ibv_context_ops,
    ) -> Result<Self, Error> {
        const PROBE: u32 = 0x12_3456;
        let (api, none) = (api()?, core::ptr::null_mut());
        // SAFETY: the scratch CQ is ours alone. It is a block from `calloc`, and is read within it.
        unsafe {
            let cq = api.ibv_create_cq(context, 1, none, none.cast(), 0);
            let _scratch =
                Handle::own(cq, api.ibv_destroy_cq).ok_or_else(|| Error::last("ibv_create_cq"))?;
            let ring = cq_ring(cq, 0)?;
            let fits = |&at: &usize| {
                cq.byte_add(at - 4).cast::<[u32; 2]>().read() == [ring.cq_number, 0]
                    && Self(at).record_of(cq).read() == ring.record
            };
            let last = libc::malloc_usable_size(cq.cast()).saturating_sub(16);
            let mut places = (size_of::<sys::ibv_cq>()..=last).step_by(4);
            let found = Self(places.find(fits).ok_or(Error::Mismatch(UNKNOWN))?);

            // Even a poll that finds nothing writes the index to the doorbell record.
            let poll = || call!(stock.poll_cq, cq, 1, &mut Default::default());
            let (_, told) = found.poll_unseen(cq, PROBE, poll);
            ensure_match(told == consumer_record(PROBE), UNKNOWN).map(|()| found)
        }
    }

    /// Lets libmlx5 `poll` a CQ from `index`, unseen by the NIC, and gives what it would have told
    /// the NIC too.
    ///
    /// # Safety
    /// The CQ is a live one of libmlx5, and nothing else uses it during the call.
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

    /// # Safety
    /// The CQ is a live one of the libmlx5 in which the offset was found.
    pub unsafe fn of<'c>(self, cq: *mut sys::ibv_cq) -> &'c AtomicU32 {
        // SAFETY: every CQ of one libmlx5 has the same layout.
        unsafe { AtomicU32::from_ptr(cq.byte_add(self.0).cast()) }
    }
}

/// Where a new SRQ keeps `mlx5_srq.head`, the next entry to fill, which `mlx5dv_init_obj` reports
/// to whoever asks.
///
/// # Safety
/// The SRQ is a new one of libmlx5, and nothing else uses it during the call.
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
                let followed = exposed::srq(srq).is_ok_and(|rings| rings.head == 1);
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

/// Where the address vector is in every handle, or 0 until libmlx5 has been asked.
static VECTOR_OFFSET: AtomicUsize = AtomicUsize::new(0);

/// As [`address_vector`], unless that would need a call.
#[inline(always)]
pub(crate) fn known_address_vector(
    handle: *mut sys::ibv_ah,
) -> Option<*const [u8; ADDRESS_VECTOR_BYTES]> {
    let offset = VECTOR_OFFSET.load(Relaxed);
    (offset != 0).then(|| handle.wrapping_byte_add(offset).cast_const().cast())
}

/// Where libmlx5 keeps the address vector of a handle.
///
/// # Safety
/// The handle is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn address_vector(handle: *mut sys::ibv_ah) -> *const [u8; ADDRESS_VECTOR_BYTES] {
    /// # Safety
    /// The handle is a live one of libmlx5.
    #[cold]
    unsafe fn ask(handle: *mut sys::ibv_ah) -> *const [u8; ADDRESS_VECTOR_BYTES] {
        // SAFETY: the handle is live.
        let exposed = unsafe { exposed::ah(handle) }
            .expect("libmlx5 has been loaded, and exposes any handle of its own");
        VECTOR_OFFSET.store(exposed.av.addr() - handle.addr(), Relaxed);
        exposed.av.cast_const().cast()
    }
    // SAFETY: the handle is libmlx5's.
    known_address_vector(handle).unwrap_or_else(|| unsafe { ask(handle) })
}

// The places where ringbell keeps its own state, so that no call needs a lookup.

/// Two entries of a context's table that libibverbs no longer calls through.
///
/// # Safety
/// The context is open.
#[inline(always)]
pub(crate) unsafe fn context_spares<'c, T>(
    context: *mut sys::ibv_context,
) -> [&'c AtomicPtr<T>; 2] {
    // SAFETY: both fields are aligned pointers within the context.
    unsafe {
        let table = &raw mut (*context).ops;
        [
            AtomicPtr::from_ptr((&raw mut (*table)._compat_async_event).cast()),
            AtomicPtr::from_ptr((&raw mut (*table)._compat_detach_mcast).cast()),
        ]
    }
}

/// `comp_mask`, which libmlx5 leaves at 0. It makes every CQ an extended one.
///
/// # Safety
/// The CQ is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn cq_mark<'c>(cq: *mut sys::ibv_cq) -> &'c AtomicU32 {
    // SAFETY: the field is within every CQ of libmlx5.
    unsafe { AtomicU32::from_ptr(&raw mut (*cq.cast::<sys::ibv_cq_ex>()).comp_mask) }
}

/// The place of `read_tm_info`, which is spare in a CQ with no tag matching.
#[inline(always)]
pub(crate) fn cq_spare<T>(cq: *mut sys::ibv_cq) -> *mut *const T {
    (cq.wrapping_byte_add(offset_of!(sys::ibv_cq_ex, read_tm_info))).cast()
}

/// `comp_mask`, which libmlx5 leaves at 0. It makes every QP an extended one.
///
/// # Safety
/// The QP is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn qp_spare<'q, T>(qp: *mut sys::ibv_qp) -> &'q AtomicPtr<T> {
    // SAFETY: the field is within every QP of libmlx5, and has a pointer's size.
    unsafe { AtomicPtr::from_ptr((&raw mut (*qp.cast::<sys::ibv_qp_ex>()).comp_mask).cast()) }
}

/// The padding at the end of an `ibv_qp`, which libmlx5 allocates as zeros.
///
/// # Safety
/// The QP is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn qp_padding<'q>(qp: *mut sys::ibv_qp) -> &'q AtomicU32 {
    const PADDING: usize = offset_of!(sys::ibv_qp, events_completed) + 4;
    const { assert!(PADDING + 4 == size_of::<sys::ibv_qp>()) };
    // SAFETY: it is aligned and within the struct, and nothing else uses it.
    unsafe { AtomicU32::from_ptr(qp.byte_add(PADDING).cast()) }
}

/// The padding after two fields of an `ibv_srq`, which libmlx5 allocates as zeros.
///
/// # Safety
/// The SRQ is a live one of libmlx5.
#[inline(always)]
pub(crate) unsafe fn srq_padding<'s>(srq: *mut sys::ibv_srq) -> [&'s AtomicU32; 2] {
    const LOW: usize = offset_of!(sys::ibv_srq, handle) + 4;
    const HIGH: usize = offset_of!(sys::ibv_srq, events_completed) + 4;
    const { assert!(LOW + 4 == offset_of!(sys::ibv_srq, mutex)) };
    const { assert!(HIGH + 4 == size_of::<sys::ibv_srq>()) };
    // SAFETY: both are aligned and within the struct, and nothing else uses them.
    [LOW, HIGH].map(|at| unsafe { AtomicU32::from_ptr(srq.byte_add(at).cast()) })
}
