//! Compressed CQEs, in the basic layout.
//!
//! A run of N completions takes N slots. The first holds a title, with what they share. Their minis
//! lie eight to a slot, 1, 8, 16 and so on after it, and the NIC writes no other slot
//! (`mlx5e_decompress_cqes_start` in Linux, `uct_ib_mlx5_iface_cqe_unzip` in UCX 1.13).
//!
//! The next lap needs the owner bit of every slot rewritten anyway. So the slow path rewrites the
//! whole run as plain entries, and nothing else has to know that it was compressed.

use crate::arch;
use crate::mlx5::cqe::{CQE_BYTES, Cqe, Format, Mini, Tail, opcode};
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::ring::Entries;
use crate::queue::cq::slow_path::control_at;
use crate::queue::ledger::in_window;

/// The freestanding C library has no room for it, and refuses such a ring.
pub(crate) const IS_BUILT: bool = !cfg!(freestanding);
const MINIS: usize = CQE_BYTES / size_of::<Mini>();

impl Entries {
    /// The title at `index`, if it can be that of a run of at most `room` entries.
    ///
    /// # Safety
    /// The entry was seen ready, and has not been handed back.
    pub(crate) unsafe fn title(&self, index: u32, room: u32) -> Option<Cqe> {
        // SAFETY: the entry is ready, and is copied at once.
        let title = *unsafe { self.at(index).fields() };
        // A run of one would have its minis in the next entry's slot. Errors are never compressed.
        let is_possible = (2..=room).contains(&u32::from_be_bytes(title.byte_cnt))
            && title.tail.opcode() <= opcode::RESP_SEND_INV;
        (self.compressed && is_possible).then_some(title)
    }

    /// Rewrites a run as plain entries. `tail_of` gives the tail of each in turn, less its owner bit.
    ///
    /// # Safety
    /// `title` is the [title](Self::title) at `index`, and nothing refers to a slot of its run.
    pub(crate) unsafe fn expand(
        &self,
        index: u32,
        title: &Cqe,
        mut tail_of: impl FnMut(Mini) -> Tail,
    ) {
        let count = u32::from_be_bytes(title.byte_cnt);
        for first in (0..count).step_by(MINIS) {
            let array = self.at(index.wrapping_add(first.max(1)));
            // SAFETY: the slot is in the run, which the title's owner bit and its barrier cover.
            let minis = unsafe { array.0.cast::<[Mini; MINIS]>().read() };
            for (nth, mini) in (first..count).zip(minis) {
                let (at, mut entry) = (index.wrapping_add(nth), *title);
                entry.byte_cnt = mini.byte_cnt;
                entry.tail = tail_of(mini).with_owner(self.owner_at(at));
                // SAFETY: the slot is ours until it is handed back, and any minis in it are copied.
                unsafe { self.at(at).0.write(entry) };
            }
        }
        // These stores must not land on the NIC's next lap, and on Arm handing back orders only loads.
        if cfg!(target_arch = "aarch64") {
            arch::flush_stores();
        }
    }
}

impl CompletionQueue<'_> {
    /// As [`Entries::ready`]. The tail is a title's only if its run cannot be expanded.
    #[inline(always)]
    pub(crate) fn ready_and_expanded(&mut self, index: u32) -> Option<Tail> {
        let tail = self.reader.ring.ready(index)?;
        if IS_BUILT && tail.format() == Format::Compressed {
            // SAFETY: the entry is ready.
            return Some(unsafe { self.expand(index) }.unwrap_or(tail));
        }
        Some(tail)
    }

    /// Gives the tail of the run's first entry.
    ///
    /// # Safety
    /// The entry at `index` was seen ready, and has not been handed back.
    #[cold]
    #[inline(never)]
    unsafe fn expand(&mut self, index: u32) -> Option<Tail> {
        // The run may be of a QP that has only just joined.
        { self.reader.hook }.owner().catch_up(self);
        let ring = &self.reader.ring;
        // A detach looks ahead of the poll, and a run must not wrap onto what it has passed.
        let room = ring.len - index.wrapping_sub(self.reader.index);
        // SAFETY: the entry is ready.
        let title = unsafe { ring.title(index, room) }?;
        // A request that is not outstanding is reported when its entry's turn comes, as any is.
        if title.tail.opcode() == opcode::REQ {
            let ledger = self.senders.find(title.tail.qp_number());
            let tail_of = |mini: Mini| {
                let counter = u16::from_be_bytes(mini.wqe_counter);
                // UCX and DPDK disagree on where a mini has the opcode, so it comes from the WQE.
                let control = ledger.and_then(|ledger| {
                    in_window(counter, ledger.retired(), ledger.published())
                        .map(|index| control_at(ledger, index))
                });
                (title.tail.expanded(counter)).with_wqe_opcode(control.map_or(0, |it| it.opcode))
            };
            // SAFETY: the title is that entry's, and the queue is borrowed exclusively.
            unsafe { ring.expand(index, &title, tail_of) };
        } else {
            // A shared queue's counter is a place in its ring, so it wraps with that.
            let shared = self.receiver_of(&title).filter(|ledger| ledger.is_shared());
            let last = shared.map_or(u16::MAX, |ledger| ledger.header().wqes.mask as u16);
            let mut counter = title.tail.wqe_counter();
            let tail_of = |_| {
                let tail = title.tail.expanded(counter);
                counter = if counter == last {
                    0
                } else {
                    counter.wrapping_add(1)
                };
                tail
            };
            // SAFETY: the title is that entry's, and the queue is borrowed exclusively.
            unsafe { ring.expand(index, &title, tail_of) };
        }
        Some(ring.at(index).tail())
    }
}
