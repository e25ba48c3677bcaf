//! Writes to device memory that are still on their way, as posted PCIe writes can be.

use super::Dma;
use std::cell::RefCell;
use std::collections::BTreeMap;

#[derive(Default)]
pub(crate) struct DeviceWrites {
    /// The backing of all device memory, by address.
    memory: BTreeMap<usize, Dma>,
    pub hold: bool,
    held: RefCell<Vec<(Dma, Vec<u8>)>>,
}

impl DeviceWrites {
    pub fn add_memory(&mut self, backing: Dma) {
        self.memory.insert(backing.address(), backing);
    }

    pub fn remove_memory(&mut self, backing: Dma) {
        self.flush();
        self.memory.remove(&backing.address());
    }

    fn is_on_device(&self, range: Dma) -> bool {
        let below = self.memory.range(..=range.address()).next_back();
        below.is_some_and(|(_, backing)| backing.overlaps(range))
    }

    /// Whether `range` may yet change by a write that was made earlier.
    pub fn is_unsettled(&self, range: Dma) -> bool {
        !self.held.borrow().is_empty() && self.is_on_device(range)
    }

    pub fn write(&mut self, range: Dma, bytes: &[u8]) {
        if self.hold && self.is_on_device(range) {
            self.held.get_mut().push((range, bytes.to_vec()));
        } else {
            range.write_in_order(0, bytes);
        }
    }

    /// A read of device memory does not overtake the writes before it.
    pub fn before_read(&self, range: Dma) -> Dma {
        if self.is_unsettled(range) {
            self.flush();
        }
        range
    }

    pub fn flush(&self) {
        for (range, bytes) in self.held.take() {
            range.write_in_order(0, &bytes);
        }
    }
}
