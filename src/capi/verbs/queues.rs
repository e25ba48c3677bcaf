//! Creating and adopting completion queues and shared receive queues.

use core::ffi::{c_int, c_void};
use core::mem::MaybeUninit;
use core::ptr::NonNull;
use std::os::fd::AsRawFd;

use super::device::ringbell_device;
use super::{chosen, free, leak};
use crate::capi::boundary::{Refusal, known_flags, non_null, set_up};
use crate::capi::cq::{RINGBELL_CQ_COMPRESSED, ring_flags, ringbell_cq};
use crate::capi::poll::{reporter, ringbell_report_fn};
use crate::capi::result::ringbell_result::{self, *};
use crate::capi::rq::{Maker, Queue, RINGBELL_SRQ_SEVERAL_CQS, ringbell_rq};
use crate::verbs::cores::HasCore;
use crate::verbs::{CompletionOptions, CompletionQueue, SharedOptions, SharedReceiveQueue, sys};

/// A flag of `ringbell_cq_create`: the queue gets a descriptor to sleep on.
pub const RINGBELL_CQ_EVENTS: u32 = 2;
/// A flag of `ringbell_cq_create`: timestamps, in real time if the device offers that.
pub const RINGBELL_CQ_TIMESTAMPS: u32 = 4;

const NO_EVENTS: &str = "the completion queue has no events: create it with RINGBELL_CQ_EVENTS";

impl ringbell_cq {
    fn owning(queue: CompletionQueue) -> *mut Self {
        let queue = leak(queue);
        let (core, verbs) = (HasCore::core(queue), Some(queue));
        leak(Self { core, verbs }).as_ptr()
    }

    pub(in crate::capi) fn made(&mut self) -> Result<&mut CompletionQueue, Refusal> {
        let text = "this call needs a queue from ringbell_cq_create or ringbell_cq_adopt";
        let mut queue = (self.verbs).ok_or_else(|| Refusal::new(RINGBELL_MISMATCH, &text))?;
        // SAFETY: the queue lives as long as its handle, which is its only user.
        Ok(unsafe { queue.as_mut() })
    }

    /// Whether the channel is the library's, and not the caller's. It fails if there is none.
    pub(in crate::capi) fn reads_own_events(&mut self) -> Result<bool, Refusal> {
        let queue = self.made()?;
        // SAFETY: the verbs object outlives the queue, and this field never changes.
        if unsafe { (*queue.as_raw()).channel }.is_null() {
            return Err(Refusal::new(RINGBELL_MISMATCH, &NO_EVENTS));
        }
        Ok(queue.event_fd().is_ok())
    }
}

impl ringbell_rq {
    pub(super) fn owning(queue: SharedReceiveQueue) -> *mut Self {
        let owner = leak(queue);
        let (queue, made_by) = (Queue::Shared(HasCore::core(owner)), Maker::Library(owner));
        leak(Self::new(queue, made_by)).as_ptr()
    }

    pub(in crate::capi) fn made(&self) -> Result<&SharedReceiveQueue, Refusal> {
        let text = "this call needs a queue from ringbell_srq_create or ringbell_srq_adopt";
        match self.made_by {
            // SAFETY: the queue lives as long as its handle, which is its only user.
            Maker::Library(queue) => Ok(unsafe { queue.as_ref() }),
            _ => Err(Refusal::new(RINGBELL_MISMATCH, &text)),
        }
    }
}

/// Creates a completion queue that holds at least `capacity` completions. Each QP reserves its send
/// and receive depths in it. The flags are `RINGBELL_CQ_EVENTS`, and either `RINGBELL_CQ_TIMESTAMPS`
/// or `RINGBELL_CQ_COMPRESSED`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_create(
    device: Option<&ringbell_device>,
    capacity: u32,
    flags: u32,
    cq: Option<&mut MaybeUninit<*mut ringbell_cq>>,
) -> ringbell_result {
    set_up(|| {
        let (device, cq) = (&non_null(device)?.0, non_null(cq)?);
        let known = RINGBELL_CQ_EVENTS | RINGBELL_CQ_TIMESTAMPS | RINGBELL_CQ_COMPRESSED;
        let has = known_flags(flags, known)?;
        let (events, timestamps) = (has(RINGBELL_CQ_EVENTS), has(RINGBELL_CQ_TIMESTAMPS));
        let queue = device.completion_queue_with(
            capacity,
            &CompletionOptions {
                events,
                timestamps,
                compression: has(RINGBELL_CQ_COMPRESSED),
                ..Default::default()
            },
        );
        cq.write(ringbell_cq::owning(queue?));
        Ok(())
    })
}

/// Takes over polling a new completion queue that was made elsewhere, and must outlive the result
/// and its QPs. The flags are `RINGBELL_CQ_UNCHECKED`, and `RINGBELL_CQ_COMPRESSED` if it was
/// created with compression.
///
/// Every QP that completes on it must be adopted too. Adopting cannot be undone: even if it fails,
/// libmlx5 stops removing a QP's entries when that is reset or destroyed.
///
/// # Safety
/// `theirs` outlives the result and its QPs, and nothing else polls, arms or resizes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_cq_adopt(
    device: Option<&ringbell_device>,
    theirs: Option<NonNull<sys::ibv_cq>>,
    flags: u32,
    cq: Option<&mut MaybeUninit<*mut ringbell_cq>>,
) -> ringbell_result {
    set_up(|| {
        let (device, cq) = (&non_null(device)?.0, non_null(cq)?);
        let theirs = non_null(theirs)?.as_ptr();
        // SAFETY: the queue is live and new, outlives the result, and is used by nothing else.
        let queue = unsafe {
            match ring_flags(flags)? {
                (capacity, false) => device.adopt_completion_queue(theirs, capacity),
                (capacity, true) => device.adopt_compressed_completion_queue(theirs, capacity),
            }
        }?;
        cq.write(ringbell_cq::owning(queue));
        Ok(())
    })
}

/// Ends a queue from `ringbell_cq_create` or `ringbell_cq_adopt`. The verbs object of the second
/// stays. Null is ignored.
///
/// # Safety
/// Unless this fails, `cq` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_cq_destroy(cq: *mut ringbell_cq) -> ringbell_result {
    // SAFETY: the caller gives up the handle, and `made` shows that both are on the heap.
    set_up(|| unsafe {
        if let Some(handle) = cq.as_mut() {
            handle.made()?;
            free(handle.verbs.map_or(core::ptr::null_mut(), |it| it.as_ptr()));
            free(cq);
        }
        Ok(())
    })
}

/// The descriptor to sleep on after `ringbell_cq_arm`, for a queue with `RINGBELL_CQ_EVENTS`. Wait
/// on it by level or by edge, and never read it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_event_fd(
    cq: Option<&mut ringbell_cq>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> ringbell_result {
    set_up(|| {
        let (cq, fd) = (non_null(cq)?.made()?, non_null(fd)?);
        let events = (cq.event_fd()).map_err(|_| Refusal::new(RINGBELL_MISMATCH, &NO_EVENTS))?;
        fd.write(events.as_raw_fd());
        Ok(())
    })
}

/// Finishes closing the QPs that have been destroyed, which frees them and their reservations.
/// `report` is as for `ringbell_sq_detach`.
///
/// Nothing is written to their buffers: a message that came inside its CQE is `RINGBELL_UNDELIVERED`.
///
/// A call that creates or adopts anything on the queue frees them too, even if the device then refuses
/// it, and keeps their outcomes for this call. Polls still report those of a shared receive queue, and
/// the oldest of the rest once 65,536 are waiting.
///
/// # Safety
/// `report` does not use `cq`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_cq_reap(
    cq: Option<&mut ringbell_cq>,
    report: ringbell_report_fn,
    context: *mut c_void,
) -> ringbell_result {
    set_up(|| {
        non_null(cq)?.made()?.reap(reporter(report, context));
        Ok(())
    })
}

/// The verbs object, for calls that ringbell does not wrap, or null if it has none. Do not poll,
/// arm or resize it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_verbs(cq: Option<&mut ringbell_cq>) -> *mut sys::ibv_cq {
    let made = cq.and_then(|cq| cq.made().ok());
    made.map_or(core::ptr::null_mut(), |cq| cq.as_raw())
}

/// Creates a shared receive queue. 0 gives a `depth` of 128, and a `max_slices` of 1. `flags` is
/// `RINGBELL_SRQ_SEVERAL_CQS` or 0.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srq_create(
    device: Option<&ringbell_device>,
    depth: u32,
    max_slices: u32,
    flags: u32,
    srq: Option<&mut MaybeUninit<*mut ringbell_rq>>,
) -> ringbell_result {
    set_up(|| {
        let (device, srq, usual) = (
            &non_null(device)?.0,
            non_null(srq)?,
            SharedOptions::default(),
        );
        let queue = device.shared_receive_queue(&SharedOptions {
            depth: chosen(depth).unwrap_or(usual.depth),
            max_slices: chosen(max_slices).unwrap_or(usual.max_slices),
            several_cqs: several_cqs(flags)?,
            ..Default::default()
        })?;
        srq.write(ringbell_rq::owning(queue));
        Ok(())
    })
}

fn several_cqs(flags: u32) -> Result<bool, ringbell_result> {
    known_flags(flags, RINGBELL_SRQ_SEVERAL_CQS).map(|has| has(RINGBELL_SRQ_SEVERAL_CQS))
}

/// Takes over posting to a new basic SRQ that was made elsewhere. It must outlive the result, and
/// stay until each of its QPs has been reaped. They must all be adopted too.
///
/// # Safety
/// `theirs` outlives the result and its QPs, and nothing else posts to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srq_adopt(
    device: Option<&ringbell_device>,
    theirs: Option<NonNull<sys::ibv_srq>>,
    flags: u32,
    srq: Option<&mut MaybeUninit<*mut ringbell_rq>>,
) -> ringbell_result {
    set_up(|| {
        let (device, srq) = (&non_null(device)?.0, non_null(srq)?);
        let theirs = non_null(theirs)?.as_ptr();
        // SAFETY: the queue is live and new, outlives the result, and is used by nothing else.
        let queue = unsafe { device.adopt_shared_receive_queue(theirs, several_cqs(flags)?) }?;
        srq.write(ringbell_rq::owning(queue));
        Ok(())
    })
}

/// Ends a queue from `ringbell_srq_create` or `ringbell_srq_adopt`. The verbs object of the second
/// stays. Null is ignored.
///
/// # Safety
/// Unless this fails, `srq` is not used again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srq_destroy(srq: *mut ringbell_rq) -> ringbell_result {
    // SAFETY: the caller gives up the handle, and its maker shows that both are on the heap.
    set_up(|| unsafe {
        if let Some(handle) = srq.as_ref() {
            handle.made()?;
            if let Maker::Library(queue) = handle.made_by {
                free(queue.as_ptr());
            }
            free(srq);
        }
        Ok(())
    })
}

/// The verbs object, for calls that ringbell does not wrap, or null if it has none. Do not post to
/// it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srq_verbs(srq: Option<&ringbell_rq>) -> *mut sys::ibv_srq {
    let made = srq.and_then(|srq| srq.made().ok());
    made.map_or(core::ptr::null_mut(), SharedReceiveQueue::as_raw)
}
