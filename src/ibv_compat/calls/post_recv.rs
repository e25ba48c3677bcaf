//! `ibv_post_recv` and `ibv_post_srq_recv`.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Acquire;

use crate::arch::usually;
use crate::ibv_compat::errors::errno_of_post;
use crate::ibv_compat::libmlx5_layout::srq_padding;
use crate::ibv_compat::objects::qp::Qp;
use crate::ibv_compat::objects::qp_state::takes_receives;
use crate::ibv_compat::objects::request::{self, Checked, is_usual, list};
use crate::ibv_compat::objects::{context, srq};
use crate::ibv_compat::stock::call;
use crate::queue::rq::ReceiveQueue;
use crate::queue::srq::SharedReceiveQueue;
use crate::verbs::sys::*;

/// Posts a list, and gives the error that libmlx5 would.
///
/// # Safety
/// `next` is a list that `ibv_post_recv` may be given, and `refused` is writable.
#[inline(always)]
unsafe fn post_list(
    queue: &mut ReceiveQueue<'_>,
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    let mut errno = 0;
    // SAFETY: each receive of the list is readable, with its entries.
    unsafe {
        while !next.is_null() {
            let mut batch = queue.batch();
            while let Some(receive) = next.as_ref()
                && usually(receive.num_sge == 1)
                && usually(is_usual((*receive.sg_list).length))
                && (batch.push(request::pointer(&*receive.sg_list), receive.wr_id)).is_ok()
            {
                next = receive.next;
            }
            batch.ring();
            let Some(receive) = next.as_ref() else {
                break;
            };
            errno = post_any(queue, receive);
            if errno != 0 {
                *refused = next;
                break;
            }
            next = receive.next;
        }
        errno
    }
}

/// The entries of a receive, unless they are more than `room`.
///
/// # Safety
/// `sg_list` of the receive has `num_sge` entries.
unsafe fn entries_of(receive: &ibv_recv_wr, room: u32) -> Result<&[ibv_sge], c_int> {
    let count = receive.num_sge.max(0) as usize;
    // SAFETY: the list has that many entries.
    (count <= room as usize)
        .then(|| unsafe { list(receive.sg_list, count) })
        .ok_or(libc::EINVAL)
}

/// # Safety
/// `sg_list` of the receive has `num_sge` entries.
#[inline(never)]
unsafe fn post_any(queue: &mut ReceiveQueue<'_>, receive: &ibv_recv_wr) -> c_int {
    if queue.outstanding() == queue.depth() {
        return libc::ENOMEM;
    }
    // SAFETY: the list is as long as the receive says.
    let buffers = unsafe { entries_of(receive, queue.max_slices()) }.map(Checked::Entries);
    let posted = buffers.and_then(|all| {
        queue
            .batch()
            .push(all, receive.wr_id)
            .map_err(errno_of_post)
    });
    posted.err().unwrap_or(0)
}

/// # Safety
/// As for `ibv_post_recv`, on a context that has been taken.
pub(crate) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the QP is libmlx5's, the list is readable and `refused` writable. The queue is used
    // under its lock.
    unsafe {
        let Some(rq) = Qp::of(qp).and_then(|state| state.rq.as_ref()) else {
            return post_unattached(qp, first, refused);
        };
        if !usually((*qp).state == IBV_QPS_RTS) && !takes_receives(qp) && !first.is_null() {
            *refused = first;
            return libc::EINVAL;
        }
        rq.lock.take();
        let errno = post_list(rq.get(), first, refused);
        rq.lock.release();
        errno
    }
}

/// # Safety
/// As for `ibv_post_recv`, on a context that has been taken.
#[inline(never)]
unsafe extern "C" fn post_unattached(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the QP is libmlx5's, and either call gets the arguments of `ibv_post_recv`.
    unsafe {
        let stock = context::of((*qp).context).stock.post_recv;
        let by_libmlx5 = || call!(stock, qp, first, refused);
        match Qp::decided(qp) {
            Some(state) if state.rq.is_some() => post_recv(qp, first, refused),
            Some(state) => state.stock_receives.hold(by_libmlx5),
            None => by_libmlx5(),
        }
    }
}

/// # Safety
/// `sg_list` of the receive has `num_sge` entries.
#[inline(never)]
unsafe fn post_any_shared(queue: &mut SharedReceiveQueue<'_>, receive: &ibv_recv_wr) -> c_int {
    // SAFETY: the list is as long as the receive says.
    let buffers = unsafe { entries_of(receive, queue.max_slices()) }.map(Checked::AllEntries);
    let posted = buffers.and_then(|all| {
        queue
            .batch()
            .push(all, receive.wr_id)
            .map_err(errno_of_post)
    });
    posted.err().unwrap_or(0)
}

/// # Safety
/// `next` is a list that `ibv_post_srq_recv` may be given, and `refused` is writable.
#[cold]
#[inline(never)]
unsafe fn post_others_shared(
    queue: &mut SharedReceiveQueue<'_>,
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: each receive of the list is readable, with its entries.
    unsafe {
        while let Some(receive) = next.as_ref() {
            if let errno @ 1.. = post_any_shared(queue, receive) {
                *refused = next;
                return errno;
            }
            next = queue.post_usual(receive.next);
        }
    }
    0
}

/// # Safety
/// As for `ibv_post_srq_recv`, on a context that has been taken.
pub(crate) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the SRQ is libmlx5's, the list is readable and `refused` writable. The queue is used
    // under its lock.
    unsafe {
        let Some(state) = srq::state(srq) else {
            return post_srq_unattached(srq, first, refused);
        };
        let rq = &(*state).rq;
        rq.lock.take();
        let queue = &mut rq.get().queue;
        let errno = match queue.post_usual(first) {
            rest if rest.is_null() => 0,
            rest => post_others_shared(queue, rest, refused),
        };
        rq.get().tell_libmlx5();
        rq.lock.release();
        errno
    }
}

/// # Safety
/// As for `ibv_post_srq_recv`, on a context that has been taken.
#[inline(never)]
unsafe extern "C" fn post_srq_unattached(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the SRQ is libmlx5's, and either call gets the arguments of `ibv_post_srq_recv`.
    unsafe {
        let context = context::of((*srq).context);
        if let Some(decide) = context
            .first_use
            .srq
            .filter(|_| srq_padding(srq)[0].load(Acquire) == 0)
        {
            decide(srq);
        }
        match srq::state(srq) {
            Some(_) => post_srq_recv(srq, first, refused),
            None => call!(context.stock.post_srq_recv, srq, first, refused),
        }
    }
}
