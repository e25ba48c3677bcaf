//! The hot loop. It takes plain successes, and leaves every other entry to `settle`.
//!
//! Its shape is chosen for the optimiser: exits do not meet before they return, so that a constant
//! `max` folds away, and nothing but `deliver` is called between two entries.

use super::entries::{Entries, EntryRef};
use super::retire::{AnySender, OneSender, Own, ReceiveKind, Receivers, Retire, Sends, Shared};
use super::{Completion, CompletionQueue, Outcome};
use crate::arch;
use crate::mlx5::cqe::Pattern;
use crate::queue::ledger::Ledger;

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
            let (entries, deliver) = (&mut self.entries, &mut deliver);
            let entry = entries.next;
            let tail = entry.tail();
            if !tail.on_lap_of(entries.sender.pattern) {
                return max - wanted;
            }
            let (pattern, receivers) = (tail.pattern(), &self.receivers);
            // SAFETY: the entry is ready, and each ledger is taken only when its pattern has matched.
            let end = unsafe {
                if pattern == entries.sender.pattern {
                    let queue = OneSender(Sends::new(entries.sender.ledger()), pattern);
                    run(entries, entry, queue, wanted, deliver)
                } else if pattern == entries.receiver.pattern {
                    let queue = Receivers::<Own>::new(entries.receiver, receivers);
                    run(entries, entry, queue, wanted, deliver)
                } else if pattern == entries.sharer.pattern {
                    let queue = Receivers::<Shared>::new(entries.sharer, receivers);
                    run(entries, entry, queue, wanted, deliver)
                } else if let Some(queue) = AnySender::new(&self.senders, pattern) {
                    entries.sender = Recent::new(pattern, queue.ledger);
                    run(entries, entry, queue, wanted, deliver)
                } else if pattern.is_plain() && self.remember_receiver(pattern) {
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

    /// Whether the next entry is not ready. Some that are not fail this quick test.
    #[cfg(any(feature = "capi", feature = "ibv-compat"))]
    #[inline(always)]
    pub(crate) fn seems_empty(&self) -> bool {
        !(self.entries.next.tail()).on_lap_of(self.entries.sender.pattern)
    }

    /// Takes the next entry if it is a plain success of the send or receive queue that completed
    /// last, and says whether it was one. It calls nothing, so its caller needs no stack frame.
    #[cfg(any(feature = "capi", feature = "ibv-compat"))]
    #[inline(always)]
    pub(crate) fn poll_usual(&mut self, mut deliver: impl FnMut(Completion)) -> bool {
        let entries = &mut self.entries;
        let (entry, pattern) = (entries.next, entries.next.tail().pattern());
        let later = entries.index.wrapping_add(1);
        if entries.ends_run(later) {
            return false;
        }
        // SAFETY: a pattern that matches shows the entry ready, and that its ledger is set. The
        // entry is not the last of its run.
        unsafe {
            if pattern == entries.sender.pattern {
                let (mut queue, fields) = (Sends::new(entries.sender.ledger()), entry.fields());
                let Some(id) = queue.retire(fields.counter()) else {
                    return false;
                };
                deliver(Completion::new(id, false, fields));
            } else if pattern == entries.receiver.pattern {
                let (mut queue, fields) = (Own::new(entries.receiver.ledger()), entry.fields());
                let Some(id) = queue.retire(fields.counter()) else {
                    return false;
                };
                deliver(Completion::new(id, true, fields));
            } else {
                return false;
            }
            entries.move_within_run(entry.following(entries.stride), later);
        }
        true
    }

    /// Makes the queue of a plain receive the recent one of its kind, if the hot loop can serve it.
    #[inline(never)]
    pub(super) fn remember_receiver(&mut self, pattern: Pattern) -> bool {
        if let Some(ledger) = Own::find(&self.receivers, pattern) {
            self.entries.receiver = Recent::new(pattern, ledger);
        } else if let Some(ledger) = Shared::find(&self.receivers, pattern) {
            self.entries.sharer = Recent::new(pattern, ledger);
        } else {
            return false;
        }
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

    #[inline(always)]
    fn new(pattern: Pattern, ledger: Ledger) -> Self {
        let ledger = Some(ledger);
        Self { pattern, ledger }
    }

    /// # Safety
    /// An entry has matched the pattern.
    #[inline(always)]
    pub unsafe fn ledger(&self) -> Ledger {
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
/// `entry` is the next one, is ready, and is a plain success of `queue`. `wanted` is not 0.
#[inline(always)]
unsafe fn run<Q: Retire>(
    entries: &mut Entries,
    mut entry: EntryRef,
    mut queue: Q,
    wanted: usize,
    deliver: &mut impl FnMut(Outcome),
) -> End {
    let planned = entries.run_length(wanted);
    let mut left = planned;
    loop {
        // SAFETY: its pattern has shown the entry ready, and it has not been handed back.
        let fields = unsafe { entry.fields() };
        let Some(id) = queue.retire(fields.counter()) else {
            arch::rarely();
            entries.hand_back(entry, planned - left);
            let wanted = wanted - (planned - left);
            return End::Unusual { wanted };
        };
        // SAFETY: it is read only within the planned run, and `hand_back` replaces it at the end.
        entry = unsafe { entry.following(entries.stride) };
        left -= 1;
        let on_panic = HandBack(entries, entry, planned - left);
        deliver(Ok(Completion::new(id, Q::RECEIVES, fields)));
        core::mem::forget(on_panic);

        if left == 0 {
            entries.hand_back(entry, planned);
            if planned == wanted {
                return End::Satisfied;
            }
            let wanted = wanted - planned;
            return End::Paused { wanted };
        }
        if !queue.follow(entry.tail().pattern()) {
            entries.hand_back(entry, planned - left);
            let wanted = wanted - (planned - left);
            return End::Paused { wanted };
        }
    }
}

struct HandBack<'e>(&'e mut Entries, EntryRef, usize);

impl Drop for HandBack<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.hand_back(self.1, self.2);
    }
}
