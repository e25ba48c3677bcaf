//! What an EFA says of itself, its rights on memory, and its address handles.

use super::super::device::check_port;
use super::super::{Command, Object, memory};
use super::{abi, core};
use crate::engine::efa::*;
use crate::error::{Error, Result};
use crate::verbs::host::sysfs::AMAZON;
use crate::verbs::ioctl::Call;
use crate::wire::efa::{LONG_INLINE, SEND_BUFFERS, SHORT_INLINE};
use crate::{Access, Efa};

pub(super) fn most_inline(efa: Efa) -> u16 {
    if efa.long_wqes {
        LONG_INLINE
    } else {
        SHORT_INLINE
    }
}

pub(crate) fn describe_context(efa: Efa, call: &mut Call) {
    call.driver_reply(&abi::ContextReply {
        cmds_supp_udata_mask: abi::UDATA_ON_QUERY_DEVICE_AND_CREATE_AH,
        sub_cqs_per_cq: efa.sub_cqs(),
        inline_buf_size: SHORT_INLINE,
        max_llq_size: LLQ_BYTES,
        max_tx_batch: efa.batch_units,
        min_sq_wr: MIN_SENDS as u16,
        inline_buf_size_ex: most_inline(efa),
        ..Default::default()
    });
}

pub(super) fn query(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let efa = command.engine.efa()?;
    let base = core::ib_uverbs_query_device_resp {
        max_mr_size: 1 << 40,
        page_size_cap: !0xfff,
        vendor_id: AMAZON,
        vendor_part_id: efa.part.into(),
        hw_ver: efa.part.into(),
        max_qp: MAX_QPS,
        max_qp_wr: MAX_SENDS,
        max_sge: SEND_BUFFERS.into(),
        max_sge_rd: efa.has_rdma().into(),
        max_cq: 2 * MAX_QPS,
        max_cqe: MAX_CQES,
        max_mr: MAX_REGIONS,
        max_pd: MAX_QPS,
        max_ah: MAX_AHS,
        max_pkeys: 1,
        phys_port_cnt: 1,
        ..Default::default()
    };
    let response_length =
        call.reply_length::<core::ib_uverbs_ex_query_device_resp>(core::UVERBS_ATTR_CORE_OUT);
    call.reply(&core::ib_uverbs_ex_query_device_resp {
        base,
        response_length,
        ..Default::default()
    });
    let only = |present: bool, caps| if present { caps } else { 0 };
    let rdma = abi::CAPS_RDMA_READ | abi::CAPS_RDMA_WRITE | abi::CAPS_UNSOLICITED_WRITE_RECV;
    call.driver_reply(&abi::DeviceReply {
        comp_mask: 0,
        max_sq_wr: MAX_SENDS,
        max_rq_wr: MAX_DESCRIPTORS,
        max_sq_sge: SEND_BUFFERS,
        max_rq_sge: RECEIVE_BUFFERS,
        max_rdma_size: only(efa.has_rdma(), MAX_RDMA),
        device_caps: abi::CAPS_RNR_RETRY
            | abi::CAPS_CQ_NOTIFICATIONS
            | abi::CAPS_CQ_WITH_SGID
            | only(efa.has_rdma(), rdma)
            | only(efa.long_ids, abi::CAPS_SQ_64_BIT_REQ_ID),
    });
    Ok(())
}

/// The kernel's answer is the same whatever has become of the link.
pub(super) fn query_port(_: &mut Command<'_>, call: &mut Call) -> Result<()> {
    const ACTIVE: u8 = 4;
    const LINK_UP: u8 = 5;
    const MTU_4096: u8 = 5;
    const WIDTH_4X: u8 = 2;
    const SPEED_EDR: u8 = 32;
    check_port(call.request::<core::ib_uverbs_query_port>().port_num)?;
    call.reply(&core::ib_uverbs_query_port_resp {
        max_msg_sz: MTU,
        gid_tbl_len: 1,
        pkey_tbl_len: 1,
        state: ACTIVE,
        max_mtu: MTU_4096,
        active_mtu: MTU_4096,
        lmc: 1,
        max_vl_num: 1,
        active_width: WIDTH_4X,
        active_speed: SPEED_EDR,
        phys_state: LINK_UP,
        ..Default::default()
    });
    Ok(())
}

fn check_rights(command: &Command<'_>, flags: u32) -> Result<()> {
    let rights = match command.engine.efa()?.has_rdma() {
        true => Access::all() - Access::REMOTE_ATOMIC,
        false => Access::LOCAL_WRITE,
    };
    match flags & !(rights.bits() | core::IB_UVERBS_ACCESS_OPTIONAL_RANGE) {
        0 => Ok(()),
        others => Err(Error::new(
            libc::EOPNOTSUPP,
            format!("this EFA lacks the access flags {others:#x}"),
        )),
    }
}

pub(super) fn register(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    check_rights(
        command,
        call.request::<core::ib_uverbs_reg_mr>().access_flags,
    )?;
    memory::register(command, call)
}

pub(crate) fn register_dma_buf(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    check_rights(
        command,
        call.read(core::UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS),
    )?;
    memory::register_dma_buf(command, call)
}

pub(super) fn create_ah(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let core::ib_uverbs_create_ah {
        pd_handle, attr, ..
    } = call.request();
    check_port(attr.port_num)?;
    let pd = command.pd(pd_handle)?;
    let gid = if attr.is_global != 0 {
        attr.grh.dgid
    } else {
        [0; 16]
    };
    let number = command.engine.create_ah(pd, gid)?;
    call.reply(&command.add(Object::EfaAh(number)));
    call.driver_reply(&abi::AhReply {
        efa_address_handle: number,
        ..Default::default()
    });
    Ok(())
}

pub(super) fn destroy_ah(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request();
    command.efa_ah(handle)?;
    command.engine.catch_up(None);
    command.destroy(handle).map(drop)
}
