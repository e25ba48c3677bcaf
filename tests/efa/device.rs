//! An EFA played by hand, in plain memory. It has a decoder of its own, from `efa_io_defs.h`.

use std::alloc::{self, Layout};

use ringbell::efa::{CompletionQueue, CompletionRing, Destination, ReceiveRing, SendRing};
use ringbell::{Access, DeviceMemory, LocalKey, Outcome, Region, Registration, RemoteKey};
use ringbell::{RemoteRegion, Storage};

pub const LOCAL: u64 = 0x1122_3344_0000_0000;
pub const LKEY: u32 = 0x00a1_a2a3;
pub const PEER: Destination = Destination::new(0x6162, 0x5152, 0x4142_4344);
pub const REMOTE: RemoteRegion = RemoteRegion {
    address: 0x2122_2324_0000_0000,
    len: 1 << 31,
    key: RemoteKey(0xb1b2_b3b4),
    access: Access::all(),
};

/// Its key has a top byte, which the device does not take.
pub fn region_with(access: Access) -> Region<'static, DeviceMemory> {
    let registration = Registration {
        address: LOCAL,
        len: 1 << 31,
        local_key: LocalKey(0xff00_0000 | LKEY),
        remote_key: RemoteKey(0),
        access,
    };
    // SAFETY: no device runs.
    unsafe { Region::device(registration) }.unwrap()
}

pub fn region() -> Region<'static, DeviceMemory> {
    region_with(Access::all())
}

pub fn storage(lines: usize) -> Vec<Storage> {
    vec![Storage::EMPTY; lines]
}

/// Zeroed bytes of an exact size, which the code under test shares.
pub struct Memory(*mut u8, Layout);

impl Memory {
    pub fn new(len: usize) -> Self {
        let layout = Layout::from_size_align(len.max(1), 64).unwrap();
        // SAFETY: the size is not 0.
        let first = unsafe { alloc::alloc_zeroed(layout) };
        assert!(!first.is_null());
        Self(first, layout)
    }

    pub fn at<T>(&self) -> *mut T {
        self.0.cast()
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.1.size());
        // SAFETY: the range was just checked, and nothing writes it meanwhile.
        unsafe { std::slice::from_raw_parts(self.0.add(offset), len) }.to_vec()
    }

    pub fn all(&self) -> Vec<u8> {
        self.read(0, self.1.size())
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.1.size());
        // SAFETY: the range was just checked, and `bytes` cannot borrow from it.
        unsafe { (self.0.add(offset)).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub fn word(&self) -> u32 {
        number(&self.read(0, 4)) as u32
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.0, self.1) };
    }
}

/// Little-endian.
pub fn number(bytes: &[u8]) -> u64 {
    (bytes.iter().rev()).fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

/// A work ring and its doorbell.
pub struct WorkRing {
    pub ring: Memory,
    pub doorbell: Memory,
    pub qp_number: u16,
    entries: u32,
    entry_bytes: usize,
    /// The entries that the device has copied.
    pub taken: u32,
}

impl WorkRing {
    pub fn new(qp_number: u16, entries: u32, entry_bytes: u32) -> Self {
        Self {
            ring: Memory::new((entries * entry_bytes) as usize),
            doorbell: Memory::new(4),
            qp_number,
            entries,
            entry_bytes: entry_bytes as usize,
            taken: 0,
        }
    }

    pub fn for_sends(&self) -> SendRing {
        let wide = self.entry_bytes == 128;
        SendRing {
            buffer: self.ring.at(),
            entries: self.entries,
            entry_bytes: self.entry_bytes as u32,
            doorbell: self.doorbell.at(),
            qp_number: self.qp_number,
            depth: self.entries,
            max_slices: 2,
            max_inline: if wide { 80 } else { 32 },
            max_send: 8928,
            max_read: 1 << 30,
            max_write: 1 << 30,
            inline_writes: wide,
            placeholder: Some((0xd0d0, LocalKey(0xdd))),
            ..Default::default()
        }
    }

    pub fn for_receives(&self, max_slices: u32) -> ReceiveRing {
        ReceiveRing {
            buffer: self.ring.at(),
            entries: self.entries,
            doorbell: self.doorbell.at(),
            qp_number: self.qp_number,
            depth: self.entries / max_slices,
            max_slices,
            ..Default::default()
        }
    }

    /// Copies the entries that have been rung since the last call.
    pub fn take(&mut self) -> Vec<Vec<u8>> {
        let rung = self.doorbell.word();
        assert!(rung <= 0xffff, "a doorbell counts modulo 2^16");
        let count = rung.wrapping_sub(self.taken) & 0xffff;
        assert!(count <= self.entries, "the doorbell has lapped the ring");
        let copy = |nth: u32| {
            let slot = (nth % self.entries) as usize;
            let entry = self.ring.read(slot * self.entry_bytes, self.entry_bytes);
            if self.entry_bytes != 16 {
                assert_eq!(
                    u32::from(entry[3]),
                    0x1c | (nth / self.entries) & 1,
                    "phase"
                );
            }
            entry
        };
        let entries = (self.taken..self.taken + count).map(copy).collect();
        self.taken += count;
        entries
    }

    /// The successes of what [`take`](Self::take) gives, one for each request.
    pub fn successes(&mut self) -> Vec<Cqe> {
        let (qp_number, is_receive) = (self.qp_number, self.entry_bytes == 16);
        let success = |entry: Vec<u8>| match is_receive {
            false => Some(Cqe::send(qp_number, number(&entry[0..2]) as u16)),
            true if entry[15] & 0x40 == 0 => None,
            true => Some(Cqe::receive(qp_number, number(&entry[8..10]) as u16)),
        };
        self.take().into_iter().filter_map(success).collect()
    }
}

/// An entry but for its phase.
#[derive(Clone, Copy, Debug)]
pub struct Cqe(pub [u8; 32]);

impl Cqe {
    pub const IMMEDIATE: u8 = 0x08;
    pub const WRITE: u8 = 0x20;
    pub const UNSOLICITED: u8 = 0x80;

    pub fn send(qp_number: u16, req_id: u16) -> Self {
        let entry = Self([0; 32]).with(0, &req_id.to_le_bytes());
        entry.with(4, &qp_number.to_le_bytes()).flagged(2)
    }

    pub fn receive(qp_number: u16, req_id: u16) -> Self {
        Self::send(qp_number, req_id).with(3, &[4])
    }

    pub fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    pub fn flagged(self, flags: u8) -> Self {
        self.with(3, &[self.0[3] | flags])
    }

    pub fn failed(self, status: u8) -> Self {
        self.with(2, &[status])
    }
}

pub struct CqRing {
    pub ring: Memory,
    pub doorbell: Memory,
    pub entries: u32,
    pub produced: u32,
}

impl CqRing {
    pub fn new(entries: u32) -> Self {
        Self {
            ring: Memory::new(32 * entries as usize),
            doorbell: Memory::new(4),
            entries,
            produced: 0,
        }
    }

    pub fn description(&self) -> CompletionRing {
        CompletionRing {
            buffer: self.ring.at(),
            entries: self.entries,
            entry_bytes: 32,
            doorbell: self.doorbell.at(),
            ..Default::default()
        }
    }

    /// The caller keeps this ring for as long as it uses the queue.
    pub fn attach<'a>(&self) -> CompletionQueue<'a> {
        // SAFETY: the ring is new, and true to its description.
        unsafe { CompletionQueue::attach(&self.description()) }.unwrap()
    }

    /// The entries that the driver has not given back.
    pub fn unacknowledged(&self) -> u32 {
        self.produced.wrapping_sub(self.doorbell.word()) & 0xffff
    }

    pub fn write(&mut self, mut cqe: Cqe) {
        assert!(self.unacknowledged() < self.entries, "the CQ is overrun");
        let first_lap = (self.produced / self.entries).is_multiple_of(2);
        cqe.0[3] = cqe.0[3] & !1 | u8::from(first_lap);
        (self.ring).write(32 * (self.produced % self.entries) as usize, &cqe.0);
        self.produced += 1;
    }
}

pub fn drain(cq: &mut CompletionQueue) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    let count = cq.poll(usize::MAX, |outcome| outcomes.push(outcome));
    assert_eq!(count, outcomes.len());
    outcomes
}

/// The id of the request that it ends, if it ends one.
pub fn id_of(outcome: &Outcome) -> Option<u64> {
    (outcome.as_ref()).map_or_else(|error| error.id(), |done| Some(done.id()))
}
