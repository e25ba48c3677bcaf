//! The hot loop. It takes plain successes, and leaves every other entry to `settle`.
//!
//! Its shape is chosen for the optimiser: exits do not meet before they return, so that a constant
//! `max` folds away, and nothing but `deliver` is called between two entries.

use core::sync::atomic::Ordering::Relaxed;

use super::directory::Directory;
use super::entries::{Entries, EntryRef};
use super::{Completion, CompletionQueue, Outcome};
use crate::arch;
use crate::mlx5::cqe::Pattern;
use crate::queue::ledger::{Kind, Ledger, Position, in_window};
use crate::queue::shared;

impl CompletionQueue<'_> {
    /// Passes up to `max` outcomes to `deliver`, in the NIC's order, and returns how many.
    ///
    /// Fewer than `max` means that the queue was found empty. By the time `deliver` sees an
    /// outcome, its data is in place and its queue has the space back, so `deliver` may post.
    #[inline(always)]
    pub fn poll(&mut self, max: usize, mut deliver: impl FnMut(Outcome)) -> usize {
        if max == 0 {
            return 0;
        }
        let mut wanted = max;
        loop {
            let entries = &mut self.entries;
            let pattern = entries.next.tail().pattern();
            // SAFETY: each ledger is taken only when its pattern has matched.
            let end = unsafe {
                if pattern == entries.sender.pattern {
                    let ledger = entries.sender.ledger();
                    run::<Sends>(
                        entries,
                        &self.senders,
                        ledger,
                        pattern,
                        wanted,
                        &mut deliver,
                    )
                } else if !pattern.same_lap(entries.sender.pattern) {
                    return max - wanted;
                } else if pattern == entries.receiver.pattern {
                    let ledger = entries.receiver.ledger();
                    run::<Receives>(
                        entries,
                        &self.receivers,
                        ledger,
                        pattern,
                        wanted,
                        &mut deliver,
                    )
                } else if pattern == entries.sharer.pattern {
                    let ledger = entries.sharer.ledger();
                    run::<Shared>(
                        entries,
                        &self.receivers,
                        ledger,
                        pattern,
                        wanted,
                        &mut deliver,
                    )
                } else if pattern.is_plain() && self.remember(pattern) {
                    continue;
                } else {
                    End::Unusual { wanted }
                }
            };
            match end {
                End::Satisfied => return max,
                End::Paused { wanted: left } => wanted = left,
                End::Unusual { wanted: left } => {
                    wanted = left;
                    let mut outcome = None;
                    if !self.take_unusual(&mut outcome) {
                        return max - wanted;
                    }
                    if let Some(outcome) = outcome {
                        deliver(outcome);
                        if wanted == 1 {
                            return max;
                        }
                        wanted -= 1;
                    }
                }
            }
        }
    }

    /// Makes the queue of a plain success the recent one of its kind, if the hot loop can serve it.
    #[inline(never)]
    fn remember(&mut self, pattern: Pattern) -> bool {
        let entries = &mut self.entries;
        let (recent, ledger) = if let Some(ledger) = Sends::find(&self.senders, pattern) {
            (&mut entries.sender, ledger)
        } else if let Some(ledger) = Receives::find(&self.receivers, pattern) {
            (&mut entries.receiver, ledger)
        } else if let Some(ledger) = Shared::find(&self.receivers, pattern) {
            (&mut entries.sharer, ledger)
        } else {
            return false;
        };
        let ledger = Some(ledger);
        *recent = Recent { pattern, ledger };
        true
    }
}

/// The queue of one kind that completed last, and what its plain successes look like on this lap.
#[derive(Clone, Copy)]
pub(super) struct Recent {
    pub pattern: Pattern,
    /// Set whenever the pattern can match.
    ledger: Option<Ledger>,
}

impl Recent {
    pub const NONE: Self = Self {
        pattern: Pattern::NONE,
        ledger: None,
    };

    /// # Safety
    /// An entry has matched the pattern.
    #[inline(always)]
    unsafe fn ledger(&self) -> Ledger {
        // SAFETY: only `Pattern::NONE` goes without a ledger, and it matches nothing.
        unsafe { self.ledger.unwrap_unchecked() }
    }
}

/// Why a run ended, and how many outcomes are still wanted.
enum End {
    Satisfied,
    /// The next entry is of another kind, or not ready, or in the next lap.
    Paused {
        wanted: usize,
    },
    /// The next entry is ready, and needs `settle`.
    Unusual {
        wanted: usize,
    },
}

/// Delivers up to `wanted` consecutive plain successes of one kind of queue.
///
/// # Safety
/// The next entry is ready and has `pattern`, for which `Q::find` gave `ledger`. `wanted` is not 0.
#[inline(always)]
unsafe fn run<Q: Retire>(
    entries: &mut Entries,
    directory: &Directory,
    ledger: Ledger,
    mut pattern: Pattern,
    wanted: usize,
    deliver: &mut impl FnMut(Outcome),
) -> End {
    let (mut queue, mut entry, mut left) = (Q::new(ledger), entries.next, wanted);
    loop {
        // SAFETY: its pattern has shown the entry ready, and it has not been handed back.
        let fields = unsafe { entry.fields() };
        let Some(id) = queue.retire(fields.counter()) else {
            arch::rarely();
            entries.hand_back(entry, wanted - left);
            return End::Unusual { wanted: left };
        };
        // SAFETY: it is read only before `stop`, and `hand_back` replaces it there.
        entry = unsafe { entry.following(entries.stride) };
        left -= 1;
        let on_panic = HandBack(entries, entry, wanted - left);
        deliver(Ok(Completion::new(id, Q::RECEIVES, fields)));
        core::mem::forget(on_panic);

        if left == 0 {
            entries.hand_back(entry, wanted);
            return End::Satisfied;
        }
        if entry == entries.stop {
            arch::rarely();
            break;
        }
        let next = entry.tail().pattern();
        if next != pattern {
            match next.same_lap(pattern).then(|| Q::find(directory, next)) {
                Some(Some(ledger)) => (queue, pattern) = (Q::new(ledger), next),
                _ => break,
            }
        }
    }
    entries.hand_back(entry, wanted - left);
    End::Paused { wanted: left }
}

struct HandBack<'e>(&'e mut Entries, EntryRef, usize);

impl Drop for HandBack<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.hand_back(self.1, self.2);
    }
}

/// The poller's side of one kind of queue, with what it needs held in registers.
trait Retire {
    const RECEIVES: bool;

    /// The ledger of the entry's queue, if the entry is a plain success of this kind of queue.
    fn find(directory: &Directory, pattern: Pattern) -> Option<Ledger>;
    /// `ledger` comes from `find`.
    fn new(ledger: Ledger) -> Self;
    /// Frees the request that `counter` names and gives its id, or declines and changes nothing.
    fn retire(&mut self, counter: u16) -> Option<u64>;
}

/// A queue whose requests complete in ring order.
struct InOrder<const RECEIVES: bool> {
    ledger: Ledger,
    retired: Position,
    published: Position,
    mask: u32,
}

type Sends = InOrder<false>;
type Receives = InOrder<true>;

impl<const RECEIVES: bool> Retire for InOrder<RECEIVES> {
    const RECEIVES: bool = RECEIVES;

    #[inline(always)]
    fn find(directory: &Directory, pattern: Pattern) -> Option<Ledger> {
        if !RECEIVES {
            return pattern
                .is_plain_requester()
                .then(|| directory.find(pattern.qp_number()))?;
        }
        find_receiver(directory, pattern).filter(|ledger| {
            let header = ledger.header();
            header.kind == Kind::Receive && header.out_of_turn.load(Relaxed) == 0
        })
    }

    #[inline(always)]
    fn new(ledger: Ledger) -> Self {
        Self {
            ledger,
            retired: ledger.retired(),
            published: ledger.published(),
            mask: ledger.header().wqes.mask,
        }
    }

    #[inline(always)]
    fn retire(&mut self, counter: u16) -> Option<u64> {
        // Found from the counter alone, so that the load need not wait for the previous entry's.
        // SAFETY: the mask is the ledger's own.
        let slot = unsafe { self.ledger.slot_masked(counter.into(), self.mask) };
        let id = if RECEIVES {
            let index = self.retired.index();
            if counter != index as u16 || index == self.published.index() {
                return None;
            }
            self.retired = self.retired.next_receive();
            slot.id.load(Relaxed)
        } else {
            let sent = slot.sent_for_caller(in_window(counter, self.retired, self.published)?)?;
            self.retired = sent.end;
            sent.id
        };
        self.ledger.retire(self.retired);
        Some(id)
    }
}

struct Shared(Ledger);

impl Retire for Shared {
    const RECEIVES: bool = true;

    #[inline(always)]
    fn find(directory: &Directory, pattern: Pattern) -> Option<Ledger> {
        find_receiver(directory, pattern).filter(|ledger| ledger.header().kind != Kind::Receive)
    }

    #[inline(always)]
    fn new(ledger: Ledger) -> Self {
        Self(ledger)
    }

    #[inline(always)]
    fn retire(&mut self, counter: u16) -> Option<u64> {
        let entry = shared::outstanding_index(self.0, counter)?;
        let id = self.0.slot(entry).id.load(Relaxed);
        // SAFETY: `find` gives only a shared queue's ledger.
        unsafe { shared::retire(self.0, entry) };
        Some(id)
    }
}

#[inline(always)]
fn find_receiver(directory: &Directory, pattern: Pattern) -> Option<Ledger> {
    pattern
        .is_plain_responder()
        .then(|| directory.find(pattern.qp_number()))?
}
