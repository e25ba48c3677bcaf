//! Attaching, resetting and detaching QPs.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::mem::offset_of;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::{Acquire, Release};
use std::boxed::Box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::builder::{self, Draft};
use super::context::{self, Undecided};
use super::cq::{self, Cq};
use super::create::Home;
use super::lock::Lock;
use super::quick::Quick;
use super::send::{Rules, Sender};
use super::srq::{self, Srq};
use super::{Register, expose};
use crate::queue::send::unchecked::UncheckedQueue;
use crate::verbs::Error;
use crate::verbs::error::{matching, status};
use crate::verbs::handle::{Lines, api};
use crate::verbs::sys::*;
use crate::{AttachError, ReceiveQueue, ReceiveRing, SendRing};

/// A work queue, behind its lock.
pub(super) struct Side<Q> {
    queue: UnsafeCell<Q>,
    pub lock: Lock,
    _storage: Lines,
}

// SAFETY: the queue is behind the lock, or is used by one thread at a time.
unsafe impl<Q> Sync for Side<Q> {}

impl<Q> Side<Q> {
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

    /// For counts alone. It takes no lock, so that a program can exit in mid-post.
    pub unsafe fn peek(&self) -> &Q {
        // SAFETY: passed on to the caller.
        unsafe { &*self.queue.get() }
    }
}

/// A side is absent if it stays with libmlx5, or if the QP has none.
pub(super) struct Qp {
    pub send: Option<Side<Sender>>,
    pub receive: Option<Side<ReceiveQueue<'static>>>,
    /// Receives before the last reset.
    earlier_receives: UnsafeCell<u64>,
    home: Option<Home>,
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
    pub unsafe fn sender_of<'q>(qp: *mut ibv_qp) -> &'q Side<Sender> {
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

pub(super) unsafe fn rings_of(qp: *mut ibv_qp) -> Result<mlx5dv_qp, Error> {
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

unsafe fn sender(
    qp: *mut ibv_qp,
    rings: &mlx5dv_qp,
    settings: Settings,
) -> Result<Side<Sender>, Error> {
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
        let rules = Rules::new((*qp).qp_type, &limits, signal_all, context.trials().atomics);
        let sender = Sender {
            queue: UncheckedQueue::new(&ring, storage.lend())?,
            quick: Quick::table(&rules, settings.register.is_contended),
            rules,
            draft: Draft::new(&settings.register),
            register: settings.register,
        };
        Ok(Side::new(sender, storage, settings.single_threaded))
    }
}

unsafe fn receiver(
    qp_number: u32,
    rings: &mlx5dv_qp,
    single_threaded: bool,
) -> Result<Side<ReceiveQueue<'static>>, Error> {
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
    Ok(Side::new(queue, storage, single_threaded))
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
            "the verbs-shaped calls serve only RC, UC and UD QPs",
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
        let send = send_cq.map(|_| sender(qp, &rings, settings)).transpose()?;
        let receive = receive_cq
            .map(|_| receiver(number, &rings, single_threaded))
            .transpose()?;
        let made = Box::new(Qp {
            send,
            receive,
            earlier_receives: UnsafeCell::new(0),
            home: None,
            _cqs: cqs,
            stock: qp.byte_add(FIRST_CALL).cast::<[usize; CALLS]>().read(),
        });
        made.announce(qp);
        let has_sender = made.send.is_some();
        state(qp).store(Box::into_raw(made), Release);
        if has_sender {
            builder::install(qp.cast());
        }
    }
    Ok(())
}

impl Qp {
    /// Nothing is posting.
    unsafe fn announce(&self, qp: *mut ibv_qp) {
        // SAFETY: a side is attached only if its CQ is, and that is kept.
        unsafe {
            if let Some(side) = &self.send {
                Cq::of_attached((*qp).send_cq).announce(side.get().queue.listing());
            }
            if let Some(side) = &self.receive {
                Cq::of_attached((*qp).recv_cq).announce(side.get().listing());
            }
            if let Some((srq, cq)) = Srq::keep((*qp).srq).zip(Cq::keep((*qp).recv_cq)) {
                srq.join(&cq, (*qp).qp_num);
            }
        }
    }
}

/// Gives an attached QP the domain that it was created in, for [`destroy`] to find.
pub unsafe fn keep_home(qp: *mut ibv_qp, home: Option<Home>) {
    // SAFETY: the QP is attached, and nothing else uses it yet.
    unsafe { (*state(qp).load(Acquire)).home = home };
}

/// Leaves a QP of a context that has been taken to libmlx5, for good.
pub unsafe fn leave(qp: *mut ibv_qp) {
    // SAFETY: passed on to the caller.
    unsafe { state(qp) }.store(core::ptr::without_provenance_mut(LEFT), Release);
}

unsafe fn attached<'q>(qp: *mut ibv_qp) -> Option<&'q Qp> {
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

/// The sends and the receives that have been posted to a QP through ringbell.
pub unsafe fn counts(qp: *mut ibv_qp) -> [u64; 2] {
    // SAFETY: only counts are read, and a stale one does no harm.
    unsafe {
        attached(qp).map_or([0, 0], |state| {
            let sends = state
                .send
                .as_ref()
                .map_or(0, |side| side.peek().queue.rung());
            let receives = state
                .receive
                .as_ref()
                .map_or(0, |side| side.peek().posted());
            [sends, receives + *state.earlier_receives.get()]
        })
    }
}

/// Removes a QP that has been reset, and its entries, from those of its CQs that are attached.
unsafe fn expel(qp: *mut ibv_qp) {
    // SAFETY: passed on to the caller.
    unsafe {
        let (srq, [send_cq, receive_cq]) = ((*qp).srq, [(*qp).send_cq, (*qp).recv_cq]);
        let on_stock_srq = !srq.is_null() && !srq::is_attached(srq);
        let cqs = [
            Some(receive_cq),
            Some(send_cq).filter(|&cq| cq != receive_cq),
        ];
        for cq in cqs.into_iter().flatten().filter(|&cq| has_attached(cq)) {
            Cq::of_attached(cq).expel((*qp).qp_num, on_stock_srq);
        }
    }
}

unsafe fn has_attached(cq: *mut ibv_cq) -> bool {
    // SAFETY: the caller gives a CQ that is null or live.
    !cq.is_null() && unsafe { cq::is_attached(cq) }
}

/// Runs `change`, which may move any QP to RTS. libmlx5 then puts its own `wr_complete` back, which
/// would strand a batch that is being built.
pub unsafe fn sparing_batch(qp: *mut ibv_qp, change: impl FnOnce() -> c_int) -> c_int {
    // The batch may be this thread's own, and then the lock never comes free.
    const PATIENCE: Duration = Duration::from_millis(50);
    // SAFETY: the caller gives a live QP, and libmlx5 makes every QP an extended one.
    unsafe {
        let Some(side) = attached(qp).and_then(|state| state.send.as_ref()) else {
            return change();
        };
        let deadline = Instant::now() + PATIENCE;
        let is_held = loop {
            let taken = side.lock.try_take();
            if taken || Instant::now() > deadline {
                break taken;
            }
            std::thread::yield_now();
        };
        let call = &raw mut (*qp.cast::<ibv_qp_ex>()).wr_complete;
        let before = call.read();
        let errno = change();
        call.write(before);
        if is_held {
            side.lock.release();
        }
        errno
    }
}

/// `ibv_modify_qp`, for any QP.
pub unsafe fn modify(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
) -> Result<c_int, Error> {
    let api = api()?;
    // SAFETY: the caller vouches for both. The queues are restarted under their locks.
    unsafe {
        let change = || api.ibv_modify_qp(qp, attributes, mask);
        match (mask as u32 & IBV_QP_STATE != 0).then(|| (*attributes).qp_state) {
            Some(IBV_QPS_RESET) => {}
            Some(IBV_QPS_RTS) => return Ok(sparing_batch(qp, change)),
            _ => return Ok(change()),
        }
        let state = attached(qp);
        let (send, receive) =
            state.map_or((None, None), |it| (it.send.as_ref(), it.receive.as_ref()));
        let locks = [send.map(|side| &side.lock), receive.map(|side| &side.lock)];
        locks.iter().flatten().for_each(|lock| lock.take());
        let errno = change();
        if errno == 0 {
            // Another thread may hold a CQ's lock, and be waiting to post.
            locks.iter().flatten().for_each(|lock| lock.release());
            expel(qp);
            locks.iter().flatten().for_each(|lock| lock.take());
            if let Some(side) = send {
                side.get().queue.restart();
            }
            if let Some((state, side)) = state.zip(receive) {
                *state.earlier_receives.get() += side.get().posted();
                side.get().restart();
            }
            state.inspect(|state| state.announce(qp));
        }
        locks.iter().flatten().for_each(|lock| lock.release());
        Ok(errno)
    }
}

/// Resets a QP that ringbell has anything to do with, and forgets it.
unsafe fn release(qp: *mut ibv_qp) -> Result<Option<Home>, Error> {
    // SAFETY: nothing else uses the QP during the call, and it gives up the box of `attach`.
    unsafe {
        if !has_attached((*qp).send_cq) && !has_attached((*qp).recv_cq) && !is_attached(qp) {
            return Ok(None);
        }
        let mut reset = ibv_qp_attr {
            qp_state: IBV_QPS_RESET,
            ..Default::default()
        };
        // A DC target cannot be reset, and any other QP refuses only if the device has stopped.
        if (*qp).qp_type != IBV_QPT_DRIVER || (*qp).state > IBV_QPS_RTR {
            api()?.ibv_modify_qp(qp, &mut reset, IBV_QP_STATE as _);
        }
        expel(qp);
        if !is_attached(qp) {
            return Ok(None);
        }
        let state = Box::from_raw(state(qp).swap(core::ptr::null_mut(), Release));
        // The reset has given libmlx5's `wr_complete` back already.
        let refusing = (*qp.cast::<ibv_qp_ex>()).wr_complete;
        qp.byte_add(FIRST_CALL)
            .cast::<[usize; CALLS]>()
            .write(state.stock);
        (*qp.cast::<ibv_qp_ex>()).wr_complete = refusing;
        Ok(state.home)
    }
}

/// Resets an attached QP, which brings libmlx5's indices and ours together, and gives it back.
pub unsafe fn detach(qp: *mut ibv_qp) -> Result<(), Error> {
    // SAFETY: passed on to the caller.
    unsafe {
        matching(
            attached(qp).ok_or(AttachError::NotAttached)?.home.is_none(),
            "libmlx5 cannot go on with a QP that has a register from ringbell: destroy it instead",
        )?;
        release(qp).map(drop)
    }
}

/// `ibv_destroy_qp`, for any QP. `home` is from its creation, unless the QP keeps that itself. If
/// the QP cannot be destroyed it has been reset and left to libmlx5, and the home comes back.
pub unsafe fn destroy(qp: *mut ibv_qp, home: &mut Option<Home>) -> Result<c_int, Error> {
    // SAFETY: passed on to the caller.
    unsafe {
        *home = release(qp)?.or(home.take());
        let shown = (*qp).pd;
        (*qp).pd = home.as_ref().map_or(shown, Home::parent);
        let errno = api()?.ibv_destroy_qp(qp);
        match errno {
            0 => *home = None,
            _ => (*qp).pd = shown,
        }
        Ok(errno)
    }
}
