//! `ibv_poll_cq`, `ibv_req_notify_cq`, and the calls of an extended CQ.

use core::ffi::{c_int, c_uint};
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::arch;
use crate::efa::cqe::{Common, Cqe};
use crate::efa::mmio;
use crate::ibv_compat::efa::libefa::CqCalls;
use crate::ibv_compat::efa::queues::{Cq, stock};
use crate::verbs::sys::*;

/// How far libefa's `efadv_cq` lies from its CQ.
static CALLS_AT: AtomicUsize = AtomicUsize::new(0);

/// `to_ibv_status`.
#[inline(always)]
fn status(entry: Common) -> ibv_wc_status {
    if arch::usually(entry.status() == 0) {
        return IBV_WC_SUCCESS;
    }
    match entry.status() {
        1 => IBV_WC_WR_FLUSH_ERR,
        2..=4 => IBV_WC_LOC_QP_OP_ERR,
        5 => IBV_WC_LOC_PROT_ERR,
        6 => IBV_WC_LOC_LEN_ERR,
        7 => IBV_WC_REM_ACCESS_ERR,
        8 => IBV_WC_REM_ABORT_ERR,
        9 => IBV_WC_REM_INV_RD_REQ_ERR,
        10 => IBV_WC_RNR_RETRY_EXC_ERR,
        11 | 18 => IBV_WC_REM_INV_REQ_ERR,
        12 => IBV_WC_BAD_RESP_ERR,
        13 | 15 => IBV_WC_RESP_TIMEOUT_ERR,
        14 => IBV_WC_REM_OP_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

/// libefa reports a READ as a SEND.
#[inline(always)]
fn opcode(entry: Common) -> ibv_wc_opcode {
    match (entry.is_receive(), entry.is_write()) {
        (false, false) => IBV_WC_SEND,
        (false, true) => IBV_WC_RDMA_WRITE,
        (true, false) => IBV_WC_RECV,
        (true, true) => IBV_WC_RECV_RDMA_WITH_IMM,
    }
}

impl Cq {
    /// The `nth` entry, if the device has written it.
    #[inline(always)]
    fn entry(&self, nth: u64) -> Option<*const Cqe> {
        // SAFETY: a masked index lies in the ring, which lives as long as the CQ.
        let (entry, common) = unsafe {
            let entry = self.ring.add((nth & (self.entries - 1)) as usize);
            (entry, entry.cast::<Common>().read_volatile())
        };
        ((common.0 & Common::PHASE != 0) == (nth & self.entries == 0)).then_some(entry)
    }

    /// Takes no lock.
    #[inline(always)]
    fn is_empty(&self) -> bool {
        let nth = self.consumed.load(Relaxed);
        // Other threads may have polled a whole lap meanwhile.
        self.entry(nth).is_none() && {
            core::sync::atomic::fence(Acquire);
            self.consumed.load(Relaxed) == nth
        }
    }

    /// Consumes an entry, and gives its `wr_id`. One that is no live request's is `EINVAL`. `copy`
    /// comes before the id is freed, which lets the device come round to the entry again.
    ///
    /// # Safety
    /// This thread has the CQ.
    #[inline(always)]
    unsafe fn take<T>(&self, copy: impl FnOnce(&Cqe) -> T) -> Result<(T, u64), c_int> {
        let nth = self.consumed.load(Relaxed);
        let entry = self.entry(nth).ok_or(libc::ENOENT)?;
        arch::after_owner_read();
        self.consumed.store(nth + 1, Relaxed);
        // SAFETY: the device has finished with the entry. A listing is cleared under the lock before
        // its ids go.
        let (copied, common, ids) = unsafe {
            let (common, copied) = ((*entry).common, copy(&*entry));
            let listing = self.listing(common.qp_number(), common.is_receive());
            (copied, common, listing.ids.load(Acquire).as_ref())
        };
        let ids = ids.filter(|ids| ids.qp_number == common.qp_number());
        let wr_id = ids.and_then(|ids| match common.is_receive() && common.is_unsolicited() {
            true => Some(0),
            false => ids.give_back(common.req_id()),
        });
        Ok((copied, wr_id.ok_or(libc::EINVAL)?))
    }

    /// `efa_update_cq_doorbell`.
    #[inline(always)]
    fn ring(&self, arms: bool) {
        if !self.doorbell.is_null() {
            // SAFETY: the count lies in libefa's CQ.
            let events = u32::from(unsafe { self.events.read_volatile() });
            let consumed = self.consumed.load(Relaxed) as u16;
            arch::before_consumer_index();
            let value = u32::from(consumed) | (events % 4) << 29 | u32::from(arms) << 31;
            // SAFETY: the doorbell lives as long as the CQ.
            unsafe { mmio::write_doorbell(self.doorbell, value) };
        }
    }

    #[inline(always)]
    fn end_extended_poll(&self) {
        self.ring(false);
        if !self.is_single_threaded {
            self.lock.release();
        }
    }
}

/// Fills the fields that `efa_process_cqe` does.
///
/// # Safety
/// `to` is writable. It may be uninitialised.
#[inline(always)]
unsafe fn report(entry: &Cqe, wr_id: u64, to: *mut ibv_wc) {
    let common = entry.common;
    // SAFETY: it is writable, and nothing is read.
    unsafe {
        ((*to).wr_id, (*to).status, (*to).opcode) = (wr_id, status(common), opcode(common));
        ((*to).vendor_err, (*to).qp_num) = (common.status().into(), common.qp_number().into());
        (*to).wc_flags = 0;
        if common.is_receive() {
            ((*to).byte_len, (*to).src_qp) = (entry.length(), entry.src_qp_num.into());
            ((*to).slid, (*to).sl) = (entry.ah, 0);
            if entry.has_immediate() {
                ((*to).__bindgen_anon_1.imm_data, (*to).wc_flags) =
                    (entry.imm.to_be(), IBV_WC_WITH_IMM);
            }
        }
    }
}

/// # Safety
/// `to` has room for `most`, and the CQ is live.
#[inline(never)]
unsafe fn drain(cq: &Cq, most: c_int, to: *mut ibv_wc) -> c_int {
    let (mut found, mut errno) = (0, 0);
    cq.lock.take();
    while found < most {
        // SAFETY: this thread has the lock.
        match unsafe { cq.take(|entry| *entry) } {
            // SAFETY: the array has room.
            Ok((entry, wr_id)) => unsafe { report(&entry, wr_id, to.add(found as usize)) },
            Err(libc::ENOENT) => break,
            Err(refusal) => {
                errno = refusal;
                break;
            }
        }
        found += 1;
    }
    if found | errno != 0 {
        cq.ring(false);
    }
    cq.lock.release();
    if found == 0 { -errno } else { found }
}

/// # Safety
/// As for `ibv_poll_cq`, on a context that has been taken.
pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, most: c_int, to: *mut ibv_wc) -> c_int {
    // SAFETY: the CQ is live, and the array has room.
    unsafe {
        match Cq::of(cq) {
            Some(cq) if cq.is_empty() => 0,
            Some(cq) => drain(cq, most, to),
            None => stock!(poll_cq(cq, most, to)),
        }
    }
}

/// # Safety
/// As for `ibv_req_notify_cq`, on a context that has been taken.
pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the CQ is live.
    unsafe {
        match Cq::of(cq) {
            Some(_) if solicited_only != 0 => libc::EOPNOTSUPP,
            Some(cq) => {
                cq.ring(true);
                0
            }
            None => stock!(req_notify_cq(cq, solicited_only)),
        }
    }
}

/// Replaces those calls that libefa has given the CQ.
///
/// # Safety
/// The CQ is attached, nothing else uses it yet, and `extra` is its `efadv_cq`.
pub(super) unsafe fn install(cq: *mut ibv_cq_ex, extra: *mut CqCalls) {
    macro_rules! replace {
        ($table:ident: $($call:ident)*) => {$(
            // SAFETY: the table is live, and ours alone.
            if let Some(call) = unsafe { &mut (*$table).$call } {
                *call = $call;
            }
        )*};
    }
    // The service level and the path bits are 0, whatever the entry.
    replace! {
        cq: start_poll next_poll end_poll read_opcode read_vendor_err read_wc_flags read_byte_len
        read_imm_data read_qp_num read_src_qp read_slid
    }
    // SAFETY: the CQ is attached, and ours alone.
    unsafe {
        if state(cq).is_single_threaded {
            (*cq).start_poll = Some(start_unlocked_poll);
        }
    }
    CALLS_AT.store(extra.addr() - cq.addr(), Relaxed);
    replace!(extra: wc_read_sgid wc_is_unsolicited);
}

/// # Safety
/// The CQ is attached.
#[inline(always)]
unsafe fn state<'c>(cq: *mut ibv_cq_ex) -> &'c Cq {
    // SAFETY: an attached CQ has state.
    unsafe { Cq::of(cq.cast()).unwrap_unchecked() }
}

/// Moves an extended poll to its next entry.
///
/// # Safety
/// This thread has the CQ, whose state that is.
#[inline(always)]
unsafe fn advance(cq: *mut ibv_cq_ex, state: &Cq) -> c_int {
    let keep = |entry: &Cqe| {
        state.current.set(*entry);
        entry.common
    };
    // SAFETY: this thread has the CQ, which is live.
    unsafe {
        state.take(keep).map_or_else(
            |errno| errno,
            |(common, wr_id)| {
                ((*cq).wr_id, (*cq).status) = (wr_id, status(common));
                0
            },
        )
    }
}

/// # Safety
/// As for `ibv_start_poll`, on an attached CQ.
unsafe extern "C" fn start_poll(cq: *mut ibv_cq_ex, attributes: *mut ibv_poll_cq_attr) -> c_int {
    /// # Safety
    /// The CQ is live, and that is its state.
    #[inline(never)]
    unsafe extern "C" fn locked(cq: *mut ibv_cq_ex, state: &Cq) -> c_int {
        state.lock.take();
        // SAFETY: this thread has the lock.
        let errno = unsafe { advance(cq, state) };
        if errno != 0 {
            state.end_extended_poll();
        }
        errno
    }
    // SAFETY: the CQ is attached, and the attributes are readable.
    unsafe {
        match state(cq) {
            _ if (*attributes).comp_mask != 0 => libc::EINVAL,
            state if state.is_empty() => libc::ENOENT,
            state => locked(cq, state),
        }
    }
}

/// The same for a CQ of one thread.
///
/// # Safety
/// As for `ibv_start_poll`, on an attached CQ.
unsafe extern "C" fn start_unlocked_poll(
    cq: *mut ibv_cq_ex,
    attributes: *mut ibv_poll_cq_attr,
) -> c_int {
    // SAFETY: the attributes are readable, and the program has promised the CQ to this thread.
    unsafe {
        match (*attributes).comp_mask {
            0 => next_poll(cq),
            _ => libc::EINVAL,
        }
    }
}

/// # Safety
/// As for `ibv_next_poll`, on an attached CQ.
unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the CQ is attached, and this thread has it.
    unsafe { advance(cq, state(cq)) }
}

/// # Safety
/// As for `ibv_end_poll`, on an attached CQ.
unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the CQ is attached.
    unsafe { state(cq) }.end_extended_poll();
}

macro_rules! readers {
    ($($name:ident -> $type:ty = |$entry:ident| $value:expr;)*) => {$(
        /// # Safety
        /// The CQ is attached, and this thread is polling it.
        unsafe extern "C" fn $name(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the CQ is attached.
            let $entry = unsafe { state(cq) }.current.get();
            $value
        }
    )*};
}

readers! {
    read_opcode -> ibv_wc_opcode = |entry| opcode(entry.common);
    read_vendor_err -> u32 = |entry| entry.common.status().into();
    read_wc_flags -> c_uint = |entry| if entry.has_immediate() { IBV_WC_WITH_IMM } else { 0 };
    read_byte_len -> u32 = |entry| if entry.common.is_receive() { entry.length() } else { 0 };
    read_imm_data -> u32 = |entry| entry.imm.to_be();
    read_qp_num -> u32 = |entry| entry.common.qp_number().into();
    read_src_qp -> u32 = |entry| entry.src_qp_num.into();
    read_slid -> u32 = |entry| entry.ah.into();
}

/// # Safety
/// `calls` is the `efadv_cq` of an attached CQ that this thread is polling.
unsafe fn current(calls: *mut CqCalls) -> Cqe {
    // SAFETY: the table lies that far into the CQ.
    unsafe { state(calls.byte_sub(CALLS_AT.load(Relaxed)).cast()) }
        .current
        .get()
}

/// # Safety
/// As for `efadv_wc_read_sgid`, on an attached CQ.
unsafe extern "C" fn wc_read_sgid(calls: *mut CqCalls, gid: *mut [u8; 16]) -> c_int {
    // SAFETY: this thread is polling the CQ, and the GID is writable.
    unsafe {
        match current(calls) {
            Cqe {
                ah: 0xffff, rest, ..
            } => gid.write(rest),
            _ => return -libc::ENOENT,
        }
    }
    0
}

/// # Safety
/// As for `efadv_wc_is_unsolicited`, on an attached CQ.
unsafe extern "C" fn wc_is_unsolicited(calls: *mut CqCalls) -> bool {
    // SAFETY: this thread is polling the CQ.
    unsafe { current(calls) }.common.is_unsolicited()
}
