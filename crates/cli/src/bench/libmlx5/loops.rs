//! The timed loops of the libmlx5 paths. Each call goes through the function pointer that the
//! inline function of the same name in `verbs.h` uses.

use crate::bench::case::QUEUE_KEY;
use crate::bench::endpoint::{
    Delivery, each_batch, each_empty_poll, each_lap, each_poll, each_request,
};
use crate::stock::call;
use ringbell::verbs::sys::*;
use std::ffi::c_int;
use std::ptr::{from_ref, null_mut};

/// The error number of a refused call.
pub type Posted = Result<(), c_int>;

#[inline(always)]
fn posted(errno: c_int) -> Posted {
    if errno == 0 { Ok(()) } else { Err(errno) }
}

/// Defines a loop that posts lists which are already linked.
macro_rules! post_lists {
    ($name:ident, $queue:ty, $request:ty) => {
        /// # Safety
        /// The queue is live, and each `size` requests are a list that names live memory.
        #[inline(never)]
        pub unsafe fn $name(queue: *mut $queue, table: &[$request], size: usize) -> Posted {
            let mut refused = null_mut();
            each_batch(table, size, |list| {
                let first = from_ref(list).cast_mut().cast();
                // SAFETY: the queue is live, and the list names live memory and is only read.
                posted(unsafe { call!((*(*queue).context).ops.$name, queue, first, &mut refused) })
            })
        }
    };
}

post_lists!(post_send, ibv_qp, ibv_send_wr);
post_lists!(post_recv, ibv_qp, ibv_recv_wr);
post_lists!(post_srq_recv, ibv_srq, ibv_recv_wr);

/// The operands of one request, for the `ibv_wr_*` calls.
pub struct Request {
    pub id: u64,
    pub data: ibv_sge,
    pub remote: u64,
    pub remote_key: u32,
    pub remote_qp: u32,
    pub addend: u64,
    pub address_handle: *mut ibv_ah,
}

/// The calls that make up a request. Each kind has its own loop, as it would in a program.
pub mod kind {
    pub const WRITE: u8 = 0;
    pub const INLINE_WRITE: u8 = 1;
    pub const READ: u8 = 2;
    pub const FETCH_ADD: u8 = 3;
    pub const SEND: u8 = 4;
    /// It and those after it name a destination.
    pub const DATAGRAM: u8 = 5;
    pub const INLINE_DATAGRAM: u8 = 6;
    pub const SRD_WRITE: u8 = 7;
    pub const SRD_READ: u8 = 8;
}

/// # Safety
/// The QP is live, offers `KIND` and is in a batch. The request names live memory.
#[inline(always)]
unsafe fn build<const KIND: u8>(qp: *mut ibv_qp_ex, request: &Request) {
    let (key, remote) = (request.remote_key, request.remote);
    // SAFETY: the QP is live and in a batch, and was created with the calls that `KIND` makes.
    unsafe {
        (*qp).wr_id = request.id;
        (*qp).wr_flags = IBV_SEND_SIGNALED;
        match KIND {
            kind::WRITE | kind::INLINE_WRITE | kind::SRD_WRITE => {
                call!((*qp).wr_rdma_write, qp, key, remote)
            }
            kind::READ | kind::SRD_READ => call!((*qp).wr_rdma_read, qp, key, remote),
            kind::FETCH_ADD => call!((*qp).wr_atomic_fetch_add, qp, key, remote, request.addend),
            _ => call!((*qp).wr_send, qp),
        }
        if KIND >= kind::DATAGRAM {
            let (handle, number) = (request.address_handle, request.remote_qp);
            call!((*qp).wr_set_ud_addr, qp, handle, number, QUEUE_KEY);
        }
        let ibv_sge { addr, length, lkey } = request.data;
        match KIND {
            kind::INLINE_WRITE | kind::INLINE_DATAGRAM => {
                call!((*qp).wr_set_inline_data, qp, addr as _, length as usize)
            }
            _ => call!((*qp).wr_set_sge, qp, lkey, addr, length),
        }
    }
}

/// # Safety
/// The QP is live and offers `KIND`, and the requests name live memory.
#[inline(always)]
unsafe fn build_batch<const KIND: u8>(qp: *mut ibv_qp_ex, requests: &[Request]) -> Posted {
    // SAFETY: the QP is live and offers `KIND`, and the requests name live memory.
    unsafe {
        call!((*qp).wr_start, qp);
        for request in requests {
            build::<KIND>(qp, request);
        }
        posted(call!((*qp).wr_complete, qp))
    }
}

/// # Safety
/// The QP is live and offers `KIND`, and the requests name live memory.
#[inline(never)]
pub unsafe fn wr_lone<const KIND: u8>(qp: *mut ibv_qp_ex, table: &[Request]) -> Posted {
    // SAFETY: the QP is live and offers `KIND`, and the requests name live memory.
    each_request(table, |request| unsafe {
        build_batch::<KIND>(qp, std::slice::from_ref(request))
    })
}

/// # Safety
/// The QP is live and offers `KIND`, and the requests name live memory.
#[inline(never)]
pub unsafe fn wr_batches<const KIND: u8>(
    qp: *mut ibv_qp_ex,
    table: &[Request],
    size: usize,
) -> Posted {
    // SAFETY: the QP is live and offers `KIND`, and the requests name live memory.
    each_batch(table, size, |requests| unsafe {
        build_batch::<KIND>(qp, requests)
    })
}

/// # Safety
/// The QPs and requests are live, and the requests name live memory.
#[inline(never)]
pub unsafe fn post_in_turn(table: &[(*mut ibv_qp, *const ibv_send_wr)], laps: usize) -> Posted {
    let mut refused = null_mut();
    // SAFETY: the QPs are live, and the requests name live memory and are only read.
    each_lap(table, laps, |&(qp, request)| unsafe {
        posted(call!(
            (*(*qp).context).ops.post_send,
            qp,
            request.cast_mut(),
            &mut refused
        ))
    })
}

/// # Safety
/// The QPs are live and offer WRITE, and the requests name live memory.
#[inline(never)]
pub unsafe fn wr_in_turn(table: &[(*mut ibv_qp_ex, Request)], laps: usize) -> Posted {
    // SAFETY: the QPs are live and offer WRITE, and the requests name live memory.
    each_lap(table, laps, |(qp, request)| unsafe {
        build_batch::<{ kind::WRITE }>(*qp, std::slice::from_ref(request))
    })
}

/// Fills `out`, and says whether each poll gave a whole batch. Nothing reads the results here.
///
/// # Safety
/// The queue is live.
#[inline(never)]
pub unsafe fn poll_cq(cq: *mut ibv_cq, out: &mut [ibv_wc], size: usize) -> bool {
    let wanted = size as c_int;
    // SAFETY: the queue is live, and there is room for a batch.
    each_poll(out, size, |next| unsafe {
        call!((*(*cq).context).ops.poll_cq, cq, wanted, next) == wanted
    })
}

/// Fills `out`, and says whether each poll gave a whole batch of successes.
///
/// # Safety
/// The queue is live, and has no poll open. With `RECEIVES`, it reports lengths.
#[inline(never)]
pub unsafe fn poll_ex<const RECEIVES: bool, const LONE: bool>(
    cq: *mut ibv_cq_ex,
    out: &mut [Delivery],
    size: usize,
) -> bool {
    let size = if LONE { 1 } else { size };
    let mut attributes = ibv_poll_cq_attr::default();
    // SAFETY: the queue is live and reports what is read, and there is room for a batch.
    each_poll(out, size, |mut next| unsafe {
        if call!((*cq).start_poll, cq, &mut attributes) != 0 {
            return false;
        }
        let end = next.add(size);
        loop {
            if (*cq).status != IBV_WC_SUCCESS {
                break;
            }
            (*next).id = (*cq).wr_id;
            if RECEIVES {
                (*next).bytes = call!((*cq).read_byte_len, cq);
            }
            next = next.add(1);
            if next == end || call!((*cq).next_poll, cq) != 0 {
                break;
            }
        }
        call!((*cq).end_poll, cq);
        next == end
    })
}

/// Says whether every poll found nothing.
///
/// # Safety
/// The queue is live.
#[inline(never)]
pub unsafe fn poll_cq_empty(cq: *mut ibv_cq) -> bool {
    let mut completion = ibv_wc::default();
    // SAFETY: the queue is live, and there is room for one completion.
    each_empty_poll(|| unsafe { call!((*(*cq).context).ops.poll_cq, cq, 1, &mut completion) == 0 })
}

/// Says whether every poll found nothing. If not, the queue is left in the middle of a poll.
///
/// # Safety
/// The queue is live, and has no poll open.
#[inline(never)]
pub unsafe fn poll_ex_empty(cq: *mut ibv_cq_ex) -> bool {
    let mut attributes = ibv_poll_cq_attr::default();
    // SAFETY: the queue is live, and no poll is open.
    each_empty_poll(|| unsafe { call!((*cq).start_poll, cq, &mut attributes) == libc::ENOENT })
}
