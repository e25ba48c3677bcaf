//! `ibv_post_recv`.

use core::ffi::c_int;

use super::context::{self, call};
use super::qp::Qp;
use super::request::{self, Checked, errno_of, is_usual, list};
use crate::arch::usually;
use crate::queue::send::unchecked::Pointer;
use crate::verbs::sys::*;

/// Posts a list through a batch of either kind of queue, and gives the error that libmlx5 would.
macro_rules! post_list {
    ($queue:expr, $first:expr, $refused:expr, $check:expr) => {{
        let (room, mut next, mut errno) = ($queue.max_slices() as usize, $first, 0);
        let mut batch = $queue.batch();
        while let Some(receive) = next.as_ref() {
            let pushed =
                if usually(receive.num_sge == 1) && usually(is_usual((*receive.sg_list).length)) {
                    let buffer = Pointer(request::data(&*receive.sg_list));
                    batch.push(buffer, receive.wr_id).map_err(errno_of)
                } else if receive.num_sge.max(0) as usize > room {
                    Err(libc::EINVAL)
                } else {
                    let buffers = $check(list(receive.sg_list, receive.num_sge.max(0) as usize));
                    buffers.and_then(|buffers| batch.push(buffers, receive.wr_id).map_err(errno_of))
                };
            if let Err(refusal) = pushed {
                (*$refused, errno) = (next, refusal);
                break;
            }
            next = receive.next;
        }
        batch.ring();
        errno
    }};
}
pub(super) use post_list;

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller vouches for the QP and the list. The queue is used under its lock.
    unsafe {
        let Some(side) = Qp::of(qp).and_then(|state| state.receive.as_ref()) else {
            return post_unattached(qp, first, refused);
        };
        if !usually((*qp).state != IBV_QPS_RESET) && !first.is_null() {
            *refused = first;
            return libc::EINVAL;
        }
        side.lock.take();
        let errno = post_list!(side.get(), first, refused, Checked::entries);
        side.lock.release();
        errno
    }
}

#[inline(never)]
unsafe extern "C" fn post_unattached(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe {
        match Qp::decided(qp).is_some_and(|state| state.receive.is_some()) {
            true => post_recv(qp, first, refused),
            false => call!(
                context::of((*qp).context).stock.post_recv,
                qp,
                first,
                refused
            ),
        }
    }
}
