//! Attaching completion queues.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::boundary::{Growable, Refusal, call, known_flags, non_null, read_sized, set_up};
use super::region::ringbell_region_table;
use super::result::ringbell_result::{self, *};
use super::storage;
use crate::ext::arm::Wake;
use crate::ext::compression;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::ring::{Capacity, CompletionRing};

/// A flag of a completion queue: the caller keeps it from overrunning, as with verbs. Without it,
/// each queue reserves its whole depth when it is attached.
pub const RINGBELL_CQ_UNCHECKED: u32 = 1;
/// A flag of a completion queue: the NIC may compress its entries, in the basic layout. Those of one
/// run have the timestamp of its first. Frame queues and the freestanding library refuse it.
pub const RINGBELL_CQ_COMPRESSED: u32 = 8;

/// A completion queue. Every QP that completes on it must be attached to it.
pub struct ringbell_cq {
    pub(super) core: NonNull<CompletionQueue<'static>>,
    /// The queue that `core` is part of, if the library made it.
    #[cfg(feature = "capi-all")]
    pub(super) verbs: Option<NonNull<crate::verbs::CompletionQueue>>,
}

impl ringbell_cq {
    #[inline(always)]
    pub(super) fn core(&mut self) -> &mut CompletionQueue<'static> {
        // SAFETY: the queue lives as long as its handle, which is its only user.
        unsafe { self.core.as_mut() }
    }

    /// The queue, unless the library made it and so keeps its own list of what is attached.
    pub(super) fn attached(&mut self) -> Result<&mut CompletionQueue<'static>, Refusal> {
        #[cfg(feature = "capi-all")]
        if self.verbs.is_some() {
            let text = "this call needs a completion queue from ringbell_cq_attach: on any other, \
                        use ringbell_qp_create, ringbell_qp_adopt and ringbell_qp_destroy";
            return Err(Refusal::new(RINGBELL_MISMATCH, &text));
        }
        Ok(self.core())
    }
}

/// What lies in the caller's storage.
struct Attached {
    handle: MaybeUninit<ringbell_cq>,
    queue: CompletionQueue<'static>,
}

/// A completion ring, in plain addresses and sizes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ringbell_completion_ring {
    /// `sizeof` this struct.
    pub size: usize,
    /// The ring (`mlx5dv_cq::buf`), aligned to 64 bytes, with the invalid opcode in every entry.
    pub buffer: *mut c_void,
    /// The consumer word of the doorbell record (`&dbrec[0]`).
    pub record: *mut u32,
    /// Its size in entries (`cqe_cnt`): a power of two from 2 to 2^23. It holds one fewer.
    pub entries: u32,
    /// The bytes in an entry (`cqe_size`): 64 or 128.
    pub entry_bytes: u32,
    /// The index of the next entry that the NIC will write: 0 on a new queue.
    pub first_index: u32,
    /// `RINGBELL_CQ_UNCHECKED` and `RINGBELL_CQ_COMPRESSED`.
    pub flags: u32,
    /// Its UAR page (`cq_uar`), or null if it is never armed. Arming also writes the word after
    /// `record`.
    pub uar: *mut c_void,
    /// Its number (`cqn`). Only arming needs it.
    pub cq_number: u32,
    /// 0.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and is integers and raw pointers with no padding.
unsafe impl Growable for ringbell_completion_ring {
    const FIRST_SIZE: usize = 56;
}

impl ringbell_completion_ring {
    pub(super) fn get(&self) -> Result<CompletionRing, ringbell_result> {
        let _ = known_flags(self.reserved, 0)?;
        let (capacity, compressed) = ring_flags(self.flags)?;
        Ok(CompletionRing {
            buffer: self.buffer.cast(),
            entries: self.entries,
            entry_bytes: self.entry_bytes,
            record: self.record,
            capacity,
            compressed,
            first_index: self.first_index,
            uar: self.uar.cast(),
            cq_number: self.cq_number,
            ..Default::default()
        })
    }
}

/// Who keeps a ring from overrunning, and whether it is compressed.
pub(super) fn ring_flags(flags: u32) -> Result<(Capacity, bool), ringbell_result> {
    let compressed = compression::IS_BUILT && flags & RINGBELL_CQ_COMPRESSED != 0;
    match flags
        - if compressed {
            RINGBELL_CQ_COMPRESSED
        } else {
            0
        } {
        0 => Ok((Capacity::Reserved, compressed)),
        RINGBELL_CQ_UNCHECKED => Ok((Capacity::Unchecked, compressed)),
        _ => Err(RINGBELL_BAD_ARGUMENT),
    }
}

/// The storage for a completion queue that serves this many QPs.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_storage_size(qps: u32) -> usize {
    storage::size_for::<Attached>(CompletionRing::lines(qps.max(1) as usize))
}

/// Takes over a new completion ring. Nothing else may poll, arm or resize it from now on.
///
/// To part with it, stop using it and its queues.
///
/// # Safety
/// `ring` is true, its memory outlives the handle, and nothing else polls, arms or resizes it.
/// `storage` has `storage_size` bytes, which nothing else uses while the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_cq_attach(
    table: Option<&'static ringbell_region_table>,
    ring: *const ringbell_completion_ring,
    storage: *mut c_void,
    storage_size: usize,
    cq: Option<&mut MaybeUninit<*mut ringbell_cq>>,
) -> ringbell_result {
    set_up(|| {
        let (table, cq) = (non_null(table)?, non_null(cq)?);
        // SAFETY: the description is null or as long as its `size` says, and the storage is ours from
        // now on.
        let (ring, (place, lines)) =
            unsafe { (read_sized(ring)?, storage::split(storage, storage_size)?) };
        let ring = ring.get()?;
        let Attached { handle, queue } = place.write(Attached {
            handle: MaybeUninit::uninit(),
            // SAFETY: the header requires a true ring that outlives the queue, and that nothing else
            // polls.
            queue: unsafe { CompletionQueue::attach(&ring, &table.0, lines) }?,
        });
        cq.write(handle.write(ringbell_cq {
            core: queue.into(),
            #[cfg(feature = "capi-all")]
            verbs: None,
        }));
        Ok(())
    })
}

/// Makes room for more QPs, in further storage of `ringbell_cq_storage_size`. The handle stays in
/// its first storage. Any given to this call before is free again.
///
/// # Safety
/// `storage` has `storage_size` bytes, which nothing else uses while the handle lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringbell_cq_grow(
    cq: Option<&mut ringbell_cq>,
    storage: *mut c_void,
    storage_size: usize,
) -> ringbell_result {
    set_up(|| {
        // SAFETY: the caller gives up the storage.
        let lines = unsafe { storage::lines(storage, storage_size) }?;
        Ok(non_null(cq)?.attached()?.relocate(lines)?)
    })
}

/// The completions that queues attached from now on can reserve, or 0 for a null queue.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_unreserved(cq: Option<&mut ringbell_cq>) -> u32 {
    cq.map_or(0, |cq| {
        #[cfg(feature = "capi-all")]
        if cq.verbs.is_some() {
            return cq.made().map_or(0, |made| made.unreserved());
        }
        cq.core().unreserved()
    })
}

/// Asks for one event at the next completion, or with `solicited_only` at the next failure or
/// solicited message. `*may_sleep` says whether it is safe to wait for that. If not, completions
/// are waiting: poll, and arm again. A wake-up can find the queue empty.
///
/// On a queue with `RINGBELL_CQ_EVENTS` this reads all earlier events itself. On any other the
/// caller reads them, and must first pass each to `ringbell_cq_count_events`.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_arm(
    cq: Option<&mut ringbell_cq>,
    solicited_only: bool,
    may_sleep: Option<&mut MaybeUninit<bool>>,
) -> ringbell_result {
    set_up(|| {
        let (cq, may_sleep) = (non_null(cq)?, non_null(may_sleep)?);
        let wake = if solicited_only {
            Wake::Solicited
        } else {
            Wake::Any
        };
        #[cfg(feature = "capi-all")]
        if cq.verbs.is_some() && cq.reads_own_events()? {
            may_sleep.write(cq.made()?.arm(wake)?);
            return Ok(());
        }
        may_sleep.write(cq.core().arm(wake)?);
        Ok(())
    })
}

/// Says that the caller has read this many more of the queue's events from its channel.
#[unsafe(no_mangle)]
pub extern "C" fn ringbell_cq_count_events(
    cq: Option<&mut ringbell_cq>,
    events: u32,
) -> ringbell_result {
    call(|| non_null(cq).map(|cq| cq.core().count_events(events)))
}
