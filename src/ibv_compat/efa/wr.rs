//! The `ibv_wr_*` calls. They build WQEs in host memory, and `ibv_wr_complete` copies those to the
//! ring. Each is given an attached QP, between its `ibv_wr_start` and its end.

use core::ffi::{c_int, c_void};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use crate::efa::wqe::{Buffer, OpType, Wqe, control};
use crate::ibv_compat::efa::libefa::{QpCalls, number_of};
use crate::ibv_compat::efa::post::{buffer, gather, list};
use crate::ibv_compat::efa::queues::{Qp, SendQueue};
use crate::verbs::sys::*;

/// The words of a WQE at which `ah`, `qkey`, and a SEND's data or the remote buffer lie.
const HANDLE: usize = 1;
const QKEY: usize = 2;
const DATA: usize = 4;
/// The bits of `ctrl3` in the word of the handle.
const HINTS_AT: u32 = 48;

/// How far libefa's `efadv_qp` lies from its QP.
static CALLS_AT: AtomicUsize = AtomicUsize::new(0);

/// Replaces those calls that libefa has given the QP.
///
/// # Safety
/// The QP is attached, nothing else uses it yet, and `extra` is null or its `efadv_qp`.
pub(super) unsafe fn install(qp: *mut ibv_qp_ex, extra: *mut QpCalls) {
    macro_rules! replace {
        ($table:ident: $($call:ident)*) => {$(
            // SAFETY: the table is live, and ours alone.
            if let Some(call) = unsafe { &mut (*$table).$call } {
                *call = $call;
            }
        )*};
    }
    replace! {
        qp: wr_start wr_complete wr_abort wr_send wr_send_imm wr_rdma_read wr_rdma_write wr_rdma_write_imm
        wr_set_ud_addr wr_set_sge wr_set_sge_list wr_set_inline_data wr_set_inline_data_list
    }
    if !extra.is_null() {
        CALLS_AT.store(extra.addr() - qp.addr(), Relaxed);
        replace!(extra: wr_set_processing_hints);
    }
}

/// Defines calls on the send queue of an attached QP.
macro_rules! calls {
    ($(fn $name:ident($qp:ident: $queue:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? $body:block)*) => {$(
        /// # Safety
        /// As for the verbs call, on an attached QP.
        unsafe extern "C" fn $name($qp: *mut ibv_qp_ex $(, $argument: $type)*) $(-> $result)? {
            // SAFETY: the QP is attached, and this thread has its send queue. `current` is a whole
            // WQE of the staging, and the program's lists and handles are valid.
            unsafe {
                let $queue = &Qp::of($qp.cast()).unwrap_unchecked().sends;
                $body
            }
        }
    )*};
}

impl SendQueue {
    /// The `nth` WQE of the staging, where the first is for refused requests.
    #[inline(always)]
    fn staged_wqe(&self, nth: u32) -> *mut u64 {
        self.staging
            .as_ptr()
            .cast::<u64>()
            .cast_mut()
            .wrapping_add(nth as usize * self.words)
    }

    /// Keeps the batch's first error.
    #[cold]
    fn refuse(&self, errno: c_int) {
        if self.errno.get() == 0 {
            self.errno.set(errno);
        }
        self.current.set(self.staged_wqe(0));
    }

    /// # Safety
    /// This thread has the queue, which is that of `qp`.
    #[inline(always)]
    unsafe fn begin(
        &self,
        qp: *mut ibv_qp_ex,
        op_type: OpType,
        immediate: Option<u32>,
        rkey: u32,
        address: u64,
    ) {
        let (staged, rung) = (self.staged.get(), self.rung.get());
        let nth = rung.wrapping_add(staged);
        // SAFETY: the QP is live. The staging has a WQE for each request that there is room for.
        unsafe {
            if let Err(errno) = self.admit((*qp).qp_base.state, (*qp).wr_flags, nth) {
                return self.refuse(errno);
            }
            let has_imm = immediate.map_or(0, |_| control::HAS_IMM);
            let first = control::ALWAYS | (op_type as u64) << control::OP_TYPE_AT | has_imm;
            let first = first | self.identify(nth, (*qp).wr_id);
            let immediate = immediate.map_or(0, u32::from_be).into();
            let wqe = self.staged_wqe(staged + 1);
            wqe.cast::<[u64; 8]>().write([
                first,
                immediate,
                0,
                0,
                u64::from(rkey) << 32,
                address,
                0,
                0,
            ]);
            if self.words > 8 {
                wqe.add(8).write_bytes(0, 8);
            }
            self.staged.set(staged + 1);
            self.current.set(wqe);
        }
    }
}

/// The two words of a local buffer.
#[inline(always)]
fn local(buffer: Buffer) -> [u64; 2] {
    let mut wqe = Wqe([0; 16]);
    wqe.set_buffer(OpType::Send, buffer);
    [wqe.0[DATA], wqe.0[DATA + 1]]
}

/// A WQE of the staging. It is changed by whole words, which the CPU forwards to the copy.
#[derive(Clone, Copy)]
struct Staged(*mut u64);

impl Staged {
    /// # Safety
    /// The WQE is whole and this thread's. The same goes for the other methods.
    #[inline(always)]
    unsafe fn op_type(self) -> OpType {
        // SAFETY: the word lies in the WQE.
        OpType::of_control(unsafe { *self.0 } as u32)
    }

    /// # Safety
    /// As for `op_type`, and `word` is below 8.
    #[inline(always)]
    unsafe fn set(self, word: usize, at: u32, mask: u64, value: u64) {
        // SAFETY: the word lies in the WQE.
        unsafe { *self.0.add(word) = *self.0.add(word) & !(mask << at) | (value & mask) << at };
    }

    /// Gives the number of buffers or inline bytes, and a READ or WRITE its remote length. Returns
    /// where the data goes.
    ///
    /// # Safety
    /// As for `op_type`.
    #[inline(always)]
    unsafe fn measure(self, count: usize, bytes: u64) -> *mut u64 {
        // SAFETY: the words lie in the WQE.
        unsafe {
            self.set(0, control::LENGTH_AT, 0xffff, count as u64);
            if self.op_type() == OpType::Send {
                return self.0.add(DATA);
            }
            self.set(DATA, 0, 0xffff_ffff, bytes);
            self.0.add(DATA + 2)
        }
    }
}

/// # Safety
/// This thread has the queue, and each piece is readable.
#[inline(always)]
unsafe fn set_inline(queue: &SendQueue, pieces: impl Iterator<Item = (*const u8, usize)> + Clone) {
    let wqe = Staged(queue.current.get());
    // SAFETY: `current` is a whole WQE, and `max_inline` fits behind what each of these kinds has.
    unsafe {
        let word = match wqe.op_type() {
            OpType::Send => DATA,
            OpType::Write if queue.inline_writes => DATA + 2,
            _ => return queue.refuse(libc::EINVAL),
        };
        match gather(pieces, wqe.0.add(word).cast(), queue.max_inline) {
            Ok(length) => {
                wqe.measure(length, length as u64);
                *wqe.0 |= control::INLINE_MSG;
            }
            Err(errno) => queue.refuse(errno),
        }
    }
}

calls! {
    fn wr_start(qp: queue) {
        queue.open();
        queue.errno.set(0);
        queue.staged.set(0);
        queue.current.set(queue.staged_wqe(0));
    }

    fn wr_complete(qp: queue) -> c_int {
        let (errno, mut nth) = (queue.errno.get(), queue.rung.get());
        if errno == 0 {
            let mut wqe = queue.staged_wqe(1);
            for _ in 0..queue.staged.get() {
                let lines = wqe.cast::<[u64; 8]>();
                queue.store(nth, *lines, || *lines.add(1));
                (nth, wqe) = (nth.wrapping_add(1), wqe.add(queue.words));
            }
        }
        queue.close(nth);
        errno
    }

    fn wr_abort(qp: queue) {
        queue.lock.release();
    }

    fn wr_send(qp: queue) {
        queue.begin(qp, OpType::Send, None, 0, 0);
    }

    fn wr_send_imm(qp: queue, immediate: u32) {
        queue.begin(qp, OpType::Send, Some(immediate), 0, 0);
    }

    fn wr_rdma_read(qp: queue, rkey: u32, address: u64) {
        queue.begin(qp, OpType::Read, None, rkey, address);
    }

    fn wr_rdma_write(qp: queue, rkey: u32, address: u64) {
        queue.begin(qp, OpType::Write, None, rkey, address);
    }

    fn wr_rdma_write_imm(qp: queue, rkey: u32, address: u64, immediate: u32) {
        queue.begin(qp, OpType::Write, Some(immediate), rkey, address);
    }

    fn wr_set_ud_addr(qp: queue, ah: *mut ibv_ah, qp_number: u32, qkey: u32) {
        // libefa does not look at the handle of a batch that has failed.
        if queue.errno.get() == 0 {
            let wqe = Staged(queue.current.get());
            wqe.set(0, control::DEST_QP_AT, 0xffff, qp_number.into());
            wqe.set(HANDLE, 32, 0xffff, number_of(ah).into());
            *wqe.0.add(QKEY) = qkey.into();
        }
    }

    fn wr_set_sge(qp: queue, key: u32, address: u64, length: u32) {
        let to = Staged(queue.current.get()).measure(1, length.into());
        to.cast::<[u64; 2]>().write(local(Buffer { length, key, address }));
    }

    fn wr_set_sge_list(qp: queue, len: usize, first: *const ibv_sge) {
        let wqe = Staged(queue.current.get());
        if len > if wqe.op_type() == OpType::Send { queue.max_buffers } else { 1 } {
            return queue.refuse(libc::EINVAL);
        }
        let entries = list(first, len);
        let to = wqe.measure(len, entries.first().map_or(0, |entry| entry.length.into()));
        for (at, entry) in entries.iter().take(2).enumerate() {
            to.cast::<[u64; 2]>().add(at).write(local(buffer(entry)));
        }
    }

    fn wr_set_inline_data(qp: queue, from: *mut c_void, length: usize) {
        set_inline(queue, core::iter::once((from.cast_const().cast(), length)));
    }

    fn wr_set_inline_data_list(qp: queue, len: usize, first: *const ibv_data_buf) {
        set_inline(queue, list(first, len).iter().map(|it| (it.addr.cast_const().cast(), it.length)));
    }
}

/// # Safety
/// As for `efadv_wr_set_processing_hints`, on an attached QP.
unsafe extern "C" fn wr_set_processing_hints(calls: *mut QpCalls, hints: u32) {
    const BURST_PPS_SENSITIVE: u32 = 1;
    // SAFETY: the table lies that far into an attached QP, whose send queue this thread has.
    unsafe {
        let qp = Qp::of(calls.byte_sub(CALLS_AT.load(Relaxed)).cast()).unwrap_unchecked();
        Staged(qp.sends.current.get()).set(
            HANDLE,
            HINTS_AT,
            3,
            (hints & BURST_PPS_SENSITIVE).into(),
        );
    }
}
