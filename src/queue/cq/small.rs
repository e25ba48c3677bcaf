//! The hot loop's copy of a message of up to 32 bytes, which the NIC has put inside its CQE.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use crate::arch::{Segment, usually};
use crate::mlx5::cqe::{Cqe, Pattern};
use crate::mlx5::wqe::Data;
use crate::region::table::Copier;

/// Counts the QPs that have closed and are still attached, so that the others seldom need a look-up.
///
/// A QP that closes makes its queue's owner say so, counts itself here, and then
/// [waits for copies](crate::RegionTable::wait_for_copies), each in `SeqCst` order.
#[repr(C)]
pub(crate) struct Closed {
    pub all: AtomicU32,
    /// By the low byte of the key.
    pub by_key: [AtomicU32; 256],
}

impl Closed {
    pub const fn none() -> Self {
        Self {
            all: AtomicU32::new(0),
            by_key: [const { AtomicU32::new(0) }; 256],
        }
    }
}

pub(crate) static NONE_CLOSED: Closed = Closed::none();

/// How a poll puts a small message in its buffer. What it declines goes to the slow path.
pub(crate) trait Unpack: Copy {
    /// Whether the buffers of this QP may be written. It is asked before a run of its messages.
    fn is_open(self, guards: &Guards<'_>, pattern: Pattern) -> bool;
    fn copy(self, guards: &Guards<'_>, buffer: Data, bytes: &[u8]) -> bool;

    /// `first` is the first data segment of the entry's receive.
    #[inline(always)]
    fn unpack(self, guards: &Guards<'_>, first: &Segment, entry: &Cqe) -> bool {
        // SAFETY: any 16 bytes are these, and a segment is aligned for them.
        let buffer = unsafe { &*core::ptr::from_ref(first).cast::<Data>() }.swap_bytes();
        let len = u32::from_be_bytes(entry.byte_cnt);
        // SAFETY: they are the first bytes of the entry, which has no padding.
        let bytes = || unsafe {
            core::slice::from_raw_parts(core::ptr::from_ref(entry).cast(), len as usize)
        };
        usually(len <= 32)
            && usually(len <= buffer.byte_count)
            && self.copy(guards, buffer, bytes())
    }
}

/// What says whether a buffer may still be written.
pub(crate) struct Guards<'a> {
    pub copier: Copier<'a>,
    pub closed: &'a Closed,
}

/// A QP that closes during a run makes the copier forget its region, which only the slow path finds
/// again. So the run ends, and the next one asks.
#[derive(Clone, Copy)]
pub(crate) struct Guarded;

impl Unpack for Guarded {
    #[inline(always)]
    fn is_open(self, guards: &Guards<'_>, pattern: Pattern) -> bool {
        usually(guards.closed.all.load(SeqCst) == 0)
            || guards.closed.by_key[pattern.qp_number() as u8 as usize].load(SeqCst) == 0
    }

    #[inline(always)]
    fn copy(self, guards: &Guards<'_>, buffer: Data, bytes: &[u8]) -> bool {
        guards
            .copier
            .copy_to_recent((buffer.lkey, buffer.addr), bytes)
    }
}
