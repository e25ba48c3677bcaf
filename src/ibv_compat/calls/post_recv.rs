//! `ibv_post_recv`.

use core::ffi::c_int;

use crate::arch::usually;
use crate::ibv_compat::attach::transitions::takes_receives;
use crate::ibv_compat::objects::context::{self, call};
use crate::ibv_compat::objects::qp::Qp;
use crate::ibv_compat::objects::request::{self, Checked, errno_of, is_usual, list};
use crate::queue::send::unchecked::Pointer;
use crate::verbs::sys::*;

/// Posts a list through a batch of either kind of queue, and gives the error that libmlx5 would.
macro_rules! post_list {
    ($queue:expr, $first:expr, $refused:expr, $post_any:expr) => {{
        let (queue, mut next, mut errno) = ($queue, $first, 0);
        while !next.is_null() {
            let mut batch = queue.batch();
            while let Some(receive) = next.as_ref()
                && usually(receive.num_sge == 1)
                && usually(is_usual((*receive.sg_list).length))
                && (batch.push(Pointer(request::data(&*receive.sg_list)), receive.wr_id)).is_ok()
            {
                next = receive.next;
            }
            batch.ring();
            let Some(receive) = next.as_ref() else {
                break;
            };
            errno = $post_any(queue, receive);
            if errno != 0 {
                *$refused = next;
                break;
            }
            next = receive.next;
        }
        errno
    }};
}
pub(crate) use post_list;

/// The entries of a receive, unless they are more than `room`.
pub(crate) unsafe fn entries_of(receive: &ibv_recv_wr, room: u32) -> Result<&[ibv_sge], c_int> {
    let count = receive.num_sge.max(0) as usize;
    // SAFETY: the caller vouches for the receive.
    (count <= room as usize)
        .then(|| unsafe { list(receive.sg_list, count) })
        .ok_or(libc::EINVAL)
}

#[inline(never)]
unsafe fn post_any(queue: &mut crate::ReceiveQueue<'_>, receive: &ibv_recv_wr) -> c_int {
    if queue.outstanding() == queue.depth() {
        return libc::ENOMEM;
    }
    // SAFETY: the caller vouches for the receive.
    let buffers = unsafe { entries_of(receive, queue.max_slices()) }.map(Checked::Entries);
    let posted = buffers.and_then(|all| queue.batch().push(all, receive.wr_id).map_err(errno_of));
    posted.err().unwrap_or(0)
}

pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller vouches for the QP and the list. The queue is used under its lock.
    unsafe {
        let Some(side) = Qp::of(qp).and_then(|state| state.receive.as_ref()) else {
            return post_unattached(qp, first, refused);
        };
        if !usually((*qp).state == IBV_QPS_RTS) && !takes_receives(qp) && !first.is_null() {
            *refused = first;
            return libc::EINVAL;
        }
        side.lock.take();
        let errno = post_list!(side.get(), first, refused, post_any);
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
        let stock = context::of((*qp).context).stock.post_recv;
        let by_libmlx5 = || call!(stock, qp, first, refused);
        match Qp::decided(qp) {
            Some(state) if state.receive.is_some() => post_recv(qp, first, refused),
            Some(state) => state.stock_receives.hold(by_libmlx5),
            None => by_libmlx5(),
        }
    }
}
