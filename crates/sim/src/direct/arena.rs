//! The memory behind the in-process front's queues.

use super::device_memory::Inode;
use super::{Memory, Platform};
use crate::engine::Dma;
use crate::error::Result;
use crate::mapping::{Mapping, page_size};
use std::collections::BTreeMap;

const PLAIN_CHUNK: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Arena {
    mappings: Vec<Mapping>,
    /// What is left of the mappings that small blocks are cut from, by block size.
    spare: BTreeMap<usize, Dma>,
    /// Device memory by its faulting address.
    pub device_memory: BTreeMap<usize, Memory>,
    pub dma_bufs: BTreeMap<Inode, Dma>,
    pub platform: Platform,
    /// Keeps memory mapped while it is registered, by lkey.
    pub registered: BTreeMap<u32, Memory>,
}

impl Arena {
    fn map(&mut self, len: usize) -> Result<Dma> {
        let mapping = Mapping::guarded(len)?;
        let memory = mapping.usable();
        self.mappings.push(mapping);
        Ok(memory)
    }

    /// A ring full of junk that ends at a guard page. One of whole pages starts at one too.
    pub fn ring(&mut self, len: usize, random: &mut fastrand::Rng) -> Result<Dma> {
        if len == 0 {
            return Ok(Dma::EMPTY);
        }
        let pages = self.map(len)?;
        let mut junk = vec![0; page_size()];
        random.fill(&mut junk);
        (0..pages.len())
            .step_by(junk.len())
            .for_each(|offset| pages.write(offset, &junk));
        Ok(pages.part(pages.len() - len, len))
    }

    /// A zeroed block, aligned to its size. Blocks share mappings, of which a process has few.
    fn block(&mut self, len: usize) -> Result<Dma> {
        let spare = match self.spare.get(&len) {
            Some(spare) if spare.len() > 0 => *spare,
            _ => self.map(PLAIN_CHUNK)?,
        };
        self.spare.insert(len, spare.part(len, spare.len() - len));
        Ok(spare.part(0, len))
    }

    /// A doorbell record, alone in its cache line.
    pub fn record(&mut self) -> Result<Dma> {
        Ok(self.block(64)?.part(0, 8))
    }

    /// A page of doorbell registers.
    pub fn uar(&mut self) -> Result<Dma> {
        self.block(4096)
    }
}
