//! Lets libmlx5 read the entries of its own QPs, on a ring that ringbell polls.
//!
//! libmlx5 finds an entry's QP through the context, whichever CQ holds the entry. So a copy in a CQ
//! that no NIC writes gives the same completion, and frees the same request.

use super::context::{self, call};
use super::cq::ring_of;
use crate::CompletionRing;
use crate::verbs::handle::{Handle, api};
use crate::verbs::{Error, sys};

pub(super) struct Interpreter {
    cq: Handle<sys::ibv_cq>,
    ring: CompletionRing,
}

impl Interpreter {
    pub unsafe fn new(context: *mut sys::ibv_context, entry_bytes: usize) -> Result<Self, Error> {
        let api = api()?;
        let mut request = sys::ibv_cq_init_attr_ex {
            cqe: 1,
            ..Default::default()
        };
        let mut mlx5 = sys::mlx5dv_cq_init_attr {
            comp_mask: sys::MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE.into(),
            cqe_size: entry_bytes as u16,
            ..Default::default()
        };
        // SAFETY: the context is open, and an extended CQ starts with a plain one.
        unsafe {
            let cq = api.mlx5dv_create_cq(context, &mut request, &mut mlx5);
            let cq = Handle::own(cq.cast(), api.ibv_destroy_cq)
                .ok_or_else(|| Error::last("mlx5dv_create_cq"))?;
            let ring = ring_of(cq.raw(), 0)?;
            Ok(Self { cq, ring })
        }
    }

    /// Says whether the entry made a completion. One of a QP that has been destroyed makes none.
    pub unsafe fn read(&mut self, entry: &[u8], completion: *mut sys::ibv_wc) -> bool {
        let (cq, len) = (self.cq.raw(), self.ring.entry_bytes as usize);
        // SAFETY: the CQ and its first entry are ours alone, and the entry has the ring's size. The
        // second entry is never written, so libmlx5 stops there.
        unsafe {
            let context = context::of((*cq).context);
            self.ring
                .buffer
                .copy_from_nonoverlapping(entry.as_ptr(), len);
            // The owner bit of the first lap.
            *self.ring.buffer.add(len - 1) &= !1;
            let poll = || call!(context.stock.poll_cq, cq, 1, completion);
            context.trials().private_index.poll_unseen(cq, 0, poll).0 == 1
        }
    }
}
