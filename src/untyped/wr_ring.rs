//! The usual doorbells of `ibv_wr_complete`, which read a request back as its steps stored it.

use crate::arch::{Segment, usually};
use crate::mlx5::wqe::BLOCK_BYTES;
use crate::queue::doorbell::{Doorbell, Way};
use crate::untyped::verbs_queue::VerbsQueue;

/// Loads the `NTH` segment after `from` as two words. One wide load would wait for their stores.
///
/// # Safety
/// That segment is readable.
#[inline(always)]
unsafe fn read_by_words<const NTH: usize>(from: *const Segment) -> Segment {
    #[cfg(target_arch = "x86_64")]
    {
        let segment;
        // SAFETY: both loads are within the segment.
        unsafe {
            core::arch::asm!(
                "movq {0}, [{1} + 16 * {2}]",
                "movhps {0}, [{1} + 16 * {2} + 8]",
                out(xmm_reg) segment,
                in(reg) from,
                const NTH,
                options(pure, nostack, readonly, preserves_flags),
            );
        }
        Segment(segment)
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        let first = from.wrapping_add(NTH).cast::<u64>();
        // SAFETY: both loads are within the segment.
        Segment::new([0, 1].map(|word| unsafe { first.add(word).read_volatile() }))
    }
}

/// # Safety
/// The block is readable.
#[inline(always)]
unsafe fn block_by_words(first: *const Segment) -> [Segment; 4] {
    // SAFETY: each segment is within it.
    unsafe {
        [
            read_by_words::<0>(first),
            read_by_words::<1>(first),
            read_by_words::<2>(first),
            read_by_words::<3>(first),
        ]
    }
}

impl VerbsQueue {
    /// Rings if several requests are waiting, and says whether it did.
    #[inline(always)]
    pub fn ring_if_several(&self, doorbell: &Doorbell) -> bool {
        let poster = &self.poster;
        let several = (poster.head).requests_since(poster.encoder.ledger.published()) > 1;
        if several {
            poster.ring_plainly(poster.encoder, doorbell, poster.last_request(), poster.head);
        }
        several
    }

    /// Rings if one request is waiting that goes as one or two blocks of BlueFlame, and says whether
    /// it did. A datagram with data has two blocks at least.
    ///
    /// # Safety
    /// The place has been [found](Self::find_place) since the poster last moved by other means.
    #[inline(always)]
    pub unsafe fn ring_if_short<const DATAGRAM: bool>(&self, doorbell: &Doorbell) -> bool {
        let (poster, encoder) = (&self.poster, self.poster.encoder);
        let (start, head) = (encoder.ledger.published(), poster.head);
        if !DATAGRAM && head == start.after(1) {
            if doorbell.way([start, start, head]) != Way::CopyBlock {
                return false;
            }
            // SAFETY: the block is in the ring, and the register holds one.
            unsafe {
                let block = block_by_words(encoder.wqes.block(start.index()));
                poster.ring_block(encoder.ledger, doorbell, head, block);
            }
            return true;
        }
        let positions = [start, start, start.after(2)];
        // Found from the place, which is sooner than from the index. One that has been found and
        // still needs finding is the spare block.
        let first = (self.place.block.cast::<Segment>()).wrapping_byte_sub(2 * BLOCK_BYTES);
        if !(usually(head == positions[2])
            && usually(doorbell.half_bytes >= 2 * BLOCK_BYTES)
            && usually(!self.place.needs_finding)
            && usually(first >= encoder.wqes.first))
        {
            return false;
        }
        // SAFETY: the place is at the head and not the spare one, so the request's two blocks are those before it.
        let [mut block, second_block] = unsafe { first.cast::<[[Segment; 4]; 2]>().read() };
        if !DATAGRAM {
            // These two were stored by words. The rest are whole, unless `memcpy` wrote them.
            // SAFETY: the block is in the ring.
            [block[0], block[1], _, _] = unsafe { block_by_words(first) };
        }
        poster.ring_reading(encoder, doorbell, positions, |nth| match nth {
            0 => block,
            _ => second_block,
        });
        true
    }
}
