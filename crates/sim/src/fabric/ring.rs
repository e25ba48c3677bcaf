//! A queue of packets in shared memory, with one writing and one reading process.

use crate::engine::Dma;
use crate::engine::packet::PACKET_BYTES;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

/// Deep enough that a sender is still streaming when a descheduled receiver comes back.
const DATA_BYTES: usize = 4 << 20;
const COUNTER_BYTES: usize = 4096;
pub(super) const RING_BYTES: usize = COUNTER_BYTES + DATA_BYTES;
/// A record is its payload's length, a header and, from this offset on, the payload.
const PAYLOAD_OFFSET: usize = 192;
const HEADER_OFFSET: usize = 8;
const LARGEST_RECORD: usize = PAYLOAD_OFFSET + PACKET_BYTES;
/// In place of a length: the next record is at the ring's start.
const WRAP: u64 = u64::MAX;

/// The shared words, a cache line each. Positions count bytes and never wrap.
#[derive(Clone, Copy)]
pub(super) enum Counter {
    Written,
    Published,
    Read,
    /// Non-zero while the reader sleeps.
    ReaderSleeps,
    /// Non-zero while the writer sleeps for want of room.
    WriterSleeps,
}

/// Carries headers of type `H`, each with a payload.
pub(super) struct Ring<H> {
    memory: Dma,
    header: PhantomData<H>,
}

fn record_bytes(payload: usize) -> u64 {
    (PAYLOAD_OFFSET + payload).next_multiple_of(64) as u64
}

fn to_end(position: u64) -> u64 {
    DATA_BYTES as u64 - position % DATA_BYTES as u64
}

impl<H: Copy> Ring<H> {
    /// # Safety
    /// `memory` is page-aligned, starts zeroed and outlives the ring. Only one other `Ring<H>` of
    /// the same protocol version uses it, and only one of the two writes.
    pub unsafe fn new(memory: Dma) -> Self {
        const { assert!(HEADER_OFFSET + size_of::<H>() <= PAYLOAD_OFFSET) };
        Self {
            memory: memory.part(0, RING_BYTES),
            header: PhantomData,
        }
    }

    fn at<T>(&self, position: u64, offset: usize, len: usize) -> *mut T {
        let start = COUNTER_BYTES + position as usize % DATA_BYTES + offset;
        ptr::with_exposed_provenance_mut(self.memory.part(start, len).address())
    }

    pub fn counter(&self, counter: Counter) -> &AtomicU64 {
        let word = self.memory.part(64 * counter as usize, 8);
        // SAFETY: the word is aligned, lives as long as the ring and is only used atomically.
        unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(word.address())) }
    }

    fn get(&self, counter: Counter) -> u64 {
        self.counter(counter).load(Ordering::SeqCst)
    }

    fn set(&self, counter: Counter, value: u64) {
        self.counter(counter).store(value, Ordering::SeqCst);
    }

    fn used(&self) -> usize {
        (self.get(Counter::Written) - self.get(Counter::Read)) as usize
    }

    /// Whether any record fits, even one that must skip the ring's end.
    pub fn has_room(&self) -> bool {
        self.used() + 2 * LARGEST_RECORD <= DATA_BYTES
    }

    /// Appends a record, which the reader sees after [`publish`](Self::publish).
    pub fn write(&mut self, header: &H, payload: &[u8]) {
        assert!(
            self.has_room() && payload.len() <= PACKET_BYTES,
            "a packet does not fit in its ring"
        );
        let (mut position, size) = (self.get(Counter::Written), record_bytes(payload.len()));
        // Light traffic keeps to the start, so most of the ring never takes up memory.
        let restart = payload.len() < 4096
            && self.used() == 0
            && position as usize % DATA_BYTES > 4 * LARGEST_RECORD;
        // SAFETY: there is room, so the reader is not using these bytes; `at` checks the bounds.
        unsafe {
            if restart || to_end(position) < size {
                self.at::<u64>(position, 0, 8).write(WRAP);
                position += to_end(position);
            }
            self.at::<u64>(position, 0, 8).write(payload.len() as u64);
            self.at::<H>(position, HEADER_OFFSET, size_of::<H>())
                .write_unaligned(*header);
            ptr::copy(
                payload.as_ptr(),
                self.at(position, PAYLOAD_OFFSET, payload.len()),
                payload.len(),
            );
        }
        self.set(Counter::Written, position + size);
    }

    /// Shows the reader all that is written. The reader does this itself once the writer is dead.
    pub fn publish(&self) {
        self.set(Counter::Published, self.get(Counter::Written));
    }

    pub fn is_empty(&self) -> bool {
        self.get(Counter::Read) == self.get(Counter::Published)
    }

    /// Shows `take` the oldest record, and removes it if `take` returns true.
    pub fn read(&mut self, take: impl FnOnce(&H, &[u8]) -> bool) -> bool {
        if self.is_empty() {
            return false;
        }
        let mut position = self.get(Counter::Read);
        // SAFETY: the writer has published a record here, with a valid header, and leaves it alone
        // until `Read` passes it; `at` checks the bounds.
        let (header, payload) = unsafe {
            if self.at::<u64>(position, 0, 8).read() == WRAP {
                position += to_end(position);
            }
            let len = self.at::<u64>(position, 0, 8).read() as usize;
            let header = self
                .at::<H>(position, HEADER_OFFSET, size_of::<H>())
                .read_unaligned();
            (
                header,
                std::slice::from_raw_parts(self.at(position, PAYLOAD_OFFSET, len), len),
            )
        };
        let taken = take(&header, payload);
        if taken {
            self.set(Counter::Read, position + record_bytes(payload.len()));
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mapping::Mapping;
    use std::collections::VecDeque;

    #[test]
    fn records_of_any_size_come_out_as_they_went_in() {
        let memory = Mapping::guarded(RING_BYTES).unwrap();
        // SAFETY: the mapping is fresh and outlives the ring.
        let mut ring = unsafe { Ring::<u32>::new(memory.usable()) };
        let (mut random, mut expected) = (fastrand::Rng::with_seed(1), VecDeque::new());
        for serial in 0..400 {
            for _ in 0..random.usize(..150) {
                let len = [0, 1, random.usize(..PACKET_BYTES), PACKET_BYTES][random.usize(..4)];
                if ring.has_room() {
                    ring.write(&serial, &vec![serial as u8; len]);
                    expected.push_back((serial, len));
                }
            }
            ring.publish();
            for (serial, len) in expected.drain(..random.usize(..150).min(expected.len())) {
                assert!(ring.read(
                    |header, payload| *header == serial && payload == vec![serial as u8; len]
                ));
            }
            assert_eq!(ring.is_empty(), expected.is_empty());
        }
        assert!(ring.get(Counter::Read) > 50 * DATA_BYTES as u64);
    }
}
