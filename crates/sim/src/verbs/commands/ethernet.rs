//! Work queues, indirection tables and flows: the receiving side of raw Ethernet.

use super::{Command, Object, qp, unsupported};
use crate::engine::{Dma, Flow, QpSetup, Striding};
use crate::error::{Error, Result, require};
use crate::verbs::ioctl::Call;
use crate::verbs::{abi, pin};
use crate::wire::array;
use crate::{LinkLayer, QpState, Transport};
use std::ops::RangeInclusive;

/// As powers of two.
pub(super) const STRIDE_BYTES: RangeInclusive<u32> = 6..=13;
pub(super) const STRIDES: RangeInclusive<u32> = 3..=16;

/// The engine knows a work queue as a QP that only receives.
pub(crate) fn create_queue(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request: abi::ib_uverbs_ex_create_wq = call.request();
    let driver: abi::mlx5_ib_create_wq = call.driver_request();
    if command.port().link_layer != LinkLayer::Roce || driver.flags | request.create_flags != 0 {
        return Err(unsupported("work queues on InfiniBand, or with flags"));
    }
    require!(
        driver.rq_wqe_count.is_power_of_two()
            && driver.rq_wqe_count <= super::device::MAX_WQES
            && (4..=9).contains(&driver.rq_wqe_shift),
        "a work queue has a power of two of WQEs, of 16 to 512 bytes"
    );
    let (strides, bytes) = (
        driver.single_wqe_log_num_of_strides,
        driver.single_stride_log_num_of_bytes,
    );
    let is_striding = driver.comp_mask & 1 != 0;
    require!(
        !is_striding
            || STRIDES.contains(&strides)
                && STRIDE_BYTES.contains(&bytes)
                && driver.rq_wqe_shift >= 5,
        "2^{strides} strides of 2^{bytes} bytes are beyond the device's limits"
    );
    let (cq, stride) = (command.cq(request.cq_handle)?, 1 << driver.rq_wqe_shift);
    let setup = QpSetup {
        transport: Transport::Ethernet,
        pd: command.pd(request.pd_handle)?,
        send_cq: cq,
        receive_cq: cq,
        srq: None,
        user_index: driver.user_index,
        record: pin::record(driver.db_addr, 2)?,
        send_ring: Dma::EMPTY,
        receive_ring: pin::pin(
            driver.buf_addr,
            u64::from(driver.rq_wqe_count) * stride,
            false,
        )?,
        receive_stride: stride as usize,
        first_send_index: 0,
        first_receive_count: 0,
        responder_scatter: false,
        requester_scatter: false,
        register: None,
        dc_key: 0,
    };
    let wqn = command.engine.create_qp(setup, None)?;
    command.engine.qp(wqn)?.rq.striding = is_striding.then(|| Striding {
        strides: 1 << strides,
        stride_bytes: 1 << bytes,
        shift: 2 * u32::from(driver.two_byte_shift_en != 0),
    });
    let reply = abi::ib_uverbs_ex_create_wq_resp {
        comp_mask: 0,
        response_length: call
            .reply_length::<abi::ib_uverbs_ex_create_wq_resp>(abi::UVERBS_ATTR_CORE_OUT),
        wq_handle: qp::list(command, wqn, request.user_handle, Default::default()),
        max_wr: driver.rq_wqe_count,
        max_sge: request.max_sge,
        wqn,
    };
    call.reply(&reply);
    call.driver_reply(&0u32);
    Ok(())
}

pub(crate) fn modify_queue(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request: abi::ib_uverbs_ex_modify_wq = call.request();
    let wqn = command.qp(request.wq_handle)?.qpn;
    let states = [QpState::Reset, QpState::ReadyToReceive, QpState::Error];
    let state = (states.get(request.wq_state as usize)).filter(|_| request.attr_mask & !2 == 1);
    let state = state.ok_or_else(|| unsupported("change to a work queue but that of its state"))?;
    command.engine.set_qp_state(wqn, *state)
}

/// A command of this kind holds a mask, and then the handle.
fn handle_of(call: &mut Call) -> u32 {
    call.request::<[u32; 2]>()[1]
}

pub(crate) fn destroy_queue(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = handle_of(call);
    let wqn = command.qp(handle)?.qpn;
    let mut objects = command.context.objects.values();
    if objects.any(|object| matches!(object, Object::Table(only) if *only == wqn)) {
        return Err(Error::busy("an indirection table still lists the queue"));
    }
    call.reply(&[0, 16, command.destroy(handle)?.asynchronous, 0]);
    Ok(())
}

pub(crate) fn create_table(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let [_, log_size, first] = call.request::<[u32; 3]>();
    if log_size != 0 {
        return Err(unsupported("indirection tables of several queues"));
    }
    let wqn = command.qp(first)?.qpn;
    let handle = command.add(Object::Table(wqn));
    call.reply(&[0, 16, handle, handle]);
    call.driver_reply(&0u32);
    Ok(())
}

pub(crate) fn destroy_table(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = handle_of(call);
    command.table(handle)?;
    command.destroy(handle).map(drop)
}

/// A QP that has no rings, and passes frames on to its table's queue.
pub(super) fn create_front(command: &mut Command<'_>, call: &mut Call, table: u32) -> Result<()> {
    let wqn = command.table(table)?;
    let mut reply = abi::ib_uverbs_ex_create_qp_resp::default();
    reply.base.qp_handle = command.add(Object::Front(wqn));
    reply.response_length =
        call.reply_length::<abi::ib_uverbs_ex_create_qp_resp>(abi::UVERBS_ATTR_CORE_OUT);
    call.reply(&reply);
    call.driver_reply(&0u32);
    Ok(())
}

pub(crate) fn create_flow(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    // A mask, the QP, 16 bytes of attributes, and then each match with 8 bytes of header.
    const MATCHES: usize = 16;
    const FIRST: usize = 24;
    const ETHERNET: u32 = 0x20;
    let words: [u32; 16] = call.request();
    let bytes = words.map(u32::to_ne_bytes).concat();
    let qpn = match command.context.objects.get(&words[1]) {
        Some(Object::Front(wqn)) => *wqn,
        _ => command.qp(words[1])?.qpn,
    };
    let mut flow = Flow {
        qpn,
        ..Flow::default()
    };
    match (command.engine.qp(qpn)?.setup.transport, bytes[MATCHES]) {
        (Transport::Ethernet, 0) => {}
        (Transport::Ethernet, 1) if words[FIRST / 4] == ETHERNET => {
            (flow.value, flow.mask) = (array(&bytes, FIRST + 8), array(&bytes, FIRST + 24));
        }
        _ => {
            return Err(unsupported(
                "flows but those of Ethernet addresses and types",
            ));
        }
    }
    let number = command.engine.add_flow(flow);
    call.reply(&[0, command.add(Object::Flow(number))]);
    Ok(())
}

pub(crate) fn destroy_flow(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = handle_of(call);
    command.flow(handle)?;
    command.destroy(handle).map(drop)
}
