//! The `ibv_wr_*` calls. An operation's call drafts a request, and the call that gives its data
//! pushes it.

use core::ffi::{c_int, c_void};
use core::sync::atomic::Ordering::Release;

use super::qp::Qp;
use super::request::{self, Bytes, Checked, control, is_usual, list, remote};
use super::send::Sender;
use crate::RemoteKey;
use crate::arch::{Segment, usually};
use crate::mlx5::wqe::{self, Data, opcode};
use crate::queue::payload::Payload;
use crate::queue::send::unchecked::{Head, Pointer};
use crate::verbs::sys::*;

/// A request that lacks its data.
pub(super) struct Draft {
    control: Segment,
    operands: [Segment; 3],
    id: u64,
    /// How many operands it has, or `PUSHED_DATAGRAM`.
    shape: u32,
    /// The shape of a SEND.
    message: u32,
    /// The first refusal since `wr_start`. It makes `wr_complete` take everything back.
    errno: c_int,
}

const DATAGRAM: u32 = 3;
/// Its address may still come.
const PUSHED_DATAGRAM: u32 = 4;

impl Draft {
    pub fn new(transport: ibv_qp_type) -> Self {
        let nothing = Segment::new([0, 0]);
        Self {
            control: nothing,
            operands: [nothing; 3],
            id: 0,
            shape: 0,
            message: if transport == IBV_QPT_UD { DATAGRAM } else { 0 },
            errno: 0,
        }
    }
}

/// Each call here is made between `wr_start` and its end, so the lock is held.
#[inline(always)]
unsafe fn sender<'q>(qp: *mut ibv_qp_ex) -> &'q mut Sender {
    // SAFETY: only a QP with an attached send queue has these calls.
    unsafe { Qp::sender_of(qp.cast()).get() }
}

impl Sender {
    fn note(&mut self, errno: c_int) {
        if self.draft.errno == 0 {
            self.draft.errno = errno;
        }
    }

    /// Pushes the draft by the fast path, and says whether it was a usual one of `N` operands.
    #[inline(always)]
    fn push_draft_if_usual<const N: usize>(&mut self, data: impl Payload) -> bool {
        let draft = &mut self.draft;
        let pushed = draft.shape == N as u32
            && self.queue.quickly(
                self.register.doorbell(),
                #[inline(always)]
                |pusher| {
                    let operands = core::array::from_fn(|at| draft.operands[at]);
                    pusher.push_if_usual(draft.id, Head::<N>(draft.control, operands), data)
                },
            );
        if N as u32 == DATAGRAM && pushed {
            draft.shape = PUSHED_DATAGRAM;
        }
        pushed
    }

    #[inline(never)]
    fn push_draft(&mut self, data: Result<Checked<'_>, c_int>) {
        let Draft { control, id, .. } = self.draft;
        let [first, second, _] = self.draft.operands;
        let errno = match (data, self.draft.shape) {
            (Err(errno), _) => errno,
            (Ok(data), 0) => self.push(id, Head(control, []), data),
            (Ok(data), 1) => self.push(id, Head(control, [first]), data),
            (Ok(data), 2) => self.push(id, Head(control, [first, second]), data),
            (Ok(data), _) => {
                self.draft.shape = PUSHED_DATAGRAM;
                self.push(id, Head(control, self.draft.operands), data)
            }
        };
        self.note(errno);
    }
}

#[inline(always)]
unsafe fn draft<const N: usize>(qp: *mut ibv_qp_ex, control: Segment, operands: [Segment; N]) {
    // SAFETY: passed on to the caller.
    let (sender, id, flags) = unsafe { (sender(qp), (*qp).wr_id, (*qp).wr_flags) };
    let draft = &mut sender.draft;
    (draft.id, draft.control) = (id, control.or(sender.rules.flags(flags)));
    draft.operands[..N].copy_from_slice(&operands);
    draft.shape = if N == 0 { draft.message } else { N as u32 };
}

#[inline(always)]
unsafe fn draft_atomic(qp: *mut ibv_qp_ex, opcode: u8, target: Segment, operands: [u64; 2]) {
    // SAFETY: passed on to the caller.
    unsafe {
        if !sender(qp).rules.atomics {
            sender(qp).note(libc::EOPNOTSUPP);
        }
        draft(qp, control(opcode, 0), [target, Segment::new(operands)]);
    }
}

unsafe fn change_key(qp: *mut ibv_qp_ex, change: Result<crate::Binding<'_>, RemoteKey>) {
    // SAFETY: passed on to the caller.
    let (sender, id, flags) = unsafe { (sender(qp), (*qp).wr_id, (*qp).wr_flags) };
    let errno = sender.change_key(id, flags, change);
    sender.note(errno);
}

/// Defines the calls, and `replace_calls` to put them in place of those that a QP has.
macro_rules! calls {
    ($(fn $name:ident($qp:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? $body:block)*) => {
        $(unsafe extern "C" fn $name($qp: *mut ibv_qp_ex $(, $argument: $type)*) $(-> $result)? {
            // SAFETY: the caller keeps the rules of the verbs call, which include holding the lock.
            unsafe { $body }
        })*

        unsafe fn replace_calls(qp: *mut ibv_qp_ex) {
            // SAFETY: the caller gives a live QP.
            unsafe { $((*qp).$name = (*qp).$name.and(Some($name));)* }
        }
    };
}

calls! {
    fn wr_send(qp) {
        draft(qp, control(opcode::SEND, 0), [])
    }
    fn wr_send_imm(qp, value: u32) {
        draft(qp, control(opcode::SEND_IMMEDIATE, value), [])
    }
    fn wr_send_inv(qp, key: u32) {
        draft(qp, control(opcode::SEND_INVALIDATE, key.to_be()), [])
    }
    fn wr_rdma_write(qp, key: u32, address: u64) {
        draft(qp, control(opcode::WRITE, 0), [remote(address, key)])
    }
    fn wr_rdma_write_imm(qp, key: u32, address: u64, value: u32) {
        draft(qp, control(opcode::WRITE_IMMEDIATE, value), [remote(address, key)])
    }
    fn wr_rdma_read(qp, key: u32, address: u64) {
        draft(qp, control(opcode::READ, 0), [remote(address, key)])
    }
    fn wr_atomic_cmp_swp(qp, key: u32, address: u64, compare: u64, swap: u64) {
        draft_atomic(qp, opcode::COMPARE_SWAP, remote(address, key), wqe::atomic(swap, compare))
    }
    fn wr_atomic_fetch_add(qp, key: u32, address: u64, addend: u64) {
        draft_atomic(qp, opcode::FETCH_ADD, remote(address, key), wqe::atomic(addend, 0))
    }
    fn wr_local_inv(qp, key: u32) {
        change_key(qp, Err(RemoteKey(key)))
    }
    fn wr_bind_mw(qp, window: *mut ibv_mw, key: u32, info: *const ibv_mw_bind_info) {
        match request::binding(window, key, &*info) {
            // libmlx5 binds only this type here.
            Ok(binding) => change_key(qp, Ok(crate::Binding { kind: crate::WindowType::Two, ..binding })),
            Err(errno) => sender(qp).note(errno),
        }
    }
    fn wr_set_ud_addr(qp, handle: *mut ibv_ah, qp_number: u32, key: u32) {
        let sender = sender(qp);
        sender.draft.operands = request::address(handle, qp_number, key);
        if sender.draft.shape == PUSHED_DATAGRAM {
            sender.queue.readdress(sender.draft.operands);
        }
    }
    fn wr_set_sge(qp, key: u32, address: u64, len: u32) {
        if !(usually(is_usual(len)) && sender(qp).push_draft_if_usual::<1>(Pointer(Data { len, key, address }))) {
            set_entry::<0>(qp, key, address, len);
        }
    }
    fn wr_set_sge_list(qp, count: usize, first: *const ibv_sge) {
        match list(first, count) {
            _ if count > sender(qp).rules.max_entries => sender(qp).note(libc::ENOMEM),
            [only] => wr_set_sge(qp, only.lkey, only.addr, only.length),
            entries => sender(qp).push_draft(Checked::entries(entries)),
        }
    }
    fn wr_set_inline_data(qp, first: *mut c_void, len: usize) {
        set_inline::<1>(qp, first, len);
    }
    fn wr_set_inline_data_list(qp, count: usize, first: *const ibv_data_buf) {
        let (sender, buffers) = (sender(qp), list(first, count));
        let len = buffers.iter().fold(0, |sum, buffer| buffer.length.saturating_add(sum));
        let fits = len <= sender.rules.max_inline;
        sender.push_draft(fits.then_some(Checked::InlineBuffers(buffers, len)).ok_or(libc::ENOMEM));
    }
    fn wr_complete(qp) -> c_int {
        let side = Qp::sender_of(qp.cast());
        if !(usually(side.get().draft.errno == 0) && usually((*qp).qp_base.state >= IBV_QPS_RTS)) {
            return refuse(qp);
        }
        side.get().finish(&side.lock);
        0
    }
    fn wr_abort(qp) {
        refuse(qp);
    }
}

/// Goes on from `wr_set_sge`: each shape is tried in a function of its own, with no stack frame.
#[inline(never)]
unsafe extern "C" fn set_entry<const SHAPE: usize>(
    qp: *mut ibv_qp_ex,
    key: u32,
    address: u64,
    len: u32,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        if is_usual(len)
            && sender(qp).push_draft_if_usual::<SHAPE>(Pointer(Data { len, key, address }))
        {
            return;
        }
        match SHAPE {
            0 => set_entry::<2>(qp, key, address, len),
            2 => set_entry::<3>(qp, key, address, len),
            _ => set_any_entry(qp, key, address, len),
        }
    }
}

/// As [`set_entry`], for `wr_set_inline_data`.
#[inline(always)]
unsafe fn set_inline<const SHAPE: usize>(qp: *mut ibv_qp_ex, first: *mut c_void, len: usize) {
    #[inline(never)]
    unsafe extern "C" fn next<const SHAPE: usize>(
        qp: *mut ibv_qp_ex,
        first: *mut c_void,
        len: usize,
    ) {
        // SAFETY: passed on to the caller.
        unsafe { set_inline::<SHAPE>(qp, first, len) }
    }
    // SAFETY: passed on to the caller.
    unsafe {
        if usually(len.wrapping_sub(1) < sender(qp).rules.max_inline)
            && sender(qp).push_draft_if_usual::<SHAPE>(Bytes(list(first.cast(), len)))
        {
            return;
        }
        match SHAPE {
            1 => next::<0>(qp, first, len),
            0 => next::<3>(qp, first, len),
            _ => set_bytes(qp, first, len),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn set_any_entry(qp: *mut ibv_qp_ex, lkey: u32, addr: u64, length: u32) {
    // SAFETY: passed on to the caller.
    unsafe { sender(qp) }.push_draft(Checked::entries(&[ibv_sge { addr, length, lkey }]));
}

#[inline(never)]
unsafe extern "C" fn set_bytes(qp: *mut ibv_qp_ex, addr: *mut c_void, length: usize) {
    // SAFETY: passed on to the caller.
    unsafe { wr_set_inline_data_list(qp, 1, &ibv_data_buf { addr, length }) };
}

/// Takes back all since `wr_start`, and releases the lock.
#[cold]
#[inline(never)]
unsafe extern "C" fn refuse(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: passed on to the caller.
    unsafe {
        let side = Qp::sender_of(qp.cast());
        let errno = core::mem::take(&mut side.get().draft.errno);
        side.get().queue.take_back();
        side.lock.release();
        if (*qp).qp_base.state < IBV_QPS_RTS {
            libc::EINVAL
        } else {
            errno
        }
    }
}

#[inline(always)]
unsafe fn started(qp: *mut ibv_qp_ex) {
    // SAFETY: the lock has just been taken.
    unsafe {
        sender(qp).queue.mark();
        // libmlx5 puts its own back whenever the QP's state changes.
        (*qp).wr_complete = Some(wr_complete);
    }
}

#[cold]
#[inline(never)]
unsafe extern "C" fn start_contended(qp: *mut ibv_qp_ex) {
    // SAFETY: as for `wr_start`.
    unsafe {
        Qp::sender_of(qp.cast()).lock.take();
        started(qp);
    }
}

unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: only a QP with an attached send queue has this call.
    unsafe {
        let side = Qp::sender_of(qp.cast());
        if !side.lock.try_take() {
            return start_contended(qp);
        }
        started(qp);
    }
}

/// Replaces the `ibv_wr_*` calls that libmlx5 gave the QP, if it gave any.
pub(super) unsafe fn install(qp: *mut ibv_qp_ex) {
    // SAFETY: the caller gives a live QP. A thread that sees the first call sees the others.
    unsafe {
        if (*qp).wr_start.is_some() {
            replace_calls(qp);
            core::sync::atomic::fence(Release);
            (*qp).wr_start = Some(wr_start);
        }
    }
}
