//! The state of a QP's attached send queue, and the general way to add a request to it.

use core::ffi::c_int;
use std::sync::Arc;

use crate::arch::Segment;
use crate::ibv_compat::errors::errno_of_post;
use crate::ibv_compat::objects::doorbell::Register;
use crate::ibv_compat::objects::request::{self, Checked, OPCODES, list, with_head};
use crate::mlx5::wqe::{self, Control, flag};
use crate::queue::payload::Payload;
use crate::region::registration::RemoteKey;
use crate::untyped::verbs_queue::{Head, KeyChange, VerbsQueue};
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
                | bit(IBV_SEND_SIGNALED, flag::CQ_UPDATE)
                | bit(IBV_SEND_SOLICITED, flag::SOLICITED)
                | (u8::from(signal_all) * flag::CQ_UPDATE);
            let control = Control {
                fm_ce_se: flags,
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
            max_inline: limits.max_inline_data.min(wqe::inline_room(spare)) as usize,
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

/// The fast paths of one verbs opcode, inline or not. Both run under the QP's lock.
#[derive(Clone, Copy)]
pub(crate) struct FastPath {
    /// Finishes an `ibv_post_send` of one request.
    pub lone: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    /// Pushes requests while they are usual ones of its kind, and gives the next, or null.
    pub run: unsafe fn(&mut Sq, *mut ibv_send_wr) -> *mut ibv_send_wr,
}

/// What the calls since `wr_start` have left, beside the requests.
pub(crate) struct Draft {
    /// The first refusal. It makes `wr_complete` take everything back.
    pub errno: c_int,
    /// There is a refusal, or the register needs care: one test then finds both.
    pub needs_care: bool,
    /// A datagram has been begun and not ended. Its address may come before or after its data.
    pub lacks_data: bool,
}

impl Draft {
    pub fn new(register: &Register) -> Self {
        Self {
            errno: 0,
            needs_care: register.needs_care,
            lacks_data: false,
        }
    }
}

pub(crate) struct Sq {
    pub queue: VerbsQueue,
    pub rules: Rules,
    pub fast_paths: [FastPath; 16],
    pub draft: Draft,
    pub register: Arc<Register>,
}

impl Sq {
    #[inline(always)]
    pub fn ring(&self) {
        if self.register.needs_care {
            self.ring_with_care();
        } else {
            self.queue.ring(self.register.doorbell());
        }
    }

    #[inline(never)]
    fn ring_with_care(&self) {
        let (register, is_datagram) = (&*self.register, self.rules.transport == IBV_QPT_UD);
        register.lock.hold(|| match register.is_for_inline_only {
            true => (self.queue).ring_sparingly(register.doorbell(), is_datagram),
            false => self.queue.ring(register.doorbell()),
        });
    }

    #[inline(never)]
    pub fn push<const N: usize>(&mut self, id: u64, head: Head<N>, data: impl Payload) -> c_int {
        let pushed = self.queue.push(self.register.doorbell(), id, head, data);
        pushed.map_or_else(errno_of_post, |()| 0)
    }

    pub fn change_key(&mut self, id: u64, verbs_flags: u32, change: KeyChange<'_>) -> c_int {
        if self.rules.transport == IBV_QPT_UD {
            return libc::EINVAL;
        }
        let flags = Control::decode(self.rules.flags(verbs_flags).words()).fm_ce_se;
        let pushed = (self.queue).push_key_change(self.register.doorbell(), (id, flags), change);
        pushed.map_or_else(errno_of_post, |()| 0)
    }

    /// Pushes any request, or gives the error that libmlx5 would.
    ///
    /// # Safety
    /// The request is one that `ibv_post_send` may be given.
    #[inline(never)]
    pub unsafe fn push_any(&mut self, request: &ibv_send_wr) -> Result<(), c_int> {
        let (rules, id, verb) = (&self.rules, request.wr_id, request.opcode);
        OPCODES.get(verb as usize).ok_or(libc::EINVAL)?;
        let count = request.num_sge.max(0) as usize;
        if count > rules.max_entries || self.queue.is_full() {
            return Err(libc::ENOMEM);
        }
        let is_atomic = matches!(
            verb,
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD
        );
        if is_atomic && rules.transport == IBV_QPT_RC && !rules.atomics {
            return Err(libc::EOPNOTSUPP);
        }
        let (flags, connected) = (request.send_flags, rules.transport != IBV_QPT_UD);
        // SAFETY: the request has `num_sge` entries, and each opcode reads only its own operands.
        let errno = unsafe {
            match verb {
                IBV_WR_LOCAL_INV if connected => {
                    let key = RemoteKey(request.__bindgen_anon_1.invalidate_rkey);
                    self.change_key(id, flags, KeyChange::Invalidate(key))
                }
                IBV_WR_BIND_MW if connected => {
                    let bind = &request.__bindgen_anon_2.bind_mw;
                    let binding = request::binding(bind.mw, bind.rkey, &bind.bind_info)?;
                    self.change_key(id, flags, KeyChange::Bind(binding))
                }
                _ => {
                    let entries = list(request.sg_list, count);
                    let len = entries.iter().map(|entry| entry.length as usize).sum();
                    let data = match flags & IBV_SEND_INLINE != 0 && count != 0 {
                        true if len > rules.max_inline => Err(libc::ENOMEM),
                        true => Ok(Checked::InlineEntries(entries, len)),
                        false if is_atomic => Ok(Checked::Results(entries)),
                        false if verb == IBV_WR_TSO && len != 0 => Err(libc::EINVAL),
                        false => Checked::entries(entries),
                    }?;
                    with_head!(request, verb, rules.transport, rules.flags(flags), |head| {
                        self.push(id, head, data)
                    })
                }
            }
        };
        if errno == 0 { Ok(()) } else { Err(errno) }
    }
}
