//! The driver's part of each command, as in Linux's `rdma/efa-abi.h`. It is written out, since the
//! header of a distribution lacks the newer fields.

use crate::verbs::ioctl::Plain;

macro_rules! structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Default)]
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $type),* }

        const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())*);
        // SAFETY: it is integers, and the assertion shows that nothing lies between them.
        unsafe impl Plain for $name {}
    )*};
}

structs! {
    ContextReply {
        comp_mask: u32, cmds_supp_udata_mask: u32, sub_cqs_per_cq: u16, inline_buf_size: u16,
        max_llq_size: u32, max_tx_batch: u16, min_sq_wr: u16, inline_buf_size_ex: u16, reserved: u16,
    }
    DeviceReply {
        comp_mask: u32, max_sq_wr: u32, max_rq_wr: u32, max_sq_sge: u16, max_rq_sge: u16,
        max_rdma_size: u32, device_caps: u32,
    }
    AhReply { comp_mask: u32, efa_address_handle: u16, reserved: u16 }
    CreateCq { comp_mask: u32, cq_entry_size: u32, num_sub_cqs: u16, flags: u8, reserved: [u8; 5] }
    CqReply {
        comp_mask: u32, reserved: u32, q_mmap_key: u64, q_mmap_size: u64, cq_idx: u16,
        reserved_2: u16, db_off: u32, db_mmap_key: u64,
    }
    CreateQp {
        comp_mask: u32, rq_ring_size: u32, sq_ring_size: u32, driver_qp_type: u32, flags: u16,
        sl: u8, reserved: [u8; 5],
    }
    QpReply {
        comp_mask: u32, rq_db_offset: u32, sq_db_offset: u32, llq_desc_offset: u32,
        rq_mmap_key: u64, rq_mmap_size: u64, rq_db_mmap_key: u64, sq_db_mmap_key: u64,
        llq_desc_mmap_key: u64, send_sub_cq_idx: u16, recv_sub_cq_idx: u16, reserved: u32,
    }
}

pub(super) const UDATA_ON_QUERY_DEVICE_AND_CREATE_AH: u32 = 3;

pub(super) const CAPS_RDMA_READ: u32 = 1;
pub(super) const CAPS_RNR_RETRY: u32 = 1 << 1;
pub(super) const CAPS_CQ_NOTIFICATIONS: u32 = 1 << 2;
pub(super) const CAPS_CQ_WITH_SGID: u32 = 1 << 3;
pub(super) const CAPS_RDMA_WRITE: u32 = 1 << 5;
pub(super) const CAPS_UNSOLICITED_WRITE_RECV: u32 = 1 << 6;
pub(super) const CAPS_SQ_64_BIT_REQ_ID: u32 = 1 << 9;

pub(super) const CQ_WITH_SGID: u8 = 1 << 1;
pub(super) const CQ_REPLY_HAS_DOORBELL: u32 = 1;

pub(super) const QP_WITH_UNSOLICITED_WRITE_RECV: u16 = 1;
pub(super) const QP_WITH_SQ_64_BIT_REQ_ID: u16 = 1 << 1;
