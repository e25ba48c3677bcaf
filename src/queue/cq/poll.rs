//! The hot loop. It takes plain successes and small messages, and leaves every other entry to `slow_path`.
//!
//! Its shape is chosen for the optimiser: exits do not meet before they return, so that a constant
//! `max` folds away, and nothing but `deliver` is called between two entries.

use crate::arch;
use crate::queue::cq::completion::Completion;
use crate::queue::cq::outcome::Outcome;
use crate::queue::cq::queue::CompletionQueue;
use crate::queue::cq::reader::{Reader, Recent};
use crate::queue::cq::retire::{AnySender, OneSender, Own, Receivers, Retire, Sends, Shared};
use crate::queue::cq::ring::EntryRef;
use crate::queue::cq::small::{Guarded, Unpack};

impl CompletionQueue<'_> {
    /// Passes up to `max` outcomes to `deliver`, in the NIC's order, and returns how many. It
    /// does the job of `ibv_poll_cq`.
    ///
    /// Fewer than `max` means that the queue was found empty. By the time `deliver` sees an
    /// outcome, its data is in place and its queue has the space back, so `deliver` may post.
    #[doc(alias("ibv_poll_cq", "poll_cq", "ibv_start_poll"))]
    #[inline(always)]
    pub fn poll(&mut self, max: usize, deliver: impl FnMut(Outcome)) -> usize {
        self.poll_with(max, Guarded, deliver)
    }

    /// `unpack` chooses how small messages get to their buffers.
    #[inline(always)]
    pub(crate) fn poll_with<U: Unpack>(
        &mut self,
        max: usize,
        unpack: U,
        mut deliver: impl FnMut(Outcome),
    ) -> usize {
        if max == 0 {
            return 0;
        }
        let mut wanted = max;
        loop {
            let (reader, deliver) = (&mut self.reader, &mut deliver);
            let entry = reader.next;
            let tail = entry.tail();
            if !tail.on_lap_of(reader.sender.pattern) {
                return max - wanted;
            }
            let (pattern, receivers) = (tail.pattern(), &self.receivers);
            let (small, copy) = (pattern.toggle_payload_32(true), (&self.guards, unpack));
            let is_small =
                |recent: &Recent| recent.matches_again(small) && unpack.is_open(copy.0, pattern);
            // SAFETY: the entry is ready, and each ledger is taken only when its pattern has matched.
            let end = unsafe {
                if pattern == reader.sender.pattern {
                    let queue = OneSender(Sends::new(reader.sender.ledger()), pattern);
                    run(reader, entry, queue, wanted, deliver)
                } else if pattern == reader.receiver.pattern {
                    let queue = Receivers::<Own, U, false>::new(reader.receiver, receivers, copy);
                    run(reader, entry, queue, wanted, deliver)
                } else if pattern == reader.sharer.pattern {
                    let queue = Receivers::<Shared, U, false>::new(reader.sharer, receivers, copy);
                    run(reader, entry, queue, wanted, deliver)
                } else if let Some(queue) = AnySender::new(&self.senders, pattern) {
                    run(reader, entry, queue, wanted, deliver)
                } else if is_small(&reader.receiver) {
                    let queue = Receivers::<Own, U, true>::new(reader.receiver, receivers, copy);
                    run(reader, entry, queue, wanted, deliver)
                } else if is_small(&reader.sharer) {
                    let queue = Receivers::<Shared, U, true>::new(reader.sharer, receivers, copy);
                    run(reader, entry, queue, wanted, deliver)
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
}

/// Why a run ended, and how many outcomes are still wanted.
enum End {
    Satisfied,
    /// The next entry is of another kind, or not ready, or in the next lap.
    Paused {
        wanted: usize,
    },
    /// The next entry is ready, and needs the slow path.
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
    reader: &mut Reader,
    mut entry: EntryRef,
    mut queue: Q,
    wanted: usize,
    deliver: &mut impl FnMut(Outcome),
) -> End {
    let planned = reader.run_length(wanted);
    let mut left = planned;
    loop {
        // SAFETY: its pattern has shown the entry ready, and it has not been handed back.
        let fields = unsafe { entry.fields() };
        let Some(id) = queue.retire(fields) else {
            arch::rarely();
            reader.hand_back(entry, planned - left);
            let wanted = wanted - (planned - left);
            return End::Unusual { wanted };
        };
        // SAFETY: it is read only within the planned run, and `hand_back` replaces it at the end.
        entry = unsafe { entry.following(reader.ring.stride) };
        left -= 1;
        let on_panic = HandBack(reader, entry, planned - left);
        deliver(Ok(Completion::new(id, Q::RECEIVES, fields)));
        core::mem::forget(on_panic);

        // SAFETY: the entry before is the one just delivered, which has not been handed back.
        let last = |stride| unsafe { entry.preceding(stride) };
        if left == 0 {
            queue.end_run(reader, last);
            reader.hand_back(entry, planned);
            if planned == wanted {
                return End::Satisfied;
            }
            let wanted = wanted - planned;
            return End::Paused { wanted };
        }
        if !queue.follow(entry.tail().pattern()) {
            queue.end_run(reader, last);
            reader.hand_back(entry, planned - left);
            let wanted = wanted - (planned - left);
            return End::Paused { wanted };
        }
    }
}

struct HandBack<'e>(&'e mut Reader, EntryRef, usize);

impl Drop for HandBack<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.hand_back(self.1, self.2);
    }
}
