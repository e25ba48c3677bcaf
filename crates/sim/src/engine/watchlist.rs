//! Finds the few queues whose doorbell records have changed, without touching the idle ones.

use super::Dma;
use std::collections::{BTreeMap, BTreeSet};

struct Entry {
    record: Dma,
    seen: u64,
    number: u32,
}

#[derive(Default)]
pub(crate) struct Watchlist {
    entries: Vec<Entry>,
    /// Where each number is in `entries`.
    places: BTreeMap<u32, usize>,
    /// The queues that need a look even if their records stay as they are.
    pub awake: BTreeSet<u32>,
}

impl Watchlist {
    pub fn add(&mut self, number: u32, record: Dma) {
        self.places.insert(number, self.entries.len());
        let seen = record.load_record();
        self.entries.push(Entry {
            record,
            seen,
            number,
        });
    }

    pub fn remove(&mut self, number: u32) {
        self.awake.remove(&number);
        if let Some(place) = self.places.remove(&number) {
            self.entries.swap_remove(place);
            if let Some(moved) = self.entries.get(place) {
                self.places.insert(moved.number, place);
            }
        }
    }

    /// Wakes the queues whose records have changed.
    pub fn sweep(&mut self) {
        for entry in &mut self.entries {
            let now = entry.record.load_record();
            if now != entry.seen {
                entry.seen = now;
                self.awake.insert(entry.number);
            }
        }
    }

    /// The queues that need a look now. One that needs another must be put back in `awake`.
    pub fn take_due(&mut self) -> BTreeSet<u32> {
        std::mem::take(&mut self.awake)
    }
}
