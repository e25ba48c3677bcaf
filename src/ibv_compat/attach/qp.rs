//! Attaching a QP, or leaving it to libmlx5.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::boxed::Box;
use std::sync::Arc;

use crate::error::AttachError;
use crate::ibv_compat::attach::{cq, raw_queues, srq};
use crate::ibv_compat::calls::{post_send, wr};
use crate::ibv_compat::libmlx5_layout::qp_spare;
use crate::ibv_compat::lock::Lock;
use crate::ibv_compat::objects::context;
use crate::ibv_compat::objects::cq::Cq;
use crate::ibv_compat::objects::domain::QpDomain;
use crate::ibv_compat::objects::doorbell::Register;
use crate::ibv_compat::objects::listing::Listing;
use crate::ibv_compat::objects::qp::{CALLS, FIRST_CALL, LEFT, Qp, attached};
use crate::ibv_compat::objects::sq::{Draft, Rules, Sq};
use crate::ibv_compat::objects::work_queue::WorkQueue;
use crate::mlx5::SND_DBR;
use crate::mlx5::wqe::MAX_RING_ENTRIES;
use crate::queue::geometry::scatter_ring;
use crate::queue::rq::{ReceiveQueue, ReceiveRing};
use crate::queue::send::ring::SendRing;
use crate::untyped::verbs_queue::VerbsQueue;
use crate::verbs::error::{Error, ensure_match, status};
use crate::verbs::exposed;
use crate::verbs::handle::{Lines, api};
use crate::verbs::sys::*;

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

/// # Safety
/// The QP is live.
unsafe fn query(qp: *mut ibv_qp) -> Result<(ibv_qp_cap, bool), Error> {
    let mut initial = ibv_qp_init_attr::default();
    // SAFETY: the QP is live, and both outputs are writable.
    let code =
        unsafe { api()?.ibv_query_qp(qp, &mut Default::default(), IBV_QP_CAP as _, &mut initial) };
    status("ibv_query_qp", code).map(|()| (initial.cap, initial.sq_sig_all != 0))
}

/// # Safety
/// The QP is a new one whose send CQ is attached, and `rings` are its own.
unsafe fn new_sq(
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
            record: rings.dbrec.wrapping_add(SND_DBR),
            depth: limits.max_send_wr.min(rings.sq.wqe_cnt),
            max_slices: 1,
            windows: context.windows,
            ..Default::default()
        };
        let storage = Lines::new(VerbsQueue::lines(ring.blocks));
        let rules = Rules::new((*qp).qp_type, &limits, signal_all, context.probed().atomics);
        let sq = Sq {
            queue: VerbsQueue::new(&ring, storage.lend())?,
            fast_paths: post_send::fast_paths(&rules, settings.register.needs_care),
            rules,
            draft: Draft::new(&settings.register),
            register: settings.register,
        };
        Ok(WorkQueue::new(sq, storage, settings.single_threaded))
    }
}

/// # Safety
/// `rings` are those of the new QP of this number, which outlives the result.
unsafe fn new_rq(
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
    let queue = unsafe { ReceiveQueue::new(&ring, storage.lend()) }?;
    Ok(WorkQueue::new(queue, storage, single_threaded))
}

/// Takes over those work queues of a new QP whose CQs are attached. If it fails, nothing has changed.
///
/// # Safety
/// The QP is a live one of a context that has been taken. Nothing has been posted to it, and
/// nothing posts during the call.
pub unsafe fn attach(qp: *mut ibv_qp, settings: Settings) -> Result<(), Error> {
    // SAFETY: the QP is libmlx5's. Each queue is announced to its own CQ, and is expelled before it
    // drops.
    unsafe {
        let (number, single_threaded) = ((*qp).qp_num, settings.single_threaded);
        ensure_match(
            serves((*qp).qp_type),
            "ringbell's verbs calls serve only RC, UC and UD QPs",
        )?;
        if !qp_spare::<Qp>(qp).load(Acquire).is_null() {
            return Err(AttachError::DuplicateQueue(number).into());
        }
        let (rings, cqs) = (
            exposed::qp(qp)?,
            [(*qp).send_cq, (*qp).recv_cq].map(|cq| Cq::keep(cq)),
        );
        let send_cq = cqs[0].as_ref().filter(|_| rings.sq.wqe_cnt != 0);
        let receive_cq = cqs[1].as_ref().filter(|_| rings.rq.wqe_cnt != 0);
        let sq = send_cq.map(|_| new_sq(qp, &rings, settings)).transpose()?;
        let rq = receive_cq
            .map(|_| new_rq(number, &rings, single_threaded))
            .transpose()?;
        let made = Box::new(Qp {
            stock_receives: Lock::new(!single_threaded),
            listings: [
                sq.as_ref()
                    .map(|it| Listing::sender((*qp).qp_num, it.get().queue.ledger())),
                rq.as_ref()
                    .map(|it| Listing::receiver((*qp).qp_num, it.get().ledger)),
            ],
            sends: sq.as_ref().map(|it| it.get().queue.tally.clone()),
            sq,
            rq,
            earlier_receives: 0.into(),
            owes_restart: false.into(),
            domain: None,
            _cqs: cqs,
            stock: qp.byte_add(FIRST_CALL).cast::<[usize; CALLS]>().read(),
        });
        made.announce(qp);
        srq::join(qp);
        let has_sq = made.sq.is_some();
        qp_spare::<Qp>(qp).store(Box::into_raw(made), Release);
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
    let mlx5dv_qp { sq, rq, .. } = unsafe { exposed::qp(qp) }?;
    if rq.wqe_cnt != 0 {
        scatter_ring(rq.buf.cast(), rq.wqe_cnt, rq.stride)?;
    }
    ensure_match(
        sq.wqe_cnt.max(rq.wqe_cnt) <= MAX_RING_ENTRIES,
        "it has a ring of more than 32768 entries",
    )
}

/// Gives an attached QP the domain that it was created in, for its destruction.
///
/// # Safety
/// The QP is attached, and nothing else uses it yet.
pub unsafe fn keep_domain(qp: *mut ibv_qp, domain: Option<QpDomain>) {
    // SAFETY: an attached QP holds its state, of which there is no other user.
    unsafe { (*qp_spare::<Qp>(qp).load(Acquire)).domain = domain };
}

/// Leaves a QP to libmlx5 for good.
///
/// # Safety
/// The QP is a live one of a context that has been taken, and is not attached.
pub unsafe fn leave(qp: *mut ibv_qp) {
    // SAFETY: the QP is libmlx5's.
    unsafe { qp_spare::<Qp>(qp) }.store(core::ptr::without_provenance_mut(LEFT), Release);
}

/// Tells the CQs of a new QP that libmlx5 drives it.
///
/// # Safety
/// The QP is a live one of a context that has been taken.
pub unsafe fn note_unattached(qp: *mut ibv_qp) {
    // SAFETY: the QP keeps its CQs alive, and they are libmlx5's.
    unsafe {
        cq::note_other_queue((*qp).send_cq);
        cq::note_other_queue((*qp).recv_cq);
        raw_queues::count_qp(qp, 1);
    }
}

/// Whether a QP of any device is attached.
///
/// # Safety
/// The QP is live.
pub unsafe fn is_attached(qp: *mut ibv_qp) -> bool {
    // SAFETY: the QP is live, and its state is not used.
    unsafe { attached(qp) }.is_some()
}

/// Whether the send queue of a QP of any device is attached.
///
/// # Safety
/// The QP is live.
pub unsafe fn sends_through_ringbell(qp: *mut ibv_qp) -> bool {
    // SAFETY: the QP is live, and keeps its state.
    unsafe { attached(qp) }.is_some_and(|state| state.sq.is_some())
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
