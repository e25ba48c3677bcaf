//! The register that tells the NIC about new send work, rung as by `post_send_db` in libmlx5.

use core::cell::Cell;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use static_assertions::assert_not_impl_any;

use crate::arch::{self, Segment};
use crate::error::{AttachError, aligned, ensure_geometry};
use crate::mlx5::wqe::{BLOCK_BYTES, SEGMENTS_PER_BLOCK};
use crate::queue::ledger::Position;

/// A doorbell register.
///
/// A BlueFlame register takes a lone request whole, which saves the NIC a read over PCIe. Its two
/// halves are written in turn and copies must not interleave, so one `Doorbell` stands for it and
/// cannot be shared between threads. A [`SendQueue`](crate::SendQueue) either owns its doorbell, or
/// borrows it together with the other QPs of a thread domain.
#[derive(Debug)]
#[doc(alias("blueflame", "bf", "uar"))]
#[repr(C)]
pub struct Doorbell {
    pub(crate) next_half: Cell<*mut Segment>,
    /// 0 without BlueFlame.
    pub(crate) half_bytes: usize,
    /// Held for each store, if other threads may ring the register and it may be write-combining.
    pub(crate) lock: Option<&'static Lock>,
    /// Another thread may be the next to ring.
    pub(crate) may_move: Cell<bool>,
}

#[derive(Debug)]
#[repr(align(64))]
pub(crate) struct Lock(pub AtomicBool);

/// Doorbells of one register do not know of each other, so its address chooses their lock.
pub(crate) static LOCKS: [Lock; 64] = [const { Lock(AtomicBool::new(false)) }; 64];

impl Lock {
    /// `ring` ends by flushing its store, which must leave this CPU before another makes the next.
    #[inline(always)]
    pub fn hold(&self, ring: impl FnOnce()) {
        while self.0.swap(true, Acquire) {
            while self.0.load(Relaxed) {
                core::hint::spin_loop();
            }
        }
        ring();
        self.0.store(false, Release);
    }
}

// SAFETY: the register is tied to no thread, and `Cell` keeps two from ringing it at once.
unsafe impl Send for Doorbell {}
assert_not_impl_any!(Doorbell: Sync);

impl Doorbell {
    /// Takes sole charge of a register whose halves have `half_bytes` each (`mlx5dv_qp::bf`).
    ///
    /// A size of 0 gives single 8-byte stores, with no lock.
    ///
    /// # Safety
    /// The register stays mapped while this exists, and nothing else writes it: neither libmlx5,
    /// for another QP, nor another `Doorbell`. A thread domain's register can be had that way.
    /// One for which libmlx5 reports a size of 0 does not combine writes, and may be shared.
    pub unsafe fn blueflame(register: *mut u8, half_bytes: usize) -> Result<Self, AttachError> {
        ensure_geometry(
            matches!(half_bytes, 0 | 64 | 128 | 256 | 512 | 1024),
            "a BlueFlame half must be 0 bytes, or a power of two from 64 to 1024",
        )?;
        ensure_geometry(
            aligned(register, (2 * half_bytes).max(8)),
            "a doorbell register must be non-null, and aligned to 8 bytes and to its two halves",
        )?;
        Ok(Self {
            next_half: Cell::new(register.cast()),
            half_bytes,
            lock: None,
            may_move: Cell::new(true),
        })
    }

    /// Rings a register with single 8-byte stores, which any number of threads may do at once. As
    /// in libmlx5 and UCX, each store takes a spin lock, since the register may be write-combining.
    ///
    /// # Safety
    /// The register stays mapped while this exists, and no other thread copies a request to it by
    /// BlueFlame meanwhile. libmlx5 does that for each QP that it still drives.
    pub unsafe fn plain(register: *mut u8) -> Result<Self, AttachError> {
        // SAFETY: with no halves, the only writes are the 8-byte ones that the caller allows.
        let alone = unsafe { Self::blueflame(register, 0) }?;
        // Registers are 512 bytes apart, and a page has two.
        let (page, place) = (register.addr() >> 12, register.addr() >> 9 & 1);
        Ok(Self {
            lock: LOCKS.get((2 * page + place) % LOCKS.len()),
            ..alone
        })
    }

    /// Says whether only the calling thread rings from now on. If so no fence follows a BlueFlame copy,
    /// as under UCX's `UCS_THREAD_MODE_SINGLE`. Clear it before another thread takes over.
    ///
    /// # Safety
    /// While it is set no other thread rings the register, not even under a lock.
    pub unsafe fn set_one_thread(&self, one_thread: bool) {
        arch::flush_stores();
        self.may_move.set(!one_thread);
    }

    /// Whole lines leave the CPU by themselves, and this thread's next doorbell has a fence before it.
    /// Only another thread's could overtake them.
    #[inline(always)]
    pub(crate) fn end_copy(&self) {
        match self.may_move.get() {
            true => arch::flush_stores(),
            false => arch::after_whole_lines(),
        }
    }

    /// Whether lone requests go by BlueFlame.
    pub fn has_blueflame(&self) -> bool {
        self.half_bytes != 0
    }

    /// How to ring for the requests from `start` to `head`, of which the last starts at `last`.
    #[inline(always)]
    pub(crate) fn way(&self, [start, last, head]: [Position; 3]) -> Way {
        let holds = |blocks: u32| blocks as usize * BLOCK_BYTES <= self.half_bytes;
        let blocks = head.entries_since(start);
        if last != start {
            // Several requests, which BlueFlame cannot carry.
        } else if head == start.after(1) {
            if arch::usually(holds(1)) {
                return Way::CopyBlock;
            }
        } else if holds(blocks) {
            return Way::CopyBlocks(blocks);
        }
        Way::Plain
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Option<&'static Lock> {
        self.lock
    }

    /// Takes the half whose turn it is. The caller flushes stores before and after writing it.
    #[inline(always)]
    pub(crate) fn next_half(&self) -> Half {
        let half = self.next_half.get();
        self.next_half
            .set(half.map_addr(|address| address ^ self.half_bytes));
        Half(half)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    /// One 8-byte store, after which the NIC fetches the WQEs.
    Plain,
    /// BlueFlame, for a WQE of one block.
    CopyBlock,
    CopyBlocks(u32),
}

/// One turn at a register. It is used at once, while its [`Doorbell`] is borrowed.
pub(crate) struct Half(*mut Segment);

impl Half {
    /// Rings with the first word of the last WQE's control segment.
    #[inline(always)]
    pub fn ring(self, control: u64) {
        // SAFETY: the register is mapped and aligned, by the constructor's contract.
        unsafe { arch::write_register(self.0.cast(), control) };
    }

    /// Copies the `nth` block of a WQE. They must come in ascending order (`mlx5_bf_copy`).
    ///
    /// # Safety
    /// The doorbell's [way](Doorbell::way) was to copy that block.
    #[inline(always)]
    pub unsafe fn copy(&self, nth: u32, block: [Segment; 4]) {
        let first = nth as usize * SEGMENTS_PER_BLOCK as usize;
        // SAFETY: the half is mapped, ours alone and, as the caller says, long enough.
        unsafe { arch::write_block(self.0.add(first), block) };
    }

    /// Copies a WQE of two blocks or more. A datagram and a short inline message need no loop.
    ///
    /// # Safety
    /// The doorbell's [way](Doorbell::way) was to copy that many blocks.
    #[inline(always)]
    pub unsafe fn copy_several(
        self,
        [first, second]: [[Segment; 4]; 2],
        blocks: u32,
        block: impl Fn(u32) -> [Segment; 4],
    ) {
        // SAFETY: each is one of those blocks.
        unsafe {
            self.copy(0, first);
            self.copy(1, second);
            if !arch::usually(blocks == 2) {
                for nth in 2..blocks {
                    self.copy(nth, block(nth));
                }
            }
        }
    }
}
