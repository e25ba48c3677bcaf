//! Receive queues, a QP's own or shared: attaching them and posting to them.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::boundary::{
    Growable, Refusal, array, call, known_flags, non_null, read_sized, set_up, write_sized,
};
use super::cq::ringbell_cq;
use super::cursor::ringbell_rq_cursors;
use super::poll::{reporter, ringbell_report_fn};
use super::region::ringbell_slice;
use super::request::with_slices;
use super::result::ringbell_result::{self, *};
use super::storage;
use crate::queue::rq::{ReceiveQueue, ReceiveRing};
use crate::queue::srq::{SharedReceiveQueue, SharedReceiveRing};

/// A flag of a shared receive queue: its QPs may complete on different completion queues. That
/// costs an atomic add a receive.
pub const RINGBELL_SRQ_SEVERAL_CQS: u32 = 1;

/// The posting side of a receive ring, a QP's own or a shared one. One thread may post while
/// another polls.
// In this form cbindgen does not see it, and the type stays opaque.
#[cfg_attr(true, repr(C))]
pub struct ringbell_rq {
    cursors: ringbell_rq_cursors,
    pub(super) queue: Queue,
    pub(super) made_by: Maker,
}

/// The queue lives as long as its handle, which is its only user.
#[derive(Clone, Copy)]
pub(super) enum Queue {
    Own(NonNull<ReceiveQueue<'static>>),
    Shared(NonNull<SharedReceiveQueue<'static>>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Maker {
    Caller,
    #[cfg(feature = "capi-all")]
    Qp,
    /// The queue that the core's is part of.
    #[cfg(feature = "capi-all")]
    Library(NonNull<crate::verbs::SharedReceiveQueue>),
}

/// The two kinds of queue have the same calls and no trait in common.
macro_rules! either {
    ($rq:expr, |$queue:ident| $body:expr) => {
        match $rq.queue {
            Queue::Own(mut queue) => {
                // SAFETY: as `Queue` says.
                let $queue = unsafe { queue.as_mut() };
                $body
            }
            Queue::Shared(mut queue) => {
                // SAFETY: as `Queue` says.
                let $queue = unsafe { queue.as_mut() };
                $body
            }
        }
    };
}

impl ringbell_rq {
    pub(super) fn new(queue: Queue, made_by: Maker) -> Self {
        Self {
            cursors: ringbell_rq_cursors::new(queue),
            queue,
            made_by,
        }
    }

    /// A queue that the library made could be freed under the CQ that it joins.
    pub(super) fn attached_shared(&self) -> Result<&SharedReceiveQueue<'static>, Refusal> {
        match (self.queue, self.made_by) {
            // SAFETY: as `Queue` says.
            (Queue::Shared(queue), Maker::Caller) => Ok(unsafe { queue.as_ref() }),
            _ => Err(Refusal::new(
                RINGBELL_MISMATCH,
                &"this call needs a queue from ringbell_srq_attach",
            )),
        }
    }

    fn attached_own(&self) -> Result<NonNull<ReceiveQueue<'static>>, Refusal> {
        match (self.queue, self.made_by) {
            (Queue::Own(queue), Maker::Caller) => Ok(queue),
            _ => Err(Refusal::new(
                RINGBELL_MISMATCH,
                &"this call needs a queue from ringbell_rq_attach",
            )),
        }
    }
}

/// What lies in the caller's storage.
struct Attached<Q> {
    handle: MaybeUninit<ringbell_rq>,
    queue: Q,
}

fn settle<Q>(
    place: &mut MaybeUninit<Attached<Q>>,
    queue: Q,
    kind: fn(NonNull<Q>) -> Queue,
) -> *mut ringbell_rq {
    let handle = MaybeUninit::uninit();
    let Attached { handle, queue } = place.write(Attached { handle, queue });
    handle.write(ringbell_rq::new(kind(queue.into()), Maker::Caller))
}

/// A QP's receive ring, in plain addresses and sizes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_receive_ring {
    /// `sizeof` this struct.
    pub size: usize,
    /// The ring (`mlx5dv_qp::rq.buf`), aligned to 16 bytes.
    pub buffer: *mut c_void,
    /// The receive word of the doorbell record (`&dbrec[0]`).
    pub record: *mut u32,
    /// The QP's number.
    pub qp_number: u32,
    /// Its size in entries (`rq.wqe_cnt`): a power of two, at most 32768.
    pub entries: u32,
    /// The bytes in an entry (`rq.stride`): a power of two from 16 to 512, at 16 for each slice.
    pub entry_bytes: u32,
    /// The most receives outstanding at once (`max_recv_wr`), from 1 to `entries`.
    pub depth: u32,
    /// The index of the next entry that the NIC expects: 0 on a new QP.
    pub first_index: u32,
    /// 0.
    pub flags: u32,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_receive_ring {
    const FIRST_SIZE: usize = 48;
}

/// A shared receive ring of the linked-list kind, in plain addresses and sizes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_shared_ring {
    /// `sizeof` this struct.
    pub size: usize,
    /// The ring (`mlx5dv_srq::buf`), aligned to 16 bytes. The NIC starts at its first entry.
    pub buffer: *mut c_void,
    /// The doorbell record (`dbrec`).
    pub record: *mut u32,
    /// Its size in entries (`tail + 1` on a new queue): a power of two, at most 32768.
    pub entries: u32,
    /// The bytes in an entry (`stride`): a power of two from 32 to 512, at 16 for the link and 16
    /// for each slice.
    pub entry_bytes: u32,
    /// The most receives outstanding at once: fewer than `entries`.
    pub depth: u32,
    /// The count in the doorbell record: 0 on a new queue.
    pub first_index: u32,
    /// `RINGBELL_SRQ_SEVERAL_CQS`, or 0.
    pub flags: u32,
    /// 0.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_shared_ring {
    const FIRST_SIZE: usize = 48;
}

/// A receive queue's limits and state.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_rq_info {
    /// `sizeof` this struct, set by the caller.
    pub size: usize,
    /// The most receives outstanding at once.
    pub depth: u32,
    /// Receives that have been posted and not yet retired by a poll.
    pub outstanding: u32,
    /// The most slices in one receive.
    pub max_slices: u32,
    /// 1 for a shared receive queue.
    pub shared: u32,
}

// SAFETY: it starts with its size, and is integers with no padding.
unsafe impl Growable for ringbell_rq_info {
    const FIRST_SIZE: usize = 24;
}

/// One element of `ringbell_receive_bulk`.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct ringbell_buffer {
    /// Where the message goes.
    pub slice: ringbell_slice,
    /// The id for its completion.
    pub id: u64,
}

/// The storage for a QP's receive ring of this many entries.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_rq_storage_size(entries: u32) -> usize {
    storage::size_for::<Attached<ReceiveQueue>>(ReceiveRing::lines(entries))
}

/// Takes over the receive ring of a new QP whose receives complete on `cq`. Nothing else may post
/// to it. Post only once the QP has left RESET.
///
/// # Safety
/// `ring` is true, its memory outlives the handle, and nothing else posts to it. `storage` has
/// `storage_size` bytes, which nothing else uses while the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_rq_attach(
    cq: Option<&mut ringbell_cq>,
    ring: *const ringbell_receive_ring,
    storage: *mut c_void,
    storage_size: usize,
    rq: Option<&mut MaybeUninit<*mut ringbell_rq>>,
) -> ringbell_result {
    set_up(|| {
        let (cq, rq) = (non_null(cq)?.attached()?, non_null(rq)?);
        // SAFETY: the description is null or as long as its `size` says, and the storage is ours from
        // now on.
        let (ring, (place, lines)) =
            unsafe { (read_sized(ring)?, storage::split(storage, storage_size)?) };
        let _ = known_flags(ring.flags, 0)?;
        let ring = ReceiveRing {
            qp_number: ring.qp_number,
            buffer: ring.buffer.cast(),
            entries: ring.entries,
            entry_bytes: ring.entry_bytes,
            record: ring.record,
            depth: ring.depth,
            first_index: ring.first_index,
            ..Default::default()
        };
        // SAFETY: the header requires a true ring that outlives the queue, and that nothing else
        // posts to.
        let queue = unsafe { cq.attach_receive(&ring, lines) }?;
        rq.write(settle(place, queue, Queue::Own));
        Ok(())
    })
}

/// Parts with a QP's receive queue, just as `ringbell_sq_detach` does with its send queue.
///
/// # Safety
/// `rq` is not used again. `report` uses neither queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_rq_detach(
    cq: Option<&mut ringbell_cq>,
    rq: Option<&mut ringbell_rq>,
    report: ringbell_report_fn,
    context: *mut c_void,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: the caller gives up the handle. A queue needs no drop, so if it is refused the
        // one in the storage is still good.
        let queue = unsafe { non_null(rq)?.attached_own()?.read() };
        let detached = (non_null(cq)?.core()).detach_receive(queue, reporter(report, context));
        Ok(detached.map(|_| ()).map_err(|_| RINGBELL_NOT_ATTACHED)?)
    })
}

/// Starts a QP's receive queue afresh while the QP is in RESET. `report` is as for
/// `ringbell_sq_detach`.
///
/// # Safety
/// The QP is in the RESET state. `report` uses neither queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_rq_reset(
    cq: Option<&mut ringbell_cq>,
    rq: Option<&mut ringbell_rq>,
    report: ringbell_report_fn,
    context: *mut c_void,
) -> ringbell_result {
    set_up(|| {
        let (cq, mut queue) = (non_null(cq)?.core(), non_null(rq)?.attached_own()?);
        // SAFETY: the queue lives as long as its handle, and the caller has reset the QP.
        Ok(unsafe { cq.reset_receive(queue.as_mut(), reporter(report, context)) }?)
    })
}

/// The storage for a shared receive ring of this many entries.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_srq_storage_size(entries: u32) -> usize {
    storage::size_for::<Attached<SharedReceiveQueue>>(SharedReceiveRing::lines(entries))
}

/// Takes over a new shared receive ring. Nothing else may post to it.
///
/// Its storage is free again once each of its QPs has left.
///
/// # Safety
/// `ring` is true, its memory outlives the handle, and nothing else posts to it. `storage` has
/// `storage_size` bytes, which nothing else uses while the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srq_attach(
    ring: *const ringbell_shared_ring,
    storage: *mut c_void,
    storage_size: usize,
    srq: Option<&mut MaybeUninit<*mut ringbell_rq>>,
) -> ringbell_result {
    set_up(|| {
        let srq = non_null(srq)?;
        // SAFETY: the description is null or as long as its `size` says, and the storage is ours from
        // now on.
        let (ring, (place, lines)) =
            unsafe { (read_sized(ring)?, storage::split(storage, storage_size)?) };
        let _ = known_flags(ring.reserved, 0)?;
        let has = known_flags(ring.flags, RINGBELL_SRQ_SEVERAL_CQS)?;
        let ring = SharedReceiveRing {
            buffer: ring.buffer.cast(),
            entries: ring.entries,
            entry_bytes: ring.entry_bytes,
            record: ring.record,
            depth: ring.depth,
            several_cqs: has(RINGBELL_SRQ_SEVERAL_CQS),
            first_index: ring.first_index,
            ..Default::default()
        };
        // SAFETY: the header requires a true ring that outlives the queue, and that nothing else
        // posts to.
        let queue = unsafe { SharedReceiveQueue::attach(&ring, lines) }?;
        srq.write(settle(place, queue, Queue::Shared));
        Ok(())
    })
}

/// Says that a QP's receives come from `srq` and complete on `cq`. The first such QP reserves the
/// shared queue's depth there. Both queues are from `_attach` calls.
///
/// # Safety
/// The QP was created on that shared receive queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srq_join(
    cq: Option<&mut ringbell_cq>,
    srq: Option<&ringbell_rq>,
    qp_number: u32,
) -> ringbell_result {
    set_up(|| {
        let cq = non_null(cq)?.attached()?;
        let queue = non_null(srq)?.attached_shared()?;
        // SAFETY: the header requires that the QP was created on this shared queue.
        Ok(unsafe { cq.attach_shared(qp_number, queue) }?)
    })
}

/// Undoes `ringbell_srq_join`. `report` gets the QP's receives that have not been polled.
///
/// Move the QP to the error state first, and wait for `IBV_EVENT_QP_LAST_WQE_REACHED`: a receive
/// that it has taken and not completed would be lost to the shared queue.
///
/// # Safety
/// `report` uses neither queue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_srq_leave(
    cq: Option<&mut ringbell_cq>,
    qp_number: u32,
    report: ringbell_report_fn,
    context: *mut c_void,
) -> ringbell_result {
    set_up(|| Ok((non_null(cq)?.attached()?).detach_shared(qp_number, reporter(report, context))?))
}

/// Fills in a receive queue's limits and state. Set `info->size` first.
///
/// # Safety
/// `info` is as long as its `size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_rq_query(
    rq: Option<&mut ringbell_rq>,
    info: *mut ringbell_rq_info,
) -> ringbell_result {
    call(|| {
        let rq = non_null(rq)?;
        let described = either!(rq, |queue| ringbell_rq_info {
            size: 0,
            depth: queue.depth(),
            outstanding: queue.outstanding(),
            max_slices: queue.max_slices(),
            shared: matches!(rq.queue, Queue::Shared(_)).into(),
        });
        // SAFETY: `info` is null or as long as its `size` says.
        unsafe { write_sized(info, described) }
    })
}

/// Posts one receive that fills `count` slices in order. With none, it is a receive for a WRITE
/// with immediate, which needs no buffer.
///
/// # Safety
/// `slices` has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_receive(
    rq: Option<&mut ringbell_rq>,
    slices: *const ringbell_slice,
    count: usize,
    id: u64,
) -> ringbell_result {
    #[inline(never)]
    fn post_list(rq: &mut ringbell_rq, slices: &[ringbell_slice], id: u64) -> ringbell_result {
        call(|| {
            with_slices(slices, |list| {
                Ok(either!(rq, |queue| queue.batch().push(list, id))?)
            })
        })
    }
    // SAFETY: `slices` is null or has `count` elements.
    match (non_null(rq), unsafe { array(slices, count) }) {
        (Ok(rq), Ok([slice])) => {
            call(|| Ok(either!(rq, |queue| queue.batch().push(slice.get(), id))?))
        }
        (Ok(rq), Ok(slices)) => post_list(rq, slices, id),
        (Err(refusal), _) | (_, Err(refusal)) => refusal,
    }
}

/// Posts a receive for each buffer, with one store to the doorbell record.
///
/// It stops at the first that is refused, and returns why. Either way `*taken` is how many it
/// posted.
///
/// # Safety
/// `buffers` has `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_receive_bulk(
    rq: Option<&mut ringbell_rq>,
    buffers: *const ringbell_buffer,
    count: usize,
    taken: Option<&mut MaybeUninit<usize>>,
) -> ringbell_result {
    call(|| {
        let taken = non_null(taken)?.write(0);
        // SAFETY: `buffers` is null or has `count` elements.
        let buffers = unsafe { array(buffers, count) }?;
        either!(non_null(rq)?, |queue| {
            let (mut batch, mut rest) = (queue.batch(), buffers.iter());
            while let Some(buffer) = rest.next() {
                if let Err(refusal) = batch.push(buffer.slice.get(), buffer.id) {
                    *taken = count - rest.len() - 1;
                    return Err(refusal.into());
                }
            }
        });
        *taken = count;
        Ok(())
    })
}

/// Posts again the `count` receives that completed first, with the same buffers and ids, or none.
///
/// Once a queue's depth of receives has been posted, each later post takes the place of the
/// earliest completed one: a new receive replaces it, and this keeps it.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_rearm(rq: Option<&mut ringbell_rq>, count: u32) -> ringbell_result {
    call(|| Ok(either!(non_null(rq)?, |queue| queue.rearm(count))?))
}
