//! Registered memory.

use std::ops::Range;

use ringbell::{
    Access, DeviceMemory, HostMemory, LocalKey, Region, Registration, RemoteAddress, RemoteKey,
    Slice,
};
use ringbell_sim::{self as sim, Memory, Mr};

use super::Rig;

/// Bytes that are never 0 and tell nearby offsets apart.
pub fn pattern(range: Range<usize>) -> Vec<u8> {
    range
        .map(|at| ((at + at / 255 * 7) % 255) as u8 + 1)
        .collect()
}

pub struct Buffer<M = HostMemory> {
    pub region: Region<'static, M>,
    pub memory: Memory,
}

impl<M> Buffer<M> {
    pub fn slice(&self, offset: usize, len: usize) -> Slice<'_> {
        self.region.slice(offset..offset + len).unwrap()
    }

    /// The place as a peer names it.
    pub fn at(&self, offset: usize) -> RemoteAddress {
        self.region.remote().at(offset as u64).unwrap()
    }

    /// The bytes as the NIC sees them.
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        self.memory.read(offset, len)
    }

    pub fn clear(&self, len: usize) {
        self.memory.write(0, &vec![0; len]);
    }
}

fn registration(mr: Mr, access: Access) -> Registration {
    Registration {
        address: mr.iova,
        len: mr.len,
        local_key: LocalKey(mr.lkey),
        remote_key: RemoteKey(mr.rkey),
        access,
    }
}

impl Rig {
    /// Registers part of `memory` at an address of the NIC's own.
    pub fn register_part(
        &self,
        memory: &Memory,
        part: Range<usize>,
        nic_address: u64,
    ) -> Region<'static> {
        assert!(part.end <= memory.size());
        let (host, all) = (memory.as_ptr().wrapping_add(part.start), sim::Access::all());
        // SAFETY: the range is within `memory`, which the test keeps while it runs the sim.
        unsafe {
            let mr = (self.sim).register(self.pd, host.addr(), part.len(), nic_address, all);
            Region::host(self.table, registration(mr.unwrap(), Access::all()), host).unwrap()
        }
    }

    pub fn register(&self, memory: &Memory, access: Access) -> Registration {
        let rights = sim::Access::from_bits_truncate(access.bits());
        let mr = self.sim.register_memory(self.pd, memory, rights).unwrap();
        registration(mr, access)
    }

    pub fn host_with(&self, len: usize, access: Access) -> Buffer {
        let memory = self.sim.host_memory(len).unwrap();
        let registration = self.register(&memory, access);
        // SAFETY: the sim has just registered it, and the buffer keeps it mapped.
        let region = unsafe { Region::host(self.table, registration, memory.as_ptr()) }.unwrap();
        Buffer { region, memory }
    }

    /// Zeroed host memory with every right.
    pub fn host(&self, len: usize) -> Buffer {
        self.host_with(len, Access::all())
    }

    /// Host memory that holds [`pattern`].
    pub fn source(&self, len: usize) -> Buffer {
        let buffer = self.host(len);
        buffer.region.write(0, &pattern(0..len)).unwrap();
        buffer
    }

    /// Memory that faults when the CPU touches it.
    pub fn device(&self, len: usize) -> Buffer<DeviceMemory> {
        let memory = self.sim.device_memory(len).unwrap();
        // SAFETY: the sim has just registered it, and the buffer keeps it mapped.
        let region = unsafe { Region::device(self.register(&memory, Access::all())) }.unwrap();
        Buffer { region, memory }
    }
}
