//! Opening and querying the device.

use super::{Command, doorbells, unsupported};
use crate::engine::report::Subject;
use crate::engine::{MAX_MESSAGE, MAX_MTU, NULL_KEY};
use crate::error::{Error, Result, require};
use crate::mapping::page_size;
use crate::verbs::abi;
use crate::verbs::event_file::EventFile;
use crate::verbs::host::{Driver, sysfs};
use crate::verbs::ioctl::Call;
use crate::wire::address::GID_SLOTS;
use crate::{AtomicReply, LinkLayer};
use std::os::fd::{IntoRawFd, RawFd};
use std::sync::Arc;

const MAX_QP: u32 = crate::fabric::QPS_PER_PROCESS;
pub(super) const MAX_WQES: u32 = 1 << 15;
pub(super) const MAX_CQE: u32 = (1 << 22) - 1;
pub(super) const MAX_MODERATION_PERIOD: u16 = 0xfff;
pub(super) const COMPLETION_VECTORS: u32 = 8;

/// Only this way of opening tells libibverbs that it may pass on optional access flags, such as
/// relaxed ordering. It drops them in silence otherwise.
pub(crate) fn open(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    const NUM_COMP_VECTORS: u32 = 0;
    const CORE_SUPPORT: u32 = 1;
    const OPTIONAL_MR_ACCESS: u64 = 1;
    start(command, call)?;
    call.write(NUM_COMP_VECTORS, &COMPLETION_VECTORS);
    call.write(CORE_SUPPORT, &OPTIONAL_MR_ACCESS);
    Ok(())
}

fn events_end(command: &mut Command<'_>) -> Result<RawFd> {
    let end = command
        .context
        .events_end
        .take()
        .map(IntoRawFd::into_raw_fd);
    end.ok_or_else(|| Error::invalid("a context has one descriptor for its events"))
}

pub(crate) fn hand_out_events(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    const FD_HANDLE: u32 = 0;
    call.set_word(FD_HANDLE, events_end(command)? as u64);
    Ok(())
}

pub(crate) fn open_classic(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    start(command, call)?;
    call.reply(&abi::ib_uverbs_get_context_resp {
        async_fd: events_end(command)? as u32,
        num_comp_vectors: COMPLETION_VECTORS,
        ..Default::default()
    });
    Ok(())
}

fn start(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    require!(
        command.context.events.is_none(),
        "the descriptor already has a context"
    );
    let request: abi::mlx5_ib_alloc_ucontext_req_v2 = call.driver_request();
    if request.flags & abi::MLX5_IB_ALLOC_UCTX_DEVX != 0 && !command.engine.is_efa() {
        return Err(unsupported("DevX"));
    }
    command.context.pages = Some(doorbells::install_pages(command)?);
    let (events, end) = EventFile::for_asynchronous_events()?;
    command.context.events = Some(Arc::new(events));
    command.context.events_end = Some(end);
    let port_number = 1;
    command.subscribe(
        Subject::Port(command.context.node.device),
        port_number,
        None,
    );
    let profile = command.engine.shared.config.profile;
    if let Some(efa) = profile.efa {
        super::efa::describe_context(efa, call);
        return Ok(());
    }
    let real_time = match profile.real_time_timestamps {
        true => abi::MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_REAL_TIME_TS,
        false => 0,
    };
    let ece = match profile.link_layer {
        LinkLayer::Roce => abi::MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE,
        LinkLayer::InfiniBand => 0,
    };
    let reply = abi::mlx5_ib_alloc_ucontext_resp {
        qp_tab_size: 1 << 24,
        bf_reg_size: if profile.has_blueflame() { 512 } else { 0 },
        // With no fixed registers, libmlx5 asks for doorbell pages as it needs them.
        tot_bfregs: 0,
        cache_line_size: 64,
        max_sq_desc_sz: 1024,
        max_rq_desc_sz: 512,
        max_send_wqebb: MAX_WQES,
        max_recv_wr: MAX_WQES,
        max_srq_recv_wr: MAX_WQES,
        num_ports: 1,
        comp_mask: abi::MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_DUMP_FILL_MKEY | real_time | ece,
        dump_fill_mkey: NULL_KEY,
        response_length: call
            .reply_length::<abi::mlx5_ib_alloc_ucontext_resp>(abi::UVERBS_ATTR_UHW_OUT),
        cqe_version: 1,
        cmds_supp_uhw: (abi::MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE
            | abi::MLX5_USER_CMDS_SUPP_UHW_CREATE_AH) as u8,
        clock_info_versions: 1,
        log_uar_size: page_size().ilog2(),
        num_uars_per_page: 1,
        ..Default::default()
    };
    call.driver_reply(&reply);
    Ok(())
}

pub(crate) fn query(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    const ATOMIC_NONE: u32 = 0;
    const ATOMIC_HCA: u32 = 1;
    // Verbs promises results in host order, so the kernel hides atomics that reply otherwise.
    let atomic_cap = match command.engine.shared.config.profile.atomic_reply {
        AtomicReply::HostOrder => ATOMIC_HCA,
        AtomicReply::BigEndian => ATOMIC_NONE,
    };
    let is_mlx5 = command.context.node.driver == Driver::Mlx5;
    let guid = command.port().guid().to_be();
    let profile = command.engine.shared.config.profile;
    let windows = is_mlx5 && profile.memory_windows;
    let only = |present: bool, flags| if present { flags } else { 0 };
    let ethernet = is_mlx5 && profile.link_layer == LinkLayer::Roce;
    let flags = abi::IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT
        | only(
            ethernet,
            abi::IB_UVERBS_DEVICE_RAW_IP_CSUM | abi::IB_UVERBS_DEVICE_MANAGED_FLOW_STEERING,
        )
        | abi::IB_UVERBS_DEVICE_SYS_IMAGE_GUID
        | abi::IB_UVERBS_DEVICE_RC_RNR_NAK_GEN
        | only(is_mlx5 && profile.xrc, abi::IB_UVERBS_DEVICE_XRC)
        | only(
            windows,
            abi::IB_UVERBS_DEVICE_MEM_WINDOW | abi::IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B,
        );
    let own_vendor = if is_mlx5 { 0x02c9 } else { 0xff_ffff };
    let fetches = u32::from(command.limits().fetches);
    let base = abi::ib_uverbs_query_device_resp {
        fw_ver: 20 << 32 | 39 << 16 | 1002,
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: command.context.node.vendor_id.unwrap_or(own_vendor),
        vendor_part_id: if is_mlx5 { sysfs::PART_ID } else { 0 },
        max_qp: MAX_QP,
        max_qp_wr: MAX_WQES,
        device_cap_flags: flags as u32,
        max_sge: 30,
        max_sge_rd: 30,
        max_cq: 1 << 22,
        max_cqe: MAX_CQE,
        max_mr: 1 << 22,
        max_mw: u32::from(windows) << 22,
        max_pd: 1 << 22,
        max_qp_rd_atom: fetches,
        max_res_rd_atom: MAX_QP * fetches,
        max_qp_init_rd_atom: fetches,
        atomic_cap,
        max_ah: i32::MAX as u32,
        max_srq: 1 << 22,
        max_srq_wr: MAX_WQES - 1,
        max_srq_sge: 31,
        max_pkeys: profile.pkeys().len() as u16,
        local_ca_ack_delay: 16,
        phys_port_cnt: 1,
        ..Default::default()
    };
    let reply = abi::ib_uverbs_ex_query_device_resp {
        base,
        response_length: call
            .reply_length::<abi::ib_uverbs_ex_query_device_resp>(abi::UVERBS_ATTR_CORE_OUT),
        timestamp_mask: i64::MAX as u64,
        hca_core_clock: 1_000_000,
        device_cap_flags_ex: flags,
        cq_moderation_caps: abi::ib_uverbs_cq_moderation_caps {
            max_cq_moderation_count: u16::MAX,
            max_cq_moderation_period: MAX_MODERATION_PERIOD,
            reserved: 0,
        },
        ..Default::default()
    };
    call.reply(&reply);
    let response_length =
        call.reply_length::<abi::mlx5_ib_query_device_resp>(abi::UVERBS_ATTR_UHW_OUT);
    use super::ethernet::{STRIDE_BYTES, STRIDES};
    const CQE_128B_COMP: u32 = 1;
    let compresses = u32::from(profile.compression != crate::Compression::Never);
    call.driver_reply(&abi::mlx5_ib_query_device_resp {
        response_length,
        cqe_comp_caps: abi::mlx5_ib_cqe_comp_caps {
            max_num: compresses * crate::wire::cqe::LONGEST_RUN,
            supported_format: compresses * super::cq::MINI_FORMATS,
        },
        flags: compresses * CQE_128B_COMP,
        striding_rq_caps: abi::mlx5_ib_striding_rq_caps {
            min_single_stride_log_num_of_bytes: *STRIDE_BYTES.start(),
            max_single_stride_log_num_of_bytes: *STRIDE_BYTES.end(),
            min_single_wqe_log_num_of_strides: *STRIDES.start(),
            max_single_wqe_log_num_of_strides: *STRIDES.end(),
            supported_qpts: u32::from(ethernet) << abi::IB_UVERBS_QPT_RAW_PACKET,
            reserved: 0,
        },
        // Or libmlx5 would refuse such a QP itself, with a bare `EINVAL`.
        dci_streams_caps: abi::mlx5_ib_dci_streams_caps {
            max_log_num_concurent: 8 * u8::from(profile.dc),
            max_log_num_errored: 8 * u8::from(profile.dc),
        },
        ..Default::default()
    });
    Ok(())
}

/// The value of `enum ibv_mtu`, or 0 for none.
pub(super) fn mtu_code(bytes: u32) -> u8 {
    bytes.checked_ilog2().map_or(0, |bits| bits as u8 - 7)
}

pub(super) fn check_port(number: u8) -> Result<()> {
    require!(
        number == 1,
        "there is no port {number}; the device has only port 1"
    );
    Ok(())
}

pub(crate) fn query_port(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    const DOWN_AND_POLLING: (u8, u8) = (1, 2);
    const ACTIVE_AND_UP: (u8, u8) = (4, 5);
    const WIDTH_4X: u8 = 2;
    const SPEED_HDR: u8 = 64;
    const IP_BASED_GIDS: u32 = 1 << 26;
    check_port(call.request::<abi::ib_uverbs_query_port>().port_num)?;
    let port = command.port();
    let roce = port.link_layer == LinkLayer::Roce;
    let (state, phys_state) = if command.engine.shared.link_is_up(port.device) {
        ACTIVE_AND_UP
    } else {
        DOWN_AND_POLLING
    };
    call.reply(&abi::ib_uverbs_query_port_resp {
        port_cap_flags: if roce { IP_BASED_GIDS } else { 0 },
        max_msg_sz: MAX_MESSAGE,
        gid_tbl_len: GID_SLOTS.into(),
        pkey_tbl_len: command.engine.shared.config.profile.pkeys().len() as u16,
        lid: port.lid(),
        sm_lid: u16::from(!roce),
        state,
        max_mtu: mtu_code(MAX_MTU),
        active_mtu: mtu_code(command.limits().mtu),
        max_vl_num: 3,
        subnet_timeout: 18,
        active_width: WIDTH_4X,
        active_speed: SPEED_HDR,
        phys_state,
        link_layer: if roce { 2 } else { 1 },
        // Bit 0: every address needs a global route.
        flags: u8::from(roce),
        ..Default::default()
    });
    Ok(())
}
