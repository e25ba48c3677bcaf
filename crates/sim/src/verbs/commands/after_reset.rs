//! What is left of a context whose device has been reset. The kernel then answers for the
//! firmware: what takes something away succeeds, and the rest fails.

use super::Command;
use super::modify_qp::Mask;
use crate::QpState;
use crate::error::{Error, Result};
use crate::verbs::abi;
use crate::verbs::context::Handler;
use crate::verbs::ioctl::Call;

fn refuse(_: &mut Command<'_>, _: &mut Call) -> Result<()> {
    Err(Error::new(
        libc::ENOLINK,
        "the device has been reset; close it and open it again",
    ))
}

/// A move to ERR or RESET succeeds, though no device is there to flush anything.
fn modify_qp(command: &mut Command<'_>, call: &mut Call) -> Result<()> {
    let request: abi::ib_uverbs_modify_qp = call.request();
    command.qp(request.qp_handle)?;
    let stops = [QpState::Error as u8, QpState::Reset as u8].contains(&request.qp_state);
    if request.attr_mask != Mask::STATE.bits() || !stops {
        return refuse(command, call);
    }
    call.driver_reply(&0u32);
    Ok(())
}

/// What takes the place of `usual`.
pub(crate) fn handler(call: &mut Call, usual: Handler) -> Handler {
    const EXTENDED: u32 = abi::IB_USER_VERBS_CMD_FLAG_EXTENDED;
    let command = match call.method() {
        (abi::MLX5_IB_OBJECT_UAR, abi::MLX5_IB_METHOD_UAR_OBJ_DESTROY) => return usual,
        (abi::UVERBS_OBJECT_DEVICE, abi::UVERBS_METHOD_INVOKE_WRITE) => {
            call.word(abi::UVERBS_ATTR_WRITE_CMD).unwrap_or_default() as u32
        }
        _ => return refuse,
    };
    match command & !EXTENDED {
        abi::IB_USER_VERBS_CMD_MODIFY_QP => modify_qp,
        abi::IB_USER_VERBS_CMD_DEALLOC_PD
        | abi::IB_USER_VERBS_CMD_DEREG_MR
        | abi::IB_USER_VERBS_CMD_DEALLOC_MW
        | abi::IB_USER_VERBS_CMD_CLOSE_XRCD
        | abi::IB_USER_VERBS_CMD_DESTROY_AH
        | abi::IB_USER_VERBS_CMD_DESTROY_CQ
        | abi::IB_USER_VERBS_CMD_DESTROY_SRQ
        | abi::IB_USER_VERBS_CMD_DESTROY_QP
        | abi::IB_USER_VERBS_EX_CMD_DESTROY_WQ
        | abi::IB_USER_VERBS_EX_CMD_DESTROY_RWQ_IND_TBL
        | abi::IB_USER_VERBS_EX_CMD_DESTROY_FLOW
        // These two never reach the firmware.
        | abi::IB_USER_VERBS_CMD_CREATE_AH
        | abi::IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => usual,
        _ => refuse,
    }
}
