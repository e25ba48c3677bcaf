//! Takes over a context of libefa, and attaches its queues.

use core::cell::Cell;
use core::ffi::c_int;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Relaxed, Release};
use std::boxed::Box;
use std::sync::Arc;

use crate::efa::cqe::{CQE_BYTES, Common, Cqe};
use crate::efa::wqe;
use crate::ibv_compat::efa::ids::Ids;
use crate::ibv_compat::efa::libefa::{
    self, CqRequest, DeviceAttr, Libefa, QpRequest, TOO_NEW, WqAttr,
};
use crate::ibv_compat::efa::queues::{Cq, Qp, ReceiveQueue, STOCK, SendQueue, Stock};
use crate::ibv_compat::efa::{poll, post, wr};
use crate::ibv_compat::lock::Lock;
use crate::verbs::handle::api;
use crate::verbs::sys::*;

/// It is never ready.
static NO_ENTRY: Cqe = Cqe {
    common: Common(0),
    ah: 0,
    src_qp_num: 0,
    imm: 0,
    rest: [0; 16],
};

/// Why a new QP is not attached.
pub enum Unattached {
    /// libefa drives it, and all that it meets.
    Left(&'static str),
    /// Neither can drive it, so it must be destroyed.
    Unknown,
}

/// A context that has been taken.
#[derive(Clone, Copy)]
pub struct Context {
    libefa: Libefa,
    /// No two QPs have the same number modulo this, as libefa too assumes.
    qp_numbers: usize,
    event_count_at: usize,
}

/// Whether a context is one of the libefa that has this `efadv_query_device`.
///
/// # Safety
/// The context is open.
pub unsafe fn is_efa(context: *mut ibv_context, query_device: libefa::QueryDevice) -> bool {
    // SAFETY: the context is open, and the struct is writable. It takes that of any provider.
    unsafe {
        query_device(
            context,
            &mut DeviceAttr::default(),
            size_of::<DeviceAttr>() as u32,
        ) == 0
    }
}

/// Whether an open context of any device has been taken.
///
/// # Safety
/// The context is open.
pub unsafe fn is_taken(context: *mut ibv_context) -> bool {
    // SAFETY: the context is open.
    unsafe { (*context).ops.poll_cq }
        .is_some_and(|call| call as *const () == poll::poll_cq as *const ())
}

impl Context {
    /// Points the context's datapath calls here, or says why not.
    ///
    /// # Safety
    /// The context is a new one of this libefa, and has no queues.
    pub unsafe fn take(context: *mut ibv_context, libefa: Libefa) -> Result<Self, &'static str> {
        let (mut device, mut efa) = (ibv_device_attr::default(), DeviceAttr::default());
        // SAFETY: the context is open and ours alone, and the structs are writable.
        let event_count_at = unsafe {
            let api = api().map_err(|_| "libibverbs cannot be loaded")?;
            if api.ibv_query_device(context, &mut device) != 0
                || (libefa.query_device)(context, &mut efa, size_of::<DeviceAttr>() as u32) != 0
            {
                return Err("the device does not answer queries");
            } else if device.vendor_part_id == 0xefa0 {
                return Err("libefa shows only one of the rings in a CQ of part 0xefa0");
            } else if efa.device_caps & !libefa::KNOWN_DEVICE_CAPS != 0
                || !libefa.has_known_handles(context)
            {
                return Err(TOO_NEW);
            }
            let scratch = api.ibv_create_cq(context, 1, null_mut(), null_mut(), 0);
            if scratch.is_null() {
                return Err("the device has no CQ to spare");
            }
            let found = libefa.find_event_count(scratch);
            api.ibv_destroy_cq(scratch);
            let event_count_at = found?;
            let calls = &mut (*context).ops;
            STOCK.get_or_init(|| Stock(*calls));
            calls.post_send = Some(post::post_send);
            calls.post_recv = Some(post::post_recv);
            calls.poll_cq = Some(poll::poll_cq);
            calls.req_notify_cq = Some(poll::req_notify_cq);
            event_count_at
        };
        let qp_numbers = (device.max_qp as usize).min(1 << 16).next_power_of_two();
        Ok(Self {
            libefa,
            qp_numbers,
            event_count_at,
        })
    }

    /// Attaches a CQ, unless it is of an unknown kind. `thread_domain` is its parent domain if that has a thread domain, or null.
    ///
    /// # Safety
    /// The CQ is a new one of this context, and nothing else uses it yet.
    pub unsafe fn attach_cq(
        &self,
        cq: *mut ibv_cq,
        request: CqRequest,
        is_single_threaded: bool,
        thread_domain: *mut ibv_pd,
    ) -> Option<AttachedCq> {
        // SAFETY: the CQ is live and ours alone.
        unsafe {
            let ring = self.libefa.ring_of(cq)?;
            let is_known = ring.entry_size as usize == CQE_BYTES
                && ring.num_entries.is_power_of_two()
                && ring.buffer.cast::<Cqe>().is_aligned()
                && request.wc_flags & !libefa::KNOWN_WC_FLAGS == 0;
            is_known.then_some(())?;
            // A ring in a dma-buf need not be mapped.
            let (first, entries) = match ring.buffer.is_null() {
                true => (&raw const NO_ENTRY, 1),
                false => (ring.buffer.cast_const().cast(), ring.num_entries.into()),
            };
            let state = Arc::new(Cq {
                lock: Lock::new(true),
                is_single_threaded: is_single_threaded || !thread_domain.is_null(),
                thread_domain,
                ring: first,
                entries,
                doorbell: ring.doorbell,
                consumed: 0.into(),
                events: cq.cast::<u8>().add(self.event_count_at),
                listings: (0..2 * self.qp_numbers)
                    .map(|_| Default::default())
                    .collect(),
                current: Cell::new(NO_ENTRY),
            });
            *Cq::place(cq) = Arc::as_ptr(&state);
            poll::install(cq.cast(), (self.libefa.cq_from_ibv_cq_ex)(cq.cast()));
            Some(AttachedCq(state))
        }
    }

    /// Attaches a QP that was made with these limits.
    ///
    /// # Safety
    /// The QP is a new one of this context, and nothing else uses it yet.
    pub unsafe fn attach_qp(
        &self,
        qp: *mut ibv_qp,
        created: &ibv_qp_init_attr_ex,
        request: QpRequest,
    ) -> Result<AttachedQp, Unattached> {
        let (mut sq, mut rq) = (WqAttr::default(), WqAttr::default());
        // SAFETY: the QP is live and ours alone, and keeps its CQs alive, whose state is an `Arc`'s.
        unsafe {
            let share = |cq| {
                let state = Cq::of(cq).map(|_| *Cq::place(cq))?;
                Arc::increment_strong_count(state);
                Some(Arc::from_raw(state))
            };
            let cqs = match [(*qp).send_cq, (*qp).recv_cq].map(share) {
                [Some(sends), Some(receives)] => [sends, receives],
                [None, None] => return Err(Unattached::Left("its CQs are libefa's")),
                _ => return Err(Unattached::Unknown),
            };
            let errno =
                (self.libefa.query_qp_wqs)(qp, &mut sq, &mut rq, size_of::<WqAttr>() as u32);
            if errno != 0 || !is_known(&sq, &rq, created, request) {
                return Err(Unattached::Unknown);
            }
            let (cap, number, words) =
                (created.cap, (*qp).qp_num as u16, sq.entry_size as usize / 8);
            let lock = |cq: &Cq| Lock::new(cq.thread_domain != created.pd);
            let staging = std::vec![0u64; (sq.num_entries as usize + 1) * words].into_boxed_slice();
            let state = AttachedQp(Box::into_raw(Box::new(Qp {
                sends: SendQueue {
                    lock: lock(&cqs[0]),
                    ids: Ids::new(number, sq.num_entries),
                    ring: sq.buffer,
                    doorbell: sq.doorbell,
                    entries: sq.num_entries,
                    words,
                    max_batch: sq.max_batch,
                    max_buffers: cap.max_send_sge as usize,
                    max_inline: cap.max_inline_data as usize,
                    inline_writes: request.flags & libefa::INLINE_WRITE != 0,
                    implied_flags: if created.sq_sig_all != 0 {
                        IBV_SEND_SIGNALED
                    } else {
                        0
                    },
                    rung: Cell::new(0),
                    total: 0.into(),
                    // Zeroed by the allocator, so a QP that never stages has no pages for it.
                    staging: Box::from_raw(Box::into_raw(staging) as *mut [Cell<u64>]),
                    staged: Cell::new(0),
                    current: Cell::new(null_mut()),
                    errno: Cell::new(0),
                },
                receives: ReceiveQueue {
                    lock: lock(&cqs[1]),
                    ids: Ids::new(number, cap.max_recv_wr),
                    ring: rq.buffer.cast(),
                    doorbell: rq.doorbell,
                    mask: rq.num_entries.wrapping_sub(1),
                    max_buffers: cap.max_recv_sge as usize,
                    requests: Cell::new(0),
                    descriptors: Cell::new(0),
                    total: 0.into(),
                },
                cqs,
            })));
            (*state.0).list();
            *Qp::place(qp) = state.0;
            let extra = self
                .libefa
                .qp_from_ibv_qp_ex
                .map_or(null_mut(), |find| find(qp.cast()));
            wr::install(qp.cast(), extra);
            Ok(state)
        }
    }
}

/// Whether the calls here can serve such a QP, and stay inside its rings.
fn is_known(sq: &WqAttr, rq: &WqAttr, created: &ibv_qp_init_attr_ex, request: QpRequest) -> bool {
    const OPERATIONS: u32 = IBV_QP_EX_WITH_SEND
        | IBV_QP_EX_WITH_SEND_WITH_IMM
        | IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let cap = created.cap;
    let is_ring = |wq: &WqAttr| {
        wq.num_entries.is_power_of_two()
            && wq.num_entries <= wqe::MAX_RING_ENTRIES
            && wq.buffer.addr().is_multiple_of(64)
            && !wq.buffer.is_null()
    };
    let holds_inline = match sq.entry_size {
        wqe::NARROW_BYTES => {
            cap.max_inline_data <= wqe::NARROW_INLINE && request.flags & libefa::INLINE_WRITE == 0
        }
        wqe::WIDE_BYTES => cap.max_inline_data <= wqe::WIDE_INLINE,
        _ => false,
    };
    let holds_receives = is_ring(rq)
        && rq.entry_size as usize == wqe::DESCRIPTOR_BYTES
        && u64::from(cap.max_recv_wr) * u64::from(cap.max_recv_sge.max(1)) <= rq.num_entries.into();
    let has_operations = created.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
    is_ring(sq)
        && sq.max_batch != 0
        && holds_inline
        && cap.max_send_sge <= wqe::SEND_BUFFERS
        && (cap.max_recv_wr == 0 || holds_receives)
        && !(has_operations && created.send_ops_flags & !u64::from(OPERATIONS) != 0)
        && request.flags & !libefa::KNOWN_QP_FLAGS == 0
        && request.wr_flags & !libefa::WITH_HINTS == 0
}

/// Runs `work` under a lock, or without it if this thread may be its holder.
fn patiently(lock: &Lock, work: impl FnOnce()) {
    let is_held = lock.take_patiently();
    work();
    if is_held {
        lock.release();
    }
}

impl Qp {
    fn queues(&self) -> [(&Ids, &Cq, bool); 2] {
        [
            (&self.sends.ids, &self.cqs[0], false),
            (&self.receives.ids, &self.cqs[1], true),
        ]
    }

    /// Gives both queues ids that no entry in their CQs has, and lists them there.
    fn list(&self) {
        for (ids, cq, is_receive) in self.queues() {
            let listing = cq.listing(ids.qp_number, is_receive);
            ids.restart(listing.generation.fetch_add(1, Relaxed));
            listing
                .ids
                .store(core::ptr::from_ref(ids).cast_mut(), Release);
        }
    }

    /// Once this returns, no poll under a lock is looking at its ids.
    fn unlist(&self, hold: impl Fn(&Lock, &dyn Fn())) {
        for (ids, cq, is_receive) in self.queues() {
            let (listed, ours) = (
                &cq.listing(ids.qp_number, is_receive).ids,
                core::ptr::from_ref(ids).cast_mut(),
            );
            // Another thread may already have made a QP with this number.
            hold(&cq.lock, &|| {
                _ = listed.compare_exchange(ours, null_mut(), Relaxed, Relaxed)
            });
        }
    }
}

/// The state of a CQ. Drop it only once the CQ has gone.
pub struct AttachedCq(Arc<Cq>);

impl AttachedCq {
    /// The entries that have been polled.
    pub fn count(&self) -> u64 {
        self.0.consumed.load(Relaxed)
    }
}

/// The state of a QP. Drop it only once the QP has gone: that waits for polls of its CQs.
pub struct AttachedQp(*mut Qp);

impl AttachedQp {
    /// The sends and the receives that have been posted.
    pub fn counts(&self) -> [u64; 2] {
        // SAFETY: `self` owns the state, and any thread may read these.
        unsafe { [&(*self.0).sends.total, &(*self.0).receives.total] }
            .map(|total| total.load(Relaxed))
    }
}

impl Drop for AttachedQp {
    fn drop(&mut self) {
        // SAFETY: `self` owns the state, and once it is unlisted nothing leads to it.
        unsafe {
            (*self.0).unlist(|lock, work| lock.hold(work));
            drop(Box::from_raw(self.0));
        }
    }
}

/// Starts both rings afresh, after a QP has been reset.
///
/// # Safety
/// The QP is a live one of a context that has been taken.
pub unsafe fn restart(qp: *mut ibv_qp) {
    // SAFETY: the QP is live.
    let Some(state) = (unsafe { Qp::of(qp) }) else {
        return;
    };
    let Qp {
        sends, receives, ..
    } = state;
    state.unlist(|lock, work| patiently(lock, work));
    patiently(&sends.lock, || {
        patiently(&receives.lock, || {
            for counter in [
                &sends.rung,
                &sends.staged,
                &receives.requests,
                &receives.descriptors,
            ] {
                counter.set(0);
            }
            state.list();
        })
    });
}

/// Destroys a new QP that neither can drive, and gives the `errno` of an unknown feature.
///
/// # Safety
/// The program has not been given the QP.
pub unsafe fn withdraw_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: nothing else knows the QP.
    let _unreachable_anyway = api().map(|api| unsafe { api.ibv_destroy_qp(qp) });
    libc::EOPNOTSUPP
}

/// As [`withdraw_qp`].
///
/// # Safety
/// The program has not been given the CQ.
pub unsafe fn withdraw_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: nothing else knows the CQ.
    let _unreachable_anyway = api().map(|api| unsafe { api.ibv_destroy_cq(cq) });
    libc::EOPNOTSUPP
}
