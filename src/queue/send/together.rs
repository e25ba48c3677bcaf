//! Ringing many QPs with shared barriers.

use core::mem::ManuallyDrop;

use super::batch::Batch;
use super::poster::Poster;
use crate::queue::ledger::Position;
use crate::{Doorbell, arch};

/// The queues that share the first barrier. More would keep the first of them waiting.
const AT_ONCE: usize = 16;

/// Rings each batch as [`Batch::ring`] would, with fewer barriers.
///
/// Up to 16 queues share the barrier before their doorbells. Those with registers of their own also
/// share the one after.
///
/// ```
/// # use ringbell::{Inline, PostError, SendQueue};
/// fn broadcast(queues: &mut [SendQueue], refused: &mut Vec<PostError>) {
///     ringbell::ring_all(queues.iter_mut().map(|queue| {
///         let mut batch = queue.batch();
///         refused.extend(batch.send(Inline(b"go")).push().err());
///         batch
///     }));
/// }
/// ```
#[inline]
pub fn ring_all<'q, T>(batches: impl IntoIterator<Item = Batch<'q, T>>) {
    let mut round = Round::new();
    for batch in batches {
        let batch = ManuallyDrop::new(batch);
        // SAFETY: the batch is not used again, so this takes over its borrow.
        let poster = unsafe { core::ptr::read(&batch.poster) };
        let last = (batch.head.position != batch.start).then_some(batch.last);
        round.add(poster, batch.doorbell, last);
    }
}

/// A queue whose record has been stored, and whose doorbell is due.
#[derive(Clone, Copy)]
struct Due<'q> {
    poster: &'q Poster,
    doorbell: &'q Doorbell,
    last_index: u32,
    /// The blocks to copy by BlueFlame, or 0.
    copied: u32,
}

/// Collects doorbells, and rings them when it is full or dropped.
pub(super) struct Round<'q> {
    due: [Option<Due<'q>>; AT_ONCE],
    count: usize,
}

impl<'q> Round<'q> {
    #[inline]
    pub fn new() -> Self {
        Self {
            due: [None; AT_ONCE],
            count: 0,
        }
    }

    /// Publishes whatever has not been rung. `last` is where its last request starts, if known.
    #[inline]
    pub fn add(&mut self, poster: &'q Poster, doorbell: &'q Doorbell, last: Option<Position>) {
        let (start, head) = (poster.ledger.published(), poster.head);
        if start == head {
            return;
        }
        let last = last.unwrap_or_else(|| poster.last_request(start));
        let blocks = head.entries_since(start);
        let by_blueflame = last == start && doorbell.holds(blocks);
        poster.publish(poster.ledger, head);
        self.due[self.count % AT_ONCE] = Some(Due {
            poster,
            doorbell,
            last_index: last.index(),
            copied: if by_blueflame { blocks } else { 0 },
        });
        self.count += 1;
        if self.count == AT_ONCE {
            self.ring();
        }
    }

    #[inline(never)]
    fn ring(&mut self) {
        let all = self.due.iter().take(self.count).flatten();
        let (mut unflushed, mut count) = ([0; AT_ONCE], 0);
        arch::flush_stores();
        for due in all {
            let (encoder, register) = (due.poster.encoder, due.doorbell.register());
            // Two writes to one register could merge, and a doorbell be lost.
            if unflushed.iter().take(count).any(|&other| other == register) {
                arch::flush_stores();
                count = 0;
            }
            (unflushed[count % AT_ONCE], count) = (register, count + 1);
            let block = |offset| encoder.read_block(due.last_index.wrapping_add(offset));
            let ring = || due.doorbell.next_half().ring(block(0)[0].words()[0]);
            match (due.copied, due.doorbell.lock()) {
                (0, None) => ring(),
                (0, Some(lock)) => {
                    lock.hold(|| {
                        ring();
                        arch::flush_stores();
                    });
                    count = 0;
                }
                // SAFETY: `add` found that the register holds these blocks.
                (blocks, _) => unsafe { due.doorbell.next_half().copy(blocks, block) },
            }
        }
        if count != 0 {
            arch::flush_stores();
        }
        self.count = 0;
    }
}

impl Drop for Round<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.count != 0 {
            self.ring();
        }
    }
}
