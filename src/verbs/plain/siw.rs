//! Makes Soft-iWARP keep the rules that other providers do.

use core::ffi::c_int;

use super::entries::Writer;
use super::qp::state_of;
use super::tag::Tag;
use crate::mlx5::wqe::{flag, opcode};
use crate::queue::cq::slow_path::{Side, control_at};
use crate::queue::ledger::{Ledger, Position, in_window};
use crate::verbs::handle::api;
use crate::verbs::sys::{self, ibv_send_wr, ibv_wc};

/// Stands before the provider's `ibv_post_send`.
///
/// # Safety
/// As for that call, and each request has a first slice even if it counts none.
pub(super) unsafe extern "C" fn post_send(
    qp: *mut sys::ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    let mut next = first;
    // SAFETY: the caller gives a live QP, and a list that is its own.
    unsafe {
        while let Some(request) = next.as_mut() {
            request.wr_id |= Tag::UNORDERED;
            match request.opcode {
                sys::IBV_WR_RDMA_READ => {
                    // A fenced READ stops the queue for good (`siw_activate_tx`). READs keep their
                    // order among themselves, which is all that a fence would ask.
                    request.send_flags &= !sys::IBV_SEND_FENCE;
                    request.send_flags |= sys::IBV_SEND_SIGNALED;
                    // Or the kernel would fill the slice of an earlier request.
                    request.num_sge = request.num_sge.max(1);
                }
                // That is where libsiw looks for it.
                sys::IBV_WR_SEND_WITH_INV => {
                    request.wr.rdma.rkey = request.__bindgen_anon_1.invalidate_rkey;
                }
                _ => {}
            }
            next = request.next;
        }
        let post = (*(*qp).context).ops.post_send;
        match post.map_or(libc::EOPNOTSUPP, |post| post(qp, first, refused)) {
            // A failed QP takes requests and never flushes them.
            0 if api().is_ok_and(|api| state_of(api, qp) == sys::IBV_QPS_ERR) => libc::ENOTCONN,
            code => code,
        }
    }
}

/// Puts a send queue's completions in order.
///
/// siw completes a SEND or a WRITE once TCP has it, ahead of any earlier READ, and an entry would
/// retire that READ before its bytes had come. A fence is no cure: it holds up the answers to the
/// peer's READs too, so two ends could wait for each other.
#[derive(Default)]
pub(super) struct Order {
    /// The index of the oldest request that has not been passed on as finished.
    next: u32,
    /// The provider has sent all requests before this index.
    sent: u32,
}

impl Order {
    /// Writes the successes that `wc` shows to be due. If it `has_failed`, this gives the counter
    /// of the oldest request that has not succeeded.
    pub fn take(
        &mut self,
        ledger: Ledger,
        (wc, has_failed): (&ibv_wc, bool),
        writer: &mut Writer,
    ) -> Option<u16> {
        let (tag, oldest) = (Tag(wc.wr_id), self.next);
        let index = in_window(tag.counter(), Position::first(oldest), ledger.published())?;
        let after = |index| ledger.slot(index).sent(index).map(|it| it.end.index());
        let end = if has_failed { index } else { after(index)? };
        if end.wrapping_sub(oldest) > self.sent.wrapping_sub(oldest) {
            self.sent = end;
        }
        let limit = if has_failed { index } else { self.sent };
        while self.next != limit {
            let (control, is_this) = (control_at(ledger, self.next), self.next == index);
            if control.opcode == opcode::RDMA_READ && !is_this {
                break;
            }
            if control.fm_ce_se & flag::CQ_UPDATE != 0 {
                let len = if is_this { tag.len() } else { 0 };
                let wr_id = Tag::base((wc.qp_num, Side::Send), 0).of_request(
                    control.opcode,
                    self.next,
                    len,
                );
                let status = sys::IBV_WC_SUCCESS;
                writer.successes(&[ibv_wc {
                    wr_id,
                    status,
                    ..*wc
                }]);
            }
            self.next = after(self.next)?;
        }
        has_failed.then_some(self.next as u16)
    }
}
