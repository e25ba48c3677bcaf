//! An EFA's CQs and QPs.

use super::super::modify_qp::{Mask, state, transition};
use super::super::{Command, Object};
use super::device::most_inline;
use super::{Pages, abi, core};
use crate::engine::efa::{CqSetup, QpSetup, QpShape, RECEIVE_BUFFERS, Rings};
use crate::engine::report::Subject;
use crate::error::{Error, Result, require};
use crate::mapping::page_size;
use crate::verbs::event_file::EventFile;
use crate::verbs::ioctl::Call;
use crate::wire::efa::{DESCRIPTOR_BYTES, SEND_BUFFERS};
use crate::{QpState, Transport};
use std::sync::Arc;

// None is zero, to catch a driver that forgets to add it to its page.
const CQ_DOORBELL: usize = 0x10;
const SEND_DOORBELL: usize = 0x20;
const RECEIVE_DOORBELL: usize = 0x30;
const SEND_RING: usize = 0x400;

pub(crate) struct Qp {
    pub qpn: u32,
    pub pages: Pages,
    request: core::ib_uverbs_ex_create_qp,
    /// The kernel knows only the state that it was last asked for.
    state: QpState,
}

fn refuse(cause: impl Into<String>) -> Error {
    Error::new(libc::EOPNOTSUPP, cause)
}

pub(crate) fn create_cq(
    command: &mut Command<'_>,
    call: &mut Call,
    request: &core::ib_uverbs_ex_create_cq,
    channel: Option<Arc<EventFile>>,
) -> Result<u32> {
    let (driver, efa) = (
        call.driver_request::<abi::CreateCq>(),
        command.engine.efa()?,
    );
    if request.flags != 0 {
        return Err(refuse("an EFA's CQ takes no flags"));
    }
    require!(
        driver.num_sub_cqs == efa.sub_cqs(),
        "a CQ has {} sub-CQs, not {}",
        efa.sub_cqs(),
        driver.num_sub_cqs
    );
    let (page, bytes) = (
        page_size(),
        command
            .engine
            .efa_cq_bytes(request.cqe, driver.cq_entry_size)?,
    );
    let pages = Pages::add(command, page + bytes)?;
    let (memory, has_doorbell) = (pages.view.usable(), channel.is_some() || efa.cq_doorbells);
    let cqn = command.engine.create_efa_cq(CqSetup {
        ring: memory.part(page, bytes),
        entries: request.cqe,
        entry_bytes: driver.cq_entry_size,
        doorbell: has_doorbell.then(|| memory.part(CQ_DOORBELL, 4)),
        raises_events: channel.is_some(),
        with_source: driver.flags & abi::CQ_WITH_SGID != 0,
    });
    call.driver_reply(&abi::CqReply {
        comp_mask: u32::from(has_doorbell) * abi::CQ_REPLY_HAS_DOORBELL,
        q_mmap_key: pages.offset + page as u64,
        q_mmap_size: bytes.next_multiple_of(page) as u64,
        cq_idx: cqn as u16,
        db_off: CQ_DOORBELL as u32,
        db_mmap_key: pages.offset,
        ..Default::default()
    });
    let events = command.subscribe(Subject::Cq(cqn), request.user_handle, channel);
    Ok(command.add(Object::Cq(cqn, events, Some(pages))))
}

fn shape(
    command: &mut Command<'_>,
    request: &core::ib_uverbs_ex_create_qp,
    driver: &abi::CreateQp,
) -> Result<QpShape> {
    let transport = match (request.qp_type.into(), driver.driver_qp_type) {
        (core::IB_UVERBS_QPT_UD, _) => Transport::Ud,
        (core::IB_UVERBS_QPT_DRIVER, 0) => Transport::Srd,
        _ => return Err(refuse("an EFA has only SRD and UD QPs")),
    };
    let known = abi::QP_WITH_UNSOLICITED_WRITE_RECV | abi::QP_WITH_SQ_64_BIT_REQ_ID;
    if request.is_srq != 0 || request.create_flags != 0 || driver.flags & !known != 0 {
        return Err(refuse("an EFA's QP takes no SRQ and no such flags"));
    }
    for (name, asked, most) in [
        ("max_send_sge", request.max_send_sge, SEND_BUFFERS),
        ("max_recv_sge", request.max_recv_sge, RECEIVE_BUFFERS),
        (
            "max_inline_data",
            request.max_inline_data,
            most_inline(command.engine.efa()?),
        ),
    ] {
        require!(
            asked <= most.into(),
            "{name} is {asked}, above the limit of {most}"
        );
    }
    let shape = QpShape {
        transport,
        pd: command.pd(request.pd_handle)?,
        send_cq: command.cq(request.send_cq_handle)?,
        receive_cq: command.cq(request.recv_cq_handle)?,
        sends: request.max_send_wr,
        // This is the only sign of the size of a WQE.
        wqe_bytes: driver.sq_ring_size / request.max_send_wr.max(1),
        descriptors: driver.rq_ring_size / DESCRIPTOR_BYTES as u32,
        unsolicited: driver.flags & abi::QP_WITH_UNSOLICITED_WRITE_RECV != 0,
        long_ids: driver.flags & abi::QP_WITH_SQ_64_BIT_REQ_ID != 0,
    };
    command.engine.check_efa_qp(&shape).map(|()| shape)
}

pub(crate) fn create_qp(
    command: &mut Command<'_>,
    call: &mut Call,
    request: core::ib_uverbs_ex_create_qp,
) -> Result<()> {
    let shape = shape(command, &request, &call.driver_request())?;
    // A page for each doorbell, then the two rings.
    let page = page_size();
    let receive_ring = (2 * page + SEND_RING + shape.send_bytes()).next_multiple_of(page);
    let pages = Pages::add(command, receive_ring + shape.receive_bytes())?;
    let memory = pages.view.usable();
    let rings = Rings {
        send: memory.part(2 * page + SEND_RING, shape.send_bytes()),
        send_doorbell: memory.part(SEND_DOORBELL, 4),
        receive: memory.part(receive_ring, shape.receive_bytes()),
        receive_doorbell: memory.part(page + RECEIVE_DOORBELL, 4),
    };
    let qpn = command.engine.create_efa_qp(QpSetup { shape, rings })?;
    let sub_cq = qpn % command.engine.efa()?.sub_cqs();
    call.driver_reply(&abi::QpReply {
        rq_db_offset: RECEIVE_DOORBELL as u32,
        sq_db_offset: SEND_DOORBELL as u32,
        llq_desc_offset: SEND_RING as u32,
        rq_mmap_key: pages.offset + receive_ring as u64,
        rq_mmap_size: shape.receive_bytes().next_multiple_of(page) as u64,
        rq_db_mmap_key: pages.offset + page as u64,
        sq_db_mmap_key: pages.offset,
        llq_desc_mmap_key: pages.offset + 2 * page as u64,
        send_sub_cq_idx: sub_cq,
        recv_sub_cq_idx: sub_cq,
        ..Default::default()
    });
    let qpn = qpn.into();
    let mut base = core::ib_uverbs_create_qp_resp {
        qpn,
        max_send_wr: request.max_send_wr,
        max_recv_wr: request.max_recv_wr,
        max_send_sge: request.max_send_sge,
        max_recv_sge: request.max_recv_sge,
        max_inline_data: request.max_inline_data,
        ..Default::default()
    };
    let events = command.subscribe(Subject::Qp(qpn), request.user_handle, None);
    let qp = Qp {
        qpn,
        pages,
        request,
        state: QpState::Reset,
    };
    base.qp_handle = command.add(Object::EfaQp(Box::new(qp), events));
    let response_length =
        call.reply_length::<core::ib_uverbs_ex_create_qp_resp>(core::UVERBS_ATTR_CORE_OUT);
    call.reply(&core::ib_uverbs_ex_create_qp_resp {
        base,
        comp_mask: 0,
        response_length,
    });
    Ok(())
}

const COMMON: Mask = Mask::STATE
    .union(Mask::PKEY_INDEX)
    .union(Mask::PORT)
    .union(Mask::QKEY)
    .union(Mask::SQ_PSN)
    .union(Mask::RNR_RETRY);

fn known(mask: u32, besides: Mask) -> Result<Mask> {
    let mask = Mask::from_bits_retain(mask);
    match mask - COMMON - besides {
        others if others.is_empty() => Ok(mask),
        others => Err(Error::lacking(&format!("{} on an EFA", others.names()))),
    }
}

pub(super) fn modify_qp(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request: core::ib_uverbs_modify_qp = call.request();
    let mask = known(
        request.attr_mask,
        Mask::CUR_STATE | Mask::EN_SQD_ASYNC_NOTIFY,
    )?;
    let &mut Qp {
        qpn, state: last, ..
    } = command.efa_qp(request.qp_handle)?;
    let transport = command.engine.efa_qp(qpn)?.setup.shape.transport;
    let from = match mask.contains(Mask::CUR_STATE) {
        true if request.cur_qp_state == QpState::SendError as u8 => QpState::SendError,
        true => state(request.cur_qp_state)?,
        false => last,
    };
    let to = if mask.contains(Mask::STATE) {
        state(request.qp_state)?
    } else {
        from
    };
    let moving = format!("moving {transport} QP {qpn:#x} from {from} to {to}");
    let (required, mut optional) = transition(from, to, Transport::Ud)
        .ok_or_else(|| Error::invalid(format!("{moving} is not possible")))?;
    if (transport, from, to)
        == (
            Transport::Srd,
            QpState::ReadyToReceive,
            QpState::ReadyToSend,
        )
    {
        optional |= Mask::RNR_RETRY;
    }
    let (missing, extra) = (required - mask, mask - required - optional - Mask::STATE);
    require!(missing.is_empty(), "{moving} needs {}", missing.names());
    require!(extra.is_empty(), "{moving} does not take {}", extra.names());
    if mask.contains(Mask::PORT) && request.port_num != 1
        || mask.contains(Mask::PKEY_INDEX) && request.pkey_index != 0
    {
        return Err(Error::lacking(
            "port but 1 and no P_Key index but 0 on an EFA",
        ));
    }
    require!(
        !mask.contains(Mask::RNR_RETRY) || request.rnr_retry <= 7,
        "rnr_retry is {}, above the limit of 7",
        request.rnr_retry
    );
    command.engine.catch_up(None);
    let attributes = &mut command.engine.efa_qp(qpn)?.attributes;
    for attribute in mask {
        match attribute {
            Mask::QKEY => attributes.qkey = request.qkey,
            Mask::SQ_PSN => attributes.send_psn = request.sq_psn,
            Mask::RNR_RETRY => attributes.rnr_retry = request.rnr_retry,
            _ => {}
        }
    }
    command.efa_qp(request.qp_handle)?.state = to;
    match mask.contains(Mask::STATE) {
        true => command.engine.set_qp_state(qpn, to),
        false => Ok(()),
    }
}

pub(super) fn query_qp(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let query: core::ib_uverbs_query_qp = call.request();
    known(query.attr_mask, Mask::CAP)?;
    let Qp { qpn, request, .. } = command.efa_qp(query.qp_handle)?;
    let mut reply = core::ib_uverbs_query_qp_resp {
        max_send_wr: request.max_send_wr,
        max_recv_wr: request.max_recv_wr,
        max_send_sge: request.max_send_sge,
        max_recv_sge: request.max_recv_sge,
        max_inline_data: request.max_inline_data,
        port_num: 1,
        ..Default::default()
    };
    let qpn = *qpn;
    let qp = command.engine.efa_qp(qpn)?;
    (reply.qp_state, reply.rnr_retry) = (qp.state as u8, qp.attributes.rnr_retry);
    (reply.qkey, reply.sq_psn) = (qp.attributes.qkey, qp.attributes.send_psn);
    call.reply(&reply);
    Ok(())
}

pub(super) fn destroy_qp(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request::<core::ib_uverbs_destroy_qp>().qp_handle;
    command.efa_qp(handle)?;
    command.engine.catch_up(None);
    call.reply(&command.destroy(handle)?.asynchronous);
    Ok(())
}
