//! Creating, querying and destroying queue pairs.

use super::device::{MAX_WQES, mtu_code};
use super::modify_qp::Mask;
use super::{Command, Object, unsupported};
use crate::engine::report::Subject;
use crate::engine::{Dma, QpSetup};
use crate::error::{Error, Result, require};
use crate::verbs::ioctl::Call;
use crate::verbs::{abi, pin};
use crate::wire::{BLOCK, SEGMENT};
use crate::{LinkLayer, Profile, QpState, Transport};

pub(crate) struct Record {
    pub qpn: u32,
    /// What a query reports, apart from what the engine keeps.
    pub reported: abi::ib_uverbs_query_qp_resp,
}

pub(crate) fn create(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let classic: abi::ib_uverbs_create_qp = call.request();
    let request = abi::ib_uverbs_ex_create_qp {
        user_handle: classic.user_handle,
        pd_handle: classic.pd_handle,
        send_cq_handle: classic.send_cq_handle,
        recv_cq_handle: classic.recv_cq_handle,
        srq_handle: classic.srq_handle,
        max_send_wr: classic.max_send_wr,
        max_recv_wr: classic.max_recv_wr,
        max_send_sge: classic.max_send_sge,
        max_recv_sge: classic.max_recv_sge,
        max_inline_data: classic.max_inline_data,
        sq_sig_all: classic.sq_sig_all,
        qp_type: classic.qp_type,
        is_srq: classic.is_srq,
        ..Default::default()
    };
    create_from(command, call, request)
}

pub(crate) fn create_extended(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    const INDIRECTION_TABLE: u32 = 1;
    let request: abi::ib_uverbs_ex_create_qp = call.request();
    if request.comp_mask == INDIRECTION_TABLE {
        return super::ethernet::create_front(command, call, request.rwq_ind_tbl_handle);
    }
    create_from(command, call, request)
}

fn transport(
    request: &abi::ib_uverbs_ex_create_qp,
    driver_flags: u32,
    profile: Profile,
) -> Result<Transport> {
    const DC: u32 = abi::MLX5_QP_FLAG_TYPE_DCI | abi::MLX5_QP_FLAG_TYPE_DCT;
    const BLOCK_SELF_MULTICAST: u32 = 2;
    let transport = match request.qp_type.into() {
        abi::IB_UVERBS_QPT_RC => Transport::Rc,
        abi::IB_UVERBS_QPT_UC => Transport::Uc,
        abi::IB_UVERBS_QPT_UD => Transport::Ud,
        abi::IB_UVERBS_QPT_RAW_PACKET if profile.link_layer == LinkLayer::Roce => {
            Transport::Ethernet
        }
        abi::IB_UVERBS_QPT_XRC_INI if profile.xrc => Transport::XrcInitiator,
        abi::IB_UVERBS_QPT_XRC_TGT if profile.xrc => Transport::XrcTarget,
        abi::IB_UVERBS_QPT_DRIVER if profile.dc => match driver_flags & DC {
            abi::MLX5_QP_FLAG_TYPE_DCI => Transport::DcInitiator,
            abi::MLX5_QP_FLAG_TYPE_DCT => Transport::DcTarget,
            _ => {
                return Err(Error::invalid(
                    "a driver QP is a DC initiator or a DC target",
                ));
            }
        },
        other => {
            return Err(unsupported(format_args!(
                "QPs of type {other} in this profile"
            )));
        }
    };
    if driver_flags & abi::MLX5_QP_FLAG_DCI_STREAM != 0 {
        return Err(Error::lacking("DCI streams"));
    }
    let known = DC
        | abi::MLX5_QP_FLAG_SCATTER_CQE
        | abi::MLX5_QP_FLAG_ALLOW_SCATTER_CQE
        | abi::MLX5_QP_FLAG_BFREG_INDEX
        | abi::MLX5_QP_FLAG_UAR_PAGE_INDEX;
    if driver_flags & !known != 0 {
        return Err(unsupported(format_args!(
            "mlx5 QP flags {:#x}",
            driver_flags & !known
        )));
    }
    if request.create_flags & !BLOCK_SELF_MULTICAST != 0 || request.comp_mask != 0 {
        return Err(unsupported(format_args!(
            "QP creation flags {:#x}",
            request.create_flags
        )));
    }
    Ok(transport)
}

fn create_from(
    command: &mut Command<'_>,
    call: &mut Call,
    request: abi::ib_uverbs_ex_create_qp,
) -> Result<()> {
    if command.engine.is_efa() {
        return super::efa::create_qp(command, call, request);
    }
    let mut driver: abi::mlx5_ib_create_qp = call.driver_request();
    let transport = transport(&request, driver.flags, command.engine.shared.config.profile)?;
    if transport.is_target() {
        (driver.sq_wqe_count, driver.rq_wqe_count) = (0, 0);
    }
    require!(
        transport != Transport::DcTarget || request.is_srq != 0,
        "a DC target needs an SRQ"
    );
    for count in [driver.sq_wqe_count, driver.rq_wqe_count] {
        require!(
            count == 0 || count.is_power_of_two() && count <= MAX_WQES,
            "a ring of {count} is not a power of two up to {MAX_WQES}"
        );
    }
    require!(
        driver.rq_wqe_shift <= 9,
        "a receive WQE has at most 512 bytes"
    );
    let receive_stride = SEGMENT.max(1 << driver.rq_wqe_shift);
    let (receive_bytes, send_bytes) = (
        driver.rq_wqe_count as usize * receive_stride,
        driver.sq_wqe_count as usize * BLOCK,
    );
    // SAFETY: both members of the union are 64-bit integers.
    let key_or_ring = unsafe { driver.__bindgen_anon_1.access_key };
    let ring = |address, bytes| match bytes {
        0 => Ok(Dma::EMPTY),
        _ => pin::pin(address, bytes as u64, false),
    };
    let send_address = match transport {
        Transport::Ethernet => key_or_ring,
        _ => driver.buf_addr.wrapping_add(receive_bytes as u64),
    };
    let record = match transport.is_target() {
        true => Dma::EMPTY,
        false => pin::record(driver.db_addr, 2)?,
    };
    let (pd, send_cq, receive_cq) = match transport {
        // Its SRQs have the CQs, and no CQ has the number 0.
        Transport::XrcTarget => (command.xrc_domain(request.pd_handle)?, 0, 0),
        _ => {
            let receive_cq = match transport {
                Transport::XrcInitiator => request.send_cq_handle,
                _ => request.recv_cq_handle,
            };
            let pd = command.pd(request.pd_handle)?;
            (
                pd,
                command.cq(request.send_cq_handle)?,
                command.cq(receive_cq)?,
            )
        }
    };
    if !matches!(transport, Transport::XrcTarget | Transport::Ethernet)
        && command.engine.cq(send_cq)?.setup.real_time
            != command.engine.cq(receive_cq)?.setup.real_time
    {
        return Err(unsupported(format_args!(
            "QPs with real-time timestamps on only one of their CQs"
        )));
    }
    let scatter =
        driver.flags & abi::MLX5_QP_FLAG_SCATTER_CQE != 0 && transport != Transport::XrcTarget;
    let always_signalled =
        request.sq_sig_all != 0 || driver.flags & abi::MLX5_QP_FLAG_ALLOW_SCATTER_CQE != 0;
    let setup = QpSetup {
        transport,
        pd,
        send_cq,
        receive_cq,
        srq: (request.is_srq != 0)
            .then(|| command.srq(request.srq_handle))
            .transpose()?,
        user_index: driver.uidx,
        record,
        send_ring: ring(send_address, send_bytes)?,
        receive_ring: ring(driver.buf_addr, receive_bytes)?,
        receive_stride,
        first_send_index: 0,
        first_receive_count: 0,
        responder_scatter: scatter,
        requester_scatter: scatter && always_signalled,
        register: None,
        dc_key: key_or_ring,
    };
    let qpn = command.engine.create_qp(setup, None)?;
    let abi::ib_uverbs_ex_create_qp {
        max_send_wr,
        max_send_sge,
        max_inline_data,
        sq_sig_all,
        ..
    } = request;
    let max_recv_wr = driver.rq_wqe_count;
    let max_recv_sge = if max_recv_wr == 0 {
        0
    } else {
        (receive_stride / SEGMENT) as u32
    };
    let reported = abi::ib_uverbs_query_qp_resp {
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        sq_sig_all,
        ..Default::default()
    };
    let qp_handle = list(command, qpn, request.user_handle, reported);
    let base = abi::ib_uverbs_create_qp_resp {
        qp_handle,
        // A DC target learns its number on reaching RTR.
        qpn: if transport == Transport::DcTarget {
            0
        } else {
            qpn
        },
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        ..Default::default()
    };
    let response_length =
        call.reply_length::<abi::ib_uverbs_ex_create_qp_resp>(abi::UVERBS_ATTR_CORE_OUT);
    call.reply(&abi::ib_uverbs_ex_create_qp_resp {
        base,
        comp_mask: 0,
        response_length,
    });
    call.driver_reply(&abi::mlx5_ib_create_qp_resp {
        // A DC target does not exist in the device before RTR.
        ece_options: match transport {
            Transport::DcTarget => 0,
            _ => ece_options(command, transport),
        },
        ..Default::default()
    });
    Ok(())
}

/// What the device offers for enhanced connection establishment. Only firmware knows what the bits
/// mean, and here they change nothing.
pub(super) fn ece_options(command: &Command<'_>, transport: Transport) -> u32 {
    match command.port().link_layer {
        LinkLayer::Roce if transport.is_reliable() => 0x3000_0002,
        _ => 0,
    }
}

/// Gives a new QP its handle and its events.
pub(super) fn list(
    command: &mut Command<'_>,
    qpn: u32,
    user_handle: u64,
    reported: abi::ib_uverbs_query_qp_resp,
) -> u32 {
    let events = command.subscribe(Subject::Qp(qpn), user_handle, None);
    command.add(Object::Qp(Box::new(Record { qpn, reported }), events))
}

pub(crate) fn query(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let abi::ib_uverbs_query_qp {
        qp_handle: handle,
        attr_mask,
        ..
    } = call.request();
    let qpn = command.qp(handle)?.qpn;
    let qp = command.engine.qp(qpn)?;
    let (state, attributes, drained) = (qp.state, qp.attributes, qp.is_drained());
    let transport = qp.setup.transport;
    if transport == Transport::DcTarget {
        let known = Mask::STATE
            | Mask::ACCESS_FLAGS
            | Mask::PORT
            | Mask::MIN_RNR_TIMER
            | Mask::AV
            | Mask::PATH_MTU
            | Mask::PKEY_INDEX;
        let unknown = Mask::from_bits_retain(attr_mask).difference(known);
        require!(unknown.is_empty(), "a DC target has no {}", unknown.names());
        require!(
            state == QpState::ReadyToReceive,
            "a DC target can be queried only in RTR"
        );
    }
    let reported = &command.qp(handle)?.reported;
    let dest = match transport {
        Transport::DcInitiator => Default::default(),
        _ => reported.dest,
    };
    call.reply(&abi::ib_uverbs_query_qp_resp {
        dest,
        pkey_index: attributes.pkey_index,
        qkey: attributes.qkey,
        rq_psn: attributes.receive_psn,
        sq_psn: attributes.send_psn,
        dest_qp_num: attributes.peer_qpn,
        qp_access_flags: attributes.access.bits(),
        qp_state: state as u8,
        cur_qp_state: state as u8,
        path_mtu: mtu_code(attributes.mtu),
        sq_draining: u8::from(state == QpState::Draining && !drained),
        max_rd_atomic: attributes.max_fetches_out,
        max_dest_rd_atomic: attributes.max_fetches_in,
        min_rnr_timer: attributes.retries.min_rnr_timer,
        timeout: attributes.retries.timeout,
        retry_cnt: attributes.retries.retry_count,
        rnr_retry: attributes.retries.rnr_retry,
        driver_data: Default::default(),
        ..*reported
    });
    Ok(())
}

pub(crate) fn destroy(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request::<abi::ib_uverbs_destroy_qp>().qp_handle;
    if !matches!(command.context.objects.get(&handle), Some(Object::Front(_))) {
        let qpn = command.qp(handle)?.qpn;
        command.engine.catch_up(Some(qpn));
    }
    call.reply(&command.destroy(handle)?.asynchronous);
    Ok(())
}
