//! Shared receive queues.

use super::device::MAX_WQES;
use super::{Command, Object};
use crate::engine::report::Subject;
use crate::engine::{ReceiveSetup, XrcSetup};
use crate::error::{Error, Result, require};
use crate::verbs::ioctl::Call;
use crate::verbs::{abi, pin};
use crate::wire::SEGMENT;

const BASIC: u32 = 0;
const XRC: u32 = 1;
const CHANGE_SIZE: u32 = 1;
const CHANGE_LIMIT: u32 = 2;

pub(crate) fn create(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let abi::ib_uverbs_create_srq {
        user_handle,
        pd_handle,
        max_wr,
        max_sge,
        ..
    } = call.request();
    create_from(
        command,
        call,
        abi::ib_uverbs_create_xsrq {
            user_handle,
            pd_handle,
            max_wr,
            max_sge,
            ..Default::default()
        },
    )
}

pub(crate) fn create_extended(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request = call.request();
    create_from(command, call, request)
}

fn create_from(
    command: &mut Command<'_>,
    call: &mut Call,
    request: abi::ib_uverbs_create_xsrq,
) -> Result<()> {
    let driver: abi::mlx5_ib_create_srq = call.driver_request();
    let abi::ib_uverbs_create_xsrq {
        max_wr, max_sge, ..
    } = request;
    let xrc = match request.srq_type {
        BASIC => None,
        XRC => Some(XrcSetup {
            domain: command.xrc_domain(request.xrcd_handle)?,
            cq: command.cq(request.cq_handle)?,
            user_index: driver.uidx,
        }),
        _ => return Err(Error::lacking("tag-matching SRQs")),
    };
    if driver.flags != 0 {
        return Err(Error::lacking("WQE signatures"));
    }
    require!(
        max_wr < MAX_WQES,
        "{max_wr} receives are more than the device's limit of {}",
        MAX_WQES - 1
    );
    require!(
        max_sge <= 31,
        "{max_sge} scatter entries are more than the device's limit of 31"
    );
    let wqes = (max_wr + 1).next_power_of_two();
    let stride = (max_sge.max(1) as usize + 1).next_power_of_two() * SEGMENT;
    let setup = ReceiveSetup {
        pd: command.pd(request.pd_handle)?,
        ring: pin::pin(driver.buf_addr, u64::from(wqes) * stride as u64, false)?,
        stride,
        record: pin::record(driver.db_addr, 1)?,
        first_count: 0,
        xrc,
    };
    let srqn = command.engine.create_srq(setup)?;
    let events = command.subscribe(Subject::Srq(srqn), request.user_handle, None);
    let srq_handle = command.add(Object::Srq(srqn, events));
    call.reply(&abi::ib_uverbs_create_srq_resp {
        srq_handle,
        max_wr: wqes - 1,
        max_sge,
        srqn,
        ..Default::default()
    });
    call.driver_reply(&srqn);
    Ok(())
}

pub(crate) fn modify(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let abi::ib_uverbs_modify_srq {
        srq_handle,
        attr_mask,
        srq_limit,
        ..
    } = call.request();
    let srqn = command.srq(srq_handle)?;
    let srq = command.engine.srq(srqn)?;
    require!(
        attr_mask & CHANGE_SIZE == 0,
        "an mlx5 SRQ cannot be resized"
    );
    if attr_mask & CHANGE_LIMIT != 0 {
        require!(
            (srq_limit as usize) < srq.slots(),
            "a limit of {srq_limit} is above the SRQ's size"
        );
        srq.limit = srq_limit;
    }
    Ok(())
}

pub(crate) fn query(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let srqn = command.srq(call.request::<abi::ib_uverbs_query_srq>().srq_handle)?;
    let srq = command.engine.srq(srqn)?;
    let (max_wr, max_sge) = (
        srq.slots() as u32 - 1,
        (srq.setup.stride / SEGMENT) as u32 - 1,
    );
    call.reply(&abi::ib_uverbs_query_srq_resp {
        max_wr,
        max_sge,
        srq_limit: srq.limit,
        reserved: 0,
    });
    Ok(())
}

pub(crate) fn destroy(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request::<abi::ib_uverbs_destroy_srq>().srq_handle;
    command.srq(handle)?;
    call.reply(&command.destroy(handle)?.asynchronous);
    Ok(())
}
