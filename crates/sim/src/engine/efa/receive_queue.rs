//! The receive ring: one descriptor for each buffer, and a doorbell that counts descriptors.

use super::RECEIVE_BUFFERS;
use crate::Rule;
use crate::engine::Dma;
use crate::wire::efa::{DESCRIPTOR_BYTES, Descriptor};
use crate::wire::wqe::Pointer;

pub(super) struct Receive {
    pub id: u16,
    pub buffers: Vec<Pointer>,
}

pub(super) struct ReceiveQueue {
    pub ring: Dma,
    pub doorbell: Dma,
    taken: u16,
}

impl ReceiveQueue {
    pub fn new(ring: Dma, doorbell: Dma) -> Self {
        Self {
            ring,
            doorbell,
            taken: 0,
        }
    }

    pub fn reset(&mut self) {
        self.doorbell.store_word(0, 0);
        self.taken = 0;
    }

    fn rung(&self) -> u32 {
        self.doorbell.load_word(0).swap_bytes()
    }

    pub fn is_empty(&self) -> bool {
        self.rung() as u16 == self.taken
    }

    /// Reads the oldest receive only now, as the ring is host memory. If it is malformed, all that
    /// is posted is dropped.
    pub fn take(&mut self) -> Result<Option<Receive>, (Rule, String)> {
        let rung = self.rung();
        self.read(rung).inspect_err(|_| self.taken = rung as u16)
    }

    fn read(&mut self, rung: u32) -> Result<Option<Receive>, (Rule, String)> {
        let (posted, entries) = (
            (rung as u16).wrapping_sub(self.taken),
            self.ring.len() / DESCRIPTOR_BYTES,
        );
        let malformed = |detail: String| Err((Rule::ReceiveQueue, detail));
        if posted == 0 {
            return Ok(None);
        } else if rung > 0xffff {
            return malformed(format!(
                "the receive doorbell counts modulo 65,536, and gets {rung}"
            ));
        } else if usize::from(posted) > entries {
            return malformed(format!(
                "{posted} descriptors are posted to a ring of {entries}"
            ));
        }
        let mut receive = Receive {
            id: 0,
            buffers: Vec::new(),
        };
        for nth in 0..posted.min(RECEIVE_BUFFERS) {
            let index = usize::from(self.taken.wrapping_add(nth)) % entries;
            let mut bytes = [0; DESCRIPTOR_BYTES];
            self.ring.read(index * DESCRIPTOR_BYTES, &mut bytes);
            let descriptor = Descriptor::decode(&bytes);
            if descriptor.reserved != 0 {
                return Err((
                    Rule::Reserved,
                    format!("descriptor {index} has reserved bits above its lkey"),
                ));
            }
            // libfabric marks the later ones as first too, so the device must not mind that.
            if nth == 0 {
                if !descriptor.first {
                    return malformed(format!(
                        "descriptor {index} starts a receive, and is not marked first"
                    ));
                }
                receive.id = descriptor.id;
            }
            receive.buffers.push(descriptor.buffer);
            if descriptor.last {
                self.taken = self.taken.wrapping_add(nth + 1);
                return Ok(Some(receive));
            }
        }
        malformed(format!(
            "none of the {} descriptors of a receive is marked last",
            receive.buffers.len()
        ))
    }
}
