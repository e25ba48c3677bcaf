//! A completion queue that serves verbs calls: its queues join without it, it shares the ring with
//! QPs that libmlx5 drives, and nobody has listed the regions.

use core::sync::atomic::AtomicU64;

use super::arm::Alarm;
use super::entries::Entries;
use super::settle::Side;
use super::{CompletionQueue, CompletionRing};
use crate::mlx5::cqe::{CQE_BYTES, Cqe, Tail, opcode};
use crate::queue::ledger::{Kind, Ledger};
use crate::queue::shared;
use crate::{AttachError, ReceiveQueue, ReceiveRing, RegionTable, SharedReceiveQueue, Storage};

pub(crate) struct VerbsRules {
    /// Puts a payload from a CQE at an address under a key of `device`, and says whether it could.
    pub copy: fn(device: usize, key: u32, address: u64, bytes: &[u8]) -> bool,
    pub device: usize,
    /// A payload under this key goes nowhere.
    pub null_key: Option<u32>,
    /// The last poll stopped at a [stranger](CompletionQueue::stranger).
    pub stopped: bool,
}

/// A work queue, as its completion queue needs to know it.
#[derive(Clone, Copy)]
pub(crate) struct Listing {
    pub qp_number: u32,
    side: Side,
    ledger: Ledger,
}

// SAFETY: a ledger is shared through atomics.
unsafe impl Send for Listing {}
// SAFETY: it only reads the ledger's atomics.
unsafe impl Sync for Listing {}

impl Listing {
    pub(in crate::queue) fn sender(qp_number: u32, ledger: Ledger) -> Self {
        Self {
            qp_number,
            side: Side::Send,
            ledger,
        }
    }

    fn receiver(qp_number: u32, ledger: Ledger) -> Self {
        Self {
            qp_number,
            side: Side::Receive,
            ledger,
        }
    }

    pub fn for_qp(self, qp_number: u32) -> Self {
        Self { qp_number, ..self }
    }

    /// The receives that the NIC has been given. Any thread may ask while the queue lives.
    pub fn receives(&self) -> u64 {
        self.ledger.published().0
    }
}

/// A copy of a ready CQE.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    bytes: [u8; 2 * CQE_BYTES],
    len: usize,
}

impl Entry {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub fn fields(&self) -> Cqe {
        let fields = &self.bytes()[self.len - CQE_BYTES..];
        // SAFETY: these are as many bytes as a `Cqe` has, and any are valid.
        unsafe { fields.as_ptr().cast::<Cqe>().read_unaligned() }
    }

    /// The same entry under another opcode, and with no payload inside.
    pub fn recast(mut self, opcode: u8) -> Self {
        self.bytes[self.len - 1] = opcode << 4;
        self
    }
}

impl<'a> ReceiveQueue<'a> {
    /// # Safety
    /// As for `CompletionQueue::attach_receive`.
    pub(crate) unsafe fn unlisted(
        ring: &ReceiveRing,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        // SAFETY: passed on to the caller.
        unsafe { Self::new(ring, storage) }
    }

    pub(crate) fn listing(&self) -> Listing {
        Listing::receiver(self.qp_number(), self.ledger)
    }
}

impl SharedReceiveQueue<'_> {
    /// Each QP that uses the queue puts its own number in.
    pub(crate) fn listing(&self) -> Listing {
        Listing::receiver(0, self.ledger)
    }
}

impl<'a> CompletionQueue<'a> {
    /// Takes over a ring at any index, while the NIC may be writing it.
    ///
    /// # Safety
    /// As for [`attach`](Self::attach), but for outstanding work. `tally` starts as the ring's index,
    /// and outlives the result, which keeps it within a lap of the index.
    pub(crate) unsafe fn resume(
        ring: &CompletionRing,
        rules: VerbsRules,
        tally: *const AtomicU64,
        regions: &'a RegionTable<'a>,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        Storage::require(storage, CompletionRing::lines(1))?;
        // SAFETY: passed on to the caller.
        let mut entries = unsafe { Entries::new(ring, |_| Ok(())) }?;
        entries.tally = tally;
        let queue = Self::of_parts(entries, Alarm::new(ring)?, ring.capacity, regions, storage);
        Ok(Self {
            verbs_rules: Some(rules),
            ..queue
        })
    }

    /// Goes on in another ring, with the same queues.
    ///
    /// # Safety
    /// As for [`resume`](Self::resume).
    pub(crate) unsafe fn move_to(&mut self, ring: &CompletionRing) -> Result<(), AttachError> {
        let tally = self.entries.tally;
        // SAFETY: the caller vouches for the ring.
        self.entries = unsafe { Entries::new(ring, |_| Ok(())) }?;
        self.entries.tally = tally;
        // A resize took an entry, and arming goes by the record.
        self.entries.skip(0);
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
        self.entries.forget_recent();
        for directory in [&mut self.senders, &mut self.receivers] {
            if directory.find(qp_number).is_some() {
                directory.remove(qp_number);
            }
        }
    }

    /// The entry that is `ahead` of the next, if it is ready. So are those before it.
    pub(crate) fn peek(&self, ahead: u32) -> Option<Entry> {
        let index = self.index().wrapping_add(ahead);
        self.entries.ready(index)?;
        // SAFETY: the entry is ready, and the borrow keeps it from being handed back.
        let (whole, mut bytes) = (unsafe { self.entries.whole(index) }, [0; _]);
        bytes[..whole.len()].copy_from_slice(whole);
        let len = whole.len();
        Some(Entry { bytes, len })
    }

    /// Removes the entries of a QP that has stopped, which `is_its` tells, and returns how many. No
    /// buffer is touched. Its receives go back to its shared queue if that is listed, and are
    /// otherwise shown to `strange_receive`.
    pub(crate) fn purge(
        &mut self,
        qp_number: Option<u32>,
        is_its: impl Fn(&Cqe) -> bool,
        mut strange_receive: impl FnMut(Entry),
    ) -> u32 {
        let ledger = qp_number.and_then(|number| self.receivers.find(number));
        let ready = (0..self.entries.len()).map_while(|ahead| self.peek(ahead));
        let mut gone = std::vec::Vec::new();
        for (entry, fields) in ready.map(|entry| (entry, entry.fields())) {
            let side = Side::of(fields.tail).ok().filter(|_| is_its(&fields));
            gone.push(side.is_some());
            match (side, ledger) {
                (Some(Side::Receive), None) => strange_receive(entry),
                (Some(Side::Receive), Some(ledger)) if ledger.header().kind != Kind::Receive => {
                    if let Some(index) = shared::outstanding_index(ledger, fields.counter()) {
                        // SAFETY: the ledger is a shared queue's.
                        unsafe { shared::retire(ledger, index) };
                    }
                }
                _ => {}
            }
        }
        let mut gap = 0;
        for (ahead, &is_gone) in gone.iter().enumerate().rev() {
            let index = self.index().wrapping_add(ahead as u32);
            if is_gone {
                gap += 1;
            } else if gap != 0 {
                // SAFETY: both are among the ready entries, `gap` apart.
                unsafe { self.entries.move_entry(index, index.wrapping_add(gap)) };
            }
        }
        // The NIC may write an entry again as soon as it is handed back.
        crate::arch::flush_stores();
        self.entries.skip(gap);
        gap
    }

    /// Whether the next entry, which has this tail, is for the caller to deal with.
    pub(super) fn stops_at(&mut self, tail: Tail) -> bool {
        if self.verbs_rules.is_none() {
            return false;
        }
        let stop = match Side::of(tail) {
            Ok(Side::Send) => self.senders.find(tail.qp_number()).is_none(),
            Ok(Side::Receive) => {
                self.receivers.find(tail.qp_number()).is_none() || self.faulted().is_some()
            }
            Err(_) => matches!(
                tail.opcode(),
                opcode::RESIZE | opcode::TAG_MATCHING | opcode::SIGNATURE_ERROR
            ),
        };
        if let Some(rules) = &mut self.verbs_rules {
            rules.stopped = stop;
        }
        stop
    }

    /// Whether the last poll stopped short of an empty ring.
    #[inline(always)]
    pub(crate) fn has_stopped(&self) -> bool {
        // SAFETY: only a queue from `resume` is asked.
        unsafe { self.verbs_rules.as_ref().unwrap_unchecked() }.stopped
    }

    /// The entry at which the last poll stopped, unless queues that have joined since explain it.
    pub(crate) fn stranger(&mut self) -> Option<Entry> {
        let entry = self.peek(0);
        let stranger = entry.filter(|entry| self.stops_at(entry.fields().tail));
        self.verbs_rules.as_mut()?.stopped = false;
        stranger
    }

    /// The place in a listed shared queue, if the next entry says that its receive met a page fault.
    /// The peer then sends its message again, so verbs posts the receive anew.
    pub(crate) fn faulted(&self) -> Option<u32> {
        const ABORTED_BY_PAGE_FAULT: [u8; 2] = [0x93, 0x22];
        let tail = self.entries.ready(self.index())?;
        // SAFETY: the entry is ready.
        let codes = unsafe { self.entries.next.fields() }.timestamp;
        if tail.opcode() != opcode::RESPONDER_ERROR || !codes.ends_with(&ABORTED_BY_PAGE_FAULT) {
            return None;
        }
        let ledger = (self.receivers.find(tail.qp_number()))
            .filter(|ledger| ledger.header().kind != Kind::Receive)?;
        shared::outstanding_index(ledger, tail.counter())
    }

    /// Hands back a [stranger](Self::stranger).
    pub(crate) fn pass_over(&mut self) {
        self.entries.hand_back_one();
    }

    /// The index of the next entry.
    pub(crate) fn index(&self) -> u32 {
        self.entries.index
    }
}
