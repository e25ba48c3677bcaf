//! A side's buffers: an outbox and an inbox, each with a window of slots for every QP.

use super::message::DriverKind;
use super::options::{Connection, Operation, Test};
use anyhow::{Result, ensure};
use ringbell::verbs::{Device, Region};
use ringbell::{Access, Registration, RemoteRegion, Slice, cuda};
use std::ops::Range;

pub enum Buffer {
    Host(Region),
    Gpu(cuda::Region),
}

macro_rules! either {
    ($buffer:expr, $region:ident => $body:expr) => {
        match $buffer {
            Buffer::Host($region) => $body,
            Buffer::Gpu($region) => $body,
        }
    };
}

impl Buffer {
    fn new(device: &Device, gpu: Option<u32>, len: usize, access: Access) -> Result<Self> {
        let Some(gpu) = gpu else {
            return Ok(Self::Host(device.allocate(len, access)?));
        };
        let region = device.allocate_gpu(&cuda::Gpu::open(gpu)?, len, access)?;
        region.write(0, &vec![0; len])?;
        Ok(Self::Gpu(region))
    }

    pub fn registration(&self) -> &Registration {
        either!(self, region => region.registration())
    }

    pub fn remote(&self) -> RemoteRegion {
        either!(self, region => region.remote())
    }

    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Result<Slice<'_>, ringbell::PostError> {
        either!(self, region => region.slice(range))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        either!(self, region => Ok(region.write(offset, bytes)?))
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if let Self::Gpu(region) = self {
            region.flush()?;
        }
        either!(self, region => Ok(region.read(offset, bytes)?))
    }
}

pub struct Memory {
    pub outbox: Buffer,
    pub inbox: Buffer,
    /// Slots for each QP, a power of two. Only `--verify` needs more than one.
    pub window: u64,
    pub stride: usize,
    /// Where a message starts in its slot of the inbox.
    pub header: usize,
}

impl Memory {
    pub fn new(device: &Device, gpu: Option<u32>, test: &Test, driver: DriverKind) -> Result<Self> {
        const BUDGET: usize = 32 << 20;
        let header = 40 * usize::from(test.connection == Connection::Ud);
        let largest = test.size.last().map_or(0, |size| *size as usize);
        let (stride, qps) = ((header + largest).next_multiple_of(64), test.qp as usize);
        let room = (BUDGET / stride / qps).clamp(1, test.tx_depth as usize);
        let window = if test.verify { 1 << room.ilog2() } else { 1 };
        let mut inbound = Access::REMOTE_WRITE;
        inbound.set(Access::REMOTE_ATOMIC, test.operation.is_atomic());
        // libmlx5 copies a payload out of its CQE to the receive's address, as a pointer.
        inbound.set(Access::VIRTUAL_ADDRESS, driver == DriverKind::Libmlx5);
        let len = stride * window * qps;
        let mut outbound = Access::REMOTE_READ | inbound & Access::VIRTUAL_ADDRESS;
        // An EFA refuses the right to an operation that it lacks.
        if test.connection == Connection::Srd {
            inbound = Access::LOCAL_WRITE;
            inbound.set(Access::REMOTE_WRITE, test.operation == Operation::Write);
            outbound.set(Access::REMOTE_READ, test.operation == Operation::Read);
        }
        Ok(Self {
            outbox: Buffer::new(device, gpu, len, outbound)?,
            inbox: Buffer::new(device, gpu, len, inbound)?,
            window: window as u64,
            stride,
            header,
        })
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.inbox, Buffer::Gpu(_))
    }

    /// Where the `nth` message of a QP lies, in either buffer of either side.
    #[inline]
    pub fn slot(&self, qp: usize, nth: u64) -> usize {
        (qp * self.window as usize + (nth & (self.window - 1)) as usize) * self.stride
    }

    pub fn fill(&self, qp: usize, nth: u64, size: u32) -> Result<()> {
        (self.outbox).write(self.slot(qp, nth), &pattern(qp, nth, size))
    }

    pub fn check(&self, qp: usize, nth: u64, expected: &[u8]) -> Result<()> {
        let mut found = vec![0; expected.len()];
        (self.inbox).read(self.slot(qp, nth) + self.header, &mut found)?;
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b);
        let at = at.count();
        ensure!(
            at == expected.len(),
            "WRONG DATA: byte {at} of {} in message {nth} of QP {qp} is {:#04x}, not {:#04x}",
            expected.len(),
            found[at],
            expected[at]
        );
        Ok(())
    }
}

/// The bytes of a message. The two sides may be different builds, so no crate chooses them.
pub fn pattern(qp: usize, nth: u64, size: u32) -> Vec<u8> {
    let word = |index: u64| {
        let mixed = ((qp as u64) << 52 ^ nth << 27 ^ index).wrapping_add(1);
        let mixed = mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29 ^ mixed >> 56).to_le_bytes()
    };
    (0..).flat_map(word).take(size as usize).collect()
}
