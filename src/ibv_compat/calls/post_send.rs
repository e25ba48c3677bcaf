//! The fast paths of `ibv_post_send`: one for each operation on one entry, inline or not.

use core::ffi::c_int;

use crate::arch::{Segment, usually};
use crate::ibv_compat::objects::qp::Qp;
use crate::ibv_compat::objects::request::{self, Bytes, control, is_usual, list, remote};
use crate::ibv_compat::objects::sq::{Rules, Sq, post_list};
use crate::mlx5::wqe::{self, Data, opcode};
use crate::queue::payload::Payload;
use crate::queue::send::unchecked::{Head, Pointer, Pusher};
use crate::verbs::sys::*;

/// A *kind* is a verbs opcode below this, plus this bit if the data is inline.
const INLINE: u32 = IBV_SEND_INLINE;
/// Tells the functions for datagram QPs apart.
const DATAGRAM: u32 = 2 * INLINE;

#[inline(always)]
pub(crate) fn kind_of(request: &ibv_send_wr) -> Option<usize> {
    (request.opcode < INLINE).then_some((request.opcode | request.send_flags & INLINE) as usize)
}

/// The fast paths of one kind. Both run under the QP's lock.
#[derive(Clone, Copy)]
pub(crate) struct FastPath {
    /// Finishes an `ibv_post_send` of one request.
    pub lone: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    /// Pushes requests while they are usual ones of its kind, and gives the next, or null.
    pub run: unsafe fn(&mut Sq, *mut ibv_send_wr) -> *mut ibv_send_wr,
}

impl FastPath {
    const NONE: Self = Self {
        lone: post_list,
        run: |_, first| first,
    };

    const fn of<const KIND: u32>() -> Self {
        Self {
            lone: lone::<KIND>,
            run: run::<KIND>,
        }
    }

    /// The paths of each kind on a QP. A lone request rings with no thought for the register.
    pub fn table(rules: &Rules, register_needs_care: bool) -> [Self; 2 * INLINE as usize] {
        let mut table = [Self::NONE; 2 * INLINE as usize];
        macro_rules! offer {
            ($offered:expr, $mark:expr; $($kind:expr),*) => {
                if $offered && rules.max_entries != 0 {
                    $(table[$kind as usize] = Self::of::<{ $kind | $mark }>();)*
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
            table.iter_mut().for_each(|quick| quick.lone = post_list);
        }
        table
    }
}

/// Pushes a request of this kind, and says whether it was a usual one.
#[inline(always)]
unsafe fn push<const KIND: u32>(pusher: &mut Pusher, rules: &Rules, request: &ibv_send_wr) -> bool {
    if !usually(request.num_sge == 1) {
        return false;
    }
    // SAFETY: the caller vouches for the request.
    unsafe {
        let entry = &*request.sg_list;
        if KIND & INLINE != 0 {
            let (first, len) = (
                core::ptr::with_exposed_provenance(entry.addr as usize),
                entry.length as usize,
            );
            return usually(len.wrapping_sub(1) < rules.max_inline)
                && push_with::<KIND>(pusher, rules, request, Bytes(list(first, len)));
        }
        let is_atomic = KIND >= IBV_WR_ATOMIC_CMP_AND_SWP && KIND < INLINE;
        let len = if is_atomic { 8 } else { entry.length };
        usually(is_usual(entry.length))
            && push_with::<KIND>(
                pusher,
                rules,
                request,
                Pointer(Data {
                    len,
                    ..request::data(entry)
                }),
            )
    }
}

#[inline(always)]
unsafe fn push_with<const KIND: u32>(
    pusher: &mut Pusher,
    rules: &Rules,
    request: &ibv_send_wr,
    data: impl Payload,
) -> bool {
    // SAFETY: each opcode reads only its own operands.
    unsafe {
        let (id, value, operands) = (
            request.wr_id,
            &request.__bindgen_anon_1.imm_data,
            &request.wr,
        );
        let start = rules.flags(request.send_flags).or(match KIND % INLINE {
            IBV_WR_RDMA_WRITE => control(opcode::WRITE, 0),
            IBV_WR_RDMA_WRITE_WITH_IMM => control(opcode::WRITE_IMMEDIATE, *value),
            IBV_WR_SEND => control(opcode::SEND, 0),
            IBV_WR_SEND_WITH_IMM => control(opcode::SEND_IMMEDIATE, *value),
            IBV_WR_RDMA_READ => control(opcode::READ, 0),
            IBV_WR_ATOMIC_CMP_AND_SWP => control(opcode::COMPARE_SWAP, 0),
            _ => control(opcode::FETCH_ADD, 0),
        });
        match KIND % INLINE {
            _ if KIND & DATAGRAM != 0 => {
                let to = request::address(
                    operands.ud.ah,
                    operands.ud.remote_qpn,
                    operands.ud.remote_qkey,
                );
                pusher.push_if_usual(id, Head(start, to), data)
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => pusher.push_if_usual(id, Head(start, []), data),
            verb @ (IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD) => {
                let atomic = &operands.atomic;
                let values = Segment::new(match verb {
                    IBV_WR_ATOMIC_CMP_AND_SWP => wqe::atomic(atomic.swap, atomic.compare_add),
                    _ => wqe::atomic(atomic.compare_add, 0),
                });
                pusher.push_if_usual(
                    id,
                    Head(start, [remote(atomic.remote_addr, atomic.rkey), values]),
                    data,
                )
            }
            _ => pusher.push_if_usual(
                id,
                Head(
                    start,
                    [remote(operands.rdma.remote_addr, operands.rdma.rkey)],
                ),
                data,
            ),
        }
    }
}

unsafe extern "C" fn lone<const KIND: u32>(
    qp: *mut ibv_qp,
    request: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller vouches for the QP and the request, and holds the lock.
    unsafe {
        let side = Qp::sq_of(qp);
        let Sq {
            queue,
            rules,
            register,
            ..
        } = side.get();
        let posted = queue.post_lone(
            register.doorbell(),
            #[inline(always)]
            |pusher| push::<KIND>(pusher, rules, &*request),
        );
        if !posted {
            return post_list(qp, request, refused);
        }
        side.lock.release();
        0
    }
}

unsafe fn run<const KIND: u32>(sq: &mut Sq, mut next: *mut ibv_send_wr) -> *mut ibv_send_wr {
    let rules = &sq.rules;
    sq.queue.quickly(
        sq.register.doorbell(),
        #[inline(always)]
        // SAFETY: the caller vouches for the list, whose first request is of this kind.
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
