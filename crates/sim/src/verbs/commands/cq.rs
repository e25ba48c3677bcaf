//! Completion queues and completion channels.

use super::device::{COMPLETION_VECTORS, MAX_CQE, MAX_MODERATION_PERIOD};
use super::{Command, Object, unsupported};
use crate::engine::report::Subject;
use crate::engine::{Arming, CqSetup, Dma};
use crate::error::{Error, Result, require};
use crate::verbs::event_file::EventFile;
use crate::verbs::ioctl::Call;
use crate::verbs::{abi, host, pin};
use std::os::fd::IntoRawFd;
use std::sync::Arc;

/// `MLX5_IB_CQE_RES_FORMAT_HASH` and `MLX5_IB_CQE_RES_FORMAT_CSUM`.
pub(super) const MINI_FORMATS: u32 = 1 | 2;

pub(crate) fn create_channel(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let (channel, fd) = EventFile::for_completions()?;
    let fd = fd.into_raw_fd();
    command.channels.insert(fd, Arc::new(channel));
    host::watch(fd);
    call.reply(&(fd as u32));
    Ok(())
}

/// The ring for `cqe` completions: one entry more, as libmlx5 has already rounded it.
fn ring(address: u64, cqe: u32, entry_bytes: u32) -> Result<Dma> {
    require!(
        cqe <= MAX_CQE,
        "{cqe} completions are more than the device's limit of {MAX_CQE}"
    );
    require!(
        (cqe + 1).is_power_of_two(),
        "a ring of {} entries is not a power of two",
        cqe + 1
    );
    require!(
        matches!(entry_bytes, 64 | 128),
        "a CQE has 64 or 128 bytes, not {entry_bytes}"
    );
    pin::pin(address, u64::from(cqe + 1) * u64::from(entry_bytes), true)
}

pub(crate) fn create(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let abi::ib_uverbs_create_cq {
        user_handle,
        cqe,
        comp_vector,
        comp_channel,
        ..
    } = call.request();
    create_from(
        command,
        call,
        abi::ib_uverbs_ex_create_cq {
            user_handle,
            cqe,
            comp_vector,
            comp_channel,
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
    request: abi::ib_uverbs_ex_create_cq,
) -> Result<()> {
    let vector = request.comp_vector;
    require!(
        vector < COMPLETION_VECTORS,
        "there is no completion vector {vector}; the device has {COMPLETION_VECTORS}"
    );
    let channel = command.channels.get(&request.comp_channel).cloned();
    if request.comp_channel >= 0 && channel.is_none() {
        return Err(Error::new(
            libc::EBADF,
            format!(
                "descriptor {} is not a completion channel",
                request.comp_channel
            ),
        ));
    }
    let cq_handle = match command.engine.is_efa() {
        true => super::efa::create_cq(command, call, &request, channel)?,
        false => create_on_mlx5(command, call, &request, channel)?,
    };
    let response_length =
        call.reply_length::<abi::ib_uverbs_ex_create_cq_resp>(abi::UVERBS_ATTR_CORE_OUT);
    let base = abi::ib_uverbs_create_cq_resp {
        cq_handle,
        cqe: request.cqe,
        ..Default::default()
    };
    call.reply(&abi::ib_uverbs_ex_create_cq_resp {
        base,
        comp_mask: 0,
        response_length,
    });
    Ok(())
}

fn create_on_mlx5(
    command: &mut Command<'_>,
    call: &mut Call,
    request: &abi::ib_uverbs_ex_create_cq,
    channel: Option<Arc<EventFile>>,
) -> Result<u32> {
    let driver: abi::mlx5_ib_create_cq = call.driver_request();
    let (compressed, format) = (
        driver.cqe_comp_en != 0,
        u32::from(driver.cqe_comp_res_format),
    );
    require!(
        !compressed || format.is_power_of_two() && format & MINI_FORMATS != 0,
        "{format:#x} is not one of the device's formats of compressed CQEs"
    );
    let cqn = command.engine.create_cq(CqSetup {
        ring: ring(driver.buf_addr, request.cqe, driver.cqe_size)?,
        entry_bytes: driver.cqe_size as usize,
        record: pin::record(driver.db_addr, 2)?,
        first_index: 0,
        arming: if channel.is_some() {
            Arming::Record
        } else {
            Arming::Told
        },
        ignore_overrun: request.flags & abi::IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN != 0,
        real_time: u32::from(driver.flags) & abi::MLX5_IB_CREATE_CQ_FLAGS_REAL_TIME_TS != 0,
        compressed,
    })?;
    let events = command.subscribe(Subject::Cq(cqn), request.user_handle, channel);
    call.driver_reply(&cqn);
    Ok(command.add(Object::Cq(cqn, events, None)))
}

pub(crate) fn resize(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request: abi::ib_uverbs_resize_cq = call.request();
    let driver: abi::mlx5_ib_resize_cq = call.driver_request();
    let cqn = command.cq(request.cq_handle)?;
    require!(request.cqe > 0, "a CQ must hold at least one completion");
    require!(
        usize::from(driver.cqe_size) == command.engine.cq(cqn)?.setup.entry_bytes,
        "the size of a CQE cannot change"
    );
    command.engine.catch_up(None);
    command.engine.resize_cq(
        cqn,
        ring(driver.buf_addr, request.cqe, driver.cqe_size.into())?,
    )?;
    call.reply(&request.cqe);
    Ok(())
}

/// Moderation lets a device delay events. This one checks the request, and delays none.
pub(crate) fn modify(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    const MODERATE: u32 = 1;
    let request: abi::ib_uverbs_ex_modify_cq = call.request();
    let (mask, period) = (request.attr_mask, request.attr.cq_period);
    command.cq(request.cq_handle)?;
    require!(mask != 0, "the attribute mask is empty");
    if mask != MODERATE {
        return Err(unsupported(format_args!("CQ attributes {mask:#x}")));
    }
    require!(
        period <= MAX_MODERATION_PERIOD,
        "a period of {period} us is above the device's limit of {MAX_MODERATION_PERIOD}"
    );
    Ok(())
}

pub(crate) fn destroy(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let handle = call.request::<abi::ib_uverbs_destroy_cq>().cq_handle;
    command.cq(handle)?;
    let read = command.destroy(handle)?;
    call.reply(&abi::ib_uverbs_destroy_cq_resp {
        comp_events_reported: read.completion,
        async_events_reported: read.asynchronous,
    });
    Ok(())
}
