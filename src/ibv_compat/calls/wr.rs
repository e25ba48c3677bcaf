//! The `ibv_wr_*` calls. An operation's call begins a request, and the call that gives its data
//! ends it.
//!
//! A QP is *in a batch* from `wr_start` until `wr_complete` or `wr_abort`. Its send queue is then
//! attached, this thread holds the lock, and the queue knows where the next request goes.

use core::ffi::{c_int, c_void};
use core::sync::atomic::Ordering::Release;

use crate::arch::usually;
use crate::ext::window::{Binding, WindowType};
use crate::ibv_compat::libmlx5_layout::known_address_vector;
use crate::ibv_compat::objects::qp::Qp;
use crate::ibv_compat::objects::qp_state::takes_sends;
use crate::ibv_compat::objects::request::{self, Checked, SizedBytes, is_usual, list};
use crate::ibv_compat::objects::sq::{Draft, Sq};
use crate::mlx5::wqe::{self, Control, Data, opcode, remote_address};
use crate::queue::send::destination::Destination;
use crate::region::registration::RemoteKey;
use crate::untyped::verbs_queue::{Head, KeyChange, VerbsQueue};
use crate::untyped::wr_place::Words;
use crate::untyped::wr_writer::{Begun, DATAGRAM_OPERANDS};
use crate::verbs::sys::*;

/// # Safety
/// The QP is in a batch, and the caller uses no earlier result.
#[inline(always)]
unsafe fn sq<'q>(qp: *mut ibv_qp_ex) -> &'q mut Sq {
    // SAFETY: in a batch the send queue is attached, and its lock is held.
    unsafe { Qp::sq_of(qp.cast()).get() }
}

impl Sq {
    fn note(&mut self, errno: c_int) {
        if self.draft.errno == 0 && errno != 0 {
            (self.draft.errno, self.draft.needs_care) = (errno, true);
        }
    }

    /// Ends the request that has been begun, with any data.
    ///
    /// # Safety
    /// The QP is in a batch, and a request has been begun.
    #[inline(never)]
    unsafe fn end(&mut self, data: Result<Checked<'_>, c_int>) {
        // SAFETY: in a batch the queue knows its place.
        let begun = unsafe { self.queue.begun() };
        let Begun { id, control, .. } = begun;
        let [first, second, _] = begun.operands;
        let errno = match (data, begun.operand_count) {
            (Err(errno), _) => errno,
            (Ok(data), 0) => self.push(id, Head(control, []), data),
            (Ok(data), 1) => self.push(id, Head(control, [first]), data),
            (Ok(data), 2) => self.push(id, Head(control, [first, second]), data),
            (Ok(data), _) => self.push(id, Head(control, begun.operands), data),
        };
        self.draft.lacks_data = false;
        self.note(errno);
        self.queue.find_place();
    }
}

/// `immediate` is as the wire has it.
///
/// # Safety
/// The QP is in a batch.
#[inline(always)]
unsafe fn begin<const N: usize>(
    qp: *mut ibv_qp_ex,
    opcode: u8,
    immediate: u32,
    operands: &[Words],
) {
    let control = Control {
        opcode,
        imm: u32::from_be(immediate),
        ..Control::default()
    };
    // SAFETY: in a batch the lock is held, and the queue knows its place.
    unsafe {
        let (sq, [low, high]) = (sq(qp), control.encode());
        let flags = sq.rules.flag_word((*qp).wr_flags);
        (sq.queue).begin::<N>((*qp).wr_id, [low, high | flags], operands);
    }
}

/// # Safety
/// The QP is in a batch.
#[inline(always)]
unsafe fn begin_message<const DATAGRAM: bool>(qp: *mut ibv_qp_ex, opcode: u8, immediate: u32) {
    // SAFETY: in a batch the lock is held, and the queue knows its place.
    unsafe {
        if DATAGRAM {
            sq(qp).draft.lacks_data = true;
            begin::<DATAGRAM_OPERANDS>(qp, opcode, immediate, &[]);
        } else {
            begin::<0>(qp, opcode, immediate, &[]);
        }
    }
}

/// # Safety
/// The QP is in a batch.
#[inline(always)]
unsafe fn begin_atomic(qp: *mut ibv_qp_ex, opcode: u8, operands: [Words; 2]) {
    // SAFETY: in a batch the lock is held, and the queue knows its place.
    unsafe {
        if !usually(sq(qp).rules.atomics) {
            sq(qp).note(libc::EOPNOTSUPP);
        }
        begin::<2>(qp, opcode, 0, &operands);
    }
}

/// # Safety
/// The QP is in a batch.
unsafe fn change_key(qp: *mut ibv_qp_ex, change: KeyChange<'_>) {
    // SAFETY: the QP is live, and in a batch its lock is held.
    let (sq, id, flags) = unsafe { (sq(qp), (*qp).wr_id, (*qp).wr_flags) };
    let errno = sq.change_key(id, flags, change);
    sq.note(errno);
    sq.queue.find_place();
}

/// Defines the calls, and `replace_calls` to put them in place of those that a QP has.
macro_rules! calls {
    ($(fn $name:ident($qp:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? $body:block)*) => {
        $(
        /// # Safety
        /// As for the `ibv_wr_*` call of this name: the QP is in a batch.
        unsafe extern "C" fn $name<const DATAGRAM: bool>($qp: *mut ibv_qp_ex $(, $argument: $type)*) $(-> $result)? {
            // SAFETY: in a batch the lock is held, and the queue knows its place. Verbs
            // has data follow its operation, and each pointer be valid.
            unsafe { $body }
        })*

        /// # Safety
        /// The QP's send queue is attached.
        unsafe fn replace_calls<const DATAGRAM: bool>(qp: *mut ibv_qp_ex) {
            // SAFETY: the caller gives a live QP.
            unsafe { $((*qp).$name = (*qp).$name.and(Some($name::<DATAGRAM>));)* }
        }
    };
}

calls! {
    fn wr_send(qp) {
        begin_message::<DATAGRAM>(qp, opcode::SEND, 0)
    }
    fn wr_send_imm(qp, value: u32) {
        begin_message::<DATAGRAM>(qp, opcode::SEND_IMM, value)
    }
    fn wr_send_inv(qp, key: u32) {
        begin_message::<DATAGRAM>(qp, opcode::SEND_INVAL, key.to_be())
    }
    fn wr_rdma_write(qp, key: u32, address: u64) {
        begin::<1>(qp, opcode::RDMA_WRITE, 0, &[remote_address(address, key)])
    }
    fn wr_rdma_write_imm(qp, key: u32, address: u64, value: u32) {
        begin::<1>(qp, opcode::RDMA_WRITE_IMM, value, &[remote_address(address, key)])
    }
    fn wr_rdma_read(qp, key: u32, address: u64) {
        begin::<1>(qp, opcode::RDMA_READ, 0, &[remote_address(address, key)])
    }
    fn wr_atomic_cmp_swp(qp, key: u32, address: u64, compare: u64, swap: u64) {
        begin_atomic(qp, opcode::ATOMIC_CS, [remote_address(address, key), wqe::atomic(swap, compare)])
    }
    fn wr_atomic_fetch_add(qp, key: u32, address: u64, addend: u64) {
        begin_atomic(qp, opcode::ATOMIC_FA, [remote_address(address, key), wqe::atomic(addend, 0)])
    }
    fn wr_local_inv(qp, key: u32) {
        change_key(qp, KeyChange::Invalidate(RemoteKey(key)))
    }
    fn wr_bind_mw(qp, window: *mut ibv_mw, key: u32, info: *const ibv_mw_bind_info) {
        match request::binding(window, key, &*info) {
            // libmlx5 binds only this type here.
            Ok(binding) => change_key(qp, KeyChange::Bind(Binding { kind: WindowType::Two, ..binding })),
            Err(errno) => sq(qp).note(errno),
        }
    }
    fn wr_set_ud_addr(qp, handle: *mut ibv_ah, qp_number: u32, key: u32) {
        if let Some(vector) = known_address_vector(handle) && sq(qp).draft.lacks_data {
            return sq(qp).queue.address(Destination::new(vector.read(), qp_number, key).segments);
        }
        set_any_address(qp, handle, qp_number, key)
    }
    fn wr_set_sge(qp, key: u32, address: u64, len: u32) {
        let (sq, data) = (sq(qp), Data { byte_count: len, lkey: key, addr: address });
        let ended = usually(is_usual(len))
            && (!DATAGRAM || sq.draft.lacks_data)
            && sq.queue.end_with_pointer::<DATAGRAM>(data);
        if !ended {
            set_any_entry::<DATAGRAM>(qp, key, address, len);
        } else if DATAGRAM {
            sq.draft.lacks_data = false;
        }
    }
    fn wr_set_sge_list(qp, count: usize, first: *const ibv_sge) {
        match list(first, count) {
            _ if count > sq(qp).rules.max_entries => sq(qp).note(libc::ENOMEM),
            [only] => wr_set_sge::<DATAGRAM>(qp, only.lkey, only.addr, only.length),
            entries => sq(qp).end(Checked::entries(entries)),
        }
    }
    fn wr_set_inline_data(qp, first: *mut c_void, len: usize) {
        if !usually(len.wrapping_sub(1) < sq(qp).rules.max_inline) {
            set_any_bytes::<DATAGRAM>(qp, first, len);
        } else if DATAGRAM || !sq(qp).queue.end_with_few_bytes(list(first.cast(), len)) {
            match wqe::some_inline_segments(len as u32) {
                1 if DATAGRAM => set_sized_bytes::<DATAGRAM, 1>(qp, first, len),
                2 if DATAGRAM => set_sized_bytes::<DATAGRAM, 2>(qp, first, len),
                3 => set_sized_bytes::<DATAGRAM, 3>(qp, first, len),
                4 => set_sized_bytes::<DATAGRAM, 4>(qp, first, len),
                5 => set_sized_bytes::<DATAGRAM, 5>(qp, first, len),
                _ => set_bytes::<DATAGRAM>(qp, first, len),
            }
        }
    }
    fn wr_set_inline_data_list(qp, count: usize, first: *const ibv_data_buf) {
        let (sq, buffers) = (sq(qp), list(first, count));
        let len = buffers.iter().fold(0, |sum, buffer| buffer.length.saturating_add(sum));
        let fits = len <= sq.rules.max_inline;
        sq.end(fits.then_some(Checked::InlineBuffers(buffers, len)).ok_or(libc::ENOMEM));
    }
    fn wr_complete(qp) -> c_int {
        let wq = Qp::sq_of(qp.cast());
        let sq = wq.get();
        if !(usually(!sq.draft.needs_care) && usually((*qp).qp_base.state == IBV_QPS_RTS)) {
            return complete_any(qp);
        }
        if !sq.queue.ring_if_short::<DATAGRAM>(sq.register.doorbell()) {
            return complete_several(qp);
        }
        wq.lock.release();
        0
    }
    fn wr_abort(qp) {
        refuse(qp);
    }
}

// These are apart, so that the usual calls need no stack frame.

/// # Safety
/// The QP is in a batch that has a datagram, and the handle is a live one of libmlx5.
#[cold]
#[inline(never)]
unsafe extern "C" fn set_any_address(
    qp: *mut ibv_qp_ex,
    handle: *mut ibv_ah,
    qp_number: u32,
    key: u32,
) {
    // SAFETY: in a batch the lock is held, and the queue knows its place.
    unsafe {
        let (sq, address) = (sq(qp), request::address(handle, qp_number, key));
        match sq.draft.lacks_data {
            true => sq.queue.address(address),
            false => sq.queue.readdress(address),
        }
    }
}

/// As [`set_bytes`], by whole segments, which a BlueFlame copy can read back with no stall.
///
/// # Safety
/// As for `set_bytes`, and the bytes take that many segments.
#[inline(never)]
unsafe extern "C" fn set_sized_bytes<const DATAGRAM: bool, const SEGMENTS: u32>(
    qp: *mut ibv_qp_ex,
    first: *mut c_void,
    len: usize,
) {
    // SAFETY: in a batch the lock is held, and the queue knows its place. The bytes are readable.
    unsafe {
        let bytes = SizedBytes::<SEGMENTS>::new(core::slice::from_raw_parts(first.cast(), len));
        if !sq(qp).queue.end_in_second_block(SEGMENTS, bytes) {
            return set_bytes::<DATAGRAM>(qp, first, len);
        }
        if DATAGRAM {
            sq(qp).draft.lacks_data = false;
        }
    }
}

/// # Safety
/// The QP is in a batch, and a request has been begun.
#[inline(never)]
unsafe extern "C" fn set_any_entry<const DATAGRAM: bool>(
    qp: *mut ibv_qp_ex,
    lkey: u32,
    addr: u64,
    length: u32,
) {
    let entry = ibv_sge { addr, length, lkey };
    // SAFETY: in a batch the lock is held, and the queue knows its place. A datagram and its pointer
    // take two blocks, and any other request one.
    unsafe {
        let (sq, data) = (sq(qp), request::data(&entry));
        let is_simple = is_usual(length) && (!DATAGRAM || sq.draft.lacks_data);
        let end = |queue: &mut VerbsQueue| queue.end_with_pointer::<DATAGRAM>(data);
        if is_simple && sq.queue.end_at_limit(end) {
            sq.draft.lacks_data = false;
        } else {
            sq.end(Checked::entries(&[entry]));
        }
    }
}

/// # Safety
/// The QP is in a batch, and a request has been begun. The bytes are readable, there are some, and
/// they are within the limit.
#[inline(never)]
unsafe extern "C" fn set_bytes<const DATAGRAM: bool>(
    qp: *mut ibv_qp_ex,
    first: *mut c_void,
    len: usize,
) {
    // SAFETY: in a batch the lock is held, and the queue knows its place. The bytes are as
    // `end_with_bytes` needs them.
    unsafe {
        if DATAGRAM {
            sq(qp).draft.lacks_data = false;
        }
        if !(sq(qp).queue).end_with_bytes(core::slice::from_raw_parts(first.cast(), len)) {
            set_any_bytes::<DATAGRAM>(qp, first, len);
        }
    }
}

/// # Safety
/// The QP is in a batch, a request has been begun, and the bytes are readable.
#[inline(never)]
unsafe extern "C" fn set_any_bytes<const DATAGRAM: bool>(
    qp: *mut ibv_qp_ex,
    addr: *mut c_void,
    length: usize,
) {
    // SAFETY: in a batch the lock is held, and the queue knows its place. The length is checked
    // before `end_with_bytes` gets it.
    unsafe {
        let end = |queue: &mut VerbsQueue| queue.end_with_bytes(list(addr.cast(), length));
        if !(length.wrapping_sub(1) < sq(qp).rules.max_inline && sq(qp).queue.end_at_limit(end)) {
            wr_set_inline_data_list::<DATAGRAM>(qp, 1, &ibv_data_buf { addr, length });
        }
    }
}

/// # Safety
/// The QP is in RTS and in a batch that needs no care, which this ends.
#[inline(never)]
unsafe extern "C" fn complete_several(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the send queue is attached, and is used before its lock is released.
    unsafe {
        if !sq(qp).queue.ring_if_several(sq(qp).register.doorbell()) {
            return complete_any(qp);
        }
        Qp::sq_of(qp.cast()).lock.release();
    }
    0
}

/// # Safety
/// The QP is in a batch, which this ends.
#[inline(never)]
unsafe extern "C" fn complete_any(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the send queue is attached, and is used before its lock is released.
    unsafe {
        let wq = Qp::sq_of(qp.cast());
        if !(usually(wq.get().draft.errno == 0) && usually(takes_sends(qp.cast()))) {
            return refuse(qp);
        }
        wq.get().ring();
        wq.lock.release();
    }
    0
}

/// Takes back all since `wr_start`, and releases the lock.
///
/// # Safety
/// The QP is in a batch, which this ends.
#[cold]
#[inline(never)]
unsafe extern "C" fn refuse(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the send queue is attached, and is used before its lock is released.
    unsafe {
        let wq = Qp::sq_of(qp.cast());
        let sq = wq.get();
        let errno = core::mem::replace(&mut sq.draft, Draft::new(&sq.register)).errno;
        sq.queue.take_back();
        wq.lock.release();
        if takes_sends(qp.cast()) {
            errno
        } else {
            libc::EINVAL
        }
    }
}

/// # Safety
/// The QP's send queue is attached.
#[cold]
#[inline(never)]
unsafe extern "C" fn start_contended<const DATAGRAM: bool>(qp: *mut ibv_qp_ex) {
    // SAFETY: the send queue is attached, and the lock is taken first.
    unsafe {
        Qp::sq_of(qp.cast()).lock.take();
        started::<DATAGRAM>(qp);
    }
}

/// # Safety
/// The QP's send queue is attached, and the caller has just taken its lock.
#[inline(always)]
unsafe fn started<const DATAGRAM: bool>(qp: *mut ibv_qp_ex) {
    // SAFETY: the QP is live, and the lock is held.
    unsafe {
        let queue = &mut sq(qp).queue;
        // libmlx5 puts its own back whenever the QP's state changes.
        (*qp).wr_complete = Some(wr_complete::<DATAGRAM>);
        if !usually(!queue.needs_place()) {
            queue.find_place();
        }
    }
}

/// # Safety
/// The QP's send queue is attached.
unsafe extern "C" fn wr_start<const DATAGRAM: bool>(qp: *mut ibv_qp_ex) {
    // SAFETY: the send queue is attached, and is used only once the lock is taken.
    unsafe {
        if !Qp::sq_of(qp.cast()).lock.try_take() {
            return start_contended::<DATAGRAM>(qp);
        }
        started::<DATAGRAM>(qp);
    }
}

/// Replaces the `ibv_wr_*` calls that libmlx5 gave the QP, if it gave any.
///
/// # Safety
/// The QP's send queue is attached, and it is in no batch.
pub(crate) unsafe fn install(qp: *mut ibv_qp_ex) {
    /// # Safety
    /// The QP's send queue is attached, and it is in no batch.
    unsafe fn replace_all<const DATAGRAM: bool>(qp: *mut ibv_qp_ex) {
        // SAFETY: the caller gives a live QP. A thread that sees the first call sees the others.
        unsafe {
            replace_calls::<DATAGRAM>(qp);
            core::sync::atomic::fence(Release);
            (*qp).wr_start = Some(wr_start::<DATAGRAM>);
        }
    }
    // SAFETY: libmlx5 makes every QP an extended one, and this one has the state that the calls need.
    unsafe {
        match ((*qp).wr_start, (*qp).qp_base.qp_type) {
            (None, _) => {}
            (_, IBV_QPT_UD) => replace_all::<true>(qp),
            _ => replace_all::<false>(qp),
        }
    }
}

/// Puts `wr_complete` back, after libmlx5 has replaced it on a change of state.
///
/// # Safety
/// The QP's send queue is attached.
pub(crate) unsafe fn restore_complete(qp: *mut ibv_qp_ex) {
    // SAFETY: libmlx5 makes every QP an extended one.
    unsafe {
        (*qp).wr_complete = (*qp).wr_complete.and(Some(match (*qp).qp_base.qp_type {
            IBV_QPT_UD => wr_complete::<true>,
            _ => wr_complete::<false>,
        }));
    }
}
