//! Lets libmlx5 read the entries of its own QPs, on a ring that ringbell polls.
//!
//! libmlx5 finds an entry's QP through the context, whichever CQ holds the entry. So a copy in a CQ
//! that no NIC writes gives the same completion, and frees the same request.

use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::entry::Entry;
use crate::ibv_compat::stock::{call, cq_ring};
use crate::queue::cq::ring::CompletionRing;
use crate::verbs::error::Error;
use crate::verbs::handle::{self, Handle, api};
use crate::verbs::sys::*;

pub(crate) struct ShadowCq {
    cq: Handle<ibv_cq>,
    ring: CompletionRing,
}

impl ShadowCq {
    /// It has the readers that `like` has.
    ///
    /// # Safety
    /// The context of `like` is prepared, and outlives the result.
    pub unsafe fn new(like: &ibv_cq_ex, entry_bytes: usize) -> Result<Self, Error> {
        macro_rules! flags {
            ($($reader:ident $flag:ident)*) => { 0 $(| like.$reader.map_or(0, |_| $flag))* };
        }
        let flags = flags! {
            read_byte_len IBV_WC_EX_WITH_BYTE_LEN
            read_imm_data IBV_WC_EX_WITH_IMM
            read_qp_num IBV_WC_EX_WITH_QP_NUM
            read_src_qp IBV_WC_EX_WITH_SRC_QP
            read_slid IBV_WC_EX_WITH_SLID
            read_sl IBV_WC_EX_WITH_SL
            read_dlid_path_bits IBV_WC_EX_WITH_DLID_PATH_BITS
            read_completion_ts IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
            read_cvlan IBV_WC_EX_WITH_CVLAN
            read_flow_tag IBV_WC_EX_WITH_FLOW_TAG
            read_tm_info IBV_WC_EX_WITH_TM_INFO
            read_completion_wallclock_ns IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK
        };
        let api = api()?;
        let mut request = ibv_cq_init_attr_ex {
            cqe: 1,
            wc_flags: flags.into(),
            ..Default::default()
        };
        let mut mlx5 = mlx5dv_cq_init_attr {
            comp_mask: MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE.into(),
            cqe_size: entry_bytes as u16,
            ..Default::default()
        };
        // SAFETY: the context is open, and an extended CQ starts with a plain one.
        unsafe {
            let cq = handle::mlx5()?.mlx5dv_create_cq(like.context, &mut request, &mut mlx5);
            let cq = Handle::own(cq.cast(), api.ibv_destroy_cq)
                .ok_or_else(|| Error::last("mlx5dv_create_cq"))?;
            let ring = cq_ring(cq.raw(), 0)?;
            Ok(Self { cq, ring })
        }
    }

    /// Its readers report the last entry that was [read as extended](Self::read_extended).
    pub fn as_extended(&self) -> *mut ibv_cq_ex {
        self.cq.raw().cast()
    }

    /// Lets `poll` find the entry.
    fn offer(&mut self, entry: Entry, poll: impl FnOnce() -> bool) -> bool {
        let (cq, len) = (self.cq.raw(), self.ring.entry_bytes as usize);
        // SAFETY: the CQ and its first entry are ours alone, and the slice has that entry's size. The
        // second entry is never written, so libmlx5 stops there.
        unsafe {
            (self.ring.buffer)
                .copy_from_nonoverlapping(entry.on_first_lap().bytes()[..len].as_ptr(), len);
            let probed = context::of((*cq).context).probed();
            probed.private_index.poll_unseen(cq, 0, poll).0
        }
    }

    /// Says whether the entry made a completion. One of a QP that has been destroyed makes none.
    ///
    /// # Safety
    /// `completion` is writable, and libmlx5 has not seen the entry.
    pub unsafe fn read(&mut self, entry: Entry, completion: *mut ibv_wc) -> bool {
        let cq = self.cq.raw();
        // SAFETY: the CQ is ours, and the poll fills at most one completion.
        self.offer(entry, || unsafe {
            call!(context::of((*cq).context).stock.poll_cq, cq, 1, completion) == 1
        })
    }

    /// As [`read`](Self::read), by the extended calls, which alone know tag matching.
    ///
    /// # Safety
    /// libmlx5 has not seen the entry, or it names no request.
    pub unsafe fn read_extended(&mut self, entry: Entry) -> Option<ibv_wc> {
        let cq = self.as_extended();
        // SAFETY: the CQ is ours, and an extended one. Its readers go on reading the entry after the
        // poll has ended, and nothing overwrites that.
        unsafe {
            let found = self.offer(entry, || {
                let found = call!((*cq).start_poll, cq, &mut Default::default()) == 0;
                found.then(|| call!((*cq).end_poll, cq)).is_some()
            });
            found.then_some(())?;
            macro_rules! read {
                ($reader:ident) => {
                    (*cq).$reader.map_or(0, |read| read(cq))
                };
            }
            let mut completion = ibv_wc {
                wr_id: (*cq).wr_id,
                status: (*cq).status,
                opcode: read!(read_opcode),
                vendor_err: read!(read_vendor_err),
                byte_len: read!(read_byte_len),
                qp_num: read!(read_qp_num),
                src_qp: read!(read_src_qp),
                wc_flags: read!(read_wc_flags),
                slid: read!(read_slid) as u16,
                sl: read!(read_sl),
                dlid_path_bits: read!(read_dlid_path_bits),
                ..Default::default()
            };
            completion.__bindgen_anon_1.imm_data = read!(read_imm_data);
            Some(completion)
        }
    }
}
