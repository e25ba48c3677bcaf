//! Protection domains and memory regions: what each key opens.

use super::device_writes::DeviceWrites;
use super::windows::Window;
use super::{Dma, Users};
use crate::error::{Error, Result, require};
use crate::wire::wqe::Pointer;
use std::collections::{BTreeMap, VecDeque};

/// A protection domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pd(pub(crate) u32);

bitflags::bitflags! {
    /// The rights of a region or a QP, with the values of `IBV_ACCESS_*`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// The device may write on behalf of the local QP.
        const LOCAL_WRITE = 1;
        /// A peer may write.
        const REMOTE_WRITE = 2;
        /// A peer may read.
        const REMOTE_READ = 4;
        /// A peer may run atomics.
        const REMOTE_ATOMIC = 8;
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub pd: Pd,
    pub memory: Dma,
    pub iova: u64,
    /// Its `IBV_ACCESS_*` flags: its rights, and others.
    pub flags: u32,
}

impl Region {
    fn access(&self) -> Access {
        Access::from_bits_truncate(self.flags)
    }

    pub fn check(&self) -> Result<()> {
        let (len, iova) = (self.memory.len(), self.iova);
        require!(
            iova.checked_add(len as u64).is_some(),
            "{len} bytes at iova {iova:#x} wrap around"
        );
        require!(
            self.access().contains(Access::LOCAL_WRITE)
                || !self
                    .access()
                    .intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC),
            "remote write and atomic rights need the local write right too"
        );
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Keys {
    pub local: u32,
    pub remote: u32,
}

/// The gather buffers of a WQE as they were when it was published.
pub(crate) struct Snapshot {
    samples: Vec<(Pointer, Vec<u8>)>,
    writes_before: u64,
}

/// How much of each end of a gather buffer is watched.
const SAMPLE: usize = 2048;
const REMEMBERED_WRITES: usize = 4096;
/// The key of `ibv_alloc_null_mr`, in every protection domain. perftest gives it to peers too.
pub(crate) const NULL_KEY: u32 = 0x700;
/// Keeps clear of the reserved keys below it.
pub(super) const FIRST_INDEX: u32 = 0x1820;

#[derive(Default)]
pub(crate) struct Regions {
    /// By the upper 24 bits of their keys.
    table: BTreeMap<u32, (Keys, Region)>,
    /// Likewise.
    pub(super) windows: BTreeMap<u32, Window>,
    issued: u32,
    /// Linux keeps a released key on a stack, whole, for the next region.
    released: Vec<u32>,
    pub(super) released_windows: Vec<u32>,
    /// The regions and windows of each PD.
    pub(super) members: Users,
    /// The windows that are bound to each lkey.
    pub(super) bindings: Users,
    /// The device's own latest writes, which may change a gather buffer lawfully.
    recent_writes: VecDeque<Dma>,
    writes: u64,
    pub device_writes: DeviceWrites,
}

impl Regions {
    pub(super) fn fresh_index(&mut self) -> u32 {
        self.issued += 1;
        FIRST_INDEX + self.issued
    }

    /// With `distinct` the local key does not work as the remote one. Hardware has one key for both.
    pub fn insert(&mut self, region: Region, distinct: bool) -> Result<Keys> {
        region.check()?;
        let index = self.released.pop().unwrap_or_else(|| self.fresh_index());
        self.members.add(region.pd.0);
        // The top byte stays below 0x81, so no key equals its own byte swap.
        let local = index << 8 | 0xa5;
        let keys = Keys {
            local,
            remote: if distinct { index << 8 | 0xc3 } else { local },
        };
        self.table.insert(index, (keys, region));
        Ok(keys)
    }

    /// The region of an lkey or an rkey.
    pub fn get(&self, key: u32) -> Result<Region> {
        let entry = self.table.get(&(key >> 8));
        let entry = entry.filter(|(keys, _)| key == keys.local || key == keys.remote);
        entry
            .map(|entry| entry.1)
            .ok_or_else(|| Error::invalid(format!("no region has key {key:#x}")))
    }

    /// The region, if it may change or go.
    fn unbound(&self, lkey: u32) -> Result<Region> {
        require!(self.has_lkey(lkey), "no region has lkey {lkey:#x}");
        match self.bindings.of(lkey) {
            0 => self.get(lkey),
            _ => Err(Error::busy(format!(
                "a window is still bound to lkey {lkey:#x}"
            ))),
        }
    }

    pub fn replace(&mut self, lkey: u32, region: Region) -> Result<()> {
        self.members.remove(self.unbound(lkey)?.pd.0);
        self.members.add(region.pd.0);
        self.table
            .entry(lkey >> 8)
            .and_modify(|entry| entry.1 = region);
        Ok(())
    }

    pub fn remove(&mut self, lkey: u32) -> Result<()> {
        self.members.remove(self.unbound(lkey)?.pd.0);
        self.table.remove(&(lkey >> 8));
        self.released.push(lkey >> 8);
        Ok(())
    }

    pub fn has_lkey(&self, lkey: u32) -> bool {
        let entry = self.table.get(&(lkey >> 8));
        lkey == NULL_KEY || entry.is_some_and(|entry| entry.0.local == lkey)
    }

    pub fn cover_any_of(&self, memory: Dma) -> bool {
        (self.table.values()).any(|entry| entry.1.memory.overlaps(memory))
    }

    pub fn uses(&self, pd: Pd) -> bool {
        self.members.of(pd.0) > 0
    }

    /// The memory behind `pointer`, or why a QP of `pd` may not use it. A remote right in `need`
    /// makes the key an rkey.
    pub fn resolve(
        &self,
        pd: Pd,
        pointer: Pointer,
        need: Access,
    ) -> std::result::Result<Dma, String> {
        let Pointer {
            length,
            key,
            address,
        } = pointer;
        let remote = !Access::LOCAL_WRITE.contains(need);
        if key == NULL_KEY && need != Access::REMOTE_ATOMIC {
            return Ok(Dma::nothing(length as usize));
        }
        let name = if remote { "rkey" } else { "lkey" };
        let entry = self.table.get(&(key >> 8));
        let Some((_, region)) =
            entry.filter(|(keys, _)| key == if remote { keys.remote } else { keys.local })
        else {
            return Err(format!("no region has {name} {key:#x}"));
        };
        if region.pd != pd {
            return Err(format!(
                "{name} {key:#x} belongs to another protection domain"
            ));
        }
        if let Some((right, _)) = need.difference(region.access()).iter_names().next() {
            return Err(format!("{name} {key:#x} lacks the {right} right"));
        }
        let size = region.memory.len() as u64;
        match address.checked_sub(region.iova) {
            Some(offset) if offset <= size && u64::from(length) <= size - offset => {
                Ok(region.memory.part(offset as usize, length as usize))
            }
            _ => Err(format!(
                "{length} bytes at {address:#x} lie outside {name} {key:#x}, which covers {size} bytes at {:#x}",
                region.iova
            )),
        }
    }

    /// Like [`resolve`](Self::resolve), for memory that the device is about to write.
    pub fn resolve_to_write(
        &mut self,
        pd: Pd,
        pointer: Pointer,
        need: Access,
    ) -> std::result::Result<Dma, String> {
        let memory = self.resolve(pd, pointer, need)?;
        if self.recent_writes.len() == REMEMBERED_WRITES {
            self.recent_writes.pop_front();
        }
        self.recent_writes.push_back(memory);
        self.writes += 1;
        Ok(memory)
    }

    /// Writes `bytes` at `offset` into the buffer that `list` describes.
    pub fn scatter(
        &mut self,
        pd: Pd,
        list: impl Iterator<Item = Pointer>,
        offset: usize,
        mut bytes: &[u8],
    ) -> std::result::Result<(), String> {
        for part in window(list, offset, bytes.len()) {
            let (now, later) = bytes.split_at(part.length as usize);
            let memory = self.resolve_to_write(pd, part, Access::LOCAL_WRITE)?;
            self.device_writes.write(memory, now);
            bytes = later;
        }
        Ok(())
    }

    fn sample(&self, pd: Pd, pointer: Pointer) -> Option<(Dma, Vec<u8>)> {
        let memory = self.resolve(pd, pointer, Access::empty()).ok()?;
        if memory.is_on_real_gpu() || self.device_writes.is_unsettled(memory) {
            return None;
        }
        let head = memory.len().min(SAMPLE);
        let tail = (memory.len() - head).min(SAMPLE);
        let mut bytes = Vec::with_capacity(head + tail);
        memory.part(0, head).append_to(&mut bytes);
        memory.part(memory.len() - tail, tail).append_to(&mut bytes);
        Some((memory, bytes))
    }

    pub fn snapshot(&self, pd: Pd, list: impl Iterator<Item = Pointer>) -> Snapshot {
        let samples = list.filter_map(|pointer| Some((pointer, self.sample(pd, pointer)?.1)));
        Snapshot {
            samples: samples.collect(),
            writes_before: self.writes,
        }
    }

    /// A buffer that has changed since `snapshot`, and surely not by the device's own doing.
    pub fn changed_since(&self, pd: Pd, snapshot: &Snapshot) -> Option<Pointer> {
        let first = self
            .recent_writes
            .len()
            .checked_sub((self.writes - snapshot.writes_before) as usize)?;
        snapshot.samples.iter().find_map(|(pointer, before)| {
            let (memory, now) = self.sample(pd, *pointer)?;
            let changed = now != *before
                && !self
                    .recent_writes
                    .range(first..)
                    .any(|write| write.overlaps(memory));
            changed.then_some(*pointer)
        })
    }
}

/// The parts of `list` that hold `length` bytes from `offset` on.
pub(crate) fn window(
    list: impl Iterator<Item = Pointer>,
    offset: usize,
    length: usize,
) -> impl Iterator<Item = Pointer> {
    let mut start = 0;
    list.filter_map(move |entry| {
        let (from, to) = (
            offset.max(start),
            (offset + length).min(start + entry.length as usize),
        );
        let address = entry.address.wrapping_add((from - start) as u64);
        start += entry.length as usize;
        (from < to).then(|| Pointer {
            length: (to - from) as u32,
            key: entry.key,
            address,
        })
    })
}
