//! The bytes of rings and entries, by offsets that owe nothing to ringbell's own.

use ringbell_sim::{Qp, Ring};

pub fn bytes_at(address: usize, len: usize) -> Vec<u8> {
    if len == 0 {
        return Vec::new();
    }
    let first = std::ptr::with_exposed_provenance(address);
    // SAFETY: the sim keeps its rings, records and registers mapped, and is not running.
    unsafe { std::slice::from_raw_parts(first, len) }.to_vec()
}

pub fn ring_bytes(ring: Ring) -> Vec<u8> {
    bytes_at(ring.address, (ring.count * ring.stride) as usize)
}

/// All of a QP that the NIC can see: both rings, the record and the register.
pub fn snapshot(qp: &Qp) -> [Vec<u8>; 4] {
    [
        ring_bytes(qp.sq),
        ring_bytes(qp.rq),
        bytes_at(qp.record, 8),
        bytes_at(qp.register.address, 512),
    ]
}

/// The 64 bytes of a hand-made completion entry.
#[derive(Clone, Copy)]
pub struct Cqe(pub [u8; 64]);

impl Cqe {
    pub const SENT: u8 = 0;
    pub const RECEIVED: u8 = 2;
    pub const SEND_ERROR: u8 = 13;
    pub const RECEIVE_ERROR: u8 = 14;

    pub fn new(opcode: u8, qp_number: u32, counter: u16) -> Self {
        Self([0; 64])
            .with(56, &qp_number.to_be_bytes())
            .with(60, &counter.to_be_bytes())
            .with(63, &[opcode << 4])
    }

    pub fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    pub fn format(mut self, format: u8) -> Self {
        self.0[63] |= format << 2;
        self
    }

    pub fn byte_count(self, count: u32) -> Self {
        self.with(44, &count.to_be_bytes())
    }
}
