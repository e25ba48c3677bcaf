//! The core's completion queue under the rules of verbs: its queues join without it, it shares the
//! ring with QPs that libmlx5 drives, and nobody has listed the regions.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::error::AttachError;
use crate::ibv_compat::objects::entry::Entry;
use crate::ibv_compat::objects::listing::Listing;
use crate::ibv_compat::objects::memory;
use crate::mlx5::cqe::{Cqe, opcode};
use crate::mlx5::wqe::Data;
use crate::queue::cq::hook::{Hook, Owner};
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::reader::Reader;
use crate::queue::cq::retire::{outstanding_receive, retire_receive};
use crate::queue::cq::ring::{CompletionRing, Entries};
use crate::queue::cq::slow_path::Side;
use crate::queue::ledger::Ledger;
use crate::region::table::RegionTable;
use crate::storage::Storage;

pub(crate) struct VerbsRules {
    /// The address of the CQ's context.
    pub device: usize,
    /// A payload under this key goes nowhere.
    pub null_key: Option<u32>,
    /// An index of this lap in 64 bits, for any thread.
    pub recent_index: AtomicU64,
}

impl Owner for VerbsRules {
    fn claims(&self, entry: &Cqe, queue: Option<Ledger>) -> bool {
        match Side::of(entry.tail) {
            Ok(_) => queue.is_none_or(|queue| faulted(entry, queue).is_some()),
            Err(_) => matches!(
                entry.tail.opcode(),
                opcode::RESIZE_CQ | opcode::NO_PACKET | opcode::SIG_ERR
            ),
        }
    }

    fn copy(&self, buffer: Data, bytes: &[u8], _: &Cqe, _: &RegionTable<'_>) -> bool {
        self.null_key == Some(buffer.lkey)
            || memory::deliver(self.device, buffer.lkey, buffer.addr, bytes)
    }

    fn starts_run(&self, index: u32) {
        let before = self.recent_index.load(Relaxed);
        let since = index.wrapping_sub(before as u32);
        self.recent_index.store(before + u64::from(since), Relaxed);
    }
}

/// The place in a shared queue, if the entry says that its receive met a page fault. The peer then
/// sends its message again, so verbs posts the receive anew.
fn faulted(entry: &Cqe, queue: Ledger) -> Option<u32> {
    let is_fault = entry.tail.opcode() == opcode::RESP_ERR && entry.syndromes().is_page_fault();
    (is_fault && queue.is_shared()).then(|| outstanding_receive(queue, entry.wqe_counter()))?
}

impl<'a> CompletionQueue<'a> {
    /// Takes over a ring at any index, while the NIC may be writing it.
    ///
    /// # Safety
    /// `ring` is true and nothing else polls it. It and `rules` outlive the result.
    pub(crate) unsafe fn resume(
        ring: &CompletionRing,
        rules: &VerbsRules,
        regions: &'a RegionTable<'a>,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        Storage::require(storage, CompletionRing::lines(1))?;
        // SAFETY: the ring and the rules outlive the queue, and any thread may use the rules.
        let (entries, hook) = unsafe { (Entries::in_use(ring)?, Hook::new(rules, true)) };
        let reader = Reader::new(entries, ring.first_index, hook);
        Ok(Self::of_parts(reader, ring.capacity, regions, storage))
    }

    /// Goes on in another ring, with the same queues.
    ///
    /// # Safety
    /// `ring` is true, outlives the queue, and has no other poller.
    pub(crate) unsafe fn move_to(&mut self, ring: &CompletionRing) -> Result<(), AttachError> {
        // SAFETY: the ring is true, outlives the reader, and has no other.
        let entries = unsafe { Entries::in_use(ring) }?;
        self.reader = Reader::new(entries, ring.first_index, self.reader.hook);
        // A resize took an entry, and arming goes by the record.
        self.reader.skip(0);
        Ok(())
    }

    /// # Safety
    /// The queue completes here, and stays until it has been [unlisted](Self::unlist).
    pub(crate) unsafe fn enlist(&mut self, listing: Listing) -> Result<(), AttachError> {
        let directory = match listing.side {
            Side::Send => &mut self.senders,
            Side::Receive => &mut self.receivers,
        };
        directory.check_room(listing.qp_number)?;
        directory.insert(listing.qp_number, listing.ledger);
        Ok(())
    }

    /// Removes a QP, and leaves its entries.
    pub(crate) fn unlist(&mut self, qp_number: u32) {
        self.reader.forget_recent();
        for directory in [&mut self.senders, &mut self.receivers] {
            if directory.find(qp_number).is_some() {
                directory.remove(qp_number);
            }
        }
    }

    /// The entry that is `ahead` of the next, if it is ready. So are those before it.
    pub(crate) fn peek(&self, ahead: u32) -> Option<Entry> {
        Entry::at(&self.reader.ring, self.index().wrapping_add(ahead))
    }

    /// Removes the entries of a QP that has stopped, which `is_its` tells, and returns how many. No
    /// buffer is touched. Its receives go back to its shared queue if that is listed, and are
    /// otherwise shown to `foreign_receive`.
    pub(crate) fn purge(
        &mut self,
        qp_number: Option<u32>,
        is_its: impl Fn(&Cqe) -> bool,
        mut foreign_receive: impl FnMut(Entry),
    ) -> u32 {
        let ledger = qp_number.and_then(|number| self.receivers.find(number));
        let side_if_its = |fields: &Cqe| Side::of(fields.tail).ok().filter(|_| is_its(fields));
        let (first, mut end) = (self.index(), self.index());
        for entry in (0..self.reader.ring.len).map_while(|ahead| self.peek(ahead)) {
            end = end.wrapping_add(1);
            match (side_if_its(&entry.fields()), ledger) {
                (Some(Side::Receive), None) => foreign_receive(entry),
                (Some(Side::Receive), Some(ledger)) if ledger.is_shared() => {
                    if let Some(index) = outstanding_receive(ledger, entry.fields().wqe_counter()) {
                        retire_receive(ledger, index);
                    }
                }
                _ => {}
            }
        }
        // SAFETY: each was seen ready above, and none has been handed back.
        let gone =
            unsafe { (self.reader.ring).close_gaps([first, end], |it| side_if_its(it).is_some()) };
        // The NIC may write an entry again as soon as it is handed back.
        crate::arch::flush_stores();
        self.reader.skip(gone);
        gone
    }

    /// Whether the last poll stopped short of an empty ring.
    #[inline(always)]
    pub(crate) fn has_stopped(&self) -> bool {
        self.reader.hook.has_stopped
    }

    /// The entry at which the last poll stopped, unless queues that have joined since explain it.
    pub(crate) fn foreign_cqe(&mut self) -> Option<Entry> {
        let foreign = self.peek(0).filter(|entry| self.stops_at(&entry.fields()));
        self.reader.hook.has_stopped = false;
        foreign
    }

    /// The place in a listed shared queue, if the next entry says that its receive met a page fault.
    pub(crate) fn faulted(&self) -> Option<u32> {
        let entry = self.peek(0)?.fields();
        faulted(&entry, self.receivers.find(entry.tail.qp_number())?)
    }

    /// Hands back a [foreign entry](Self::foreign_cqe).
    pub(crate) fn pass_over(&mut self) {
        self.reader.hand_back_one();
    }

    /// The index of the next entry.
    pub(crate) fn index(&self) -> u32 {
        self.reader.index
    }
}
