//! One open device: its objects, and the dispatch of its commands.

use super::abi;
use super::commands::{Command, Object};
use super::event_file::EventFile;
use super::host::{Channels, Driver, Node};
use super::ioctl::Call;
use crate::engine::report::Subject;
use crate::error::{Error, Result};
use crate::mapping::Mapping;
use std::collections::BTreeMap;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

pub(super) struct Context {
    pub fd: RawFd,
    pub node: Node,
    pub objects: BTreeMap<u32, Object>,
    pub last_handle: u32,
    /// The file behind the program's mappings of doorbell and clock pages.
    pub pages: Option<OwnedFd>,
    /// The device's view of each doorbell page, by its handle.
    pub doorbells: BTreeMap<u32, Mapping>,
    pub events: Option<Arc<EventFile>>,
    /// The program's end of `events`, until it asks for that.
    pub events_end: Option<OwnedFd>,
    /// How often the device had been reset when this was opened.
    resets_at_open: u32,
}

pub(super) type Handler = fn(&mut Command<'_>, &mut Call) -> Result<()>;

/// The name and the handler of a classic command.
fn classic(command: u32, driver: Driver) -> Option<(&'static str, Handler)> {
    use super::commands::*;
    let extended = command & abi::IB_USER_VERBS_CMD_FLAG_EXTENDED != 0;
    if driver == Driver::Efa {
        return efa::classic(command & !abi::IB_USER_VERBS_CMD_FLAG_EXTENDED, extended);
    }
    Some(
        match (command & !abi::IB_USER_VERBS_CMD_FLAG_EXTENDED, extended) {
            (abi::IB_USER_VERBS_CMD_GET_CONTEXT, false) => {
                ("ibv_open_device", device::open_classic)
            }
            (abi::IB_USER_VERBS_CMD_QUERY_DEVICE, _) => ("ibv_query_device", device::query),
            (abi::IB_USER_VERBS_CMD_QUERY_PORT, false) => ("ibv_query_port", device::query_port),
            (abi::IB_USER_VERBS_CMD_ALLOC_PD, false) => ("ibv_alloc_pd", memory::alloc_pd),
            (abi::IB_USER_VERBS_CMD_DEALLOC_PD, false) => ("ibv_dealloc_pd", memory::dealloc_pd),
            (abi::IB_USER_VERBS_CMD_REG_MR, false) => ("ibv_reg_mr", memory::register),
            (abi::IB_USER_VERBS_CMD_REREG_MR, false) => ("ibv_rereg_mr", memory::reregister),
            (abi::IB_USER_VERBS_CMD_DEREG_MR, false) => ("ibv_dereg_mr", memory::deregister),
            _ if driver != Driver::Mlx5 => return None,
            (abi::IB_USER_VERBS_CMD_ALLOC_MW, false) => ("ibv_alloc_mw", window::alloc),
            (abi::IB_USER_VERBS_CMD_DEALLOC_MW, false) => ("ibv_dealloc_mw", window::dealloc),
            (abi::IB_USER_VERBS_CMD_OPEN_XRCD, false) => ("ibv_open_xrcd", xrc::open),
            (abi::IB_USER_VERBS_CMD_CLOSE_XRCD, false) => ("ibv_close_xrcd", xrc::close),
            (abi::IB_USER_VERBS_CMD_ATTACH_MCAST, false) => {
                ("ibv_attach_mcast", |_, _| Err(Error::lacking("multicast")))
            }
            (abi::IB_USER_VERBS_CMD_OPEN_QP, false) => ("ibv_open_qp", |_, _| {
                Err(Error::lacking("shared XRC receive QPs"))
            }),
            (abi::IB_USER_VERBS_CMD_CREATE_AH, false) => ("ibv_create_ah", address::create),
            (abi::IB_USER_VERBS_CMD_DESTROY_AH, false) => ("ibv_destroy_ah", address::destroy),
            (abi::IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, false) => {
                ("ibv_create_comp_channel", cq::create_channel)
            }
            (abi::IB_USER_VERBS_CMD_CREATE_CQ, false) => ("ibv_create_cq", cq::create),
            (abi::IB_USER_VERBS_CMD_CREATE_CQ, true) => ("ibv_create_cq_ex", cq::create_extended),
            (abi::IB_USER_VERBS_CMD_RESIZE_CQ, false) => ("ibv_resize_cq", cq::resize),
            (abi::IB_USER_VERBS_EX_CMD_MODIFY_CQ, true) => ("ibv_modify_cq", cq::modify),
            (abi::IB_USER_VERBS_CMD_DESTROY_CQ, false) => ("ibv_destroy_cq", cq::destroy),
            (abi::IB_USER_VERBS_CMD_CREATE_SRQ, false) => ("ibv_create_srq", srq::create),
            (abi::IB_USER_VERBS_CMD_CREATE_XSRQ, false) => {
                ("ibv_create_srq_ex", srq::create_extended)
            }
            (abi::IB_USER_VERBS_CMD_MODIFY_SRQ, false) => ("ibv_modify_srq", srq::modify),
            (abi::IB_USER_VERBS_CMD_QUERY_SRQ, false) => ("ibv_query_srq", srq::query),
            (abi::IB_USER_VERBS_CMD_DESTROY_SRQ, false) => ("ibv_destroy_srq", srq::destroy),
            (abi::IB_USER_VERBS_CMD_CREATE_QP, false) => ("ibv_create_qp", qp::create),
            (abi::IB_USER_VERBS_CMD_CREATE_QP, true) => ("ibv_create_qp_ex", qp::create_extended),
            (abi::IB_USER_VERBS_CMD_MODIFY_QP, _) => ("ibv_modify_qp", modify_qp::modify),
            (abi::IB_USER_VERBS_CMD_QUERY_QP, false) => ("ibv_query_qp", qp::query),
            (abi::IB_USER_VERBS_CMD_DESTROY_QP, false) => ("ibv_destroy_qp", qp::destroy),
            (abi::IB_USER_VERBS_EX_CMD_CREATE_WQ, true) => {
                ("ibv_create_wq", ethernet::create_queue)
            }
            (abi::IB_USER_VERBS_EX_CMD_MODIFY_WQ, true) => {
                ("ibv_modify_wq", ethernet::modify_queue)
            }
            (abi::IB_USER_VERBS_EX_CMD_DESTROY_WQ, true) => {
                ("ibv_destroy_wq", ethernet::destroy_queue)
            }
            (abi::IB_USER_VERBS_EX_CMD_CREATE_RWQ_IND_TBL, true) => {
                ("ibv_create_rwq_ind_tbl", ethernet::create_table)
            }
            (abi::IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL, true) => {
                ("ibv_destroy_rwq_ind_tbl", ethernet::destroy_table)
            }
            (abi::IB_USER_VERBS_EX_CMD_CREATE_FLOW, true) => {
                ("ibv_create_flow", ethernet::create_flow)
            }
            (abi::IB_USER_VERBS_EX_CMD_DESTROY_FLOW, true) => {
                ("ibv_destroy_flow", ethernet::destroy_flow)
            }
            _ => return None,
        },
    )
}

impl Context {
    pub fn new(fd: RawFd, node: Node) -> Self {
        let resets_at_open = node.sim.lock().engine.shared.adapter(node.device).resets;
        Self {
            resets_at_open,
            fd,
            node,
            objects: BTreeMap::new(),
            last_handle: 0,
            pages: None,
            doorbells: BTreeMap::new(),
            events: None,
            events_end: None,
        }
    }

    fn find_handler(&self, call: &mut Call) -> Result<(&'static str, Handler)> {
        use super::commands::{capabilities, device, doorbells, efa, memory};
        let is_efa = self.node.driver == Driver::Efa;
        match call.method() {
            (abi::UVERBS_OBJECT_DEVICE, abi::UVERBS_METHOD_INVOKE_WRITE) => {
                let command = call.word(abi::UVERBS_ATTR_WRITE_CMD)? as u32;
                if call.len(abi::UVERBS_ATTR_CORE_IN) == 0 {
                    // libibverbs probes with an empty command; this answer makes it send the rest.
                    return Err(Error::new(libc::ENOSPC, "the command is empty"));
                }
                classic(command, self.node.driver).ok_or_else(|| {
                    Error::new(
                        libc::EOPNOTSUPP,
                        format!("command {command:#x} is not supported"),
                    )
                })
            }
            (abi::UVERBS_OBJECT_DEVICE, abi::UVERBS_METHOD_GET_CONTEXT) => {
                Ok(("ibv_open_device", device::open))
            }
            (abi::UVERBS_OBJECT_ASYNC_EVENT, 0) => Ok(("ibv_open_device", device::hand_out_events)),
            (abi::UVERBS_OBJECT_MR, abi::UVERBS_METHOD_REG_DMABUF_MR) if is_efa => {
                Ok(("ibv_reg_dmabuf_mr", efa::register_dma_buf))
            }
            (abi::MLX5_IB_OBJECT_UAR, abi::MLX5_IB_METHOD_UAR_OBJ_ALLOC) => {
                Ok(("allocating a doorbell page", doorbells::alloc))
            }
            (abi::MLX5_IB_OBJECT_UAR, abi::MLX5_IB_METHOD_UAR_OBJ_DESTROY) => {
                Ok(("freeing a doorbell page", doorbells::free))
            }
            (abi::UVERBS_OBJECT_MR, abi::UVERBS_METHOD_REG_DMABUF_MR) => {
                Ok(("ibv_reg_dmabuf_mr", memory::register_dma_buf))
            }
            (abi::MLX5_IB_OBJECT_DEVX, capabilities::METHOD) => {
                Ok(("a DevX command", capabilities::query))
            }
            // On this answer libibverbs falls back to the classic command, or to sysfs.
            _ => Err(Error::new(libc::EPROTONOSUPPORT, "the method is unknown")),
        }
    }

    pub fn serve(&mut self, call: &mut Call, channels: &mut Channels) -> Result<()> {
        let (name, handler) = self.find_handler(call)?;
        let sim = self.node.sim.clone();
        let state = &mut *sim.lock();
        let was_reset = state.engine.shared.adapter(self.node.device).resets != self.resets_at_open;
        let mut command = Command {
            context: self,
            engine: &mut state.engine,
            arena: &state.arena,
            channels,
        };
        // Linux's recovery removes the device from each open context (`uverbs_destroy_ufile_hw`).
        let result = if was_reset {
            command.destroy_all();
            let cause = "the device has been reset; close it and open it again";
            Err(Error::new(libc::EIO, cause))
        } else {
            handler(&mut command, call)
        };
        match &result {
            Err(error) if error.is_probe() => state
                .engine
                .shared
                .report
                .log(format_args!("{name} is refused: {error}")),
            Err(error) => state
                .engine
                .shared
                .report
                .refusal(format_args!("{name} is refused: {error}")),
            Ok(()) => {}
        }
        result
    }
}

/// Closing the device destroys what the program left behind.
impl Drop for Context {
    fn drop(&mut self) {
        let sim = self.node.sim.clone();
        let state = &mut *sim.lock();
        state
            .engine
            .shared
            .report
            .listeners
            .remove(&(Subject::Port(self.node.device), self.fd));
        let mut command = Command {
            context: self,
            engine: &mut state.engine,
            arena: &state.arena,
            channels: &mut Channels::new(),
        };
        command.destroy_all();
    }
}
