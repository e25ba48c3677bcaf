//! `ibv_post_send` and `ibv_bind_mw`. Each operation on one entry, inline or not, has a fast path.

use core::ffi::c_int;

use crate::arch::usually;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::qp::Qp;
use crate::ibv_compat::objects::qp_state::takes_sends;
use crate::ibv_compat::objects::request::{self, Bytes, OPCODES, SizedBytes, is_usual, with_head};
use crate::ibv_compat::objects::sq::{FastPath, Rules, Sq};
use crate::ibv_compat::stock::call;
use crate::mlx5::wqe;
use crate::queue::payload::Payload;
use crate::untyped::verbs_queue::{Head, Pusher};
use crate::verbs::sys::*;

/// A *kind* is a verbs opcode below this, plus this bit if the data is inline.
const INLINE: u32 = IBV_SEND_INLINE;
/// Tells the functions for datagram QPs apart.
const DATAGRAM: u32 = 2 * INLINE;

#[inline(always)]
fn kind_of(request: &ibv_send_wr) -> Option<usize> {
    (request.opcode < INLINE).then_some((request.opcode | request.send_flags & INLINE) as usize)
}

/// # Safety
/// As for `ibv_post_send`, on a context that has been taken.
pub(crate) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the QP is libmlx5's, and `first` is null or a request. The queue is used under its
    // lock.
    unsafe {
        let Some(wq) = Qp::of(qp).and_then(|state| state.sq.as_ref()) else {
            return post_unattached(qp, first, refused);
        };
        if !(usually((*qp).state == IBV_QPS_RTS) && usually(wq.lock.try_take())) {
            return post_after_waiting(qp, first, refused);
        }
        if let Some(request) = first.as_ref()
            && request.next.is_null()
            && let Some(kind) = kind_of(request)
        {
            return (wq.get().fast_paths[kind].lone)(qp, first, refused);
        }
        post_list(qp, first, refused)
    }
}

/// # Safety
/// As for `ibv_post_send`, on a QP whose send queue is attached.
#[cold]
#[inline(never)]
unsafe extern "C" fn post_after_waiting(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: `first` is null or a request, `refused` is writable, and the lock is taken before the
    // post.
    unsafe {
        if !takes_sends(qp) && !first.is_null() {
            *refused = first;
            // libmlx5 allows no entries yet, and answers as it does to too many.
            let is_known = ((*first).opcode as usize) < OPCODES.len();
            return if is_known { libc::ENOMEM } else { libc::EINVAL };
        }
        Qp::sq_of(qp).lock.take();
        post_list(qp, first, refused)
    }
}

/// Posts any list, and releases the lock.
///
/// # Safety
/// As for `ibv_post_send`. The QP's send queue is attached, and the caller holds its lock.
#[inline(never)]
unsafe extern "C" fn post_list(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the lock is held, and each request of the list is readable.
    unsafe {
        let wq = Qp::sq_of(qp);
        let (sq, mut errno) = (wq.get(), 0);
        while let Some(request) = next.as_ref() {
            let fast = kind_of(request).filter(|_| request.num_sge == 1);
            let rest = fast.map_or(next, |kind| (sq.fast_paths[kind].run)(sq, next));
            if rest != next {
                next = rest;
            } else if fast.is_some() && sq.queue.top_up() {
                continue;
            } else if let Err(refusal) = sq.push_any(request) {
                (*refused, errno) = (next, refusal);
                break;
            } else {
                next = request.next;
            }
        }
        sq.ring();
        wq.lock.release();
        errno
    }
}

/// # Safety
/// As for `ibv_post_send`, on a context that has been taken.
#[inline(never)]
unsafe extern "C" fn post_unattached(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the QP is libmlx5's, and either call gets the arguments of `ibv_post_send`.
    unsafe {
        match Qp::decided(qp).is_some_and(|state| state.sq.is_some()) {
            true => post_send(qp, first, refused),
            false => call!(
                context::of((*qp).context).stock.post_send,
                qp,
                first,
                refused
            ),
        }
    }
}

/// # Safety
/// As for `ibv_bind_mw`, on a context that has been taken.
pub(crate) unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    window: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the QP, the window and the request are live, as `ibv_bind_mw` requires.
    unsafe {
        if Qp::decided(qp).is_none_or(|state| state.sq.is_none()) {
            return call!(context::of((*qp).context).stock.bind_mw, qp, window, bind);
        }
        if (*bind).bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0 {
            return libc::EINVAL;
        }
        // `ibv_inc_rkey`.
        let key = (*window).rkey & !0xff | (*window).rkey.wrapping_add(1) & 0xff;
        let mut request = ibv_send_wr {
            wr_id: (*bind).wr_id,
            opcode: IBV_WR_BIND_MW,
            send_flags: (*bind).send_flags,
            ..Default::default()
        };
        let operands = &mut request.__bindgen_anon_2.bind_mw;
        (operands.mw, operands.rkey, operands.bind_info) = (window, key, (*bind).bind_info);
        let errno = post_send(qp, &mut request, &mut core::ptr::null_mut());
        if errno == 0 {
            (*window).rkey = key;
        }
        errno
    }
}

/// The paths of each kind on a QP. A lone request rings with no thought for the register.
pub(crate) fn fast_paths(
    rules: &Rules,
    register_needs_care: bool,
) -> [FastPath; 2 * INLINE as usize] {
    fn of<const KIND: u32>() -> FastPath {
        FastPath {
            lone: if KIND & INLINE == 0 {
                lone::<KIND>
            } else {
                lone_inline::<KIND>
            },
            run: run::<KIND>,
        }
    }
    let none = FastPath {
        lone: post_list,
        run: |_, first| first,
    };
    let mut table = [none; 2 * INLINE as usize];
    macro_rules! offer {
        ($offered:expr, $mark:expr; $($kind:expr),*) => {
            if $offered && rules.max_entries != 0 {
                $(table[$kind as usize] = of::<{ $kind | $mark }>();)*
            }
        };
    }
    const SEND: u32 = IBV_WR_SEND;
    const SEND_IMMEDIATE: u32 = IBV_WR_SEND_WITH_IMM;
    const WRITE: u32 = IBV_WR_RDMA_WRITE;
    const WRITE_IMMEDIATE: u32 = IBV_WR_RDMA_WRITE_WITH_IMM;
    let datagram = rules.transport == IBV_QPT_UD;
    offer!(datagram, DATAGRAM; SEND, SEND_IMMEDIATE, SEND | INLINE, SEND_IMMEDIATE | INLINE);
    offer!(!datagram, 0; SEND, SEND_IMMEDIATE, SEND | INLINE, SEND_IMMEDIATE | INLINE);
    offer!(!datagram, 0; WRITE, WRITE_IMMEDIATE, WRITE | INLINE, WRITE_IMMEDIATE | INLINE);
    offer!(rules.transport == IBV_QPT_RC, 0; IBV_WR_RDMA_READ);
    offer!(rules.atomics, 0; IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD);
    if register_needs_care {
        table.iter_mut().for_each(|fast| fast.lone = post_list);
    }
    table
}

/// Pushes a request of this kind, and says whether it was a usual one.
///
/// # Safety
/// The request is one of this kind that `ibv_post_send` may be given.
#[inline(always)]
unsafe fn push<const KIND: u32>(pusher: &mut Pusher, rules: &Rules, request: &ibv_send_wr) -> bool {
    if !usually(request.num_sge == 1) {
        return false;
    }
    // SAFETY: the request has one entry, whose bytes are readable if they go inline.
    unsafe {
        let entry = &*request.sg_list;
        if KIND & INLINE != 0 {
            let (first, len) = (
                core::ptr::with_exposed_provenance(entry.addr as usize),
                entry.length as usize,
            );
            return usually(len.wrapping_sub(1) < rules.max_inline)
                && push_with::<KIND>(
                    pusher,
                    rules,
                    request,
                    Bytes(core::slice::from_raw_parts(first, len)),
                );
        }
        let is_atomic = KIND >= IBV_WR_ATOMIC_CMP_AND_SWP && KIND < INLINE;
        let pointer = match is_atomic {
            true => request::pointer(&ibv_sge {
                length: 8,
                ..*entry
            }),
            false => request::pointer(entry),
        };
        usually(is_usual(entry.length)) && push_with::<KIND>(pusher, rules, request, pointer)
    }
}

/// # Safety
/// The request is one of this kind that `ibv_post_send` may be given.
#[inline(always)]
unsafe fn push_with<const KIND: u32>(
    pusher: &mut Pusher,
    rules: &Rules,
    request: &ibv_send_wr,
    data: impl Payload,
) -> bool {
    // UC has fast paths only for the opcodes that it shares with RC.
    let transport = if KIND & DATAGRAM != 0 {
        IBV_QPT_UD
    } else {
        IBV_QPT_RC
    };
    let (id, flags) = (request.wr_id, rules.flags(request.send_flags));
    // SAFETY: each opcode reads only its own operands.
    unsafe {
        with_head!(request, KIND % INLINE, transport, flags, |head| pusher
            .push_if_usual(id, head, data))
    }
}

/// # Safety
/// As for [`post_list`], and the list is one request of this kind.
#[inline(never)]
unsafe extern "C" fn lone<const KIND: u32>(
    qp: *mut ibv_qp,
    request: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the send queue is attached, its lock is held, and the request is of this kind.
    unsafe {
        finish_lone(
            (qp, request, refused),
            KIND & INLINE == 0,
            #[inline(always)]
            |pusher, rules| push::<KIND>(pusher, rules, &*request),
        )
    }
}

/// Picks a function for the number of inline segments, which then needs no loop and few registers.
///
/// # Safety
/// As for [`lone`].
unsafe extern "C" fn lone_inline<const KIND: u32>(
    qp: *mut ibv_qp,
    request: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the QP and the request are live, and the lock is held. Each arm has its own lengths.
    unsafe {
        if !usually((*request).num_sge == 1) {
            return post_list(qp, request, refused);
        }
        let len = (*(*request).sg_list).length;
        if !usually((len as usize).wrapping_sub(1) < Qp::sq_of(qp).get().rules.max_inline) {
            return post_list(qp, request, refused);
        }
        if len <= wqe::inline_room(1) {
            return lone_sized::<KIND, 1>(qp, request, refused);
        }
        match wqe::some_inline_segments(len) {
            2 => lone_sized::<KIND, 2>(qp, request, refused),
            3 => lone_sized::<KIND, 3>(qp, request, refused),
            4 => lone_sized::<KIND, 4>(qp, request, refused),
            5 => lone_sized::<KIND, 5>(qp, request, refused),
            _ => lone::<KIND>(qp, request, refused),
        }
    }
}

/// # Safety
/// As for [`lone`]. Its one entry is within the queue's limit, and takes that many inline segments.
#[inline(never)]
unsafe extern "C" fn lone_sized<const KIND: u32, const SEGMENTS: u32>(
    qp: *mut ibv_qp,
    request: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the QP and the request are live, the lock is held, and inline bytes are readable.
    unsafe {
        finish_lone(
            (qp, request, refused),
            true,
            #[inline(always)]
            |pusher, rules| {
                let entry = &*(*request).sg_list;
                let first = core::ptr::with_exposed_provenance(entry.addr as usize);
                let bytes = core::slice::from_raw_parts(first, entry.length as usize);
                push_with::<KIND>(pusher, rules, &*request, SizedBytes::<SEGMENTS>::new(bytes))
            },
        )
    }
}

/// Rings and unlocks if `push` takes the request, and otherwise posts it as any list.
///
/// # Safety
/// As for [`post_list`], and the list is one request.
#[inline(always)]
unsafe fn finish_lone(
    (qp, request, refused): (*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr),
    is_sized: bool,
    push: impl FnOnce(&mut Pusher, &Rules) -> bool,
) -> c_int {
    // SAFETY: the QP's send queue is attached, and its lock is held.
    unsafe {
        let wq = Qp::sq_of(qp);
        let Sq {
            queue,
            rules,
            register,
            ..
        } = wq.get();
        let posted = queue.post_lone(
            register.doorbell(),
            is_sized,
            #[inline(always)]
            |pusher| push(pusher, rules),
        );
        if !posted {
            return post_list(qp, request, refused);
        }
        wq.lock.release();
        0
    }
}

/// # Safety
/// `next` is a list that `ibv_post_send` may be given, and starts with a request of this kind.
unsafe fn run<const KIND: u32>(sq: &mut Sq, mut next: *mut ibv_send_wr) -> *mut ibv_send_wr {
    let rules = &sq.rules;
    sq.queue.quickly(
        sq.register.doorbell(),
        #[inline(always)]
        // SAFETY: each request of the list is readable, and is pushed only if it is of this kind.
        |pusher| unsafe {
            while push::<KIND>(pusher, rules, &*next) {
                next = (*next).next;
                if next.is_null()
                    || (*next).opcode != KIND % INLINE
                    || (*next).send_flags & INLINE != KIND & INLINE
                {
                    break;
                }
            }
            next
        },
    )
}
