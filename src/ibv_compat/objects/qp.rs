//! The state of an attached QP, and attaching one.

use core::cell::UnsafeCell;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};
use std::boxed::Box;
use std::sync::Arc;

use crate::ibv_compat::attach::create::QpDomain;
use crate::ibv_compat::calls::post_send::FastPath;
use crate::ibv_compat::calls::wr::{self, Draft};
use crate::ibv_compat::lock::Lock;
use crate::ibv_compat::objects::context::{self, Undecided};
use crate::ibv_compat::objects::cq::Cq;
use crate::ibv_compat::objects::doorbell::Register;
use crate::ibv_compat::objects::sq::{Rules, Sq};
use crate::ibv_compat::objects::srq;
use crate::queue::completion::verbs_rules::Listing;
use crate::queue::send::unchecked::{Tally, UncheckedQueue};
use crate::verbs::Error;
use crate::verbs::error::{matching, status};
use crate::verbs::handle::expose;
use crate::verbs::handle::{Lines, api};
use crate::verbs::sys::*;
use crate::{AttachError, ReceiveQueue, ReceiveRing, SendRing};

/// A work queue, behind its lock.
pub(crate) struct WorkQueue<Q> {
    queue: UnsafeCell<Q>,
    pub lock: Lock,
    _storage: Lines,
}

// SAFETY: the queue is behind the lock, or is used by one thread at a time.
unsafe impl<Q> Sync for WorkQueue<Q> {}

impl<Q> WorkQueue<Q> {
    pub fn new(queue: Q, storage: Lines, single_threaded: bool) -> Self {
        Self {
            queue: UnsafeCell::new(queue),
            lock: Lock::new(!single_threaded),
            _storage: storage,
        }
    }

    /// The caller holds the lock.
    #[inline(always)]
    pub unsafe fn get<'q>(&self) -> &'q mut Q {
        // SAFETY: passed on to the caller.
        unsafe { &mut *self.queue.get() }
    }
}

/// A side is absent if it stays with libmlx5, or if the QP has none.
pub(crate) struct Qp {
    pub send: Option<WorkQueue<Sq>>,
    pub receive: Option<WorkQueue<ReceiveQueue<'static>>>,
    /// For receives that stay with libmlx5, which takes no lock in the thread domain of a home.
    pub stock_receives: Lock,
    /// Of the two sides. They and the tally can be read without a side's lock.
    listings: [Option<Listing>; 2],
    sends: Option<Arc<Tally>>,
    /// Receives before the last reset.
    earlier_receives: AtomicU64,
    pub home: Option<QpDomain>,
    _cqs: [Option<Arc<Cq>>; 2],
    /// The extended calls as they were.
    stock: [usize; CALLS],
}

/// Older releases of libmlx5 end the extended QP after `wr_abort`.
const FIRST_CALL: usize = offset_of!(ibv_qp_ex, wr_atomic_cmp_swp);
const CALLS: usize = (offset_of!(ibv_qp_ex, wr_abort) - FIRST_CALL) / size_of::<usize>() + 1;

/// Smaller values of the state's place are no pointers. This one means libmlx5's for good.
const LEFT: usize = 0x8000;

/// libmlx5 makes every QP an extended one. It leaves `comp_mask` at 0, which now holds the state.
#[inline(always)]
unsafe fn state<'q>(qp: *mut ibv_qp) -> &'q AtomicPtr<Qp> {
    // SAFETY: the field is within every QP of libmlx5, and has a pointer's size.
    unsafe { AtomicPtr::from_ptr((&raw mut (*qp.cast::<ibv_qp_ex>()).comp_mask).cast()) }
}

impl Qp {
    /// The QP is one of a context that has been taken.
    #[inline(always)]
    pub unsafe fn of<'q>(qp: *mut ibv_qp) -> Option<&'q Self> {
        // SAFETY: `attach` put a box there.
        unsafe {
            let state = state(qp).load(Acquire);
            (state.addr() > LEFT).then(|| &*state)
        }
    }

    /// The QP's send queue is attached.
    #[inline(always)]
    pub unsafe fn sq_of<'q>(qp: *mut ibv_qp) -> &'q WorkQueue<Sq> {
        // SAFETY: passed on to the caller. Through a slice, no test of the option is left behind.
        unsafe { &*(*state(qp).as_ptr().read()).send.as_slice().as_ptr() }
    }

    /// As [`of`](Self::of), once the context's owner has had its say.
    pub unsafe fn decided<'q>(qp: *mut ibv_qp) -> Option<&'q Self> {
        // SAFETY: passed on to the caller.
        unsafe {
            if state(qp).load(Acquire).is_null()
                && let Some(decide) = context::of((*qp).context).decide
            {
                decide(Undecided::Qp(qp));
            }
            Self::of(qp)
        }
    }
}

pub(crate) unsafe fn rings_of(qp: *mut ibv_qp) -> Result<mlx5dv_qp, Error> {
    let (mut request, mut rings) = (mlx5dv_obj::default(), mlx5dv_qp::default());
    (request.qp.in_, request.qp.out) = (qp, &raw mut rings);
    // SAFETY: the QP is live, and the output is zeroed.
    unsafe { expose(request, MLX5DV_OBJ_QP) }.map(|()| rings)
}

/// How a QP is attached.
pub struct Settings {
    /// One thread at a time posts to it.
    pub single_threaded: bool,
    /// Its doorbell register.
    pub register: Arc<Register>,
    /// What creating it gave, and `sq_sig_all`. Without, the kernel is asked.
    pub created: Option<(ibv_qp_cap, bool)>,
}

/// Whether the calls here serve this transport.
pub fn serves(transport: ibv_qp_type) -> bool {
    matches!(transport, IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD)
}

unsafe fn query(qp: *mut ibv_qp) -> Result<(ibv_qp_cap, bool), Error> {
    let mut initial = ibv_qp_init_attr::default();
    // SAFETY: the QP is live, and both outputs are writable.
    let code =
        unsafe { api()?.ibv_query_qp(qp, &mut Default::default(), IBV_QP_CAP as _, &mut initial) };
    status("ibv_query_qp", code).map(|()| (initial.cap, initial.sq_sig_all != 0))
}

unsafe fn sq(
    qp: *mut ibv_qp,
    rings: &mlx5dv_qp,
    settings: Settings,
) -> Result<WorkQueue<Sq>, Error> {
    // SAFETY: the QP is live, and its CQ is attached, so its context is prepared. The ring is as
    // libmlx5 described it, and the storage is kept with it.
    unsafe {
        let (limits, signal_all) = settings.created.map_or_else(|| query(qp), Ok)?;
        let context = context::of((*qp).context);
        let ring = SendRing {
            qp_number: (*qp).qp_num,
            buffer: rings.sq.buf.cast(),
            blocks: rings.sq.wqe_cnt,
            record: rings.dbrec.wrapping_add(1),
            depth: limits.max_send_wr.min(rings.sq.wqe_cnt),
            max_slices: 1,
            windows: context.windows,
            ..Default::default()
        };
        let storage = Lines::new(UncheckedQueue::lines(ring.blocks));
        let rules = Rules::new((*qp).qp_type, &limits, signal_all, context.probed().atomics);
        let sq = Sq {
            queue: UncheckedQueue::new(&ring, storage.lend())?,
            quick: FastPath::table(&rules, settings.register.needs_care),
            rules,
            draft: Draft::new(&settings.register),
            register: settings.register,
        };
        Ok(WorkQueue::new(sq, storage, settings.single_threaded))
    }
}

unsafe fn receiver(
    qp_number: u32,
    rings: &mlx5dv_qp,
    single_threaded: bool,
) -> Result<WorkQueue<ReceiveQueue<'static>>, Error> {
    let ring = ReceiveRing {
        qp_number,
        buffer: rings.rq.buf.cast(),
        entries: rings.rq.wqe_cnt,
        entry_bytes: rings.rq.stride,
        record: rings.dbrec,
        depth: rings.rq.wqe_cnt,
        ..Default::default()
    };
    let storage = Lines::new(ReceiveRing::lines(ring.entries));
    // SAFETY: the ring is as libmlx5 described it, and the storage is kept with it.
    let queue = unsafe { ReceiveQueue::unlisted(&ring, storage.lend()) }?;
    Ok(WorkQueue::new(queue, storage, single_threaded))
}

/// Takes over those work queues of a new QP whose CQs are attached. If it fails, nothing has changed.
pub unsafe fn attach(qp: *mut ibv_qp, settings: Settings) -> Result<(), Error> {
    // SAFETY: the QP is live, and `take` shows that it is libmlx5's. Each queue is announced to its
    // own CQ, and is expelled before it drops.
    unsafe {
        context::take((*qp).context, None)?;
        let (number, single_threaded) = ((*qp).qp_num, settings.single_threaded);
        matching(
            serves((*qp).qp_type),
            "ringbell's verbs calls serve only RC, UC and UD QPs",
        )?;
        if !state(qp).load(Acquire).is_null() {
            return Err(AttachError::DuplicateQueue(number).into());
        }
        let (rings, cqs) = (
            rings_of(qp)?,
            [(*qp).send_cq, (*qp).recv_cq].map(|cq| Cq::keep(cq)),
        );
        let send_cq = cqs[0].as_ref().filter(|_| rings.sq.wqe_cnt != 0);
        let receive_cq = cqs[1].as_ref().filter(|_| rings.rq.wqe_cnt != 0);
        let send = send_cq.map(|_| sq(qp, &rings, settings)).transpose()?;
        let receive = receive_cq
            .map(|_| receiver(number, &rings, single_threaded))
            .transpose()?;
        let made = Box::new(Qp {
            stock_receives: Lock::new(!single_threaded),
            listings: [
                send.as_ref().map(|side| side.get().queue.listing()),
                receive.as_ref().map(|side| side.get().listing()),
            ],
            sends: send.as_ref().map(|side| side.get().queue.tally.clone()),
            send,
            receive,
            earlier_receives: 0.into(),
            home: None,
            _cqs: cqs,
            stock: qp.byte_add(FIRST_CALL).cast::<[usize; CALLS]>().read(),
        });
        made.announce(qp);
        srq::join(qp);
        let has_sq = made.send.is_some();
        state(qp).store(Box::into_raw(made), Release);
        if has_sq {
            wr::install(qp.cast());
        }
    }
    Ok(())
}

/// Refuses a new QP whose rings [`attach`] would.
///
/// # Safety
/// The QP is a live one of libmlx5.
pub(crate) unsafe fn check_rings(qp: *mut ibv_qp) -> Result<(), Error> {
    // SAFETY: the QP is live.
    let mlx5dv_qp { sq, rq, .. } = unsafe { rings_of(qp) }?;
    if rq.wqe_cnt != 0 {
        crate::queue::receive::scatter_ring(rq.buf.cast(), rq.wqe_cnt, rq.stride)?;
    }
    matching(
        sq.wqe_cnt.max(rq.wqe_cnt) <= crate::mlx5::wqe::MAX_RING_ENTRIES,
        "it has a ring of more than 32768 entries",
    )
}

impl Qp {
    /// Tells the CQs of the work queues.
    ///
    /// # Safety
    /// This is the state of `qp`, which is expelled from its CQs before this drops.
    pub unsafe fn announce(&self, qp: *mut ibv_qp) {
        // SAFETY: a side is attached only if its CQ is, and that is kept.
        unsafe {
            for (cq, listing) in [(*qp).send_cq, (*qp).recv_cq]
                .into_iter()
                .zip(self.listings)
            {
                if let Some((listing, cq)) = listing.and_then(|it| Some((it, Cq::of(cq)?))) {
                    cq.announce(listing);
                }
            }
        }
    }

    /// Starts both work queues from index 0.
    ///
    /// # Safety
    /// The QP is in the RESET state, and its entries have been purged.
    pub unsafe fn restart(&self) {
        if let Some(side) = &self.send {
            // SAFETY: the lock is held.
            side.lock.hold(|| unsafe { side.get() }.queue.restart());
        }
        if let Some(side) = &self.receive {
            side.lock.hold(|| {
                // SAFETY: the lock is held.
                let queue = unsafe { side.get() };
                let posted = queue.posted();
                queue.restart();
                self.earlier_receives.fetch_add(posted, Relaxed);
            });
        }
    }

    /// The box of [`attach`], for whoever destroys the QP. It is null for any other QP.
    ///
    /// # Safety
    /// The QP is a live one of a context that has been taken.
    pub unsafe fn boxed(qp: *mut ibv_qp) -> *mut Self {
        // SAFETY: the QP is libmlx5's.
        let state = unsafe { state(qp) }.load(Acquire);
        match state.addr() > LEFT {
            true => state,
            false => core::ptr::null_mut(),
        }
    }

    /// Drops the state, and puts libmlx5's calls back.
    ///
    /// # Safety
    /// The QP is attached, has just been reset and expelled, and nothing else uses it.
    pub unsafe fn give_back(qp: *mut ibv_qp) {
        // SAFETY: the QP gives up the box of `attach`, and the calls are within it.
        unsafe {
            let state = Box::from_raw(state(qp).swap(core::ptr::null_mut(), Release));
            // The reset has given libmlx5's `wr_complete` back already.
            let refusing = (*qp.cast::<ibv_qp_ex>()).wr_complete;
            (qp.byte_add(FIRST_CALL).cast::<[usize; CALLS]>()).write(state.stock);
            (*qp.cast::<ibv_qp_ex>()).wr_complete = refusing;
        }
    }
}

/// Gives an attached QP the domain that it was created in, for its destruction.
pub unsafe fn keep_home(qp: *mut ibv_qp, home: Option<QpDomain>) {
    // SAFETY: the QP is attached, and nothing else uses it yet.
    unsafe { (*state(qp).load(Acquire)).home = home };
}

/// Leaves a QP of a context that has been taken to libmlx5, for good.
pub unsafe fn leave(qp: *mut ibv_qp) {
    // SAFETY: passed on to the caller.
    unsafe { state(qp) }.store(core::ptr::without_provenance_mut(LEFT), Release);
}

pub(crate) unsafe fn attached<'q>(qp: *mut ibv_qp) -> Option<&'q Qp> {
    // SAFETY: only libmlx5's contexts are taken.
    unsafe { context::is_taken((*qp).context).then(|| Qp::of(qp))? }
}

/// Whether a QP of any device is attached.
pub unsafe fn is_attached(qp: *mut ibv_qp) -> bool {
    // SAFETY: passed on to the caller.
    unsafe { attached(qp) }.is_some()
}

/// Whether the send queue of a QP of any device is attached.
pub unsafe fn sends_through_ringbell(qp: *mut ibv_qp) -> bool {
    // SAFETY: passed on to the caller.
    unsafe { attached(qp) }.is_some_and(|state| state.send.is_some())
}

/// The sends and the receives that have been posted to a QP through ringbell. It takes no lock, so
/// that a program can exit in mid-post.
///
/// # Safety
/// The QP is live.
pub unsafe fn counts(qp: *mut ibv_qp) -> [u64; 2] {
    // SAFETY: the QP is live, and keeps its state.
    unsafe { attached(qp) }.map_or([0, 0], |state| {
        let earlier = state.earlier_receives.load(Relaxed);
        [
            state.sends.as_ref().map_or(0, |tally| tally.rung()),
            earlier + state.listings[1].map_or(0, |it| it.receives()),
        ]
    })
}
