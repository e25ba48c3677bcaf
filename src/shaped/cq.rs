//! Attaching, resizing and detaching completion queues, and keeping their lists of work queues.

use core::cell::UnsafeCell;
use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};
use std::vec::Vec;

use super::interpreter::Interpreter;
use super::lock::Lock;
use super::srq::Srq;
use super::{context, locked, memory, poll};
use crate::queue::completion::verbs_rules::{Listing, VerbsRules};
use crate::verbs::error::matching;
use crate::verbs::handle::{Lines, api};
use crate::verbs::{Error, sys};
use crate::{AttachError, Capacity, CompletionQueue, CompletionRing, RegionTable};

// libmlx5 makes every CQ an extended one. It leaves `comp_mask` at 0, which now holds these.
const ATTACHED: u32 = 0x5242_0001;
const LEFT: u32 = 0x5242_0002;

pub(super) struct Cq {
    pub lock: Lock,
    poller: UnsafeCell<Poller>,
    /// Queues join from any thread, and even in the middle of a poll. The poller lists them when it
    /// meets their first entry.
    arrivals: Mutex<Vec<Listing>>,
    /// The shared queue of each QP that has an attached one.
    pub sharers: Mutex<HashMap<u32, Arc<Srq>>>,
    /// Held while libmlx5 uses its private index.
    pub lent: Mutex<()>,
    /// The program may be polling the ring by itself, so no entry is removed.
    keeps_entries: AtomicBool,
    pub record: *mut u32,
    pub raw: *mut sys::ibv_cq,
    /// The extended calls as they were.
    stock: sys::ibv_cq_ex,
}

// SAFETY: the poller is behind the lock, or is used by one thread at a time.
unsafe impl Sync for Cq {}
// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for Cq {}

pub(super) struct Poller {
    pub core: CompletionQueue<'static>,
    pub current: poll::Current,
    pub counts: Counts,
    /// Entries of this ring that were no completion of ringbell's.
    pub passed_over: u64,
    storage: Lines,
    room: usize,
    interpreter: Option<Interpreter>,
}

/// The completions that a queue has given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Those that ringbell read.
    pub ours: u64,
    /// Those of QPs that libmlx5 drives.
    pub libmlx5: u64,
}

unsafe fn mark<'c>(cq: *mut sys::ibv_cq) -> &'c AtomicU32 {
    // SAFETY: the field is within every CQ of libmlx5.
    unsafe { AtomicU32::from_ptr(&raw mut (*cq.cast::<sys::ibv_cq_ex>()).comp_mask) }
}

/// An attached queue has no tag matching, so that call's place holds its state.
#[inline(always)]
unsafe fn state(cq: *mut sys::ibv_cq) -> *mut *const Cq {
    // SAFETY: as for `mark`.
    unsafe { (&raw mut (*cq.cast::<sys::ibv_cq_ex>()).read_tm_info).cast() }
}

impl Cq {
    /// The CQ is one of a context that has been taken.
    #[inline(always)]
    pub unsafe fn of<'c>(cq: *mut sys::ibv_cq) -> Option<&'c Self> {
        // SAFETY: the mark says that the state is there.
        unsafe { (mark(cq).load(Acquire) == ATTACHED).then(|| Self::of_attached(cq)) }
    }

    #[inline(always)]
    pub unsafe fn of_attached<'c>(cq: *mut sys::ibv_cq) -> &'c Self {
        // SAFETY: passed on to the caller.
        unsafe { &**state(cq) }
    }

    /// As [`of`](Self::of), and keeps the queue from being detached. The CQ may be null.
    pub unsafe fn keep(cq: *mut sys::ibv_cq) -> Option<Arc<Self>> {
        // SAFETY: `attach` made the pointer from an `Arc`, which the CQ still holds.
        unsafe {
            let _attached = cq.as_mut().and_then(|cq| Self::of(cq))?;
            Arc::increment_strong_count(*state(cq));
            Some(Arc::from_raw(*state(cq)))
        }
    }

    /// The caller holds the lock.
    #[inline(always)]
    pub unsafe fn poller<'c>(&self) -> &'c mut Poller {
        // SAFETY: passed on to the caller.
        unsafe { &mut *self.poller.get() }
    }

    /// The queue completes here, and stays until it has been [expelled](Self::expel).
    pub unsafe fn announce(&self, listing: Listing) {
        locked(&self.arrivals).push(listing);
    }

    /// The caller holds the lock.
    pub unsafe fn list_arrivals(&self) {
        // SAFETY: passed on to the caller, and `announce`'s vouches for each queue. New storage
        // replaces the old one, which the core lets go of.
        unsafe {
            let poller = self.poller();
            for listing in locked(&self.arrivals).drain(..) {
                // A QP is expelled before its number is used again, so there is no duplicate.
                while poller.core.enlist(listing) == Err(AttachError::TooManyQueues) {
                    poller.room *= 2;
                    let larger = Lines::new(CompletionRing::lines(poller.room));
                    if poller.core.relocate(larger.lend()).is_ok() {
                        poller.storage = larger;
                    }
                }
            }
        }
    }

    /// Removes a QP that has been reset, and its entries. If it has a shared queue that libmlx5
    /// drives, that gets its receives back.
    pub unsafe fn expel(&self, qp_number: u32, on_stock_srq: bool) {
        // SAFETY: the lock is held.
        self.lock.hold(|| unsafe {
            self.list_arrivals();
            let Poller {
                core,
                interpreter,
                passed_over,
                ..
            } = self.poller();
            if self.keeps_entries.load(Relaxed) {
                return core.unlist(qp_number);
            }
            let before = core.taken();
            core.expel(qp_number, |entry| {
                if on_stock_srq {
                    // Without an interpreter these receives are lost, as one that had begun is.
                    let _ = self.interpret(interpreter, entry, &mut Default::default());
                }
            });
            *passed_over += core.taken() - before;
        });
        locked(&self.sharers).remove(&qp_number);
    }

    unsafe fn interpret(
        &self,
        interpreter: &mut Option<Interpreter>,
        entry: &[u8],
        completion: *mut sys::ibv_wc,
    ) -> Result<bool, Error> {
        // SAFETY: the context outlives its CQ, and the caller vouches for the completion.
        unsafe {
            let interpreter = match interpreter {
                Some(made) => made,
                None => interpreter.insert(Interpreter::new((*self.raw).context, entry.len())?),
            };
            Ok(interpreter.read(entry, completion))
        }
    }

    /// Deals with the entry at which a poll stopped, and says whether that filled `completion`. The
    /// caller holds the lock, and polls on.
    #[cold]
    #[inline(never)]
    pub unsafe fn meet_stranger(&self, completion: *mut sys::ibv_wc) -> Result<bool, Error> {
        const RESIZE: u8 = crate::mlx5::cqe::opcode::RESIZE;
        // SAFETY: passed on to the caller.
        unsafe {
            self.list_arrivals();
            let poller = self.poller();
            let Some(entry) = poller.core.stranger() else {
                return Ok(false);
            };
            let (mut copy, len) = ([0; 128], entry.len());
            copy[..len].copy_from_slice(entry);
            let made = if let Some((qp_number, id, buffers)) = poller.core.take_faulted() {
                let shared = locked(&self.sharers).get(&qp_number).cloned();
                let reposted = shared.is_some_and(|srq| srq.repost(id, &buffers));
                if !reposted {
                    poll::fail(completion, id, qp_number, sys::IBV_WC_REM_ABORT_ERR, 0x93);
                }
                !reposted
            } else {
                poller
                    .current
                    .other_timestamp
                    .copy_from_slice(&copy[len - 16..len - 8]);
                copy[len - 1] >> 4 != RESIZE
                    && self.interpret(&mut poller.interpreter, &copy[..len], completion)?
            };
            poller.core.pass_over();
            poller.passed_over += 1;
            poller.counts.libmlx5 += u64::from(made);
            Ok(made)
        }
    }
}

impl Poller {
    fn counts(&self) -> Counts {
        Counts {
            ours: self.counts.ours + self.core.taken() - self.passed_over,
            ..self.counts
        }
    }
}

/// The ring from `index` on. Only libmlx5 arms it.
pub(super) unsafe fn ring_of(cq: *mut sys::ibv_cq, index: u32) -> Result<CompletionRing, Error> {
    // SAFETY: passed on to the caller.
    let mut ring = unsafe { crate::verbs::completion::ring_of(cq, Capacity::Unchecked) }?;
    (ring.first_index, ring.uar) = (index, core::ptr::null_mut());
    Ok(ring)
}

/// Refuses a CQ of libmlx5 that reports what the extended calls here do not.
pub unsafe fn check(cq: *mut sys::ibv_cq) -> Result<(), Error> {
    // SAFETY: libmlx5 makes every CQ an extended one.
    let calls = unsafe { &*cq.cast::<sys::ibv_cq_ex>() };
    matching(
        calls.read_tm_info.is_none()
            && calls.read_cvlan.is_none()
            && calls.read_flow_tag.is_none()
            && calls.read_completion_wallclock_ns.is_none(),
        "the CQ reports tag matching, VLANs, flow tags or wall-clock times, which the verbs-shaped \
         calls leave to libmlx5",
    )
}

/// Takes over polling, unless that has been done. Nothing else uses the CQ during the call.
pub unsafe fn attach(cq: *mut sys::ibv_cq, single_threaded: bool) -> Result<(), Error> {
    static NO_REGIONS: LazyLock<RegionTable<'_>> = LazyLock::new(|| RegionTable::new(&mut []));
    // SAFETY: the CQ is live, and `take` shows that it is libmlx5's. The ring is as libmlx5
    // described it, and the storage is kept with the core.
    unsafe {
        let device = (*cq).context;
        context::take(device, None)?;
        if Cq::of(cq).is_some() {
            return Ok(());
        }
        check(cq)?;
        context::prepare(device)?;
        let ring = ring_of(
            cq,
            context::of(device)
                .trials()
                .private_index
                .of(cq)
                .load(Relaxed),
        )?;
        let rules = VerbsRules {
            copy: memory::deliver,
            device: device.expose_provenance(),
            null_key: context::of(device).trials().null_key,
            stopped: false,
        };
        let room = 8;
        let storage = Lines::new(CompletionRing::lines(room));
        let poller = Poller {
            core: CompletionQueue::resume(&ring, rules, &NO_REGIONS, storage.lend())?,
            current: Default::default(),
            counts: Counts::default(),
            passed_over: 0,
            storage,
            room,
            interpreter: None,
        };
        let extended = cq.cast::<sys::ibv_cq_ex>();
        state(cq).write(Arc::into_raw(Arc::new(Cq {
            lock: Lock::new(!single_threaded),
            poller: UnsafeCell::new(poller),
            arrivals: Mutex::default(),
            sharers: Mutex::default(),
            lent: Mutex::default(),
            keeps_entries: false.into(),
            record: ring.record,
            raw: cq,
            stock: extended.read(),
        })));
        poll::install(extended);
        mark(cq).store(ATTACHED, Release);
    }
    Ok(())
}

/// Leaves a CQ of a context that has been taken to libmlx5, for good.
pub unsafe fn leave(cq: *mut sys::ibv_cq) {
    // SAFETY: passed on to the caller.
    unsafe { mark(cq) }.store(LEFT, Release);
}

pub(super) unsafe fn is_left(cq: *mut sys::ibv_cq) -> bool {
    // SAFETY: passed on to the caller.
    unsafe { mark(cq) }.load(Acquire) == LEFT
}

/// Whether a CQ of any device is attached.
pub unsafe fn is_attached(cq: *mut sys::ibv_cq) -> bool {
    // SAFETY: only libmlx5's contexts are taken.
    unsafe { context::is_taken((*cq).context) && Cq::of(cq).is_some() }
}

/// Stops removing the entries of QPs that go, as libmlx5 does once a program has asked for the ring.
pub unsafe fn keep_entries(cq: *mut sys::ibv_cq) {
    // SAFETY: the caller gives an attached CQ.
    unsafe { Cq::of_attached(cq) }
        .keeps_entries
        .store(true, Relaxed);
}

/// Removes the entries of a work queue that has been destroyed, if the CQ is attached.
pub unsafe fn purge(cq: *mut sys::ibv_cq, number: u32) {
    // SAFETY: passed on to the caller.
    unsafe {
        if is_attached(cq) {
            Cq::of_attached(cq).expel(number, false);
        }
    }
}

/// What an attached CQ has given. It takes no lock, so that a program can exit in mid-poll.
pub unsafe fn counts(cq: *mut sys::ibv_cq) -> Counts {
    // SAFETY: only counts are read, and a stale one does no harm.
    unsafe { (*Cq::of_attached(cq).poller.get()).counts() }
}

/// Gives an attached CQ back to libmlx5, with the entries that have not been polled.
pub unsafe fn detach(cq: *mut sys::ibv_cq) -> Result<(), Error> {
    // SAFETY: nothing else uses the CQ during the call, and it gives up the `Arc` of `attach`.
    unsafe {
        let kept = is_attached(cq).then(|| Cq::keep(cq)).flatten();
        let kept = kept.ok_or(AttachError::NotAttached)?;
        matching(
            Arc::strong_count(&kept) == 2,
            "the CQ still has attached QPs: detach or destroy them first",
        )?;
        let private = context::of((*cq).context).trials().private_index.of(cq);
        private.store(kept.poller().core.index(), Relaxed);
        Arc::decrement_strong_count(*state(cq));
        mark(cq).store(0, Release);
        let (first, all) = (
            core::mem::offset_of!(sys::ibv_cq_ex, start_poll),
            size_of_val(&kept.stock),
        );
        let stock = (&raw const kept.stock).cast::<u8>();
        (cq.cast::<u8>().add(first)).copy_from_nonoverlapping(stock.add(first), all - first);
    }
    Ok(())
}

/// `ibv_resize_cq`, for any CQ.
pub unsafe fn resize(cq: *mut sys::ibv_cq, entries: c_int) -> Result<c_int, Error> {
    let api = api()?;
    // SAFETY: the CQ is live. libmlx5 moves the waiting entries from the index that it is given.
    unsafe {
        if !is_attached(cq) {
            return Ok(api.ibv_resize_cq(cq, entries));
        }
        let state = Cq::of_attached(cq);
        state.lock.hold(|| {
            let (poller, _lent) = (state.poller(), locked(&state.lent));
            let private = context::of((*cq).context).trials().private_index.of(cq);
            private.store(poller.core.index(), Relaxed);
            let code = api.ibv_resize_cq(cq, entries);
            let ring = ring_of(cq, private.load(Relaxed))?;
            (poller.counts, poller.passed_over) = (poller.counts(), 0);
            poller.core.move_to(&ring)?;
            Ok(code)
        })
    }
}
