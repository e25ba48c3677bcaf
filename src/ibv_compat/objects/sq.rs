//! `ibv_post_send` and `ibv_bind_mw`.

use core::ffi::c_int;
use std::sync::Arc;

use crate::RemoteKey;
use crate::arch::{Segment, usually};
use crate::ibv_compat::attach::transitions::takes_sends;
use crate::ibv_compat::calls::post_send::{FastPath, kind_of};
use crate::ibv_compat::calls::wr::Draft;
use crate::ibv_compat::objects::context::{self, call};
use crate::ibv_compat::objects::doorbell::Register;
use crate::ibv_compat::objects::qp::Qp;
use crate::ibv_compat::objects::request::{self, Checked, control, errno_of, list, remote};
use crate::mlx5::wqe::{self, Control, flag, opcode};
use crate::queue::payload::Payload;
use crate::queue::send::unchecked::{Head, UncheckedQueue};
use crate::verbs::sys::*;

/// What a QP's send queue allows, in the forms that a post needs.
pub(crate) struct Rules {
    /// The control segment's flags for each set of verbs flags.
    flags: [Segment; 8],
    /// Their second words, which hold all their bits.
    flag_words: [u64; 8],
    pub transport: ibv_qp_type,
    pub max_entries: usize,
    pub max_inline: usize,
    pub atomics: bool,
}

impl Rules {
    pub fn new(
        transport: ibv_qp_type,
        limits: &ibv_qp_cap,
        signal_all: bool,
        atomics: bool,
    ) -> Self {
        let flags_of = |verbs: usize| {
            let bit = |theirs, ours| if verbs as u32 & theirs != 0 { ours } else { 0 };
            let flags = bit(IBV_SEND_FENCE, flag::FENCE)
                | bit(IBV_SEND_SIGNALED, flag::SIGNAL)
                | bit(IBV_SEND_SOLICITED, flag::SOLICIT)
                | (u8::from(signal_all) * flag::SIGNAL);
            let control = Control {
                flags,
                ..Control::default()
            };
            Segment::new(control.encode())
        };
        // The size of a WQE has six bits, and up to four segments come before its data.
        let spare = wqe::MAX_SEGMENTS - if transport == IBV_QPT_UD { 4 } else { 3 };
        Self {
            flags: core::array::from_fn(flags_of),
            flag_words: core::array::from_fn(|verbs| flags_of(verbs).words()[1]),
            transport,
            max_entries: limits.max_send_sge.min(spare) as usize,
            max_inline: limits.max_inline_data.min(spare * 16 - 4) as usize,
            atomics: atomics && transport == IBV_QPT_RC,
        }
    }

    #[inline(always)]
    pub fn flags(&self, verbs: u32) -> Segment {
        self.flags[verbs as usize & 7]
    }

    #[inline(always)]
    pub fn flag_word(&self, verbs: u32) -> u64 {
        self.flag_words[verbs as usize & 7]
    }
}

pub(crate) struct Sq {
    pub queue: UncheckedQueue,
    pub rules: Rules,
    pub quick: [FastPath; 16],
    pub draft: Draft,
    pub register: Arc<Register>,
}

impl Sq {
    /// `STEPS` says that the requests came through `ibv_wr_*`.
    #[inline(always)]
    pub fn ring<const STEPS: bool>(&self) {
        if self.register.needs_care {
            self.ring_with_care::<STEPS>();
        } else {
            self.queue.ring::<STEPS>(self.register.doorbell());
        }
    }

    #[inline(never)]
    fn ring_with_care<const STEPS: bool>(&self) {
        let (register, is_datagram) = (&*self.register, self.rules.transport == IBV_QPT_UD);
        register.lock.hold(|| match register.is_for_inline_only {
            true => (self.queue).ring_sparingly::<STEPS>(register.doorbell(), is_datagram),
            false => self.queue.ring::<STEPS>(register.doorbell()),
        });
    }

    #[inline(never)]
    pub fn push<const N: usize>(&mut self, id: u64, head: Head<N>, data: impl Payload) -> c_int {
        let pushed = self.queue.push(self.register.doorbell(), id, head, data);
        pushed.map_or_else(errno_of, |()| 0)
    }

    pub fn change_key(
        &mut self,
        id: u64,
        verbs_flags: u32,
        change: Result<crate::Binding<'_>, RemoteKey>,
    ) -> c_int {
        if self.rules.transport == IBV_QPT_UD {
            return libc::EINVAL;
        }
        let flags = Control::decode(self.rules.flags(verbs_flags).words()).flags;
        let pushed = (self.queue).push_key_change(self.register.doorbell(), (id, flags), change);
        pushed.map_or_else(errno_of, |()| 0)
    }

    /// Pushes any request, or gives the error that libmlx5 would. Like libmlx5, it leaves a request
    /// that the transport does not have for the NIC to fail.
    ///
    /// # Safety
    /// The request is one that `ibv_post_send` may be given.
    #[inline(never)]
    unsafe fn push_any(&mut self, request: &ibv_send_wr) -> Result<(), c_int> {
        let (rules, id, verb) = (&self.rules, request.wr_id, request.opcode);
        let (reliable, connected) = (rules.transport == IBV_QPT_RC, rules.transport != IBV_QPT_UD);
        let &opcode = OPCODES.get(verb as usize).ok_or(libc::EINVAL)?;
        let count = request.num_sge.max(0) as usize;
        if count > rules.max_entries || self.queue.is_full() {
            return Err(libc::ENOMEM);
        }
        let is_atomic = matches!(opcode, opcode::COMPARE_SWAP | opcode::FETCH_ADD);
        if is_atomic && reliable && !rules.atomics {
            return Err(libc::EOPNOTSUPP);
        }
        // SAFETY: the caller vouches for the request, and each opcode reads only its own operands.
        let errno = unsafe {
            let entries = list(request.sg_list, count);
            let data = || {
                let len = entries.iter().map(|entry| entry.length as usize).sum();
                match request.send_flags & IBV_SEND_INLINE != 0 && count != 0 {
                    true if len > rules.max_inline => Err(libc::ENOMEM),
                    true => Ok(Checked::InlineEntries(entries, len)),
                    false if is_atomic => Ok(Checked::Results(entries)),
                    false if verb == IBV_WR_TSO && len != 0 => Err(libc::EINVAL),
                    false => Checked::entries(entries),
                }
            };
            let value = || request.__bindgen_anon_1.imm_data;
            let immediate = match verb {
                IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => value(),
                IBV_WR_SEND_WITH_INV => value().to_be(),
                _ => 0,
            };
            let start = control(opcode, immediate).or(rules.flags(request.send_flags));
            let (rdma, atomic, datagram) = (&request.wr.rdma, &request.wr.atomic, &request.wr.ud);
            let rdma = || Head(start, [remote(rdma.remote_addr, rdma.rkey)]);
            match verb {
                _ if !connected => {
                    let to =
                        request::address(datagram.ah, datagram.remote_qpn, datagram.remote_qkey);
                    self.push(id, Head(start, to), data()?)
                }
                IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => self.push(id, rdma(), data()?),
                IBV_WR_RDMA_READ if reliable => self.push(id, rdma(), data()?),
                _ if is_atomic && reliable => {
                    let values = Segment::new(match verb {
                        IBV_WR_ATOMIC_FETCH_AND_ADD => wqe::atomic(atomic.compare_add, 0),
                        _ => wqe::atomic(atomic.swap, atomic.compare_add),
                    });
                    let to = remote(atomic.remote_addr, atomic.rkey);
                    self.push(id, Head(start, [to, values]), data()?)
                }
                IBV_WR_LOCAL_INV => {
                    self.change_key(id, request.send_flags, Err(RemoteKey(value())))
                }
                IBV_WR_BIND_MW => {
                    let bind = &request.__bindgen_anon_2.bind_mw;
                    let binding = request::binding(bind.mw, bind.rkey, &bind.bind_info)?;
                    self.change_key(id, request.send_flags, Ok(binding))
                }
                _ => self.push(id, Head(start, []), data()?),
            }
        };
        if errno == 0 { Ok(()) } else { Err(errno) }
    }
}

/// The WQE opcode of each verbs opcode that libmlx5 knows.
const OPCODES: [u8; IBV_WR_DRIVER1 as usize + 1] = {
    let mut table = [opcode::UMR; _];
    table[IBV_WR_RDMA_WRITE as usize] = opcode::WRITE;
    table[IBV_WR_RDMA_WRITE_WITH_IMM as usize] = opcode::WRITE_IMMEDIATE;
    table[IBV_WR_SEND as usize] = opcode::SEND;
    table[IBV_WR_SEND_WITH_IMM as usize] = opcode::SEND_IMMEDIATE;
    table[IBV_WR_SEND_WITH_INV as usize] = opcode::SEND_INVALIDATE;
    table[IBV_WR_RDMA_READ as usize] = opcode::READ;
    table[IBV_WR_ATOMIC_CMP_AND_SWP as usize] = opcode::COMPARE_SWAP;
    table[IBV_WR_ATOMIC_FETCH_AND_ADD as usize] = opcode::FETCH_ADD;
    table[IBV_WR_TSO as usize] = opcode::TSO;
    table
};

pub(crate) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller vouches for the QP and the list. The sq is used under its lock.
    unsafe {
        let Some(side) = Qp::of(qp).and_then(|state| state.send.as_ref()) else {
            return post_unattached(qp, first, refused);
        };
        if !(usually((*qp).state == IBV_QPS_RTS) && usually(side.lock.try_take())) {
            return post_after_waiting(qp, first, refused);
        }
        if let Some(request) = first.as_ref()
            && request.next.is_null()
            && let Some(kind) = kind_of(request)
        {
            return (side.get().quick[kind].lone)(qp, first, refused);
        }
        post_list(qp, first, refused)
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn post_after_waiting(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as for `post_send`.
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

/// Posts any list, under the lock, and finishes.
#[inline(never)]
pub(crate) unsafe extern "C" fn post_list(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: as for `post_send`.
    unsafe {
        let side = Qp::sq_of(qp);
        let (sq, mut errno) = (side.get(), 0);
        while let Some(request) = next.as_ref() {
            let quick = kind_of(request).filter(|_| request.num_sge == 1);
            let rest = quick.map_or(next, |kind| (sq.quick[kind].run)(sq, next));
            if rest != next {
                next = rest;
            } else if quick.is_some() && sq.queue.top_up() {
                continue;
            } else if let Err(refusal) = sq.push_any(request) {
                (*refused, errno) = (next, refusal);
                break;
            } else {
                next = request.next;
            }
        }
        sq.ring::<false>();
        side.lock.release();
        errno
    }
}

#[inline(never)]
unsafe extern "C" fn post_unattached(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    refused: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe {
        match Qp::decided(qp).is_some_and(|state| state.send.is_some()) {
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

pub(crate) unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    window: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the caller vouches for all three.
    unsafe {
        if Qp::decided(qp).is_none_or(|state| state.send.is_none()) {
            return call!(context::of((*qp).context).stock.bind_mw, qp, window, bind);
        }
        if (*bind).bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0 {
            return libc::EINVAL;
        }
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
