//! Ringing many QPs with shared barriers.

use core::mem::ManuallyDrop;

use heapless::Vec;

use crate::arch;
use crate::queue::doorbell::{Doorbell, Way};
use crate::queue::relay;
use crate::queue::send::batch::Batch;
use crate::queue::send::poster::Poster;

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
        round.add(poster, batch.doorbell);
    }
}

/// A queue whose record has been stored, and whose doorbell is due.
#[derive(Clone, Copy)]
struct Due<'q> {
    poster: &'q Poster,
    doorbell: &'q Doorbell,
    last_index: u32,
    way: Way,
}

/// Collects doorbells, and rings them when it is full or dropped.
pub(crate) struct Round<'q> {
    due: Vec<Due<'q>, AT_ONCE>,
}

impl<'q> Round<'q> {
    #[inline]
    pub fn new() -> Self {
        Self { due: Vec::new() }
    }

    /// Publishes whatever has not been rung.
    #[inline]
    pub fn add(&mut self, poster: &'q Poster, doorbell: &'q Doorbell) {
        let (start, head) = (poster.encoder.ledger.published(), poster.head);
        if start == head {
            return;
        }
        let last = poster.last_request();
        poster.publish(poster.encoder.ledger, head);
        // A full round has been rung, so there is room.
        let _ = self.due.push(Due {
            poster,
            doorbell,
            last_index: last.index(),
            way: doorbell.way([start, last, head]),
        });
        if self.due.is_full() {
            self.ring();
        }
    }

    #[inline(never)]
    fn ring(&mut self) {
        let mut unflushed = Vec::<usize, AT_ONCE>::new();
        arch::flush_stores();
        for due in &self.due {
            let (encoder, register) = (due.poster.encoder, due.doorbell.register());
            // Two writes to one register could merge, and a doorbell be lost.
            if unflushed.contains(&register) {
                arch::flush_stores();
                unflushed.clear();
            }
            // It has room for one of each doorbell.
            let _ = unflushed.push(register);
            let block = |offset| encoder.read_block(due.last_index.wrapping_add(offset));
            let ring = || due.doorbell.next_half().ring(block(0)[0].words()[0]);
            let copy = |blocks| {
                let half = due.doorbell.next_half();
                // SAFETY: it is called only with the blocks that the doorbell's way gave.
                (0..blocks).for_each(|nth| unsafe { half.copy(nth, block(nth)) });
            };
            match (due.way, due.doorbell.lock()) {
                (Way::CopyBlock, _) => copy(1),
                (Way::CopyBlocks(blocks), _) => copy(blocks),
                (Way::Plain, None) => ring(),
                (Way::Plain, Some(_)) if due.poster.relay.is_some() => {
                    relay::tell(&due.poster.relay, &due.poster.encoder.ledger);
                }
                (Way::Plain, Some(lock)) => {
                    lock.hold(|| {
                        ring();
                        arch::flush_stores();
                    });
                    unflushed.clear();
                }
            }
        }
        match (&unflushed[..], self.due.last()) {
            ([], _) => {}
            ([_], Some(last)) if last.way != Way::Plain => last.doorbell.end_copy(),
            _ => arch::flush_stores(),
        }
        self.due.clear();
    }
}

impl Drop for Round<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.due.is_empty() {
            self.ring();
        }
    }
}

impl Doorbell {
    /// The same for every doorbell that writes this register.
    #[inline(always)]
    fn register(&self) -> usize {
        self.next_half.get().addr() & !self.half_bytes
    }
}
