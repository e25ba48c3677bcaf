//! `ibv_post_send` and `ibv_post_recv`.

use core::ffi::c_int;

use crate::arch;
use crate::efa::wqe::{self, Buffer, OpType, Wqe};
use crate::ibv_compat::efa::libefa::number_of;
use crate::ibv_compat::efa::queues::{Qp, SendQueue, count, stock};
use crate::verbs::sys::*;

#[inline(always)]
pub(super) fn buffer(entry: &ibv_sge) -> Buffer {
    Buffer {
        length: entry.length,
        key: entry.lkey,
        address: entry.addr,
    }
}

/// A list of verbs, whose pointer may be null if it is empty.
///
/// # Safety
/// It has `len` entries, and outlives the result.
#[inline(always)]
pub(super) unsafe fn list<'l, T>(first: *const T, len: usize) -> &'l [T] {
    match len {
        0 => &[],
        // SAFETY: it has that many.
        _ => unsafe { core::slice::from_raw_parts(first, len) },
    }
}

/// Copies pieces end to end, and returns their length, unless that is above `room`.
///
/// # Safety
/// Each piece is readable, and `to` has `room` bytes.
#[inline(always)]
pub(super) unsafe fn gather(
    pieces: impl Iterator<Item = (*const u8, usize)> + Clone,
    to: *mut u8,
    room: usize,
) -> Result<usize, c_int> {
    let left = pieces
        .clone()
        .try_fold(room, |left, piece| left.checked_sub(piece.1));
    left.ok_or(libc::EINVAL)?;
    Ok(pieces.fold(0, |length, (from, len)| {
        // SAFETY: all fit, and a WQE that is being built is no program's memory.
        unsafe { arch::copy_shared(from, to.add(length), len) };
        length + len
    }))
}

/// Checks a request as `efa_post_send_validate_wr` does, and stores it.
///
/// # Safety
/// The queue is open, and the request is valid for `ibv_post_send`.
#[inline(always)]
unsafe fn push(
    queue: &SendQueue,
    state: ibv_qp_state,
    nth: u32,
    request: &ibv_send_wr,
) -> Result<(), c_int> {
    queue.admit(state, request.send_flags, nth)?;
    // SAFETY: the unions hold what an SRD or UD request has, and the entries are readable.
    unsafe {
        let immediate = match request.opcode {
            IBV_WR_SEND => None,
            IBV_WR_SEND_WITH_IMM => Some(u32::from_be(request.__bindgen_anon_1.imm_data)),
            _ => return Err(libc::EINVAL),
        };
        let (to, len) = (&request.wr.ud, request.num_sge as usize);
        let begin = || {
            let addressing =
                wqe::addressing(number_of(to.ah), to.remote_qpn as u16, to.remote_qkey);
            let mut wqe = Wqe::new(OpType::Send, &addressing, immediate);
            wqe.0[0] |= queue.identify(nth, request.wr_id);
            wqe
        };
        let halves = |wqe: Wqe| core::mem::transmute::<[u64; 16], [[u64; 8]; 2]>(wqe.0);
        if request.send_flags & IBV_SEND_INLINE != 0 {
            let mut data = [0u64; wqe::WIDE_INLINE as usize / 8];
            let entries = list(
                request.sg_list,
                usize::try_from(request.num_sge).map_err(|_| libc::EINVAL)?,
            );
            let pieces =
                (entries.iter()).map(|entry| (entry.addr as *const u8, entry.length as usize));
            let length = gather(pieces, data.as_mut_ptr().cast(), queue.max_inline)?;
            let mut wqe = begin();
            wqe.0[0] |= wqe::control::INLINE_MSG | (length as u64) << wqe::control::LENGTH_AT;
            wqe.0[4..14].copy_from_slice(&data);
            queue.store(nth, halves(wqe)[0], || halves(wqe)[1]);
        } else if len <= queue.max_buffers {
            let mut wqe = begin();
            if len > 0 {
                wqe.set_buffer(OpType::Send, buffer(&*request.sg_list));
            }
            if len > 1 {
                wqe.set_second_buffer(buffer(&*request.sg_list.add(1)));
            }
            queue.store(nth, halves(wqe)[0], || [0; 8]);
        } else {
            return Err(libc::EINVAL);
        }
    }
    Ok(())
}

/// # Safety
/// As for `ibv_post_send`, on a context that has been taken.
pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the QP is live, and the list is valid.
    unsafe {
        let Some(Qp { sends: queue, .. }) = Qp::of(qp) else {
            return stock!(post_send(qp, next, refused));
        };
        queue.open();
        let (mut nth, mut errno) = (queue.rung.get(), 0);
        while let Some(request) = next.as_ref() {
            if let Err(refusal) = push(queue, (*qp).state, nth, request) {
                (*refused, errno) = (next, refusal);
                break;
            }
            (nth, next) = (nth.wrapping_add(1), request.next);
        }
        queue.close(nth);
        errno
    }
}

/// A receive with no entries takes room and never completes, as in libefa.
///
/// # Safety
/// As for `ibv_post_recv`, on a context that has been taken.
pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the QP is live, and the list is valid. A masked index lies in the ring, which has room
    // for the most entries of each receive that has an id.
    unsafe {
        let Some(Qp {
            receives: queue, ..
        }) = Qp::of(qp)
        else {
            return stock!(post_recv(qp, next, refused));
        };
        queue.lock.take();
        let (mut nth, mut descriptors, mut errno) =
            (queue.requests.get(), queue.descriptors.get(), 0);
        while let Some(request) = next.as_ref() {
            let len = request.num_sge as usize;
            if matches!((*qp).state, IBV_QPS_RESET | IBV_QPS_ERR) || len > queue.max_buffers {
                (*refused, errno) = (next, libc::EINVAL);
                break;
            }
            if !queue.ids.has_room_for(nth) {
                (*refused, errno) = (next, libc::ENOMEM);
                break;
            }
            let id = queue.ids.take(nth, request.wr_id);
            let mut write = |at: usize, id| {
                let descriptor = buffer(&*request.sg_list.add(at)).descriptor(id, at + 1 == len);
                queue
                    .ring
                    .add((descriptors & queue.mask) as usize)
                    .write(descriptor);
                descriptors = descriptors.wrapping_add(1);
            };
            if arch::usually(len == 1) {
                write(0, Some(id));
            } else {
                (0..len).for_each(|at| write(at, (at == 0).then_some(id)));
            }
            (nth, next) = (nth.wrapping_add(1), request.next);
        }
        count(&queue.total, nth.wrapping_sub(queue.requests.replace(nth)));
        if queue.descriptors.replace(descriptors) != descriptors {
            arch::publish(queue.doorbell, descriptors & 0xffff);
        }
        queue.lock.release();
        errno
    }
}
