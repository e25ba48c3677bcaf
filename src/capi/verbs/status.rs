//! What a QP can be asked about itself.

use core::ffi::c_char;

use super::qp::ringbell_qp;
use crate::capi::boundary::{Growable, non_null, set_up, write_sized};
use crate::capi::result::ringbell_result;
use crate::verbs::{DoorbellKind, QpState};

/// The QP does nothing. The states have the values of `ibv_qp_state`.
pub const RINGBELL_QP_STATE_RESET: u32 = 0;
/// It takes receives, and is not connected.
pub const RINGBELL_QP_STATE_INIT: u32 = 1;
/// It receives, and cannot send yet.
pub const RINGBELL_QP_STATE_RTR: u32 = 2;
/// It sends and receives.
pub const RINGBELL_QP_STATE_RTS: u32 = 3;
/// It takes requests, and holds them back.
pub const RINGBELL_QP_STATE_SQD: u32 = 4;
/// An unreliable QP's send has failed. It flushes its sends, and still receives.
pub const RINGBELL_QP_STATE_SQE: u32 = 5;
/// It has failed, and flushes every request.
pub const RINGBELL_QP_STATE_ERROR: u32 = 6;

/// Lone requests go by BlueFlame. The other kinds of doorbell write 8 bytes, and say why.
pub const RINGBELL_DOORBELL_BLUEFLAME: u32 = 0;
/// The QP was created or adopted without BlueFlame.
pub const RINGBELL_DOORBELL_NOT_ASKED: u32 = 1;
/// The machine has no write combining, as on many guests, or the device has no BlueFlame.
pub const RINGBELL_DOORBELL_NO_WRITE_COMBINING: u32 = 2;
/// `MLX5_SHUT_UP_BF` or `MLX5_POST_SEND_PREFER_BF=0` has turned BlueFlame off.
pub const RINGBELL_DOORBELL_TURNED_OFF: u32 = 3;
/// Other QPs have the device's `max_registers`.
pub const RINGBELL_DOORBELL_REGISTER_LIMIT: u32 = 4;
/// The NIC has no more registers, for any process.
pub const RINGBELL_DOORBELL_REGISTERS_USED_UP: u32 = 5;
/// The device has the plain-verbs datapath, and its provider rings.
pub const RINGBELL_DOORBELL_PROVIDER: u32 = 6;

/// A QP's state, and the doorbell that it got.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_qp_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// `doorbell` in words. Never freed.
    pub doorbell_text: *const c_char,
    /// A `RINGBELL_DOORBELL_` value.
    pub doorbell: u32,
    /// A `RINGBELL_QP_STATE_` value.
    pub state: u32,
}

// SAFETY: it starts with its size, and is integers and a raw pointer with no padding.
unsafe impl Growable for ringbell_qp_info {
    const FIRST_SIZE: usize = 24;
}

/// Describes a QP. Its state takes a system call and a firmware command. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_qp_query(
    qp: Option<&mut ringbell_qp>,
    info: *mut ringbell_qp_info,
) -> ringbell_result {
    set_up(|| {
        let qp = non_null(qp)?.any();
        let described = ringbell_qp_info {
            size: 0,
            doorbell_text: qp.doorbell_kind().text().as_ptr(),
            doorbell: match qp.doorbell_kind() {
                DoorbellKind::BlueFlame => RINGBELL_DOORBELL_BLUEFLAME,
                DoorbellKind::NotAsked => RINGBELL_DOORBELL_NOT_ASKED,
                DoorbellKind::NoWriteCombining => RINGBELL_DOORBELL_NO_WRITE_COMBINING,
                DoorbellKind::TurnedOff => RINGBELL_DOORBELL_TURNED_OFF,
                DoorbellKind::RegisterLimit => RINGBELL_DOORBELL_REGISTER_LIMIT,
                DoorbellKind::RegistersUsedUp => RINGBELL_DOORBELL_REGISTERS_USED_UP,
                DoorbellKind::Provider => RINGBELL_DOORBELL_PROVIDER,
            },
            state: match qp.state()? {
                QpState::Reset => RINGBELL_QP_STATE_RESET,
                QpState::Init => RINGBELL_QP_STATE_INIT,
                QpState::ReadyToReceive => RINGBELL_QP_STATE_RTR,
                QpState::ReadyToSend => RINGBELL_QP_STATE_RTS,
                QpState::SendQueueDrained => RINGBELL_QP_STATE_SQD,
                QpState::SendQueueError => RINGBELL_QP_STATE_SQE,
                QpState::Error => RINGBELL_QP_STATE_ERROR,
            },
        };
        // SAFETY: `info` is null or as long as its `size` says.
        Ok(unsafe { write_sized(info, described) }?)
    })
}
