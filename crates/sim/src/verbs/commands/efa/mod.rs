//! The commands of the kernel's `efa` driver, after its `efa_verbs.c`.

mod abi;
mod device;
mod queues;

pub(super) use device::describe_context;
pub(crate) use queues::Qp;

use super::{Command, memory};
use crate::error::{Error, Result};
use crate::mapping::{Mapping, page_size};
use crate::verbs::abi as core;
use crate::verbs::context::Handler;
use rustix::fs::{FallocateFlags, fallocate, fstat, ftruncate};
use std::os::fd::OwnedFd;

/// The name and the handler of a classic command.
pub(crate) fn classic(command: u32, extended: bool) -> Option<(&'static str, Handler)> {
    Some(match (command, extended) {
        (core::IB_USER_VERBS_CMD_GET_CONTEXT, false) => {
            ("ibv_open_device", super::device::open_classic)
        }
        (core::IB_USER_VERBS_CMD_QUERY_DEVICE, _) => ("ibv_query_device", device::query),
        (core::IB_USER_VERBS_CMD_QUERY_PORT, false) => ("ibv_query_port", device::query_port),
        (core::IB_USER_VERBS_CMD_ALLOC_PD, false) => ("ibv_alloc_pd", memory::alloc_pd),
        (core::IB_USER_VERBS_CMD_DEALLOC_PD, false) => ("ibv_dealloc_pd", memory::dealloc_pd),
        (core::IB_USER_VERBS_CMD_REG_MR, false) => ("ibv_reg_mr", device::register),
        (core::IB_USER_VERBS_CMD_DEREG_MR, false) => ("ibv_dereg_mr", memory::deregister),
        (core::IB_USER_VERBS_CMD_CREATE_AH, false) => ("ibv_create_ah", device::create_ah),
        (core::IB_USER_VERBS_CMD_DESTROY_AH, false) => ("ibv_destroy_ah", device::destroy_ah),
        (core::IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, false) => {
            ("ibv_create_comp_channel", super::cq::create_channel)
        }
        (core::IB_USER_VERBS_CMD_CREATE_CQ, false) => ("ibv_create_cq", super::cq::create),
        (core::IB_USER_VERBS_CMD_CREATE_CQ, true) => {
            ("ibv_create_cq_ex", super::cq::create_extended)
        }
        (core::IB_USER_VERBS_CMD_DESTROY_CQ, false) => ("ibv_destroy_cq", super::cq::destroy),
        (core::IB_USER_VERBS_CMD_CREATE_QP, false) => ("ibv_create_qp", super::qp::create),
        (core::IB_USER_VERBS_CMD_CREATE_QP, true) => {
            ("ibv_create_qp_ex", super::qp::create_extended)
        }
        (core::IB_USER_VERBS_CMD_MODIFY_QP, _) => ("ibv_modify_qp", queues::modify_qp),
        (core::IB_USER_VERBS_CMD_QUERY_QP, false) => ("ibv_query_qp", queues::query_qp),
        (core::IB_USER_VERBS_CMD_DESTROY_QP, false) => ("ibv_destroy_qp", queues::destroy_qp),
        _ => return None,
    })
}

pub(crate) use device::register_dma_buf;
pub(super) use queues::{create_cq, create_qp};

/// The memory of one queue. The kernel owns it, and the program maps it from the device's
/// descriptor, at offsets that it gets as keys.
pub(crate) struct Pages {
    view: Mapping,
    offset: u64,
}

impl Pages {
    fn add(command: &Command<'_>, len: usize) -> Result<Self> {
        let file = command.context.pages.as_ref();
        let file = file.ok_or_else(|| Error::invalid("the descriptor has no context yet"))?;
        let len = len.next_multiple_of(page_size());
        let offset = fstat(file)
            .map(|status| status.st_size as u64)
            .and_then(|end| ftruncate(file, end + len as u64).map(|()| end))
            .map_err(|error| Error::os("add a queue's pages", error))?;
        let view = Mapping::shared(file, offset, len)?;
        Ok(Self { view, offset })
    }

    pub(super) fn release(&self, file: Option<&OwnedFd>) {
        if let Some(file) = file {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(file, hole, self.offset, self.view.usable().len() as u64);
        }
    }
}
