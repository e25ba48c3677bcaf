//! The hot loop. It takes plain successes, and leaves every other entry to `settle`.

use core::sync::atomic::Ordering::Relaxed;

use super::entries::{Entries, EntryRef};
use super::{Completion, CompletionQueue, Outcome};
use crate::arch;
use crate::mlx5::cqe::Tail;
use crate::queue::ledger::{Kind, Ledger, in_window};
use crate::queue::shared;

impl CompletionQueue<'_> {
    /// Passes up to `max` outcomes to `deliver`, in the NIC's order, and returns how many.
    ///
    /// Fewer than `max` means that the queue was found empty. By the time `deliver` sees an
    /// outcome, its data is in place and its queue has the space back, so `deliver` may post.
    #[inline(always)]
    pub fn poll(&mut self, max: usize, mut deliver: impl FnMut(Outcome)) -> usize {
        let mut wanted = max;
        while wanted != 0 {
            let tail = self.entries.next.tail();
            if !tail.has_owner(self.entries.owner) {
                break;
            }
            let taken = self.take_plain(tail, wanted, &mut deliver);
            if taken != 0 {
                wanted -= taken as usize;
                continue;
            }
            match self.take_unusual() {
                None => break,
                Some(None) => {}
                Some(Some(outcome)) => {
                    wanted -= 1;
                    deliver(outcome);
                }
            }
        }
        max - wanted
    }

    /// Delivers plain successes, starting with the entry whose last word is `tail`, and counts
    /// them. `wanted` is not 0.
    #[inline(always)]
    fn take_plain(&mut self, tail: Tail, wanted: usize, deliver: &mut impl FnMut(Outcome)) -> u32 {
        let (first, owner) = (self.entries.index, self.entries.owner);
        let more = (self.entries.last_of_run.wrapping_sub(first) as usize).min(wanted - 1);
        let mut run = Run {
            entry: self.entries.next,
            tail,
            index: first,
            last: first.wrapping_add(more as u32),
            stride: self.entries.stride,
            entries: &mut self.entries,
        };
        loop {
            let qp_number = run.tail.qp_number();
            let pause = if run.tail.is_plain_requester(owner) {
                match self.senders.find(qp_number) {
                    Some(ledger) => run.take_sends(ledger, deliver),
                    None => Pause::End,
                }
            } else if run.tail.is_plain_responder(owner) {
                match self.receivers.find(qp_number) {
                    Some(ledger) => run.take_receives(ledger, deliver),
                    None => Pause::End,
                }
            } else {
                Pause::End
            };
            if pause == Pause::End {
                return run.index.wrapping_sub(first);
            }
        }
    }
}

#[derive(PartialEq, Eq)]
enum Pause {
    /// The next entry, if it is ready, is of another QP or kind.
    OtherQueue,
    End,
}

/// Consecutive entries within one lap. Dropping it hands back those read, even if `deliver` panics.
struct Run<'e> {
    entries: &'e mut Entries,
    entry: EntryRef,
    tail: Tail,
    index: u32,
    last: u32,
    stride: usize,
}

impl Run<'_> {
    /// Delivers entries for as long as they match the current one. `retire` frees the request that
    /// a counter names and gives its id, or declines.
    #[inline(always)]
    fn take_alike(
        &mut self,
        deliver: &mut impl FnMut(Outcome),
        mut retire: impl FnMut(u16) -> Option<u64>,
    ) -> Pause {
        let model = self.tail;
        loop {
            // SAFETY: `tail` showed the entry ready, and it is handed back only on drop.
            let fields = unsafe { self.entry.fields() };
            let Some(id) = retire(self.tail.counter()) else {
                arch::rarely();
                return Pause::End;
            };
            let completion = Completion::new(id, self.tail, fields);
            let was_last = self.index == self.last;
            // SAFETY: it is read only before `last`, which is in this lap, and `hand_back` replaces
            // it if the lap is over.
            self.entry = unsafe { self.entry.following(self.stride) };
            self.index = self.index.wrapping_add(1);
            deliver(Ok(completion));
            if was_last {
                return Pause::End;
            }
            self.tail = self.entry.tail();
            if !self.tail.continues(model) {
                return Pause::OtherQueue;
            }
        }
    }

    #[inline(always)]
    fn take_sends(&mut self, ledger: Ledger, deliver: &mut impl FnMut(Outcome)) -> Pause {
        let (mut retired, published) = (ledger.retired(), ledger.published());
        let mask = ledger.header().wqes.mask;
        self.take_alike(
            deliver,
            #[inline(always)]
            |counter| {
                let index = in_window(counter, retired, published)?;
                // SAFETY: the mask is the ledger's own.
                let sent = unsafe { ledger.slot_masked(index, mask) }.sent_for_caller(index)?;
                retired = sent.end;
                ledger.retire(retired);
                Some(sent.id)
            },
        )
    }

    #[inline(always)]
    fn take_receives(&mut self, ledger: Ledger, deliver: &mut impl FnMut(Outcome)) -> Pause {
        let header = ledger.header();
        if header.out_of_turn.load(Relaxed) != 0 {
            arch::rarely();
            return Pause::End;
        }
        let (mut retired, published) = (ledger.retired(), ledger.published());
        let (in_ring_order, mask) = (header.kind == Kind::Receive, header.wqes.mask);
        self.take_alike(
            deliver,
            #[inline(always)]
            |counter| {
                if !in_ring_order {
                    let entry = shared::outstanding_index(ledger, counter)?;
                    let id = ledger.slot(entry).id.load(Relaxed);
                    // SAFETY: a receiver's ledger that is not in ring order is a shared queue's.
                    unsafe { shared::retire(ledger, entry) };
                    return Some(id);
                }
                let index = retired.index();
                if counter != index as u16 || index == published.index() {
                    return None;
                }
                // SAFETY: the mask is the ledger's own.
                let id = unsafe { ledger.slot_masked(index, mask) }.id.load(Relaxed);
                retired = retired.after(1);
                ledger.retire(retired);
                Some(id)
            },
        )
    }
}

impl Drop for Run<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.entries.hand_back(self.entry, self.index);
    }
}
