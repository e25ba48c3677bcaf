//! A completion queue that serves verbs calls: its queues join without it, it shares the ring with
//! QPs that libmlx5 drives, and nobody has listed the regions.

use super::arm::Alarm;
use super::entries::Entries;
use super::settle::Side;
use super::{CompletionQueue, CompletionRing};
use crate::mlx5::cqe::{Tail, opcode};
use crate::mlx5::wqe::Data;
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
    pub(crate) fn listing(&self, qp_number: u32) -> Listing {
        Listing::receiver(qp_number, self.ledger)
    }
}

impl<'a> CompletionQueue<'a> {
    /// Takes over a ring at any index, while the NIC may be writing it.
    ///
    /// # Safety
    /// As for [`attach`](Self::attach), but for outstanding work.
    pub(crate) unsafe fn resume(
        ring: &CompletionRing,
        rules: VerbsRules,
        regions: &'a RegionTable<'a>,
        storage: &'a mut [Storage],
    ) -> Result<Self, AttachError> {
        Storage::require(storage, CompletionRing::lines(1))?;
        // SAFETY: passed on to the caller.
        let entries = unsafe { Entries::new(ring, |_| Ok(())) }?;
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
        // SAFETY: passed on to the caller.
        self.entries = unsafe { Entries::new(ring, |_| Ok(())) }?;
        // A resize took an entry, and arming goes by the record.
        self.entries.skip(0);
        Ok(())
    }

    /// # Safety
    /// The queue completes here, and stays until it has been [expelled](Self::expel).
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

    /// Removes a QP and all its entries. `strange_receive` sees those of its receives first, if
    /// they are not ringbell's.
    pub(crate) fn expel(&mut self, qp_number: u32, mut strange_receive: impl FnMut(&[u8])) {
        if self.receivers.find(qp_number).is_none() {
            let ahead = (0..self.entries.len()).map(|ahead| self.index().wrapping_add(ahead));
            for index in ahead.take_while(|&index| self.entries.ready(index).is_some()) {
                // SAFETY: the entry is ready, and is not handed back meanwhile.
                unsafe {
                    if self.is_of(qp_number, Side::Receive, self.entries.at(index)) {
                        strange_receive(self.entries.whole(index));
                    }
                }
            }
        }
        // The buffers of a QP that is going may be gone already.
        let copy = (self.verbs_rules.as_mut())
            .map(|rules| core::mem::replace(&mut rules.copy, |_, _, _, _| true));
        self.detach_sender(qp_number, &mut |_| {});
        self.detach_receiver(qp_number, &mut |_| {});
        for side in [Side::Send, Side::Receive] {
            self.extract(qp_number, side, &mut |_| {});
        }
        if let Some((rules, copy)) = self.verbs_rules.as_mut().zip(copy) {
            rules.copy = copy;
        }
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
    pub(crate) fn stranger(&mut self) -> Option<&[u8]> {
        let stops = self.stops_at(self.entries.ready(self.index())?);
        self.verbs_rules.as_mut()?.stopped = false;
        // SAFETY: the entry is ready, and the borrow keeps it from being handed back.
        stops.then(|| unsafe { self.entries.whole(self.index()) })
    }

    /// The shared queue and the place in it, if the next entry says that a receive met a page
    /// fault. The peer then sends its message again, so verbs posts the receive anew.
    fn faulted(&self) -> Option<(Ledger, u32)> {
        const ABORTED_BY_PAGE_FAULT: [u8; 2] = [0x93, 0x22];
        let tail = self.entries.ready(self.index())?;
        // SAFETY: the entry is ready.
        let codes = unsafe { self.entries.next.fields() }.timestamp;
        if tail.opcode() != opcode::RESPONDER_ERROR || !codes.ends_with(&ABORTED_BY_PAGE_FAULT) {
            return None;
        }
        let ledger = (self.receivers.find(tail.qp_number()))
            .filter(|ledger| ledger.header().kind != Kind::Receive)?;
        Some((ledger, shared::outstanding_index(ledger, tail.counter())?))
    }

    /// Retires the receive of a [stranger](Self::stranger) that met a page fault, and gives its
    /// QP, its id and its buffers.
    pub(crate) fn take_faulted(&mut self) -> Option<(u32, u64, std::vec::Vec<Data>)> {
        let (ledger, entry) = self.faulted()?;
        let (wqes, qp_number) = (ledger.header().wqes, self.entries.next.tail().qp_number());
        let buffers = (1..wqes.stride as usize)
            // SAFETY: the segments are those of an outstanding entry.
            .map(|at| Data::decode(unsafe { wqes.entry(entry).add(at).read() }.words()))
            .take_while(|&buffer| buffer != Data::TERMINATOR)
            .collect();
        let id = (ledger.slot(entry).id).load(core::sync::atomic::Ordering::Relaxed);
        // SAFETY: the ledger is a shared queue's.
        unsafe { shared::retire(ledger, entry) };
        Some((qp_number, id, buffers))
    }

    /// Hands back a [stranger](Self::stranger).
    pub(crate) fn pass_over(&mut self) {
        self.entries.hand_back_one();
    }

    /// The index of the next entry.
    pub(crate) fn index(&self) -> u32 {
        self.entries.index
    }

    /// The entries of the present ring that have been handed back.
    pub(crate) fn taken(&self) -> u64 {
        self.entries.taken()
    }
}
