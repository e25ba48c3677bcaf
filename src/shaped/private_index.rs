//! libmlx5's own consumer index of a CQ, which it uses to arm and to resize.
//!
//! No call reads or sets it. It lies between two values that `mlx5dv_init_obj` reveals, and is used
//! only once a scratch CQ has shown that libmlx5 really does follow it.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::context::call;
use super::cq::ring_of;
use crate::mlx5::consumer_record;
use crate::verbs::error::matching;
use crate::verbs::handle::{Handle, api};
use crate::verbs::{Error, sys};

const UNKNOWN: &str = "this release of libmlx5 keeps its CQs in a form that ringbell does not know: \
                       use the calls of ringbell.h, which need none of that";

/// Its offset in a CQ.
#[derive(Clone, Copy)]
pub(super) struct PrivateIndex(usize);

impl PrivateIndex {
    /// The context's table is still libmlx5's.
    pub unsafe fn find(context: *mut sys::ibv_context) -> Result<Self, Error> {
        const TRIAL: u32 = 0x12_3456;
        let (api, none) = (api()?, core::ptr::null_mut());
        // SAFETY: the scratch CQ is ours alone. It is a block from `calloc`, and is read within it.
        unsafe {
            let cq = api.ibv_create_cq(context, 1, none, none.cast(), 0);
            let _scratch = Handle::own(cq, api.ibv_destroy_cq)
                .ok_or_else(|| Error::last_pinning("ibv_create_cq"))?;
            let ring = ring_of(cq, 0)?;
            let fits = |&at: &usize| {
                cq.byte_add(at - 4).cast::<[u32; 2]>().read() == [ring.cq_number, 0]
                    && cq
                        .byte_add((at + 4).next_multiple_of(8))
                        .cast::<*mut u32>()
                        .read()
                        == ring.record
            };
            let last = libc::malloc_usable_size(cq.cast()).saturating_sub(16);
            let mut places = (size_of::<sys::ibv_cq>()..=last).step_by(4);
            let found = Self(places.find(fits).ok_or(Error::Mismatch(UNKNOWN))?);

            // Even a poll that finds nothing writes the index to the doorbell record.
            found.of(cq).store(TRIAL, Relaxed);
            call!((*context).ops.poll_cq, cq, 1, &mut Default::default());
            let followed = ring.record.read_volatile() == consumer_record(TRIAL);
            matching(followed, UNKNOWN).map(|()| found)
        }
    }

    pub unsafe fn of<'c>(self, cq: *mut sys::ibv_cq) -> &'c AtomicU32 {
        // SAFETY: every CQ of one libmlx5 has the same layout.
        unsafe { AtomicU32::from_ptr(cq.byte_add(self.0).cast()) }
    }
}
